"""What a run prints when it ends: the grid, the table by scenario, the rules, the cost and the coverage."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from rich.console import Console
from rich.text import Text

from evalmatrix.render.console import printable
from evalmatrix.render.tables import STYLES, dollars, table_of
from evalmatrix.results.gate import tally
from evalmatrix.results.overview import Overview, examples_of, overview_of
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.text import counted, shorten

_MOST_ROWS, _MOST_LISTED = 50, 10


def print_summary(console: Console, results: Snapshot) -> None:
    overview = overview_of(results)
    console.print(printable(f"\n{results.run.experiment}, run {results.run_id}"), style="bold")
    lines = [*_notes(overview, results), *_coverage(overview)]
    if len(results.outcomes):  # or else the tables would only bury the cause
        _print_tables(console, overview, results)
        lines = [_rules(overview), *_failures(results), *lines]
    for line in lines:
        console.print(printable(line), soft_wrap=True)


def _print_tables(console: Console, overview: Overview, results: Snapshot) -> None:
    cells = tally(results, ["agent", "base_persona", "persona", "scenario"]).reset_index()
    several = cells["agent"].nunique() > 1
    # A sweep's rows are its points, each over all the written personas.
    names = zip(cells["persona"], cells.pop("base_persona").fillna(""), strict=True)
    points = [persona[len(base) + 1 : -1] if persona.startswith(f"{base}[") else "" for persona, base in names]
    if swept := all(points):
        cells["persona"] = points
    for agent, own in cells.groupby("agent", sort=False):
        console.print(printable(f"\nagent {agent}") if several else "")
        grid = own.drop(columns="agent").groupby(["persona", "scenario"], sort=False).sum()
        _print_grid(console, grid, "sweep" if swept else "persona")
    if swept:
        console.print("`evalmatrix analyze` says what each swept trait does.")
    console.print()
    _print_scenarios(console, overview.scenarios, several)
    console.print()


def _print_grid(console: Console, cells: pd.DataFrame, heading: str) -> None:
    narrowest = max(len(name) for name in cells.index.get_level_values("scenario"))
    personas, scenarios = (
        _worst(cells, "persona", _MOST_ROWS),
        _worst(cells, "scenario", max(console.width // (min(narrowest, 8) + 3) - 2, 3)),
    )
    shown = cells[cells.index.isin(personas, "persona") & cells.index.isin(scenarios, "scenario")]
    marks = {key: _mark(row) for key, row in zip(shown.index, shown.to_dict("records"), strict=True)}
    rows = ([persona, *(marks.get((persona, scenario), "") for scenario in scenarios)] for persona in personas)
    console.print(table_of([heading, *scenarios], rows))
    if len(shown) < len(cells):
        console.print(f"The worst {len(shown):,} of {len(cells):,} cells. `evalmatrix report` has them all.")


def _worst(cells: pd.DataFrame, axis: str, most: int) -> list[str]:
    """The axis's names in their own order, without the best of them if there are too many."""
    trouble = (cells["cases"] - cells["passed"]).groupby(axis, sort=False).sum()
    return list(trouble.index[trouble.index.isin(trouble.nlargest(most).index)])


def _mark(cell: dict[Any, Any]) -> Text:
    still_open = cell["unknown"] + cell["missing"]
    state = "fail" if cell["failed"] else "unknown" if cell["unknown"] else "missing" if still_open else "pass"
    if cell["cases"] == 1 or still_open == cell["cases"]:
        return Text("FAIL" if state == "fail" else state, STYLES[state])
    return Text(f"{cell['passed']}/{cell['cases'] - still_open}" + f" +{still_open}?" * bool(still_open), STYLES[state])


def _print_scenarios(console: Console, scenarios: list[dict[str, Any]], several_agents: bool) -> None:
    shown = scenarios
    if len(scenarios) > _MOST_ROWS:
        shown = sorted(scenarios, key=lambda row: row["passed"] / row["cases"])[:_MOST_ROWS]
    headers = ["scenario", "variations", "passed", "no verdict", "turns", "median turn", "failed criteria"]
    rows = (
        [
            row["scenario"] + f" ({row['agent']})" * several_agents,
            row["variations"],
            f"{row['passed']:,} of {row['cases']:,}",
            row["unknown"] + row["missing"] or "",
            "" if row["mean_turns"] is None else f"{row['mean_turns']:.1f}",
            "" if row["median_turn_ms"] is None else f"{row['median_turn_ms']:,.0f} ms",
            _listed(row["failed_criteria"]) or ("goal not achieved" if row["failed"] else ""),
        ]
        for row in shown
    )
    console.print(table_of(headers, rows))
    if len(shown) < len(scenarios):
        console.print(f"The worst {len(shown)} of {len(scenarios):,} scenarios.")


def _listed(counts: dict[str, int]) -> str:
    names = [f"{shorten(name, 60)} ({count:,})" for name, count in list(counts.items())[:_MOST_LISTED]]
    return ", ".join(names + ([f"and {len(counts) - _MOST_LISTED} more"] if len(counts) > _MOST_LISTED else []))


def _rules(overview: Overview) -> str:
    if overview.rules_broken:
        return f"rules: broken: {_listed(overview.rules_broken)}"
    return "rules: all held" if overview.rules_held else "rules: none seen broken, but not all were verified"


def _failures(results: Snapshot) -> Iterator[str]:
    if len(failed := results.outcomes[results.outcomes["verdict"] == "fail"]):
        yield f"failures, for `evalmatrix show`: {_examples(examples_of(failed), len(failed))}"


def _examples(examples: list[str], cases: int) -> str:
    return ", ".join(examples) + (f" and {cases - len(examples):,} more" if cases > len(examples) else "")


def _notes(overview: Overview, results: Snapshot) -> Iterator[str]:
    if usage := overview.usage:
        calls, unpriced = (sum(role[name] for role in usage) for name in ("calls", "unpriced"))
        tokens = sum((role["tokens_in"] or 0) + (role["tokens_out"] or 0) for role in usage)
        priced = [role["cost"] for role in usage if role["cost"] is not None]
        cost = f"{'at least ' * bool(unpriced)}{dollars(sum(priced))}" if priced else "unknown"
        line = f"cost: {cost} for {counted(calls, 'model call')} and {counted(tokens, 'token')}"
        line += f"; {unpriced:,} unpriced" * bool(unpriced)
        silent = results.run.kind != "audit" and all(role["role"] != "agent" for role in usage)
        yield line + "; the agent reported no usage" * silent
    if overview.unseen_tools and len(results.outcomes):
        yield f"tools: listed but never called: {', '.join(overview.unseen_tools)}"
    if overview.superseded:
        yield f"superseded: {counted(overview.superseded, 'earlier execution')} kept on record"


def _coverage(overview: Overview) -> Iterator[str]:
    counts = overview.counts
    decided = f"{counts['passed'] + counts['failed']:,} of {counted(counts['cases'], 'case')}"
    if not overview.gaps:
        yield f"coverage: complete, {decided}"
        return
    yield f"coverage: INCOMPLETE, {decided} have a verdict"
    for gap in overview.gaps[:_MOST_LISTED]:
        yield f"  {gap.cases:,} {gap.state}: {shorten(gap.cause, 300)}\n    {_examples(gap.examples, gap.cases)}"
    if len(overview.gaps) > _MOST_LISTED:
        yield f"  and {len(overview.gaps) - _MOST_LISTED:,} more causes"
