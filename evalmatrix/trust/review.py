"""`review`: a model reads how the simulated user played its part. It changes no verdict."""

from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from typing import Any

import pandas as pd

from evalmatrix.engine.judging import JudgeOptions, judge_options
from evalmatrix.engine.scheduler import run_jobs
from evalmatrix.engine.stored import annotation, folder_of, stored_scenarios, with_stored_judge
from evalmatrix.errors import InputError
from evalmatrix.judging.redaction import Redactor
from evalmatrix.llm.client import Models
from evalmatrix.records import Call, Conversation, cost_of
from evalmatrix.render.display import sections_html
from evalmatrix.render.sections import MOST_ROWS, Section
from evalmatrix.results.plain import plain
from evalmatrix.results.results import Results
from evalmatrix.spec.persona import CATEGORICAL_FIELDS, Persona, Trait
from evalmatrix.store.journal import Journal
from evalmatrix.text import counted, shorten
from evalmatrix.trust.label import in_random_order
from evalmatrix.trust.reviewer import ask_reviewer, questions_for
from evalmatrix.user.prompt import describe_persona, describe_situation
from evalmatrix.usercode.imports import resolve
from evalmatrix.usercode.loop import run_blocking

_FINDINGS = """
    SELECT case_id, persona, scenario, verdict, subject, (value ->> 'problem')::BOOLEAN AS problem,
           value ->> 'reason' AS reason, value ->> 'quote' AS quote
    FROM annotations JOIN conversations USING (run_id, case_id, execution_id)
    WHERE kind = 'review' AND (value ->> 'model') = ?
    QUALIFY row_number() OVER (PARTITION BY execution_id, subject ORDER BY annotations.recorded_at DESC) = 1
    ORDER BY scenario, persona, case_id, subject"""


@dataclass(frozen=True, repr=False)
class Review:
    run_id: str
    model: str
    findings: pd.DataFrame  # all of this model's, from earlier reviews too
    calls: int
    cost: float | None

    @property
    def problems(self) -> pd.DataFrame:
        return self.findings[self.findings["problem"].fillna(False)].reset_index(drop=True)

    @property
    def counts(self) -> pd.DataFrame:
        problem = self.findings["problem"]
        flags = pd.DataFrame({"asked": 1, "problems": problem.fillna(False), "unknown": problem.isna()}).astype(int)
        return flags.groupby(self.findings["subject"]).sum().reset_index()

    def to_dict(self) -> dict[str, Any]:
        return dict(plain(self) | {"counts": plain(self.counts)})

    def sections(self) -> list[Section]:
        cost = "an unknown cost" if self.cost is None else f"${self.cost:.4f}"
        line = f"{counted(self.findings['case_id'].nunique(), 'conversation')} reviewed by {self.model}. "
        line += f"This took {counted(self.calls, 'new call')}, at {cost}."
        counts = [{name: str(value) for name, value in row.items()} for row in plain(self.counts)]
        rows = [
            {"case": row["case_id"][:8]}
            | {name: shorten(row[name], 160) for name in ("persona", "scenario", "subject", "reason", "quote")}
            for row in plain(self.problems.head(MOST_ROWS))
        ]
        problems = Section("Problems", rows=rows, left_out=len(self.problems) - len(rows))
        return [Section(f"The user in run {self.run_id}", [line], counts)] + [problems] * bool(rows)

    def __repr__(self) -> str:
        return f"<Review of {self.run_id}: {counted(len(self.problems), 'problem')}>"

    def _repr_html_(self) -> str:
        return sections_html(self.sections())


def review(
    results: Results,
    *,
    model: Any = None,
    sample: int | None = None,
    redact: Any = None,
    concurrency: int | None = None,
) -> Review:
    """Reviews every conversation, or a random `sample`. What this model has already reviewed is not paid for again."""
    given = judge_options(judge=model, redact=redact, concurrency=concurrency)
    options = with_stored_judge(given, results.run.resolved)
    if options.judge is None:
        raise InputError(f"run {results.run_id} had no judge: name the reviewing model with --model")
    calls: list[Call] = []
    run_blocking(_review_all(results, options, sample, calls))
    name = options.judge.name
    return Review(results.run_id, name, results.query(_FINDINGS, name), len(calls), cost_of(calls))


async def _review_all(results: Results, options: JudgeOptions, sample: int | None, calls: list[Call]) -> None:
    assert options.judge is not None
    resolved, name = results.run.resolved, options.judge.name
    scenarios, models = stored_scenarios(resolved), Models(folder_of(resolved))
    client, redactor = models.connect(options.judge), Redactor(resolve(options.redact, models.folder, "redact"))
    traits = {trait: Trait(**ends) for trait, ends in resolved.get("traits", {}).items()}
    backgrounds = {persona["name"]: persona["background"] for persona in resolved.get("personas", [])}
    earlier = results.query(_FINDINGS, name).dropna(subset="problem")
    done = set(zip(earlier["case_id"], earlier["subject"], strict=True))

    async def review_one(conversation: Conversation) -> None:
        scenario = scenarios[conversation.scenario]
        simulated = conversation.base_persona in backgrounds and not scenario.script
        questions = questions_for(conversation, traits, simulated=simulated)
        questions = [question for question in questions if (conversation.case_id, question.subject) not in done]
        persona = _persona(conversation, backgrounds.get(conversation.base_persona, ""))
        brief = f"{describe_persona(persona, traits)}\n{describe_situation(scenario)}" if simulated else "none"
        remarks = await ask_reviewer(client, redactor.text(brief), conversation.messages, questions, calls)
        journal.write_all(
            annotation(conversation, "review", subject, asdict(r) | {"reason": redactor.text(r.reason), "model": name})
            for subject, r in remarks.items()
        )

    chosen = islice(in_random_order(results, results.outcomes["case_id"][results.outcomes["turns"] > 0]), sample)
    with Journal(results.store, f"{results.run_id}-review") as journal:
        async with models:
            await run_jobs((partial(review_one, c) for c in chosen), models.limiters, options.concurrency)


def _persona(conversation: Conversation, background: str) -> Persona:
    profile = {name: getattr(conversation, name) for name in CATEGORICAL_FIELDS}
    return Persona(name="user", background=background).varied(conversation.persona, conversation.traits | profile)
