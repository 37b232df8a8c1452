# TEMPORARY
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import SimpleNamespace
from typing import Any

from evalmatrix.engine.cluster.driver import ClusterRunner


class Crew(ClusterRunner):
    def __init__(self, participants: Any, run_id: str, record: Any, parcel: Any, meter: Any) -> None:
        limits: Any = SimpleNamespace(admission=meter)
        super().__init__(participants, [], run_id, record, limits)
        self._packed = parcel

    @asynccontextmanager
    async def at_work(self, workers: int | None, scheduler: str | None) -> AsyncIterator[ClusterRunner]:
        async with self.started(workers, scheduler):
            yield self
