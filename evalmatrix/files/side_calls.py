"""Which of a session's model calls are not the agent's: a router's, a judge's, or one that writes a title.

Other instructions alone do not tell, since an agent's vary and it may hand over. Such a call is also shown what was
said in another, and runs no tool.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from evalmatrix.messages.values import leaves, structure_in

_ENDS_A_SENTENCE = re.compile(r"[.!?。！？।؟](?!\w)|\n")
_LABEL = re.compile(r"[\w-]+(?: [\w-]+){0,4}", re.ASCII)
_SHORTEST_QUOTE, _OPENING = 10, 20  # characters


@dataclass
class Request:
    """A request of a log, or a trace."""

    system: str
    prompt: str  # the last message in the user's name
    reply: str
    has_history: bool
    acts: bool  # it holds a tool call, or is in some other way more than one question to a model
    said: int = 0  # how many of its messages are only words
    handler: str = ""  # the name of the span around it

    @cached_property
    def speaks(self) -> bool:
        """Unlike a label, a title or a verdict in JSON."""
        return isinstance(structure_in(self.reply), str) and _ENDS_A_SENTENCE.search(self.reply) is not None

    @cached_property
    def is_label(self) -> bool:
        """Only then can it be left out for sure: a reply need not end in a full stop."""
        texts = [text for _, text in leaves(structure_in(self.reply)) if isinstance(text, str)]
        return bool(self.system) and all(_LABEL.fullmatch(text.strip('"')) for text in texts)

    @cached_property
    def _instructions(self) -> set[str]:
        return {
            text for part in _ENDS_A_SENTENCE.split(re.sub(r"\d", "", self.system)) if " " in (text := part.strip())
        }

    def is_same_agent(self, other: "Request") -> bool:
        """A date or retrieved text changes only a part of the instructions, which may also open the prompt."""
        if self.handler and self.handler == other.handler:
            return True
        if self.system or other.system:
            return self.system == other.system or not self._instructions.isdisjoint(other._instructions)
        return self.has_history or self.prompt.startswith(other.prompt[:_OPENING])


@dataclass
class SideCalls:
    places: set[int] = field(default_factory=set)
    texts: list[str] = field(default_factory=list)  # what they wrote, but for labels
    is_unsure: bool = False  # one of them may have spoken to the user after all


def side_calls(requests: Sequence[Request]) -> SideCalls:
    """The requests are in time order."""
    found = SideCalls()
    for place, request in enumerate(requests):
        if request.acts or not request.reply:
            continue
        others = (
            (other, position < place)
            for position, other in enumerate(requests)
            if position not in found.places and not request.is_same_agent(other)
        )
        if signs := {_sign(request, *other) for other in others} - {None}:
            found.places.add(place)
            found.texts += [request.reply] * (" " in request.reply or not request.reply.islower())
            found.is_unsure |= "sure" not in signs
    return found


def _sign(request: Request, other: Request, is_later: bool) -> Literal["sure", "unsure"] | None:
    """What the other, whose instructions differ, tells of whether the request is a side call."""
    if is_later and not other.reply:  # it takes over a turn that is still open
        return None
    has_reply = is_later and _quotes(request.prompt, other.reply)
    is_agents, is_repeat = other.acts or other.speaks, request.prompt == other.prompt
    has_question = is_agents and (is_repeat or _quotes(request.prompt, other.prompt))
    if request.speaks:  # an agent that is handed the conversation gets its history, or the user's very words
        is_shown = has_reply or (is_later and has_question and not is_repeat)
        return "unsure" if is_shown and not request.has_history else None
    if has_reply or has_question or (is_later and _quotes(request.system, other.reply)):
        return "sure" if request.is_label else "unsure"
    return "unsure" if is_later and other.speaks and request.has_history else None


def _quotes(prompt: str, said: str) -> bool:
    return len(said) >= _SHORTEST_QUOTE and said in prompt
