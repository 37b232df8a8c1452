"""`evalmatrix explore`."""

from functools import partial
from pathlib import Path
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
from evalmatrix.cli.outcome import ReportOption, TranscriptsOption, finish, watched
from evalmatrix.options import ExploreOptions


@app.command()
@with_flags
def explore(
    path: ExperimentArgument,
    budget: Annotated[int | None, Option(help="Conversations in all, to search and confirm.  [default: 300]")] = None,
    seed: Annotated[int | None, Option(help="The seed of the search.  [default: 0]")] = None,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="TRAIT=LEVELS", help="Search only these: TRAIT=FROM:TO or TRAIT=A,B. Repeatable."),
    ] = None,
    agent: AgentOption = None,
    model: RolesModelOption = None,
    user: Annotated[str | None, Option(help="The model or function that plays the user.")] = None,
    judge: RolesJudgeOption = None,
    base_url: RolesBaseUrlOption = None,
    max_turns: MaxTurnsOption = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="A new YAML file for the breaking personas. By default beside the store."),
    ] = None,
    report: ReportOption = None,
    transcripts: TranscriptsOption = True,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
    log_level: LogLevelOption = LogLevel.warning,
    **options: Unpack[ExploreOptions],
) -> None:
    """Search for the users who break the agent, and confirm each find on fresh conversations.

    Exits 1 if a weakness is confirmed, 0 if none is, and 2 if the search stopped or has too few verdicts.
    """
    from evalmatrix.assist.explore import personas_file
    from evalmatrix.spec.sweep import parse_sweep_options

    start_logging(log_level)
    models = role_options(base_url, model=model, user=user, judge=judge)
    experiment = em.load_experiment(path, {"agent": agent, **models, "max_turns": max_turns})
    narrowed = parse_sweep_options(sweep or [])
    search = partial(em.explore, experiment, budget=budget, seed=seed, sweep=narrowed, out=out, store=store, **options)
    results = watched(search, store, as_json)
    written = out or personas_file(results)
    finish(
        results, as_json=as_json, report=report, transcripts=transcripts, personas=written if written.exists() else None
    )
