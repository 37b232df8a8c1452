"""One record of a log as a conversation: a list of messages, a request with its response, or an input and output."""

from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.messages import Chat
from evalmatrix.messages.dialects import as_chats, is_message, listed_calls
from evalmatrix.text import parsed

HISTORY_KEYS = ("messages", "conversations", "conversation", "turns", "transcript")
INPUT_KEYS = ("input", "prompt", "question", "query", "user_input", "instruction", "request", "user")
OUTPUT_KEYS = ("output", "actual_output", "response", "completion", "reply", "answer", "assistant")
_CUT_SHORT = ("length", "content_filter", "max_tokens", "model_context_window_exceeded", "pause_turn")


def first(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((record[key] for key in keys if record.get(key) not in (None, "")), None)


def read_exchange(record: dict[str, Any]) -> tuple[list[Chat], bool]:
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
    answered, whole = _answered(record if "choices" in record else _body(answer))
    system = first(request, ("system", "instructions"))
    opening = [{"role": "system", "content": system}] if system else []
    chats = as_chats([*opening, *asked])
    repeats_last = bool(history and chats) and chats[-1]["role"] == "assistant" and chats[-1].get("content") == answer
    if not (answer and repeats_last):
        chats += listed_calls(first(record, ("tools_called", "toolsCalled", "tool_calls")) or []) + as_chats(answered)
    continued = request.get("previous_response_id") or record.get("status") in ("incomplete", "failed")
    return chats, whole and not continued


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


def _answered(answer: Any) -> tuple[list[Any], bool]:
    match answer:
        case None | "":
            return [], True
        case {"choices": [{"message": dict() as message} as choice, *_]}:
            return [{"role": "assistant"} | message], choice.get("finish_reason") not in _CUT_SHORT
        case {"choices": _}:
            raise InputError("the response has no `message` under `choices`; streamed chunks are not supported")
        case {"output": list() as items}:
            return items, answer.get("status") in (None, "completed")
        case {"message": {"role": _} as message} | {"output": {"message": {"role": _} as message}}:
            return [message], first(answer, ("done_reason", "stopReason")) not in _CUT_SHORT
        case {"role": _}:
            return [answer], answer.get("stop_reason") not in _CUT_SHORT
        case {"error": error} if error:
            return [], False
        case list() if any(map(is_message, answer)):
            return answer, True
        case dict() if answer.keys() & {"content", "tool_calls"}:
            return [{"role": "assistant"} | answer], True
        case dict() if answer.keys() & {"messages", "candidates"}:
            raise InputError("the response is in a shape that is not supported: give its messages as a list")
    return [{"role": "assistant", "content": answer}], True
