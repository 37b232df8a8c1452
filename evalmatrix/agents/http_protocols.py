"""The streaming protocols of providers and frameworks. Each is joined into the steps that the one reader takes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from uuid import uuid4

from evalmatrix.agents.base import AgentError
from evalmatrix.agents.http_body import VERCEL_LINE, Event
from evalmatrix.agents.http_unread import is_thought
from evalmatrix.messages.calls import CallJoiner, ReportedCall, ReportedResult
from evalmatrix.messages.dialects import calls_of
from evalmatrix.messages.responses import choice_message
from evalmatrix.messages.values import filled
from evalmatrix.text import as_text, parsed

# Vercel's older lines, as the events that have replaced them: the type, and the key of a value that is no object.
_VERCEL_LINES = {
    "0": ("text-delta", "delta"),
    "3": ("error", "errorText"),
    "9": ("tool-input-available", None),
    "a": ("tool-output-available", None),
    "b": ("tool-input-start", None),
    "c": ("tool-input-delta", None),
    "d": ("finish", None),
    "e": ("finish-step", None),
    "f": ("start-step", None),
    **dict.fromkeys("gij", ("reasoning", "data")),
    **dict.fromkeys("28hk", ("data", "data")),
}
_VERCEL_WORDS = re.compile(r"data-(?:message|text|answer|reply|response)")
_LANGGRAPH = re.compile(r"messages/(partial|complete|metadata)(?:\|.*)?")  # a subgraph's name may follow


class Steps:
    """A turn in the order in which it came: pieces of text, fragments of calls, and whole messages."""

    def __init__(self) -> None:
        self.joiner = CallJoiner()
        self._steps: list[Any] = []  # a list is the pieces of one text, and a tuple is the call whose result came

    def say(self, piece: str) -> None:
        if not piece:
            return
        if not self._steps or not isinstance(self._steps[-1], list):
            self._steps.append([])
        self._steps[-1].append(piece)

    def add(self, step: Any) -> None:
        self._steps.append(step)

    def call(self, item: dict[str, Any], *, streamed: bool = True) -> bool:
        """False if the item neither names a tool nor continues a call."""
        calls = self.joiner.calls
        count, waiting = len(calls), [call for call in calls if not call.result]
        if not self.joiner.add(item, streamed=streamed):
            return False
        self._steps += calls[count:]
        self._steps += [(call,) for call in (*waiting, *calls[count:]) if call.result]
        return True

    def answer(self, item: dict[str, Any], after: Sequence[ReportedCall] | None = None) -> bool:
        """Takes a result that no path found, if its call waits for one.

        In a stream it stands where it came. In a whole body it follows its call, and those that it came `after`.
        """
        if not self.joiner.awaits(item):
            return False
        self.call(item)
        if after is not None:
            (call,) = self._steps.pop()
            earlier = {*map(id, (call, *after))}
            self._steps.insert(max(n for n, step in enumerate(self._steps) if id(step) in earlier) + 1, (call,))
        return True

    def joined(self) -> list[Any]:
        """A result stands where it came, since a call made before then cannot have relied on it."""
        steps: list[Any] = []
        for step in self._steps:
            if isinstance(step, list):
                steps.append(as_text("".join(step)))
            elif isinstance(step, ReportedCall):
                step.id = step.id or f"call_{uuid4().hex[:12]}"
                steps.append(replace(step, result=None))
            elif isinstance(step, tuple):
                steps.append(replace(step[0].result, call_id=step[0].id))
            elif step is not None:
                steps.append(step)
        return steps


class Protocols:
    """Takes the events that belong to a known protocol."""

    def __init__(self, steps: Steps, *, promises_finish: bool) -> None:
        self._steps = steps
        self.is_open = promises_finish  # the protocol's last event is still to come
        self.needs_own_end = False  # `[DONE]` does not stand for it
        self.has_spoken = False
        self.has_ended = False
        self._parts: dict[Any, dict[str, Any]] = {}  # of the current Anthropic message or OpenAI response
        self._arguments: dict[Any, str] = {}
        self._running: set[Any] = set()  # the calls that have only a preliminary output

    def take(self, event: Event) -> Event | None:
        """None if no protocol has the event. Otherwise the rest of it, which may hold an error, usage or an ending."""
        if event.get("event") == VERCEL_LINE:
            return self._vercel_line(event)
        for read in (self._chat, self._anthropic, self._responses, self._vercel, self._langgraph):
            if (rest := read(event)) is not None:
                return rest
        return None

    def _say(self, piece: Any) -> None:
        if isinstance(piece, list):  # Mistral sends parts, among which is its reasoning
            piece = "".join(part.get("text", "") for part in piece if part.get("type") != "thinking")
        if piece is not None:
            self._steps.say(piece if isinstance(piece, str) else as_text(piece))
            self.has_spoken = True

    def _call(self, item: dict[str, Any]) -> None:
        if not self._steps.call(item):
            raise AgentError("its stream has a piece of a tool call that never began")

    def _end(self) -> None:
        self.is_open, self.has_ended = False, True

    def _chat(self, event: Event) -> Event | None:
        """The chunks of OpenAI, Ollama and Gemini."""
        match event:
            case {"choices": [dict() as choice, *_]}:
                message, ends = choice_message(event), choice.get("finish_reason")
                if message.get("role") == "tool":
                    self._steps.add(message)
                    return {}
                words = (
                    message.get("content") or message.get("refusal") or (message.get("audio") or {}).get("transcript")
                )
                self._say("" if is_thought(message) else words or choice.get("text") or "")
                for call in calls_of(message):
                    self._call(call)
                has_more = message.get("content") or calls_of(message)
                delta = _without(dict(message), "role", "content", "refusal", "tool_calls", "function_call")
                rest = event | {"choices": [_without(choice, "message", "text") | {"delta": delta}]}
            case {"done": bool() as ends, "message": {"role": "assistant"} as message}:
                self._say(message.get("content"))
                for call in calls_of(message):
                    self._call(call)
                has_more, rest = True, _without(event, "message")
            case {"candidates": [dict() as candidate, *_]}:
                for part in (candidate.get("content") or {}).get("parts") or []:
                    if "functionCall" in part:
                        self._call({"args": {}} | part["functionCall"])
                    elif "text" not in part:
                        self._steps.add({"role": "model", "parts": [part]})
                    elif not part.get("thought"):
                        self._say(part["text"])
                ends, has_more = candidate.get("finishReason"), True
                rest = event | {"candidates": [_without(candidate, "content")]}
            case _:
                return None
        if ends:
            self._end()
            self._steps.add(None)  # what follows is another message
        elif has_more or not self.has_ended:  # an empty chunk with the usage may follow the end
            self.is_open = True
        return rest

    def _anthropic(self, event: Event) -> Event | None:
        match event:
            case {"type": "message_start", "message": {"content": list()} as message}:
                self.is_open = self.needs_own_end = True
                return _without(message, "content", "role")
            case {"type": "content_block_start", "content_block": dict() as block}:
                self.is_open = True
                if block.get("type") == "text":
                    self._say(block.get("text", ""))
                else:
                    self._parts[event.get("index")] = block
                    self._arguments[event.get("index")] = ""
                    self._steps.add({"role": "assistant", "content": [block]})
            case {"type": "content_block_delta", "delta": dict() as delta}:
                self.is_open = True
                self._say(delta.get("text"))
                if piece := delta.get("partial_json"):
                    self._arguments[event.get("index")] += piece
                    self._parts[event.get("index")]["input"] = self._arguments[event.get("index")]
            case {"type": "content_block_stop"}:
                if text := self._arguments.pop(event.get("index"), ""):
                    self._parts[event.get("index")]["input"] = parsed(text)
            case {"type": "message_delta", "delta": {"stop_reason": reason}}:
                if reason:
                    self._end()
                return {"stop_reason": reason, "usage": event.get("usage")}
            case {"type": "message_stop"}:
                self._end()
            case _:
                return None
        return {}

    def _responses(self, event: Event) -> Event | None:
        """OpenAI's Responses API, which sends each item in pieces and then again whole."""
        kind, place = event.get("type"), event.get("output_index", 0)
        if not isinstance(kind, str) or not kind.startswith("response."):
            return None
        self.is_open = self.needs_own_end = True
        if kind == "response.created":
            self._parts = {}
        elif kind in ("response.output_item.added", "response.output_item.done"):
            self._put(place, event["item"])
        elif kind in ("response.output_text.delta", "response.refusal.delta"):
            if self._parts.get(place, {}).get("type") != "message":
                place = place if place not in self._parts else ("text", place)
            item = self._parts.get(place) or self._put(place, {"type": "message", "role": "assistant"})
            item["content"] = (item["content"] if isinstance(item.get("content"), str) else "") + event["delta"]
            self.has_spoken = True
        elif kind.endswith(("_arguments.delta", "_call_input.delta")):
            key = "arguments" if "arguments" in kind else "input"
            self._parts[place][key] = (self._parts[place].get(key) or "") + event["delta"]
        elif kind in ("response.completed", "response.incomplete", "response.failed", "response.done"):
            response = event.get("response") or {}
            for index, item in enumerate(response.get("output") or []):
                known = (at for at, part in self._parts.items() if item.get("id") and part.get("id") == item["id"])
                self._put(next(known, index), item)
            self._end()
            ending = {"finish_reason": kind.removeprefix("response.")}
            return ending | {key: response.get(key) for key in ("error", "status", "usage", "model")}
        elif kind == "response.error":
            return {"error": event.get("error") or event.get("message") or True}
        return {}

    def _put(self, place: Any, item: dict[str, Any]) -> dict[str, Any]:
        """Adds an item, or brings the one at its place up to date."""
        old = self._parts.get(place)
        if old is None or old.get("type") != item.get("type"):
            self._parts[place] = old = {}
            self._steps.add(old)
        old.update({key: value for key, value in item.items() if value or key not in old})
        self.has_spoken |= item.get("type") == "message"
        return old

    def _langgraph(self, event: Event) -> Event | None:
        """LangGraph's server, which sends all of a message so far each time."""
        if not (stage := _LANGGRAPH.fullmatch(str(event.get("event") or event.get("type")))):
            return None
        for message in () if stage[1] == "metadata" else event["data"]:
            kind = "ai" if message.get("type") == "AIMessageChunk" else message.get("type")
            if kind not in ("human", "system"):
                self._put(("message", message.get("id")), message | {"type": kind})
                self.has_spoken = True
                # No event ends the stream, but a model that tells of itself also tells why it stopped.
                told = filled(message.get("response_metadata") or {})
                is_over = not told or any(key.endswith(("reason", "status")) for key in told)
                self.is_open = stage[1] == "partial" and not is_over
        return {}

    def _vercel_line(self, line: Event) -> Event:
        if line["code"] not in _VERCEL_LINES:
            raise AgentError(f"its stream has a line of the unknown kind {line['code'][:20]!r}")
        kind, key = _VERCEL_LINES[line["code"]]
        event = ({key: line["data"]} if key else line["data"]) | {"type": kind}
        was_open = self.is_open
        rest = self._vercel(event)
        self.is_open &= was_open or kind == "start-step"  # before steps were announced, nothing marked the end
        return event if rest is None else rest

    def _vercel(self, event: Event) -> Event | None:
        """The events of the AI SDK's UI message stream."""
        match event:
            case {"type": "text-delta", "delta": str() as piece} | {"type": "text-delta", "textDelta": str() as piece}:
                self.is_open = True
                self._say(piece)
            case {"type": "start-step" | "text-start"}:
                self.is_open = True
                self.needs_own_end |= event["type"] == "text-start"
                self._steps.add(None)  # what follows is another message
            case {"type": "tool-input-start" | "tool-input-available" | "tool-input-error", "toolCallId": call_id}:
                self.is_open = True
                call = self._vercel_call(call_id, event.get("toolName"))
                if event["type"] != "tool-input-start":
                    call.arguments = event.get("input", event.get("args", call.arguments))
                if event["type"] == "tool-input-error":
                    self._steps.add(ReportedResult(event.get("errorText"), True, call_id))
            case {"type": "tool-input-delta", "toolCallId": call_id}:
                call = self._vercel_call(call_id, None)
                piece = event.get("inputTextDelta") or event.get("argsTextDelta") or ""
                call.arguments = (call.arguments or "") + piece
            case {"type": "tool-output-available", "toolCallId": call_id}:
                if event.get("preliminary"):
                    self._running.add(call_id)
                else:
                    self._running.discard(call_id)
                    output = event.get("output", event.get("result"))
                    self._steps.add({"role": "tool", "tool_call_id": call_id, "content": as_text(output)})
            case {"type": "tool-output-error" | "tool-output-denied", "toolCallId": call_id}:
                self._running.discard(call_id)
                self._steps.add(ReportedResult(event.get("errorText", "denied"), True, call_id))
            case {"type": "tool-approval-request"}:
                raise AgentError("it waits for an approval, which a simulated user cannot give")
            case {"type": str() as kind, "data": data} if _VERCEL_WORDS.fullmatch(kind):
                keys = data if isinstance(data, dict) else {"text": data}
                texts = [key for key in ("text", "message", "content") if isinstance(keys.get(key), str)]
                if len(texts) != 1 or keys.get("role", "assistant") != "assistant":
                    return None
                words = {"type": "message", "role": "assistant", "content": keys[texts[0]]}
                self._put(("data", event.get("id") or uuid4()), words)  # a part replaces the one with its id
                return {"data": _without(keys, *texts)}
            case {"type": "finish" | "finish-step", "finishReason": "unknown"}:
                return {"error": "its model's stream ended with no finish reason"}
            case {"type": "finish"} if self.is_open or self.has_ended or self.has_spoken:
                self._end()
                return {"error": "a tool gave only a preliminary output"} if self._running else event
            case _:
                return None
        return {}

    def _vercel_call(self, call_id: Any, name: Any) -> ReportedCall:
        call = next((call for call in self._steps.joiner.calls if call.id == call_id), None)
        if call is None:
            self._call({"id": call_id, "name": name})
            return self._steps.joiner.calls[-1]
        return call


def _without(item: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in item.items() if key not in keys}
