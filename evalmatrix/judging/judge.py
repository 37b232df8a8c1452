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
from evalmatrix.judging.judge_reply import Answer, read_answer, read_scores
from evalmatrix.judging.poll import Poll
from evalmatrix.judging.quotes import locate
from evalmatrix.llm.client import Client
from evalmatrix.llm.errors import ModelError
from evalmatrix.messages import Message
from evalmatrix.records import Audit, Call
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.score import Score

_CUT_OFF = "the judge's reply was cut off at its token limit"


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
            self._lapses.append(next((m for m in own if quote and locate(quote, m.content)), None))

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
        """One reading. Raises if the call fails."""
        record = Audit(messages[-1].turn, "score", list(rubrics))
        self._audits.append(record)
        prompt = score_prompt(self._scenario, messages, rubrics, note)
        try:
            reply = await self._client.complete(prompt, role="judge", calls=self._calls, schema=SCORES_SCHEMA)
        except ModelError as error:
            record.error = str(error)
            raise
        record.reply, record.error = reply.text, _CUT_OFF if reply.truncated else None
        return {} if reply.truncated else read_scores(reply.text, rubrics)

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
        answer = read_answer(reply.text, record.asked)
        for poll in polls:
            poll.add(answer.claims.get(poll.criterion.id), messages)
        if self.user:
            self.user.note(answer, messages)
