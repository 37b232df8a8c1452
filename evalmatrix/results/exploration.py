"""What a run of `explore` found, as data. Its rates rest only on the conversations that were drawn to confirm."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from evalmatrix.errors import InputError
from evalmatrix.results.gate import FAILED, PASSED, UNDECIDED, Gate, critical_gate, criticals_of, with_critical
from evalmatrix.results.searched import CRASH, Ending, Searched, failures_of
from evalmatrix.stats.intervals import Array, exact_interval
from evalmatrix.stats.search import is_confirmed, ruled_out
from evalmatrix.text import counted

if TYPE_CHECKING:
    from evalmatrix.results.snapshot import Snapshot

_EXAMPLES = 3
_MOST_UNKNOWN = 0.1  # past this share of conversations with no verdict, finding nothing is no pass


@dataclass(frozen=True)
class FailureRate:
    """With its 95% interval. A conversation with no verdict counts only in `unknown`."""

    estimate: float | None
    low: float | None
    high: float | None
    failed: int
    conversations: int
    unknown: int

    @classmethod
    def of(cls, outcomes: Array) -> "FailureRate":
        failed, count = int((outcomes == 1).sum()), int((~np.isnan(outcomes)).sum())
        if not count:
            return cls(None, None, None, 0, 0, len(outcomes))
        (low,), (high,) = exact_interval(failed, count)
        return cls(failed / count, float(low), float(high), failed, count, len(outcomes) - count)


@dataclass
class Weakness:
    criterion: str  # its id, `goal`, or `CRASH`
    scenarios: list[str]
    where: dict[str, dict[str, Any]]  # for each trait that matters, `low` and `high`, or `values`
    inside: FailureRate
    outside: FailureRate | None  # None if the region is everything that was searched
    cases: list[str]  # examples
    region: Array = field(repr=False, compare=False)


class ExplorationData:
    def __init__(self, results: "Snapshot") -> None:
        self.run, plan = results.run, results.run.details.explore
        if plan is None:
            raise InputError(f"run {self.run.run_id} is not a run of `explore`")
        self.budget, self.seed, self.scripted = plan["budget"], plan["seed"], plan["scripted"]
        self.searched = Searched.from_dict(plan["searched"])
        self.points = np.array(plan["points"], int).reshape(-1, len(self.searched.axes))
        self.case_ids = [self.searched.case_id(index, point) for index, point in enumerate(plan["points"])]
        columns = (results.outcomes[name].tolist() for name in ("case_id", *Ending._fields))
        stored = {
            case: Ending(v, f if isinstance(f, str) else None, list(r)) for case, v, f, r in zip(*columns, strict=True)
        }
        endings = [stored.get(case) for case in self.case_ids]
        self.failures = failures_of(endings)
        self._verdicts = np.array([ending.verdict if ending else "missing" for ending in endings], str)
        self.conversations = int((self._verdicts != "missing").sum())
        self.failed, self.unknown = (int((self._verdicts == verdict).sum()) for verdict in ("fail", "unknown"))

        self.weaknesses: list[Weakness] = []  # critical ones first, then by their rate
        self.crashes: list[Weakness] = []  # regions in which the agent crashes or hangs, confirmed in the same way
        self.unconfirmed: list[Weakness] = []  # suspected, but the fresh conversations did not bear it out or were few
        tests = sum(bool(lead["inside"]) for lead in plan["leads"])
        for lead in plan["leads"]:
            weakness = self._weakness(lead)
            if not self._is_borne_out(lead, weakness, tests):
                self.unconfirmed.append(weakness)
            else:
                (self.crashes if weakness.criterion == CRASH else self.weaknesses).append(weakness)
        self._criticals = criticals_of(results)
        self.weaknesses.sort(
            key=lambda each: (not self._is_critical(each), -(each.inside.estimate or 0), -len(each.scenarios))
        )

        # Examples by criterion: one critical failure matters, whether or not it lies in a confirmed region.
        self.critical: dict[str, list[str]] = {}
        for id_ in sorted({each.criterion_id for each in self._criticals if each.broken}):
            if all(weakness.criterion != id_ for weakness in self.weaknesses):
                rows = np.flatnonzero(self._outcomes(id_) == 1)[:_EXAMPLES]
                self.critical[id_] = [self.case_ids[row] for row in rows]

    @property
    def examples(self) -> set[str]:
        """The cases whose personas are worth keeping."""
        confirmed = (weakness.cases for weakness in (*self.weaknesses, *self.crashes))
        return {case for cases in (*confirmed, *self.critical.values()) for case in cases}

    def outcomes_of(self, weakness: Weakness) -> Array:
        """For each point, 1 if it failed in that way, 0 if it did not, and NaN if that is unknown."""
        return self._outcomes(weakness.criterion)

    def _outcomes(self, kind: str) -> Array:
        # A crash is gone from the results once it has been retried.
        return self.failures.get(kind, np.where(np.isin(self._verdicts, ["pass", "fail"]), 0.0, np.nan))

    def _weakness(self, lead: dict[str, Any]) -> Weakness:
        searched, region, outcomes = self.searched, np.array(lead["region"], bool), self._outcomes(lead["kind"])
        narrowed = [index for index in searched.space.conditions(region) if index]
        return Weakness(
            criterion=lead["kind"],
            scenarios=searched.condition(region, 0)["values"],
            where={searched.axes[index].name: searched.condition(region, index) for index in narrowed},
            inside=FailureRate.of(outcomes[lead["inside"]]),
            outside=None if region.all() else FailureRate.of(outcomes[lead["outside"]]),
            cases=[self.case_ids[index] for index in lead["inside"] if outcomes[index] == 1][:_EXAMPLES],
            region=region,
        )

    def _is_critical(self, weakness: Weakness) -> bool:
        return any(
            each.broken and each.criterion_id == weakness.criterion and each.scenario in weakness.scenarios
            for each in self._criticals
        )

    def _is_borne_out(self, lead: dict[str, Any], weakness: Weakness, tests: int) -> bool:
        # Of a batch that was cut short, those that finished are the short conversations, and no even sample.
        if (self._verdicts[lead["inside"] + lead["outside"]] == "missing").any():
            return False
        inside, outside = weakness.inside, weakness.outside
        elsewhere = (outside.failed, outside.conversations) if outside else None
        return is_confirmed((inside.failed, inside.conversations), elsewhere, tests)

    @property
    def ruled_out(self) -> dict[int, float]:
        """By the number of conditions, the share of regions that are shown to hold no severe weakness."""
        decided = np.isin(self._verdicts, ["pass", "fail"])
        return ruled_out(self.searched.space, self.points[decided], self._verdicts[decided] == "fail")

    @property
    def gate(self) -> Gate:
        return with_critical(self._gate_of_regions(), critical_gate(self._criticals))

    def _gate_of_regions(self) -> Gate:
        played = counted(self.conversations, "conversation")
        if count := len(self.weaknesses):
            return Gate(FAILED, f"{count} {'weakness' if count == 1 else 'weaknesses'} confirmed in {played}")
        if self.crashes:
            return Gate(UNDECIDED, "the agent crashes or hangs for some users, so nothing is known of it there")
        if self.run.stopped or not self.run.finished_at:
            return Gate(UNDECIDED, f"the search has played {self.conversations:,} of {self.budget:,} conversations")
        if self.unknown > _MOST_UNKNOWN * self.conversations or self.conversations < len(self.points):
            return Gate(UNDECIDED, f"{self.unknown:,} of {played} have no verdict, too many to rule a weakness out")
        failed = f", though {self.failed:,} failed" if self.failed else ""
        suspected = f"; {counted(len(self.unconfirmed), 'region')} stayed in doubt" if self.unconfirmed else ""
        return Gate(PASSED, f"no weakness was confirmed in {played}{failed}{suspected}")
