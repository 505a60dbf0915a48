"""Tiny targets, and drafters for them that are right often but not always.

A target's next token follows mostly from its last one, and partly from attention. The drafters
know the first part, so their runs reach zero, partial and full acceptance.
"""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from forerun import LLM, DSparkDecodingConfig, MTPDecodingConfig, NGramDecodingConfig
from forerun.checkpoints.target import Target
from forerun.drafters import BlockShape, DSparkDrafter, LayerSpec, MarkovHead, MTPDrafter, MTPModule
from forerun.models.layers import make_layer
from forerun.models.parts import TransformersParts

VOCAB = 48
WIDTH = 32
GEOMETRY = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
}
ALTERNATING = ["sliding_attention", "full_attention"]
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "layer_types": ALTERNATING, "attn_logit_softcapping": 2.0},
    "gemma3_text": {"sliding_window": 4, "layer_types": ALTERNATING},
}

FIXED = {"adaptive_draft_len": False}
TREE = {"use_dynamic_tree": True, "dynamic_tree_max_topK": 3, "max_total_draft_tokens": 8}
CONFIGS = {
    "eagle": MTPDecodingConfig(max_draft_len=3, **FIXED),
    "vanilla": MTPDecodingConfig(max_draft_len=3, use_mtp_vanilla=True, **FIXED),
    "tree": MTPDecodingConfig(max_draft_len=3, **TREE, **FIXED),
    "dspark": DSparkDecodingConfig(max_draft_len=3, **FIXED),
    "dspark_tree": DSparkDecodingConfig(max_draft_len=3, **TREE, **FIXED),
    "ngram": NGramDecodingConfig(max_draft_len=3, **FIXED),
}


@torch.no_grad()
def randomise(module, seed, branch_scale=0.35):
    """`branch_scale` sets how much attention and the MLP add to the residual stream."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in module.named_parameters():
        noise = torch.randn(weight.shape, generator=generator, dtype=torch.float64)
        noise = noise.to(weight.device)
        if weight.ndim == 1:
            weight += 0.1 * noise
        elif "embed_tokens" in name:
            weight.copy_(noise / getattr(module.get_input_embeddings(), "embed_scale", 1))
        else:
            is_branch = "o_proj" in name or "down_proj" in name
            scale = branch_scale if is_branch else 3 if "lm_head" in name else 1
            weight.copy_(noise * scale * weight.shape[-1] ** -0.5)
    for name, layer in module.named_modules():
        # Gemma normalises each branch, and scales by 1 + weight.
        if hasattr(layer, "post_feedforward_layernorm") and name:
            layer.post_attention_layernorm.weight.fill_(branch_scale / 2 - 1)
            layer.post_feedforward_layernorm.weight.fill_(branch_scale / 2 - 1)
    return module


def tiny_model(family="llama", dtype=torch.float64, seed=0, **overrides):
    options = {"vocab_size": VOCAB, "tie_word_embeddings": False} | GEOMETRY
    options |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    config = AutoConfig.for_model(family, **options | FAMILIES.get(family, {}) | overrides)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return randomise(model.to(dtype).eval(), seed)


def tiny_tokenizer():
    """One token per byte, and an end token: 257 in all."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}a:"
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    )


@torch.no_grad()
def mtp_drafter(target, num_layers=1, token_ids=None):
    kinds = getattr(target.config, "layer_types", None) or ["full_attention"]
    index = kinds.index("full_attention") if "full_attention" in kinds else 0
    spec = LayerSpec(None, {"attention_sinks": False}, index)
    layers = [MTPModule(make_layer(target, spec), WIDTH) for _ in range(num_layers)]
    drafter = MTPDrafter(
        layers, TransformersParts(target).vocabulary(token_ids), target.max_positions
    )
    randomise(drafter.to(target.device, target.dtype), seed=1, branch_scale=0.15)
    for layer in layers:
        layer.eh_proj.weight *= 0.15
        layer.eh_proj.weight[:, :WIDTH] += torch.eye(WIDTH, device=target.device)
    return drafter.eval()


@torch.no_grad()
def dspark_drafter(target, kind="vanilla", block_size=4):
    torch.manual_seed(0)  # biases keep their initial values
    vocabulary = TransformersParts(target).vocabulary()
    markov = MarkovHead(kind, WIDTH, WIDTH, target.vocab_size, target.vocab_size)
    drafter = DSparkDrafter(
        [make_layer(target, LayerSpec("qwen3", GEOMETRY, index, causal=False)) for index in (0, 1)],
        vocabulary,
        BlockShape(block_size, mask_token_id=1),
        hidden_size=WIDTH,
        feature_layers=(-1, 0),
        max_positions=target.max_positions,
        markov_head=markov,
        confidence_inputs=2 * WIDTH,
    )
    randomise(drafter.to(target.dtype), seed=2).to(target.device)
    drafter.norm.weight *= 0.15
    markov.markov_w1.weight.copy_(
        vocabulary.embed(torch.arange(target.vocab_size).to(target.device))
    )
    markov.markov_w2.weight.copy_(vocabulary.head.weight)
    return drafter.eval()


def tiny_llm(worker=None, model=None, *, config=(), device=None, **options):
    """An engine that runs one of `CONFIGS`, changed by `config`; or decodes plainly."""
    target = Target(tiny_model() if model is None else model, device=device)
    if worker is None:
        return LLM(target, **options)
    settings = CONFIGS[worker].model_dump() | dict(config)
    if "draft_model" not in options and worker != "ngram":
        layers = 2 if worker == "vanilla" else 1
        options["draft_model"] = (
            dspark_drafter(target) if "dspark" in worker else mtp_drafter(target, layers)
        )
    return LLM(target, type(CONFIGS[worker])(**settings), **options)


def scheduled_work(llm):
    """Each request's `Work` in the engine's next step."""
    batch = llm.core.scheduler.schedule()
    return [llm.core.speculator.next_work(request.result, rows) for request, rows in batch.items()]


def random_prompts(lengths, seed=0, vocab=VOCAB):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocab, (n,), generator=generator).tolist() for n in lengths]


def transformers_greedy(model, prompt, max_tokens):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False
    )
    return output[0, len(prompt) :].tolist()


def token_ids(results):
    return [result.token_ids for result in results]


def acceptance_levels(results, depth=3):
    """Which of "zero", "partial" and "full" acceptance some step reached."""
    steps = sum(result.stats.steps for result in results)
    reached = [
        sum(sum(result.stats.accepted_by_position[i : i + 1]) for result in results)
        for i in (0, depth - 1)
    ]
    levels = {"zero": steps - reached[0], "partial": reached[0] - reached[1], "full": reached[1]}
    return {name for name, count in levels.items() if count}
