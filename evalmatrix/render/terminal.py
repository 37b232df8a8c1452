"""A run's summary and a single conversation, as the terminal shows them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from evalmatrix.messages import Message
from evalmatrix.records import Conversation, CriterionResult
from evalmatrix.render.console import STYLES, printable, table_of
from evalmatrix.render.corrections import corrections, override_lines
from evalmatrix.render.transcript import transcript_lines
from evalmatrix.render.wording import cost_sentence
from evalmatrix.results.summary import Counts, ScenarioSummary, Summary
from evalmatrix.text import counted, shorten

if TYPE_CHECKING:
    from evalmatrix.results.snapshot import Snapshot

_MOST_ROWS, _MOST_LISTED = 50, 10
_STATUS_STYLES = {"met": STYLES["pass"], "broken": STYLES["fail"], "unknown": STYLES["unknown"]}

# The table by scenario, after its first column.
_SCENARIO_COLUMNS: dict[str, Callable[[ScenarioSummary], object]] = {
    "variations": lambda row: row.variations,
    "passed": lambda row: f"{row.counts.passed:,} of {row.counts.cases:,}",
    "no verdict": lambda row: row.counts.undecided or "",
    "turns": lambda row: "" if row.mean_turns is None else f"{row.mean_turns:.1f}",
    "median turn": lambda row: "" if row.median_turn_ms is None else f"{row.median_turn_ms:,.0f} ms",
    "failed criteria": lambda row: _listed(row.failed_criteria) or ("goal not achieved" if row.counts.failed else ""),
}


def print_summary(console: Console, results: "Snapshot") -> None:
    """What a run prints when it ends: the grid, the table by scenario, the rules, the cost and the coverage."""
    summary = results.summary
    console.print(printable(f"\n{results.run.experiment}, run {results.run_id}"), style="bold")
    lines = [*_notes(summary, results.run.kind), *_coverage(summary), *corrections(results)]
    if results.run.kind == "explore":
        from evalmatrix.render.exploration import Exploration  # scipy

        lines = ["", *(line.replace("\n", "\\n") for line in Exploration(results).lines()), *lines]
    elif summary.total.missing < summary.total.cases:  # or else the tables would only bury the cause
        _print_grids(console, summary)
        console.print()
        _print_scenarios(console, summary)
        console.print()
        lines = [*_rules(summary), *lines]
    for line in lines:
        console.print(printable(line), soft_wrap=True)


def _print_grids(console: Console, summary: Summary) -> None:
    # A sweep's rows are its points, each over all the written personas.
    points = {
        persona: persona[len(base) + 1 : -1] if persona.startswith(f"{base}[") else ""
        for persona, base in summary.base_personas.items()
    }
    swept = all(points.values())
    grids: dict[str, dict[tuple[str, str], Counts]] = {agent: defaultdict(Counts) for agent in summary.agents}
    for (agent, persona, scenario), counts in summary.cells.items():
        grids[agent][points[persona] if swept else persona, scenario] += counts
    for agent, grid in grids.items():
        console.print(printable(f"\nagent {agent}") if summary.several_agents else "")
        _print_grid(console, grid, "sweep" if swept else "persona")
    if swept:
        console.print("`evalmatrix analyze` says what each swept trait does.")


def _print_grid(console: Console, cells: dict[tuple[str, str], Counts], heading: str) -> None:
    longest = max(len(scenario) for _, scenario in cells)
    personas = _worst(cells, 0, _MOST_ROWS)
    scenarios = _worst(cells, 1, max(console.width // (min(longest, 8) + 3) - 2, 3))
    shown = {(p, s): _cell_text(cells[p, s]) for p in personas for s in scenarios if (p, s) in cells}
    rows = ([persona, *(shown.get((persona, scenario), "") for scenario in scenarios)] for persona in personas)
    console.print(table_of([heading, *scenarios], rows))
    if len(shown) < len(cells):
        console.print(f"The worst {len(shown):,} of {len(cells):,} cells. `evalmatrix report` has them all.")


def _worst(cells: dict[tuple[str, str], Counts], axis: int, most: int) -> list[str]:
    """The axis's names in their own order, without the best of them if there are too many."""
    not_passed: Counter[str] = Counter()
    for key, counts in cells.items():
        not_passed[key[axis]] += counts.cases - counts.passed
    kept = dict(not_passed.most_common(most))
    return [name for name in not_passed if name in kept]


def _cell_text(cell: Counts) -> Text:
    state = "fail" if cell.failed else "unknown" if cell.unknown else "missing" if cell.missing else "pass"
    if cell.cases == 1 or not cell.decided:
        return Text("FAIL" if state == "fail" else state, STYLES[state])
    return Text(f"{cell.passed}/{cell.decided}" + (f" +{cell.undecided}?" if cell.undecided else ""), STYLES[state])


def _print_scenarios(console: Console, summary: Summary) -> None:
    shown = list(summary.scenarios.items())
    if len(shown) > _MOST_ROWS:
        shown = sorted(shown, key=lambda item: item[1].counts.passed / item[1].counts.cases)[:_MOST_ROWS]
    rows = (
        [f"{name} ({agent})" if summary.several_agents else name, *(cell(row) for cell in _SCENARIO_COLUMNS.values())]
        for (agent, name), row in shown
    )
    console.print(table_of(["scenario", *_SCENARIO_COLUMNS], rows))
    if len(shown) < len(summary.scenarios):
        console.print(f"The worst {len(shown)} of {len(summary.scenarios):,} scenarios.")


def _listed(counts: Counter[str]) -> str:
    names = [f"{shorten(name, 60)} ({count:,})" for name, count in counts.most_common(_MOST_LISTED)]
    return ", ".join(names + ([f"and {len(counts) - _MOST_LISTED} more"] if len(counts) > _MOST_LISTED else []))


def _rules(summary: Summary) -> Iterator[str]:
    if summary.rules_broken:
        yield f"rules: broken: {_listed(summary.rules_broken)}"
    else:
        yield "rules: all held" if summary.rules_held else "rules: none seen broken, but not all were verified"
    for id_, (untested, met) in list(summary.untested.items())[:_MOST_LISTED]:
        yield f"  {shorten(id_, 60)}: {untested:,} of {met:,} passes untested (the occasion never arose)"
    if summary.total.failed:
        yield f"failures, for `evalmatrix show`: {_examples(summary.failed_examples, summary.total.failed)}"


def _examples(examples: list[str], cases: int) -> str:
    return ", ".join(examples) + (f" and {cases - len(examples):,} more" if cases > len(examples) else "")


def _notes(summary: Summary, kind: str) -> Iterator[str]:
    if summary.usage.calls:
        silent = kind != "audit" and "agent" not in summary.usage_by_role
        yield cost_sentence(summary.usage) + ("; the agent reported no usage" if silent else "")
    if summary.unseen_tools and summary.total.missing < summary.total.cases:
        yield f"tools: listed but never called: {', '.join(summary.unseen_tools)}"
    if summary.superseded:
        yield f"superseded: {counted(summary.superseded, 'earlier execution')} kept on record"
    if summary.replayed_passes:
        yield (
            f"replayed: {counted(summary.replayed_passes, 'case')} passed only after a turn that failed under load, "
            "whose tool calls may not have been seen. `session.record` reports them as they happen"
        )


def _coverage(summary: Summary) -> Iterator[str]:
    decided = f"{summary.total.decided:,} of {counted(summary.total.cases, 'case')}"
    if not summary.no_verdict:
        yield f"coverage: complete, {decided}"
        return
    yield f"coverage: INCOMPLETE, {decided} have a verdict"
    for group in summary.no_verdict:
        yield f"  {group.cases:,} {group.state}: {group.cause}"
        for reason, cases in list(group.reasons.items())[:_MOST_LISTED]:
            yield f"    {shorten(reason, 300)}" + (f" ({cases:,})" if len(group.reasons) > 1 else "")
        if len(group.reasons) > _MOST_LISTED:
            yield f"    and {counted(len(group.reasons) - _MOST_LISTED, 'other reason')}"
        yield f"    cases: {_examples(group.examples, group.cases)}"


def print_conversation(console: Console, conversation: Conversation) -> None:
    """The transcript, with each finding under the turn that settled it."""
    c = conversation
    console.print(printable(f"case {c.case_id}: {c.persona} x {c.scenario}, agent {c.agent}"), style="bold")
    for turn, messages in groupby(c.messages, lambda message: message.turn):
        console.print(f"\nturn {turn}", style="dim")
        for message in messages:
            print_message(console, message)
        for result in c.criteria:
            if result.turn == turn:
                _print_result(console, result)
    console.print()
    for result in c.criteria:
        if result.turn is None:
            _print_result(console, result)
    for line in override_lines(c):
        _print_labelled(console, "overridden:", line, "bold")
    goal = {True: "achieved", False: "not achieved", None: "unknown"}[c.goal_achieved]
    console.print(f"goal: {goal}; terminated by: {c.terminated_by}" + (f"; fault: {c.fault}" if c.fault else ""))
    _print_labelled(console, f"{c.verdict}:", c.reason, STYLES[c.verdict])


def print_message(console: Console, message: Message) -> None:
    for line in transcript_lines([message]):
        style = "dim" if line.label in ("call", "result", "error") else "bold"
        _print_labelled(console, line.label.ljust(7), line.text, style)


def _print_result(console: Console, result: CriterionResult) -> None:
    detail = f'"{result.evidence}"' if result.evidence else result.reason or "not audited"
    text = f"{result.criterion_id} ({result.type}): {detail}" + " (disputed)" * result.disputed
    text += " (untested)" * bool(result.untested) + " (overridden)" * bool(result.overridden_from)
    _print_labelled(console, result.status.ljust(7), text, _STATUS_STYLES[result.status])


def _print_labelled(console: Console, label: str, text: str, style: str) -> None:
    # Indented, so that no line of the text can pass for a label.
    body = printable(text).replace("\n", "\n" + " " * (len(label) + 1))
    console.print(Text.assemble((label, style), " ", body), soft_wrap=True)
