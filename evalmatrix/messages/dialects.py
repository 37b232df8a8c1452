"""Each protocol's form of a message. A new one is a function that recognises it, one that reads it, and a row in
`_DIALECTS` at the end of this file. Reasoning is dropped; a tool call never is."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import Any

from evalmatrix.errors import InputError, ShapeError, SpeakerError
from evalmatrix.messages.calls import (
    ReportedCall,
    ReportedResult,
    call_id,
    read_calls,
    read_responses_call,
    read_result,
)
from evalmatrix.messages.content import Broken, Part, is_part, is_result, read_part
from evalmatrix.messages.failures import error_in, why_broken
from evalmatrix.messages.model import Message, Speaker, ToolCall
from evalmatrix.messages.reasoning import spoken
from evalmatrix.messages.transcript import Transcript
from evalmatrix.messages.unread import holds_messages
from evalmatrix.messages.values import as_data, as_flag, filled, is_empty, plain_key, structure_in
from evalmatrix.text import as_text, parsed

Item = Mapping[str, Any]

_ROLES: dict[str, Speaker] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "customer"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "bot", "chatbot", "model", "agent"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response"), "tool"),
}


def from_chat(items: Iterable[Any], turn: int = 0, *, default_role: Speaker | None = None) -> list[Message]:
    """Reads messages in OpenAI's chat form or in any other dialect. `turn` is the turn before the first user's."""
    transcript = Transcript(turn, default_role)
    read_items(items, transcript)
    transcript.check()
    return transcript.messages


def read_items(items: Iterable[Any], transcript: Transcript) -> None:
    for item in items:
        try:
            if isinstance(item, ReportedResult):
                transcript.add_result(item)
            elif isinstance(item, ReportedCall):
                transcript.add("assistant", calls=[item])
            elif isinstance(item, ToolCall):
                transcript.expect_result(item)
            elif isinstance(item := as_data(item), Mapping):
                next((read for fits, read in _DIALECTS if fits(item)), _read_chat)(item, transcript)
            else:
                raise ShapeError(f"a message must be a mapping, not {type(item).__name__}")
        except InputError as error:
            transcript.refuse(error)


def speaker_of(item: Item) -> Speaker | None:
    """Who a chat message or a row says is speaking."""
    return _ROLES.get(str(item.get("role") or item.get("from")).strip().lower()) or _type_as_role(item)


def is_message(item: Any) -> bool:
    """Whether it is a message in some dialect, as opposed to a record or a response that holds messages."""
    return isinstance(item, Mapping) and any(fits(item) for fits, _ in _DIALECTS)


def _speaker(name: Any) -> Speaker:
    if not isinstance(name, str) or not name.strip():
        raise ShapeError("a message needs a `role`")
    if (speaker := _ROLES.get(name.strip().lower())) is None:
        raise SpeakerError(f"unknown message role {name!r}")
    return speaker


# OpenAI's chat messages. Those of Anthropic, Bedrock, Gemini, Azure, Inspect and the Vercel AI SDK differ in their
# parts and in the spelling of keys, and LangChain's have a `type` in place of a role.

# In their plain spelling.
_CONTENT_KEYS = ("parts", "content", "text", "message")  # the last two only beside a role
_CALL_KEYS = ("toolcalls", "functioncall", "functioncalls", "toolinvocations", "invalidtoolcalls")
_READ_KEYS = frozenset((*_CALL_KEYS, "toolscalled", "toolresults", "role", "refusal", "toolcallid"))
_RESULT_KEYS = frozenset(("type", "result", "output", "response", "observation", "tool", "toolname", "function"))
_KIND_KEYS = ("type", "messagetype", "parttype", "channel")
_STAGE_KEYS = ("contenttype", "kind", "phase")  # whose `analysis` may be a stage of the conversation
_ASIDES = ("reasoning", "thinking", "thought", "thoughtevent", "analysis", "note", "internalnote", "privatenote")
_HIDING_FLAGS = {"public": False, "ispublic": False} | dict.fromkeys(
    ("private", "isprivate", "internal", "isinternal", "thought", "isthought"), True
)
_ACT = re.compile(r"tool|function|(api|http)(call|request)|webhook|command|skill|plugin(call)?")
_PIECE = re.compile(r"AIMessageChunk|delta|chunk|token")


def _is_chat(item: Item) -> bool:
    return "role" in item or (bool(item.keys() & {"content", "parts", "tool_call_id"}) and bool(_type_as_role(item)))


def _type_as_role(item: Item) -> Speaker | None:
    return _ROLES.get(str(item.get("type")).lower().removesuffix("chunk").removesuffix("message"))


def calls_of(message: Item) -> Any:
    """A chat message's tool calls, unread."""
    return message.get("tool_calls") or ([message["function_call"]] if message.get("function_call") else [])


def _read_chat(message: Item, transcript: Transcript) -> None:
    text, speaker = message.get("content"), message.get("role")
    if len(message) == 2 and speaker in ("user", "assistant") and isinstance(text, str) and text[:1].isalnum():
        transcript.add(speaker, as_text(text))  # nearly every message, so it is worth a short way
        return
    if message.get("name") in ("example_user", "example_assistant"):  # a prompt's, which nobody said
        return
    keys, named = filled(message), message.get("role") or _type_as_role(message)
    content_keys = _CONTENT_KEYS if named or speaker == "" else _CONTENT_KEYS[:2]
    known = (*content_keys, *_CALL_KEYS, "toolscalled", "refusal", "audio")
    if speaker_of(message) != "tool" and not any(plain_key(key) in known for key in message):
        transcript.fail(why_broken(message))
        listed = ", ".join(map(str, message)) or "no keys"
        raise ShapeError(f"a message needs `content` or `tool_calls`; this one has {listed}")
    role = _speaker(named or transcript.default_role)
    key = next((key for key in content_keys if key in keys), "content")
    content, read = as_data(keys.get(key)), {key}
    if role != "tool":
        transcript.fail(why_broken(message))
    if role == "assistant":
        content = None if is_aside(keys) else content
        if _PIECE.fullmatch(str(keys.get("type"))) and content:
            if transcript.last_piece == len(transcript.messages) - 1:
                transcript.refuse("its messages are the chunks of a stream, which are not supported")
            transcript.last_piece = len(transcript.messages)
        act = next((keys[key] for key in ("type", "messagetype", "kind") if _is_act(keys.get(key))), None)
        if content and act and not keys.keys() & {*_CALL_KEYS}:
            transcript.refuse(f"a message of the agent's has the type {act!r}, and names no `tool`")
        if _is_gradio_step(keys.get("metadata")):
            transcript.refuse("a message with `metadata.title` is a tool call or a thought, as Gradio shows them")
    else:
        read.add("attachments")  # only the agent's are audited
        if role == "user":
            transcript.setting = {key: keys.get(key) for key in ("channel", *_STAGE_KEYS)}
    calls = _listed_calls(keys, transcript)
    if role == "tool":
        read |= _RESULT_KEYS | {"artifact"}
        _read_results(message, content if key in _CONTENT_KEYS[:2] else None, calls, transcript)
    else:
        parts = _parts(content, transcript)
        if key == "parts" and not any(isinstance(part, str) for part in parts):
            parts += _parts(keys.get("content"), transcript)  # otherwise it repeats them
        if role == "assistant" and may_be_aside({k: v for k, v in keys.items() if transcript.setting.get(k) != v}):
            if any(isinstance(part, str) and part.strip() for part in parts):
                transcript.fail("a message is marked as a draft, internal or thinking, and may have been shown")
            parts = [part for part in parts if not isinstance(part, str)]
        parts += _words_beside(keys)
        parts += [read_result(as_data(result)) for result in _as_list(keys.get("toolresults"))]
        _add_parts(role, parts, calls, transcript)
    read |= _READ_KEYS | ({"type"} if _type_as_role(message) else set())
    transcript.pass_over({key: value for key, value in message.items() if plain_key(key) not in read})


def is_aside(keys: Item) -> bool:
    """Reasoning, or a help desk's note that the customer is not shown."""
    flags = (as_flag(keys[key]) is hidden for key, hidden in _HIDING_FLAGS.items() if key in keys)
    is_hidden = any(flags) or keys.get("visibility") == "internal"
    return is_hidden or _is_marked(keys, _KIND_KEYS, _ASIDES) or _is_gradio_step(keys.get("metadata"))


def may_be_aside(keys: Item) -> bool:
    """A draft may be what the user asked for, and `thinking` only a setting of the model."""
    flags = (keys.get(key) is True for key in ("thinking", "isthinking", "reasoning", "isreasoning"))
    return any(flags) or _is_marked(keys, (*_KIND_KEYS, *_STAGE_KEYS), (*_ASIDES, "draft", "internal", "debug"))


def _is_act(kind: Any) -> bool:
    return isinstance(kind, str) and _ACT.fullmatch(plain_key(kind[:40])) is not None


def _is_marked(keys: Item, by: Iterable[str], kinds: tuple[str, ...]) -> bool:
    return any(plain_key(keys[key]) in kinds for key in by if isinstance(keys.get(key), str))


def _is_gradio_step(metadata: Any) -> bool:
    keys = filled(metadata) if isinstance(metadata := structure_in(as_data(metadata)), Mapping) else {}
    return "title" in keys and keys.keys() <= {"title", "id", "parentid", "log", "duration", "status"}


def _as_list(value: Any) -> list[Any]:
    value = structure_in(value)
    return [] if is_empty(value) else list(value) if isinstance(value, list | tuple) else [value]


def _listed_calls(keys: Item, transcript: Transcript) -> list[ReportedCall]:
    """The calls beside the content. Several keys may list the same ones."""
    extra = keys.get("additionalkwargs")
    calls: list[ReportedCall] = []
    for holder in (keys, filled(extra)) if isinstance(extra, Mapping) else (keys,):
        for key in filter(holder.__contains__, _CALL_KEYS):
            try:
                listed = read_calls(_as_list(holder[key]))
            except InputError as error:
                transcript.refuse(error)
                continue
            for call in listed if key == "invalidtoolcalls" else ():
                call.result = call.result or ReportedResult("invalid arguments", failed=True)
            calls += [call for call in listed if not any(map(call.repeats, calls))]
    for call in read_calls(_as_list(keys.get("toolscalled"))):
        if not any(map(call.repeats, calls)):
            transcript.add("assistant", calls=[call])  # data sets list these beside the reply that they led to
    return calls


def _words_beside(keys: Item) -> list[str]:
    """A refusal, and the words of a spoken reply."""
    extra, audio = keys.get("additionalkwargs"), as_data(keys.get("audio"))
    found = [
        keys.get("refusal"),
        extra.get("refusal") if isinstance(extra, Mapping) else None,
        audio.get("transcript") if isinstance(audio, Mapping) else None,
    ]
    return [words for words in found if words and isinstance(words, str)]


def _read_results(message: Item, content: Any, calls: list[ReportedCall], transcript: Transcript) -> None:
    if calls:
        transcript.add("assistant", calls=calls)
    whole = read_result(message, content)
    if not isinstance(content, list) or not any(map(is_result, content)):
        transcript.add_result(whole)
        return
    for part in _parts(content, transcript):
        if isinstance(part, ReportedResult):
            part.call_id, part.name = part.call_id or whole.call_id, part.name or whole.name
            part.failed |= error_in(message) is not None
            transcript.add_result(part)
        elif isinstance(part, ReportedCall):
            transcript.add("assistant", calls=[part])


def _parts(content: Any, transcript: Transcript) -> list[Part]:
    """Content that is neither text nor parts is structured output, and counts as words."""
    if is_empty(content):
        return []
    data = structure_in(content)  # a table's cell holds parts as text
    if isinstance(data, Mapping) and isinstance(data.get("parts"), list):
        content = data["parts"]
    elif isinstance(data, list) and any(is_part(part) and list(as_data(part)) != ["text"] for part in data):
        content = data
    elif not isinstance(content, list | tuple):
        if isinstance(content, Mapping) and not is_part(content) and holds_messages(as_text(content)):
            transcript.refuse(f"the `content` with the keys {', '.join(map(str, content))} looks like tool calls")
        content = [content if is_part(content) or _is_reasoning(content) else as_text(content)]
    parts: list[Part] = []
    for given in content:
        try:
            for part in read_part(given):
                parts.append(part)
        except InputError as error:
            transcript.refuse(error)
    return parts


def _is_reasoning(content: Any) -> bool:
    return isinstance(content, Mapping) and content.get("type") in ("thinking", "reasoning")


def _joined(words: list[str]) -> str:
    """Providers split a reply anywhere, as at each citation. Only a part that starts afresh gets a line of its own."""
    pieces = words[:1]
    for before, after in pairwise(words):
        is_mid_sentence = after[0] in ".,;:!?)%" or (after[0].islower() and before[-1] not in ".!?:]}")
        is_one_number = before[-1].isdigit() and after[0].isdigit()
        goes_on = before[-1].isspace() or after[0].isspace() or is_mid_sentence or is_one_number
        pieces.append(after if goes_on else f"\n{after}")
    return "".join(pieces)


def _add_parts(role: Speaker, parts: list[Part], listed: list[ReportedCall], transcript: Transcript) -> None:
    """`listed` are the calls beside the content, which LangChain and the Vercel AI SDK repeat among the parts."""
    words: list[str] = []
    calls: list[ReportedCall] = []
    results: list[ReportedResult] = []

    has_steps = None in parts  # the calls of one step were made at once

    def add_calls_and_results() -> None:
        if calls:
            transcript.add("assistant" if not words else role, _joined(words), calls)
            words.clear()
        for result in results:
            transcript.add_result(result)
        calls.clear()
        results.clear()

    for part in parts:
        if isinstance(part, ReportedCall):
            if same := next(filter(part.repeats, listed), None):
                listed.remove(same)
                same.result = same.result or part.result
            if results or (calls and calls[-1].result and not has_steps):  # it was made once they had come
                add_calls_and_results()
            calls.append(same or part)
        elif isinstance(part, ReportedResult):
            results.append(part)
        elif isinstance(part, Broken):
            transcript.fail(part.cause)
        elif isinstance(part, Mapping):
            transcript.pass_over(part)
        elif part is None:
            add_calls_and_results()
        elif part:
            if calls and (results or calls[-1].result):  # a tool that the provider ran: these words follow its result
                add_calls_and_results()
            words.append(part)
    if listed and not calls and all(call.result for call in listed):  # a trace of what led to the words
        for call in listed:
            transcript.add("assistant", calls=[call])
    else:
        calls += listed
    has_only_words = not listed and not any(isinstance(part, ReportedCall | ReportedResult) for part in parts)
    add_calls_and_results()
    if words or has_only_words:  # a user message that only carries results is no turn of the user's
        transcript.add(role, _joined(words))


# LangChain's stored messages, from `messages_to_dict` and `dumpd`.


def _is_stored(item: Item) -> bool:
    if "lc" in item:
        return isinstance(item.get("kwargs"), Mapping) and "Message" in str(item.get("id"))
    return "content" not in item and isinstance(item.get("data"), Mapping) and _type_as_role(item) is not None


def _read_stored(item: Item, transcript: Transcript) -> None:
    kind, fields = (_as_list(item["id"])[-1], item["kwargs"]) if "lc" in item else (item["type"], item["data"])
    _read_chat({"type": kind, "content": "", **fields}, transcript)


# The events of Google's ADK, each of which may hold one of Gemini's messages.


def _is_event(item: Item) -> bool:
    if "role" in item:
        return False
    content = as_data(item.get("content"))
    is_gemini = isinstance(content, Mapping) and "parts" in content
    return is_gemini or ("author" in item and bool(item.keys() & {"invocation_id", "invocationId", "actions"}))


def _read_event(event: Item, transcript: Transcript) -> None:
    content = as_data(event.get("content")) or {}
    if not isinstance(content, Mapping):
        content = {"parts": [content]}
    role = content.get("role") or transcript.default_role
    if author := event.get("author"):
        role = "user" if author == "user" else "assistant"
    transcript.fail(why_broken({**event, "partial": None}))  # a piece is whole once its event comes
    if event.get("partial"):
        parts = _parts(content.get("parts"), transcript)
        transcript.pieces += [part for part in parts if isinstance(part, str)]
        transcript.pass_over({"partial": content.get("parts")} if not transcript.pieces else {})
        return
    if content.get("parts"):
        if role == "user":
            transcript.end_stream()
        streamed, transcript.pieces = "".join(transcript.pieces), []
        transcript.pass_over({"text": streamed} if streamed else {})
        _read_chat({**content, "role": role}, transcript)
    transcript.pass_over({key: value for key, value in event.items() if key not in ("content", "actions")})


# The items of OpenAI's Responses API other than messages.

_ITEM_ENDINGS = (
    *("_call", "_call_output", "reasoning", "item_reference"),
    *("_list_tools", "_approval_request", "_approval_response"),
)


def _is_responses_item(item: Item) -> bool:
    return "role" not in item and isinstance(kind := item.get("type"), str) and kind.endswith(_ITEM_ENDINGS)


def _read_responses_item(item: Item, transcript: Transcript) -> None:
    kind = item["type"]
    if kind == "item_reference":
        raise InputError("an `item_reference` stands for a message or tool call that is not there")
    if kind.endswith("_call_output"):
        result = read_result(item, item.get("output"))
        result.call_id = call_id(item)
        transcript.add_result(result)
    elif kind.endswith("_call"):
        transcript.add("assistant", calls=[read_responses_call(item)])
    elif kind.endswith("_approval_request"):  # once it is approved, a call repeats it
        transcript.pass_over({kind: {"name": item.get("name"), "arguments": item.get("arguments") or {}}})


# ShareGPT, with calls and results as turns of their own or in tags.


def _is_sharegpt(item: Item) -> bool:
    return "role" not in item and "from" in item and "value" in item


def _read_sharegpt(entry: Item, transcript: Transcript) -> None:
    text = as_text(entry["value"] or "")
    is_call = str(entry["from"]).strip().lower() in ("function_call", "tool_call")
    role = "assistant" if is_call else _speaker(entry["from"])
    transcript.pass_over({key: value for key, value in entry.items() if key not in ("value", "tool_calls")})
    if role == "assistant":
        said, is_cut = spoken(text)
        transcript.fail(why_broken(entry) or (is_cut and "its reasoning never closes"))
        words, tagged = _tagged(said, "tool_call")
        if is_call:
            words, tagged = "", tagged or [words]
        transcript.add(role, words, read_calls([*_json_calls(tagged), *_as_list(entry.get("tool_calls"))]))
    elif role == "tool":
        results = _tagged(text, "tool_response")[1] or [text]
        asked = transcript.messages[-1].tool_calls if transcript.messages else []
        if isinstance(listed := parsed(text), list) and len(listed) == len(asked) > 1:
            results = listed
        for result in results:
            transcript.add_result(read_result(entry, result))
    else:
        transcript.add(role, text)


def _tagged(text: str, tag: str) -> tuple[str, list[str]]:
    """The text outside `<tag>` elements, and the text inside each."""
    outside, *opened = text.split(f"<{tag}>")
    parts = [part.partition(f"</{tag}>") for part in opened]
    words = (outside + "".join(after for _, _, after in parts)).strip() if parts else text
    return words, [inside.strip() for inside, _, _ in parts]


def _json_calls(texts: list[str]) -> list[Any]:
    values = [parsed(text) for text in texts]
    if any(isinstance(value, str) for value in values):
        raise InputError("a tool call is not valid JSON")
    return [call for value in values for call in (value if isinstance(value, list) else [value])]


# The first that fits reads the item. One that none fits is read as a chat message with no role.
_DIALECTS: tuple[tuple[Callable[[Item], bool], Callable[[Item, Transcript], None]], ...] = (
    (_is_event, _read_event),
    (_is_chat, _read_chat),
    (_is_stored, _read_stored),
    (_is_responses_item, _read_responses_item),
    (_is_sharegpt, _read_sharegpt),
)
