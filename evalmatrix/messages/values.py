"""Keys and values in one form, however an SDK or an export wrote them."""

import ast
import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from evalmatrix.text import parsed

_LONGEST_LITERAL = 1_000_000
_SIZED = (str, list, dict, tuple, Mapping)
_FENCED = re.compile(r"```(?:json)?\s*([\[{].*)```", re.DOTALL)
_FIELD = r"""(\w++)=('[^']*+'|"[^"]*+"|[\w.+-]++)"""
_PRINTED_OBJECT = re.compile(rf"(?:\w+\()?(?:{_FIELD},? ?)++\)?")
# In a printed dict: a text, an enum's member, a number in a wrapper, and a date or an id.
_PRINTED_VALUE = re.compile(
    r"""(?x) (?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+") | <\w++\.(?P<member>\w++):\ [^<>]++>
      | \b(?:Decimal|np\.\w++)\('?(?P<number>[\d.-]++|True|False)'?\)
      | \b(?:datetime\.\w++|UUID|ObjectId|Timestamp)\((?:[^()]|\([^()]*+\))*+\)"""
)
_ARRAY = re.compile(r"\[(?:'[^']*+'\s*+)++\]")
_FLAGS = dict.fromkeys(("true", "1", "1.0", "yes", "y", "t"), True)
_FLAGS |= dict.fromkeys(("false", "0", "0.0", "no", "n", "f"), False)
_FIELD_LINE = re.compile(r"(\w+): (.*)")


@lru_cache(maxsize=4096)
def plain_key(key: Any) -> str:
    """One spelling of `tool_calls`, `toolCalls` and `Tool calls`."""
    return re.sub(r"[\s_-]", "", str(key)).lower()


@lru_cache(maxsize=4096)
def words_in_key(key: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key))


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, _SIZED) and not value)


def as_flag(value: Any) -> bool | None:
    """True or false, as a model, a database or a spreadsheet writes it. None for any other value."""
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def filled(item: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that hold something, in their plain spelling. An SDK's object has every key, and most are None."""
    return {plain_key(key): value for key, value in item.items() if not is_empty(value)}


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no mapping or list, with the nearest key above it."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, str(name))
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, key)
    else:
        yield key, value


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
        if _ARRAY.fullmatch(text):  # as NumPy prints it, which Python would read as one text
            return re.findall(r"'([^']*)'", text)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text)
    return value


def unwrapped(result: Any) -> Any:
    """A tool's own value, out of a code block or of the one text part in which MCP sends it."""
    if isinstance(result, str) and (fenced := _FENCED.fullmatch(result.strip())):
        result = fenced[1]
    match result := structure_in(result):
        case {"content": [{"type": "text", "text": str() as text}]} | [{"type": "text", "text": str() as text}]:
            return unwrapped(text)
        case {"type": "text", "text": str() as text}:
            return unwrapped(text)
    return result.strip() if isinstance(result, str) else result


def fields_in(value: Any) -> Any:
    """The fields of a flat object as Python prints it, `Paid(success=False)`, or of lines such as `status: failed`."""
    if not isinstance(value, str) or not value:
        return value
    if value.startswith("{'") and len(value) < _LONGEST_LITERAL:  # with values such as `Decimal('5')`
        plain = _PRINTED_VALUE.sub(lambda m: m["text"] or m["number"] or repr((m["member"] or "?").lower()), value)
        return value if isinstance(found := structure_in(plain), str) else found
    if _PRINTED_OBJECT.fullmatch(value):
        return {key: text.strip("'\"") for key, text in re.findall(_FIELD, value)}
    lines = [_FIELD_LINE.fullmatch(line) for line in value.splitlines()]
    return {line[1]: line[2] for line in lines if line} if all(lines) else value
