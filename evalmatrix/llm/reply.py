"""A model's answer, and what every transport provides."""

import re
from dataclasses import dataclass, field
from typing import Any, Protocol

from evalmatrix.llm.errors import ModelError
from evalmatrix.text import as_text

MAX_REPLY_BYTES = 8_000_000
_TAG = "think|thinking|thought|reasoning"
_UP_TO_LAST_CLOSE = re.compile(rf".*(?:</(?:{_TAG})>|\[/THINK\])", re.DOTALL | re.IGNORECASE)
_UNCLOSED = re.compile(rf"(?:<(?:{_TAG})>|\[THINK\]).*", re.DOTALL | re.IGNORECASE)
# Finish reasons, with those of the servers that add their own to OpenAI's.
_CUT_OFF = ("length", "model_length", "max_tokens")
_BROKEN_OFF = ("error", "abort", "network_error", "insufficient_system_resource")
_FILTERED = ("content_filter", "sensitive")


@dataclass(slots=True)
class Reply:
    text: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    truncated: bool = False
    tokens_in: int | None = None
    tokens_cached: int | None = None
    tokens_out: int | None = None
    cost: float | None = None
    blocked: str | None = None  # why a call that was answered, and paid for, has no usable text
    message: dict[str, Any] = field(default_factory=dict)  # as sent, for providers that want their reasoning back


class Transport(Protocol):
    """Sends one OpenAI-style request, once. Retries, deadlines and limits are the client's."""

    endpoint: str  # models with the same endpoint share one limiter

    async def send(self, request: dict[str, Any]) -> Reply: ...

    async def close(self) -> None: ...


def read_completion(body: Any) -> Reply:
    """Reads a chat completion in OpenAI's format."""
    try:
        choice = body["choices"][0]
        message, finish = choice["message"], choice.get("finish_reason")
        if finish == "stop":  # which litellm also makes of a failure
            finish = (choice.get("provider_specific_fields") or {}).get("native_finish_reason")
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        reply = Reply(as_text(content), list(message.get("tool_calls") or []), finish in _CUT_OFF, message=message)
        reply.tokens_in, reply.tokens_cached, reply.tokens_out = read_usage(body.get("usage"))
    except (KeyError, IndexError, TypeError, AttributeError):
        raise ModelError("transient", f"the reply is not a chat completion: {as_text(body)}") from None
    if finish in _BROKEN_OFF:
        raise ModelError("transient", f"the server broke off its reply ({finish})")
    if finish in _FILTERED:
        reply.blocked = "a content filter blocked the reply"
    elif message.get("refusal"):
        reply.blocked = f"the model refused: {message['refusal']}"
    return reply


def read_usage(usage: Any) -> tuple[int | None, int | None, int | None]:
    """Tokens in, cached and out. All are None if the usage is missing or zero, which means that nobody counted."""
    if not isinstance(usage, dict):
        return None, None, None
    tokens_in = _count(usage.get("prompt_tokens", usage.get("input_tokens")))
    tokens_out = _count(usage.get("completion_tokens", usage.get("output_tokens")))
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = _count(details.get("cached_tokens")) if isinstance(details, dict) else 0
    return (tokens_in, min(cached, tokens_in), tokens_out) if tokens_in or tokens_out else (None, None, None)


def without_reasoning(text: str) -> str:
    """Drops think blocks, including one whose opening tag was in the prompt and one that never closes."""
    if "<" in text or "THINK]" in text:
        closed = _UP_TO_LAST_CLOSE.match(text)
        text = _UNCLOSED.sub("", text[closed.end() :] if closed else text)
    return text.strip()


def _count(value: Any) -> int:
    return int(value) if isinstance(value, int | float) and 0 <= value < 1e12 else 0
