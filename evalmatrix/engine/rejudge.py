"""Judging a conversation that is over, for `audit`, `calibrate` and a resumed run."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import NoReturn

from evalmatrix.engine.case_runner import Sink
from evalmatrix.judging.auditor import Auditor, Auditors
from evalmatrix.judging.verdict import NORMAL_ENDINGS
from evalmatrix.records import Conversation, CriterionResult, new_id, now
from evalmatrix.spec.criterion import GOAL
from evalmatrix.spec.scenario import Scenario
from evalmatrix.usercode.calls import Caller

_CHECK_SECONDS = 120


class _AbsentAgent:
    """What a Python check gets. Not None, on which `getattr(agent, "refunds", [])` would clear a prohibition."""

    def __getattribute__(self, name: str) -> NoReturn:
        raise RuntimeError("an audit has no agent to inspect")


async def judge_finished(
    finished: Conversation,
    scenario: Scenario,
    auditors: Auditors,
    record: Sink,
    run_id: str,
    carried: Iterable[CriterionResult] = (),
    *,
    turn_by_turn: bool = False,
) -> None:
    """Records a new execution with the same messages and ending, so after an early one no absence is proved.

    `carried` results stand, but for those that the judge left open. Within its own run, the conversation also keeps
    its earlier audits and its cost.
    """
    same_run = finished.run_id == run_id
    conversation = replace(
        finished,
        run_id=run_id,
        execution_id=new_id(),
        fault=finished.fault if finished.ending == "cut" or finished.fault != "judge" else None,
        goal_achieved=None,
        goal_turn=None,
        goal_evidence=None,
        started_at=finished.started_at if same_run else now(),
        messages=[],
        audits=list(finished.audits) if same_run else [],
        calls=[],
    )
    auditor = auditors.auditor(conversation, scenario, carried)
    try:
        await _audit(auditor, finished, turn_by_turn)
    except BaseException:
        if conversation.calls:  # they were paid for
            record(replace(conversation, discarded="the run was stopped"))
        raise
    auditor.conclude()
    if same_run:
        both = finished.cost is not None and conversation.cost is not None
        conversation.cost = (finished.cost or 0) + (conversation.cost or 0) if both else None
    elif conversation.fault == "judge" and finished.ending != "cut" and not _left_open_by_judge(conversation):
        conversation.fault = None
    if [(result.decided_by, result.status) for result in conversation.criteria] == [("reward", "met")]:
        conversation.verdict, conversation.criteria_met = "pass", True  # a reward is final, wherever the log stops
    conversation.finished_at = now()
    record(conversation)


def goal_result(stored: Conversation) -> CriterionResult:
    """The stored goal, in the form that carries it over into another audit."""
    result = CriterionResult(GOAL, "must_happen", "", "judge", turn=stored.goal_turn, evidence=stored.goal_evidence)
    if stored.goal_achieved:
        result.status = "met"
    elif stored.goal_achieved is False or stored.ending not in NORMAL_ENDINGS:
        result.audited_through = stored.turns
    return result


async def _audit(auditor: Auditor, finished: Conversation, turn_by_turn: bool) -> None:
    caller, agent = Caller(_CHECK_SECONDS), _AbsentAgent()
    try:
        for turn, messages in groupby(finished.messages, lambda message: message.turn):
            auditor.add(messages)
            if turn_by_turn and turn:
                await auditor.audit(caller, agent)
        if finished.messages and (not turn_by_turn or auditor.ledger.has_holds):
            await auditor.audit(caller, agent, final=finished.ending in NORMAL_ENDINGS)
    finally:
        caller.close()


def _left_open_by_judge(conversation: Conversation) -> bool:
    """As opposed to an early stop, a missing reward or a check."""
    normal = conversation.ending in NORMAL_ENDINGS
    undecided = [result for result in conversation.criteria if not result.audited]
    if normal and not undecided:
        return bool(conversation.calls)  # the goal
    return any(result.decided_by == "judge" and (normal or result.type != "must_hold") for result in undecided)
