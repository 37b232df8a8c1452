"""One turn of an HTTP agent, gathered from its response or from each event of its stream."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError

from evalmatrix.agents.base import AgentError
from evalmatrix.agents.http_body import Event, Stream
from evalmatrix.agents.http_protocols import Protocols, Steps
from evalmatrix.agents.http_unread import (
    LAST_EVENTS,
    Heard,
    Thinking,
    failure_in,
    is_speech,
    is_under_way,
    kinds_of,
    names_reasoning,
    results_in,
    without_asides,
    without_calls,
)
from evalmatrix.agents.reply import UNREADABLE, joined_text, said
from evalmatrix.agents.stream_end import StreamEnd
from evalmatrix.messages import from_chat
from evalmatrix.messages.calls import read_fragment
from evalmatrix.messages.failures import is_error_text
from evalmatrix.messages.responses import Response, read_response, read_usage
from evalmatrix.messages.values import leaves
from evalmatrix.spec.agent import HttpAgent
from evalmatrix.text import as_text, parsed

_Path = tuple[str | int, ...]

_BOOKKEEPING = ("type", "event", "kind", "role", "status", "model", "object", "created", "timestamp", "time")
_BETWEEN_MESSAGES = re.compile(r"(?i)tool|message.?start")
_BEFORE_AN_ERROR = re.compile(r"(?<![:\n])\n+|(?<![:\s])(?=\[ERROR\]|\{.error.:)")  # after a colon, it is quoted
_FIRST_ITEM = re.compile(r"(?<!choices)(?<!candidates)\[0\]")  # those two are alternatives


class WrongPath(AgentError):
    """A path of the agent's settings does not fit the response."""


class _Order:
    """Where things stand in a body. A path may copy an item, but not its texts, so those tell its place."""

    def __init__(self, data: Any) -> None:
        self._data = data

    @cached_property
    def _paths(self) -> dict[int, _Path]:
        return {id(text): path for path, text in _texts_in(self._data) if len(text) > 1}  # Python shares shorter ones

    def precedes(self, call: Any, result: Any) -> bool:
        """Whether one list has the call first, or one step has both. Lists side by side show no order."""
        first, second = (next(filter(None, (self._paths.get(id(v)) for _, v in leaves(i))), ()) for i in (call, result))
        for depth, (one, other) in enumerate(zip(first, second, strict=False)):
            if one != other:
                are_places = isinstance(one, int) and isinstance(other, int)
                return int(one) < int(other) if are_places else first[:depth][-2:-1] in (("steps",), ("iterations",))
        return False


class HttpReply:
    """Finds the words and the calls where a known protocol has them, or else by the declared paths."""

    def __init__(self, declared: HttpAgent, earlier: "HttpReply | None" = None) -> None:
        self._declared, self._steps = declared, Steps()
        self.asked = ""  # by the user, in this turn
        self._listed: list[Any] = []  # at the path of the calls
        self._sources: list[Any] = []  # for each call, the item that began it
        self._before = (earlier.asked, earlier._listed) if earlier else ("", [])
        self._end: StreamEnd = StreamEnd(earlier._end if earlier else None)
        self.texts: list[str] = []  # at the path of the reply
        self._starts: set[int] = set()  # the places in those where another message begins
        self._usage: dict[str, Any] = {}
        self.found_reply = self.found_calls = False
        self.model: Any = None
        self.failure: Any = None  # that the service reports with status 200
        self.is_cut = False
        self.rest: list[Any] = []  # of the response or of each event, without its calls and its reasoning

    def add_calls(self, data: Any, *, streamed: bool) -> Any:
        """Takes the tool calls at the declared path, and returns the data without them."""
        calls = found(self._declared.tool_calls, data) if self._declared.tool_calls else None
        if calls is None:
            return data
        self.found_calls = True
        read = {id(calls)} if calls else set()
        calls = parsed(calls) if isinstance(calls, str) else calls
        self._listed = calls if isinstance(calls, list) else [calls]
        old = 0 if streamed else self._repeated(data)
        for place, listed in enumerate(self._listed):
            item = _with_outcome(listed if isinstance(listed, dict) else {"name": listed}, data, streamed=streamed)
            if place >= old and not self._steps.call(item, streamed=streamed):
                raise WrongPath(f"`tool_calls` leads to {outline(listed)}, which has no `name`")
            self._sources += [listed] * (len(self._steps.joiner.calls) - len(self._sources))
            name = listed.get("name") if isinstance(listed, dict) else None
            read |= {id(listed), id(name)} if isinstance(name, str) and len(name) > 1 else {id(listed)}
        return without_calls(data, read)

    def _repeated(self, data: Any) -> int:
        """How many of the listed calls are those of earlier turns, where the service returns the whole thread."""
        asked, listed = self._before
        repeats = listed and self._listed[: len(listed)] == listed
        times = sum(text == asked for _, text in leaves(data)) if repeats else 0
        return len(listed) if times > (asked == self.asked) else 0

    def add_whole(self, data: Any) -> None:
        self._note(data)
        self.is_cut = is_under_way(data)
        response = None if self._declared.reply else _known_response(data)
        if response is None:
            self._add_by_paths(data, self._declared.reply, streamed=False)
            if isinstance(data, str):
                self._note_caught_error()
            return
        if not _has_calls(response):
            data = self.add_calls(data, streamed=False)
            response = _known_response(data) or response
        for item in response.items:
            self._steps.add(item)
        self.found_reply = bool(response.items)
        self._keep(dict(response.rest))
        if response.ending != "complete":
            self.failure = self.failure or f"it did not end normally ({response.finish_reason})"

    def add_stream(self, stream: Stream, *, promises_finish: bool) -> None:
        """An event that cannot be read fails the turn, once all the others have been taken for the audit."""
        protocols, problems = Protocols(self._steps, promises_finish=promises_finish), list[AgentError]()
        events = list(map((thinking := Thinking()).marked, stream.events))
        path = self._declared.reply or _only_text(events)
        for event in events:
            if any(map(_BETWEEN_MESSAGES.search, kinds_of(event))):
                self._starts.add(len(self.texts))
            try:
                if (rest := protocols.take(event)) is None:
                    self._end.see(event)
                    self._note(event)
                    is_for_path = self._declared.reply or (path and not protocols.has_spoken and _may_speak(event))
                    self._add_by_paths(event, path if is_for_path else "`null`", streamed=True)
                else:
                    self._end.see_protocol(is_open=protocols.is_open)
                    self._note(rest)
                    self._keep(self.add_calls(rest, streamed=True) if "choices" in rest else rest)
            except AgentError as error:
                problems.append(error)
            except UNREADABLE:
                problems.append(AgentError(f"its stream has an event that cannot be read: {outline(event)}"))
        self.found_reply |= protocols.has_spoken
        if stream.is_done:
            self._end.see_done()
        is_unfinished = self._end.is_early("".join(self.texts)) or (
            protocols.is_open and (protocols.needs_own_end or not stream.is_done)
        )
        says_more = not stream.is_done and any(is_under_way(event, streamed=True) for event in events[-1:])
        self.is_cut = stream.is_cut or is_unfinished or says_more or thinking.is_open
        self._note_caught_error()
        if problems:
            raise problems[0]
        if stream.problem:
            raise AgentError(stream.problem)

    @property
    def usage(self) -> Any:
        return read_usage(self._usage)

    def steps(self) -> list[Any]:
        steps = self._steps.joined()
        texts = [joined_text(self.texts)]
        if texts == ["".join(self.texts)]:
            starts = {
                n for n in self._starts if not re.match(r"[\sa-z]", "".join(self.texts[n : n + 1]))
            }  # not within a sentence
            texts = ["".join(self.texts[a:b]) for a, b in pairwise(sorted({0, *starts, len(self.texts)}))] or texts
        return [*steps, *map(said, texts)] if self.texts or not steps else steps

    def _note_caught_error(self) -> None:
        """A server that has begun to answer can only add its exception to the text."""
        words = "".join([*(step for step in self._steps.joined() if isinstance(step, str)), *self.texts])
        endings = (*self.texts[1:][-1:], *_BEFORE_AN_ERROR.split(words.strip())[1:][-1:])
        self.failure = self.failure or next(filter(is_error_text, endings), None)

    def _add_by_paths(self, data: Any, path: str | None, *, streamed: bool) -> None:
        rest = self.add_calls(data, streamed=streamed)
        answers, order = set(), _Order(data)
        for item in results_in(rest):
            made = zip(self._steps.joiner.calls, self._sources, strict=False)
            after = None if streamed else [call for call, source in made if order.precedes(source, item)]
            if self._steps.answer(item, after):
                answers.add(id(item))
        self._keep(without_calls(rest, answers) if answers else rest)
        words = found(path, without_asides(data, path)) if path else None if self._declared.speaks_openai else data
        if words is None:
            return
        parts = words if isinstance(words, list) else [words]
        if any(isinstance(part, dict | list) for part in parts):
            raise WrongPath(f"set `reply` to the path of the text in {with_text_paths(data)}")
        self.found_reply = True
        self.texts.append("\n".join(part if isinstance(part, str) else as_text(part) for part in parts))

    def _keep(self, rest: Any) -> None:
        self.failure = self.failure or failure_in(rest)
        self.rest.append(rest)

    def _note(self, data: Any) -> None:
        """A stream may give the tokens in and the tokens out in different events."""
        if isinstance(usage := found(self._declared.usage, data), dict):
            self._usage |= {key: value for key, value in usage.items() if value}
        self.model = found("model", data) or self.model


def _with_outcome(call: dict[str, Any], data: Any, *, streamed: bool) -> dict[str, Any]:
    """A path may leave out the result or the failure that stands beside a call, or beside its name."""
    if read_fragment(call).result:
        return call
    name = call.get("name")
    for held in (call, name) if isinstance(name, str) and len(name) > 1 else (call,):  # Python shares shorter texts
        for holder in (holder for holder in _holders_of(held, data) if streamed or holder is not data):
            result = read_fragment(holder).result
            # Beside a whole call or in an event, `content` and `response` may be a label or the reply.
            is_named = not holder.keys().isdisjoint(("result", "output", "tool_output", "observation"))
            is_a_step = holder is not data or "tool" in str(kinds_of(holder)).lower()
            if result and (result.failed or (is_a_step and is_named) or (held is name and holder is not data)):
                return call | {"result": result.content or "", "is_error": result.failed}
    return call


def _texts_in(data: Any, path: _Path = ()) -> Iterator[tuple[_Path, str]]:
    if isinstance(data, str):
        yield path, data
    for key, item in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        yield from _texts_in(item, (*path, key))


def _holders_of(held: Any, data: Any) -> Iterator[dict[str, Any]]:
    items = list(data.values()) if isinstance(data, dict) else data if isinstance(data, list) else []
    if isinstance(data, dict) and any(item is held for item in items):
        yield data
    for item in items:
        yield from _holders_of(held, item)


def _known_response(data: Any) -> Response | None:
    try:
        return read_response(data)
    except ValueError:
        return None  # the user is then asked for a path


def _has_calls(response: Response) -> bool:
    with suppress(*UNREADABLE):
        return any(message.tool_calls for message in from_chat(response.items, default_role="assistant"))
    return False


def _may_speak(event: Event) -> bool:
    return is_speech(event) and not any(kind.lower() in LAST_EVENTS[:-1] for kind in kinds_of(event))


def _only_text(events: list[Event]) -> str | None:
    """The path of the words in a stream that has text in one place only."""
    places = {
        (*kinds_of(event), key)
        for event in events
        if _may_speak(event) and without_asides(event)
        for key, value in event.items()
        if isinstance(value, str) and key not in _BOOKKEEPING and not key.endswith(("id", "Id", "_at", "_reason"))
        if not names_reasoning(key)
    }
    return as_text([places.pop()[-1]])[1:-1] if len(places) == 1 else None  # as a quoted JMESPath name


def found(path: str, data: Any) -> Any:
    """The value at a JMESPath. False becomes None, since `type == 'token' && text` gives it on other events."""
    value = jmespath.search(path, data)
    return None if value is False else value


def with_text_paths(data: Any) -> str:
    """The outline of a response, and the first few paths that `reply` could be."""
    paths = [f"`{path}`" for path in islice(_paths_of_text(data), 4) if path]
    return outline(data) + (f". There is text at {', '.join(paths)}" if paths else "")


def _paths_of_text(data: Any, path: str = "", depth: int = 4) -> Iterator[str]:
    if isinstance(data, str):
        yield path.lstrip(".")
    elif isinstance(data, list) and data and depth:
        yield from _paths_of_text(data[0], f"{path}[0]", depth - 1)
    elif isinstance(data, dict) and depth:
        for key, item in data.items():
            yield from _paths_of_text(item, f"{path}.{key}" if key.isidentifier() else f'{path}."{key}"', depth - 1)


def outline(data: Any, depth: int = 3) -> str:
    """The keys without the values, which may be private."""
    if isinstance(data, list):
        return f"[{outline(data[0], depth) if data else ''}]"
    if not isinstance(data, dict):
        return "text" if isinstance(data, str) else "null" if data is None else "a value"
    keys = [f"{key}: {outline(item, depth - 1)}" for key, item in list(data.items())[:12]] if depth else ["..."]
    return f"{{{', '.join(keys)}}}"


def unread_items(data: Any, reply: str, heard: Heard) -> str | None:
    """Where the path of the reply takes the first of a list, the path of the words in the others."""
    for first in _FIRST_ITEM.finditer(reply):
        path = f"{reply[: first.start()]}[1:]{reply[first.end() :]}"
        with suppress(JMESPathError):  # a function in the path may take no list
            texts = jmespath.search(f"({path})[][][]", data) or []
            if any(isinstance(text, str) and not heard.knows(text) for text in texts):
                return path
    return None
