"""What `generate`, `triage`, `harden` and `replay` print."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

from rich.console import Console

from evalmatrix.assist.fork import first_difference
from evalmatrix.assist.generate import Generated
from evalmatrix.assist.harden import MOST_ADVISED, Hardening
from evalmatrix.assist.triage import Triage
from evalmatrix.assist.weaknesses import Weakness
from evalmatrix.records import Call, Conversation
from evalmatrix.render.console import STYLES, hanging, print_labelled, printable, table_of
from evalmatrix.render.terminal import print_conversation
from evalmatrix.render.wording import cost_sentence
from evalmatrix.results.formatting import percent
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.summary import Usage
from evalmatrix.results.triage import Cause
from evalmatrix.text import counted, short_name, shorten, some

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


def print_triage(console: Console, result: Triage) -> None:
    _print_heading(console, result)
    console.print()
    for cause in result.causes:
        _print_cause(console, cause, result.is_search)
    if not result.causes:
        _say(console, "There is no failure to explain.")
        return
    console.print()
    for line in _cost(result.calls):
        _say(console, line)
    if result.model:
        _say(console, f"The model {result.model} named and filled these groups: read the examples.")
    elif not result.shortfall:
        _say(console, "Grouped by what code knows. With --model, a model reads each failure.")
    if result.shortfall:
        _say(console, f"INCOMPLETE: {result.shortfall}", "bold")


def _print_heading(console: Console, result: Triage | Hardening) -> None:
    _say(console, f"run {result.run_id}: {result.failed:,} of {counted(result.cases, 'case')} failed", "bold")
    if result.no_verdict:
        unread = counted(result.no_verdict, "case")
        _say(console, f"Not read: {unread} with no verdict. `evalmatrix show` has the causes.")


def _print_cause(console: Console, cause: Cause, is_search: bool) -> None:
    figures = f"{cause.count:>5,} {percent(cause.share):>6} "
    name = "CRITICAL " * (cause.severity == "critical") + " ".join(cause.name.split())
    print_labelled(console, figures, name, STYLES["fail"])
    indent = len(figures) + 1
    counts = (counted(p.failed, "case") if is_search else f"{p.failed:,} of {p.cases:,} cases" for p in cause.gathers)
    places = [f"{p.field} {shorten(p.value, 40)} ({count})" for p, count in zip(cause.gathers, counts, strict=True)]
    where = f"gathers in {', '.join(places)}" if places else f"in scenarios {_counts(cause.scenarios, 3)}"
    _say(console, where, indent=indent)
    example = cause.descriptions.get(cause.examples[0])
    _say(console, f"cases: {_ids(cause.examples)}" + (f". The first: {example}" if example else ""), "dim", indent)


def _counts(counts: dict[str, int], most: int = 5) -> str:
    return some([f"{shorten(short_name(name), 60)} ({count:,})" for name, count in counts.items()], most)


def print_hardening(console: Console, result: Hardening) -> None:
    _print_heading(console, result)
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
    _say(console, title + ", CRITICAL" * (w.severity == "critical"), STYLES["fail"])
    _say(console, w.cause.removeprefix(f"{w.criterion_id}: "), indent=3)
    if w.also_broken:
        _say(console, f"also broken: {some(list(dict.fromkeys(rule.id for rule in w.also_broken)))}", indent=3)
    _say(console, f"scenarios: {_counts(w.scenarios)}", indent=3)
    _say(console, f"personas: {_counts(w.personas)}", indent=3)
    _say(console, f"cases: {_ids(w.examples)}", indent=3)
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
    console.print(" " * indent + hanging(console, " ".join(text.split()), indent + 1), style=style, soft_wrap=True)
