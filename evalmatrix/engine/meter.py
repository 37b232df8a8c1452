"""Caps and stores the model calls of a command that makes no run, such as `review`, `triage` or `generate`."""

import logging
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from evalmatrix.engine.limits import RunLimits, caps_of, overspending
from evalmatrix.engine.options import checked
from evalmatrix.engine.scheduler import Job, run_jobs
from evalmatrix.llm.budget import Spend
from evalmatrix.llm.client import Models
from evalmatrix.options import LimitOptions
from evalmatrix.records import Call, Conversation, Run, RunDetails, new_id
from evalmatrix.store.journal import Journal

log = logging.getLogger(__name__)


class Meter:
    """The calls are stored under an id such as `review-1f2e`. No run has it, so no run's cost or verdict changes."""

    def __init__(self, command: str, store: Path | str, options: LimitOptions) -> None:
        self._store, self._options = Path(store).absolute(), checked(LimitOptions, options)
        self._run = Run(experiment=command, run_id=f"{command}-{new_id()}")
        self._run.details = RunDetails(caps=caps_of(self._options))

    async def run(self, models: Models, calls: list[Call], jobs: Iterable[Job]) -> None:
        """Runs jobs that add their calls to `calls`, and closes the `models`, which must all be connected by now.

        Raises BudgetSpentError at the cap. The calls are stored however it ends.
        """
        await self.run_stages(models, calls, [jobs])

    async def run_stages(self, models: Models, calls: list[Call], stages: Iterable[Iterable[Job]]) -> None:
        """As `run`, under one cap. Each stage is taken when the jobs of the one before have finished."""
        stored = 0

        def store_new_calls() -> None:
            nonlocal stored
            if new := calls[stored:]:
                stored += len(new)
                journal.write(bill := self._bill(new))
                limits.recorded(bill)

        async def metered(job: Job) -> None:
            try:
                await job()
            finally:
                store_new_calls()

        async with models:
            limits = RunLimits(models, self._run)
            with Journal(self._store, self._run.run_id) as journal:
                try:
                    for jobs in stages:
                        each = (partial(metered, job) for job in jobs)
                        await run_jobs(each, models.limiters, self._options.get("concurrency"), limits.has_room_beside)
                finally:
                    if sentence := overspending(self._run, Spend.of(calls)):
                        log.warning(sentence)

    def _bill(self, calls: list[Call]) -> Conversation:
        """The store keeps calls with an execution. A discarded one is never a result."""
        names: dict[str, Any] = dict.fromkeys(("case_id", "agent", "persona", "base_persona", "scenario"), "")
        why = f"the calls of `{self._run.experiment}`"
        return Conversation(run_id=self._run.run_id, discarded=why, calls=calls, **names)
