"""Rasa's trackers, reworded as ordinary records."""

from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.messages.values import is_empty
from evalmatrix.text import as_text

_BOOKKEEPING = ("action_listen", "action_session_start", "action_extract_slots")


def is_tracker(record: dict[str, Any]) -> bool:
    events = record.get("events")
    return "sender_id" in record and isinstance(events, list) and all(isinstance(event, dict) for event in events)


def from_tracker(tracker: dict[str, Any]) -> dict[str, Any]:
    """An action is a tool call, but for `utter_` actions, whose words follow as events of their own."""
    messages = []
    for event in tracker["events"]:
        kind, name, when = event.get("event"), str(event.get("name")), {"timestamp": event.get("timestamp")}
        if kind == "user":
            messages.append({"role": "user", "content": event.get("text") or "", **when})
        elif kind == "bot":
            data = event.get("data")
            shown = {key: value for key, value in data.items() if not is_empty(value)} if isinstance(data, dict) else {}
            words = [as_text(part) for part in (event.get("text"), shown) if part]
            messages.append({"role": "assistant", "content": "\n".join(words), **when})
        elif kind == "action" and event.get("name") and name not in _BOOKKEEPING and not name.startswith("utter_"):
            metadata = event.get("metadata")
            has_failed = isinstance(metadata, dict) and metadata.get("execution_success") is False
            call = {"name": name, "arguments": {}, "result": "", "is_error": has_failed}
            messages.append({"role": "assistant", "tool_calls": [call], **when})
        elif "tool" in str(kind):
            messages.append({"role": "assistant", "tool_calls": [event], **when})
        elif kind == "agent":
            raise InputError("an `agent` event holds the words of a person, who is neither the user nor the bot")
    return {
        "conversation_id": tracker["sender_id"],
        "messages": messages,
        "channel": tracker.get("latest_input_channel"),
    }
