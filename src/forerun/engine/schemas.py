"""The limits on a JSON schema. Its compiler recurses, and a stack overflow ends the process."""

import json
from typing import Any

MAX_CHARACTERS = 1_000_000
MAX_VALUES = 100_000
MAX_NESTING = 120
MAX_PROPERTIES = 5_000
MAX_ALL_OF = 64
MAX_REFERENCE_DEPTH = 2_000


def schema_text(schema: dict[str, Any]) -> str:
    """The schema as JSON, if it is within the limits."""
    names: set[str] = set()
    # For each `$ref`, by base address, the deepest place where it stands. The compiler follows each
    # once, so however they are chained, it goes no deeper than the sum.
    references: dict[tuple[str, str], int] = {}
    values = 0
    to_visit: list[tuple[Any, int, str]] = [(schema, 1, "")]
    while to_visit:
        node, depth, base = to_visit.pop()
        values += len(node)
        _check("levels of nesting", depth, MAX_NESTING)
        _check("values", values, MAX_VALUES)
        if isinstance(node, dict):
            base += "".join(f" {one}" for one in _texts([node.get("$id"), node.get("id")]))
            for reference in _texts([node.get("$ref")]):
                references[base, reference] = max(depth, references.get((base, reference), 0))
            names.update(_texts(node.get("properties")), _texts(node.get("required")))
            if isinstance(node.get("allOf"), list | tuple):
                _check("parts in one allOf", len(node["allOf"]), MAX_ALL_OF)
        children = node.values() if isinstance(node, dict) else node
        to_visit += [(one, depth + 1, base) for one in children if _is_container(one)]
    _check("property names", len(names), MAX_PROPERTIES)
    _check(
        f"levels of nesting, summed over its {len(references):,} different $refs",
        sum(references.values()),
        MAX_REFERENCE_DEPTH,
    )
    try:
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"json_schema isn't JSON: {error}") from None
    _check("characters", len(text), MAX_CHARACTERS)
    return text


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list | tuple)


def _texts(values: Any) -> list[str]:
    return [one for one in values if isinstance(one, str)] if _is_container(values) else []


def _check(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"json_schema has more than {limit:,} {what}")
