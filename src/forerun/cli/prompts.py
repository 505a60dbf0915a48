"""Prompt files, as benchmarks and chat data sets write them. docs/cli.md lists the shapes."""

import gzip
import json
import re
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from forerun.distill.prompts import Question, text_of

# ShareGPT, whole, has under 700 million.
MAX_CHARACTERS = 2**30

KEYS = (
    *("prompt", "turns", "messages", "conversations", "conversation"),
    *("question", "problem", "instruction", "text"),
)
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(["assistant", "gpt", "chatgpt", "bard", "bing", "model"], "assistant")

# Spec-Bench's file keeps MT-Bench's own categories, and its results count them as one task.
_MT_BENCH = {
    *("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
}
_SPEC_BENCH = {"translation", "summarization", "qa", "math_reasoning", "rag"}

_NON_SPACE, _SURROGATE = re.compile(r"\S"), re.compile("[\ud800-\udfff]")


class Prompt(NamedTuple):
    question: Question
    category: str = "all"

    @property
    def text(self) -> str:
        return text_of(self.question)


class _UnusableError(Exception):
    """An entry of a known shape that gives no prompt. Scraped data sets all have a few."""


def read_prompts(path: Path) -> list[Prompt]:
    """Entries that give no prompt are skipped, and counted in a warning."""
    name = Path(path.name.lower().removesuffix(".gz"))
    if name.suffix not in (".txt", "", ".jsonl", ".ndjson", ".json"):
        raise ValueError(f"{path}: prompts must be in a .txt, .jsonl or .json file, or its .gz")
    text = _read_text(path)
    if name.suffix in (".txt", ""):
        prompts = [Prompt(line.strip()) for line in text.split("\n") if line.strip()]
    else:
        prompts = _json_prompts(text, path)
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    if {prompt.category for prompt in prompts} >= _SPEC_BENCH:
        return [
            prompt._replace(category="mt_bench") if prompt.category in _MT_BENCH else prompt
            for prompt in prompts
        ]
    return prompts


def take_per_category(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """At most `count` of each category, evenly spaced, as files tend to be sorted by topic."""
    members = defaultdict(list)
    for prompt in prompts:
        members[prompt.category].append(prompt)
    return [
        group[index * max(len(group), count) // count]
        for group in members.values()
        for index in range(min(len(group), count))
    ]


def _read_text(path: Path) -> str:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8: save it as that") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from None
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{path} has over {MAX_CHARACTERS:,} characters: take a part of it")
    if "\x00" in text:
        raise ValueError(f"{path} is not UTF-8 text: save it as that")
    return text


def _json_prompts(text: str, path: Path) -> list[Prompt]:
    prompts, skipped = [], []
    for place, entry in _json_entries(text, path):
        try:
            prompts.append(_prompt(entry, f"{path}, {place}"))
        except _UnusableError as error:
            skipped.append(f"{place}, {error}")
    if skipped:
        total = len(prompts) + len(skipped)
        warnings.warn(
            f"{path}: skipped {len(skipped)} of {total} entries. The first, {skipped[0]}",
            stacklevel=3,
        )
    return prompts


def _json_entries(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Reads one JSON value after another, as `.json` and `.jsonl` are each used for both."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while found := _NON_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except ValueError as error:
            raise ValueError(f"{path}, line {line} is not valid JSON: {error}") from None
        except RecursionError:
            raise ValueError(f"{path}, line {line} is nested too deeply") from None
        if isinstance(value, list) and not _is_conversation(value):
            yield from ((f"entry {number}", one) for number, one in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _prompt(entry: Any, place: str) -> Prompt:
    fields = entry if isinstance(entry, dict) else {"prompt": entry}
    if isinstance(fields.get("body"), dict):  # a request in OpenAI's batch format
        fields = fields | fields["body"]
    key = next((key for key in KEYS if isinstance(fields.get(key), str | list)), None)
    if key is None:
        raise ValueError(f"{place} has no text or list under any of {', '.join(KEYS)}")
    value = fields[key]
    if key == "instruction" and fields.get("input"):  # Alpaca
        value = f"{value}\n\n{fields['input']}"
    if not _is_conversation(value):
        # Later turns follow from the answer to the first.
        first = value[0] if isinstance(value, list) and value else value
        value = [{"role": "user"} | (first if isinstance(first, dict) else {"content": first})]
    return Prompt(_question(value), str(fields.get("category") or "all"))


def _is_conversation(value: Any) -> bool:
    def is_message(one: Any) -> bool:
        return isinstance(one, dict) and bool(
            one.keys() & {"role", "from"} and one.keys() & {"content", "value", "tool_calls"}
        )

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _question(messages: list[dict[str, Any]]) -> Question:
    """A request, which ends with the user's turn, whole; or a transcript's first question."""
    roles = [_ROLES.get(str(one.get("role", one.get("from"))).lower()) for one in messages]
    if "user" not in roles:
        raise _UnusableError("has no turn of the user's")
    first = roles.index("user")
    # ShareGPT's long chats were cut into parts, some of which begin with an answer.
    kept = [index for index in range(first) if roles[index] == "system"]
    kept += range(first, len(messages) if roles[-1] == "user" else first + 1)
    turns = [{"role": roles[index] or "", "content": _text(messages[index])} for index in kept]
    if not all(turn["role"] for turn in turns):
        raise _UnusableError("has a turn that isn't the system's, the user's or the assistant's")
    if not turns[-1]["content"].strip():
        raise _UnusableError("is empty")
    return turns if len(turns) > 1 else turns[0]["content"]


def _text(message: dict[str, Any]) -> str:
    content = message.get("content", message.get("value"))
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise _UnusableError("has content that isn't text")
    if _SURROGATE.search(text := "\n".join(texts)):
        raise _UnusableError("has half a character (a lone surrogate)")
    return text
