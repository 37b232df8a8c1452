"""A worker's part in one run: it plays the cases that it is sent, and asks the driver before each metered call."""

import asyncio
import itertools
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed import Client

from evalmatrix.engine.case_runner import CaseRunner
from evalmatrix.engine.cluster.channel import LEASE, Channel
from evalmatrix.engine.cluster.parcel import Parcel
from evalmatrix.errors import EvalmatrixError
from evalmatrix.llm.meter import Ask, Usage
from evalmatrix.llm.metered import Metered
from evalmatrix.secrets import scrub
from evalmatrix.spec.matrix import Case
from evalmatrix.usercode.imports import describe
from evalmatrix.usercode.loop import run_blocking


async def serve(name: str, dask_worker: Any) -> None:
    """On a loop of its own, so that an agent that blocks cannot stop the worker's heartbeat."""
    await asyncio.to_thread(run_blocking, _serve(name, dask_worker.scheduler.address, dask_worker.security))


async def _serve(name: str, scheduler: str, security: Any) -> None:
    async with Client(scheduler, security=security, asynchronous=True, set_as_default=False) as client:
        channel = await Channel.open(client, name, at_driver=False)
        with tempfile.TemporaryDirectory(prefix="evalmatrix-") as scratch:
            await Hand(channel, Path(scratch)).obey()
        await channel.close()


class Hand:
    def __init__(self, channel: Channel, scratch: Path) -> None:
        self._channel, self._scratch = channel, scratch
        self._cases: asyncio.Queue[Case] = asyncio.Queue()
        self._asked: dict[int, asyncio.Future[None]] = {}
        self._numbers = itertools.count()

    async def obey(self) -> None:
        """Until told to stop, or until the driver falls silent."""
        work: asyncio.Task[None] | None = None
        try:
            with suppress(TimeoutError):
                while True:
                    for order, *details in await self._channel.receive(LEASE) or []:
                        if order == "begin":
                            work = asyncio.create_task(self._work(*details))
                        elif order == "play":
                            self._cases.put_nowait(*details)
                        elif order == "admitted":
                            self._admitted(*details)
                        elif order == "stop":
                            return
        finally:
            if work:
                work.cancel()
                await asyncio.wait([work])

    async def admit(self, ask: Ask) -> int:
        hold = next(self._numbers)
        answer = self._asked[hold] = asyncio.get_running_loop().create_future()
        self._channel.send("ask", hold, ask)
        try:
            await answer
        except asyncio.CancelledError:
            self.settle(hold, Usage(answered=False))
            raise
        finally:
            del self._asked[hold]
        return hold

    def settle(self, hold: int, usage: Usage | None) -> None:
        self._channel.send("settle", hold, usage)

    def charge(self, usage: Usage) -> None:
        self._channel.send("charge", usage)

    def _admitted(self, hold: int) -> None:
        if (answer := self._asked.get(hold)) and not answer.done():
            answer.set_result(None)

    async def _work(self, parcel: Parcel, run_id: str, metered: bool, caps_cost: bool) -> None:
        try:
            participants = parcel.unpack(self._scratch)
            if metered:
                participants.models.measure_with(Metered(self, caps_cost=caps_cost))
            runner = CaseRunner(participants, run_id, lambda conversation: self._channel.send("record", conversation))
            limiters = participants.models.limiters
            self._channel.send("ready")
            async with participants.models, asyncio.TaskGroup() as playing:
                while True:
                    case = await self._cases.get()
                    while limiters.crowded:
                        limiters.changed.clear()
                        await limiters.changed.wait()
                    self._channel.send("started")
                    playing.create_task(runner.play(case))
                    await asyncio.sleep(0)
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            self._channel.send("failed", scrub(str(cause) if isinstance(cause, EvalmatrixError) else describe(cause)))
