"""Ordered messages between the driver and one worker, through the scheduler."""

import asyncio
from typing import Any

import cloudpickle
from distributed import Client, Queue

HEARTBEAT, LEASE = 2, 30  # seconds. A worker that hears nothing for a lease takes its driver for dead.
_LINGER, _MOST_LINGERS = 0.002, 16
Note = tuple[Any, ...]


class Channel:
    def __init__(self, outgoing: Queue, incoming: Queue) -> None:
        self._outgoing, self._incoming = outgoing, incoming
        self._unsent: list[Note] = []
        self._wake = asyncio.Event()
        self._closing = False
        self._pump = asyncio.create_task(self._send_batches())

    @classmethod
    async def open(cls, client: Client, name: str, *, at_driver: bool) -> "Channel":
        orders, events = await Queue(f"{name}-orders", client=client), await Queue(f"{name}-events", client=client)
        return cls(orders, events) if at_driver else cls(events, orders)

    def send(self, *note: Any) -> None:
        self._unsent.append(note)
        self._wake.set()

    async def receive(self, timeout: float | None = None) -> list[Note] | None:
        """The next batch, or None after `end_incoming`."""
        data = await self._incoming.get(timeout=timeout)
        return None if data is None else list(cloudpickle.loads(data))

    async def end_incoming(self) -> None:
        """What the other side had sent by now is still received."""
        await self._incoming.put(None)

    async def close(self) -> None:
        """Sends what is left."""
        self._closing = True
        self._wake.set()
        await self._pump
        self._outgoing.close()
        self._incoming.close()

    async def _send_batches(self) -> None:
        while self._unsent or not self._closing:
            if not self._unsent:
                await self._wake.wait()
            await self._gather()
            self._wake.clear()
            batch, self._unsent = self._unsent, []
            if batch:
                await self._outgoing.put(cloudpickle.dumps(batch))

    async def _gather(self) -> None:
        """Waits a little while the batch grows, since each costs the scheduler and the driver milliseconds."""
        for _ in range(_MOST_LINGERS):
            before = len(self._unsent)
            await asyncio.sleep(_LINGER)
            if len(self._unsent) == before:
                return
