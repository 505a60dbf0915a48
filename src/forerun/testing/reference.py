"""A second opinion on a host's drafts: Llama and Qwen3 layers in plain float64 PyTorch."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forerun.config import SamplingParams
from forerun.drafters import LayerSpec, TargetParts, build_drafter
from forerun.drafters.formats.distilled import DRAFT_VOCAB, DSparkRecord, MTPRecord, TargetRecord
from forerun.host import FeatureLayer
from forerun.testing.toy_host import ToyHost
from forerun.testing.toy_model import ToyAttention
from forerun.workers import SpecWorkerBase

Stored = tuple[Mapping[str, Any], Mapping[str, Tensor]]
"""A checkpoint's `config.json` and its tensors."""

_GEOMETRY = {"intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}


class Reference:
    """A `Run` of a Llama or Qwen3 target and a stored drafter, which your host loads too."""

    def __init__(self, target: Stored, drafter: Stored) -> None:
        self.target, self.drafter = target, drafter
        self._model = model = _Model(target[0])
        tied = {"lm_head.weight": target[1]["model.embed_tokens.weight"]}
        model.load_state_dict(
            {k.removeprefix("model."): v for k, v in (tied | {**target[1]}).items()}
        )
        self._drafter = build_drafter(*drafter, model.parts)

    @classmethod
    def tiny(cls, method: Literal["mtp", "dspark"], head_dim: int = 16) -> "Reference":
        """On a random Llama of 12 tokens, and a distilled drafter whose every part counts."""
        sizes = {"model_type": "llama", "hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 12}
        geometry = _GEOMETRY | {"head_dim": head_dim}
        config: dict[str, Any] = sizes | geometry | {"max_position_embeddings": 128}
        config |= {"rms_norm_eps": 1e-5, "rope_theta": 100.0, "tie_word_embeddings": False}
        model = _Model(config)
        target = TargetRecord.model_validate(sizes | {"name": "tiny", "weight_samples": ()})
        shared: dict[str, Any] = {"target": target, "draft_vocab_size": 12}
        record: MTPRecord | DSparkRecord = MTPRecord(num_nextn_predict_layers=1, **shared)
        if method == "dspark":
            shared |= geometry | {"num_hidden_layers": 2, "markov_rank": 8, "rope_theta": 30.0}
            shared |= {"confidence_temperatures": [1] * 4, "confidence_offsets": [0] * 4}
            record = DSparkRecord(
                feature_layers=(0, "final"), block_size=4, mask_token_id=0, **shared
            )
        names = {
            name: name if "lm_head" in name else f"model.{name}" for name in model.state_dict()
        }
        weights = {names[name]: tensor for name, tensor in _random(model).items()}
        drafter = _random(record.build(model.parts)) | {DRAFT_VOCAB: torch.arange(12)}
        return cls((config, weights), (record.model_dump(mode="json"), drafter))

    def __call__(
        self, worker: SpecWorkerBase, prompts: list[list[int]], params: list[SamplingParams]
    ) -> list[list[int]]:
        return ToyHost(model=self._model).run(worker, self._drafter, prompts, params)[0]


def _random(module: nn.Module) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    noise = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {n: 1 + t / 4 if t.ndim == 1 else 1.5 * t / t.shape[1] ** 0.5 for n, t in noise.items()}


class _Layer(nn.Module):
    def __init__(self, options: Mapping[str, Any], spec: LayerSpec, first_cache: int) -> None:
        super().__init__()
        config, self._spec, self._first_cache = SimpleNamespace(**options), spec, first_cache
        rope = options.get("rope_parameters") or options.get("rope_scaling") or {}
        if config.model_type not in ("llama", "qwen3") or rope.get("rope_type") not in (
            None,
            "default",
        ):
            raise ValueError("the reference runs only Llama and Qwen3 layers, with unscaled RoPE")
        width, heads, eps = config.hidden_size, config.num_attention_heads, config.rms_norm_eps
        self._size = size = options.get("head_dim") or width // heads
        self._theta = rope.get("rope_theta") or config.rope_theta
        self._group, self.cache_width = heads // config.num_key_value_heads, 2 * heads * size
        own, shared, inner = (
            heads * size,
            config.num_key_value_heads * size,
            config.intermediate_size,
        )
        inputs = spec.attention_input_size or width
        attention = {
            "q": (inputs, own),
            "k": (inputs, shared),
            "v": (inputs, shared),
            "o": (own, width),
        }
        mlp = {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
        self.self_attn, self.mlp = (
            nn.ModuleDict(
                {f"{name}_proj": nn.Linear(*shape, bias=False) for name, shape in part.items()}
            )
            for part in (attention, mlp)
        )
        for name in ("q_norm", "k_norm"):
            self.self_attn[name] = (
                nn.RMSNorm(size, eps) if config.model_type == "qwen3" else nn.Identity()
            )
        if not spec.attention_input_size:
            self.input_layernorm = nn.RMSNorm(width, eps)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)

    def store_context(
        self, context: Tensor, positions: Tensor, attn: ToyAttention, cache: int
    ) -> None:
        values = self.self_attn["v_proj"](context).unflatten(1, (-1, self._size))
        heads = torch.cat([self._rotated("k", context, positions), values], dim=1)
        attn.store(self._first_cache + cache, heads.repeat_interleave(self._group, 1).flatten(1))

    def forward(self, hidden: Tensor, positions: Tensor, attn: ToyAttention, cache: int) -> Tensor:
        spec, mlp = self._spec, self.mlp
        if spec.attention_input_size:
            hidden, normed = hidden.tensor_split([-spec.attention_input_size], dim=1)
        else:
            normed = self.input_layernorm(hidden)
        self.store_context(normed, positions, attn, cache)
        queries = self._rotated("q", normed, positions) * self._size**-0.5
        attended = attn.attend(self._first_cache + cache, queries, spec.causal, spec.window)
        hidden = hidden + self.self_attn["o_proj"](attended.flatten(1))
        normed = self.post_attention_layernorm(hidden)
        return hidden + mlp["down_proj"](F.silu(mlp["gate_proj"](normed)) * mlp["up_proj"](normed))

    def _rotated(self, name: str, rows: Tensor, positions: Tensor) -> Tensor:
        heads = self.self_attn[f"{name}_proj"](rows).unflatten(1, (-1, self._size))
        exponents = torch.arange(0, self._size, 2, dtype=torch.float64) / self._size
        angles = positions[:, None, None] * self._theta**-exponents
        turned = (
            torch.complex(*self.self_attn[f"{name}_norm"](heads).chunk(2, 2)) * (1j * angles).exp()
        )
        return torch.cat([turned.real, turned.imag], dim=2)


class _Model(nn.Module):
    """What `ToyHost` needs of a model."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        width, depth = config["hidden_size"], config["num_hidden_layers"]
        self._config, self.device, self.vocab_size = (
            config,
            torch.device("cpu"),
            config["vocab_size"],
        )
        self.embed_tokens = nn.Embedding(self.vocab_size, width)
        self.lm_head = nn.Linear(width, self.vocab_size, bias=False)
        self.layers = nn.ModuleList(_Layer(config, LayerSpec(None, {}, i), 0) for i in range(depth))
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.cache_width: Any = self.layers[0].cache_width
        self.double()
        self.parts = TargetParts(config, self.embed_tokens, self.lm_head, self._draft_layer)
        self.vocabulary = self.parts.vocabulary()

    def forward(
        self, tokens: Tensor, positions: Tensor, attn: ToyAttention
    ) -> dict[FeatureLayer, Tensor]:
        states: dict[FeatureLayer, Tensor] = {-1: self.embed_tokens(tokens)}
        for index, layer in enumerate(self.layers):
            states[index] = layer(states[index - 1], positions, attn, index)
        return states | {"final": self.norm(states[len(self.layers) - 1])}

    def _draft_layer(self, spec: LayerSpec) -> _Layer:
        if spec.anchored or spec.sinks or spec.filtered or spec.target_cache is not None:
            raise ValueError(
                "the reference has no anchored windows, sinks, filters or shared caches"
            )
        family = {"model_type": spec.model_type} if spec.model_type else self._config
        layer = _Layer({**family, **spec.options}, spec, first_cache=len(self.layers))
        self.cache_width = max(self.cache_width, layer.cache_width)
        return layer.double()
