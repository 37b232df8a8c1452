"""The driver's side of a run on workers."""

from contextlib import AbstractAsyncContextManager

from evalmatrix.engine.case_runner import CaseRunner, Sink
from evalmatrix.engine.cluster.crew import Crew
from evalmatrix.engine.cluster.parcel import Parcel
from evalmatrix.engine.limits import Limits
from evalmatrix.engine.participants import Participants
from evalmatrix.spec.matrix import Case
from evalmatrix.spec.scenario import Scenario


class ClusterRunner(CaseRunner):
    def __init__(
        self, participants: Participants, scenarios: list[Scenario], run_id: str, record: Sink, limits: Limits
    ) -> None:
        super().__init__(participants, run_id, record)
        self._parcel, self._limits = Parcel.pack(participants, scenarios), limits

    def started(self, workers: int | None, scheduler: str | None) -> AbstractAsyncContextManager[object]:
        self._crew = Crew(self._participants, self._run_id, self._record, self._parcel, self._limits.meter)
        return self._crew.at_work(workers, scheduler)

    @property
    def processes(self) -> int:
        return self._crew.processes

    @property
    def has_room(self) -> bool:
        return self._crew.has_room

    async def play(self, case: Case) -> None:
        await self._crew.play(case)
