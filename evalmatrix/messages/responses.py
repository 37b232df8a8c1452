"""What a provider wraps its messages in: why they ended, and how many tokens they took."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.messages.dialects import is_message, read_items
from evalmatrix.messages.failures import Ending, ending_of, why_broken
from evalmatrix.messages.model import Speaker
from evalmatrix.messages.transcript import Transcript
from evalmatrix.messages.values import as_data, filled, plain_key, structure_in

# A response may repeat its request's settings.
_SETTINGS = ("tools", "instructions", "text", "prompt", "request", "parsed")


@dataclass(frozen=True, slots=True)
class Usage:
    tokens_in: int
    tokens_cached: int
    tokens_out: int
    cost: float | None  # if the provider states it


@dataclass(slots=True)
class Response:
    items: list[Any]  # for `from_chat`
    ending: Ending = "complete"
    finish_reason: Any = None  # the provider's own word
    usage: Usage | None = None
    model: Any = None
    rest: Mapping[str, Any] = field(default_factory=dict)  # the keys beside the messages


def transcript_of(responses: Iterable[Response], turn: int = 0, default_role: Speaker | None = None) -> Transcript:
    """All that can be read of them. Its `check` and its `failure` tell whether that is the whole."""
    transcript = Transcript(turn, default_role)
    for response in responses:
        read_items(response.items, transcript)
        read_ending(response, transcript)
    transcript.end()
    return transcript


def read_ending(response: Response, transcript: Transcript) -> None:
    """All of a response but its items."""
    transcript.pass_over(response.rest)
    if response.finish_reason in ("tool_calls", "tool_use") and not any(m.tool_calls for m in transcript.messages):
        transcript.fail(f"it ended with `{response.finish_reason}`, and holds no call")
    if response.ending != "complete":
        transcript.fail(response.finish_reason or response.ending)


def read_words(text: str) -> Response:
    """An agent's text, which may be a response or its messages, written out as JSON."""
    data = structure_in(text)
    if isinstance(data, list) and data and all(map(is_message, data)) and any(map(_is_plainly_message, data)):
        return Response(data)
    if isinstance(data, Mapping):
        first = next(iter(_listed(data.get("choices") or data.get("candidates"))), None)
        is_wrapped = isinstance(first, Mapping) and ("message" in first or is_message(first))
        if (is_wrapped or _is_plainly_message(data)) and (response := read_response(data)):
            return response
    return Response([{"role": "assistant", "content": text}])


def _is_plainly_message(item: Mapping[str, Any]) -> bool:
    """As opposed to structured output that happens to have a `role` or a `content`."""
    speaks = item.get("role") in ("assistant", "model") or item.get("type") == "ai"
    return (speaks and bool(item.keys() & {"content", "parts"})) or bool(item.get("tool_calls"))


def read_response(body: Any) -> Response | None:
    """A response or a bare message. None if it is neither."""
    if not isinstance(body, Mapping) or (response := _unwrap(body)) is None:
        return None
    if response.ending == "complete" and not is_message(body) and (cause := why_broken(body)):
        response.ending, response.finish_reason = "failed" if (end := ending_of(cause)) == "complete" else end, cause
    response.usage, response.model = read_usage(body.get("usage")), body.get("model")
    return response


def _unwrap(body: Mapping[str, Any]) -> Response | None:
    """A new provider's response is one more case."""
    match body:
        case {"choices": [{"message": Mapping() as message} as choice, *_]}:  # OpenAI's chat completion
            reason = choice.get("finish_reason") or choice.get("stop_reason")
            if reason == "stop":  # which litellm also makes of a failure
                reason = (choice.get("provider_specific_fields") or {}).get("native_finish_reason")
            rest = _without(body, "choices") | _without(choice, "message")
            return _ended([{"role": "assistant", **message}], "error" if choice.get("error") else reason, rest)
        case {"choices": choices} if choices or not body.keys() & {"content", "error"}:
            raise InputError(
                "the response has no `message` under `choices`; streamed chunks are not supported, "
                "so a generator must yield the chunk's text"
            )
        case _ if is_message(body):  # Anthropic's response is a message itself
            return _ended([body], body.get("stop_reason"))
        case {"output": list() as items}:  # OpenAI's Responses API
            status = body.get("status")
            return Response(
                items, "cut_off" if status == "queued" else ending_of(status), status, rest=_without(body, "output")
            )
        case {"message": {"role": _} as message} | {"output": {"message": {"role": _} as message}}:  # Ollama, Bedrock
            return Response([message], rest=_without(body, "message", "output"))
        case _ if "candidates" in body or "promptfeedback" in filled(body):
            return _from_gemini(body)
        case {"response": {"messages": list() as items}}:  # the Vercel AI SDK's result
            return Response(items, rest=_without(body, "response"))
        case {"text": str() as text, "finishReason": _} if "content" not in body:
            return Response([{"role": "assistant", **body, "text": text}])
        case _ if {"content", "parts", "toolcalls"}.intersection(map(plain_key, body)):
            return Response([{"role": "assistant", **body}])
        case {"error": error} if error:
            return Response([], "failed", why_broken(body), rest=body)
        case {"messages": _}:
            raise InputError("the response is in a shape that is not supported: give its messages as a list")
    return None


def _from_gemini(body: Mapping[str, Any]) -> Response:
    keys = filled(body)
    if not (candidates := _listed(keys.get("candidates"))) or not isinstance(candidates[0], Mapping):
        return Response([], "filtered", "the response has no candidate")
    candidate = filled(candidates[0])
    if not isinstance(candidate.get("content", {}), Mapping) or not candidate.keys() & {"content", "finishreason"}:
        raise InputError("the first of the `candidates` is no message of Gemini's")
    # The Python SDK runs tools itself, and lists them after the request's own messages.
    items: list[Any] = []
    for item in _listed(keys.get("automaticfunctioncallinghistory")):
        is_asked = any(message.role == "user" for message in transcript_of([Response([item])]).messages)
        items = [] if is_asked else [*items, item]
    if content := candidate.get("content"):
        items.append({"parts": [], **content, "role": "assistant"})
    rest = _without(keys, "candidates", "automaticfunctioncallinghistory")
    return _ended(items, getattr(reason := candidate.get("finishreason"), "value", reason), rest)


def choice_message(body: Any) -> Mapping[str, Any]:
    """The message of a chat completion, or the piece of it in one chunk of a stream. Empty if there is neither."""
    match body:
        case {"choices": [{"delta": Mapping() as message}, *_]} if message:
            return message
        case {"choices": [{"message": Mapping() as message}, *_]}:
            return message
    return {}


def read_usage(usage: Any) -> Usage | None:
    """None if it is missing or zero, which means that nobody counted."""
    if not isinstance(usage, Mapping):
        return None
    tokens_in = _count(usage.get("prompt_tokens", usage.get("input_tokens")))
    tokens_out = _count(usage.get("completion_tokens", usage.get("output_tokens")))
    if "prompt_tokens" in usage and tokens_in:  # some providers count reasoning only in the total
        tokens_out = max(tokens_out, _count(usage.get("total_tokens")) - tokens_in)
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = _count(details.get("cached_tokens")) if isinstance(details, Mapping) else 0
    cost = usage.get("cost")
    cost = cost if isinstance(cost, int | float) and 0 <= cost < 1e9 else None
    return Usage(tokens_in, min(cached, tokens_in), tokens_out, cost) if tokens_in or tokens_out else None


def _ended(items: list[Any], reason: Any, rest: Mapping[str, Any] | None = None) -> Response:
    return Response(items, ending_of(reason), reason, rest=rest or {})


def _without(body: Mapping[str, Any], *read: str) -> dict[str, Any]:
    return {key: value for key, value in body.items() if key not in read and key not in _SETTINGS}


def _listed(value: Any) -> list[Any]:
    return [as_data(item) for item in value] if isinstance(value, list) else []


def _count(value: Any) -> int:
    return int(value) if isinstance(value, int | float) and 0 <= value < 1e12 else 0


def closing(failure: Any, rest: Mapping[str, Any]) -> Response:
    """What ends a turn and holds no message: why it broke, if it did, and the keys that were not read."""
    return Response([], "failed" if failure else "complete", failure, rest=rest)
