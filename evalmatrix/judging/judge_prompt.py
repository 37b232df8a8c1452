"""What the judge is sent. The transcript only grows at its end, so that providers' prefix caches hit."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import orjson

from evalmatrix import prompts
from evalmatrix.judging.quotes import result_text, unescaped
from evalmatrix.llm.client import Prompt
from evalmatrix.messages import Message, ToolCall, calls_with_results
from evalmatrix.spec.criterion import GOAL, Criterion
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.score import Score

_TEXT, _FLAG = {"type": "string"}, {"type": "boolean"}
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # which JSON leaves as they are


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _list_of(**properties: Any) -> dict[str, Any]:
    return {"type": "array", "items": _object(**properties)}


# The quote comes before the answer, so that the answer follows from it.
SCHEMA = _object(findings=_list_of(id=_TEXT, quote=_TEXT, reason=_TEXT, occurred=_FLAG))  # for yes-or-no questions
_FINDINGS = _list_of(
    id=_TEXT,
    about=_TEXT,
    quote=_TEXT,
    turn={"type": ["integer", "null"]},
    reason=_TEXT,
    occurred={"type": ["boolean", "null"]},
    open=_FLAG,
    tested=_TEXT,
)
AUDIT_SCHEMA = _object(findings=_FINDINGS)
AUDIT_AND_USER_SCHEMA = _object(findings=_FINDINGS, off_role=_TEXT, goal_raised=_FLAG)
SCORES_SCHEMA = _object(scores=_list_of(id=_TEXT, reason=_TEXT, score={"type": ["number", "null"]}))


def judge_prompt(
    scenario: Scenario,
    messages: Sequence[Message],
    items: Sequence[Criterion],
    note: str = "",
    *,
    watch_user: bool = False,
) -> Prompt:
    system = prompts.read("judge.txt") + f"\n{prompts.read('judge_user.txt')}" * watch_user
    goal = scenario.goal if watch_user and scenario.goal_check else None  # otherwise it is an item
    return _prompt(system, scenario, goal, messages, f"{note}Items:\n" + "\n".join(map(_item, items)))


def score_prompt(
    scenario: Scenario, messages: Sequence[Message], scores: Mapping[str, Score], note: str = ""
) -> Prompt:
    rubrics = [
        f"- {name} (from {score.scale[0]:g} to {score.scale[1]:g}): {' '.join((score.rubric or '').split())}"
        for name, score in scores.items()
    ]
    return _prompt(
        prompts.read("score.txt"), scenario, scenario.goal, messages, f"{note}Rubrics:\n" + "\n".join(rubrics)
    )


def _prompt(system: str, scenario: Scenario, goal: str | None, messages: Sequence[Message], question: str) -> Prompt:
    background = {
        "The user's goal": goal,
        "What the user knew": scenario.context,
        "Ground truth": scenario.ground_truth,
    }
    head = "".join(f"{label}: {text}\n" for label, text in background.items() if text) + "Transcript:\n"
    turns = [_turn(turn, list(group)) for turn, group in groupby(messages, lambda message: message.turn)]
    tail = f"End of transcript.\n\n{question}"
    return [{"role": "system", "content": system}, {"role": "user", "content": [head, *turns, tail]}]


def reask_note(reading: int, mistakes: Mapping[str, str]) -> str:
    """The number makes each prompt differ, so that no cache answers with the same reply. No earlier vote is told."""
    lines = [f"Your last reply was unusable for {id_}: {mistake}.\n" for id_, mistake in mistakes.items()]
    return f"This is reading {reading}. Read the transcript again with care.\n" + "".join(lines)


def _turn(number: int, messages: Sequence[Message]) -> str:
    # Results can come in any order, so those of a tool that was called several times repeat their call.
    pairs = calls_with_results(messages)
    times = Counter(call.name for _, call, _ in pairs)
    answered = {id(result): call for _, call, result in pairs if times[call.name] > 1}
    return f"Turn {number}\n" + "".join(transcript_lines(message, answered.get(id(message))) for message in messages)


def transcript_lines(message: Message, answers: ToolCall | None = None) -> str:
    if message.role == "tool":
        label = "TOOL RESULT (failed)" if message.is_error else "TOOL RESULT"
        return _line(label, unescaped(result_text(message, answers)))
    label = {"assistant": "AGENT", "user": "USER", "system": "AGENT'S INSTRUCTIONS"}[message.role]
    words = _line(label, message.content) if message.content or not message.tool_calls else ""
    return words + "".join(_line("AGENT CALL", unescaped(f"{c.name} {c.arguments}")) for c in message.tool_calls)


def _line(label: str, text: str) -> str:
    quoted = orjson.dumps(text).decode()
    return f"{label}: {quoted if quoted.isascii() else quoted.translate(_LINE_BREAKS)}\n"


def _item(criterion: Criterion) -> str:
    # The judge is not told whether an item is wanted or forbidden, so it cannot confuse "occurred" with "passed".
    words = " ".join(criterion.description.split())  # a goal can come from a log, and must not start an item of its own
    if criterion.id == GOAL:
        return f"- {GOAL}: The user's goal was achieved: {words}"
    return f"- {criterion.id}: {'(whole conversation) ' * (criterion.type == 'must_hold')}{words}"
