"""What `generate`, `harden` and `replay` print."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

from rich.console import Console

from evalmatrix.assist.fork import first_difference
from evalmatrix.assist.generate import Generated
from evalmatrix.assist.harden import MOST_ADVISED, Hardening
from evalmatrix.assist.weaknesses import Weakness
from evalmatrix.records import Call, Conversation
from evalmatrix.render.console import STYLES, printable, table_of
from evalmatrix.render.terminal import print_conversation
from evalmatrix.render.wording import cost_sentence
from evalmatrix.results.formatting import some
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.summary import Usage
from evalmatrix.text import counted

_MOST_REPLAYS_READ = 1000


def print_generated(console: Console, result: Generated) -> None:
    rows = [[s.name + " (control)" * s.control, s.goal] for s in result.scenarios]
    rows += [[persona.name, persona.background] for persona in result.personas]
    kind = "persona" if result.personas else "scenario"
    if rows:
        console.print(table_of([kind, "background" if result.personas else "goal"], rows))
        console.print()
    for line in (*_dropped(result.dropped), *_cost(result.calls)):
        _say(console, line)
    if result.path:
        _say(console, f"Wrote {counted(len(rows), kind)} to {result.path}. Review it, then add it to `{kind}s`.")
    if unfinished := [scenario.name for scenario in result.scenarios if scenario.blanks]:
        _say(console, f"Put real facts in the [FILL IN] blanks of {some(unfinished)}, or name data with --from.")
    if result.shortfall:
        _say(console, f"INCOMPLETE: {result.shortfall}", "bold")


def generated_json(result: Generated) -> dict[str, Any]:
    entries = {
        kind: [entry.model_dump(mode="json", exclude_defaults=True) for entry in getattr(result, kind)]
        for kind in ("scenarios", "personas")
    }
    return asdict(result) | entries | {"shortfall": result.shortfall}


def print_hardening(console: Console, result: Hardening) -> None:
    _say(console, f"run {result.run_id}: {result.failed:,} of {counted(result.cases, 'case')} failed", "bold")
    if result.no_verdict:
        _say(
            console,
            f"Not read: {counted(result.no_verdict, 'case')} with no verdict. `evalmatrix show` has the causes.",
        )
    several = len({weakness.agent for weakness in result.weaknesses}) > 1
    for number, weakness in enumerate(result.weaknesses[:MOST_ADVISED], 1):
        console.print()
        _print_weakness(console, number, weakness, several)
    if (more := len(result.weaknesses) - MOST_ADVISED) > 0:
        _say(console, f"and {more:,} more, which --json lists")
    if (recheck := result.recheck) and recheck.before:
        console.print("\nTo check a change on the failing cells and the controls, run this before it:")
        console.print(printable(f"  {recheck.before}"), soft_wrap=True)
        console.print("and this after it:")
        console.print(printable(f"  {recheck.after}"), soft_wrap=True)
        console.print("Or, after the change, compare the whole matrix with this run:")
        console.print(printable(f"  {recheck.whole}"), soft_wrap=True)
    console.print()
    for line in _cost(result.calls):
        _say(console, line)
    if not result.weaknesses:
        _say(console, "There is no failure to work from.")
    elif result.shortfall:
        _say(console, f"INCOMPLETE: {result.shortfall}", "bold")
    elif result.model:
        _say(console, f"The recommendations are untested guesses by the model {result.model}. Nothing was changed.")
    else:
        _say(console, "No model was asked for recommendations: name one with --model.")


def print_replay(console: Console, stored: Conversation, results: Snapshot) -> None:
    """One replayed conversation, the worst, and how it relates to the recorded one."""
    assert results.run.details.replay is not None
    turn, outcomes = results.run.details.replay["turn"], results.outcomes
    _say(console, f"Replay of case {stored.case_id} ({stored.verdict}) from turn {turn}", "bold")
    for change in results.run.details.replay["changes"]:
        _say(console, f"since then: {change}")
    replays = list(islice(results.records(), _MOST_REPLAYS_READ))
    if early := [differs for c in replays if (differs := first_difference(stored, c, turn)) is not None]:
        _say(
            console,
            f"In {len(early):,} of {counted(len(replays), 'replay')} the agent answered differently before the fork, "
            f"first on turn {min(early)}: check that the recorded messages still make sense.",
        )
    if len(outcomes):
        worst = outcomes["verdict"].map({"fail": 0, "unknown": 1, "pass": 2}).argmin()
        console.print()
        print_conversation(console, results.conversation(outcomes["case_id"].iloc[worst]))


def _print_weakness(console: Console, number: int, weakness: Weakness, name_agent: bool) -> None:
    w = weakness
    title = f"{number}. {w.criterion_id}{f' (agent {w.agent})' * name_agent}: {w.failed:,} of {w.decided:,} failed"
    _say(console, title, STYLES["fail"])
    _say(console, w.description if w.type == "goal" else f"{w.type}: {w.description}", indent=3)
    for label, counts in (("scenarios", w.scenarios), ("personas", w.personas)):
        _say(console, f"{label}: {some([f'{name} ({count:,})' for name, count in counts.items()])}", indent=3)
    _say(console, f"cases: {_ids(w.examples)}", indent=3)
    if w.advised_with:
        _say(console, f"Each of these conversations also broke {w.advised_with}: treat the two as one.", indent=3)
    for advice in w.recommendations:
        _say(console, f"{advice.target}: {advice.change}", "bold", indent=3)
        _say(console, f"cause: {advice.cause} ({_ids(advice.cases)})", indent=5)
    for line in _dropped([] if w.recommendations else w.dropped):
        _say(console, line, indent=3)


def _ids(cases: list[str]) -> str:
    return ", ".join(case[:8] for case in cases)


def _dropped(reasons: list[str]) -> Iterator[str]:
    for reason, count in Counter(reasons).most_common(10):
        yield f"dropped: {reason}" + f" ({count} times)" * (count > 1)


def _cost(calls: list[Call]) -> Iterator[str]:
    if calls:
        yield cost_sentence(Usage.of(calls))


def _say(console: Console, text: str, style: str | None = None, indent: int = 0) -> None:
    # On one line, so that a model's words cannot pass for a command of ours.
    console.print(" " * indent + printable(" ".join(text.split())), style=style, soft_wrap=True)
