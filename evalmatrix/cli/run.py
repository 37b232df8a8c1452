"""`evalmatrix run`."""

from functools import partial
from typing import Annotated, Unpack

from typer import Option

import evalmatrix as em
from evalmatrix.cli.common import (
    STORE,
    AgentOption,
    ExperimentArgument,
    JsonOption,
    LogLevel,
    LogLevelOption,
    MaxTurnsOption,
    RolesBaseUrlOption,
    RolesJudgeOption,
    RolesModelOption,
    StoreOption,
    app,
    role_options,
    start_logging,
    with_flags,
)
from evalmatrix.cli.outcome import (
    MinPassRateOption,
    ReportOption,
    TranscriptsOption,
    finish,
    finish_dry_run,
    prints_aside,
    watched,
)
from evalmatrix.options import RunOptions


@app.command()
@with_flags
def run(
    path: ExperimentArgument,
    agent: AgentOption = None,
    model: RolesModelOption = None,
    user: Annotated[str | None, Option(help="The model or function that plays the user, or `human`.")] = None,
    judge: RolesJudgeOption = None,
    base_url: RolesBaseUrlOption = None,
    repeat: Annotated[int | None, Option(help="Attempts for each cell.")] = None,
    variations: Annotated[int | None, Option(help="Wordings of each brief: as written, then by a model.")] = None,
    max_turns: MaxTurnsOption = None,
    audit_at: Annotated[
        str | None, Option(metavar="turn|end", help="Judge after every turn, or once at the end with no early stop.")
    ] = None,
    sweep: Annotated[
        list[str] | None, Option(metavar="TRAIT=LEVELS", help="TRAIT=0.1,0.5 or TRAIT=FROM:TO:STEP. Repeatable.")
    ] = None,
    sample: Annotated[int | None, Option(help="Sample this many personas from the sweep, not its whole grid.")] = None,
    seed: Annotated[int | None, Option(help="The seed of that sample.")] = None,
    min_pass_rate: MinPassRateOption = None,
    baseline: Annotated[str | None, Option(help="Fail on a regression from this run or store file.")] = None,
    allow_inconclusive: Annotated[
        bool, Option("--allow-inconclusive", help="Pass if the comparison with the baseline is inconclusive.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the matrix, and estimate calls, tokens and cost.")] = False,
    watch: Annotated[bool, Option("--watch", help="Print each message, call and finding as it happens.")] = False,
    report: ReportOption = None,
    transcripts: TranscriptsOption = True,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
    log_level: LogLevelOption = LogLevel.warning,
    **options: Unpack[RunOptions],
) -> None:
    """Run every persona against every scenario.

    Exits 0 if everything passed, 1 if something failed, and 2 if coverage is incomplete or the input is wrong.
    """
    from evalmatrix.spec.model import HUMAN
    from evalmatrix.spec.sweep import parse_sweep_options

    start_logging(log_level)
    models = role_options(base_url, model=model, user=user, judge=judge)
    overrides = {
        "agent": agent,
        **models,
        **({"user": HUMAN} if user == HUMAN else {}),  # who has no `base_url`
        "repeat": repeat,
        "variations": variations,
        "max_turns": max_turns,
        "audit_at": audit_at,
        "min_pass_rate": min_pass_rate,
        "sweep": parse_sweep_options(sweep or [], sample, seed) or None,
    }
    experiment, base = em.load_experiment(path, overrides), None
    if baseline:
        from evalmatrix.render.results import load_baseline

        base = load_baseline(baseline, store)  # now, while `latest` is not yet this run
    if dry_run:
        with prints_aside(as_json):
            estimate = em.run(experiment, dry_run=True, store=store, baseline=base, **options)
        finish_dry_run(estimate, as_json=as_json)
    results = watched(partial(em.run, experiment, store=store, baseline=base, **options), store, as_json, watch=watch)
    finish(
        results,
        as_json=as_json,
        report=report,
        baseline=base,
        transcripts=transcripts,
        allow_inconclusive=allow_inconclusive,
    )
