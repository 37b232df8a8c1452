"""What an audit reads: a file of recorded conversations, or a stored run."""

import hashlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from evalmatrix.engine.judging import JudgeOptions, recorded_identity
from evalmatrix.engine.reaudit import Subject
from evalmatrix.engine.resume import goal_result
from evalmatrix.engine.stored import folder_of, stored_scenarios, with_stored_judge
from evalmatrix.errors import InputError, suggest
from evalmatrix.files.recorded import LoggedConversation, load_recorded
from evalmatrix.records import Conversation, CriterionResult, PlannedCase, RunDetails
from evalmatrix.spec.criterion import Criterion
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.strict import name_of

if TYPE_CHECKING:
    from evalmatrix.results.results import Results

log = logging.getLogger(__name__)
_REWARD = Criterion(id="reward", type="must_hold", description="The recorded reward is 1")
_INHERITED = ("briefs", "filters", "overrides", "until_decided")  # not `shard`: an audit is no part of that run
_FULL_REWARD = 1 - 1e-6


@dataclass
class Source:
    name: str
    options: JudgeOptions  # with what a stored run adds to them
    resolved: dict[str, Any]
    details: RunDetails
    planned: list[PlannedCase]
    subjects: Iterable[Subject]
    to_decide: list[Scenario]  # with only the criteria and goals that do not carry over
    folder: Path


def from_file(path: Path, criteria: list[Criterion] | None, options: JudgeOptions) -> Source:
    recordings = load_recorded(path)
    rewards = [recording.reward for recording in recordings if recording.reward is not None]
    by_reward = criteria is None and bool(rewards)
    if by_reward and max(rewards) > 1:
        raise InputError(
            f"{path}: a reward of 1 is a pass, and these go up to {max(rewards):g}. Scale them, or add --criteria"
        )
    if criteria is None and not rewards and not (options.judge and any(r.goal for r in recordings)):
        raise InputError(f"{path} has no rewards, so there is nothing to decide: add --criteria FILE")
    shared = [_REWARD] if by_reward else criteria or []
    template = Scenario(name="recorded", goal="recorded", criteria=shared)
    keys = dict.fromkeys((r.name, r.goal if options.judge else None) for r in recordings)
    scenarios = {key: template.model_copy(update={"name": key[0], "goal": key[1]}) for key in keys}
    one_for_each_need = {bool(scenario.goal): scenario for scenario in scenarios.values()}.values()
    return Source(
        name=path.resolve().stem,
        options=options,
        resolved={
            "criteria": _plain(shared),
            "scenarios": [{"name": name, "goal": goal} for name, goal in dict(keys.keys()).items()],
            "tools": _tools(shared),
            "repeat": max(recording.trial for recording in recordings) + 1,
        },
        details=RunDetails(source=str(path), digest=_digest(recordings)),
        planned=[PlannedCase(**recorded_identity(r.name, r.trial, r.agent)) for r in recordings],
        subjects=(_recorded(r, scenarios[r.name, r.goal if options.judge else None], by_reward) for r in recordings),
        to_decide=[scenario.model_copy(update={"criteria": criteria or []}) for scenario in one_for_each_need],
        folder=Path.cwd(),
    )


def _digest(recordings: list[LoggedConversation]) -> str:
    digest = hashlib.sha256()
    for recording in recordings:
        digest.update(orjson.dumps(recording))
    return digest.hexdigest()[:16]


def _recorded(recording: LoggedConversation, scenario: Scenario, by_reward: bool) -> Subject:
    conversation = Conversation(
        **recorded_identity(recording.name, recording.trial, recording.agent),
        messages=recording.messages,
        reward=recording.reward,
        ending="user" if recording.finished else "cut",
        reason="the recording does not show a normal end",
    )
    if not by_reward:
        return Subject(conversation, scenario)
    result = CriterionResult(_REWARD.id, _REWARD.type, _REWARD.description, "reward", reason="no reward was recorded")
    if recording.reward is not None:
        result.status = "met" if recording.reward >= _FULL_REWARD else "broken"
        result.reason = f"the reward is {recording.reward:g}"
    return Subject(conversation, scenario, [result])


def from_run(results: "Results", criteria: list[Criterion] | None, options: JudgeOptions) -> Source:
    """Under new criteria the goal and end-state checks carry over; without any, all that the judge did not decide."""
    run = results.run
    if criteria is None and options.judge is None:
        raise InputError(f"say what is to change for run {run.run_id}: add --criteria FILE, --judge MODEL or both")
    # An audit's `tools` may be only those that its criteria named.
    listed_tools = run.resolved.get("tools") if run.kind != "audit" else None
    _check_visible(criteria or [], listed_tools, redacted=bool(run.resolved.get("redact")))
    scenarios, to_decide, carried = {}, [], {}
    for old in stored_scenarios(run.resolved).values():
        scenario = old if criteria is None else old.model_copy(update={"criteria": _renewed(old.criteria, criteria)})
        exact = _plain([_REWARD, *(criterion for criterion in old.criteria if criterion.check)])
        kept = {criterion["id"] for criterion in _plain(scenario.criteria) if criterion in exact}
        goal = old.goal if criteria is None and not old.goal_check else None
        open_criteria = [criterion for criterion in scenario.criteria if criterion.id not in kept]
        to_decide.append(scenario.model_copy(update={"criteria": open_criteria, "goal": goal, "goal_check": None}))
        scenarios[old.name], carried[old.name] = scenario, (kept, old.has_goal and not goal)

    def subject(stored: Conversation) -> Subject:
        ids, keeps_goal = carried[stored.scenario]
        kept = [result for result in stored.criteria if result.criterion_id in ids]
        return Subject(stored, scenarios[stored.scenario], kept + [goal_result(stored)] * keeps_goal)

    resolved = dict(run.resolved)
    if criteria is not None:
        own = {name: _plain(scenario.criteria[len(criteria) :]) for name, scenario in scenarios.items()}
        resolved["scenarios"] = [written | {"criteria": own[written["name"]]} for written in resolved["scenarios"]]
        resolved |= {"criteria": _plain(criteria), "tools": listed_tools or _tools(criteria)}
    cases = results.coverage[[item.name for item in fields(PlannedCase)]].to_dict("records")
    return Source(
        name=run.experiment,
        options=with_stored_judge(options, run.resolved) if any(s.is_judged for s in to_decide) else options,
        resolved=resolved,
        details=RunDetails(**{key: run.details[key] for key in _INHERITED}, source=run.run_id),
        planned=[PlannedCase(**{str(key): value for key, value in case.items()}) for case in cases],
        subjects=map(subject, results.records()),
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


def _plain(criteria: list[Criterion]) -> list[dict[str, Any]]:
    return [criterion.model_dump(mode="json", fallback=name_of) for criterion in criteria]
