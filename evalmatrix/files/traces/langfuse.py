"""Langfuse: a trace's download, the traces, sessions and observations of its API, and its table exports."""

import re
from collections.abc import Iterator
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.traces.otel import refuse_tool_events
from evalmatrix.files.traces.spans import (
    Kind,
    Span,
    calls_among,
    link_responses,
    list_in,
    mapping_in,
    number,
    pick,
    scalars,
    seconds,
    session_among,
    text_of,
)
from evalmatrix.messages.values import filled, plain_key, structure_in
from evalmatrix.text import parsed

_KINDS: dict[str, Kind] = {
    "GENERATION": "model",
    "TOOL": "tool",
    "AGENT": "agent",
    **dict.fromkeys(("GUARDRAIL", "EVALUATOR", "EMBEDDING", "RETRIEVER"), "aside"),
    **dict.fromkeys(("SPAN", "EVENT", "CHAIN"), "other"),
}
_FIELDS = {"userid": "user_id", "environment": "environment", "release": "release", "version": "version"}


def fits(record: dict[str, Any]) -> bool:
    keys = set(map(plain_key, record))
    if traces := list_in(record.get("traces")):
        return isinstance(traces[0], dict) and fits(traces[0])
    if "observations" in keys and ("trace" in keys or {"id", "timestamp"} <= keys):
        return True
    if observations := list_in(record.get("observations")):
        return isinstance(observations[0], dict) and _is_observation(observations[0])
    is_trace = {"id", "timestamp", "input"} <= keys and bool(keys & {"htmlpath", "bookmarked", "projectid"})
    return is_trace or _is_observation(record)


def _is_observation(record: dict[str, Any]) -> bool:
    keys = set(map(plain_key, record))
    return "parentobservationid" in keys or ("traceid" in keys and str(record.get("type")) in _KINDS)


def spans(record: dict[str, Any]) -> Iterator[Span]:
    if traces := list_in(record.get("traces")):
        for trace in traces:
            yield from spans(mapping_in(trace))
        return
    if _is_observation(record):
        yield _observation(filled(record), "")
        return
    trace = filled(mapping_in(record.get("trace")) or record)
    observations = list_in(record.get("observations")) or list_in(trace.get("observations"))
    if "id" in trace:
        yield _trace(trace, observations)
    elif not observations:
        raise InputError(f"expected a trace or an observation of Langfuse's. This has {', '.join(list(record)[:10])}")
    for position, observation in enumerate(observations):
        if isinstance(observation, dict):
            yield _observation({"id": position} | filled(observation), str(trace.get("id", "")))


def _trace(trace: dict[str, Any], observations: list[Any]) -> Span:
    """A trace has an input and an output of its own, so it is the span above its observations."""
    scores = (filled(score) for score in list_in(trace.get("scores")) if isinstance(score, dict))
    start, latency = seconds(trace.get("timestamp")), number(trace.get("latency"))
    return Span(
        str(trace["id"]),
        _top(str(trace["id"])),
        name=str(trace.get("name", "")),
        start=start,
        end=start and latency and start + latency,
        input=_value(trace.get("input")),
        output=_value(trace.get("output")),
        session=text_of(trace.get("sessionid")) or session_among(mapping_in(trace.get("metadata"))),
        cost=number(trace.get("totalcost")),
        tags=list(map(str, list_in(trace.get("tags")))),
        metadata=scalars(mapping_in(trace.get("metadata")))
        | scalars({str(score.get("name")): pick(score, "stringvalue", "value") for score in scores})
        | _fields(trace),
        beside=calls_among(mapping_in(trace.get("metadata"))),
        has_children=any(number(trace.get(key)) for key in ("observationcount", "totalcost", "totaltokens")),
        expected=[item for item in observations if isinstance(item, str)],
    )


def _observation(keys: dict[str, Any], trace: str) -> Span:
    trace = str(keys.get("traceid", trace))
    attributes = mapping_in(mapping_in(keys.get("metadata")).get("attributes"))  # if OpenTelemetry brought it
    refuse_tool_events(str(keys.get("name")), attributes)
    tool = pick(attributes, "gen_ai.tool.name", "tool.name", "ai.toolCall.name")
    named = re.fullmatch(r"(?:execute_tool |tool: ?)(\S+)", str(keys.get("name")))
    tool = tool or mapping_in(keys.get("metadata")).get("tool_name") or (named and named[1])
    kind = _KINDS.get(str(keys.get("type")).upper(), "other")
    if kind == "other":  # older versions of Langfuse have no type for a tool
        kind = _KINDS.get(str(attributes.get("openinference.span.kind")), "tool" if tool else "other")
    given = _value(keys.get("input"))
    if kind == "model" and isinstance(given, list):
        given = [item for item in given if not _is_tool_offered(item)]
    span = Span(
        trace,
        str(keys.get("id")),
        str(keys.get("parentobservationid") or _top(trace)),
        name=str((kind == "tool" and tool) or keys.get("name", "")),
        kind=kind,
        start=seconds(keys.get("starttime")),
        end=seconds(keys.get("starttime" if keys.get("type") == "EVENT" else "endtime")),
        input=given,
        output=_value(keys.get("output")),
        call_id=text_of(pick(attributes, "gen_ai.tool.call.id", "ai.toolCall.id")),
        error=str(keys.get("statusmessage", "error")) if keys.get("level") == "ERROR" else None,
        session=text_of(keys.get("sessionid")),
        cost=number(pick(keys, "calculatedtotalcost", "totalcost") or mapping_in(keys.get("costdetails")).get("total")),
        stated={"finish_reason": reason} if (reason := mapping_in(keys.get("metadata")).get("finish_reason")) else {},
        beside={} if kind == "tool" else calls_among({re.sub(r"(?<=call)$", "s", str(keys.get("name"))): given}),
        metadata=_fields(keys) | scalars({"model": pick(keys, "model", "providedmodelname")}),
    )
    if kind == "model":
        link_responses(span, span.output, given, keys.get("modelparameters"), keys.get("metadata"))
    return span


def _top(trace: str) -> str:
    return f"trace {trace}"


def _fields(keys: dict[str, Any]) -> dict[str, Any]:
    return scalars({name: keys.get(key) for key, name in _FIELDS.items()})


def _value(value: Any) -> Any:
    """Downloads write each input and output as JSON text, some of them twice."""
    for _ in range(2):
        if isinstance(value, str) and (value.startswith('"') or value == "null"):
            value = parsed(value)
    return structure_in(value)


def _is_tool_offered(item: Any) -> bool:
    """The LangChain integration lists the tools on offer as messages."""
    if not isinstance(item, dict) or item.keys() != {"role", "content"} or item["role"] != "tool":
        return False
    offered = item["content"]
    return isinstance(offered, dict) and (offered.get("type") == "function" or "input_schema" in offered)
