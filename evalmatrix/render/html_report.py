"""The page of a run, and report.html: that page as one file, with its conversations inside."""

import base64
import gzip
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import jinja2

from evalmatrix import json_text
from evalmatrix.records import Conversation
from evalmatrix.render.cases import broken, every_case, state_of
from evalmatrix.render.corrections import corrections
from evalmatrix.render.curves import curves_of
from evalmatrix.render.page_data import cases_data, conversation_data, run_data, shown_name
from evalmatrix.render.report import Report
from evalmatrix.render.wording import SIGNS
from evalmatrix.results.formatting import json_data, percent, points
from evalmatrix.text import counted, shorten

PAGE_MB = 50  # of conversations in report.html, as written there
TRANSCRIPT_SCRIPTS = ("dom.js", "conversation.js")  # enough for `conversationView` and `sideBySide`

_PAGE = Path(__file__).with_name("page")
_RUN_SCRIPTS = (*TRANSCRIPT_SCRIPTS, "matrix.js", "list.js", "report.js")
_CHUNK_BYTES = 400_000  # that the page unpacks at a time
_PLAIN_BYTES = 2_000_000  # chunks past this are compressed, so a small report can be searched with grep
_MOST_MOVES = 100  # rows in each table of the comparison
_EXAMPLES = 3  # of each kind of trouble in each scenario, which are kept before the rest

Rank = tuple[int, ...]  # conversations of a lower rank are kept first


def page_file(name: str) -> str:
    """One of the page's scripts, or `report.css`."""
    return (_PAGE / name).read_text("utf-8")


def served_page(report: Report, scripts: Sequence[str]) -> str:
    """The page with no case in it, which may fetch from its own origin. The last script calls `start(source)`."""
    return "".join(_page(report, scripts, served=True))


def _page(
    report: Report,
    scripts: Sequence[str],
    *,
    served: bool = False,
    chunks: Iterable[tuple[str, str, str]] = (),
    left_out: str = "",
) -> Iterator[str]:
    script = "\n".join([*map(page_file, _RUN_SCRIPTS), *scripts])
    return _template().generate(
        report=report,
        corrections=corrections(report.results),
        curves=curves_of(report.results, report.analysis.effects),
        index=_embeddable(json_text.dumps(run_data(report))),
        served=served,
        chunks=chunks,
        left_out=left_out,
        style=page_file("report.css"),
        script=script,
        script_hash=hash_for_policy(script),
    )


def hash_for_policy(script: str) -> str:
    """By which a page's Content-Security-Policy allows this script and no other."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


@cache
def _template() -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    templates.filters.update(number="{:,}".format, counted=counted, shorten=shorten, shown_name=shown_name)
    templates.filters.update(percent=percent, json_data=json_data, points=points)
    templates.globals.update(signs=SIGNS, most_moves=_MOST_MOVES)
    return templates.get_template("report.html")


@dataclass
class _Chunk:
    """Conversations of one rank. They wait on disk, since the page has them last."""

    rank: Rank
    keys: list[tuple[str, str]]  # run and case
    kind: str
    offset: int
    size: int


class HtmlReport:
    def __init__(self, file: BinaryIO, report: Report, page_mb: float = PAGE_MB) -> None:
        self._file, self._report, self._page_mb = file, report, page_mb
        self._room = page_mb * 1e6
        self._linked = {failure.example.case_id for failure in report.summary.failures} | self._moved("new_case")
        self._seen: Counter[tuple[Any, ...]] = Counter()
        self._pending: defaultdict[Rank, dict[tuple[str, str], bytes]] = defaultdict(dict)
        self._pending_bytes: Counter[Rank] = Counter()
        self._packed_bytes: Counter[Rank] = Counter()
        self._chunks: list[_Chunk] = []
        self._spool = TemporaryFile()  # noqa: SIM115 (`finish` closes it)
        self._bytes = 0

    def add(self, conversation: Conversation, groups: list[int]) -> None:
        state = state_of(conversation)
        if state == "missing":
            return
        self._seen[kind := (conversation.agent, conversation.scenario, state, *groups)] += 1
        rank = (
            state != "fail",
            conversation.case_id not in self._linked,
            state == "pass",
            all(result.severity != "critical" for result in broken(conversation)),
            self._seen[kind] > _EXAMPLES,
        )
        if sum(size for other, size in self._packed_bytes.items() if other <= rank) <= self._room:
            brief = self._report.brief(conversation.scenario, conversation.variation)
            self._keep(conversation, rank, brief if self._report.transcripts else None)

    def finish(self) -> None:
        report = self._report
        if report.baseline and (cases := self._moved("base_case")):
            for conversation in every_case(report.baseline, transcripts=report.transcripts, only=cases):
                self._keep(conversation, (True,))
        for rank in list(self._pending):
            self._pack(rank)
        kept, size = [], 0
        for chunk in sorted(self._chunks, key=lambda chunk: chunk.rank):
            if (size := size + chunk.size) <= self._room:
                kept.append(chunk)
        with self._spool:
            scripts = [page_file("embedded.js")]
            page = _page(report, scripts, chunks=self._elements(kept), left_out=self._left_out(kept))
            self._file.writelines(piece.encode() for piece in page)

    def _moved(self, column: str) -> set[str]:
        """The cases that the comparison links to."""
        comparison = self._report.comparison
        tables = (comparison.criteria, comparison.cells) if comparison else ()
        return {case_id for table in tables for case_id in table[column].head(_MOST_MOVES).dropna()}

    def _keep(self, conversation: Conversation, rank: Rank, brief: str | None = None) -> None:
        data = json_text.dumps(conversation_data(conversation, brief))
        self._pending[rank][conversation.run_id, conversation.case_id] = data
        self._pending_bytes[rank] += len(data)
        if self._pending_bytes[rank] >= _CHUNK_BYTES:
            self._pack(rank)

    def _pack(self, rank: Rank) -> None:
        records = self._pending.pop(rank)
        del self._pending_bytes[rank]
        kind, text = self._encoded(b"[%b]" % b",".join(records.values()))
        offset = self._spool.tell()
        size = self._spool.write(text.encode())
        self._chunks.append(_Chunk(rank, list(records), kind, offset, size))
        self._packed_bytes[rank] += size

    def _encoded(self, data: bytes) -> tuple[str, str]:
        """The type and the text of an element that holds this JSON."""
        self._bytes += len(data)
        if self._bytes <= _PLAIN_BYTES:
            return "application/json", _embeddable(data)
        return "application/gzip", base64.b64encode(gzip.compress(data, 3, mtime=0)).decode()

    def _elements(self, chunks: list[_Chunk]) -> Iterator[tuple[str, str, str]]:
        """The id, type and text of each element that `embedded.js` reads."""
        yield "cases", *self._encoded(json_text.dumps(cases_data(self._report)))
        places: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for number, chunk in enumerate(chunks):
            for run_id, case_id in chunk.keys:
                places[run_id][case_id] = number
        yield "places", *self._encoded(json_text.dumps(places))
        for number, chunk in enumerate(chunks):
            self._spool.seek(chunk.offset)
            yield f"chunk-{number}", chunk.kind, self._spool.read(chunk.size).decode()

    def _left_out(self, chunks: list[_Chunk]) -> str:
        report = self._report
        kept = [case_id for chunk in chunks for run_id, case_id in chunk.keys if run_id == report.run.run_id]
        outcomes = report.results.outcomes
        counts = outcomes.loc[~outcomes["case_id"].isin(kept), "verdict"].value_counts()
        if not counts.any():
            return ""
        words = {"fail": "failed", "unknown": "unknown", "pass": "passed"}
        parts = ", ".join(f"{counts.get(state, 0):,} {word}" for state, word in words.items())
        return (
            f"This file holds up to {self._page_mb:g} MB of conversations, failures first. "
            f"It leaves out the text of {counts.sum():,}: {parts}. They are still counted and listed."
        )


def _embeddable(data: bytes) -> str:
    """JSON that cannot end the script element that holds it."""
    return data.replace(b"<", rb"\u003c").decode()
