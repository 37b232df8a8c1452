"""An exact check on all of a conversation's tool calls, as ArkSim and DeepEval state them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from evalmatrix.files.foreign.base import Imported
from evalmatrix.judging.tool_checks import Use, uses_in
from evalmatrix.judging.values import pair_up
from evalmatrix.messages import Chat, from_chat
from evalmatrix.text import as_text, parsed

Mode = Literal["strict", "unordered", "contains", "within"]
_WORDING = {
    "strict": "The agent calls exactly these tools, in this order",
    "unordered": "The agent calls exactly these tools, in any order",
    "contains": "The agent calls at least these tools",
    "within": "The agent calls no tools but these",
}


@dataclass(frozen=True)
class ExpectedCall:
    name: str
    arguments: dict[str, Any]
    exact: bool = False  # no further arguments

    def fits(self, call: Use) -> bool:
        if call.name != self.name:
            return False
        given = parsed(call.arguments)
        given = given if isinstance(given, dict) else {}
        return given == self.arguments if self.exact else self.arguments.items() <= given.items()

    def __str__(self) -> str:
        return f"{self.name}({as_text(self.arguments)})" if self.arguments or self.exact else self.name


@dataclass(frozen=True)
class Trajectory:
    expected: tuple[ExpectedCall, ...]
    mode: Mode

    def add_to(self, imported: Imported, criterion_id: str) -> None:
        description = f"{_WORDING[self.mode]}: {', '.join(map(str, self.expected))}"
        criterion = {"id": criterion_id, "type": "must_hold", "description": description, "check": {"python": self}}
        imported.scenario["criteria"].append(criterion)
        imported.tools += [call.name for call in self.expected]
        imported.notes.append(
            "expected tool calls are checked against the calls that the agent returns with its replies"
        )

    def __call__(self, transcript: Sequence[Chat], scenario: object = None, agent: object = None) -> bool:
        calls = uses_in(from_chat(transcript))
        if self.mode == "within":
            return all(any(expected.fits(call) for expected in self.expected) for call in calls)
        if self.mode != "contains" and len(calls) != len(self.expected):
            return False
        worked = [call for call in calls if call.worked is True]
        if self.mode == "strict":
            return len(worked) == len(calls) and all(map(ExpectedCall.fits, self.expected, worked))
        return pair_up(worked, self.expected, lambda call, expected: expected.fits(call))
