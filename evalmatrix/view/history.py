"""Every run of a store with its pass rate, and how that moved from run to run."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd

from evalmatrix.results.correction import corrected_pass_rate
from evalmatrix.results.formatting import json_data
from evalmatrix.results.frames import read_frame, rows_of
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.tables import Rate
from evalmatrix.stats.rates import rate_table
from evalmatrix.store import history as sql
from evalmatrix.store.reader import querying

MOST_POINTS, MOST_SCENARIOS = 30, 24
_CHARTED = ("run", "audit")  # a replay is one cell, and an exploration seeks out failures


@dataclass
class ListedRun:
    run_id: str
    experiment: str
    label: str | None
    kind: str
    started_at: datetime
    finished_at: datetime | None
    stopped: str | None
    git_commit: str | None
    rates: dict[str, Rate] = field(default_factory=dict)  # by agent
    overridden: int = 0
    corrected: dict[str, Any] | None = None


@dataclass
class Point:
    place: float  # from 0 for the chart's oldest run to 1 for its newest
    run: ListedRun
    rate: Rate
    comparable: bool  # it has the same cells as the chart's newest run, and a verdict for each case


@dataclass
class Trend:
    """One agent of one experiment."""

    experiment: str
    kind: str
    agent: str
    overall: list[Point]
    scenarios: dict[str, list[Point]]  # worst first, by the newest rate


def history(store: Path) -> tuple[list[ListedRun], list[Trend]]:
    """Both start with the newest."""
    with querying(store) as db:
        runs = {row["run_id"]: ListedRun(**row) for row in rows_of(read_frame(db, sql.RUNS))}
        cells = read_frame(db, sql.CELLS)
        labelled = db.execute(sql.LABELLED_RUNS).fetchall()
    for (run_id,) in labelled:
        runs[run_id].corrected = corrected_pass_rate(Snapshot(store, run_id))
    cells = cells[cells["run_id"].isin(runs)].astype(dict.fromkeys(("cases", "passed", "failed", "overridden"), int))
    if cells.empty:
        return list(runs.values()), []
    for row in json_data(rate_table(cells, ["run_id", "agent"])):
        runs[row["run_id"]].rates[row["agent"]] = Rate.from_row(row)
    for run_id, count in cells.groupby("run_id")["overridden"].sum().items():
        runs[str(run_id)].overridden = int(count)
    series: defaultdict[tuple[str, str, str], list[ListedRun]] = defaultdict(list)
    for run in runs.values():
        for agent, rate in run.rates.items():
            if run.kind in _CHARTED and rate.estimate is not None:
                series[run.experiment, run.kind, agent].append(run)
    trends = [_trend(*key, own[:MOST_POINTS][::-1], cells) for key, own in series.items() if len(own) > 1]
    return list(runs.values()), trends


def _trend(experiment: str, kind: str, agent: str, runs: list[ListedRun], cells: pd.DataFrame) -> Trend:
    """`runs` start with the oldest."""
    cells = cells[(cells["agent"] == agent) & cells["run_id"].isin([run.run_id for run in runs])]
    personas: defaultdict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))  # by run, then scenario
    for run_id, scenario, persona in cells[["run_id", "scenario", "persona"]].to_numpy():
        personas[run_id][scenario].add(persona)

    def points(rates: dict[str, Rate], played: dict[str, object]) -> list[Point]:
        shown = [(n / (len(runs) - 1), run, rates[run.run_id]) for n, run in enumerate(runs) if run.run_id in rates]
        newest = played[shown[-1][1].run_id]
        return [Point(x, run, rate, not rate.unknown and played[run.run_id] == newest) for x, run, rate in shown]

    by_scenario: defaultdict[str, dict[str, Rate]] = defaultdict(dict)
    for row in json_data(rate_table(cells, ["scenario", "run_id"]).dropna(subset="estimate")):
        by_scenario[row["scenario"]][row["run_id"]] = Rate.from_row(row)
    scenarios = {
        name: points(rates, {run_id: personas[run_id][name] for run_id in rates}) for name, rates in by_scenario.items()
    }
    worst_first = sorted(scenarios.items(), key=lambda item: (-item[1][-1].place, item[1][-1].rate.estimate))
    overall = points({run.run_id: run.rates[agent] for run in runs}, dict(personas))
    return Trend(experiment, kind, agent, overall, dict(worst_first))
