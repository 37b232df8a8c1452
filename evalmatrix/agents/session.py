"""The session, which an agent gets if it takes a second argument."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import groupby, pairwise
from operator import add
from statistics import median
from typing import Any

from evalmatrix.agents.graph_messages import is_open_chunk
from evalmatrix.agents.http_unread import is_speech
from evalmatrix.agents.reply import (
    MAX_TURN_CHARACTERS,
    closing_results,
    grows,
    joined_text,
    last_user_step,
    steps_returned,
)
from evalmatrix.errors import InputError
from evalmatrix.messages.dialects import is_aside, may_be_aside, speaker_of
from evalmatrix.messages.failures import is_error_text, why_broken
from evalmatrix.messages.responses import Response, closing
from evalmatrix.messages.values import as_data, filled
from evalmatrix.records import Call
from evalmatrix.text import parsed

_LONGEST_TOKEN = 4  # characters


@dataclass
class Session:
    """One execution of a case. It tells nothing of the persona, the goal or the criteria."""

    setup: dict[str, Any] = field(default_factory=dict)  # the scenario's `setup`, copied for this execution
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    calls: list[Call] = field(default_factory=list, repr=False)
    records_live: bool = False  # set by an agent that records every tool call as it is made
    _steps: list[Any] = field(default_factory=list, init=False, repr=False)
    _chunks: list[str] = field(default_factory=list, init=False, repr=False)
    _streamed: int = field(default=0, init=False, repr=False)

    def record(self, *messages: Any) -> None:
        """Adds messages to the turn as they happen, so that they are audited even if the agent then fails."""
        if self._chunks:
            self._steps.append(joined_text(self._chunks))
            self._steps += [Response([], "failed", last) for last in self._chunks[1:][-1:] if is_error_text(last)]
            if len(self._chunks) > 1 and not grows(self._chunks) and all(map(_is_object, self._chunks)):
                self._steps.append(Response([], "failed", "its pieces are JSON objects: yield the text in them"))
            self._chunks.clear()
        self._steps += messages

    def report_usage(
        self,
        tokens_in: int,
        tokens_out: int,
        *,
        tokens_cached: int = 0,
        cost: float | None = None,
        model: str = "agent",
    ) -> None:
        """Records one of the agent's own model calls, so that totals and budgets include it."""
        numbers = (int(tokens_in), int(tokens_cached), int(tokens_out))
        price = None if cost is None else float(cost)
        if not all(0 <= number < 1e12 for number in (*numbers, price or 0)):
            raise InputError("tokens and cost must be finite, and not negative")
        self.calls.append(Call("agent", str(model), *numbers, price))

    def record_streamed(self, item: Any) -> None:
        """Takes what a generator yields: a chunk of text, or a whole message."""
        self._streamed += len(str(item.content or item.tool_call_chunks if _is_chunk(item) else item)) or 1
        if self._streamed > MAX_TURN_CHARACTERS:  # or an endless one would fill the memory
            raise InputError(f"it streamed more than the limit for one turn, {MAX_TURN_CHARACTERS:,} characters")
        if isinstance(item, str):
            self._chunks.append(item)
        elif _is_chunk(item) and self._steps and is_open_chunk(self._steps[-1]) and not self._chunks:
            self._steps[-1] += item
        elif item is not None:  # a provider's stream ends with a chunk that has no content
            self.record(item)

    def record_answer(self, answer: Any) -> None:
        """Takes what the agent returned, which may repeat what it has recorded."""
        self.record()
        if answer is not None or not self._steps:
            items, is_clear = _joined(steps_returned(answer))
            last = last_user_step(items)
            start = last[0] + 1 if last else 0  # it may begin with the history
            new = items[start:]
            self._steps = [*items[:start], *(step for step in self._steps if step not in new), *new]
            if not is_clear:
                raise InputError("its list of texts may be tokens, words or messages: return one text, or messages")
        self._steps += closing_results(self._steps)

    def take_steps(self) -> list[Any]:
        self.record()
        steps, self._steps, self._streamed = self._steps, [], 0
        return [step for kind, series in groupby(steps, _kind_of_words) for step in _as_one(list(series), kind)]


def _joined(items: Sequence[Any]) -> tuple[list[Any], bool]:
    """The items with each series of tokens as one, and whether tokens could be told from whole messages."""
    steps, is_clear = list[Any](), True
    for kind, group in groupby(items, lambda item: "text" if isinstance(item, str) else _is_chunk(item)):
        series = list(group)
        if kind is True:
            series = [reduce(add, series)]
        elif kind == "text" and len(series) > 1:
            seams = [(before[-1], after[0]) for before, after in pairwise(filter(None, series))]
            if any(end.isspace() or start.isspace() for end, start in seams):
                series = [joined_text(series)]
            elif any(end.isalnum() and start.isalnum() and not start.isupper() for end, start in seams):
                is_clear = False
        steps += series
    return steps, is_clear


def _kind_of_words(step: Any) -> str | None:
    """The type of a step that is only words of the agent's."""
    keys = filled(data) if isinstance(data := as_data(step), dict) else {}
    role, kind = keys.get("role"), keys.get("type")
    is_agents = (role or kind) and role in (None, "assistant", "ai") and speaker_of(keys) in (None, "assistant")
    is_flat = all(isinstance(v, str | int | float) or key.startswith(("meta", "content")) for key, v in keys.items())
    if not (is_agents and is_flat and _text_of(keys)) or why_broken(keys) or is_aside(keys) or may_be_aside(keys):
        return None
    return "text" if kind in (None, "assistant", "ai", "message") else str(kind) if is_speech(keys) else None


def _text_of(message: dict[str, Any]) -> str | None:
    match message.get("content"):
        case (str() as text) | [{"type": "text", "text": str() as text}] if text:
            return text
    return None


def _is_object(text: str) -> bool:
    return text.startswith("{") and isinstance(parsed(text), dict)


def _as_one(steps: list[Any], kind: str | None) -> list[Any]:
    """Some streams give each token a role. Whole messages do not meet at a space, and few are so short."""
    texts = [_text_of(filled(as_data(step))) or "" for step in steps] if kind and len(steps) > 1 else []
    are_short = len(texts) > 2 and median(map(len, texts)) <= _LONGEST_TOKEN and not all(t[0].isupper() for t in texts)
    if not ((are_short and kind == "text") or grows(texts) or any(" " in (a[-1], b[0]) for a, b in pairwise(texts))):
        return steps
    rests = ({key: value for key, value in as_data(step).items() if key not in ("role", "content")} for step in steps)
    return [joined_text(texts), *(closing(None, rest) for rest in rests if rest)]


def _is_chunk(item: Any) -> bool:
    """A piece of a LangChain message, which joins the next by addition."""
    return getattr(item, "type", None) == "AIMessageChunk"
