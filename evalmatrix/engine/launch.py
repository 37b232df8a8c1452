"""Getting a run ready: everything that can be checked before anything is paid for."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from evalmatrix.assist.variations import Variations
from evalmatrix.engine.limits import Limits
from evalmatrix.engine.options import RunOptions
from evalmatrix.engine.participants import Participants
from evalmatrix.engine.provenance import code_digest, git_commit, versions
from evalmatrix.engine.resume import run_to_resume
from evalmatrix.engine.rounds import Rounds, StopRule, Watcher
from evalmatrix.engine.shards import own_cases
from evalmatrix.errors import InputError
from evalmatrix.records import Run, RunDetails
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.matrix import Case, Cell, cases_of, cells_of
from evalmatrix.spec.scenario import Scenario
from evalmatrix.store.connection import check_readable
from evalmatrix.text import counted

if TYPE_CHECKING:
    from evalmatrix.engine.cluster.parcel import Parcel
    from evalmatrix.engine.estimate import Estimate
    from evalmatrix.results.results import Results


class Launch:
    """Building one raises for every mistake that can be found without calling a model."""

    def __init__(
        self, experiment: ExperimentSpec, store: Path, options: RunOptions, watcher: Watcher | None = None
    ) -> None:
        self.experiment, self.store, self.options = experiment, store.absolute(), options
        self.cells = _selected(experiment, options.filters, options.cells)
        scenarios = list({cell.scenario.name: cell.scenario for cell in self.cells}.values())
        self.participants = self._participants(scenarios)
        self.run = self._new_run()
        check_readable(self.store)
        if options.resume:
            self.run = run_to_resume(self.store, self.run, options)
            self.cells = _selected(experiment, self.run.details.filters, self.run.details.cells)
        self.baseline = self._load_baseline()  # now, while `latest` is not yet this run
        variations = Variations(self.participants, self.cells)
        variations.recall(self.run, self.baseline.run if self.baseline else None, self.store)
        self._own = own_cases(self.run, self.cells, experiment.repeat)
        parcel = self._parcel(scenarios)
        self._rounds = Rounds(
            run=self.run,
            store=self.store,
            options=options,
            participants=self.participants,
            cells=self.cells,
            cases_of=self._cases,
            variations=variations,
            next_cells=self._stop_rule(),
            parcel=parcel,
            limits=Limits(self.participants, self.run, has_workers=bool(parcel)),  # once every model is connected
            watcher=watcher,
        )

    async def execute(self) -> None:
        await self._rounds.execute()

    def estimate(self) -> "Estimate":
        from evalmatrix.engine.estimate import estimate

        found = estimate(self.participants, self._rounds.cases_left(), self._rounds.limits.cap)
        if lacking := self._rounds.variations.lacking:
            found.notes.append(f"the calls that word {counted(lacking, 'variation')} come on top")
        return found

    def _cases(self, cells: Sequence[Cell], attempts: Sequence[int]) -> list[Case]:
        return [case for case in cases_of(cells, attempts) if self._own is None or case.id in self._own]

    def _participants(self, scenarios: list[Scenario]) -> Participants:
        if not self.options.dry_run:
            return Participants(self.experiment, scenarios)
        from evalmatrix.engine.estimate import UncalledModels

        return Participants(self.experiment, scenarios, UncalledModels(self.experiment.folder))

    def _parcel(self, scenarios: list[Scenario]) -> "Parcel | None":
        if not (self.options.workers or self.options.scheduler):
            return None
        from evalmatrix.engine.cluster.parcel import Parcel

        return Parcel.pack(self.participants, scenarios)

    def _new_run(self) -> Run:
        details = RunDetails(
            filters=self.options.filters,
            cells=None if self.options.cells is None else [list(cell) for cell in self.options.cells],
            shard=self.options.shard,
            caps=self.options.caps,
            code={name: code_digest(agent.code()) for name, agent in self.participants.agents.items()},
        )
        return Run(
            experiment=self.experiment.name,
            resolved=self.participants.resolved(),
            details=details,
            versions=versions(),
            git_commit=git_commit(self.experiment.folder),
        )

    def _load_baseline(self) -> "Results | None":
        if not self.options.baseline:
            return None
        from evalmatrix.results.baseline import check_baseline
        from evalmatrix.results.compare import load_baseline

        baseline = load_baseline(self.options.baseline, self.store)
        if baseline.run_id == self.run.run_id:
            raise InputError("the baseline is the run that is being resumed: name the earlier run by its id")
        check_baseline(baseline, self.cells)
        return baseline

    def _stop_rule(self) -> StopRule | None:
        if not (self.options.until_decided or self.run.details.until_decided):
            return None
        from evalmatrix.results.until_decided import UntilDecided

        rule = UntilDecided(self.experiment, self.cells, self.baseline)
        self.run.details.until_decided = rule.max_rounds
        return rule.next_cells


def _selected(experiment: ExperimentSpec, filters: Sequence[str], keys: Iterable[Sequence[str]] | None) -> list[Cell]:
    cells = cells_of(experiment, filters)
    if keys is None:
        return cells
    by_key = {cell.key: cell for cell in cells}
    wanted = {(agent, persona, scenario) for agent, persona, scenario in keys}
    if not wanted or wanted - by_key.keys():
        raise InputError(
            f"the experiment has no cell {min(wanted - by_key.keys())}" if wanted else "no cell is selected"
        )
    return [cell for key, cell in by_key.items() if key in wanted]
