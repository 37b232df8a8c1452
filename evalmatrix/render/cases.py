"""Every case of a run as a report sees it: in matrix order, the missing ones too, with or without their text."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from evalmatrix.records import Conversation, CriterionResult, PlannedCase, Status
from evalmatrix.results.summary import GOAL_DESCRIPTION, State, cause_of
from evalmatrix.spec.criterion import GOAL

if TYPE_CHECKING:
    from evalmatrix.results.snapshot import Snapshot

LEFT_OUT = "[left out]"
_GOAL_STATUS: dict[bool | None, Status] = {True: "met", False: "broken", None: "unknown"}
_ENDINGS = {
    "goal": "The goal was achieved.",
    "user": "The user ended the conversation.",
    "max_turns": "The turn budget ran out.",
    "violation": "A violation stopped the conversation.",
    "cut": "The conversation was cut short.",
}


def every_case(
    results: "Snapshot", *, transcripts: bool = True, only: set[str] | None = None
) -> Iterator[Conversation]:
    """One conversation for each case asked for, by agent and scenario. A missing case gets an empty one."""
    asked = results.coverage if only is None else results.coverage[results.coverage["case_id"].isin(only)]
    columns = [item.name for item in fields(PlannedCase)]
    records = results.records(asked["case_id"].tolist())
    read: dict[str, Conversation] = {}
    for state, *values in zip(*(asked[name].tolist() for name in ("state", *columns)), strict=True):
        planned = dict(zip(columns, values, strict=True))
        if state == "missing":
            yield Conversation(**planned, execution_id="")
            continue
        while planned["case_id"] not in read:
            record = next(records)
            read[record.case_id] = record
        conversation = read.pop(planned["case_id"])
        yield conversation if transcripts else _without_text(conversation)


def state_of(conversation: Conversation) -> State:
    return conversation.verdict if conversation.execution_id else "missing"


def label_of(conversation: Conversation) -> str:
    """What tells the case from the others of its scenario. Attempts and variations count from 0."""
    variation = f", variation {conversation.variation}" if conversation.variation else ""
    return f"{conversation.persona}{variation}, attempt {conversation.attempt}"


def requirements(conversation: Conversation) -> list[CriterionResult]:
    """All that the verdict rests on: the criteria, and the goal where a pass needs it."""
    deciding = any(result.severity != "minor" for result in conversation.criteria)
    if not conversation.execution_id or (deciding and not conversation.control):
        return conversation.criteria
    if conversation.verdict == "pass" and conversation.goal_achieved is None:  # it has no goal
        return conversation.criteria
    goal = CriterionResult(GOAL, GOAL, GOAL_DESCRIPTION, "judge", _GOAL_STATUS[conversation.goal_achieved])
    goal.turn, goal.evidence = conversation.goal_turn, conversation.goal_evidence
    goal.overridden_from, goal.override_note = conversation.goal_overridden_from, conversation.goal_override_note
    return [*conversation.criteria, goal]


def broken(conversation: Conversation) -> list[CriterionResult]:
    return [result for result in requirements(conversation) if result.status == "broken"]


def cause_of_case(conversation: Conversation) -> str:
    return cause_of(state_of(conversation), conversation.fault, timed_out=conversation.terminated_by == "timeout")


def why_stopped(results: "Snapshot", *, transcripts: bool) -> str | None:
    """Why the run is short of cases. The cause can be an error that quotes a conversation."""
    if results.run.stopped:
        return f"The run stopped early: {results.run.stopped}" if transcripts else "The run stopped early."
    return "The run has not finished." if results.summary.total.missing and not results.run.finished_at else None


def _without_text(conversation: Conversation) -> Conversation:
    """Reasons, notes and errors go too: a judge, a check, a reviewer or an exception can repeat what was said."""
    return replace(
        conversation,
        reason=f"{cause_of_case(conversation)}." if conversation.fault else _ENDINGS[conversation.ending],
        goal_evidence=None,
        goal_override_note=None,
        score_reasons=None,
        messages=[],
        criteria=[replace(result, evidence=None, reason=None, override_note=None) for result in conversation.criteria],
        audits=[replace(audit, reply=None, error=audit.error and LEFT_OUT) for audit in conversation.audits],
        calls=[replace(call, error=call.error and LEFT_OUT) for call in conversation.calls],
    )
