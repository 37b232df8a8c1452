"""Two sides, each an agent of a run: their rates in each scenario, and their cases in pairs."""

from dataclasses import dataclass

import pandas as pd

from evalmatrix.render.results import Results
from evalmatrix.results.formatting import json_data
from evalmatrix.results.tables import Rate, RunTables
from evalmatrix.stats.rates import rate_table

_SAME_CASE = ["scenario", "persona", "variation", "attempt"]


@dataclass
class Side:
    results: Results
    agent: str

    def __post_init__(self) -> None:
        tables = RunTables(self.results)
        cases, outcomes = tables.cases[tables.cases["agent"] == self.agent], self.results.outcomes
        overridden = outcomes["case_id"][outcomes["overridden_from"].notna()]
        self.cases = cases.assign(overridden=cases["case_id"].isin(overridden))
        self.cells = tables.cells[tables.cells["agent"] == self.agent]


def scenario_rates(base: Side, new: Side) -> list[tuple[str, Rate, Rate, float | None]]:
    """Each scenario, with both rates over the cells that both sides have, and the change. The worst fall is first."""
    shared = base.cells[["scenario", "persona"]].merge(new.cells[["scenario", "persona"]])
    before, after = (json_data(rate_table(side.cells.merge(shared), ["scenario"])) for side in (base, new))
    rows = [
        (old["scenario"], Rate.from_row(old), Rate.from_row(now), _change(old["estimate"], now["estimate"]))
        for old, now in zip(before, after, strict=True)
    ]
    return sorted(rows, key=lambda row: row[3] or 0)


def _change(old: float | None, now: float | None) -> float | None:
    return None if old is None or now is None else now - old


def paired_cases(base: Side, new: Side, scenario: str | None) -> pd.DataFrame:
    """Those that began to fail come first, then the others whose verdicts differ, then those that did not pass."""
    columns = [*_SAME_CASE, "case_id", "verdict", "overridden"]
    pairs = base.cases[columns].merge(new.cases[columns], on=_SAME_CASE, suffixes=("_base", "_new"))
    pairs = pairs if scenario is None else pairs[pairs["scenario"] == scenario]
    pairs = pairs.fillna({"verdict_base": "missing", "verdict_new": "missing"})
    old, now = pairs["verdict_base"], pairs["verdict_new"]
    ranked = pairs.assign(same=old == now, no_worse=(old != "pass") | (now != "fail"), passed=now == "pass")
    return ranked.sort_values(["same", "no_worse", "passed"], kind="stable")
