"""Audits one conversation with exact checks and the judge. Live runs, re-audits and calibration all use this."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from evalmatrix.judging.checks import ask_predicate, decide_exactly
from evalmatrix.judging.judge import Judge, UserWatch
from evalmatrix.judging.poll import Poll, Stage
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
        tools: Collection[str] = (),
    ) -> None:
        """`carried` results, the goal's too, come from an earlier audit: what they settled is not asked again."""
        self._conversation, self._scenario = conversation, scenario
        self._redactor, self._predicate_of, self._tools = redactor, predicate_of, tools
        shown = redactor.scenario(scenario)
        self._judge = judge and Judge(judge, shown, conversation.audits, conversation.calls)
        self.ledger = Ledger(shown, has_judge=judge is not None, earlier=carried)
        self._polls: dict[str, Poll] = {}
        self.messages: list[Message] = []  # as they were said; the conversation's own are redacted

    def add(self, messages: Iterable[Message]) -> None:
        for message in messages:
            shown = self._redactor.message(message)
            if message.role in ("assistant", "tool") and shown is not message and shown != message:
                self._conversation.redacted = True
            self._conversation.messages.append(shown)
            self._conversation.turns = message.turn
            self.messages.append(message)

    @property
    def judge_failure(self) -> ModelError | None:
        return self._judge.failure if self._judge else None

    def watch_user(self, first_turn: int) -> UserWatch:
        """Has the judge say in each audit whether the user model, which writes from this turn on, kept its part."""
        watch = UserWatch(first_turn)
        if self._judge:
            self._judge.user = watch
        return watch

    async def audit(self, caller: Caller, agent: Any = None, *, final: bool = False) -> None:
        """Reads the transcript so far. The `final` audit, at a normal end, settles what was left open."""
        turn = self._conversation.turns
        due = self.ledger.due(turn, final=final)
        waiting = self.ledger.awaiting_the_end if final else []
        for criterion in {c.id: c for c in (*due, *waiting)}.values():
            if criterion.check:
                self.ledger.record(criterion, await self._check(criterion, criterion.check, caller, agent, final), turn)
        if due and all(criterion.check for criterion in due):
            self._conversation.audits.append(Audit(turn, "check", [criterion.id for criterion in due]))
        judged = {criterion.id: criterion for criterion in (*due, *waiting) if not criterion.check}
        await self._poll(judged.values(), "over" if final else "going")

    async def confirm_goal(self) -> bool:
        """Whether the conversation may stop at its goal. No next audit would confirm that, so a call does so now."""
        if self.ledger.nothing_left_to_do:
            await self._poll(self.ledger.unconfirmed, "stopping")
        return self.ledger.nothing_left_to_do and not self.ledger.unconfirmed

    async def _poll(self, criteria: Iterable[Criterion], stage: Stage) -> None:
        if not self._judge:
            return
        turn = self._conversation.turns
        polls = [self._polls.setdefault(c.id, Poll(c, self.ledger.results[c.id])) for c in criteria]
        for poll in polls:
            poll.begin(turn, stage)
        try:
            await self._judge.audit(polls, self._conversation.messages, turn)
        finally:  # when interrupted too, so that a confirmed violation is kept
            for poll in polls:
                self.ledger.record(poll.criterion, poll.outcome(), turn)

    def conclude(self, *, interrupted: bool = False) -> None:
        conversation = self._conversation
        if not interrupted and not self.ledger.violated and self._agent_is_dead:
            conversation.fault, conversation.terminated_by = "agent", "error"
            conversation.reason = "the agent said and did nothing in the whole conversation"
        self.ledger.conclude(conversation)
        failure = self.judge_failure
        if failure and conversation.fault == "judge" and conversation.ending in NORMAL_ENDINGS:
            conversation.terminated_by = "timeout" if failure.kind == "timeout" else "error"
        conversation.cost = cost_of(conversation.calls)
        self._redactor.remarks(conversation)

    @property
    def _agent_is_dead(self) -> bool:
        own = [message for message in self.messages if message.role in ("assistant", "tool")]
        had_its_turns = bool(own) or (bool(self.messages) and self._conversation.ending in NORMAL_ENDINGS)
        acted = any(message.role == "tool" or message.content.strip() or message.tool_calls for message in own)
        return self._conversation.fault is None and had_its_turns and not acted

    async def _check(self, criterion: Criterion, check: Check, caller: Caller, agent: Any, final: bool) -> Finding:
        if check.python is not None:
            return await ask_predicate(self._predicate_of(check.python), self.messages, self._scenario, agent, caller)
        after = self.ledger.results[criterion.id].audited_through
        shown = self._conversation.messages
        return decide_exactly(criterion, check, self.messages, shown, after, self._tools, final=final)


class Auditors:
    """What it takes to audit: the judge, the Python checks and the `redact` hook."""

    def __init__(
        self,
        models: Models,
        judge: Any,
        scenarios: Iterable[Scenario],
        redact: Any = None,
        tools: Collection[str] | None = None,
    ) -> None:
        self._tools = set(tools or ())
        self.redactor = Redactor(resolve(redact, models.folder, "redact"))
        self._judge: Client | None = None
        self._predicates: dict[str, Callable[..., Any]] = {}
        for scenario in scenarios:
            for check in scenario.checks:
                self._tools.update(check.tool_names)
                if isinstance(check.python, str) and check.python not in self._predicates:
                    self._predicates[check.python] = resolve(check.python, models.folder, f"scenario {scenario.name!r}")
            if judge and not self._judge and scenario.is_judged:
                self._judge = models.connect(judge)

    def auditor(
        self, conversation: Conversation, scenario: Scenario, carried: Iterable[CriterionResult] = ()
    ) -> Auditor:
        return Auditor(conversation, scenario, self._judge, self.redactor, self._predicate_of, carried, self._tools)

    def _predicate_of(self, code: str | Callable[..., Any]) -> Callable[..., Any]:
        return self._predicates[code] if isinstance(code, str) else code
