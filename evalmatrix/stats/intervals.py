"""Intervals for a rate and for a paired difference. Of scipy only `special` is used: `stats` takes a second to load."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

Array = NDArray[Any]
ALPHA = 0.05
POWER = 0.8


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
    edge = np.floor(_bisect(lambda count: 1 - at_least(count, start) > ALPHA / 2, 0 * k, k))

    def accepted(rate: Array) -> Array:
        near = at_least(k, rate)
        return np.asarray((near + 1 - at_least(edge, rate) >= ALPHA) | (1 - at_least(edge + 1, rate) <= near))

    return np.where(k > 0, _bisect(accepted, start, k / n), 0.0)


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


@dataclass(frozen=True)
class Pairing:
    """The mean change in pass rate over cells, as the table of matched pairs that has the same mean and variance."""

    change: float
    pairs: float
    discordant: float  # the share of pairs in which one side passes and the other fails

    @classmethod
    def of(cls, base: tuple[Array, Array], new: tuple[Array, Array]) -> "Pairing":
        """Each side gives every cell's passes and its number of verdicts, which is at least 1."""
        (k0, n0), (k1, n1) = base, new
        changes = k1 / n1 - k0 / n0
        change, cells, scale = float(changes.mean()), len(changes), 1 / n0 + 1 / n1
        squares0, squares1, spread = k0 * (1 - k0 / n0), k1 * (1 - k1 / n1), (changes - change) ** 2
        # With unequal attempts the pooled variance is right when nothing changed, and the separate one otherwise.
        pooled = (scale * (squares0 + squares1) + spread) / (n0 + n1 - 1)
        each = squares0 / np.maximum(n0 * (n0 - 1), 1) + squares1 / np.maximum(n1 * (n1 - 1), 1)
        separate = np.where((n0 > 1) & (n1 > 1), each, spread)
        variance = max(pooled.sum(), separate.sum()) / cells**2
        pairs = 2 * cells / float(scale.mean())
        return cls(change, pairs, float(np.clip(pairs * variance + change**2, abs(change), 1)))

    def widened(self, variance: float, fewest_pairs: float) -> "Pairing":
        """With as few pairs as it takes to have this variance."""
        own = self.discordant - self.change**2
        pairs = own / variance if variance > 0 and own > 0 else 0
        return replace(self, pairs=min(self.pairs, max(pairs, fewest_pairs)))

    def interval(self, alpha: float = ALPHA) -> Interval:
        """Tango's score interval, which keeps its width when every conversation passes or every one fails."""
        losses, z = (self.discordant - self.change) / 2, special.ndtri(alpha / 2)

        def rejected(change: Array) -> Array:
            slope = (2 - self.change) * change - self.discordant
            fitted_losses = (np.sqrt(np.maximum(slope**2 + 8 * losses * change * (1 - change), 0)) - slope) / 4
            variance = (2 * fitted_losses + change * (1 - change)) / self.pairs
            return np.asarray((self.change - change) ** 2 > z**2 * variance)

        low, high = _bisect(rejected, np.full(2, self.change), np.array([-1.0, 1.0]))
        return Interval(self.change, float(low), float(high))

    def detectable_drop(self, base_rate: float, alpha: float = ALPHA) -> float | None:
        """The smallest drop that this many pairs show four times in five; None if even a collapse would not show."""
        higher = base_rate + max(self.change, 0)
        if base_rate <= 0:
            return None
        # The discordance that is left when the change is taken out.
        noise = (self.discordant - abs(self.change)) / max(1 - abs(self.change) / higher, 1e-9)
        noise = min(noise, 2 * base_rate * (1 - base_rate))
        drops = np.linspace(0, base_rate, 2001)[1:]
        discordant = noise + drops * (1 - noise / base_rate)
        needed = -special.ndtri(alpha / 2) * np.sqrt(discordant)
        needed += special.ndtri(POWER) * np.sqrt(np.maximum(discordant - drops**2, 0))
        shown = drops[drops * np.sqrt(self.pairs) >= needed]
        return float(shown[0]) if len(shown) else None


def _bisect(holds: Callable[[Array], Array], start: Array, end: Array) -> Array:
    """For each element, where `holds` turns true on the way from `start` to `end`."""
    for _ in range(36):
        middle = (start + end) / 2
        reached = holds(middle)
        start, end = np.where(reached, start, middle), np.where(reached, middle, end)
    return end
