"""The comparison that `Results.compare` returns: its data with its sentences and tables."""

import shlex
from typing import TYPE_CHECKING, Any

import pandas as pd
from rich.console import Console

from evalmatrix.render.scores import score_changes
from evalmatrix.render.sections import MOST_ROWS, Section, print_sections, sections_html, table_section
from evalmatrix.results.comparison import ComparisonData
from evalmatrix.results.formatting import change_text, json_data, percent, points
from evalmatrix.spec.experiment import SOLE_AGENT
from evalmatrix.text import counted

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Comparison(ComparisonData):
    """How one run, or one agent, differs from another."""

    def to_dict(self) -> dict[str, Any]:
        return dict(
            json_data(self), difference=json_data(self.difference) or dict.fromkeys(("estimate", "low", "high"))
        )

    def plot(self) -> "Figure":
        """Each scenario's pass rate before and after."""
        from evalmatrix.render.plots import plot_comparison  # loads matplotlib

        return plot_comparison(self)

    def __repr__(self) -> str:
        return "\n".join([self.gate().reason, *self.warnings])

    def _repr_html_(self) -> str:
        return sections_html([*_sections(self), Section("Decision", [self.gate().reason])])


def print_comparison(console: Console, comparison: Comparison) -> None:
    """Everything but the decision, which is the gate's to print as the last line."""
    sections = _sections(comparison)
    if len(comparison.cells) or len(comparison.criteria):
        commands = [
            f"{name} case: evalmatrix show CASE --run {side.run_id} --store {shlex.quote(side.store)}"
            for name, side in (("A base", comparison.base), ("A new", comparison.new))
        ]
        sections.append(Section("Transcripts", commands))
    print_sections(console, sections)
    console.print()


def _sections(comparison: Comparison) -> list[Section]:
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
        lines.append("Had the agent got worse, so few cases might not have shown it, however large the drop.")
    sections = [
        Section("Comparison", lines),
        Section("Warnings", [f"{warning[0].upper()}{warning[1:]}." for warning in comparison.warnings]),
        score_changes(comparison.scores),
        _moves("Scenarios that moved", comparison.scenarios.query("change < 0 or change > 0")),
        _moves("Criteria that moved", comparison.criteria),
        _moves("Cells that moved", comparison.cells),
    ]
    return [section for section in sections if section.lines or section.rows]


def _moves(title: str, moved: pd.DataFrame) -> Section:
    shown = moved.head(MOST_ROWS // 2)
    shown = shown.assign(
        base=shown["base"].map(percent), new=shown["new"].map(percent), change=shown["change"].map(points)
    )
    if "p" in shown:
        shown["p"] = shown["p"].map(lambda p: "" if p >= 1 else "<0.001" if p < 0.001 else f"{p:.3f}")
    section = table_section(title, shown.rename(columns={"p": "adjusted p", "criterion_id": "criterion"}))
    section.left_out = len(moved) - len(shown)
    return section
