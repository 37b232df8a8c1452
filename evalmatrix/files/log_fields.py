"""What a log says beside its messages: times, latency, what the judge should know, and fields to group by."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from evalmatrix.messages import Message
from evalmatrix.messages.values import is_empty, plain_key, structure_in
from evalmatrix.text import as_text

Record = dict[str, Any]

TRUTH_KEYS = ("ground_truth", "policy", "context", "contexts", "retrieval_context", "retrieved_contexts")
# These are matched against plain keys.
TIME = re.compile(
    r"date|@?(message|event)?(timestamp|datetime|time|ts)(utc|ms|iso)?|(created?|sent)(at|on|time|date)?(utc)?|(date|time)(created|sent|generated)"
)
_LATENCY = re.compile(r"(?:latency|responsetime)(ms|millis|milliseconds|s|sec|seconds)")
DAYS = ("%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%Y/%m/%d", "%m/%d/%y", "%d/%m/%y", "%d-%m-%Y", "%b %d %Y", "%d %b %Y", "")
CLOCKS = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M:%S %p", "%I:%M %p", "")
_CLOCK = re.compile(r"\d+:\d")
_HOLDERS = ("metadata", "meta")
_LONGEST_FIELD, _MOST_FIELDS = 200, 50


@lru_cache(maxsize=1024)
def _timing_keys(keys: tuple[str, ...]) -> tuple[list[str], list[tuple[str, int]]]:
    times = sorted((key for key in keys if TIME.fullmatch(plain_key(key))), key=lambda key: plain_key(key) == "date")
    units = ((key, _LATENCY.fullmatch(plain_key(key))) for key in keys)
    return times, [(key, 1 if unit[1].startswith("m") else 1000) for key, unit in units if unit]


def stamp(messages: Sequence[Message], item: Any, *, every: bool = True) -> None:
    """Gives the messages that were read from an item its time, or only the first of them, and its latency."""
    if not messages or not isinstance(item, dict):
        return
    times, latencies = _timing_keys(tuple(item))
    if times and (moment := next(filter(None, (_moment(item[key]) for key in times)), None)):
        for message in messages if every else messages[:1]:
            message.sent_at = message.sent_at or moment
    if not latencies or messages[-1].role == "user" or len({m.turn for m in messages if m.latency_ms is not None}) > 1:
        return  # beside turns that have their own, it may be their total
    for key, scale in latencies:
        with suppress(TypeError, ValueError, OverflowError):
            if 0 <= (latency := float(item[key]) * scale) < math.inf:
                messages[-1].latency_ms = latency


def _moment(value: Any) -> datetime | None:
    """Of a date and time, or of a count since 1970. One with no zone is taken as UTC."""
    with suppress(TypeError, ValueError, OverflowError):
        number = float(value)
        seconds = next((number / unit for unit in (1, 1e3, 1e6, 1e9) if 1e8 < number / unit < 1e10), None)
        return datetime.fromtimestamp(seconds, UTC) if seconds else None
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(str(value).removesuffix(" UTC"))
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    text = " ".join(str(value)[:60].replace(",", " ").split())
    at = found.start() if (found := _CLOCK.search(text)) else len(text)
    day = _only_reading(text[:at].strip(), DAYS[:-1])
    clock = day and _only_reading(text[at:], CLOCKS)
    return datetime.combine(day.date(), clock.time(), UTC) if day and clock else None


@lru_cache(maxsize=100_000)
def _only_reading(text: str, forms: tuple[str, ...]) -> datetime | None:
    """A date such as 1/2/2026 has two, and so gets none."""
    readings = set()
    for form in forms:
        with suppress(ValueError):
            readings.add(datetime.strptime(text, form))
    return readings.pop() if len(readings) == 1 else None


def ground_truth_of(records: Sequence[Record]) -> str | None:
    """Each distinct text once, from all the turns of a conversation."""
    parts: dict[str, None] = {}
    for key in TRUTH_KEYS:
        for value in (record[key] for record in records if not is_empty(record.get(key))):
            text = "\n".join(map(as_text, value)) if isinstance(value, list) else as_text(value)
            parts[text if key == "ground_truth" else f"{key.replace('_', ' ').capitalize()}: {text}"] = None
    return "\n\n".join(parts) or None


def tags_of(record: Record) -> list[str]:
    tags = structure_in(record.get("tags"))
    listed = re.split("[,;|]", tags) if isinstance(tags, str) else tags if isinstance(tags, list) else []
    return list(dict.fromkeys(text for tag in listed if (text := as_text(tag).strip())))


def fields_of(records: Sequence[Record], read: frozenset[str]) -> tuple[Record, set[str]]:
    """The short, single values on which the records agree, and the keys that are neither these nor among `read`."""
    found: Record = {}
    unused = set()
    for record in records:
        for key, value in _flat(record, read):
            if isinstance(value, str):
                value = as_text(value)
            is_short = isinstance(value, int | float) or (
                isinstance(value, str) and len(value) <= _LONGEST_FIELD and structure_in(value) is value
            )
            if not is_short or found.setdefault(key, value) != value:
                unused.add(key)
    names = [key for key in found if key not in unused]
    return {as_text(key): found[key] for key in names[:_MOST_FIELDS]}, unused.union(names[_MOST_FIELDS:])


def _flat(record: Record, read: frozenset[str]) -> Iterator[tuple[str, Any]]:
    times, latencies = _timing_keys(tuple(record))
    for key, value in record.items():
        if key in read or is_empty(value) or value != value or key in times or any(key == k for k, _ in latencies):
            continue
        if key in _HOLDERS and isinstance(inner := structure_in(value), dict):
            listed = ((name, item) for name, item in inner.items() if not is_empty(item))
            yield from ((f"{key}.{name}" if name in record else name, item) for name, item in listed)
        else:
            yield key, value
