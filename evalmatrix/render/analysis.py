"""The analysis that `Results.analyze` returns: its data with its sentences and tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from rich.console import Console

from evalmatrix.render.corrections import correction_sentence
from evalmatrix.render.exploration import NO_PASS_RATE, Exploration
from evalmatrix.render.scores import score_section
from evalmatrix.render.sections import MOST_ROWS, Section, cell_text, print_sections, sections_html, table_section
from evalmatrix.render.wording import cost_sentence, dollars
from evalmatrix.results.analysis import AnalysisData, analyze
from evalmatrix.results.coverage import ENOUGH_VERDICTS, CoverageData, UndecidedLevels
from evalmatrix.results.formatting import change_text, interval_text, json_data, percent, points
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.summary import Usage
from evalmatrix.results.tables import Rate, RunTables, overall_rate
from evalmatrix.stats.effects import Effect
from evalmatrix.stats.rates import rate_table
from evalmatrix.stats.together import Interaction
from evalmatrix.text import counted, short_name, shorten, some

_MOST_CAUSES = 8
_SHOWN_K = (1, 2, 3, 4, 5, 8, 10, 20, 50, 100)


class Coverage(CoverageData):
    """What a run did not test."""

    def sentences(self) -> list[str]:
        lines = [f"{self.complete:,} of {counted(self.cases, 'case')} have a verdict."]
        for group in self.causes[:_MOST_CAUSES]:
            why = f"{group.cause}: {shorten(group.reason, 160)}"
            lines.append(f"{group.cases:,} {group.state}. {why}. For example {group.examples[0]}.")
        if rest := self.causes[_MOST_CAUSES:]:
            lines.append(f"{sum(group.cases for group in rest):,} more have {counted(len(rest), 'other cause')}.")
        if self.never_audited:
            lines.append(f"Criteria never audited: {some(self.never_audited)}.")
        for trait, spans in self.untried_ranges.items():
            if len(spans) == 2 and spans == [(0, spans[0][1]), (spans[0][1], 1)]:
                lines.append(f"Tried at one level only: {trait} {spans[0][1]:g}.")
            else:
                lines.append(f"Not tried: {trait} between {' or '.join(f'{a:g} and {b:g}' for a, b in spans)}.")
        if self.untried_pairs:
            pairs = [" with ".join(f"{level} {name}" for name, level in pair.items()) for pair in self.untried_pairs]
            lines.append(f"Never tried together: {some(pairs, 3)}.")
        if not self.has_control:
            lines.append("No scenario is a control, so an agent that does nothing could keep every prohibition.")
        if len(self.thin_cells):
            thin = f"{len(self.thin_cells):,} of {counted(self.cells, 'cell')}"
            lines.append(f"{thin} have under {ENOUGH_VERDICTS} verdicts, too few to judge one alone: raise --repeat.")
        return lines


@dataclass(repr=False)
class Analysis(AnalysisData):
    """Everything that one run shows."""

    coverage: Coverage
    notes: list[str]
    exploration: Exploration | None = None  # of a run of `explore`, which has no rates of its own

    @classmethod
    def of(cls, results: Snapshot, by: str | Sequence[str] | None = None) -> "Analysis":
        data = analyze(results, by)
        worded: dict[str, Any] = {"coverage": Coverage(**vars(data.coverage)), "notes": _notes(results, data.pass_rate)}
        if results.run.kind == "explore":
            worded |= {"exploration": Exploration(results), "notes": [NO_PASS_RATE]}
        return cls(**vars(data) | worded)

    @property
    def findings(self) -> list[str]:
        """What the traits do, in sentences."""
        if self.exploration:
            return self.exploration.findings
        several = len(self.scorecard) > 1
        effects = sorted(self.effects, key=lambda effect: not effect.significant)
        undecided = {(each.agent, each.trait): each for each in self.coverage.undecided_levels}
        paired = {(each.agent, trait) for each in self.interactions for trait in each.where}
        said = [(each.agent, _interaction_sentence(each)) for each in self.interactions]
        for effect in effects:
            key = effect.agent, effect.trait
            said.append((effect.agent, _finding(effect, undecided.get(key), key in paired)))
        lines = [(f"Agent {agent}: " if several else "") + sentence for agent, sentence in said]
        if (effects or self.confounded) and self.coverage.all_scripted:
            return ["Every scenario has a script, and a script ignores traits, so this run says nothing about them."]
        if effects and self.coverage.scripted:
            lines.append(
                f"A script ignores traits, so these scenarios cannot show one: {some(self.coverage.scripted)}."
            )
        if self.confounded:
            lines.append(
                f"The written personas differ in {some(self.confounded.traits, 10)} along with all else, so no effect "
                f"can be put down to one trait. To separate them, run again with: {self.confounded.options}"
            )
        return lines

    def to_dict(self) -> dict[str, Any]:
        derived = {"pass_at_k": self.pass_at_k, "pass_hat_k": self.pass_hat_k, "findings": self.findings}
        explored = {"exploration": self.exploration and self.exploration.to_dict()}
        return dict(json_data(self) | json_data(derived) | explored)

    def __repr__(self) -> str:
        if self.exploration:
            return repr(self.exploration)
        return "\n".join([f"Pass rate {self.pass_rate}", *self.findings, *self.notes])

    def _repr_html_(self) -> str:
        return sections_html(_sections(self))


def print_analysis(console: Console, analysis: Analysis) -> None:
    print_sections(console, _sections(analysis))


def rates_html(results: Snapshot) -> str:
    """A run's pass rates for a notebook, without the rest of the analysis."""
    if results.run.kind == "explore":
        return sections_html([Exploration(results).section()])
    cells = RunTables(results).cells
    by = ["agent", "scenario"] if results.summary.several_agents else ["scenario"]
    lines = [f"Pass rate, with a 95% interval for this matrix run again: {overall_rate(cells)}"]
    title = f"Run {results.run_id} of {results.run.experiment}"
    return sections_html([Section(title, lines), _rates("", rate_table(cells, by))])


def _sections(analysis: Analysis) -> list[Section]:
    if analysis.exploration:
        return [analysis.exploration.section()]
    lines = [f"Pass rate, for this matrix run again: {analysis.pass_rate}"]
    if similar := analysis.similar_scenarios:
        lines.append(f"Pass rate, for new scenarios like these: {interval_text(**vars(similar))}")
    if analysis.corrected_pass_rate:
        lines.append(correction_sentence(analysis.corrected_pass_rate))
    if analysis.goal_rate:
        lines.append(f"Goal achieved: {analysis.goal_rate}")
    lines += ["Intervals are 95%. A rate is of the cases that have a verdict.", *analysis.notes]
    by = " and ".join(analysis.by)
    sections = [
        Section(f"Run {analysis.run_id} of {analysis.experiment}", lines),
        Section("Traits", analysis.findings),
        _rates(f"Pass rate by {by}", analysis.groups),
        _rates(f"Goal achieved by {by}", analysis.goal_groups, "achieved", "not achieved"),
        _rates("Criteria met", analysis.criteria, "met", "broken"),
        score_section(analysis.scores),
        _reliability(analysis.reliability),
        _group_reliability(by, analysis.group_reliability),
        table_section("Flaky cells", analysis.flaky_cells, most=10),
        _violations(analysis.violations_by_turn),
        _scorecard(analysis),
        Section("Coverage", analysis.coverage.sentences()),
    ]
    return [section for section in sections if section.lines or section.rows]


def _interaction_sentence(found: Interaction) -> str:
    first, second = (
        f"{trait} {' or '.join(map(str, bound))}" if side == "values" else f"{trait} {side} {bound:g}"
        for trait, condition in found.where.items()
        for side, bound in condition.items()
    )
    scope = f", in {some(found.scenarios)}," if found.scenarios else ""
    return (
        f"With {first} and {second} together{scope} the agent passes {percent(found.both)}, against "
        f"{percent(found.only_first)} with only the first, {percent(found.only_second)} with only the second and "
        f"{percent(found.neither)} with neither."
    )


def _finding(effect: Effect, undecided: UndecidedLevels | None, paired: bool) -> str:
    if undecided is None:
        return _effect_sentence(effect, paired)
    levels = some([f"{level:g}" if isinstance(level, float) else level for level in undecided.levels], 8)
    cause = f", mostly with fault {undecided.fault}" if undecided.fault else ""
    share = f"{undecided.unknown:,} of {counted(undecided.played, 'case')}"
    gap = f"At {effect.trait} {levels}, {share} have no verdict{cause}."
    return (
        f"{_effect_sentence(effect, paired)} {gap}"
        if effect.significant
        else f"{gap} Its effect cannot be told until they have."
    )


def _effect_sentence(effect: Effect, paired: bool) -> str:
    trait, threshold = effect.trait, effect.threshold
    if effect.estimate is None or effect.low is None or effect.high is None:
        change = f"The ends of {trait} have too few verdicts to compare."
    else:
        change = f"From {trait} {effect.from_level} to {effect.to_level} the pass rate changes by "
        change += f"{change_text(effect.estimate, effect.low, effect.high)}."
    if effect.unknown and effect.worst is not None and effect.best is not None:
        change += f" {effect.unknown:,} unknown could make that {points(effect.worst)} to {points(effect.best)}."
    if not effect.significant:
        return f"No effect of {trait}{' alone' * paired} is shown. {change}"
    where = f" It matters in: {some(effect.scenarios)}." if effect.scenarios else ""
    if not threshold:
        return change + where
    worse, better = sorted((threshold.rate_below, threshold.rate_above))
    act = f"breaks {threshold.criterion!r}" if threshold.criterion else "fails"
    start = f"With {trait} {threshold.fails} {threshold.level:g} ({threshold.low:g} to {threshold.high:g})"
    scope = "" if threshold.overall else " in some scenarios"
    rates = f"it passes {percent(worse)} against {percent(better)}"
    return f"{start} the agent {act} more often{scope}: {rates}. {change}{where}"


def _notes(results: Snapshot, rate: Rate) -> list[str]:
    notes = []
    if rate.estimate is not None and abs(rate.estimate - rate.passed / (rate.passed + rate.failed)) > 1e-9:
        notes.append(
            "Cells have unequal numbers of verdicts. Each cell weighs the same, so a rate is not a plain count."
        )
    if results.run.details.until_decided:
        notes.append("This run stopped when its gate was decided. The gate allows for that; these intervals do not.")
    return notes


def _rates(title: str, rates: pd.DataFrame, passed: str = "passed", failed: str = "failed") -> Section:
    """All rows in their order if they fit, and else the lowest rates."""
    shown = rates if len(rates) <= MOST_ROWS else rates.sort_values(["worst", "best"], kind="stable").head(MOST_ROWS)
    keys = [name for name in rates.columns[: list(rates).index("estimate")] if name != "description"]
    rows = [
        {name.removesuffix("_id"): _group_text(name, row[name]) for name in keys}
        | {"rate": interval_text(row["estimate"], row["low"], row["high"])}
        | {passed: cell_text(row["passed"]), failed: cell_text(row["failed"]), "unknown": cell_text(row["unknown"])}
        | {"could be": f"{percent(row['worst'])} to {percent(row['best'])}" if row["unknown"] else ""}
        for row in json_data(shown)
    ]
    return Section(title, rows=rows, left_out=len(rates) - len(rows))


def _reliability(table: pd.DataFrame) -> Section:
    def chance(row: dict[str, Any], name: str) -> str:
        worst, best = row[f"{name}_worst"], row[f"{name}_best"]
        span = f" (unknown cases could make it {worst:.3f} to {best:.3f})" if best - worst > 1e-9 else ""
        return f"{row[name]:.3f}{span}"

    rows = [
        {"k": str(row["k"]), "cells": cell_text(row["cells"])}
        | {"pass@k (any of k pass)": chance(row, "pass_at_k"), "pass^k (all k pass)": chance(row, "pass_hat_k")}
        for row in json_data(table)
        if len(table) > 1 and row["k"] in (*_SHOWN_K, len(table))
    ]
    return Section("Reliability", rows=rows)


def _group_reliability(by: str, table: pd.DataFrame) -> Section:
    """The least reliable groups first."""
    keys, most = list(table.columns[: list(table).index("k")]), table["k"].max()
    shown = sorted({k for k in table["k"] if k in (*_SHOWN_K, most)})
    groups: dict[tuple[str, ...], dict[int, float]] = {}
    for row in json_data(table):
        groups.setdefault(tuple(_group_text(name, row[name]) for name in keys), {})[row["k"]] = row["pass_hat_k"]
    rows = [
        dict(zip(keys, names, strict=True)) | {f"k={k}": f"{own[k]:.3f}" if k in own else "" for k in shown}
        for names, own in sorted(groups.items(), key=lambda group: min(group[1].values()))[:MOST_ROWS]
    ]
    return Section(f"pass^k (all k pass) by {by}", rows=rows, left_out=len(groups) - len(rows))


def _group_text(column: str, value: Any) -> str:
    return short_name(value) if column == "persona" else cell_text(value)


def _violations(counts: pd.DataFrame) -> Section:
    turns = counts.assign(on=counts["violations"].astype(str) + " on turn " + counts["turn"].astype(str))
    summary = turns.groupby("criterion_id").agg(violations=("violations", "sum"), when=("on", ", ".join))
    return table_section(
        "Violations by turn", summary.sort_values("violations", ascending=False).rename_axis("criterion").reset_index()
    )


def _scorecard(analysis: Analysis) -> Section:
    def measures(agent: dict[str, Any]) -> dict[str, Any]:
        latency, cost = agent["latency_ms"], agent["mean_cost"]
        price = "unknown" if cost is None else dollars(cost)
        return {
            "passed": agent["pass_rate"],
            "goal achieved": agent["goal_rate"],
            "controls passed": agent["control_rate"],
            "every must_happen met": agent["must_happen"],
            "every must_not_happen met": agent["must_not_happen"],
            "every must_hold met": agent["must_hold"],
            "flaky cells": agent["flaky_cells"],
            "mean turns": f"{agent['mean_turns']:.1f}",
            "mean cost": price if analysis.cost["roles"] else None,
            "time for a turn": latency and f"median {latency['p50']:,.0f} ms, 95% within {latency['p95']:,.0f} ms",
        }

    columns = {agent["agent"]: measures(agent) for agent in analysis.scorecard}
    rows = [
        {"": name} | {agent: cell_text(values[name]) for agent, values in columns.items()}
        for name in next(iter(columns.values()), {})
        if any(values[name] is not None for values in columns.values())
    ]
    roles = [Usage(**{name: value for name, value in row.items() if name != "role"}) for row in analysis.cost["roles"]]
    lines = [cost_sentence(sum(roles, Usage()))] if roles else []
    return Section("Scorecard", lines, rows)
