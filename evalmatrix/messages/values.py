"""Keys and values in one form, however an SDK or an export wrote them."""

import ast
import dataclasses
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from evalmatrix.text import parsed

_LONGEST_LITERAL = 1_000_000


@lru_cache(maxsize=4096)
def plain_key(key: Any) -> str:
    """One spelling of `tool_calls`, `toolCalls` and `Tool calls`."""
    return re.sub(r"[\s_-]", "", str(key)).lower()


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple | Mapping) and not value)


def filled(item: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that hold something, in their plain spelling. An SDK's object has every key, and most are None."""
    return {plain_key(key): value for key, value in item.items() if not is_empty(value)}


def as_data(value: Any) -> Any:
    """An SDK's object as a mapping, and anything else as it is."""
    if isinstance(value, dict | str):
        return value
    if hasattr(value, "model_dump"):
        return value.model_dump()
    return vars(value) if dataclasses.is_dataclass(value) and hasattr(value, "__dict__") else value


def structure_in(value: Any) -> Any:
    """The list or mapping that a text holds, as JSON or as Python prints it. Anything else stays as it is."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("{", "[")):
        return value
    if (found := parsed(text)) is not text:
        return found
    if text.startswith(("{'", "[{'", "['")) and len(text) < _LONGEST_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text)
    return value
