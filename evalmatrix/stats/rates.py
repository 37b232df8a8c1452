"""Rates in which every cell weighs the same, however many attempts it had, with what unknown cases could do to them."""

import numpy as np
import pandas as pd

from evalmatrix.stats.intervals import Array, Interval, exact_interval, scenario_interval

CELL = ["agent", "persona", "scenario"]  # the columns that name a cell
COUNTS = ["passed", "failed", "cases"]  # and those that count its cases
MAX_K = 100


def rate_table(cells: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Each group's rate, with its interval, counts and range. Each row of `cells` is the counts of one cell."""
    passed, failed, cases = (cells[name].to_numpy() for name in COUNTS)
    keys = [cells[name] for name in by] or [pd.Series(0, index=cells.index)]
    grouped = pd.Series(0, index=cells.index).groupby(keys, dropna=False, observed=True)
    group, size = grouped.ngroup().to_numpy(), grouped.size()
    estimate, trials = pooled(passed, passed + failed, group, len(size))
    low, high = exact_interval(np.nan_to_num(estimate) * trials, np.where(trials > 0, trials, 1))
    table = size.index.to_frame(index=False)[by] if by else pd.DataFrame(index=range(len(size)))
    table = table.assign(estimate=estimate, low=low, high=high)
    table.loc[trials == 0, ["low", "high"]] = np.nan
    for name, counts in (("passed", passed), ("failed", failed), ("unknown", cases - passed - failed)):
        table[name] = np.bincount(group, counts).astype(int)
    table["worst"] = pooled(passed, cases, group, len(size))[0]
    table["best"] = pooled(cases - failed, cases, group, len(size))[0]
    return table


def pooled(passed: Array, verdicts: Array, group: Array, groups: int) -> tuple[Array, Array]:
    """Each group's mean rate over its cells that have a verdict, and the number of trials that is as informative."""
    weight = np.divide(1, verdicts, out=np.zeros(len(verdicts)), where=verdicts > 0)
    cells, noise = np.bincount(group, verdicts > 0, groups), np.bincount(group, weight, groups)
    total = np.bincount(group, passed / np.maximum(verdicts, 1), groups)
    rates = np.divide(total, cells, out=np.full(groups, np.nan), where=cells > 0)
    return rates, np.divide(cells**2, noise, out=np.zeros(groups), where=cells > 0)


def rate_of_similar_scenarios(cells: pd.DataFrame) -> Interval | None:
    """The pass rate with the wider interval that is about new scenarios like these. It takes two to tell."""
    known = cells[cells["passed"] + cells["failed"] > 0]
    scenario, names = pd.factorize(known["scenario"])
    if len(names) < 2:
        return None
    passed, verdicts = known["passed"].to_numpy(), (known["passed"] + known["failed"]).to_numpy()
    rates, _ = pooled(passed, verdicts, scenario, len(names))
    (estimate,), (trials,) = pooled(passed, verdicts, 0 * scenario, 1)
    return Interval(float(estimate), *scenario_interval(rates, np.bincount(scenario), trials))


def reliability(cells: pd.DataFrame) -> pd.DataFrame:
    """pass@k and pass^k over the cells that have k verdicts, and their range over those asked for k times."""
    kinds = cells.value_counts(COUNTS).reset_index()
    passed, failed, cases, weight = (kinds[name].to_numpy() for name in (*COUNTS, "count"))
    verdicts = passed + failed

    def all_of(k: int, chosen: Array, among: Array) -> float:
        """The mean chance that k attempts drawn from a cell are all among the chosen ones."""
        enough, drawn = among >= k, np.arange(k)[:, None]
        chances = np.prod(np.maximum(chosen[enough] - drawn, 0) / (among[enough] - drawn), axis=0)
        return float(np.average(chances, weights=weight[enough]))

    rows = [
        {
            "k": k,
            "cells": int(weight[verdicts >= k].sum()),
            "pass_at_k": 1 - all_of(k, failed, verdicts),
            "pass_at_k_worst": 1 - all_of(k, cases - passed, cases),
            "pass_at_k_best": 1 - all_of(k, failed, cases),
            "pass_hat_k": all_of(k, passed, verdicts),
            "pass_hat_k_worst": all_of(k, passed, cases),
            "pass_hat_k_best": all_of(k, cases - failed, cases),
        }
        for k in range(1, min(verdicts.max(), MAX_K) + 1)
    ]
    return pd.DataFrame(rows, columns=None if rows else ["k", "cells", "pass_at_k", "pass_hat_k"])
