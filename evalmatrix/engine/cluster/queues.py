"""Messages over a Dask queue. They go through the scheduler, since workers may have no route to the driver."""

import asyncio
from typing import Any

import cloudpickle
from distributed import Queue

Message = tuple[Any, ...]
_GATHERING = 0.003  # seconds


class Outbox:
    """Sends messages in order. Those that come close together share a `put`, since each costs milliseconds."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self._unsent: list[Message] = []
        self._waiting, self._sending = asyncio.Event(), asyncio.Lock()

    def send(self, *message: Any) -> None:
        self._unsent.append(message)
        self._waiting.set()

    async def keep_sending(self) -> None:
        while True:
            await self._waiting.wait()
            await asyncio.sleep(_GATHERING)
            self._waiting.clear()
            await self.flush()

    async def flush(self) -> None:
        await asyncio.shield(self._put())  # a cancelled `put` would lose its messages

    async def _put(self) -> None:
        async with self._sending:
            messages, self._unsent = self._unsent, []
            if messages:
                await self.queue.put(cloudpickle.dumps(messages))


async def receive(queue: Queue, timeout: float | None = None) -> list[Message]:
    return list(cloudpickle.loads(await queue.get(timeout=timeout)))
