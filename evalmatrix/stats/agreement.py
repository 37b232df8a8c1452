"""How well answers of yes, no or unknown agree with labels, and a pass rate corrected by them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evalmatrix.stats.intervals import ALPHA, Array, Interval, exact_interval

DRAWS = 4000


@dataclass(frozen=True)
class Share:
    """`count` out of `of`, with a 95% interval. The estimate is None if there was nothing to count."""

    estimate: float | None
    low: float | None
    high: float | None
    count: int
    of: int

    @classmethod
    def over(cls, counts: Array, totals: Array) -> "Share":
        """From each conversation's counts. Its pairs tend to err together, which widens the interval."""
        count, of, groups = int(counts.sum()), int(totals.sum()), int((totals > 0).sum())
        if not of:
            return cls(None, None, None, 0, 0)
        rate = count / of
        clustered = float(((counts - rate * totals) ** 2).sum()) * groups / max(groups - 1, 1)
        trials = of / max(clustered / (of * rate * (1 - rate)), 1) if 0 < count < of else of
        low, high = exact_interval(rate * trials, trials)
        return cls(rate, float(low[0]), float(high[0]), count, of)


@dataclass(frozen=True)
class Agreement:
    """An unknown answer is neither right nor wrong: it is left out of every figure but the last two."""

    pairs: int
    counts: dict[str, int]
    accuracy: Share
    sensitivity: Share
    specificity: Share
    balanced_accuracy: Interval | None
    kappa: Interval | None
    unknown: Share
    balanced_accuracy_if_unknown_is_wrong: Interval | None


def agreement_of(groups: Sequence[object], labels: Sequence[bool], answers: Sequence[bool | None]) -> Agreement:
    """`groups` names the conversation of each label and answer."""
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    table = np.zeros((len(numbers), 2, 3), dtype=int)
    for group, label, answer in zip(groups, labels, answers, strict=True):
        table[numbers[group], int(label), 2 if answer is None else int(answer)] += 1
    (tn, fp, open_no), (fn, tp, open_yes) = table.transpose(1, 2, 0)
    sensitivity, specificity = Share.over(tp, tp + fn), Share.over(tn, tn + fp)
    names = ("true_positives", "false_positives", "true_negatives", "false_negatives", "unknown")
    return Agreement(
        pairs=len(labels),
        counts={name: int(c.sum()) for name, c in zip(names, (tp, fp, tn, fn, open_no + open_yes), strict=True)},
        accuracy=Share.over(tp + tn, tp + tn + fp + fn),
        sensitivity=sensitivity,
        specificity=specificity,
        balanced_accuracy=_mean(sensitivity, specificity),
        kappa=_kappa(table[:, :, :2].reshape(-1, 4)),
        unknown=Share.over(open_no + open_yes, table.sum(axis=(1, 2))),
        balanced_accuracy_if_unknown_is_wrong=_mean(
            Share.over(tp, tp + fn + open_yes), Share.over(tn, tn + fp + open_no)
        ),
    )


def corrected_rate(rate: float, trials: float, table: Array) -> dict[str, float]:
    """The judge's passes and its failures, each reweighted by how the labelled ones came out.

    `table` has a row for the judge's passes and one for its failures, and a column for each labelled verdict.
    """
    # With no label on a side, the estimate believes the judge there and the interval does not.
    seen = np.where(table.any(axis=1, keepdims=True), table, np.eye(2, 3))
    passes, failures, _ = np.array([rate, 1 - rate]) @ (seen / seen.sum(axis=1, keepdims=True))
    estimate = float(passes / (passes + failures))
    random = np.random.default_rng(0)
    rates = random.beta(rate * trials + 0.5, (1 - rate) * trials + 0.5, DRAWS)[:, None]
    sides = random.gamma(table + np.array([0.5, 0.5, 0]), size=(DRAWS, 2, 3))  # Jeffreys' prior
    sides /= sides.sum(axis=2, keepdims=True)
    drawn = rates * sides[:, 0] + (1 - rates) * sides[:, 1]
    low, high = np.quantile(drawn[:, 0] / drawn[:, :2].sum(axis=1), [ALPHA / 2, 1 - ALPHA / 2])
    bounds = {"low": min(float(low), estimate), "high": max(float(high), estimate)}
    return {"estimate": estimate, **bounds, "worst": float(passes), "best": float(1 - failures)}


def _mean(*shares: Share) -> Interval | None:
    """Newcombe's way to join intervals: each side's distances add as squares."""
    if not all(share.of for share in shares):
        return None
    estimate, low, high = np.array([[share.estimate, share.low, share.high] for share in shares]).T
    down, up = (float(np.linalg.norm(side - estimate)) / len(shares) for side in (low, high))
    return Interval(mean := float(estimate.mean()), mean - down, mean + up)


def _kappa(tables: Array) -> Interval | None:
    """Cohen's, with a Bayesian bootstrap over conversations. Half a made-up pair in each cell keeps it from closing."""
    tn, fp, fn, tp = total = tables.sum(axis=0)
    if not (tp + fn) * (fn + tn) + (tp + fp) * (fp + tn):
        return None
    kinds, repeats = np.unique(tables, axis=0, return_counts=True)
    random = np.random.default_rng(0)
    drawn = random.gamma(repeats, size=(DRAWS, len(kinds))) @ kinds + random.gamma(0.5, size=(DRAWS, 4))
    estimate, (low, high) = float(_cohen(*total)), np.quantile(_cohen(*drawn.T), [ALPHA / 2, 1 - ALPHA / 2])
    return Interval(estimate, min(float(low), estimate), max(float(high), estimate))


def _cohen(tn: Array, fp: Array, fn: Array, tp: Array) -> Array:
    return np.asarray(2 * (tp * tn - fp * fn) / ((tp + fn) * (fn + tn) + (tp + fp) * (fp + tn)))
