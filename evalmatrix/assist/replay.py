"""`replay` and `save_regression`: a stored conversation, played on with today's agent or kept as a test."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

from evalmatrix.assist.fork import fork_of, keeps_state, narrowed, regression_of, regression_of_recorded
from evalmatrix.assist.variations import Variations
from evalmatrix.engine.drive import Watcher, drive_and_load
from evalmatrix.engine.live import LiveSource
from evalmatrix.engine.options import checked
from evalmatrix.engine.setup import Setup
from evalmatrix.engine.stored import experiment_of, stored_scenarios
from evalmatrix.errors import InputError
from evalmatrix.files.yaml_text import write_entries
from evalmatrix.options import LimitOptions, RunOptions, with_keywords
from evalmatrix.records import RECORDED, Conversation, Run
from evalmatrix.spec.changes import changes
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.matrix import Case, variations_of
from evalmatrix.spec.scenario import Scenario
from evalmatrix.store.reader import DEFAULT_STORE, find_run, past_replays, pick_case, querying
from evalmatrix.store.rebuild import read_executions, read_outcomes, read_runs
from evalmatrix.usercode.host import host_restored

if TYPE_CHECKING:
    from evalmatrix.render.results import Results

log = logging.getLogger(__name__)


@host_restored()
@with_keywords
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
    experiment: ExperimentSpec | Path | str | None = None,
    watcher: Watcher | None = None,
    **options: Unpack[LimitOptions],
) -> "Results":
    """Forks a stored conversation at a turn and goes on with today's agent, as a new run.

    Pass the `experiment` if it was built in Python.
    """
    if repeat < 1:
        raise InputError(f"`repeat` must be at least 1, not {repeat}")
    limits = cast(RunOptions, checked(LimitOptions, options))
    origin, stored = _stored_case(case, Path(store), run)
    if stored.persona == RECORDED:
        raise InputError("this conversation is from a log: write it as a scenario with --save alone, and run that")
    today = _experiment_today(origin, experiment, {"agent": agent, "model": model})
    one_cell = narrowed(stored, today, repeat)
    fork = fork_of(stored, turn, resend=resend or keeps_state(one_cell))

    setup = Setup(one_cell, Path(store), limits)
    details, setup.run.kind = setup.run.details, "replay"
    changed = changes(*(_bearing_on(each.resolved, stored.scenario) for each in (origin, setup.run)))
    details.replay = {
        "run_id": origin.run_id,
        "case_id": stored.case_id,
        "turn": len(fork.said),
        "changes": list(map(str, changed)),
    }
    details.briefs = {name: briefs for name, briefs in origin.details.briefs.items() if name == stored.scenario}
    details.overrides = origin.details.overrides
    cell = replace(setup.cells[0], base_persona=stored.base_persona)
    cases = [Case(cell, variations_of(cell) - 1, attempt, fork=fork) for attempt in range(repeat)]
    return drive_and_load(LiveSource(setup, lambda outcomes: [cases], Variations(setup)), watcher)


@host_restored()
def save_regression(
    case: str,
    path: Path | str,
    *,
    run: str = "latest",
    store: Path | str = DEFAULT_STORE,
    experiment: ExperimentSpec | Path | str | None = None,
) -> Scenario:
    """Writes a stored conversation to a new YAML file, as a scripted scenario that needs no user model."""
    origin, stored = _stored_case(case, Path(store), run)
    scenario = (
        regression_of_recorded(stored, stored_scenarios(origin.resolved)[stored.scenario])
        if stored.persona == RECORDED
        else regression_of(stored, _experiment_today(origin, experiment, {}))
    )
    heading = f"Case {stored.case_id} of run {stored.run_id}: {stored.persona} x {stored.scenario}"
    write_entries(Path(path), [scenario], f"{heading}, verdict {stored.verdict}.")
    return scenario


def _stored_case(case: str, store: Path, run: str) -> tuple[Run, Conversation]:
    run = past_replays(store, run)
    with querying(store) as db:
        (origin,) = read_runs(db, find_run(db, run))
        executions = {outcome.case_id: outcome.execution_id for outcome in read_outcomes(db, origin.run_id)}
        chosen = executions[pick_case(store, origin.run_id, case, list(executions))]
        return origin, read_executions(db, origin.run_id, [chosen])[0]


def _experiment_today(run: Run, given: ExperimentSpec | Path | str | None, overrides: dict[str, Any]) -> ExperimentSpec:
    experiment = experiment_of(run, given, overrides)
    if experiment.redact:
        log.warning("The stored messages are redacted, so the agent may not get the words that it got then.")
    return experiment


def _bearing_on(resolved: dict[str, Any], scenario: str) -> dict[str, Any]:
    """The part of an experiment that bears on one scenario, less the keys that a replay sets itself."""
    own = [s | {"personas": None, "variations": None} for s in resolved.get("scenarios", []) if s["name"] == scenario]
    set_by_replay = ("agents", "personas", "sweep", "repeat", "variations", "redacted")
    return resolved | dict.fromkeys(set_by_replay) | {"scenarios": own}
