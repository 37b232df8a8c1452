"""Asking the judge, and asking again until each criterion has the votes that it needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from evalmatrix.judging.judge_prompt import (
    AUDIT_AND_USER_SCHEMA,
    AUDIT_SCHEMA,
    SCORES_SCHEMA,
    judge_prompt,
    reask_note,
    score_prompt,
)
from evalmatrix.judging.judge_reply import Answer, Claim, has_afterword, read_answer, read_scores
from evalmatrix.judging.poll import Poll
from evalmatrix.judging.quotes import turn_of
from evalmatrix.judging.verdict import is_violation
from evalmatrix.llm.client import Client
from evalmatrix.llm.errors import ModelError
from evalmatrix.messages import Message
from evalmatrix.records import Audit, Call
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.score import Score

_CUT_OFF = "the judge's reply was cut off at its token limit"
_AFTERWORD = "words followed the JSON. Put your final answer in the JSON, and write nothing after it"


@dataclass
class UserWatch:
    """What the judge says of a user model, beside its findings."""

    first_turn: int  # the first that the model wrote: earlier messages were given
    goal_raised: bool = True
    _lapses: list[Message | None] = field(default_factory=list)  # for each answer, the message that was out of role

    def note(self, answer: Answer, messages: Sequence[Message]) -> None:
        own = [m for m in messages if m.role == "user" and m.turn >= self.first_turn]
        if own and answer.goal_raised is not None:
            self.goal_raised = answer.goal_raised
        if (quote := answer.off_role) is not None:
            named = own[-1:] if quote is True else (m for m in own if quote and turn_of(quote, [m], "user") is not None)
            self._lapses.append(next(iter(named), None))

    @property
    def off_role(self) -> Message | None:
        """A message that the latest answer names, or two others did. One that was not repeated was a slip."""
        named = [message for message in self._lapses if message]
        return named[-1] if named and (len(named) > 1 or self._lapses[-1]) else None


class Judge:
    """Judges one conversation, and keeps each call and raw reply on its record."""

    def __init__(self, client: Client, scenario: Scenario, audits: list[Audit], calls: list[Call]) -> None:
        self._client, self._scenario, self._audits, self._calls = client, scenario, audits, calls
        self.failure: ModelError | None = None  # of the latest call
        self.user: UserWatch | None = None
        self._given: set[tuple[object, ...]] = set()  # each answer so far, with its turn and id

    async def audit(self, polls: Sequence[Poll], messages: Sequence[Message], turn: int) -> None:
        while asked := [poll for poll in polls if poll.open]:
            mistakes = {poll.criterion.id: poll.mistake for poll in asked if poll.mistake}
            purpose: Literal["audit", "retry", "confirm"]
            purpose = "confirm" if any(poll.votes for poll in asked) else "retry" if mistakes else "audit"
            readings = sum(audit.turn == turn and audit.purpose not in ("check", "score") for audit in self._audits)
            record = Audit(turn, purpose, [poll.criterion.id for poll in asked])
            self._audits.append(record)
            note = reask_note(readings + 1, mistakes) if readings else ""
            await self._ask(asked, messages, note, record)

    async def score(
        self, rubrics: Mapping[str, Score], messages: Sequence[Message], note: str
    ) -> dict[str, tuple[float | None, str]]:
        """One reading. A score that words follow counts only if it is given twice. Raises if a call fails."""
        scores: dict[str, tuple[float | None, str]] = {}
        for _ in range(2):
            text = await self._ask_scores(rubrics, messages, note)
            read, is_final = read_scores(text, rubrics), not has_afterword(text, "scores")
            scores |= {name: s for name, s in read.items() if self._is_repeated("score", name, s[0]) or is_final}
            if not (rubrics := {name: rubrics[name] for name in read if name not in scores}):
                break
            note = reask_note(sum(a.purpose == "score" for a in self._audits) + 1, dict.fromkeys(rubrics, _AFTERWORD))
        return scores

    async def _ask_scores(self, rubrics: Mapping[str, Score], messages: Sequence[Message], note: str) -> str:
        record = Audit(messages[-1].turn, "score", list(rubrics))
        self._audits.append(record)
        prompt = score_prompt(self._scenario, messages, rubrics, note)
        try:
            reply = await self._client.complete(prompt, role="judge", calls=self._calls, schema=SCORES_SCHEMA)
        except ModelError as error:
            record.error = str(error)
            raise
        record.reply, record.error = reply.text, _CUT_OFF if reply.truncated else None
        return "" if reply.truncated else reply.text

    async def _ask(self, polls: Sequence[Poll], messages: Sequence[Message], note: str, record: Audit) -> None:
        self.failure = None
        items, schema = [poll.criterion for poll in polls], AUDIT_AND_USER_SCHEMA if self.user else AUDIT_SCHEMA
        prompt = judge_prompt(self._scenario, messages, items, note, watch_user=self.user is not None)
        try:
            reply = await self._client.complete(prompt, role="judge", calls=self._calls, schema=schema)
        except ModelError as error:
            self.failure, record.error = error, str(error)
            for poll in polls:
                poll.give_up(f"the judge failed: {error}")
            return
        record.reply = reply.text
        if reply.truncated:
            record.error = _CUT_OFF
            for poll in polls:
                poll.reject("it was cut off at the token limit, so be brief", _CUT_OFF)
            return
        answer, is_final = read_answer(reply.text, record.asked), not has_afterword(reply.text, "findings")
        for poll in polls:
            claim = answer.claims.get(poll.criterion.id)
            if not claim or self._is_checked(poll, claim, record.turn) or is_final:
                poll.add(claim, messages)
            else:
                poll.mistake = _AFTERWORD  # it stays open, and loses none of its tries
        if self.user:
            self.user.note(answer, messages)

    def _is_checked(self, poll: Poll, claim: Claim, turn: int) -> bool:
        """Whether another reading has given it too, or will have to, as with a violation."""
        is_repeated = self._is_repeated(turn, poll.criterion.id, claim.occurred, claim.condition_unmet)
        is_answer = claim.occurred is not None and not claim.condition_unmet
        return is_repeated or (is_answer and is_violation(poll.criterion, bool(claim.occurred)))

    def _is_repeated(self, *answer: object) -> bool:
        is_known = answer in self._given
        self._given.add(answer)
        return is_known
