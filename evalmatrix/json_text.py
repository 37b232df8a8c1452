"""JSON at orjson's speed, with whole numbers of any length. orjson alone refuses or rounds those past 64 bits."""

import json
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import orjson

_LONG_NUMBER = re.compile(r"[0-9]{19}")


def dumps(value: Any, default: Callable[[Any], Any] | None = None, option: int | None = None) -> bytes:
    try:
        return orjson.dumps(value, default, option)
    except orjson.JSONEncodeError:
        return orjson.dumps(_spelt_out(value), default, option)


def loads(text: str | bytes) -> Any:
    """Raises `orjson.JSONDecodeError`, a `ValueError`, for what is not JSON."""
    value = orjson.loads(text)
    return json.loads(text) if _LONG_NUMBER.search(text if isinstance(text, str) else text.decode()) else value


def _spelt_out(value: Any) -> Any:
    if is_dataclass(value):
        return {item.name: _spelt_out(getattr(value, item.name)) for item in fields(value)}
    if isinstance(value, dict):
        return {key: _spelt_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelt_out(item) for item in value]
    return orjson.Fragment(str(value)) if type(value) is int else value
