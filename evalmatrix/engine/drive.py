"""The main loop of `run`, `audit` and `replay`: plan the cases, bring each to a result, and record how it ended."""

import asyncio
import importlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from evalmatrix.engine.case_runner import Sink
from evalmatrix.engine.limits import RunLimits
from evalmatrix.engine.open_files import more_open_files
from evalmatrix.engine.rejudge import goal_result, judge_finished
from evalmatrix.engine.resume import Progress, read_progress
from evalmatrix.engine.scheduler import Job, run_jobs
from evalmatrix.errors import EvalmatrixError
from evalmatrix.judging.auditor import Auditors
from evalmatrix.llm.budget import BudgetSpentError
from evalmatrix.llm.client import Models
from evalmatrix.records import Conversation, PlannedCase, Run, now
from evalmatrix.secrets import clean
from evalmatrix.spec.matrix import CellKey
from evalmatrix.spec.scenario import Scenario
from evalmatrix.store.journal import Journal
from evalmatrix.text import without_own_folders
from evalmatrix.usercode.loop import run_blocking

if TYPE_CHECKING:
    from evalmatrix.render.results import Results

log = logging.getLogger("evalmatrix.coverage")

Outcomes = list[tuple[CellKey, str]]  # the cell and the verdict of each finished case


class Watcher(Protocol):
    """Follows a run as it goes.

    One that also has `advanced(conversation, findings)` is told of each message and audit in this process, masked.
    """

    def started(self, run: Run) -> None:
        """The run's record, which gains `stopped` and `finished_at` as it ends."""

    def planned(self, count: int) -> None:
        """This many more cases are about to be played."""

    def recorded(self, conversation: Conversation) -> None: ...


@dataclass(frozen=True)
class Round:
    """Cases that all finish before the next ones are chosen."""

    cases: Iterable[PlannedCase]
    jobs: Callable[[Container[str]], Awaitable[Iterable[Job]]]  # for the cases with these ids


class Source(ABC):
    """Where a run's conversations come from. Building one raises for every mistake that shows without a model call."""

    run: Run
    store: Path
    models: Models
    auditors: Auditors
    limits: RunLimits
    resumed = False
    concurrency: int | None = None
    retry_agent_errors = False

    @abstractmethod
    def rounds(self, outcomes: Outcomes) -> Iterator[Round]:
        """At least one. `outcomes` grows as cases finish."""

    @abstractmethod
    def scenario_of(self, conversation: Conversation) -> Scenario: ...

    @abstractmethod
    def opened(self, journal: Journal, record: Sink) -> AbstractAsyncContextManager[object]:
        """While it is open, jobs can run. They pass each conversation to `record`."""

    @property
    def processes(self) -> int:
        return 1

    @property
    def has_room(self) -> bool:
        return True

    def progress(self) -> Progress:
        return read_progress(self.store, self.run, self.retry_agent_errors) if self.resumed else Progress()


async def drive(source: Source, watcher: Watcher | None = None) -> None:
    with more_open_files(), Journal(source.store, source.run.run_id) as journal:
        await _Driver(source, journal, watcher).drive()


def drive_and_load(source: Source, watcher: Watcher | None) -> "Results":
    # The run mostly waits on the network, so pandas loads beside it and not after it.
    run_blocking(drive(source, watcher), meanwhile=lambda: importlib.import_module("evalmatrix.render.results"))
    return load_finished(source)


def load_finished(source: Source) -> "Results":
    from evalmatrix.render.results import Results  # pandas

    results = Results(source.store, source.run.run_id)
    if still_open := int((results.coverage["state"] != "complete").sum()):
        log.warning(
            "coverage: INCOMPLETE. %d of %d cases have no verdict: see `results.coverage`.",
            *(still_open, len(results.coverage)),
        )
    return results


class _Driver:
    def __init__(self, source: Source, journal: Journal, watcher: Watcher | None) -> None:
        self._source, self._run, self._journal, self._watcher = source, source.run, journal, watcher
        self._progress = source.progress()  # only now, when no other process can be adding to it
        self._outcomes: Outcomes = []

    async def drive(self) -> None:
        source = self._source
        if self._watcher:
            source.auditors.follower = getattr(self._watcher, "advanced", None)
            self._watcher.started(self._run)
        rounds = ((round_, self._plan(round_)) for round_ in source.rounds(self._outcomes))
        first = next(rounds)  # before workers start, so that a run whose workers never do has its cases missing
        with (
            source.limits.recording(source.store, self._journal, resumed=source.resumed),
            suppress(BudgetSpentError),
            self._ending_recorded(),
        ):
            async with source.models, source.opened(self._journal, self._record):
                for round_, case_ids in chain([first], rounds):
                    await self._finish(round_, case_ids)

    def _plan(self, round_: Round) -> set[str]:
        """Records the cases as asked for, and returns the ids of those that have no result yet."""
        progress, unfinished = self._progress, set()

        def new_cases() -> Iterator[PlannedCase]:
            for case in round_.cases:
                if case.case_id in progress.done:
                    self._outcomes.append(progress.done[case.case_id])
                else:
                    unfinished.add(case.case_id)
                if case.case_id not in progress.planned:
                    yield case

        # The plan comes first: a run that a crash left with half a plan would look complete.
        self._journal.write_all(new_cases())
        self._journal.write(self._run)
        if self._watcher:
            self._watcher.planned(len(unfinished))
        return unfinished

    async def _finish(self, round_: Round, case_ids: set[str]) -> None:
        source, unjudged = self._source, self._progress.unjudged
        again: list[Job] = [partial(self._judge_again, c) for c in unjudged.values() if c.case_id in case_ids]
        await run_jobs(
            (partial(self._start, job) for job in chain(again, await round_.jobs(case_ids - unjudged.keys()))),
            source.models.limiters,
            source.concurrency,
            lambda running: source.has_room and source.limits.has_room_beside(running),
            lambda: source.processes,  # a cluster may grow meanwhile
        )

    async def _start(self, job: Job) -> None:
        self._source.limits.check_room()
        await job()

    async def _judge_again(self, stored: Conversation) -> None:
        """The judge is asked only what it left open."""
        scenario, carried = self._source.scenario_of(stored), [*stored.criteria, goal_result(stored)]
        await judge_finished(stored, scenario, self._source.auditors, self._record, stored.run_id, carried)

    def _record(self, conversation: Conversation) -> None:
        self._journal.write(conversation)
        self._source.limits.recorded(conversation)
        if not conversation.discarded:
            cell = conversation.agent, conversation.persona, conversation.scenario
            self._outcomes.append((cell, conversation.verdict))
        if self._watcher:
            self._watcher.recorded(conversation)

    @contextmanager
    def _ending_recorded(self) -> Iterator[None]:
        run = self._run
        try:
            yield
        except asyncio.CancelledError:
            run.stopped, run.details.stopped_by = "interrupted", "interrupt"
            raise
        except EvalmatrixError as error:
            run.stopped = without_own_folders(clean(str(error)))
            run.details.stopped_by = "budget" if isinstance(error, BudgetSpentError) else "error"
            raise
        except Exception:
            run.stopped, run.details.stopped_by = "an internal error", "error"
            raise
        finally:
            run.finished_at = now()
            self._journal.write(run)
