"""Student's intervals for a mean score, and for a difference between two sides."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from evalmatrix.stats.intervals import ALPHA


@dataclass(frozen=True)
class Mean:
    """The bounds are None where there are too few values to tell how much they vary."""

    estimate: float | None = None
    low: float | None = None
    high: float | None = None

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)


def mean_of(rows: pd.DataFrame, span: float) -> Mean:
    """Of each row's `value`, with every `cell` weighing the same. `span` is the width of the scale."""
    if rows.empty:
        return Mean()
    weights = 1 / rows.groupby("cell")["value"].transform("size") / rows["cell"].nunique()
    variance = rows["value"].var() * (weights**2).sum()
    return _interval(float(weights @ rows["value"]), variance, len(rows) - 1, span / len(rows), ALPHA)


def paired_difference(first: pd.DataFrame, second: pd.DataFrame, span: float, alpha: float = ALPHA) -> Mean:
    """The second side's mean `value` less the first's, averaged over each `cell` that both have."""
    a, b = (side.groupby("cell")["value"].agg(["mean", "var", "size"]) for side in (first, second))
    a, b = a.align(b, join="inner", axis=0)
    if a.empty:
        return Mean()
    differences, sides = b["mean"] - a["mean"], pd.concat([a, b])
    if sides["size"].min() > 1:
        parts = sides["var"] / sides["size"] / len(a) ** 2
        variance = parts.sum()
        freedom = variance**2 / (parts**2 / (sides["size"] - 1)).sum() if variance else (sides["size"] - 1).sum()
    else:  # without repeats, only the differences between cells show the noise
        variance, freedom = differences.var() / len(a), len(a) - 1
    return _interval(float(differences.mean()), variance, freedom, span / sides["size"].sum(), alpha)


def _interval(estimate: float, variance: float, freedom: float, one_stray: float, alpha: float) -> Mean:
    """`one_stray` is how far one value could move the estimate. It keeps a few that are alike from looking certain."""
    if freedom <= 0:
        return Mean(estimate)
    reach = float(special.stdtrit(freedom, 1 - alpha / 2) * np.sqrt(variance + one_stray**2))
    return Mean(estimate, estimate - reach, estimate + reach)
