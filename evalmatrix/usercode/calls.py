"""Calling users' code so that it can neither stall other conversations nor keep the process alive."""

import asyncio
import contextvars
import inspect
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

from evalmatrix.usercode.blocking import watch

_Job = tuple[Future[Any], Callable[[], Any]]
_Each = Callable[[Any], None]
_caller: contextvars.ContextVar["Caller | None"] = contextvars.ContextVar("caller", default=None)
abandoned = threading.Event()  # set once any code was left running


class DeadlineError(Exception):
    """The code is still running. Not a TimeoutError, which the code may raise itself."""


class Caller:
    """Runs one conversation's blocking code on one thread, since objects such as SQLite connections demand it."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._jobs: SimpleQueue[_Job | None] | None = None
        self.blocked = 0.0  # seconds for which its own code has held the event loop
        self.work: list[Future[Any] | asyncio.Future[Any]] = []  # on threads, and in tasks that were left running
        self.processes: list[asyncio.SubprocessTransport] = []

    def is_busy(self) -> bool:
        """Whether code that it was given is still running, as it may be after a deadline."""
        return not all(work.done() for work in self.work) or any(p.get_returncode() is None for p in self.processes)

    async def call(
        self, function: Callable[..., Any], *args: Any, within: float | None = None, each: _Each | None = None
    ) -> Any:
        """A generator gives a list, or None if `each` takes its items as they come."""
        task = asyncio.ensure_future(_contained(self._result(function, args, each)))
        loop, left = watch(), within or self.timeout
        loop.calls[task], excused = 0, loop.blocked
        try:
            while left > 0 and not task.done():
                # Not `asyncio.timeout`, which waits for ever on code that swallows its cancellation.
                await asyncio.wait([task], timeout=left)
                # It gets back the time for which other code held the loop.
                left = loop.blocked - loop.calls.get(task, 0) - excused
                excused += left
        finally:
            self.blocked += loop.calls.pop(task, 0)
            if unfinished := not task.done():
                self.work.append(task)
                task.cancel()
                abandoned.set()
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
                self.close()  # the thread is stuck, so tear-down gets another
        if unfinished:
            raise DeadlineError(f"no answer within {self.timeout:g} s")
        if task.cancelled():
            raise RuntimeError("the code raised CancelledError")
        return task.result()

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None

    async def _result(self, function: Callable[..., Any], args: tuple[Any, ...], each: _Each | None) -> Any:
        _caller.set(self)
        # An async class is also built on the loop: its clients may need one.
        value = function(*args) if is_async(function) else await self._in_thread(partial(function, *args))
        if inspect.isawaitable(value):
            watch().start()
            value = await value
        items: list[Any] = []
        take = each or items.append
        if isinstance(value, AsyncIterator):
            watch().start()
            async for item in value:
                take(item)
        elif isinstance(value, Iterator):
            await self._in_thread(lambda: [take(item) for item in value])
        else:
            return value
        return None if each else items

    def _in_thread(self, work: Callable[[], Any]) -> "asyncio.Future[Any]":
        if self._jobs is None:
            self._jobs = SimpleQueue()
            threading.Thread(target=_serve, args=(self._jobs,), name="evalmatrix-code", daemon=True).start()
        future: Future[Any] = Future()
        self.work.append(future)
        self._jobs.put((future, partial(contextvars.copy_context().run, work)))
        return asyncio.wrap_future(future)


class DaemonExecutor(ThreadPoolExecutor):
    """For `asyncio.to_thread` in async agents. The stock pool has few threads, and Python waits for them at exit."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        if caller := _caller.get():
            caller.work.append(future)
        threading.Thread(target=_settle, args=(future, partial(fn, *args, **kwargs)), daemon=True).start()
        return future


class EventLoop(asyncio.ProactorEventLoop if sys.platform == "win32" else asyncio.SelectorEventLoop):  # type: ignore[misc]
    """Notes the work that an agent gives to threads or a process, which goes on after its turn is cancelled."""

    def run_in_executor(self, executor: Executor | None, func: Callable[..., Any], *args: Any) -> Any:
        if executor is None or (caller := _caller.get()) is None:
            return super().run_in_executor(executor, func, *args)
        caller.work.append(future := executor.submit(func, *args))
        return asyncio.wrap_future(future, loop=self)

    async def subprocess_exec(self, *args: Any, **options: Any) -> Any:
        return _noted(await super().subprocess_exec(*args, **options))

    async def subprocess_shell(self, *args: Any, **options: Any) -> Any:
        return _noted(await super().subprocess_shell(*args, **options))


def _noted(started: tuple[asyncio.SubprocessTransport, Any]) -> Any:
    if caller := _caller.get():
        caller.processes.append(started[0])
    return started


def is_async(function: Any) -> bool:
    function = function.func if isinstance(function, partial) else function
    call = function.__call__ if inspect.isclass(function) else type(function).__call__
    return any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in (function, call))


async def _contained(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except SystemExit as error:  # inside a task it would stop the loop, and every conversation with it
        raise RuntimeError(f"the code called sys.exit({error.code!r})") from None
    except (Exception, asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # such as pytest's `fail` and `skip`
        raise (AssertionError if type(error).__name__ == "Failed" else RuntimeError)(str(error)) from error


def _serve(jobs: "SimpleQueue[_Job | None]") -> None:
    while job := jobs.get():
        _settle(*job)


def _settle(future: Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except StopIteration:  # a future cannot carry it
            future.set_exception(RuntimeError("the code raised StopIteration"))
        except BaseException as error:
            future.set_exception(error)
