"""Tests that stay valid when a run stops as soon as they are decided."""

import math
from dataclasses import dataclass

import numpy as np

from evalmatrix.results.gate import FAILED, PASSED, UNDECIDED, Gate
from evalmatrix.stats.intervals import ALPHA, Array

# Bets on a true rate this share of the way from the minimum to 0 or to 1. Their mean is the evidence.
_STAKES = np.array([0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97])


def alpha_at(rounds: int, cap: int) -> float:
    """The error rate that a comparison may spend after this round. Over all rounds it adds up to at most ALPHA."""
    if rounds >= cap:
        return ALPHA * 0.5
    # Most of the rest goes to rounds 1, 2, 4, 8 and so on: a few strong looks decide sooner than many weak ones.
    doublings = (cap - 1).bit_length()
    return ALPHA * (0.4 / doublings if rounds.bit_count() == 1 else 0.1 / (cap - 1 - doublings))


@dataclass(frozen=True)
class Evidence:
    gate: Gate
    still_open: Array  # whether each group can still help to decide it


def weigh(
    names: list[tuple[str, str]], counts: Array, overall: float | None, own: dict[str, float], *, must_pass: bool
) -> Evidence:
    """Tests the minimum pass rates with likelihood ratios, which Ville's inequality keeps valid at any stopping time.

    `counts` has a row of passes, failures and cases for each agent and scenario in `names`.
    The gate passes when every minimum is shown to hold, so those tests need no adjustment. It fails when any is shown
    not to, so those share one error rate. A case with no verdict counts against whichever is being shown.
    With `must_pass`, a scenario that has no minimum may have no failure.
    """
    default = float(must_pass) if overall is None else overall
    minimums = np.array([*(own.get(scenario, default) for _, scenario in names), overall or 0])
    passed, failed, cases = np.vstack([counts, counts.sum(axis=0)]).T
    sampled = (minimums > 0) & (minimums < 1)
    rates = np.where(sampled, minimums, 0.5)
    shown = np.where(sampled, _log_evidence(passed, cases, rates) >= -math.log(ALPHA), passed >= minimums * cases)
    shares = np.append(np.full(len(names), 0.5 / len(names)), 0.5)
    if len(names) == 1 and minimums[0] == minimums[1]:
        shares *= 2  # the two tests are one
    refuted = _log_evidence(failed, cases, 1 - rates) >= -np.log(ALPHA * shares)
    refuted = np.where(sampled, refuted, cases - failed < minimums * cases)
    # Scenarios that all meet minimums at least as high as the overall one meet that too.
    implied = minimums[-1] <= minimums[:-1].min()
    shown[-1] |= implied

    several = len({agent for agent, _ in names}) > 1
    labels = [f"scenario {scenario}" + (f" of agent {agent}" if several else "") for agent, scenario in names]
    if (refuted | ~shown).any():
        found = np.flatnonzero(refuted if refuted.any() else ~shown)
        first = found[0]
        state = "shown to be below" if refuted.any() else "not enough to decide"
        reason = f"{[*labels, 'overall'][first]}: {passed[first]:,.0f} of {cases[first]:,.0f} passed, {state} "
        reason += f"the minimum pass rate of {minimums[first]:g}" + (
            f" (and {len(found) - 1} more)" if found[1:].size else ""
        )
        gate = Gate(FAILED if refuted.any() else UNDECIDED, reason)
    else:
        gate = Gate(
            PASSED, f"{passed[-1]:,.0f} of {cases[-1]:,.0f} passed, which shows every minimum pass rate to hold"
        )
    # Dropping a scenario would tilt the total, so it waits for an overall minimum that the scenarios do not imply.
    return Evidence(gate, (~shown | (minimums == 1) | (not implied))[:-1])


def _log_evidence(successes: Array, trials: Array, rate: Array) -> Array:
    """Against a mean success rate of `rate` or less. Cells may differ, as long as each round has them all."""
    win, loss = np.log1p(_STAKES[:, None] * (1 / rate - 1)), np.log1p(-_STAKES)[:, None]
    return np.asarray(np.logaddexp.reduce(successes * win + (trials - successes) * loss) - math.log(len(_STAKES)))
