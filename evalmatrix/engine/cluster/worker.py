"""A worker's side of a run: the Dask task that plays a batch of cases, and what the tasks of one run share."""

import asyncio
import itertools
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
from distributed import Client, Queue, Worker, get_worker, secede

from evalmatrix.engine.case_runner import CaseRunner
from evalmatrix.engine.cluster.packing import PackedExperiment
from evalmatrix.engine.cluster.queues import Outbox, receive
from evalmatrix.engine.open_files import more_open_files
from evalmatrix.engine.participants import Participants
from evalmatrix.errors import EvalmatrixError
from evalmatrix.llm.admission import Outcome, PlannedCall
from evalmatrix.llm.budget import Spend
from evalmatrix.records import new_id
from evalmatrix.secrets import scrub
from evalmatrix.usercode.host import ProcessInUseError, host_restored
from evalmatrix.usercode.imports import describe
from evalmatrix.usercode.loop import run_blocking
from evalmatrix.usercode.reads import WorkerReads

_LONGEST_IDLE = 600  # seconds for which a worker keeps a run that sends it nothing, since its driver may be dead
_runs: dict[str, "WorkerRun"] = {}  # by the name of the driver's queue
_runs_lock = threading.Lock()


@dataclass(eq=False)
class Batch:
    key: str
    pickled_cases: bytes  # unreadable until the experiment's code has arrived
    alone: bool  # whether it needs the worker to itself
    started: threading.Event = field(default_factory=threading.Event)
    finished: threading.Event = field(default_factory=threading.Event)


def play_batch(driver_queue: str, pickled_cases: bytes, alone: bool) -> None:
    """The Dask task. It holds its slot until there is room for its cases, so a busy worker is given no more."""
    worker = get_worker()
    batch = Batch(worker.get_current_task(), pickled_cases, alone)
    with _runs_lock:
        if driver_queue not in _runs:
            _runs[driver_queue] = WorkerRun(driver_queue, worker)
        run = _runs[driver_queue]
        run.add(batch)

    def wait_for(event: threading.Event) -> None:
        while not event.wait(0.25) and not run.ended.done():
            # Dask cancels the tasks of a client that is gone, but cannot interrupt their threads.
            task = worker.state.tasks.get(batch.key)
            if task is None or task.state == "cancelled" or worker.status.name in ("closing", "closed"):
                run.stop()

    wait_for(batch.started)
    if not alone:
        secede()
    wait_for(batch.finished)
    if run.ended.done():
        run.ended.result()


class _WorkerRunner(CaseRunner):
    """Tells the driver, which holds the locks and the store, what it would otherwise keep."""

    def __init__(self, participants: Participants, run_id: str, tell: Callable[..., None], reads: WorkerReads) -> None:
        super().__init__(participants, run_id, lambda conversation: tell("record", conversation, reads.take_new()))
        self._tell = tell

    def note_stuck(self, locks: list[str], change: int) -> None:
        self._tell("stuck", locks, change)


class WorkerRun:
    """One run's agents, models and limiters on this worker. It is also their Admission, which asks the driver's.

    It has a thread and a loop of its own, so that an agent that blocks cannot stop the worker's heartbeat.
    """

    def __init__(self, driver_queue: str, worker: Worker) -> None:
        self.ended: Future[None] = Future()
        self._driver_queue, self._worker = driver_queue, worker
        self._name = f"{driver_queue}-{new_id()}"  # also that of the queue for the driver's answers
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self._arrived: asyncio.Queue[Batch] = asyncio.Queue()
        self._unfinished: set[Batch] = set()
        self._stopping = asyncio.Event()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()
        threading.Thread(target=self._run, name="evalmatrix-run", daemon=True).start()

    def add(self, batch: Batch) -> None:
        self._unfinished.add(batch)
        self._loop.result().call_soon_threadsafe(self._arrived.put_nowait, batch)

    def stop(self) -> None:
        with suppress(RuntimeError):  # it has stopped, and its loop is closed
            self._loop.result().call_soon_threadsafe(self._stopping.set)

    def stop_if_idle(self) -> None:
        if not self._unfinished:
            self.stop()

    async def admit(self, call: PlannedCall) -> int:
        reservation = next(self._numbers)
        try:
            await self._ask("admit", call, number=reservation)
        except asyncio.CancelledError:
            self.settle(reservation, "unbilled")
            raise
        return reservation

    def settle(self, reservation: int, outcome: Outcome) -> None:
        self._tell("settle", reservation, outcome)

    def charge(self, spent: Spend) -> None:
        self._tell("charge", spent)

    def _run(self) -> None:
        try:
            run_blocking(self._serve())
        except BaseException as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)
        finally:
            with _runs_lock:
                del _runs[self._driver_queue]

    async def _serve(self) -> None:
        self._loop.set_result(asyncio.get_running_loop())
        scheduler, security = self._worker.scheduler.address, self._worker.security
        async with Client(scheduler, security=security, asynchronous=True, set_as_default=False) as client:
            self._outbox = Outbox(await Queue(self._driver_queue, client=client))
            answers = await Queue(self._name, client=client)
            jobs = (self._play_batches(), self._listen(answers), self._outbox.keep_sending(), self._stopping.wait())
            tasks = [asyncio.create_task(job) for job in jobs]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()  # unfinished conversations are recorded as they stop
            errors = [e for e in await asyncio.gather(*tasks, return_exceptions=True) if isinstance(e, Exception)]
            self._tell("leave", _explain(errors[0]) if errors else None)
            await self._outbox.flush()
            self._outbox.queue.close()
            answers.close()

    async def _play_batches(self) -> None:
        packed, run_id, caps_cost, traced = await self._ask("join", self._worker.address)
        with (
            tempfile.TemporaryDirectory(prefix="evalmatrix-") as scratch,
            host_restored(),
            more_open_files(),
            closing(WorkerReads(packed.folder)) as reads,
        ):
            participants = await _unpack(packed, Path(scratch))
            if caps_cost is not None:
                participants.models.use_admission(self, caps_cost=caps_cost)
            runner = _WorkerRunner(participants, run_id, self._tell, reads)
            runner.traced = traced
            limiters = participants.models.limiters
            playing: set[asyncio.Task[None]] = set()
            async with participants.models, asyncio.TaskGroup() as tasks:
                while True:
                    batch = await self._arrived.get()
                    while limiters.crowded:
                        limiters.changed.clear()
                        await limiters.changed.wait()
                    if batch.alone and playing:
                        await asyncio.wait(playing)
                    # The driver grants a batch once, so a task that Dask runs again plays nothing.
                    granted = await self._ask("claim", batch.key)
                    playing.add(task := tasks.create_task(self._play(runner, batch, granted)))
                    task.add_done_callback(playing.discard)
                    if batch.alone:
                        await asyncio.wait([task])

    async def _play(self, runner: CaseRunner, batch: Batch, granted: bool) -> None:
        async with asyncio.TaskGroup() as tasks:
            for case in cloudpickle.loads(batch.pickled_cases) if granted else []:
                tasks.create_task(runner.play(case))
            batch.started.set()
        await self._outbox.flush()  # a worker with no task may be retired
        self._unfinished.discard(batch)
        batch.finished.set()

    async def _listen(self, answers: Queue) -> None:
        """Until the driver says that the run is over, or has long sent nothing."""
        while True:
            try:
                messages = await receive(answers, _LONGEST_IDLE)
            except TimeoutError:
                if self._unfinished:
                    continue
                return
            for number, value in messages:
                if number is None:
                    return
                if (answer := self._answers.get(number)) and not answer.done():
                    answer.set_result(value)

    async def _ask(self, question: str, subject: object, number: int | None = None) -> Any:
        number = next(self._numbers) if number is None else number
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self._tell(question, number, subject)
        try:
            return await answer
        finally:
            del self._answers[number]

    def _tell(self, kind: str, *details: object) -> None:
        self._outbox.send(self._name, kind, *details)


async def _unpack(packed: PackedExperiment, scratch: Path) -> Participants:
    """Runs with other keys, or other modules of the same names, take turns on a worker."""
    while True:
        with suppress(ProcessInUseError):
            return packed.unpack(scratch)
        with _runs_lock:
            for run in _runs.values():
                run.stop_if_idle()
        await asyncio.sleep(0.05)


def _explain(error: Exception) -> str:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return scrub(str(error) if isinstance(error, EvalmatrixError) else describe(error))
