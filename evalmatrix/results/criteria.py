"""How each criterion fared."""

from typing import Any

import numpy as np
import pandas as pd

from evalmatrix.results.cells import Matrix, flagged

CRITERION = ["criterion_id", "type", "description"]


class Criteria:
    """`listed` has a row for each criterion; `findings` has one for each criterion of each case asked for.

    Criteria with the same id, type and words are one, in whichever scenarios they stand. A finding holds only numbers:
    its `criterion`, the `row` and `cell` of its case, whether it `passed` or `failed`, and the `turn` of a violation.
    """

    def __init__(self, matrix: Matrix) -> None:
        # Text is slow to bring into pandas, so each criterion comes once, with its findings as lists.
        rows = matrix.results.query(
            """
            SELECT criterion_id, type, description, list(number) AS numbers, list(audited) AS audited,
                   list(CASE status WHEN 'met' THEN 1 WHEN 'broken' THEN 0 ELSE -1 END) AS statuses,
                   list(coalesce(turn, -1)) AS turns
            FROM criteria JOIN (SELECT case_id, row_number() OVER (ORDER BY case_id) - 1 AS number FROM conversations)
                 USING (case_id)
            GROUP BY ALL ORDER BY ALL"""
        )
        self.listed = rows[CRITERION]

        def joined(name: str) -> Any:
            return np.concatenate([np.zeros(0, int), *rows[name].to_numpy()])

        recorded = matrix.cases["case_id"][matrix.cases["state"] != "missing"]
        found = pd.DataFrame(
            {
                "criterion": np.repeat(np.arange(len(rows)), [len(numbers) for numbers in rows["numbers"]]),
                "row": recorded.index[np.argsort(recorded.to_numpy(dtype=str))][joined("numbers")],
                "status": joined("statuses"),
                "audited": joined("audited"),
                "turn": joined("turns"),
            }
        )
        scenario, names = pd.factorize(matrix.cases["scenario"])
        stands = found[["criterion"]].assign(scenario=scenario[found["row"]]).drop_duplicates()
        missing = np.flatnonzero(matrix.cases["state"] == "missing")
        unplayed = pd.DataFrame({"row": missing, "scenario": scenario[missing]}).merge(stands)
        found = pd.concat(
            [found, unplayed[["criterion", "row"]].assign(status=-1, audited=0, turn=-1)], ignore_index=True
        )
        found["cell"] = matrix.cases["cell"].to_numpy()[found["row"]]
        self.findings = flagged(found, (found["status"] == 1).astype("boolean").mask(found["status"] < 0))
        scenarios: list[list[str]] = [[] for _ in range(len(rows))]
        for criterion, name in zip(stands["criterion"], names[stands["scenario"]], strict=True):
            scenarios[criterion].append(name)
        self.listed = self.listed.assign(scenarios=pd.Series(list(map(sorted, scenarios)), dtype=object))

    def named(self, table: pd.DataFrame) -> pd.DataFrame:
        """The table with the criteria's names in place of their numbers."""
        names = self.listed.iloc[table["criterion"]].reset_index(drop=True)
        return pd.concat([names, table.drop(columns="criterion").reset_index(drop=True)], axis=1)

    def violations_by_turn(self) -> pd.DataFrame:
        broken = self.findings[(self.findings["failed"] == 1) & (self.findings["turn"] >= 0)]
        counts = self.named(broken.groupby(["criterion", "turn"]).size().reset_index(name="violations"))
        return counts.groupby(["criterion_id", "turn"])[["violations"]].sum().reset_index()
