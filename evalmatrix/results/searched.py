"""What `explore` searches and what it counts as a failure, between the experiment's names and the search's numbers."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple, Self

import numpy as np

from evalmatrix.spec.criterion import GOAL
from evalmatrix.spec.dimensions import Dimension, Level
from evalmatrix.spec.matrix import case_id
from evalmatrix.spec.persona import OFF, ON
from evalmatrix.stats.intervals import Array
from evalmatrix.stats.regions import BINS, STEPS, Axis, Space

CELL_AXES = ("scenario", "base_persona", "agent")
CRASH = "(the agent crashed or hung)"  # searched for like a broken criterion
_HABIT_SHARE = 0.2  # before the limit on how many one user has


class Ending(NamedTuple):
    """What the search needs of a finished conversation."""

    verdict: str
    fault: str | None
    rules_broken: Sequence[str]


def failures_of(endings: Sequence[Ending | None]) -> dict[str, Array]:
    """Each broken criterion, the goal and `CRASH`, with an outcome for each conversation as the search takes them."""
    decided = np.array([0.0 if ending and ending.verdict != "unknown" else np.nan for ending in endings])
    finished = np.array([0.0 if ending else np.nan for ending in endings])
    failures: dict[str, Array] = {}
    for index, ending in enumerate(endings):
        if ending and ending.verdict == "fail":
            for kind in ending.rules_broken or [GOAL]:
                failures.setdefault(kind, decided.copy())[index] = 1
        elif ending and ending.verdict == "unknown" and ending.fault == "agent":
            failures.setdefault(CRASH, finished.copy())[index] = 1
    return failures


class Searched:
    """The search's axes by name: those of `CELL_AXES`, and then the users' dimensions."""

    def __init__(self, cells: Sequence[Sequence[str]], dimensions: Sequence[Dimension]) -> None:
        self._cells, self.dimensions = [list(cell) for cell in cells], list(dimensions)
        names = [{name: n for n, name in enumerate(dict.fromkeys(column))} for column in zip(*cells, strict=True)]
        self.axes = [Dimension(axis, "field", tuple(own)) for axis, own in zip(CELL_AXES, names, strict=True)]
        self.axes += dimensions
        numbered = [[own[name] for own, name in zip(names, cell, strict=True)] for cell in cells]
        self.space = Space(numbered, [_axis(dimension) for dimension in dimensions])

    def to_dict(self) -> dict[str, Any]:
        return {"cells": self._cells, "dimensions": [asdict(d) | {"values": list(d.values)} for d in self.dimensions]}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(data["cells"], [Dimension(**d | {"values": tuple(d["values"])}) for d in data["dimensions"]])

    def levels(self, point: Sequence[int]) -> dict[str, Level]:
        return {
            axis.name: axis.values[place] if axis.values else _level(axis, place / STEPS)
            for axis, place in zip(self.axes, point, strict=True)
        }

    def case_id(self, index: int, point: Sequence[int]) -> str:
        levels = self.levels(point)
        return case_id(str(levels["agent"]), persona_name(index), str(levels["scenario"]), 0, 0)

    def condition(self, region: Array, index: int) -> dict[str, Any]:
        """What the region allows on one axis: `values`, or `low` and `high`."""
        axis, bins = self.axes[index], np.flatnonzero(region[self.space.spans[index]])
        if axis.values:
            return {"values": [axis.values[place] for place in bins]}
        return {"low": _level(axis, bins[0] / BINS), "high": _level(axis, (bins[-1] + 1) / BINS)}


def persona_name(index: int) -> str:
    return f"user-{index + 1:03}"


def _level(axis: Dimension, share: float) -> float:
    return round(float(axis.low + (axis.high - axis.low) * share), 6)


def _axis(dimension: Dimension) -> Axis:
    values = dimension.values
    if dimension.kind != "habit":
        return Axis((1.0,) * len(values))
    weights = tuple(_HABIT_SHARE if value == ON else 1 - _HABIT_SHARE for value in values)
    return Axis(weights, on=values.index(ON) if values in ((OFF, ON), (ON, OFF)) else None)
