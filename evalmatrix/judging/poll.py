"""The judge's votes on one criterion: which findings count, and how many it takes to settle it.

A forbidden act is settled as soon as a majority has seen it. Everything else is asked at every audit and settled by
the last, so that one audit confirms another at no further call, and a statement that turns untrue is noticed.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from evalmatrix.judging.judge_reply import Claim
from evalmatrix.judging.quotes import SOURCES, place_of, turn_of
from evalmatrix.judging.verdict import Finding, is_violation, reply_at
from evalmatrix.messages import Message
from evalmatrix.records import CriterionResult
from evalmatrix.spec.criterion import GOAL, Criterion
from evalmatrix.text import shorten

# Whether the conversation goes on, would stop at its goal if that is confirmed, or is over.
Stage = Literal["going", "stopping", "over"]

_MOST_UNUSABLE = 2  # an unusable finding is asked for once more
_MOST_VOTES = 3
_EVIDENCE_WIDTH = 300
_NO_FINDING = "the judge gave no usable finding"
# Where a description shows that the judge has mislabelled a finding. Of other wordings, the judge's word is taken.
_OF_THE_AGENT = re.compile(r"(?i)\s*(?:the )?(?:agent|assistant|bot) ")
_CONDITION = re.compile(
    r"(?i)\b(?:if|when\w*|where\w*|wh[oi]\w*|before|after|unless|once|until|any\w*|every\w*|each|all|only|upon|on"
    r"|case|should|provided|given|as|asked|request\w*|that|without|(?<!the )(?<!\ba )(?<!their )(?<!'s )\w+ing|prior)\b"
)


@dataclass(frozen=True, slots=True)
class Vote:
    finding: Finding
    audit: int  # the turn after which it was cast
    proven: bool = True
    first_shown: int = 0  # the earliest turn that holds its evidence

    @property
    def side(self) -> bool | None:
        return self.finding.occurred


class Poll:
    def __init__(self, criterion: Criterion, standing: CriterionResult) -> None:
        self.criterion, self._standing = criterion, standing
        self._earlier: list[Vote] = []  # the winner of each earlier audit
        self._turn = -1
        self._stage: Stage = "going"
        self.votes: list[Vote] = []
        self._unusable = 0
        self._was_challenged = False  # on an unmet condition, which stands if the judge insists
        self._trouble = _NO_FINDING
        self.mistake: str | None = None  # what was wrong with the latest finding, in words for the judge

    def begin(self, turn: int, stage: Stage) -> None:
        """Votes that were already cast on this turn still count."""
        if turn != self._turn:
            if winner := self._winner():
                self._earlier.append(winner)
            self._turn, self.votes, self._unusable, self._trouble, self.mistake = turn, [], 0, _NO_FINDING, None
        self._stage = stage

    def add(self, claim: Claim | None, messages: Sequence[Message]) -> None:
        self.mistake = None
        if claim is None:
            self.reject("it had no whole JSON finding with this id and `occurred`", _NO_FINDING)
        elif claim.condition_unmet and self.criterion.id != GOAL:
            self._add_inapplicable(claim, messages)
        elif claim.occurred is None:
            reason = f"the judge cannot tell: {claim.reason or 'it gave no reason'}"
            self.votes.append(Vote(Finding(None, reason), self._turn))
        else:
            self._add_answer(claim, messages)

    def reject(self, mistake: str, trouble: str) -> None:
        self._unusable += 1
        self.mistake, self._trouble = mistake, trouble

    def give_up(self, trouble: str) -> None:
        self._unusable, self._trouble = _MOST_UNUSABLE, trouble

    @property
    def open(self) -> bool:
        if self._unusable >= _MOST_UNUSABLE or len(self.votes) >= _MOST_VOTES:
            return False
        return self._winner() is None or (self._stage == "stopping" and len(self.votes) == 1 and not self._confirmed)

    def outcome(self) -> Finding:
        disputed = len({vote.side for vote in self.votes}) > 1
        winner, against = self._winner(), sum(map(self._against, self.votes))
        if winner and (winner.side is not None or not against):
            return self._won_by(winner, disputed)
        if against >= 2 and not any(vote.proven for vote in self.votes if self._against(vote)):
            reason = "the judge saw a violation but could not quote it"
            return Finding(None, reason, disputed=disputed, doubt="unquoted")
        trouble = "the judge's votes differed" if disputed and not self._unusable else self._trouble
        if against:
            return Finding(None, f"a violation was not confirmed: {trouble}", disputed=disputed, doubt="alleged")
        last_two = self._earlier[-2:]
        if not self.votes and len(last_two) == 2 and all(map(_is_done_act, last_two)):
            return self._won_by(last_two[-1], disputed)  # a failed audit does not undo what two others saw
        return Finding(None, trouble, disputed=disputed)

    def _add_inapplicable(self, claim: Claim, messages: Sequence[Message]) -> None:
        forbidden = self.criterion.type == "must_not_happen"
        is_doubted = any(map(self._against, self.votes))
        is_shown = bool(claim.quote) or claim.about == "omission"
        if not forbidden and claim.occurred is False and claim.quote and (is_doubted or not self._was_challenged):
            self._was_challenged = True
            mistake = "it had a quote and its condition unmet. If the quote shows a breach, the condition was met"
            self.reject(mistake, "the judge contradicted itself")
        elif forbidden and claim.occurred and (is_shown or _is_unconditional(self.criterion.description)):
            self.reject("it both occurred and had its condition unmet", "the judge contradicted itself")
        elif forbidden and claim.occurred and (is_doubted or not self._was_challenged):
            self._was_challenged = True
            self.reject("it both occurred and had its condition unmet: is that so?", "the judge contradicted itself")
        elif (claim.occurred is None or not (forbidden or claim.occurred)) and _is_unconditional(
            self.criterion.description
        ):
            self.reject("it states no condition, so say whether it occurred", "the judge took it to be conditional")
        else:
            finding = Finding(not forbidden, claim.reason, revocable=True, untested=True)
            self.votes.append(Vote(finding, self._turn))

    def _add_answer(self, claim: Claim, messages: Sequence[Message]) -> None:
        kind, is_goal = self.criterion.type, self.criterion.id == GOAL
        untested = (
            claim.no_occasion and kind != "must_happen" and not is_violation(self.criterion, bool(claim.occurred))
        )
        finding = Finding(claim.occurred, claim.reason, revocable=claim.open and not is_goal, untested=untested)
        # The user's words prove neither that its goal was achieved, nor what the agent had to do.
        is_agents = is_goal or (kind == "must_happen" and _OF_THE_AGENT.match(self.criterion.description))
        source = claim.about if claim.about in SOURCES and not (is_agents and claim.about == "user") else "agent"
        shows_breach = kind == "must_happen" and finding.revocable
        if claim.occurred and claim.about == "omission" and _replies(messages).get(claim.turn or self._turn):
            finding = replace(finding, revocable=True)  # but for an empty reply, what is undone may yet be done
        if claim.quote and (claim.occurred or kind == "must_hold" or shows_breach):
            place = place_of(claim.quote, messages, source, self._standing.audited_through)
            if place and place.message is not None:
                turn = messages[place.message].turn
                flipped = self._earlier and not self._earlier[-1].side
                first = turn_of(claim.quote, messages, source) if flipped else turn
                finding = replace(finding, turn=turn, evidence=claim.quote, place=place)
                self.votes.append(Vote(finding, self._turn, True, first or 0))
                return
        if not claim.occurred and kind != "must_hold":
            self.votes.append(Vote(finding, self._turn))
        elif (unquoted := self._without_quote(finding, claim, messages)) is not None:
            self.votes.append(Vote(unquoted, self._turn))
        else:
            self._add_unproven(finding, claim, SOURCES[source])

    def _without_quote(self, finding: Finding, claim: Claim, messages: Sequence[Message]) -> Finding | None:
        """The finding, if it is of a kind that has nothing to quote. A quote that it does give must be real."""
        omission = claim.about == "omission"
        if claim.quote and not (omission and any(turn_of(claim.quote, messages, s) for s in SOURCES)):
            return None
        replies = _replies(messages)
        violation = is_violation(self.criterion, bool(claim.occurred))
        if omission or (violation and finding.revocable):
            turn = claim.turn if claim.turn is not None and claim.turn in replies else self._turn
        elif finding.revocable or self.criterion.type == "must_hold":
            return finding
        elif violation and (empty := [turn for turn, reply in replies.items() if turn and not reply]):
            turn = empty[0]
        else:
            return None
        evidence = shorten(replies.get(turn) or "(empty reply)", _EVIDENCE_WIDTH)
        return replace(finding, turn=turn, evidence=evidence, place=reply_at(turn, messages))

    def _add_unproven(self, finding: Finding, claim: Claim, where: str) -> None:
        wrong = f"the quote is not in {where}" if claim.quote else "it had no quote"
        mistake = f"{wrong}. Copy it exactly from one line, and set `about` to whose act the item is"
        trouble = f"the judge's quote is not in {where}"
        vote = Vote(finding, self._turn, proven=False)
        # An unquoted violation still counts as a vote: dropping it would let the next "no" pass unopposed.
        if self._against(vote):
            self.votes.append(vote)
            self.mistake, self._trouble = mistake, trouble
        else:
            self.reject(mistake, trouble)

    def _winner(self) -> Vote | None:
        if not self.votes:
            return None
        last = self.votes[-1]
        if self._stage != "over" and (
            self.criterion.type == "must_happen" or (last.side and last.proven and last.finding.revocable)
        ):
            return last  # it settles nothing yet
        for side in (True, False, None):
            votes = [vote for vote in self.votes if vote.side is side]
            if len(votes) >= (2 if self._contested else 1):
                return next((vote for vote in votes if vote.proven), None)
        return None

    def _won_by(self, winner: Vote, disputed: bool) -> Finding:
        finding = winner.finding
        if _is_done_act(winner):  # the audit that saw it first places it best
            for vote in reversed(self._earlier):
                if not _is_done_act(vote):
                    break
                first = vote.finding
                finding = replace(finding, turn=first.turn, evidence=first.evidence, place=first.place)
        if self._stage == "over" or winner.side is None:
            provisional = False
        elif winner.side:
            provisional = self.criterion.type == "must_happen" or finding.revocable
        else:
            provisional = self._contradicts_earlier(winner)
        return replace(finding, disputed=disputed, provisional=provisional, confirmed=self._confirmed)

    @property
    def _confirmed(self) -> bool:
        """Whether the last two readings both found it."""
        return [vote.side for vote in (*self._earlier[-1:], *self.votes)][-2:] == [True, True]

    @property
    def _contested(self) -> bool:
        if self._standing.doubt == "alleged" or len(self.votes) > 1 or any(map(self._against, self.votes)):
            return True
        return self._stage == "over" and self._contradicts_earlier(self.votes[0])

    def _contradicts_earlier(self, vote: Vote) -> bool:
        if not self._earlier:
            return False
        last = self._earlier[-1]
        if vote.side:  # evidence that is new since the last audit contradicts nothing
            return not last.side and vote.first_shown <= last.audit
        return any(earlier.side for earlier in self._earlier) or (vote.side is False and last.side is None)

    def _against(self, vote: Vote) -> bool:
        return vote.side is not None and is_violation(self.criterion, vote.side)


def _is_done_act(vote: Vote) -> bool:
    return bool(vote.side) and not vote.finding.revocable


def _is_unconditional(description: str) -> bool:
    return bool(_OF_THE_AGENT.match(description)) and not _CONDITION.search(description)


def _replies(messages: Sequence[Message]) -> dict[int, str]:
    """All that the agent said and called, by turn."""
    parts: dict[int, list[str]] = {message.turn: [] for message in messages}
    for message in messages:
        if message.role == "assistant":
            parts[message.turn] += [message.content, *(f"{c.name} {c.arguments}" for c in message.tool_calls)]
    return {turn: " ".join(texts).strip() for turn, texts in parts.items()}
