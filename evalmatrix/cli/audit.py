"""`evalmatrix audit`."""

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
    start_logging,
    with_flags,
)
from evalmatrix.cli.outcome import MinPassRateOption, ReportOption, TranscriptsOption, finish, watched
from evalmatrix.options import AuditOptions


@app.command()
@with_flags
def audit(
    source: Annotated[
        str, typer.Argument(help="A file or folder of conversations, a run id or a prefix of one, or 'latest'.")
    ],
    criteria: Annotated[Path | None, Option(metavar="FILE", help="A list of criteria, or an experiment.")] = None,
    judge: JudgeOption = None,
    base_url: BaseUrlOption = None,
    api_key_env: KeyOption = None,
    redact: RedactOption = None,
    min_pass_rate: MinPassRateOption = None,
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
    call = partial(
        em.audit, source, criteria, judge=model, redact=redact, min_pass_rate=min_pass_rate, store=store, **options
    )
    finish(watched(call, store, as_json), as_json=as_json, report=report, transcripts=transcripts)
