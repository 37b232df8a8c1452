"""Many exact tests at once."""

import numpy as np
from scipy.special import betaln

from evalmatrix.stats.intervals import Array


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
    return np.asarray(-np.log1p(n) - betaln(n - k + 1, k + 1))
