"""`replay` and `save_regression`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalmatrix.api import execute, load, run_options
from evalmatrix.assist.fork import fork_of, keeps_state, narrowed, regression_of
from evalmatrix.assist.origin import experiment_of
from evalmatrix.assist.yaml_file import write_entries
from evalmatrix.engine.launch import Launch
from evalmatrix.engine.options import RunOptions
from evalmatrix.engine.provenance import changes
from evalmatrix.engine.rounds import Watcher
from evalmatrix.errors import InputError
from evalmatrix.records import Run
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.matrix import Case, Cell, Fork, variations_of
from evalmatrix.spec.scenario import Scenario
from evalmatrix.store.reader import DEFAULT_STORE, find_run, past_replays, pick_case, querying
from evalmatrix.store.rebuild import read_executions, read_runs

if TYPE_CHECKING:
    from evalmatrix.results.results import Results

log = logging.getLogger(__name__)
Source = ExperimentSpec | Path | str | None
_OPTIONS = {"concurrency", "max_cost", "max_tokens"}


def replay(
    case: str,
    *,
    turn: int | None = None,
    repeat: int = 1,
    agent: Any = None,
    model: Any = None,
    resend: bool = False,
    run: str = "latest",
    store: Path | str = DEFAULT_STORE,
    experiment: Source = None,
    **options: Any,
) -> "Results":
    """Forks a stored conversation at a turn and goes on with today's agent, as a new run.

    Pass the `experiment` if it was built in Python. It takes `run`'s `concurrency`, `max_cost` and `max_tokens`.
    """
    recording = Recording(case, Path(store), run, experiment, {"agent": agent, "model": model})
    execute(launch := recording.launch(turn, repeat, resend, **options))
    return load(store, launch.run.run_id)


def save_regression(
    case: str, path: Path | str, *, run: str = "latest", store: Path | str = DEFAULT_STORE, experiment: Source = None
) -> Scenario:
    """Writes a stored conversation to a new YAML file, as a scripted scenario that needs no user model."""
    return Recording(case, Path(store), run, experiment, {}).save(Path(path))


class Recording:
    """A stored conversation, with its experiment as that is today."""

    def __init__(self, case: str, store: Path, run: str, experiment: Source, overrides: dict[str, Any]) -> None:
        self._store, run = store, past_replays(store, run)
        with querying(store) as db:
            (self.run,) = read_runs(db, find_run(db, run))
            query = "SELECT case_id, execution_id FROM conversations WHERE run_id = ?"
            executions = dict(db.execute(query, [self.run.run_id]).fetchall())
            chosen = executions[pick_case(store, self.run.run_id, case, list(executions))]
            (self.conversation,) = read_executions(db, self.run.run_id, [chosen])
        self._experiment = experiment_of(self.run, experiment, overrides)
        if self._experiment.redact:
            log.warning("The stored messages are redacted, so the agent may not get the words that it got then.")

    def launch(
        self, turn: int | None, repeat: int, resend: bool, watcher: Watcher | None = None, **options: Any
    ) -> Launch:
        if repeat < 1:
            raise InputError(f"`repeat` must be at least 1, not {repeat}")
        if unfit := options.keys() - _OPTIONS:
            raise InputError(f"a replay takes no `{min(unfit)}`")
        stored = self.conversation
        experiment = narrowed(stored, self._experiment, repeat)
        fork = fork_of(stored, turn, resend=resend or keeps_state(experiment))
        return _Replay(experiment, self._store, run_options(options), watcher, self, fork)

    def save(self, path: Path) -> Scenario:
        stored = self.conversation
        scenario = regression_of(stored, self._experiment)
        origin = f"Case {stored.case_id} of run {stored.run_id}: {stored.persona} x {stored.scenario}"
        write_entries(path, [scenario], f"{origin}, verdict {stored.verdict}.")
        return scenario


class _Replay(Launch):
    """A run of one cell, whose cases all start from the fork."""

    def __init__(
        self,
        experiment: ExperimentSpec,
        store: Path,
        options: RunOptions,
        watcher: Watcher | None,
        recording: Recording,
        fork: Fork,
    ) -> None:
        self._source, self._stored, self._fork = recording.run, recording.conversation, fork
        super().__init__(experiment, store, options, watcher)

    def _new_run(self) -> Run:
        run, source, stored = super()._new_run(), self._source, self._stored
        before, now = (_setting(each.resolved, stored.scenario) for each in (source, run))
        turn, changed = len(self._fork.said), list(changes(before, now))
        run.details.replay = {"run_id": source.run_id, "case_id": stored.case_id, "turn": turn, "changes": changed}
        run.details.briefs = {k: v for k, v in source.details.briefs.items() if k == stored.scenario}
        run.details.overrides = source.details.overrides
        return replace(run, kind="replay")

    def _cases(self, cells: Sequence[Cell], attempts: Sequence[int]) -> list[Case]:
        cell = replace(cells[0], base_persona=self._stored.base_persona)
        return [Case(cell, variations_of(cell) - 1, attempt, fork=self._fork) for attempt in attempts]


def _setting(resolved: dict[str, Any], scenario: str) -> dict[str, Any]:
    """What could change the verdict of one scenario, besides an edit to the agent's code."""
    own = [s | {"personas": None, "variations": None} for s in resolved.get("scenarios", []) if s["name"] == scenario]
    return {key: resolved.get(key) for key in ("agent", "model", "user", "judge", "criteria")} | {"scenarios": own}
