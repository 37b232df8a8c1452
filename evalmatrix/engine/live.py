"""Conversations that are played now, with the agent: the source of `run`, `explore` and `replay`."""

import logging
from collections.abc import AsyncIterator, Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Protocol

from evalmatrix.engine.case_runner import CaseRunner, Sink
from evalmatrix.engine.drive import Outcomes, Round, Source
from evalmatrix.engine.limits import RunLimits
from evalmatrix.engine.reuse import Reuse
from evalmatrix.engine.scheduler import Job
from evalmatrix.engine.setup import Setup
from evalmatrix.engine.shards import shard_numbers
from evalmatrix.records import Conversation
from evalmatrix.spec.matrix import Case
from evalmatrix.spec.scenario import Scenario
from evalmatrix.store.journal import Journal
from evalmatrix.usercode.reads import joined_names

log = logging.getLogger(__name__)

CaseRounds = Callable[[Outcomes], Iterable[list[Case]]]  # each round is asked for when the one before has finished


class Wordings(Protocol):
    """Gives the cases of variations their reworded briefs."""

    async def brief(self, cases: list[Case], concurrency: int | None) -> list[Case]: ...

    def bill(self, conversation: Conversation) -> None: ...

    def billing(self, journal: Journal) -> AbstractContextManager[None]: ...


class LiveSource(Source):
    def __init__(self, setup: Setup, rounds: CaseRounds, wordings: Wordings, reuse: Reuse | None = None) -> None:
        """Build it once every model is connected, those of the `wordings` too."""
        self._setup, self._rounds, self._wordings, self._reuse = setup, rounds, wordings, reuse
        participants, options = setup.participants, setup.options
        self.run, self.store = setup.run, setup.store
        self.models, self.auditors = participants.models, participants.auditors
        self.resumed, self.concurrency = bool(options.get("resume")), options.get("concurrency")
        self.retry_agent_errors = options.get("retry_agent_errors", False)
        self._cluster = options.get("workers"), options.get("scheduler")
        self.limits = RunLimits(self.models, self.run, participants.agent_caps(), has_workers=any(self._cluster))
        shards = shard_numbers(self.run.details.shard)[1]
        self._runner = CaseRunner(participants, self.run.run_id, self._record, shards)
        self._start_workers, self._broke_critical = None, False
        if any(self._cluster):
            from evalmatrix.engine.cluster import ClusterRunner  # Dask

            scenarios = list(setup.scenarios.values())
            self._runner = ClusterRunner(
                participants, scenarios, self.run.run_id, self._record, self.limits, setup.reads, shards
            )
            self._start_workers = self._runner.started
        self._traces = None
        if options.get("otel"):
            from evalmatrix.engine.trace_export import trace_export  # OpenTelemetry

            self._traces = trace_export(self.run.experiment)
            self._runner.traced = self._traces is not None

    def rounds(self, outcomes: Outcomes) -> Iterator[Round]:
        for cases in self._rounds(outcomes):
            yield Round((case.planned(self.run.run_id) for case in cases), partial(self._jobs, cases))
            if self._broke_critical:  # no further round could pass the gate
                return

    def scenario_of(self, conversation: Conversation) -> Scenario:
        return self._setup.scenarios[conversation.scenario]

    @asynccontextmanager
    async def opened(self, journal: Journal, record: Sink) -> AsyncIterator[None]:
        self._sink, self._journal = record, journal
        for note in self._reuse.notes if self._reuse else ():
            log.warning("%s", note)
        async with AsyncExitStack() as stack:
            stack.callback(self._setup.reads.close)
            stack.callback(self._note_files)
            stack.callback(self._setup.forget_state)
            stack.enter_context(self._wordings.billing(journal))
            if self._traces:
                await stack.enter_async_context(self._traces.sending())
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
        wanted = await self._wordings.brief([case for case in cases if case.id in case_ids], self.concurrency)
        if self._reuse:
            return self._reuse.jobs(wanted, self._runner.play, self._record)
        return (partial(self._runner.play, case) for case in wanted)

    def _record(self, conversation: Conversation) -> None:
        self._wordings.bill(conversation)
        if self.run.details.until_decided and not conversation.discarded:
            self._broke_critical |= any(
                r.severity == "critical" and r.status == "broken" for r in conversation.criteria
            )
        if self._note_files():  # first, so that no result outlives a crash without the files that it rests on
            self._journal.write(self.run)
        self._sink(conversation)
        if self._traces:
            self._traces.add(conversation)

    def _note_files(self) -> bool:
        """Whether the code has read or written any more of them."""
        details, reads = self.run.details, self._setup.reads
        before = details.files, details.check_files
        details.files, details.check_files = reads.current(), joined_names([details.check_files, reads.by_check])
        return before != (details.files, details.check_files)
