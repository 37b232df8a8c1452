"""The decision between two sets of cells."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from evalmatrix.results.cells import COUNTS
from evalmatrix.results.gate import MARGIN
from evalmatrix.results.plain import change_text, percent, some
from evalmatrix.results.rates import pooled
from evalmatrix.stats.fisher import adjusted_p
from evalmatrix.stats.intervals import ALPHA, Array, Interval, Pairing

Decision = Literal["regressed", "improved", "equivalent", "inconclusive"]
# A scenario that loses half its passes, with this much evidence, is not yet a regression but rules out a clean bill.
_SUSPECT_DROP, _SUSPECT_P = 0.5, 0.2


@dataclass(frozen=True)
class Ruling:
    decision: Decision
    reason: str
    difference: Interval | None
    detectable_drop: float | None
    difference_range: tuple[float, float]  # what the unknown cases could make of the estimate
    unknown: int
    scenarios: pd.DataFrame


def pair_cells(base: pd.DataFrame, new: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """The rows that both sides have, with each side's counts as `base_passed`, `new_passed` and so on."""
    sides = [
        cells[keys + COUNTS].rename(columns={name: f"{side}_{name}" for name in COUNTS})
        for side, cells in (("base", base), ("new", new))
    ]
    return sides[0].merge(sides[1], on=keys)


def rule(pairs: pd.DataFrame, margin: float = MARGIN, alpha: float = ALPHA) -> Ruling:
    """Half of `alpha` is the chance of a false regression overall, and half that of one in any scenario."""
    (k0, f0, c0), (k1, f1, c1) = ([pairs[f"{side}_{name}"].to_numpy() for name in COUNTS] for side in ("base", "new"))
    unknown = int((c0 + c1 - k0 - f0 - k1 - f1).sum())
    extremes = float(np.mean(k1 / c1 - (c0 - f0) / c0)), float(np.mean((c1 - f1) / c1 - k0 / c0))
    keys = ["agent", "scenario"] if pairs["agent"].nunique() > 1 else ["scenario"]
    # Failures finish first and crashes have no verdict, so a regression must stand with every unknown case
    # counted in the new side's favour.
    scenarios = moves(pairs, keys)
    scenarios["regressed"] = scenarios["p"] <= alpha / 2
    kindest = Pairing.of((k0, c0), (c1 - f1, c1)).interval(alpha)
    known = (k0 + f0 > 0) & (k1 + f1 > 0)
    if not known.any():
        return Ruling("inconclusive", "no cell has a verdict on both sides", None, None, extremes, unknown, scenarios)
    base = k0[known], (k0 + f0)[known]
    pairing = Pairing.of(base, (k1[known], (k1 + f1)[known]))
    change = pairing.interval(alpha) if unknown else kindest
    overall = f"the pass rate changed by {change_text(change.estimate, change.low, change.high)}"
    suspect = (scenarios["p"] <= _SUSPECT_P) & (scenarios["change"] <= -_SUSPECT_DROP)

    decision: Decision = "inconclusive"
    if kindest.high < 0:
        decision, reason = "regressed", overall
    elif scenarios["regressed"].any():
        decision, reason = "regressed", f"{_fallen(scenarios[scenarios['regressed']], keys)}; overall {overall}"
    elif unknown:
        reason = f"coverage is incomplete: {unknown:,} of {(c0 + c1).sum():,} cases have no verdict"
    elif suspect.any():
        reason = f"{_fallen(scenarios[suspect], keys)}, on too few attempts to be sure"
    elif change.low > 0:
        decision, reason = "improved", overall
    elif -margin <= change.low and change.high <= margin:
        decision, reason = "equivalent", f"{overall}, within the margin of {100 * margin:g} points"
    else:
        reason = f"{overall}: too few conversations to place it within the margin of {100 * margin:g} points"
    detectable = pairing.detectable_drop(float(np.mean(base[0] / base[1])), alpha)
    return Ruling(decision, reason, change, detectable, extremes, unknown, scenarios)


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


def _fallen(scenarios: pd.DataFrame, keys: list[str]) -> str:
    rows = scenarios.to_dict("records")
    names = [row["scenario"] + (f" of agent {row['agent']}" if "agent" in keys else "") for row in rows]
    fell = [
        f"scenario {n} fell from {percent(r['base'])} to {percent(r['new'])}" for n, r in zip(names, rows, strict=True)
    ]
    return some(fell, 3)
