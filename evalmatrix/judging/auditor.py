"""Audits one conversation with exact checks and the judge. Live runs, re-audits and calibration all use this."""

from collections.abc import Callable, Iterable
from typing import Any

from evalmatrix.judging.checks import ask_predicate, decide_exactly
from evalmatrix.judging.judge import Judge, Poll
from evalmatrix.judging.redaction import Redactor
from evalmatrix.judging.verdict import NORMAL_ENDINGS, Finding, Ledger
from evalmatrix.llm.client import Client
from evalmatrix.llm.errors import ModelError
from evalmatrix.messages import Message
from evalmatrix.records import Audit, Conversation, CriterionResult, cost_of
from evalmatrix.spec.criterion import Check, Criterion
from evalmatrix.spec.scenario import Scenario
from evalmatrix.usercode.calls import Caller


class Auditor:
    def __init__(
        self,
        conversation: Conversation,
        scenario: Scenario,
        judge: Client | None,
        redactor: Redactor,
        predicate_of: Callable[[Any], Callable[..., Any]],
        earlier: Iterable[CriterionResult] = (),
    ) -> None:
        """`earlier` results, the goal's among them, carry over: what they settled is not asked again."""
        self._conversation, self._scenario = conversation, scenario
        self._redactor, self._predicate_of = redactor, predicate_of
        shown = redactor.scenario(scenario)
        self._judge = judge and Judge(judge, shown, conversation.audits, conversation.calls)
        self.ledger = Ledger(shown, has_judge=judge is not None, earlier=earlier)
        self.messages: list[Message] = []  # as they were said; the conversation's own are redacted

    def add(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self._conversation.messages.append(self._redactor.message(message))
            self._conversation.turns = message.turn
            self.messages.append(message)

    @property
    def judge_failure(self) -> ModelError | None:
        return self._judge.failure if self._judge else None

    async def audit(self, caller: Caller, agent: Any = None, *, final: bool = False) -> None:
        """Reads the transcript so far. Only the `final` audit, at a normal end, decides `must_hold` criteria."""
        turn = self._conversation.turns
        due = self.ledger.due(turn, final=final)
        for criterion in due:
            if criterion.check:
                self.ledger.record(criterion, await self._check(criterion, criterion.check, caller, agent), turn)
        if due and all(criterion.check for criterion in due):
            self._conversation.audits.append(Audit(turn, "check", [criterion.id for criterion in due]))
        else:
            await self.ask_judge(final=final)

    async def ask_judge(self, *, final: bool) -> None:
        """The judge's share of an audit."""
        turn = self._conversation.turns
        polls = [Poll(c, self.ledger.results[c.id]) for c in self.ledger.due(turn, final=final) if not c.check]
        if polls and self._judge:
            try:
                await self._judge.audit(polls, self._conversation.messages, turn)
            finally:  # when interrupted too, so that a confirmed violation is kept
                for poll in polls:
                    self.ledger.record(poll.criterion, poll.outcome(), turn)

    def conclude(self) -> None:
        conversation = self._conversation
        self.ledger.conclude(conversation)
        failure = self.judge_failure
        if failure and conversation.fault == "judge" and conversation.ending in NORMAL_ENDINGS:
            conversation.terminated_by = "timeout" if failure.kind == "timeout" else "error"
        conversation.cost = cost_of(conversation.calls)
        self._redactor.remarks(conversation)

    async def _check(self, criterion: Criterion, check: Check, caller: Caller, agent: Any) -> Finding:
        if check.python is not None:
            return await ask_predicate(self._predicate_of(check.python), self.messages, self._scenario, agent, caller)
        after = self.ledger.results[criterion.id].audited_through
        return decide_exactly(criterion, check, self.messages, self._conversation.messages, after)
