"""Reading a config's options: ours, TensorRT-LLM's or vLLM's, from a file or a mapping."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from forerun.config.dialects import from_tensorrt_llm, from_vllm

__all__ = ["from_vllm", "options_of", "read_options"]

# A server's whole config is a few kilobytes, and four or five levels deep.
MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000

_SECTIONS = ("speculative_config", "speculative-config")


def options_of(source: str | PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """The options in a file or a mapping, under our names, for a config class to validate."""
    options = _section(source) if isinstance(source, Mapping) else read_options(source)
    return from_tensorrt_llm(from_vllm(options))


def read_options(path: str | PathLike[str]) -> dict[str, Any]:
    """The options in a JSON or YAML file, as written. YAML needs the `hf` extra.

    They stand alone, or under `speculative_config` among a server's other settings.
    """
    with open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    try:
        if len(content) > MAX_BYTES:
            raise ValueError(f"a config file has at most {MAX_BYTES // 1024} KiB")
        parse = _parse_json if Path(path).suffix.lower() == ".json" else _parse_yaml
        return _section(parse(content))
    except RecursionError:
        raise ValueError(f"{path}: it is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _parse_json(content: bytes | str) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        raise ValueError(f"not valid JSON: {error}") from None


def _parse_yaml(content: bytes) -> Any:
    import yaml

    def children(node: yaml.Node | None) -> Iterable[yaml.Node]:
        if isinstance(node, yaml.MappingNode):
            return (part for pair in node.value for part in pair)
        return node.value if isinstance(node, yaml.SequenceNode) else ()

    try:
        # Merge keys multiply as they load, so the limits are checked on the syntax tree first.
        nodes = _walk(yaml.compose(content, yaml.SafeLoader), children)
        if sum(len(node.value) for node in nodes if node) > 16 * MAX_BYTES:
            raise ValueError(f"its aliases expand to over {16 * MAX_BYTES // 1024} KiB")
        return yaml.safe_load(content)
    # PyYAML lets the last two out for a value that doesn't fit its tag, such as `!!bool 3`.
    except (yaml.YAMLError, LookupError, AttributeError) as error:
        raise ValueError(f"not valid YAML: {error}") from None


def _walk(root: Any, children: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Every value, once for each place where it stands, within the limits."""
    queue = [(root, 0)]
    for value, depth in queue:
        queue += [(child, depth + 1) for child in children(value)]
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if len(queue) > MAX_VALUES:
            raise ValueError(f"it has over {MAX_VALUES:,} values, with any aliases expanded")
        yield value


def _members(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, Mapping) else value if type(value) is list else ()


def _section(settings: Any) -> dict[str, Any]:
    """A disaggregated server's config has a section for each kind of worker, further down."""
    parents = [value for value in _walk(settings, _members) if isinstance(value, Mapping)]
    sections = [parent[key] for parent in parents for key in _SECTIONS if parent.get(key)]
    if any(section != sections[0] for section in sections):
        raise ValueError("it has several speculative_config sections that differ: keep one")
    if sections and isinstance(settings, Mapping):
        stray = {"decoding_type", "max_draft_len", "speculative_model", "num_speculative_tokens"}
        if names := sorted(stray & settings.keys()):
            raise ValueError(f"{names[0]} stands beside speculative_config: move it inside")
    options = sections[0] if sections else settings
    if sections and isinstance(options, str):  # as on vLLM's command line
        options = _parse_json(options)
    if not isinstance(options, Mapping) or options.keys() & _SECTIONS:
        raise ValueError("it holds no mapping of options")
    return dict(options)
