"""What each swept trait does to the pass rate, all else being equal."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import xlogy

from evalmatrix.stats.intervals import Array, small_sample_factor
from evalmatrix.stats.paired import Pairing, adjusted_p
from evalmatrix.stats.rates import COUNTS, pooled

# A 5% chance of any false finding, shared between all traits' intervals and all their tests of splits.
_INTERVALS_ALPHA, _SPLITS_ALPHA = 0.03, 0.02
PAIRS_ALPHA = 0.01  # which the splits give up to `together.py`, if two or more traits were swept
_MOST_BANDS = 11
_BREAK_DEVIANCE = 7.35  # the 95% point of a change point's likelihood ratio (Hansen 2000)


@dataclass
class Design:
    """The levels at which a run played its personas."""

    levels: pd.DataFrame  # a row for each persona and a column for each swept trait
    bases: Array  # the number of each persona's written persona
    sampled: bool = False

    @cached_property
    def points(self) -> Array:
        """The number of each persona's combination of levels."""
        return self._numbered(list(self.levels.columns))

    def alike_but_for(self, trait: str) -> Array:
        """A number that is shared by the personas with which it is fair to compare each one."""
        held = [] if self.sampled else [name for name in self.levels.columns if name != trait]
        return np.asarray(self._numbered(held) * (self.bases.max() + 1) + self.bases)

    def _numbered(self, traits: list[str]) -> Array:
        if not traits:
            return np.zeros(len(self.levels), int)
        return self.levels.groupby([self.levels[name].to_numpy() for name in traits], dropna=False).ngroup().to_numpy()


@dataclass
class Threshold:
    """The level that best splits passing from failing, and the span of levels that would split them about as well."""

    level: float
    low: float
    high: float
    fails: str  # "below" or "above"
    rate_below: float
    rate_above: float
    overall: bool  # false if it shows, and these rates hold, only in the scenarios where the trait matters
    criterion: str | None = None  # the one that is broken most for it


@dataclass
class Effect:
    """The change in pass rate from `from_level` to `to_level`: the ends of a trait, or a field's best and worst."""

    trait: str
    agent: str
    from_level: float | str | None = None
    to_level: float | str | None = None
    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    unknown: int = 0  # cases at those two levels, which could move the estimate from `worst` to `best`
    worst: float | None = None
    best: float | None = None
    significant: bool = False
    threshold: Threshold | None = None
    scenarios: list[str] = field(default_factory=list)  # where it is shown to matter


def trait_effects(cells: pd.DataFrame, design: Design) -> list[Effect]:
    """One effect for each agent and swept trait."""
    tests = []
    for _, own in cells.groupby("agent", sort=False):
        persona = design.levels.index.get_indexer(pd.Index(own["persona"]))
        for trait in design.levels.columns:
            levels = design.levels[trait].iloc[persona]
            if levels.nunique() > 1:
                has_it = levels.notna().to_numpy()
                tests.append(_TraitTest(own if has_it.all() else own[has_it], persona[has_it], design, trait))
    splits_alpha = _SPLITS_ALPHA - PAIRS_ALPHA * ((design.levels.nunique() > 1).sum() > 1)
    return [test.effect(1 / len(tests), splits_alpha) for test in tests]


class _TraitTest:
    """One agent's cells, in strata within which only the trait differs, or in a sample only the sampled traits."""

    def __init__(self, cells: pd.DataFrame, persona: Array, design: Design, trait: str) -> None:
        self.name, self.agent, self.sampled = trait, cells["agent"].iloc[0], design.sampled
        self.ordered = pd.api.types.is_numeric_dtype(design.levels[trait])
        self.level, levels = pd.factorize(design.levels[trait].to_numpy()[persona], sort=True)
        self.levels: Array = np.asarray(levels)
        self.scenario, self.scenarios = pd.factorize(cells["scenario"])
        self.stratum = pd.factorize(design.alike_but_for(trait)[persona] * len(self.scenarios) + self.scenario)[0]
        self.point = design.points[persona]
        self.passed, self.failed, self.cases = (cells[name].to_numpy() for name in COUNTS)
        self.verdicts = self.passed + self.failed
        self.levelled = self._levelled(0 * self.scenario)

    def effect(self, share: float, splits_alpha: float) -> Effect:
        effect = Effect(self.name, self.agent)
        if not self.verdicts.any():
            effect.unknown = int(self.cases.sum())
            return effect
        self._compare_ends(effect, _INTERVALS_ALPHA * share)
        shown = self._test_splits() <= splits_alpha * share
        effect.scenarios = self.scenarios[shown[:-1]].tolist()
        effect.significant |= bool(shown.any())
        if effect.significant and self.ordered:
            effect.threshold = self._threshold(shown[self.scenario] if effect.scenarios and not shown[-1] else None)
        return effect

    def _levelled(self, group: Array) -> Array:
        """Each cell's passes if its stratum were as hard as its group: a gap in a hard one must not flatter a level."""
        strata, groups = (
            pooled(self.passed, self.verdicts, key, key.max() + 1)[0][key] for key in (self.stratum, group)
        )
        return np.asarray(self.passed - self.verdicts * np.nan_to_num(strata - groups))

    def _bands(self, most: int) -> Array:
        """Each cell's band of neighbouring levels."""
        count = len(self.levels)
        return np.asarray(self.level * min(most, count) // count if self.ordered else self.level)

    def _compare_ends(self, effect: Effect, alpha: float) -> None:
        count = len(self.levels)
        # A sample has one persona at each level, so its ends are its outer fifths, or thirds if it is small.
        band = self._bands(5 if count >= 25 else 3) if self.sampled and count > 5 else self.level
        if self.ordered:
            ends = [band == 0, band == band.max()]
            effect.from_level, effect.to_level = (round(float(self.levels[self.level[e]].mean()), 3) for e in ends)
        else:
            rates = pooled(self.levelled, self.verdicts, band, count)[0]
            ranked = [level for level in np.argsort(-rates, kind="stable") if not np.isnan(rates[level])]
            if len(ranked) < 2:
                return
            ends = [band == ranked[0], band == ranked[-1]]
            effect.from_level, effect.to_level = self.levels[[ranked[0], ranked[-1]]].tolist()
            alpha /= count * (count - 1) / 2  # any pair could have been the best and the worst

        (k0, f0, c0), (k1, f1, c1) = (
            [np.bincount(self.stratum, counts * end) for counts in (self.passed, self.failed, self.cases)]
            for end in ends
        )
        effect.unknown = int((c0 + c1 - k0 - f0 - k1 - f1).sum())
        asked, known = (c0 > 0) & (c1 > 0), (k0 + f0 > 0) & (k1 + f1 > 0)
        if asked.any():
            effect.worst = float(np.mean(k1[asked] / c1[asked] - 1 + f0[asked] / c0[asked]))
            effect.best = float(np.mean(1 - f1[asked] / c1[asked] - k0[asked] / c0[asked]))
        if known.any():
            pairing = Pairing.of((k0[known], (k0 + f0)[known]), (k1[known], (k1 + f1)[known]))
            if self.sampled:
                personas = min(len(np.unique(self.point[end & (self.verdicts > 0)])) for end in ends)
                pairing = pairing.widened(self._variance_between_personas(band, ends, alpha), personas)
            change = pairing.interval(alpha)
            effect.estimate, effect.low, effect.high = change.estimate, change.low, change.high
            effect.significant = change.excludes_zero

    def _variance_between_personas(self, band: Array, ends: list[Array], alpha: float) -> float:
        """Sampled personas differ in their other traits too, and no number of repeats averages that out."""
        known = self.verdicts > 0
        _, first, point = np.unique(self.point[known], return_index=True, return_inverse=True)
        rates, _ = pooled(self.levelled[known], self.verdicts[known], point, len(first))
        bands = pd.factorize(band[known][first])[0]
        sizes = np.bincount(bands)
        if (freedom := len(rates) - len(sizes)) < 1:
            return 1.0
        squares = (rates - (np.bincount(bands, rates) / sizes)[bands]) ** 2
        at_ends = [squares[end[known][first]] for end in ends]
        common = squares.sum() / freedom * sum(1 / len(own) for own in at_ends)
        separate = sum(own.mean() / max(len(own) - 1, 1) for own in at_ends)
        return float(max(common, separate) * small_sample_factor(freedom, alpha))

    def _test_splits(self) -> Array:
        """For each scenario and last for all together, the least adjusted p-value of any split of the levels in two."""
        band, count = self._bands(_MOST_BANDS), len(self.scenarios)
        sides = [band <= b for b in range(band.max())] if self.ordered else [band == b for b in range(band.max() + 1)]
        group = np.concatenate([self.scenario, np.full(len(band), count)])
        passed, verdicts = np.concatenate([self._levelled(self.scenario), self.levelled]), np.tile(self.verdicts, 2)
        halves = [pooled(passed, verdicts, 2 * group + np.tile(side, 2), 2 * count + 2) for side in sides]
        # Indexed by split, group and side.
        rates, trials = (np.nan_to_num(np.array(part)).reshape(len(sides), -1, 2) for part in zip(*halves, strict=True))
        if self.sampled:
            trials /= self._overdispersion(passed, verdicts, group, rates, trials)[:, :, None]
        rates = np.clip(rates, 0, 1)
        p = adjusted_p((rates.ravel(), trials.ravel()), (rates[:, :, ::-1].ravel(), trials[:, :, ::-1].ravel()))
        return np.asarray(p.reshape(rates.shape).min(axis=(0, 2)))

    def _overdispersion(self, passed: Array, verdicts: Array, group: Array, rates: Array, trials: Array) -> Array:
        """How many times more the personas on one side of each split differ than independent conversations would."""
        points, groups = self.point.max() + 1, group.max() + 1
        own_rates, own_trials = pooled(passed, verdicts, group * points + np.tile(self.point, 2), groups * points)
        own_rates, own_trials = np.nan_to_num(own_rates).reshape(groups, -1), own_trials.reshape(groups, -1)
        within = (own_trials * own_rates**2).sum(axis=1) - (trials * rates**2).sum(axis=2)
        personas = (own_trials > 0).sum(axis=1)
        binomial = (trials * rates * (1 - rates)).sum(axis=2) / np.maximum(trials.sum(axis=2), 1)
        factor = small_sample_factor(max(int(personas[-1]) - 2, 1), _SPLITS_ALPHA / _MOST_BANDS)
        ratio = factor * within / np.maximum(personas - 2, 1) / np.maximum(binomial, 1e-12)
        # Where no persona on a side differs from another, each counts as one trial; none counts as less.
        most = np.maximum(own_trials.sum(axis=1) / np.maximum(personas, 1), 1)
        return np.asarray(np.where(binomial > 1e-9, np.clip(ratio, 1, most), most))

    def _threshold(self, only: Array | None) -> Threshold | None:
        there = np.ones(len(self.level), int) if only is None else only.astype(int)
        rates, trials = pooled(self._levelled(there) * there, self.verdicts * there, self.level, len(self.levels))
        levels, passes, trials = (values[trials > 0] for values in (self.levels, rates * trials, trials))
        if len(levels) < 2:
            return None
        n0, k0 = np.cumsum(trials)[:-1], np.cumsum(passes)[:-1]
        n1, k1 = trials.sum() - n0, passes.sum() - k0
        below, above = np.clip(k0 / n0, 0, 1), np.clip(k1 / n1, 0, 1)
        fit = sum(n * (xlogy(p, p) + xlogy(1 - p, 1 - p)) for n, p in ((n0, below), (n1, above)))
        best, close = int(np.argmax(fit)), np.flatnonzero(2 * (np.max(fit) - fit) <= _BREAK_DEVIANCE)
        span = [round((levels[best] + levels[best + 1]) / 2, 4), levels[close[0]], levels[close[-1] + 1]]
        fails = "below" if below[best] < above[best] else "above"
        level, low, high = map(float, span)
        return Threshold(
            level, low, high, fails, float(round(below[best], 6)), float(round(above[best], 6)), only is None
        )
