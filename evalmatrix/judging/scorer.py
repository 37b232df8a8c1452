"""Giving scores, by the judge or by a function. A score that cannot be given is null, with the reason."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

from evalmatrix.judging.checks import UnreadableError, call_on_transcript
from evalmatrix.judging.judge import Judge
from evalmatrix.judging.judge_prompt import reask_note
from evalmatrix.llm.errors import ModelError
from evalmatrix.messages import Message
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.score import Score
from evalmatrix.usercode.calls import Caller
from evalmatrix.usercode.imports import describe

_MOST_UNUSABLE = 2


class Given(NamedTuple):
    value: float | None
    reason: str = ""


async def ask_function(
    function: Callable[..., Any], messages: Sequence[Message], scenario: Scenario, agent: Any, caller: Caller
) -> Given:
    try:
        answer = await call_on_transcript(function, messages, scenario, agent, caller)
        if isinstance(answer, SupportsFloat) and not isinstance(answer, str) and math.isfinite(float(answer)):
            return Given(float(answer))
    except UnreadableError as error:
        return Given(None, str(error))
    except Exception as error:
        return Given(None, f"the function raised {describe(error)}")
    returned = answer if answer is None or isinstance(answer, float) else f"a {type(answer).__name__}"
    return Given(None, f"the function returned {returned}, not a number")


async def ask_rubrics(judge: Judge, rubrics: Mapping[str, Score], messages: Sequence[Message]) -> dict[str, Given]:
    """One call applies them all. Like any violation, a score below its `min` needs a second reading that agrees."""
    readings: dict[str, list[Given]] = {name: [] for name in rubrics}
    unusable = dict.fromkeys(rubrics, 0)
    given: dict[str, Given] = {}
    mistakes: dict[str, str] = {}
    calls = 0
    while asked := {name: score for name, score in rubrics.items() if name not in given}:
        calls += 1
        try:
            answers = await judge.score(asked, messages, reask_note(calls, mistakes) if calls > 1 else "")
        except ModelError as error:
            return given | dict.fromkeys(asked, Given(None, f"the judge failed: {error}"))
        mistakes = {}
        for name, score in asked.items():
            low, high = score.scale
            value, reason = answers.get(name, (math.nan, ""))
            if value is None:
                given[name] = Given(None, f"the judge cannot tell: {reason or 'it gave no reason'}")
            elif low <= value <= high:
                readings[name].append(Given(value, reason))
                if settled := _settled(readings[name], score.min):
                    given[name] = settled
            else:
                unusable[name] += 1
                if unusable[name] == _MOST_UNUSABLE:
                    given[name] = Given(None, "the judge gave no usable score")
                else:
                    mistakes[name] = f"it had no whole JSON entry with this id and a `score` from {low:g} to {high:g}"
    return given


def _settled(readings: list[Given], minimum: float | None) -> Given | None:
    """The first reading, unless a second disagrees about the minimum. Then it is the middle one of three."""
    below = [minimum is not None and (reading.value or 0) < minimum for reading in readings]
    if below in ([False], [True, True]):
        return readings[0]
    return sorted(readings)[1] if len(readings) == 3 else None
