"""Puts the rows of one conversation in order, by their times and numbers."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import groupby, pairwise
from typing import Any

from dateutil import parser

from evalmatrix.errors import InputError
from evalmatrix.files.locations import Location
from evalmatrix.files.log_fields import CLOCKS, DAYS, TIME
from evalmatrix.messages.dialects import speaker_of
from evalmatrix.messages.values import leaves, plain_key

Row = tuple[Location, Any]
COUNTER = re.compile(
    r"(turn|message|msg|step)(index|idx|number|no|num|order)|turn(id)?|seq(uence)?(no|number|id)?|round|step|position|index"
)
ROW_ID = re.compile(r"(message|msg|event|row)?id")
_PERHAPS_ORDER = re.compile(rf"{ROW_ID.pattern}|idx|order|.+(edat|time|timestamp|date)")
_DAY = 86_400


def numbers_of(record: dict[str, Any]) -> list[float]:
    """The number of its turn, if it has one. A `step` or a `round` may start again in each turn."""
    keys = (key for key in record if COUNTER.fullmatch(plain := plain_key(key)) and plain.startswith(("turn", "seq")))
    return _counts([(Location(""), record)], next(keys, "")) or []


def columns_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(key for _, row in rows for key, value in row.items() if value not in (None, "")))


def in_order(rows: list[Row]) -> list[Row]:
    """By the columns of times and of turn numbers, and as they stand where those are equal."""
    columns = columns_of(rows) if len(rows) > 1 else []
    times = sorted((key for key in columns if TIME.fullmatch(plain_key(key))), key=lambda key: key != "date")
    found = {key: times_in(rows, key) for key in times}
    counters = sorted(
        (key for key in columns if COUNTER.fullmatch(plain_key(key))), key=lambda key: "turn" not in key.lower()
    )
    found |= {key: _counts(rows, key) for key in counters}
    if not (usable := [values for values in found.values() if values]):
        if times and speaker_of(rows[0][1]) == "assistant" and speaker_of(rows[-1][1]) == "user":
            raise InputError(f"{rows[0][0]}: the rows may be newest first. Write `{times[0]}` as 2026-03-01T09:00:00")
        for key in times:
            _refuse_unread_times(rows, key)
        _refuse_unclear_order(rows, columns)
        return rows
    ranks = list(zip(*usable, strict=True))
    if len(set(ranks)) == 1:  # such as the day, which tells nothing of the order
        _refuse_unclear_order(rows, columns)
    order = sorted(range(len(rows)), key=ranks.__getitem__)
    if ranks == sorted(ranks, reverse=True):
        ties = [[rows[index] for index in tie] for _, tie in groupby(order, ranks.__getitem__)]
        if len(ties) > 1 and not _run_forwards(ties, columns):
            return rows[::-1]
    elif ranks != sorted(ranks):
        asked = [rank for rank, (_, row) in zip(ranks, rows, strict=True) if speaker_of(row) in ("user", None)]
        if len(set(asked)) < len(asked):
            key = next(key for key, values in found.items() if values)
            raise InputError(
                f"{rows[0][0]}: `{key}` starts again. Give each conversation its own `conversation_id`, "
                f"or keep the file's order with --map ignore={key}"
            )
    return [rows[index] for index in order]


def _run_forwards(ties: list[list[Row]], columns: list[str]) -> bool:
    """Where the newest rows are first, whether those of one moment show that they are oldest first all the same."""
    ties = [tie for tie in ties if len(tie) > 1]
    ends = [(speaker_of(tie[0][1]), speaker_of(tie[-1][1])) for tie in ties]
    if any(start != "user" == end for start, end in ends):
        return False
    if any(start == "user" != end for start, end in ends):
        return True
    for key in (key for key in columns if _PERHAPS_ORDER.fullmatch(plain_key(key))):
        if rises := {a < b for tie in ties for a, b in pairwise(times_in(tie, key) or []) if a != b}:
            return rises == {True}
    return any(_is_call_and_sequel([row for _, row in tie]) for tie in ties)


def _is_call_and_sequel(rows: list[dict[str, Any]]) -> bool:
    """A call comes before its own result, and before the words that it led to."""
    calls, last = rows[0].get("tool_calls"), rows[-1]
    if not calls or last.get("tool_calls"):
        return False
    return str(last.get("tool_call_id") or "") in str([row.get("tool_calls") for row in rows])


def _refuse_unread_times(rows: list[Row], key: str) -> None:
    """The file's order stands only if the times that there are agree with it."""
    dated = [(location, row) for location, row in rows if re.search(r"\d\D+\d+\D+\d|\d{9}", str(row.get(key)))]
    if len({str(row[key]) for _, row in dated}) > 1 and (found := times_in(dated, key) or [1, 0]) != sorted(found):
        raise InputError(
            f"{rows[0][0]}: {key!r} cannot order the rows. Give each a time such as 2026-03-01T09:00:00, "
            f"or keep the file's order with --map ignore={key}"
        )


def _refuse_unclear_order(rows: list[Row], columns: list[str]) -> None:
    """A column such as `id` or `updated_at` need not be in time order, but is suspect if it mends the turns.

    Where each row is a whole turn, any order reads well, so times that go backwards are enough.
    """
    keys = [key for key in columns if _PERHAPS_ORDER.fullmatch(plain_key(key))]
    speakers = [speaker_of(row) for _, row in rows] if keys else []
    if any(speakers) and _takes_turns(speakers):
        return
    for key in keys:
        values = times_in(rows, key) or []
        is_time = plain_key(key).endswith(("edat", "time", "timestamp", "date"))
        if len(set(values)) < len(rows) or values == sorted(values) or (is_time and min(values) < 1e8):  # a duration
            continue
        by_key = [speaker for _, speaker in sorted(zip(values, speakers, strict=True))]
        if _takes_turns(by_key) if any(speakers) else is_time or values == sorted(values, reverse=True):
            raise InputError(
                f"{rows[0][0]}: the rows may be out of order. If {key!r} orders them, add --map timestamp={key}; "
                f"if not, --map ignore={key}"
            )


def _takes_turns(speakers: Sequence[str | None]) -> bool:
    """Whether the agent answers each of the user's messages."""
    said = [speaker for speaker in speakers if speaker in ("user", "assistant")]
    return ("user", "user") not in pairwise([*said, "user"])


def _counts(rows: list[Row], key: str) -> list[float] | None:
    try:
        return [float(row[key]) for _, row in rows]
    except (KeyError, TypeError, ValueError, OverflowError):
        return None


def times_in(rows: list[Row], key: str) -> list[float] | None:
    """None if they are not all moments."""
    if all(isinstance(row.get(key), dict) for _, row in rows):  # as MongoDB and Firestore wrap them
        rows = [(location, {key: next((value for _, value in leaves(row[key])), None)}) for location, row in rows]
    if numbers := _counts(rows, key):
        return numbers if plain_key(key) != "time" or min(numbers) > 1e8 else None  # a small `time` is a duration
    texts = [" ".join(str(row.get(key)).replace(",", " ").split()) for _, row in rows]
    with suppress(ValueError):
        return [_seconds(datetime.fromisoformat(text.removesuffix(" UTC"))) for text in texts]
    readings = []
    for form in (f"{day} {clock}".strip() for day in DAYS for clock in CLOCKS):
        with suppress(ValueError):
            readings.append([_seconds(datetime.strptime(text, form)) for text in texts])
    for is_day_first in (False, True) if not readings and all(":" in text for text in texts) else ():
        with suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):  # about names of zones
            readings.append([_seconds(parser.parse(str(row[key]), dayfirst=is_day_first)) for _, row in rows])
    # Of day first and month first, the reading that keeps a conversation together.
    moments = min(readings, key=lambda found: max(found) - min(found), default=None)
    if moments and max(moments) < 0 and max(moments) - min(moments) > _DAY / 2:  # times of day, across midnight
        return [moment + _DAY * (moment % _DAY < _DAY / 2) for moment in moments]
    return moments


def _seconds(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
