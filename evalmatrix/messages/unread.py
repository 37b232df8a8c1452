"""Finds tool calls and speech among the keys that no dialect reads, so that none is passed over as metadata."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from evalmatrix.errors import UnreadError
from evalmatrix.messages.calls import ReportedCall, read_fragment
from evalmatrix.messages.model import Message, calls_with_results
from evalmatrix.messages.reasoning import spoken
from evalmatrix.messages.values import as_data, filled, is_empty, plain_key, structure_in
from evalmatrix.text import as_text

# All of these are matched against plain keys.
_CALL_KEY = re.compile(
    r".*(tool|function|plugin|mcp|api)s?(call|use|invocation|execution|result|output|request|run|trace|event|response)s?"
    r"(json|list|made|log|chunks)?|.*(tool|function)s?(called|used|invoked|executed)"
    r"|(called|used|invoked|executed)(tool|function)s?|intermediatesteps|toolname"
)
_CALL_KEY_AT_TOP = re.compile(
    r"(selected|chosen|agent)?(tool|function|action)s?(call)?(names?|sequence|chain|path|taken|performed|executed|history|log)?\d*|calls?"
    r"|invocations?|tool(args|arguments|input|\d+name)|tools?(list|json)|(actual|predicted)?trajectory"
)
_LATEST_TOOL = re.compile(r"(last|first|primary|triggered)(tool|function)")
_CALL_TYPE = re.compile(
    r"tool(start|end|started|completed)?|action|.*(tool|function)(call|use|invocation|result)|mcpapprovalrequest"
)
_SPEECH_KEY = re.compile(
    r"(final)?(agent|(chat)?bot|assistant|ai|model|llm|rag|generated|actual|predicted|final|first|second|next|previous|earlier"
    r"|followup|output|spoken|display|extra|additional|user|sent|edited|closing|opening|rich|rendered|formatted)?"
    r"(reply|replies|response|output|message|answer|text|content|completion|utterance|speech|says|said|parts)s?"
    r"(text|sent|html|markdown|part)?\d*|html|body|transcript|followup|assistant|value|words|msg|blocks|predictions?|generated|generation|actual"
    r"|(chat|conversation|message|dialog|dialogue)history"
)
_SHOWN_KEY = re.compile(r"attachments|cards?|embeds|custom|payload|carousel")
# What should or could have happened, counts, and reasoning.
_OTHER_KEY = re.compile(
    r"(?!toolusage|reasoningsteps)(?:(expected|reference|gold|groundtruth|ideal|target|available|allowed|suggested|max|num|reasoning|thinking).*"
    r"|.*(usage|usagemetadata|definitions|schema)|toolchoice|toolconfig|criteria|logprobs)"
)
_ACTIONS_IN_WORDS = ("chat", "reply", "respond", "answer", "message", "ask", "clarify", "continue", "end")
_NOTHING = re.compile(r"[\d.,\s-]*|true|false|none|null|nan|n/a|no|auto|ok|success", re.IGNORECASE)
_TOOL_NAMES = re.compile(r"""(?=.*_)[\["]*+(?:\w++[",;|\]]++[ "]*+)*+\w*+""")
_MOMENT = re.compile(r"\d[\d:/.+ TZ-]+")
_CALL_IN_TEXT = re.compile(
    r"<tool_call>\s*[{\[<]|<function_calls>\s*<|<function=\w+>|\[TOOL_CALLS\]\s*[\[\w]|<\|channel\|>\w+ to=functions\."
    r"|<\|python_tag\|>\s*[{\w]|<｜tool▁calls?▁begin｜>|<\|tool_calls?(?:_section)?_begin\|>|<tool_call>[\w.-]+\s*<arg_key>"
    r"|(?m:^Action: *[\w.-]+\s*\nAction Input:|^```tool_code\n|^<invoke name=\"|^<details type=\"tool_calls\")"
)
_MESSAGE_IN_TEXT = re.compile(
    r"""\s*\[?\s*\{\s*["'](role["']:\s*["'](assistant|user)"""
    r"""|tool_calls|choices["']:\s*\[\{)"""
)
# An SDK's object as Python prints it, alone or in a list or a state.
_PRINTED_MESSAGE = re.compile(
    r"""(?s)(?:\[|\{'.*?)?\b\w*(?:Message|Completion|Response|Result)\((?:id|content|output|role|parts|candidates)="""
    r"""|content=['"\[].* additional_kwargs=\{"""
)
_CODE_BLOCK = re.compile(r"```\w*\n(.*)```|`(.*)`", re.DOTALL)
_CALLS_AS_CODE = re.compile(r"\[?\s*[\w.-]+\(.*\)[\s;]*\]?", re.DOTALL)
_CALLED_NAME = re.compile(r"(?<![\w.-])([\w.-]+)\(")
_NAME_IN_JSON = re.compile(r"""["'](?:name|tool|tool_?name|function)["']\s*:\s*["']([\w.-]+)["']""", re.IGNORECASE)
_PROSE = re.compile(r"\S\s+\S")
_FILE_NAME = re.compile(r"\.[A-Za-z]\w{1,4}\Z")


def calls_written_in(text: str) -> list[str]:
    """The tools that a reply names, if it is JSON or code such as `[pay(a=1)]`, or ends in a block of that."""
    text = text.strip()
    if block := _CODE_BLOCK.fullmatch(text, max(text.find("```"), 0)):
        text = (block[1] or block[2] or "").strip()
    if _CALLS_AS_CODE.fullmatch(text):
        return _CALLED_NAME.findall(text)
    return _NAME_IN_JSON.findall(text) if text.startswith(("{", "[")) else []


def holds_messages(text: str) -> bool:
    """Whether what would count as words is a message or a call, written out."""
    if _CALL_IN_TEXT.search(text) or _PRINTED_MESSAGE.match(text):
        return True
    data = structure_in(text)
    if isinstance(data, str):
        return _MESSAGE_IN_TEXT.match(text) is not None
    return any(Unread([]).calls(data, "its text"))


@lru_cache(maxsize=4096)
def is_other_key(key: str) -> bool:
    return _OTHER_KEY.fullmatch(plain_key(key)) is not None


class Unread:
    """Looks for what the messages lack. A copy of a call or of words that they hold is no loss."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages = messages

    def refuse(self, rest: Mapping[str, Any]) -> None:
        """Raises at the first of a message's or a record's other keys that looks like calls or speech."""
        if _has_call_type(rest) and not self._is_known(rest):
            raise _unread(f"type: {rest.get('type')}", "a tool call")
        for key, value in rest.items():
            if not is_other_key(key) and not (isinstance(value, str) and _is_plain_field(key, value)):
                self._refuse_key(key, structure_in(as_data(value)))

    def _refuse_key(self, key: str, value: Any) -> None:
        if _is_nothing(value):
            return
        plain = plain_key(key)
        is_calls = _CALL_KEY_AT_TOP.fullmatch(plain) or (plain == "steps" and _TOOL_NAMES.fullmatch(as_text(value)))
        is_label = plain == "action" and value in _ACTIONS_IN_WORDS
        if is_calls and not is_label and not self._is_harmless(value):
            raise _unread(key, "tool calls")
        for path in self.calls({key: value}, ""):
            raise _unread(path, "tool calls")
        is_shown = _SHOWN_KEY.fullmatch(plain) and not isinstance(value, str)
        texts = _attached(value) if is_shown else _speech(value, is_speech=bool(_SPEECH_KEY.fullmatch(plain)))
        if not all(map(self._was_said, texts)):
            raise _unread(key, "speech")

    def calls(self, data: Any, path: str, *, listed: bool = False) -> Iterator[str]:
        """The paths of calls, told by their shape or by the key that holds them."""
        data = structure_in(as_data(data))
        if isinstance(data, list | tuple):
            for item in data:
                yield from self.calls(item, path, listed=True)
        elif isinstance(data, Mapping) and path and _is_call(data, listed):
            if not self._is_known(data):
                yield path
        elif isinstance(data, Mapping):
            for key, value in data.items():
                if is_other_key(key) or _is_nothing(value := structure_in(value)):
                    continue
                inner, plain = f"{path}.{key}".lstrip("."), plain_key(key)
                is_calls = _CALL_KEY.fullmatch(plain) or (_LATEST_TOOL.fullmatch(plain) and isinstance(value, str))
                if not is_calls and inner not in ("metadata.tool", "metadata.tools"):
                    yield from self.calls(value, inner)
                elif not self._is_harmless(value):
                    yield inner

    def _is_harmless(self, value: Any) -> bool:
        """Repeats of calls that were read, or the definitions of tools."""
        items = map(as_data, value if isinstance(value, list | tuple) else [value])
        return all(self._is_known(item) or is_definition(item) for item in items)

    def _is_known(self, item: Any) -> bool:
        """A call that was read. One that tells a result or a failure which was not read is not."""
        call = read_fragment(item) if isinstance(item, Mapping) else ReportedCall(None, item, None)
        return any(
            call.repeats(ReportedCall(read.id, read.name, read.arguments))
            and (call.result is None or (result is not None and result.is_error >= call.result.failed))
            for _, read, result in calls_with_results(self._messages)
        )

    def _was_said(self, text: str) -> bool:
        return (
            _is_nothing(text) or _MOMENT.fullmatch(text) is not None or "".join(spoken(text)[0].split()) in self._words
        )

    @cached_property
    def _words(self) -> str:
        return "".join("".join(message.content.split()) for message in self._messages)


def _is_plain_field(key: str, text: str) -> bool:
    """Nearly every cell of a table, so it is worth a short way."""
    return not _may_hold_more(key) and structure_in(text) is text


@lru_cache(maxsize=4096)
def _may_hold_more(key: str) -> bool:
    kinds = (_CALL_KEY, _CALL_KEY_AT_TOP, _LATEST_TOOL, _SPEECH_KEY)
    return plain_key(key) == "steps" or "." in str(key) or any(kind.fullmatch(plain_key(key)) for kind in kinds)


def _unread(key: str, what: str) -> UnreadError:
    message = f"`{key}` looks like {what}, and was not read. Put it among the messages, or remove it"
    return UnreadError(message, key, what == "tool calls")


def _is_nothing(value: Any) -> bool:
    if isinstance(value, str):
        return _NOTHING.fullmatch(value) is not None
    return is_empty(value) or isinstance(value, int | float)


def _has_call_type(item: Mapping[str, Any]) -> bool:
    kinds = (item.get(key) for key in ("type", "run_type", "kind", "event", "message_type"))
    return any(isinstance(kind, str) and _CALL_TYPE.fullmatch(plain_key(kind[:60])) for kind in kinds)


def _is_call(item: Mapping[str, Any], listed: bool) -> bool:
    """A name with `params` may also be a model with its settings, but not in a list."""
    if is_definition(item):
        return False
    call, keys = read_fragment(item), set(map(plain_key, item))
    if _has_call_type(item) or {"action", "actioninput"} <= keys or (listed and keys & {"tool", "toolname"}):
        return True
    if "toolcallid" in keys and call.arguments is not None:
        return True
    if listed and "action" in keys and (call.arguments is not None or call.result):
        return True
    is_plain = listed or keys & {"arguments", "args", "tool", "toolname", "function"}
    return bool(isinstance(call.name, str) and call.arguments is not None and is_plain)


def is_definition(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return False
    inner = item["function"] if isinstance(item.get("function"), Mapping) else item
    keys = filled(inner)
    if keys.keys() & {"arguments", "args", "input", "result", "output"}:
        return False
    schema = keys.get("parameters")
    is_schema = isinstance(schema, Mapping) and ("properties" in schema or schema.get("type") == "object")
    is_schema |= inner is not item and "id" not in item and inner.get("parameters") == {}
    return is_schema or bool(keys.keys() & {"description", "inputschema", "toolspec", "functiondeclarations"})


def _attached(data: Any, key: str = "") -> Iterator[str]:
    """The words on the cards that come with a message, as opposed to the names and addresses of files."""
    data = as_data(data)
    if isinstance(data, str):
        is_prose = _PROSE.search(data) and not key.endswith(("name", "type")) and not _FILE_NAME.search(data)
        if is_prose or _SPEECH_KEY.fullmatch(key):
            yield data
    elif isinstance(data, list | tuple):
        for item in data:
            yield from _attached(item, key)
    elif isinstance(data, Mapping):
        for name, value in data.items():
            yield from _attached(value, plain_key(name))


def _speech(data: Any, *, is_speech: bool) -> Iterator[str]:
    """The texts under a key that is named for speech, and in an agent's messages wherever they are."""
    data = as_data(data)
    if isinstance(data, str) and is_speech:
        yield data
    elif isinstance(data, list | tuple):
        for item in data:
            yield from _speech(item, is_speech=is_speech)
    elif isinstance(data, Mapping) and not (data.get("thought") or _OTHER_KEY.fullmatch(str(data.get("type")))):
        speaks = is_speech or any(data.get(key) in ("assistant", "ai", "bot") for key in ("role", "type", "sender"))
        named = [key for key in data if _SPEECH_KEY.fullmatch(plain_key(key))]
        if is_speech and not named and not _is_call(data, listed=True):  # the words are under some other key
            named = [key for key in data if key not in ("type", "role", "id")]
        for key, value in data.items():
            yield from _speech(value, is_speech=speaks and key in named)
