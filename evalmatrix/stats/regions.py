"""Regions of a space of users, and which of them best explain where failures fell.

Each axis is divided into bins. A region is a row of flags, one for each bin of each axis, and holds the points whose
bins are all flagged. The model has one failure rate inside a region and another outside it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator
from scipy.special import betaln, comb, gammaln

from evalmatrix.stats.intervals import Array

STEPS, BINS = 1000, 20  # a point's place on a range is one of the steps, and a region ends at the edge of a bin
_CHAINS, _SWEEPS = 32, 6
_LOST = 8.0  # a chain whose log probability is this far below the best starts again from a better one
_INSIDE, _OUTSIDE = (5.0, 1.5), (0.5, 3.0)  # Beta priors of the two failure rates
_EXPECTED_CONDITIONS = 2.2
MOST_HABITS = 2  # of one user: each may cost a turn, and with more a correct agent runs out of turns


@dataclass(frozen=True)
class Axis:
    """A range or, if it has `weights`, a choice between values that are drawn that often."""

    weights: tuple[float, ...] = ()
    on: int | None = None  # for a habit, which of its two values turns it on

    @property
    def ordered(self) -> bool:
        return not self.weights

    @property
    def bins(self) -> int:
        return len(self.weights) or BINS


class Space:
    """A point has a whole number for each axis. Its first few are one of the `cells`, and the very first a scenario."""

    def __init__(self, cells: Sequence[Sequence[int]], axes: Sequence[Axis]) -> None:
        self.cells = np.array(cells)
        self.axes = [*(Axis((1.0,) * count) for count in self.cells.max(axis=0) + 1), *axes]
        self.ordered = np.array([axis.ordered for axis in self.axes])
        self.varied = [index for index, axis in enumerate(self.axes) if axis.bins > 1]
        ends = np.cumsum([axis.bins for axis in self.axes])
        self.spans = [slice(end - axis.bins, end) for end, axis in zip(ends, self.axes, strict=True)]
        self._starts = np.array([span.start for span in self.spans])
        self._cell_weights = 1 / np.bincount(self.cells[:, 0])[self.cells[:, 0]]  # so that scenarios weigh the same
        self.whole = np.ones(ends[-1], bool)
        self._habits = np.array([index for index, axis in enumerate(self.axes) if axis.on is not None], int)
        self._on = np.array([axis.on for axis in self.axes if axis.on is not None], int)

    def bins_of(self, points: Array) -> Array:
        """Each point's place among a region's flags, on each axis."""
        return np.asarray(np.where(self.ordered, points * BINS // STEPS, points) + self._starts)

    def holds(self, regions: Array, points: Array) -> Array:
        """Whether each point is in the region, or a row of that for each of several."""
        return np.asarray(regions[..., self.bins_of(points)].all(axis=-1))

    def conditions(self, region: Array) -> list[int]:
        """The axes that the region narrows."""
        return [index for index in self.varied if not region[self.spans[index]].all()]

    def habit_counts(self, points: Array) -> Array:
        return np.asarray((points[:, self._habits] == self._on).sum(axis=1))

    def draw(self, rng: Generator, regions: Array, count: int | None = None) -> Array:
        """An evenly drawn point from each region, or `count` of them from one."""
        regions = regions if count is None else np.tile(regions, (count, 1))
        width = self.cells.shape[1]
        fitting = np.asarray(regions[:, self.cells + self._starts[:width]].all(axis=2))
        fitting[~fitting.any(axis=1)] = True
        columns = list(self.cells[choose(rng, fitting * self._cell_weights)].T)
        for axis, span in zip(self.axes[width:], self.spans[width:], strict=True):
            bins = choose(rng, regions[:, span] * np.array(axis.weights or 1.0))
            within = STEPS // BINS
            columns.append(bins * within + rng.integers(within, size=len(bins)) if axis.ordered else bins)
        points = np.column_stack(columns)
        if len(self._habits):
            points[:, self._habits] = np.where(self._draw_habits(rng, regions), self._on, 1 - self._on)
        return points

    def _draw_habits(self, rng: Generator, regions: Array) -> Array:
        """Which habits are on: those that the region requires, and others up to `MOST_HABITS` in all.

        The chances are those of drawing again until few enough are on, so a region is a fair part of the whole.
        """
        starts = self._starts[self._habits]
        required = ~regions[:, starts + 1 - self._on]
        free = regions[:, starts + self._on] & ~required
        weights, on = self.axes[self._habits[0]].weights, self._on[0]  # every habit is as common as the first
        extra = np.arange(MOST_HABITS + 1)
        room = np.maximum(MOST_HABITS - required.sum(axis=1, keepdims=True), 0)
        chances = comb(free.sum(axis=1, keepdims=True), extra) * (weights[on] / weights[1 - on]) ** extra
        counts = choose(rng, chances * (extra <= room))
        ranks = np.where(free, rng.random(free.shape), 1).argsort(axis=1).argsort(axis=1)
        return np.asarray(required | (ranks < counts[:, None]))


def choose(rng: Generator, weights: Array) -> Array:
    """A column for each row, drawn by its weight."""
    totals = weights.cumsum(axis=1)
    return np.asarray((totals <= rng.random((len(totals), 1)) * totals[:, -1:]).sum(axis=1))


@dataclass
class Fit:
    """The likeliest region, and a sample of those that the data allow."""

    region: Array
    evidence: float  # the log of its odds against one rate everywhere
    prior: float  # the log of its chance before any outcome
    inside: float  # failure rates, which the search's choice of points has biased
    outside: float
    sample: Array


def fit_region(space: Space, points: Array, failed: Array, rng: Generator) -> Fit:
    """Samples regions one axis at a time, in chains that each start around a failure. There must be one."""
    chains = _Chains(space, points, failed, rng)
    for sweep in range(_SWEEPS):
        chains.sweep()
        if sweep >= _SWEEPS // 2 - 1:
            chains.restart_lost()
    sample = chains.regions.copy()
    for _ in range(2):
        chains.sweep(greedy=True)
    best = int(np.argmax(chains.scores))
    region = chains.regions[best]
    held = space.holds(region, points)
    inside, outside = ((failed[side].sum() + 0.5) / (side.sum() + 1) for side in (held, ~held))
    evidence = chains.scores[best] - _marginal(_OUTSIDE, failed.sum(), len(failed))
    return Fit(region, float(evidence), float(chains.priors[best].sum()), float(inside), float(outside), sample)


def score_of(space: Space, fits: Sequence[Fit], points: Array, failed: Array) -> float:
    """The log probability of the outcomes with these regions, for comparing one explanation with another."""
    rest, score = np.ones(len(points), bool), 0.0
    for fit in fits:
        held = rest & space.holds(fit.region, points)
        score += fit.prior + _marginal(_INSIDE, failed[held].sum(), held.sum())
        rest &= ~held
    return score + _marginal(_OUTSIDE, failed[rest].sum(), rest.sum())


def _marginal(prior: tuple[float, float], failures: int, count: int) -> float:
    return float(betaln(prior[0] + failures, prior[1] + count - failures) - betaln(*prior))


class _Chains:
    def __init__(self, space: Space, points: Array, failed: Array, rng: Generator) -> None:
        self._space, self._rng = space, rng
        self._bins, self._count, self._failures = space.bins_of(points), len(points), int(failed.sum())
        self._tallies = {}  # by axis: for each point, a flag for its bin and then one for its bin if it failed
        for index in space.varied:
            span = space.spans[index]
            own = self._bins[:, index, None] == np.arange(span.start, span.stop)
            self._tallies[index] = np.hstack([own, own & failed[:, None]]).astype(np.float32)
        share = min(_EXPECTED_CONDITIONS / len(space.varied), 0.4)
        self._free, self._narrowed = np.log(1 - share), np.log(share)
        self.regions = self._around(self._bins[rng.choice(np.flatnonzero(failed), _CHAINS)])
        self._misses = (~self.regions[:, self._bins]).sum(axis=2)  # on how many axes each point is outside
        self.priors = np.zeros((_CHAINS, len(space.axes)))
        self.scores = np.zeros(_CHAINS)

    def _around(self, seeds: Array) -> Array:
        regions = np.tile(self._space.whole, (len(seeds), 1))
        for index in self._space.varied:
            span, reach = self._space.spans[index], BINS // 4 if self._space.ordered[index] else 0
            near = abs(np.arange(span.start, span.stop) - seeds[:, index, None]) <= reach
            regions[:, span] = near | (self._rng.random((len(seeds), 1)) < 0.5)
        return regions

    def sweep(self, *, greedy: bool = False) -> None:
        for index in self._rng.permutation(self._space.varied):
            self._step(int(index), greedy)

    def restart_lost(self) -> None:
        lost = self.scores < self.scores.max() - _LOST
        sources = self._rng.choice(np.flatnonzero(~lost), lost.sum())
        for state in (self.regions, self._misses, self.priors, self.scores):
            state[lost] = state[sources]

    def _step(self, index: int, greedy: bool) -> None:
        """Draws each chain's condition on one axis, given its others."""
        span, own_bins, chains = self._space.spans[index], self._bins[:, index], np.arange(_CHAINS)
        self._misses -= ~self.regions[:, own_bins]
        # Indexed by points or failures, then chain, then bin.
        tallies = np.stack(np.hsplit((self._misses == 0).astype(np.float32) @ self._tallies[index], 2))
        current = self.regions[:, span]
        if self._space.ordered[index]:
            counts, priors = tallies @ _RANGES.T, np.tile(self._narrowed + _RANGE_PRIORS, (_CHAINS, 1))
            priors[:, 0] = self._free
        else:
            counts, priors = self._subsets(tallies, current)
        scores = self._likelihood(*counts.astype(int)) + priors
        picked = scores.argmax(axis=1) if greedy else choose(self._rng, np.exp(scores - scores.max(axis=1)[:, None]))
        self.regions[:, span] = _RANGES[picked] if self._space.ordered[index] else _subset(current, picked)
        self._misses += ~self.regions[:, own_bins]
        self.priors[:, index] = 0
        self.scores = scores[chains, picked] + self.priors.sum(axis=1)
        self.priors[:, index] = priors[chains, picked]

    def _subsets(self, tallies: Array, current: Array) -> tuple[Array, Array]:
        """The counts and priors of all values, the current ones, each one alone, and the current with one changed."""
        values, signs = current.shape[1], np.where(current, -1, 1)

        def options(each: Array) -> Array:
            now = (each * current).sum(axis=-1, keepdims=True)
            return np.concatenate([each.sum(axis=-1, keepdims=True), now, each, now + signs * each], axis=-1)

        sizes = np.arange(1, values)
        ways = gammaln(values + 1) - gammaln(sizes + 1) - gammaln(values - sizes + 1)
        by_size = [-np.inf, *(self._narrowed - np.log(sizes * (1 / sizes).sum()) - ways), self._free]
        return options(tallies), np.array(by_size)[options(np.ones(current.shape, int))]

    def _likelihood(self, count: Array, failures: Array) -> Array:
        total = np.zeros(count.shape)
        rest = self._count - count, self._failures - failures
        for (failing, passing, both), (n, k) in zip(self._gammas, ((count, failures), rest), strict=True):
            total += failing[k] + passing[n - k] - both[n]
        # A region is where the agent does worse, never where it does better.
        return np.asarray(total - 20.0 * (failures * rest[0] < rest[1] * count))

    @cached_property
    def _gammas(self) -> list[list[Array]]:
        """The terms of `_marginal` for every count, since looking them up is many times faster."""
        counts = np.arange(self._count + 1)
        return [[gammaln(counts + x) - gammaln(x) for x in (a, b, a + b)] for a, b in (_INSIDE, _OUTSIDE)]


def _subset(current: Array, picked: Array) -> Array:
    """The flags of the options that `_subsets` lists."""
    values, option = current.shape[1], picked[:, None] - 2
    named = np.arange(values) == option % values
    return np.select([option == -2, option == -1, option < values], [True, current, named], current ^ named)


def _ranges() -> tuple[Array, Array]:
    """The flags of every run of bins, the whole first, and the log of each one's share of the prior."""
    ends = np.array([(0, BINS), *((a, b) for a in range(BINS) for b in range(a + 1, BINS + 1) if b - a < BINS)])
    low, high = ends.T
    one_sided = (low == 0) | (high == BINS)
    weights = np.where(one_sided, 0.85 / one_sided.sum(), 0.15 / (~one_sided).sum())
    # A few lucky passes at an edge must not pass for a condition.
    weights *= np.where(high - low > 0.8 * BINS, 0.05, 1) * np.where(~one_sided & (high - low > BINS / 2), 0.2, 1)
    bins = np.arange(BINS)
    return ((low[:, None] <= bins) & (bins < high[:, None])).astype(np.float32), np.log(weights / weights[1:].sum())


_RANGES, _RANGE_PRIORS = _ranges()
