"""`evalmatrix run`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from evalmatrix.cli.common import STORE, JsonOption, LogLevel, LogLevelOption, StoreOption, app, start_logging
from evalmatrix.cli.outcome import MinPassRateOption, ReportOption, TranscriptsOption, carry_out, finish, finish_dry_run


@app.command()
def run(
    path: Annotated[Path, typer.Argument(help="An experiment file, its folder, or another tool's scenario files.")],
    agent: Annotated[str | None, Option(help="The agent to test: module:attribute, or an OpenAI-protocol URL.")] = None,
    model: Annotated[str | None, Option(help="The model that plays the user and judges.")] = None,
    user: Annotated[str | None, Option(help="The model or function that plays the user.")] = None,
    judge: Annotated[str | None, Option(help="The model that judges.")] = None,
    base_url: Annotated[str | None, Option(help="The OpenAI-protocol endpoint of the models named here.")] = None,
    repeat: Annotated[int | None, Option(help="Attempts for each cell.")] = None,
    variations: Annotated[int | None, Option(help="Wordings of each brief: as written, then by a model.")] = None,
    max_turns: Annotated[int | None, Option(help="The most turns in one conversation.")] = None,
    filters: Annotated[
        list[str] | None,
        Option("--filter", metavar="NAME", help="An agent, persona, scenario or tag, or AXIS=NAME. Repeatable."),
    ] = None,
    sweep: Annotated[
        list[str] | None, Option(metavar="TRAIT=LEVELS", help="TRAIT=0.1,0.5 or TRAIT=FROM:TO:STEP. Repeatable.")
    ] = None,
    sample: Annotated[int | None, Option(help="Sample this many personas from the sweep, not its whole grid.")] = None,
    seed: Annotated[int | None, Option(help="The seed of that sample.")] = None,
    concurrency: Annotated[int | None, Option(help="A cap on conversations at once.  [default: 256]")] = None,
    min_pass_rate: MinPassRateOption = None,
    baseline: Annotated[str | None, Option(help="Fail on a regression from this run or store file.")] = None,
    allow_inconclusive: Annotated[
        bool, Option("--allow-inconclusive", help="Pass if the comparison with the baseline is inconclusive.")
    ] = False,
    until_decided: Annotated[bool, Option("--until-decided", help="Repeat only while the gate is open.")] = False,
    resume: Annotated[bool, Option("--resume", help="Go on with this experiment's latest run.")] = False,
    retry_agent_errors: Annotated[
        bool, Option("--retry-agent-errors", help="With --resume, also play cases where the agent crashed or hung.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the matrix, and estimate calls, tokens and cost.")] = False,
    max_cost: Annotated[float | None, Option(help="Stop before all roles together pass this many US dollars.")] = None,
    max_tokens: Annotated[int | None, Option(help="Stop before all roles together pass this many tokens.")] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Play only part I of N, counting from 1.")] = None,
    workers: Annotated[int | None, Option(help="Play in this many local processes.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Play on this Dask cluster.")] = None,
    report: ReportOption = None,
    transcripts: TranscriptsOption = True,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
    log_level: LogLevelOption = LogLevel.warning,
) -> None:
    """Run every persona against every scenario.

    Exits 0 if everything passed, 1 if something failed, and 2 if coverage is incomplete or the input is wrong.
    """
    import sys
    from contextlib import redirect_stdout

    from evalmatrix.api import load, run_options
    from evalmatrix.assist.origin import note_overrides
    from evalmatrix.cli.common import model_option
    from evalmatrix.engine.launch import Launch
    from evalmatrix.errors import InputError
    from evalmatrix.files.experiment import load_experiment
    from evalmatrix.render.progress import RunProgress
    from evalmatrix.spec.sweep import parse_sweep_options

    start_logging(log_level)
    if base_url and not (model or user or judge):
        raise InputError("--base-url needs the model's name too: add --model, --user or --judge")
    overrides = {
        "agent": agent,
        **{key: model_option(name, base_url) for key, name in (("model", model), ("user", user), ("judge", judge))},
        "repeat": repeat,
        "variations": variations,
        "max_turns": max_turns,
        "min_pass_rate": min_pass_rate,
        "sweep": parse_sweep_options(sweep or [], sample, seed) or None,
    }
    options = {
        "filters": filters or [],
        "concurrency": concurrency,
        "baseline": baseline,
        "until_decided": until_decided,
        "resume": resume,
        "retry_agent_errors": retry_agent_errors,
        "dry_run": dry_run,
        "max_cost": max_cost,
        "max_tokens": max_tokens,
        "shard": shard,
        "workers": workers,
        "scheduler": scheduler,
    }
    progress = RunProgress()
    # What an agent prints must not end up in the JSON.
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        launch = Launch(load_experiment(path, overrides), store, run_options(options), progress)
        note_overrides(launch.run, overrides)
        if not dry_run:
            carry_out(launch, progress)
    if dry_run:
        finish_dry_run(launch.estimate(), as_json=as_json)
    finish(
        load(store, launch.run.run_id),
        as_json=as_json,
        report=report,
        baseline=launch.baseline,
        transcripts=transcripts,
        allow_inconclusive=allow_inconclusive,
    )
