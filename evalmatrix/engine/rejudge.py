"""Judging a conversation that is over, for `audit`, `calibrate` and a resumed run."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NoReturn

from evalmatrix.engine.case_runner import Sink
from evalmatrix.judging.auditor import REDACTED, Auditor, Auditors
from evalmatrix.judging.judge_reply import read_answer
from evalmatrix.judging.verdict import NORMAL_ENDINGS, NOWHERE
from evalmatrix.messages.leftovers import Leftovers
from evalmatrix.records import RECORDED, Conversation, CriterionResult, Fault, new_id, now
from evalmatrix.spec.criterion import EFFORT_KINDS, GOAL
from evalmatrix.spec.scenario import Scenario
from evalmatrix.usercode.calls import Caller

_CHECK_SECONDS = 120
_AUDITORS = ("judge", "check")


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
    carried: Sequence[CriterionResult] = (),
    *,
    turn_by_turn: bool = False,
    kept_scores: Collection[str] = (),
    added: Collection[str] = (),
    leftovers: Leftovers | None = None,
) -> None:
    """Records a new execution with the same messages and ending, so after an early one no absence is proved.

    `carried` results stand, but for those that the judge left open. Within its own run, the conversation also keeps
    its earlier audits and its scores. In another, only the `kept_scores` stand. The `added` criteria are those that
    it was not played under.
    """
    same_run = finished.run_id == run_id
    conversation = replace(
        finished,
        run_id=run_id,
        execution_id=new_id(),
        fault=finished.fault if finished.ending == "cut" or finished.fault not in _AUDITORS else None,
        goal_achieved=None,
        goal_turn=None,
        goal_evidence=None,
        started_at=finished.started_at if same_run else now(),
        scores={name: value for name, value in (finished.scores or {}).items() if same_run or name in kept_scores},
        messages=[],
        audits=list(finished.audits) if same_run else [],
        calls=[],
    )
    conversation.goal_place = NOWHERE
    auditor = auditors.auditor(conversation, scenario, carried)
    auditor.leftovers = leftovers or {}
    auditor.ledger.not_waited_for = added if finished.ending == "goal" else ()
    # A judge that failed has not seen to the user, and beside a violation its lapse did not count.
    if not scenario.script and (finished.fault == "judge" or finished.verdict == "fail"):
        has_lapsed = any(read_answer(audit.reply, ()).off_role for audit in finished.audits if audit.reply)
        if has_lapsed or auditors.has_user_model or any(call.role == "user" for call in finished.calls):
            auditor.watch_user(len(scenario.opening) + 1, finished.audits, finished.messages)
        if has_lapsed and not same_run:  # the next audit needs them too
            conversation.audits += finished.audits
    try:
        await _audit(auditor, finished, scenario, turn_by_turn)
    except BaseException:
        if conversation.calls:  # they were paid for
            record(replace(conversation, discarded="the run was stopped"))
        raise
    if finished.redacted:
        _doubt_checks_on_text(auditor, scenario, {result.criterion_id for result in carried})
    auditor.conclude()
    if not same_run or finished.persona == RECORDED:
        conversation.cost = finished.cost  # what judging it again costs is among the run's calls
    elif conversation.cost is not None:
        conversation.cost = None if finished.cost is None else finished.cost + conversation.cost
    if not same_run and conversation.fault in _AUDITORS and finished.ending != "cut":
        conversation.fault = _who_left_it_open(conversation)
    if [(result.decided_by, result.status) for result in conversation.criteria] == [("reward", "met")]:
        conversation.verdict, conversation.criteria_met = "pass", True  # a reward is final, wherever the log stops
    conversation.finished_at = now()
    record(conversation)


def goal_result(stored: Conversation) -> CriterionResult:
    """The stored goal, in the form that carries it over into another audit."""
    result = CriterionResult(GOAL, "must_happen", "", "judge", turn=stored.goal_turn, evidence=stored.goal_evidence)
    result.place = stored.goal_place
    result.overridden_from, result.override_note = stored.goal_overridden_from, stored.goal_override_note
    if stored.goal_achieved:
        result.status = "met"
    elif stored.goal_achieved is False or stored.ending not in NORMAL_ENDINGS:
        result.audited_through = stored.turns
    return result


async def _audit(auditor: Auditor, finished: Conversation, scenario: Scenario, turn_by_turn: bool) -> None:
    caller, agent = Caller(_CHECK_SECONDS), _AbsentAgent()
    try:
        for turn, messages in groupby(finished.messages, lambda message: message.turn):
            auditor.add(messages)
            if auditor.messages[-1].role == "user" and turn < finished.messages[-1].turn:
                continue  # in a log, the user may write again before the reply
            if turn_by_turn and turn:
                await auditor.audit(caller, agent)
            elif scenario.functions and 0 < turn < finished.messages[-1].turn:
                await auditor.audit(caller, agent, judge=False)  # a Python check may read only the latest reply
        if finished.messages and (not turn_by_turn or auditor.ledger.awaiting_the_end):
            await auditor.audit(caller, agent, final=finished.ending in NORMAL_ENDINGS)
        if finished.ending in NORMAL_ENDINGS:
            auditor.check_user()
        if finished.messages:
            await auditor.score(caller, agent, true_text=not finished.redacted)
    finally:
        caller.close()


def _doubt_checks_on_text(auditor: Auditor, scenario: Scenario, carried: set[str]) -> None:
    """A live check reads the true text. Where some was removed before it was stored, only a match proves anything."""
    checks = {GOAL: scenario.goal_check} | {criterion.id: criterion.check for criterion in scenario.criteria}
    for id_, check in checks.items():
        if (
            check
            and check.kind not in EFFORT_KINDS
            and id_ not in carried
            and (result := auditor.ledger.results.get(id_))
        ):
            by_name_alone = check.tool and check.model_dump(exclude_defaults=True).keys() <= {"tool", "at_least"}
            if check.python or (result.turn is None and not by_name_alone):
                auditor.ledger.results[id_] = CriterionResult(
                    id_, result.type, result.description, "check", reason=REDACTED, severity=result.severity
                )


def _who_left_it_open(conversation: Conversation) -> Fault | None:
    """Nobody, if it was an early stop or a missing reward."""
    normal = conversation.ending in NORMAL_ENDINGS
    deciding = (result for result in conversation.criteria if result.severity != "minor")
    undecided = {r.decided_by for r in deciding if not r.audited and (normal or r.type != "must_hold")}
    if normal and not undecided:  # the goal
        return conversation.fault if conversation.calls or conversation.fault == "check" else None
    return "judge" if "judge" in undecided else "check" if "check" in undecided else None
