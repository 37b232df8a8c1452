"""One record of a log as a conversation: a list of messages, a request with its response, or an input and output."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from evalmatrix.errors import InputError, ShapeError
from evalmatrix.files.log_fields import TRUTH_KEYS, stamp
from evalmatrix.messages import Message
from evalmatrix.messages.calls import ReportedCall, ReportedResult, read_calls
from evalmatrix.messages.dialects import is_message, read_items
from evalmatrix.messages.failures import error_in, why_broken
from evalmatrix.messages.leftovers import PERHAPS_SHOWN
from evalmatrix.messages.responses import Response, closing, read_ending, read_response, read_words, transcript_of
from evalmatrix.messages.transcript import Transcript
from evalmatrix.messages.unread import Unread
from evalmatrix.messages.values import is_empty, leaves, plain_key, structure_in
from evalmatrix.text import as_text

HISTORY_KEYS = ("messages", "conversations", "conversation", "turns", "transcript", "contents", "events")
INPUT_KEYS = (
    *("input", "question", "query", "prompt", "user_input", "instruction", "request"),
    *("user_message", "message", "utterance", "text", "user"),
)
OUTPUT_KEYS = ("output", "actual_output", "response", "completion", "reply", "answer", "assistant")
EARLIER_KEYS = ("history", "chat_history")
_RETRIEVED = re.compile(r"contexts?|sources|source_(?:doc|node|chunk)\w*|retrieved_?\w+|documents|docs|chunks|passages")
_CITED = re.compile(r"citations|references|search_results|source_(?!code|doc|node|chunk)\w+")  # which a page may show
_CALL_KEYS = ("tools_called", "toolsCalled", "tool_calls", "toolCalls")
_SYSTEM_KEYS = ("system", "instructions", "systemInstruction", "system_instruction")
_SUMMARY = re.compile(r"(?:Here is a s|S)ummary of (?:the )?conversation (?:to date|earlier|so far):\s*\S")
_SUMMARY_MARKS = (("lc_source", "summarization"), ("type", "compaction"))
# `answer` is the expected one wherever it is not the reply, and the others tell what the agent was given.
_LABELS = ("answer", *TRUTH_KEYS, "goal", "task", "scenario", "instruction")
READ_KEYS = (*HISTORY_KEYS, *INPUT_KEYS, *OUTPUT_KEYS[:5], *EARLIER_KEYS, *_CALL_KEYS, *_SYSTEM_KEYS, *TRUTH_KEYS)


@dataclass(slots=True)
class Exchange:
    messages: list[Message]
    failure: str | None  # why a turn of the agent's did not end normally
    follows: str | None  # the id of the response from which it goes on
    response_id: str | None
    leftovers: dict[str, str]
    is_summarised: bool  # a summary stands in place of its start


def first(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((record[key] for key in keys if record.get(key) not in (None, "")), None)


def history_key(record: dict[str, Any]) -> str | None:
    """The key that holds the record's messages. A spreadsheet's cell holds them as text."""
    for key in filter(record.__contains__, HISTORY_KEYS):
        value = structure_in(record[key])
        if isinstance(value, list) and (key != "events" or any(map(is_message, value))):
            return key
    return None


def is_unprompted(record: dict[str, Any]) -> bool:
    """Whether it is a row whose input is blank, such as a greeting."""
    return first(record, INPUT_KEYS[:-1]) is None and not record.keys().isdisjoint(INPUT_KEYS[:-1])


def read_exchanges(records: Sequence[dict[str, Any]]) -> Exchange:
    """One conversation from the records of its turns. Most have one record."""
    transcript = Transcript()
    transcript.goes_on = bool(_request(records[0]).get("previous_response_id"))
    messages, is_joined = transcript.messages, not all(map(is_unprompted, records))
    is_summarised = False
    for record in records:
        start = len(messages)
        for response in _responses(record, is_turn=is_joined):
            for item in response.items:
                before = len(messages)
                if not before or (before == 1 and messages[0].role == "system"):
                    is_summarised |= any(leaf in _SUMMARY_MARKS for leaf in leaves(item))
                read_items([item], transcript)
                stamp(messages[before:], item)
            read_ending(response, transcript)
        stamp(messages[start:], record, every=False)
    transcript.end()
    is_summarised |= any(_SUMMARY.match(message.content) for message in messages[:2])
    transcript.check()
    answer = _body(structure_in(records[-1].get("response")))
    own = answer.get("id") if isinstance(answer, dict) else first(records[-1], ("response_id", "id"))
    follows, own = (str(id_) if id_ else None for id_ in (_request(records[0]).get("previous_response_id"), own))
    return Exchange(messages, transcript.failure, follows, own, transcript.leftovers(), is_summarised)


def _request(record: dict[str, Any]) -> dict[str, Any]:
    request = _body(structure_in(record.get("request")))
    return request if isinstance(request, dict) else record


def _responses(record: dict[str, Any], *, is_turn: bool) -> list[Response]:
    request = _request(record)
    if asked_key := history_key(request):
        # Beside a whole conversation, `answer` and the like are labels, not a further message.
        asked = structure_in(request[asked_key])
        _refuse_colleague(asked)
        answer_key = next((key for key in ("response", "output", "completion") if not is_empty(record.get(key))), None)
    else:
        # The first key that is there counts even when it is empty: a later one may hold the expected answer.
        answer_key = next((key for key in OUTPUT_KEYS if key in record), None)
        asked_key, asked = ("input", []) if is_turn and is_unprompted(record) else _asked(request, answer_key)
    answer, cited = _without_what_was_given(record.get(answer_key or ""), request, asked_key)
    response = _response(record if "choices" in record else answer)
    if asked and response.items[: len(asked)] == asked:  # many agents return the history with their answer
        response.items = response.items[len(asked) :]
    read = {asked_key, answer_key, "request", *_SYSTEM_KEYS, *_LABELS}
    if asked_key in HISTORY_KEYS and isinstance(question := record.get("question"), str):
        is_asked = any(question.strip() in text for _, text in leaves(asked) if isinstance(text, str))
        read -= set() if is_asked else {"answer"}  # it may be a further turn
    for key in EARLIER_KEYS:
        earlier = structure_in(request.get(key))
        if asked_key in INPUT_KEYS and isinstance(earlier, list) and all(map(is_message, earlier)):
            if [item.get("content") for item in earlier[-2:]] == [request[asked_key], answer]:  # logged after the turn
                asked, response = earlier[:-1], Response(earlier[-1:])
            else:
                asked = [*earlier, *asked]
            read.add(key)
    if system := first(request, _SYSTEM_KEYS):
        asked = [{"role": "system", "content": system}, *asked]
    if asked_key in HISTORY_KEYS and isinstance(answer, str) and _ends_with(asked, answer):
        response = Response([])
    calls = []
    if call_key := next((key for key in _CALL_KEYS if record.get(key)), None):
        known = [call for message in transcript_of([Response(asked), response]).messages for call in message.tool_calls]
        if not known:  # otherwise they must repeat those in the messages
            calls = read_calls(structure_in(record[call_key]))
            _mark_failure(calls, {key: value for key, value in record.items() if plain_key(key).startswith("tool")})
            read.add(call_key)
    if asked_key in HISTORY_KEYS or request is not record:
        read |= {"tools"}  # those that the agent was offered
    if "choices" in record:
        read |= {"choices"}
        response.rest = {}
    rest = {key: value for key, value in (record | request).items() if key not in read}
    rest["tools on offer"] = request.get("tools")
    rest |= {PERHAPS_SHOWN: cited} if cited else {}
    if asked_key in INPUT_KEYS and "history" in rest:
        rest["chat_history"] = rest.pop("history")  # beside one turn, it can only be the earlier ones
    if answer_key == "answer" and " " in str(rest.get("result", "")).strip():
        raise InputError("`answer` or `result` may hold the agent's words: name one, as in --map output=result")
    # Beside a whole conversation, these are how it was rated.
    cause = why_broken(record | {"success": None, "outcome": None} if history_key(record) else record)
    return [Response([*asked, *calls]), response, closing(cause, rest)]


def _refuse_colleague(messages: list[Any]) -> None:
    speakers = {str(message.get("role")).lower() for message in messages if isinstance(message, dict)}
    if "agent" in speakers and "bot" in speakers:
        raise InputError(
            "beside `bot`, the speaker `agent` may be a person. Add --map system=agent to audit only the bot, "
            "or --map assistant=agent for both"
        )


def _without_what_was_given(answer: Any, request: dict[str, Any], asked_key: str) -> tuple[Any, list[str]]:
    """A chain's output repeats its input and what it retrieved. The texts that it cites come apart."""
    if not isinstance(data := structure_in(answer), dict) or is_message(data):
        return answer, []
    keys = [key for key in (*OUTPUT_KEYS, "result") if isinstance(data.get(key), str)]
    given = [
        key
        for key, value in data.items()
        if ((_RETRIEVED.fullmatch(key) or _CITED.fullmatch(key)) and not _names_a_tool(value))
        or (key in INPUT_KEYS and value == request.get(asked_key))
        or (key in EARLIER_KEYS and value == request.get(key))
    ]
    rest = {key: value for key, value in data.items() if key not in given}
    if len(keys) != 1 or not given:
        return answer, []
    citations = {key: data[key] for key in given if _CITED.fullmatch(key)}
    cited = [text for value in citations.values() for _, text in leaves(value) if isinstance(text, str)]
    cited += [f'"{key}": {as_text(value)}' for key, value in citations.items()]  # for a pattern on the JSON
    return data[keys[0]] if len(rest) == 1 else rest, cited


def _names_a_tool(value: Any) -> bool:
    """LlamaIndex lists its calls as `sources`."""
    items = (item for item in value if isinstance(item, dict)) if isinstance(value, list) else ()
    is_typed = any(item.get(key) in ("tool", "function") for item in items for key in ("type", "role", "source_type"))
    return is_typed or any(Unread([]).calls(value, "")) or any(key.startswith("tool") for key, _ in leaves(value))


def _mark_failure(calls: list[ReportedCall], marks: dict[str, Any]) -> None:
    """By a column such as `tool_status`."""
    if (error := error_in(marks)) is not None:
        if len(calls) > 1:
            raise InputError(f"one of {', '.join(marks)} says that a call failed, but not which of the {len(calls)}")
        calls[0].result = ReportedResult("" if error is True else error, failed=True)


def _ends_with(items: list[Any], reply: str) -> bool:
    said = transcript_of([Response(items[-1:]), Response([{"role": "assistant", "content": reply}])]).messages
    return len(said) > 1 and (said[-2].role, said[-2].content) == ("assistant", said[-1].content)


def _body(value: Any) -> Any:
    """Batch files wrap each request and response."""
    return value["body"] if isinstance(value, dict) and isinstance(value.get("body"), dict) else value


def _asked(request: dict[str, Any], answer_key: str | None) -> tuple[str, list[Any]]:
    key = next((key for key in INPUT_KEYS if request.get(key) not in (None, "")), None)
    if key is None or (key in ("message", "text", "utterance") and not answer_key):
        raise ShapeError("expected a conversation: `messages`, a `role` and `content`, or an `input` and `output`")
    if key == "user" and answer_key != "assistant":
        _refuse_user_name(request, answer_key)
    asked = request[key]
    data = structure_in(asked)
    if isinstance(data, dict) and (inner := history_key(data)):
        data = structure_in(data[inner])
    if isinstance(data, list) and any(map(is_message, data)):
        return key, data
    if is_message(data) and data.keys() & {"content", "parts"}:
        return key, [data]
    if request.get("instruction") and request.get("input"):  # Alpaca's two halves of one message
        asked = f"{request['instruction']}\n\n{asked}"
    return key, [{"role": "user", "content": asked}]


def _refuse_user_name(request: dict[str, Any], answer_key: str | None) -> None:
    """A column `user` is as often who spoke as what was said."""
    for key, value in request.items():
        is_known = key in ("user", answer_key, *_LABELS, *_SYSTEM_KEYS) or key.startswith("expected")
        is_words = isinstance(value, str) and sum(map(str.isalpha, value)) > len(value) / 2
        if not is_known and (key in INPUT_KEYS or (is_words and " " in value and " " not in str(request["user"]))):
            raise InputError(f"`user` or `{key}` may hold the user's words: name one, as in --map input={key}")


def _response(answer: Any) -> Response:
    if answer in (None, ""):
        return Response([])
    if isinstance(answer, str):
        return read_words(answer)
    if isinstance(answer, dict) and isinstance(answer.get("messages"), list) and not is_message(answer):
        return Response(answer["messages"], rest={key: value for key, value in answer.items() if key != "messages"})
    if isinstance(answer, list) and any(map(is_message, answer)):
        return Response([{"role": "assistant", "content": item} if isinstance(item, str) else item for item in answer])
    response = read_response(_body(answer)) or Response([{"role": "assistant", "content": _body(answer)}])
    if isinstance(answer, dict) and response.ending == "complete" and not is_message(answer):
        response.finish_reason = why_broken(answer)
        response.ending = "failed" if response.finish_reason else "complete"
    return response
