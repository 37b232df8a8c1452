"""Each protocol's form of a message. A new one is a function that recognises it, one that reads it, and a row in
`_DIALECTS` at the end of this file. Reasoning is dropped; a tool call never is."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.messages.calls import (
    ReportedCall,
    ReportedResult,
    call_id,
    read_calls,
    read_result,
)
from evalmatrix.messages.content import is_about_tools, read_part, without_reasoning
from evalmatrix.messages.failures import has_failed
from evalmatrix.messages.model import Message, Speaker
from evalmatrix.messages.transcript import Transcript
from evalmatrix.text import as_text, parsed

Item = Mapping[str, Any]

_ROLES: dict[str, Speaker] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "customer"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "bot", "model", "agent"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response"), "tool"),
}


def from_chat(items: Iterable[Any], turn: int = 0, *, default_role: Speaker | None = None) -> list[Message]:
    """Reads messages in OpenAI's chat form or in any other dialect. `turn` is the turn before the first user's."""
    transcript = Transcript(turn, default_role)
    for item in items:
        if isinstance(item, ReportedResult):
            transcript.add_result(item)
        elif isinstance(item, ReportedCall):
            transcript.add("assistant", calls=[item])
        elif isinstance(item, Mapping):
            next((read for fits, read in _DIALECTS if fits(item)), _read_chat)(item, transcript)
        else:
            raise InputError(f"a message must be a mapping, not {type(item).__name__}")
    return transcript.messages


def is_message(item: Any) -> bool:
    """Whether it is a message in some dialect, as opposed to a record or a response that holds messages."""
    return isinstance(item, Mapping) and any(fits(item) for fits, _ in _DIALECTS)


def _speaker(name: Any) -> Speaker:
    if not isinstance(name, str) or not name.strip():
        raise InputError("a message needs a `role`")
    if (speaker := _ROLES.get(name.strip().lower())) is None:
        raise InputError(f"unknown message role {name!r}")
    return speaker


# OpenAI's chat messages. Anthropic's differ only in their parts, and LangChain's have a `type` in place of a role.


def _is_chat(item: Item) -> bool:
    return "role" in item or ("content" in item and _type_as_role(item) is not None)


def _type_as_role(item: Item) -> Speaker | None:
    return _ROLES.get(str(item.get("type")).lower())


def calls_of(message: Item) -> Any:
    """A chat message's tool calls, unread."""
    return message.get("tool_calls") or ([message["function_call"]] if message.get("function_call") else [])


def _read_chat(message: Item, transcript: Transcript) -> None:
    if not message.keys() & {"content", "tool_calls", "function_call", "refusal"}:
        keys = ", ".join(map(str, message)) or "no keys"
        raise InputError(f"a message needs `content` or `tool_calls`; this one has {keys}")
    if message.get("toolCalls") or message.get("toolInvocations"):
        raise InputError("a message's tool calls belong under `tool_calls`")
    role = _speaker(message.get("role") or _type_as_role(message) or transcript.default_role)
    for call in read_calls(message.get("tools_called") or message.get("toolsCalled") or []):
        transcript.add("assistant", calls=[call])  # data sets list these beside the reply that they led to
    content, calls = message.get("content"), read_calls(calls_of(message))
    if role == "tool":
        if calls:
            transcript.add("assistant", calls=calls)
        transcript.add_result(read_result(message, content))
    elif isinstance(content, list) and content:
        _read_parts(role, content, calls, transcript)
    else:
        text = "" if content in (None, []) else as_text(content)
        transcript.add(role, text or as_text(message.get("refusal") or ""), calls)


def _read_parts(role: Speaker, content: list[Any], listed: list[ReportedCall], transcript: Transcript) -> None:
    """`listed` are the calls under `tool_calls`, which LangChain repeats among the parts."""
    repeated = [call.id for call in listed if call.id]
    words: list[str] = []
    calls: list[ReportedCall] = []
    results: list[ReportedResult] = []

    def add_calls_and_results() -> None:
        if calls:
            transcript.add(role, "\n".join(words), calls)
            words.clear()
        for result in results:
            transcript.add_result(result)
        calls.clear()
        results.clear()

    for given in content:
        if is_about_tools(given) and call_id(given) in repeated and not given["type"].endswith("result"):
            continue
        part = read_part(given)
        if isinstance(part, ReportedCall):
            calls.append(part)
        elif isinstance(part, ReportedResult):
            results.append(part)
        elif part is not None:
            if calls and results:  # a tool that the provider ran: these words follow its result
                add_calls_and_results()
            words.append(part)
    calls += listed
    has_only_words = not calls and not results
    add_calls_and_results()
    if words or has_only_words:  # a user message that only carries results is no turn of the user's
        transcript.add(role, "\n".join(words))


# The items of OpenAI's Responses API other than messages.

_ITEM_ENDINGS = (
    *("_call", "_call_output", "reasoning", "item_reference"),
    *("_list_tools", "_approval_request", "_approval_response"),
)
_OUTCOME_KEYS = ("error", "output", "outputs", "results", "status")
_NOT_ARGUMENTS = ("id", "call_id", "type", "name", "result", *_OUTCOME_KEYS)


def _is_responses_item(item: Item) -> bool:
    return "role" not in item and isinstance(kind := item.get("type"), str) and kind.endswith(_ITEM_ENDINGS)


def read_responses_call(item: Item) -> ReportedCall:
    """A hosted tool has a type, such as `web_search_call`, in place of a name."""
    rest = {key: value for key, value in item.items() if key not in _NOT_ARGUMENTS}
    name = item.get("name") or item["type"].removesuffix("_call")
    call = ReportedCall(call_id(item), name, item.get("arguments", rest))
    if "call_id" not in item and item["type"] != "function_call":  # the provider ran it, so it carries its own result
        outcome = next(filter(None, map(item.get, _OUTCOME_KEYS)), "")
        call.result = ReportedResult(outcome, has_failed(item, outcome))
    return call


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


# ShareGPT, with calls and results as turns of their own or in tags.


def _is_sharegpt(item: Item) -> bool:
    return "role" not in item and "from" in item and "value" in item


def _read_sharegpt(entry: Item, transcript: Transcript) -> None:
    text = as_text(entry["value"] or "")
    is_call = str(entry["from"]).strip().lower() in ("function_call", "tool_call")
    role = "assistant" if is_call else _speaker(entry["from"])
    if role == "assistant":
        words, tagged = _tagged(without_reasoning(text, leading_only=True), "tool_call")
        if is_call:
            words, tagged = "", tagged or [words]
        transcript.add(role, words, read_calls(_json_calls(tagged) or calls_of(entry)))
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
    (_is_chat, _read_chat),
    (_is_responses_item, _read_responses_item),
    (_is_sharegpt, _read_sharegpt),
)
