"""Pairs of swept traits that matter together: the agent does worse with both than with either alone."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from evalmatrix.stats.effects import PAIRS_ALPHA, Design
from evalmatrix.stats.intervals import Array
from evalmatrix.stats.paired import adjusted_p
from evalmatrix.stats.rates import pooled

_MOST_BANDS = 6
_LEAST_Z = 2.0  # a smaller difference could never pass the exact test, which is slow


@dataclass
class Interaction:
    """Pass rates with both conditions, with only the first or the second, and with neither."""

    agent: str
    where: dict[str, dict[str, Any]]  # for each of the two traits: `below`, `above` or `values`
    scenarios: list[str]  # where it is shown and these rates hold; none if that is all of them together
    both: float
    only_first: float
    only_second: float
    neither: float


def interactions(cells: pd.DataFrame, design: Design) -> list[Interaction]:
    traits = [name for name in design.levels if design.levels[name].nunique() > 1]
    pairs, agents = list(combinations(traits, 2)), cells.groupby("agent", sort=False)
    found = []
    for agent, own in agents if pairs else ():
        units = _Units(own, design)
        sides = {name: _Sides(design.levels[name], units.persona) for name in traits}
        for first, second in pairs:
            found += _pair(str(agent), units, sides[first], sides[second], PAIRS_ALPHA / len(pairs) / agents.ngroups)
    return found


class _Units:
    """The pass rate at each combination of levels, in each scenario and last in all together."""

    def __init__(self, cells: pd.DataFrame, design: Design) -> None:
        persona = design.levels.index.get_indexer(pd.Index(cells["persona"]))
        scenario, self.scenarios = pd.factorize(cells["scenario"])
        passed, verdicts = cells["passed"].to_numpy(), (cells["passed"] + cells["failed"]).to_numpy()
        stratum = design.bases[persona] * len(self.scenarios) + scenario

        def levelled(group: Array) -> Array:
            # A gap in a hard scenario, or for a hard persona, must not flatter the levels at which it falls.
            own, common = (pooled(passed, verdicts, key, key.max() + 1)[0][key] for key in (stratum, group))
            return np.asarray(passed - verdicts * np.nan_to_num(own - common))

        group = np.concatenate([scenario, np.full(len(cells), len(self.scenarios))])
        key = group * (design.points.max() + 1) + np.tile(design.points[persona], 2)
        _, first, unit = np.unique(key, return_index=True, return_inverse=True)
        passes = np.concatenate([levelled(scenario), levelled(0 * scenario)])
        rates, trials = pooled(passes, np.tile(verdicts, 2), unit, len(first))
        known = trials > 0
        self.group, self.persona, self.rates = group[first][known], np.tile(persona, 2)[first][known], rates[known]
        # Sampled personas differ in their other traits too, so each is one trial however often it played.
        self.trials = np.ones(known.sum()) if design.sampled else trials[known]


class _Sides:
    """The ways to split a trait's levels in two. The sides of a split are neighbours: 0 and 1, 2 and 3, and so on."""

    def __init__(self, levels: "pd.Series[Any]", persona: Array) -> None:
        self.name, self._ordered = str(levels.name), levels.dtype.kind == "f"
        codes, names = pd.factorize(levels.to_numpy(), sort=True)
        self._levels = np.asarray(names)
        self.count = min(len(names), _MOST_BANDS) if self._ordered else len(names)
        self._bands = np.arange(len(names)) * self.count // len(names)
        self.band = np.where(codes < 0, -1, self._bands[codes])[persona]
        every = np.arange(self.count)
        splits = [every <= b for b in every[:-1]] if self._ordered or self.count == 2 else [every == b for b in every]
        self.flags = np.array([side for split in splits for side in (split, ~split)], float)

    def condition(self, side: int) -> dict[str, Any]:
        held = self.flags[side][self._bands] > 0
        if not self._ordered:
            return {"values": self._levels[held].tolist()}
        edge = int(np.flatnonzero(held != held[0])[0])
        return {"below" if held[0] else "above": round(float(self._levels[edge - 1 : edge + 1].mean()), 4)}


def _pair(agent: str, units: _Units, first: _Sides, second: _Sides, alpha: float) -> list[Interaction]:
    """The corner that is shown best to be worse than both of its neighbours, and the opposite one if it is too."""
    rates, trials = _corners(units, first, second)
    flips = [np.arange(len(sides.flags)) ^ 1 for sides in (first, second)]
    beside = [(rates.take(flip, axis), trials.take(flip, axis)) for axis, flip in enumerate(flips, 1)]
    (only_second, _), (only_first, _) = beside
    neither, enough = only_second.take(flips[1], 2), trials.take(flips[0], 1).take(flips[1], 2) > 0
    # Two effects that merely add up are each told on their own.
    shown = enough & (rates < only_first + only_second - neither - 0.1)
    for other, count in beside:
        common = (rates * trials + other * count) / np.maximum(trials + count, 1)
        shown &= (other - rates) * np.sqrt(trials * count) > _LEAST_Z * np.sqrt(
            common * (1 - common) * (trials + count)
        )
    if not shown.any():
        return []
    others = (np.ravel([beside[0][0], beside[1][0]]), np.ravel([beside[0][1], beside[1][1]]))
    p = adjusted_p(others, (np.tile(rates.ravel(), 2), np.tile(trials.ravel(), 2))).reshape(2, *rates.shape).max(axis=0)
    shown &= p <= alpha
    if not shown.any():
        return []
    gap = np.minimum(only_first, only_second) - rates
    weight = sum(trials * count / np.maximum(trials + count, 1) for _, count in beside)
    group, a, b = np.unravel_index(np.argmax(np.where(shown, gap**2 * weight, -1)), shown.shape)
    found = []
    for i, j in ((int(a), int(b)), (int(a) ^ 1, int(b) ^ 1)):
        if shown[group, i, j]:
            overall = group == len(units.scenarios) or shown[:, i, j].all()
            groups = np.array([len(units.scenarios)]) if overall else np.flatnonzero(shown[:-1, i, j])
            figures = [round(float(each[groups, i, j].mean()), 6) for each in (rates, only_first, only_second, neither)]
            where = {first.name: first.condition(i), second.name: second.condition(j)}
            scenarios = [] if overall else units.scenarios[groups].tolist()
            found.append(Interaction(agent, where, scenarios, *figures))
    return found


def _corners(units: _Units, first: _Sides, second: _Sides) -> tuple[Array, Array]:
    """Pass rates and trials, indexed by group, a side of the first trait and a side of the second."""
    has_both = (first.band >= 0) & (second.band >= 0)
    shape = len(units.scenarios) + 1, first.count, second.count
    place = ((units.group * first.count + first.band) * second.count + second.band)[has_both]
    count, total, noise = (
        first.flags @ np.bincount(place, values[has_both], int(np.prod(shape))).reshape(shape) @ second.flags.T
        for values in (np.ones(len(has_both)), units.rates, 1 / units.trials)
    )
    return np.clip(total / np.maximum(count, 1), 0, 1), count**2 / np.maximum(noise, 1e-12)
