"""One execution of a case: the user and the agent take turns, and each turn is audited."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext

from evalmatrix.engine.human import HumanUser
from evalmatrix.engine.participants import Participants
from evalmatrix.faults import RoleFault
from evalmatrix.judging.verdict import NORMAL_ENDINGS
from evalmatrix.llm.admission import playing
from evalmatrix.messages import Message
from evalmatrix.records import Ending, now
from evalmatrix.spec.matrix import Case, Fork
from evalmatrix.user.users import ModelUser, Say

_DROPPED_MESSAGE_PATIENCE = 30  # seconds to wait for a dropped user message, only to count its tokens


class Execution:
    def __init__(self, case: Case, participants: Participants, run_id: str) -> None:
        self._experiment, self._scenario = participants.experiment, case.cell.scenario
        self.conversation = case.blank_conversation(run_id)
        self.fault: RoleFault | None = None
        self._case, self._fork = case, case.fork or Fork()
        # Only the user gets a rewording: the goal is judged as it was written.
        told = self._scenario.model_copy(update=case.brief) if case.brief else self._scenario
        self._user = participants.user(case.cell.persona, told, self.conversation.calls)
        self._agent = participants.agent(case.cell.agent, self._scenario, self.conversation.calls)
        name = case.cell.agent
        self._usage = participants.models.agent_usage(name, participants.agent_endpoint(name), self.conversation.calls)
        self._auditor = participants.auditors.auditor(self.conversation, self._scenario)
        self._given = max(len(self._fork.said), len(self._scenario.opening))  # messages that no user has to write
        if isinstance(self._user, ModelUser):
            self._auditor.watch_user(self._given + 1)
        self._audited_finally = False
        self._each_turn = self._experiment.audit_at == "turn"
        self._next_say: asyncio.Task[Say] | None = None

    @property
    def still_running(self) -> Callable[[], bool] | None:
        return self._agent.still_running

    async def play(self) -> None:
        """However this ends, even cancelled, `conversation` holds what happened and what it settles."""
        conversation = self.conversation
        playing.set(conversation)  # under a cap, costs are learnt for each scenario and turn
        try:
            conversation.ending = await self._talk()
            if conversation.ending in NORMAL_ENDINGS:
                if (self._auditor.ledger.awaiting_the_end or not self._each_turn) and not self._audited_finally:
                    await self._audit(final=True)
                self._auditor.check_user()
            await self._auditor.score(self._agent.caller, self._agent.instance)
            if self._next_say:
                await asyncio.wait([self._next_say], timeout=_DROPPED_MESSAGE_PATIENCE)
        except RoleFault as fault:
            self.fault, conversation.fault, conversation.reason = fault, fault.fault, str(fault)
            conversation.terminated_by = "timeout" if fault.timed_out else "error"
            if not self._each_turn:  # what the agent did before the fault may already fail it
                await self._auditor.judge_so_far()
        finally:
            if self._next_say:
                self._next_say.cancel()
                await asyncio.gather(self._next_say, return_exceptions=True)
            conversation.finished_at = now()
            try:
                self._auditor.conclude(interrupted=conversation.ending == "cut")
            finally:
                await self._agent.tear_down()
                if self._usage:
                    self._usage.close()

    async def _talk(self) -> Ending:
        if self._case.variation and not self._case.brief:
            raise RoleFault("user", "the model gave too few usable rewordings of the brief")
        if self._experiment.agent_greets:
            await self._agent_turn(0)
        say, turn = await self._user_move(1), 0
        last_turn = max(self._scenario.max_turns or 0, len(self._fork.said))
        while say.text:
            turn += 1
            self._auditor.add([Message("user", say.text, turn, sent_at=now())])
            await self._agent_turn(turn)
            out_of_turns = not self._scenario.script and turn == last_turn
            goes_on = not say.ends and not out_of_turns
            if isinstance(self._user, HumanUser):  # a person is not asked for a message that the audit may drop
                self._user.catch_up(self._auditor.messages)
            elif goes_on:
                self._next_say = asyncio.create_task(self._user_move(turn + 1))
            self._audited_finally = not goes_on
            await self._audit(final=self._audited_finally)
            if self._each_turn and (ending := await self._audit_ending()):
                return ending
            if not goes_on:
                return "user" if say.ends else "max_turns"
            waiting, self._next_say = self._next_say, None
            say = await (waiting or self._user_move(turn + 1))
        if turn == 0:
            raise RoleFault(
                "user", "the user ended before the agent had a turn", rerun=not self._experiment.agent_greets
            )
        if not say.ends and not self._each_turn:
            await self._auditor.judge_so_far()
        if not say.ends and not self._auditor.ledger.goal_reached:
            raise RoleFault("user", "the user stayed silent before the goal was reached")
        return "user"

    async def _user_move(self, turn: int) -> Say:
        script, opening = self._scenario.script, self._scenario.opening
        if turn <= len(self._fork.said):
            return Say(self._fork.said[turn - 1], ends=bool(script and turn >= max(len(script), len(self._fork.said))))
        return Say(opening[turn - 1]) if turn <= len(opening) else await self._user.next(self._auditor.messages)

    async def _agent_turn(self, turn: int) -> None:
        if turn in self._fork.kept:
            self._auditor.add(self._fork.kept[turn])
            return
        try:
            async with self._usage.turn() if self._usage else nullcontext():
                self._auditor.add(await self._agent.reply(self._auditor.messages, turn))
        except RoleFault as fault:
            if fault.partial or (turn == 1 and self._experiment.agent_greets):  # a greeting is audited with turn 1
                self._auditor.add(fault.partial)
                await self._audit()
            raise

    async def _audit(self, *, final: bool = False) -> None:
        self._auditor.leftovers = self._agent.leftovers
        await self._auditor.audit(self._agent.caller, self._agent.instance, final=final, judge=final or self._each_turn)

    async def _audit_ending(self) -> Ending | None:
        ledger, failure = self._auditor.ledger, self._auditor.judge_failure
        if ledger.stops_at_violation and self._experiment.on_violation == "stop":
            return "violation"
        may_stop = self._experiment.on_goal == "stop" and self.conversation.turns >= self._given
        if may_stop and await self._auditor.confirm_goal():
            return "goal"
        # After any other failure the next audit covers the gap, but a transcript never gets shorter.
        if failure and failure.kind == "context" and not self._audited_finally and ledger.needs_judge:
            raise RoleFault("judge", f"the judge failed: {failure}")
        return None
