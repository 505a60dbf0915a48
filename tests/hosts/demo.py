"""The demo model in float32, and what our own engine gives on it."""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import forerun
from forerun.checkpoints.target import Target

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 24
QUESTIONS = (
    "What is the capital of France, and what is it known for?",
    "Repeat this list twice: red, green, blue, yellow.",
    "Write a Python function that adds two numbers.",
)
SCHEMA = {
    "type": "object",
    "properties": {"capital": {"type": "string", "maxLength": 8}, "large": {"type": "boolean"}},
    "required": ["capital", "large"],
    "additionalProperties": False,
}


def _drafter(name):
    return {"speculative_model": str(ROOT / f"examples/drafters/smollm2-135m-{name}")}


CONFIGS = {
    "mtp": {"decoding_type": "MTP", "max_draft_len": 3, **_drafter("mtp")},
    "dspark": {"decoding_type": "DSpark", "max_draft_len": 4, **_drafter("dspark")},
    "ngram": {"decoding_type": "NGram", "max_draft_len": 4},
    "custom": {"decoding_type": "SuccessorConfig"},
    "draft_model": {"decoding_type": "DraftTarget", "max_draft_len": 3, "speculative_model": MODEL},
}


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


def encode(questions):
    chats = [[{"role": "user", "content": question}] for question in questions]
    return tokenizer().apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


@cache
def prompts():
    return encode(QUESTIONS)


@cache
def _target():
    return Target(MODEL, "float32", "cpu")


def generate_ours(config, token_ids=None, **params):
    import examples.custom_worker  # noqa: F401

    config = config and config | {"adaptive_draft_len": False}
    llm = forerun.LLM(_target(), config, tokenizer=tokenizer(), max_batch_size=4, max_seq_len=768)
    params = forerun.SamplingParams(**{"temperature": 0, "max_tokens": NEW_TOKENS} | params)
    return llm.generate(token_ids or prompts(), params)


def save_with_even_heads(folder):
    """The demo model has 3 KV heads, which two ranks can't share. A zero fourth does nothing."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    for layer in model.model.layers:
        attention = layer.self_attn
        for name, padding in {
            "q_proj": (0, 0, 0, 192),
            "k_proj": (0, 0, 0, 64),
            "v_proj": (0, 0, 0, 64),
            "o_proj": (0, 192),
        }.items():
            weight = getattr(attention, name).weight
            weight.data = F.pad(weight.data, padding)
    model.config.update({"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64})
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
