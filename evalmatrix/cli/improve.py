"""`generate`, `triage`, `harden` and `replay`."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Unpack

import typer
from typer import Argument, Option

import evalmatrix as em
from evalmatrix.cli.common import (
    STORE,
    JsonOption,
    KeyOption,
    LogLevel,
    LogLevelOption,
    RedactOption,
    RunArgument,
    StoreOption,
    app,
    model_option,
    print_json,
    print_problem,
    start_logging,
    with_flags,
)
from evalmatrix.cli.outcome import finish, prints_aside, watched
from evalmatrix.errors import InputError
from evalmatrix.options import LimitOptions

_Author = Annotated[str | None, Option(help="The model to ask.  [default: the experiment's judge]")]
_BaseUrl = Annotated[str | None, Option(help="The OpenAI-protocol endpoint of --model.")]
_Experiment = Annotated[Path | None, Option(help="The run's experiment, if its file has moved.")]


@app.command()
@with_flags
def generate(
    path: Annotated[Path | None, Argument(help="An experiment or a policy.  [default: this folder's]")] = None,
    n: Annotated[int, Option("--n", "-n", help="How many, the control included.")] = 5,
    personas: Annotated[bool, Option("--personas", help="Write personas in place of scenarios.")] = False,
    focus: Annotated[str | None, Option(help="What they should be about.")] = None,
    documents: Annotated[list[Path] | None, Option("--from", help="A policy, prompt, data or log. Repeatable.")] = None,
    agent: Annotated[str | None, Option(help="The agent to read, as module:attribute.")] = None,
    model: _Author = None,
    base_url: _BaseUrl = None,
    out: Annotated[Path | None, Option(help="A new file.  [default: generated-scenarios.yaml or -personas]")] = None,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
    log_level: LogLevelOption = LogLevel.warning,
    **options: Unpack[LimitOptions],
) -> None:
    """Have a model propose scenarios or personas, as a file to review. Exits 2 if it gave fewer than asked."""
    from evalmatrix.assist.text import generated_json, print_generated
    from evalmatrix.render.console import new_console

    start_logging(log_level)
    if path and path.suffix.lower() in (".md", ".txt"):
        documents, path = [path, *(documents or [])], None
    if path is None and any(Path().glob("experiment.*")):
        path = Path()
    with redirect_stdout(sys.stderr):  # the agent's module may print
        result = em.generate(
            path,
            n=n,
            personas=personas,
            focus=focus,
            documents=documents or [],
            agent=agent,
            model=model_option(model, base_url),
            out=out or f"generated-{'personas' if personas else 'scenarios'}.yaml",
            store=store,
            **options,
        )
    if as_json:
        print_json(generated_json(result))
    else:
        print_generated(new_console(), result)
    raise typer.Exit(2 if result.shortfall else 0)


@app.command()
@with_flags
def triage(
    run: RunArgument = "latest",
    model: Annotated[
        str | None, Option("--model", "--judge", help="The model that reads the failures.  [default: the run's judge]")
    ] = None,
    no_model: Annotated[bool, Option("--no-model", help="Group only by what code knows, at no cost.")] = False,
    base_url: _BaseUrl = None,
    api_key_env: KeyOption = None,
    redact: RedactOption = None,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
    log_level: LogLevelOption = LogLevel.warning,
    **options: Unpack[LimitOptions],
) -> None:
    """Say why a run's cases failed, as a few causes. Exits 2 if a model left some failure unsorted."""
    from evalmatrix.assist.text import print_triage
    from evalmatrix.render.console import new_console

    start_logging(log_level)
    if no_model and model:
        raise InputError("give --model or --no-model, not both")
    reader = False if no_model else model_option(model, base_url, api_key_env)
    with redirect_stdout(sys.stderr):
        announce = partial(print_problem, "triage")
        result = em.triage(run, store=store, model=reader, redact=redact, announce=announce, **options)
    if as_json:
        print_json(asdict(result))
    else:
        print_triage(new_console(), result)
    raise typer.Exit(2 if result.shortfall else 0)


@app.command()
@with_flags
def harden(
    run: RunArgument = "latest",
    model: _Author = None,
    base_url: _BaseUrl = None,
    experiment: _Experiment = None,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
    log_level: LogLevelOption = LogLevel.warning,
    **options: Unpack[LimitOptions],
) -> None:
    """Recommend changes to the agent for each cause of failure. Exits 2 if the model had none for some cause."""
    from evalmatrix.assist.text import print_hardening
    from evalmatrix.render.console import new_console

    start_logging(log_level)
    with redirect_stdout(sys.stderr):
        result = em.harden(run, store=store, model=model_option(model, base_url), experiment=experiment, **options)
    if as_json:
        print_json(asdict(result) | {"shortfall": result.shortfall})
    else:
        print_hardening(new_console(), result)
    raise typer.Exit(2 if result.shortfall else 0)


@app.command()
@with_flags
def replay(
    case: Annotated[str, Argument(help="A case id or a unique prefix of one.")],
    turn: Annotated[int | None, Option(help="Where to fork.  [default: at the first violation, or 1]")] = None,
    repeat: Annotated[int | None, Option(help="How many times to go on from there.  [default: 1]")] = None,
    agent: Annotated[str | None, Option(help="Another agent, as module:attribute.")] = None,
    resend: Annotated[bool, Option("--resend", help="Have even a plain function answer the earlier turns.")] = False,
    save: Annotated[
        Path | None,
        Option(help="Write it to this new file as a scripted scenario. Alone, it plays nothing."),
    ] = None,
    run: Annotated[str, Option(help="The run that holds the case. Replays are not 'latest'.")] = "latest",
    experiment: _Experiment = None,
    model: Annotated[str | None, Option(help="Another model to play the user and judge.")] = None,
    base_url: _BaseUrl = None,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
    log_level: LogLevelOption = LogLevel.warning,
    **options: Unpack[LimitOptions],
) -> None:
    """Fork a stored conversation at a turn and go on with today's agent. Exits as `run` does."""
    from evalmatrix.assist.text import print_replay
    from evalmatrix.files.yaml_text import check_free
    from evalmatrix.render.console import new_console, printable

    start_logging(log_level)
    origin: dict[str, Any] = {"run": run, "store": store, "experiment": experiment}
    results = None
    if save:
        check_free(save)
    if not save or resend or (turn, repeat, agent) != (None, None, None):
        fork: dict[str, Any] = {"turn": turn, "repeat": 1 if repeat is None else repeat, "resend": resend}
        call = partial(em.replay, case, agent=agent, model=model_option(model, base_url), **fork, **origin, **options)
        results = watched(call, store, as_json)
    if save:
        with prints_aside(as_json):
            scenario = em.save_regression(case, save, **origin)
            print(printable(f"Wrote scenario {scenario.name} to {save}. Add the file to the experiment's `scenarios`."))
    if results:
        if not as_json and (forked := results.run.details.replay):
            print_replay(new_console(), em.load(store, forked["run_id"]).conversation(forked["case_id"]), results)
        finish(results, as_json=as_json)
    if as_json:
        print_json({"path": save, "scenario": scenario.name})
