"""What an audit reads, from a log or a stored run alike, and how it is stored."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from evalmatrix.engine.stored import JudgeOptions
from evalmatrix.judging.checks import UnreadableError
from evalmatrix.messages.leftovers import Leftovers
from evalmatrix.records import Conversation, CriterionResult, PlannedCase, RunDetails
from evalmatrix.spec.criterion import GOAL, Check, Criterion
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.strict import name_of

REWARD = Criterion(id="reward", type="must_hold", description="The recorded reward is 1")


@dataclass(frozen=True, slots=True)
class Subject:
    """A conversation with its messages and its ending, and what it is now held to."""

    conversation: Conversation
    scenario: Scenario
    carried: Sequence[CriterionResult] = ()
    kept_scores: Collection[str] = ()
    added: Collection[str] = ()  # the criteria that it was not played under
    leftovers: Leftovers | None = None  # only a log has them


@dataclass
class AuditInput:
    """What an audit reads."""

    name: str
    options: JudgeOptions  # with what a stored run adds to them
    resolved: dict[str, Any]
    details: RunDetails
    planned: Iterable[PlannedCase]
    subjects: Iterable[Subject]
    scenario_of: Callable[[Conversation], Scenario]
    to_decide: list[Scenario]  # with only the criteria and goals that do not carry over
    folder: Path
    unused_keys: list[str] = field(default_factory=list)


def undecidable(scenario: Scenario, reasons: Mapping[str, str]) -> Scenario:
    """With a function that gives no answer, but that reason, in place of the check or the judge of each id."""

    def refuse(reason: str, *_: Any) -> NoReturn:
        raise UnreadableError(reason)

    def replaced(id_: str, given: Any) -> Any:
        if id_ not in reasons:
            return given
        update = {"python": partial(refuse, reasons[id_]), "with_": {}}
        return given.model_copy(update=update) if given and given.python else Check(python=update["python"])

    return scenario.model_copy(
        update={
            "criteria": [c.model_copy(update={"check": replaced(c.id, c.check)}) for c in scenario.criteria],
            "scores": {name: replaced(name, score) for name, score in scenario.scores.items()},
            "goal_check": replaced(GOAL, scenario.goal_check),
        }
    )


def scenario_as_stored(
    stored: dict[str, Any], scenario: Scenario, shared: list[Criterion], truth: str | None
) -> dict[str, Any]:
    """The stored form of a scenario, with what the audit holds it to beside the shared criteria and ground truth."""
    own = as_stored([criterion for criterion in scenario.criteria if criterion not in shared])
    goal_check = scenario.goal_check and as_stored([scenario.goal_check])[0]
    held = {
        "goal": scenario.goal,
        "criteria": own,
        "scores": scores_as_stored(scenario),
        "goal_check": goal_check,
        "control": scenario.control,
        "ground_truth": (scenario.ground_truth or "").removeprefix(truth or "").strip() or None,
    }
    return stored | {key: value for key, value in held.items() if value or key in stored}


def checked_tools(criteria: list[Criterion]) -> list[str]:
    return list(dict.fromkeys(name for c in criteria if c.check for name in c.check.tool_names))


def scores_as_stored(scenario: Scenario) -> dict[str, Any]:
    return {name: score.model_dump(mode="json", fallback=name_of) for name, score in scenario.scores.items()}


def as_stored(criteria: Sequence[Criterion | Check]) -> list[dict[str, Any]]:
    return [criterion.model_dump(mode="json", fallback=name_of) for criterion in criteria]
