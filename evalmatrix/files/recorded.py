"""Conversations that took place elsewhere: production logs, benchmark results and fixed data sets.

`records.py` gives a file's records, `titles.py` gives their keys our names, `grouping.py` joins the rows of one
conversation, `row_order.py` sorts them, `exchanges.py` reads them, and `request_log.py` and `sessions.py` join the
parts that were read.
A new log format is a function that rewords it as such records, like those of `tau.py`.
A new form of message belongs in `evalmatrix.messages`, where live replies get it too.
"""

import hashlib
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from evalmatrix import json_text
from evalmatrix.errors import InputError, ShapeError
from evalmatrix.files.documents import files_in
from evalmatrix.files.exchanges import READ_KEYS, first, read_exchanges
from evalmatrix.files.grouping import ROWS, SESSION_KEYS, TASK_KEYS, grouped, is_session_key
from evalmatrix.files.limits import too_deep
from evalmatrix.files.locations import Location
from evalmatrix.files.log_fields import fields_of, ground_truth_of, tags_of
from evalmatrix.files.logged import Entry, LoggedConversation
from evalmatrix.files.map_advice import keys_of, with_advice
from evalmatrix.files.rasa import from_tracker, is_tracker
from evalmatrix.files.records import SUFFIXES, Row, records_in
from evalmatrix.files.request_log import RequestLog, is_request
from evalmatrix.files.row_order import numbers_of
from evalmatrix.files.sessions import Session, Sessions, session_of
from evalmatrix.files.spool import Spool
from evalmatrix.files.tau import from_tau_bench
from evalmatrix.files.titles import Titles
from evalmatrix.files.traces import Traces, is_trace
from evalmatrix.messages.failures import is_set
from evalmatrix.text import as_text, short_digest, shorten
from evalmatrix.usercode.host import host_restored

__all__ = ["Entry", "Log", "LoggedConversation", "load_recorded"]

Record = dict[str, Any]
Records = Iterator[tuple[Location, list[Any]]]  # for each conversation, where it starts and the records of its turns

_ID_KEYS = ("id", *SESSION_KEYS, "custom_id", "name")
_READ = frozenset(
    (*READ_KEYS, *TASK_KEYS, *_ID_KEYS, "trial", "agent", "goal", "reward", "finished", "tags", "error", ROWS)
) | {"role", "content", "tool_call_id", "is_error", "choices", "answer", "assistant", "reward_losses"}
_READ |= {"spans", "is_unclear", "has_more"}  # of a trace
_NEXT_PAGE = ("has_more", "hasMore", "next_cursor", "nextCursor", "nextPageToken")
_SHOWN_RECORDS = 50


@dataclass(slots=True)
class _Labels:
    """What a record says of its place among the others."""

    location: Location
    task: str | None  # as in `Entry`
    has_own_id: bool
    has_task: bool
    has_trial: bool


class Log:
    """Every conversation in a file or folder, read once and kept on disk. No two share an agent, name and trial."""

    def __init__(self, path: Path, mapped: Any = None) -> None:
        self.unused_keys: set[str] = set()
        self._titles, self._spool, self._digest = Titles(mapped), Spool(), hashlib.sha256()
        self._top: list[Any] = []  # the first records of the file that is being read, as they were written
        self._has_reply = False
        self._sessions = Sessions(self._spool, self._titles.named)
        try:
            by_file = self._read_files(files_in(path, SUFFIXES))
            if not self._has_reply:
                raise ShapeError(
                    f"{path}: holds no reply of an agent's. Replies go under `output`, or among `messages`"
                )
        except InputError as error:
            raise InputError(with_advice(error, self._top)) from None
        self._titles.refuse_unfound(keys_of(self._top))
        self.entries = entries = list(chain.from_iterable(by_file.values()))
        if len(by_file) > 1 and len({(each.agent, each.name, each.trial) for each in entries}) < len(entries):
            # Task 0 of one file need not be task 0 of another.
            for file, found in by_file.items():
                for entry in found:
                    entry.name = f"{file.relative_to(path).as_posix()}/{entry.name}"
        if len({entry.agent for entry in entries}) == 1:
            for entry in entries:
                entry.agent = None

    def digest_of(self, entries: Sequence[Entry]) -> str:
        """Of all that was read, and of which entries these are."""
        digest = self._digest.copy()
        digest.update(json_text.dumps([(entry.agent, entry.name, entry.trial) for entry in entries]))
        return digest.hexdigest()[:16]

    def conversation(self, entry: Entry) -> LoggedConversation:
        logged: LoggedConversation = self._spool.take(entry.place)
        logged.name, logged.agent = entry.name, entry.agent
        logged.finished &= not (logged.follows or logged.has_gaps)
        return logged

    def _read_files(self, files: Sequence[Path]) -> dict[Path, list[Entry]]:
        by_file: dict[Path, list[Entry]] = {file: [] for file in files}
        traces = Traces()  # these wait for the last file, which may hold further spans of theirs
        for file in files:
            self._top = []
            rows = records_in(file, self._titles.columns)
            top = list(islice(rows, _SHOWN_RECORDS))
            if top and is_trace(top[0][1]):
                traces.add(file, chain(top, rows))
                continue
            self._top = [record for _, record in top]
            by_file[file] = self._read_file(file, grouped(map(self._titled, chain(top, rows)), self._titles.named))
        for file in traces.files:
            self._top = []
            rebuilt = map(self._titled, traces.records(file))
            by_file[file] = self._read_file(file, ((location, [record]) for location, record in rebuilt))
        return by_file

    def _titled(self, row: Row) -> Row:
        with _located(row[0]):
            return row[0], self._titles.applied(_reworded(row[1]))

    def _read_file(self, path: Path, records: Records) -> list[Entry]:
        entries: dict[tuple[str | None, str, int], Entry] = {}
        seen: Counter[tuple[str | None, str]] = Counter()
        stem = Path(path.name.removesuffix(".gz")).stem
        for logged, session, labels in self._parts(records, stem):
            with _located(labels.location):
                if session and (whole := self._sessions.join(session, logged, path, has_own_id=labels.has_own_id)):
                    self._digest.update(json_text.dumps(whole))
                    continue
                earlier = seen[logged.agent, logged.name]
                seen[logged.agent, logged.name] += 1
                if earlier and not labels.has_trial:
                    if labels.has_task:
                        logged.trial = earlier
                    else:
                        logged.name += f" ({earlier + 1})"
                if (key := (logged.agent, logged.name, logged.trial)) in entries:
                    raise InputError(f"trial {logged.trial} of {logged.name!r} is in the file twice")
                self._digest.update(json_text.dumps(logged))
                goal = logged.goal and sys.intern(logged.goal)
                entries[key] = Entry(key[1], key[2], key[0], logged.reward, goal, labels.task, self._spool.add(logged))
                if session:
                    self._sessions.start(session, entries[key], path)
        found = list(entries.values())
        if len(found) == 1 and found[0].name == f"{stem}-1":
            found[0].name = stem
        return found

    def _parts(self, records: Records, stem: str) -> Iterator[tuple[LoggedConversation, Session, _Labels]]:
        """Each is a conversation, or a part of its session's."""
        requests, has_requests = RequestLog(), False
        for number, (location, turns) in enumerate(records, 1):
            with _located(location):
                for turn in (turn for turn in turns if not isinstance(turn, dict)):
                    raise ShapeError(f"expected a conversation, not {shorten(as_text(turn), 40)!r}")
                record = {key: value for turn in turns for key, value in turn.items() if value not in (None, "")}
                if len(turns) > 1:
                    record.pop("id", None)  # of its last turn
                logged = _conversation(record, turns, by_place := f"{stem}-{number}")
                task = _task(logged, record) if logged.name == by_place or logged.name.isdigit() else None
                self._add_fields(logged, turns)
                self._has_reply = self._has_reply or any(message.role == "assistant" for message in logged.messages)
                session = session_of(record)
                if (len(turns) > 1 or ROWS in record) and logged.messages:
                    self._sessions.refuse_placeholder(session, logged)
                has_own_id = record.get("id") is not None and as_text(record["id"]) not in session
                labels = _Labels(location, task, has_own_id, first(record, TASK_KEYS) is not None, "trial" in record)
            is_logged = len(turns) == 1 and is_request(record)
            if has_requests := has_requests or is_logged:  # what follows waits too, to keep the file's order
                requests.add(logged, session, labels, is_request=is_logged)
            else:
                yield logged, session, labels
        yield from requests.parts()

    def _add_fields(self, logged: LoggedConversation, turns: list[Record]) -> None:
        holders = turns[0]["messages"] if ROWS in turns[0] else turns
        logged.ground_truth = ground_truth_of(holders)
        logged.tags = list(dict.fromkeys(tag for holder in holders if "tags" in holder for tag in tags_of(holder)))
        own, unused = fields_of(holders, _READ)
        self.unused_keys |= unused
        own = {key: value for key, value in own.items() if as_text(value) != logged.name or not is_session_key(key)}
        moment = next((message.sent_at for message in logged.messages if message.sent_at), None)
        waits = [message.latency_ms for message in logged.messages if message.latency_ms is not None]
        derived = {
            "date": moment and moment.date().isoformat(),
            "latency_ms": sum(waits) / len(waits) if waits else None,
            "cost": logged.cost,
            "tag": logged.tags or None,
        }
        logged.fields = own | {name: value for name, value in derived.items() if value is not None}


@host_restored()
def load_recorded(path: Path | str, mapped: Any = None) -> list[LoggedConversation]:
    """All of a log in memory."""
    log = Log(Path(path), mapped)
    return list(map(log.conversation, log.entries))


def _reworded(record: Any) -> Any:
    if not isinstance(record, dict):
        return record
    return from_tau_bench(record) if "traj" in record else from_tracker(record) if is_tracker(record) else record


@contextmanager
def _located(location: Location) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (f"{location}: {error}",)  # its kind tells which advice fits
        raise
    except RecursionError:
        raise too_deep(location) from None


def _task(logged: LoggedConversation, record: Record) -> str | None:
    """A digest of the goal, or else of the opening. The trials of a task of several turns may each open differently."""
    said = [message.content for message in logged.messages if message.role == "user"]
    if not logged.goal and (not said or (len(said) > 1 and first(record, TASK_KEYS) is not None)):
        return None
    return short_digest(" ".join((logged.goal or said[0]).split()))[:8]


def _conversation(record: Record, turns: list[Record], default_name: str) -> LoggedConversation:
    exchange = read_exchanges(turns)
    messages, finished = exchange.messages, False if exchange.failure else record.get("finished")
    if not (is_stated := isinstance(finished, bool)):
        # A log that stops anywhere but on the agent's reply may have lost its end.
        finished = any(last.role == "assistant" and last.content and not last.tool_calls for last in messages[-1:])
    trial = _number(record, "trial") or 0
    if trial < 0 or trial != int(trial) or trial > 1e9:
        raise InputError(f"`trial` must be a whole number from 0, not {trial:g}")
    names = (record.get(key) for key in chain(TASK_KEYS, _ID_KEYS, filter(is_session_key, record)))
    name = next((name for name in names if isinstance(name, str | int | float)), None)
    goal, agent = record.get("goal"), record.get("agent")
    return LoggedConversation(
        name=default_name if name is None else as_text(name),
        trial=int(trial),
        messages=messages,
        reward=_number(record, "reward"),
        goal=None if goal is None else as_text(goal),
        finished=bool(finished),
        is_unclear=record.get("is_unclear") is True,
        has_gaps=not (is_stated and finished) and (exchange.is_summarised or _has_more(record)),
        response_id=exchange.response_id,
        follows=None if is_stated and finished else exchange.follows,
        agent=None if agent is None else as_text(agent),
        cost=_cost(turns),
        leftovers=exchange.leftovers,
        numbers=numbers_of(record),
        reward_losses=as_text(record.get("reward_losses", "")) or None,
        failure=exchange.failure and f"a turn of the agent's did not end normally ({exchange.failure})",
    )


def _has_more(record: Record) -> bool:
    """Whether it is one page of the conversation."""
    holders = (holder for holder in (record, record.get("pagination")) if isinstance(holder, dict))
    marks = (holder[key] for holder in holders for key in _NEXT_PAGE if holder.get(key) is not None)
    return (mark := next(marks, None)) is True or (isinstance(mark, str) and is_set(mark))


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
