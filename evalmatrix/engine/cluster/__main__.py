"""The program that each worker of a private cluster runs. Its settings come on standard input."""

import asyncio
import logging
import os
import pickle
import sys
import threading
from contextlib import suppress

import dask
import psutil  # type: ignore[import-untyped]
from distributed import Worker

from evalmatrix.engine.cluster.connect import LOOPBACK, SETTINGS


async def _be_a_worker() -> None:
    address, security, scratch, path, driver = pickle.load(sys.stdin.buffer)
    sys.path[:] = path
    threading.Thread(target=_die_with_the_driver, args=(driver,), daemon=True).start()
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    dask.config.set(SETTINGS)
    async with Worker(
        address, security=security, nthreads=1, memory_limit=0, local_directory=scratch, **LOOPBACK
    ) as worker:
        worker.http_server.stop()
        await worker.finished()


def _die_with_the_driver(driver: int) -> None:
    if sys.platform == "win32":  # where a blocked read of standard input would hang a later import of scipy
        with suppress(psutil.NoSuchProcess):
            psutil.Process(driver).wait()
    else:
        os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    asyncio.run(_be_a_worker())
