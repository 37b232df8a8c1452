"""`--until-decided`: repeating the matrix only while its gate is open, without the cost in errors of looking often."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from evalmatrix.errors import InputError
from evalmatrix.results.comparison import pairs_of_runs
from evalmatrix.results.gate import MARGIN, minimums_of
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.tables import RunTables
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.matrix import Cell, CellKey, variations_of
from evalmatrix.stats.paired import paired_test
from evalmatrix.stats.rates import CELL, COUNTS
from evalmatrix.stats.sequential import alpha_at, decide_minimums

_CONVERSATIONS_AT_CAP = 200  # for each scenario, by default


class UntilDecided:
    """Chooses the cells of each next round. Call it only after whole rounds, since failures finish first."""

    def __init__(self, experiment: ExperimentSpec, cells: Sequence[Cell], baseline: Snapshot | None = None) -> None:
        self._overall, own = minimums_of(experiment.resolved())
        if baseline is None and all(rate in (None, 1) for rate in (self._overall, *own.values())):
            raise InputError(
                "--until-decided needs a gate that a sample can decide: give --min-pass-rate below 1, or --baseline"
            )
        self._cells = {cell.key: cell for cell in cells}
        self._table = pd.DataFrame(list(self._cells), columns=CELL)
        self._per_round = np.array([variations_of(cell) for cell in self._cells.values()])
        self._group, groups = pd.factorize(pd.MultiIndex.from_frame(self._table[["agent", "scenario"]]))
        self._own = [own.get(scenario) for _, scenario in groups]
        smallest = int(np.bincount(self._group, self._per_round).min())
        default = min(max(math.ceil(_CONVERSATIONS_AT_CAP / smallest), 4), 100)
        self.max_rounds = experiment.repeat if experiment.repeat > 1 else default
        self._base = None if baseline is None else RunTables(baseline).cells

    def next_cells(self, outcomes: Sequence[tuple[CellKey, str]]) -> list[Cell]:
        """The cells to play once more, given every verdict so far. An empty list means stop."""
        seen = Counter(outcomes)
        passed, failed, unknown = (np.array([seen[key, v] for key in self._cells]) for v in ("pass", "fail", "unknown"))
        if not seen:
            return list(self._cells.values())
        counts = dict(zip(COUNTS, (passed, failed, passed + failed + unknown), strict=True))
        rounds = int(np.ceil(counts["cases"] / self._per_round).max())
        # More rounds of nothing but errors would only cost money.
        if rounds >= self.max_rounds or not (passed + failed).any():
            return []
        totals = np.column_stack([np.bincount(self._group, column) for column in counts.values()])
        minimums = decide_minimums(totals, self._own, self._overall, must_pass=self._base is None)
        has_failed, undecided = bool(minimums.refuted), bool(minimums.undecided)
        if self._base is not None:
            pairs = pairs_of_runs(self._base, self._table.assign(**counts))
            test = paired_test(pairs, MARGIN, alpha_at(rounds, self.max_rounds))
            if test.unknown:  # no number of further rounds can pass a comparison with gaps in it
                return []
            has_failed |= test.decision == "regressed"
            undecided |= test.decision == "inconclusive"
        if has_failed or not undecided:
            return []
        # A comparison is of the whole matrix, so it needs every cell in every round.
        wanted = minimums.still_open[self._group] | (self._base is not None)
        return [cell for cell, is_wanted in zip(self._cells.values(), wanted, strict=True) if is_wanted]
