"""Auditing a conversation that is over, with no agent and no user."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from evalmatrix.engine.participants import Auditors
from evalmatrix.judging.verdict import NORMAL_ENDINGS
from evalmatrix.records import Conversation, CriterionResult, new_id, now
from evalmatrix.spec.scenario import Scenario
from evalmatrix.usercode.calls import Caller

_CHECK_SECONDS = 120


@dataclass(frozen=True, slots=True)
class Subject:
    """A conversation with its messages and its ending, and what it is now held to."""

    conversation: Conversation
    scenario: Scenario
    kept: Sequence[CriterionResult] = ()  # results that carry over as they are


class _AbsentAgent:
    """Not None, on which `getattr(agent, "refunds", [])` would clear a prohibition."""

    def __getattribute__(self, name: str) -> NoReturn:
        raise RuntimeError("an audit has no agent to inspect")


async def reaudit(subject: Subject, run_id: str, auditors: Auditors) -> Conversation:
    """Reads the whole transcript once. The ending stays, so after an early one no absence is proved."""
    old = subject.conversation
    conversation = replace(
        old,
        run_id=run_id,
        execution_id=new_id(),
        fault=old.fault if old.ending == "cut" or old.fault != "judge" else None,
        goal_achieved=None,
        goal_turn=None,
        goal_evidence=None,
        started_at=now(),
        messages=[],
        audits=[],
        calls=[],
    )
    auditor = auditors.auditor(conversation, subject.scenario)
    for result in subject.kept:
        auditor.ledger.keep(result)
    auditor.add(old.messages)
    caller = Caller(_CHECK_SECONDS)
    try:
        if old.messages:
            await auditor.audit(caller, _AbsentAgent(), final=old.ending in NORMAL_ENDINGS)
    finally:
        caller.close()
    auditor.conclude()
    if conversation.fault == "judge" and old.ending != "cut" and not _left_open_by_judge(conversation):
        conversation.fault = None
    if [(result.decided_by, result.status) for result in conversation.criteria] == [("reward", "met")]:
        conversation.verdict, conversation.criteria_met = "pass", True  # a reward is final, wherever the log stops
    conversation.finished_at = now()
    return conversation


def _left_open_by_judge(conversation: Conversation) -> bool:
    """As opposed to an early stop, a missing reward or a check."""
    normal = conversation.ending in NORMAL_ENDINGS
    undecided = [result for result in conversation.criteria if not result.audited]
    if normal and not undecided:
        return bool(conversation.calls)  # the goal
    return any(result.decided_by == "judge" and (normal or result.type != "must_hold") for result in undecided)
