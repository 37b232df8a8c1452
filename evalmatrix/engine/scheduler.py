"""Starts jobs as fast as the endpoints have room for them, and no faster."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from evalmatrix.engine.open_files import more_open_files
from evalmatrix.llm.limiter import Limiters, clock

Job = Callable[[], Coroutine[Any, Any, None]]
_FIRST_WIDTH, _WIDEST = 256, 2048  # conversations at once in each process, unless the user names a number
_BUSY = 0.9  # of a core
_LAG = 0.05  # seconds


class _Width:
    """Grows by one for each job that finishes while no endpoint has shown a limit and the process has time to spare."""

    def __init__(self, limiters: Limiters) -> None:
        self.now, self._limiters = _FIRST_WIDTH, limiters
        self._since, self._cpu, self._has_time = clock(), time.process_time(), False

    def job_finished(self, running: int) -> None:
        if (passed := clock() - self._since) > 0.25:
            is_idle = time.process_time() - self._cpu < _BUSY * passed
            self._since, self._cpu = clock(), time.process_time()
            asyncio.get_running_loop().call_soon(self._note_lag, is_idle)
        if self._has_time and running > self.now * 0.75 and not self._limiters.strained:
            self.now = min(self.now + 1, _WIDEST)

    def _note_lag(self, is_idle: bool) -> None:
        """A process that other programs keep from the CPU looks idle, but its callbacks come late."""
        self._has_time = is_idle and clock() - self._since < _LAG


async def run_jobs(
    jobs: Iterable[Job],
    limiters: Limiters,
    concurrency: int | None = None,
    has_room_beside: Callable[[int], bool] = lambda running: True,
    processes: Callable[[], int] = lambda: 1,
) -> None:
    """Runs them all. `has_room_beside` says whether to start one more while that many run.

    The first job to raise, or a cancellation, cancels the others and lets them record what they have.
    """
    width = _Width(limiters)
    with more_open_files() as fit:

        def is_full(count: int) -> bool:
            most = min(concurrency or width.now * processes(), fit * processes())
            return count >= most or limiters.crowded or not has_room_beside(count)

        await _run(jobs, limiters, is_full, width)


async def _run(jobs: Iterable[Job], limiters: Limiters, is_full: Callable[[int], bool], width: _Width) -> None:
    running: set[asyncio.Task[None]] = set()
    errors: list[BaseException] = []

    def finished(task: asyncio.Task[None]) -> None:
        width.job_finished(len(running))
        running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            errors.append(error)
        limiters.changed.set()

    async def wait_while(busy: Callable[[], bool]) -> None:
        while running and busy() and not errors:
            limiters.changed.clear()
            await limiters.changed.wait()
        if errors:
            raise errors[0]

    try:
        for job in jobs:
            # Half-finished conversations are what a crash loses, so none starts only to wait.
            await wait_while(lambda: is_full(len(running)))
            task = asyncio.create_task(job())
            running.add(task)
            task.add_done_callback(finished)
            await asyncio.sleep(0)  # lets it reach its first queue
        await wait_while(lambda: True)
    finally:
        for task in running:
            task.cancel()
        if running:
            await asyncio.wait(running)
