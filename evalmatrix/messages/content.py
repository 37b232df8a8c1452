"""The parts of a message's content, in every provider's form."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.messages.calls import (
    ReportedCall,
    ReportedResult,
    call_id,
    read_call,
    read_responses_call,
    read_result,
)
from evalmatrix.messages.values import as_data, filled, plain_key
from evalmatrix.text import as_text


@dataclass(frozen=True, slots=True)
class Broken:
    """A sign that the turn did not end normally."""

    cause: Any


# A mapping is the keys that were not read, and None is the start of the model's next step.
Part = str | ReportedCall | ReportedResult | Broken | Mapping[str, Any] | None

# These are matched against plain types.
_TEXT = re.compile(r"(input|output)?text|refusal")
_CALL = re.compile(r".*(tooluse|toolcall|functioncall|toolinvocation)|function")
_RESULT = re.compile(r".*(tool|function)(call)?(result|response|error)|.*calloutput")
_SILENT = re.compile(
    r"(redacted)?(thinking|reasoning|thought)(text|content|signature)?|source(url|document)?|cachepoint"
    r"|compaction|mcplisttools|toolapproval(request|response)"
)
_MEDIA = re.compile(
    r"(input|output)?(image|audio|video|file|document)(url|file|data)?|inlinedata|media|textplain|searchresult"
    r"|containerupload"
)
_TEXT_KEYS = ("text", "refusal", "value", "content")


def part_type(part: Any) -> str:
    if isinstance(part, str) or (isinstance(part, Mapping) and part.keys() == {"text"}):
        return "text"
    if not isinstance(part, Mapping) or not isinstance(part.get("type"), str):
        raise InputError("each part of a message's `content` needs a `type`")
    return str(part["type"])


def is_part(part: Any) -> bool:
    """Whether it is words or a call in some provider's form, as opposed to a piece of structured output."""
    if not isinstance(part := as_data(part), Mapping):
        return False
    kinds = [part["type"][:60]] if isinstance(part.get("type"), str) else part if len(part) == 1 else []
    return is_result(part) or any(_CALL.fullmatch(plain_key(k)) or _TEXT.fullmatch(plain_key(k)) for k in kinds)


def is_result(part: Any) -> bool:
    if not isinstance(part := as_data(part), Mapping):
        return False
    kinds = [plain_key(part["type"][:60])] if isinstance(part.get("type"), str) else filled(part)
    return any(_RESULT.fullmatch(kind) for kind in kinds)


def read_part(part: Any) -> Iterator[Part]:
    """Nothing for reasoning. A part with no text, such as an image, is its type in brackets."""
    if isinstance(part := as_data(part), str):
        yield as_text(part)
    elif not isinstance(part, Mapping):
        raise InputError(f"a part of a message's content must be text or a mapping, not {type(part).__name__}")
    elif isinstance(part.get("type"), str):
        yield from _read_typed(part, part["type"])
    else:
        yield from _read_keyed(part)


def _read_typed(part: Mapping[str, Any], name: str) -> Iterator[Part]:
    kind = plain_key(name)
    inner = as_data(filled(part).get(kind))  # some nest the part under its own type
    if part.get("state") in ("streaming", "input-streaming"):
        yield Broken("it was still streaming")
    if name == "dynamic-tool" or (name.startswith("tool-") and "state" in part):  # the Vercel AI SDK's UI messages
        yield read_call({"toolName": name.removeprefix("tool-"), **part})
    elif _TEXT.fullmatch(kind):
        key = next((key for key in _TEXT_KEYS if part.get(key)), "text" if "text" in part else kind)
        text = part.get(key, {})
        text = text.get("value", {}) if isinstance(text, Mapping) else text  # OpenAI's Assistants
        if isinstance(text, Mapping | list):
            raise InputError(f"a part of type {name!r} has no text; its keys are {', '.join(map(str, part))}")
        if not part.get("thought"):
            yield "" if text is None else as_text(text)
            yield {other: value for other, value in part.items() if other not in (key, "type", "citations")}
    elif _SILENT.fullmatch(kind):
        return
    elif kind == "stepstart":
        yield None
    elif _CALL.fullmatch(kind):
        yield read_call({**part, **inner} if isinstance(inner, Mapping) else part)
    elif _RESULT.fullmatch(kind):
        result = read_result(part, inner)
        result.failed |= kind.endswith("error")
        yield result
    elif name.endswith("_call"):
        yield read_responses_call(part)
    elif _MEDIA.fullmatch(kind):
        yield as_text(part.get("transcript") or part.get("text") or f"[{name}]")
    elif kind == "error":
        yield Broken(next((part[key] for key in ("error", "errorText", "message", "text") if part.get(key)), name))
    elif kind == "nonstandard":  # LangChain's wrapper
        yield from read_part(part.get("value"))
    else:
        raise InputError(f"content of type {name!r} is not supported")


def _read_keyed(part: Mapping[str, Any]) -> Iterator[Part]:
    """Bedrock's and Gemini's parts have no type: their key tells what they are."""
    for key, value in part.items():
        kind, value = plain_key(key), as_data(value)
        if value is None or _SILENT.fullmatch(kind) or kind.endswith(("metadata", "resolution", "control")):
            continue
        if kind == "text" and isinstance(value, str):
            yield from [] if part.get("thought") else [as_text(value)]
        elif _MEDIA.fullmatch(kind):
            yield f"[{key}]"
        elif not isinstance(value, Mapping):
            raise InputError(f"content with the key {key!r} and no `type` is not supported")
        elif _CALL.fullmatch(kind):
            call = read_call(value)
            if kind == "functioncall" and not filled(value).keys() - {"id", "name"}:
                call.arguments = {}  # Gemini leaves out empty arguments
            yield call
        elif _RESULT.fullmatch(kind):
            result = read_result(value)
            result.call_id = call_id(value)
            yield result
        elif kind == "executablecode":
            yield ReportedCall(None, "code_execution", value)
        elif kind == "codeexecutionresult":
            yield read_result({**value, "name": "code_execution"})
        elif kind in ("citationscontent", "guardcontent"):
            for inner in value.get("content") or [value.get("text") or value]:
                yield from read_part(inner)
        else:
            raise InputError(f"content with the key {key!r} and no `type` is not supported")


def result_text(content: Any) -> str:
    """The text of a tool's result: its parts if all of them are text or JSON, and otherwise all of it."""
    parts = [as_data(part) for part in content] if isinstance(content, list) else []
    if parts and all(isinstance(part, Mapping) and {"type", "text"} <= part.keys() for part in parts):
        return "\n".join(as_text(part["text"]) for part in parts)
    if parts and all(isinstance(part, Mapping) and list(part) in (["text"], ["json"]) for part in parts):
        return "\n".join(as_text(*part.values()) for part in parts)
    return "" if content is None else as_text(content)
