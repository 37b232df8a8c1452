"""A run's summary and a single conversation, as the terminal shows them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from statistics import fmean
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console

from evalmatrix.messages import Message
from evalmatrix.records import Conversation, CriterionResult
from evalmatrix.render.console import STYLES, print_labelled, printable
from evalmatrix.render.corrections import corrections, override_lines
from evalmatrix.render.grid import grid_of, has_grid, is_swept, rules_text, scenario_table
from evalmatrix.render.transcript import score_lines, transcript_lines
from evalmatrix.render.wording import cost_sentence
from evalmatrix.results.summary import Counts, Summary, case_name
from evalmatrix.text import counted, natural, shorten, some

if TYPE_CHECKING:
    from evalmatrix.results.snapshot import Snapshot

STATUS_STYLES = {"met": STYLES["pass"], "broken": STYLES["fail"], "unknown": STYLES["unknown"]}
_SCREEN = 100, 40  # the columns and lines that a summary is fitted to in a log
_FEWEST_ROWS, _MOST_ROWS, _MOST_LISTED, _MOST_AGENTS = 3, 12, 3, 4
_TABLE_FRAME = 4  # lines: a blank one, two of heading, and one on what is left out
_OTHER_LINES = 5  # two blank ones, the report's path, the gate's verdict and the shell's prompt


def print_summary(console: Console, results: "Snapshot") -> None:
    """What a run prints when it ends, fitted to one screen: the counts, the worst cells, the rules and the coverage."""
    summary, run = results.summary, results.run
    width, height = console.size if console.is_terminal else _SCREEN
    title = run.experiment + (f" ({run.details.label})" if run.details.label else "") + f", run {results.run_id}"
    console.print(printable(f"\n{title}"), style="bold")
    lines = [*_notes(results), *_coverage(summary)]
    if run.kind == "explore":
        from evalmatrix.render.exploration import Exploration  # scipy

        found = (line.replace("\n", "\\n") for line in Exploration(results).lines())
        lines = [*corrections(results), "", *found, *lines]
    elif summary.total.missing < summary.total.cases:  # or else the tables would only bury the cause
        head = [*_headline(summary), *corrections(results)]
        lines = ["", *_rules(summary, width), *_failures(summary, width), *_scores(results), *lines, _pointers(summary)]
        _print_lines(console, head)
        taken = sum(cell_len(line) // (width + 1) + 1 for line in (*head, *lines))
        _print_tables(console, summary, width, height - taken - _OTHER_LINES)
    _print_lines(console, lines)


def _print_lines(console: Console, lines: Iterable[str]) -> None:
    for line in lines:
        console.print(printable(line), soft_wrap=True)


def _print_tables(console: Console, summary: Summary, width: int, height: int) -> None:
    """On a low screen the table by scenario gives way, since the grid names the worst scenarios too."""
    tables = [grid_of] * has_grid(summary) + [scenario_table]
    tables = tables[: max(height // (_TABLE_FRAME + _FEWEST_ROWS), 1)]
    for done, fit in enumerate(tables):
        later = (len(tables) - done - 1) * (_TABLE_FRAME + _FEWEST_ROWS)  # the grid comes first: a sweep is read whole
        rows = min(max(height - later - _TABLE_FRAME, _FEWEST_ROWS), _MOST_ROWS)
        table, left_out = fit(summary, width, rows)
        console.print()
        console.print(table)
        if left_out:
            console.print(f"The worst are shown. `evalmatrix report` has {' and '.join(left_out)}.", style="dim")
        height -= table.row_count + _TABLE_FRAME - (not left_out)


def _headline(summary: Summary) -> Iterator[str]:
    def outcome(counts: Counts) -> str:
        others = [(counts.failed, "failed"), (counts.undecided, "with no verdict")]
        return f"{counts.passed:,} of {counts.cases:,} passed" + "".join(f", {n:,} {what}" for n, what in others if n)

    if not summary.several_agents:
        yield outcome(summary.total)
        return
    agents = sorted(summary.agents.items(), key=lambda item: (item[1].passed / item[1].cases, natural(item[0])))
    yield from (f"agent {shorten(name, 40)}: {outcome(counts)}" for name, counts in agents[:_MOST_AGENTS])
    if more := agents[_MOST_AGENTS:]:
        yield f"and {counted(len(more), 'more agent')}"


def _rules(summary: Summary, width: int) -> Iterator[str]:
    if summary.rules_broken:
        start = "rules: broken: "
        yield start + rules_text(summary, summary.rules_broken, width - len(start))
    else:
        yield "rules: all held" if summary.rules_held else "rules: none seen broken, but not all were verified"
    for id_, (untested, met) in list(summary.untested.items())[:_MOST_LISTED]:
        yield f"  {shorten(id_, 40)}: {untested:,} of {met:,} passes untested (the occasion never arose)"
    if len(summary.untested) > _MOST_LISTED:
        yield f"  and {len(summary.untested) - _MOST_LISTED:,} more with untested passes"


def _failures(summary: Summary, width: int) -> Iterator[str]:
    if summary.failed_examples:
        yield f"failures, {len(summary.failed_examples)} of {summary.total.failed:,}:"
    for case in summary.failed_examples:
        line = f"{case.case_id[:8]} {case_name(case.agent, case.persona, case.scenario)}: {case.reason}"
        yield f"  {shorten(line, width - 2)}"


def _scores(results: "Snapshot") -> Iterator[str]:
    given: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    scored = results.outcomes.dropna(subset="scores")
    for agent, scores in zip(scored["agent"].tolist(), scored["scores"].tolist(), strict=True):
        for name, value in scores.items():
            given[name, agent] += [] if value is None else [value]
    means = [
        name + f" ({agent})" * results.summary.several_agents + (f" {fmean(values):.3g}" if values else " not given")
        for (name, agent), values in sorted(given.items())
    ]
    if means:
        yield f"mean scores: {some(means, 6)}. `evalmatrix analyze` has their intervals"


def _pointers(summary: Summary) -> str:
    commands = ["`evalmatrix show CASE`"]
    commands += ["`triage` for the causes"] * bool(summary.total.failed)
    commands += ["`analyze` for what each trait does"] * is_swept(summary)
    return f"more: {', '.join(commands)}"


def _examples(examples: list[str], cases: int) -> str:
    return ", ".join(examples) + (f" and {cases - len(examples):,} more" if cases > len(examples) else "")


def _notes(results: "Snapshot") -> Iterator[str]:
    summary = results.summary
    if summary.usage.calls:
        played = results.run.kind != "audit" and results.outcomes["reused"].isna().any()
        silent = played and "agent" not in summary.usage_by_role
        yield cost_sentence(summary.usage) + ("; the agent reported no usage" if silent else "")
    if summary.unseen_tools and summary.total.missing < summary.total.cases:
        yield f"tools: never called: {', '.join(summary.unseen_tools)}"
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
        yield f"    cases: {_examples(group.examples[:2], group.cases)}"


def print_conversation(console: Console, conversation: Conversation) -> None:
    """The transcript, with each finding under the turn that settled it."""
    c = conversation
    console.print(printable(f"case {c.case_id}: {c.persona} x {c.scenario}, agent {c.agent}"), style="bold")
    if traits := [name if level is True else f"{name} {level}" for name, level in c.traits.items()]:
        console.print(printable(f"traits: {', '.join(traits)}"), style="dim")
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
    for line in score_lines(c):
        print_labelled(console, "score  ", line, "bold")
    for line in override_lines(c):
        print_labelled(console, "overridden:", line, "bold")
    goal = {True: "achieved", False: "not achieved", None: "unknown"}[c.goal_achieved]
    console.print(f"goal: {goal}; terminated by: {c.terminated_by}" + (f"; fault: {c.fault}" if c.fault else ""))
    print_labelled(console, f"{c.verdict}:", c.reason, STYLES[c.verdict])


def print_message(console: Console, message: Message) -> None:
    for line in transcript_lines([message]):
        print_labelled(console, line.label.ljust(7), line.text, label_style(line.label))


def label_style(label: str) -> str:
    return "dim" if label in ("call", "result", "error") else "bold"


def finding_text(result: CriterionResult) -> str:
    detail = f'"{result.evidence}"' if result.evidence else result.reason or "not audited"
    kind = result.type + (f", {result.severity}" if result.severity in ("critical", "minor") else "")
    text = f"{result.criterion_id} ({kind}): {detail}" + " (disputed)" * result.disputed
    return text + " (untested)" * bool(result.untested) + " (overridden)" * bool(result.overridden_from)


def _print_result(console: Console, result: CriterionResult) -> None:
    print_labelled(console, result.status.ljust(7), finding_text(result), STATUS_STYLES[result.status])
