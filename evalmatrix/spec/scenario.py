"""What the user wants and knows, and the criteria that the agent is held to."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from evalmatrix.records import Brief
from evalmatrix.spec.criterion import GOAL, Check, Criterion
from evalmatrix.spec.score import Score, Scores
from evalmatrix.spec.strict import Count, Fraction, Name, Names, Strict, Text, listed, problem, refuse_duplicates

# What `generate` writes where it lacks a fact.
BLANK = re.compile(r"\[FILL IN\b[^\]\n]*\]", re.IGNORECASE)


class Scenario(Strict):
    name: Name
    goal: Text | None = None
    context: str = ""
    criteria: list[Criterion] = []
    scores: Scores = {}
    goal_check: Check | None = None
    control: bool = False
    script: list[Text] | None = Field(None, min_length=1)
    first_message: Text | Annotated[list[Text], Field(min_length=1)] | None = None
    starting_emotion: str | None = None
    conversation_strategy: str | None = None
    ground_truth: str | None = None
    tags: Names = []
    setup: dict[str, Any] = {}
    locks: Names = []
    max_turns: Count | None = None
    variations: Count | None = None
    min_pass_rate: Fraction | None = None
    personas: Names | None = Field(None, min_length=1, description="Run only with these personas")

    @model_validator(mode="after")
    def _can_be_played(self) -> Self:
        if not self.goal and not self.script:
            raise problem(f"scenario {self.name!r} needs a `goal` or a `script`")
        if self.script and self.first_message:
            raise problem("a `script` already has a first message: remove `first_message`", "first_message")
        if self.control and not self.has_goal:
            raise problem("a control passes only if its goal is achieved: add `goal` or `goal_check`", "control")
        refuse_duplicates((criterion.id for criterion in self.criteria), "criterion id", "criteria")
        return self

    @property
    def brief(self) -> Brief:
        return Brief(goal=self.goal or "", context=self.context)

    @property
    def opening(self) -> list[str]:
        """The fixed messages after which the simulated user takes over."""
        return list(listed(self.first_message or []))

    @property
    def blanks(self) -> list[str]:
        """The marks that stand for facts which have yet to be filled in."""
        texts = [self.goal, self.context, self.conversation_strategy, *self.opening, *(self.script or [])]
        texts += [criterion.description for criterion in self.criteria]
        return BLANK.findall("\n".join(filter(None, texts)))

    @property
    def has_goal(self) -> bool:
        return bool(self.goal or self.goal_check)

    @property
    def checks(self) -> list[Check]:
        return [check for check in (self.goal_check, *(criterion.check for criterion in self.criteria)) if check]

    @property
    def is_judged(self) -> bool:
        """Whether a judge has anything to decide."""
        judged = bool(self.goal and not self.goal_check) or any(not criterion.check for criterion in self.criteria)
        return judged or any(score.rubric for score in self.scores.values())

    @property
    def functions(self) -> dict[str, Check | Score]:
        """The Python checks and scores, by id or name."""
        checks = {GOAL: self.goal_check} | {criterion.id: criterion.check for criterion in self.criteria}
        given: dict[str, Check | Score | None] = {**checks, **self.scores}
        return {id_: each for id_, each in given.items() if each and each.python}

    @property
    def needs_goal(self) -> bool:
        """Whether a pass needs the goal too. With nothing else that can fail it, a mute agent would otherwise pass."""
        can_fail = any(c.severity != "minor" for c in self.criteria) or any(
            score.min is not None for score in self.scores.values()
        )
        only_reports = bool(self.criteria or self.scores) and not self.has_goal
        return self.control or not (can_fail or only_reports)
