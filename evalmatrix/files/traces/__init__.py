"""The exports of tracing tools, as conversations.

Each source is a module with `fits` and `spans`, which maps its records to the `Span` of `spans.py`. `rebuild.py` makes
one history of a session's spans: `content.py` has their inputs and outputs read as messages, `threads.py` tells which
model calls are the agent's, and `turns.py` puts each turn together.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from evalmatrix.errors import InputError
from evalmatrix.files.limits import too_deep
from evalmatrix.files.locations import Location
from evalmatrix.files.spool import Spool
from evalmatrix.files.traces import langfuse, langsmith, otel
from evalmatrix.files.traces.content import as_chat, fingerprint, is_user
from evalmatrix.files.traces.rebuild import History
from evalmatrix.files.traces.spans import Span, in_time_order, mapping_in, session_among
from evalmatrix.text import counted, shorten

log = logging.getLogger(__name__)

_SOURCES = (langsmith, langfuse, otel)


class _Handler(NamedTuple):
    """The top span of a trace, with the ids of sessions in its arguments and its result."""

    given: str | None
    returned: str | None
    start: float
    names_session: bool  # in an attribute, which counts first


@dataclass(slots=True)
class _Trace:
    id: str
    location: Location
    places: list[int] = field(default_factory=list)  # of its spans in their spool
    session: str | None = None
    session_start: float = float("inf")  # of the span that named it: a sub-agent may have a session of its own
    handler: _Handler | None = None
    is_unsure: bool = False  # its handler's id and its spans' session group the traces differently
    record: int | None = None  # the place of the conversation that it makes alone
    may_go_on: bool = False  # another trace was given its history

    def name_session(self, session: str | None, start: float) -> None:
        if session and start < self.session_start:
            self.session, self.session_start = session, start


def is_trace(record: Any) -> bool:
    return isinstance(record, dict) and any(source.fits(record) for source in _SOURCES)


class Traces:
    """A session's spans may lie anywhere, so they wait on disk and only one session is in memory."""

    def __init__(self) -> None:
        self.files: dict[Path, list[_Trace]] = {}
        self._spool = Spool()
        self._by_id: dict[str, _Trace] = {}

    def add(self, file: Path, rows: Iterable[tuple[Location, Any]]) -> None:
        traces: dict[str, _Trace] = {}
        for location, span in _spans(rows):
            trace = traces.setdefault(span.trace, _Trace(span.trace, location))
            trace.places.append(self._spool.add(span))
            trace.name_session(span.session, span.start or 0)
            trace.handler = _handler(span) or trace.handler
        self.files[file] = []
        for trace in traces.values():
            # An exporter may start its next file within a trace. Files that use the same ids repeat those of spans too.
            if trace.id and (begun := self._by_id.get(trace.id)) and self._ids(begun).isdisjoint(self._ids(trace)):
                begun.places += trace.places
                begun.name_session(trace.session, trace.session_start)
                begun.handler = begun.handler or trace.handler
            else:
                self._by_id[trace.id] = trace
                self.files[file].append(trace)

    def _ids(self, trace: _Trace) -> set[str]:
        return {span.id for span in map(self._spool.take, trace.places) if not span.is_event}

    def records(self, file: Path) -> Iterator[tuple[Location, dict[str, Any]]]:
        """One for each conversation that starts in the file. Traces with no agent in them are passed over."""
        records, found, partial = Spool(), 0, 0
        _take_handlers_sessions(self.files[file])
        for members in _conversations(self.files[file], self._spool, records):
            first = members[0]
            is_built = first.record is not None and len(members) == 1
            record = records.take(first.record or 0) if is_built else _rebuilt(members, self._spool)[0]
            if record["messages"]:
                found, partial = found + 1, partial + record.pop("is_partial")
                may_lack_turns = members[-1].may_go_on or any(trace.is_unsure for trace in members)
                yield first.location, record | ({"finished": False} if may_lack_turns else {})
        if self.files[file] and not found:
            raise InputError(f"{file}: its spans hold no message and no tool call. Was their content recorded?")
        if partial:
            log.warning(
                "%s: %s cannot pass, since the file lacks spans that its traces had. Export the traces with all their "
                "observations or child runs.",
                *(file, counted(partial, "conversation")),
            )


def _conversations(traces: list[_Trace], spool: Spool, records: Spool) -> Iterator[list[_Trace]]:
    """Each session's traces. One with no session goes on from the trace whose whole history it was given, or
    whose response it names, provided that the same holds of no other trace."""
    sessions: defaultdict[str, list[_Trace]] = defaultdict(list)
    ends: defaultdict[bytes | str, list[_Trace]] = defaultdict(list)
    starts: defaultdict[bytes | str, list[_Trace]] = defaultdict(list)
    for trace in traces:
        if trace.session:
            sessions[trace.session].append(trace)
            continue
        record, history = _rebuilt([trace], spool)
        trace.record = records.add(record)
        if len(history.entries) > len(history.given):
            ends[fingerprint(history.entries)].append(trace)
            starts[history.follows or fingerprint(history.given)].append(trace)
            ends[history.response_id or ""].append(trace)
    for members in sessions.values() if ends else ():  # a handler may be given no id on the first turn
        first = min(members, key=lambda trace: trace.handler.start if trace.handler else 0)
        if first.handler and not first.handler.names_session and (first.handler.given or first.handler.returned):
            history = _rebuilt([first], spool)[1]
            starts[history.follows or fingerprint(history.given)].append(first)
    following = {ends[key][0].id: later[0] for key, later in starts.items() if len(later) == len(ends[key]) == 1}
    for trace in (trace for key in starts for trace in ends[key]):
        trace.may_go_on = True
    joined = {trace.id for trace in following.values()}
    for trace in traces:
        if trace.session:
            if (members := sessions[trace.session])[0] is trace and joined.isdisjoint(each.id for each in members):
                yield members
        elif trace.id not in joined:
            chain = [trace]
            while chain[-1].id in following:
                chain.append(following[chain[-1].id])
            yield chain[:-1] + sessions.get(chain[-1].session or "", chain[-1:])


def _rebuilt(traces: list[_Trace], spool: Spool) -> tuple[dict[str, Any], History]:
    first, history = traces[0], History()
    try:
        spans = [list(map(spool.take, trace.places)) for trace in traces]
        return _record(first.session or first.id, spans, history), history
    except InputError as error:
        name = f"session {first.session}" if first.session else f"trace {first.id}"
        raise InputError(f"{first.location}: {name}: {error}") from None
    except RecursionError:
        raise too_deep(first.location) from None


def _spans(rows: Iterable[tuple[Location, Any]]) -> Iterator[tuple[Location, Span]]:
    source, trace_of = None, dict[str | None, str]()
    for number, (location, record) in enumerate(rows):
        source = source or next((source for source in _SOURCES if source.fits(record)), None)
        try:
            if source is None or not isinstance(record, dict):
                raise InputError("expected a trace or a span")
            for position, span in enumerate(source.spans(record)):
                span.id = span.id or f"{number}.{position}"
                if source is langsmith and not span.trace:  # older runs name only their parent
                    if span.parent not in trace_of:
                        raise InputError("a run has no `trace_id`, and its parent does not come before it")
                    span.trace = trace_of[span.parent]
                if source is langsmith:
                    trace_of[span.id] = span.trace
                yield location, span
        except InputError as error:
            raise InputError(f"{location}: {error}") from None
        except RecursionError:
            raise too_deep(location) from None


def _record(name: str, traces: list[list[Span]], history: History) -> dict[str, Any]:
    trees = [_tree(spans) for spans in traces]
    by_first = {id(roots[0]): roots for roots in trees}
    roots = [by_first[id(first)] for first in in_time_order([roots[0] for roots in trees])]
    tops = history.add_session(roots)
    spans = [span for root in tops for span in root.walk()]
    ids = {span.id for trace in traces for span in trace}
    is_partial = any(_lacks_spans(span, ids) for span in spans)
    system = [{"role": "system", "content": history.system}] if history.system and history.entries else []
    record = {
        "messages": system + as_chat(history.entries),
        "is_partial": is_partial,
        # A tool may have a span of another type, or one beneath a guardrail's.
        "spans": sorted({span.name for span in spans if span.kind == "other"} | _names_aside(roots))
        + history.leftovers,
        "conversation_id": name or None,
        "previous_response_id": history.follows,
        "error": history.failure and shorten(history.failure, 200),
        "cost": sum(map(_cost, tops)) or None,
        "tags": list(dict.fromkeys(tag for span in spans for tag in span.tags)),
        "metadata": {key: value for span in reversed(spans) for key, value in span.metadata.items()},
    }
    stated = next((span.stated for span in spans if "finished" in span.stated), None)
    lost_its_end = not stated and any(span.kind == "turn" for span in spans)
    record |= stated or {}
    if history.is_unclear:
        record |= {"is_unclear": True, "finished": False}
    if is_partial or lost_its_end or history.is_unsure or history.follows or not any(map(is_user, history.entries)):
        record["finished"] = False
    return {key: value for key, value in record.items() if value is not None}


def _handler(span: Span) -> _Handler | None:
    """A tool's session may be another's."""
    if span.parent is not None or span.kind == "tool":
        return None
    given, returned = mapping_in(span.input), mapping_in(span.output)
    given = given | mapping_in(given.get("kwargs"))
    given = mapping_in(mapping_in(given.get("config")).get("configurable")) | mapping_in(given.get("request")) | given
    renewed = {key: returned[key] for key in given if given[key] and returned.get(key)}  # as `new` or an old one is
    return _Handler(session_among(given | renewed), session_among(returned), span.start or 0, bool(span.session))


def _take_handlers_sessions(traces: list[_Trace]) -> None:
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
            trace.is_unsure = id_ in ids and id_ not in same
            trace.session = same.get(id_, id_)


def _names_aside(trees: list[list[Span]]) -> set[str]:
    level, names = [(root, False) for roots in trees for root in roots], set()
    for span, is_beneath in level:
        if is_aside := is_beneath or span.kind == "aside":
            names.add(span.name)
        level += [(child, is_aside) for child in span.children]
    return names


def _tree(written: list[Span]) -> list[Span]:
    """The spans that have no parent in the file, each with its children."""
    spans: dict[str, Span] = {}
    for span in written:
        if spans.setdefault(span.id, span) is not span:
            spans[span.id].update(span)
    roots: list[Span] = []
    for span in in_time_order(list(spans.values())):
        if span.is_event and span.kind == "other":
            span.kind = "model"
        (spans[span.parent].children if span.parent in spans else roots).append(span)
    reached = list(roots)
    for span in reached:
        reached += span.children
    if len(reached) < len(spans):
        raise InputError("its spans are one another's parents")
    return roots


def _lacks_spans(span: Span, ids: set[str]) -> bool:
    if isinstance(span.output, dict) and "messages" in span.output:  # these have the tool calls too
        return False
    return not ids.issuperset(span.expected) or (span.has_children and not span.children)


def _cost(span: Span) -> float:
    return span.cost or sum(map(_cost, span.children))
