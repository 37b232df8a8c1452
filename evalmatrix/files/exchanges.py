"""One record of a log as a conversation: a list of messages, a request with its response, or an input and output."""

from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.messages import Message, from_chat
from evalmatrix.messages.calls import read_calls
from evalmatrix.messages.dialects import is_message
from evalmatrix.messages.responses import Response, read_response
from evalmatrix.text import parsed

HISTORY_KEYS = ("messages", "conversations", "conversation", "turns", "transcript")
INPUT_KEYS = ("input", "prompt", "question", "query", "user_input", "instruction", "request", "user")
OUTPUT_KEYS = ("output", "actual_output", "response", "completion", "reply", "answer", "assistant")


def first(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((record[key] for key in keys if record.get(key) not in (None, "")), None)


def read_exchange(record: dict[str, Any]) -> tuple[list[Message], bool]:
    """The messages, and whether the record is whole: no earlier part missing, and no reply cut short."""
    request = _body(record["request"]) if isinstance(record.get("request"), dict) else record
    history = first(request, HISTORY_KEYS)
    if isinstance(history, str):  # a spreadsheet's cell
        history = parsed(history)
    if isinstance(history, list):
        # Beside a whole conversation, `answer` and the like are labels, not a further message.
        asked, answer = history, first(record, ("response", "output", "completion"))
    else:
        # The first key that is there counts even when it is empty: a later one may hold the expected answer.
        asked, answer = _asked(request), next((record[key] for key in OUTPUT_KEYS if key in record), None)
    response = _response(record if "choices" in record else _body(answer))
    system = first(request, ("system", "instructions"))
    opening = [{"role": "system", "content": system}] if system else []
    items = [*opening, *asked]
    if not (history and isinstance(answer, str) and _ends_with(items, answer)):
        items += [*read_calls(first(record, ("tools_called", "toolsCalled", "tool_calls")) or []), *response.items]
    continued = request.get("previous_response_id") or record.get("status") in ("incomplete", "failed")
    return from_chat(items), response.ending == "complete" and not continued


def _ends_with(items: list[Any], reply: str) -> bool:
    return any(last.role == "assistant" and last.content == reply for last in from_chat(items[-1:])[-1:])


def _body(value: Any) -> Any:
    """Batch files wrap each request and response."""
    return value["body"] if isinstance(value, dict) and isinstance(value.get("body"), dict) else value


def _asked(request: dict[str, Any]) -> list[Any]:
    asked = first(request, INPUT_KEYS)
    if asked is None:
        raise InputError(
            "expected a conversation: `messages`, a `request` and `response`, or an `input` and `output`. "
            f"This has {', '.join(list(request)[:10]) or 'no keys'}"
        )
    if isinstance(asked, dict) and isinstance(asked.get("messages"), list):
        asked = asked["messages"]
    if isinstance(asked, list) and any(map(is_message, asked)):
        return asked
    if request.get("instruction") and request.get("input"):  # Alpaca's two halves of one message
        asked = f"{request['instruction']}\n\n{asked}"
    return [{"role": "user", "content": asked}]


def _response(answer: Any) -> Response:
    if answer in (None, ""):
        return Response([])
    if isinstance(answer, list) and any(map(is_message, answer)):
        return Response(answer)
    return read_response(answer) or Response([{"role": "assistant", "content": answer}])
