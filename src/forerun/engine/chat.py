"""Conversations in OpenAI's format, under any chat template."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from jinja2 import TemplateError

from forerun.engine.prompts import check_unicode

Message = Mapping[str, Any]
Conversation = Sequence[Message]

_PROBE = "forerun-probe"
# How a template fails on input that it doesn't expect.
_TEMPLATE_ERRORS = (TemplateError, TypeError, AttributeError)


def split_conversations(conversations: Conversation | Iterable[Conversation]) -> list[Any]:
    if isinstance(conversations, str | Mapping):
        return [conversations]  # which `encode_conversation` refuses
    items = list(conversations)
    return [items] if items and isinstance(items[0], Mapping) else items


def check_template_options(tokenizer: Any, options: Mapping[str, Any]) -> None:
    """Refuses a misspelt keyword, which a template would ignore."""
    template = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
    known = inspect.signature(tokenizer.apply_chat_template).parameters
    if unknown := [name for name in options if name not in known and name not in template]:
        raise ValueError(f"the chat template has no option {', '.join(unknown)}")


def encode_conversation(tokenizer: Any, conversation: Conversation, **options: Any) -> list[int]:
    """The token ids up to the model's turn. `options` go to `apply_chat_template`."""
    if isinstance(conversation, str | Mapping) or not conversation:
        raise ValueError('a conversation must be a list of {"role": ..., "content": ...} messages')
    options = {"add_generation_prompt": not options.get("continue_final_message")} | options
    render = partial(tokenizer.apply_chat_template, **options | {"tokenize": False})
    messages = [_checked(message) for message in conversation]
    # OpenAI gives a call's arguments as JSON text. Most templates would quote that again, but
    # DeepSeek's fail on anything else.
    if (parsed := [_with_parsed_calls(message) for message in messages]) != messages:
        with suppress(*_TEMPLATE_ERRORS):
            render(_for_template(parsed, render))
            messages = parsed
    messages = _for_template(messages, render)
    try:
        text = render(messages)
        if options.get("tools") and text == render(messages, tools=None):
            raise ValueError("the chat template makes no use of tools")
    except _TEMPLATE_ERRORS as error:
        raise ValueError(f"the chat template refuses this conversation: {error}") from error
    check_unicode(text)
    return tokenizer.apply_chat_template(
        messages, **options | {"tokenize": True, "return_dict": False}
    )


def _checked(message: Any) -> Message:
    """With its content as a text or a list of text parts."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f'a message needs a "role": {message!r:.80}')
    if "content" not in message and "tool_calls" not in message:
        raise ValueError(f'a message needs a "content": {message!r:.80}')
    content = message.get("content")
    if message["role"] == "tool" and isinstance(content, dict | int | float):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list | tuple):
        content = [_text_part(part) for part in content]
    elif not isinstance(content, str | None):
        raise ValueError(f"a message's content must be a text or a list of parts: {content!r:.80}")
    checked = {**message, "content": content or ""}
    # Templates ask whether the key is there, and OpenAI's clients leave it as None.
    if not checked.get("tool_calls"):
        checked.pop("tool_calls", None)
    return checked


def _text_part(part: Any) -> dict[str, str]:
    is_text = isinstance(part, Mapping) and part.get("type") in (
        "text",
        "input_text",
        "output_text",
    )
    text = part.get("text") if is_text else part
    if not isinstance(text, str):
        raise ValueError(f"only text content is supported, not {part!r:.80}")
    return {"type": "text", "text": text}


def _with_parsed_calls(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    return {**message, "tool_calls": [_parsed_call(call) for call in message["tool_calls"]]}


def _parsed_call(call: Any) -> Any:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        arguments = json.loads(function["arguments"] or "{}")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"a tool call's arguments aren't JSON: {error}") from None
    return {**call, "function": {**function, "arguments": arguments}}


def _for_template(messages: list[Message], render: Callable[..., str]) -> list[Message]:
    """Gives the contents a form that the template reads: some take only texts, some only parts."""

    def with_contents(convert: Callable[[Any], Any]) -> list[Message]:
        return [{**message, "content": convert(message["content"])} for message in messages]

    def probe(content: Any) -> str:
        try:
            return render(with_contents(lambda _: content))
        except (*_TEMPLATE_ERRORS, ValueError):
            return ""

    with_texts, with_parts = probe(_PROBE), probe(_as_parts(_PROBE))
    if _PROBE in with_parts and with_texts == with_parts:
        return messages
    takes_only_parts = _PROBE in with_parts and _PROBE not in with_texts
    return with_contents(_as_parts if takes_only_parts else _as_text)


def _as_parts(content: str | list[dict[str, str]]) -> list[dict[str, str]]:
    return [_text_part(content)] if isinstance(content, str) else content


def _as_text(content: str | list[dict[str, str]]) -> str:
    return "\n".join(part["text"] for part in _as_parts(content))
