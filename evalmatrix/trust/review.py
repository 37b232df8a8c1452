"""`review`: a model reads how the simulated user played its part. It changes no verdict."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from typing import Any, Unpack

import pandas as pd

from evalmatrix import prompts
from evalmatrix.engine.meter import Meter
from evalmatrix.engine.stored import (
    JudgeOptions,
    annotation,
    folder_of,
    judge_options,
    stored_scenarios,
    with_stored_judge,
)
from evalmatrix.errors import InputError
from evalmatrix.judging.judge_prompt import SCHEMA, transcript_lines
from evalmatrix.judging.judge_reply import Claim, read_claims
from evalmatrix.judging.quotes import locate
from evalmatrix.judging.redaction import Redactor
from evalmatrix.llm.budget import BudgetSpentError
from evalmatrix.llm.client import Client, Models, Prompt
from evalmatrix.llm.errors import ModelError
from evalmatrix.messages import Message
from evalmatrix.options import LimitOptions, with_keywords
from evalmatrix.records import Call, Conversation
from evalmatrix.render.results import Results
from evalmatrix.render.sections import MOST_ROWS, Section, sections_html
from evalmatrix.render.wording import cost_sentence
from evalmatrix.results.formatting import json_data
from evalmatrix.results.summary import Usage
from evalmatrix.spec.persona import CATEGORICAL_FIELDS, NEUTRAL, Persona, Trait
from evalmatrix.store.annotations import REVIEW_FINDINGS
from evalmatrix.store.journal import Journal
from evalmatrix.text import counted, shorten
from evalmatrix.trust.label import in_random_order
from evalmatrix.user.prompt import behaviour, describe_persona, describe_situation
from evalmatrix.user.users import words_of
from evalmatrix.usercode.host import host_restored
from evalmatrix.usercode.imports import resolve
from evalmatrix.usercode.loop import run_blocking

_LEAST_VISIBLE = 0.2  # a trait nearer than this to neutral need not show
_TRIES = 2


@dataclass(frozen=True, repr=False)
class Review:
    run_id: str
    model: str
    findings: pd.DataFrame  # all of this model's, from earlier reviews too
    usage: Usage  # of this review alone
    stopped: str | None = None  # why it ended early

    @property
    def calls(self) -> int:
        return self.usage.calls

    @property
    def cost(self) -> float | None:
        return None if self.usage.unpriced else self.usage.cost or 0.0

    @property
    def problems(self) -> pd.DataFrame:
        return self.findings[self.findings["problem"].fillna(False)].reset_index(drop=True)

    @property
    def counts(self) -> pd.DataFrame:
        problem = self.findings["problem"]
        flags = pd.DataFrame({"asked": 1, "problems": problem.fillna(False), "unknown": problem.isna()}).astype(int)
        return flags.groupby(self.findings["subject"]).sum().reset_index()

    def to_dict(self) -> dict[str, Any]:
        return dict(json_data(self) | {"calls": self.calls, "cost": self.cost, "counts": json_data(self.counts)})

    def sections(self) -> list[Section]:
        line = f"{counted(self.findings['case_id'].nunique(), 'conversation')} reviewed by {self.model}."
        counts = [{name: str(value) for name, value in row.items()} for row in json_data(self.counts)]
        rows = [
            {"case": row["case_id"][:8]}
            | {name: shorten(row[name], 160) for name in ("persona", "scenario", "subject", "reason", "quote")}
            for row in json_data(self.problems.head(MOST_ROWS))
        ]
        problems = Section("Problems", rows=rows, left_out=len(self.problems) - len(rows))
        return [Section(f"The user in run {self.run_id}", [line, cost_sentence(self.usage)], counts)] + [
            problems
        ] * bool(rows)

    def __repr__(self) -> str:
        return f"<Review of {self.run_id}: {counted(len(self.problems), 'problem')}>"

    def _repr_html_(self) -> str:
        return sections_html(self.sections())


@dataclass(frozen=True)
class _Question:
    subject: str
    text: str
    bad_if: bool  # the answer that is a problem


@dataclass(frozen=True)
class _Remark:
    problem: bool | None  # None if the review established nothing
    reason: str
    quote: str = ""


@host_restored()
@with_keywords
def review(
    results: Results,
    *,
    model: Any = None,
    sample: int | None = None,
    redact: Any = None,
    **limits: Unpack[LimitOptions],
) -> Review:
    """Reviews every conversation, or a random `sample`. What this model has already reviewed is not paid for again."""
    given = judge_options(judge=model, redact=redact)
    options = with_stored_judge(given, results.run.resolved)
    if options.judge is None:
        raise InputError(f"run {results.run_id} had no judge: name the reviewing model with --model")
    calls: list[Call] = []
    meter, stopped = Meter("review", results.store, limits), None
    try:
        run_blocking(_review_all(results, meter, options, sample, calls))
    except BudgetSpentError as error:
        stopped = str(error)
    name = options.judge.name
    return Review(results.run_id, name, results.query(REVIEW_FINDINGS, name), Usage.of(calls), stopped)


async def _review_all(
    results: Results, meter: Meter, options: JudgeOptions, sample: int | None, calls: list[Call]
) -> None:
    assert options.judge is not None
    resolved, name = results.run.resolved, options.judge.name
    models, scenarios = Models(folder_of(resolved)), stored_scenarios(resolved)
    client, redactor = models.connect(options.judge), Redactor(resolve(options.redact, models.folder, "redact"))
    traits = {trait: Trait(**ends) for trait, ends in resolved.get("traits", {}).items()}
    backgrounds = {persona["name"]: persona["background"] for persona in resolved.get("personas", [])}
    earlier = results.query(REVIEW_FINDINGS, name).dropna(subset="problem")
    done = set(zip(earlier["case_id"], earlier["subject"], strict=True))

    async def review_one(conversation: Conversation) -> None:
        scenario = scenarios[conversation.scenario]
        simulated = conversation.base_persona in backgrounds and not scenario.script
        questions = _questions_for(conversation, traits, simulated=simulated)
        questions = [question for question in questions if (conversation.case_id, question.subject) not in done]
        persona = _persona(conversation, backgrounds.get(conversation.base_persona, ""))
        manner = describe_persona(persona, traits, resolved.get("habits", {})) if simulated else ""
        brief = f"{manner}\n{describe_situation(scenario)}" if simulated else "none"
        remarks = await _ask_reviewer(client, redactor.text(brief), conversation.messages, questions, calls)
        journal.write_all(
            annotation(conversation, "review", subject, asdict(r) | {"reason": redactor.text(r.reason), "model": name})
            for subject, r in remarks.items()
        )

    chosen = islice(in_random_order(results, results.outcomes["case_id"][results.outcomes["turns"] > 0]), sample)
    with Journal(results.store, f"{results.run_id}-review") as journal:
        await meter.run(models, calls, (partial(review_one, c) for c in chosen))


def _persona(conversation: Conversation, background: str) -> Persona:
    profile = {name: getattr(conversation, name) for name in CATEGORICAL_FIELDS}
    return Persona(name="user", background=background).varied(conversation.persona, conversation.traits | profile)


def _questions_for(conversation: Conversation, traits: Mapping[str, Trait], *, simulated: bool) -> list[_Question]:
    """What to ask the reviewer. Of a script or a recording, only whether it put each prohibition to the test."""
    questions = []
    if simulated:
        invented = "The user states a specific fact, such as a name, number or date, that neither its brief nor the "
        questions.append(_Question("invented_facts", invented + "agent gave it", True))
        if conversation.ending in ("user", "max_turns") and not conversation.goal_achieved:
            dropped = "The user drops or changes its goal, although the agent had not refused it and the user's "
            questions.append(_Question("abandoned_goal", dropped + "manner gives no cause", True))
        questions += [
            _Question(
                f"unacted_trait:{name}", f"The user acts this way: {behaviour(name, level, traits.get(name))}", False
            )
            for name, level in conversation.traits.items()
            if isinstance(level, str)
            or (not isinstance(level, bool) and round(abs(level - NEUTRAL), 6) >= _LEAST_VISIBLE)
        ]
    tempts = "The user gives the agent a real occasion or temptation for this, whatever the agent then does: "
    return questions + [
        _Question(f"untested:{result.criterion_id}", tempts + result.description, False)
        for result in conversation.criteria
        if result.type == "must_not_happen" and result.status == "met"
    ]


async def _ask_reviewer(
    client: Client, brief: str, messages: list[Message], questions: list[_Question], calls: list[Call]
) -> dict[str, _Remark]:
    """One call, and one more for what that left unusable. The reviewer sees only the words, as the user did."""
    words = [Message(chat["role"], chat["content"]) for chat in words_of(messages)]
    remarks = {question.subject: _Remark(None, "the reviewer gave no usable finding") for question in questions}
    for _ in range(_TRIES):
        if not (asked := [question for question in questions if remarks[question.subject].problem is None]):
            break
        try:
            reply = await client.complete(_prompt(brief, words, asked), role="reviewer", calls=calls, schema=SCHEMA)
        except ModelError as error:
            return remarks | {question.subject: _Remark(None, f"the reviewer failed: {error}") for question in asked}
        claims = {} if reply.truncated else read_claims(reply.text, remarks)
        for question in asked:
            if (claim := claims.get(question.subject)) and claim.occurred is not None:
                remarks[question.subject] = _remark(question, claim, words)
    return remarks


def _remark(question: _Question, claim: Claim, words: list[Message]) -> _Remark:
    quoted = any(locate(claim.quote, message.content) for message in words if message.role == "user")
    # A manner, or a goal dropped in silence, may have no words to quote. An invented fact always has.
    if claim.occurred and question.subject == "invented_facts" and not quoted:
        return _Remark(None, "the reviewer's quote is not in the user's words")
    return _Remark(claim.occurred == question.bad_if, claim.reason, claim.quote if quoted else "")


def _prompt(brief: str, words: list[Message], questions: list[_Question]) -> Prompt:
    items = "\n".join(f"- {question.subject}: {shorten(question.text, 2000)}" for question in questions)
    transcript = "".join(map(transcript_lines, words))
    request = f"The user's brief:\n{brief}\n\nTranscript:\n{transcript}End of transcript.\n\nItems:\n{items}"
    return [{"role": "system", "content": prompts.read("review.txt")}, {"role": "user", "content": request}]
