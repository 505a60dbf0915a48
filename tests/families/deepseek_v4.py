"""Tiny DeepSeek-V4 checkpoints, and references for their drafts on transformers' V4 layers."""

import re
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from tests.families.published import YARN, saved, write
from tests.models import VOCAB, WIDTH, randomise

# The keys of deepseek-ai/DeepSeek-V4-Flash's config.json, with smaller sizes.
CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "compress_ratios": [0, 4, 128, 0],
    "compress_rope_theta": 160000,
    "hc_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 2,
    "head_dim": 16,
    "hidden_size": WIDTH,
    "index_head_dim": 8,
    "index_n_heads": 24,
    "index_topk": 4,
    "max_position_embeddings": 512,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_attention_heads": 4,
    "num_experts_per_tok": 2,
    "num_hash_layers": 1,
    "num_hidden_layers": 3,
    "num_key_value_heads": 1,
    "num_nextn_predict_layers": 1,
    "o_groups": 2,
    "o_lora_rank": 8,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "rms_norm_eps": 1e-6,
    "rope_scaling": YARN | {"factor": 16, "type": "yarn"},
    "rope_theta": 10000,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "sliding_window": 6,
    "swiglu_limit": 10.0,
    "tie_word_embeddings": False,
    "vocab_size": VOCAB,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Those that the releases with DSpark add. They still declare one MTP layer.
BLOCK, NOISE, FEATURES = 4, 7, [1, 2]
DSPARK = {"dspark_block_size": BLOCK, "dspark_noise_token_id": NOISE}
DSPARK |= {"dspark_target_layer_ids": FEATURES, "dspark_markov_rank": WIDTH}


@torch.no_grad()
def new_model(config, seed=0, branch_scale=0.3):
    torch.manual_seed(seed)
    options = {key: value.copy() if type(value) is dict else value for key, value in config.items()}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**options)).eval()
    for name, tensor in randomise(model, seed, branch_scale).state_dict().items():
        if "o_b_proj" in name:
            tensor *= 2 * branch_scale
        elif name.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCAB, 4).argsort()[:, :2])
        elif name.endswith(("e_score_correction_bias", "sinks", "position_bias")):
            tensor.normal_(std=0.5)
    return model


def stored(model):
    """Its tensors under DeepSeek's names, which transformers' own table gives them as it saves."""
    outer = {"embed_tokens": "embed", "lm_head": "head", "hc_head.hc_": "hc_head_"}
    outer[".attn.norm."] = ".attn.kv_norm."  # that table, run backwards, renames one norm too many
    tensors = {}
    for name, tensor in saved(model)[1].items():
        for theirs, published in outer.items():
            name = name.replace(theirs, published)
        tensors[name.removeprefix("model.")] = tensor
    return tensors


def norm(rows, weight):
    return F.rms_norm(rows, [WIDTH], weight, 1e-6)


class PublishedV4:
    """A target with DSpark or MTP. Either's layers, merge and norm are those of `stack`."""

    @torch.no_grad()
    def __init__(self, drafter, **overrides):
        self.config = CONFIG | (DSPARK if drafter == "DSpark" else {}) | overrides
        self.model, depth = new_model(self.config), 3 if drafter == "DSpark" else 1
        options = {"num_hidden_layers": depth, "compress_ratios": [0] * depth, "num_hash_layers": 0}
        head = new_model(self.config | options, seed=1, branch_scale=0.15)
        head.model.norm.weight *= 0.15 if drafter == "DSpark" else 1
        self.stack, self.tensors, last = head.model, stored(self.model), f"mtp.{depth - 1}."
        for name, tensor in stored(head).items():
            if name.startswith(("layers.", "norm.", "hc_head_")):
                self.tensors[
                    re.sub(r"^layers\.", "mtp.", name if name[0] == "l" else last + name)
                ] = tensor
        scales, mixes = 1 + 0.1 * torch.randn(2, WIDTH), 0.04 * torch.randn(2, WIDTH, WIDTH)
        if drafter == "DSpark":
            own = {
                "mtp.0.main_proj": torch.randn(WIDTH, 2 * WIDTH) / 8,
                "mtp.0.main_norm": scales[0],
                "mtp.2.markov_head.markov_w1": self.model.model.embed_tokens.weight,
                "mtp.2.markov_head.markov_w2": self.model.lm_head.weight,
                "mtp.2.confidence_head.proj": torch.randn(1, 2 * WIDTH) / 8,
            }
        else:
            own = {"mtp.0.enorm": scales[0], "mtp.0.hnorm": scales[1], "mtp.0.h_proj": mixes[0]}
            own["mtp.0.e_proj"] = 2 * torch.eye(WIDTH) + mixes[1]
        self.tensors |= {f"{name}.weight": tensor.detach().clone() for name, tensor in own.items()}

    def write(self, folder, tensors=None, **config):
        return write(folder, self.config | config, {"model.safetensors": tensors or self.tensors})

    def _weight(self, name):
        return self.tensors[f"mtp.{name}.weight"]

    def _streams(self, tokens):
        """[L, streams, width] after each layer of the target."""
        outputs = []
        with ExitStack() as hooks:
            for layer in self.model.model.layers:
                hooks.enter_context(
                    layer.register_forward_hook(lambda *call: outputs.append(call[2][0]))
                )
            self.model.model(torch.tensor([tokens]), use_cache=False)
        return outputs

    @torch.no_grad()
    def mtp_logits(self, tokens, depth):
        """[depth, V], the logits of the greedy drafts after `tokens`, computed from nothing."""
        tokens, logits, outputs = list(tokens), [], []
        streams, layer = self._streams(tokens[:-1])[-1], self.stack.layers[0]
        for _ in range(depth):
            embedded = self.model.model.embed_tokens(torch.tensor(tokens[1:]))
            joined = norm(streams, self._weight("0.hnorm")) @ self._weight("0.h_proj").T
            joined += (norm(embedded, self._weight("0.enorm")) @ self._weight("0.e_proj").T)[
                :, None
            ]
            with (
                layer.register_forward_pre_hook(lambda *_, joined=joined: (joined[None],)),
                layer.register_forward_hook(lambda *call: outputs.append(call[2][0])),
            ):
                final = self.stack(inputs_embeds=embedded[None], use_cache=False)[0][0, -1]
            streams = torch.cat([streams, outputs[-1][-1:]])
            logits.append(self.model.lm_head(final))
            tokens.append(int(logits[-1].argmax()))
        return torch.stack(logits)

    @torch.no_grad()
    def dspark_drafts(self, tokens):
        """The logits [block, V] and confidences [block] of the greedy drafts after `tokens`."""
        streams, window = self._streams(tokens[:-1]), self.config["sliding_window"]
        features = torch.cat([streams[layer].mean(1) for layer in FEATURES], dim=1)[-window:]
        context = norm(features @ self._weight("0.main_proj").T, self._weight("0.main_norm"))
        # The context rides along as rows of its own, whose input to each attention is replaced.
        size, merged = len(context), []
        ids = torch.tensor([[0] * size + [tokens[-1]] + [NOISE] * (BLOCK - 1)])
        with ExitStack() as hooks:
            for layer in self.stack.layers:
                hooks.enter_context(
                    layer.input_layernorm.register_forward_hook(
                        lambda *call: torch.cat([context[None], call[2][:, size:]], dim=1)
                    )
                )
            hooks.enter_context(
                self.stack.hc_head.register_forward_hook(lambda *call: merged.append(call[2]))
            )
            final = self.stack(
                inputs_embeds=self.model.model.embed_tokens(ids),
                position_ids=torch.arange(-size, BLOCK)[None] + len(tokens) - 1,
                attention_mask={"sliding_attention": torch.zeros(1, 1, size + BLOCK, size + BLOCK)},
                use_cache=False,
            )[0]
        previous, logits, confidences = tokens[-1], [], []
        for row, before_norm in zip(final[0, size:], merged[0][0, size:], strict=True):
            markov = self._weight("2.markov_head.markov_w1")[previous]
            logits.append(
                self.model.lm_head(row) + self._weight("2.markov_head.markov_w2") @ markov
            )
            confidences.append(
                self._weight("2.confidence_head.proj") @ torch.cat([before_norm, markov])
            )
            previous = int(logits[-1].argmax())
        return torch.stack(logits), torch.cat(confidences).sigmoid()
