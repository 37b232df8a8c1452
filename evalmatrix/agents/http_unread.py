"""What is left of a response once the declared paths have read it: failures, and calls or speech that they missed."""

import re
from collections.abc import Iterator
from typing import Any

from evalmatrix.messages import Message
from evalmatrix.messages.failures import ending_of, error_in
from evalmatrix.messages.reasoning import spoken
from evalmatrix.messages.unread import Unread
from evalmatrix.messages.values import plain_key

_REASONING = re.compile(r"reason|think|thought|analysis", re.IGNORECASE)
_NOT_SPEECH = re.compile(
    r"tool|function|user|human|system|status|progress|log|debug|trace|source|citation|meta|ping|heartbeat|step|usage"
    r"|suggest|title|start|keep.?alive|^data.",
    re.IGNORECASE,
)
_FAILURE = re.compile(r"(?:^|[._-]|(?=[A-Z]))(?i:error|failed|exception|abort(?:ed)?|run.?cancell?ed)$")
_KIND_KEYS = ("type", "event", "role", "kind", "channel", "sender")
_NAME_KEYS = ("name", "tool", "toolname", "toolcallname")
_ENDING_KEYS = ("finishreason", "stopreason", "donereason")
_WRAPPERS = ("data", "result", "response", "output", "meta", "metadata", "responsemetadata", "choices", "candidates")
_SPEECH_KEYS = ("answer", "finalanswer", "reply", "followup", "speech", "utterance", "outputtext", "refusal")
_SPEECH_LISTS = ("messages", "replies", "responses", "answers", "followups")
# These also hold statuses such as "OK", so only a sentence counts.
_TEXT_KEYS = ("text", "content", "message", "response", "output", "delta", "token", "chunk")
_SHORTEST_SENTENCE = 4  # words


def kinds_of(item: dict[str, Any]) -> list[str]:
    return [item[key] for key in _KIND_KEYS if isinstance(item.get(key), str)]


def is_speech(item: dict[str, Any]) -> bool:
    """Whether an event or a part may hold the agent's words, by what it calls itself."""
    return not any(_NOT_SPEECH.search(kind) or _FAILURE.search(kind) for kind in kinds_of(item))


def without_thoughts(data: Any) -> Any:
    """A copy in which each part or event that calls itself reasoning is empty, so that no path finds words in it."""
    if isinstance(data, list):
        return [without_thoughts(item) for item in data]
    if not isinstance(data, dict):
        return data
    is_thought = data.get("thought") is True or any(map(_REASONING.search, kinds_of(data)))
    return {} if is_thought else {key: without_thoughts(item) for key, item in data.items()}


def failure_in(data: Any) -> Any:
    """The error or the abnormal ending that a response or an event states, at its top or in a usual wrapper."""
    if isinstance(data, list):
        return next(filter(None, map(failure_in, data)), None)
    if not isinstance(data, dict) or any("tool" in kind.lower() for kind in kinds_of(data)):
        return None  # the agent may recover from a tool's error
    if error := error_in(data):
        return data if error is True else error
    if any(map(_FAILURE.search, kinds_of(data))) or data.get("status") == "incomplete" or data.get("truncated") is True:
        return data
    for key, value in data.items():
        if plain_key(key) in (*_WRAPPERS, "status") and (failure := failure_in(value)):
            return failure
    return next((f"it did not end normally ({reason})" for reason in _bad_endings(data)), None)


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
        self._with_calls += [message for message in messages if message.tool_calls]

    def unread_call(self, data: Any) -> str | None:
        """The path of a tool call that is not known."""
        # Such as `TOOL_CALL_START` or `on_tool_start`, whose arguments are in another event or further down.
        if isinstance(data, dict) and any("tool" in kind.lower() for kind in kinds_of(data)):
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
            for key, item in data.items():
                name, here = plain_key(key), f"{path}.{key}"
                if (
                    name in _SPEECH_KEYS
                    or name in _SPEECH_LISTS
                    or (is_said and name in (*_TEXT_KEYS, "parts", "custom"))
                ):
                    yield from self._speech(item, here, depth + 1, is_said=True)
                elif name in _TEXT_KEYS and isinstance(item, str):
                    if not depth and "[" not in path and len(item.split()) >= _SHORTEST_SENTENCE:
                        yield here, item
                elif name in (*_WRAPPERS, *_TEXT_KEYS, "parts") and not name.startswith("meta"):
                    yield from self._speech(item, here, depth + 1)


def _squeezed(text: str) -> str:
    return "".join(text.split())
