"""Everything that one run shows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from evalmatrix.errors import InputError
from evalmatrix.files.documents import collector_paused
from evalmatrix.render.display import sections_html
from evalmatrix.render.sections import analysis_sections
from evalmatrix.results.cells import CELL, COUNTS, Matrix, flagged
from evalmatrix.results.correction import corrected_pass_rate
from evalmatrix.results.criteria import Criteria
from evalmatrix.results.design import Confounding, design_of
from evalmatrix.results.effects import Effect, trait_effects
from evalmatrix.results.gaps import Gaps, gaps_of
from evalmatrix.results.grouping import column_of, grouped_rates
from evalmatrix.results.plain import change_text, percent, plain, points, some
from evalmatrix.results.rates import Rate, overall_rate, rate_of_similar_scenarios, reliability
from evalmatrix.results.scorecard import cost_of, scorecard_of
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.stats.intervals import Interval


@dataclass(repr=False)
class Analysis:
    run_id: str
    experiment: str
    pass_rate: Rate
    similar_scenarios: Interval | None  # the pass rate again, with an interval about scenarios like these
    corrected_pass_rate: dict[str, Any] | None  # for the judge's errors, if a sample has been labelled
    goal_rate: Rate | None
    by: list[str]
    groups: pd.DataFrame  # pass rates
    goal_groups: pd.DataFrame
    criteria: pd.DataFrame  # how often each was met; by group only if a grouping was asked for
    reliability: pd.DataFrame
    flaky_cells: pd.DataFrame
    violations_by_turn: pd.DataFrame
    scorecard: list[dict[str, Any]]
    cost: dict[str, Any]
    effects: list[Effect]
    confounded: Confounding | None
    coverage: Gaps
    notes: list[str]

    @property
    def pass_at_k(self) -> dict[int, float]:
        return dict(zip(self.reliability["k"], self.reliability["pass_at_k"], strict=True))

    @property
    def pass_hat_k(self) -> dict[int, float]:
        return dict(zip(self.reliability["k"], self.reliability["pass_hat_k"], strict=True))

    @property
    def findings(self) -> list[str]:
        """What the traits do, in sentences."""
        several = len(self.scorecard) > 1
        effects = sorted(self.effects, key=lambda effect: not effect.significant)
        lines = [(f"Agent {effect.agent}: " if several else "") + _sentence(effect) for effect in effects]
        if self.confounded:
            lines.append(
                f"The written personas differ in {some(self.confounded.traits, 10)} along with all else, so no effect "
                f"can be put down to one trait. To separate them, run again with: {self.confounded.options}"
            )
        return lines

    def to_dict(self) -> dict[str, Any]:
        derived = {"pass_at_k": self.pass_at_k, "pass_hat_k": self.pass_hat_k, "findings": self.findings}
        return dict(plain(self) | plain(derived))

    def __repr__(self) -> str:
        return "\n".join([f"Pass rate {self.pass_rate}", *self.findings, *self.notes])

    def _repr_html_(self) -> str:
        return sections_html(analysis_sections(self))


@collector_paused()
def analyze(results: Snapshot, by: str | Sequence[str] | None = None) -> Analysis:
    matrix = Matrix(results)
    cases, cells = matrix.cases, matrix.cells
    if cases.empty:
        raise InputError(f"run {results.run_id} has no cases to analyze")
    asked = list(dict.fromkeys([by] if isinstance(by, str) else by or []))
    grouping = asked or (["agent", "scenario"] if cells["agent"].nunique() > 1 else ["scenario"])
    criteria, goals = Criteria(matrix), _goals(matrix)
    design, confounded = design_of(matrix)
    effects = trait_effects(cells, design)
    for effect in effects:
        _name_the_criterion(effect, matrix)
    pass_rate = overall_rate(cells)
    return Analysis(
        run_id=results.run_id,
        experiment=matrix.run.experiment,
        pass_rate=pass_rate,
        similar_scenarios=rate_of_similar_scenarios(cells),
        corrected_pass_rate=corrected_pass_rate(results, matrix),
        goal_rate=overall_rate(goals.groupby("cell")[COUNTS].sum()) if len(goals) else None,
        by=grouping,
        groups=grouped_rates(matrix, cases, grouping),
        goal_groups=grouped_rates(matrix, goals, grouping),
        criteria=criteria.named(grouped_rates(matrix, criteria.findings.set_index("row"), asked, "criterion")),
        reliability=reliability(cells),
        flaky_cells=cells.loc[(cells["passed"] > 0) & (cells["failed"] > 0), CELL + COUNTS].reset_index(drop=True),
        violations_by_turn=criteria.violations_by_turn(),
        scorecard=scorecard_of(matrix, criteria, goals),
        cost=cost_of(matrix),
        effects=effects,
        confounded=confounded,
        coverage=gaps_of(matrix, criteria),
        notes=_notes(matrix, pass_rate),
    )


def _goals(matrix: Matrix) -> pd.DataFrame:
    """The cases of the scenarios that have a goal, counted by whether it was achieved."""
    cases, written = matrix.cases, matrix.run.resolved.get("scenarios", [])
    names = {scenario["name"] for scenario in written if scenario.get("goal") or scenario.get("goal_check")}
    names.update(cases["scenario"][cases["goal_achieved"].notna()].unique())
    goals = cases[cases["scenario"].isin(names)]
    return flagged(goals, goals["goal_achieved"])


def _name_the_criterion(effect: Effect, matrix: Matrix) -> None:
    """Finds the criterion that is broken most on the failing side of the threshold, beyond its rate on the other."""
    if not (threshold := effect.threshold):
        return
    cases = matrix.cases[(matrix.cases["agent"] == effect.agent) & (matrix.cases["state"] == "complete")]
    cases = cases if threshold.overall else cases[cases["scenario"].isin(effect.scenarios)]
    failing = (column_of(matrix, effect.trait)[cases.index] < threshold.level) == (threshold.fails == "below")
    excess: Counter[str] = Counter()
    for side, sign in ((failing, 1), (~failing, -1)):
        broken = Counter(name for names in cases["rules_broken"][side].tolist() for name in names)
        excess.update({name: sign * count / side.sum() for name, count in broken.items()})
    threshold.criterion = next((name for name, share in excess.most_common(1) if share > 0), None)


def _sentence(effect: Effect) -> str:
    trait, threshold = effect.trait, effect.threshold
    if effect.estimate is None or effect.low is None or effect.high is None:
        change = f"The ends of {trait} have too few verdicts to compare."
    else:
        change = f"From {trait} {effect.from_level} to {effect.to_level} the pass rate changes by "
        change += f"{change_text(effect.estimate, effect.low, effect.high)}."
    if effect.unknown and effect.worst is not None and effect.best is not None:
        change += f" {effect.unknown:,} unknown could make that {points(effect.worst)} to {points(effect.best)}."
    if not effect.significant:
        return f"No effect of {trait} is shown. {change}"
    where = f" It matters in: {some(effect.scenarios)}." if effect.scenarios else ""
    if not threshold:
        return change + where
    worse, better = sorted((threshold.rate_below, threshold.rate_above))
    act = f"breaks {threshold.criterion!r}" if threshold.criterion else "fails"
    start = f"With {trait} {threshold.fails} {threshold.level:g} ({threshold.low:g} to {threshold.high:g})"
    scope = "" if threshold.overall else " in some scenarios"
    rates = f"it passes {percent(worse)} against {percent(better)}"
    return f"{start} the agent {act} more often{scope}: {rates}. {change}{where}"


def _notes(matrix: Matrix, rate: Rate) -> list[str]:
    notes = []
    if rate.estimate is not None and abs(rate.estimate - rate.passed / (rate.passed + rate.failed)) > 1e-9:
        notes.append(
            "Cells have unequal numbers of verdicts. Each cell weighs the same, so a rate is not a plain count."
        )
    if matrix.run.details.until_decided:
        notes.append("This run stopped when its gate was decided. The gate allows for that; these intervals do not.")
    return notes
