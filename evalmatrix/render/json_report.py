"""report.json: the fields of Vision-Agents' simulation report, with their meanings, and ours beside them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from itertools import groupby
from typing import Any, BinaryIO

from evalmatrix import json_text
from evalmatrix.judging.verdict import worst_first
from evalmatrix.messages import Message, calls_with_results
from evalmatrix.records import Conversation, CriterionResult
from evalmatrix.render.cases import state_of
from evalmatrix.render.corrections import corrections
from evalmatrix.render.report import Report
from evalmatrix.render.transcript import headline
from evalmatrix.results.formatting import json_data
from evalmatrix.results.summary import AXES, BrokenCriterion, Counts
from evalmatrix.text import parsed

_STATES = {"pass": "passed", "fail": "failed", "unknown": "errored"}
_PASSED = {"pass": True, "met": True, "fail": False, "broken": False, "unknown": None}
_ENDED = {"max_turns": "turns", "error": "failed", "timeout": "failed"}
_AS_STORED = (
    *("agent", "persona", "base_persona", "traits", "variation", "attempt", "turns", "terminated_by", "fault"),
    *("reason", "goal_achieved", "goal_turn", "goal_evidence", "criteria_met", "criteria_verified", "rules_broken"),
    *("control", "tags", "cost", "audits", "scores", "overridden_from", "goal_overridden_from", "goal_override_note"),
)
# The parts of the analysis that quote no conversation.
_FIGURES = (
    "pass_rate",
    "corrected_pass_rate",
    "goal_rate",
    "pass_at_k",
    "pass_hat_k",
    "effects",
    "interactions",
    "scores",
    "findings",
    "notes",
)
_CRITERION_AS_STORED = (
    *("type", "status", "turn", "evidence", "audited", "audited_through"),
    *("decided_by", "disputed", "untested", "severity", "overridden_from", "override_note"),
)


class JsonReport:
    """Written as it goes, one conversation a line, so that a large run needs little memory."""

    def __init__(self, file: BinaryIO, report: Report) -> None:
        self._file, self._report = file, report
        self._moments: list[datetime] = []
        self._comma = b""
        run, gate = report.run, report.gate
        top = self._summary(report.summary.total) | {
            "repeat": run.resolved.get("repeat", 1),
            "started_at": run.started_at,
            "finished_at": run.finished_at,
            "run_id": run.run_id,
            "experiment": run.experiment,
            "label": run.details.label,
            "corrections": corrections(report.results),
            "git_commit": run.git_commit,
            "versions": run.versions,
            "stopped": report.stopped,
            "transcripts": report.transcripts,
            "gate": {"passed": _PASSED[report.state], "exit_code": gate.exit_code, "reason": gate.reason},
            "analysis": {name: json_data(getattr(report.analysis, name)) for name in _FIGURES},
            "comparison": report.comparison and report.comparison.to_dict(),
        }
        self._open(top, "runs")

    @contextmanager
    def scenario(self, agent: str, scenario: str) -> Iterator[None]:
        report = self._report
        counts = report.summary.scenarios[agent, scenario].counts
        about = {
            "id": f"{report.run.run_id}/{agent}/{scenario}",
            "name": scenario,
            "agent": agent,
            "scenario": report.brief(scenario),
            "criteria": report.criteria(scenario),
            "variations": report.setting(scenario, "variations") or 1,
            "max_turns": report.setting(scenario, "max_turns"),
            "error": report.stopped if counts.missing else None,
        }
        self._moments = []
        self._open(about | self._summary(counts), "conversations")
        yield
        self._close({"started_at": min(self._moments, default=None), "finished_at": max(self._moments, default=None)})

    def add(self, conversation: Conversation) -> None:
        outcome = state_of(conversation)
        started, finished = conversation.started_at, conversation.finished_at
        if outcome != "missing":
            self._moments += [started, finished]
        undecided, ended = conversation.verdict == "unknown", _ENDED.get(conversation.terminated_by, "complete")
        record = {
            "id": conversation.case_id,
            "state": _STATES[conversation.verdict],
            "outcome": outcome,
            "passed": _PASSED[conversation.verdict],
            "verdict": None if undecided else headline(conversation),
            "ended": ended,
            "error": conversation.reason or headline(conversation) if undecided or ended == "failed" else None,
            "scenario": self._report.brief(conversation.scenario, conversation.variation),
            "started_at": None if outcome == "missing" else started,
            "finished_at": None if outcome == "missing" else finished,
            "criteria": [_criterion(result) for result in worst_first(conversation.criteria)],
            "transcript": _lines(conversation.messages),
        }
        self._write(json_text.dumps(record | {name: getattr(conversation, name) for name in _AS_STORED}))

    def finish(self) -> None:
        summary = self._report.summary
        undecided = [{"cause": g.cause, "cases": g.cases, "example": g.example_case} for g in summary.no_verdict]
        self._close({"failures": [_failure(failure) for failure in summary.failures], "undecided": undecided})
        self._file.write(b"\n")

    def _summary(self, counts: Counts) -> dict[str, Any]:
        return {
            "state": "errored" if counts.undecided or not counts.cases else "failed" if counts.failed else "passed",
            "mode": "text",
            "judge_target": self._report.model("judge"),
            "errored": counts.undecided,
            **asdict(counts),
        }

    def _write(self, item: bytes) -> None:
        self._file.write(self._comma + item)
        self._comma = b",\n"

    def _open(self, fields: dict[str, Any], key: str) -> None:
        """Starts an object with these fields, and the list under `key`."""
        self._write(json_text.dumps(fields | {key: []}).removesuffix(b"]}") + b"\n")
        self._comma = b""

    def _close(self, fields: dict[str, Any]) -> None:
        """Ends the list, and then its object with these fields."""
        self._file.write(b"\n]," + json_text.dumps(fields).removeprefix(b"{"))
        self._comma = b",\n"


def _criterion(result: CriterionResult) -> dict[str, Any]:
    ruling = {"criterion": result.description, "passed": _PASSED[result.status], "reason": result.reason or ""}
    return ruling | {"id": result.criterion_id} | {name: getattr(result, name) for name in _CRITERION_AS_STORED}


def _failure(failure: BrokenCriterion) -> dict[str, Any]:
    about = {"id": failure.criterion_id, "type": failure.type, "description": failure.description}
    about["severity"] = failure.severity
    counts = {"broken": failure.broken, "decided": failure.decided, "unknown": failure.unknown}
    places = {f"by_{axis}": {name: count for name, count, _ in failure.places(axis)} for axis in AXES}
    return about | counts | places | {"example": failure.example.case_id, "evidence": failure.example.evidence}


def _lines(messages: list[Message]) -> list[dict[str, Any]]:
    """One line for each user message, and one for all that the agent did in answer."""
    lines = []
    spoken = (message for message in messages if message.role != "system")
    for (turn, caller), group in groupby(spoken, lambda message: (message.turn, message.role == "user")):
        part = list(group)
        calls = [
            {
                "name": call.name,
                "arguments": parsed(call.arguments),
                "output": result and parsed(result.content),
                "is_error": bool(result and result.is_error),
            }
            for _, call, result in calls_with_results(part)
        ]
        text = "\n\n".join(message.content for message in part if message.content and message.role != "tool")
        timing = {"at": part[-1].sent_at, "latency_ms": None if caller else part[-1].latency_ms}
        lines.append({"caller": caller, "text": text, "turn": turn, **timing, "tool_calls": calls})
    return lines
