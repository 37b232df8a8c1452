"""The gate of a run that has a baseline."""

from collections.abc import Sequence

import pandas as pd

from evalmatrix.results.cells import CELL, COUNTS, Matrix
from evalmatrix.results.compare import compare, pairs_of_runs
from evalmatrix.results.gate import UNDECIDED, Gate, all_of, decide, minimums_of
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.spec.matrix import Cell
from evalmatrix.text import counted


def check_baseline(baseline: Snapshot, cells: Sequence[Cell]) -> None:
    """Refuses a baseline that shares no cell with the run, before anything is paid for."""
    planned = pd.DataFrame([cell.key for cell in cells], columns=CELL)
    pairs_of_runs(Matrix(baseline).cells, planned.assign(**dict.fromkeys(COUNTS, 0)))


def gate_against(
    baseline: Snapshot, results: Snapshot, min_pass_rate: float | None, margin: float, allow_inconclusive: bool
) -> Gate:
    """The comparison takes the place of the rule that all must pass. A minimum pass rate still applies."""
    overall, own = minimums_of(results.run.resolved, min_pass_rate)
    gates = [decide(results, min_pass_rate, must_pass=False)] if own or overall is not None else []
    comparison = compare(baseline, results, margin=margin)
    gates.append(comparison.gate(allow_inconclusive))
    if overall is None and (count := comparison.new.unpaired_not_passed):
        advice = "set a minimum pass rate, or make a new baseline"
        gates.append(Gate(UNDECIDED, f"{counted(count, 'case')} that the baseline lacks did not pass: {advice}"))
    return all_of(gates)
