"""A stored run as the input of an audit: which of its results stand, and which are decided again."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from evalmatrix.engine.audit_input import (
    REWARD,
    AuditInput,
    Subject,
    as_stored,
    checked_tools,
    scenario_as_stored,
    undecidable,
)
from evalmatrix.engine.provenance import (
    CheckData,
    agent_state,
    changed_keys,
    importable_digests,
    key_digests,
    keys_read,
    reading_state,
)
from evalmatrix.engine.rejudge import goal_result
from evalmatrix.engine.selection import selected
from evalmatrix.engine.standards import Standards
from evalmatrix.engine.stored import (
    JudgeOptions,
    folder_of,
    stored_scenarios,
    with_stored_judge,
)
from evalmatrix.errors import InputError, suggest
from evalmatrix.judging.redaction import Redactor
from evalmatrix.options import AuditOptions
from evalmatrix.records import Conversation, PlannedCase, Run, RunDetails
from evalmatrix.secrets import MASK
from evalmatrix.spec.changes import check_name, edited, readers_of, with_edited_data
from evalmatrix.spec.criterion import GOAL, Criterion
from evalmatrix.spec.experiment import SOLE_AGENT
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.strict import name_of
from evalmatrix.store.analysis import AGENTS_THAT_CALL
from evalmatrix.text import as_text
from evalmatrix.usercode.imports import resolve
from evalmatrix.usercode.reads import STATE_SUFFIXES, file_digest
from evalmatrix.usercode.state import ignores_transcript

if TYPE_CHECKING:
    from evalmatrix.results.snapshot import Snapshot

# Not `shard`: an audit is no part of that run.
_INHERITED = ("briefs", "filters", "overrides", "until_decided", "tasks", "check_files")
_CHANGED = "{} has changed since the conversation was played: run it again"
_PLAYED_WITH = ("script", "first_message", "context", "setup")
_TOLD_TO_USER = ("goal", "conversation_strategy")
_NEEDS_STATE = "the check reads the agent's state, which is no longer what the conversation left: run it again"


@dataclass(frozen=True)
class _Plan:
    """What becomes of one scenario's results."""

    scenario: Scenario  # as it is now
    runnable: Scenario  # the same, but that a check which cannot be run says why
    standing: set[str]  # the ids whose results carry over
    added: set[str]  # the criteria that are new or changed
    ever_added: list[str]  # with those of the audits before

    @property
    def to_decide(self) -> Scenario:
        update: dict[str, Any] = {"goal": None, "goal_check": None} if GOAL in self.standing else {}
        update["criteria"] = [c for c in self.scenario.criteria if c.id not in self.standing]
        update["scores"] = {id_: score for id_, score in self.scenario.scores.items() if id_ not in self.standing}
        return self.scenario.model_copy(update=update)


def from_run(
    results: "Snapshot", standards: Standards | None, truth: str | None, options: JudgeOptions, choice: AuditOptions
) -> AuditInput:
    """Under new criteria the judged goal carries over. So does a check, unless it or its code has changed."""
    run = results.run
    _refuse_unsuitable(run, standards)
    resolved: dict[str, Any] = run.resolved | ({"ground_truth": truth} if truth else {})
    before = stored_scenarios(resolved)
    scenarios = [standards.applied_to(old) if standards else old for old in before.values()]
    planner = _Planner(run, scenarios, standards, options, has_new_truth=bool(truth))
    plans = {scenario.name: planner.plan(before[scenario.name], scenario) for scenario in scenarios}
    to_decide = [plan.to_decide for plan in plans.values()]
    cases = _chosen_cases(results, choice)
    if standards and (tools := [name for s in to_decide for check in s.checks for name in check.tool_names]):
        _refuse_unseen_calls(results, {case.agent for case in cases}, tools[0], standards)
    return AuditInput(
        name=run.experiment,
        options=with_stored_judge(options, run.resolved) if any(s.is_judged for s in to_decide) else options,
        resolved=_under(standards, resolved, plans, _listed_tools(run)) if standards else resolved,
        details=RunDetails(
            **{key: run.details[key] for key in _INHERITED},
            source=run.run_id,
            functions=planner.functions,
            check_data=planner.check_data,
            files=planner.files,
            added={name: plan.ever_added for name, plan in plans.items() if plan.ever_added},
        ),
        planned=cases,
        subjects=(planner.subject(c, plans[c.scenario]) for c in _conversations(results, cases)),
        scenario_of=lambda conversation: plans[conversation.scenario].runnable,
        to_decide=to_decide,
        folder=planner.folder,
    )


class _Planner:
    """`functions` and `check_data` start as the run's digests, and follow the checks that are run again."""

    def __init__(
        self,
        run: Run,
        scenarios: list[Scenario],
        standards: Standards | None,
        options: JudgeOptions,
        *,
        has_new_truth: bool,
    ) -> None:
        self._run, self._standards, self._judge, self._has_new_truth = run, standards, options.judge, has_new_truth
        self._named = {c.id for c in standards.criteria} if standards else set()
        self.folder = (standards and standards.folder) or folder_of(run.resolved)
        self.functions, self.check_data = dict(run.details.functions), dict(run.details.check_data)
        self._code_today = importable_digests(scenarios, self.folder)
        data_today = CheckData(scenarios, self.folder).file_digests()
        self._edited = {*edited(self.functions, self._code_today), *with_edited_data(self.check_data, data_today)}
        self.check_data |= {key: digest for key, digest in data_today.items() if key in self.check_data}
        opened = {name for names in run.details.check_files.values() for name in names} & run.details.files.keys()
        # Away from the experiment's folder none of them is there, which is no edit.
        self.files = {
            name: file_digest(file) if (file := self.folder / name).exists() or "*" in name else run.details.files[name]
            for name in sorted(opened)
        }
        self._readers = readers_of(edited(run.details.files, self.files), run.details.check_files)
        self._was_played = bool(run.resolved.get("agent") or run.resolved.get("agents"))  # unlike a log
        self._state = agent_state(run, self.folder)

    def plan(self, old: Scenario, scenario: Scenario) -> _Plan:
        self._import_named_checks(scenario)
        written = self._standards.as_written(scenario) if self._standards else scenario
        read = keys_read(scenario, self.folder)
        standing = self._standing(old, scenario, self._outdated(old, written, read))
        # A conversation says nothing about a `setup` that it was not played with.
        unplayed = {id_: changed_keys(scenario, written, keys) for id_, keys in read.items() if id_ not in standing}
        for id_, keys in unplayed.items():
            self.check_data |= key_digests(scenario, id_, sorted(read[id_] - keys - {"ground_truth"}))
        added = _added(old, scenario)
        if retold := self._retold(old, written):
            shared = {c.id for c in self._standards.shared} if self._standards else set()
            unplayed |= dict.fromkeys(added - shared, retold)
        ever_added = sorted({*added, *self._run.details.added.get(old.name, ())})
        why = {id_: _CHANGED.format(f"the scenario's `{min(keys)}`") for id_, keys in unplayed.items() if keys}
        why |= dict.fromkeys(self._reading_new_state(scenario), _CHANGED.format("a file that the check reads"))
        if self._was_played and scenario.functions.keys() - standing:
            why |= dict.fromkeys(reading_state(scenario, self.folder, self._state) - standing, _NEEDS_STATE)
        return _Plan(scenario, undecidable(scenario, why), standing, added, ever_added)

    def subject(self, stored: Conversation, plan: _Plan) -> Subject:
        carried = [r for r in (*stored.criteria, goal_result(stored)) if r.criterion_id in plan.standing]
        if self._standards:
            unchanged = {c.id for c in plan.scenario.criteria if not c.check} - plan.added
            carried += [r for r in stored.criteria if r.overridden_from and r.criterion_id in unchanged]
        if stored.redacted is None:  # format 1 did not record it
            masked = any(MASK in as_text(message.to_chat()) for message in stored.messages)
            stored.redacted = masked or bool(self._run.resolved.get("redact"))
        return Subject(stored, plan.runnable, carried, plan.standing, plan.ever_added)

    def _reading_new_state(self, scenario: Scenario) -> list[str]:
        """To a check of the end state, a changed database or JSON file is the state of today, and not its own data."""
        files = [name for name in edited(self._run.details.files, self.files) if name.endswith(STATE_SUFFIXES)]
        readers = readers_of(files, self._run.details.check_files)
        statements = {criterion.id for criterion in scenario.criteria if criterion.type == "must_hold"}
        return [
            id_
            for id_, check in scenario.functions.items()
            if name_of(check.python) in readers
            and (id_ in statements or ignores_transcript(resolve(check.python, self.folder, "check")))
        ]

    def _retold(self, old: Scenario, written: Scenario) -> set[str]:
        """The keys by which it is now another story, for which its new criteria were written."""
        if self._run.resolved.get("redact") or not self._was_played:
            return set()
        if not (keys := changed_keys(old, written, _PLAYED_WITH if old.script else _PLAYED_WITH + _TOLD_TO_USER)):
            return set()
        given = written.model_dump(mode="json", fallback=name_of, warnings=False)
        (masked,) = Redactor().experiment({"scenarios": [given]})["scenarios"]  # as it would be stored
        return changed_keys(old, written.model_copy(update={key: masked[key] for key in keys}), keys)

    def _import_named_checks(self, scenario: Scenario) -> None:
        """One that is named again must not stand unread."""
        named = self._standards.criteria if self._standards else []
        for check in (c.check for c in scenario.criteria if c.check and c.check.python and c in named):
            resolve(check.python, self.folder, f"scenario {scenario.name!r}")

    def _outdated(self, old: Scenario, written: Scenario, read: dict[str, set[str]]) -> set[str]:
        """The ids of the Python checks and scores whose code or data has changed."""
        outdated = set()
        for id_, keys in read.items():
            name = check_name(old.name, id_)
            # The stored value may differ only by masking, which the digest of the true one shows.
            differing = key_digests(written, id_, changed_keys(old, written, keys))
            has_new_keys = not differing.items() <= self.check_data.items()
            # Without a digest of the code as it was, only a check that is named again is run again.
            is_edited = name in self._edited or name_of(written.functions[id_].python) in self._readers
            if has_new_keys or is_edited or (name not in self.functions and id_ in self._named):
                outdated.add(id_)
                self.functions[name] = self._code_today[name]
        return outdated

    def _standing(self, old: Scenario, scenario: Scenario, outdated: set[str]) -> set[str]:
        before = _exact(old)
        ids = {id_ for id_, check in _exact(scenario).items() if check == before.get(id_)}
        keeps_rubrics = self._judge is None and not self._has_new_truth
        ids |= {
            id_
            for id_, score in scenario.scores.items()
            if score.is_given_like(old.scores.get(id_)) and (score.python or keeps_rubrics)
        }
        return (ids - outdated) | ({GOAL} if self._keeps_judged_goal(old, scenario) else set())

    def _keeps_judged_goal(self, old: Scenario, scenario: Scenario) -> bool:
        judge = self._run.resolved.get("judge") or self._run.resolved.get("model")
        has_new_judge = self._judge and self._judge.name != (judge["name"] if isinstance(judge, dict) else judge)
        has_new_basis = self._has_new_truth or (old.goal, old.ground_truth) != (scenario.goal, scenario.ground_truth)
        return bool(self._standards) and not (has_new_judge or has_new_basis or old.goal_check or scenario.goal_check)


def _added(old: Scenario, scenario: Scenario) -> set[str]:
    was = {c.id: as_stored([c]) for c in old.criteria}
    has_new_goal = (old.goal, _exact(old).get(GOAL)) != (scenario.goal, _exact(scenario).get(GOAL))
    return {c.id for c in scenario.criteria if was.get(c.id) != as_stored([c])} | ({GOAL} if has_new_goal else set())


def _under(
    standards: Standards, resolved: dict[str, Any], plans: dict[str, _Plan], tools: list[str] | None
) -> dict[str, Any]:
    """The run's experiment as the audit stores it."""
    truth = standards.ground_truth or resolved.get("ground_truth")
    if truth and not all((plan.scenario.ground_truth or "").startswith(truth) for plan in plans.values()):
        truth = None  # it is no longer shared
    written = [scenario_as_stored(s, plans[s["name"]].scenario, standards.shared, truth) for s in resolved["scenarios"]]
    for each in (each for each in written if each["name"] in standards.own):
        each["min_pass_rate"] = standards.own[each["name"]].min_pass_rate
    held: dict[str, Any] = {
        "scenarios": written,
        "criteria": as_stored(standards.shared),
        "scores": {},
        "ground_truth": truth,
    }
    if standards.experiment:
        held["min_pass_rate"] = standards.experiment.min_pass_rate
    return resolved | held | {"tools": tools or checked_tools(standards.criteria)}


def _chosen_cases(results: "Snapshot", choice: AuditOptions) -> list[PlannedCase]:
    cases = results.coverage[[item.name for item in fields(PlannedCase)]].to_dict("records")
    stated = results.fields_by_case if choice.get("filters") else {}
    names = ("agent", "persona", "scenario", "attempt")
    chosen = selected(cases, lambda c: stated.get(c["case_id"], {}) | {name: c[name] for name in names}, choice)
    return [PlannedCase(**{str(key): value for key, value in case.items()}) for case in chosen]


def _conversations(results: "Snapshot", cases: list[PlannedCase]) -> Iterator[Conversation]:
    """Running a shard again undoes no failure, so a case that failed in its earlier run is audited as it was then."""
    left = {case.case_id for case in cases}
    for earlier in results.replaced:
        failed = left & set(earlier.outcomes.query("verdict == 'fail'")["case_id"])
        left -= failed
        yield from earlier.records(failed)
    yield from results.records(case.case_id for case in cases if case.case_id in left)


def _exact(scenario: Scenario) -> dict[str, Any]:
    """By id, what is decided without a judge."""
    found = {c.id: as_stored([c]) for c in scenario.criteria if c.check or c.id == REWARD.id}
    return found | ({GOAL: as_stored([scenario.goal_check])} if scenario.goal_check else {})


def _listed_tools(run: Run) -> list[str] | None:
    """An audit's `tools` may be only those that its criteria named."""
    return run.resolved.get("tools") if run.kind != "audit" else None


def _refuse_unsuitable(run: Run, standards: Standards | None) -> None:
    if run.kind == "explore":
        raise InputError(
            f"run {run.run_id} is a search, which plays most where the agent fails, so an audit of it would give a "
            "false pass rate. Audit a run of `evalmatrix run`"
        )
    if standards and (tools := _listed_tools(run)):
        _refuse_unlisted(standards.criteria, tools)
    if standards and standards.experiment:
        _refuse_renamed(stored_scenarios(run.resolved), standards)


def _refuse_unseen_calls(results: "Snapshot", agents: set[str], tool: str, standards: Standards) -> None:
    """As a run refuses it: a tool check says nothing of an agent that does not report its calls."""
    run, listed = results.run, results.run.resolved.get("tools")
    has_tools = bool(listed) if run.kind == "audit" else listed is not None
    has_tools |= bool(standards.experiment and standards.experiment.tools)
    played = run.resolved.get("agents") or {SOLE_AGENT: run.resolved.get("agent")}
    blind = {name for name, a in played.items() if isinstance(a, dict) and "url" in a and not a.get("tool_calls")}
    doubted = {name for name in agents if played.get(name) and (name in blind or not has_tools)}
    if doubted and (silent := doubted - set(results.query(AGENTS_THAT_CALL)["agent"])):
        name = min(silent)
        advice = "give their path as `tool_calls`, and run it again" if name in blind else "list them under `tools`"
        raise InputError(
            f"the criteria check {tool!r}, but run {run.run_id} shows no tool call of {name}. "
            f"If it reports its calls, {advice}"
        )


def _refuse_renamed(stored: dict[str, Scenario], standards: Standards) -> None:
    """Under the shared criteria alone, a scenario that was only renamed would lose its own."""
    added = [scenario for name, scenario in standards.own.items() if name not in stored]
    for name, old in ((name, old) for name, old in stored.items() if name not in standards.own):
        for new in (new for new in added if (new.goal, new.script) == (old.goal, old.script)):
            raise InputError(
                f"the run's scenario {name!r} is now called {new.name!r}: give it its old name to audit it"
            )


def _refuse_unlisted(criteria: list[Criterion], tools: list[str]) -> None:
    """A prohibition must not pass because its tool is misspelt."""
    for name in set(checked_tools(criteria)) - set(tools):
        raise InputError(f"the criteria check {name!r}, which is not among the run's tools. {suggest(name, tools)}")
