"""Getting a run ready: everything that can be checked before anything is paid for."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from evalmatrix.engine.limits import caps_of
from evalmatrix.engine.participants import Participants
from evalmatrix.engine.provenance import CheckData, code_digest, function_digests, new_run
from evalmatrix.engine.resume import continued, run_to_resume
from evalmatrix.engine.shards import own_cases
from evalmatrix.errors import InputError
from evalmatrix.options import RunOptions
from evalmatrix.records import RunDetails
from evalmatrix.secrets import clean, mask_settings
from evalmatrix.spec.agent import PromptedAgent
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.matrix import Case, Cell, cases_of, cells_of
from evalmatrix.spec.strict import listed
from evalmatrix.store.connection import check_readable
from evalmatrix.usercode.fingerprint import fingerprint, setting_digests
from evalmatrix.usercode.imports import resolve
from evalmatrix.usercode.reads import FileReads, joined_digests


class Setup:
    """An experiment that is ready to play: its cells, its participants, and the new or resumed run."""

    def __init__(
        self,
        experiment: ExperimentSpec,
        store: Path,
        options: RunOptions,
        *,
        dry_run: bool = False,
        kind: Literal["run", "explore"] = "run",
    ) -> None:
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
        if self.participants.has_human:
            if options.get("workers") or options.get("scheduler"):
                raise InputError("a human user plays one conversation at a time, so there is no use for workers")
            self.options = options | {"concurrency": 1}
        details.code = {name: code_digest(agent.code()) for name, agent in self.participants.agents.items()}
        details.agents = {name: _agent_digest(experiment, name) for name in experiment.named_agents}
        details.settings = _settings_of(experiment)
        details.label = (label := options.get("label")) and clean(label)
        details.overrides = mask_settings(self.participants.overrides())
        roles = {"user": experiment.user_model, "judge": experiment.judge_model}
        details.functions = function_digests(self.scenarios.values(), experiment.folder, **roles)
        self._check_data = CheckData(self.scenarios.values(), experiment.folder)
        details.check_data = self._check_data.digests()
        self.reads.note_variables(repr(experiment.named_agents))
        details.files = self.reads.current()
        self.run = new_run(experiment.name, self.participants.resolved(), details, experiment.folder)
        self.run.kind = kind
        check_readable(self.store)
        if resume := options.get("resume"):
            stored = run_to_resume(self.store, self.run, resume)
            self.reads.include(stored.details.files)
            details.files = self.reads.current()
            self.reads.digests.update(joined_digests([stored.details.files, details.files]))
            self.run = continued(stored, self.run)
            self.cells = _selected(experiment, self.run.details)
        self._own = own_cases(self.run, self.cells, experiment.repeat)

    def forget_state(self) -> None:
        """What an agent has changed while it ran is its state, and no setting that a later run must share."""
        now, details = _settings_of(self.experiment), self.run.details
        unwritten = self._check_data.digests()
        details.check_data = {key: digest for key, digest in details.check_data.items() if key in unwritten}
        details.settings = {
            agent: {name: digest for name, digest in before.items() if now.get(agent, {}).get(name) == digest}
            for agent, before in details.settings.items()
        }

    def cases(self, cells: Sequence[Cell], attempts: Iterable[int]) -> list[Case]:
        """Of a shard, only its own."""
        return [case for case in cases_of(cells, attempts) if self._own is None or case.id in self._own]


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


def _settings_of(experiment: ExperimentSpec) -> dict[str, dict[str, str]]:
    """Of the agents that were given as objects. One that is named is told by its files."""
    return {name: setting_digests(agent) for name, agent in experiment.named_agents.items() if callable(agent)}


def _agent_digest(experiment: ExperimentSpec, name: str) -> str:
    declared = experiment.named_agents[name]
    code = getattr(declared, "tools", None) if isinstance(declared, PromptedAgent) else [declared]
    return fingerprint(tuple(resolve(part, experiment.folder, "agent") for part in code or ()))
