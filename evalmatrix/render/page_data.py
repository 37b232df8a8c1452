"""What the page's script reads: the run, a row for each case, and one conversation with its evidence marked."""

import shlex
from collections.abc import Iterator
from typing import Any

from evalmatrix.judging.quotes import locate, turn_of
from evalmatrix.messages import Message
from evalmatrix.records import SEVERITIES, Conversation, CriterionResult, Place
from evalmatrix.render.cases import requirements, state_of
from evalmatrix.render.report import Report
from evalmatrix.render.transcript import call_text
from evalmatrix.results.comparison import shown_path
from evalmatrix.results.frames import rows_of
from evalmatrix.results.summary import cause_of
from evalmatrix.spec.criterion import GOAL
from evalmatrix.spec.experiment import SOLE_AGENT
from evalmatrix.store.counts import UNTESTED_PASSES
from evalmatrix.text import short_name

_MOST_CELLS = 5_000  # with more, the heatmap is drawn once the cases have loaded
_LONGEST_NAME = 60
_STATUSES = ("broken", "unknown", "met")
_AS_STORED = (
    *("scenario", "persona", "variation", "attempt", "turns", "traits", "reason", "audits"),
    *("goal_achieved", "cost", "reused", "overridden_from", "scores", "score_reasons"),
)


def shown_name(persona: str) -> str:
    """The page has more room than a terminal: enough for the levels of a sweep, though not of a sample."""
    return persona if len(persona) <= _LONGEST_NAME else short_name(persona)


def run_data(report: Report) -> dict[str, Any]:
    """All that the page needs before it has any case."""
    summary, comparison = report.summary, report.comparison
    cells = summary.cells.items() if len(summary.cells) <= _MOST_CELLS else []
    rows = [[*key, shown_name(key[1]), c.passed, c.failed, c.unknown, c.missing] for key, c in cells]
    runs = [results for results in (report.baseline, report.results) if results]
    return {
        "run": report.run.run_id,
        "baseline": comparison and comparison.base.run_id,
        "stores": {results.run_id: shlex.quote(shown_path(results.store)) for results in runs},
        "transcripts": report.transcripts,
        "groups": [
            *(failure.criterion_id for failure in summary.failures),
            *(group.cause for group in summary.no_verdict),
            *(cause.name for cause in report.causes[0]),
        ],
        "cells": rows or None,
    }


def cases_data(report: Report) -> dict[str, Any]:
    """A short row for each case, in which a name is its number in `names`. No conversation is read."""
    broke = {
        (cell.scenario, failure.criterion_id): report.group_number(failure)
        for failure in report.summary.failures
        for cell in failure.cells
    }
    causes = {group.cause: report.group_number(group) for group in report.summary.no_verdict}
    triaged: dict[str, int] = {}
    for cause in report.causes[0]:
        triaged |= dict.fromkeys(cause.cases, report.cause_number(cause))
    columns = ["case_id", "verdict", "rules_broken", "goal_achieved", "fault", "terminated_by"]
    results = {row["case_id"]: row for row in rows_of(report.results.outcomes[columns])}
    missing: dict[str, Any] = dict.fromkeys(columns) | {"verdict": "missing", "rules_broken": []}
    notes = _notes(report)

    names: dict[str, int] = {}
    rows = []
    planned = ("case_id", "agent", "scenario", "persona", "variation", "attempt")
    for case_id, *cell, variation, attempt in zip(*(report.results.coverage[c].tolist() for c in planned), strict=True):
        result = results.get(case_id, missing)
        state, rules = result["verdict"], result["rules_broken"]
        ids = [*rules, GOAL] if result["goal_achieved"] is False and state != "pass" else rules
        groups = sorted(broke[cell[1], id_] for id_ in ids if (cell[1], id_) in broke)
        if state in ("unknown", "missing"):
            groups.append(causes[cause_of(state, result["fault"], timed_out=result["terminated_by"] == "timeout")])
        if case_id in triaged:
            groups.append(triaged[case_id])
        numbers = [names.setdefault(name, len(names)) for name in cell]
        rows.append([case_id, state, *numbers, variation, attempt, groups, notes.get(case_id, [])])
    return {"names": list(names), "short": list(map(shown_name, names)), "rows": rows}


def _notes(report: Report) -> dict[str, list[str]]:
    """By case: what a reader should know before believing its verdict."""
    outcomes = report.results.outcomes
    marked = {how: outcomes["case_id"][outcomes["reused"].isin([how])] for how in ("carried", "rejudged")}
    marked["overridden"] = outcomes["case_id"][outcomes["overridden_from"].notna()]
    if report.summary.untested:
        marked["untested"] = report.results.query(UNTESTED_PASSES)["case_id"]
    notes: dict[str, list[str]] = {}
    for note, case_ids in marked.items():
        for case_id in case_ids.tolist():
            notes.setdefault(case_id, []).append(note)
    return notes


def conversation_data(conversation: Conversation, brief: str | None = None) -> dict[str, Any]:
    """What `conversationView` shows. Write it with `json_text.dumps`."""
    messages: list[dict[str, Any]] = [
        {
            "role": message.role,
            "turn": message.turn,
            "text": message.content,
            "name": message.name,
            "is_error": message.is_error,
            "latency_ms": message.latency_ms,
            "calls": [{"name": call.name, "text": call_text(call)} for call in message.tool_calls],
        }
        for message in conversation.messages
    ]
    criteria = sorted(requirements(conversation), key=_worst_first)
    quotes = [(r.place, r.evidence, r.turn, r.status, r.criterion_id) for r in conversation.criteria]
    quotes.append((conversation.goal_place, conversation.goal_evidence, conversation.goal_turn, "met", GOAL))
    for place, quote, turn, *label in quotes if messages else []:
        if place.message is None and quote:
            place = next(_places_of(quote, turn, conversation.messages), place)
        if place.message is not None:
            _mark(messages[place.message], place, label)
    return {
        "id": conversation.case_id,
        "run": conversation.run_id,
        "agent": None if conversation.agent == SOLE_AGENT else conversation.agent,
        "short": shown_name(conversation.persona),
        "state": state_of(conversation),
        "brief": brief,
        "messages": messages,
        "criteria": criteria,
        **{name: getattr(conversation, name) for name in _AS_STORED},
    }


def _worst_first(result: CriterionResult) -> tuple[int, int]:
    return _STATUSES.index(result.status), SEVERITIES.index(result.severity or "major")


def _mark(message: dict[str, Any], place: Place, label: list[Any]) -> None:
    part = message if place.call is None else message["calls"][place.call]
    text, before = part["text"], 0 if place.call is None else len(part["name"]) + 1
    span = (0, len(text)) if place.start is None or place.end is None else (before + place.start, before + place.end)
    # JavaScript counts in UTF-16 units.
    part.setdefault("marks", []).append([*(len(text[:offset].encode("utf-16-le")) // 2 for offset in span), *label])


def _places_of(quote: str, turn: int | None, messages: list[Message]) -> Iterator[Place]:
    """Where a quote may stand, likeliest first. Runs of store format 1 did not record it."""
    own = [(n, m) for n, m in enumerate(messages) if m.role == "assistant" and turn in (None, m.turn)]
    calls = [(Place(n, k), call) for n, message in own for k, call in enumerate(message.tool_calls)]
    opening = " ".join(quote.removesuffix("…").removesuffix("...").split())  # a check's evidence may be cut short
    for place, call in calls:
        if len(opening) > len(call.name) and " ".join(call_text(call).split()).startswith(opening):
            yield place
    for n, message in own:
        words = message.content
        start = words.find(quote)  # an exact match keeps its punctuation, which `locate` trims
        if span := (start, start + len(quote)) if words.count(quote) == 1 else words and locate(quote, words):
            yield Place(n, None, *span)
    for place, call in calls:
        if turn_of(quote, [Message("assistant", tool_calls=[call])]) is not None:
            yield place
