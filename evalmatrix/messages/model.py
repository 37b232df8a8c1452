"""The messages of a conversation, as the rest of the program sees them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

Chat = dict[str, Any]  # a message in OpenAI's chat form
Speaker = Literal["system", "user", "assistant", "tool"]


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text, kept as the agent wrote it even when it is malformed


@dataclass(slots=True)
class Message:
    role: Speaker
    content: str = ""
    turn: int = 0  # 0 before the first user message, as in a greeting
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = None  # on a tool result, the tool's name
    is_error: bool = False
    latency_ms: float | None = None  # on the last message of an agent turn, the time that the whole turn took
    sent_at: datetime | None = None

    def to_chat(self, *, marked: bool = False) -> Chat:
        """`marked` adds `name` and `is_error` to a tool's result, which a provider would refuse."""
        chat: Chat = {"role": self.role, "content": self.content}
        if self.tool_calls:
            chat["content"] = self.content or None
            chat["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        if self.role == "tool":
            chat["tool_call_id"] = self.tool_call_id
            if marked:
                chat |= {"name": self.name, "is_error": self.is_error}
        return chat


def calls_with_results(messages: Sequence[Message]) -> list[tuple[int, ToolCall, Message | None]]:
    """Each tool call in order, with its turn and its result. Logs reuse ids, so order matters too."""
    pairs: list[tuple[int, ToolCall, Message | None]] = []
    waiting: dict[str | None, list[int]] = {}
    for message in messages:
        for call in reversed(message.tool_calls):
            waiting.setdefault(call.id, []).append(len(pairs) + message.tool_calls.index(call))
        pairs += [(message.turn, call, None) for call in message.tool_calls]
        if message.role == "tool" and waiting.get(message.tool_call_id):
            index = waiting[message.tool_call_id].pop()
            pairs[index] = (*pairs[index][:2], message)
    return pairs
