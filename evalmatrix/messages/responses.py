"""What a provider wraps its messages in: why they ended, and how many tokens they took."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from evalmatrix.errors import InputError
from evalmatrix.messages.dialects import is_message

Ending = Literal["complete", "cut_off", "filtered", "failed"]

# Every provider's finish reasons. Any other is a normal end.
_ENDINGS: dict[str, Ending] = {
    **dict.fromkeys(("length", "model_length", "max_tokens", "model_context_window_exceeded"), "cut_off"),
    **dict.fromkeys(("pause_turn", "incomplete"), "cut_off"),
    **dict.fromkeys(("content_filter", "sensitive"), "filtered"),
    **dict.fromkeys(("error", "abort", "network_error", "insufficient_system_resource", "failed"), "failed"),
}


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


def read_response(body: Any) -> Response | None:
    """A response or a bare message. None if it is neither."""
    if not isinstance(body, Mapping) or (response := _unwrap(body)) is None:
        return None
    response.usage, response.model = read_usage(body.get("usage")), body.get("model")
    return response


def _unwrap(body: Mapping[str, Any]) -> Response | None:
    """A new provider's response is one more case."""
    match body:
        case {"choices": [{"message": Mapping() as message} as choice, *_]}:  # OpenAI's chat completion
            reason = choice.get("finish_reason")
            if reason == "stop":  # which litellm also makes of a failure
                reason = (choice.get("provider_specific_fields") or {}).get("native_finish_reason")
            return _ended([{"role": "assistant", **message}], reason)
        case {"choices": choices} if choices or "content" not in body:
            raise InputError(
                "the response has no `message` under `choices`; streamed chunks are not supported, "
                "so a generator must yield the chunk's text"
            )
        case _ if is_message(body):  # Anthropic's response is a message itself
            return _ended([body], body.get("stop_reason"))
        case {"output": list() as items}:  # OpenAI's Responses API
            status = body.get("status")
            return Response(items, "complete" if status in (None, "completed") else _ending(status, "cut_off"), status)
        case {"message": {"role": _} as message} | {"output": {"message": {"role": _} as message}}:  # Ollama, Bedrock
            return _ended([message], body.get("done_reason") or body.get("stopReason"))
        case _ if body.keys() & {"content", "tool_calls"}:
            return _ended([{"role": "assistant", **body}], "error" if body.get("error") else None)
        case {"error": error} if error:
            return _ended([], "error")
        case _ if body.keys() & {"messages", "candidates"}:
            raise InputError("the response is in a shape that is not supported: give its messages as a list")
    return None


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
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = _count(details.get("cached_tokens")) if isinstance(details, Mapping) else 0
    cost = usage.get("cost")
    cost = cost if isinstance(cost, int | float) and 0 <= cost < 1e9 else None
    return Usage(tokens_in, min(cached, tokens_in), tokens_out, cost) if tokens_in or tokens_out else None


def _ended(items: list[Any], reason: Any) -> Response:
    return Response(items, _ending(reason, "complete"), reason)


def _ending(reason: Any, otherwise: Ending) -> Ending:
    return _ENDINGS.get(str(reason), otherwise)


def _count(value: Any) -> int:
    return int(value) if isinstance(value, int | float) and 0 <= value < 1e12 else 0
