"""A model's answer, and what every transport provides."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from evalmatrix.llm.errors import Kind, ModelError
from evalmatrix.messages.content import part_type
from evalmatrix.messages.responses import read_response
from evalmatrix.text import as_text

MAX_REPLY_BYTES = 8_000_000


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
    blocked_kind: Kind = "filtered"
    message: dict[str, Any] = field(default_factory=dict)  # as sent, for providers that want their reasoning back


class BrokenReply(ModelError):
    """The model answered, but not to the end. What came is still audited if the model is the agent."""

    def __init__(self, kind: Kind, message: str, reply: Reply) -> None:
        super().__init__(kind, message)
        self.reply = reply


class Transport(Protocol):
    """Sends one OpenAI-style request, once. Retries, deadlines and limits are the client's."""

    endpoint: str  # models with the same endpoint share one limiter

    async def send(self, request: dict[str, Any]) -> Reply: ...

    async def close(self) -> None: ...


def read_completion(body: Any) -> Reply:
    """Reads a chat completion in OpenAI's format."""
    try:
        response = read_response(body)
        if response is None or "choices" not in body:
            raise ValueError
        (message,) = response.items
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part_type(part) == "text")
        reply = Reply(
            as_text(content), list(message.get("tool_calls") or []), response.ending == "cut_off", message=message
        )
    except (KeyError, ValueError, TypeError, AttributeError):
        raise ModelError("transient", f"the reply is not a chat completion: {as_text(body)}") from None
    if usage := response.usage:
        reply.tokens_in, reply.tokens_cached, reply.tokens_out = usage.tokens_in, usage.tokens_cached, usage.tokens_out
    if response.ending == "failed":
        raise BrokenReply("transient", f"the server broke off its reply ({response.finish_reason})", reply)
    if response.ending == "filtered":
        reply.blocked = "a content filter blocked the reply"
    elif message.get("refusal"):
        reply.blocked = f"the model refused: {message['refusal']}"
    return reply
