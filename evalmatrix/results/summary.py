"""A run in counts: verdicts, failures by criterion, cases with no verdict by cause, and usage.

The gate and every output read these. They take no statistics, so they are quick at any size.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any, Literal, NamedTuple, Self

from evalmatrix.faults import REPLAYED
from evalmatrix.records import SEVERITIES, Call, Run, Severity
from evalmatrix.spec.criterion import GOAL
from evalmatrix.spec.experiment import SOLE_AGENT
from evalmatrix.store import counts as sql
from evalmatrix.text import natural, short_name

State = Literal["pass", "fail", "unknown", "missing"]
Axis = Literal["agent", "scenario", "persona"]
AXES: tuple[Axis, ...] = ("agent", "scenario", "persona")
GOAL_DESCRIPTION = "The user's goal is achieved"
_EXAMPLES = 3

Fetch = Callable[..., list[tuple[Any, ...]]]  # the rows of a query, given its values


@dataclass(frozen=True, slots=True)
class Counts:
    """The cases asked for, by what came of them."""

    cases: int = 0
    passed: int = 0
    failed: int = 0
    unknown: int = 0
    missing: int = 0

    @property
    def decided(self) -> int:
        return self.passed + self.failed

    @property
    def undecided(self) -> int:
        return self.unknown + self.missing

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            self.cases + other.cases,
            self.passed + other.passed,
            self.failed + other.failed,
            self.unknown + other.unknown,
            self.missing + other.missing,
        )


@dataclass(frozen=True, slots=True)
class Usage:
    """Model calls and what they used. A figure is None if no call gave one."""

    calls: int = 0
    tokens_in: int | None = None
    tokens_out: int | None = None
    cost: float | None = None  # in US dollars, of the calls that have a price
    unpriced: int = 0  # calls that were answered and have no price

    @classmethod
    def of(cls, calls: Iterable[Call]) -> Self:
        calls = list(calls)
        return cls(
            len(calls),
            _sum(call.tokens_in for call in calls),
            _sum(call.tokens_out for call in calls),
            _sum(call.cost for call in calls),
            sum(call.cost is None and call.error is None for call in calls),
        )

    @property
    def tokens(self) -> int:
        return (self.tokens_in or 0) + (self.tokens_out or 0)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.calls + other.calls,
            _sum([self.tokens_in, other.tokens_in]),
            _sum([self.tokens_out, other.tokens_out]),
            _sum([self.cost, other.cost]),
            self.unpriced + other.unpriced,
        )


def _sum(values: Iterable[Any]) -> Any:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


@dataclass
class ScenarioSummary:
    """One scenario of one agent."""

    counts: Counts
    variations: int
    mean_turns: float | None
    median_turn_ms: float | None
    failed_criteria: Counter[str] = field(default_factory=Counter)  # by id, without the goal


class CellFindings(NamedTuple):
    """How often one criterion was broken, met and left unknown in one cell."""

    agent: str
    scenario: str
    persona: str
    broken: int
    met: int
    unknown: int


class Violation(NamedTuple):
    """One conversation that broke a criterion."""

    case_id: str
    turn: int | None
    evidence: str | None
    reason: str | None


class FailedCase(NamedTuple):
    case_id: str
    agent: str
    persona: str
    scenario: str
    reason: str


@dataclass
class BrokenCriterion:
    """A criterion, or the goal, that at least one conversation broke, wherever it is used."""

    criterion_id: str
    type: str
    description: str
    turns: Counter[int]  # violations on each turn
    example: Violation
    severity: Severity = "major"  # the worst, if scenarios differ
    cells: list[CellFindings] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.criterion_id, self.type, self.description

    @property
    def broken(self) -> int:
        return sum(cell.broken for cell in self.cells)

    @property
    def decided(self) -> int:
        return sum(cell.broken + cell.met for cell in self.cells)

    @property
    def unknown(self) -> int:
        return sum(cell.unknown for cell in self.cells)

    def places(self, axis: Axis) -> list[tuple[str, int, int]]:
        """Each agent, scenario or persona that broke it, with its broken and decided counts, worst first."""
        broken: Counter[str] = Counter()
        decided: Counter[str] = Counter()
        for cell in self.cells:
            broken[getattr(cell, axis)] += cell.broken
            decided[getattr(cell, axis)] += cell.broken + cell.met
        found = [(name, count, decided[name]) for name, count in broken.items() if count]
        return sorted(found, key=lambda place: (-place[1] / place[2], -place[1]))


@dataclass
class NoVerdict:
    """The cases that are unknown or missing for one cause."""

    state: State
    cause: str  # quotes nothing, so it can stand in a report without transcripts
    example_case: str
    cases: int = 0
    examples: list[str] = field(default_factory=list)  # as `persona x scenario (case id)`
    reasons: dict[str, int] = field(default_factory=dict)  # the errors behind it, most common first

    @property
    def reason(self) -> str:
        """The most common one, which is that of `example_case`."""
        return next(iter(self.reasons), "")


def case_name(agent: str, persona: str, scenario: str) -> str:
    return f"{short_name(persona)} x {scenario}" + ("" if agent == SOLE_AGENT else f", agent {agent}")


def cause_of(state: State, fault: str | None, *, timed_out: bool) -> str:
    """Why a case has no verdict, in words that quote nothing."""
    if state == "missing":
        return "The case has no result"
    if not fault:
        return "A criterion or the goal stayed undecided"
    return f"The {'simulated user' if fault == 'user' else fault} {'timed out' if timed_out else 'failed'}"


class Summary:
    """What `Snapshot.summary` holds. Agents, scenarios and cells are in the natural order of their names."""

    def __init__(self, fetch: Fetch, runs: list[Run], superseded: int) -> None:
        self.total = Counts()
        self.agents: dict[str, Counts] = {}
        self.scenarios: dict[tuple[str, str], ScenarioSummary] = {}  # by agent and scenario
        self.cells: dict[tuple[str, str, str], Counts] = {}  # by agent, persona and scenario
        self.base_personas: dict[str, str] = {}  # the written persona that each one was swept from
        self.rules_held = False  # whether every criterion of every case was seen to be met
        self._count_verdicts(fetch)

        # A case can pass with a minor criterion broken.
        none_broken = self.total.passed == self.total.cases and not fetch(sql.BROKEN_CRITERIA)[0][0]
        self.failures = [] if none_broken else _broken_criteria(fetch)  # by severity, then by count
        self.severities = {failure.criterion_id: failure.severity for failure in reversed(self.failures)}
        self.rules_held &= none_broken or all(failure.type == GOAL for failure in self.failures)
        self.rules_broken: Counter[str] = Counter()  # by id, without the goal
        self._count_rules()
        self.rules_undecided: int = fetch(sql.UNDECIDED_CRITERIA)[0][0]

        self.failed_examples = [FailedCase(*row) for row in fetch(sql.FAILED_EXAMPLES)] if self.total.failed else []
        self.no_verdict: list[NoVerdict] = []  # most cases first
        if self.total.undecided:
            self._find_causes(fetch, {run.run_id: run for run in runs})

        # By id: the passes in which the criterion's occasion never arose, and all its passes.
        self.untested: dict[str, tuple[int, int]] = {id_: (count, met) for id_, count, met in fetch(sql.UNTESTED)}

        self.superseded = superseded
        # Passes of cases whose earlier execution failed under load, in a turn that may have hidden a violation.
        self.replayed_passes: int = fetch(sql.PASSES_WITH_REASON, REPLAYED)[0][0] if superseded else 0
        # Superseded executions are included: they were paid for too.
        self.usage_by_role = {role: Usage(*figures) for role, *figures in fetch(sql.USAGE)}
        self.usage = sum(self.usage_by_role.values(), Usage())

        listed = [tool for run in runs for tool in run.resolved.get("tools") or []]
        called = {tool for (tool,) in fetch(sql.TOOLS_CALLED)} if listed else set()
        self.unseen_tools = [tool for tool in listed if tool not in called]

    @property
    def several_agents(self) -> bool:
        return len(self.agents) > 1

    def worst_of(self, broken: Mapping[str, int]) -> list[str]:
        """The ids of broken criteria, by severity and then by these counts."""
        return sorted(broken, key=lambda id_: (SEVERITIES.index(self.severities[id_]), -broken[id_]))

    def without_text(self) -> Self:
        """A copy without quotes, reasons and errors, any of which can repeat what was said."""
        bare = copy(self)
        bare.failures = [replace(f, example=f.example._replace(evidence=None, reason=None)) for f in self.failures]
        bare.no_verdict = [replace(group, reasons={}) for group in self.no_verdict]
        bare.failed_examples = [case._replace(reason="") for case in self.failed_examples]
        return bare

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        scenarios = [
            {"agent": agent, "scenario": name, **asdict(scenario.counts)}
            | {key: getattr(scenario, key) for key in ("variations", "mean_turns", "median_turn_ms")}
            | {"failed_criteria": dict(scenario.failed_criteria.most_common())}
            for (agent, name), scenario in self.scenarios.items()
        ]
        return {
            "counts": asdict(self.total),
            "scenarios": scenarios,
            "rules_broken": dict(self.rules_broken.most_common()),
            "rules_undecided": self.rules_undecided,
            "rules_held": self.rules_held,
            "gaps": [asdict(group) for group in self.no_verdict],
            "untested": {id_: {"untested": count, "met": met} for id_, (count, met) in self.untested.items()},
            "superseded": self.superseded,
            "replayed_passes": self.replayed_passes,
            "usage": [{"role": role, **asdict(usage)} for role, usage in self.usage_by_role.items()],
            "unseen_tools": self.unseen_tools,
        }

    def _count_verdicts(self, fetch: Fetch) -> None:
        turn_ms = {(agent, scenario): median for agent, scenario, median in fetch(sql.TURN_TIMES)}
        key_of = cache(natural)
        rows = sorted(fetch(sql.COUNTS), key=lambda row: [key_of(name or "") for name in row[:3]])
        for agent, scenario, persona, base_persona, variations, turns, all_met, *verdicts in rows:
            counts = Counts(*verdicts)
            if agent is None:
                self.total, self.rules_held = counts, all_met == counts.cases
            elif scenario is None:
                self.agents[agent] = counts
            elif persona is None:
                key = agent, scenario
                self.scenarios[key] = ScenarioSummary(counts, variations, turns, turn_ms.get(key))
            else:
                self.cells[agent, persona, scenario] = counts
                self.base_personas[persona] = base_persona or ""

    def _count_rules(self) -> None:
        for failure in sorted(self.failures, key=lambda failure: failure.key):  # so that ties are listed by id
            for cell in failure.cells:
                if cell.broken and failure.type != GOAL:
                    self.rules_broken[failure.criterion_id] += cell.broken
                    self.scenarios[cell.agent, cell.scenario].failed_criteria[failure.criterion_id] += cell.broken

    def _find_causes(self, fetch: Fetch, runs: dict[str, Run]) -> None:
        groups: dict[str, NoVerdict] = {}
        for run_id, state, fault, timed_out, reason, cases, first in fetch(sql.NO_VERDICT):
            examples = [f"{case_name(*names)} ({case_id[:8]})" for case_id, *names in first]
            cause = cause_of(state, fault, timed_out=timed_out)
            group = groups.setdefault(cause, NoVerdict(state, cause, first[0][0]))
            reason = _why_missing(runs[run_id]) if state == "missing" else reason
            group.cases += cases
            group.examples = [*group.examples, *examples][:_EXAMPLES]
            group.reasons[reason] = group.reasons.get(reason, 0) + cases
        self.no_verdict = sorted(groups.values(), key=lambda group: -group.cases)


def _broken_criteria(fetch: Fetch) -> list[BrokenCriterion]:
    found = {
        (id_, kind, description): BrokenCriterion(
            id_, kind, description, Counter(turns), Violation(*example), min(severities, key=SEVERITIES.index)
        )
        for id_, kind, description, turns, example, severities in fetch(sql.BROKEN, GOAL_DESCRIPTION)
    }
    for row in fetch(sql.BROKEN_BY_CELL, GOAL_DESCRIPTION) if found else []:
        found[row[:3]].cells.append(CellFindings(*row[3:]))
    return sorted(found.values(), key=lambda f: (SEVERITIES.index(f.severity), -f.broken, f.decided, f.key))


def _why_missing(run: Run) -> str:
    return "the run was stopped" if run.stopped else "not run" if run.finished_at else "the run has not finished"
