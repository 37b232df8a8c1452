"""The four report files, written in one pass over a run's conversations."""

from contextlib import ExitStack
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from evalmatrix.render.cases import every_case
from evalmatrix.render.html_report import PAGE_MB, HtmlReport
from evalmatrix.render.json_report import JsonReport
from evalmatrix.render.junit_report import JunitReport
from evalmatrix.render.markdown_report import MarkdownReport
from evalmatrix.render.output import replacing
from evalmatrix.render.report import Report
from evalmatrix.render.results import Results
from evalmatrix.results.gate import Gate

NAMES = ("report.html", "report.md", "report.json", "junit.xml")


def report_of(
    results: Results, *, baseline: Results | None = None, transcripts: bool = True, gate: Gate | None = None
) -> Report:
    comparison = baseline.compare(results) if baseline else None
    gate = gate or results.gate(baseline=baseline)
    return Report(results, gate, results.analyze(), comparison, transcripts, baseline)


def write_reports(
    results: Results,
    folder: Path | str,
    *,
    baseline: Results | None = None,
    transcripts: bool = True,
    gate: Gate | None = None,
    page_mb: float = PAGE_MB,
) -> list[Path]:
    """Writes the reports into the folder. `gate` is the verdict that they open on, by default the run's own.

    report.html holds up to `page_mb` megabytes of conversations, failures first.
    """
    report = report_of(results, baseline=baseline, transcripts=transcripts, gate=gate)
    paths = [Path(folder, name) for name in NAMES]
    with replacing(paths) as drafts, ExitStack() as stack:
        files = [stack.enter_context(draft.open("wb")) for draft in drafts]
        page, markdown = HtmlReport(files[0], report, page_mb), MarkdownReport(files[1], report)
        data, junit = JsonReport(files[2], report), JunitReport(files[3], report)
        for suite, cases in groupby(every_case(results, transcripts=transcripts), attrgetter("agent", "scenario")):
            with data.scenario(*suite), junit.scenario(*suite):
                for conversation in cases:
                    groups = report.groups_of(conversation)
                    page.add(conversation, groups)
                    markdown.add(conversation, groups)
                    data.add(conversation)
                    junit.add(conversation)
        for writer in (page, markdown, data, junit):
            writer.finish()
    return paths
