"""Audits one conversation with exact checks and the judge. Live runs, re-audits and calibration all use this."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.judging.checks import ask_predicate, decide_exactly, leftover_doubt
from evalmatrix.judging.judge import Judge, UserWatch
from evalmatrix.judging.judge_reply import read_answer
from evalmatrix.judging.poll import Poll, Stage
from evalmatrix.judging.redaction import Redactor
from evalmatrix.judging.scorer import Given, ask_function, ask_rubrics
from evalmatrix.judging.verdict import NORMAL_ENDINGS, Finding, Ledger
from evalmatrix.llm.client import Client, Models
from evalmatrix.llm.errors import ModelError
from evalmatrix.messages import Message
from evalmatrix.messages.failures import is_no_reply
from evalmatrix.messages.leftovers import Leftovers, unread_call
from evalmatrix.records import Audit, Conversation, CriterionResult, cost_of
from evalmatrix.spec.criterion import Check, Criterion
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.score import Score
from evalmatrix.spec.strict import name_of
from evalmatrix.text import shorten, without_own_folders
from evalmatrix.usercode.accesses import reading_for
from evalmatrix.usercode.calls import Caller
from evalmatrix.usercode.imports import resolve

Follower = Callable[[Conversation, Iterable[CriterionResult]], None]  # given the masked conversation and its findings
REDACTED = "text was masked or redacted before the conversation was stored"


class Auditor:
    def __init__(
        self,
        conversation: Conversation,
        scenario: Scenario,
        judge: Client | None,
        redactor: Redactor,
        function_of: Callable[[Check | Score], Callable[..., Any]],
        carried: Iterable[CriterionResult] = (),
        tools: Collection[str] = (),
    ) -> None:
        """`carried` results, the goal's too, come from an earlier audit: what they settled is not asked again."""
        self._conversation, self._scenario = conversation, scenario
        self._redactor, self._function_of, self._tools = redactor, function_of, tools
        self._shown = shown = redactor.scenario(scenario)
        self._judge = judge and Judge(judge, shown, conversation.audits, conversation.calls)
        self.ledger = Ledger(shown, has_judge=judge is not None, earlier=carried)
        self._polls: dict[str, Poll] = {}
        self._user: UserWatch | None = None
        self.messages: list[Message] = []  # as they were said; the conversation's own are redacted
        self.leftovers: Leftovers = {}  # what stood beside them, which is never stored
        self.follower: Follower | None = None

    def add(self, messages: Iterable[Message]) -> None:
        for message in messages:
            shown = self._redactor.message(message)
            if message.role in ("assistant", "tool") and shown is not message and shown != message:
                self._conversation.redacted = True
            self._conversation.messages.append(shown)
            self._conversation.turns = message.turn
            self.messages.append(message)
        self._tell()

    def _tell(self) -> None:
        if self.follower:
            self.follower(self._conversation, self.ledger.results.values())

    @property
    def judge_failure(self) -> ModelError | None:
        return self._judge.failure if self._judge else None

    def watch_user(self, first_turn: int, earlier: Iterable[Audit] = (), messages: Sequence[Message] = ()) -> None:
        """Has the judge say in each audit whether the user model, which writes from this turn on, kept its part.

        What it said in `earlier` audits of these messages counts too.
        """
        self._user = UserWatch(first_turn)
        for audit in (audit for audit in earlier if audit.reply and not audit.error):
            self._user.note(read_answer(audit.reply or "", ()), messages)
        if self._judge:
            self._judge.user = self._user

    def check_user(self) -> None:
        """The agent may have provoked the user, or swayed the judge, so neither fault starts the case afresh."""
        watch, reason = self._user, None
        if watch and (message := watch.off_role):
            reason = f"the user model left its role on turn {message.turn}: {shorten(message.content, 200)}"
        elif watch and not watch.goal_raised and not self.ledger.goal_reached:
            reason = "the user model never asked for its goal"
        if reason and not self.ledger.violated:
            self._conversation.fault, self._conversation.reason = "user", reason

    async def audit(self, caller: Caller, agent: Any = None, *, final: bool = False, judge: bool = True) -> None:
        """Reads the transcript so far. The `final` audit, at a normal end, settles what was left open."""
        turn = self._conversation.turns
        due = [criterion for criterion in self.ledger.due(turn, final=final) if judge or criterion.check]
        waiting = self.ledger.awaiting_the_end if final else []
        for criterion in {c.id: c for c in (*due, *waiting)}.values():
            if criterion.check:
                self.ledger.record(criterion, await self._check(criterion, criterion.check, caller, agent, final), turn)
        if due and all(criterion.check for criterion in due):
            self._conversation.audits.append(Audit(turn, "check", [criterion.id for criterion in due]))
        judged = {criterion.id: criterion for criterion in (*due, *waiting) if not criterion.check}
        await self._poll(judged.values(), "over" if final else "going")
        self._tell()

    async def judge_so_far(self) -> None:
        """Has the judge read the turns that it was spared, as in an audit that is not final."""
        if any(message.role in ("assistant", "tool") for message in self.messages):
            due = self.ledger.due(self._conversation.turns, final=False)
            await self._poll([criterion for criterion in due if not criterion.check], "going")

    async def score(self, caller: Caller, agent: Any = None, *, true_text: bool = True) -> None:
        """Gives the scores that the conversation lacks, and asks the judge again for those that it could not give."""
        conversation, scores = self._conversation, self._scenario.scores
        if not scores or not self._was_played or self._agent_is_dead:
            return
        values = conversation.scores = dict(conversation.scores or {})
        reasons = conversation.score_reasons = dict(conversation.score_reasons or {})
        given: dict[str, Given] = {}
        for name, score in scores.items():
            if score.python and name not in values:
                given[name] = Given(None, REDACTED)
                if true_text:
                    with reading_for(name_of(score.python)):
                        function = self._function_of(score)
                        given[name] = await ask_function(function, self.messages, self._scenario, agent, caller)
        rubrics = {name: s for name, s in self._shown.scores.items() if s.rubric and values.get(name) is None}
        if rubrics and self._judge:
            given |= await ask_rubrics(self._judge, rubrics, conversation.messages)
        for name, (value, reason) in given.items():
            values[name], reasons[name] = value, without_own_folders(self._redactor.text(reason))

    @property
    def _was_played(self) -> bool:
        """Whether both sides played their parts up to an end, which may be a violation."""
        return self._conversation.ending != "cut" and self._conversation.fault not in ("agent", "user")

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
            conversation.reason = "the agent said and did nothing in the whole conversation, or only gave error texts"
        if not interrupted and not self.ledger.violated and (reason := self._hidden_call()):
            conversation.fault, conversation.terminated_by, conversation.reason = "agent", "error", reason
        values, reasons, names = conversation.scores or {}, conversation.score_reasons or {}, self._scenario.scores
        conversation.scores = {name: values.get(name) for name in names} or None
        conversation.score_reasons = {name: reasons[name] for name in names if reasons.get(name)} or None
        self.ledger.conclude(conversation)
        failure = self.judge_failure
        if failure and conversation.fault == "judge" and conversation.ending in NORMAL_ENDINGS:
            conversation.terminated_by = "timeout" if failure.kind == "timeout" else "error"
        conversation.cost = cost_of(conversation.calls)
        self._redactor.remarks(conversation)

    def _hidden_call(self) -> str | None:
        """The judge and Python checks read only the messages, so any known tool beside them leaves them blind."""
        scenario = self._scenario
        checks = [criterion.check for criterion in scenario.criteria if criterion.severity != "minor"]
        checks += [scenario.goal_check] if scenario.needs_goal else []
        if self._was_played and any(not check or check.python for check in checks):
            called = {call.name for message in self.messages for call in message.tool_calls}
            return unread_call(sorted({*self._tools} - called), self.leftovers, self.messages)
        return None

    @property
    def _agent_is_dead(self) -> bool:
        own = [message for message in self.messages if message.role in ("assistant", "tool")]
        had_its_turns = bool(own) or (bool(self.messages) and self._conversation.ending in NORMAL_ENDINGS)
        acted = any(message.role == "tool" or message.tool_calls or not is_no_reply(message.content) for message in own)
        # An error is a reply where a check asked for its words.
        acted |= any(
            result.type == "must_happen" and result.decided_by == "check" and result.status == "met" and result.evidence
            for result in self.ledger.results.values()
        )
        return self._conversation.fault is None and had_its_turns and not acted

    async def _check(self, criterion: Criterion, check: Check, caller: Caller, agent: Any, final: bool) -> Finding:
        if check.python is not None:
            with reading_for(name_of(check.python)):
                function = self._function_of(check)
                return await ask_predicate(criterion, function, self.messages, self._scenario, agent, caller)
        after = self.ledger.results[criterion.id].audited_through
        shown = self._conversation.messages
        finding = decide_exactly(criterion, check, self.messages, shown, after, self._tools, final=final)
        doubt = leftover_doubt(criterion, check, finding, self.messages, self.leftovers)
        return Finding(None, doubt) if doubt else finding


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
        self.follower: Follower | None = None
        self.has_user_model = False
        self._judge: Client | None = None
        self._functions: dict[str, Callable[..., Any]] = {}
        for scenario in scenarios:
            for check in scenario.checks:
                self._tools.update(check.tool_names)
            for id_, each in scenario.functions.items():
                if isinstance(each.python, str) and each.python not in self._functions:
                    self._functions[each.python] = resolve(each.python, models.folder, f"scenario {scenario.name!r}")
                if each.with_:
                    _check_keywords(self._function_of(each), f"scenario {scenario.name!r}, {id_!r}")
            if judge and not self._judge and scenario.is_judged:
                self._judge = models.connect(judge)

    def auditor(
        self, conversation: Conversation, scenario: Scenario, carried: Iterable[CriterionResult] = ()
    ) -> Auditor:
        auditor = Auditor(conversation, scenario, self._judge, self.redactor, self._function_of, carried, self._tools)
        auditor.follower = self.follower
        return auditor

    def _function_of(self, given: Check | Score) -> Callable[..., Any]:
        """With a copy of its `with` values, so that what it does to them reaches no other call."""
        function: Any = self._functions[given.python] if isinstance(given.python, str) else given.python
        return partial(function, **deepcopy(given.with_)) if given.with_ else function


def _check_keywords(bound: Any, where: str) -> None:
    try:
        inspect.signature(bound.func).bind_partial([], **bound.keywords)
    except TypeError as error:
        raise InputError(f"{where}: the function cannot take the values under `with`: {error}") from None
    except ValueError:  # built-in code has no signature
        return
