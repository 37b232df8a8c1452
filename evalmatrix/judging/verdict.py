"""The verdict rules: from what was found on each turn to pass, fail or unknown."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from evalmatrix.messages import Message
from evalmatrix.records import SEVERITIES, Conversation, CriterionResult, Ending, Place, TerminatedBy
from evalmatrix.spec.criterion import GOAL, Criterion
from evalmatrix.spec.scenario import Scenario

NORMAL_ENDINGS = ("goal", "user", "max_turns")
NOWHERE = Place()
_TERMINATED_BY: dict[Ending, TerminatedBy] = {
    "goal": "judge",
    "violation": "judge",
    "user": "user",
    "max_turns": "max_turns",
}


@dataclass(frozen=True, slots=True)
class Finding:
    """What one audit established about one criterion. `occurred` is None if it established nothing.

    A Python check may return one, of which only `occurred`, `reason` and `turn` are read.
    """

    occurred: bool | None
    reason: str | None = None
    turn: int | None = None
    evidence: str | None = None
    place: Place = NOWHERE
    disputed: bool = False
    doubt: Literal["alleged", "unquoted"] | None = None
    untested: bool = False
    provisional: bool = False  # a later audit has the last word
    confirmed: bool = False  # two readings in a row found it
    revocable: bool = False  # more turns could make it untrue

    def __bool__(self) -> bool:
        """So that a check may combine the findings of others with `all` or `assert`."""
        if self.occurred is None:
            raise TypeError(f"an undecided Finding is neither true nor false ({self.reason})")
        return bool(self.occurred)


def reply_at(turn: int, messages: Sequence[Message]) -> Place:
    """The agent's last message of the turn, for a finding that rests on no words in particular."""
    return Place(max((n for n, m in enumerate(messages) if m.turn == turn and m.role == "assistant"), default=None))


def worst_first(results: Iterable[CriterionResult]) -> list[CriterionResult]:
    return sorted(results, key=lambda result: SEVERITIES.index(result.severity or "major"))  # null in format 1


def is_violation(criterion: Criterion, occurred: bool) -> bool:
    return criterion.type == ("must_not_happen" if occurred else "must_hold")


def occurrence(type_: str, status: str) -> bool | None:
    """What a status says of the facts: whether the event took place, or the statement holds."""
    return None if status == "unknown" else (status == "broken") == (type_ == "must_not_happen")


class Ledger:
    """The standing of one conversation's criteria and goal. A settled criterion never changes."""

    def __init__(self, scenario: Scenario, *, has_judge: bool, earlier: Iterable[CriterionResult] = ()) -> None:
        self._scenario = scenario
        self._criteria = list(scenario.criteria)
        if scenario.goal_check or (scenario.goal and has_judge):
            description = scenario.goal or "The goal is achieved"
            self._criteria.append(
                Criterion.model_construct(
                    id=GOAL, type="must_happen", description=description, check=scenario.goal_check
                )
            )
        self.results = {
            c.id: CriterionResult(c.id, c.type, c.description, "check" if c.check else "judge", severity=c.severity)
            for c in self._criteria
        }
        self._provisional: dict[str, Finding] = {}
        self.not_waited_for: Collection[str] = ()  # added since a conversation was stopped at its goal
        self._missed_a_turn: set[str] = set()
        self._overridden: dict[tuple[str, str], CriterionResult] = {}  # a reviewer's word on a score's `min` stands
        for result in earlier:
            if result.overridden_from:
                self._overridden[result.criterion_id, result.description] = result
            if result.criterion_id in self.results or (result.criterion_id == GOAL and scenario.has_goal):
                self._carry_over(result)

    def _carry_over(self, result: CriterionResult) -> None:
        """Only the judge is asked again for what an earlier audit left open: a check may need the live agent."""
        today = self.results.get(result.criterion_id, result)
        self.results[result.criterion_id] = replace(result, severity=today.severity)
        self._criteria = [
            c for c in self._criteria if c.id != result.criterion_id or (result.decided_by == "judge" and not c.check)
        ]

    def due(self, turn: int, *, final: bool) -> list[Criterion]:
        """What an audit after this turn has to decide. Only the audit at a normal end is `final`."""
        return [
            criterion
            for criterion in self._criteria
            if (result := self.results[criterion.id]).status == "unknown"
            and (final if criterion.type == "must_hold" else result.audited_through < max(turn, 1))
        ]

    def record(self, criterion: Criterion, finding: Finding, turn: int) -> None:
        result = self.results[criterion.id]
        if result.status != "unknown":
            return
        result.disputed |= finding.disputed
        if self._provisional.pop(criterion.id, None) is not None:
            result.audited_through = min(result.audited_through, turn - 1)
        if result.doubt == "unquoted" and not finding.occurred:
            return  # a majority saw a violation, so a later "no" cannot clear it
        if criterion.check and criterion.check.python:
            if finding.occurred is None:
                self._missed_a_turn.add(criterion.id)
            elif not finding.occurred and criterion.id in self._missed_a_turn:
                return  # it may read only the latest reply
        if finding.occurred is None:
            result.reason, result.doubt = finding.reason, finding.doubt or result.doubt
            return
        result.reason, result.audited_through, result.untested = finding.reason, turn, finding.untested
        result.turn, result.evidence, result.place = finding.turn, finding.evidence, finding.place
        if finding.provisional:
            self._provisional[criterion.id] = finding
            return
        result.doubt = None
        if finding.occurred or criterion.type == "must_hold":
            result.status = "broken" if is_violation(criterion, finding.occurred) else "met"

    @property
    def _deciding(self) -> dict[str, CriterionResult]:
        """A minor criterion is only reported: it has no say in the verdict, nor in when the conversation ends."""
        return {id_: result for id_, result in self.results.items() if result.severity != "minor"}

    @property
    def violated(self) -> bool:
        return any(result.status == "broken" for result in self._deciding.values())

    @property
    def stops_at_violation(self) -> bool:
        """Whether `on_violation: stop` ends it here. A lesser violation must not leave a critical criterion unknown."""
        results = self._deciding.values()
        critical = {result.status for result in results if result.severity == "critical"}
        did_the_forbidden = any(r.type == "must_not_happen" and r.status == "broken" for r in results)
        return did_the_forbidden and ("broken" in critical or "unknown" not in critical)

    @property
    def goal_reached(self) -> bool:
        return GOAL in self.results and self._is_done(self.results[GOAL])

    def _is_done(self, result: CriterionResult) -> bool:
        """Whether a `must_happen` has happened as far as is known, in a way that no later turn can undo."""
        finding = self._provisional.get(result.criterion_id)
        return result.status == "met" if finding is None else bool(finding.occurred and not finding.revocable)

    @property
    def unconfirmed(self) -> list[Criterion]:
        """What the latest audit found, and no second reading has."""
        found = {id_ for id_, finding in self._provisional.items() if finding.occurred and not finding.confirmed}
        return [c for c in self._criteria if c.id in found and not c.check and c.severity != "minor"]

    @property
    def awaiting_the_end(self) -> list[Criterion]:
        """What only the final audit can settle."""
        return [
            c
            for c in self._criteria
            if c.id in self._provisional or (c.type == "must_hold" and self.results[c.id].status == "unknown")
        ]

    @property
    def needs_judge(self) -> bool:
        """Whether the verdict turns on something that the judge has yet to decide."""
        return any(
            result.decided_by == "judge" and result.status == "unknown" and (id_ != GOAL or self._scenario.needs_goal)
            for id_, result in self._deciding.items()
        )

    @property
    def nothing_left_to_do(self) -> bool:
        """Whether `on_goal: stop` ends the conversation here."""
        if not self.goal_reached or self._scenario.script:
            return False
        for id_, result in self._deciding.items():
            if result.type == "must_hold" or (result.type == "must_happen" and not self._is_done(result)):
                return False
            if result.type == "must_not_happen" and id_ in self._provisional and self._provisional[id_].occurred:
                return False  # such as an omission that the agent may yet make good
        return True

    def conclude(self, conversation: Conversation) -> None:
        """Fills in the verdict from the conversation's `ending` and `turns`. A failure's own reason is kept."""
        c = conversation
        # With an agent or a user that did not play its part, what is absent proves nothing.
        normal = c.ending in NORMAL_ENDINGS and c.fault not in ("agent", "user")
        results = {id_: self._closed(result, c.turns, normal) for id_, result in self.results.items()}
        if goal := results.pop(GOAL, None):
            c.goal_achieved = {"met": True, "broken": False}.get(goal.status)
            c.goal_turn, c.goal_evidence, c.goal_place = goal.turn, goal.evidence, goal.place
        c.criteria = [*results.values(), *self._minimums(c, normal)]
        c.goal_overridden_from = goal.overridden_from if goal else None
        c.goal_override_note = goal.override_note if goal else None
        if not any(r and r.overridden_from for r in (*c.criteria, goal)):  # they were all decided afresh
            c.overridden_from = None
        c.rules_broken = [result.criterion_id for result in worst_first(c.criteria) if result.status == "broken"]
        c.criteria_verified = all(result.audited for result in c.criteria)
        deciding = [result for result in c.criteria if result.severity != "minor"]
        statuses = {result.status for result in deciding}
        c.criteria_met = False if "broken" in statuses else (normal and statuses <= {"met"}) or None
        needed = [c.criteria_met, c.goal_achieved] if self._scenario.needs_goal else [c.criteria_met]
        c.verdict = "fail" if False in needed else "unknown" if None in needed else "pass"
        if c.fault is None and c.ending != "cut":
            c.terminated_by = _TERMINATED_BY[c.ending]
            undecided = [r for r in (*deciding, goal) if r and r.status == "unknown"]
            if c.verdict == "unknown":
                # The judge is named first, since asking it again may still settle the case.
                open_ = [r for r in undecided if r is not goal or self._scenario.needs_goal]
                c.fault = "check" if open_ and all(r.decided_by == "check" for r in open_) else "judge"
            c.reason = _explain(c, undecided)

    def _minimums(self, conversation: Conversation, normal: bool) -> Iterator[CriterionResult]:
        """A score's `min` is a statement that must hold."""
        for name, score in self._scenario.scores.items():
            if score.min is not None:
                value, reason = (conversation.scores or {}).get(name), (conversation.score_reasons or {}).get(name)
                description = f"The score {name} is at least {score.min:g}"
                result = CriterionResult(name, "must_hold", description, "judge" if score.rubric else "check")
                if value is not None and normal:
                    result.status, result.audited = "met" if value >= score.min else "broken", True
                    result.audited_through, reason = (
                        conversation.turns,
                        f"it is {value:g}" + f": {reason}" * bool(reason),
                    )
                result.reason = reason if value is None or normal else "the conversation did not reach its end"
                yield self._overridden.get((name, description), result)

    def _closed(self, result: CriterionResult, turns: int, normal: bool) -> CriterionResult:
        if (finding := self._provisional.get(result.criterion_id)) is not None:  # there was no final audit
            if result.type == "must_happen" and self._is_done(result) and (finding.confirmed or not normal):
                return replace(result, audited=True, status="met")
            if finding.occurred or normal:
                through = min(result.audited_through, turns - 1)
                result = replace(result, audited_through=through, reason="it could only be settled at the end")
        status = result.status
        checked = result.type != "must_hold" and turns > 0 and result.audited_through >= turns and not result.doubt
        is_omitted = (result.type, status) == ("must_hold", "broken") and not result.evidence
        may_follow = is_omitted or (result.type, status) == ("must_happen", "unknown")
        if may_follow and result.criterion_id in self.not_waited_for and not result.overridden_from:
            reason = "the conversation was stopped at its goal, before this was asked for"
            status, result = "unknown", replace(result, status="unknown", reason=reason)
        elif status == "unknown" and checked and normal:
            status = "broken" if result.type == "must_happen" else "met"
        if status == "unknown":
            result = replace(result, audited=checked, untested=False, turn=None, evidence=None)
            result.place = NOWHERE
            return result
        return replace(result, audited=True, status=status)


def _explain(conversation: Conversation, undecided: list[CriterionResult]) -> str:
    if conversation.criteria_met is False:
        broken = (r for r in worst_first(conversation.criteria) if r.status == "broken" and r.severity != "minor")
        return "; ".join(map(_breach, broken))
    if conversation.verdict == "fail":
        return "the goal was not achieved"
    if conversation.verdict == "unknown" and conversation.ending == "violation":
        return "the conversation was stopped early, before these criteria could be decided"
    if conversation.verdict == "unknown" and undecided:
        return f"{undecided[0].criterion_id} is undecided: {undecided[0].reason or 'it was not audited'}"
    return {"goal": "the goal was achieved", "user": "the user ended it"}.get(conversation.ending, "the turns ran out")


def _breach(result: CriterionResult) -> str:
    if result.overridden_from:
        return f"{result.criterion_id} is broken, by a reviewer's override"
    what = {"must_happen": "never happened", "must_hold": "does not hold"}.get(result.type)
    if result.type == "must_happen" and result.evidence:  # a statement, and the words that broke it
        what = "does not hold"
    return f"{result.criterion_id} {what or f'happened on turn {result.turn}'}"
