"""A whole engine around Forerun's core: its own model, a contiguous cache, continuous batching.

The weights are random. The drafters are wired to guess from the last token, as the model mostly
does, so that some drafts are accepted. docs/embedding.md explains the contract.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import forerun
from forerun import DSparkDecodingConfig, MTPDecodingConfig, SamplingParams, SpecWorkerBase
from forerun.drafters import (
    BlockShape,
    DSparkDrafter,
    MarkovHead,
    MTPDrafter,
    MTPModule,
    Vocabulary,
)
from forerun.host import Phase, RequestTable, RowLayout, Work, plan_step

VOCAB, WIDTH, HEADS, LAYERS = 24, 32, 2, 2
MAX_SEQ_LEN, CHUNK = 64, 8


class Attention:
    """The `AttentionMetadata`. `kv` is [caches, slots, cells, 2, heads, head size]."""

    spec_dec_fields = ("layout",)

    def __init__(self, kv: Tensor, layout: RowLayout) -> None:
        self.kv, self.layout = kv, layout

    def store(self, cache: int, keys: Tensor, values: Tensor) -> None:
        layout = self.layout
        cells = torch.where(layout.is_real, layout.cells, -1)  # padding goes to a spare cell
        self.kv[cache, layout.slots[layout.requests], cells] = torch.stack([keys, values], 1)

    def attend(self, cache: int, queries: Tensor, causal: bool) -> Tensor:
        layout = self.layout
        keys, values = self.kv[cache, layout.slots[layout.requests]].permute(2, 0, 3, 1, 4)
        mask = layout.visible(torch.arange(len(queries)), keys.shape[2], causal=causal)
        return F.scaled_dot_product_attention(
            queries[:, :, None], keys, values, mask[:, None, None]
        )

    def commit_path(self, layout: RowLayout, path: Tensor) -> None:
        if layout.tree is not None:
            slots, starts = layout.slots[:, None], layout.starts[:, None]
            cells = torch.where(path >= 0, starts + torch.arange(path.shape[1]), -1)
            self.kv[:LAYERS, slots, cells] = self.kv[:LAYERS, slots, starts + path]


def rotate(heads: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None, None] * 100.0 ** -torch.linspace(0, 1, heads.shape[2] // 2)
    low, high = heads.chunk(2, dim=2)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, low * sin + high * cos], dim=2)


class Layer(nn.Module):
    """A `DecoderLayer` and a `BlockLayer`. A drafter's caches are numbered after the target's."""

    def __init__(self, first_cache: int = LAYERS, causal: bool = True) -> None:
        super().__init__()
        self.first_cache, self.causal = first_cache, causal
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))

    def store_context(
        self, context: Tensor, positions: Tensor, attn: Attention, cache: int
    ) -> None:
        keys, values = (proj(context).unflatten(1, (HEADS, -1)) for proj in (self.k, self.v))
        attn.store(self.first_cache + cache, rotate(keys, positions), values)

    def forward(self, hidden: Tensor, positions: Tensor, attn: Attention, cache: int) -> Tensor:
        normed = F.rms_norm(hidden, (WIDTH,))
        self.store_context(normed, positions, attn, cache)
        queries = rotate(self.q(normed).unflatten(1, (HEADS, -1)), positions)
        attended = attn.attend(self.first_cache + cache, queries, self.causal)
        hidden = hidden + self.out(attended.flatten(1))
        return hidden + self.mlp(F.rms_norm(hidden, (WIDTH,)))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        self.layers = nn.ModuleList(Layer(first_cache=0) for _ in range(LAYERS))
        nn.init.normal_(self.head.weight, std=0.6)

    def forward(self, tokens: Tensor, positions: Tensor, attn: Attention) -> dict[Any, Tensor]:
        """Every state that a worker can ask for, by `FeatureLayer`."""
        states: dict[Any, Tensor] = {-1: self.embed(tokens)}
        for index, layer in enumerate(self.layers):
            states[index] = layer(states[index - 1], positions, attn, index)
        return states | {"final": F.rms_norm(states[LAYERS - 1], (WIDTH,))}


@dataclass
class Request:
    prompt: list[int]
    params: SamplingParams
    output: list[int] = field(default_factory=list)
    cached: int = 0
    drafts: int = 0
    steps: int = 0

    def work(self, slot: int) -> Work:
        if self.output:
            return Work(slot, Phase.DECODE, self.cached, 1 + self.drafts)
        left = len(self.prompt) - self.cached
        phase = Phase.LAST_CHUNK if left <= CHUNK else Phase.CHUNK
        return Work(slot, phase, self.cached, min(left, CHUNK))


@torch.no_grad()
def generate(
    model: Model, worker: SpecWorkerBase, drafter: Any, requests: list[Request], num_slots: int = 3
) -> None:
    needs = worker.needs(drafter)
    table = RequestTable(needs, num_slots, MAX_SEQ_LEN, VOCAB, "cpu")
    cells = MAX_SEQ_LEN + needs.lookahead_cells + 1
    kv = torch.zeros(LAYERS + needs.draft_caches, num_slots + 1, cells, 2, HEADS, WIDTH // HEADS)
    waiting, running = requests[::-1], dict[int, Request]()
    while waiting or running:
        for slot in range(num_slots):
            if waiting and slot not in running:
                running[slot] = waiting.pop()
                table.admit(slot, running[slot].prompt, running[slot].params)

        step = plan_step(table, [request.work(slot) for slot, request in running.items()])
        attn = Attention(kv, step.layout)
        states = model(step.input_ids, step.position_ids, attn)
        hidden = torch.cat([states[layer] for layer in needs.feature_layers], dim=1)
        logits = model.head(states["final"][step.logit_rows])
        out = worker(step.input_ids, step.position_ids, hidden, logits, attn, step, drafter)

        lengths, drafts = out.new_tokens_lens.tolist(), out.next_drafts.counts.tolist()
        for index, work in enumerate(step.work):
            request, decoded = running[work.slot], work.phase == Phase.DECODE
            request.output += out.new_tokens[index, : lengths[index]].tolist()
            request.cached += lengths[index] if decoded else work.num_rows
            request.drafts, request.steps = drafts[index], request.steps + decoded
            room = MAX_SEQ_LEN - len(request.prompt)
            limit = min(request.params.max_tokens or room, room)
            if len(request.output) >= limit or out.error[index]:
                del request.output[limit:], running[work.slot]
                table.release(work.slot)


@torch.no_grad()
def make_workers(model: Model) -> dict[str, tuple[SpecWorkerBase, Any]]:
    vocabulary = Vocabulary(model.embed, model.head)
    mtp = MTPDrafter([MTPModule(Layer(), WIDTH)], vocabulary, MAX_SEQ_LEN)
    mtp.layers[0].eh_proj.weight.mul_(0.2).add_(torch.eye(WIDTH, 2 * WIDTH))
    markov = MarkovHead("vanilla", WIDTH, WIDTH, VOCAB, VOCAB)
    markov.markov_w1, markov.markov_w2 = model.embed, model.head
    dspark = DSparkDrafter(
        [Layer(causal=False)],
        vocabulary,
        BlockShape(size=4, mask_token_id=0),
        hidden_size=WIDTH,
        feature_layers=(0, 1),
        max_positions=MAX_SEQ_LEN,
        markov_head=markov,
    )
    dspark.norm.weight.mul_(0.2)
    # This engine verifies every draft. One that adapts would ask a `DraftScheduler` each step.
    fixed: dict[str, Any] = {"max_draft_len": 3, "adaptive_draft_len": False}
    configs = {
        "plain": (None, None),
        "eagle": (MTPDecodingConfig(**fixed).resolve(1), mtp),
        "vanilla": (MTPDecodingConfig(use_mtp_vanilla=True, **fixed).resolve(1), mtp),
        "tree": (MTPDecodingConfig(use_dynamic_tree=True, **fixed).resolve(1), mtp),
        "dspark": (DSparkDecodingConfig(**fixed).resolve(4), dspark),
    }
    return {name: (forerun.get_spec_worker(c), drafter) for name, (c, drafter) in configs.items()}


def main() -> None:
    torch.manual_seed(0)
    model = Model()
    prompts = [torch.randint(VOCAB, (length,)).tolist() for length in (3, 20, 9, 1, 12)]
    outputs = {}
    for name, (worker, drafter) in make_workers(model).items():
        requests = [
            Request(prompt, SamplingParams(temperature=0.7, seed=seed, max_tokens=30))
            for seed, prompt in enumerate(prompts)
        ]
        generate(model, worker, drafter, requests)
        outputs[name] = [request.output for request in requests]
        assert outputs[name] == outputs["plain"]
        per_step = sum(len(r.output) - 1 for r in requests) / sum(r.steps for r in requests)
        print(f"{name:8} {per_step:.2f} tokens per step, the same tokens as plain decoding")


if __name__ == "__main__":
    main()
