"""`evalmatrix merge`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import evalmatrix as em
from evalmatrix.cli.common import STORE, JsonOption, LogLevel, StoreOption, app, print_json, start_logging
from evalmatrix.cli.outcome import finish
from evalmatrix.errors import InputError
from evalmatrix.text import counted


@app.command()
def merge(
    sources: Annotated[list[Path], typer.Argument(metavar="STORE...", help="The stores to read.")],
    gate: Annotated[
        bool, typer.Option("--gate", help="Print the merged run's summary, and exit as `run` does.")
    ] = False,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
) -> None:
    """Join stores into --store. The shards of one experiment become one run."""
    from evalmatrix.render.console import printable

    start_logging(LogLevel.warning)
    runs = em.merge(sources, store=store)
    if gate:
        if len(wholes := [run for run in runs if run.shards] or runs) > 1:
            raise InputError(f"--gate needs one run, and the stores made {len(wholes)}: see `evalmatrix runs`")
        finish(em.load(store, wholes[0].run_id), as_json=as_json)
    if as_json:
        print_json([asdict(run) for run in runs])
        return
    for run in runs:
        how = f"merged from {counted(len(run.shards), 'shard')}" if run.shards else "copied"
        absent = f". INCOMPLETE: no store has shard {', '.join(run.absent)}" if run.absent else ""
        print(printable(f"{run.experiment}, run {run.run_id}: {how}{absent}"))
