"""A run as two tables that every statistic starts from: its cases and its cells."""

from typing import Any

import pandas as pd

from evalmatrix.results.snapshot import Snapshot
from evalmatrix.spec.persona import CATEGORICAL_FIELDS

CELL = ["agent", "persona", "scenario"]
COUNTS = ["passed", "failed", "cases"]
_OUTCOME = ["verdict", "goal_achieved", "rules_broken", "fault", "terminated_by", "reason", "turns", "cost"]


class Matrix:
    """`cases` has a row for each case asked for, with its cell's number; `cells` has each cell's counts.

    Traits are kept apart, in `personas`, so that a trait of the user's own can have any name.
    """

    def __init__(self, results: Snapshot) -> None:
        self.results, self.run = results, results.run
        asked, outcomes = results.coverage, results.outcomes
        cases = asked[["case_id", *CELL, "base_persona", "variation", "attempt", "state"]]
        self._rows = pd.Index(cases["case_id"])
        cases = cases.join(outcomes[_OUTCOME].set_axis(self.rows_of(outcomes["case_id"])))
        self.cases = flagged(cases, cases["verdict"].map({"pass": True, "fail": False}))
        self.cases["cell"] = cases.groupby(CELL, sort=False).ngroup()
        named = self.cases.drop_duplicates("cell").set_index("cell")[[*CELL, "base_persona"]]
        self.cells = named.join(self.cases.groupby("cell")[COUNTS].sum())
        traits = asked[["persona", *results.trait_names]].drop_duplicates("persona").set_index("persona")
        fields = outcomes[["persona", *CATEGORICAL_FIELDS]].drop_duplicates("persona").set_index("persona")
        self.personas = traits.astype(float).join(fields)
        self.scenarios = outcomes[["scenario", "control", "tags"]].drop_duplicates("scenario").set_index("scenario")

    def rows_of(self, case_ids: "pd.Series[str]") -> Any:
        return self._rows.get_indexer(pd.Index(case_ids))


def flagged(rows: pd.DataFrame, outcome: "pd.Series[Any]") -> pd.DataFrame:
    """The rows with the columns of COUNTS, from an outcome that is true, false or null."""
    known = outcome.astype("boolean")
    return rows.assign(passed=known.fillna(False).astype(int), failed=(~known).fillna(False).astype(int), cases=1)
