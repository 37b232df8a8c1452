"""`generate`, `harden` and `replay`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from evalmatrix.cli.common import (
    STORE,
    JsonOption,
    LogLevel,
    LogLevelOption,
    RunArgument,
    StoreOption,
    app,
    model_option,
    print_json,
    start_logging,
)
from evalmatrix.cli.outcome import carry_out, finish
from evalmatrix.errors import InputError

_Author = Annotated[str | None, Option(help="The model to ask.  [default: the experiment's judge]")]
_BaseUrl = Annotated[str | None, Option(help="The OpenAI-protocol endpoint of --model.")]
_Experiment = Annotated[Path | None, Option(help="The run's experiment, if its file has moved.")]


@app.command()
def generate(
    path: Annotated[Path | None, Argument(help="An experiment or a policy.  [default: this folder's]")] = None,
    n: Annotated[int, Option("--n", "-n", help="How many, the control included.")] = 5,
    personas: Annotated[bool, Option("--personas", help="Write personas in place of scenarios.")] = False,
    focus: Annotated[str | None, Option(help="What they should be about.")] = None,
    documents: Annotated[list[Path] | None, Option("--from", help="A policy or a prompt, as text. Repeatable.")] = None,
    agent: Annotated[str | None, Option(help="The agent to read, as module:attribute.")] = None,
    model: _Author = None,
    base_url: _BaseUrl = None,
    out: Annotated[Path | None, Option(help="A new file.  [default: generated-scenarios.yaml or -personas]")] = None,
    as_json: JsonOption = False,
    log_level: LogLevelOption = LogLevel.warning,
) -> None:
    """Have a model propose scenarios or personas, as a file to review. Exits 2 if it gave fewer than asked."""
    from evalmatrix.assist.generate import generate
    from evalmatrix.assist.text import generated_json, print_generated
    from evalmatrix.render.console import new_console

    start_logging(log_level)
    if path and path.suffix.lower() in (".md", ".txt"):
        documents, path = [path, *(documents or [])], None
    if path is None and any(Path().glob("experiment.*")):
        path = Path()
    with redirect_stdout(sys.stderr):  # the agent's module may print
        result = generate(
            path,
            n=n,
            personas=personas,
            focus=focus,
            documents=documents or [],
            agent=agent,
            model=_model(model, base_url),
            out=out or f"generated-{'personas' if personas else 'scenarios'}.yaml",
        )
    if as_json:
        print_json(generated_json(result))
    else:
        print_generated(new_console(), result)
    raise typer.Exit(2 if result.shortfall else 0)


@app.command()
def harden(
    run: RunArgument = "latest",
    model: _Author = None,
    base_url: _BaseUrl = None,
    experiment: _Experiment = None,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
    log_level: LogLevelOption = LogLevel.warning,
) -> None:
    """Group a run's failures and recommend changes to the agent. Exits 2 if the model had none for some group."""
    from dataclasses import asdict

    from evalmatrix.assist.harden import harden
    from evalmatrix.assist.text import print_hardening
    from evalmatrix.render.console import new_console

    start_logging(log_level)
    with redirect_stdout(sys.stderr):
        result = harden(run, store=store, model=_model(model, base_url), experiment=experiment)
    if as_json:
        print_json(asdict(result) | {"shortfall": result.shortfall})
    else:
        print_hardening(new_console(), result)
    raise typer.Exit(2 if result.shortfall else 0)


@app.command()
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
) -> None:
    """Fork a stored conversation at a turn and go on with today's agent. Exits as `run` does."""
    from evalmatrix.api import load
    from evalmatrix.assist.replay import Recording
    from evalmatrix.assist.text import print_replay
    from evalmatrix.render.console import new_console, printable
    from evalmatrix.render.progress import RunProgress

    start_logging(log_level)
    progress = RunProgress()
    plays = not save or resend or (turn, repeat, agent) != (None, None, None)
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        recording = Recording(case, store, run, experiment, {"agent": agent, "model": _model(model, base_url)})
        launch = recording.launch(turn, 1 if repeat is None else repeat, resend, progress) if plays else None
        if save:
            scenario = recording.save(save)
            print(printable(f"Wrote scenario {scenario.name} to {save}. Add the file to the experiment's `scenarios`."))
        if launch:
            carry_out(launch, progress)
    if launch:
        results = load(store, launch.run.run_id)
        if not as_json:
            print_replay(new_console(), recording.conversation, results)
        finish(results, as_json=as_json)
    if as_json:
        print_json({"path": save, "scenario": scenario.name})


def _model(name: str | None, base_url: str | None) -> Any:
    if base_url and not name:
        raise InputError("--base-url needs the model's name too: add --model")
    return model_option(name, base_url)
