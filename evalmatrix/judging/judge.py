"""One audit by the judge: asking, asking again, verifying quotes, and confirming violations by majority."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from evalmatrix.judging.judge_prompt import SCHEMA, judge_prompt
from evalmatrix.judging.judge_reply import Claim, read_claims
from evalmatrix.judging.quotes import turn_of
from evalmatrix.judging.verdict import Finding, is_violation
from evalmatrix.llm.client import Client
from evalmatrix.llm.errors import ModelError
from evalmatrix.messages import Message
from evalmatrix.records import Audit, Call, CriterionResult
from evalmatrix.spec.criterion import Criterion
from evalmatrix.spec.scenario import Scenario

_MOST_UNUSABLE = 2  # an unusable finding is asked for once more
_MOST_VOTES = 3


@dataclass
class Poll:
    """The judge's votes on one criterion in one audit."""

    criterion: Criterion
    standing: CriterionResult
    votes: list[Finding] = field(default_factory=list)
    unusable: int = 0
    trouble: str = "the judge gave no usable finding"

    def add(self, claim: Claim | None, messages: Sequence[Message]) -> None:
        if claim is None:
            self.unusable += 1
            return
        turn = turn_of(claim.quote, messages, self.standing.audited_through) if claim.quote else None
        if not claim.occurred and self.criterion.type != "must_hold":
            turn = None
        vote = Finding(claim.occurred, claim.reason, turn, None if turn is None else claim.quote)
        # An unquoted violation still counts as a vote: dropping it would let the next "no" pass unopposed.
        if self._proven(vote) or self._against(vote):
            self.votes.append(vote)
        else:
            self.unusable += 1
            self.trouble = "the judge's quote is not in the agent's words or tool calls"

    @property
    def contested(self) -> bool:
        return self.standing.doubt == "alleged" or any(map(self._against, self.votes))

    @property
    def open(self) -> bool:
        return self._winner() is None and self.unusable < _MOST_UNUSABLE and len(self.votes) < _MOST_VOTES

    def outcome(self) -> Finding:
        against = sum(map(self._against, self.votes))
        disputed = 0 < against < len(self.votes)
        if winner := self._winner():
            return Finding(winner.occurred, winner.reason, winner.turn, winner.evidence, disputed)
        if against >= 2:
            reason = "the judge saw a violation but could not quote it"
            return Finding(None, reason, disputed=disputed, doubt="unquoted")
        if against:
            return Finding(None, f"a violation was not confirmed: {self.trouble}", disputed=disputed, doubt="alleged")
        return Finding(None, self.trouble)

    def _winner(self) -> Finding | None:
        for side in (True, False):
            votes = [vote for vote in self.votes if vote.occurred is side]
            if len(votes) >= (2 if self.contested else 1):
                return next(filter(self._proven, votes), None)
        return None

    def _against(self, vote: Finding) -> bool:
        return is_violation(self.criterion, bool(vote.occurred))

    def _proven(self, vote: Finding) -> bool:
        return not vote.occurred or vote.turn is not None or self.criterion.type == "must_hold"


class Judge:
    """Judges one conversation, and keeps each call and raw reply on its record."""

    def __init__(self, client: Client, scenario: Scenario, audits: list[Audit], calls: list[Call]) -> None:
        self._client, self._scenario, self._audits, self._calls = client, scenario, audits, calls
        self.failure: ModelError | None = None  # of the latest audit

    async def audit(self, polls: Sequence[Poll], messages: Sequence[Message], turn: int) -> None:
        self.failure = None
        purpose: Literal["audit", "retry", "confirm"] = "audit"
        while asked := [poll for poll in polls if poll.open]:
            record = Audit(turn, purpose, [poll.criterion.id for poll in asked])
            self._audits.append(record)
            prompt = judge_prompt(self._scenario, messages, [poll.criterion for poll in asked], purpose)
            try:
                reply = await self._client.complete(prompt, role="judge", calls=self._calls, schema=SCHEMA)
            except ModelError as error:
                self.failure, record.error = error, str(error)
                for poll in asked:
                    poll.trouble = f"the judge failed: {error}"
                return
            record.reply = reply.text
            claims = {} if reply.truncated else read_claims(reply.text, record.asked)
            for poll in asked:
                if reply.truncated:
                    poll.trouble = record.error = "the judge's reply was cut off at its token limit"
                poll.add(claims.get(poll.criterion.id), messages)
            purpose = "confirm" if any(poll.open and poll.votes for poll in polls) else "retry"
