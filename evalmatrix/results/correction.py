"""The pass rate that a person would have found, estimated from a labelled sample."""

from typing import Any

import numpy as np

from evalmatrix.results.cells import Matrix
from evalmatrix.results.plain import interval_text, percent
from evalmatrix.results.rates import pooled
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.stats.agreement import DRAWS
from evalmatrix.stats.intervals import ALPHA, Array

LABEL, LABELLED_VERDICT = "label", "labelled_verdict"  # kinds of annotation
_VERDICTS = ("pass", "fail", "unknown")
_COUNTS = f"""
    SELECT verdict AS judged, labelled, count(*) AS cases FROM conversations JOIN (
        SELECT execution_id, arg_max(value ->> '$', recorded_at) AS labelled
        FROM annotations WHERE kind = '{LABELLED_VERDICT}' GROUP BY ALL) USING (execution_id)
    WHERE verdict <> 'unknown' GROUP BY ALL"""


def corrected_pass_rate(results: Snapshot, matrix: Matrix | None = None) -> dict[str, Any] | None:
    """None without labels. The judge's passes and its failures are each reweighted by how the labelled ones came out.

    A labelled case is `open` if its labels give no verdict, as when a mistaken violation cut it short.
    """
    table = np.zeros((2, 3))
    for judged, labelled, cases in results.query(_COUNTS).to_numpy():
        table[_VERDICTS.index(judged), _VERDICTS.index(labelled)] = cases
    if not table[:, :2].any():
        return None
    cells = (matrix or Matrix(results)).cells
    passed, failed = cells["passed"].to_numpy(), cells["failed"].to_numpy()
    (rate,), (trials,) = pooled(passed, passed + failed, np.zeros(len(cells), dtype=int), 1)
    counts = {"labelled": int(table.sum()), "false_passes": int(table[0, 1]), "false_failures": int(table[1, 0])}
    return correct(rate, trials, table) | counts | {"open": int(table[:, 2].sum())}


def correct(rate: float, trials: float, table: Array) -> dict[str, float]:
    """`table` has a row for the judge's passes and one for its failures, and a column for each labelled verdict."""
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


def correction_text(found: dict[str, Any]) -> str:
    text = (
        f"Pass rate, corrected for the judge's errors: {interval_text(found['estimate'], found['low'], found['high'])}."
        f" Of {found['labelled']:,} labelled, {found['false_passes']:,} passed wrongly and"
        f" {found['false_failures']:,} failed wrongly."
    )
    if found["open"]:
        span = f"{percent(found['worst'])} to {percent(found['best'])}"
        text += f" The labels leave {found['open']:,} without a verdict, and such cases could make it {span}."
    return text
