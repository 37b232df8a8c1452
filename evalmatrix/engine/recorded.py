"""Conversations that are over, from a log or a stored run: the source of `audit`."""

import hashlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalmatrix import json_text
from evalmatrix.engine.case_runner import Sink
from evalmatrix.engine.drive import Outcomes, Round, Source
from evalmatrix.engine.limits import RunLimits, caps_of
from evalmatrix.engine.provenance import function_digests, new_run
from evalmatrix.engine.rejudge import goal_result, judge_finished
from evalmatrix.engine.resume import audit_to_resume, continued
from evalmatrix.engine.scheduler import Job
from evalmatrix.engine.standards import Standards, load_standards
from evalmatrix.engine.stored import (
    JudgeOptions,
    folder_of,
    is_run_name,
    recorded_identity,
    stored_scenarios,
    with_stored_judge,
)
from evalmatrix.errors import InputError, suggest
from evalmatrix.files.recorded import LoggedConversation, load_recorded
from evalmatrix.judging.auditor import Auditors
from evalmatrix.llm.client import Models
from evalmatrix.options import AuditOptions
from evalmatrix.records import Conversation, CriterionResult, PlannedCase, RunDetails
from evalmatrix.secrets import MASK, mask_settings
from evalmatrix.spec.changes import check_name, edited
from evalmatrix.spec.criterion import GOAL, Check, Criterion
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.strict import name_of
from evalmatrix.store.connection import check_readable
from evalmatrix.store.journal import Journal
from evalmatrix.text import as_text

if TYPE_CHECKING:
    from evalmatrix.results.snapshot import Snapshot

_REWARD = Criterion(id="reward", type="must_hold", description="The recorded reward is 1")
_INHERITED = ("briefs", "filters", "overrides", "until_decided")  # not `shard`: an audit is no part of that run
_FULL_REWARD = 1 - 1e-6


@dataclass(frozen=True, slots=True)
class _Subject:
    """A conversation with its messages and its ending, and what it is now held to."""

    conversation: Conversation
    scenario: Scenario
    carried: Sequence[CriterionResult] = ()


@dataclass
class _Input:
    """What an audit reads."""

    name: str
    options: JudgeOptions  # with what a stored run adds to them
    resolved: dict[str, Any]
    details: RunDetails
    planned: list[PlannedCase]
    subjects: Iterable[_Subject]
    scenario_of: Callable[[Conversation], Scenario]
    to_decide: list[Scenario]  # with only the criteria and goals that do not carry over
    folder: Path


class AuditSource(Source):
    def __init__(
        self, source: "Snapshot | Path | str", criteria: Any, store: Path, settings: JudgeOptions, options: AuditOptions
    ) -> None:
        self.store, self.concurrency = store.absolute(), options.get("concurrency")
        earlier = audit_to_resume(self.store) if options.get("resume") else None
        if earlier and source == "latest":  # which by now is the audit itself
            source = earlier.details.source or source
        check_readable(self.store)
        standards = None if criteria is None else load_standards(criteria)
        if standards and standards.experiment:
            roles = {"judge": standards.experiment.judge_model, "redact": standards.experiment.redact}
            settings = settings.model_copy(update={key: getattr(settings, key) or roles[key] for key in roles})
        self._input = found = _open(source, standards, settings, self.store)
        found.details.caps = caps_of(options)
        judge = found.options.judge
        for criterion in (criterion for scenario in found.to_decide for criterion in scenario.criteria):
            if not judge and not criterion.check:
                raise InputError(f"criterion {criterion.id!r} needs a judge: add --judge MODEL, or give it a `check`")
        self.models = Models(found.folder)
        self.auditors = Auditors(self.models, judge, found.to_decide, found.options.redact, found.resolved.get("tools"))
        given = found.options.model_dump(mode="json", fallback=name_of, exclude={"concurrency"})
        resolved = self.auditors.redactor.experiment(found.resolved)
        resolved = resolved | {key: mask_settings(value) for key, value in given.items() if value is not None}
        self.run = replace(new_run(found.name, resolved, found.details, found.folder), kind="audit")
        if earlier:
            self.run, self.resumed = continued(earlier, self.run), True
        self.limits = RunLimits(self.models, self.run)

    def rounds(self, outcomes: Outcomes) -> Iterator[Round]:
        yield Round((replace(case, run_id=self.run.run_id) for case in self._input.planned), self._jobs)

    def scenario_of(self, conversation: Conversation) -> Scenario:
        return self._input.scenario_of(conversation)

    def opened(self, journal: Journal, record: Sink) -> AbstractAsyncContextManager[None]:
        self._record = record
        return nullcontext()

    async def _jobs(self, case_ids: Container[str]) -> Iterator[Job]:
        return (
            partial(judge_finished, s.conversation, s.scenario, self.auditors, self._record, self.run.run_id, s.carried)
            for s in self._input.subjects
            if s.conversation.case_id in case_ids
        )


def _open(source: "Snapshot | Path | str", standards: Standards | None, options: JudgeOptions, store: Path) -> _Input:
    if not isinstance(source, Path | str):
        return _from_run(source, standards, options)
    if not is_run_name(source) and Path(source).suffix != ".duckdb":
        return _from_file(Path(source), standards, options)
    from evalmatrix.results.snapshot import Snapshot  # pandas

    stored = Snapshot(store, str(source)) if is_run_name(source) else Snapshot(Path(source))
    return _from_run(stored, standards, options)


def _from_file(path: Path, standards: Standards | None, options: JudgeOptions) -> _Input:
    logged = load_recorded(path)
    rewards = [each.reward for each in logged if each.reward is not None]
    by_reward = standards is None and bool(rewards)
    if by_reward and max(rewards) > 1:
        raise InputError(
            f"{path}: a reward of 1 is a pass, and these go up to {max(rewards):g}. Scale them, or add --criteria"
        )
    if standards is None and not rewards and not (options.judge and any(r.goal for r in logged)):
        raise InputError(f"{path} has no rewards, so there is nothing to decide: add --criteria FILE")
    template = Scenario(name="recorded", goal="recorded", criteria=[_REWARD] if by_reward else [])
    keys = dict.fromkeys((r.name, r.goal if options.judge else None) for r in logged)
    scenarios = {key: template.model_copy(update={"name": key[0], "goal": key[1]}) for key in keys}
    if standards:
        scenarios = {key: standards.applied_to(scenario) for key, scenario in scenarios.items()}
    for scenario in scenarios.values():
        if not scenario.criteria and not scenario.has_goal and standards:
            raise InputError(f"the experiment has no shared `criteria`, and no scenario named {scenario.name!r}")
    shared = standards.shared if standards else template.criteria
    folder = (standards and standards.folder) or Path.cwd()
    planned = [PlannedCase(**recorded_identity(r.name, r.trial, r.agent)) for r in logged]
    by_case = {
        case.case_id: scenarios[r.name, r.goal if options.judge else None]
        for case, r in zip(planned, logged, strict=True)
    }
    return _Input(
        name=path.resolve().stem,
        options=options,
        resolved={
            "criteria": _as_stored(shared),
            "scenarios": [_written({"name": s.name, "goal": s.goal}, s, shared) for s in _by_name(scenarios.values())],
            "tools": _tools(standards.criteria if standards else []),
            "repeat": max(each.trial for each in logged) + 1,
        },
        details=RunDetails(
            source=str(path), digest=_digest(logged), functions=function_digests(scenarios.values(), folder)
        ),
        planned=planned,
        subjects=(_recorded(r, by_case[c.case_id], by_reward) for c, r in zip(planned, logged, strict=True)),
        scenario_of=lambda conversation: by_case[conversation.case_id],
        to_decide=[s.model_copy(update={"criteria": []}) if by_reward else s for s in scenarios.values()],
        folder=folder,
    )


def _digest(logged: list[LoggedConversation]) -> str:
    digest = hashlib.sha256()
    for each in logged:
        digest.update(json_text.dumps(each))
    return digest.hexdigest()[:16]


def _recorded(each: LoggedConversation, scenario: Scenario, by_reward: bool) -> _Subject:
    conversation = Conversation(
        **recorded_identity(each.name, each.trial, each.agent),
        messages=each.messages,
        reward=each.reward,
        ending="user" if each.finished else "cut",
        fault="agent" if each.failure else None,
        reason=each.failure or "the recording does not show a normal end",
        cost=getattr(each, "cost", None),
    )
    if not by_reward:
        return _Subject(conversation, scenario)
    result = CriterionResult(_REWARD.id, _REWARD.type, _REWARD.description, "reward", reason="no reward was recorded")
    if each.reward is not None:
        result.status = "met" if each.reward >= _FULL_REWARD else "broken"
        result.reason = f"the reward is {each.reward:g}"
    return _Subject(conversation, scenario, [result])


def _from_run(results: "Snapshot", standards: Standards | None, options: JudgeOptions) -> _Input:
    """Under new criteria the judged goal carries over. So does a check, unless it or its code has changed."""
    run = results.run
    if standards is None and options.judge is None:
        raise InputError(f"say what is to change for run {run.run_id}: add --criteria FILE, --judge MODEL or both")
    # An audit's `tools` may be only those that its criteria named.
    listed_tools = run.resolved.get("tools") if run.kind != "audit" else None
    if standards and listed_tools:
        _refuse_unlisted(standards.criteria, listed_tools)
    folder = (standards and standards.folder) or folder_of(run.resolved)
    functions, scenarios, to_decide, standing = dict(run.details.functions), {}, [], {}
    for name, old in stored_scenarios(run.resolved).items():
        scenario = scenarios[name] = standards.applied_to(old) if standards else old
        today = _digests_today(scenario, folder)
        # Without a digest of the code as it was, only a check that is named again is run again.
        outdated = today.keys() - functions.keys() if standards else set()
        outdated &= {check_name(name, c.id) for c in (standards.criteria if standards else [])}
        outdated |= set(edited(functions, today))
        functions |= {key: today[key] for key in outdated}
        before, now = _exact(old), _exact(scenario)
        ids = {id_ for id_ in now if now[id_] == before.get(id_) and check_name(name, id_) not in outdated}
        if standards and not old.goal_check and not scenario.goal_check:
            ids.add(GOAL)
        update: dict[str, Any] = {"criteria": [c for c in scenario.criteria if c.id not in ids]}
        to_decide.append(
            scenario.model_copy(update=update | ({"goal": None, "goal_check": None} if GOAL in ids else {}))
        )
        standing[name] = ids

    def subject(stored: Conversation) -> _Subject:
        carried = [r for r in (*stored.criteria, goal_result(stored)) if r.criterion_id in standing[stored.scenario]]
        if stored.redacted is None:  # format 1 did not record it
            masked = any(MASK in as_text(message.to_chat()) for message in stored.messages)
            stored.redacted = masked or bool(run.resolved.get("redact"))
        return _Subject(stored, scenarios[stored.scenario], carried)

    resolved = dict(run.resolved)
    if standards:
        written = [_written(each, scenarios[each["name"]], standards.shared) for each in resolved["scenarios"]]
        resolved |= {"scenarios": written, "criteria": _as_stored(standards.shared), "ground_truth": None}
        resolved["tools"] = listed_tools or _tools(standards.criteria)
    cases = results.coverage[[item.name for item in fields(PlannedCase)]].to_dict("records")
    return _Input(
        name=run.experiment,
        options=with_stored_judge(options, run.resolved) if any(s.is_judged for s in to_decide) else options,
        resolved=resolved,
        details=RunDetails(**{key: run.details[key] for key in _INHERITED}, source=run.run_id, functions=functions),
        planned=[PlannedCase(**{str(key): value for key, value in case.items()}) for case in cases],
        subjects=map(subject, results.records()),
        scenario_of=lambda conversation: scenarios[conversation.scenario],
        to_decide=to_decide,
        folder=folder,
    )


def _exact(scenario: Scenario) -> dict[str, Any]:
    """By id, what is decided without a judge."""
    found = {c.id: _as_stored([c]) for c in scenario.criteria if c.check or c.id == _REWARD.id}
    return found | ({GOAL: _as_stored([scenario.goal_check])} if scenario.goal_check else {})


def _digests_today(scenario: Scenario, folder: Path) -> dict[str, str]:
    """Of the Python checks that can be imported. A lambda cannot, nor can the checks of a store from elsewhere."""
    digests: dict[str, str] = {}
    alone: list[dict[str, Any]] = [{"criteria": [], "goal_check": scenario.goal_check}]
    for update in alone + [
        {"criteria": [c], "goal_check": None} for c in scenario.criteria if c.check and c.check.python
    ]:
        with suppress(InputError):
            digests |= function_digests([scenario.model_copy(update=update)], folder)
    return digests


def _written(stored: dict[str, Any], scenario: Scenario, shared: list[Criterion]) -> dict[str, Any]:
    """The stored form of a scenario, with what the audit holds it to."""
    own = _as_stored([criterion for criterion in scenario.criteria if criterion not in shared])
    goal_check = scenario.goal_check and _as_stored([scenario.goal_check])[0]
    held = {
        "criteria": own,
        "goal_check": goal_check,
        "control": scenario.control,
        "ground_truth": scenario.ground_truth,
    }
    return stored | {key: value for key, value in held.items() if value or key in stored}


def _by_name(scenarios: Iterable[Scenario]) -> Iterable[Scenario]:
    return {scenario.name: scenario for scenario in scenarios}.values()


def _refuse_unlisted(criteria: list[Criterion], tools: list[str]) -> None:
    """A prohibition must not pass because its tool is misspelt."""
    for name in set(_tools(criteria)) - set(tools):
        raise InputError(f"the criteria check {name!r}, which is not among the run's tools. {suggest(name, tools)}")


def _tools(criteria: list[Criterion]) -> list[str]:
    return list(dict.fromkeys(name for c in criteria if c.check for name in c.check.tool_names))


def _as_stored(criteria: Sequence[Criterion | Check]) -> list[dict[str, Any]]:
    return [criterion.model_dump(mode="json", fallback=name_of) for criterion in criteria]


if TYPE_CHECKING:
    from evalmatrix.results.snapshot import Snapshot
