"""Importing names that an engine doesn't promise to keep."""

from collections.abc import Mapping
from importlib import import_module
from importlib.metadata import version
from typing import Any

Names = Mapping[str, tuple[str, str]]
"""Each name's module, and those of its members that a plug-in overrides or reads. An override of a
member that has been renamed would otherwise just never be called."""


def look_up(
    name: str, names: Names, engine: str, tested_version: str, refusal: type[Exception]
) -> Any:
    """What `name` is in the installed engine. Raises `refusal` if it has moved."""
    if name not in names:
        raise AttributeError(f"the plug-in takes nothing called {name!r} from {engine}")
    module, members = names[name]
    try:
        found = getattr(import_module(module), name)
        for member in members.split():
            getattr(found, member)
    except (ImportError, AttributeError) as error:
        raise refusal(
            f"Forerun's plug-in was tested on {engine} {tested_version}, and can't run on "
            f"{version(engine.lower())}, where {module}.{name} has changed: {error}"
        ) from error
    return found
