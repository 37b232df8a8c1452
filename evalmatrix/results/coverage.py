"""What a run did not test."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from evalmatrix.results.summary import NoVerdict
from evalmatrix.results.tables import CriterionTables, RunTables
from evalmatrix.stats.rates import CELL

ENOUGH_VERDICTS = 5  # with fewer, a cell that always passed may still fail more often than not
_WIDEST_UNTRIED = 0.25
_THIRDS = ("low", "middle", "high")


@dataclass
class UndecidedLevels:
    """Levels of a trait at which most cases that were played have no verdict, though other levels have theirs."""

    agent: str
    trait: str
    levels: list[float | str]
    unknown: int
    played: int
    fault: str | None  # the commonest


@dataclass
class CoverageData:
    cases: int
    complete: int
    unknown: int
    missing: int
    causes: list[NoVerdict]
    never_audited: list[str]  # criteria
    untried_ranges: dict[str, list[tuple[float, float]]]  # of each trait
    untried_pairs: list[dict[str, str]]  # of two traits' thirds or two fields' values, each tried with something else
    undecided_levels: list[UndecidedLevels]
    scripted: list[str]  # scenarios whose user is a script, on which no trait has any effect
    all_scripted: bool
    has_control: bool
    cells: int
    thin_cells: pd.DataFrame  # those with too few verdicts to say anything on their own


def coverage_of(tables: RunTables, criteria: CriterionTables) -> CoverageData:
    cells, summary = tables.cells, tables.results.summary
    verdicts = cells["passed"] + cells["failed"]
    tried = tables.personas[tables.personas.index.isin(tables.results.outcomes["persona"])]
    played = set(cells["scenario"].unique())
    scripted = [s["name"] for s in tables.run.resolved.get("scenarios", []) if s.get("script") and s["name"] in played]
    audited = criteria.findings.groupby("criterion")["audited"].max()
    # A scenario with no criteria needs its goal, as a control does.
    with_criteria = {name for names in criteria.listed["scenarios"] for name in names}
    by_reward = criteria.listed["criterion_id"].eq("reward").any()
    unplayed = _unplayed_scenarios(tables)
    unplayed_criteria = [criterion["id"] for scenario in unplayed for criterion in scenario.get("criteria", [])]
    controls = [*tables.scenarios["control"], *(s.get("control") or not s.get("criteria") for s in unplayed)]
    return CoverageData(
        cases=summary.total.cases,
        complete=summary.total.decided,
        unknown=summary.total.unknown,
        missing=summary.total.missing,
        causes=summary.no_verdict,
        never_audited=sorted({*criteria.listed["criterion_id"][audited.index[audited == 0]], *unplayed_criteria}),
        untried_ranges=_untried_ranges(tried) if len(tried) else {},
        untried_pairs=_untried_pairs(tried),
        undecided_levels=list(_undecided_levels(tables)),
        scripted=scripted,
        all_scripted=len(scripted) == len(played),
        has_control=bool(by_reward or any(controls) or set(tables.scenarios.index) - with_criteria),
        cells=len(cells),
        thin_cells=cells[CELL].assign(verdicts=verdicts)[verdicts < ENOUGH_VERDICTS].reset_index(drop=True),
    )


def _undecided_levels(tables: RunTables) -> Iterator[UndecidedLevels]:
    cases = tables.cases[tables.cases["state"] != "missing"]
    if not (cases["state"] == "unknown").any():
        return
    for agent, own in cases.groupby("agent"):
        unknown = own["state"] == "unknown"
        for trait in map(str, tables.personas):
            level = own["persona"].map(tables.personas[trait])
            shares = unknown.groupby(level).mean()
            there = level.isin(levels := shares.index[shares > 0.5])
            if 0 < len(levels) < len(shares) and there.sum() >= min(ENOUGH_VERDICTS, len(own) / len(shares)):
                fault = next(iter(own["fault"][there & unknown].mode()), None)
                counts = int(unknown[there].sum()), int(there.sum())
                yield UndecidedLevels(str(agent), trait, levels.tolist(), *counts, fault)


def _unplayed_scenarios(tables: RunTables) -> list[dict[str, Any]]:
    """Those that were asked for and have no conversation at all."""
    unplayed = set(tables.cells["scenario"].unique()) - set(tables.scenarios.index)
    return [scenario for scenario in tables.run.resolved.get("scenarios", []) if scenario["name"] in unplayed]


def _untried_ranges(personas: pd.DataFrame) -> dict[str, list[tuple[float, float]]]:
    ranges = {}
    for trait in personas.select_dtypes(float):
        edges = itertools.pairwise([0.0, *np.unique(personas[trait].dropna()).tolist(), 1.0])
        if spans := [(low, high) for low, high in edges if high - low > _WIDEST_UNTRIED + 1e-9]:
            ranges[str(trait)] = spans
    return ranges


def _untried_pairs(personas: pd.DataFrame) -> list[dict[str, str]]:
    coarse = {
        str(name): levels if levels.dtype.kind != "f" else pd.cut(levels, [-1, 1 / 3, 2 / 3, 2], labels=_THIRDS)
        for name, levels in personas.items()
    }
    varied = {name: levels for name, levels in coarse.items() if levels.nunique() > 1}
    untried = []
    for (one, first), (other, second) in itertools.combinations(varied.items(), 2):
        tried = set(zip(first.tolist(), second.tolist(), strict=True))
        pairs = itertools.product(first.dropna().unique(), second.dropna().unique())
        untried += [{one: pair[0], other: pair[1]} for pair in pairs if pair not in tried]
    return untried
