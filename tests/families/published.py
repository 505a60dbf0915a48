"""Tiny checkpoints in the published layouts, and a reference for their drafts.

An MTP module's decoder layers and output norm are those of a small transformers model of their
own. transformers writes its tensors, and runs it as the reference.
"""

import json
import re
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.models import GEOMETRY, VOCAB, WIDTH, randomise

MOE = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
ROUTED = MOE | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 12, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4}
LATENT |= {"v_head_dim": 6, "num_key_value_heads": 4}
# The keys of deepseek-ai/DeepSeek-V3.2's config.json and of zai-org/GLM-5.2's, with smaller sizes.
# With few heads, an indexer's ReLU would tie its scores at 0.
INDEXED = ROUTED | LATENT | {"index_head_dim": 12, "index_n_heads": 24, "first_k_dense_replace": 1}
INDEXED |= {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid"}
YARN = {"beta_fast": 32, "beta_slow": 1, "factor": 8, "original_max_position_embeddings": 32}
DEEPSEEK_V32 = INDEXED | {"index_topk": 16, "n_group": 2, "rope_theta": 10000}
DEEPSEEK_V32 |= {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "type": "yarn"}}
GLM_5 = INDEXED | {"index_topk": 5, "indexer_types": ["full", "shared"], "rms_norm_eps": 1e-5}
GLM_5 |= {"index_share_for_mtp_iteration": True, "indexer_rope_interleave": True}
GLM_5 |= {"rope_interleave": True, "rope_parameters": {"rope_theta": 8e6, "rope_type": "default"}}
# Those of XiaomiMiMo/MiMo-V2-Flash's. No layer attends in chunks, whatever it says.
MIMO_V2 = ROUTED | {"head_dim": 12, "v_head_dim": 8, "num_key_value_heads": 1}
MIMO_V2 |= dict.fromkeys(["sliding_window", "sliding_window_size", "attention_chunk_size"], 4)
MIMO_V2 |= {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1], "routed_scaling_factor": None}
MIMO_V2 |= {"partial_rotary_factor": 0.334, "attention_value_scale": 0.707}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "partial_rotary_factor": 0.5,
}
QWEN_MOE = MOE | {"num_experts": 4, "shared_expert_intermediate_size": 16}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 6, "n_groups": 2}
MAMBA |= {"layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention"]}
FULL = {"layer_types": ["full_attention"]}

DEEPSEEK_NAMES = ("{0}enorm", "{0}hnorm", "{0}eh_proj", "{0}shared_head.norm")
QWEN_NAMES = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")


@dataclass(frozen=True)
class Layout:
    """`names` are the embedding's norm, the state's norm, the projection and the output norm."""

    options: dict
    head_options: dict
    prefix: str = "mtp.layers.{}."
    first_number: int = 0
    names: tuple = QWEN_NAMES
    count_key: str | None = "num_nextn_predict_layers"
    norm_offset: float = 0
    renames: dict = field(default_factory=dict)
    wrapper: str | None = None
    chains_states: bool = True


AFTER_TARGET = {"prefix": "model.layers.{}.", "first_number": 2, "names": DEEPSEEK_NAMES}
QWEN_3_5 = {"count_key": "mtp_num_hidden_layers", "norm_offset": 1}
LAYOUTS = {
    "deepseek_v3": Layout(
        ROUTED | LATENT | {"first_k_dense_replace": 1}, {"first_k_dense_replace": 0}, **AFTER_TARGET
    ),
    "deepseek_v32": Layout(DEEPSEEK_V32, {"first_k_dense_replace": 0}, **AFTER_TARGET),
    "glm_moe_dsa": Layout(
        GLM_5, {"first_k_dense_replace": 0, "indexer_types": ["full"]}, **AFTER_TARGET
    ),
    "glm4_moe": Layout(
        ROUTED | {"attention_bias": True, "use_qk_norm": True},
        {"first_k_dense_replace": 0},
        **AFTER_TARGET,
    ),
    "glm4_moe_lite": Layout(ROUTED | LATENT, {"mlp_layer_types": ["sparse"]}, **AFTER_TARGET),
    "exaone_moe": Layout(
        MOE
        | {"num_experts": 4, "sliding_window": 4, "sliding_window_pattern": 2}
        | {"mtp_layer_types": ["full_attention"]},
        # A window that is never reached: full attention, with rotated keys.
        {"layer_types": ["sliding_attention"], "sliding_window": 256},
    ),
    "qwen3_next": Layout(DELTA_NET | QWEN_MOE, FULL, count_key=None, norm_offset=1),
    "qwen3_5_text": Layout(DELTA_NET, FULL, wrapper="qwen3_5", **QWEN_3_5),
    "qwen3_5_moe_text": Layout(DELTA_NET | QWEN_MOE, FULL, wrapper="qwen3_5_moe", **QWEN_3_5),
    "nemotron_h": Layout(
        ROUTED | MAMBA | {"moe_shared_expert_intermediate_size": 16, "moe_latent_size": 8},
        {"layers_block_type": ["full_attention", "moe"]},
        names=("{0}enorm", "{0}hnorm", "{0}eh_proj", "{1}final_layernorm"),
    ),
    "mimo_v2_flash": Layout(
        MIMO_V2,
        {"layer_types": ["sliding_attention"], "mlp_layer_types": ["dense"]},
        prefix="model.mtp.layers.{}.",
        names=("{0}enorm", "{0}hnorm", "{0}eh_proj", "{0}final_layernorm"),
        count_key=None,
        renames={"post_attention_layernorm": "pre_mlp_layernorm"},
        chains_states=False,
    ),
}
HYBRIDS = ["qwen3_next", "qwen3_5_text", "nemotron_h"]
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
VISION |= {"out_hidden_size": WIDTH, "patch_size": 2, "num_position_embeddings": 4}


@torch.no_grad()
def new_model(model_type, seed=0, branch_scale=0.3, **overrides):
    options = {"vocab_size": VOCAB, "tie_word_embeddings": False} | GEOMETRY
    options |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    options |= (LAYOUTS[model_type].options if model_type in LAYOUTS else {}) | overrides
    if model_type == "nemotron_h":
        del options["num_hidden_layers"]
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **options)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    randomise(model, seed, branch_scale).get_input_embeddings().weight.normal_()
    for name, tensor in model.state_dict().items():
        if "out_proj" in name:
            tensor *= branch_scale
        elif name.endswith(("A_log", "dt_bias")):
            tensor.uniform_(-2, 0)  # a memory of many tokens
        elif name.endswith(("e_score_correction_bias", "sinks")):
            tensor.normal_(std=0.3)
    return model


def saved(model):
    """The config and the tensors that transformers writes for a model."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with open(f"{folder}/config.json") as file:
            config = json.load(file)
        return config, {k: v.clone() for k, v in load_file(f"{folder}/model.safetensors").items()}


def write(folder, config, shards):
    """Writes a checkpoint from a mapping of file names to tensors."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for file, tensors in shards.items():
        save_file({k: v.contiguous() for k, v in tensors.items()}, folder / file, {"format": "pt"})
    if list(shards) != ["model.safetensors"]:
        files = {name: file for file, tensors in shards.items() for name in tensors}
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return str(folder)


def _share_selection(last, indexer, inputs, chosen):
    """Later rows take the choice [1, L, top-k] of row `last`, less what its mask would hide."""
    chosen[:, last + 1 :] = chosen[:, last].clamp(max=last)


class Published:
    """A target with MTP modules that are right often, but not always.

    Attributes:
        model: The target's text model.
        config, target_tensors, mtp_tensors: What the checkpoint has.
    """

    def __init__(self, model_type, num_modules=1, **overrides):
        self.layout = layout = LAYOUTS[model_type]
        self.model = self.whole_model = new_model(model_type, **overrides)
        if layout.wrapper:
            text = self.model.config.to_dict()
            config = AutoConfig.for_model(layout.wrapper, text_config=text, vision_config=VISION)
            self.whole_model = AutoModelForImageTextToText.from_config(config).eval()
            self.whole_model.model.language_model.load_state_dict(self.model.model.state_dict())
            self.whole_model.lm_head.load_state_dict(self.model.lm_head.state_dict())
        self.config, self.target_tensors = saved(self.whole_model)
        self.text_config = self.config.get("text_config", self.config)
        if layout.count_key:
            self.text_config[layout.count_key] = num_modules
        self.mtp_tensors, self._modules = {}, []
        for index in range(num_modules):
            options = layout.head_options | {"num_hidden_layers": 1}
            self._add_module(index, new_model(model_type, index + 1, 0.15, **options))

    def _add_module(self, index, head):
        layout, size = self.layout, len(head.model.layers)
        first = layout.first_number + index * size
        prefixes = [layout.prefix.format(first + layer) for layer in range(size)]
        for name, tensor in saved(head)[1].items():
            if match := re.search(r"layers\.(\d+)\.(.*)", name):
                part = re.sub(
                    "^[a-z_]+", lambda word: layout.renames.get(word[0], word[0]), match[2]
                )
                self.mtp_tensors[prefixes[int(match[1])] + part] = tensor

        names = [name.format(*prefixes) + ".weight" for name in layout.names]
        norms = 1 - layout.norm_offset + 0.1 * torch.randn(3, WIDTH)
        projection = torch.eye(WIDTH, 2 * WIDTH) + 0.04 * torch.randn(WIDTH, 2 * WIDTH)
        for name, tensor in zip(names, [norms[0], norms[1], projection, norms[2]], strict=True):
            self.mtp_tensors.setdefault(name, tensor.clone())
        *joining, output_norm = (self.mtp_tensors[name] for name in names)
        (getattr(head.model, "norm", None) or head.model.norm_f).weight.data = output_norm
        self._modules.append((head.model, *joining))

    def write(self, folder, mtp_tensors=None):
        """Writes three shards, of which the first has no MTP tensor and the last no other."""
        target = list(self.target_tensors.items())
        mtp = list((self.mtp_tensors if mtp_tensors is None else mtp_tensors).items())
        shards = [target[:-3], target[-3:] + mtp[:3], mtp[3:]]
        files = {f"model-{i + 1:05}-of-00003.safetensors": dict(shards[i]) for i in range(3)}
        return write(folder, self.config, files)

    def run_module(self, index, next_tokens, hidden, drafts=0):
        """The states [L, width] that a module makes of a whole sequence, which ends in `drafts`."""
        layers, enorm, hnorm, projection = self._modules[index % len(self._modules)]
        eps = getattr(layers.config, "rms_norm_eps", None) or layers.config.layer_norm_epsilon
        embedded = self.model.get_input_embeddings()(torch.tensor(next_tokens))
        parts = [
            F.rms_norm(part, [WIDTH], weight + self.layout.norm_offset, eps)
            for part, weight in [(embedded, enorm), (hidden, hnorm)]
        ]
        joined = torch.cat(parts, dim=1) @ projection.T
        with ExitStack() as hooks:
            if drafts and getattr(layers.config, "index_share_for_mtp_iteration", False):
                share = partial(_share_selection, len(hidden) - drafts - 1)
                hooks.enter_context(layers.layers[0].self_attn.indexer.register_forward_hook(share))
            return layers(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0]

    @torch.no_grad()
    def draft_logits(self, tokens, depth, vanilla):
        """[depth, V], the logits of the greedy drafts after `tokens`, computed from nothing."""
        tokens, logits, decoder, unnormed = list(tokens), [], self.model.model, []
        norm = getattr(decoder, "norm", None) or decoder.norm_f
        with norm.register_forward_pre_hook(lambda _, inputs: unnormed.append(inputs[0][0])):
            hidden = decoder(torch.tensor([tokens[:-1]]), use_cache=False)[0][0]
        for level in range(depth):
            if not self.layout.chains_states and (vanilla or not level):
                hidden = unnormed[0]
            if vanilla:
                hidden = self.run_module(level, tokens[level + 1 :], hidden)
            else:
                hidden = torch.cat([hidden, self.run_module(0, tokens[1:], hidden, level)[-1:]])
            logits.append(self.model.lm_head(hidden[-1]))
            tokens.append(int(logits[-1].argmax()))
        return torch.stack(logits)
