"""Validation errors that name the file, line, key and cause."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from evalmatrix.errors import InputError, suggest
from evalmatrix.files.locations import Locations, Step
from evalmatrix.text import shorten

T = TypeVar("T")
_MOST_SHOWN = 10
_EXPECTED = {
    "string_type": "text",
    "list_type": "a list",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "float_type": "a number",
    "float_parsing": "a number",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
}


def validated(build: Callable[[Any], T], data: Any, locations: Locations) -> T:
    """Calls `build(data)`, and turns validation errors into one InputError.

    Where a file has a number and the model wants text, as with `42` in a script, it tries again with the text.
    """
    while True:
        try:
            return build(data)
        except ValidationError as failure:
            errors = [(error, list(locations.along(data, _place(error)))) for error in failure.errors()]
        if not sum(_read_as_meant(error, steps[-1], locations) for error, steps in errors if steps):
            break
    # Every branch of a union complains; the project's own message, or else the first, says it best.
    told: dict[tuple[Any, ...], str] = {}
    for error, steps in errors:
        missing = error["loc"][-1:] if error["type"] == "missing" else ()
        place = (*(step.key for step in steps), *missing)
        if place not in told or error["type"] == "problem":
            where = steps[-1].location if steps else locations.get(data)
            told[place] = ": ".join(str(part) for part in (where, _path(steps), _cause(error)) if part)
    lines = list(told.values())
    more = [f"... and {len(lines) - _MOST_SHOWN:,} more"] if len(lines) > _MOST_SHOWN else []
    raise InputError("\n".join(lines[:_MOST_SHOWN] + more))


def _place(error: ErrorDetails) -> tuple[str | int, ...]:
    return (*error["loc"], *error.get("ctx", {}).get("place", ()))


def _read_as_meant(error: ErrorDetails, step: Step, locations: Locations) -> bool:
    """In a file, a number where text belongs is text, and a key with no value is a key that was not set."""
    container, key, location = step
    if location is None or error["type"] not in (*_EXPECTED, "literal_error"):
        return False
    if isinstance(container, dict) and key not in container:
        return False
    value, own = container[key], locations.get(container, key)
    if value is None and isinstance(container, dict):
        del container[key]
        return True
    typed = own.typed if own and own.typed is not None else str(value) if type(value) is int else None
    if error["type"] in ("string_type", "list_type") and typed is not None and isinstance(value, int | float | None):
        container[key] = typed
        return True
    return False


def _path(steps: list[Step]) -> str:
    """Like `scenarios['in-window'].criteria[0].type`: a name is easier to find than a position."""
    path = ""
    for container, key, _ in steps:
        if isinstance(key, str):
            path += f".{shorten(key, 60)}"
        else:
            entry = container[key]
            name = entry.get("name") or entry.get("id") if isinstance(entry, dict) else None
            path += f"[{shorten(name, 60)!r}]" if isinstance(name, str) else f"[{key}]"
    return path.removeprefix(".")


def _cause(error: ErrorDetails) -> str:
    kind, value = error["type"], error["input"]
    if kind == "missing":
        return f"`{error['loc'][-1]}` is missing"
    if kind in ("problem", "value_error"):
        return error["msg"].removeprefix("Value error, ")
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", error["ctx"]["expected"])
        return f"{_shown(value)} is not a choice. {suggest(str(value), choices)}"
    if kind == "string_type" and isinstance(value, dict):
        return "expected text, not a mapping. In YAML, put quotes around text that holds ': '"
    if kind in _EXPECTED:
        return f"expected {_EXPECTED[kind]}, not {_shown(value)}"
    cause = error["msg"].replace("Input should", "must")
    return f"{cause}, not {_shown(value)}" if isinstance(value, int | float | str) else cause


def _shown(value: Any) -> str:
    if isinstance(value, str | int | float | None):
        return shorten(repr(value), 60)
    return "a mapping" if isinstance(value, dict) else f"a {type(value).__name__}"
