"""What a generator yields. The chunks of a provider's stream are joined by its protocol, as they are over HTTP."""

from typing import Any

from evalmatrix.agents.http_body import Body, Event
from evalmatrix.agents.http_protocols import Protocols, Steps
from evalmatrix.agents.http_unread import failure_in
from evalmatrix.agents.reply import MAX_TURN_CHARACTERS
from evalmatrix.agents.session import Session
from evalmatrix.errors import InputError
from evalmatrix.messages.responses import Response, read_usage
from evalmatrix.messages.unread import Unread
from evalmatrix.messages.values import as_data, is_empty
from evalmatrix.text import parsed

_TEXT_KEYS = ("content", "text", "delta", "token", "data")
_TEXT_KINDS = ("text", "token", "chunk", "content", "delta", "message")
_KIND_KEYS = ("type", "event")
_SIGNALS = ("ping", "start", "done", "end", *_TEXT_KINDS)


class Yielded:
    def __init__(self, session: Session) -> None:
        self._session, self._events = session, 0
        self._begin()

    def take(self, item: Any) -> None:
        if isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], dict) and "langgraph_node" in item[1]:
            self._take_from_graph(*item)
            return
        if isinstance(item, str) and item.startswith(("data:", "event:")) and item.endswith("\n\n"):
            # The generator behind an endpoint, used without its server.
            stream = Body().stream(item)
            for event in stream.events if stream else ():
                self._take(event, event)
            if stream:
                return
        elif isinstance(item, str) and item.startswith('{"type"') and item.endswith("}\n"):
            item = parsed(item)
        self._take(item, _as_event(item))

    def finish(self) -> None:
        """Hands what has been joined so far to the session."""
        steps, is_open, rests = self._steps.joined(), self._protocols.is_open, self._rests
        from_graph = list(self._from_graph.values())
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
        if event and self._adds_nothing(event):
            return
        rest = None
        if event is not None and _is_chunk(event):
            rest = event if event.get("choices") == [] else self._protocols.take(event)
        if rest is None:
            if item is not None:
                self.finish()
            self._session.record_streamed(_piece_of_text(event) if event and _is_piece(event) else item)
            return
        self._count_event()
        failure, usage = failure_in(rest), read_usage(rest.get("usage"))
        unread = rest if any(Unread([]).calls(rest, "")) else {}
        if failure or usage or unread:
            self._rests.append(
                Response([], "failed" if failure else "complete", failure, usage, rest.get("model"), unread)
            )
        if not self._protocols.is_open:
            self.finish()

    def _adds_nothing(self, event: Event) -> bool:
        """A bare signal, a repeat that Anthropic's SDK adds to its stream, or the reasoning in Vercel's."""
        is_bare = not any(value for key, value in event.items() if key not in _KIND_KEYS)
        is_signal = is_bare and event.get("type", event.get("event")) in _SIGNALS
        is_aside = "snapshot" in event or str(event.get("type")).startswith(("reasoning-", "text-end", "finish-step"))
        return is_signal or (self._protocols.is_open and is_aside)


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


def _is_piece(event: Event) -> bool:
    """Such as `{"type": "token", "content": "Hel"}`. A whole message has a role."""
    filled = [key for key, value in event.items() if key not in _KIND_KEYS and not is_empty(value)]
    is_text = all(event.get(key, "text") in _TEXT_KINDS for key in _KIND_KEYS)
    return is_text and len(filled) == 1 and filled[0] in _TEXT_KEYS and isinstance(event[filled[0]], str)


def _piece_of_text(event: Event) -> str:
    return str(next(event[key] for key in _TEXT_KEYS if event.get(key)))
