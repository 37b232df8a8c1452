"""What is left of a response once the declared paths have read it: failures, and calls or speech that they missed."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from evalmatrix.messages import Message
from evalmatrix.messages.calls import read_fragment
from evalmatrix.messages.failures import ending_of, error_in, is_error_text, is_failure_kind, is_receipt, why_broken
from evalmatrix.messages.leftovers import leftovers_in
from evalmatrix.messages.reasoning import spoken
from evalmatrix.messages.unread import Unread
from evalmatrix.messages.values import filled, plain_key, structure_in

_REASONING = re.compile(r"reasoning|think|thought|^(?:reason|analysis)$", re.IGNORECASE)
_NOT_SPEECH = re.compile(
    r"tool|function|user|human|system|status|progress|log|debug|trace|source|citation|meta|ping|heartbeat|step|usage"
    r"|suggest|title|start|keep.?alive|^data.",
    re.IGNORECASE,
)
_OF_A_TOOL = re.compile(r"tool|function|call|observation", re.IGNORECASE)
_KIND_KEYS = ("type", "event", "role", "kind", "channel", "sender", "phase", "event_type", "eventType", "message_type")
_NAME_KEYS = ("name", "tool", "toolname", "toolcallname")
_ENDING_KEYS = ("finishreason", "stopreason", "donereason")
_WRAPPERS = ("data", "result", "response", "output", "meta", "metadata", "responsemetadata", "choices", "candidates")
_HOLDERS = (*_WRAPPERS, "status", "message", "messages", "body", "reply", "answer", "payload", "outcome")
_SPEECH_KEYS = (
    "answer",
    "finalanswer",
    "reply",
    "followup",
    "followupmessage",
    "speech",
    "utterance",
    "outputtext",
    "refusal",
)
_SPEECH_LISTS = ("messages", "replies", "responses", "answers", "followups", "card", "cards", "blocks", "attachments")
# These also hold statuses such as "OK", so only a sentence counts.
_TEXT_KEYS = ("text", "content", "message", "response", "output", "delta", "token", "chunk")
_THOUGHT_FLAGS = ("thought", "thinking", "reasoning")
_STAGE_KEYS = ("status", "stage", "content_type")
_NO_WORDS = re.compile(r"user|human|system|tool.*|function.*|status|progress|sources?|citations?")
LOGS = re.compile(r"step|log|debug|(?:search|retrieval|api|draft)_(?:response|answer|reply)")
_ENDS = re.compile(r"(?i)(?:stream|message|turn|run|response).?(?:end|stop|done|finish|complete|close)")
_OF_THE_END = re.compile(r"(?:finish_)?reason|aborted|cancell?ed|usage|model|\w*tokens|(?:message|run|session)_id")
LAST_EVENTS = ("done", "end", "close", "complete", "finish", "final")
_FINAL_FLAGS = ("isfinal", "final", "isfinished", "finished", "iscomplete", "stop")
_UNDER_WAY = ("inprogress", "queued", "running", "working", "processing", "requiresaction", "streaming", "partial")
_SHORTEST_SENTENCE = 4  # words


def kinds_of(item: Mapping[str, Any]) -> list[str]:
    return [item[key] for key in _KIND_KEYS if isinstance(item.get(key), str)]


def is_speech(item: dict[str, Any]) -> bool:
    """Whether an event or a part may hold the agent's words, by what it calls itself."""
    return not any(_NOT_SPEECH.search(kind) or is_failure_kind(kind) for kind in kinds_of(item))


def logged_in(data: Any) -> dict[str, Any]:
    """The text of an event that logs the agent's work, and the names in one that tells its status."""
    texts = list(_logged(data))
    return {"log": texts} if texts else {}


def _logged(data: Any) -> Iterator[str]:
    kinds = kinds_of(data) if isinstance(data, dict) else []
    is_log = any(map(LOGS.fullmatch, kinds))
    if is_log or any(kind in ("status", "progress", "meta", "metadata") for kind in kinds):
        told = {key: item for key, item in data.items() if key not in _KIND_KEYS and (is_log or key != "tools")}
        texts = leftovers_in([{"log": told}]).keys() - {"log"}
        yield from sorted(texts) if is_log else re.findall(r"\b[A-Za-z]+_\w+", " ".join(sorted(texts)))
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _logged(item)


def without_asides(data: Any, path: str = "") -> Any:
    """A copy in which reasoning, logs and the messages of others are empty, so that no path finds words in them.

    A log stays if the path asks for it by name.
    """
    if isinstance(data, list):
        return [without_asides(item, path) for item in data]
    if not isinstance(data, dict):
        return data
    is_others = data.keys() & {*_TEXT_KEYS, "data"} and any(
        _NO_WORDS.fullmatch(kind[:40]) or (LOGS.fullmatch(kind) and f"'{kind}'" not in path) for kind in kinds_of(data)
    )
    return {} if is_others or is_thought(data) else {key: without_asides(item, path) for key, item in data.items()}


def is_thought(item: Mapping[str, Any]) -> bool:
    flags = (
        key for key, value in item.items() if value is True and plain_key(key).removeprefix("is") in _THOUGHT_FLAGS
    )
    stages = (item[key] for key in _STAGE_KEYS if isinstance(item.get(key), str) and " " not in item[key])
    return any(flags) or any(map(names_reasoning, (*kinds_of(item), *stages)))


class Thinking:
    """Some streams mark reasoning only by an event at its start and another at its end."""

    def __init__(self) -> None:
        self.is_open = False

    def marked(self, event: dict[str, Any]) -> dict[str, Any]:
        self.is_open &= not any(re.fullmatch(r"(?i)(text|answer).*start", kind) for kind in kinds_of(event))
        for kind in filter(names_reasoning, kinds_of(event)):
            if edge := re.search(r"(?i)(start|begin)\w*$|(end|stop|done|finish|complete)\w*$", kind):
                self.is_open = bool(edge[1])
        return event | {"thought": True} if self.is_open else event


def names_reasoning(name: str) -> bool:
    return _REASONING.search(name) is not None


def is_under_way(data: Any, *, streamed: bool = False) -> bool:
    """Whether a whole response, or the last event of a stream, says that more is to come."""
    if not isinstance(data, dict):
        return False
    keys = filled(data)
    if keys.get("partial") is True or (streamed and any(keys.get(flag) is False for flag in _FINAL_FLAGS)):
        return True
    inner = (data[key] for key in ("data", "result", "status") if key in data)
    return any(plain_key(str(keys.get(key))[:20]) in _UNDER_WAY for key in ("status", "state")) or any(
        map(is_under_way, inner)
    )


def failure_in(data: Any) -> Any:
    """The error or the abnormal ending that a response or an event states, at its top or in a usual wrapper."""
    if isinstance(data, list):
        return next(filter(None, map(failure_in, data)), None)
    if not isinstance(data, dict) or any("tool" in kind.lower() for kind in kinds_of(data)):
        return None  # the agent may recover from a tool's error
    if error := error_in(data):
        return data if error is True else error
    if isinstance(data.get("data"), str) and is_error_text(data["data"]):
        return data["data"]
    state = data.get("state") or data.get("status")
    ending = {"status": None if is_under_way({"status": state}) else state, "status_code": data.get("code")}
    if any(kind in LAST_EVENTS or _ENDS.match(kind) for kind in kinds_of(data)):
        inner = data.get("data")  # with other keys, it may be about the order
        told = inner | data if isinstance(inner, dict) and all(map(_OF_THE_END.fullmatch, inner)) else data
        ending["finish_reason"] = told.get("reason") or told.get("finish_reason")
        ending["aborted"] = told.get("aborted") or told.get("cancelled") or told.get("canceled")
    if why_broken(data | ending | {"done": None}) or list(data.keys() - {"event"}) == ["detail"]:
        return data
    for key, value in data.items():
        if plain_key(key) in _HOLDERS and (failure := failure_in(_last(key, value))):
            return failure
    return next((f"it did not end normally ({reason})" for reason in _bad_endings(data)), None)


def _last(key: str, value: Any) -> Any:
    """Of a thread, the answer."""
    return value[-1] if key == "messages" and isinstance(value, list) and value else structure_in(value)


def _bad_endings(data: Any) -> Iterator[Any]:
    """Unlike an error, a finish reason means the same at any depth. In a list of messages, the last is the answer."""
    if isinstance(data, list) and data:
        yield from _bad_endings(data[-1])
    elif isinstance(data, dict):
        for key, value in data.items():
            if plain_key(key) in _ENDING_KEYS and ending_of(value) != "complete":
                yield value
            elif isinstance(value, dict | list):
                yield from _bad_endings(value)


def results_in(data: Any, key: str = "") -> Iterator[dict[str, Any]]:
    """The items that give the result of a call, apart from that call."""
    if isinstance(data, list):
        for item in data:
            yield from results_in(item, key)
    elif isinstance(data, dict):
        names = (key, *kinds_of(data), *(name for name in data if plain_key(name).endswith(("callid", "useid"))))
        if any(_OF_A_TOOL.search(name) for name in names) and read_fragment(data).result:
            yield data
        else:
            for name, item in data.items():
                yield from results_in(item, name)


def without_calls(data: Any, read: set[int]) -> Any:
    """A copy without the objects that a path made calls of. `read` has their ids, and those of their names."""
    if isinstance(data, list):
        return [without_calls(item, read) for item in data if id(item) not in read]
    if not isinstance(data, dict):
        return data
    if id(data) in read or any(isinstance(item, str) and id(item) in read for item in data.values()):
        return {}
    return {key: without_calls(item, read) for key, item in data.items() if id(item) not in read}


class Heard:
    """What a conversation is known to hold. Services repeat it, in a history or a closing event."""

    def __init__(self) -> None:
        self._words = ""
        self._with_calls: list[Message] = []

    def add_words(self, text: str) -> None:
        self._words += _squeezed(text)

    def add(self, messages: list[Message]) -> None:
        for message in messages:
            self.add_words(message.content)
        self._with_calls += [message for message in messages if message.tool_calls or message.role == "tool"]

    def unread_call(self, data: Any) -> str | None:
        """The path of a tool call that is not known."""
        # Such as `TOOL_CALL_START` or `on_tool_start`, whose arguments are in another event or further down.
        if isinstance(data, dict) and any(
            "tool" in kind.lower() for kind in (*kinds_of(data), *data.keys() & {"tool"})
        ):
            names = {value for key, value in data.items() if plain_key(key) in _NAME_KEYS and isinstance(value, str)}
            if names - {call.name for message in self._with_calls for call in message.tool_calls}:
                return "@"
        return next((path.removeprefix("@.") for path in Unread(self._with_calls).calls(data, "@")), None)

    def unread_speech(self, data: Any) -> str | None:
        """The path of words for the user that are not known. Unlike a message, an envelope holds much other text."""
        return next((path.lstrip(".") for path, text in self._speech(data, "", 0) if not self.knows(text)), None)

    def knows(self, text: str) -> bool:
        return _squeezed(spoken(text)[0]) in self._words

    def _speech(self, data: Any, path: str, depth: int, *, is_said: bool = False) -> Iterator[tuple[str, str]]:
        """`is_said` holds inside a message of the agent's, where any text counts."""
        if isinstance(data, str) and is_said:
            yield path, data
        elif isinstance(data, list):
            # Beside an item that was read, as with `[0].text`, the others are speech too.
            texts = [item.get(key) for item in data if isinstance(item, dict) and is_speech(item) for key in _TEXT_KEYS]
            is_read = any(isinstance(text, str) and text.strip() and self.knows(text) for text in texts)
            is_said |= is_read and (not path or plain_key(path.rpartition(".")[2]) in (*_WRAPPERS, "content", "parts"))
            for index, item in enumerate(data):
                yield from self._speech(item, f"{path}[{index}]", depth, is_said=is_said)
        elif isinstance(data, dict) and is_speech(data):
            is_said |= any(kind.lower() in ("assistant", "ai", "bot", "model") for kind in kinds_of(data))
            fewest = 2 if any(kind in LAST_EVENTS for kind in kinds_of(data)) else _SHORTEST_SENTENCE
            for key, item in data.items():
                name, here = plain_key(key), f"{path}.{key}"
                if (
                    name in _SPEECH_KEYS
                    or name in _SPEECH_LISTS
                    or (is_said and name in (*_TEXT_KEYS, "parts", "custom"))
                ):
                    yield from self._speech(item, here, depth + 1, is_said=True)
                elif name in (*_TEXT_KEYS, "data") and isinstance(item, str):
                    is_sentence = len(item.split()) >= fewest and not is_receipt(item)
                    if is_sentence and depth <= 1 and "[" not in path:
                        yield here, item
                elif name in (*_WRAPPERS, *_TEXT_KEYS, "parts") and not name.startswith("meta"):
                    yield from self._speech(item, here, depth + 1)


def _squeezed(text: str) -> str:
    return "".join(text.split())
