"""The driver's side of one worker."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import Client

from evalmatrix.engine.case_runner import Sink
from evalmatrix.engine.cluster.channel import HEARTBEAT, Channel
from evalmatrix.engine.cluster.hand import serve
from evalmatrix.llm.errors import FatalError
from evalmatrix.llm.meter import Ask, Meter
from evalmatrix.records import Conversation, new_id
from evalmatrix.spec.matrix import Case
from evalmatrix.usercode.imports import describe

_MOST_UNSTARTED = 32


class Link:
    def __init__(
        self,
        address: str,
        meter: Meter | None,
        record: Sink,
        changed: Callable[[], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self.address, self._meter, self._record, self._changed, self._fail = address, meter, record, changed, fail
        self.ready = False
        self.cases: dict[str, asyncio.Future[bool]] = {}
        self._unstarted = 0
        self._holds: dict[int, asyncio.Task[int | None]] = {}
        self._stopping = asyncio.Event()

    @property
    def has_room(self) -> bool:
        return self.ready and self._unstarted < _MOST_UNSTARTED

    def play(self, case: Case) -> "asyncio.Future[bool]":
        """True once the case's result is recorded, and false if the worker is lost first."""
        outcome = self.cases[case.id] = asyncio.get_running_loop().create_future()
        self._unstarted += 1
        self._channel.send("play", case)
        return outcome

    def stop(self) -> None:
        self._stopping.set()

    async def run(self, client: Client, *briefing: Any) -> None:
        """Returns when the worker has stopped or is lost, and all that it sent has been recorded."""
        name = f"evalmatrix-{new_id()}"
        self._channel = await Channel.open(client, name, at_driver=True)
        self._channel.send("begin", *briefing)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._listen())
                tasks.create_task(self._keep_alive())
                try:
                    await client.run(serve, name, workers=[self.address])
                except OSError:
                    pass  # the worker is lost. Should it be alive, the order to stop still reaches it.
                except Exception as error:
                    self._fail(FatalError(f"worker {self.address} cannot run evalmatrix: {describe(error)}"))
                self.stop()
                await self._channel.end_incoming()
        finally:
            self.ready = False
            for hold in list(self._holds):
                self._settle(hold, "unknown")
            for outcome in self.cases.values():
                if not outcome.done():
                    outcome.set_result(False)
            self._channel.send("stop")  # in case it was the driver that failed
            with suppress(OSError):
                await asyncio.wait_for(self._channel.close(), HEARTBEAT)

    async def _keep_alive(self) -> None:
        while not self._stopping.is_set():
            self._channel.send("alive")
            try:
                await asyncio.wait_for(self._stopping.wait(), HEARTBEAT)
            except TimeoutError:
                continue
        self.ready = False
        self._channel.send("stop")

    async def _listen(self) -> None:
        while (events := await self._channel.receive()) is not None:
            for event, *details in events:
                if event == "ready":
                    self.ready = not self._stopping.is_set()
                elif event == "started":
                    self._unstarted -= 1
                elif event == "record":
                    self._recorded(*details)
                elif event == "ask":
                    self._holds[details[0]] = asyncio.create_task(self._admit(*details))
                elif event == "settle":
                    self._settle(*details)
                elif event == "charge" and self._meter:
                    self._meter.charge(*details)
                elif event == "failed":
                    self._fail(FatalError(f"on worker {self.address}: {details[0]}"))
            self._changed()

    def _recorded(self, conversation: Conversation) -> None:
        self._record(conversation)
        if not conversation.discarded and not (outcome := self.cases.pop(conversation.case_id)).done():
            outcome.set_result(True)

    async def _admit(self, number: int, ask: Ask) -> int | None:
        assert self._meter is not None
        try:
            hold = await self._meter.admit(ask)
        except Exception as error:
            self._fail(error)
            return None
        self._channel.send("admitted", number)
        return hold

    def _settle(self, number: int, usage: Any) -> None:
        admission = self._holds.pop(number)
        if not admission.cancel() and self._meter and (hold := admission.result()) is not None:
            self._meter.settle(hold, usage)
