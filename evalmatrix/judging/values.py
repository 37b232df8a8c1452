"""Whether a call's arguments or result hold the values that a check wants."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
from typing import Any

from evalmatrix.judging.phrases import folded
from evalmatrix.messages.values import as_flag, structure_in
from evalmatrix.secrets import MASK

# The same value as a model may write it: #B2, $50.00, Ann <ann@example.com>.
_DRESSED = re.compile(r"[#$€£]?(\d+)(?:\.00?)?|[$€£](\d+\.\d+)|#([\w-]+)|[^<>@,]*<([^<>@\s]+@[^<>\s]+)>")
_DECIMAL = re.compile(r"\d+\.\d0")
_GROUPED = re.compile(r"[$€£]?(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?)")
_CLOCK = re.compile(r"(?i)\d\d?(?::\d\d){1,2}( ?[ap]m)?|\d\d? ?[ap]m")
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d(?:[Tt ]\d\d:[\d:.]+(?:[Zz]|[+-][\d:]+)?)?")


@dataclass(frozen=True)
class Comparison:
    loose: bool = False  # letter case and padding make no difference
    in_order: bool = False
    among_others: bool = False  # a list may hold more than is wanted, and one value stands for a list of it
    mask_fits: bool = False  # a masked secret stands for any text

    def holds(self, actual: Any, wanted: Any) -> bool | None:
        """None if the answer turns on a masked secret."""
        if self._contains(actual, wanted):
            return True
        return None if replace(self, mask_fits=True)._contains(actual, wanted) else False

    def _contains(self, actual: Any, wanted: Any) -> bool:
        if isinstance(wanted, dict | list):
            actual = structure_in(actual)  # models often write a nested argument as JSON text
        if self.among_others and isinstance(wanted, list | tuple | set) and wanted:
            items = actual if isinstance(actual, list) else [actual]
            if not self.in_order:
                return pair_up(items, list(wanted), self._contains)
            rest = iter(items)
            return all(any(self._contains(item, want) for item in rest) for want in wanted)
        if self.among_others and isinstance(actual, list) and not isinstance(wanted, list | tuple | set):
            return any(self._contains(item, wanted) for item in actual)
        if isinstance(wanted, dict):
            return isinstance(actual, dict) and all(self._has(actual, key, item) for key, item in wanted.items())
        if isinstance(wanted, list | tuple | set):
            if not isinstance(actual, list) or len(actual) != len(wanted):
                return False
            if self.in_order:
                return all(map(self._contains, actual, wanted))
            return pair_up(actual, list(wanted), self._contains)
        return self._equal(actual, wanted)

    def _has(self, actual: dict[Any, Any], key: Any, wanted: Any) -> bool:
        return any(self._equal(name, key) and self._contains(item, wanted) for name, item in actual.items())

    def _equal(self, actual: Any, wanted: Any) -> bool:
        if isinstance(actual, str) and MASK in actual:
            around = ".*".join(re.escape(self._plain(part)) for part in actual.split(MASK))
            return self.mask_fits and re.fullmatch(around, self._plain(str(wanted)), re.DOTALL) is not None
        if len({str(actual)[:1], str(wanted)[:1]} & {"$", "€", "£"}) == 2:
            return False
        actual, wanted = self._plain(actual), self._plain(wanted)
        if isinstance(actual, float) and not actual.is_integer():
            actual = float(f"{actual:.15g}")  # 0.1 + 0.2
        if isinstance(actual, bool) or isinstance(wanted, bool):
            if self.loose:
                return as_flag(actual) is as_flag(wanted)
            return str(actual).lower() == str(wanted).lower()
        if _MOMENT.fullmatch(str(actual)) and _MOMENT.fullmatch(str(wanted)):
            with suppress(ValueError):
                return _moment(str(actual)) == _moment(str(wanted))
        if _CLOCK.fullmatch(str(actual)) and _CLOCK.fullmatch(str(wanted)):
            return _clock(actual) == _clock(wanted)
        is_amount = isinstance(wanted, Decimal) or (self.loose and _DECIMAL.fullmatch(str(wanted)))  # "49.90" is "49.9"
        if isinstance(actual, str) == isinstance(wanted, str) and not is_amount:
            return bool(actual == wanted)
        # Models write 42 and "42" for the same order, and a prohibition must catch both.
        try:
            return _amount(actual) == _amount(wanted)
        except InvalidOperation:
            return bool(self._plain(str(actual)) == self._plain(str(wanted)))

    def _plain(self, value: Any) -> Any:
        if not (self.loose and isinstance(value, str)):
            return value
        text = " ".join(folded(value).split())
        return next(filter(None, dressed.groups())) if (dressed := _DRESSED.fullmatch(text)) else text


def _amount(value: Any) -> Decimal:
    return Decimal(found[1].replace(",", "") if (found := _GROUPED.fullmatch(str(value))) else str(value))


def _clock(text: str) -> list[int]:
    hour, *rest = map(int, re.findall(r"\d+", text))
    half = text[-2:].lower()
    return [hour % 12 + 12 * (half == "pm") if half in ("am", "pm") else hour, *rest, 0, 0][:3]


def _moment(text: str) -> datetime:
    """A date alone is its start, and a time with no zone is taken as UTC."""
    moment = datetime.fromisoformat(text.upper())
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def pair_up(actual: Sequence[Any], wanted: Sequence[Any], fits: Callable[[Any, Any], bool]) -> bool:
    """Whether each wanted item has an actual one of its own. Items can match several, so this looks for a matching."""
    owners: dict[int, int] = {}

    def place(want: int, tried: set[int]) -> bool:
        for index, item in enumerate(actual):
            if index not in tried and fits(item, wanted[want]):
                tried.add(index)
                if index not in owners or place(owners[index], tried):
                    owners[index] = want
                    return True
        return False

    return all(place(want, set()) for want in range(len(wanted)))
