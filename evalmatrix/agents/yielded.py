"""What a generator yields. The chunks of a provider's stream are joined by its protocol, as they are over HTTP."""

import re
from dataclasses import replace
from typing import Any

from evalmatrix.agents.http_body import Body, Event
from evalmatrix.agents.http_protocols import Protocols, Steps
from evalmatrix.agents.http_unread import (
    LAST_EVENTS,
    Thinking,
    failure_in,
    is_speech,
    is_thought,
    is_under_way,
    kinds_of,
)
from evalmatrix.agents.reply import MAX_TURN_CHARACTERS
from evalmatrix.agents.session import Session
from evalmatrix.errors import InputError
from evalmatrix.messages.calls import call_id, read_fragment
from evalmatrix.messages.responses import Response, closing, read_usage
from evalmatrix.messages.unread import Unread
from evalmatrix.messages.values import as_data
from evalmatrix.text import parsed

_TEXT_KEYS = ("content", "text", "delta", "token", "chunk", "data")
_KIND_KEYS = ("type", "event")
_PIECE_KIND = re.compile(r"text|token|chunk|content|delta|message|stream", re.IGNORECASE)
_SIGNAL_KIND = re.compile(
    r"ping|heartbeat|start|done|end|complete|finish|status|progress|sources?|citations?|usage|meta(data)?"
)
_WIRE = re.compile(
    r"""(?:event:[^\r\n]*[\r\n]+)?data: ?(?:[{"]|\[DONE\])|(?:data|event):.*\n\r?\n\Z|[0-9a-k]:["{\[].*\n\Z""",
    re.DOTALL,
)


class Yielded:
    def __init__(self, session: Session) -> None:
        self._session, self._events = session, 0
        self._asides: list[Response] = []  # they wait for the end, so as not to part the pieces of a word
        self._says_more, self._has_repeats, self._thinking = False, False, Thinking()
        self._begin()

    def take(self, item: Any) -> None:
        if isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], dict) and "langgraph_node" in item[1]:
            self._take_from_graph(*item)
        elif (events := _events_on_the_wire(item)) is not None:
            for event in events:
                self._take(event, event)
        else:
            self._take(item, _as_event(item))

    def finish(self) -> None:
        self._flush()
        if self._says_more or self._thinking.is_open:
            self._asides.append(Response([], "cut_off", "its stream stopped before the end"))
        self._session.record(*self._asides)

    def _flush(self) -> None:
        """Hands what has been joined so far to the session."""
        steps, is_open, rests = self._steps.joined(), self._protocols.is_open, self._rests
        from_graph = [
            step if isinstance(key, int) else as_data(step) | {"type": "ai"} for key, step in self._from_graph.items()
        ]
        self._begin()
        if from_graph:
            self._session.record(*from_graph)
        if steps and is_open:
            rests.append(Response([], "cut_off", "its stream stopped before the end"))
        if steps or rests:
            self._session.record(*steps, *rests)

    def _begin(self) -> None:
        self._steps, self._rests = Steps(), list[Response]()
        self._protocols = Protocols(self._steps, promises_finish=False)
        self._from_graph: dict[Any, Any] = {}

    def _take_from_graph(self, message: Any, metadata: dict[str, Any]) -> None:
        """LangGraph's `messages` stream, in which the chunks of nodes that run side by side are mixed."""
        self._count_event()
        if getattr(message, "type", None) != "AIMessageChunk":
            self._from_graph[self._events] = message
            return
        task = metadata["langgraph_node"], metadata.get("langgraph_step"), metadata.get("langgraph_checkpoint_ns")
        self._from_graph[task] = self._from_graph[task] + message if task in self._from_graph else message

    def _count_event(self) -> None:
        self._events += 1
        if self._events > MAX_TURN_CHARACTERS:
            raise InputError(f"it streamed more than the limit for one turn, {MAX_TURN_CHARACTERS:,} chunks")

    def _take(self, item: Any, event: Event | None) -> None:
        rest = None
        if event is not None and _is_chunk(event):
            if isinstance(event.get("chunk"), dict) and "snapshot" in event:  # OpenAI's `stream()` wraps each chunk
                event, self._has_repeats = event["chunk"], True
            elif ("snapshot" in event and self._protocols.is_open) or (
                self._has_repeats and "." in str(event.get("type"))
            ):
                return  # a repeat that an SDK adds to its stream
            rest = event if event.get("choices") == [] else self._protocols.take(event)
            if rest is None and self._take_own(self._thinking.marked(event)):
                return
        if rest is None:
            if item is not None:
                self._flush()
            self._session.record_streamed(item)
            return
        self._count_event()
        failure, usage = failure_in(rest), read_usage(rest.get("usage"))
        unread = rest if any(Unread([]).calls(rest, "")) else {}
        if failure or usage or unread:
            self._rests.append(
                Response([], "failed" if failure else "complete", failure, usage, rest.get("model"), unread)
            )
        if self._protocols.has_ended and not self._protocols.is_open:
            self._flush()

    def _take_own(self, event: Event) -> bool:
        """An event in a form of the agent's own, such as `{"type": "token", "content": "Hel"}`. False if it is none."""
        kinds, texts = kinds_of(event), [key for key in _TEXT_KEYS if isinstance(event.get(key), str)]
        rest = {key: value for key, value in event.items() if key not in texts and key != "done"}
        has_calls = any(Unread([]).calls([event], "@"))
        if any("tool" in kind for kind in kinds) and (call := read_fragment(event)).result and not call.arguments:
            self._flush()
            self._session.record(replace(call.result, call_id=call_id(event)))
            return True
        if is_thought(event) or (self._protocols.is_open and event.get("type") in ("text-end", "finish-step")):
            failure, rest = failure_in(event), {"stream": [event]} if has_calls else {}
        elif failure := failure_in(event):
            pass
        elif any(map(_SIGNAL_KIND.fullmatch, kinds)):
            rest = event if set(LAST_EVENTS).intersection(kinds) or has_calls else {}
        elif len(texts) == 1 and all(map(_PIECE_KIND.search, kinds)) and is_speech(event) and not _holds_data(rest):
            self._flush()
            self._session.record_streamed(event[texts[0]])
            self._says_more = event.get("done") is False or is_under_way(event | {"status": None}, streamed=True)
        elif rest.keys() - _KIND_KEYS or not all(map(_PIECE_KIND.search, kinds)):
            return False
        self._count_event()
        self._says_more &= event.get("done") is not True
        if failure or rest.keys() - _KIND_KEYS:
            self._asides.append(closing(failure, rest))
        return True


def _events_on_the_wire(item: Any) -> list[Event] | None:
    """From the generator behind an endpoint, used without its server."""
    if isinstance(item, dict) and isinstance(item.get("data"), str) and item.keys() <= {"data", "event", "id", "retry"}:
        lines = "".join(f"data: {line}\n" for line in item["data"].split("\n"))  # as sse-starlette sends it
        item = f"event: {item.get('event', 'message')}\n{lines}\n"
    if not isinstance(item, str):
        return None
    if item.startswith("{") and isinstance(event := parsed(item), dict):
        return [event] if item.endswith("\n") or event.keys() & _KIND_KEYS else None  # or else structured output
    stream = Body().stream(item) if _WIRE.match(item) else None
    return stream.events if stream and not stream.is_cut else None


def _holds_data(rest: Event) -> bool:
    """Such as tool calls, which make it a whole message."""
    return any(isinstance(value, list | dict) and value for key, value in rest.items() if not key.startswith("meta"))


def _as_event(item: Any) -> Event | None:
    """As it was sent: Gemini's SDK renames the keys, and every SDK adds those that were absent."""
    if isinstance(item, str):
        return None
    if hasattr(item, "model_dump") and hasattr(item, "candidates"):
        item = item.model_dump(mode="json", by_alias=True, exclude_none=True)
    data = as_data(item)
    return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else None


def _is_chunk(event: Event) -> bool:
    """As opposed to a whole message or completion."""
    match event:
        case {"choices": [{"message": dict()}, *_]} | {"role": _}:
            return False
    return True
