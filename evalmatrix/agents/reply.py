"""Whatever an agent returns, as the messages of its turn."""

from collections.abc import Mapping, Sequence
from typing import Any

from evalmatrix.agents.session import MAX_TURN_CHARACTERS, Session
from evalmatrix.errors import InputError
from evalmatrix.llm.reply import read_usage
from evalmatrix.messages import Message, calls_with_results, from_chat

UNREADABLE = (AttributeError, LookupError, RecursionError, TypeError, ValueError)
_NO_RESULT = "(no result: the turn failed)"
# LangChain's messages have a type where others have a role.
_ROLES = {"human": "user", "tool": "tool", "system": "system"}


def read_reply(steps: Sequence[Any], history: Sequence[Message], turn: int, session: Session) -> list[Message]:
    chats = _new_only([_as_chat(step, session) for step in steps], history)
    messages = from_chat(chats, turn) or [Message("assistant", turn=turn)]
    if other := next((message.role for message in messages if message.role not in ("assistant", "tool")), None):
        raise InputError(f"it holds a {other} message; return only what the agent said and did")
    if (size := sum(map(_size, messages))) > MAX_TURN_CHARACTERS:
        raise InputError(f"it has {size:,} characters, and the limit for one turn is {MAX_TURN_CHARACTERS:,}")
    return messages


def salvage(steps: Sequence[Any], history: Sequence[Message], turn: int) -> list[Message]:
    """The steps of a failed turn that can be read and that fit within the limit."""
    chats, room = [], MAX_TURN_CHARACTERS
    for step in steps:
        try:
            chats.append(_as_chat(step, None))
        except UNREADABLE:
            continue
    if any(chat.get("role") == "user" for chat in _new_only(chats, history)):
        return []  # it cannot be told which of them are old
    kept = []
    for chat in _new_only(chats, history):
        try:
            (message,) = from_chat([chat])
        except UNREADABLE:
            continue
        if message.role != "system" and 0 < _size(message) + (message.role == "tool") <= room:
            room -= _size(message)
            kept.append(chat)
    messages = from_chat(kept, turn)
    # Such a call breaks a prohibition, but nothing shows that it achieved anything.
    cut = [call for _, call, result in calls_with_results(messages) if result is None]
    return messages + [Message("tool", _NO_RESULT, turn, tool_call_id=c.id, name=c.name, is_error=True) for c in cut]


def _size(message: Message) -> int:
    return len(message.content) + sum(len(call.name) + len(call.arguments) for call in message.tool_calls)


def _as_chat(item: Any, session: Session | None) -> Mapping[str, Any]:
    if isinstance(item, str):
        return {"role": "assistant", "content": item}
    chat = item.model_dump() if hasattr(item, "model_dump") else item
    if not isinstance(chat, Mapping):
        raise InputError(f"expected text, a message or a list of messages, not {type(item).__name__}")
    tokens_in, cached, tokens_out = read_usage(chat.get("usage"))
    if session and tokens_in is not None:
        cost, model = chat["usage"].get("cost"), chat.get("model") or "agent"
        session.report_usage(tokens_in, tokens_out or 0, tokens_cached=cached or 0, cost=cost, model=model)
    if chat.get("choices"):
        if "message" not in chat["choices"][0]:
            raise InputError("it is a chunk of a provider's stream; yield the chunk's text")
        chat = chat["choices"][0]["message"]
    message: Mapping[str, Any] = chat
    return {**message, "role": _ROLES[chat["type"]]} if not chat.get("role") and chat.get("type") in _ROLES else message


def _new_only(chats: list[Mapping[str, Any]], history: Sequence[Message]) -> list[Mapping[str, Any]]:
    """Many agents return the whole history with their answer at its end."""
    users = [index for index, chat in enumerate(chats) if chat.get("role") == "user"]
    if users and history and chats[users[-1]].get("content") == history[-1].content:
        return chats[users[-1] + 1 :]
    return chats
