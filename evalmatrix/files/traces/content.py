"""What a span's input and output hold: words and tool calls, as `evalmatrix.messages` reads them."""

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.traces.spans import list_in, mapping_in
from evalmatrix.messages import Chat, Message, Speaker, ToolCall, calls_with_results
from evalmatrix.messages.dialects import is_message
from evalmatrix.messages.failures import why_broken
from evalmatrix.messages.responses import Response, read_response, transcript_of
from evalmatrix.messages.unread import Unread
from evalmatrix.messages.values import filled, is_empty, plain_key, structure_in
from evalmatrix.text import as_text

# In their plain spelling, the keys under which a function's arguments or its result hold messages or words.
_HISTORY_KEYS = ("messages", "contents", "newmessage")
_EARLIER_KEYS = ("chathistory", "history")
_SYSTEM_KEYS = ("system", "instructions", "systeminstruction")
_INPUT_KEYS = (
    *("input", "inputs", "question", "query", "prompt", "prompts", "message", "usermessage", "userinput", "userquery"),
    *("userprompt", "task", "text", "kwargs", "args"),
)
_OUTPUT_KEYS = (
    *(
        "output",
        "outputs",
        "answer",
        "response",
        "reply",
        "finaloutput",
        "finalanswer",
        "finalresponse",
        "final",
        "generation",
        "replies",
        "completion",
        "result",
    ),
    *("message", "content", "text", "raw"),
)
_MESSAGES_START = re.compile(r'[\s\[]*\{\s*"(role|messages|parts|content|choices|generations)"')
_PRINTED = re.compile(r"""content=["'[].* additional_kwargs=""", re.DOTALL)  # a LangChain message, as Python prints it
_CUT = "its messages are not whole JSON, as when a limit on the length of attributes cuts them short"
_MADE_ID = re.compile(r"call_\d+_\d+_\d+")  # by the reader, for a call that has none


@dataclass(slots=True, eq=False)
class Words:
    role: Speaker
    text: str
    time: float | None = None
    latency_ms: float | None = None


@dataclass(slots=True, eq=False)
class Call:
    id: str | None
    name: str | None  # None if only its result is known
    arguments: Any  # None if they were not recorded
    result: str | None = None
    failed: bool = False
    joins: bool = False  # it is in one message with what precedes it
    time: float | None = None
    end: float | None = None  # when its result came, if other calls may have begun by then


Entry = Words | Call


@dataclass(slots=True)
class Content:
    entries: list[Entry] = field(default_factory=list)
    system: str = ""
    failure: str | None = None  # why the model did not end normally
    problem: str | None = None  # why it cannot be read in full, which matters only if it is used
    data: Any = None  # the value, if it is data of the program's own and not messages

    def checked(self) -> list[Entry]:
        if self.problem:
            raise InputError(self.problem)
        return self.entries

    @property
    def last_turn(self) -> list[Entry]:
        """What follows the user's last message."""
        return self.entries[last_user(self.entries) + 1 :]

    @property
    def reply(self) -> str:
        last = self.entries[-1] if self.entries else None
        return last.text.strip() if isinstance(last, Words) and last.role == "assistant" else ""


def is_user(entry: Entry) -> bool:
    return isinstance(entry, Words) and entry.role == "user"


def last_user(entries: Sequence[Entry]) -> int:
    return next((index for index in reversed(range(len(entries))) if is_user(entries[index])), -1)


def user_texts(entries: Sequence[Entry]) -> list[str]:
    return [entry.text.strip() for entry in entries if isinstance(entry, Words) and entry.role == "user"]


def twin_of(entry: Entry, among: Sequence[Entry]) -> Entry | None:
    """The same words or the same call, told again. Frameworks drop, change and reuse the ids of calls."""
    if isinstance(entry, Words):
        words = (other for other in among if isinstance(other, Words) and other.role == entry.role)
        return next((other for other in words if other.text.strip() == entry.text.strip()), None)
    calls = [other for other in among if isinstance(other, Call)]
    linked = [other for other in calls if entry.id and other.id == entry.id]
    named = [other for other in calls if other.name == entry.name]
    arguments = structure_in(entry.arguments) or {}
    alike = (other for other in linked + named if (structure_in(other.arguments) or {}) == arguments)
    return next(alike, None) or next(iter(linked), None)


def fingerprint(entries: Sequence[Entry]) -> bytes:
    """Of the words and the calls, without results, which a later telling may add."""
    told = [(e.role, e.text.strip()) if isinstance(e, Words) else (e.id, e.name) for e in entries]
    return hashlib.blake2b(repr(told).encode(), digest_size=12).digest()


def read_input(value: Any, system: Any = None) -> Content:
    if _is_cut(value):
        return Content(problem=_CUT)
    items = _asked(value)
    if items is None:
        return Content(data=structure_in(value))
    return _read(Response([*_instructions(system), *items]))


def read_output(value: Any) -> Content:
    if _is_cut(value):
        return Content(problem=_CUT)
    try:
        response = _answered(value)
    except InputError as error:
        return Content(problem=str(error))
    content = Content(data=structure_in(value)) if response is None else _read(response)
    content.failure = content.failure or next(map(as_text, _causes(structure_in(value))), None)
    return content


def _causes(data: Any) -> Iterator[Any]:
    """Why it did not end normally, as the wrappers around a reply say."""
    if isinstance(data, list) and len(data) == 1:
        yield from _causes(data[0])
    elif isinstance(data, dict) and data.get("role", data.get("type")) != "tool":
        yield from filter(None, [why_broken(data)])
        for key, value in data.items():
            yield from _causes(value) if plain_key(key) in ("generations", *_OUTPUT_KEYS) else ()


def other_texts(output: Any, beside: dict[str, Any], entries: Sequence[Entry], *, traces_tools: bool) -> list[str]:
    """An output's other texts. Raises if its other keys look like tool calls or words which the entries lack."""
    data, read = mapping_in(output), (*_HISTORY_KEYS, *_EARLIER_KEYS, *_INPUT_KEYS, "raw", "result", "outputs")
    if not is_response(data) and not _messages(data) and "generations" not in data:
        unread = {key: value for key, value in data.items() if plain_key(key) not in read}
        beside = beside | {k: v for k, v in unread.items() if plain_key(k) not in _OUTPUT_KEYS or isinstance(v, str)}
    if traces_tools:  # their spans tell the calls, which a framework's output repeats in a form of its own
        beside = {
            key: value
            for key, value in beside.items()
            if _lists_names(value) or not any(Unread([]).calls({key: value}, ""))
        }
    texts = [text for key in ("text", "message") if isinstance(text := data.get(key), str)]  # an echo, or more words
    if not beside:
        return texts
    known = as_chat([entry for entry in entries if not (isinstance(entry, Call) and entry.name is None)])
    transcript = transcript_of([Response(known, rest=beside)])
    transcript.check()
    return [*texts, *transcript.leftovers()]


def _lists_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) and item.isidentifier() for item in value)


def is_response(data: dict[str, Any]) -> bool:
    return bool(filled(data).keys() & {"choices", "candidates", "toolcalls"}) or data.get("object") == "response"


def _is_cut(value: Any) -> bool:
    return isinstance(value, str) and bool(_MESSAGES_START.match(value)) and structure_in(value) is value


def _asked(value: Any) -> list[Any] | None:
    data = structure_in(value)
    if is_empty(data):
        return []
    if isinstance(data, str):
        return None if _PRINTED.match(data) else [{"role": "user", "content": data}]
    if messages := _messages(data):
        return messages
    if isinstance(data, list):
        return _asked(data[0]) if len(data) == 1 else None
    if not isinstance(data, dict):
        return None
    keys = filled(data)
    named = [key for key in _HISTORY_KEYS if key in keys] or [key for key in _INPUT_KEYS if key in keys]
    named = named or [key for key in keys if len(keys) == 1 and key != "content"]
    if len(named) != 1 or (items := _asked(keys[named[0]])) is None:
        return None
    settings = filled(keys["config"]) if isinstance(keys.get("config"), dict) else keys
    system = next((settings[key] for key in _SYSTEM_KEYS if key in settings), None)
    earlier = next((_messages(keys[key]) for key in _EARLIER_KEYS if key in keys), [])
    return [*_instructions(system), *earlier, *items]


def _instructions(system: Any) -> list[Any]:
    if is_empty(system):
        return []
    data = structure_in(system)
    return [{"role": "system", "content": data if isinstance(data, list) else system}]


def _answered(value: Any) -> Response | None:
    data = structure_in(value)
    if is_empty(data):
        return Response([])
    if items := _messages(data):
        return Response(items)
    if isinstance(data, list):
        if calls := [call for item in data if (call := _bare_call(item))]:
            return Response([{"role": "assistant", "tool_calls": calls}]) if len(calls) == len(data) else None
        if all(isinstance(item, str) for item in data) and any(item[:1].isspace() for item in data):
            return _answered("".join(data))  # what a generator yielded
        if all(isinstance(item, str) and " " in item for item in data):
            return Response([{"role": "assistant", "content": item} for item in data])
        return _answered(data[0]) if len(data) == 1 else None
    if not isinstance(data, dict):
        return Response([{"role": "assistant", "content": as_text(data)}])
    keys = filled(data)
    if "generations" in keys:  # LangChain's result
        return _answered(keys["generations"])
    if items := _messages(keys.get("messages")) or _messages(keys.get("message")):
        return Response(items)
    if "messages" in keys:
        raise InputError("the `messages` of an output are in a form that is not supported")
    if is_response(data):
        return read_response(data)
    named = [key for key in _OUTPUT_KEYS if key in keys]
    return _answered(keys[named[0]]) if len(named) == 1 else None


def _bare_call(item: Any) -> dict[str, Any] | None:
    if isinstance(item, dict) and "tool.name" in item:
        return {"name": item["tool.name"], "arguments": item.get("tool.args")}
    return item if isinstance(item, dict) and ("toolCallId" in item or item.get("type") == "function") else None


def _messages(data: Any) -> list[Any]:
    """Nothing, unless it is a message or a list of them."""
    data = structure_in(data)
    items = data if isinstance(data, list) else [data]
    if len(items) == 1 and isinstance(items[0], list) and not _is_pair(items[0]):  # LangChain's batch of one
        items = items[0]
    items = [{"role": item[0], "content": item[1]} if _is_pair(item) else item for item in items]
    return list(map(_with_usual_parts, items)) if any(map(is_message, items)) else []


def _is_pair(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and item[0] in ("user", "human", "assistant", "ai", "system")


def _with_usual_parts(message: Any) -> Any:
    """The GenAI conventions link a result to its call by `id`, and have their own types for files."""
    if not isinstance(message, dict):
        return message
    listed = list_in(message.get("content")) if message.get("role") == "tool" else []
    if listed and all("arguments" in mapping_in(mapping_in(item).get("function")) for item in listed):
        return {"role": "assistant", "tool_calls": listed}  # the model's calls, under the role of their results
    if not isinstance(message.get("parts"), list):
        return message
    parts = []
    for part in message["parts"]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "tool_call_response":
            part = {**part, "tool_call_id": part.get("id")}
        if "reasoning" not in str(kind).lower():  # some name it after a class of their own
            parts.append({"type": "file"} if kind in ("blob", "uri") else part)
    return message | {"parts": parts}


def _read(response: Response) -> Content:
    transcript = transcript_of([response], default_role="assistant")
    if alone := _results_alone(transcript.messages):  # a request that goes on from one that the provider kept
        response.items = [*(ToolCall(m.tool_call_id or "", m.name or "", "") for m in alone), *response.items]
        transcript = transcript_of([response], default_role="assistant")
    messages, content = transcript.messages, Content(failure=transcript.failure)
    try:
        transcript.check()
    except InputError as error:
        content.problem = str(error)
    content.system = "\n".join(message.content for message in messages if message.role == "system")
    results = {id(call): result for _, call, result in calls_with_results(messages)}
    alone = _results_alone(messages)
    for message in messages:
        has_words = message.role == "user" or (message.role == "assistant" and bool(message.content))
        if has_words:
            content.entries.append(Words(message.role, message.content))
        elif any(message is result for result in alone):
            content.entries.append(Call(message.tool_call_id, None, None, message.content, message.is_error))
        for position, given in enumerate(message.tool_calls):
            call = Call(None if _MADE_ID.fullmatch(given.id) else given.id, given.name, given.arguments)
            call.joins = has_words or position > 0
            if result := results[id(given)]:
                call.result, call.failed = result.content, result.is_error
            content.entries.append(call)
    return content


def _results_alone(messages: list[Message]) -> list[Message]:
    answers = {id(result) for _, _, result in calls_with_results(messages)}
    return [message for message in messages if message.role == "tool" and id(message) not in answers]


def as_chat(entries: Sequence[Entry]) -> list[Chat]:
    chat: list[Chat] = []
    results: list[tuple[float, Chat]] = []  # each with its time
    for position, entry in enumerate(entries):
        if not (isinstance(entry, Call) and entry.joins and chat and chat[-1]["role"] == "assistant"):
            now = (isinstance(entry, Call) and entry.time) or math.inf
            chat += [result for end, result in results if end <= now]
            results = [(end, result) for end, result in results if end > now]
            chat.append({"role": "assistant", "content": ""} | ({"timestamp": entry.time} if entry.time else {}))
        if isinstance(entry, Words):
            chat[-1] |= {"role": entry.role, "content": entry.text}
            chat[-1] |= {"latency_ms": entry.latency_ms} if entry.latency_ms else {}
            continue
        if entry.name is None:
            raise InputError(f"a tool result ({entry.id or 'with no id'}) has no call")
        call_id = entry.id or f"call_{position}"
        call = {"id": call_id, "name": entry.name, "arguments": entry.arguments}
        chat[-1].setdefault("tool_calls", []).append(call)
        if entry.result is not None or entry.failed:
            answer = {"content": entry.result or "", "is_error": entry.failed}
            results.append((entry.end or 0, {"role": "tool", "tool_call_id": call_id, **answer}))
    return chat + [result for _, result in results]
