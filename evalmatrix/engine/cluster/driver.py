"""The driver's side of a run on workers: it submits batches of cases as Dask tasks, and records what comes back."""

import asyncio
import importlib
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
from distributed import Client, KilledWorker, Queue
from distributed.comm import CommClosedError

from evalmatrix.engine.case_runner import CaseRunner, Sink
from evalmatrix.engine.cluster.connect import connected
from evalmatrix.engine.cluster.packing import PackedExperiment
from evalmatrix.engine.cluster.queues import Outbox, receive
from evalmatrix.engine.limits import RunLimits
from evalmatrix.engine.participants import Participants
from evalmatrix.llm.admission import Outcome, PlannedCall
from evalmatrix.llm.errors import FatalError
from evalmatrix.records import Conversation, new_id
from evalmatrix.spec.matrix import Case
from evalmatrix.spec.scenario import Scenario
from evalmatrix.usercode.accesses import Access
from evalmatrix.usercode.imports import describe
from evalmatrix.usercode.reads import FileReads

log = logging.getLogger(__name__)
_LARGEST_BATCH = 16
_BACKLOG = 64  # unstarted cases for each worker. They are what an adaptive cluster grows for.
_MOST_LOSSES = 3
_GATHERING, _POLLING, _WAIT_FOR_WORKERS, _WAIT_TO_STOP = 0.005, 0.25, 120, 30  # seconds
_LOST = "its worker was lost, and the agent may have acted"


@dataclass(eq=False)
class _OpenCase:
    case: Case
    finished: asyncio.Future[None]
    losses: int = 0


@dataclass
class _Worker:
    address: str
    answers: Outbox
    sending: asyncio.Task[None]
    batches: set[str] = field(default_factory=set)  # the keys of those that it claimed, until their tasks end
    playing: dict[str, _OpenCase] = field(default_factory=dict)  # by case id
    reservations: dict[int, asyncio.Task[int | None]] = field(default_factory=dict)  # by the worker's number


class ClusterRunner(CaseRunner):
    """Plays cases on workers, under the driver's locks and limits. A case whose worker is lost starts afresh."""

    def __init__(
        self,
        participants: Participants,
        scenarios: list[Scenario],
        run_id: str,
        record: Sink,
        limits: RunLimits,
        reads: FileReads,
        shards: int = 1,
    ) -> None:
        super().__init__(participants, run_id, record, shards)
        self._packed, self._limits, self._reads = PackedExperiment.pack(participants, scenarios), limits, reads
        self._name = f"evalmatrix-{new_id()}"
        self._unsubmitted: list[_OpenCase] = []
        self._unclaimed: dict[str, list[_OpenCase]] = {}  # by task key
        self._futures: dict[str, Any] = {}  # Dask's, by task key
        self._given_up: set[_OpenCase] = set()  # by Dask, since a batch last started
        self._workers: dict[str, _Worker] = {}  # those that have joined the run, by name
        self._cluster_size = self._unstarted = 0
        self._background: set[asyncio.Task[Any]] = set()
        self._stopping = False

    @asynccontextmanager
    async def started(self, workers: int | None, scheduler: str | None) -> AsyncIterator[None]:
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        async with connected(workers, scheduler) as client:
            self._client: Client = client
            self._inbox = Outbox(await Queue(self._name, client=client))
            self._cluster_size = len(await client.nthreads())
            self._listening = self._spawn(self._listen())
            self._spawn(self._watch_cluster())
            try:
                yield
            finally:
                await self._stop()

    @property
    def processes(self) -> int:
        return max(self._cluster_size, 1)

    @property
    def has_room(self) -> bool:
        return self._unstarted < _BACKLOG * self.processes

    async def _see_through(self, case: Case) -> None:
        finished = asyncio.get_running_loop().create_future()
        if not self._unsubmitted:
            self._spawn(self._submit_gathered())
        self._unsubmitted.append(_OpenCase(case, finished))
        self._unstarted += 1
        await asyncio.wait([finished, self._failure], return_when=asyncio.FIRST_COMPLETED)
        if not finished.done():
            raise self._failure.result()

    # Submitting

    async def _submit_gathered(self) -> None:
        """A task costs milliseconds, so cases wait for company while the workers have other batches to go on with."""
        await asyncio.sleep(_GATHERING)
        while len(self._unclaimed) >= self.processes and len(self._unsubmitted) < _LARGEST_BATCH * self.processes:
            await asyncio.sleep(_GATHERING)
        cases, self._unsubmitted = self._unsubmitted, []
        self._submit(cases, min(_LARGEST_BATCH, math.ceil(len(cases) / self.processes)))

    def _submit(self, cases: list[_OpenCase], batch_size: int) -> None:
        # Pickled by value, so that the scheduler needs neither evalmatrix nor the experiment's code.
        def task(*arguments: object) -> None:
            importlib.import_module("evalmatrix.engine.cluster.worker").play_batch(*arguments)

        if self._stopping or self._failure.done():
            return
        for start in range(0, len(cases), batch_size):
            key, batch = f"evalmatrix-{new_id()}", cases[start : start + batch_size]
            pickled, alone = cloudpickle.dumps([item.case for item in batch]), batch[0].losses > 0
            self._unclaimed[key] = batch
            self._futures[key] = self._client.submit(task, self._name, pickled, alone, key=key)
            self._spawn(self._follow(key))

    async def _follow(self, key: str) -> None:
        try:
            await self._futures[key]
        except KilledWorker:
            # Dask has given up on the task. Cases that it had started are dealt with when their worker is missed.
            cases = self._unclaimed.get(key, [])
            if self._given_up.intersection(cases):
                self._fail(FatalError("workers keep dying before they start a case: loading the agent may kill them"))
            self._given_up.update(cases)
        except Exception as error:
            self._fail(FatalError(f"the cluster could not run a task of evalmatrix: {describe(error)}"))
        self._futures.pop(key).release()
        for worker in self._workers.values():
            worker.batches.discard(key)
        if batch := self._unclaimed.pop(key, None):
            self._submit(batch, len(batch))

    # Answering workers

    async def _listen(self) -> None:
        while True:
            for name, kind, *details in await receive(self._inbox.queue):
                if kind == "join":
                    await self._join(name, *details)
                elif kind == "record":
                    self._record_from(self._workers.get(name), *details)
                elif kind == "stuck":
                    self.note_stuck(*details)
                elif kind == "charge" and self._limits.admission:
                    self._limits.admission.charge(*details)
                elif name not in self._workers:
                    continue  # it was given up as lost, and has been told to stop
                elif kind == "claim":
                    self._claim(self._workers[name], *details)
                elif kind == "admit":
                    self._workers[name].reservations[details[0]] = self._spawn(
                        self._admit(self._workers[name], *details)
                    )
                elif kind == "settle":
                    self._settle(self._workers[name], *details)
                elif kind == "leave":
                    self._leave(name, *details)
                elif kind == "lost":
                    self._remove(name)
            self._participants.models.limiters.changed.set()

    async def _join(self, name: str, number: int, address: str) -> None:
        answers, models = Outbox(await Queue(name, client=self._client)), self._participants.models
        self._workers[name] = _Worker(address, answers, self._spawn(answers.keep_sending()))
        caps_cost = models.caps_cost if models.admission else None  # None if calls need no admission
        answers.send(None if self._stopping else number, (self._packed, self._run_id, caps_cost, self.traced))

    def _claim(self, worker: _Worker, number: int, key: str) -> None:
        """Puts on record that the worker starts the batch, unless it was started before."""
        # Dask runs a task again only if its worker was lost, even though another may have taken over the address.
        for name in [name for name, other in self._workers.items() if key in other.batches and other is not worker]:
            self._remove(name)
        batch = [] if self._stopping else self._unclaimed.pop(key, [])
        if batch:
            self._unstarted -= len(batch)
            self._given_up.clear()
            worker.batches.add(key)
            worker.playing |= {item.case.id: item for item in batch}
        worker.answers.send(number, bool(batch))

    def _record_from(self, worker: _Worker | None, conversation: Conversation, accesses: list[Access]) -> None:
        for access in accesses:
            with suppress(OSError):  # the worker may have another disk
                self._reads.note(access)
        if worker is None:  # its case has been started afresh since
            self._record(replace(conversation, discarded=_LOST))
            return
        self._record(conversation)
        if not conversation.discarded:
            worker.playing.pop(conversation.case_id).finished.set_result(None)

    async def _admit(self, worker: _Worker, number: int, call: PlannedCall) -> int | None:
        assert self._limits.admission is not None
        reservation = await self._limits.admission.admit(call)
        worker.answers.send(number, None)
        return reservation

    def _settle(self, worker: _Worker, number: int, outcome: Outcome) -> None:
        admission = worker.reservations.pop(number)
        if not admission.cancel() and self._limits.admission and (reservation := admission.result()) is not None:
            self._limits.admission.settle(reservation, outcome)

    # Losing workers, and stopping

    async def _watch_cluster(self) -> None:
        last_with_workers = time.monotonic()
        while time.monotonic() - last_with_workers < _WAIT_FOR_WORKERS:
            joined = dict(self._workers)
            present = await self._client.nthreads()
            self._cluster_size = len(present)
            self._participants.models.limiters.changed.set()
            if present:
                last_with_workers = time.monotonic()
            for name, worker in joined.items():
                if worker.address not in present:
                    self._inbox.send(name, "lost")  # by way of the queue, behind all that the worker had sent
            await self._inbox.flush()
            # Only tasks hold off a scheduler's idle timeout, and the driver may be wording briefs or judging.
            busy = None if self._futures or self._stopping else self._client.submit(int, pure=False)
            await asyncio.sleep(_POLLING)
            if busy:
                busy.release()
        raise FatalError(f"the cluster has had no worker for {_WAIT_FOR_WORKERS} s")

    def _leave(self, name: str, error: str | None) -> None:
        worker = self._workers[name]
        if error:
            self._fail(FatalError(f"on worker {worker.address}: {error}"))
        if self._stopping or error:
            worker.playing.clear()  # it has recorded what it had
        self._remove(name)

    def _remove(self, name: str) -> None:
        """Records the worker's open cases as lost, and starts them afresh."""
        worker = self._workers.pop(name)
        self._spawn(_dismiss(worker))
        for number in list(worker.reservations):
            self._settle(worker, number, "unknown")
        if worker.playing and not self._stopping:
            log.warning("Worker %s was lost. Its %d open cases start afresh.", worker.address, len(worker.playing))
        again = []
        for item in worker.playing.values():
            item.losses += 1
            lost = item.case.blank_conversation(self._run_id)
            if item.losses < _MOST_LOSSES or self._stopping:
                lost.discarded = lost.reason = _LOST
                again.append(item)
                self._record(lost)
            else:
                lost.fault = "agent"
                lost.reason = f"its worker was lost {item.losses} times: the agent may be killing it"
                self._record(lost)
                item.finished.set_result(None)
        if again:
            self._submit_suspects(again)

    def _submit_suspects(self, cases: list[_OpenCase]) -> None:
        """Any of them may have killed the worker, so each batch gets a worker to itself, and a last try is of one case.

        Batches of the square root take the fewest rounds to find one culprit. Like cases go together.
        """
        cases.sort(key=lambda item: (item.case.cell.scenario.name, item.case.cell.key))
        self._unstarted += len(cases)
        self._submit(cases, 1 if cases[0].losses == _MOST_LOSSES - 1 else math.isqrt(len(cases)))

    async def _stop(self) -> None:
        """Waits for workers to record their unfinished conversations."""
        self._stopping = True
        try:
            for future in self._futures.values():
                future.release()
            for worker in self._workers.values():
                worker.answers.send(None, None)
            deadline = time.monotonic() + _WAIT_TO_STOP
            while self._workers and not self._listening.done() and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
            for name in list(self._workers):
                self._remove(name)
        finally:
            for task in self._background:
                task.cancel()
            await asyncio.gather(*self._background, return_exceptions=True)
            self._inbox.queue.close()

    def _spawn(self, job: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Runs it in the background. Its error stops the run, and leaves it with the result None."""

        async def guarded() -> Any:
            try:
                return await job
            except CommClosedError as error:
                self._fail(FatalError(f"the connection to the Dask scheduler was lost ({type(error).__name__})"))
            except Exception as error:
                self._fail(error)

        task = asyncio.create_task(guarded())
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        task.add_done_callback(lambda _: job.close())  # in case it was cancelled before it began
        return task

    def _fail(self, error: Exception) -> None:
        if not self._failure.done():
            self._failure.set_result(error)


async def _dismiss(worker: _Worker) -> None:
    """Tells it to stop, in case it is alive."""
    worker.sending.cancel()
    worker.answers.send(None, None)
    with suppress(OSError):
        await worker.answers.flush()
        worker.answers.queue.close()
