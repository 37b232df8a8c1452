"""A run's scores: their means, what traits do to them, and how they differ between two sides."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from evalmatrix.results.formatting import json_data
from evalmatrix.results.tables import RunTables, column_of
from evalmatrix.spec.changes import changes, check_name, edited
from evalmatrix.spec.score import stored_scores
from evalmatrix.stats.effects import Design
from evalmatrix.stats.intervals import ALPHA
from evalmatrix.stats.means import Mean, mean_of, paired_difference
from evalmatrix.stats.rates import CELL


@dataclass(frozen=True)
class ScoreMean:
    score: str
    group: dict[str, Any]  # empty for the whole run
    estimate: float | None
    low: float | None
    high: float | None
    given: int
    null: int  # conversations that could not be given it


@dataclass(frozen=True)
class ScoreEffect:
    """The change in a score from `from_level` to `to_level`: the ends of a trait, or a category's best and worst."""

    score: str
    trait: str
    agent: str
    from_level: float | str
    to_level: float | str
    estimate: float | None
    low: float | None
    high: float | None
    significant: bool


@dataclass(frozen=True)
class ScoreAnalysis:
    means: list[ScoreMean] = field(default_factory=list)
    groups: list[ScoreMean] = field(default_factory=list)
    effects: list[ScoreEffect] = field(default_factory=list)


@dataclass(frozen=True)
class ScoreChange:
    """New minus base, over the cells in which both sides have the score."""

    score: str
    base: float | None
    new: float | None
    estimate: float | None
    low: float | None
    high: float | None
    paired_cells: int
    null: int
    redefined: bool  # the two runs give it differently, so there is no difference to tell


def analyze_scores(tables: RunTables, design: Design | None, by: Sequence[str]) -> ScoreAnalysis:
    """A search has no design. It plays most where the agent fails, so its means are not the agent's."""
    if design is None:
        return ScoreAnalysis()
    analysis, scores = ScoreAnalysis(), _scores_of(tables)
    keys = {f"by{number}": name for number, name in enumerate(by)}  # a trait may have the name of another column
    for name, rows in scores.items():
        scale = _scale(tables, name)
        analysis.means.append(_mean(name, {}, rows, scale))
        grouped = rows
        for key, column in keys.items():
            grouped = grouped.join(column_of(tables, column).rename(key))
        for levels, own in grouped.reset_index().groupby(list(keys), dropna=False, observed=True):
            analysis.groups.append(_mean(name, dict(zip(by, json_data(levels), strict=True)), own, scale))
    tests = [
        (name, str(agent), own, trait)
        for name, rows in scores.items()
        for agent, own in rows.dropna(subset="value").groupby("agent")
        for trait in design.levels.columns
        if own["persona"].map(design.levels[trait]).nunique() > 1
    ]
    for name, agent, own, trait in tests:
        span = _span(_scale(tables, name), own)
        start, end, change = _effect(own, design, trait, span, ALPHA / len(tests))
        analysis.effects.append(
            ScoreEffect(name, trait, agent, start, end, **vars(change), significant=change.excludes_zero)
        )
    return analysis


def compare_scores(
    old: RunTables, now: RunTables, agents: Sequence[str | None], left_out: Collection[str], alpha: float
) -> list[ScoreChange]:
    """`agents` are the two to compare, or None where they are paired by name."""
    base_scores, new_scores, found = _scores_of(old), _scores_of(now), []
    for name in (name for name in new_scores if name in base_scores):
        sides = []
        for rows, agent in zip((base_scores[name], new_scores[name]), agents, strict=True):
            rows = rows if agent is None else rows[rows["agent"] == agent].assign(agent="")
            rows = rows[~rows["case_id"].isin(left_out)]
            sides.append(rows.assign(cell=pd.util.hash_pandas_object(rows[CELL], index=False)))
        null = sum(int(side["value"].isna().sum()) for side in sides)
        base, new = (side.dropna(subset="value") for side in sides)
        base, new = base[base["cell"].isin(new["cell"])], new[new["cell"].isin(base["cell"])]
        redefined = any(_redefined(old, now, name, set(new["scenario"])))
        span = _span(_scale(now, name), pd.concat([base, new]))
        change = Mean() if redefined else paired_difference(base, new, span, alpha)
        before, after = (mean_of(side, span).estimate for side in (base, new))
        counts = {"paired_cells": new["cell"].nunique(), "null": null}
        found.append(ScoreChange(name, before, after, **vars(change), **counts, redefined=redefined))
    return found


def _scores_of(tables: RunTables) -> dict[str, pd.DataFrame]:
    """For each score, the cases that were to be given it, with its `value` or NaN."""
    outcomes = tables.results.outcomes
    scored = outcomes[["case_id", "scores"]].dropna()
    values: dict[str, dict[int, float | None]] = {}
    for row, scores in zip(tables.rows_of(scored["case_id"]), scored["scores"], strict=True):
        for name, value in scores.items():
            values.setdefault(name, {})[row] = value
    cases = tables.cases[["case_id", "cell", *CELL]]
    return {name: cases.join(pd.Series(own, dtype=float, name="value"), how="inner") for name, own in values.items()}


def _definitions(tables: RunTables, name: str) -> dict[str, dict[str, Any]]:
    """By scenario."""
    resolved = tables.run.resolved
    found = {each["name"]: stored_scores(resolved, each).get(name) for each in resolved.get("scenarios") or []}
    return {scenario: score for scenario, score in found.items() if score}


def _redefined(old: RunTables, now: RunTables, name: str, scenarios: set[str]) -> Iterator[bool]:
    before, after = _definitions(old, name), _definitions(now, name)
    code = edited(old.run.details.functions, now.run.details.functions)
    for scenario in scenarios & before.keys() & after.keys():
        differences = changes(before[scenario] | {"min": None}, after[scenario] | {"min": None})
        yield bool(differences) or check_name(scenario, name) in code


def _scale(tables: RunTables, name: str) -> tuple[float, float] | None:
    """A function's score has none."""
    return next((tuple(score["scale"]) for score in _definitions(tables, name).values() if score["rubric"]), None)


def _span(scale: tuple[float, float] | None, rows: pd.DataFrame) -> float:
    low, high = scale or (rows["value"].min(), rows["value"].max())
    return float(high - low)


def _mean(name: str, group: dict[str, Any], rows: pd.DataFrame, scale: tuple[float, float] | None) -> ScoreMean:
    given = rows.dropna(subset="value")
    mean = mean_of(given, _span(scale, given))
    low, high = mean.low, mean.high
    if scale and low is not None and high is not None:
        low, high = max(low, scale[0]), min(high, scale[1])
    return ScoreMean(name, group, mean.estimate, low, high, len(given), len(rows) - len(given))


def _effect(rows: pd.DataFrame, design: Design, trait: str, span: float, alpha: float) -> tuple[Any, Any, Mean]:
    """Between personas that differ in nothing else, within each scenario."""
    persona = design.levels.index.get_indexer(pd.Index(rows["persona"]))
    levels = design.levels[trait].to_numpy()[persona]
    rows = rows.assign(level=levels, alike=design.alike_but_for(trait)[persona], point=design.points[persona])
    rows = rows.dropna(subset="level")
    rows["cell"] = rows.groupby(["alike", "scenario"]).ngroup()
    rows["value"] -= rows.groupby("cell")["value"].transform("mean")
    if design.sampled:  # its personas differ in their other traits too, so each is one trial however often it plays
        rows = rows.groupby("point").agg({"value": "mean", "level": "first"}).assign(cell=0)
    if pd.api.types.is_numeric_dtype(design.levels[trait]):
        low, high = np.quantile(rows["level"], [1 / 3, 2 / 3] if design.sampled else [0, 1])
        low, high = (low, high) if low < high else (rows["level"].min(), rows["level"].max())
        first, second = rows[rows["level"] <= low], rows[rows["level"] >= high]
        start, end = (round(float(side["level"].mean()), 3) for side in (first, second))
    else:
        ranked = rows.groupby("level")["value"].mean().sort_values(ascending=False).index
        start, end = ranked[0], ranked[-1]
        first, second = rows[rows["level"] == start], rows[rows["level"] == end]
        alpha /= len(ranked) * (len(ranked) - 1) / 2  # any pair could have been the best and the worst
    return start, end, paired_difference(first, second, span, alpha)
