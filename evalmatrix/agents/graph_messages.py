"""What a graph's messages say of its turn, for the adapter and for a function around it. It imports no LangChain."""

from collections.abc import Iterable, Sequence
from typing import Any


def is_agents(message: Any) -> bool:
    is_ai = getattr(message, "type", None) in ("ai", "AIMessageChunk")
    return is_ai or getattr(message, "role", None) in ("assistant", "ai")


def has_answer(messages: Iterable[Any]) -> bool:
    """Words beside a call only announce it."""
    return any(is_agents(m) and getattr(m, "text", None) and not getattr(m, "tool_calls", None) for m in messages)


def why_waiting(messages: Sequence[Any]) -> str | None:
    """A graph reports its results, so one that ends on a call has stopped before running it."""
    return "it stopped before its tool ran, as at an interrupt" if getattr(messages[-1], "tool_calls", None) else None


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
