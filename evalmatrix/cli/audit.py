"""`evalmatrix audit`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from evalmatrix.cli.common import STORE, JsonOption, LogLevel, LogLevelOption, StoreOption, app, start_logging
from evalmatrix.cli.judging import BaseUrlOption, ConcurrencyOption, JudgeOption, KeyOption, RedactOption, judge_of
from evalmatrix.cli.outcome import MinPassRateOption, ReportOption, TranscriptsOption, carry_out, finish


@app.command()
def audit(
    source: Annotated[
        str, typer.Argument(help="A file or folder of conversations, a run id or a prefix of one, or 'latest'.")
    ],
    criteria: Annotated[Path | None, Option(metavar="FILE", help="A list of criteria.")] = None,
    judge: JudgeOption = None,
    base_url: BaseUrlOption = None,
    api_key_env: KeyOption = None,
    redact: RedactOption = None,
    concurrency: ConcurrencyOption = None,
    min_pass_rate: MinPassRateOption = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the latest audit.")] = False,
    report: ReportOption = None,
    transcripts: TranscriptsOption = True,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
    log_level: LogLevelOption = LogLevel.warning,
) -> None:
    """Judge recorded conversations, or a stored run again, without calling the agent.

    Without criteria, a file's recorded rewards become its verdicts. The exit codes are those of `run`.
    """
    import sys
    from contextlib import redirect_stdout

    from evalmatrix.api import load
    from evalmatrix.engine.audit import Auditing
    from evalmatrix.render.progress import RunProgress

    start_logging(log_level)
    options = {"redact": redact, "concurrency": concurrency, "min_pass_rate": min_pass_rate, "resume": resume}
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        progress = RunProgress()
        auditing = Auditing(
            source, criteria, store, options | {"judge": judge_of(judge, base_url, api_key_env)}, progress
        )
        carry_out(auditing, progress)
    finish(load(store, auditing.run.run_id), as_json=as_json, report=report, transcripts=transcripts)
