"""What a graph's messages say of its turn, for the adapter and for a function around it. It imports no LangChain."""

from collections.abc import Iterable, Sequence
from typing import Any

from evalmatrix.messages.leftovers import PERHAPS_SHOWN


def is_agents(message: Any) -> bool:
    is_ai = getattr(message, "type", None) in ("ai", "AIMessageChunk")
    return is_ai or getattr(message, "role", None) in ("assistant", "ai")


def has_answer(messages: Iterable[Any]) -> bool:
    """Words beside a call only announce it."""
    return any(is_agents(m) and getattr(m, "text", None) and not getattr(m, "tool_calls", None) for m in messages)


def why_waiting(messages: Sequence[Any]) -> str | None:
    """A graph reports its results, so one that ends on a call has stopped before running it."""
    return "it stopped before its tool ran, as at an interrupt" if getattr(messages[-1], "tool_calls", None) else None


def not_run(messages: Sequence[Any]) -> dict[str, str]:
    """A mark for the checks, if a call has no result: a gate or a guardrail may have stopped it."""
    ids = {
        call.get("id") for m in messages if getattr(m, "type", None) == "ai" for call in getattr(m, "tool_calls", ())
    }
    return {"the graph": "pending"} if ids - {getattr(m, "tool_call_id", None) for m in messages} else {}


def turn_so_far(before: dict[Any, Any], now: dict[Any, Any], *, is_trimmed: bool) -> dict[Any, Any]:
    """The turn's messages by their ids. Those that left the state with the user's own, as for a summary, were still
    said. Words that left it alone were taken back."""
    last = next(reversed(before), None)
    is_replaced = any(is_agents(message) for key, message in now.items() if key not in before)
    kept = {}
    for key, message in before.items():
        is_draft = key not in now and is_agents(message) and (not is_trimmed or (key == last and is_replaced))
        if is_draft and getattr(message, "tool_calls", None):
            kept[key] = message.model_copy(update={"content": ""})
        elif key in now or (not is_draft and getattr(message, "id", None)):
            kept[key] = message
    # A summary stands before the messages that it spared, and nobody said it.
    spared = max((place for place, key in enumerate(now) if key in before), default=0)
    summaries = [key for key in list(now)[:spared] if key not in before and getattr(now[key], "type", None) == "human"]
    return kept | {key: message for key, message in now.items() if key not in summaries}


def perhaps_said(ending: Sequence[Any]) -> dict[str, Any]:
    """Results that come after an answer are shown if their tool returns directly, which a message does not tell."""
    return {PERHAPS_SHOWN: [str(message.text) for message in ending if message.type == "tool"]}


def is_open_chunk(item: Any) -> bool:
    """A piece of a message, which joins the next by addition."""
    return getattr(item, "type", None) == "AIMessageChunk" and getattr(item, "chunk_position", None) != "last"


def add_streamed(messages: list[tuple[Any, Any]], task: Any, message: Any) -> None:
    """Adds to a `messages` stream, whose tasks run side by side. A task's results come only when it ends."""
    for place in reversed(range(len(messages))):
        its_task, earlier = messages[place]
        if its_task != task:
            continue
        if message.type == "AIMessageChunk" and is_open_chunk(earlier):
            messages[place] = task, earlier + message
            return
        if message.type == "tool" and any(c["id"] == message.tool_call_id for c in getattr(earlier, "tool_calls", ())):
            while place + 1 < len(messages) and messages[place + 1][1].type == "tool":
                place += 1
            messages.insert(place + 1, (task, message))
            return
    messages.append((task, message))
