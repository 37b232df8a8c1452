"""report.html: one file with its styles, scripts and data inside."""

import base64
import gzip
import hashlib
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import jinja2
import orjson

from evalmatrix import json_text
from evalmatrix.judging.quotes import locate, turn_of
from evalmatrix.messages import Message
from evalmatrix.records import Conversation
from evalmatrix.render.cases import requirements, state_of
from evalmatrix.render.curves import curves_of
from evalmatrix.render.report import Report
from evalmatrix.render.transcript import call_text
from evalmatrix.render.wording import SIGNS
from evalmatrix.results.formatting import json_data, percent, points
from evalmatrix.spec.criterion import GOAL
from evalmatrix.text import counted, shorten

_PAGE = Path(__file__).with_name("page")
_SCRIPTS = ("report.js", "matrix.js", "conversation.js")
_CHUNK = 100  # conversations that the page unpacks at a time
_PLAIN_BYTES = 2_000_000  # chunks past this are compressed, so a small report can be searched with grep


class HtmlReport:
    def __init__(self, file: BinaryIO, report: Report) -> None:
        self._file, self._report = file, report
        self._cases: list[list[Any]] = []
        self._texts: dict[str, int] = {}  # names and briefs, each stored once
        self._pending: list[dict[str, Any]] = []
        self._chunks = TemporaryFile("w+", encoding="utf-8", newline="\n")  # noqa: SIM115 (`finish` closes it)
        self._bytes = 0

    def add(self, conversation: Conversation, groups: list[int]) -> None:
        names = map(self._number, (conversation.agent, conversation.scenario, conversation.persona))
        counts = (conversation.variation, conversation.attempt, conversation.turns)
        self._cases.append([conversation.case_id, state_of(conversation), *names, *counts, groups])
        brief = self._report.brief(conversation.scenario, conversation.variation)
        self._pending.append(_record(conversation) | {"brief": self._number(brief)})
        if len(self._pending) == _CHUNK:
            self._pack()

    def finish(self) -> None:
        self._pack()
        report = self._report
        groups = {report.group_number(failure): failure.criterion_id for failure in report.summary.failures}
        groups |= {report.group_number(group): group.cause for group in report.summary.no_verdict}
        index = {"run": report.run.run_id, "transcripts": report.transcripts, "chunk": _CHUNK, "groups": groups}
        index |= {"texts": list(self._texts), "cases": self._cases}
        script = "\n".join([*((_PAGE / name).read_text("utf-8") for name in _SCRIPTS), "start();"])
        templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_PAGE), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
        )
        templates.filters.update(number="{:,}".format, counted=counted, shorten=shorten)
        templates.filters.update(percent=percent, json_data=json_data, points=points)
        page = templates.get_template("report.html").generate(
            report=report,
            curves=curves_of(report.results, report.analysis.effects),
            signs=SIGNS,
            groups=groups,
            index=_embeddable(json_text.dumps(index, option=orjson.OPT_NON_STR_KEYS)),
            chunks=self._packed(),
            style=(_PAGE / "report.css").read_text("utf-8"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
        self._file.writelines(piece.encode() for piece in page)

    def _number(self, text: str) -> int:
        return self._texts.setdefault(text, len(self._texts))

    def _pack(self) -> None:
        data, self._pending = json_text.dumps(self._pending), []
        self._bytes += len(data)
        if self._bytes <= _PLAIN_BYTES:
            print("application/json", _embeddable(data), file=self._chunks)
        else:
            print("application/gzip", base64.b64encode(gzip.compress(data, 3, mtime=0)).decode(), file=self._chunks)

    def _packed(self) -> Iterator[list[str]]:
        """The type and the text of each chunk. They wait on disk, since the page has them last."""
        with self._chunks as lines:
            lines.seek(0)
            yield from (line.removesuffix("\n").split(" ", 1) for line in lines)


def _embeddable(data: bytes) -> str:
    """JSON that cannot end the script element that holds it."""
    return data.replace(b"<", rb"\u003c").decode()


def _record(conversation: Conversation) -> dict[str, Any]:
    messages: list[dict[str, Any]] = [
        {
            "role": message.role,
            "turn": message.turn,
            "text": message.content,
            "name": message.name,
            "is_error": message.is_error,
            "latency_ms": message.latency_ms,
            "calls": [{"text": call_text(call)} for call in message.tool_calls],
        }
        for message in conversation.messages
    ]
    quotes = [(result.evidence, result.turn, result.status, result.criterion_id) for result in conversation.criteria]
    for quote, turn, *label in [*quotes, (conversation.goal_evidence, conversation.goal_turn, "met", GOAL)]:
        if not quote:
            continue
        for message, shown in zip(conversation.messages, messages, strict=True):
            if (
                message.role == "assistant"
                and turn in (None, message.turn)
                and _highlight(quote, message, shown, label)
            ):
                break
    return {
        "messages": messages,
        "criteria": requirements(conversation),
        **{name: getattr(conversation, name) for name in ("audits", "reason", "traits", "goal_achieved", "cost")},
    }


def _highlight(quote: str, message: Message, shown: dict[str, Any], label: list[Any]) -> bool:
    """Notes where the quote is in the message's words, or else which of its calls it names."""
    words = message.content
    start = words.find(quote)  # an exact match keeps its punctuation, which `locate` trims
    if span := (start, start + len(quote)) if words.count(quote) == 1 else words and locate(quote, words):
        shown.setdefault("marks", []).append([*(_length(words[:offset]) for offset in span), *label])
        return True
    for call, part in zip(message.tool_calls, shown["calls"], strict=True):
        if turn_of(quote, [Message("assistant", tool_calls=[call])]) is not None:
            part.setdefault("marks", []).append([0, _length(part["text"]), *label])
            return True
    return False


def _length(text: str) -> int:
    """As JavaScript counts it."""
    return len(text.encode("utf-16-le")) // 2
