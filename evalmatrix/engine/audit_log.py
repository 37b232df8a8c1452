"""A log as the input of an audit."""

from collections import Counter
from collections.abc import Container, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from evalmatrix.engine.audit_input import (
    REWARD,
    AuditInput,
    Subject,
    as_stored,
    checked_tools,
    scenario_as_stored,
    scores_as_stored,
    undecidable,
)
from evalmatrix.engine.provenance import CheckData, function_digests
from evalmatrix.engine.selection import selected
from evalmatrix.engine.standards import Standards
from evalmatrix.engine.stored import (
    JudgeOptions,
    recorded_identity,
)
from evalmatrix.errors import InputError
from evalmatrix.files.recorded import Entry, Log, LoggedConversation
from evalmatrix.judging.redaction import Redactor
from evalmatrix.options import AuditOptions
from evalmatrix.records import Conversation, CriterionResult, PlannedCase, RunDetails
from evalmatrix.secrets import digest
from evalmatrix.spec.criterion import GOAL, Check
from evalmatrix.spec.scenario import Scenario
from evalmatrix.usercode.host import enter_folder
from evalmatrix.usercode.imports import resolve

_NOT_WHOLE = "the log lacks a part of the conversation, or may have mixed it with another"
_UNCLEAR = "it cannot be told which of the session's model calls spoke to the user"
_FULL_REWARD = 1 - 1e-6


def from_log(
    path: Path, standards: Standards | None, truth: str | None, settings: JudgeOptions, options: AuditOptions, dry: bool
) -> AuditInput:
    log = Log(path, options.get("map"))
    entries = selected(log.entries, lambda e: log.conversation(e).fields | _names(e), options)
    folder = (standards and standards.folder) or Path.cwd()
    enter_folder(folder)  # its `.env` file may hold secrets
    _clean_names(log.entries, Redactor(resolve(settings.redact, folder, "redact")), standards.own if standards else ())
    most = max((each.reward for each in log.entries if each.reward is not None), default=None)
    by_reward = standards is None and most is not None
    if by_reward and most and most > 1 and not dry:
        raise InputError(f"{path}: a reward of 1 is a pass, and these go up to {most:g}. Scale them, or add --criteria")
    if standards is None and not by_reward and not (settings.judge and any(e.goal for e in entries)) and not dry:
        raise InputError(f"{path} has no rewards, so there is nothing to decide: add --criteria FILE")
    shared = standards.shared if standards else [REWARD] if by_reward else []
    truth = standards.ground_truth if standards else truth
    template = Scenario(name="recorded", goal="recorded", criteria=shared, ground_truth=truth)
    template.scores = standards.experiment.scores if standards and standards.experiment else {}

    def scenario_of(entry: Entry) -> Scenario:
        """Made afresh each time, since a large log has more of them than memory should hold."""
        scenario = template.model_copy(update={"name": entry.name, "goal": entry.goal if settings.judge else None})
        return standards.applied_to(scenario) if standards and entry.name in standards.own else scenario

    written, kinds = {}, {}
    for scenario in map(scenario_of, entries):
        if not (scenario.criteria or scenario.scores or scenario.has_goal) and standards:
            raise InputError(f"the experiment has no shared `criteria`, and no scenario named {scenario.name!r}")
        is_own = standards and scenario.name in standards.own
        kinds[scenario.name if is_own else "", bool(scenario.goal)] = scenario
        brief = {"name": scenario.name, "goal": scenario.goal}
        written[scenario.name] = scenario_as_stored(brief, scenario, shared, truth) if is_own else brief
    has_code = any(scenario.functions for scenario in kinds.values())
    by_case = cache(lambda: {recorded_identity(e.name, e.trial, e.agent)["case_id"]: e for e in entries})
    return AuditInput(
        name=Path(path.resolve().name.removesuffix(".gz")).stem,
        options=settings,
        resolved={
            "criteria": as_stored(shared),
            "scores": scores_as_stored(template),
            "ground_truth": truth,
            "scenarios": list(written.values()),
            "tools": checked_tools(standards.criteria if standards else []),
            "repeat": max(each.trial for each in entries) + 1,
        },
        details=RunDetails(
            source=str(path),
            digest=log.digest_of(entries),
            functions=function_digests(map(scenario_of, entries), folder) if has_code else {},
            check_data=CheckData(map(scenario_of, entries), folder).digests() if has_code else {},
            tasks={each.name: each.task for each in reversed(entries) if each.task},
        ),
        planned=(PlannedCase(**recorded_identity(e.name, e.trial, e.agent)) for e in entries),
        subjects=(_recorded(log.conversation(each), scenario_of(each), by_reward) for each in entries),
        scenario_of=lambda conversation: scenario_of(by_case()[conversation.case_id]),
        to_decide=[s.model_copy(update={"criteria": []}) if by_reward else s for s in kinds.values()],
        folder=folder,
        unused_keys=sorted(log.unused_keys),
    )


def _clean_names(entries: Sequence[Entry], redactor: Redactor, declared: Container[str]) -> None:
    """A log may name a conversation by an address or a token. Names that lose text are still told apart."""
    shown: dict[str, str] = {}
    taken: Counter[str] = Counter()
    for entry in entries:
        if entry.name not in shown and entry.name not in declared and (text := redactor.text(entry.name)) != entry.name:
            taken[text := f"{text}-{digest(entry.name)}"] += 1
            shown[entry.name] = text if taken[text] == 1 else f"{text} ({taken[text]})"
        entry.name = shown.get(entry.name, entry.name)


def _names(entry: Entry) -> dict[str, Any]:
    return {"scenario": entry.name, "attempt": entry.trial} | ({"agent": entry.agent} if entry.agent else {})


def _needs_the_whole(check: Check) -> bool:
    return bool(check.without_prior or check.python or check.turns_over or check.at_least > 1)


def _recorded(each: LoggedConversation, scenario: Scenario, by_reward: bool) -> Subject:
    conversation = Conversation(
        **recorded_identity(each.name, each.trial, each.agent),
        messages=each.messages,
        reward=each.reward,
        ending="user" if each.finished else "cut",
        fault="agent" if each.failure else None,
        reason=each.failure or "the recording does not show a normal end",
        cost=each.cost,
        tags=each.tags,
        fields=each.fields or None,
        ground_truth=each.ground_truth,
    )
    if each.is_unclear and not by_reward:  # the calls are the agent's, whichever model made them
        ids = [c.id for c in scenario.criteria if not (c.check and c.check.tool)] + [GOAL] * scenario.has_goal
        scenario, conversation.reason = undecidable(scenario, dict.fromkeys(ids, _UNCLEAR)), _UNCLEAR
    if (each.follows or each.has_gaps) and not by_reward:
        ids = [c.id for c in scenario.criteria if c.check and _needs_the_whole(c.check)]
        scenario = undecidable(scenario, dict.fromkeys(ids, _NOT_WHOLE))
    if not by_reward:
        return Subject(conversation, scenario, leftovers=each.leftovers)
    result = CriterionResult(REWARD.id, REWARD.type, REWARD.description, "reward", reason="no reward was recorded")
    if each.reward is not None:
        result.status = "met" if each.reward >= _FULL_REWARD else "broken"
        losses = f": the agent {each.reward_losses}" if each.reward_losses and result.status == "broken" else ""
        result.reason = f"the reward is {each.reward:g}{losses}"
    return Subject(conversation, scenario, [result])
