"""An experiment's cases."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from evalmatrix.errors import InputError, suggest
from evalmatrix.messages import Message
from evalmatrix.records import Brief, Conversation, PlannedCase
from evalmatrix.spec.dimensions import dimensions_of
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.persona import CATEGORICAL_FIELDS, Persona
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.sweep import sweep_personas
from evalmatrix.text import short_digest, short_name

CellKey = tuple[str, str, str]  # agent, persona and scenario
MAX_CASES = 1_000_000
_AXES = ("agent", "persona", "scenario", "tag")


def case_id(agent: str, persona: str, scenario: str, variation: int, attempt: int) -> str:
    return short_digest(json.dumps([agent, persona, scenario, variation, attempt]))


@dataclass(frozen=True, slots=True)
class Cell:
    agent: str
    persona: Persona
    base_persona: str
    scenario: Scenario  # with what it inherits from the experiment

    @property
    def key(self) -> CellKey:
        return self.agent, self.persona.name, self.scenario.name

    def names(self) -> dict[str, list[str]]:
        """What a filter can match, by axis."""
        personas = [self.persona.name, short_name(self.persona.name), self.base_persona]
        names = ([self.agent], personas, [self.scenario.name], self.scenario.tags)
        return dict(zip(_AXES, names, strict=True))


@dataclass(frozen=True, slots=True)
class Fork:
    """The start of a stored conversation, from which a replay goes on."""

    said: list[str] = field(default_factory=list)  # the user's messages, up to the turn of the fork
    kept: dict[int, list[Message]] = field(default_factory=dict)  # the agent's turns that are not played again


@dataclass(frozen=True, slots=True)
class Case:
    cell: Cell
    variation: int = 0
    attempt: int = 0
    brief: Brief | None = None  # the rewording that any variation but 0 needs
    fork: Fork | None = None

    @property
    def id(self) -> str:
        return case_id(*self.cell.key, self.variation, self.attempt)

    def planned(self, run_id: str) -> PlannedCase:
        return PlannedCase(**self._identity(run_id))

    def blank_conversation(self, run_id: str) -> Conversation:
        profile = {name: getattr(self.cell.persona, name) for name in CATEGORICAL_FIELDS}
        scenario = self.cell.scenario
        return Conversation(**self._identity(run_id), **profile, control=scenario.control, tags=scenario.tags)

    def _identity(self, run_id: str) -> dict[str, Any]:
        return {
            "run_id": run_id,
            "case_id": self.id,
            "agent": self.cell.agent,
            "persona": self.cell.persona.name,
            "scenario": self.cell.scenario.name,
            "variation": self.variation,
            "attempt": self.attempt,
            "base_persona": self.cell.base_persona,
            "traits": self.cell.persona.levels,
        }


def cells_of(experiment: ExperimentSpec, filters: Sequence[str] = ()) -> list[Cell]:
    """The cells that the filters select. Filters on one axis are alternatives; different axes must all match."""
    scenarios = [experiment.complete(scenario) for scenario in experiment.scenarios]
    playable_by: dict[str, list[Scenario]] = {base.name: [] for base in experiment.personas}
    _refuse_too_many(sum(len(scenario.personas or playable_by) for scenario in scenarios))
    for scenario in scenarios:
        for name in dict.fromkeys(scenario.personas or playable_by):
            playable_by[name].append(scenario)
    cells: list[Cell] = []
    dimensions = dimensions_of(experiment)
    for base in experiment.personas:
        playable = playable_by[base.name]
        for persona in sweep_personas(base, experiment.sweep, dimensions):
            cells += [Cell(agent, persona, base.name, s) for s in playable for agent in experiment.named_agents]
            _refuse_too_many(len(cells))
    if filters:
        wanted = _by_axis(filters, cells)
        cells = [c for c in cells if all(names.intersection(c.names()[axis]) for axis, names in wanted.items())]
        if not cells:
            raise InputError(f"no cell matches all of these filters: {', '.join(filters)}")
    _refuse_too_many(sum(map(variations_of, cells)) * experiment.repeat)
    for name, scenario in {cell.scenario.name: cell.scenario for cell in cells}.items():
        if blanks := scenario.blanks:
            raise InputError(f"scenario {name!r} still has a blank: put a fact that the agent knows for {blanks[0]}")
    return cells


def variations_of(cell: Cell) -> int:
    # A script has no brief to reword.
    return 1 if cell.scenario.script else cell.scenario.variations or 1


def cases_of(cells: Sequence[Cell], attempts: Iterable[int]) -> Iterator[Case]:
    """The cases in rounds, so that a run that stops early has tried every cell before repeating any."""
    most = max(map(variations_of, cells))
    for attempt in attempts:
        for variation in range(most):
            yield from (Case(cell, variation, attempt) for cell in cells if variation < variations_of(cell))


def _by_axis(filters: Sequence[str], cells: list[Cell]) -> dict[str, set[str]]:
    known: dict[str, set[str]] = {axis: set() for axis in _AXES}
    for cell in cells:
        for axis, names in cell.names().items():
            known[axis].update(names)
    wanted: dict[str, set[str]] = {}
    for text in filters:
        prefix, _, rest = text.partition("=")
        axes, name = ((prefix,), rest) if prefix in _AXES else (_AXES, text)
        matching = [axis for axis in axes if name in known[axis]]
        if not matching:
            choices = sorted(choice for axis in axes for choice in known[axis])
            raise InputError(f"the filter {text!r} matches no {' or '.join(axes)}. {suggest(name, choices)}")
        if len(matching) > 1:
            raise InputError(f"the filter {text!r} is ambiguous: write {' or '.join(f'{a}={name}' for a in matching)}")
        wanted.setdefault(matching[0], set()).add(name)
    return wanted


def _refuse_too_many(count: int) -> None:
    if count > MAX_CASES:
        raise InputError(f"the matrix has more than {MAX_CASES:,} cases, which is the limit for one run")
