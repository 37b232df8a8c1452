"""Audits one conversation with exact checks and the judge. Live runs, re-audits and calibration all use this."""

from collections.abc import Callable, Iterable
from typing import Any

from evalmatrix.judging.checks import ask_predicate, decide_exactly
from evalmatrix.judging.judge import Judge, Poll
from evalmatrix.judging.redaction import Redactor
from evalmatrix.judging.verdict import NORMAL_ENDINGS, Finding, Ledger
from evalmatrix.llm.client import Client, Models
from evalmatrix.llm.errors import ModelError
from evalmatrix.messages import Message
from evalmatrix.records import Audit, Conversation, CriterionResult, cost_of
from evalmatrix.spec.criterion import Check, Criterion
from evalmatrix.spec.scenario import Scenario
from evalmatrix.usercode.calls import Caller
from evalmatrix.usercode.imports import resolve


class Auditor:
    def __init__(
        self,
        conversation: Conversation,
        scenario: Scenario,
        judge: Client | None,
        redactor: Redactor,
        predicate_of: Callable[[Any], Callable[..., Any]],
        carried: Iterable[CriterionResult] = (),
    ) -> None:
        """`carried` results, the goal's too, come from an earlier audit: what they settled is not asked again."""
        self._conversation, self._scenario = conversation, scenario
        self._redactor, self._predicate_of = redactor, predicate_of
        shown = redactor.scenario(scenario)
        self._judge = judge and Judge(judge, shown, conversation.audits, conversation.calls)
        self.ledger = Ledger(shown, has_judge=judge is not None, earlier=carried)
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
        polls = [Poll(c, self.ledger.results[c.id]) for c in due if not c.check]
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


class Auditors:
    """What it takes to audit: the judge, the Python checks and the `redact` hook."""

    def __init__(self, models: Models, judge: Any, scenarios: Iterable[Scenario], redact: Any = None) -> None:
        self.redactor = Redactor(resolve(redact, models.folder, "redact"))
        self._judge: Client | None = None
        self._predicates: dict[str, Callable[..., Any]] = {}
        for scenario in scenarios:
            for check in scenario.checks:
                if isinstance(check.python, str) and check.python not in self._predicates:
                    self._predicates[check.python] = resolve(check.python, models.folder, f"scenario {scenario.name!r}")
            if judge and not self._judge and scenario.is_judged:
                self._judge = models.connect(judge)

    def auditor(
        self, conversation: Conversation, scenario: Scenario, carried: Iterable[CriterionResult] = ()
    ) -> Auditor:
        return Auditor(conversation, scenario, self._judge, self.redactor, self._predicate_of, carried)

    def _predicate_of(self, code: str | Callable[..., Any]) -> Callable[..., Any]:
        return self._predicates[code] if isinstance(code, str) else code
