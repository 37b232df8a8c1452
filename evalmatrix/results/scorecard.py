"""Each agent on one line: how well, how fast and at what cost."""

from typing import Any

import pandas as pd

from evalmatrix.results.cells import COUNTS, Matrix
from evalmatrix.results.criteria import Criteria
from evalmatrix.results.overview import USAGE
from evalmatrix.results.plain import plain
from evalmatrix.results.rates import Rate, rate_table


def scorecard_of(matrix: Matrix, criteria: Criteria, goals: pd.DataFrame) -> list[dict[str, Any]]:
    """A rate is None where the run has nothing of its kind. `goals` are the cases that have a goal."""
    cases, cells = matrix.cases, matrix.cells
    controls = matrix.scenarios.index[matrix.scenarios["control"].fillna(False)]
    counts = {
        "pass_rate": cells,
        "goal_rate": goals.groupby("cell")[COUNTS].sum(),
        "control_rate": cells[cells["scenario"].isin(controls)],
    }
    for kind in ("must_happen", "must_not_happen", "must_hold"):
        findings = criteria.findings[criteria.findings["criterion"].isin(criteria.listed.query("type == @kind").index)]
        # One conversation is one trial, however many criteria of the kind it has.
        each = findings.groupby("row").agg({"cell": "max", "passed": "min", "failed": "max", "cases": "max"})
        counts[kind] = each.groupby("cell")[COUNTS].sum()
    rates = {
        name: {
            row["agent"]: Rate.from_row(row)
            for row in plain(rate_table(own.assign(agent=cells["agent"][own.index]), ["agent"]))
        }
        for name, own in counts.items()
        if len(own)
    }
    latency = {row.pop("agent"): row for row in plain(matrix.results.query(_LATENCY))}
    flaky = ((cells["passed"] > 0) & (cells["failed"] > 0)).groupby(cells["agent"]).sum()
    return [
        {"agent": agent}
        | {name: rates.get(name, {}).get(agent) for name in counts}
        | {"flaky_cells": int(flaky[str(agent)]), "mean_turns": plain(own["turns"].mean())}
        | {"mean_cost": plain(own["cost"].mean(skipna=False)), "latency_ms": latency.get(agent)}
        for agent, own in cases.loc[cases["state"] != "missing", ["agent", "turns", "cost"]].groupby("agent")
    ]


def cost_of(matrix: Matrix) -> dict[str, Any]:
    """What the model calls cost in dollars, superseded executions included. The total is None if any is unpriced."""
    roles = matrix.results.query(f"{USAGE} ORDER BY role")
    unpriced, priced = int(roles["unpriced"].sum()), float(roles["cost"].sum())
    return {"total": None if unpriced else priced, "priced": priced, "unpriced_calls": unpriced, "roles": plain(roles)}


_LATENCY = """
    SELECT agent, median(latency_ms) AS p50, quantile_cont(latency_ms, 0.95) AS p95, max(latency_ms) AS max
    FROM messages JOIN conversations USING (case_id) WHERE latency_ms IS NOT NULL AND role != 'user' GROUP BY agent"""
