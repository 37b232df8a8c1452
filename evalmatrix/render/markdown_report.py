"""report.md: the answer first, then as many folded transcripts as a pull-request comment has room for."""

import html
import re
from bisect import insort
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from evalmatrix.records import Conversation
from evalmatrix.render.cases import label_of, state_of
from evalmatrix.render.console import printable
from evalmatrix.render.corrections import corrections
from evalmatrix.render.report import Report
from evalmatrix.render.scores import score_lines
from evalmatrix.render.transcript import conversation_text
from evalmatrix.render.wording import SIGNS
from evalmatrix.results.formatting import json_data, percent
from evalmatrix.results.summary import AXES, BrokenCriterion
from evalmatrix.text import counted, shorten, some

_ROOM = 60_000  # bytes; GitHub refuses a comment of more than 65,536 characters
_LISTED, _SCENARIOS, _CANDIDATES = 5, 30, 200
_LONGEST_TEXT, _LONGEST_TRANSCRIPT = 1_000, 12_000


class MarkdownReport:
    def __init__(self, file: BinaryIO, report: Report) -> None:
        self._file, self._report = file, report
        self._seen: Counter[tuple[int, ...]] = Counter()
        self._candidates: list[tuple[tuple[bool, bool, int, bool], Conversation]] = []

    def add(self, conversation: Conversation, groups: list[int]) -> None:
        """Keeps the most telling conversations: one of each kind of trouble before a second of any, passes last."""
        if state_of(conversation) != "missing" and self._report.transcripts:
            self._seen[tuple(groups)] += 1
            seen, verdict = self._seen[tuple(groups)], conversation.verdict
            critical = any(r.severity == "critical" and r.status == "broken" for r in conversation.criteria)
            rank = (not (critical and seen == 1), verdict == "pass", seen, verdict != "fail")
            insort(self._candidates, (rank, conversation), key=lambda candidate: candidate[0])
            del self._candidates[_CANDIDATES:]

    def finish(self) -> None:
        top = _blocks(*self._answer(), *self._failures(), *self._comparison(), *self._scenarios())
        self._file.write(top)
        room, shown = _ROOM - len(top), 0
        for _, conversation in self._candidates:
            folded = _blocks(self._transcript(conversation))
            if len(folded) <= room:
                self._file.write(folded if shown else _blocks("### Conversations") + folded)
                room, shown = room - len(folded), shown + 1
        total = self._report.summary.total
        if self._candidates and (rest := total.cases - total.missing - shown):
            self._file.write(_blocks(f"`report.html` has the other {counted(rest, 'conversation')}."))

    def _answer(self) -> Iterator[str]:
        report, total = self._report, self._report.summary.total
        yield f"## {SIGNS[report.state]} {report.title}: {_text(report.run.experiment)}"
        yield f"**{_text(report.gate.reason, 400)}**"
        yield from (f"**{_text(line, 400)}**" for line in corrections(report.results))
        if report.stopped:
            yield _code(report.stopped)
        yield _table(
            ["Passed", "Failed", "Unknown", "Missing", "Coverage"],
            [[total.passed, total.failed, total.unknown, total.missing, f"{total.decided:,} of {total.cases:,}"]],
        )
        analysis = report.analysis
        if found := analysis.exploration:
            yield from (_text(line, 500) for line in [*found.findings, *found.remarks, *analysis.notes])
            return
        yield f"Pass rate, with its 95% interval: {analysis.pass_rate}."
        yield from (_text(line, 300) for line in score_lines(analysis.scores)[: 2 * _LISTED])
        shown = len(analysis.interactions) + sum(each.significant for each in analysis.effects)  # these come first
        yield from (_text(finding, 500) for finding in analysis.findings[: min(shown, 3)] + analysis.notes)

    def _failures(self) -> Iterator[str]:
        summary = self._report.summary
        if summary.failures:
            yield "### What broke"
            yield _listed([self._failure(failure) for failure in summary.failures])
        if summary.no_verdict:
            yield "### No verdict"
            yield _listed([f"**{counted(g.cases, 'case')}**: {g.cause}. {_code(g.reason)}" for g in summary.no_verdict])
        if summary.untested:
            yield "### Met, but never put to the test"
            yield _listed([f"{_code(id_)}: {n:,} of {met:,} passes" for id_, (n, met) in summary.untested.items()])

    def _comparison(self) -> Iterator[str]:
        if not (comparison := self._report.comparison):
            return
        yield f"### Against the baseline: {comparison.decision}"
        yield _text(comparison.reason, 500)
        moves = [
            f"{_code(row['criterion_id'])} in {_code(self._title(row.get('agent', ''), row['scenario']))}: "
            f"met in {percent(row['base'])}, now {percent(row['new'])}"
            for row in json_data(comparison.criteria)
        ]
        if items := [f"**Caution:** {_text(warning)}" for warning in comparison.warnings] + moves:
            yield _listed(items)

    def _failure(self, failure: BrokenCriterion) -> str:
        example = failure.example
        severity = {"critical": "**critical**, ", "minor": "minor, "}.get(failure.severity, "")
        still_open = f" ({failure.unknown:,} more unknown)" if failure.unknown else ""
        lines = [
            f"**{failure.broken:,} of {failure.decided:,}**{still_open} broke {_code(failure.criterion_id)}, "
            f"{severity}{failure.type.replace('_', ' ')}: {_text(failure.description)}"
        ]
        for axis in AXES if self._report.summary.several_agents else AXES[1:]:
            places = [f"{_code(name, 80)} {broken:,}/{decided:,}" for name, broken, decided in failure.places(axis)]
            lines.append(f"{axis}: {some(places, 3)}")
        if example.evidence:
            lines.append(f"turn {example.turn} of {_code(example.case_id)}: {_code(example.evidence)}")
        elif example.reason:
            lines.append(f"in {_code(example.case_id)}: {_code(example.reason, 400)}")
        return "\n  - ".join(lines)

    def _scenarios(self) -> Iterator[str]:
        report = self._report
        scenarios = {key: scenario.counts for key, scenario in report.summary.scenarios.items()}
        worst = sorted(scenarios.items(), key=lambda item: (-item[1].failed, -item[1].undecided))
        rows = [
            [_text(self._title(*suite), 80), counts.passed, counts.failed, counts.unknown, counts.missing]
            for suite, counts in worst[:_SCENARIOS]
        ]
        cut = f": the worst {_SCENARIOS} of {len(worst):,}" if len(worst) > _SCENARIOS else ""
        yield _folded(f"Scenarios{cut}", _table(["Scenario", "Passed", "Failed", "Unknown", "Missing"], rows))
        yield f"Run {_code(report.run.run_id)}, {report.run.started_at:%Y-%m-%d %H:%M} UTC."

    def _transcript(self, conversation: Conversation) -> str:
        name = f"{self._title(conversation.agent, conversation.scenario)}: {label_of(conversation)}"
        title = f"{SIGNS[conversation.verdict]} {conversation.verdict} <code>{html.escape(_line(name, 200))}</code>"
        text = f"case {conversation.case_id}\n\n{conversation_text(conversation, longest=_LONGEST_TEXT)}"
        if len(text) > _LONGEST_TRANSCRIPT:
            text = text[:_LONGEST_TRANSCRIPT] + "… (the rest is in report.html)"
        fence = _fence(text, 3)
        return _folded(title, f"{fence}text\n{text}\n{fence}")

    def _title(self, agent: str, scenario: str) -> str:
        return f"{agent} / {scenario}" if self._report.summary.several_agents else scenario


def _blocks(*blocks: str) -> bytes:
    return "".join(f"{block}\n\n" for block in blocks).encode()


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _listed(items: list[str]) -> str:
    more = [f"and {len(items) - _LISTED:,} more in `report.html`"] if len(items) > _LISTED else []
    return "\n".join(f"- {item}" for item in items[:_LISTED] + more)


def _table(header: list[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(f'{c:,}' if isinstance(c, int) else str(c) for c in line)} |" for line in lines)


def _line(text: str, width: int) -> str:
    return shorten(printable(text), width)


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str, width: int = 200) -> str:
    """A code span, in which GitHub makes no link, image or mention. It cannot stand in a table."""
    line = _line(text, width)
    fence, pad = _fence(line, 1), " " * ("`" in line)
    return f"{fence}{pad}{line}{pad}{fence}" if line else ""


def _text(text: str, width: int = 200) -> str:
    """Prose with its markup disarmed. GitHub finds mentions and references after unescaping, so those are split."""
    line = re.sub(r"[\\`*_\[\]~$]|:(?=\S)|(?<=www)\.", r"\\\g<0>", html.escape(_line(text, width), quote=False))
    return re.sub("[@#]", r"\g<0>&NoBreak;", line).replace("|", "&vert;")
