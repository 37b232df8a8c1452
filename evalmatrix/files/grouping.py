"""Puts the rows of a log into their conversations, where each row is one message or one turn."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.exchanges import EARLIER_KEYS, INPUT_KEYS, OUTPUT_KEYS, first, history_key, is_unprompted
from evalmatrix.files.locations import Location
from evalmatrix.files.log_fields import TIME
from evalmatrix.files.row_order import COUNTER, ROW_ID, Row, columns_of, in_order, times_in
from evalmatrix.files.spool import Spool
from evalmatrix.messages.calls import call_id
from evalmatrix.messages.dialects import is_message, speaker_of
from evalmatrix.messages.failures import why_broken
from evalmatrix.messages.values import plain_key, structure_in

ROWS = " rows"  # marks a record whose messages were rows, and so hold its fields
TASK_KEYS = ("task_id", "task", "scenario")
SESSION_KEYS = ("conversation_id", "session_id", "thread_id")
_LABELS = (*TASK_KEYS, "trial", "agent")  # these part rows too, where every row has them
_OUTCOMES = ("reward", "goal", "finished")

# A span's many attributes allow fewer names than a log's keys: not the system's `thread.id`, nor an MCP session.
_SESSION_ATTRIBUTE = re.compile(r"(?i)^(?!mcp)(.*\.)?((session|conversation)[._]?id|thread_?id)$")
# These are matched against plain keys.
_SESSION = re.compile(
    r"(chat|user|bot|agent|client|external)?"
    r"(conversation|conv|convo|session|thread|chat|dialog|dialogue)\.?(s?id|uuid|guid|key|no|number|ref|ts)?"
    r"|(genai|langfuse|app|support|assistant|customer)\.?(conversation|session)\.?id|ticket(id|no|number)|callsid"
)
_PERHAPS_SESSION = re.compile(
    r"(call|interaction|case|contact|room|visit|episode|sender)(id|uuid|no|number)|sessionname"
)
_PERSON = re.compile(r"(user|customer|client|visitor)(id|uuid)")
_PLACEHOLDER = re.compile(
    r"(?i)[(<]?(?:default|no|none|null|nan|n/?a|undefined|unknown|anonymous|guest)(?:.?(?:session|thread))?[)>]?"
    r"|-|\\N|string|0{8}[0-]*"
)
_LONGEST_WAIT = 600  # seconds, within which a person's next question may go on from the last


def is_session_key(key: str) -> bool:
    return _SESSION.fullmatch(plain_key(key)) is not None


def is_session_attribute(key: str) -> bool:
    return _SESSION_ATTRIBUTE.search(key) is not None


def is_placeholder(id_: str) -> bool:
    """What a program logs where it has no id, so that many conversations may share it."""
    return _PLACEHOLDER.fullmatch(id_) is not None


def session_ids(row: dict[str, Any]) -> dict[str, str]:
    """By key. Beside another, `thread` is the logger's own."""
    ids = {
        key: str(id_) for key, id_ in row.items() if is_session_key(key) and isinstance(id_, str | int) and id_ != ""
    }
    return {key: id_ for key, id_ in ids.items() if key != "thread"} or ids


def grouped(rows: Iterator[Row], named: Collection[str]) -> Iterator[tuple[Location, list[Any]]]:
    """For each conversation, where it starts and the records of its turns. Rows wait on disk until all are seen.

    `named` are the fields that `--map` gave.
    """
    spool, count, are_messages = Spool(), 0, False
    filled: Counter[str] = Counter()
    for location, row in rows:
        are_messages = are_messages if count else _is_message_row(row)
        if are_messages and (not isinstance(row, dict) or history_key(row)):
            raise InputError(f"{location}: expected one message, as in the rows above")
        if not are_messages and not _is_turn_row(row):  # so no row is joined to another
            for where, whole in chain((kept for _, kept in spool.items()), [(location, row)], rows):
                yield where, [_oldest_first(where, whole)]
            return
        spool.add((location._replace(file=str(location.file)), row))
        filled.update([key for key, value in row.items() if value not in (None, "")])
        count += 1
    if not are_messages and not any(map(is_session_key, filled)):
        _refuse_loose_turns(spool, list(filled))
        yield from ((location, [row]) for _, (location, row) in spool.items())
        return
    for group in _conversations(spool, list(filled), {key for key in filled if filled[key] == count}, named):
        yield group[0][0], [_as_record(group)] if are_messages else [row for _, row in group]


def _oldest_first(location: Location, record: Any) -> Any:
    """A list of messages keeps its order, unless their times show that it is newest first."""
    key = history_key(record) if isinstance(record, dict) else None
    messages = structure_in(record[key]) if key else None
    if not messages or not all(isinstance(message, dict) for message in messages):
        return record
    rows = [(location, message) for message in messages]
    if speaker_of(messages[-1]) in ("user", "system"):
        is_reversed = in_order(rows) == rows[::-1]
    else:  # it may end as any conversation does, or with a greeting
        times = (times_in(rows, title) or [] for title in messages[0] if TIME.fullmatch(plain_key(title)))
        is_reversed = any(len(set(found)) > 1 and found == sorted(found, reverse=True) for found in times)
    return record | {key: messages[::-1]} if is_reversed else record


def _is_message_row(row: Any) -> bool:
    return is_message(row) and first(row, INPUT_KEYS[:4]) is None and not history_key(row)


def _is_turn_row(row: Any) -> bool:
    """One question with its answer. A row whose input is a list of messages holds the earlier turns already."""
    if not isinstance(row, dict) or history_key(row) or row.keys() & set(EARLIER_KEYS):
        return False
    if row.keys().isdisjoint(OUTPUT_KEYS) and not why_broken(row):
        return False
    data = structure_in(asked := first(row, INPUT_KEYS))
    if isinstance(data, list | dict) and isinstance(asked, str) and asked != row.get("request"):  # a user may type JSON
        return not (any(map(is_message, data)) if isinstance(data, list) else is_message(data) or history_key(data))
    return isinstance(data, str) or is_unprompted(row)


def _is_full(rows: Sequence[Row], key: str) -> bool:
    return all(row.get(key) not in (None, "") for _, row in rows)


def _session_keys(rows: Sequence[Row]) -> list[str]:
    return [key for key in columns_of(rows) if is_session_key(key)]


def _parted(rows: Sequence[Row], keys: Sequence[str]) -> list[list[Row]]:
    keys = [key for key in keys if _is_full(rows, key)]
    groups: dict[tuple[str, ...], list[Row]] = {}
    for location, row in rows:
        groups.setdefault(tuple(str(row[key]) for key in keys), []).append((location, row))
    return list(groups.values())


def _conversations(spool: Spool, columns: list[str], full: set[str], named: Collection[str]) -> Iterator[list[Row]]:
    sessions = list(session_ids(dict.fromkeys(columns, 0)))
    parting = sessions or [key for key in columns if key in TASK_KEYS]
    if parting and not full.intersection(parting):
        location = next(location for _, (location, row) in spool.items() if row.get(parting[0]) in (None, ""))
        raise InputError(f"{location}: `{parting[0]}` is empty, so the row belongs to no conversation")
    keys = [key for key in parting if key in full]
    tickets = [key for key in keys if plain_key(key).startswith("ticket")]
    keys = [key for key in keys if key not in tickets] or keys
    places: defaultdict[tuple[str, ...], array[int]] = defaultdict(lambda: array("q"))
    for place, (_, row) in spool.items():
        places[tuple(str(row[key]) for key in keys)].append(place)
    own_id = next((key for key in columns if key in full and ROW_ID.fullmatch(plain_key(key))), None)
    for rows in (rows for session in places.values() for rows in _by_ticket(list(map(spool.take, session)), tickets)):
        rows = _without_copies(rows, own_id) if own_id else rows
        if sessions:
            _refuse_handoffs(rows, [key for key in ("agent", "task", "scenario") if key not in named])
        for group in _parted(rows, _LABELS):
            if not sessions:
                _refuse_unclear_sessions(group)
            yield in_order(group)


def _by_ticket(rows: list[Row], keys: list[str]) -> list[list[Row]]:
    """A ticket's id may be `N/A` until there is one, so only a second ticket parts a session."""
    ids = {key: {id_ for _, row in rows if not is_placeholder(id_ := str(row[key]))} for key in keys}
    parting = [key for key in keys if len(ids[key]) > 1]
    return _parted(rows, parting) if parting else [rows]


def _without_copies(rows: list[Row], key: str) -> list[Row]:
    """A queue may deliver a row twice. Only an id that no other row has tells that from a call that was made twice."""
    by_id = {str(row[key]): (location, row) for location, row in rows}
    if len(by_id) == len(rows) or any(_has_call_without_id(row) for _, row in rows):
        return rows
    return list(by_id.values()) if all(by_id[str(row[key])][1] == row for _, row in rows) else rows


def _has_call_without_id(row: dict[str, Any]) -> bool:
    """Such rows may be the several calls of one message."""
    calls = structure_in(row.get("tool_calls")) or []
    return not isinstance(calls, list) or not all(isinstance(call, dict) and call_id(call) for call in calls)


def _refuse_loose_turns(spool: Spool, columns: list[str]) -> None:
    """Turns that are numbered, or share an id, belong to conversations, so none can be judged as a whole one."""
    for key in (key for key in columns if _PERHAPS_SESSION.fullmatch(plain_key(key))):
        if max(Counter(str(row[key]) for _, (_, row) in spool.items() if row.get(key)).values(), default=0) > 1:
            raise _unclear_session(spool.take(0)[0], key)
    if time := next((key for key in columns if TIME.fullmatch(plain_key(key))), None):
        for key in (key for key in columns if _PERSON.fullmatch(plain_key(key))):
            _refuse_quick_turns(spool, key, time)
    for key in (key for key in columns if plain_key(key).startswith("turn") and COUNTER.fullmatch(plain_key(key))):
        numbers = {str(row.get(key)) for _, (_, row) in spool.items()}
        if {"1", "2"} <= numbers or {"0", "1"} <= numbers:
            raise InputError(
                f"{spool.take(0)[0].file}: its rows are numbered by {key!r}, and no column says which conversation "
                f"each is in. Name it, as in --map conversation_id=KEY, or add --map ignore={key}"
            )


def _refuse_quick_turns(spool: Spool, person: str, time: str) -> None:
    latest: dict[str, Row] = {}
    for _, (location, row) in spool.items():
        if row.get(person):
            this = location, {time: row.get(time)}
            moments = times_in([latest[who], this], time) if (who := str(row[person])) in latest else None
            if moments and 0 < abs(moments[1] - moments[0]) < _LONGEST_WAIT * (1000 if moments[0] > 1e11 else 1):
                raise _unclear_session(location, person)
            latest[who] = this


def _refuse_handoffs(rows: list[Row], keys: list[str]) -> None:
    """An agent or a task may change within a conversation. Parts that open alike are one script played by each."""
    for key in keys:
        for trial in _parted(rows, [label for label in _LABELS if label != key]):
            if len(parts := _parted(trial, [key])) > 1 and len(set(map(_opening, parts))) > 1:
                field = "agent" if key == "agent" else "task_id"
                raise InputError(
                    f"{parts[1][0][0]}: {key!r} changes within a conversation. If that starts another one, add "
                    f"--map {field}={key}; if not, --map ignore={key}"
                )


def _opening(rows: list[Row]) -> str:
    asked = (row for _, row in rows if speaker_of(row) in ("user", None))
    return str(next((first(row, ("content", *INPUT_KEYS)) for row in asked), None))


def _refuse_unclear_sessions(rows: list[Row]) -> None:
    """A value that some rows share may or may not part one conversation from the next."""
    for key in columns_of(rows):
        plain = plain_key(key)
        if TIME.fullmatch(plain) or COUNTER.fullmatch(plain) or re.search("tool|invocation|^content$", plain):
            continue
        parts = _parted(rows, [key])
        is_id = key == "id" or key.endswith(("_id", "Id"))
        has_both = all({"user", "assistant"} <= {speaker_of(row) for _, row in part} for part in parts)
        if 1 < len(parts) < len(rows) and (is_id or has_both):
            raise _unclear_session(rows[0][0], key)


def _unclear_session(location: Location, key: str) -> InputError:
    return InputError(
        f"{location.file}: if {key!r} tells conversations apart, add --map conversation_id={key}; "
        f"if not, --map ignore={key}"
    )


def _as_record(rows: list[Row]) -> dict[str, Any]:
    labels = {key: row[key] for _, row in rows for key in (*_LABELS, *_OUTCOMES) if row.get(key) not in (None, "")}
    name = next((rows[0][1][key] for key in _session_keys(rows) if _is_full(rows, key)), None)
    return labels | {"conversation_id": name, "messages": [row for _, row in rows], ROWS: True}
