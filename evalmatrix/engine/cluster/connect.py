"""Connecting to a running cluster, or starting a private one."""

import asyncio
import logging
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import dask
from distributed import Client, Scheduler, Security, SpecCluster
from distributed.deploy import ProcessInterface

from evalmatrix.errors import InputError
from evalmatrix.llm.errors import FatalError

_WAIT_TO_CONNECT, _WAIT_FOR_FIRST_WORKER, _WAIT_FOR_THE_REST = 10, 120, 10  # seconds
LOOPBACK: dict[str, Any] = {
    "host": "127.0.0.1",
    "protocol": "tls://",
    "dashboard": False,
    "dashboard_address": "127.0.0.1:0",
}
SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}


@asynccontextmanager
async def connected(workers: int | None, scheduler: str | None) -> AsyncIterator[Client]:
    """A client of a new cluster of so many workers, or else of the scheduler at that address."""
    async with AsyncExitStack() as stack:
        # Dask logs a traceback for each failure that is told here in a line.
        for dask_log in map(logging.getLogger, ("distributed", "distributed.client")):
            stack.callback(dask_log.setLevel, dask_log.level)
            dask_log.setLevel(logging.CRITICAL)
        cluster = await stack.enter_async_context(_private_cluster(workers)) if workers else scheduler
        try:
            client = await stack.enter_async_context(
                Client(cluster, asynchronous=True, set_as_default=False, timeout=_WAIT_TO_CONNECT)
            )
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"cannot reach a Dask scheduler at {cluster}: {error}") from None
        if workers:
            await _wait_for_workers(client, workers)
        yield client


async def _wait_for_workers(client: Client, workers: int) -> None:
    """For all of them if they come soon, or the first would take the whole of a small run."""
    for count, seconds in ((1, _WAIT_FOR_FIRST_WORKER), (workers, _WAIT_FOR_THE_REST)):
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while len(await client.nthreads()) < count:
                    await asyncio.sleep(0.02)
        if not await client.nthreads():
            raise FatalError(f"no worker started within {seconds} s")


@asynccontextmanager
async def _private_cluster(workers: int) -> AsyncIterator[SpecCluster]:
    """A scheduler runs any code that it is sent, so even on loopback it admits only holders of this run's key."""
    security = Security.temporary()
    with tempfile.TemporaryDirectory(prefix="evalmatrix-") as scratch:
        worker = {"cls": _WorkerProcess, "options": {"security": security, "scratch": scratch}}
        cluster = SpecCluster(
            scheduler={"cls": _scheduler, "options": {"security": security}},
            workers=dict.fromkeys(range(workers), worker),
            security=security,
            asynchronous=True,
        )
        try:
            yield await cluster
        finally:
            await cluster.close()


def _scheduler(security: Security) -> Scheduler:
    with dask.config.set(SETTINGS):
        scheduler = Scheduler(port=0, security=security, **LOOPBACK)
    scheduler.http_server.stop()  # Dask opens it even with no dashboard
    return scheduler


class _WorkerProcess(ProcessInterface):  # type: ignore[misc]
    """A worker that is replaced when it dies.

    Dask's Nanny would import the user's script again, and so repeat the runs in it. Its SubprocessWorker would put the
    key on a command line or on disk.
    """

    def __init__(self, scheduler: str, name: object, security: Security, scratch: str) -> None:
        super().__init__()
        self._settings = pickle.dumps((scheduler, security, scratch, sys.path, os.getpid()))

    async def start(self) -> None:
        self._running = asyncio.create_task(self._keep_running())
        await super().start()

    async def close(self) -> None:
        self._running.cancel()
        await asyncio.wait([self._running])
        await super().close()

    async def _keep_running(self) -> None:
        while True:
            # In a session of its own, since Ctrl-C is the driver's to handle. Its prints must stay out of the JSON.
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                "-P",
                "-m",
                __package__,
                stdin=subprocess.PIPE,
                stdout=2,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            assert process.stdin is not None
            try:
                process.stdin.write(self._settings)
                await process.wait()
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
                process.stdin.close()
