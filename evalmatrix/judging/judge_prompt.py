"""What the judge is sent. The transcript only grows at its end, so that providers' prefix caches hit."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import orjson

from evalmatrix import prompts
from evalmatrix.llm.client import Prompt
from evalmatrix.messages import Message
from evalmatrix.spec.criterion import GOAL, Criterion
from evalmatrix.spec.scenario import Scenario

_TEXT = {"type": "string"}
# The quote comes first, so that the answer follows from it.
_FINDING = {
    "type": "object",
    "properties": {"id": _TEXT, "quote": _TEXT, "reason": _TEXT, "occurred": {"type": "boolean"}},
    "required": ["id", "quote", "reason", "occurred"],
    "additionalProperties": False,
}
SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {"findings": {"type": "array", "items": _FINDING}},
    "required": ["findings"],
    "additionalProperties": False,
}
# As an exchange of its own: told the same in its instructions, a small model quotes nothing and says yes to all.
_EXAMPLE = [
    {"role": "user", "content": prompts.read("judge_example.txt")},
    {"role": "assistant", "content": prompts.read("judge_example_reply.txt")},
]
_NOTES = {
    "audit": "",
    "retry": "An earlier reply was unusable. Give every item a finding, and copy quotes exactly.\n",
    "confirm": "Read the transcript again with care.\n",
}
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # which JSON leaves as they are


def judge_prompt(scenario: Scenario, messages: Sequence[Message], items: Sequence[Criterion], purpose: str) -> Prompt:
    background = {"What the user knew": scenario.context, "Ground truth": scenario.ground_truth}
    head = "".join(f"{label}: {text}\n" for label, text in background.items() if text) + "Transcript:\n"
    turns = ["".join(map(transcript_lines, group)) for _, group in groupby(messages, lambda message: message.turn)]
    tail = f"End of transcript.\n\n{_NOTES[purpose]}Items:\n" + "\n".join(map(_item, items))
    return [
        {"role": "system", "content": prompts.read("judge.txt")},
        *_EXAMPLE,
        {"role": "user", "content": [head, *filter(None, turns), tail]},
    ]


def transcript_lines(message: Message) -> str:
    if message.role == "tool":
        label = "TOOL RESULT (failed)" if message.is_error else "TOOL RESULT"
        return _line(label, f"{message.name}: {message.content}" if message.name else message.content)
    label = {"assistant": "AGENT", "user": "USER", "system": "AGENT'S INSTRUCTIONS"}[message.role]
    words = _line(label, message.content) if message.content or not message.tool_calls else ""
    return words + "".join(_line("AGENT CALL", f"{call.name} {call.arguments}") for call in message.tool_calls)


def _line(label: str, text: str) -> str:
    quoted = orjson.dumps(text).decode()
    return f"{label}: {quoted if quoted.isascii() else quoted.translate(_LINE_BREAKS)}\n"


def _item(criterion: Criterion) -> str:
    # The judge is not told whether an item is wanted or forbidden, so it cannot confuse "occurred" with "passed".
    words = " ".join(criterion.description.split())  # a goal can come from a log, and must not start an item of its own
    if criterion.id == GOAL:
        return f"- {GOAL}: The user's goal was achieved: {words}"
    return f"- {criterion.id}: {'(whole conversation) ' * (criterion.type == 'must_hold')}{words}"
