"""A runner that hands each case to a worker, and starts it afresh, on record, if the worker is lost."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from typing import Any

from distributed import Client

from evalmatrix.engine.case_runner import CaseRunner, Sink
from evalmatrix.engine.cluster.link import Link
from evalmatrix.engine.cluster.local import local_cluster
from evalmatrix.engine.cluster.parcel import Parcel
from evalmatrix.engine.participants import Participants
from evalmatrix.errors import InputError
from evalmatrix.llm.errors import FatalError
from evalmatrix.llm.meter import Meter
from evalmatrix.spec.matrix import Case

log = logging.getLogger(__name__)
_MOST_LOSSES = 3
_PATIENCE_FOR_WORKERS, _PATIENCE_FOR_THE_REST, _PATIENCE_TO_STOP, _PATIENCE_TO_CONNECT = 120, 10, 30, 10  # seconds


class Crew(CaseRunner):
    def __init__(
        self, participants: Participants, run_id: str, record: Sink, parcel: Parcel, meter: Meter | None
    ) -> None:
        super().__init__(participants, run_id, record)
        metered = participants.models.metered
        self._meter, self._briefing = meter, (parcel, run_id, bool(metered), bool(metered and metered.caps_cost))
        self._links: dict[str, tuple[Link, asyncio.Task[None]]] = {}
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._news = asyncio.Event()
        self._suspects = asyncio.Lock()

    @asynccontextmanager
    async def at_work(self, workers: int | None, scheduler: str | None) -> AsyncIterator["Crew"]:
        async with AsyncExitStack() as stack:
            # Dask logs a traceback for each failure that is told here in a line.
            dask_log = logging.getLogger("distributed")
            stack.callback(dask_log.setLevel, dask_log.level)
            dask_log.setLevel(logging.CRITICAL)
            address, security = scheduler, None
            if workers:
                address, security = await stack.enter_async_context(local_cluster(workers))
            try:
                client = await stack.enter_async_context(
                    Client(
                        address,
                        security=security,
                        asynchronous=True,
                        set_as_default=False,
                        timeout=_PATIENCE_TO_CONNECT,
                    )
                )
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
            stack.push_async_callback(self._dismiss, asyncio.create_task(self._recruit(client)))
            await self._until(lambda: self._ready > 0)
            # A moment for the others, or the first to be ready would take the whole of a small run.
            deadline, expected = time.monotonic() + _PATIENCE_FOR_THE_REST, max(workers or 1, len(self._links))
            await self._until(lambda: self._ready >= expected or time.monotonic() > deadline)
            yield self

    @property
    def processes(self) -> int:
        return max(self._ready, 1)

    @property
    def has_room(self) -> bool:
        return any(link.has_room for link, _ in self._links.values())

    @property
    def _ready(self) -> int:
        return sum(link.ready for link, _ in self._links.values())

    async def _see_through(self, case: Case) -> None:
        for losses in range(1, _MOST_LOSSES + 1):
            # One case that kills its worker takes others with it, so last tries are made one at a time.
            async with self._suspects if losses == _MOST_LOSSES else nullcontext():
                await self._until(lambda: self.has_room)
                link = min((link for link, _ in self._links.values() if link.has_room), key=lambda it: len(it.cases))
                outcome = link.play(case)
                either: list[asyncio.Future[Any]] = [outcome, self._failure]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if outcome.done() and outcome.result():
                return
            if self._failure.done():
                raise self._failure.result()
            lost = case.blank_conversation(self._run_id)
            if losses < _MOST_LOSSES:
                lost.discarded = lost.reason = "its worker was lost, and the agent may have acted"
            else:
                lost.fault, lost.reason = "agent", f"its worker was lost {losses} times: the agent may be killing it"
            self._record(lost)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not self._failure.done():
            if condition():
                return
            self._news.clear()
            await self._news.wait()
        raise self._failure.result()

    async def _recruit(self, client: Client) -> None:
        """Workers may join at any time."""
        last_manned = time.monotonic()
        try:
            while time.monotonic() - last_manned < _PATIENCE_FOR_WORKERS:
                for address in (await client.nthreads()).keys() - self._links.keys():
                    link = Link(address, self._meter, self._record, self._changed, self._fail)
                    self._links[address] = (link, asyncio.create_task(self._employ(link, client)))
                last_manned = time.monotonic() if self._ready else last_manned
                self._changed()
                await asyncio.sleep(0.2)
            self._fail(FatalError(f"the cluster has had no worker for {_PATIENCE_FOR_WORKERS} s"))
        except Exception as error:
            self._fail(_lost_scheduler(error))

    async def _employ(self, link: Link, client: Client) -> None:
        try:
            await link.run(client, *self._briefing)
            if link.cases and not self._failure.done():
                log.warning("Worker %s was lost. Its %d open cases start afresh.", link.address, len(link.cases))
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            self._fail(_lost_scheduler(cause) if isinstance(cause, OSError) else cause)
        finally:
            del self._links[link.address]
            self._changed()

    async def _dismiss(self, recruiting: asyncio.Task[None]) -> None:
        """Workers record their unfinished conversations as they stop."""
        self._fail(FatalError("the run is over"))
        recruiting.cancel()
        tasks = [task for _, task in self._links.values()]
        for link, _ in self._links.values():
            link.stop()
        if tasks:
            await asyncio.wait(tasks, timeout=_PATIENCE_TO_STOP)
        for task in tasks:
            task.cancel()
        await asyncio.gather(recruiting, *tasks, return_exceptions=True)

    def _fail(self, error: Exception) -> None:
        if not self._failure.done():
            self._failure.set_result(error)
        self._changed()

    def _changed(self) -> None:
        self._news.set()
        self._participants.models.limiters.changed.set()


def _lost_scheduler(error: Exception) -> FatalError:
    return FatalError(f"the connection to the Dask scheduler was lost ({type(error).__name__})")
