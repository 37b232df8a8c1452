"""Which traces make one conversation."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from evalmatrix.files.grouping import is_placeholder
from evalmatrix.files.locations import Location
from evalmatrix.files.traces.content import fingerprint
from evalmatrix.files.traces.rebuild import History
from evalmatrix.files.traces.spans import Span, mapping_in, scalars, session_among

_BODY_KEYS = ("request", "req", "body", "payload")


@dataclass(slots=True)
class _Handler:
    """The top span of a trace, with the ids of sessions in its arguments and its result."""

    given: str | None
    returned: str | None
    renewed: str | None  # returned under the key of the one that it was given
    start: float
    names_session: bool  # in an attribute, which counts first


@dataclass(slots=True)
class Trace:
    id: str
    location: Location
    places: list[int] = field(default_factory=list)  # of its spans in their spool
    session: str | None = None
    session_start: float = float("inf")  # of the span that named it: a sub-agent may have a session of its own
    handler: _Handler | None = None
    is_unsure: bool = False  # its session's id may be several conversations'
    record: int | None = None  # the place of the conversation that it makes alone
    may_go_on: bool = False  # another trace was given its history

    def add(self, span: Span, place: int) -> None:
        self.places.append(place)
        self._name_session(span.session, span.start or 0)
        self.handler = _handler(span) or self.handler

    def extend(self, rest: "Trace") -> None:
        self.places += rest.places
        self._name_session(rest.session, rest.session_start)
        self.handler = self.handler or rest.handler

    def _name_session(self, session: str | None, start: float) -> None:
        if session and start < self.session_start:
            self.session, self.session_start = session, start


def conversations(traces: list[Trace], history_of: Callable[[Trace], History]) -> Iterator[list[Trace]]:
    """Each session's traces. One with no session goes on from the trace whose whole history it was given, or
    whose response it names, provided that the same holds of no other trace."""
    _follow_renewals(traces)
    _take_handlers_sessions(traces)
    sessions: defaultdict[str, list[Trace]] = defaultdict(list)
    ends: defaultdict[bytes | str, list[Trace]] = defaultdict(list)
    starts: defaultdict[bytes | str, list[Trace]] = defaultdict(list)
    sizes = Counter(trace.session for trace in traces)
    for trace in traces:
        if trace.session and sizes[trace.session] > 1:
            sessions[trace.session].append(trace)
            continue
        history = history_of(trace)
        if len(history.entries) > len(history.given):
            ends[fingerprint(history.entries)].append(trace)
            starts[_start_of(history)].append(trace)
            ends[history.response_id or ""].append(trace)
    for members in (members for id_, members in sessions.items() if is_placeholder(id_)):
        members[0].is_unsure = True
    for members in sessions.values() if ends else ():  # a handler may be given no id on the first turn
        first = min(members, key=lambda trace: trace.handler.start if trace.handler else 0)
        if first.handler and not first.handler.names_session and (first.handler.given or first.handler.returned):
            starts[_start_of(history_of(first))].append(first)
    pairs = ((ends[key][0], later[0]) for key, later in starts.items() if len(later) == len(ends[key]) == 1)
    # Some frameworks make up an id for each run. Traces that have one are not joined, but may lack later turns.
    following = {one.id: next_ for one, next_ in pairs if not one.session and (not next_.session or next_.handler)}
    for trace in (trace for key in starts for trace in ends[key]):
        trace.may_go_on = True
    joined = {trace.id for trace in following.values()}
    for trace in traces:
        if trace.session and trace.session in sessions:
            if (members := sessions[trace.session])[0] is trace and joined.isdisjoint(each.id for each in members):
                yield members
        elif trace.id not in joined:
            chain = [trace]
            while chain[-1].id in following:
                chain.append(following[chain[-1].id])
            yield chain[:-1] + sessions.get(chain[-1].session or "", chain[-1:])


def _start_of(history: History) -> bytes | str:
    return history.follows or fingerprint(history.given)


def _handler(span: Span) -> _Handler | None:
    """A tool's session may be another's."""
    if span.parent is not None or span.kind == "tool":
        return None
    given, returned = mapping_in(span.input), scalars(mapping_in(span.output))
    given = given | mapping_in(given.get("kwargs"))
    holders = [mapping_in(given.get("config")).get("configurable"), *map(given.get, _BODY_KEYS), given]
    given = {key: value for holder in holders for key, value in mapping_in(holder).items() if value not in (None, "")}
    returned = {key: value for key, value in returned.items() if not _asks_for_an_id(str(value))}
    renewed = {key: returned[key] for key in given if returned.get(key) not in (None, given[key])}
    narrower = {key: value for key, value in given.items() if "conversation" in key.lower()}  # than a browser's session
    ids = session_among(narrower | given), session_among(returned), session_among(renewed)
    return _Handler(*ids, span.start or 0, bool(span.session))


def _asks_for_an_id(given: str) -> bool:
    """What a client sends on the first turn."""
    return is_placeholder(given) or given.lower() in ("new", "0", "-1")


def _follow_renewals(traces: list[Trace]) -> None:
    """An id that was always renewed by the same one stands for that."""
    handlers = [trace.handler for trace in traces if trace.handler]
    renewals = {(handler.given, handler.renewed) for handler in handlers if handler.given and handler.renewed}
    times = Counter(old for old, _ in renewals)
    following = {old: new for old, new in renewals if times[old] == 1 and not _asks_for_an_id(old)}

    def latest(id_: str | None) -> str | None:
        seen = set()
        while id_ in following and id_ not in seen:
            seen.add(id_)
            id_ = following[id_]
        return id_

    for handler in handlers:
        handler.given, handler.returned = latest(handler.renewed or handler.given), latest(handler.returned)


def _take_handlers_sessions(traces: list[Trace]) -> None:
    """An id that a handler was given stands for the session that its spans name, if the two always go together.
    One that it only gave back counts if another trace has it too."""
    handled = [(trace, trace.handler) for trace in traces if trace.handler]
    uses = Counter(handler.given or handler.returned for _, handler in handled)
    pairs = {(handler.given, trace.session) for trace, handler in handled if handler.given and trace.session}
    ids, sessions = Counter(id_ for id_, _ in pairs), Counter(session for _, session in pairs)
    same = {id_: session for id_, session in pairs if ids[id_] == sessions[session] == 1}
    for trace, handler in handled:
        id_ = handler.given or (handler.returned if uses[handler.returned] > 1 and not trace.session else None)
        if id_ and not handler.names_session:
            is_shared_by_chance = uses[id_] > 1 and _asks_for_an_id(id_)
            trace.is_unsure = (id_ in ids or is_shared_by_chance) and id_ not in same
            trace.session = same.get(id_, id_)
