"""`explore`: a run that chooses its users as it goes, to find those who break the agent."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

from evalmatrix.assist.variations import Variations
from evalmatrix.engine.drive import Outcomes, Watcher, drive_and_load
from evalmatrix.engine.live import LiveSource
from evalmatrix.engine.options import checked, checked_for_run
from evalmatrix.engine.setup import Setup
from evalmatrix.errors import InputError
from evalmatrix.files.experiment import load_experiment
from evalmatrix.files.locations import Locations
from evalmatrix.files.mistakes import validated
from evalmatrix.files.yaml_text import check_free, write_entries
from evalmatrix.options import ExploreOptions, RunOptions, with_keywords
from evalmatrix.records import Conversation, Run, SearchPlan
from evalmatrix.results.searched import Ending, Searched, failures_of, persona_name
from evalmatrix.secrets import scrub
from evalmatrix.spec.dimensions import Dimension, dimensions_of, persona_at
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.matrix import Case, Cell
from evalmatrix.spec.persona import Persona
from evalmatrix.spec.sweep import SETTINGS
from evalmatrix.stats.search import Search
from evalmatrix.store.reader import DEFAULT_STORE, querying
from evalmatrix.store.rebuild import read_executions, read_outcomes
from evalmatrix.usercode.host import host_restored

if TYPE_CHECKING:
    from evalmatrix.render.results import Results

MIN_BUDGET, MAX_BUDGET, DEFAULT_BUDGET = 40, 10_000, 300


@host_restored()
@with_keywords
def explore(
    experiment: ExperimentSpec | Path | str,
    *,
    budget: int | None = None,
    seed: int | None = None,
    sweep: Mapping[str, Any] | None = None,
    out: Path | str | None = None,
    store: Path | str = DEFAULT_STORE,
    watcher: Watcher | None = None,
    **options: Unpack[ExploreOptions],
) -> "Results":
    """Searches traits, habits and scenarios for where the agent fails, and confirms each find on fresh conversations.

    The findings are in the results' `exploration`. `budget` is the number of conversations, 300 by default.
    `sweep` narrows the search to some traits, as in `{"patience": "0:0.5", "typos": ["on", "off"]}`.
    The personas that broke the agent are written to `out`, by default a new file beside the store.
    """
    for name, value, least, most in (("budget", budget, MIN_BUDGET, MAX_BUDGET), ("seed", seed, 0, 2**63 - 1)):
        if value is not None and (type(value) is not int or not least <= value <= most):
            raise InputError(f"`{name}` must be a whole number from {least} to {most:,}, not {value!r}")
    if out:
        check_free(Path(out))
    run_options = checked_for_run(cast(RunOptions, checked(ExploreOptions, options)))
    loaded = experiment if isinstance(experiment, ExperimentSpec) else load_experiment(experiment)
    narrowed = _narrowed(loaded, sweep)
    setup = Setup(_played_once(loaded), Path(store), run_options, kind="explore")
    explorer = _Explorer(setup, _plan(setup, narrowed, budget, seed), dimensions_of(loaded), watcher)
    results = drive_and_load(LiveSource(setup, explorer.rounds, Variations(setup)), explorer)
    explorer.write_personas(results, Path(out) if out else personas_file(results))
    return results


def personas_file(results: "Results") -> Path:
    """Where the breaking personas go unless a file is named."""
    return results.store.with_name(f"breaking-personas-{results.run_id[:8]}.yaml")


def _to_keep(persona: Persona, run_id: str) -> Persona:
    """Without secrets, and with a name of its own: every search numbers its users from 1."""
    texts = {key: scrub(value) for key, value in persona if isinstance(value, str)}
    return persona.model_copy(update=texts | {"name": f"{persona.name}-{run_id[:4]}"})


def _narrowed(experiment: ExperimentSpec, sweep: Mapping[str, Any] | None) -> list[Dimension]:
    """The dimensions that were asked for, if any. A file's own sweep is the grid of `run`, and narrows nothing."""
    if sweep is None and (experiment.source is None or "sweep" in experiment.overrides):
        sweep = experiment.sweep
    if not (axes := {name: axis for name, axis in (sweep or {}).items() if name not in SETTINGS}):
        return []
    keys = dict(experiment) | {"sweep": axes | {"sample": 1}}  # in a sample, a range needs no step
    return list(dimensions_of(validated(ExperimentSpec.model_validate, keys, Locations()), swept=True).values())


def _played_once(experiment: ExperimentSpec) -> ExperimentSpec:
    """Each user that the search chooses plays one scenario once, in its written wording."""
    once = {"variations": 1, "min_pass_rate": None}
    scenarios = [scenario.model_copy(update=once) for scenario in experiment.scenarios]
    return experiment.model_copy(update=once | {"scenarios": scenarios, "sweep": {}, "repeat": 1})


def _plan(setup: Setup, narrowed: list[Dimension], budget: int | None, seed: int | None) -> SearchPlan:
    """A new plan, or the stored one. What is left out of a resumed run's options is as it was."""
    if stored := setup.run.details.explore:
        asked = {"budget": budget, "seed": seed, "sweep": narrowed or None}
        was = {**stored, "sweep": Searched.from_dict(stored["searched"]).dimensions}
        if changed := [name for name, value in asked.items() if value not in (None, was[name])]:
            raise InputError(
                f"cannot resume explore {setup.run.run_id} with another {changed[0]}: "
                "leave it out, or start a new search"
            )
        return stored
    cells = [(cell.scenario.name, cell.base_persona, cell.agent) for cell in setup.cells if not cell.scenario.script]
    if not cells:
        raise InputError("every scenario has a script, and a script ignores traits: there are no users to explore")
    has_model = setup.participants.user_client is not None
    everything = [each for each in dimensions_of(setup.experiment).values() if has_model or each.kind != "habit"]
    searched = Searched(cells, narrowed or everything)
    if not searched.space.varied:
        raise InputError("there is nothing to explore: give the sweep a range, or two or more levels")
    plan = setup.run.details.explore = SearchPlan(
        budget=budget or DEFAULT_BUDGET,
        seed=seed or 0,
        searched=searched.to_dict(),
        scripted=[name for name, scenario in setup.scenarios.items() if scenario.script],
        points=[],
        leads=[],
    )
    return plan


class _Explorer:
    """Turns the search's points into cases. It watches the run, since it needs the criteria that each case broke."""

    def __init__(
        self, setup: Setup, plan: SearchPlan, dimensions: Mapping[str, Dimension], watcher: Watcher | None
    ) -> None:
        self._setup, self._plan, self._dimensions, self._watcher = setup, plan, dimensions, watcher
        self._searched = Searched.from_dict(plan["searched"])
        self._bases = {persona.name: persona for persona in setup.experiment.personas}
        self._cases: list[Case] = []
        self._endings: dict[str, Ending] = {}
        self._is_announced = False

    def rounds(self, outcomes: Outcomes) -> Iterator[list[Case]]:
        plan = self._plan
        if plan["points"]:
            # The stored points are played as they are: a case that is played again may end otherwise than it did.
            self._recall()
            yield self._add(plan["points"])
        search = Search(self._searched.space, plan["budget"], plan["seed"], plan["points"])
        while not plan["leads"]:
            if outcomes and all(verdict == "unknown" for _, verdict in outcomes):
                return  # something is broken, and more conversations would show nothing
            batch = search.next_batch(failures_of([self._endings.get(case.id) for case in self._cases])).tolist()
            plan["points"] += batch
            plan["leads"] = [asdict(lead) | {"region": lead.region.astype(int).tolist()} for lead in search.leads]
            if not batch:
                return
            yield self._add(batch)

    def _add(self, points: Sequence[Sequence[int]]) -> list[Case]:
        start = len(self._cases)
        for index, point in enumerate(points, start):
            levels = self._searched.levels(point)
            scenario, base, agent = (str(levels.pop(name)) for name in ("scenario", "base_persona", "agent"))
            persona = persona_at(self._bases[base], levels, self._dimensions, persona_name(index))
            self._cases.append(Case(Cell(agent, persona, base, self._setup.scenarios[scenario])))
        return self._cases[start:]

    def _recall(self) -> None:
        run_id = self._setup.run.run_id
        with querying(self._setup.store) as db:
            executions = [outcome.execution_id for outcome in read_outcomes(db, run_id)]
            for conversation in read_executions(db, run_id, executions):
                self._note(conversation)

    def _note(self, conversation: Conversation) -> None:
        self._endings[conversation.case_id] = Ending(
            conversation.verdict, conversation.fault, conversation.rules_broken
        )

    def started(self, run: Run) -> None:
        if self._watcher:
            self._watcher.started(run)

    def planned(self, count: int) -> None:
        """Progress is shown against the whole budget, so the first batch announces the later ones too."""
        if self._watcher and not self._is_announced:
            self._watcher.planned(count + self._plan["budget"] - len(self._cases))
        self._is_announced = True

    def recorded(self, conversation: Conversation) -> None:
        if not conversation.discarded:
            self._note(conversation)
        if self._watcher:
            self._watcher.recorded(conversation)

    def write_personas(self, results: "Results", path: Path) -> None:
        """Those of each finding's examples. A run that is resumed once it has ended finds its file written."""
        examples = results.exploration.examples
        if examples and not path.exists():
            personas = [_to_keep(case.cell.persona, results.run_id) for case in self._cases if case.id in examples]
            write_entries(
                path, personas, f"Users who broke the agent in run {results.run_id}. List it under `personas`."
            )
