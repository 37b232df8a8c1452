"""Running a coroutine from blocking code, in a script or inside a notebook's running loop."""

import asyncio
import atexit
import contextvars
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from evalmatrix.usercode.calls import DaemonExecutor, EventLoop

T = TypeVar("T")
# Kept for the next run: an agent's client outlives a run, and its pooled connections belong to the loop that made them.
_idle: list[asyncio.AbstractEventLoop] = []
atexit.register(lambda: [loop.close() for loop in _idle])


def run_blocking(work: Coroutine[Any, Any, T], meanwhile: Callable[[], object] | None = None) -> T:
    """Runs it on a thread of its own. A first Ctrl-C cancels it and lets it tidy up; a second gives up."""
    try:
        loop = _idle.pop()
    except IndexError:
        loop = EventLoop()
        loop.set_default_executor(DaemonExecutor())
    task = loop.create_task(work, context=contextvars.copy_context())
    done = threading.Event()
    threading.Thread(target=_drive, args=(loop, task, done), name="evalmatrix-loop", daemon=True).start()
    # Not on this thread, where Ctrl-C would leave a package half imported.
    beside = threading.Thread(target=meanwhile, name="evalmatrix-meanwhile", daemon=True)
    beside.start()
    try:
        while not done.wait(0.2):  # in slices, because an endless wait ignores Ctrl-C on Windows
            pass
        beside.join()
    except KeyboardInterrupt:
        if not done.is_set():
            loop.call_soon_threadsafe(task.cancel)
        while not done.wait(0.2):
            pass
        beside.join()
        if not task.cancelled():
            task.exception()
        raise
    return task.result()


def _drive(loop: asyncio.AbstractEventLoop, task: "asyncio.Task[Any]", done: threading.Event) -> None:
    asyncio.set_event_loop(loop)
    try:
        loop.run_until_complete(asyncio.wait([task]))
        if leftovers := asyncio.all_tasks(loop):
            for leftover in leftovers:
                leftover.cancel()
            # Unlike `asyncio.run`, this does not wait for ever on a hung agent.
            loop.run_until_complete(asyncio.wait(leftovers, timeout=1))
    finally:
        if asyncio.all_tasks(loop):  # code that ignores cancellation must not wake up in another run
            loop.close()
        else:
            _idle.append(loop)
        done.set()
