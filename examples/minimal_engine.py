"""A whole engine around Forerun's core: its own Llama, a contiguous cache, continuous batching.

Here it runs tiny random checkpoints, and own_sampler.py runs real ones on it.
docs/embedding.md explains the contract.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forerun import SamplingParams, Speculator, TargetParts, build_drafter, load_decoding_config
from forerun.host import RowLayout
from forerun.testing import Reference

MAX_BATCH, MAX_SEQ_LEN, CHUNK = 3, 128, 16


class Attention:
    """The `AttentionMetadata`. `kv` is [caches, slots, cells, 2, KV heads, head size]."""

    spec_dec_fields = ("layout",)

    def __init__(self, kv: Tensor, layout: RowLayout, depth: int) -> None:
        self.kv, self.layout, self.depth = kv, layout, depth

    def store(self, cache: int, keys: Tensor, values: Tensor) -> None:
        layout = self.layout
        cells = torch.where(layout.is_real, layout.cells, -1)  # padding goes to a spare cell
        self.kv[cache, layout.slots[layout.requests], cells] = torch.stack([keys, values], 1)

    def attend(self, cache: int, queries: Tensor, causal: bool) -> Tensor:
        layout = self.layout
        keys, values = self.kv[cache, layout.slots[layout.requests]].permute(2, 0, 3, 1, 4)
        mask = layout.visible(torch.arange(len(queries)), keys.shape[2], causal=causal)
        inputs = queries[:, :, None], keys, values, mask[:, None, None]
        return F.scaled_dot_product_attention(*inputs, enable_gqa=True).flatten(1)

    def commit_path(self, layout: RowLayout, path: Tensor) -> None:
        if layout.tree is not None:
            slots, starts = layout.slots[:, None], layout.starts[:, None]
            cells = torch.where(path >= 0, starts + torch.arange(path.shape[1]), -1)
            self.kv[: self.depth, slots, cells] = self.kv[: self.depth, slots, starts + path]


class Layer(nn.Module):
    """A Llama or Qwen3 layer. A drafter's caches are numbered after the target's."""

    def __init__(self, config: Mapping[str, Any], first_cache: int, causal: bool = True) -> None:
        super().__init__()
        width, inner, eps = (
            config[k] for k in ("hidden_size", "intermediate_size", "rms_norm_eps")
        )
        self.size = size = config.get("head_dim") or width // config["num_attention_heads"]
        self.theta = config.get("rope_parameters", config)["rope_theta"]
        self.first_cache, self.causal = first_cache, causal
        q, kv = size * config["num_attention_heads"], size * config["num_key_value_heads"]
        self.self_attn = linears(q=(width, q), k=(width, kv), v=(width, kv), o=(q, width))
        self.mlp = linears(gate=(width, inner), up=(width, inner), down=(inner, width))
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        norm = nn.RMSNorm if config["model_type"] == "qwen3" else nn.Identity
        self.self_attn.q_norm, self.self_attn.k_norm = norm(size, eps), norm(size, eps)

    def rotate(self, rows: Tensor, norm: nn.Module, positions: Tensor) -> Tensor:
        low, high = norm(rows.unflatten(1, (-1, self.size))).chunk(2, dim=2)
        angles = positions[:, None, None] * self.theta ** (-torch.arange(0, 1, 2 / self.size))
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([low * cos - high * sin, low * sin + high * cos], dim=2)

    def store_context(self, rows: Tensor, positions: Tensor, attn: Attention, cache: int) -> None:
        keys = self.rotate(self.self_attn.k_proj(rows), self.self_attn.k_norm, positions)
        attn.store(self.first_cache + cache, keys, self.self_attn.v_proj(rows).view_as(keys))

    def forward(self, hidden: Tensor, positions: Tensor, attn: Attention, cache: int) -> Tensor:
        normed, own, mlp = self.input_layernorm(hidden), self.self_attn, self.mlp
        self.store_context(normed, positions, attn, cache)
        queries = self.rotate(own.q_proj(normed), own.q_norm, positions)
        hidden = hidden + own.o_proj(attn.attend(self.first_cache + cache, queries, self.causal))
        normed = self.post_attention_layernorm(hidden)
        return hidden + mlp.down_proj(F.silu(mlp.gate_proj(normed)) * mlp.up_proj(normed))


def linears(**shapes: tuple[int, int]) -> Any:
    return nn.ModuleDict({f"{k}_proj": nn.Linear(*size, bias=False) for k, size in shapes.items()})


class Engine(nn.Module):
    def __init__(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.config, self.depth, width = config, config["num_hidden_layers"], config["hidden_size"]
        self.embed_tokens = nn.Embedding(config["vocab_size"], width)
        self.layers = nn.ModuleList(Layer(config, first_cache=0) for _ in range(self.depth))
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.lm_head = nn.Linear(width, config["vocab_size"], bias=False)
        tensors = {"lm_head.weight": tensors["model.embed_tokens.weight"], **tensors}
        self.load_state_dict({name.removeprefix("model."): tensors[name] for name in tensors})

    def load_drafter(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Any:
        def make_layer(spec: Any) -> Layer:
            assert not spec.window, "this engine has no sliding windows"
            family = {"model_type": spec.model_type} if spec.model_type else self.config
            return Layer({**family, **spec.options}, self.depth, spec.causal)

        parts = TargetParts(self.config, self.embed_tokens, self.lm_head, make_layer)
        return build_drafter(config, tensors, parts)

    @torch.no_grad()
    def generate(
        self, config: Any, drafter: Any, requests: list[Any], sampler: Callable | None = None
    ) -> tuple[list[list[int]], float]:
        """Completes (prompt, params) pairs. Returns their tokens, and the tokens per step."""
        speculator = Speculator(
            config, drafter, MAX_BATCH, MAX_SEQ_LEN, len(self.lm_head.weight), "cpu"
        )
        needs, heads = speculator.needs, (self.config["num_key_value_heads"], self.layers[0].size)
        cells = MAX_SEQ_LEN + needs.lookahead_cells + 1
        kv = torch.zeros(self.depth + needs.draft_caches, MAX_BATCH + 1, cells, 2, *heads)
        waiting, outputs, steps = list(range(len(requests))), [[] for _ in requests], 0
        while waiting or speculator.requests:
            while waiting and len(speculator.requests) < MAX_BATCH:
                speculator.add(waiting[0], *requests[waiting.pop(0)])
            step = speculator.prepare(dict.fromkeys(speculator.requests, CHUNK))
            attn = Attention(kv, step.layout, self.depth)
            states = {-1: self.embed_tokens(step.input_ids)}
            for index, layer in enumerate(self.layers):
                states[index] = layer(states[index - 1], step.position_ids, attn, index)
            states["final"] = self.norm(states[self.depth - 1])
            hidden = torch.cat([states[layer] for layer in needs.feature_layers], dim=1)
            logits = self.lm_head(states["final"][step.logit_rows])
            out = speculator.run(
                step, hidden, logits, attn, accepted=sampler and sampler(step, logits)
            )
            for update in speculator.record(step, out):
                output, limit = (
                    outputs[update.request_id],
                    requests[update.request_id][1].max_tokens,
                )
                steps += bool(output)
                output += update.new_tokens[: limit - len(output)]
                if len(output) == limit or update.error:
                    speculator.remove(update.request_id)
        return outputs, sum(len(output) - 1 for output in outputs) / steps


if __name__ == "__main__":
    requests = [([n] * n, SamplingParams(seed=n, max_tokens=30)) for n in (3, 11, 9, 1)]
    for name in ("MTP", "DSpark"):
        checkpoints = Reference.tiny(name.lower())
        engine = Engine(*checkpoints.target)
        config = load_decoding_config({"decoding_type": name, "use_dynamic_tree": True})
        tokens, rate = engine.generate(config, engine.load_drafter(*checkpoints.drafter), requests)
        assert tokens == engine.generate(None, None, requests)[0]
        print(f"{name}: {rate:.2f} tokens per step, and the tokens of plain decoding")
