"""The exports of tracing tools, as conversations.

Each source is a module with `fits` and `spans`, which maps its records to the `Span` of `spans.py`. `rebuild.py` makes
one history of a session's spans, and `content.py` has their inputs and outputs read as messages.
"""

import logging
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.limits import too_deep
from evalmatrix.files.locations import Location
from evalmatrix.files.traces import langfuse, langsmith, otel
from evalmatrix.files.traces.content import as_chat, is_user
from evalmatrix.files.traces.rebuild import History
from evalmatrix.files.traces.spans import Span, in_time_order
from evalmatrix.text import counted, shorten

log = logging.getLogger(__name__)

_SOURCES = (langsmith, langfuse, otel)


@dataclass(slots=True)
class _Trace:
    location: Location
    offsets: list[int] = field(default_factory=list)  # of its spans in the scratch file
    session: str | None = None
    session_start: float = float("inf")  # of the span that named it: a sub-agent may have a session of its own


def is_trace(record: Any) -> bool:
    return isinstance(record, dict) and any(source.fits(record) for source in _SOURCES)


def from_traces(rows: Iterable[tuple[Location, Any]]) -> Iterator[tuple[Location, dict[str, Any]]]:
    """A record for each session, and for each trace that has none. Traces with no agent in them are passed over."""
    # A session's spans may lie anywhere in the file, so they wait on disk and only one session is in memory.
    with tempfile.TemporaryFile() as scratch:
        traces: dict[str, _Trace] = {}
        for location, span in _spans(rows):
            trace = traces.setdefault(span.trace, _Trace(location))
            trace.offsets.append(scratch.tell())
            pickle.dump(span, scratch)
            if span.session and (start := span.start or 0) < trace.session_start:
                trace.session, trace.session_start = span.session, start
        sessions: dict[tuple[bool, str], list[_Trace]] = {}
        for name, trace in traces.items():
            sessions.setdefault((bool(trace.session), trace.session or name), []).append(trace)

        def load(offset: int) -> Any:
            scratch.seek(offset)
            return pickle.load(scratch)

        found = partial = 0
        for (is_session, name), members in sessions.items():
            location = members[0].location
            try:
                record = _conversation(name, [list(map(load, trace.offsets)) for trace in members])
            except InputError as error:
                raise InputError(f"{location}: {'session' if is_session else 'trace'} {name}: {error}") from None
            except RecursionError:
                raise too_deep(location) from None
            if record["messages"]:
                found, partial = found + 1, partial + record.pop("is_partial")
                yield location, record
    if traces and not found:
        raise InputError(f"{location.file}: its spans hold no message and no tool call. Was their content recorded?")
    if partial:
        log.warning(
            "%s: %s cannot pass, since the file lacks spans that its traces list. Export the traces with all their "
            "observations or child runs.",
            *(location.file, counted(partial, "conversation")),
        )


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


def _conversation(name: str, traces: list[list[Span]]) -> dict[str, Any]:
    trees = [_tree(spans) for spans in traces]
    by_first = {id(roots[0]): roots for roots in trees}
    roots = [by_first[id(first)] for first in in_time_order([roots[0] for roots in trees])]
    history = History()
    for each in roots:
        history.add_trace(each)
    tops = [root for each in roots for root in each]
    spans = [span for root in tops for span in root.walk()]
    ids = {span.id for trace in traces for span in trace}
    is_partial = any(not ids.issuperset(span.expected) and not _lists_messages(span) for span in spans)
    system = [{"role": "system", "content": history.system}] if history.system and history.entries else []
    record = {
        "messages": system + as_chat(history.entries),
        "is_partial": is_partial,
        "conversation_id": name or None,
        "error": history.failure and shorten(history.failure, 200),
        "cost": sum(map(_cost, tops)) or None,
        "tags": list(dict.fromkeys(tag for span in spans for tag in span.tags)),
        "metadata": {key: value for span in reversed(spans) for key, value in span.metadata.items()},
    }
    stated = next((span.stated for span in spans if "finished" in span.stated), None)
    lost_its_end = not stated and any(span.kind == "turn" for span in spans)
    record |= stated or {}
    if is_partial or lost_its_end or not any(map(is_user, history.entries)):
        record["finished"] = False
    return {key: value for key, value in record.items() if value is not None}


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


def _lists_messages(span: Span) -> bool:
    """Such an output has the tool calls too, so the spans beneath it are not needed."""
    return isinstance(span.output, dict) and "messages" in span.output


def _cost(span: Span) -> float:
    return span.cost or sum(map(_cost, span.children))
