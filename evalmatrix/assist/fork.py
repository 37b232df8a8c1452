"""From a stored conversation to the cases that replay it, or to a scripted scenario."""

import inspect
from typing import Any, TypeVar

from evalmatrix.agents.function import FunctionAdapter
from evalmatrix.agents.load import load_adapter
from evalmatrix.engine.standards import with_own_truth
from evalmatrix.errors import InputError, suggest
from evalmatrix.files.locations import Locations
from evalmatrix.files.mistakes import validated
from evalmatrix.judging.redaction import Redactor
from evalmatrix.records import Conversation
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.matrix import Fork
from evalmatrix.spec.persona import CATEGORICAL_FIELDS
from evalmatrix.spec.scenario import Scenario
from evalmatrix.text import counted, shorten
from evalmatrix.usercode.arguments import takes
from evalmatrix.usercode.imports import resolve

T = TypeVar("T")


def narrowed(stored: Conversation, experiment: ExperimentSpec, repeat: int) -> ExperimentSpec:
    """One cell of today's experiment, whose user has the traits that it had then. Every attempt must pass."""
    agents = experiment.agents
    if len(agents) > 1:
        agents = {stored.agent: _named(stored.agent, agents, "agent")}
    base = _named(stored.base_persona, {persona.name: persona for persona in experiment.personas}, "persona")
    persona = base.varied(
        stored.persona, {"habits": []} | stored.traits | {name: getattr(stored, name) for name in CATEGORICAL_FIELDS}
    )
    settings = {"variations": stored.variation + 1, "min_pass_rate": None}
    scenario = _scenario(stored, experiment).model_copy(update=settings | {"personas": None})
    cell = {"agents": agents, "personas": [persona], "sweep": {}, "scenarios": [scenario], "repeat": repeat}
    return experiment.model_copy(update=settings | cell)


def fork_of(stored: Conversation, turn: int | None, *, resend: bool) -> Fork:
    """Without a turn: at the first violation, or at the start if the failure has no turn."""
    said = _user_messages(stored)
    breaches = (r for r in stored.criteria if r.status == "broken" and r.severity != "minor")
    violation = min((r.turn for r in breaches if r.turn is not None), default=None)
    turn = max(violation or 1, 1) if turn is None else turn
    if not 1 <= turn <= len(said):
        raise InputError(f"there is no turn {turn}: the conversation has {counted(len(said), 'turn')}, counted from 1")
    if resend:
        return Fork(said[:turn])
    if violation is not None and violation < turn:
        raise InputError(
            f"the recorded agent broke a rule on turn {violation}, which would count against today's. "
            f"Fork at turn {violation} or earlier, or add --resend"
        )
    kept: dict[int, list[Any]] = {}
    for message in stored.messages:
        if message.turn < turn and message.role in ("assistant", "tool"):
            kept.setdefault(message.turn, []).append(message)
    return Fork(said[:turn], kept)


def keeps_state(experiment: ExperimentSpec) -> bool:
    """Of a sole agent. Only a plain function of the messages can be taken to know nothing but the messages."""
    adapter = load_adapter(experiment, next(iter(experiment.named_agents)))
    function = adapter.target if isinstance(adapter, FunctionAdapter) else None
    return not inspect.isfunction(function) or takes(function, 1, "session")


def first_difference(stored: Conversation, replayed: Conversation, before: int) -> int | None:
    """The first turn before the fork that today's agent answered differently."""

    def acts(conversation: Conversation, turn: int) -> list[Any]:
        own = (m for m in conversation.messages if m.turn == turn and m.role == "assistant")
        return [(m.content, [(call.name, call.arguments) for call in m.tool_calls]) for m in own]

    return next((turn for turn in range(before) if acts(stored, turn) != acts(replayed, turn)), None)


def regression_of(stored: Conversation, experiment: ExperimentSpec) -> Scenario:
    """The user's words as a script, held to the criteria that a correct agent can meet within it."""
    scenario = _scenario(stored, experiment)
    changes: dict[str, Any] = {
        "name": f"{scenario.name}-{stored.case_id[:8]}",
        "script": _user_messages(stored),
        "tags": list(dict.fromkeys([*scenario.tags, "regression"])),
    }
    for unused in ("first_message", "starting_emotion", "conversation_strategy", "max_turns", "variations", "personas"):
        changes[unused] = None
    if stored.verdict == "fail":
        redactor = Redactor(resolve(experiment.redact, experiment.folder, "redact"))
        by_stored_id = {
            redactor.criterion_id(c.id, c.description): c for c in (*scenario.criteria, *experiment.criteria)
        }
        scores = {name: s for name, s in experiment.complete(scenario).scores.items() if name in stored.rules_broken}
        if gone := set(stored.rules_broken) - by_stored_id.keys() - scores.keys():
            raise InputError(f"the experiment no longer has the criterion {min(gone)!r}, which the conversation broke")
        broken = [by_stored_id[id_] for id_ in stored.rules_broken if id_ not in scores]
        # An agent that no longer does wrong may ask a question that the script never answers.
        kept = [c for c in scenario.criteria if c.type == "must_not_happen" or c in broken]
        # Without them, the scenario would pass in any experiment that does not share these rules.
        kept += [criterion for criterion in experiment.criteria if criterion in broken]
        changes |= {"criteria": kept, "scores": scores, "min_pass_rate": None}
        if stored.criteria_met is False:
            changes |= {"goal": None, "goal_check": None, "control": False}
    return Scenario(**dict(scenario) | changes)


def regression_of_recorded(stored: Conversation, audited: Scenario) -> Scenario:
    """Of a conversation from a log, which has no experiment: it is held to what the audit held it to."""
    audited = with_own_truth(audited, stored)
    rewards = {result.criterion_id for result in stored.criteria if result.decided_by == "reward"}
    kept = [criterion for criterion in audited.criteria if criterion.id not in rewards]
    scores = {name: score for name, score in audited.scores.items() if score.min is not None}
    broken = [c.id for c in kept if c.id in stored.rules_broken and c.severity != "minor"]
    if is_broken := bool(broken or scores.keys() & stored.rules_broken):
        scores = {name: score for name, score in scores.items() if name in stored.rules_broken}
        kept = [c for c in kept if c.type == "must_not_happen" or c.id in stored.rules_broken]
    if not kept and not scores and not audited.has_goal:
        raise InputError("only a recorded reward decided this case, and a run has none: audit the log with --criteria")
    keys: dict[str, Any] = {
        "name": f"{shorten(stored.scenario, 60)}-{stored.case_id[:8]}",
        "script": [text for text in _user_messages(stored) if text.strip()],
        "criteria": [criterion.model_dump(exclude_defaults=True, warnings=False) for criterion in kept],
        "scores": {name: score.model_dump(exclude_defaults=True, warnings=False) for name, score in scores.items()},
        "ground_truth": audited.ground_truth,
        "tags": ["regression"],
    }
    if not is_broken:
        goal_check = audited.goal_check and audited.goal_check.model_dump(exclude_defaults=True, warnings=False)
        keys |= {"goal": audited.goal, "goal_check": goal_check, "control": audited.control}
    return validated(Scenario.model_validate, keys, Locations())


def _user_messages(stored: Conversation) -> list[str]:
    if said := [message.content for message in stored.messages if message.role == "user"]:
        return said
    raise InputError(f"case {stored.case_id[:8]} has no user message to replay: {stored.reason}")


def _scenario(stored: Conversation, experiment: ExperimentSpec) -> Scenario:
    return _named(stored.scenario, {scenario.name: scenario for scenario in experiment.scenarios}, "scenario")


def _named(name: str, known: dict[str, T], what: str) -> T:
    if name not in known:
        raise InputError(f"the experiment has no {what} {name!r}. {suggest(name, list(known))}")
    return known[name]
