"""Each swept trait's pass rates, placed on a scale from 0 to 1 for the page to draw."""

from dataclasses import dataclass
from typing import Any

from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.tables import Rate, RunTables, levels_of, rates_by
from evalmatrix.stats.effects import Effect


@dataclass(frozen=True)
class Point:
    place: float
    label: str
    rate: Rate


@dataclass(frozen=True)
class Curve:
    effect: Effect
    points: list[Point]
    ordered: bool  # false for a field such as `communication_style`, whose points are not joined
    threshold_place: float | None = None


def curves_of(results: Snapshot, effects: list[Effect]) -> list[Curve]:
    """Those with a shown effect come first."""
    if not effects:
        return []
    tables = RunTables(results)
    curves = []
    for effect in sorted(effects, key=lambda effect: not effect.significant):
        cases = tables.cases[tables.cases["agent"] == effect.agent]
        rates = rates_by(cases, {"level": levels_of(tables, effect.trait, 10)}).dropna(subset="level")
        if len(rates) > 1:
            curves.append(_curve(effect, rates.sort_values("level").to_dict("records")))
    return curves


def _curve(effect: Effect, rows: list[dict[Any, Any]]) -> Curve:
    first, last = rows[0]["level"], rows[-1]["level"]
    if isinstance(first, str):
        points = [Point((n + 0.5) / len(rows), row["level"], Rate.from_row(row)) for n, row in enumerate(rows)]
        return Curve(effect, points, ordered=False)

    def place(level: float) -> float:
        return float(min(max((level - first) / (last - first), 0), 1))

    points = [Point(place(row["level"]), f"{round(row['level'], 3):g}", Rate.from_row(row)) for row in rows]
    return Curve(effect, points, True, place(effect.threshold.level) if effect.threshold else None)
