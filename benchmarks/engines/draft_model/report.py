"""From one record per answer to tables of tokens per second."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

OURS, PLAIN = "Forerun, draft model", "Forerun, plain"

Record = dict[str, Any]
ByPrompt = Mapping[tuple[str, int], Record]


class Speed(NamedTuple):
    with_prefill: float
    decoding: float
    tokens_per_step: float


def speed_of(records: ByPrompt, ours: ByPrompt) -> Speed:
    """An answer that was `cut_short` is taken to go on at its own pace, to the length of ours."""
    tokens = first_tokens = prefill = decoding = steps = 0.0
    for key, record in records.items():
        decoded, stretch = record["tokens"] - record["first_tokens"], 1.0
        if record["cut_short"]:
            stretch = (ours[key]["tokens"] - record["first_tokens"]) / decoded
        first_tokens += record["first_tokens"]
        prefill += record["prefill_seconds"]
        tokens += stretch * decoded
        decoding += stretch * record["decode_seconds"]
        steps += stretch * record["decode_steps"]
    with_prefill = (first_tokens + tokens) / (prefill + decoding)
    return Speed(with_prefill, tokens / (decoding or 1), tokens / (steps or 1))


def compare(records: Sequence[Record]) -> dict[str, tuple[int, Speed, Speed]]:
    """For each contender: how many prompts it shares with ours, its speed on those, and ours."""
    runs: dict[str, dict[tuple[str, int], Record]] = defaultdict(dict)
    for record in records:
        runs[record["contender"]][record["file"], record["prompt"]] = record
    ours, compared = runs[OURS], {}
    for name, theirs in runs.items():
        if shared := theirs.keys() & ours.keys():
            speeds = (speed_of({key: run[key] for key in shared}, ours) for run in (theirs, ours))
            compared[name] = len(shared), next(speeds), next(speeds)
    return compared


def tables(records: Sequence[Record]) -> Iterator[str]:
    """Markdown lines: two tables for each file and temperature."""
    for file, temperature in sorted({(one["file"], one["temperature"]) for one in records}):
        chosen = [
            one for one in records if (one["file"], one["temperature"]) == (file, temperature)
        ]
        compared = compare(chosen)
        yield f"\n{file}, temperature {temperature}: tokens per second, and our gain\n"
        yield "| | Prompts | With prefill | Gain | Decoding alone | Gain | Tokens per step |"
        yield "|---" * 7 + "|"
        for name, (count, theirs, ours) in compared.items():
            pairs = zip(theirs[:2], ours[:2], strict=True)
            cells = " | ".join(f"{own:.1f} | {our / (own or 1):.2f}x" for own, our in pairs)
            yield f"| {name} | {count} | {cells} | {theirs.tokens_per_step:.2f} |"

        tasks = dict.fromkeys(one["task"] for one in chosen)
        by_task = [compare([one for one in chosen if one["task"] == task]) for task in tasks]
        yield f"\n| With prefill (decoding alone) | {' | '.join(tasks)} |"
        yield "|---" * (1 + len(tasks)) + "|"
        for name in compared:
            speeds = [task[name][1] if name in task else None for task in by_task]
            cells = " | ".join(f"{one[0]:.1f} ({one[1]:.1f})" if one else "" for one in speeds)
            yield f"| {name} | {cells} |"
