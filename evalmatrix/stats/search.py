"""Spending a budget of conversations on finding where an agent fails, and then on confirming it.

Each batch depends only on the seed, the points so far and their outcomes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator
from scipy.special import bdtr, bdtrc, entr, gammaln, logsumexp

from evalmatrix.stats.intervals import ALPHA, Array
from evalmatrix.stats.regions import BINS, MOST_HABITS, STEPS, Fit, Space, fit_region, score_of

SEVERE, OUTER = 0.8, 0.3  # what is ruled out: a failure rate, where traits are in this outer share of their range
EVERYWHERE = 0.25  # a region with no outside must be shown to fail more often than this
_BATCHES, _SMALLEST_BATCH = 15, 10
_FEWEST_TO_CONFIRM = 8
_POOL = 24  # points that are drawn for each one that is chosen
_WORTH_PROBING, _WORTH_CONFIRMING, _SETTLED, _SHARP = -4.0, 1.0, 4.0, 20.0  # evidence
_LEAST_GAP = 0.15  # between the rates inside and outside
_MOST_KINDS, _MOST_REGIONS = 12, 3  # that are fitted in one batch, and for one kind of failure
_INSIDE_SHARE, _OUTSIDE_SHARE, _CONFIRMING_SHARE = 0.08, 0.12, 0.45  # of the budget

# For each kind of failure, each point's outcome: 1 if it failed that way, 0 if it did not, and NaN if that is unknown.
Failures = Mapping[str, Array]


@dataclass
class Lead:
    """A region that the search suspects, and the positions of the fresh points that test it. It may have none."""

    kind: str
    region: Array
    inside: list[int] = field(default_factory=list)
    outside: list[int] = field(default_factory=list)


class Search:
    def __init__(self, space: Space, budget: int, seed: int, points: Sequence[Sequence[int]] = ()) -> None:
        self.space, self.budget, self.seed = space, budget, seed
        self.points = np.array(points, int).reshape(-1, len(space.axes))
        self.leads: list[Lead] = []  # set with the last batch, or after it
        self._size = max(budget // _BATCHES, _SMALLEST_BATCH)
        self._inside, self._outside = max(int(budget * _INSIDE_SHARE), 8), max(int(budget * _OUTSIDE_SHARE), 10)

    def next_batch(self, failures: Failures) -> Array:
        """The points to play next, which are added to `points`. There are none once the budget is spent."""
        done, left = len(self.points), self.budget - len(self.points)
        if self.leads:
            return self.points[:0]
        rng = np.random.default_rng([self.seed, done])
        fits = list(self._fits(failures, rng))
        leads = self._leads(fits, failures)
        room = max(int(self.budget * _CONFIRMING_SHARE) - self._outside, self._inside) // self._inside
        spare = left - self._outside - self._inside * max(min(len(leads), room), 1)
        if leads and spare < self._size / 4:
            self.leads, batch = leads, self._confirming(leads, left, rng)
        else:
            # With nothing to confirm yet, the last batches are small, so that a late find can still be tested.
            count = min(self._size, spare if spare >= self._size / 4 else self._size // 2, left)
            batch = self._searching(fits, failures, count, rng)
        self.points = np.vstack([self.points, batch])
        return batch

    def _fits(self, failures: Failures, rng: Generator) -> Iterator[tuple[str, Fit]]:
        """For each kind of failure the likeliest region, then the likeliest among the points outside it, and so on."""
        common = sorted(failures, key=lambda kind: (-np.nansum(failures[kind]), kind))
        for kind in common[:_MOST_KINDS]:
            failed, known = failures[kind] == 1, ~np.isnan(failures[kind])
            found: list[Fit] = []
            if first := self._fit_beside([], failed, known, rng):
                found = self._split(first, failed, known, rng)
            while found and len(found) < _MOST_REGIONS and all(fit.evidence > _SETTLED for fit in found):
                if not (fit := self._fit_beside(found, failed, known, rng)):
                    break
                found.append(fit)
            if len(found) > 1 and found[1].evidence > _WORTH_CONFIRMING:  # its failures had blurred the first
                found[0] = self._fit_beside(found[1:2], failed, known, rng) or found[0]
            yield from ((kind, fit) for fit in found)

    def _split(self, fit: Fit, failed: Array, known: Array, rng: Generator) -> list[Fit]:
        """The region, or two that explain more: one that spans two weaknesses also holds many passes."""
        if fit.evidence <= _WORTH_PROBING or fit.inside > 0.75:
            return [fit]
        held = known & self._within([fit], self.points)
        core = self._fit_beside([], failed, held, rng)
        second = core and self._fit_beside([core], failed, known, rng)
        first = second and self._fit_beside([second], failed, known, rng)
        if not (first and second):
            return [fit]
        options = [[fit], [first, second]]
        return max(options, key=lambda fits: score_of(self.space, fits, self.points[known], failed[known]))

    def _fit_beside(self, others: list[Fit], failed: Array, known: Array, rng: Generator) -> Fit | None:
        rest = known & ~self._within(others, self.points)
        return fit_region(self.space, self.points[rest], failed[rest], rng) if failed[rest].sum() > 1 else None

    def _within(self, fits: list[Fit], points: Array) -> Array:
        regions = np.array([fit.region for fit in fits], bool).reshape(-1, len(self.space.whole))
        return np.asarray(self.space.holds(regions, points).any(axis=0))

    def _leads(self, fits: list[tuple[str, Fit]], failures: Failures) -> list[Lead]:
        """The strongest first. A wider region around one that is listed adds nothing."""
        leads: list[Lead] = []
        for kind, fit in sorted(fits, key=lambda each: -each[1].evidence):
            earlier = [lead.region for lead in leads if lead.kind == kind]
            stands_out = fit.inside - fit.outside >= _LEAST_GAP and not fit.region.all()
            is_new = not any(self._mostly_within(region, fit.region) for region in earlier)
            if stands_out and is_new and fit.evidence > (_SETTLED if earlier else _WORTH_CONFIRMING):
                leads.append(Lead(kind, fit.region))
        for kind in sorted(failures.keys() - {lead.kind for lead in leads}):
            if (failures[kind] == 1).sum() > (failures[kind] == 0).sum():
                leads.insert(0, Lead(kind, self.space.whole))
        return leads

    def _mostly_within(self, region: Array, other: Array) -> bool:
        return bool(np.prod([(region & other)[span].sum() / region[span].sum() for span in self.space.spans]) > 0.7)

    def _searching(self, fits: list[tuple[str, Fit]], failures: Failures, count: int, rng: Generator) -> Array:
        """Up to 30% tries new failures again, up to 60% probes the suspected regions, and the rest scouts."""
        settled = [(kind, fit) for kind, fit in fits if fit.evidence > _SETTLED]
        unexplained = np.zeros(len(self.points), bool)
        for kind, outcomes in failures.items():
            unexplained |= (outcomes == 1) & ~self._within([fit for k, fit in settled if k == kind], self.points)
        unexplained &= self.space.habit_counts(self.points) <= MOST_HABITS  # more are only for a region that needs them
        recent = self.points[-self._size :][unexplained[-self._size :]]
        parts = [self._near(np.tile(rng.permutation(recent), (2, 1))[: int(0.3 * count)], rng)]
        if probed := [fit for _, fit in fits if fit.evidence > _WORTH_PROBING and fit.inside > fit.outside]:
            shares = np.array([self._share_of(fit) for fit in probed])
            turns = rng.multinomial(int(min(shares.sum(), 0.6) * count), shares / shares.sum())
            parts += [self._probes(fit, turn, rng) for fit, turn in zip(probed, turns, strict=True) if turn]
        scouts = self._scouts([fit for _, fit in settled], count - sum(map(len, parts)), rng)
        return np.vstack([*parts, scouts])

    def _share_of(self, fit: Fit) -> float:
        """Of a batch. Once the sampled regions agree, there is more to gain from looking elsewhere."""
        if fit.evidence <= _WORTH_CONFIRMING:
            return 0.2
        narrowed = np.array([~fit.sample[:, span].all(axis=1) for span in self.space.spans]).mean(axis=1)
        doubt = np.minimum(narrowed, 1 - narrowed).sum()  # about which axes matter
        return 0.2 if fit.evidence > _SHARP and doubt < 0.5 else 0.5

    def _near(self, points: Array, rng: Generator) -> Array:
        """The same cells and choices, with each range moved a little."""
        moved = np.clip(points + rng.integers(-STEPS // BINS, STEPS // BINS + 1, points.shape), 0, STEPS - 1)
        return np.where(self.space.ordered, moved, points)

    def _probes(self, fit: Fit, count: int, rng: Generator) -> Array:
        """Points about which the sampled regions disagree most, and failing that, points inside them."""
        regions = fit.sample[rng.integers(len(fit.sample), size=count * _POOL)]
        for region, axis in zip(regions, rng.choice(self.space.varied, len(regions)), strict=True):
            region[self.space.spans[axis]] = True
        pool = self.space.draw(rng, regions)
        held = self.space.holds(fit.sample, pool).mean(axis=0)
        worth = (entr(held) + entr(1 - held) + 0.1 * held).reshape(count, _POOL)
        probes = np.asarray(pool.reshape(count, _POOL, -1)[np.arange(count), worth.argmax(axis=1)])
        # Those lie at the edges. Evenly drawn ones show a condition that every sampled region lacks.
        probes[1::3] = self.space.draw(rng, fit.region, count)[1::3]
        return probes

    def _scouts(self, settled: list[Fit], count: int, rng: Generator) -> Array:
        """Points that bring together pairs of zones that have seldom met, in their scenario or in any."""
        pool = self.space.draw(rng, self.space.whole, count * _POOL)
        # Half of the levels are pushed towards the ends, where agents break most.
        ends = (STEPS * np.sin(np.pi / 2 * (pool + 0.5) / STEPS) ** 2).astype(int)
        pool = np.where(self.space.ordered & (rng.random(pool.shape) < 0.5), ends, pool)
        zones, weights = _zones(self.space, pool)
        is_known = self._within(settled, pool)
        seen = _zones(self.space, self.points)[0]
        met: dict[int | None, Array] = {None: seen.T @ seen}
        for scenario in np.unique(pool[:, 0]):
            own = seen[self.points[:, 0] == scenario]
            met[scenario] = own.T @ own
        chosen = []
        for rows in np.arange(len(pool)).reshape(count, _POOL):
            novelty = {key: np.outer(weights, weights) / (1 + met[key]) ** 2 for key in {None, *pool[rows, 0]}}
            worth = [zones[row] @ (novelty[None] + novelty[pool[row, 0]]) @ zones[row] for row in rows]
            chosen.append(best := rows[np.argmax(np.where(is_known[rows], 0, worth))])
            for key in (None, pool[best, 0]):
                met[key] += np.outer(zones[best], zones[best])
        return np.asarray(pool[np.array(chosen, int)])

    def _confirming(self, leads: list[Lead], left: int, rng: Generator) -> Array:
        """Evenly drawn points inside and outside as many leads as there is room for. Those outside are shared."""
        if left < _FEWEST_TO_CONFIRM:
            return self.points[:0]
        outside = min(self._outside, left // 2)
        tested = leads[: max(round((left - outside) / self._inside + 0.25), 1)]
        stream = self.space.draw(rng, self.space.whole, 20 * outside)
        beyond = [np.flatnonzero(~self.space.holds(lead.region, stream)) for lead in tested]
        # Each lead takes the first points of the stream that are outside it, which keeps its own sample even.
        for most in range(outside, 0, -1):
            if len(used := np.unique(np.concatenate([rows[:most] for rows in beyond]))) <= outside:
                break
        parts, start = [stream[used]], len(self.points)
        insides = np.array_split(np.arange(start + len(used), start + left), len(tested))
        for lead, rows, inside in zip(tested, beyond, insides, strict=True):
            lead.inside, lead.outside = inside.tolist(), (start + np.searchsorted(used, rows[:most])).tolist()
            parts.append(self.space.draw(rng, lead.region, len(inside)))
        return np.vstack(parts)


def _zones(space: Space, points: Array) -> tuple[Array, Array]:
    """A flag for each third of a range and each value of a choice, and how much it is worth to visit each."""
    flags, weights = [np.ones((len(points), 1), bool)], [1.0]
    for index in (index for index in space.varied if index):
        axis, column = space.axes[index], points[:, index, None]
        if axis.ordered:
            low, high = column < OUTER * STEPS, column >= (1 - OUTER) * STEPS
            flags += [low, ~low & ~high, high]
            weights += [1, 0.4, 1]
        else:
            flags.append(column == np.arange(axis.bins))
            weights += [0.5 * min(axis.weights) / weight for weight in axis.weights]
    return np.hstack(flags).astype(float), np.array(weights)


def is_confirmed(inside: tuple[int, int], outside: tuple[int, int] | None, tests: int) -> bool:
    """Given failures and verdicts, by Fisher's one-sided test. All of the `tests` share one 5% chance of error."""
    failures, count = inside
    if not failures:
        return False
    if outside is None:
        return bool(bdtrc(failures - 1, count, EVERYWHERE) <= ALPHA / tests)
    total = failures + outside[0]
    splits = np.arange(max(0, total - outside[1]), min(total, count) + 1)
    ways = -sum(gammaln(n + 1) for n in (splits, count - splits, total - splits, outside[1] - total + splits))
    return bool(np.exp(logsumexp(np.asarray(ways)[splits >= failures]) - logsumexp(ways)) <= ALPHA / tests)


def ruled_out(space: Space, points: Array, failed: Array) -> dict[int, float]:
    """By the number of conditions, the share of regions within one scenario that are shown to fail less than `SEVERE`.

    A condition is an outer part of a range or one value of a choice. The regions are a fixed sample.
    """
    rng, draws = np.random.default_rng(0), 400
    axes = [index for index in space.varied if index >= space.cells.shape[1]]
    outer, shares = np.arange(BINS) < OUTER * BINS, {}
    for size in range(1, min(len(axes), 3) + 1):
        regions = np.tile(space.whole, (draws, 1))
        for region in regions:
            for index in (0, *rng.choice(axes, size, replace=False)):
                axis = space.axes[index]
                one = np.arange(axis.bins) == rng.integers(axis.bins)
                region[space.spans[index]] = outer[:: rng.choice([1, -1])] if axis.ordered else one
        held = space.holds(regions, points)
        shares[size] = float((bdtr((held & failed).sum(axis=1), held.sum(axis=1), SEVERE) <= ALPHA).mean())
    return shares
