"""Everything that one run shows, as data."""

import math
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import pandas as pd

from evalmatrix.errors import InputError
from evalmatrix.results.correction import corrected_pass_rate
from evalmatrix.results.coverage import CoverageData, coverage_of
from evalmatrix.results.formatting import json_data
from evalmatrix.results.scores import ScoreAnalysis, analyze_scores
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.summary import Summary
from evalmatrix.results.tables import (
    CriterionTables,
    Rate,
    RunTables,
    column_of,
    grouped_rates,
    overall_rate,
    with_counts,
)
from evalmatrix.stats.effects import Design, Effect, trait_effects
from evalmatrix.stats.intervals import Interval
from evalmatrix.stats.rates import CELL, COUNTS, rate_of_similar_scenarios, rate_table, reliability
from evalmatrix.stats.together import Interaction, interactions
from evalmatrix.store.analysis import LATENCY_BY_AGENT
from evalmatrix.usercode.host import host_restored


@dataclass(frozen=True)
class Confounding:
    """Traits that differ only between written personas, and the options of `run` that would separate them."""

    traits: list[str]
    options: str


@dataclass(repr=False)
class AnalysisData:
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
    group_reliability: pd.DataFrame  # the same for each group, if a grouping was asked for
    flaky_cells: pd.DataFrame
    violations_by_turn: pd.DataFrame
    scorecard: list[dict[str, Any]]
    cost: dict[str, Any]
    effects: list[Effect]
    interactions: list[Interaction]
    scores: ScoreAnalysis
    confounded: Confounding | None
    coverage: CoverageData

    @property
    def pass_at_k(self) -> dict[int, float]:
        return dict(zip(self.reliability["k"], self.reliability["pass_at_k"], strict=True))

    @property
    def pass_hat_k(self) -> dict[int, float]:
        return dict(zip(self.reliability["k"], self.reliability["pass_hat_k"], strict=True))


@host_restored()  # collects garbage less often meanwhile, which large runs need
def analyze(results: Snapshot, by: str | Sequence[str] | None = None) -> AnalysisData:
    tables = RunTables(results)
    cases, cells = tables.cases, tables.cells
    if cases.empty:
        raise InputError(f"run {results.run_id} has no cases to analyze")
    asked = list(dict.fromkeys([by] if isinstance(by, str) else by or []))
    grouping = asked or (["agent", "scenario"] if results.summary.several_agents else ["scenario"])
    criteria, goals = CriterionTables(tables), _goals(tables)
    is_search = tables.run.kind == "explore"
    design, confounded = (None, None) if is_search else _design(tables)
    effects = trait_effects(cells, design) if design else []
    for effect in effects:
        _describe_threshold(effect, tables)
    data = AnalysisData(
        run_id=results.run_id,
        experiment=tables.run.experiment,
        pass_rate=overall_rate(cells),
        similar_scenarios=rate_of_similar_scenarios(cells),
        corrected_pass_rate=corrected_pass_rate(results),
        goal_rate=overall_rate(goals.groupby("cell")[COUNTS].sum()) if len(goals) else None,
        by=grouping,
        groups=grouped_rates(tables, cases, grouping),
        goal_groups=grouped_rates(tables, goals, grouping),
        criteria=criteria.named(grouped_rates(tables, criteria.findings.set_index("row"), asked, "criterion")),
        reliability=reliability(cells),
        group_reliability=_group_reliability(tables, asked),
        flaky_cells=cells.loc[(cells["passed"] > 0) & (cells["failed"] > 0), CELL + COUNTS].reset_index(drop=True),
        violations_by_turn=criteria.violations_by_turn(),
        scorecard=_scorecard(tables, criteria, goals),
        cost=_cost(results.summary),
        effects=effects,
        interactions=interactions(cells, design) if design else [],
        scores=analyze_scores(tables, design, grouping),
        confounded=confounded,
        coverage=coverage_of(tables, criteria),
    )
    return _without_rates(data) if is_search else data


def _without_rates(data: AnalysisData) -> AnalysisData:
    """A search plays most where the agent fails, so no rate over its conversations is the agent's."""
    emptied: dict[str, Any] = {
        name: getattr(data, name).head(0)
        for name in ("groups", "goal_groups", "criteria", "reliability", "group_reliability")
    }
    emptied |= dict.fromkeys(("similar_scenarios", "corrected_pass_rate", "goal_rate"))
    unknown = replace(data.pass_rate, estimate=None, low=None, high=None, worst=0.0, best=1.0)
    return replace(data, **emptied, pass_rate=unknown, scorecard=[])


def _group_reliability(tables: RunTables, by: list[str]) -> pd.DataFrame:
    """A cell that a grouping cuts through counts in each group with its cases there. Empty without repeats."""
    keys = {f"by{number}": column_of(tables, name) for number, name in enumerate(by)}
    cases = tables.cases[["cell", *COUNTS]].join(pd.DataFrame(keys))
    cells = cases.groupby([*keys, "cell"], dropna=False, observed=True)[COUNTS].sum().reset_index()
    if not by or (cells["passed"] + cells["failed"]).max() < 2:
        return pd.DataFrame(columns=[*by, "k", "cells", "pass_at_k", "pass_hat_k"])
    groups = cells.groupby(list(keys), dropna=False, observed=True)[COUNTS]
    table = groups.apply(reliability).droplevel(-1).reset_index().astype({"k": int, "cells": int})
    return table.rename(
        columns={key: f"{name}_level" if name in table else name for key, name in zip(keys, by, strict=True)}
    )


def _goals(tables: RunTables) -> pd.DataFrame:
    """The cases of the scenarios that have a goal, counted by whether it was achieved."""
    cases, written = tables.cases, tables.run.resolved.get("scenarios", [])
    names = {scenario["name"] for scenario in written if scenario.get("goal") or scenario.get("goal_check")}
    names.update(cases["scenario"][cases["goal_achieved"].notna()].unique())
    goals = cases[cases["scenario"].isin(names)]
    return with_counts(goals, goals["goal_achieved"])


def _design(tables: RunTables) -> tuple[Design, Confounding | None]:
    """The traits that the run varied in a way that lets their effects be told apart, and those that it did not."""
    personas, resolved = tables.personas, tables.run.resolved
    written = tables.cells.drop_duplicates("persona").set_index("persona")["base_persona"]
    bases = pd.factorize(written.reindex(personas.index))[0]
    within = personas.groupby(bases).nunique().max()
    swept = [name for name in personas.columns if within[name] > 1]
    # A trait that only some personas have is a difference between them too.
    played = personas[personas.index.isin(tables.results.outcomes["persona"])]
    differing = [name for name in personas if name not in swept and played[name].nunique(dropna=False) > 1]
    backgrounds = {persona.get("background") for persona in resolved.get("personas") or []}
    if not swept and len(differing) == len(backgrounds) == 1 and personas[differing[0]].nunique() > 1:
        # Written personas that differ in nothing else are a sweep by hand.
        return Design(personas[differing], 0 * bases), None
    levels = personas[swept]
    whole_grid = len(levels.dropna().drop_duplicates()) == math.prod(levels.nunique())
    design = Design(levels, bases, bool(swept) and ("sample" in (resolved.get("sweep") or {}) or not whole_grid))
    return design, _confounding(personas[differing]) if differing else None


def _confounding(personas: pd.DataFrame) -> Confounding | None:
    numeric = list(personas.select_dtypes(float))
    span = "0:1" if len(numeric) > 2 else "0:1:0.25"
    axes = dict.fromkeys(numeric, span)
    axes |= {name: ",".join(personas[name].dropna().unique()) for name in personas if name not in numeric}
    options = [f"--sweep {shlex.quote(f'{name}={levels}')}" for name, levels in axes.items()]
    sample = [f"--sample {10 * len(axes)}"] if len(numeric) > 2 else []
    return Confounding(list(map(str, personas)), " ".join(options + sample))


def _describe_threshold(effect: Effect, tables: RunTables) -> None:
    """Gives it the observed rate on each side, and the criterion that is broken most for being on the failing one."""
    if not (threshold := effect.threshold):
        return
    cases = tables.cases[(tables.cases["agent"] == effect.agent) & (tables.cases["state"] == "complete")]
    cases = cases if threshold.overall else cases[cases["scenario"].isin(effect.scenarios)]
    levels = column_of(tables, effect.trait)[cases.index].dropna()
    cases, below = cases.loc[levels.index], levels < threshold.level
    threshold.rate_below, threshold.rate_above = (float(cases["passed"][side].mean()) for side in (below, ~below))
    failing = below == (threshold.fails == "below")
    excess: Counter[str] = Counter()
    for side, sign in ((failing, 1), (~failing, -1)):
        broken = Counter(name for names in cases["rules_broken"][side].tolist() for name in names)
        excess.update({name: sign * count / side.sum() for name, count in broken.items()})
    threshold.criterion = next((name for name, share in excess.most_common(1) if share > 0), None)


def _scorecard(tables: RunTables, criteria: CriterionTables, goals: pd.DataFrame) -> list[dict[str, Any]]:
    """A row for each agent. A rate is None if the run has nothing of its kind. `goals` are the cases with a goal."""
    cases, cells = tables.cases, tables.cells
    controls = tables.scenarios.index[tables.scenarios["control"].fillna(False)]
    counts = {
        "pass_rate": cells,
        "goal_rate": goals.groupby("cell")[COUNTS].sum(),
        "control_rate": cells[cells["scenario"].isin(controls)],
    }
    for kind in ("must_happen", "must_not_happen", "must_hold"):
        findings = criteria.findings[criteria.findings["criterion"].isin(criteria.listed.query("type == @kind").index)]
        # One conversation is one trial, however many criteria of the kind it has.
        each = findings.groupby("row").agg({"cell": "max", "passed": "min", "failed": "max", "cases": "max"})
        counts[kind] = each.groupby("cell")[COUNTS].sum()
    rates = {
        name: {
            row["agent"]: Rate.from_row(row)
            for row in json_data(rate_table(own.assign(agent=cells["agent"][own.index]), ["agent"]))
        }
        for name, own in counts.items()
        if len(own)
    }
    latency = {row.pop("agent"): row for row in json_data(tables.results.query(LATENCY_BY_AGENT))}
    flaky = ((cells["passed"] > 0) & (cells["failed"] > 0)).groupby(cells["agent"]).sum()
    return [
        {"agent": agent}
        | {name: rates.get(name, {}).get(agent) for name in counts}
        | {"flaky_cells": int(flaky[str(agent)]), "mean_turns": json_data(own["turns"].mean())}
        | {"mean_cost": json_data(own["cost"].mean(skipna=False)), "latency_ms": latency.get(agent)}
        for agent, own in cases.loc[cases["state"] != "missing", ["agent", "turns", "cost"]].groupby("agent")
    ]


def _cost(summary: Summary) -> dict[str, Any]:
    """What the model calls cost in dollars, superseded executions included. The total is None if any is unpriced."""
    priced, unpriced = summary.usage.cost or 0.0, summary.usage.unpriced
    roles = [{"role": role, **asdict(usage)} for role, usage in summary.usage_by_role.items()]
    return {"total": None if unpriced else priced, "priced": priced, "unpriced_calls": unpriced, "roles": roles}
