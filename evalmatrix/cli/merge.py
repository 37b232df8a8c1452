"""`evalmatrix merge`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

import evalmatrix as em
from evalmatrix.cli.common import STORE, JsonOption, LogLevel, StoreOption, app, print_json, start_logging
from evalmatrix.cli.outcome import finish, gate_of, outcome_json
from evalmatrix.text import counted

if TYPE_CHECKING:
    from evalmatrix.engine.merge import Merged
    from evalmatrix.render.results import Results


@app.command()
def merge(
    sources: Annotated[list[Path], typer.Argument(metavar="STORE...", help="The stores to read.")],
    gate: Annotated[
        bool, typer.Option("--gate", help="Print each run's summary, and exit as the worst of them would.")
    ] = False,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
) -> None:
    """Join stores into --store. The shards of one experiment become one run."""
    from evalmatrix.render.console import printable

    start_logging(LogLevel.warning)
    runs = em.merge(sources, store=store)
    if gate:
        if len(runs) == 1:
            finish(em.load(store, runs[0].run_id), as_json=as_json)
        _gate_all([(run, em.load(store, run.run_id)) for run in runs], as_json)
    if as_json:
        print_json([asdict(run) for run in runs])
        return
    for run in runs:
        how = f"merged from {counted(len(run.shards), 'shard')}" if run.shards else "copied"
        absent = f". INCOMPLETE: no store has shard {', '.join(run.absent)}" if run.absent else ""
        print(printable(f"{run.experiment}, run {run.run_id}: {how}{absent}"))


def _gate_all(runs: "list[tuple[Merged, Results]]", as_json: bool) -> NoReturn:
    from evalmatrix.render.console import new_console, printable
    from evalmatrix.render.terminal import print_summary
    from evalmatrix.render.wording import gate_line
    from evalmatrix.results.gate import all_of

    # The gate of a merged run covers the earlier runs of its shards.
    gates = [(results, gate_of(results)) for run, results in runs if not run.run_again]
    worst = all_of([replace(gate, reason=f"{gate.reason} ({r.run.experiment}, run {r.run_id})") for r, gate in gates])
    if as_json:
        each = [outcome_json(results, gate) for results, gate in gates]
        print_json({"exit_code": worst.exit_code, "reason": worst.reason, "runs": each})
    else:
        console = new_console()
        for results, _ in gates:
            print_summary(console, results)
        console.print(printable(gate_line(worst)), style="bold", soft_wrap=True)
    raise typer.Exit(worst.exit_code)
