"""Conversations that are over, from a log or a stored run: the source of `audit`."""

import hashlib
import logging
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from evalmatrix.engine.case_runner import Sink
from evalmatrix.engine.drive import Outcomes, Round, Source
from evalmatrix.engine.limits import RunLimits
from evalmatrix.engine.provenance import new_run
from evalmatrix.engine.rejudge import goal_result, judge_finished
from evalmatrix.engine.resume import audit_to_resume, continued
from evalmatrix.engine.scheduler import Job
from evalmatrix.engine.stored import (
    JudgeOptions,
    folder_of,
    is_run_name,
    recorded_identity,
    stored_scenarios,
    with_stored_judge,
)
from evalmatrix.errors import InputError, suggest
from evalmatrix.files.entries import load_criteria
from evalmatrix.files.recorded import LoggedConversation, load_recorded
from evalmatrix.judging.auditor import Auditors
from evalmatrix.llm.client import Models
from evalmatrix.options import AuditOptions
from evalmatrix.records import Conversation, CriterionResult, PlannedCase, RunDetails
from evalmatrix.secrets import mask_settings
from evalmatrix.spec.criterion import Criterion
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.strict import name_of
from evalmatrix.store.connection import check_readable
from evalmatrix.store.journal import Journal

if TYPE_CHECKING:
    from evalmatrix.results.snapshot import Snapshot

log = logging.getLogger(__name__)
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
        self._input = found = _open(source, listed := _criteria(criteria), settings, self.store)
        if isinstance(criteria, Path | str) and any(c.check and c.check.python for c in listed or []):
            found.folder = Path(criteria).absolute().parent
        judge = found.options.judge
        for criterion in (criterion for scenario in found.to_decide for criterion in scenario.criteria):
            if not judge and not criterion.check:
                raise InputError(f"criterion {criterion.id!r} needs a judge: add --judge MODEL, or give it a `check`")
        self.models = Models(found.folder)
        self.auditors = Auditors(self.models, judge, found.to_decide, found.options.redact)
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


def _criteria(given: Any) -> list[Criterion] | None:
    if given is None:
        return None
    if criteria := load_criteria(given):
        return criteria
    raise InputError("the list of criteria is empty")


def _open(
    source: "Snapshot | Path | str", criteria: list[Criterion] | None, options: JudgeOptions, store: Path
) -> _Input:
    if not isinstance(source, Path | str):
        return _from_run(source, criteria, options)
    if not is_run_name(source) and Path(source).suffix != ".duckdb":
        return _from_file(Path(source), criteria, options)
    from evalmatrix.results.snapshot import Snapshot  # pandas

    stored = Snapshot(store, str(source)) if is_run_name(source) else Snapshot(Path(source))
    return _from_run(stored, criteria, options)


def _from_file(path: Path, criteria: list[Criterion] | None, options: JudgeOptions) -> _Input:
    logged = load_recorded(path)
    rewards = [each.reward for each in logged if each.reward is not None]
    by_reward = criteria is None and bool(rewards)
    if by_reward and max(rewards) > 1:
        raise InputError(
            f"{path}: a reward of 1 is a pass, and these go up to {max(rewards):g}. Scale them, or add --criteria"
        )
    if criteria is None and not rewards and not (options.judge and any(r.goal for r in logged)):
        raise InputError(f"{path} has no rewards, so there is nothing to decide: add --criteria FILE")
    shared = [_REWARD] if by_reward else criteria or []
    template = Scenario(name="recorded", goal="recorded", criteria=shared)
    keys = dict.fromkeys((r.name, r.goal if options.judge else None) for r in logged)
    scenarios = {key: template.model_copy(update={"name": key[0], "goal": key[1]}) for key in keys}
    one_for_each_need = {bool(scenario.goal): scenario for scenario in scenarios.values()}.values()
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
            "scenarios": [{"name": name, "goal": goal} for name, goal in dict(keys.keys()).items()],
            "tools": _tools(shared),
            "repeat": max(each.trial for each in logged) + 1,
        },
        details=RunDetails(source=str(path), digest=_digest(logged)),
        planned=planned,
        subjects=(_recorded(r, by_case[c.case_id], by_reward) for c, r in zip(planned, logged, strict=True)),
        scenario_of=lambda conversation: by_case[conversation.case_id],
        to_decide=[scenario.model_copy(update={"criteria": criteria or []}) for scenario in one_for_each_need],
        folder=Path.cwd(),
    )


def _digest(logged: list[LoggedConversation]) -> str:
    digest = hashlib.sha256()
    for each in logged:
        digest.update(orjson.dumps(each))
    return digest.hexdigest()[:16]


def _recorded(each: LoggedConversation, scenario: Scenario, by_reward: bool) -> _Subject:
    conversation = Conversation(
        **recorded_identity(each.name, each.trial, each.agent),
        messages=each.messages,
        reward=each.reward,
        ending="user" if each.finished else "cut",
        reason="the recording does not show a normal end",
    )
    if not by_reward:
        return _Subject(conversation, scenario)
    result = CriterionResult(_REWARD.id, _REWARD.type, _REWARD.description, "reward", reason="no reward was recorded")
    if each.reward is not None:
        result.status = "met" if each.reward >= _FULL_REWARD else "broken"
        result.reason = f"the reward is {each.reward:g}"
    return _Subject(conversation, scenario, [result])


def _from_run(results: "Snapshot", criteria: list[Criterion] | None, options: JudgeOptions) -> _Input:
    """Under new criteria the goal and end-state checks carry over; without any, all that the judge did not decide."""
    run = results.run
    if criteria is None and options.judge is None:
        raise InputError(f"say what is to change for run {run.run_id}: add --criteria FILE, --judge MODEL or both")
    # An audit's `tools` may be only those that its criteria named.
    listed_tools = run.resolved.get("tools") if run.kind != "audit" else None
    _check_visible(criteria or [], listed_tools, redacted=bool(run.resolved.get("redact")))
    scenarios, to_decide, standing = {}, [], {}
    for old in stored_scenarios(run.resolved).values():
        scenario = old if criteria is None else old.model_copy(update={"criteria": _renewed(old.criteria, criteria)})
        exact = _as_stored([_REWARD, *(criterion for criterion in old.criteria if criterion.check)])
        carried = {criterion["id"] for criterion in _as_stored(scenario.criteria) if criterion in exact}
        goal = old.goal if criteria is None and not old.goal_check else None
        open_criteria = [criterion for criterion in scenario.criteria if criterion.id not in carried]
        to_decide.append(scenario.model_copy(update={"criteria": open_criteria, "goal": goal, "goal_check": None}))
        scenarios[old.name], standing[old.name] = scenario, (carried, old.has_goal and not goal)

    def subject(stored: Conversation) -> _Subject:
        ids, keeps_goal = standing[stored.scenario]
        carried = [result for result in stored.criteria if result.criterion_id in ids]
        return _Subject(stored, scenarios[stored.scenario], carried + [goal_result(stored)] * keeps_goal)

    resolved = dict(run.resolved)
    if criteria is not None:
        own = {name: _as_stored(scenario.criteria[len(criteria) :]) for name, scenario in scenarios.items()}
        resolved["scenarios"] = [written | {"criteria": own[written["name"]]} for written in resolved["scenarios"]]
        resolved |= {"criteria": _as_stored(criteria), "tools": listed_tools or _tools(criteria)}
    cases = results.coverage[[item.name for item in fields(PlannedCase)]].to_dict("records")
    return _Input(
        name=run.experiment,
        options=with_stored_judge(options, run.resolved) if any(s.is_judged for s in to_decide) else options,
        resolved=resolved,
        details=RunDetails(**{key: run.details[key] for key in _INHERITED}, source=run.run_id),
        planned=[PlannedCase(**{str(key): value for key, value in case.items()}) for case in cases],
        subjects=map(subject, results.records()),
        scenario_of=lambda conversation: scenarios[conversation.scenario],
        to_decide=to_decide,
        folder=folder_of(run.resolved),
    )


def _renewed(old: list[Criterion], new: list[Criterion]) -> list[Criterion]:
    ids = {criterion.id for criterion in new}
    return new + [c for c in old if c.type == "must_hold" and c.check and c.check.python and c.id not in ids]


def _check_visible(criteria: list[Criterion], tools: list[str] | None, *, redacted: bool) -> None:
    """A prohibition must not pass because its tool is misspelt, or its words were redacted."""
    if tools:
        for name in set(_tools(criteria)) - set(tools):
            raise InputError(f"the criteria check {name!r}, which is not among the run's tools. {suggest(name, tools)}")
    if redacted and criteria:
        log.warning("This run was redacted before it was stored. No criterion can find what was removed.")


def _tools(criteria: list[Criterion]) -> list[str]:
    return list(dict.fromkeys(name for c in criteria if c.check for name in c.check.tool_names))


def _as_stored(criteria: list[Criterion]) -> list[dict[str, Any]]:
    return [criterion.model_dump(mode="json", fallback=name_of) for criterion in criteria]


if TYPE_CHECKING:
    from evalmatrix.results.snapshot import Snapshot
