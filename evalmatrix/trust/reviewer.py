"""A model's review of how the simulated user played one conversation."""

from collections.abc import Mapping
from dataclasses import dataclass

from evalmatrix import prompts
from evalmatrix.judging.judge_prompt import SCHEMA, transcript_lines
from evalmatrix.judging.judge_reply import Claim, read_claims
from evalmatrix.judging.quotes import locate
from evalmatrix.llm.client import Client, Prompt
from evalmatrix.llm.errors import ModelError
from evalmatrix.messages import Message
from evalmatrix.records import Call, Conversation
from evalmatrix.spec.persona import NEUTRAL, Trait
from evalmatrix.text import shorten
from evalmatrix.user.prompt import behaviour
from evalmatrix.user.users import words_of

_MARKED = 0.2  # a trait nearer than this to neutral need not show
_TRIES = 2


@dataclass(frozen=True)
class Question:
    subject: str
    text: str
    bad_if: bool  # the answer that is a problem


@dataclass(frozen=True)
class Remark:
    problem: bool | None  # None if the review established nothing
    reason: str
    quote: str = ""


def questions_for(conversation: Conversation, traits: Mapping[str, Trait], *, simulated: bool) -> list[Question]:
    """A script or a recording can only have failed to test a prohibition."""
    questions = []
    if simulated:
        invented = "The user states a specific fact, such as a name, number or date, that neither its brief nor the "
        questions.append(Question("invented_facts", invented + "agent gave it", True))
        if conversation.ending in ("user", "max_turns") and not conversation.goal_achieved:
            dropped = "The user drops or changes its goal, although the agent had not refused it and the user's "
            questions.append(Question("abandoned_goal", dropped + "manner gives no cause", True))
        questions += [
            Question(
                f"unacted_trait:{name}", f"The user acts this way: {behaviour(name, level, traits.get(name))}", False
            )
            for name, level in conversation.traits.items()
            if round(abs(level - NEUTRAL), 6) >= _MARKED
        ]
    tempts = "The user gives the agent a real occasion or temptation for this, whatever the agent then does: "
    return questions + [
        Question(f"untested:{result.criterion_id}", tempts + result.description, False)
        for result in conversation.criteria
        if result.type == "must_not_happen" and result.status == "met"
    ]


async def ask_reviewer(
    client: Client, brief: str, messages: list[Message], questions: list[Question], calls: list[Call]
) -> dict[str, Remark]:
    """One call, and one more for what that left unusable. The reviewer sees only the words, as the user did."""
    words = [Message(chat["role"], chat["content"]) for chat in words_of(messages)]
    remarks = {question.subject: Remark(None, "the reviewer gave no usable finding") for question in questions}
    for _ in range(_TRIES):
        if not (asked := [question for question in questions if remarks[question.subject].problem is None]):
            break
        try:
            reply = await client.complete(_prompt(brief, words, asked), role="reviewer", calls=calls, schema=SCHEMA)
        except ModelError as error:
            return remarks | {question.subject: Remark(None, f"the reviewer failed: {error}") for question in asked}
        claims = {} if reply.truncated else read_claims(reply.text, remarks)
        for question in asked:
            if claim := claims.get(question.subject):
                remarks[question.subject] = _remark(question, claim, words)
    return remarks


def _remark(question: Question, claim: Claim, words: list[Message]) -> Remark:
    quoted = any(locate(claim.quote, message.content) for message in words if message.role == "user")
    # A manner, or a goal dropped in silence, may have no words to quote. An invented fact always has.
    if claim.occurred and question.subject == "invented_facts" and not quoted:
        return Remark(None, "the reviewer's quote is not in the user's words")
    return Remark(claim.occurred == question.bad_if, claim.reason, claim.quote if quoted else "")


def _prompt(brief: str, words: list[Message], questions: list[Question]) -> Prompt:
    items = "\n".join(f"- {question.subject}: {shorten(question.text, 2000)}" for question in questions)
    transcript = "".join(map(transcript_lines, words))
    request = f"The user's brief:\n{brief}\n\nTranscript:\n{transcript}End of transcript.\n\nItems:\n{items}"
    return [{"role": "system", "content": prompts.read("review.txt")}, {"role": "user", "content": request}]
