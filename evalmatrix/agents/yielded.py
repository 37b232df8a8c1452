"""What a generator yields. The chunks of a provider's stream are joined by its protocol, as they are over HTTP."""

import re
from dataclasses import replace
from typing import Any

from evalmatrix.agents.graph_messages import add_streamed, turn_so_far, why_waiting
from evalmatrix.agents.http_body import Body, Event
from evalmatrix.agents.http_protocols import Protocols, Steps
from evalmatrix.agents.http_unread import (
    LOGS,
    Thinking,
    failure_in,
    is_speech,
    is_thought,
    is_under_way,
    kinds_of,
    logged_in,
)
from evalmatrix.agents.reply import MAX_TURN_CHARACTERS, steps_returned
from evalmatrix.agents.session import Session
from evalmatrix.agents.stream_end import StreamEnd, closes, opens
from evalmatrix.errors import InputError
from evalmatrix.llm.reply import MAX_REPLY_BYTES
from evalmatrix.messages.calls import call_id, read_fragment
from evalmatrix.messages.responses import Response, closing, read_usage
from evalmatrix.messages.unread import Unread
from evalmatrix.messages.values import as_data
from evalmatrix.text import parsed

_REMOVE_ALL = "__remove_all__"
_TEXT_KEYS = ("content", "text", "delta", "token", "chunk", "data")
_KIND_KEYS = ("type", "event")
_ANSWER_KIND = re.compile(r"(?i)answer|response|reply|assistant")  # of pieces, or of whole messages
_PIECE_KIND = re.compile(rf"{_ANSWER_KIND.pattern}|text|token|chunk|content|delta|message|stream")
_SIGNAL_KIND = re.compile(rf"ping|heartbeat|status|progress|{LOGS.pattern}|sources?|citations?|usage|meta(data)?")
_FIELD_LINE = re.compile(r"(?:event|id|retry): ?\S+\r?\n")
_WIRE = re.compile(
    r"""(?:event:[^\r\n]*[\r\n]+)?data: ?(?:[{"]|\[DONE\])|(?:data|event|id):.*\n\r?\n\Z|[0-9a-k]:["{\[].*\n\Z""",
    re.DOTALL,
)


class Yielded:
    def __init__(self, session: Session, end: StreamEnd, asked: str | None) -> None:
        self._session, self._end, self._asked, self._events = session, end, asked, 0
        self._asides: list[Response] = []  # they wait for the end, so as not to part the pieces of a word
        self._says_more, self._has_repeats, self._thinking = False, False, Thinking()
        self._wire: list[str] = []  # read together, since one line does not show how its server writes them
        self._wire_size, self._last_words = 0, ""
        self._state: dict[str, Any] = {}
        self._present: dict[Any, Any] = {}  # the turn's messages in that state, by their ids
        self._messages: dict[Any, Any] = {}  # with those that have left it
        self._is_trimmed = False  # more than the turn's own messages have left it
        self._begin()

    def take(self, item: Any) -> None:
        if isinstance(item, str) and (_FIELD_LINE.fullmatch(item) or (self._wire and item in ("\n", "\r\n"))):
            self._count_event()
            self._wire += [] if item.isspace() else [item]  # an event's lines may come one at a time
            return
        if (lines := _on_the_wire(item)) is not None:
            self._wire.append(lines)
            self._wire_size += len(lines)
            if self._wire_size > MAX_REPLY_BYTES:
                raise InputError(f"it streamed more than the limit of {MAX_REPLY_BYTES:,} characters")
            if lines.rstrip().endswith("[DONE]"):  # another stream may follow
                self._read_wire()
            return
        self._read_wire()
        if isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], dict) and "langgraph_node" in item[1]:
            self._take_from_graph(*item)
        elif (updates := _updates_in(item)) is not None:
            self._take_updates(updates, is_state=any(update is item for update in updates))
        else:
            event = _json_line(item)
            self._take(event or item, event or _as_event(item))

    def finish(self) -> None:
        try:
            self._read_wire()
        finally:
            self._flush()
            if self._messages:
                self._session.record(*steps_returned(self._state | {"messages": list(self._messages.values())}))
            is_early = self._events and self._end.is_early(self._last_words)
            if self._says_more or self._thinking.is_open or is_early:
                self._asides.append(Response([], "cut_off", "its stream stopped before the end"))
            self._session.record(*self._asides)

    def _read_wire(self) -> None:
        text, self._wire = "".join(self._wire), []
        if not text:
            return
        if not (stream := Body().stream(text)):  # a line such as `id: 7` among words
            self._session.record_streamed(text)
            return
        for event in stream.events:
            self._take(event, event)
        if stream.is_done:
            self._end.see_done()
        if stream.is_cut or stream.problem:
            self._asides.append(closing(stream.problem or "its stream has an event that is cut short", {}))

    def _take_updates(self, updates: list[dict[str, Any]], *, is_state: bool) -> None:
        """LangGraph's `values` and `updates` streams, which add up to a state. Either may repeat the history."""
        self._count_event()
        for update in updates:
            self._state |= update
            messages = update.get("messages", [])
            asked = [n + 1 for n, m in enumerate(messages) if m.type == "human" and m.content == self._asked]
            own = {m.id or id(m): m for m in messages[max(asked, default=0) :] if m.type != "remove"}
            removed = {m.id for m in messages if m.type == "remove"}
            is_whole = is_state or _REMOVE_ALL in removed
            self._is_trimmed |= not asked if is_whole else bool(removed - self._present.keys())
            if is_whole:
                self._present = {}
            self._present = {id_: m for id_, m in self._present.items() if id_ not in removed} | own
            self._messages = turn_so_far(self._messages, self._present, is_trimmed=self._is_trimmed)

    def _flush(self) -> None:
        """Hands what has been joined so far to the session."""
        steps, is_open, rests = self._steps.joined(), self._protocols.is_open, self._rests
        messages = [message for _, message in self._from_graph]
        from_graph = [as_data(m) | {"type": "ai"} if m.type == "AIMessageChunk" else m for m in messages]
        waiting = messages and why_waiting(messages)
        self._begin()
        if from_graph:
            self._session.record(*from_graph, *([closing(waiting, {})] if waiting else []))
        if steps and is_open:
            rests.append(Response([], "cut_off", "its stream stopped before the end"))
        if steps or rests:
            self._session.record(*steps, *rests)

    def _begin(self) -> None:
        self._steps, self._rests = Steps(), list[Response]()
        self._protocols = Protocols(self._steps, promises_finish=False)
        self._from_graph: list[tuple[Any, Any]] = []  # each message with its task

    def _take_from_graph(self, message: Any, metadata: dict[str, Any]) -> None:
        """LangGraph's `messages` stream, in which the chunks of nodes that run side by side are mixed."""
        self._count_event()
        task = metadata["langgraph_node"], metadata.get("langgraph_step"), metadata.get("langgraph_checkpoint_ns")
        add_streamed(self._from_graph, task, message)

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
            if rest is not None:
                self._end.see_protocol(is_open=self._protocols.is_open)
            else:
                self._end.see(event)
                if self._take_own(self._thinking.marked(event)):
                    return
        if rest is None:
            if item is not None:
                self._flush()
            self._last_words = item if isinstance(item, str) else ""
            self._session.record_streamed(item)
            return
        self._count_event()
        failure, usage = failure_in(rest), read_usage(rest.get("usage"))
        unread = rest if "data" in rest or any(Unread([]).calls(rest, "")) else {}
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
        elif any(map(closes, kinds)):
            rest = event
        elif any(_SIGNAL_KIND.fullmatch(kind) or opens(kind) for kind in kinds):
            rest = event if has_calls else logged_in(event)
        elif len(texts) == 1 and all(map(_PIECE_KIND.search, kinds)) and is_speech(event) and not _holds_data(rest):
            self._flush()
            if any(map(_ANSWER_KIND.search, kinds)) and _are_apart(self._last_words, event[texts[0]]):
                self._session.record()
            self._session.record_streamed(event[texts[0]])
            self._last_words = event[texts[0]] or self._last_words
            self._says_more = is_under_way(event | {"status": None}, streamed=True)
        elif any(kind.startswith("data-") for kind in kinds):  # Vercel's, for the page to show as it likes
            pass
        elif rest.keys() - _KIND_KEYS or not all(map(_PIECE_KIND.search, kinds)):
            return False
        self._count_event()
        self._says_more &= event.get("done") is not True
        if failure or rest.keys() - _KIND_KEYS:
            self._asides.append(closing(failure, rest))
        return True


def _are_apart(first: str, second: str) -> bool:
    """Whether they are two messages: pieces of one seldom meet at a capital with no space before it."""
    are_sentences = first.strip().count(" ") > 1 and second.strip().count(" ") > 1 and not second.startswith(first)
    if are_sentences and second[0].isdigit():  # but `1.` and `50` are one number
        return re.search(r"[^\W\d]\w*[.!?]\Z", first[-40:]) is not None
    return are_sentences and second[0].isupper() and (first[-1].islower() or first[-1] in "0123456789.!?…:")


def _on_the_wire(item: Any) -> str | None:
    """The lines from the generator behind an endpoint, used without its server."""
    if isinstance(item, dict) and isinstance(item.get("data"), str) and item.keys() <= {"data", "event", "id", "retry"}:
        lines = "".join(f"data: {line}\n" for line in item["data"].split("\n"))  # as sse-starlette sends it
        return f"event: {item.get('event', 'message')}\n{lines}\n"
    if not isinstance(item, str) or not _WIRE.match(item):
        return None
    ended = item if item.endswith(("\n\n", "\n\r\n")) else f"{item.rstrip()}\n\n"
    return ended if Body().stream(item) else None


def _json_line(item: Any) -> Event | None:
    if isinstance(item, str) and item.startswith("{") and isinstance(event := parsed(item), dict):
        is_event = item.endswith("\n") or event.keys() & _KIND_KEYS or event.keys() <= {*_TEXT_KEYS[:5], "done"}
        return event if is_event and event else None  # or else structured output
    return None


def _updates_in(item: Any) -> list[dict[str, Any]] | None:
    """A graph's state, which has the user's words, or what each node wrote to it."""

    def kinds(update: Any) -> list[Any]:
        messages = update.get("messages") if isinstance(update, dict) else None
        return [getattr(message, "type", None) for message in messages] if isinstance(messages, list) else []

    if not isinstance(item, dict) or not item:
        return None
    updates = [item] if "human" in kinds(item) else [update for update in item.values() if update is not None]
    return updates if all(kinds(update) and all(kinds(update)) for update in updates) else None


def _holds_data(rest: Event) -> bool:
    """Such as tool calls, which make it a whole message."""
    return any(isinstance(value, list | dict) and value for key, value in rest.items() if not key.startswith("meta"))


def _as_event(item: Any) -> Event | None:
    """As it was sent: Gemini's SDK renames the keys, and every SDK adds those that were absent."""
    if isinstance(item, str) or (getattr(item, "type", None) == "tool" and hasattr(item, "tool_call_id")):
        return None
    if hasattr(item, "model_dump") and hasattr(item, "candidates"):
        item = item.model_dump(mode="json", by_alias=True, exclude_none=True)
    data = item._asdict() if hasattr(item, "_asdict") else as_data(item)  # LangGraph's SDK yields named tuples
    return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else None


def _is_chunk(event: Event) -> bool:
    """As opposed to a whole message or completion."""
    match event:
        case {"choices": [{"message": dict()}, *_]} | {"role": _}:
            return False
    return True
