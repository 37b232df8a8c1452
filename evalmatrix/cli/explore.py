"""`evalmatrix explore`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Unpack

import typer
from typer import Option

import evalmatrix as em
from evalmatrix.cli.common import (
    STORE,
    JsonOption,
    LogLevel,
    LogLevelOption,
    StoreOption,
    app,
    model_option,
    start_logging,
    with_flags,
)
from evalmatrix.cli.outcome import ReportOption, TranscriptsOption, finish, watched
from evalmatrix.options import ExploreOptions


@app.command()
@with_flags
def explore(
    path: Annotated[Path, typer.Argument(help="An experiment file, its folder, or another tool's scenario files.")],
    budget: Annotated[int | None, Option(help="Conversations in all, to search and confirm.  [default: 300]")] = None,
    seed: Annotated[int | None, Option(help="The seed of the search.  [default: 0]")] = None,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="TRAIT=LEVELS", help="Search only these: TRAIT=FROM:TO or TRAIT=A,B. Repeatable."),
    ] = None,
    agent: Annotated[str | None, Option(help="The agent to test: module:attribute, or an OpenAI-protocol URL.")] = None,
    model: Annotated[str | None, Option(help="The model that plays the user and judges.")] = None,
    user: Annotated[str | None, Option(help="The model or function that plays the user.")] = None,
    judge: Annotated[str | None, Option(help="The model that judges.")] = None,
    base_url: Annotated[str | None, Option(help="The OpenAI-protocol endpoint of the models named here.")] = None,
    max_turns: Annotated[int | None, Option(help="The most turns in one conversation.")] = None,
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
    model_option(model or user or judge, base_url, flag="--model, --user or --judge")
    roles = {"model": model, "user": user, "judge": judge}
    models = {role: model_option(name, base_url) for role, name in roles.items() if name}
    experiment = em.load_experiment(path, {"agent": agent, **models, "max_turns": max_turns})
    narrowed = parse_sweep_options(sweep or [])
    search = partial(em.explore, experiment, budget=budget, seed=seed, sweep=narrowed, out=out, store=store, **options)
    results = watched(search, store, as_json)
    written = out or personas_file(results)
    finish(
        results, as_json=as_json, report=report, transcripts=transcripts, personas=written if written.exists() else None
    )
