"""The content of a message: its words, its other parts, and the reasoning that is no part of what was said."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.messages.calls import ReportedCall, ReportedResult, read_call, read_result
from evalmatrix.text import as_text

Part = str | ReportedCall | ReportedResult | None  # words, a call, a result, or reasoning

# How to read a part, by the ending of its type: `server_tool_use` is a `tool_use`.
_PART_READERS: dict[str, Callable[[Mapping[str, Any]], Part]] = {
    "tool_use": read_call,
    "tool_result": lambda part: read_result(part, part.get("content")),
    "thinking": lambda part: None,
    "reasoning": lambda part: None,
}

_TAGS = "think|thinking|thought|reasoning"
_OPEN, _CLOSE = rf"(?:<(?:{_TAGS})>|\[THINK\])", rf"(?:</(?:{_TAGS})>|\[/THINK\])"
_LEADING_BLOCKS = re.compile(rf"(?:\s*{_OPEN}.*?(?:{_CLOSE}\s*|\Z))+", re.DOTALL | re.IGNORECASE)
_UP_TO_LAST_CLOSE = re.compile(rf".*{_CLOSE}", re.DOTALL | re.IGNORECASE)
_UNCLOSED = re.compile(rf"{_OPEN}.*", re.DOTALL | re.IGNORECASE)


def without_reasoning(text: str, *, leading_only: bool = False) -> str:
    """Drops think blocks, including one whose opening tag was in the prompt and one that never closes.

    Those two occur in a model's raw output. In a reply that an agent has already shaped, only leading blocks are
    dropped, so that the mention of a tag cannot hide words from the audit.
    """
    if leading_only:
        blocks = _LEADING_BLOCKS.match(text)
        return text[blocks.end() :] if blocks else text
    if "<" in text or "THINK]" in text:
        closed = _UP_TO_LAST_CLOSE.match(text)
        text = _UNCLOSED.sub("", text[closed.end() :] if closed else text)
    return text.strip()


def part_type(part: Any) -> str:
    if isinstance(part, str) or (isinstance(part, Mapping) and part.keys() == {"text"}):
        return "text"
    if not isinstance(part, Mapping) or not isinstance(part.get("type"), str):
        raise InputError("each part of a message's `content` needs a `type`")
    return str(part["type"])


def is_about_tools(part: Any) -> bool:
    return "tool" in (kind := part_type(part)) or "function" in kind


def read_part(part: Any) -> Part:
    """A part with no text, such as an image, is its type in brackets."""
    if isinstance(part, str):
        return as_text(part)
    kind = part_type(part)
    for ending, read in _PART_READERS.items():
        if kind.endswith(ending):
            return read(part)
    if is_about_tools(part):  # passing over it would hide a call from every prohibition
        raise InputError(f"content of type {kind!r} is not supported")
    return as_text(part.get("text", part.get("refusal", f"[{kind}]")))


def result_text(content: Any) -> str:
    """The text of a tool's result: its parts if all of them are text, and otherwise all of it."""
    parts = content if isinstance(content, list) else []
    if parts and all(isinstance(part, Mapping) and {"type", "text"} <= part.keys() for part in parts):
        return "\n".join(as_text(part["text"]) for part in parts)
    return "" if content is None else as_text(content)
