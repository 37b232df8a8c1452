"""An analysis or a comparison as headed sections of plain text, which the terminal and a notebook both lay out."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

from evalmatrix.results.correction import correction_text
from evalmatrix.results.plain import change_text, interval_text, percent, plain, points
from evalmatrix.spec.experiment import SOLE_AGENT
from evalmatrix.text import counted

if TYPE_CHECKING:
    from evalmatrix.results.analyze import Analysis
    from evalmatrix.results.compare import Comparison

MOST_ROWS = 30
_SHOWN_K = (1, 2, 3, 4, 5, 8, 10, 20, 50, 100)


@dataclass
class Section:
    title: str
    lines: list[str] = field(default_factory=list)
    rows: list[dict[str, str]] = field(default_factory=list)
    left_out: int = 0  # rows

    @property
    def columns(self) -> list[str]:
        """Those that have something in them."""
        return [name for name in self.rows[0] if any(row[name] for row in self.rows)] if self.rows else []


def analysis_sections(analysis: "Analysis") -> list[Section]:
    lines = [f"Pass rate, for this matrix run again: {analysis.pass_rate}"]
    if similar := analysis.similar_scenarios:
        lines.append(f"Pass rate, for new scenarios like these: {interval_text(**vars(similar))}")
    if analysis.corrected_pass_rate:
        lines.append(correction_text(analysis.corrected_pass_rate))
    if analysis.goal_rate:
        lines.append(f"Goal achieved: {analysis.goal_rate}")
    lines += ["Intervals are 95%. A rate is of the cases that have a verdict.", *analysis.notes]
    by = " and ".join(analysis.by)
    sections = [
        Section(f"Run {analysis.run_id} of {analysis.experiment}", lines),
        Section("Traits", analysis.findings),
        rates_section(f"Pass rate by {by}", analysis.groups),
        rates_section(f"Goal achieved by {by}", analysis.goal_groups, "achieved", "not achieved"),
        rates_section("Criteria met", analysis.criteria, "met", "broken"),
        _reliability(analysis.reliability),
        _table("Flaky cells", analysis.flaky_cells, most=10),
        _violations(analysis.violations_by_turn),
        _scorecard(analysis),
        Section("Coverage", analysis.coverage.sentences()),
    ]
    return [section for section in sections if section.lines or section.rows]


def comparison_sections(comparison: "Comparison") -> list[Section]:
    lines = []
    for label, side in (("Base", comparison.base), ("New", comparison.new)):
        agent = "" if side.agent in (None, SOLE_AGENT) else f", agent {side.agent}"
        lines.append(f"{label}: run {side.run_id}{agent}: {side.pass_rate}")
    if comparison.difference:
        change = f"{change_text(**vars(comparison.difference))} at {100 * comparison.confidence:.4g}% confidence"
        lines.append(
            f"Difference over {counted(comparison.paired_cells, 'paired cell')}, for this matrix run again: {change}"
        )
    if comparison.unknown:
        worst, best = map(points, comparison.difference_range)
        lines.append(f"{comparison.unknown:,} unknown could make the difference {worst} to {best} points.")
    if drop := comparison.detectable_drop:
        lines.append(
            f"The smallest overall drop that this much data shows four times in five: {100 * drop:.1f} points."
        )
    else:
        lines.append("This much data could not be relied on to show an overall drop of any size.")
    sections = [
        Section("Comparison", lines),
        Section("Warnings", [f"{warning[0].upper()}{warning[1:]}." for warning in comparison.warnings]),
        _moves("Scenarios that moved", comparison.scenarios.query("change < 0 or change > 0")),
        _moves("Criteria that moved", comparison.criteria),
        _moves("Cells that moved", comparison.cells),
    ]
    return [section for section in sections if section.lines or section.rows]


def rates_section(title: str, rates: pd.DataFrame, passed: str = "passed", failed: str = "failed") -> Section:
    """All rows in their order if they fit, and else the lowest rates."""
    shown = rates if len(rates) <= MOST_ROWS else rates.sort_values(["worst", "best"], kind="stable").head(MOST_ROWS)
    keys = [name for name in rates.columns[: list(rates).index("estimate")] if name != "description"]
    rows = [
        {name.removesuffix("_id"): _text(row[name]) for name in keys}
        | {"rate": interval_text(row["estimate"], row["low"], row["high"])}
        | {passed: _text(row["passed"]), failed: _text(row["failed"]), "unknown": _text(row["unknown"])}
        | {"could be": f"{percent(row['worst'])} to {percent(row['best'])}" if row["unknown"] else ""}
        for row in plain(shown)
    ]
    return Section(title, rows=rows, left_out=len(rates) - len(rows))


def _table(title: str, frame: pd.DataFrame, most: int = MOST_ROWS) -> Section:
    rows = [{name.replace("_", " "): _text(v) for name, v in row.items()} for row in plain(frame.head(most))]
    return Section(title, rows=rows, left_out=len(frame) - len(rows))


def _moves(title: str, moved: pd.DataFrame) -> Section:
    shown = moved.head(MOST_ROWS // 2)
    shown = shown.assign(
        base=shown["base"].map(percent), new=shown["new"].map(percent), change=shown["change"].map(points)
    )
    if "p" in shown:
        shown["p"] = shown["p"].map(lambda p: "" if p >= 1 else "<0.001" if p < 0.001 else f"{p:.3f}")
    section = _table(title, shown.rename(columns={"p": "adjusted p", "criterion_id": "criterion"}))
    section.left_out = len(moved) - len(shown)
    return section


def _reliability(table: pd.DataFrame) -> Section:
    def chance(row: dict[str, Any], name: str) -> str:
        worst, best = row[f"{name}_worst"], row[f"{name}_best"]
        span = f" (unknown cases could make it {worst:.3f} to {best:.3f})" if best - worst > 1e-9 else ""
        return f"{row[name]:.3f}{span}"

    rows = [
        {"k": str(row["k"]), "cells": _text(row["cells"])}
        | {"pass@k (any of k pass)": chance(row, "pass_at_k"), "pass^k (all k pass)": chance(row, "pass_hat_k")}
        for row in plain(table)
        if len(table) > 1 and row["k"] in (*_SHOWN_K, len(table))
    ]
    return Section("Reliability", rows=rows)


def _violations(counts: pd.DataFrame) -> Section:
    turns = counts.assign(on=counts["violations"].astype(str) + " on turn " + counts["turn"].astype(str))
    summary = turns.groupby("criterion_id").agg(violations=("violations", "sum"), when=("on", ", ".join))
    return _table(
        "Violations by turn", summary.sort_values("violations", ascending=False).rename_axis("criterion").reset_index()
    )


def _scorecard(analysis: "Analysis") -> Section:
    def measures(agent: dict[str, Any]) -> dict[str, Any]:
        latency, cost = agent["latency_ms"], agent["mean_cost"]
        price = "unknown" if cost is None else f"${cost:.4f}"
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
        {"": name} | {agent: _text(values[name]) for agent, values in columns.items()}
        for name in next(iter(columns.values()), {})
        if any(values[name] is not None for values in columns.values())
    ]
    cost, lines = analysis.cost, []
    if cost["roles"]:
        calls = counted(sum(role["calls"] for role in cost["roles"]), "model call")
        priced = f", and the others cost ${cost['priced']:.4f}" if cost["priced"] else ""
        unpriced = f"The cost of {calls} is unknown: {cost['unpriced_calls']:,} have no price{priced}."
        lines.append(unpriced if cost["total"] is None else f"{calls} cost ${cost['total']:.4f}.")
    return Section("Scorecard", lines, rows)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return value[0] if len(value) == 1 else counted(len(value), "scenario")
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
