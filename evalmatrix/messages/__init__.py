"""The messages of a conversation, and their OpenAI chat form."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from evalmatrix.errors import InputError
from evalmatrix.text import as_text

Chat = dict[str, Any]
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

    def to_chat(self) -> Chat:
        chat: Chat = {"role": self.role, "content": self.content}
        if self.tool_calls:
            chat["content"] = self.content or None
            chat["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        if self.role == "tool":
            chat["tool_call_id"] = self.tool_call_id
        return chat


def from_chat(chats: Iterable[Mapping[str, Any]], turn: int = 0) -> list[Message]:
    """Reads OpenAI chat messages. Each user message starts the next turn; each result is paired with its call."""
    messages: list[Message] = []
    unanswered: list[ToolCall] = []
    for position, chat in enumerate(chats):
        message = _read_message(chat)
        if message.role == "user":
            turn += 1
        message.turn = turn
        for index, call in enumerate(message.tool_calls):
            call.id = call.id or f"call_{turn}_{position}_{index}"
        unanswered += message.tool_calls
        if message.role == "tool" and (answered := _call_for(message, unanswered)):
            unanswered.remove(answered)
            message.tool_call_id, message.name = answered.id, answered.name
        messages.append(message)
    return messages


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


def _call_for(result: Message, unanswered: list[ToolCall]) -> ToolCall | None:
    if result.tool_call_id:
        return next((call for call in unanswered if call.id == result.tool_call_id), None)
    return next((call for call in unanswered if result.name in (None, call.name)), None)


def _read_message(chat: Mapping[str, Any]) -> Message:
    if not isinstance(chat, Mapping):
        raise InputError(f"a message must be a mapping, not {type(chat).__name__}")
    if not chat.keys() & {"content", "tool_calls", "function_call", "refusal"}:
        raise InputError(
            f"a message needs `content` or `tool_calls`; this one has {', '.join(map(str, chat)) or 'no keys'}"
        )
    role = chat.get("role") or "assistant"
    if role not in ("system", "developer", "user", "assistant", "tool", "function"):
        raise InputError(f"unknown message role {role!r}")
    calls = chat.get("tool_calls") or ([chat["function_call"]] if chat.get("function_call") else [])
    if not isinstance(calls, list | tuple):
        raise InputError("`tool_calls` must be a list")
    speaker: Any = {"developer": "system", "function": "tool"}.get(role, role)
    return Message(
        role=speaker,
        content=_read_content(chat.get("content"), speaker) or as_text(chat.get("refusal") or ""),
        tool_calls=[_read_call(call) for call in calls],
        tool_call_id=as_text(chat["tool_call_id"]) if chat.get("tool_call_id") else None,
        name=as_text(chat["name"]) if speaker == "tool" and chat.get("name") else None,
        is_error=bool(chat.get("is_error") or chat.get("status") == "error"),
    )


def _read_content(content: Any, role: Speaker) -> str:
    if isinstance(content, list) and content and all(isinstance(part, Mapping) and "type" in part for part in content):
        if role == "tool" and not all("text" in part for part in content):
            return as_text(content)
        if any(part["type"] in ("tool_use", "tool_result") for part in content):
            # Dropping these would hide a call from every prohibition.
            raise InputError("tool calls belong under `tool_calls`, not among the parts of `content`")
        return "\n".join(as_text(part.get("text", part.get("refusal", f"[{part['type']}]"))) for part in content)
    return "" if content is None else as_text(content)


def _read_call(call: Any) -> ToolCall:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise InputError("a tool call needs a function name")
    arguments = function.get("arguments") or function.get("args") or {}
    return ToolCall(as_text(call.get("id") or ""), as_text(function["name"]), as_text(arguments))
