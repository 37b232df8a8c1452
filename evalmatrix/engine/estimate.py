"""What a run would take, from its real prompts and messages of a typical length. No model or agent is called."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from evalmatrix.agents.prompted import PromptedAdapter
from evalmatrix.engine.participants import Participants
from evalmatrix.judging.judge_prompt import judge_prompt, score_prompt
from evalmatrix.judging.verdict import Ledger
from evalmatrix.llm.budget import Spend
from evalmatrix.llm.client import Prompt
from evalmatrix.llm.prices import price_of
from evalmatrix.messages import Message
from evalmatrix.records import CriterionResult
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.matrix import Case, Cell
from evalmatrix.spec.model import Model
from evalmatrix.spec.scenario import Scenario
from evalmatrix.text import as_text
from evalmatrix.user.prompt import user_brief, user_prompt
from evalmatrix.user.users import ModelUser

_CHARACTERS_IN_A_TOKEN = 4
_USER_TOKENS, _AGENT_TOKENS, _FINDING_TOKENS = 30, 100, 70
_Use = tuple[int, int, int]  # calls, tokens in and tokens out


@dataclass(frozen=True)
class Range:
    """From conversations that end after one turn to those that use all of theirs."""

    low: float
    high: float


@dataclass(frozen=True)
class RoleEstimate:
    role: str
    model: str
    calls: Range
    tokens: Range
    cost: Range | None  # None if the model has no known price


@dataclass(frozen=True)
class Estimate:
    experiment: str
    cases: int
    cells: list[dict[str, Any]]
    agent_turns: Range
    calls: Range
    tokens: Range
    cost: Range | None
    roles: list[RoleEstimate]
    notes: list[str]


def estimate(participants: Participants, cases: Iterable[Case], cap: Spend, rejudged: Sequence[Case] = ()) -> Estimate:
    """`rejudged` cases have their transcripts, which the judge reads once or twice."""
    cells: dict[tuple[str, str, str], Cell] = {}
    counts: Counter[tuple[str, str, str]] = Counter()
    for case in cases:
        key = (case.cell.agent, case.cell.persona.name, case.cell.scenario.name)
        cells.setdefault(key, case.cell)
        counts[key] += 1
    experiment, weighted = participants.experiment, [(cell, counts[key]) for key, cell in cells.items()]
    scenarios = {cell.scenario.name: cell.scenario for cell in cells.values()}
    roles = []
    voiced = [(c, n) for c, n in weighted if isinstance(participants.user(c.persona, c.scenario, []), ModelUser)]
    if voiced and experiment.user_model:
        roles.append(_role("user", experiment.user_model, [(_user(experiment, c), n) for c, n in voiced]))
    audits = {name: _judge(scenario, experiment.audit_at) for name, scenario in scenarios.items() if scenario.is_judged}
    judged = [(audits[c.scenario.name], n) for c, n in weighted if c.scenario.name in audits]
    stored = {case.cell.scenario.name: case.cell.scenario for case in rejudged if case.cell.scenario.is_judged}
    times = Counter(case.cell.scenario.name for case in rejudged)
    judged += [(_judge_again(scenario), times[name]) for name, scenario in stored.items()]
    if judged and experiment.judge_model:
        roles.append(_role("judge", experiment.judge_model, judged))
    notes = list(participants.models.missing_keys)
    for name, agent in participants.agents.items():
        if isinstance(agent, PromptedAdapter):
            own = [(_agent(agent, cell.scenario), n) for cell, n in weighted if cell.agent == name]
            roles.append(_role("agent", agent.declared.model, own))
    if not all(isinstance(agent, PromptedAdapter) for agent in participants.agents.values()):
        notes.append("the agent's own model calls come on top")
    costs = [role.cost for role in roles if role.cost]
    tokens = _total(role.tokens for role in roles)
    if tokens.high > cap.tokens or _total(costs).high > cap.cost:
        notes.append("the budget is below the high estimate, so it may stop the run")
    return Estimate(
        experiment=experiment.name,
        cases=counts.total(),
        cells=[dict(zip(("agent", "persona", "scenario"), key, strict=True), cases=n) for key, n in counts.items()],
        agent_turns=_total(Range(*(turns * n for turns in _turns(c.scenario))) for c, n in weighted),
        calls=_total(role.calls for role in roles),
        tokens=tokens,
        cost=_total(costs) if len(costs) == len(roles) else None,
        roles=roles,
        notes=notes,
    )


def _turns(scenario: Scenario) -> tuple[int, int]:
    return (len(scenario.script),) * 2 if scenario.script else (max(1, len(scenario.opening)), scenario.max_turns or 1)


def _user(experiment: ExperimentSpec, cell: Cell) -> list[_Use]:
    opening = _tokens(user_prompt(user_brief(cell.persona, cell.scenario, experiment.traits, experiment.habits), []))
    fewest, most = _turns(cell.scenario)
    # The next message is written beside the audit, so it is paid for even when the audit ends the conversation.
    spans = (range(len(cell.scenario.opening), turns) for turns in (min(fewest + 1, most), most))
    return [(len(span), _growing(opening, span), len(span) * _USER_TOKENS) for span in spans]


def _judge(scenario: Scenario, audit_at: str) -> list[_Use]:
    items = [item for item in Ledger(scenario, has_judge=True).due(1, final=True) if not item.check]
    holds = [item for item in items if item.type == "must_hold" or audit_at == "end"]
    each_turn = [item for item in items if item not in holds]
    uses = []
    for turns in _turns(scenario):
        audits = [(asked, span) for asked, span in ((each_turn, range(1, turns + 1)), (holds, [turns])) if asked]
        uses.append(
            (
                sum(len(span) for _, span in audits),
                sum(_growing(_tokens(judge_prompt(scenario, [], asked)), span) for asked, span in audits),
                sum(len(span) * len(asked) * _FINDING_TOKENS for asked, span in audits),
            )
        )
    return _with_scores(uses, scenario)


def _with_scores(uses: list[_Use], scenario: Scenario) -> list[_Use]:
    """One more call applies all the rubrics."""
    if not (rubrics := {name: score for name, score in scenario.scores.items() if score.rubric}):
        return uses
    opening = _tokens(score_prompt(scenario, [], rubrics))
    return [
        (calls + 1, tokens_in + _growing(opening, [turns]), tokens_out + len(rubrics) * _FINDING_TOKENS)
        for (calls, tokens_in, tokens_out), turns in zip(uses, _turns(scenario), strict=True)
    ]


def _judge_again(scenario: Scenario) -> list[_Use]:
    items = [item for item in Ledger(scenario, has_judge=True).due(1, final=True) if not item.check]
    opening = _tokens(judge_prompt(scenario, [], items))
    uses = [
        (calls, _growing(opening, [turns] * calls), calls * len(items) * _FINDING_TOKENS)
        for calls, turns in zip((1, 2) if items else (0, 0), _turns(scenario), strict=True)
    ]
    return _with_scores(uses, scenario)


def audit_use(scenario: Scenario, messages: Sequence[Message], carried: Sequence[CriterionResult]) -> _Use:
    """One reading of a conversation that is over."""
    items = [item for item in Ledger(scenario, has_judge=True, earlier=carried).due(1, final=True) if not item.check]
    return (1, _tokens(judge_prompt(scenario, messages, items)), len(items) * _FINDING_TOKENS) if items else (0, 0, 0)


def audit_estimate(judge: Model, uses: Sequence[_Use]) -> RoleEstimate:
    """At the high end, each conversation is read again to confirm a finding."""
    once, twice = (_role("judge", judge, [([use, use], times) for use in uses]) for times in (1, 2))
    cost = once.cost and twice.cost and Range(once.cost.low, twice.cost.high)
    calls, tokens = Range(once.calls.low, twice.calls.high), Range(once.tokens.low, twice.tokens.high)
    return RoleEstimate("judge", judge.name, calls, tokens, cost)


def _agent(agent: PromptedAdapter, scenario: Scenario) -> list[_Use]:
    """At the high end, an agent with tools uses one on every turn."""
    told = agent.system + "".join(as_text(tool.schema) for tool in agent.by_name.values())
    opening = len(told) // _CHARACTERS_IN_A_TOKEN + _USER_TOKENS
    return [
        (turns * steps, _growing(opening, range(turns)) * steps, turns * steps * _AGENT_TOKENS)
        for turns, steps in zip(_turns(scenario), (1, 2 if agent.by_name else 1), strict=True)
    ]


def _growing(opening: int, turns_so_far: Sequence[int]) -> int:
    return opening * len(turns_so_far) + sum(turns_so_far) * (_USER_TOKENS + _AGENT_TOKENS)


def _tokens(prompt: Prompt) -> int:
    return sum(len("".join(message["content"])) for message in prompt) // _CHARACTERS_IN_A_TOKEN


def _role(role: str, model: Model, weighted: Sequence[tuple[list[_Use], int]]) -> RoleEstimate:
    calls, tokens_in, tokens_out = (
        [sum(uses[end][part] * count for uses, count in weighted) for end in (0, 1)] for part in range(3)
    )
    price = price_of(model)
    cost = Range(*(price.of(tokens_in[end], 0, tokens_out[end]) for end in (0, 1))) if price else None
    return RoleEstimate(role, model.name, Range(*calls), _total([Range(*tokens_in), Range(*tokens_out)]), cost)


def _total(ranges: Iterable[Range]) -> Range:
    listed = list(ranges)
    return Range(sum(part.low for part in listed), sum(part.high for part in listed))
