"""Conversations that took place elsewhere: production logs, benchmark results and fixed data sets.

A file holds records, and `exchanges.py` reads each as a conversation. A new log format is a function that rewords it
as such records, like those of `tau.py`, and a row in `_FILE_FORMATS` or `_RECORD_FORMATS`. A new form of message
belongs in `evalmatrix.messages`, where live replies get it too.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from evalmatrix import json_text
from evalmatrix.errors import InputError
from evalmatrix.files.documents import (
    LINE_SUFFIXES,
    files_in,
    numbered_lines,
    parse_json,
    read_text,
)
from evalmatrix.files.exchanges import HISTORY_KEYS, INPUT_KEYS, OUTPUT_KEYS, first, read_exchanges
from evalmatrix.files.grouping import SESSION_KEYS, TASK_KEYS, grouped
from evalmatrix.files.limits import MAX_RECORDED_BYTES, too_deep
from evalmatrix.files.locations import Location
from evalmatrix.files.tables import TABLE_SUFFIXES, read_table
from evalmatrix.files.tau import from_inspect, from_tau2, from_tau_bench
from evalmatrix.messages import Message
from evalmatrix.messages.dialects import is_message
from evalmatrix.text import as_text, parsed, shorten
from evalmatrix.usercode.host import host_restored

Record = dict[str, Any]

# By the key that marks the format: of a whole JSON file, and of one record in any file.
_FILE_FORMATS: dict[str, Callable[[Record], list[Record]]] = {"simulations": from_tau2, "samples": from_inspect}
_RECORD_FORMATS: dict[str, Callable[[Record], Record]] = {"traj": from_tau_bench}

_SUFFIXES = (".json", *LINE_SUFFIXES, *TABLE_SUFFIXES)
_ID_KEYS = ("id", *SESSION_KEYS, "custom_id", "name")
_COLUMNS = dict.fromkeys(("input", "output", "role", "content", *INPUT_KEYS, *OUTPUT_KEYS, *HISTORY_KEYS, *_ID_KEYS))


@dataclass(slots=True)
class LoggedConversation:
    name: str  # the task; its trials share it
    trial: int
    messages: list[Message]
    reward: float | None = None
    goal: str | None = None
    finished: bool = True  # it ended normally, so what it lacks did not happen
    agent: str | None = None  # only where the source holds more than one
    failure: str | None = None  # why the agent's last turn did not end normally
    cost: float | None = None  # in dollars, if the record states it


@host_restored()
def load_recorded(path: Path | str) -> list[LoggedConversation]:
    """Every conversation in a file or folder. No two share an agent, a name and a trial."""
    path = Path(path)
    by_file = {file: _read_file(file) for file in files_in(path, _SUFFIXES)}
    conversations = [logged for found in by_file.values() for logged in found]
    if not any(message.role == "assistant" for logged in conversations for message in logged.messages):
        raise InputError(f"{path}: holds no reply of an agent's. Replies go under `output`, or among `messages`")
    if len({(logged.agent, logged.name, logged.trial) for logged in conversations}) < len(conversations):
        # Task 0 of one file need not be task 0 of another.
        for file, found in by_file.items():
            for logged in found:
                logged.name = f"{file.relative_to(path).as_posix()}/{logged.name}"
    if len({logged.agent for logged in conversations}) == 1:
        for logged in conversations:
            logged.agent = None
    return conversations


def _read_file(path: Path) -> list[LoggedConversation]:
    records = grouped(_records(path))
    conversations: dict[tuple[str | None, str, int], LoggedConversation] = {}
    seen: Counter[tuple[str | None, str]] = Counter()
    for number, (location, given) in enumerate(records, 1):
        with _located(location):
            turns = [_as_record(turn) for turn in given]
            record = {key: value for turn in turns for key, value in turn.items() if value not in (None, "")}
            if len(turns) > 1:
                record.pop("id", None)  # of its last turn
            logged = _conversation(record, turns, path.stem if len(records) == 1 else f"{path.stem}-{number}")
            earlier = seen[logged.agent, logged.name]
            seen[logged.agent, logged.name] += 1
            if record.get("trial") in (None, "") and earlier:
                if first(record, TASK_KEYS) is None:
                    logged.name += f" ({earlier + 1})"
                else:
                    logged.trial = earlier
            if conversations.setdefault((logged.agent, logged.name, logged.trial), logged) is not logged:
                raise InputError(f"trial {logged.trial} of {logged.name!r} is in the file twice")
    return list(conversations.values())


def _as_record(given: Any) -> Record:
    record = {"messages": given} if isinstance(given, list) else given
    if not isinstance(record, dict):
        raise InputError(f"expected a conversation, not {shorten(as_text(record), 40)!r}")
    return next((reword(record) for key, reword in _RECORD_FORMATS.items() if key in record), record)


@contextmanager
def _located(location: Location) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
    except RecursionError:
        raise too_deep(location) from None


def _records(path: Path) -> list[tuple[Location, Any]]:
    if path.suffix.lower() in TABLE_SUFFIXES:
        rows = read_table(path, _COLUMNS, "conversations", MAX_RECORDED_BYTES)
        blank = dict.fromkeys((column for _, row in rows for column in row), "")
        return [(location, blank | row | _typed_cells(row)) for location, row in rows]
    text = read_text(path, MAX_RECORDED_BYTES)
    if path.suffix.lower() in LINE_SUFFIXES:
        return [(location, _parse(line, location)) for location, line in numbered_lines(text, path)]
    if path.suffix.lower() != ".json":
        raise InputError(f"{path}: expected a file that ends in one of {', '.join(_SUFFIXES)}")
    data = _parse(text, Location(path))
    if isinstance(data, dict) and (mark := next((k for k in _FILE_FORMATS if isinstance(data.get(k), list)), None)):
        with _located(Location(path)):
            data = _FILE_FORMATS[mark](data)
    elif isinstance(data, dict):
        listed = first(data, ("conversations", "data"))
        if not isinstance(listed, list) or any(map(is_message, listed)):
            return [(Location(path), data)]
        data = listed
    items = data if isinstance(data, list) else [data]
    return [(Location(path, number, unit="entry"), item) for number, item in enumerate(items, 1)]


def _typed_cells(row: dict[str, Any]) -> dict[str, Any]:
    switches: dict[str, bool] = {
        key: row[key].lower() in ("true", "yes", "y", "1") for key in ("finished", "is_error") if key in row
    }
    if row.get("error", "").lower() in ("false", "no", "n", "0"):  # any other text is the error itself
        switches["error"] = False
    return switches | {key: parsed(row[key]) for key in ("tool_calls", "tools_called") if key in row}


def _parse(text: str, location: Location) -> Any:
    with suppress(orjson.JSONDecodeError):
        return json_text.loads(text)
    # The slower parser accepts what Python's own logs hold, such as NaN, and names the line of a real mistake.
    return parse_json(text, location)


def _conversation(record: Record, turns: list[Record], default_name: str) -> LoggedConversation:
    exchange = read_exchanges(turns)
    messages, finished = exchange.messages, False if exchange.failure else record.get("finished")
    if not isinstance(finished, bool):
        # A log that stops anywhere but on the agent's reply may have lost its end.
        finished = not exchange.continued and any(
            last.role == "assistant" and last.content and not last.tool_calls for last in messages[-1:]
        )
    trial = _number(record, "trial") or 0
    if trial < 0 or trial != int(trial) or trial > 1e9:
        raise InputError(f"`trial` must be a whole number from 0, not {trial:g}")
    name, goal, agent = (first(record, keys) for keys in (TASK_KEYS + _ID_KEYS, ("goal",), ("agent",)))
    return LoggedConversation(
        name=default_name if name is None else as_text(name),
        trial=int(trial),
        messages=messages,
        reward=_number(record, "reward"),
        goal=None if goal is None else as_text(goal),
        finished=finished,
        agent=None if agent is None else as_text(agent),
        cost=_cost(turns),
        failure=exchange.failure and f"a turn of the agent's did not end normally ({exchange.failure})",
    )


def _cost(turns: list[Record]) -> float | None:
    """None unless every turn states it. A cost that is no number of dollars is only a note."""
    total = 0.0
    for turn in turns:
        holders = (
            turn,
            turn.get("usage"),
            isinstance(response := turn.get("response"), dict) and response.get("usage"),
        )
        stated = (first(holder, ("cost", "total_cost", "cost_usd")) for holder in holders if isinstance(holder, dict))
        try:
            total += float(next(cost for cost in stated if cost is not None))
        except (StopIteration, TypeError, ValueError, OverflowError):
            return None
    return total if 0 <= total < 1e9 else None


def _number(record: dict[str, Any], key: str) -> float | None:
    value = first(record, (key,))
    if value is None:
        return None
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"`{key}` must be a number, not {shorten(as_text(value), 40)!r}") from None
    return number if math.isfinite(number) else None
