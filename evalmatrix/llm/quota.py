"""An endpoint's stated limits. Calls are spread evenly, since providers enforce a minute's quota by the second."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterable

from evalmatrix.spec.model import Model

_MINUTE = 60.5  # a little long, so that calls that are delayed on their way cannot crowd a window
_CATCH_UP = 0.02  # seconds of oversleeping that later calls may make up


class Quota:
    def __init__(self, requests_per_minute: float, tokens_per_minute: float, at_once: float) -> None:
        """Infinity stands for no limit."""
        self._requests, self._tokens = requests_per_minute, tokens_per_minute
        self._slots = asyncio.Semaphore(max(int(at_once), 1)) if math.isfinite(at_once) else None
        self._queue = asyncio.Lock()
        self._next_request = self._next_tokens = -math.inf
        self._largest = 0.0
        self._corrected = asyncio.Event()
        self.waiting = 0

    async def take(self, tokens: float) -> None:
        """Waits for the turn of a call of about this size. Follow it with `give_back`."""
        self.waiting += 1
        try:
            async with self._queue:
                while (wait := max(self._next_request, self._next_tokens) - time.monotonic()) > 0:
                    await self._sleep(wait)
                if self._slots:
                    await self._slots.acquire()
                self._largest, earliest = max(self._largest, tokens), time.monotonic() - _CATCH_UP
                self._next_request = max(self._next_request, earliest) + _MINUTE / self._requests
                self._next_tokens = max(self._next_tokens, earliest) + self._seconds_for(tokens)
        finally:
            self.waiting -= 1

    def give_back(self, expected: float, used: float) -> None:
        self._next_tokens += self._seconds_for(used - expected)
        self._corrected.set()
        if self._slots:
            self._slots.release()

    def _seconds_for(self, tokens: float) -> float:
        # A window holds a minute's pace and then one call more.
        return _MINUTE * tokens / max(self._tokens - self._largest, self._tokens / 2)

    async def _sleep(self, seconds: float) -> None:
        self._corrected.clear()
        alarm = asyncio.get_running_loop().call_later(seconds, self._corrected.set)
        try:
            await self._corrected.wait()
        finally:
            alarm.cancel()


def quotas_of(
    models: Iterable[tuple[str, Model]], slots: Iterable[tuple[str, int | None]] = (), shards: int = 1
) -> dict[str, Quota]:
    """By endpoint, a shard's share of the strictest that anyone states. `slots` are caps on calls at once."""
    stated: defaultdict[str, list[tuple[float | None, ...]]] = defaultdict(list)
    for endpoint, model in models:
        stated[endpoint].append((model.requests_per_minute, model.tokens_per_minute, None))
    for endpoint, cap in slots:
        stated[endpoint].append((None, None, cap))
    quotas = {}
    for endpoint, rows in stated.items():
        limits = [min(value or math.inf for value in column) / shards for column in zip(*rows, strict=True)]
        if any(map(math.isfinite, limits)):
            quotas[endpoint] = Quota(*limits)
    return quotas
