"""A private cluster on this machine. Run as a module, this is one of its workers.

Dask's own LocalCluster starts workers by importing the user's script again, which would repeat the runs in it.
"""

import asyncio
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import dask
from distributed import Scheduler, Security, Worker

_LOOPBACK: dict[str, Any] = {
    "host": "127.0.0.1",
    "protocol": "tls://",
    "dashboard": False,
    "dashboard_address": "127.0.0.1:0",
}
_SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}


@asynccontextmanager
async def local_cluster(workers: int) -> AsyncIterator[tuple[str, Security]]:
    """A scheduler runs any code that it is sent, so even on loopback it admits only holders of this run's key."""
    security = Security.temporary()
    with dask.config.set(_SETTINGS):
        scheduler = Scheduler(port=0, security=security, **_LOOPBACK)
    scheduler.http_server.stop()  # Dask opens it even with no dashboard
    with tempfile.TemporaryDirectory(prefix="evalmatrix-") as scratch:
        async with scheduler:
            briefing = pickle.dumps((scheduler.address, security, scratch, sys.path))
            keepers = [asyncio.create_task(_keep_a_worker(briefing)) for _ in range(workers)]
            try:
                yield scheduler.address, security
            finally:
                for keeper in keepers:
                    keeper.cancel()
                await asyncio.wait(keepers)


async def _keep_a_worker(briefing: bytes) -> None:
    while True:
        # In a session of its own, since Ctrl-C is the driver's to handle. Its prints must stay out of the JSON.
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", __name__, stdin=subprocess.PIPE, stdout=2, start_new_session=True
        )
        assert process.stdin is not None
        try:
            process.stdin.write(briefing)
            await process.wait()
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
            process.stdin.close()


async def _be_a_worker() -> None:
    address, security, scratch, path = pickle.load(sys.stdin.buffer)
    sys.path[:] = path
    threading.Thread(target=_die_with_the_driver, daemon=True).start()
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    dask.config.set(_SETTINGS)
    async with Worker(
        address, security=security, nthreads=1, memory_limit=0, local_directory=scratch, **_LOOPBACK
    ) as worker:
        worker.http_server.stop()
        await worker.finished()


def _die_with_the_driver() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    asyncio.run(_be_a_worker())
