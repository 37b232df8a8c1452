"""Playing a run that has passed its checks: plan the cases, play them, and record how it ended."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from evalmatrix.assist.variations import Variations
from evalmatrix.engine.case_runner import CaseRunner
from evalmatrix.engine.limits import Limits
from evalmatrix.engine.options import RunOptions
from evalmatrix.engine.participants import Participants
from evalmatrix.engine.recording import ending_recorded
from evalmatrix.engine.resume import Progress, judge_again, read_progress
from evalmatrix.engine.scheduler import DEFAULT_CONCURRENCY, run_jobs
from evalmatrix.llm.budget import BudgetSpentError
from evalmatrix.records import Conversation, Run
from evalmatrix.spec.matrix import Case, Cell, CellKey
from evalmatrix.store.journal import Journal

if TYPE_CHECKING:
    from evalmatrix.engine.cluster.parcel import Parcel

StopRule = Callable[[list[tuple[CellKey, str]]], list[Cell]]


class Watcher(Protocol):
    def planned(self, count: int) -> None:
        """This many more cases are about to be played."""

    def recorded(self, conversation: Conversation) -> None: ...


@dataclass(kw_only=True)
class Rounds:
    run: Run
    store: Path
    options: RunOptions
    participants: Participants
    cells: list[Cell]
    cases_of: Callable[[Sequence[Cell], Sequence[int]], list[Case]]  # from cells and attempts
    variations: Variations
    next_cells: StopRule | None
    parcel: "Parcel | None"  # set if workers play
    limits: Limits
    watcher: Watcher | None
    _progress: Progress = field(default_factory=Progress, init=False)
    _outcomes: list[tuple[CellKey, str]] = field(default_factory=list, init=False)

    def cases_left(self) -> list[Case]:
        """The most that `execute` would play."""
        self._read_progress()
        cases = self.cases_of(self.cells, range(self.run.details.until_decided or self.participants.experiment.repeat))
        return [case for case in cases if case.id not in self._progress.done]

    async def execute(self) -> None:
        with Journal(self.store, self.run.run_id) as self._journal:
            self._read_progress()  # only now, when no other process can be adding to it
            first_round = self._plan(self.cells, range(1 if self.next_cells else self.participants.experiment.repeat))
            with (
                self.limits.kept(self.store, self._journal, resumed=bool(self.options.resume)),
                suppress(BudgetSpentError),
                ending_recorded(self.run, self._journal),
                self.variations.billing(self._journal),
            ):
                async with self.participants.models, self._runner() as runner:
                    await self._play(runner, first_round)
                    await self._play_until_decided(runner)

    async def _play_until_decided(self, runner: CaseRunner) -> None:
        for attempt in range(1, self.run.details.until_decided or 0):
            # Looking only after whole rounds, because failures finish first.
            if not (self.next_cells and (cells := self.next_cells(self._outcomes))):
                break
            await self._play(runner, self._plan(cells, [attempt]))

    def _plan(self, cells: Sequence[Cell], attempts: Sequence[int]) -> list[Case]:
        """Records the cases as asked for, and returns those that are still to play."""
        done, planned = self._progress.done, self._progress.planned
        cases = self.cases_of(cells, attempts)
        # The plan comes first: a run that a crash left with half a plan would look complete.
        self._journal.write_all(
            case.planned(self.run.run_id) for case in cases if not planned or case.id not in planned
        )
        self._journal.write(self.run)
        if done:
            self._outcomes += [done[case.id] for case in cases if case.id in done]
            cases = [case for case in cases if case.id not in done]
        if self.watcher:
            self.watcher.planned(len(cases))
        return cases

    async def _play(self, runner: CaseRunner, cases: list[Case]) -> None:
        cases = await self.variations.brief(cases, self.options.concurrency)
        await run_jobs(
            (partial(self._finish, runner, case) for case in cases),
            self.participants.models.limiters,
            self.options.concurrency or DEFAULT_CONCURRENCY * runner.processes,
            lambda running: runner.has_room and self.limits.has_room_beside(running),
        )

    async def _finish(self, runner: CaseRunner, case: Case) -> None:
        self.limits.starting()
        if self._progress.unjudged and (stored := self._progress.unjudged.pop(case.id, None)):
            await judge_again(stored, case.cell.scenario, self.participants.auditors, self._record)
        else:
            await runner.play(case)

    def _record(self, conversation: Conversation) -> None:
        self.variations.bill(conversation)
        self._journal.write(conversation)
        self.limits.recorded(conversation)
        if self.next_cells and not conversation.discarded:
            self._outcomes.append(
                ((conversation.agent, conversation.persona, conversation.scenario), conversation.verdict)
            )
        if self.watcher:
            self.watcher.recorded(conversation)

    def _read_progress(self) -> None:
        if self.options.resume:
            retry = self.options.retry_agent_errors
            self._progress = read_progress(self.store, self.run.run_id, retry_agent_errors=retry)

    def _runner(self) -> AbstractAsyncContextManager[CaseRunner]:
        if self.parcel is None:
            return nullcontext(CaseRunner(self.participants, self.run.run_id, self._record))
        from evalmatrix.engine.cluster.crew import Crew

        crew = Crew(self.participants, self.run.run_id, self._record, self.parcel, self.limits.meter)
        return crew.at_work(self.options.workers, self.options.scheduler)
