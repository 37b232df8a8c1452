"""Other protocols' messages as OpenAI chat messages. Reasoning is dropped; a tool call never is."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.messages import Chat
from evalmatrix.text import as_text, parsed

_ROLES = {
    **dict.fromkeys(("human", "customer"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "ai", "bot", "model", "agent"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}
_REASONING = ("thinking", "redacted_thinking", "reasoning")
_BOOKKEEPING = ("id", "call_id", "type", "status", "output", "outputs", "result", "results", "error")
_THOUGHT = re.compile(r"\s*<(think|thinking)>.*?(?:</\1>\s*|$)", re.DOTALL)


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or {"from", "value"} <= item.keys() or _is_item(item))


def as_chats(items: Iterable[Any]) -> list[Chat]:
    chats: list[Chat] = []
    for item in items:
        if not isinstance(item, dict):
            raise InputError(f"a message must be a mapping, not {type(item).__name__}")
        if "from" in item and "role" not in item:
            chats += _from_sharegpt(item, chats)
        elif _is_item(item):
            chats += _from_responses(item)
        else:
            chats += _from_message(item)
    return chats


def listed_calls(calls: Any) -> list[Chat]:
    """The calls that a data set lists beside a reply, each with its output if it has one."""
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise InputError("tool calls must be a list of mappings, each with a `name`")
    chats: list[Chat] = []
    for call in calls:
        arguments = call.get("arguments") or call.get("input_parameters") or call.get("inputParameters")
        chats.append({"role": "assistant", "tool_calls": [call | {"arguments": arguments}]})
        if "output" in call:
            chats.append(_result(call.get("id"), call["output"], call.get("is_error")))
    return chats


def _is_item(item: dict[str, Any]) -> bool:
    """Whether it is an item of OpenAI's Responses API other than a message."""
    kind = item.get("type")
    endings = (
        "_call",
        "_call_output",
        "reasoning",
        "item_reference",
        "_list_tools",
        "_approval_request",
        "_approval_response",
    )
    return "role" not in item and isinstance(kind, str) and kind.endswith(endings)


def _role(name: Any) -> str:
    if not isinstance(name, str) or not name.strip():
        raise InputError("a message needs a `role`")
    name = name.strip().lower()
    return _ROLES.get(name, name)


def _call(name: Any, arguments: Any, call_id: Any = None) -> Chat:
    return {"id": call_id, "name": name, "arguments": arguments}


def _result(call_id: Any, content: Any, failed: Any = False) -> Chat:
    return {"role": "tool", "tool_call_id": call_id, "content": content, "is_error": bool(failed)}


def _spoken(text: str) -> str:
    thought = _THOUGHT.match(text)
    return text[thought.end() :] if thought else text


def _from_message(message: dict[str, Any]) -> Iterator[Chat]:
    chat = message | {"role": _role(message.get("role") or message.get("type"))}
    if listed := chat.get("tools_called") or chat.get("toolsCalled"):
        yield from listed_calls(listed)
    if chat.get("toolCalls") or chat.get("toolInvocations"):
        raise InputError("a message's tool calls belong under `tool_calls`")
    content = chat.get("content")
    if isinstance(content, str) and chat["role"] == "assistant":
        chat["content"] = _spoken(content)
    if chat["role"] in ("tool", "function") or not isinstance(content, list):
        yield chat
        return
    # Anthropic's blocks. A user message that only carries results is no turn of the user's.
    words: list[Any] = []
    calls: list[Chat] = []
    results: list[Chat] = []
    for block in content:
        kind = _block_type(block)
        if kind.endswith("tool_use"):
            calls.append(_call(block.get("name"), block.get("input"), block.get("id")))
        elif kind.endswith("tool_result"):
            output = block.get("content")
            failed = block.get("is_error") or (isinstance(output, dict) and str(output.get("type")).endswith("_error"))
            results.append(_result(block.get("tool_use_id"), output, failed))
        elif "tool" in kind or "function" in kind:
            raise InputError(f"content of type {kind!r} is not supported")
        elif kind not in _REASONING:
            if results and calls:  # a tool that the provider ran: these words follow its result
                yield {"role": chat["role"], "content": words or None, "tool_calls": calls}
                yield from results
                words, calls, results = [], [], []
            words.append({"type": kind} | ({"text": block} if isinstance(block, str) else block))
    chat["content"] = words or None
    if calls:
        yield from (chat | {"tool_calls": calls}, *results)
    else:
        yield from results
        if words or not results:
            yield chat


def _block_type(block: Any) -> str:
    if isinstance(block, str) or (isinstance(block, dict) and block.keys() == {"text"}):
        return "text"
    if not isinstance(block, dict) or not isinstance(block.get("type"), str):
        raise InputError("each part of a message's `content` needs a `type`")
    return str(block["type"])


def _from_responses(item: dict[str, Any]) -> Iterator[Chat]:
    kind, call_id = item["type"], item.get("call_id") or item.get("id")
    failed = item.get("error") or item.get("status") == "failed"
    if kind == "item_reference":
        raise InputError("an `item_reference` stands for a message or tool call that the file does not hold")
    if kind.endswith("_call_output"):
        yield _result(call_id, item.get("output"), failed)
    elif kind.endswith("_call"):
        rest = {key: value for key, value in item.items() if key not in (*_BOOKKEEPING, "name")}
        name = item.get("name") or kind.removesuffix("_call")
        yield {"role": "assistant", "tool_calls": [_call(name, item.get("arguments", rest), call_id)]}
        if "call_id" not in item and kind != "function_call":  # the provider ran it, so it carries its own result
            outcomes = (item.get(key) for key in ("error", "output", "outputs", "results", "status"))
            yield _result(call_id, next(filter(None, outcomes), ""), failed)


def _from_sharegpt(entry: dict[str, Any], before: list[Chat]) -> list[Chat]:
    role = _role(entry["from"])
    if "value" not in entry:
        raise InputError("a message with `from` needs a `value`")
    text = as_text(entry["value"] or "")
    if role in ("function_call", "tool_call"):
        words, calls = _tagged(_spoken(text), "tool_call")
        return [{"role": "assistant", "tool_calls": _read_calls(calls or [words])}]
    if role == "assistant":
        words, calls = _tagged(_spoken(text), "tool_call")
        return [{"role": role, "content": words, "tool_calls": _read_calls(calls) or entry.get("tool_calls")}]
    if role != "tool":
        return [{"role": role, "content": text}]
    results = _tagged(text, "tool_response")[1] or [text]
    asked, listed = before[-1].get("tool_calls") if before else None, parsed(text)
    if isinstance(asked, list) and isinstance(listed, list) and len(listed) == len(asked) > 1:
        results = listed
    return [_result(None, result) for result in results]


def _tagged(text: str, tag: str) -> tuple[str, list[str]]:
    """The text outside `<tag>` elements, and the text inside each."""
    outside, *opened = text.split(f"<{tag}>")
    parts = [part.partition(f"</{tag}>") for part in opened]
    words = (outside + "".join(after for _, _, after in parts)).strip() if parts else text
    return words, [inside.strip() for inside, _, _ in parts]


def _read_calls(texts: list[str]) -> list[Any]:
    values = [parsed(text) for text in texts]
    if any(isinstance(value, str) for value in values):
        raise InputError("a tool call is not valid JSON")
    return [call for value in values for call in (value if isinstance(value, list) else [value])]
