"""Values that do not match a check, but come so near that the check may have been written wrongly."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from evalmatrix.judging.phrases import find_phrase
from evalmatrix.judging.values import Comparison
from evalmatrix.messages.values import as_flag, leaves, plain_key, structure_in

_AMOUNT = re.compile(r"(?:\W{1,2}|[A-Z]{3} ?)?\d[\d.,' ]*\D{0,12}")
_NO_PLAIN_NUMBER = re.compile(r"(?![$€£]?-?[\d,]+(\.\d+)?$)[<>=\s]*(?:\W|[A-Z]{3} )?\d[\d.,' ]*\D{0,12}")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.]+(?P<zone>Z|[+-][\d:]+)?")


def near_argument(arguments: dict[str, Any], key: str, wanted: Any, comparison: Comparison) -> str | None:
    """What a call was given in place of the wanted value, if that may be the same. A loose comparison looks further."""
    given, is_loose = arguments.get(key), comparison.loose
    if (
        is_loose
        and isinstance(wanted, bool)
        and given
        and isinstance(given, str | int | float)
        and as_flag(given) is None
    ):
        return f"a {key!r} that is neither true nor false"
    if _cannot_be_compared(given, wanted):
        return f"another kind of value for {key!r} than the check has"
    if isinstance(wanted, str) and comparison.holds(given, _items(wanted)):
        return f"a list as {key!r}: write the check's value in brackets"
    if (
        is_loose
        and isinstance(wanted, str)
        and isinstance(given, str)
        and wanted.strip()
        and f" {_spaced(wanted)} " in f" {_spaced(given)} "
    ):
        return f"a {key!r} that holds the value among other words"
    listed = wanted if isinstance(wanted, list) else _items(wanted) if isinstance(wanted, str) else []
    if is_loose and len(listed) > 1 and not isinstance(given, list) and comparison.holds(listed, given):
        return f"one of the values of {key!r}: to forbid each, give each its own criterion"
    values = [leaf for _, leaf in leaves(wanted)]
    sought = values[0] if len(values) == 1 else wanted
    if is_loose or key not in arguments or (isinstance(given, str) and _AMOUNT.fullmatch(given)):
        for path, value in _nested({key: given} if key in arguments else arguments):
            if (plain_key(key) in plain_key(path) or sought not in (0, 1, None)) and _is_within(
                sought, value, comparison
            ):
                return f"the value of {key!r} within {path!r}, or in another form"
    return None


def is_near_result(value: Any, wanted: Any, comparison: Comparison, *, is_error: bool) -> bool:
    loosely = replace(comparison, loose=True)
    if isinstance(value, str) and isinstance(wanted, str) and not is_error and find_phrase(wanted, value):
        return True
    if not (isinstance(value, dict) and isinstance(wanted, dict)):
        return any(loosely.holds(structure_in(each), wanted) for each in (value, *dict(_nested(value)).values()))
    absent = wanted.keys() - value.keys()
    paths = [plain_key(path) for path, _ in _nested(value)]
    return (
        bool(loosely.holds(value, wanted))
        or any(_cannot_be_compared(value.get(key), item) for key, item in wanted.items())
        or any(plain_key(key) in path for key in absent for path in paths)  # as `verified` is in `data.is_verified`
    )


def _is_within(wanted: Any, value: Any, comparison: Comparison) -> bool:
    """Also as an item of a list that is written as text, as a number beside its unit, or punctuated otherwise."""
    if not isinstance(value, str):
        return bool(comparison.holds(value, wanted))
    if (
        (type(wanted) in (int, float) or _AMOUNT.fullmatch(str(wanted)))
        and _AMOUNT.fullmatch(value)
        and find_phrase(str(wanted), value)
    ):
        return True
    if isinstance(wanted, str) and (
        _unpunctuated(wanted) == _unpunctuated(value) or (_TIME.fullmatch(value) and value.startswith(wanted))
    ):
        return True
    return any(comparison.holds(item, wanted) for item in (value, _items(value)))


def _cannot_be_compared(given: Any, wanted: Any) -> bool:
    """Such as `{gt: 100}` or `50,00 €` with a number, or times of which only one has a zone."""
    if isinstance(wanted, dict):
        return isinstance(structure_in(given), str | int | float)
    if type(given) in (int, float):
        return isinstance(wanted, str) and bool(_NO_PLAIN_NUMBER.fullmatch(wanted))
    times = [_TIME.fullmatch(str(value)) for value in (given, wanted)]
    return bool(times[0] and times[1] and bool(times[0]["zone"]) != bool(times[1]["zone"]))


def _items(text: str) -> list[str]:
    return re.split(r"\s*[,;]\s*", text)


def _spaced(text: str) -> str:
    return " ".join(word.strip(".,;:!?'\"()") for word in text.casefold().split())


def _unpunctuated(text: str) -> str:
    """But for the point in a number."""
    return re.sub(r"[^\w.]|_|(?<!\d)\.|\.(?!\d)", "", text).casefold()


def _nested(data: Any, path: str = "", depth: int = 6) -> Iterator[tuple[str, Any]]:
    """Every value below it, with its path."""
    data = structure_in(data)
    for key, value in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        yield (inner := f"{path}.{key}".lstrip(".")), value
        yield from _nested(value, inner, depth - 1) if depth else ()
