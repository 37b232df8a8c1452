"""Joins the records of a session, each of which holds a part of its conversation."""

import heapq
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import accumulate, pairwise, starmap
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.exchanges import first, history_key
from evalmatrix.files.grouping import ROWS, SESSION_KEYS, TASK_KEYS, is_placeholder, session_ids
from evalmatrix.files.logged import Entry, LoggedConversation
from evalmatrix.files.spool import Spool
from evalmatrix.messages import Message
from evalmatrix.messages.leftovers import leftovers_in
from evalmatrix.text import parsed

Session = tuple[str, ...]

_LONGEST_PAUSE = timedelta(hours=1)  # within a conversation that goes on in the next file


class Sessions:
    def __init__(self, spool: Spool, named: Collection[str]) -> None:
        """`named` are the fields that `--map` gave."""
        self._spool, self._named = spool, named
        self._begun: dict[tuple[str | None, ...], tuple[Path, Entry, list[int]]] = {}  # with the places of its parts
        self._first_of: dict[tuple[Path, Session], Entry] = {}  # two agents that are compared open alike

    def start(self, session: Session, entry: Entry, path: Path) -> None:
        self._begun[entry.agent, *session] = path, entry, [entry.place]
        if not entry.agent or "agent" in self._named:
            return
        if (other := self._first_of.setdefault((path, session), entry)).agent != entry.agent:
            parts = (self._spool.take(each.place).messages for each in (other, entry))
            if len({next((m.content for m in part if m.role == "user"), "") for part in parts}) > 1:
                raise InputError(
                    "'agent' changes within its session. If that is one conversation, add --map ignore=agent; "
                    "if not, --map agent=agent"
                )

    def join(
        self, session: Session, part: LoggedConversation, path: Path, *, has_own_id: bool
    ) -> LoggedConversation | None:
        """Adds it to the earlier records of its session, if it is a further part of that conversation."""
        if (found := self._begun.get((part.agent, *session))) is None:
            return None
        file, entry, places = found
        parts: list[LoggedConversation] = [self._spool.take(entry.place), part]
        is_timed = all(map(times_of, parts))
        places_of: Callable[[LoggedConversation], list[Any]] = times_of if is_timed else attrgetter("numbers")
        before, after = map(places_of, parts)
        if before and after and before[0] < after[-1] < before[-1] and not _are_sides(*parts):  # it lies between them
            parts = [*map(self._spool.take, places), part]
        if all(map(places_of, parts)):
            parts.sort(key=lambda each: places_of(each)[-1])
        if file != path and not (is_timed and all(map(times_of, parts)) and all(starmap(_is_near, pairwise(parts)))):
            return None  # another file may use the same ids for other conversations
        if file != path and len({each.fields.get("model") for each in parts} - {None}) > 1:
            return None
        whole: LoggedConversation | None = parts[0]
        for later in parts[1:]:
            whole = whole and joined(whole, later, has_own_id=has_own_id)
        if whole is not None:
            if len(whole.messages) > max(len(each.messages) for each in parts):  # no one record holds it all
                self.refuse_placeholder(session, whole)
            places.append(self._spool.add(part))
            entry.place, entry.reward = self._spool.add(whole), whole.reward
        return whole

    def refuse_placeholder(self, session: Session, joined: LoggedConversation) -> None:
        is_vague = bool(session) and all(map(is_placeholder, session)) and "conversation_id" not in self._named
        if is_vague and joined.messages[-1].turn > 1:
            raise InputError(
                f"several turns have the session {session[0]!r}, which may stand for many conversations. If they are "
                "one, name its key, as in --map conversation_id=KEY; if each stands alone, add --map ignore=KEY"
            )


def session_of(record: dict[str, Any]) -> Session:
    """The ids that its other parts have too. None for a trial of a task, whatever it shares with others."""
    ids = session_ids(record["messages"][0] if ROWS in record else record)
    ids = {key: id_ for key, id_ in ids.items() if not is_placeholder(id_)} or ids
    if ids and history_key(record) and ROWS not in record:  # a further id, such as a ticket's, may come later
        key = next(key for key in (*SESSION_KEYS, *ids) if key in ids)
        ids = {key: ids[key]}
    # A conversation may span sessions, unless it is only numbered within its own.
    own = [
        id_ for key, id_ in ids.items() if "session" not in key.lower() and not re.fullmatch(r"[A-Za-z_-]*\d{1,3}", id_)
    ]
    return tuple(sorted({*(own or ids.values())})) if first(record, (*TASK_KEYS, "trial")) is None else ()


def times_of(logged: LoggedConversation) -> list[datetime]:
    return [message.sent_at for message in logged.messages if message.sent_at]


def _is_near(earlier: LoggedConversation, later: LoggedConversation) -> bool:
    return timedelta() <= times_of(later)[0] - times_of(earlier)[-1] < _LONGEST_PAUSE or _are_sides(earlier, later)


def _are_sides(one: LoggedConversation, other: LoggedConversation) -> bool:
    """Whether they span the same time and only one has the user's words, as with tables of messages and of calls."""
    if len({any(message.role == "user" for message in part.messages) for part in (one, other)}) == 1:
        return False
    ones, others = times_of(one), times_of(other)
    return bool(ones and others) and len({*ones, *others}) > 1 and ones[0] <= others[-1] and others[0] <= ones[-1]


def joined(earlier: LoggedConversation, later: LoggedConversation, *, has_own_id: bool) -> LoggedConversation | None:
    is_next = bool(later.follows) and later.follows == earlier.response_id
    messages: list[Message] | None
    if is_next:
        messages = _numbered(earlier.messages + [message for message in later.messages if message.role != "system"])
    elif _are_sides(earlier, later):
        messages = _interleaved(earlier, later)
    elif (messages := _continued(earlier.messages, later.messages, has_own_id=has_own_id)) is None:
        return None
    _keep_latencies(earlier.messages, messages)
    whole = replace(
        earlier if earlier.messages and messages[-1] is earlier.messages[-1] else later,
        messages=messages,
        follows=earlier.follows or (None if is_next else later.follows),
        has_gaps=earlier.has_gaps or later.has_gaps,
        failure=earlier.failure or later.failure,
        leftovers=_left_out([*earlier.messages, *later.messages], messages) | earlier.leftovers | later.leftovers,
        is_unclear=earlier.is_unclear or later.is_unclear,
        numbers=earlier.numbers + later.numbers,
        cost=None if earlier.cost is None or later.cost is None else earlier.cost + later.cost,
        ground_truth="\n\n".join(dict.fromkeys(filter(None, (earlier.ground_truth, later.ground_truth)))) or None,
    )
    whole.finished &= not whole.failure
    return whole


def _keep_latencies(earlier: list[Message], whole: list[Message]) -> None:
    """A later request's history repeats a reply without the time that it took."""
    timed: dict[int, list[Message]] = {}  # by turn
    for message in earlier:
        if message.latency_ms is not None:
            timed.setdefault(message.turn, []).append(message)
    for message in whole:
        if message.latency_ms is None and message.turn in timed:
            same = (m for m in timed[message.turn] if as_said([m]) == as_said([message]))
            message.latency_ms = next((m.latency_ms for m in same), None)


def _left_out(told: list[Message], kept: list[Message]) -> dict[str, str]:
    """What only a later record's history has, such as a reply from a template or a call's failure."""
    known = {message.content for message in kept}
    new = [message for message in told if message.content not in known]
    words = [message.content for message in new if message.role == "assistant"]
    return leftovers_in([{"history": {"content": words, "status": ["failed" for m in new if m.is_error]}}])


def _after_last_reply(earlier: list[Message], later: list[Message]) -> list[Message] | None:
    """What a history that was trimmed, summarised or reworded has after the message on which the earlier one ends."""
    if not earlier or earlier[-1].role != "assistant":
        return None
    (last,), own = as_said(earlier[-1:]), as_said([message for message in earlier if message.role == "assistant"])
    asked = next((message.content for message in reversed(earlier) if message.role == "user"), "")
    is_same_turn, after = True, None
    for place, message in enumerate(later[:-1]):
        if message.role == "user":
            is_same_turn = message.content in asked or asked in message.content
        elif message.role == "assistant" and (said := as_said([message])[0]) not in own:
            break
        elif message.role == "assistant" and said == last and is_same_turn:
            after = after if after and message.tool_calls else place + 1  # the next call may well be the same
    is_history = after and (earlier[-1].tool_calls or later[after].role == "user")
    return [message for message in later[after:] if message.role != "system"] if is_history else None


def _continued(earlier: list[Message], later: list[Message], *, has_own_id: bool) -> list[Message] | None:
    """One conversation from two records of a session, as when each request is logged with its history so far.

    None if the later one starts afresh, and so is another attempt.
    """
    old, new = as_said(earlier), as_said(later)
    if old != new and (old == new[: len(old)] or new == old[: len(new)]):
        return later if len(new) > len(old) else earlier
    asked, asks = ([m.content for m in part if m.role == "user"] for part in (earlier, later))
    last_old, last_new = ([m for m in part if m.turn == len(asked)] for part in (earlier, later))
    if asked == asks and len(last_old) < len(last_new) and as_said(last_old) == as_said(last_new[: len(last_old)]):
        return [m for m in earlier if m.turn < len(asked)] + last_new  # the next request of one turn
    if (rest := _after_last_reply(earlier, later)) is not None:
        return _numbered(earlier + rest)
    shared = next(count for count in reversed(range(max(len(asks), 1))) if not count or asked[-count:] == asks[:count])
    if not shared and asked[:1] == asks[:1]:
        return None
    if not shared and has_own_id:
        raise InputError(
            "it shares its session with an earlier record, and has an `id` of its own. If they are one conversation, "
            "add --map ignore=id; if not, --map ignore= with the session's key"
        )
    known = {call.name for message in earlier for call in message.tool_calls}
    if unseen := {call.name for m in later if m.turn <= shared for call in m.tool_calls} - known:
        raise InputError(f"its history has a call of {min(unseen)}, which the earlier records of its session lack")
    return _numbered(earlier + [m for m in later if m.turn > shared or (not shared and m.role != "system")])


def _interleaved(*parts: LoggedConversation) -> list[Message]:
    def placed(part: LoggedConversation) -> Iterator[tuple[datetime, int, Message]]:
        moment = times_of(part)[0]
        for message in part.messages:
            moment = message.sent_at or moment
            # Within one moment the user asks, tools run, and the agent answers.
            is_reply = message.role == "assistant" and not message.tool_calls
            yield moment, is_reply - (message.role == "user"), message

    return _numbered([message for *_, message in heapq.merge(*map(placed, parts), key=itemgetter(0, 1))])


def _numbered(messages: list[Message]) -> list[Message]:
    turns = accumulate(int(message.role == "user") for message in messages)
    return [m if m.turn == turn else replace(m, turn=turn) for m, turn in zip(messages, turns, strict=True)]


def as_said(messages: list[Message]) -> list[tuple[Any, ...]]:
    """A history may have a call's arguments spaced otherwise."""
    return [
        (m.role, m.content, [(call.id, call.name, parsed(call.arguments)) for call in m.tool_calls])
        for m in messages
        if m.role != "system"
    ]
