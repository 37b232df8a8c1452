"""Plays a case to a result: takes its locks, starts it afresh when the fault was ours, and records every execution."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack

from evalmatrix.engine.conversation import Execution
from evalmatrix.engine.participants import Participants
from evalmatrix.records import Conversation
from evalmatrix.spec.matrix import Case

Sink = Callable[[Conversation], None]
_MOST_EXECUTIONS = {"user": 3, "agent": 6}


class CaseRunner:
    def __init__(self, participants: Participants, run_id: str, record: Sink) -> None:
        self._participants, self._run_id, self._record = participants, run_id, record
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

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
            await self._see_through(case)

    async def _see_through(self, case: Case) -> None:
        execution = 1
        while (wait := await self._execute(case, execution)) is not None:
            await asyncio.sleep(wait * execution * random.uniform(1, 1.5))
            execution += 1

    async def _execute(self, case: Case, execution: int) -> float | None:
        """The seconds to wait before another execution, or None if this one is the case's result."""
        dialogue = Execution(case, self._participants, self._run_id)
        conversation = dialogue.conversation
        try:
            await dialogue.play()
        except BaseException:
            # A verdict stands. Anything less leaves the case missing, so that a resume plays it again.
            if conversation.verdict == "unknown" and (conversation.fault != "agent" or conversation.ending != "cut"):
                conversation.discarded = "the run was stopped"
            conversation.reason = conversation.reason or "the run was stopped"
            if conversation.messages or conversation.calls:
                self._record(conversation)
            raise
        fault = dialogue.fault
        # Starting afresh must not turn a violation into a pass, even one that its majority could not quote.
        clean = conversation.verdict == "unknown" and all(r.doubt != "unquoted" for r in conversation.criteria)
        again = fault and fault.rerun and clean and execution < _MOST_EXECUTIONS[fault.fault]
        conversation.discarded = conversation.reason if again else None
        self._record(conversation)
        return fault.wait if fault and again else None
