"""junit.xml: a suite for each scenario of each agent, and a test for each case."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO
from xml.sax.saxutils import XMLGenerator
from xml.sax.xmlreader import AttributesImpl

from evalmatrix.records import Conversation
from evalmatrix.render.cases import label_of, state_of
from evalmatrix.render.console import printable
from evalmatrix.render.corrections import corrections, override_lines
from evalmatrix.render.report import Report
from evalmatrix.render.transcript import conversation_text, headline
from evalmatrix.results.summary import Counts

_NOT_XML = re.compile("[\ufffe\uffff]")
_LONGEST_TEXT = 4_000


class JunitReport:
    def __init__(self, file: BinaryIO, report: Report) -> None:
        self._report, self._corrections = report, corrections(report.results)
        self._xml = XMLGenerator(file, "utf-8", short_empty_elements=True)
        self._xml.startDocument()
        self._start("testsuites", name=report.run.experiment, **_totals(report.summary.total))

    @contextmanager
    def scenario(self, agent: str, scenario: str) -> Iterator[None]:
        report = self._report
        started = f"{report.run.started_at:%Y-%m-%dT%H:%M:%S}"
        totals = _totals(report.summary.scenarios[agent, scenario].counts)
        self._start("testsuite", name=self._suite(agent, scenario), timestamp=started, skipped=0, **totals)
        yield
        self._say(self._corrections)
        self._end("testsuite")

    def add(self, conversation: Conversation) -> None:
        state = state_of(conversation)
        seconds = (conversation.finished_at - conversation.started_at).total_seconds()
        suite = self._suite(conversation.agent, conversation.scenario)
        self._start("testcase", classname=suite, name=label_of(conversation), time=f"{seconds:.3f}")
        if state != "pass":
            tag = "failure" if state == "fail" else "error"
            self._start(tag, type=state, message=headline(conversation))
            where = f"case {conversation.case_id} of run {conversation.run_id}"
            self._xml.characters(_legal(f"{where}\n\n{conversation_text(conversation, longest=_LONGEST_TEXT)}"))
            self._end(tag)
        minor = [f"minor, and broken: {id_}" for id_ in conversation.rules_broken if state == "pass"]
        self._say([*minor, *(f"overridden: {line}" for line in override_lines(conversation))])
        self._end("testcase")

    def finish(self) -> None:
        self._end("testsuites")
        self._xml.endDocument()

    def _say(self, lines: list[str]) -> None:
        if lines:
            self._start("system-out")
            self._xml.characters(_legal("\n".join(lines)))
            self._end("system-out")

    def _suite(self, agent: str, scenario: str) -> str:
        middle = [agent] if self._report.summary.several_agents else []
        return ".".join([self._report.run.experiment, *middle, scenario])

    def _start(self, tag: str, **attributes: object) -> None:
        self._xml.startElement(tag, AttributesImpl({key: _legal(str(value)) for key, value in attributes.items()}))

    def _end(self, tag: str) -> None:
        self._xml.endElement(tag)
        self._xml.ignorableWhitespace("\n")


def _totals(counts: Counts) -> dict[str, int]:
    return {"tests": counts.cases, "failures": counts.failed, "errors": counts.undecided}


def _legal(text: str) -> str:
    """XML has no way to write most control characters, even escaped."""
    return _NOT_XML.sub("\ufffd", printable(text))
