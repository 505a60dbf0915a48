"""The forms in which prompts come, and their token ids."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

from torch import Tensor

Prompt = str | Sequence[int] | Tensor | Mapping[str, Any]
"""A text, token ids, what a tokenizer returns, or vLLM's `{"prompt_token_ids": ...}`."""

_PROMPT_KEYS = ("input_ids", "prompt_token_ids", "prompt")
# What else a tokenizer returns for plain text.
_TOKENIZER_KEYS = {
    *("attention_mask", "token_type_ids", "special_tokens_mask", "offset_mapping", "length"),
}
_FORMS = "a prompt must be a text or a list of token ids"


def split_prompts(prompts: Prompt | Iterable[Prompt]) -> list[str | list[int]]:
    """One prompt or several, as texts and lists of ids without padding."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping):
        return _from_mapping(prompts)
    items = _as_list(prompts)
    if items and not _is_collection(items[0]):
        return [_token_ids(items)]
    return [prompt for item in items for prompt in _from_item(item)]


def single_prompt(prompt: Prompt) -> str | list[int]:
    first, *others = split_prompts(prompt) or [[]]
    if others:
        raise ValueError(f"this takes one prompt, not {1 + len(others)}: generate takes several")
    return first


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """Adds the tokenizer's special tokens, unless the text begins with its own."""
    check_unicode(text)
    first = tokenizer.bos_token or getattr(tokenizer, "cls_token", None)
    has_own = first is not None and text.startswith(first)
    return tokenizer.encode(text, add_special_tokens=not has_own) if text else []


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt isn't valid Unicode: {error}") from None


def _from_item(item: Any) -> list[str | list[int]]:
    if isinstance(item, str | Mapping):
        return split_prompts(item)
    ids = _as_list(item)
    # A tokenizer's tensor for one text is [1, length].
    return [_token_ids(_as_list(ids[0]) if len(ids) == 1 and _is_collection(ids[0]) else ids)]


def _from_mapping(prompt: Mapping[str, Any]) -> list[str | list[int]]:
    if "role" in prompt:
        raise ValueError(f"{_FORMS}: pass messages to chat")
    key = next((key for key in _PROMPT_KEYS if key in prompt), None)
    if key is None:
        raise ValueError(f"{_FORMS}, or have one of the keys {', '.join(_PROMPT_KEYS)}")
    if unknown := set(prompt) - {*_PROMPT_KEYS, *_TOKENIZER_KEYS}:
        raise ValueError(f"a prompt with {', '.join(sorted(map(str, unknown)))} isn't supported")
    rows = split_prompts(prompt[key])
    if key != "input_ids" or prompt.get("attention_mask") is None:
        return rows
    masks = split_prompts(prompt["attention_mask"])
    if [len(row) for row in rows] != [len(mask) for mask in masks]:
        raise ValueError("attention_mask must have the shape of input_ids")
    return [_token_ids(compress(*pair)) for pair in zip(rows, masks, strict=True)]


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def _as_list(values: Any) -> list[Any]:
    # Bytes would pass for token ids, and a set has no order.
    if not _is_collection(values) or isinstance(values, bytes | bytearray | set | frozenset):
        raise ValueError(f"{_FORMS}, not {type(values).__name__}")
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _token_ids(values: Iterable[Any]) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise ValueError(_FORMS) from None
