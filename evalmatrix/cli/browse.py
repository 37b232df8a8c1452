"""`runs`, `show`, `override` and `sql`: looking into a store, and reviewing it."""

from typing import Annotated, Any

import typer

from evalmatrix.cli.common import STORE, JsonOption, StoreOption, app, print_json

_MOST_ROWS = 500


@app.command()
def runs(store: StoreOption = STORE, as_json: JsonOption = False) -> None:
    """List the runs in the store, newest first."""
    from evalmatrix.store.counts import RUN_LIST
    from evalmatrix.store.sql import select

    columns, rows = select(store, RUN_LIST)
    if not as_json:
        rows = [_run_row(dict(zip(columns, row, strict=True))) for row in rows]
        columns = ["run", "experiment", "kind", "started (UTC)", "pass rate", "cases", "state"]
    _print_rows(columns, rows, as_json)


def _run_row(run: dict[str, Any]) -> list[str]:
    from evalmatrix.results.formatting import percent

    counts = [f"{run[name]:,} {name}" for name in ("passed", "failed", "unknown", "missing") if run[name]]
    return [
        run["run_id"],
        run["experiment"] + (f": {run['label']}" if run["label"] else ""),
        run["kind"],
        run["started_at"][:16],
        "" if run["pass_rate"] is None else percent(run["pass_rate"]),
        ", ".join(counts),
        "stopped" if run["stopped"] else "done" if run["finished_at"] else "unfinished",
    ]


@app.command()
def show(
    case: Annotated[str | None, typer.Argument(help="A case id or a unique prefix. Without it: the summary.")] = None,
    run: Annotated[str, typer.Option(help="A run id, a unique prefix of one, or 'latest'.")] = "latest",
    store: StoreOption = STORE,
    as_json: JsonOption = False,
) -> None:
    """Print one conversation with its findings, or a run's summary."""
    from dataclasses import asdict

    from evalmatrix.render.console import new_console
    from evalmatrix.render.terminal import print_conversation, print_summary
    from evalmatrix.results.snapshot import Snapshot
    from evalmatrix.store.reader import names_a_run

    if case and names_a_run(store, case):
        run = case
        case = None
    results = Snapshot(store, run)
    if as_json:
        print_json(asdict(results.conversation(case)) if case else results.summary.to_dict())
    elif case:
        print_conversation(new_console(), results.conversation(case))
    else:
        print_summary(new_console(), results)


@app.command()
def override(
    case: Annotated[str, typer.Argument(help="A case id or a unique prefix.")],
    criterion: Annotated[str, typer.Argument(help="A criterion's id, or `goal`.")],
    status: Annotated[str, typer.Option(metavar="met|broken", help="What the finding should have been.")],
    note: Annotated[str, typer.Option(metavar="TEXT", help="Why. It is shown wherever the finding is.")],
    run: Annotated[str, typer.Option(help="A run id, a unique prefix of one, or 'latest'.")] = "latest",
    store: StoreOption = STORE,
) -> None:
    """Disagree with a finding. The verdict follows, and the original stays on record."""
    from evalmatrix.render.console import printable
    from evalmatrix.render.corrections import override_lines
    from evalmatrix.trust.override import override_finding

    new = override_finding(store, run, case, criterion, status, note)
    print(printable("\n".join(f"overridden: {line}" for line in override_lines(new))))
    print(printable(f"case {new.case_id} of run {new.run_id} is now {new.verdict}: {new.reason}"))


@app.command()
def sql(
    query: Annotated[str, typer.Argument(help="One SELECT statement.")],
    store: StoreOption = STORE,
    as_json: JsonOption = False,
) -> None:
    """Query the store, runs in progress included."""
    from evalmatrix.store.sql import select

    _print_rows(*select(store, query), as_json)


def _print_rows(columns: list[str], rows: list[list[Any]], as_json: bool) -> None:
    if as_json:
        print_json([dict(zip(columns, row, strict=True)) for row in rows])
        return
    from evalmatrix.render.console import new_console, table_of
    from evalmatrix.text import as_text

    console = new_console()
    console.print(table_of(columns, ([as_text(value) for value in row] for row in rows[:_MOST_ROWS])))
    if len(rows) > _MOST_ROWS:
        console.print(f"The first {_MOST_ROWS} of {len(rows):,} rows. --json prints them all.")
