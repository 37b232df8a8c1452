"""The experiment: who talks to which agent about what, and who judges."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from evalmatrix.errors import suggest
from evalmatrix.secrets import mask_settings
from evalmatrix.spec.agent import AgentLike
from evalmatrix.spec.criterion import Check, Criterion
from evalmatrix.spec.dimensions import check_users, dimensions_of
from evalmatrix.spec.model import Model, ModelLike
from evalmatrix.spec.persona import Persona, Trait
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.score import TAKEN_NAMES, Scores
from evalmatrix.spec.strict import (
    Code,
    Count,
    Fraction,
    Name,
    Names,
    Positive,
    Strict,
    Text,
    name_of,
    problem,
    refuse_duplicates,
)
from evalmatrix.spec.sweep import Sweep, check_sweep, with_own_traits

# The same whatever code is behind it, so that case ids match between two runs.
SOLE_AGENT = "agent"


class ExperimentSpec(Strict):
    name: Name = "experiment"
    agent: AgentLike | None = None
    agents: dict[Name, AgentLike] = {}
    model: ModelLike | None = None
    user: ModelLike | None = None
    judge: ModelLike | None = None
    tools: Names | None = None
    max_turns: Count = 10
    repeat: Count = 1
    variations: Count = 1
    on_violation: Literal["stop", "continue"] = "stop"
    on_goal: Literal["stop", "continue"] = "stop"
    audit_at: Literal["turn", "end"] = Field("turn", description="`end` judges once, and stops nothing early")
    timeout: Positive = Field(120, description="Seconds for one agent turn")
    agent_concurrency: Count | None = None
    agent_greets: bool = False
    redact: Code | None = None
    min_pass_rate: Fraction | None = None
    criteria: list[Criterion] = []
    scores: Scores = {}
    ground_truth: str | None = None
    traits: dict[Name, Trait] = {}
    habits: dict[Name, Text] = {}
    personas: list[Persona] = Field(default_factory=lambda: [Persona(name="neutral")])
    sweep: Sweep = {}
    scenarios: list[Scenario]
    source: SkipJsonSchema[Path | None] = Field(None, description="The file that this was read from")
    overrides: SkipJsonSchema[dict[str, Any]] = Field({}, exclude=True, repr=False)  # given to `load_experiment`

    @model_validator(mode="after")
    def _check_matrix(self) -> Self:
        if (self.agent is None) == (not self.agents):
            raise problem("name the agent to test with either `agent` or `agents`")
        for key, members in (("personas", self.personas), ("scenarios", self.scenarios)):
            if not members:
                raise problem(f"the matrix is empty: `{key}` has no entries", key)
            refuse_duplicates((member.name for member in members), f"{key[:-1]} name", key)
        refuse_duplicates((criterion.id for criterion in self.criteria), "criterion id", "criteria")
        check_users(self)
        dimensions = dimensions_of(self)
        self.sweep = with_own_traits(self.sweep, dimensions)
        check_sweep(self.sweep, dimensions)
        if self.tools is not None:
            refuse_unlisted_tools(self.tools, self.criteria, self.scenarios)
        shared, personas = {criterion.id for criterion in self.criteria}, {persona.name for persona in self.personas}
        for index, scenario in enumerate(self.scenarios):
            # A saved regression carries a copy of the shared criterion that it broke.
            if any(c.id in shared and c in self.criteria for c in scenario.criteria):
                own = [criterion for criterion in scenario.criteria if criterion not in self.criteria]
                self.scenarios[index] = scenario = scenario.model_copy(update={"criteria": own})
            if clash := shared.intersection(criterion.id for criterion in scenario.criteria):
                raise problem(f"criterion id {min(clash)!r} is also a shared criterion's", "scenarios", index)
            for name in set(scenario.personas or []) - personas:
                raise problem(f"unknown persona {name!r}. {suggest(name, sorted(personas))}", "scenarios", index)
            self._check_roles(self.complete(scenario), index)
        self._check_scores({*dimensions, *(name for persona in self.personas for name in persona.traits)})
        return self

    def _check_scores(self, traits: set[str]) -> None:
        """Each is a column of the results, and with a `min` a criterion too, so its name must be free in both."""
        ids = {c.id for scenario in self.scenarios for c in (*scenario.criteria, *self.criteria)}
        owners: list[tuple[Place, Scores]] = [(("scenarios", i), s.scores) for i, s in enumerate(self.scenarios)]
        taken = {"a column of the results": TAKEN_NAMES, "a trait": traits, "a criterion": ids}
        first: dict[str, dict[str, Any]] = {}
        for place, scores in [((), self.scores), *owners]:
            for name, score in scores.items():
                for what in (what for what, names in taken.items() if name in names):
                    raise problem(f"the score {name!r} has the name of {what}: rename it", *place, "scores", name)
                measure = {"scale": score.scale, "is_judged": bool(score.rubric)}
                if first.setdefault(name, measure) != measure:
                    cause = "is given on another scale elsewhere, so the two cannot be averaged: rename one"
                    raise problem(f"the score {name!r} {cause}", *place, "scores", name)

    def _check_roles(self, scenario: Scenario, index: int) -> None:
        def refuse(cause: str) -> Exception:
            return problem(f"scenario {scenario.name!r} {cause}", "scenarios", index)

        if not scenario.script and not self.user_model:
            raise refuse("needs a user: set `model` or `user`, or give it a `script`")
        if len(scenario.opening) > (scenario.max_turns or self.max_turns):
            raise refuse(f"has {len(scenario.opening)} messages under `first_message`: raise `max_turns` to fit them")
        if scenario.needs_goal and not scenario.has_goal:
            raise refuse("has nothing to decide: add `criteria` or a `goal`")
        if not self.judge_model:
            if judged := [criterion.id for criterion in scenario.criteria if not criterion.check]:
                raise refuse(f"needs a judge for criterion {judged[0]!r}: set `judge` or `model`, or add a `check`")
            for name in (name for name, score in scenario.scores.items() if score.rubric):
                raise refuse(f"needs a judge for the score {name!r}: set `judge` or `model`")
            if scenario.needs_goal and not scenario.goal_check:
                raise refuse("needs a judge for its goal: set `judge` or `model`, or add a `goal_check`")

    @property
    def folder(self) -> Path:
        """Where paths and `module:attribute` names resolve from."""
        return self.source.parent if self.source else Path.cwd()

    @property
    def named_agents(self) -> dict[str, AgentLike]:
        return self.agents if self.agent is None else {SOLE_AGENT: self.agent}

    @property
    def user_model(self) -> Model | None:
        return self.user or self.model

    @property
    def judge_model(self) -> Model | None:
        return self.judge or self.model

    def complete(self, scenario: Scenario) -> Scenario:
        """The scenario with everything that it inherits from the experiment."""
        truths = [truth for truth in (self.ground_truth, scenario.ground_truth) if truth]
        return scenario.model_copy(
            update={
                "criteria": [*scenario.criteria, *self.criteria],
                "scores": self.scores | scenario.scores,
                "ground_truth": "\n\n".join(truths) or None,
                "max_turns": scenario.max_turns or self.max_turns,
                "variations": scenario.variations or self.variations,
            }
        )

    def resolved(self) -> dict[str, Any]:
        """JSON data for the store: code is named, and credentials are masked."""
        data: dict[str, Any] = self.model_dump(mode="json", fallback=name_of)
        if self.audit_at == "turn":  # as in runs that were stored before it could be chosen
            del data["audit_at"]
        data["agents"] = {name: mask_settings(agent) for name, agent in data["agents"].items()}
        return data | {key: mask_settings(data[key]) for key in ("agent", "model", "user", "judge")}


Place = tuple[str | int, ...]


def refuse_unlisted_tools(tools: Sequence[str], shared: Sequence[Criterion], scenarios: Sequence[Scenario]) -> None:
    for place, check in _checks(shared, scenarios):
        for key, names in (("tool", check.tool or []), ("without_prior", check.prior_names)):
            if unknown := [name for name in names if name not in tools]:
                raise problem(f"unknown tool {unknown[0]!r}. {suggest(unknown[0], tools)}", *place, key)


def _checks(shared: Sequence[Criterion], scenarios: Sequence[Scenario]) -> Iterator[tuple[Place, Check]]:
    owners: list[tuple[Place, Sequence[Criterion]]] = [((), shared)]
    for index, scenario in enumerate(scenarios):
        owners.append((("scenarios", index), scenario.criteria))
        if scenario.goal_check:
            yield ("scenarios", index, "goal_check"), scenario.goal_check
    for place, criteria in owners:
        yield from (((*place, "criteria", index, "check"), c.check) for index, c in enumerate(criteria) if c.check)
