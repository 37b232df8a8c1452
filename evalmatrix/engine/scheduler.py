"""Starts jobs as fast as the endpoints have room for them, and no faster."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from evalmatrix.engine.open_files import more_open_files
from evalmatrix.llm.limiter import Limiters

Job = Callable[[], Coroutine[Any, Any, None]]
DEFAULT_CONCURRENCY = 256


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
    with more_open_files() as fit:

        def is_full(count: int) -> bool:
            most = min(concurrency or DEFAULT_CONCURRENCY * processes(), fit * processes())
            return count >= most or limiters.crowded or not has_room_beside(count)

        await _run(jobs, limiters, is_full)


async def _run(jobs: Iterable[Job], limiters: Limiters, is_full: Callable[[int], bool]) -> None:
    running: set[asyncio.Task[None]] = set()
    errors: list[BaseException] = []

    def finished(task: asyncio.Task[None]) -> None:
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
