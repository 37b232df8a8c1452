"""Conversations that are played now, with the agent: the source of `run` and `replay`."""

from collections.abc import AsyncIterator, Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

from evalmatrix.engine.case_runner import CaseRunner, Sink
from evalmatrix.engine.drive import Outcomes, Round, Source
from evalmatrix.engine.limits import RunLimits, caps_of
from evalmatrix.engine.participants import Participants
from evalmatrix.engine.provenance import code_digest, function_digests, new_run
from evalmatrix.engine.resume import continued, run_to_resume
from evalmatrix.engine.scheduler import Job
from evalmatrix.engine.shards import own_cases, shard_numbers
from evalmatrix.errors import InputError
from evalmatrix.options import RunOptions
from evalmatrix.records import Conversation, RunDetails
from evalmatrix.secrets import mask_settings
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.matrix import Case, Cell, cases_of, cells_of
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.strict import listed
from evalmatrix.store.connection import check_readable
from evalmatrix.store.journal import Journal
from evalmatrix.usercode.reads import FileReads

CaseRounds = Callable[[Outcomes], Iterable[list[Case]]]  # each round is asked for when the one before has finished


class Wordings(Protocol):
    """Gives the cases of variations their reworded briefs."""

    async def brief(self, cases: list[Case], concurrency: int | None) -> list[Case]: ...

    def bill(self, conversation: Conversation) -> None: ...

    def billing(self, journal: Journal) -> AbstractContextManager[None]: ...


class Setup:
    """An experiment that is ready to play: its cells, its participants, and the new or resumed run."""

    def __init__(self, experiment: ExperimentSpec, store: Path, options: RunOptions, *, dry_run: bool = False) -> None:
        self.experiment, self.store, self.options = experiment, store.absolute(), options
        cells = options.get("cells")
        details = RunDetails(
            filters=listed(options.get("filters") or []),
            cells=None if cells is None else [list(cell) for cell in cells],
            shard=options.get("shard"),
            caps=caps_of(options),
        )
        self.cells = _selected(experiment, details)
        self.scenarios = {cell.scenario.name: cell.scenario for cell in self.cells}
        self.reads = FileReads(experiment.folder, ignored=self.store)
        self.participants = Participants(experiment, list(self.scenarios.values()), need_keys=not dry_run)
        details.code = {name: code_digest(agent.code()) for name, agent in self.participants.agents.items()}
        details.overrides = mask_settings(self.participants.overrides())
        roles = {"user": experiment.user_model, "judge": experiment.judge_model}
        details.functions = function_digests(self.scenarios.values(), experiment.folder, **roles)
        if options.get("workers") or options.get("scheduler"):
            self.reads.guess_from(list(self.reads.digests))
        details.files = self.reads.current()
        self.run = new_run(experiment.name, self.participants.resolved(), details, experiment.folder)
        check_readable(self.store)
        if resume := options.get("resume"):
            stored = run_to_resume(self.store, self.run, resume)
            self.reads.include(stored.details.files)
            details.files = self.reads.current()
            self.run = continued(stored, self.run)
            self.cells = _selected(experiment, self.run.details)
        self._own = own_cases(self.run, self.cells, experiment.repeat)

    def cases(self, cells: Sequence[Cell], attempts: Iterable[int]) -> list[Case]:
        """Of a shard, only its own."""
        return [case for case in cases_of(cells, attempts) if self._own is None or case.id in self._own]


class LiveSource(Source):
    def __init__(self, setup: Setup, rounds: CaseRounds, wordings: Wordings) -> None:
        """Build it once every model is connected, those of the `wordings` too."""
        self._setup, self._rounds, self._wordings = setup, rounds, wordings
        participants, options = setup.participants, setup.options
        self.run, self.store = setup.run, setup.store
        self.models, self.auditors = participants.models, participants.auditors
        self.resumed, self.concurrency = bool(options.get("resume")), options.get("concurrency")
        self.retry_agent_errors = options.get("retry_agent_errors", False)
        self._cluster = options.get("workers"), options.get("scheduler")
        self.limits = RunLimits(self.models, self.run, participants.agent_caps(), has_workers=any(self._cluster))
        shards = shard_numbers(self.run.details.shard)[1]
        self._runner = CaseRunner(participants, self.run.run_id, self._record, shards)
        self._start_workers = None
        if any(self._cluster):
            from evalmatrix.engine.cluster import ClusterRunner  # Dask

            scenarios = list(setup.scenarios.values())
            self._runner = ClusterRunner(participants, scenarios, self.run.run_id, self._record, self.limits, shards)
            self._start_workers = self._runner.started

    def rounds(self, outcomes: Outcomes) -> Iterator[Round]:
        for cases in self._rounds(outcomes):
            yield Round((case.planned(self.run.run_id) for case in cases), partial(self._jobs, cases))

    def scenario_of(self, conversation: Conversation) -> Scenario:
        return self._setup.scenarios[conversation.scenario]

    @asynccontextmanager
    async def opened(self, journal: Journal, record: Sink) -> AsyncIterator[None]:
        self._sink, self._journal = record, journal
        async with AsyncExitStack() as stack:
            stack.callback(self._setup.reads.close)
            stack.callback(self._note_files)
            stack.enter_context(self._wordings.billing(journal))
            if self._start_workers:
                await stack.enter_async_context(self._start_workers(*self._cluster))
            yield

    @property
    def processes(self) -> int:
        return self._runner.processes

    @property
    def has_room(self) -> bool:
        return self._runner.has_room

    async def _jobs(self, cases: list[Case], case_ids: Container[str]) -> Iterator[Job]:
        wanted = [case for case in cases if case.id in case_ids]
        return (partial(self._runner.play, case) for case in await self._wordings.brief(wanted, self.concurrency))

    def _record(self, conversation: Conversation) -> None:
        self._wordings.bill(conversation)
        if self._note_files():  # first, so that no result outlives a crash without the files that it rests on
            self._journal.write(self.run)
        self._sink(conversation)

    def _note_files(self) -> bool:
        """Whether the code has read or written any more of them."""
        before, self.run.details.files = self.run.details.files, self._setup.reads.current()
        return before != self.run.details.files


def _selected(experiment: ExperimentSpec, details: RunDetails) -> list[Cell]:
    cells = cells_of(experiment, details.filters)
    if details.cells is None:
        return cells
    wanted = {(agent, persona, scenario) for agent, persona, scenario in details.cells}
    if not wanted:
        raise InputError("no cell is selected")
    if unknown := wanted - {cell.key for cell in cells}:
        raise InputError(f"the experiment has no cell {min(unknown)}")
    return [cell for cell in cells if cell.key in wanted]
