"""Figures. They are made without pyplot, so they need no display and leave the user's own figures alone."""

import io
import itertools
import textwrap
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from evalmatrix.errors import InputError
from evalmatrix.render.exploration import Exploration
from evalmatrix.results.comparison import ComparisonData
from evalmatrix.results.formatting import change_text
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.tables import CriterionTables, RunTables, column_of, levels_of, own_cells, rates_by
from evalmatrix.text import shorten

_MOST_LABELS, _MOST_SERIES = 40, 10
_GREY = "0.85"


class Plot(Figure):
    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def plot_heatmap(results: Snapshot, x: str, y: str, agent: str | None) -> Figure:
    """A heatmap for each agent."""
    tables = RunTables(results)
    cases = tables.cases[tables.cases["cell"].isin(own_cells(tables.cells, agent).index)]
    keys = {"agent": cases["agent"], "x": levels_of(tables, x, 5), "y": levels_of(tables, y, 5)}
    rates = rates_by(cases, keys).dropna(subset=["x", "y"])
    xs, ys = (_in_order(rates[key]) for key in "xy")
    ys = ys[::-1] if y in tables.personas else ys
    agents = rates["agent"].unique()
    names = 0.09 * max(map(len, _ticks(ys)[1]))
    width = 2.5 + names + min(len(agents) * max(0.75 * len(xs), 1.5), 12)
    figure = Plot(figsize=(width, 2.2 + min(0.36 * len(ys), 14)), layout="constrained")
    panels = figure.subplots(1, len(agents), sharey=True, squeeze=False)[0]
    colours = mpl.colormaps["RdYlBu"].with_extremes(bad=_GREY)
    for axes, name in zip(panels, agents, strict=True):
        own = rates[rates["agent"] == name]
        rows, columns = ys.get_indexer(pd.Index(own["y"])), xs.get_indexer(pd.Index(own["x"]))
        grid = np.full((len(ys), len(xs)), np.nan)
        grid[rows, columns] = own["estimate"]
        image = axes.imshow(grid, cmap=colours, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
        if len(agents) * len(xs) <= 22 and len(ys) <= _MOST_LABELS:
            for row, column, rate in zip(rows, columns, own.to_dict("records"), strict=True):
                text = f"{rate['passed']}/{rate['passed'] + rate['failed']}" if pd.notna(rate["estimate"]) else ""
                text += f" +{rate['unknown']}?" if rate["unknown"] else ""
                colour = "white" if abs(rate["estimate"] - 0.5) > 0.33 else "black"
                axes.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
        axes.set_xticks(*_ticks(xs), **({} if xs.dtype.kind == "f" else {"rotation": 30, "ha": "right"}))
        axes.set_yticks(*_ticks(ys))
        axes.set(xlabel=_label(x), title=_label(name) if len(agents) > 1 else "")
    panels[0].set_ylabel(_label(y))
    figure.colorbar(image, ax=list(panels), format=PercentFormatter(1), label="pass rate")
    figure.suptitle("Passes out of verdicts (? is unknown, grey has no verdict)", fontsize=10)
    return figure


def plot_trait(results: Snapshot, trait: str, by: str) -> Figure:
    tables = RunTables(results)
    rates = rates_by(tables.cases, {"curve": column_of(tables, by), "level": levels_of(tables, trait, 10)})
    rates = rates.dropna(subset="level")
    if (count := rates["curve"].nunique()) > _MOST_SERIES:
        raise InputError(f"{by!r} has {count} values, and a plot has room for {_MOST_SERIES} curves")
    levels = _in_order(rates["level"])
    numeric = levels.dtype.kind == "f"
    figure, axes = _figure(7, 4)
    curves = {}
    for name, own in rates.groupby("curve", dropna=False):
        x = own["level"].to_numpy() if numeric else levels.get_indexer(pd.Index(own["level"]))
        (line,) = axes.plot(x, own["estimate"], marker="o", linestyle="-" if numeric else "none")
        if numeric:
            axes.fill_between(x, own["low"], own["high"], color=line.get_color(), alpha=0.15, linewidth=0)
        else:
            axes.vlines(x, own["low"], own["high"], color=line.get_color(), alpha=0.3, linewidth=8)
        open_ = (own["unknown"] > 0).to_numpy()
        axes.vlines(x[open_], own["worst"][open_], own["best"][open_], color=line.get_color(), linestyles="dotted")
        curves[_label(name)] = line
    if not numeric:
        axes.set_xticks(*_ticks(levels))
    if len(curves) > 1:
        axes.legend(curves.values(), curves, title=_label(by))
    dotted = "; dotted: what unknown cases could make it" if rates["unknown"].any() else ""
    axes.set(
        xlabel=_label(trait), ylabel="pass rate", ylim=(-0.03, 1.03), title=f"Pass rate with 95% intervals{dotted}"
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_weakness(exploration: Exploration, number: int) -> Figure:
    found = [*exploration.weaknesses, *exploration.crashes]
    if not 0 <= number < len(found):
        raise InputError(f"there is no weakness {number}: the search confirmed {len(found)}, numbered from 0")
    chart = exploration.map_of(found[number])
    figure, axes = _figure(7.5, 5)
    for (left, right), (bottom, top) in itertools.product(chart.x.spans, chart.y.spans):
        axes.add_patch(
            Rectangle((left, bottom), right - left, top - bottom, facecolor="#ffebd9", edgecolor="C1", ls="--")
        )
    styles = {"pass": ("did not", ".", "C0"), "unknown": ("no verdict", "2", "0.5"), "fail": ("failed so", "x", "C3")}
    for state, (label, marker, colour) in styles.items():
        if dots := [(x, y) for x, y, own, _ in chart.dots if own == state]:
            axes.plot(*zip(*dots, strict=True), marker, color=colour, label=label)
    for axis, shown in ((axes.xaxis, chart.x), (axes.yaxis, chart.y)):
        axis.set_ticks([place for place, _ in shown.ticks], [_label(label) for _, label in shown.ticks])
        axis.set_label_text(_label(shown.name))
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    title = textwrap.fill(shorten(exploration.sentence(found[number]), 400), 90)
    axes.set_title(title.replace("$", r"\$"), fontsize=9, loc="left")
    figure.legend(title=_label(chart.caption), loc="outside lower center", ncols=3, frameon=False, reverse=True)
    return figure


def plot_violations(results: Snapshot) -> Figure:
    counts = CriterionTables(RunTables(results)).violations_by_turn()
    figure, axes = _figure(7, 4)
    axes.set(
        xlabel="turn", ylabel="violations", title="Violations by turn" if len(counts) else "No violation has a turn"
    )
    if len(counts):
        common = counts.groupby("criterion_id")["violations"].sum().nlargest(_MOST_SERIES - 1).index
        counts["criterion_id"] = counts["criterion_id"].where(counts["criterion_id"].isin(common), "(others)")
        table = counts.pivot_table("violations", "turn", "criterion_id", "sum", fill_value=0)
        bottoms = table.cumsum(axis=1) - table
        bars = [axes.bar(table.index, table[name], bottom=bottoms[name], width=0.7) for name in table]
        axes.legend(bars, map(_label, table))
        axes.set_xlim(min(table.index.min(), 1) - 0.6, max(table.index.max(), results.outcomes["turns"].max()) + 0.6)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def plot_comparison(comparison: ComparisonData) -> Figure:
    scenarios = comparison.scenarios.head(_MOST_LABELS)
    figure, axes = _figure(7.5, 1.9 + 0.35 * len(scenarios))
    rows = np.arange(len(scenarios))
    axes.hlines(rows, scenarios["base"], scenarios["new"], color="0.6", zorder=1)
    base = axes.scatter(scenarios["base"], rows, s=90, facecolors="white", edgecolors="0.3")
    new = axes.scatter(scenarios["new"], rows, color="C0")
    labels = [
        _label(f"{row['agent']}: {row['scenario']}" if "agent" in row else row["scenario"])
        + (f" ({row['unknown']:,} unknown)" if row["unknown"] else "")
        + (" (regressed)" if row["regressed"] else "")
        for row in scenarios.to_dict("records")
    ]
    axes.set_yticks(rows, labels)
    sides = comparison.base, comparison.new
    names = [side.agent if sides[0].run_id == sides[1].run_id else side.run_id for side in sides]
    figure.legend(
        [base, new], [f"base: {_label(names[0])}", f"new: {_label(names[1])}"], loc="outside lower center", ncols=2
    )
    change = f": {change_text(**vars(comparison.difference))}" if comparison.difference else ""
    cut = f" in the {len(rows)} scenarios that did worst" if len(rows) < len(comparison.scenarios) else ""
    axes.set(
        xlim=(-0.03, 1.03), ylim=(len(rows) - 0.5, -0.5), xlabel=f"pass rate{cut}", title=comparison.decision + change
    )
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _figure(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Plot(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _in_order(values: "pd.Series[Any]") -> "pd.Index[Any]":
    levels: pd.Index[Any] = pd.Index(values.unique())
    return levels.sort_values()


def _ticks(labels: "pd.Index[Any]") -> tuple[range, list[str]]:
    places = range(0, len(labels), -(-len(labels) // _MOST_LABELS))
    return places, [_label(labels[place]) for place in places]


def _label(value: Any) -> str:
    # Between two dollar signs, matplotlib reads text as mathematics.
    return f"{value:.3g}" if isinstance(value, float) else shorten(str(value), 100).replace("$", r"\$")
