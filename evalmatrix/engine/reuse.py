"""`run --reuse`: taking from an earlier run the conversations that nothing since could have changed.

What is reused is decided by what was edited, never by how a conversation went.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from evalmatrix.engine.case_runner import Sink
from evalmatrix.engine.provenance import agent_state, changed_keys, edited_settings, keys_read, reading_state
from evalmatrix.engine.rejudge import goal_result, judge_finished
from evalmatrix.engine.resume import is_played_again
from evalmatrix.engine.scheduler import Job
from evalmatrix.engine.setup import Setup
from evalmatrix.engine.stored import stored_scenarios
from evalmatrix.errors import InputError
from evalmatrix.records import Conversation, Run, cost_of, new_id
from evalmatrix.spec.changes import Change, changes, check_name, edited
from evalmatrix.spec.criterion import GOAL
from evalmatrix.spec.experiment import SOLE_AGENT
from evalmatrix.spec.matrix import Case
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.score import stored_scores

if TYPE_CHECKING:
    from evalmatrix.results.snapshot import Snapshot

Action = Literal["carried", "rejudged", "played"]
Play = Callable[[Case], Coroutine[Any, Any, None]]

_ALL = "*"
# Keys that choose or label cases, and change none. Any key that is not listed here or below has its cases played.
_HARMLESS = ("name", "repeat", "variations", "sweep", "tags", "personas", "model")
_OF_JUDGING = ("judge", "ground_truth", "tools", "control")


@dataclass
class _Edits:
    """By what they touch. `_ALL` stands for every name."""

    agents: set[str]
    personas: set[str]
    scenarios: set[str]
    criteria: dict[str, set[str]]  # by scenario, the ids that must be decided again
    user: bool = False


class Reuse:
    def __init__(self, setup: Setup, earlier: "Snapshot") -> None:
        old, new = earlier.run, setup.run
        if old.kind != "run" or old.run_id == new.run_id:
            raise InputError(f"run {old.run_id} cannot be reused: name an earlier run of the matrix")
        self._setup, self._earlier = setup, earlier
        setup.reads.include(old.details.files)  # the conversations that are taken over rest on them
        new.details.files, new.details.reused = setup.reads.current(), old.run_id
        self._edits = _edits(old, new)
        self.notes = list(self._doubt_agents(old, new))
        self._doubt_checks(old, new)
        self._briefs = old.details.briefs, new.details.briefs
        outcomes = earlier.outcomes
        # A shard is often run again because it failed, so its later run is no fair sample.
        self._stored = set(outcomes["case_id"]).difference(*(run.outcomes["case_id"] for run in earlier.replaced))
        unknown = earlier.records(outcomes["case_id"][outcomes["verdict"] == "unknown"])
        self._unjudged: set[str] = set()
        for conversation in unknown:  # as a resumed run would treat them
            if is_played_again(conversation, retry_agent_errors=False):
                self._stored.discard(conversation.case_id)
            elif conversation.fault == "judge" and conversation.ending != "cut":
                self._unjudged.add(conversation.case_id)

    def action(self, case: Case) -> Action:
        """A case that is judged again is then played after all if it stopped too early for today's criteria."""
        edits, cell = self._edits, case.cell
        named = ((cell.agent, edits.agents), (cell.base_persona, edits.personas), (cell.scenario.name, edits.scenarios))
        was, now = (briefs.get(cell.scenario.name, [])[case.variation : case.variation + 1] for briefs in self._briefs)
        if (
            case.id not in self._stored
            or any(name in names or _ALL in names for name, names in named)
            or (edits.user and not cell.scenario.script)
            or (case.variation and was != now)
        ):
            return "played"
        return "rejudged" if self._outdated(cell.scenario) or case.id in self._unjudged else "carried"

    def jobs(self, cases: Sequence[Case], play: Play, record: Sink) -> Iterator[Job]:
        kept = {case.id: case for case in cases if self.action(case) != "played"}
        for stored in self._earlier.records(kept):
            yield partial(self._take_over, kept[stored.case_id], stored, play, record)
        yield from (partial(play, case) for case in cases if case.id not in kept)

    async def _take_over(self, case: Case, stored: Conversation, play: Play, record: Sink) -> None:
        scenario, run_id, action = case.cell.scenario, self._setup.run.run_id, self.action(case)
        if stored.traits != case.cell.persona.levels:  # a sampled persona's name does not tell its levels
            return await play(case)
        origin = stored.reused_from or stored.execution_id
        stored = replace(stored, reused_from=origin, tags=scenario.tags, control=scenario.control, cost=0.0, calls=[])
        if action == "carried":
            return record(replace(stored, run_id=run_id, execution_id=new_id(), reused="carried"))
        outdated, judged = self._outdated(scenario), list[Conversation]()
        carried = [
            result
            for result in (*stored.criteria, goal_result(stored))
            if result.criterion_id not in outdated
            and (_ALL not in outdated or _is_python(result.criterion_id, scenario))
        ]
        kept = self._kept_scores(scenario)
        auditors, stored = self._setup.participants.auditors, replace(stored, reused="rejudged")
        try:
            await judge_finished(stored, scenario, auditors, judged.append, run_id, carried, kept_scores=kept)
        finally:
            for conversation in judged:
                if _stopped_too_early(conversation, scenario, kept | {result.criterion_id for result in carried}):
                    conversation.discarded = "it stopped too early for today's criteria"
                conversation.cost = cost_of(conversation.calls)
                record(conversation)
        if judged[0].discarded:
            await play(case)
        return None

    def without_kept_scores(self, case: Case) -> Case:
        """The case as an estimate should price it, if it is judged again."""
        scenario, kept = case.cell.scenario, self._kept_scores(case.cell.scenario)
        scores = {name: score for name, score in scenario.scores.items() if name not in kept}
        return replace(case, cell=replace(case.cell, scenario=scenario.model_copy(update={"scores": scores})))

    def _kept_scores(self, scenario: Scenario) -> set[str]:
        outdated = self._outdated(scenario)
        return {
            n for n, score in scenario.scores.items() if n not in outdated and (_ALL not in outdated or score.python)
        }

    def _outdated(self, scenario: Scenario) -> set[str]:
        shared = self._edits.criteria.get(_ALL, set())
        return shared | self._edits.criteria.get(scenario.name, set())

    def _doubt_agents(self, old: Run, new: Run) -> Iterator[str]:
        """Adds the agents that may have changed in ways that the experiment does not show, and says why."""
        for name, declared in self._setup.experiment.named_agents.items():
            if hasattr(declared, "url") and not declared.version:
                self._edits.agents.add(name)
                yield f"{name} is a service that states no `version`, so none of its conversations is reused"
            elif name not in old.details.agents:
                self._edits.agents.add(name)
                yield f"run {old.run_id} does not record all that {name} used, so none of its conversations is reused"
        files = [name for name in edited(old.details.files, new.details.files) if not self._only_checks_use(name)]
        if files:
            self._edits.agents.add(_ALL)
            yield f"{files[0]} was edited, so no conversation is reused"

    def _doubt_checks(self, old: Run, new: Run) -> None:
        """Adds the Python checks that read a changed key of their scenario, or whose file was edited."""
        files = [name for name in edited(old.details.files, new.details.files) if name.endswith(".py")]
        modules = tuple(f"{name.removesuffix('.py').replace('/', '.')}:" for name in files)
        before, now = stored_scenarios(old.resolved), stored_scenarios(new.resolved)
        folder = self._setup.experiment.folder
        state = agent_state(old, folder)
        for name, scenario in self._setup.scenarios.items():
            outdated = self._edits.criteria[name]
            outdated |= {id_ for id_, check in scenario.functions.items() if str(check.python).startswith(modules)}
            read = keys_read(scenario, folder) if name in before else {}
            outdated |= {id_ for id_, keys in read.items() if changed_keys(before[name], now[name], keys)}
            if (due := self._outdated(scenario) & scenario.functions.keys()) and due & reading_state(
                scenario, folder, state
            ):
                self._edits.scenarios.add(name)

    def _only_checks_use(self, file: str) -> bool:
        """Whether it is a module that checks are named in, and that no other code mentions."""
        experiment, module = self._setup.experiment, file.removesuffix(".py").replace("/", ".")
        checks = (check.python for scenario in self._setup.scenarios.values() for check in scenario.functions.values())
        if not any(isinstance(name, str) and name.startswith(f"{module}:") for name in checks):
            return False
        roles = [self._setup.run.resolved.get(key) for key in ("agent", "agents", "model", "user", "redact")]
        others = (experiment.folder / name for name in self._setup.run.details.files if name != file)
        texts = (path.read_text(errors="replace") for path in others if path.suffix == ".py" and path.is_file())
        stem = re.escape(module.rpartition(".")[2])
        imported = re.compile(rf"import.*\b{stem}\b|\b{stem}\b.* import")
        return not re.search(rf"\b{stem}:", repr(roles)) and not any(map(imported.search, texts))


def _edits(old: Run, new: Run) -> _Edits:
    agents = {*edited(old.details.code, new.details.code), *edited(old.details.agents, new.details.agents)}
    agents.update(edited_settings(old.details, new.details))
    edits = _Edits(agents, set(), set(), defaultdict(set))
    for change in changes(_with_roles(old.resolved), _with_roles(new.resolved), addresses=True):
        _sort(change, edits)
    code = set(edited(old.details.functions, new.details.functions))
    edits.user |= "the user" in code
    if "the judge" in code:
        edits.criteria[_ALL].add(_ALL)
    for scenario in new.resolved["scenarios"] if code else ():
        ids = (GOAL, *(criterion["id"] for criterion in (*scenario["criteria"], *new.resolved["criteria"])))
        ids += tuple(stored_scores(new.resolved, scenario))
        edits.criteria[scenario["name"]] |= {id_ for id_ in ids if check_name(scenario["name"], id_) in code}
    return edits


def _with_roles(resolved: dict[str, Any]) -> dict[str, Any]:
    return resolved | {role: resolved.get(role) or resolved.get("model") for role in ("user", "judge")}


def _sort(change: Change, edits: _Edits) -> None:
    scenario, path = (change.path[1], change.path[2:]) if change.path[0] == "scenarios" else (_ALL, change.path)
    match path:
        case ("scores", name, "min"):  # the score stands, and only the verdict is drawn again
            edits.criteria[scenario].add(f"{name} min")
        case ("criteria" | "scores", id_, *_):
            edits.criteria[scenario].add(id_)
        case ("criteria" | "scores",):  # one side has none
            edits.criteria[scenario].update(change.before or change.after)
        case ("goal_check", *_):
            edits.criteria[scenario].add(GOAL)
        case ("personas", name, *_) if scenario == _ALL:
            edits.personas.add(name)
        case ("agent", *_):
            edits.agents.add(SOLE_AGENT)
        case ("agents", name, *_):
            edits.agents.add(name)
        case ("user" | "traits" | "habits", *_):
            edits.user = True
        case (key, *_) if key in _OF_JUDGING:
            edits.criteria[scenario].add(_ALL)
        case (key, *_) if key in _HARMLESS:
            pass
        case _:
            edits.scenarios.add(scenario)


def _is_python(id_: str, scenario: Scenario) -> bool:
    """A Python check may need the live agent, so it stands as long as it is itself unchanged."""
    check = scenario.goal_check if id_ == GOAL else next((c.check for c in scenario.criteria if c.id == id_), None)
    return bool(check and check.python)


def _stopped_too_early(conversation: Conversation, scenario: Scenario, carried: set[str]) -> bool:
    """Under today's criteria it would have gone on, or a check needs the agent or the text that was redacted."""
    c = conversation
    if c.discarded or c.ending == "cut":
        return False
    functions = (name for name, score in scenario.scores.items() if score.python and name not in carried)
    if any((c.scores or {}).get(name) is None for name in functions):
        return True
    critical = {result.status for result in c.criteria if result.severity == "critical"}
    if c.ending == "violation" and "unknown" in critical and "broken" not in critical:
        return True
    deciding = [result for result in c.criteria if result.severity != "minor"]
    fresh = [r for r in deciding if r.criterion_id not in carried and r.criterion_id not in scenario.scores]
    if c.ending == "goal":
        waiting = [r for r in fresh if r.type == "must_hold" or (r.type == "must_happen" and r.status != "met")]
        failed_anyway = any(r.status == "broken" and r not in waiting for r in deciding)
        if (waiting or c.goal_achieved is False) and not failed_anyway:
            return True
    undecided_check = any(r.decided_by == "check" and r.status == "unknown" for r in fresh)
    return c.verdict == "unknown" and (c.ending == "violation" or undecided_check)
