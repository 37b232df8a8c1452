"""The pass rate that a person would have found, estimated from a sample that was labelled blind."""

from typing import TYPE_CHECKING, Any

from evalmatrix.store.annotations import JUDGED_AGAINST_LABELLED, JUDGED_BY_CELL

if TYPE_CHECKING:
    from evalmatrix.results.snapshot import Snapshot

_VERDICTS = ("pass", "fail", "unknown")


def corrected_pass_rate(results: "Snapshot") -> dict[str, Any] | None:
    """None without labels. A labelled case is `open` if its labels give no verdict.

    It starts from the verdicts as they were before any override. A reviewer who overrode the very cases that were
    labelled wrong would otherwise make the judge look faultless in all the others.
    """
    labelled = results.query(JUDGED_AGAINST_LABELLED)
    if results.run.kind == "explore" or not (labelled["labelled"] != "unknown").any():
        return None
    import numpy as np

    from evalmatrix.stats.agreement import corrected_rate  # scipy
    from evalmatrix.stats.rates import pooled

    table = np.zeros((2, 3))
    for judged, verdict, cases in labelled.to_numpy():
        table[_VERDICTS.index(judged), _VERDICTS.index(verdict)] = cases
    passed, decided = results.query(JUDGED_BY_CELL).to_numpy(dtype=int).T
    (rate,), (trials,) = pooled(passed, decided, np.zeros(len(passed), dtype=int), 1)
    counts = {"labelled": int(table.sum()), "false_passes": int(table[0, 1]), "false_failures": int(table[1, 0])}
    return corrected_rate(rate, trials, table) | counts | {"open": int(table[:, 2].sum())}
