"""`evalmatrix audit`."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Unpack

import typer
from typer import Option

import evalmatrix as em
from evalmatrix.cli.common import (
    STORE,
    BaseUrlOption,
    JsonOption,
    JudgeOption,
    KeyOption,
    LogLevel,
    LogLevelOption,
    RedactOption,
    StoreOption,
    app,
    model_option,
    print_json,
    start_logging,
    with_flags,
)
from evalmatrix.cli.outcome import MinPassRateOption, ReportOption, TranscriptsOption, finish, prints_aside, watched
from evalmatrix.options import AuditOptions


@app.command()
@with_flags
def audit(
    source: Annotated[
        str, typer.Argument(help="A file or folder of conversations, a run id or a prefix of one, or 'latest'.")
    ],
    criteria: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A list of criteria, or one experiment. Repeatable.")
    ] = None,
    judge: JudgeOption = None,
    base_url: BaseUrlOption = None,
    api_key_env: KeyOption = None,
    redact: RedactOption = None,
    min_pass_rate: MinPassRateOption = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what was understood, and estimate the cost.")] = False,
    report: ReportOption = None,
    transcripts: TranscriptsOption = True,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
    log_level: LogLevelOption = LogLevel.warning,
    **options: Unpack[AuditOptions],
) -> None:
    """Judge recorded conversations, or a stored run again, without calling the agent.

    Without criteria, a file's recorded rewards become its verdicts. The exit codes are those of `run`.
    """
    start_logging(log_level)
    model = model_option(judge, base_url, api_key_env, "--judge")
    criteria = criteria or None
    if dry_run:
        from evalmatrix.engine.estimate_text import print_preview
        from evalmatrix.render.console import new_console

        with prints_aside(as_json):
            seen = em.audit(source, criteria, dry_run=True, judge=model, redact=redact, store=store, **options)
        if as_json:
            print_json(asdict(seen))
        else:
            print_preview(new_console(), seen)
        return
    call = partial(
        em.audit, source, criteria, judge=model, redact=redact, min_pass_rate=min_pass_rate, store=store, **options
    )
    finish(watched(call, store, as_json), as_json=as_json, report=report, transcripts=transcripts)
