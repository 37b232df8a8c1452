"""Values that do not match a check, but come so near that the check may have been written wrongly."""

import re
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatch
from typing import Any

from evalmatrix.judging.phrases import find_phrase, folded
from evalmatrix.judging.result_words import NEGATION
from evalmatrix.judging.values import Comparison
from evalmatrix.messages.failures import shows_failure
from evalmatrix.messages.values import as_flag, leaves, plain_key, structure_in

_AMOUNT = re.compile(r"(?:\W{1,2}|[A-Z]{3} ?)?\d[\d.,' ]*\D{0,12}")
_NO_PLAIN_NUMBER = re.compile(r"(?![$€£]?-?[\d,]+(\.\d+)?$)[<>=\s]*(?:\W|[A-Z]{3} )?\d[\d.,' ]*\D{0,12}")
_AS_IF_A_PATTERN = re.compile(r"^[*@]|\*$|\w(?:\|| or )\w")
_PHONE, _SHORTEST_PHONE = re.compile(r"[+\d ().-]+"), 9  # digits
_DOMAIN = re.compile(r"(?:[\w-]+\.)+[A-Za-z]{2,}")
_DAY = re.compile(r"(\d{4})-\d\d-(\d\d)")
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
    if _cannot_be_compared(given, wanted) or _is_written_otherwise(given, wanted):
        return f"another kind of value for {key!r} than the check has"
    if isinstance(wanted, str) and comparison.holds(given, _items(wanted)):
        return f"a list as {key!r}: write the check's value in brackets"
    if is_loose and type(wanted) in (str, int) and isinstance(given, str) and _is_among_words(str(wanted), given):
        return f"a {key!r} that holds the value among other words"
    if is_loose and isinstance(wanted, str) and any(_is_its_address(wanted, str(each)) for _, each in leaves(given)):
        return f"a {key!r} that is the value with a prefix, such as a country's code or a subdomain"
    if is_loose and key == "to" and any(_is_within(wanted, arguments.get(copy), comparison) for copy in ("cc", "bcc")):
        return "the value of 'to' as the address for a copy"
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
    loosely, nested = replace(comparison, loose=True), [("", value), *_nested(value)]
    texts = (each for _, each in nested if isinstance(each, str))
    sought = wanted.get("error") if isinstance(wanted, dict) and len(wanted) == 1 else wanted
    may_be_meant = isinstance(sought, str) and (
        not is_error or sought is not wanted or NEGATION.search(sought) or shows_failure(sought)
    )
    if may_be_meant and any(find_phrase(str(sought), text) for text in texts):
        return True
    if isinstance(wanted, str) and isinstance(value, dict) and value.get(re.sub("(?i) ?= ?true$", "", wanted)) is True:
        return True
    if not (isinstance(value, dict) and isinstance(wanted, dict)):
        is_one_of = isinstance(wanted, list) and _cannot_be_compared(value, wanted)
        return is_one_of or any(loosely.holds(structure_in(each), wanted) for _, each in nested)

    def below(key: Any) -> list[Any]:  # as `verified` is in `data.is_verified`
        return [each for path, each in nested if plain_key(key) in plain_key(path)]

    def is_below(key: Any) -> bool:
        """A flag at the top is the answer, but a `status` there may be only the envelope's."""
        places = [value[key]] if isinstance(value.get(key), bool) else below(key)
        return any(_is_within(wanted[key], each, loosely) for each in places)

    return (
        bool(loosely.holds(value, wanted))
        or (wanted.keys().isdisjoint(value) and _is_its_mark(wanted, is_error))
        or any(_cannot_be_compared(value.get(key), item) for key, item in wanted.items())
        or any(map(below, wanted.keys() - value.keys()))
        or all(map(is_below, wanted))
    )


def is_only_its_value(value: str | bool, wanted: dict[str, Any], is_error: bool) -> bool:
    """Such as `It is confirmed` for `{status: confirmed}`, or an error's text for `{is_error: true}`."""
    are_found = (find_phrase(str(item), str(value)) for item in wanted.values())
    return _is_its_mark(wanted, is_error) or (not is_error and all(are_found))


def _is_its_mark(wanted: dict[str, Any], is_error: bool) -> bool:
    return (
        shows_failure(wanted) if is_error else list(map(plain_key, wanted)) == ["iserror"] and not any(wanted.values())
    )


def is_punctuated_otherwise(first: Any, second: Any) -> bool:
    return isinstance(first, str) and isinstance(second, str) and _unpunctuated(first) == _unpunctuated(second)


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
    is_that_day = isinstance(wanted, str) and _TIME.fullmatch(value) and value.startswith(wanted)
    if is_that_day or is_punctuated_otherwise(wanted, value):
        return True
    return any(comparison.holds(item, wanted) for item in (value, _items(value)))


def _cannot_be_compared(given: Any, wanted: Any) -> bool:
    """Such as `{gt: 100}` or `50,00 €` with a number, or times of which only one has a zone."""
    if isinstance(wanted, dict):
        return isinstance(structure_in(given), str | int | float)
    if isinstance(wanted, list):  # which may be meant as any one of these
        return len(wanted) > 1 and isinstance(given, str | int | float) and given in wanted
    for iso, other in ((wanted, given), (given, wanted)):
        if (day := _DAY.match(str(iso))) and isinstance(other, str) and not _DAY.match(other):
            numbers = {int(number) for number in re.findall(r"\d{1,4}", other)}
            return int(day[2]) in numbers and not numbers.isdisjoint((int(day[1]), int(day[1]) % 100))
    if isinstance(wanted, str) and isinstance(given, str | list) and _AS_IF_A_PATTERN.search(wanted):
        patterns = re.split(r"\|| or ", re.sub("^@(?=.+\\.)", "*@", wanted.lower()))
        return any(fnmatch(str(item).lower(), each) for each in patterns for _, item in leaves(given))
    if type(given) in (int, float) and re.match(
        r"(?i)(?:over|under|above|below|more|less|greater|at|between) \D*\d|\W?\d+ ?(?:-|–|to|\.\.) ?\W?\d+$",
        str(wanted),
    ):
        return True
    if type(given) in (int, float) or (str(wanted).startswith(("<", ">")) and _AMOUNT.fullmatch(str(given))):
        return isinstance(wanted, str) and bool(_NO_PLAIN_NUMBER.fullmatch(wanted))
    times = [_TIME.fullmatch(str(value)) for value in (given, wanted)]
    return bool(times[0] and times[1] and bool(times[0]["zone"]) != bool(times[1]["zone"]))


def _is_written_otherwise(given: Any, wanted: Any) -> bool:
    """Such as `yes` for true, `#A1` for `A1`, a time on the day, or another kind of apostrophe."""
    if isinstance(given, str) and isinstance(wanted, str):
        if given.lstrip("#") == wanted.lstrip("#") or (_DAY.fullmatch(wanted) and given.startswith(wanted)):
            return True
        return folded(given) == folded(wanted) and given.casefold() != wanted.casefold()
    return wanted == [given] or ({type(given), type(wanted)} == {bool, str} and as_flag(given) is as_flag(wanted))


def _items(text: str) -> list[str]:
    return re.split(r"\s*[,;]\s*", text)


def _is_among_words(wanted: str, text: str) -> bool:
    sought = r"\s+".join(map(re.escape, wanted.split()))
    return bool(sought) and re.search(rf"(?i)(?<![\w@])(?<!\w[.+-]){sought}(?![\w@]|[.+-]\w)", text) is not None


def _is_its_address(wanted: str, given: str) -> bool:
    if _PHONE.fullmatch(wanted) and _PHONE.fullmatch(given):
        shorter, longer = sorted((re.sub(r"\D", "", each).lstrip("0") for each in (wanted, given)), key=len)
        return len(shorter) >= _SHORTEST_PHONE and longer.endswith(shorter)
    return bool(_DOMAIN.fullmatch(wanted) and re.search(rf"(?i)[.@]{re.escape(wanted)}(?![\w-]|\.\w)", given))


def _unpunctuated(text: str) -> str:
    """But for the point in a number."""
    return re.sub(r"[^\w.]|_|(?<!\d)\.|\.(?!\d)", "", text).casefold()


def _nested(data: Any, path: str = "", depth: int = 6) -> Iterator[tuple[str, Any]]:
    """Every value below it, with its path."""
    data = structure_in(data)
    for key, value in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        yield (inner := f"{path}.{key}".lstrip(".")), value
        yield from _nested(value, inner, depth - 1) if depth else ()
