"""Writing a stored run as report files or as tables."""

from pathlib import Path
from typing import Annotated

import typer

from evalmatrix.cli.common import STORE, RunArgument, StoreOption, app

NoTranscripts = Annotated[bool, typer.Option("--no-transcripts", help="Leave out all conversation text and quotes.")]


@app.command()
def report(
    run: RunArgument = "latest",
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")] = Path("report"),
    baseline: Annotated[str | None, typer.Option(help="Compare with this run or store file.")] = None,
    min_pass_rate: Annotated[float | None, typer.Option(help="Pass if each scenario reaches this rate.")] = None,
    allow_inconclusive: Annotated[
        bool, typer.Option("--allow-inconclusive", help="Pass if the comparison with the baseline is inconclusive.")
    ] = False,
    as_gate: Annotated[bool, typer.Option("--gate", help="Exit with the verdict's code, as `run` does.")] = False,
    no_transcripts: NoTranscripts = False,
    store: StoreOption = STORE,
) -> None:
    """Write report.html, report.md, report.json and junit.xml."""
    from evalmatrix.render.console import printable
    from evalmatrix.render.files import write_reports
    from evalmatrix.render.results import Results
    from evalmatrix.render.wording import gate_line
    from evalmatrix.store.reader import past_replays

    results, base = Results(store, past_replays(store, run) if as_gate else run), None
    if baseline:
        from evalmatrix.render.results import load_baseline

        base = load_baseline(baseline, store)
    gate = results.gate(min_pass_rate, base, allow_inconclusive=allow_inconclusive)
    for path in write_reports(results, out, baseline=base, transcripts=not no_transcripts, gate=gate):
        print(path)
    print(printable(gate_line(gate)))
    raise typer.Exit(gate.exit_code if as_gate else 0)


@app.command()
def export(
    run: Annotated[
        str, typer.Argument(metavar="[RUN]", help="A run id, a prefix of one, 'latest' or 'all'.")
    ] = "latest",
    out: Annotated[Path, typer.Option(help="A file for one table, or a folder for all of them.")] = Path("export"),
    table: Annotated[str | None, typer.Option(help="The table to write; for a file, conversations by default.")] = None,
    file_format: Annotated[
        str | None, typer.Option("--format", help="csv, parquet or jsonl. By default the file's extension, or csv.")
    ] = None,
    no_transcripts: NoTranscripts = False,
    store: StoreOption = STORE,
) -> None:
    """Write a run's tables as CSV, Parquet or JSONL."""
    from evalmatrix.render.export import export as write

    for path in write(store, out, run=run, table=table, file_format=file_format, transcripts=not no_transcripts):
        print(path)
