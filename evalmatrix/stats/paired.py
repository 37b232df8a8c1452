"""Whether the pass rate differs between two sides that have the same cells."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
from scipy import special

from evalmatrix.stats.intervals import ALPHA, Array, Interval, bisect
from evalmatrix.stats.rates import COUNTS, pooled

Decision = Literal["regressed", "improved", "equivalent", "inconclusive"]
POWER = 0.8
# A scenario that loses half its passes, with this small a p-value, is no regression yet but rules out a pass.
_SUSPECT_DROP, _SUSPECT_P = 0.5, 0.2


@dataclass(frozen=True)
class PairedTest:
    """The decision between two sides, and the figures that it rests on."""

    decision: Decision
    basis: Literal["overall", "scenarios", "unknown"]  # the overall change, the `fallen` scenarios, or unknown cases
    difference: Interval | None  # None if no cell has a verdict on both sides
    detectable_drop: float | None
    difference_range: tuple[float, float]  # what the unknown cases could make of the estimate
    unknown: int
    cases: int
    scenarios: pd.DataFrame
    fallen: pd.DataFrame  # the scenarios that regressed or, if none did, that may have


def pair_cells(base: pd.DataFrame, new: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """The rows that both sides have, with each side's counts as `base_passed`, `new_passed` and so on."""
    sides = [
        cells[keys + COUNTS].rename(columns={name: f"{side}_{name}" for name in COUNTS})
        for side, cells in (("base", base), ("new", new))
    ]
    return sides[0].merge(sides[1], on=keys)


def paired_test(pairs: pd.DataFrame, margin: float, alpha: float = ALPHA) -> PairedTest:
    """Half of `alpha` is the chance of a false regression overall, and half that of one in any scenario."""
    (k0, f0, c0), (k1, f1, c1) = ([pairs[f"{side}_{name}"].to_numpy() for name in COUNTS] for side in ("base", "new"))
    unknown, cases = int((c0 + c1 - k0 - f0 - k1 - f1).sum()), int((c0 + c1).sum())
    extremes = float(np.mean(k1 / c1 - (c0 - f0) / c0)), float(np.mean((c1 - f1) / c1 - k0 / c0))
    # Failures finish first and crashes have no verdict, so a regression must stand with every unknown case
    # counted in the new side's favour.
    scenarios = moves(pairs, ["agent", "scenario"] if pairs["agent"].nunique() > 1 else ["scenario"])
    scenarios["regressed"] = regressed = scenarios["p"] <= alpha / 2
    suspect = (scenarios["p"] <= _SUSPECT_P) & (scenarios["change"] <= -_SUSPECT_DROP)
    fallen = scenarios[regressed if regressed.any() else suspect]
    test = PairedTest("inconclusive", "unknown", None, None, extremes, unknown, cases, scenarios, fallen)
    known = (k0 + f0 > 0) & (k1 + f1 > 0)
    if not known.any():
        return test
    kindest = Pairing.of((k0, c0), (c1 - f1, c1)).interval(alpha)
    base = k0[known], (k0 + f0)[known]
    pairing = Pairing.of(base, (k1[known], (k1 + f1)[known]))
    change = pairing.interval(alpha) if unknown else kindest
    detectable = pairing.detectable_drop(float(np.mean(base[0] / base[1])), alpha)
    test = replace(test, basis="overall", difference=change, detectable_drop=detectable)

    if kindest.high < 0:
        return replace(test, decision="regressed")
    if regressed.any():
        return replace(test, decision="regressed", basis="scenarios")
    if unknown:
        return replace(test, basis="unknown")
    if suspect.any():
        return replace(test, basis="scenarios")
    if change.low > 0:
        return replace(test, decision="improved")
    if -margin <= change.low and change.high <= margin:
        return replace(test, decision="equivalent")
    return test


def moves(pairs: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Each group's rates over the cells with a verdict on both sides, greatest drop first.

    `p` is for a drop, with every unknown case counted against one, and is adjusted for the number of groups.
    """
    group = pairs.groupby(keys, sort=False).ngroup().to_numpy()
    table = pairs[keys].iloc[np.unique(group, return_index=True)[1]].reset_index(drop=True)
    (k0, f0, c0), (k1, f1, c1) = ([pairs[f"{side}_{name}"].to_numpy() for name in COUNTS] for side in ("base", "new"))
    known = (k0 + f0 > 0) & (k1 + f1 > 0)

    def rates(passed: Array, trials: Array) -> tuple[Array, Array]:
        return pooled(passed, trials, group, len(table))

    table["base"], table["new"] = rates(k0 * known, (k0 + f0) * known)[0], rates(k1 * known, (k1 + f1) * known)[0]
    table["change"] = (table["new"] - table["base"]).round(12)
    table["unknown"] = np.bincount(group, c0 + c1 - k0 - f0 - k1 - f1).astype(int)
    table["p"] = adjusted_p(rates(k0, c0), rates(c1 - f1, c1)) if len(table) else []
    return table.sort_values(["change", "p"], kind="stable", ignore_index=True)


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

        low, high = bisect(rejected, np.full(2, self.change), np.array([-1.0, 1.0]))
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


def adjusted_p(first: tuple[Array, Array], second: tuple[Array, Array]) -> Array:
    """Fisher's one-sided p-values that each second rate is below the first, adjusted for all of these tests.

    Each side gives rates and numbers of trials. The adjustment is the discrete form of Bonferroni's (Westfall and
    Wolfinger): it adds up each test's real chance of so small a p-value, so tests that could show nothing cost nothing.
    """
    n0, n1 = np.rint(first[1]), np.rint(second[1])
    observed = np.rint(second[0] * n1)
    passes, trials = np.rint(first[0] * n0) + observed, np.maximum(n0 + n1, 1)
    mean = n1 * passes / trials
    # Counts above the mean show no drop, and those far below it have no chance that matters.
    reach = 7 * np.sqrt(mean * (1 - passes / trials) * n0 / trials) + 5
    least = np.maximum(np.maximum(passes - n0, 0), np.floor(mean - reach))
    sizes = (np.ceil(mean) - least + 1).astype(int)
    starts, test = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
    counts = least[test] + np.arange(len(test)) - starts[test]
    ways = _log_choose(n1[test], counts) + _log_choose(n0[test], passes[test] - counts)
    chances = np.exp(ways - _log_choose(n0 + n1, passes)[test])
    running = np.cumsum(chances)
    tails = running - (running - chances)[starts][test]
    own = tails[starts + np.clip(observed - least, 0, sizes - 1).astype(int)]
    order = np.argsort(tails)
    as_small = np.searchsorted(tails[order], own * (1 + 1e-6) + 1e-9, side="right")
    p_values: Array = np.where(observed < mean, np.minimum(np.cumsum(chances[order])[as_small - 1], 1), 1.0)
    return p_values


def _log_choose(n: Array, k: Array) -> Array:
    return np.asarray(-np.log1p(n) - special.betaln(n - k + 1, k + 1))
