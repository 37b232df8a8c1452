"""OpenTelemetry: OTLP's JSON, Jaeger's, and spans as the SDKs and Phoenix write them.

Their attributes may follow the GenAI conventions, old or new, or those of OpenInference, OpenLLMetry, Google's ADK
or the Vercel AI SDK.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.traces.content import Call, Content, is_response, read_input, read_output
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
from evalmatrix.messages.values import filled, is_empty, plain_key, structure_in

Attributes = dict[str, Any]

_BATCHES = ("resourcespans", "batches", "resourcelogs")
_SCOPES = ("scopespans", "instrumentationlibraryspans", "scopelogs")
_KIND_KEYS = (
    *("openinference.span.kind", "langfuse.observation.type", "gen_ai.operation.name", "traceloop.span.kind"),
    *("langsmith.span.kind", "mlflow.spanType", "mcp.method.name"),
)
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("llm", "generation", "chat", "text_completion", "generate_content", "call_llm"), "model"),
    **dict.fromkeys(("tool", "execute_tool", "tools/call"), "tool"),
    **dict.fromkeys(("agent", "invoke_agent"), "agent"),
    **dict.fromkeys(("guardrail", "evaluator", "embedding", "embeddings", "create_agent"), "aside"),
    **dict.fromkeys(("retriever", "retrieval", "reranker"), "aside"),
}
_FINISH_REASON = re.compile(r"(gen_ai|llm|langfuse\.observation\.metadata)\.(response\.)?(finish|stop)_reasons?")
_LISTED_KINDS = ("LLM", "TOOL", "AGENT", "CHAIN", "GUARDRAIL", "EVALUATOR", "EMBEDDING", "RETRIEVER", "RERANKER")
_TOOL_NAMES = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "mcp.tool.name", "tool_name")
_ARGUMENTS = (
    *("gen_ai.tool.call.arguments", "gen_ai.tool.arguments", "gen_ai.tool.args", "gen_ai.tool.input"),
    *("tool_arguments", "tool_args", "gcp.vertex.agent.tool_call_args", "ai.toolCall.args", "ai.toolCall.input"),
)
_RESULTS = (
    *("gen_ai.tool.call.result", "gen_ai.tool.output", "tool_response", "gcp.vertex.agent.tool_response"),
    *("ai.toolCall.result", "ai.toolCall.output"),
)
_PROMPTS = ("gen_ai.input.messages", "gen_ai.prompt", "gcp.vertex.agent.llm_request", "ai.prompt.messages", "ai.prompt")
_COMPLETIONS = ("gen_ai.output.messages", "gen_ai.completion", "gcp.vertex.agent.llm_response")
_INPUTS = (
    "input.value",
    "traceloop.entity.input",
    "langfuse.observation.input",
    "langfuse.trace.input",
    "mlflow.spanInputs",
)
_OUTPUTS = (
    *("output.value", "traceloop.entity.output", "langfuse.observation.output", "langfuse.trace.output"),
    *("gen_ai.output", "final_result", "mlflow.spanOutputs"),
)
_SESSIONS = ("gen_ai.conversation.id", "session.id", "langfuse.session.id", "gcp.vertex.agent.session_id")
_FIELDS = {
    "model": ("gen_ai.request.model", "gen_ai.response.model", "llm.model_name"),
    "user_id": ("user.id", "enduser.id"),
    "environment": ("deployment.environment.name", "deployment.environment"),
    "service": ("service.name",),
    "version": ("service.version",),
}


def fits(record: dict[str, Any]) -> bool:
    keys = filled(record)
    if any(key in keys for key in (*_SCOPES, "resourcespans", "resourcelogs", "resourcemetrics")):
        return True
    if inner := list_in(pick(keys, "batches", "spans")):
        return isinstance(inner[0], dict) and fits(inner[0])
    has_id = "spanid" in keys or "context.spanid" in keys or "span_id" in mapping_in(keys.get("context"))
    return has_id and any(key.startswith("attributes") or key == "operationname" for key in map(plain_key, record))


def spans(record: dict[str, Any], resource: Attributes | None = None) -> Iterator[Span]:
    keys = filled(record)
    resource = _attributes(mapping_in(keys.get("resource")).get("attributes")) or resource or {}
    if inner := list_in(pick(keys, *_BATCHES, *_SCOPES, "spans", "logrecords")):
        for item in inner:
            yield from spans(mapping_in(item), resource)
    elif "name" in keys or "operationname" in keys:
        yield _span(keys, resource | _attributes_of(record))
    elif keys.keys() & {"timeunixnano", "observedtimeunixnano", "body"}:
        yield from _logged(keys)
    elif keys.keys() - {"resource", "scope", "schemaurl", "instrumentationlibrary", "resourcemetrics"}:
        raise InputError(f"expected a span of OpenTelemetry's. This has {', '.join(list(record)[:10])}")


def _span(keys: dict[str, Any], attributes: Attributes) -> Span:
    context, status = filled(mapping_in(keys.get("context"))), filled(mapping_in(keys.get("status")))
    references = (item.get("spanID") for item in map(mapping_in, list_in(keys.get("references"))))
    parent = pick(keys, "parentspanid", "parentid") or mapping_in(keys.get("parent")).get("span_id")
    span = Span(
        str(pick(keys, "traceid", "context.traceid") or context.get("traceid", "")),
        str(pick(keys, "spanid", "context.spanid") or context.get("spanid", "")),
        text_of(parent or next(references, None)),
        name=str(pick(keys, "name", "operationname")),
        start=seconds(pick(keys, "starttimeunixnano", "starttime")),
        end=seconds(pick(keys, "endtimeunixnano", "endtime")),
        system=pick(attributes, "gen_ai.system_instructions"),
        call_id=text_of(pick(attributes, "gen_ai.tool.call.id", "tool_call.id", "tool.id", "ai.toolCall.id")),
        session=text_of(pick(attributes, *_SESSIONS))
        or session_among(attributes | mapping_in(attributes.get("metadata"))),
        cost=number(pick(attributes, "gen_ai.usage.cost", "llm.cost.total", "operation.cost")),
        tags=list(map(str, list_in(attributes.get("tag.tags")))),
        metadata=scalars(_below(attributes, "metadata") | mapping_in(attributes.get("metadata")))
        | scalars({name: pick(attributes, *given) for name, given in _FIELDS.items()}),
    )
    if "operationname" in keys and span.start:  # Jaeger counts microseconds
        span.end = span.start + (number(keys.get("duration")) or 0) / 1e6
    code = pick(status, "code", "statuscode") or keys.get("statuscode") or attributes.get("otel.status_code")
    is_server_error = not parent and str(pick(attributes, "http.response.status_code", "http.status_code")).startswith(
        "5"
    )
    if (
        str(code).upper() in ("2", "ERROR", "STATUS_CODE_ERROR")
        or pick(attributes, "error.type", "error")
        or is_server_error
    ):
        said = pick(status, "message", "description") or keys.get("statusmessage")
        span.error = str(said or pick(attributes, "otel.status_description", "error.type") or "error")
    events = [filled(mapping_in(event)) for event in list_in(pick(keys, "events", "spanevents", "logs"))]
    for event in events:
        details = _attributes(pick(event, "attributes", "fields"))
        _add_event(span, str(pick(event, "name", "eventname") or details.get("event")), details)
    for details in map(mapping_in, list_in(attributes.get("events"))):  # Pydantic AI's first form
        _add_event(span, str(details.get("event.name")), details)
    _add_content(span, attributes, keys.get("spankind"))
    if (not parent or (span.kind == "tool" and is_empty(span.output))) and any(
        event.get("name") == "exception" for event in events
    ):
        span.error = span.error or "exception"
    if "evalmatrix.execution.id" in attributes:
        _add_own(span, attributes)
    return span


def _add_content(span: Span, attributes: Attributes, listed_kind: Any) -> None:
    given, made = pick(attributes, *_INPUTS), pick(attributes, *_OUTPUTS)
    request, response = (mapping_in(value) for value in (given, made))
    prompt: Any = _indexed(attributes, "llm.input_messages") or _indexed(attributes, "gen_ai.prompt")
    completion: Any = _indexed(attributes, "llm.output_messages") or _indexed(attributes, "gen_ai.completion")
    # What is spread over attributes is a summary, which drops hosted tools, failures, refusals and speech.
    if prompt and "model" in request and _tells_all(read_input, request, prompt):
        prompt = request
    if is_provider := is_response(response) or response.get("type") == "message":
        completion = response if _tells_all(read_output, response, completion) else completion
    prompt = prompt or pick(attributes, *_PROMPTS) or span.input
    completion = completion or pick(attributes, *_COMPLETIONS) or _vercel_reply(attributes) or span.output
    if stated := pick(attributes, *_KIND_KEYS, "llm.request.type") or (listed_kind in _LISTED_KINDS and listed_kind):
        span.kind = _KINDS.get(str(stated).strip('"').lower(), "other")
    if span.kind == "other" and "gen_ai.tool.name" in attributes:
        span.kind = "tool"
    if span.kind == "other" and not stated:
        is_model = prompt or completion or "gen_ai.request.model" in attributes
        is_tool = pick(attributes, *_TOOL_NAMES, *_ARGUMENTS) or span.name.startswith("execute_tool ")
        span.kind = "tool" if is_tool else "model" if is_model else "other"
    refuse_tool_events(span.name, attributes)
    if span.kind == "tool":
        span.name = str(pick(attributes, *_TOOL_NAMES, "traceloop.entity.name") or span.name)
        span.name = span.name.removeprefix("execute_tool ").removeprefix("tools/call ")
        span.input = pick(attributes, *_ARGUMENTS) or given or _sole_content(span.input)
        span.output = pick(attributes, *_RESULTS) or made or _sole_content(span.output)
        if span.name == "(merged tools)":  # ADK's summary of calls that have spans of their own
            span.kind = "aside"
    elif span.kind == "model":
        span.input, span.output = prompt or given, completion or made
        settings = (
            attributes.get(key) for key in ("llm.invocation_parameters", "langfuse.observation.model.parameters")
        )
        link_responses(span, response, request, *settings)
    else:
        span.input, span.output = given or prompt, made or completion
        span.beside |= calls_among(attributes)
    choices = map(mapping_in, list_in(response.get("choices")))  # OpenInference keeps the response too
    stated = next((value for key, value in attributes.items() if _FINISH_REASON.fullmatch(key)), None)
    stated = stated or mapping_in(attributes.get("langfuse.observation.metadata")).get("finish_reason")
    reasons = list_in(stated) or [choice.get("finish_reason") or stated for choice in choices] or [stated]
    is_streamed = response.get("object") == "chat.completion.chunk" or request.get("stream") is True
    if is_provider and is_streamed and not (any(reasons) or pick(response, "stop_reason", "status", "candidates")):
        reasons = ["incomplete"]  # only a stream's last chunk has the reason
    if len(reasons) == 1 and reasons[0]:
        span.stated["finish_reason"] = str(reasons[0]).strip('"')  # Langfuse writes it as JSON


def _tells_all(read: Callable[[Any], Content], whole: Attributes, spread: list[Any]) -> bool:
    """Whether a provider's own request or response can be read, and lacks none of the calls of its summary."""
    try:
        entries = read(whole).checked()
    except InputError:
        return False
    calls = sum(isinstance(entry, Call) for entry in entries)
    return bool(entries) and calls >= sum(len(message["tool_calls"]) for message in spread)


def refuse_tool_events(name: str, attributes: Attributes) -> None:
    """Some frameworks write a span for each event, and so several for one call."""
    if attributes.get("openinference.span.kind") == "AGENT" and (tool := attributes.get("tool.name")):
        raise InputError(f"`{name}` is an agent's span that names the tool `{tool}`, so its calls cannot be counted")


def _add_own(span: Span, attributes: Attributes) -> None:
    """The spans that evalmatrix exports tell the whole of each turn, and how the conversation ended."""
    span.session = str(attributes["evalmatrix.execution.id"])
    if "evalmatrix.verdict" not in attributes:
        span.kind = "turn" if span.kind == "agent" else "aside"
        return
    fault = attributes.get("evalmatrix.fault")
    ended = attributes.get("evalmatrix.ending") in ("goal", "user", "max_turns") and fault not in ("agent", "user")
    span.error, span.expected = None, list_in(attributes.get("evalmatrix.turn_spans"))
    span.metadata |= scalars({name: attributes.get(f"evalmatrix.{name}") for name in ("persona", "scenario")})
    span.tags = list_in(attributes.get("evalmatrix.tags"))
    span.stated = {
        "conversation_id": attributes.get("evalmatrix.case.id"),
        "agent": attributes.get("evalmatrix.agent"),
        # What masking took out of the agent's words may be what broke a rule.
        "finished": ended and not attributes.get("evalmatrix.redacted"),
        "error": (attributes.get("evalmatrix.reason") or "error") if fault == "agent" else None,
    }


def _logged(keys: dict[str, Any]) -> Iterator[Span]:
    """The conventions also let messages travel as log records, which name their span."""
    attributes = _attributes(keys.get("attributes"))
    span = Span(str(keys.get("traceid", "")), str(keys.get("spanid", "")), is_event=True)
    name = str(keys.get("eventname") or attributes.get("event.name"))
    _add_event(span, name, attributes | mapping_in(_value(keys.get("body"))))
    if span.input or span.output:
        yield span


def _add_event(span: Span, name: str, details: Attributes) -> None:
    """The older conventions have an event for each message."""
    details = mapping_in(details.get("gen_ai.event.content")) or details
    span.input, span.output = pick(details, *_PROMPTS) or span.input, pick(details, *_COMPLETIONS) or span.output
    if tool := pick(details, *_TOOL_NAMES):
        span.beside["tools_used"] = [*span.beside.get("tools_used", []), tool]
    span.system = details.get("gen_ai.system_instructions") or span.system
    if name == "gen_ai.choice" and not details.get("index"):
        message = structure_in(details.get("message"))
        if not isinstance(message, dict) or not message.keys() & {"role", "content", "tool_calls"}:
            message = _below(details, "message") or {"content": details.get("message") or ""}
        span.output = [{"role": "assistant", "content": "", **message, "finish_reason": details.get("finish_reason")}]
    elif name.startswith("gen_ai.") and name.endswith(".message"):
        message = {key: details[key] for key in ("content", "tool_calls", "name") if key in details}
        if "id" in details:
            message["tool_call_id"] = details["id"]
        span.input = [*list_in(span.input), {"role": name.split(".")[1], "content": "", **message}]


def _sole_content(messages: Any) -> Any:
    """Some tool spans have their arguments and their result as one message each."""
    found = list_in(messages)
    return pick(mapping_in(found[0]), "content", "parts") if len(found) == 1 else None


def _vercel_reply(attributes: Attributes) -> Any:
    text, calls = pick(attributes, "ai.response.text", "ai.response.object"), attributes.get("ai.response.toolCalls")
    reason = attributes.get("ai.response.finishReason")
    return (text or calls) and [{"role": "assistant", "content": text, "tool_calls": calls, "finish_reason": reason}]


def _indexed(attributes: Attributes, prefix: str) -> list[Any]:
    """Messages that are spread over attributes such as `llm.input_messages.0.message.role`."""
    messages = []
    for item in _items(attributes, prefix):
        item = _below(item, "message") or item
        parts = [_below(part, "message_content") for part in _items(item, "contents")]
        parts = [{"type": "text" if "text" in part else "image"} | part for part in parts]
        calls = [_below(call, "tool_call") or call for call in _items(item, "tool_calls")]
        parts = [part for part in parts if not (calls and part["type"] == "tool_use")]  # these repeat the calls
        if name := pick(item, "function_call_name", "function_call.name"):
            calls.append(
                {"name": name, "arguments": pick(item, "function_call_arguments_json", "function_call.arguments")}
            )
        message: Attributes = {
            key: item[key] for key in ("role", "name", "tool_call_id", "finish_reason", "refusal") if key in item
        }
        message["content"] = pick(item, "content") or parts or list(_below(item, "content").values()) or ""
        message["tool_calls"] = [{key.removeprefix("function."): value for key, value in c.items()} for c in calls]
        messages.append({"role": "user" if prefix.endswith(("prompt", "input_messages")) else "assistant"} | message)
    return messages


def _items(attributes: Attributes, prefix: str) -> list[Attributes]:
    items: dict[int, Attributes] = {}
    for key, value in _below(attributes, prefix).items():
        index, _, rest = key.partition(".")
        if index.isdecimal() and len(index) < 9:
            items.setdefault(int(index), {})[rest] = value
    return [items[index] for index in sorted(items)]


def _below(attributes: Attributes, prefix: str) -> Attributes:
    return {key[len(prefix) + 1 :]: value for key, value in attributes.items() if key.startswith(f"{prefix}.")}


def _attributes_of(record: dict[str, Any]) -> Attributes:
    """Phoenix's tables have a column for each attribute."""
    columns = {key: structure_in(value) for key, value in _below(record, "attributes").items()}
    return _attributes(columns) | _attributes(pick(record, "attributes", "tags"))


def _attributes(given: Any) -> Attributes:
    if isinstance(given := structure_in(given), list):
        return {str(item.get("key")): _value(item.get("value")) for item in given if isinstance(item, dict)}
    flat: Attributes = {}
    for key, value in mapping_in(given).items():
        _flatten(key, value, flat)
    return flat


def _flatten(key: str, value: Any, flat: Attributes) -> None:
    """Phoenix nests what the conventions spell with dots."""
    is_whole = key in (*_INPUTS, *_OUTPUTS, *_ARGUMENTS, *_RESULTS) or key.endswith((".arguments", ".content"))
    if isinstance(value, list) and key.endswith(("_messages", ".tool_calls", ".contents")):
        value = dict(enumerate(value))
    if isinstance(value, dict) and not is_whole:
        for name, inner in value.items():
            _flatten(f"{key}.{name}", inner, flat)
    elif not is_empty(value):
        flat[key] = value


def _value(value: Any) -> Any:
    """OTLP wraps each value in its type."""
    if not isinstance(value, dict):
        return value
    kind, inner = next(iter(filled(value).items()), ("", None))
    if kind == "arrayvalue":
        return [_value(item) for item in list_in(mapping_in(inner).get("values"))]
    if kind == "kvlistvalue":
        return _attributes(mapping_in(inner).get("values"))
    return int(str(inner)) if kind == "intvalue" and str(inner).isdecimal() and len(str(inner)) < 20 else inner
