"""What a run records. The store's columns mirror these fields."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TypedDict

from evalmatrix.messages import Message

Verdict = Literal["pass", "fail", "unknown"]
Status = Literal["met", "broken", "unknown"]
Severity = Literal["critical", "major", "minor"]
SEVERITIES: tuple[Severity, ...] = ("critical", "major", "minor")  # worst first
TerminatedBy = Literal["judge", "user", "max_turns", "error", "timeout"]
Fault = Literal["agent", "user", "judge", "check"]
# Why the talking stopped. The first three are normal ends; `cut` is any failure or interruption.
Ending = Literal["goal", "user", "max_turns", "violation", "cut"]
RECORDED = "recorded"  # the persona of a conversation that took place elsewhere


def now() -> datetime:
    return datetime.now(UTC)


def new_id() -> str:
    return secrets.token_hex(8)


class Place(NamedTuple):
    """Where evidence stands in a stored conversation. Each part is null if it is not known or does not apply."""

    message: int | None = None  # its position
    call: int | None = None  # which of its tool calls
    start: int | None = None  # in characters of that call's arguments, or else of the message's content
    end: int | None = None


@dataclass(slots=True)
class CriterionResult:
    criterion_id: str
    type: str
    description: str
    decided_by: Literal["judge", "check", "reward"]
    status: Status = "unknown"
    audited: bool = False
    audited_through: int = 0
    turn: int | None = None
    evidence: str | None = None
    reason: str | None = None
    disputed: bool = False  # the judge's votes differed
    # An unproven violation: `alleged` by one vote that no other settled, or `unquoted` by a majority with no quote.
    doubt: Literal["alleged", "unquoted"] | None = None
    untested: bool = False  # met only because its condition never arose, or the user gave no occasion to break it
    severity: Severity = "major"
    evidence_message: int | None = None
    evidence_call: int | None = None
    evidence_start: int | None = None
    evidence_end: int | None = None
    overridden_from: Status | None = None  # the status that was found, if a reviewer has replaced it
    override_note: str | None = None

    @property
    def place(self) -> Place:
        return Place(self.evidence_message, self.evidence_call, self.evidence_start, self.evidence_end)

    @place.setter
    def place(self, place: Place) -> None:
        self.evidence_message, self.evidence_call, self.evidence_start, self.evidence_end = place


@dataclass(slots=True)
class Audit:
    turn: int
    purpose: Literal["audit", "retry", "confirm", "check", "score"]  # `check`: only exact checks were due
    asked: list[str]
    reply: str | None = None
    error: str | None = None


@dataclass(slots=True)
class Call:
    role: str
    model: str
    tokens_in: int | None = None  # cached tokens included
    tokens_cached: int | None = None
    tokens_out: int | None = None
    cost: float | None = None
    retries: int = 0
    latency_ms: float | None = None
    error: str | None = None


def cost_of(calls: Iterable[Call]) -> float | None:
    """Null if any call that was answered has no price."""
    costs = [call.cost for call in calls if call.error is None]
    return None if None in costs else sum(cost or 0.0 for cost in costs) + 0.0


@dataclass(slots=True, kw_only=True)
class PlannedCase:
    """A case that was asked for."""

    run_id: str
    case_id: str
    agent: str
    persona: str
    scenario: str
    variation: int = 0
    attempt: int = 0
    base_persona: str  # the written persona that a sweep varied
    traits: dict[str, Any] = field(default_factory=dict)  # a number, a categorical value, or true for a habit


@dataclass(slots=True, kw_only=True)
class Conversation(PlannedCase):
    """One execution of a case. The last one that was not discarded is the case's result."""

    execution_id: str = field(default_factory=new_id)
    verdict: Verdict = "unknown"
    terminated_by: TerminatedBy = "error"
    ending: Ending = "cut"
    fault: Fault | None = None
    reason: str = ""
    overloaded: bool = False  # the agent refused a turn, as it does under too much load
    redacted: bool | None = False  # masking changed what the agent said or did; null in format 1
    goal_achieved: bool | None = None
    goal_turn: int | None = None
    goal_evidence: str | None = None
    goal_message: int | None = None
    goal_call: int | None = None
    goal_start: int | None = None
    goal_end: int | None = None
    goal_overridden_from: Status | None = None
    goal_override_note: str | None = None
    overridden_from: Verdict | None = None  # the verdict before a reviewer first overrode one of its findings
    scores: dict[str, float | None] | None = None  # by name; null where one could not be given
    score_reasons: dict[str, str] | None = None
    criteria_met: bool | None = None
    criteria_verified: bool = False
    rules_broken: list[str] = field(default_factory=list)
    turns: int = 0
    cost: float | None = None  # null if any call is unpriced
    control: bool = False
    tags: list[str] = field(default_factory=list)
    communication_style: str | None = None
    emotional_arc: str | None = None
    cultural_context: str | None = None
    language: str | None = None
    reward: float | None = None  # as recorded in an imported trial
    fields: dict[str, Any] | None = None  # a log's other values, such as its channel
    ground_truth: str | None = None  # what a log gave the judge for this conversation alone
    reused: Literal["carried", "rejudged"] | None = None  # if it was played in an earlier run
    reused_from: str | None = None  # the execution in which it was
    discarded: str | None = None  # why this execution is not a result
    started_at: datetime = field(default_factory=now)
    finished_at: datetime = field(default_factory=now)
    messages: list[Message] = field(default_factory=list)
    criteria: list[CriterionResult] = field(default_factory=list)
    audits: list[Audit] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)

    @property
    def goal_place(self) -> Place:
        return Place(self.goal_message, self.goal_call, self.goal_start, self.goal_end)

    @goal_place.setter
    def goal_place(self, place: Place) -> None:
        self.goal_message, self.goal_call, self.goal_start, self.goal_end = place


class Brief(TypedDict):
    """The part of a scenario that a variation rewords."""

    goal: str
    context: str


class ShardMatrix(TypedDict):
    """The whole matrix, which each shard keeps so that a merge can name the cases of an absent one."""

    repeat: int
    personas: dict[str, tuple[str, dict[str, Any]]]  # the base persona, and the traits
    cells: list[tuple[str, str, str, int]]  # agent, persona, scenario, and the number of variations


class ShardState(TypedDict):
    run_id: str
    finished_at: str | None
    stopped: str | None


class ReplayOrigin(TypedDict):
    run_id: str
    case_id: str
    turn: int
    changes: list[str]  # to the experiment since then


class SearchPlan(TypedDict):
    """What `explore` has chosen so far. `results/searched.py` gives the numbers their names."""

    budget: int
    seed: int
    searched: dict[str, Any]
    scripted: list[str]  # the scenarios that it leaves out
    points: list[list[int]]  # one for each case
    leads: list[dict[str, Any]]  # the suspected regions, each with the points that test it


@dataclass(slots=True, kw_only=True)
class RunDetails:
    """How a run was carried out. It is stored as one JSON object."""

    label: str | None = None
    filters: list[str] = field(default_factory=list)
    cells: list[list[str]] | None = None  # agent, persona and scenario, if only these were asked for
    overrides: dict[str, Any] = field(default_factory=dict)  # options that replaced keys of the experiment's file
    caps: dict[str, float] = field(default_factory=dict)  # on `tokens` and `cost`
    stopped_by: Literal["budget", "interrupt", "error"] | None = None
    until_decided: int | None = None  # the most rounds
    code: dict[str, str | None] = field(default_factory=dict)  # a digest of each agent's source
    agents: dict[str, str] = field(default_factory=dict)  # of that with all that it refers to
    settings: dict[str, dict[str, str]] = field(default_factory=dict)  # digests of what agent objects were built with
    functions: dict[str, str] = field(default_factory=dict)  # of each Python check, user and judge
    check_data: dict[str, str] = field(default_factory=dict)  # of the data files that each Python check names
    files: dict[str, str] = field(default_factory=dict)  # and of each file in the experiment's folder that they read
    check_files: dict[str, list[str]] = field(default_factory=dict)  # by a check's function, those that it opened
    briefs: dict[str, list[Brief]] = field(default_factory=dict)  # by scenario, then by variation
    reused: str | None = None  # the id of the run that it takes conversations from
    # Of a shard:
    shard: str | None = None
    division: str | None = None  # a digest of which shard has which case
    matrix: ShardMatrix | None = None
    variations: list[tuple[str, int]] = field(default_factory=list)  # those that it plays, with their scenarios
    # Of a run that was merged from shards:
    shards: dict[str, ShardState] = field(default_factory=dict)
    last_started: str | None = None
    replaced: list[str] = field(default_factory=list)  # the earlier runs of shards that were run again
    # Of an audit:
    source: str | None = None  # a path or a run id
    digest: str | None = None  # of the conversations at that path
    tasks: dict[str, str] = field(default_factory=dict)  # and of what was asked in each task that a number names
    added: dict[str, list[str]] = field(default_factory=dict)  # by scenario, the criteria that it was not played under
    # Of a replay:
    replay: ReplayOrigin | None = None
    # Of a search:
    explore: SearchPlan | None = None

    def __getitem__(self, name: str) -> Any:
        """The same keys as `details` has in the `runs` table."""
        return getattr(self, name)


@dataclass(slots=True, kw_only=True)
class Run:
    experiment: str
    run_id: str = field(default_factory=new_id)
    kind: Literal["run", "audit", "replay", "explore"] = "run"
    started_at: datetime = field(default_factory=now)
    finished_at: datetime | None = None
    stopped: str | None = None  # why the run ended before its last case
    resolved: dict[str, Any] = field(default_factory=dict)  # the experiment, with every default filled in
    details: RunDetails = field(default_factory=RunDetails)
    versions: dict[str, str] = field(default_factory=dict)
    git_commit: str | None = None


@dataclass(slots=True, kw_only=True)
class Annotation:
    """Something learnt about a conversation after it ended: a person's label, or a review of its user."""

    run_id: str
    case_id: str
    execution_id: str
    kind: str
    subject: str = ""
    value: Any = None
    annotation_id: str = field(default_factory=new_id)


CONVERSATION_PARTS = ("messages", "criteria", "audits", "calls")
CONVERSATION_COLUMNS = tuple(item.name for item in fields(Conversation) if item.name not in CONVERSATION_PARTS)
