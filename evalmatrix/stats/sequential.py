"""Tests that stay valid when a run stops as soon as they are decided."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evalmatrix.stats.intervals import ALPHA, Array

# The true rates tried against a minimum, as shares of the way from it to 0 or to 1. Their likelihoods are averaged.
_ALTERNATIVES = np.array([0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97])


def alpha_at(rounds: int, cap: int) -> float:
    """The error rate that a comparison may spend after this round. Over all rounds it adds up to at most ALPHA."""
    if rounds >= cap:
        return ALPHA * 0.5
    # Most of the rest goes to rounds 1, 2, 4, 8 and so on: a few strong looks decide sooner than many weak ones.
    doublings = (cap - 1).bit_length()
    return ALPHA * (0.4 / doublings if rounds.bit_count() == 1 else 0.1 / (cap - 1 - doublings))


@dataclass(frozen=True)
class MinimumsTest:
    """What the counts so far show. Rows are the groups in their order, and last the total."""

    minimums: Array
    passed: Array
    cases: Array
    refuted: list[int]  # the rows shown to be below their minimum
    undecided: list[int]  # the rows not yet shown to reach it
    still_open: Array  # whether more cases of each group can help to decide


def decide_minimums(
    counts: Array, own: Sequence[float | None], overall: float | None, *, must_pass: bool
) -> MinimumsTest:
    """Tests the minimum pass rates with likelihood ratios, which Ville's inequality keeps valid at any stopping time.

    `counts` has a row of passes, failures and cases for each group, and `own` has each group's own minimum.
    A pass needs every minimum shown to hold, so those tests need no adjustment. A failure needs only one shown not to,
    so those share one error rate. A case with no verdict counts against whichever is being shown.
    With `must_pass`, a group that has no minimum may have no failure.
    """
    default = float(must_pass) if overall is None else overall
    minimums = np.array([*(default if minimum is None else minimum for minimum in own), overall or 0])
    passed, failed, cases = np.vstack([counts, counts.sum(axis=0)]).astype(int).T
    sampled = (minimums > 0) & (minimums < 1)
    rates = np.where(sampled, minimums, 0.5)
    shown = np.where(sampled, _log_ratio(passed, cases, rates) >= -math.log(ALPHA), passed >= minimums * cases)
    shares = np.append(np.full(len(own), 0.5 / len(own)), 0.5)
    if len(own) == 1 and minimums[0] == minimums[1]:
        shares *= 2  # the two tests are one
    refuted = _log_ratio(failed, cases, 1 - rates) >= -np.log(ALPHA * shares)
    refuted = np.where(sampled, refuted, cases - failed < minimums * cases)
    # Groups that all meet minimums at least as high as the overall one meet that too.
    implied = minimums[-1] <= minimums[:-1].min()
    shown[-1] |= implied
    # Dropping a group would tilt the total, so it waits for an overall minimum that the groups do not imply.
    still_open = (~shown | (minimums == 1) | (not implied))[:-1]
    below, undecided = np.flatnonzero(refuted).tolist(), np.flatnonzero(~shown).tolist()
    return MinimumsTest(minimums, passed, cases, below, undecided, still_open)


def _log_ratio(successes: Array, trials: Array, rate: Array) -> Array:
    """The log likelihood ratio against a mean success rate of `rate` or less. Each round must have every cell."""
    win, loss = np.log1p(_ALTERNATIVES[:, None] * (1 / rate - 1)), np.log1p(-_ALTERNATIVES)[:, None]
    ratios = successes * win + (trials - successes) * loss
    return np.asarray(np.logaddexp.reduce(ratios) - math.log(len(_ALTERNATIVES)))
