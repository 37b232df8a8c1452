"""`calibrate`, `label` and `review`: how far to trust the judge and the simulated user."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import typer
from typer import Option

import evalmatrix as em
from evalmatrix.cli.common import (
    STORE,
    BaseUrlOption,
    JsonOption,
    JudgeOption,
    KeyOption,
    RedactOption,
    RunArgument,
    StoreOption,
    app,
    model_option,
    print_json,
    print_problem,
    with_flags,
)
from evalmatrix.options import LimitOptions
from evalmatrix.text import counted

if TYPE_CHECKING:
    from evalmatrix.messages import Message
    from evalmatrix.spec.criterion import Criterion
    from evalmatrix.spec.scenario import Scenario

_ANSWERS = {"y": True, "yes": True, "n": False, "no": False, "u": None, "unsure": None}


@app.command()
@with_flags
def calibrate(
    labels: Annotated[str, typer.Argument(help="A JSONL file of labelled conversations, or a labelled run.")],
    judge: JudgeOption = None,
    base_url: BaseUrlOption = None,
    api_key_env: KeyOption = None,
    turn_by_turn: Annotated[bool, Option("--turn-by-turn", help="Audit after each turn, as a live run does.")] = False,
    default_type: Annotated[str, Option(help="The type of the criteria that name none.")] = "must_happen",
    redact: RedactOption = None,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
    **options: Unpack[LimitOptions],
) -> None:
    """Measure a judge against labelled conversations, and list where they disagree."""
    from evalmatrix.engine.stored import is_run_name

    source = em.load(store, labels) if is_run_name(labels) else labels
    model = model_option(judge, base_url, api_key_env, "--judge")
    found = em.calibrate(
        source, judge=model, turn_by_turn=turn_by_turn, default_type=default_type, redact=redact, store=store, **options
    )
    _print(found, as_json)


@app.command()
def label(
    run: RunArgument = "latest",
    sample: Annotated[int, Option(min=0, help="Stop when this many conversations have labels.")] = 50,
    export: Annotated[
        Path | None, Option(metavar="FILE", help="Ask nothing, and write the labels so far for `calibrate`.")
    ] = None,
    store: StoreOption = STORE,
) -> None:
    """Label a random sample of a run, blind to its verdicts, so that `analyze` can correct for the judge's errors."""
    from evalmatrix.trust.label import export_labels

    results = em.load(store, run)
    if export:
        print(f"Wrote the labels of {counted(export_labels(results, export), 'conversation')} to {export}.")
    else:
        count = counted(em.label(results, _ask_person, sample=sample), "labelled conversation")
        print(f"\nRun {results.run_id} has {count}. `evalmatrix analyze` corrects its pass rate with them.")


@app.command()
@with_flags
def review(
    run: RunArgument = "latest",
    model: Annotated[str | None, Option("--model", "--judge", help="The reviewer.  [default: the run's judge]")] = None,
    base_url: BaseUrlOption = None,
    api_key_env: KeyOption = None,
    sample: Annotated[int | None, Option(min=1, help="Review only this many conversations, chosen at random.")] = None,
    redact: RedactOption = None,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
    **options: Unpack[LimitOptions],
) -> None:
    """Have a model look for invented facts, abandoned goals, traits not acted and prohibitions never tested."""

    reviewer = model_option(model, base_url, api_key_env)
    _print(em.review(em.load(store, run), model=reviewer, sample=sample, redact=redact, **options), as_json)


def _print(figures: Any, as_json: bool) -> None:
    from evalmatrix.render.console import new_console
    from evalmatrix.render.sections import print_sections

    if as_json:
        print_json(figures.to_dict())
    else:
        print_sections(new_console(), figures.sections())
    if stopped := getattr(figures, "stopped", None):
        print_problem("stopped", stopped)
        raise typer.Exit(2)


def _ask_person(
    messages: "list[Message]", scenario: "Scenario", criteria: "list[Criterion]"
) -> list[bool | None] | None:
    from evalmatrix.render.console import new_console
    from evalmatrix.render.sections import one_line
    from evalmatrix.render.terminal import print_message

    console = new_console()
    console.rule()
    for name, text in (("The user knew", scenario.context), ("Ground truth", scenario.ground_truth)):
        if text:
            console.print(one_line(f"{name}: {text}"), style="dim", soft_wrap=True)
    for message in messages:
        print_message(console, message)
    answers = []
    for criterion in criteria:
        question = "Is this true of the whole conversation?" if criterion.type == "must_hold" else "Did this occur?"
        console.print(one_line(f"{question} {criterion.description}"), style="bold", soft_wrap=True)
        if (answer := _typed_answer()) not in _ANSWERS:
            return None
        answers.append(_ANSWERS[answer])
    return answers


def _typed_answer() -> str:
    try:
        while (answer := input("[y]es, [n]o, [u]nsure or [q]uit: ").strip().lower()) not in (*_ANSWERS, "q", "quit"):
            pass
    except (EOFError, KeyboardInterrupt):
        return "quit"
    return answer
