"""Intervals for a rate. Of scipy only `special` is used: `stats` takes a second to load."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

Array = NDArray[Any]
ALPHA = 0.05


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def exact_interval(successes: ArrayLike, trials: ArrayLike) -> tuple[Array, Array]:
    """Blaker's 95% interval: as sure as Clopper-Pearson's, and inside it. The counts may be fractional."""
    # As complex numbers, pairs are quick to sort. Large tables repeat a few of them.
    pairs, rows = np.unique(np.round(np.atleast_1d(successes) + 1j * np.asarray(trials), 6), return_inverse=True)
    k, n = pairs.real, pairs.imag
    return _lower_bound(k, n)[rows], 1 - _lower_bound(n - k, n)[rows]


def _lower_bound(k: Array, n: Array) -> Array:
    def at_least(count: Array, rate: Array) -> Array:
        chance: Array = np.where(count <= 0, 1.0, special.betainc(count, n - count + 1, rate))
        return chance

    start = special.betaincinv(k, n - k + 1, ALPHA / 2)
    # The far tail holds the counts below `edge`: as many as are no likelier than the near tail.
    edge = np.floor(bisect(lambda count: 1 - at_least(count, start) > ALPHA / 2, 0 * k, k))

    def accepted(rate: Array) -> Array:
        near = at_least(k, rate)
        return np.asarray((near + 1 - at_least(edge, rate) >= ALPHA) | (1 - at_least(edge + 1, rate) <= near))

    return np.where(k > 0, bisect(accepted, start, k / n), 0.0)


def scenario_interval(rates: Array, weights: Array, trials: float) -> tuple[float, float]:
    """For new scenarios like those with these rates, by Korn and Graubard's effective number of trials.

    One made-up scenario that always passes and one that always fails keep a few alike from looking certain.
    """
    estimate = float(np.average(rates, weights=weights))
    padded, shares = np.append(rates, [0, 1]), np.append(weights / weights.mean(), [1, 1])
    shares, count = shares / shares.sum(), len(padded)
    centre = shares @ padded
    variance = np.sum((shares * (padded - centre)) ** 2) * count / (count - 1)
    effective = min(trials, centre * (1 - centre) / variance / small_sample_factor(count - 1, ALPHA))
    low, high = exact_interval(estimate * effective, effective)
    return float(low[0]), float(high[0])


def small_sample_factor(freedom: int, alpha: float) -> float:
    """What to multiply an estimated variance by, so that a normal quantile gives Student's interval."""
    return float(special.stdtrit(freedom, alpha / 2) / special.ndtri(alpha / 2)) ** 2


def bisect(holds: Callable[[Array], Array], start: Array, end: Array) -> Array:
    """For each element, where `holds` turns true on the way from `start` to `end`."""
    for _ in range(36):
        middle = (start + end) / 2
        reached = holds(middle)
        start, end = np.where(reached, start, middle), np.where(reached, middle, end)
    return end
