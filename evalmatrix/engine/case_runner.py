"""Plays a case to a result: takes its locks, starts it afresh where that is safe, and records every execution."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack

from evalmatrix.agents.trace_context import traced_execution
from evalmatrix.engine.conversation import Execution
from evalmatrix.engine.participants import Participants
from evalmatrix.engine.replays import Answered, Replays
from evalmatrix.llm.limiter import clock
from evalmatrix.records import Conversation
from evalmatrix.spec.matrix import Case

Sink = Callable[[Conversation], None]
_LEAST_PATIENCE, _POLLING = 5.0, 0.02  # seconds, in waiting for a turn that timed out


class CaseRunner:
    traced = False  # whether HTTP agents are told which trace a turn belongs to

    def __init__(self, participants: Participants, run_id: str, record: Sink, shards: int = 1) -> None:
        self._participants, self._run_id, self._record = participants, run_id, record
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._stuck: Counter[str] = Counter()  # by lock, the turns that timed out and may still act
        self._answered = Answered()
        self._seats: dict[str, asyncio.Semaphore] = {}  # by agent
        if most := participants.experiment.agent_concurrency:
            by_endpoint = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(max(most // shards, 1)))
            self._seats = {name: by_endpoint[participants.agent_endpoint(name)] for name in participants.agents}

    @property
    def processes(self) -> int:
        return 1

    @property
    def has_room(self) -> bool:
        return True

    async def play(self, case: Case) -> None:
        async with AsyncExitStack() as held:
            for name in sorted(set(case.cell.scenario.locks)):  # one order, so that two cases cannot deadlock
                await held.enter_async_context(self._locks[name])
                if self._stuck[name]:
                    self._record(self._locked_out(case, name))
                    return
            if seats := self._seats.get(case.cell.agent):
                await held.enter_async_context(seats)
            await self._see_through(case)

    def note_stuck(self, locks: list[str], change: int) -> None:
        """A turn with these locks outlasted the wait for it (1), or has ended after all (-1)."""
        self._stuck.update(dict.fromkeys(locks, change))

    def _locked_out(self, case: Case, lock: str) -> Conversation:
        conversation = case.blank_conversation(self._run_id)
        conversation.fault, conversation.overloaded = "agent", True  # it was never played, so a resume may
        conversation.reason = f"not played: its lock {lock!r} is held by a turn that timed out and may still act"
        return conversation

    async def _see_through(self, case: Case) -> None:
        replays = Replays(case.cell.scenario, self._answered)
        while await self._execute(case, replays):
            await replays.pause()

    async def _execute(self, case: Case, replays: Replays) -> bool:
        """Whether the case starts afresh. If not, this execution is its result."""
        dialogue = Execution(case, self._participants, self._run_id)
        conversation = dialogue.conversation
        traced_execution.set(conversation.execution_id if self.traced else None)
        try:
            await dialogue.play()
        except BaseException:
            # A verdict stands. Anything less leaves the case missing, so that a resume plays it again.
            agent_failed = conversation.fault == "agent" and conversation.ending == "cut"
            is_free = replays.is_free(conversation, dialogue.fault)
            self._record_stopped(conversation, is_result=agent_failed and not is_free)
            raise
        fault = dialogue.fault
        try:
            again = await replays.starts_afresh(conversation, fault)
            if dialogue.still_running and (locks := list(case.cell.scenario.locks)):
                await self._wait_for_turn(dialogue.still_running, locks)
        except BaseException:
            self._record_stopped(conversation, is_result=not replays.is_free(conversation, fault))
            raise
        conversation.discarded = conversation.reason if again else None
        self._record(conversation)
        return again

    def _record_stopped(self, conversation: Conversation, *, is_result: bool) -> None:
        if conversation.verdict == "unknown" and not is_result:
            conversation.discarded = "the run was stopped"
        conversation.overloaded = False
        conversation.reason = conversation.reason or "the run was stopped"
        if conversation.messages or conversation.calls:
            self._record(conversation)

    async def _wait_for_turn(self, still_running: Callable[[], bool], locks: list[str]) -> None:
        """Keeps the locks while a turn that timed out may act. After another `timeout`, their cases are turned away."""
        deadline = clock() + max(self._participants.experiment.timeout, _LEAST_PATIENCE)
        while still_running() and clock() < deadline:
            await asyncio.sleep(_POLLING)

        def look_again() -> None:
            if still_running():
                asyncio.get_running_loop().call_later(1, look_again)
            else:
                self.note_stuck(locks, -1)

        if still_running():
            self.note_stuck(locks, 1)
            look_again()
