"""The exports of tracing tools, as conversations.

Each source is a module with `fits` and `spans`, which maps its records to the `Span` of `spans.py`. `sessions.py`
groups the traces, and `rebuild.py` makes one history of a session's spans: `content.py` has their inputs and outputs
read as messages, `threads.py` tells which model calls are the agent's, and `turns.py` puts each turn together.
"""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.limits import too_deep
from evalmatrix.files.locations import Location
from evalmatrix.files.spool import Spool
from evalmatrix.files.traces import langfuse, langsmith, otel
from evalmatrix.files.traces.content import as_chat, is_user
from evalmatrix.files.traces.rebuild import History
from evalmatrix.files.traces.sessions import Trace, conversations
from evalmatrix.files.traces.spans import Span, in_time_order
from evalmatrix.text import counted, shorten

log = logging.getLogger(__name__)

_SOURCES = (langsmith, langfuse, otel)


def is_trace(record: Any) -> bool:
    return isinstance(record, dict) and any(source.fits(record) for source in _SOURCES)


class Traces:
    """A session's spans may lie anywhere, so they wait on disk and only one session is in memory."""

    def __init__(self) -> None:
        self.files: dict[Path, list[Trace]] = {}
        self._spool = Spool()
        self._by_id: dict[str, Trace] = {}

    def add(self, file: Path, rows: Iterable[tuple[Location, Any]]) -> None:
        traces: dict[str, Trace] = {}
        for location, span in _spans(rows):
            trace = traces.setdefault(span.trace, Trace(span.trace, location))
            trace.add(span, self._spool.add(span))
        self.files[file] = []
        for trace in traces.values():
            # An exporter may start its next file within a trace. Files that use the same ids repeat those of spans too.
            if trace.id and (begun := self._by_id.get(trace.id)) and self._ids(begun).isdisjoint(self._ids(trace)):
                begun.extend(trace)
            else:
                self._by_id[trace.id] = trace
                self.files[file].append(trace)

    def _ids(self, trace: Trace) -> set[str]:
        return {span.id for span in map(self._spool.take, trace.places) if not span.is_event}

    def records(self, file: Path) -> Iterator[tuple[Location, dict[str, Any]]]:
        """One for each conversation that starts in the file. Traces with no agent in them are passed over."""
        records, found, partial = Spool(), 0, 0

        def history_of(trace: Trace) -> History:
            record, history = _rebuilt([trace], self._spool)
            trace.record = records.add(record)  # since it may turn out to be the whole conversation
            return history

        for members in conversations(self.files[file], history_of):
            first = members[0]
            is_built = first.record is not None and len(members) == 1
            record = records.take(first.record or 0) if is_built else _rebuilt(members, self._spool)[0]
            if record["messages"]:
                found, partial = found + 1, partial + record["has_more"]
                record |= {"finished": False} if members[-1].may_go_on else {}
                record |= {"finished": False, "has_more": True} if any(trace.is_unsure for trace in members) else {}
                yield first.location, record
        if self.files[file] and not found:
            raise InputError(f"{file}: its spans hold no message and no tool call. Was their content recorded?")
        if partial:
            log.warning(
                "%s: %s cannot pass, since the file lacks spans that its traces had. Export the traces with all their "
                "observations or child runs.",
                *(file, counted(partial, "conversation")),
            )


def _rebuilt(traces: list[Trace], spool: Spool) -> tuple[dict[str, Any], History]:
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
        "has_more": is_partial,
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
