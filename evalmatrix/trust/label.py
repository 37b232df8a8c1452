"""`label`: a person's answers on a random sample of a run, given without sight of the judge's."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evalmatrix import json_text
from evalmatrix.engine.rejudge import goal_result
from evalmatrix.engine.stored import annotation, stored_scenarios
from evalmatrix.errors import InputError
from evalmatrix.judging.verdict import NORMAL_ENDINGS, Finding, Ledger
from evalmatrix.messages import Message
from evalmatrix.records import Annotation, Conversation, Verdict
from evalmatrix.render.results import Results
from evalmatrix.spec.criterion import GOAL, Criterion
from evalmatrix.spec.scenario import Scenario
from evalmatrix.store.analysis import LABEL, LABELLED_VERDICT
from evalmatrix.store.annotations import ANNOTATED_CASES, ANNOTATIONS_OF_KIND, JUDGED_CASES
from evalmatrix.store.journal import Journal

# Gets the messages, the scenario and the criteria in question. Gives for each whether it occurred, or None to stop.
Labeller = Callable[[list[Message], Scenario, list[Criterion]], Iterable[bool | None] | None]
_BATCH = 100


@dataclass(frozen=True)
class Question:
    """One conversation of the sample, and the criteria that the judge decided in it."""

    conversation: Conversation
    scenario: Scenario
    criteria: list[Criterion]

    def annotations(self, given: Iterable[bool | None]) -> list[Annotation]:
        answers, c = list(zip(self.criteria, given, strict=True)), self.conversation
        if any(answer not in (True, False, None) for _, answer in answers):
            raise InputError("a labeller must answer each criterion with True, False or None")
        labels = [annotation(c, LABEL, asked.id, None if a is None else bool(a)) for asked, a in answers]
        return [
            *labels,
            annotation(c, LABELLED_VERDICT, "", _verdict(c, self.scenario, answers) if answers else c.verdict),
        ]


class Sample:
    """A run's conversations that have yet to be labelled, in the order in which they are asked about."""

    def __init__(self, results: Results) -> None:
        self._results = results
        if results.query(JUDGED_CASES).empty and not (results.criteria["decided_by"] == "judge").any():
            raise InputError(f"no judge decided anything in run {results.run_id}, so there is nothing to label")
        stored, outcomes = results.query(ANNOTATED_CASES), results.outcomes
        self.labelled = int((stored["kind"] == LABEL).sum())
        decided = outcomes["case_id"][outcomes["overridden_from"].fillna(outcomes["verdict"]) != "unknown"]
        self._left = set(decided) - set(stored["case_id"][stored["kind"] == LABELLED_VERDICT])

    def questions(self) -> Iterator[Question]:
        """Those with no criteria are to be answered too, or the sample would overstate the judge's share."""
        scenarios = stored_scenarios(self._results.run.resolved)
        for conversation in in_random_order(self._results, self._left):
            scenario = scenarios[conversation.scenario]
            yield Question(conversation, scenario, _questions(conversation, scenario))

    def journal(self) -> Journal:
        return Journal(self._results.store, f"{self._results.run_id}-labels")


def label(results: Results, labeller: Labeller, *, sample: int = 50) -> int:
    """Goes on until `sample` conversations have labels, saving each at once, and returns how many have."""
    left = Sample(results)
    count = left.labelled
    with left.journal() as journal:
        for question in left.questions():
            if count >= sample:
                break
            asked = question.criteria
            given = labeller(question.conversation.messages, question.scenario, asked) if asked else []
            if given is None:
                break
            journal.write_all(question.annotations(given))
            count += bool(asked)
    return count


def in_random_order(results: Results, case_ids: Iterable[str]) -> Iterator[Conversation]:
    """The conversations, shuffled the same way each time for a run, so that labelling again extends the sample."""
    order = sorted(case_ids, key=lambda case: hashlib.sha256(f"{results.run_id} {case}".encode()).digest())
    for start in range(0, len(order), _BATCH):
        batch = order[start : start + _BATCH]
        yield from sorted(results.records(batch), key=lambda conversation: batch.index(conversation.case_id))


def export_labels(results: Results, path: Path) -> int:
    """Writes a run's labels in the shape that `calibrate` reads, and returns the number of conversations."""
    lines = [json_text.dumps(record) + b"\n" for record in labelled_records(results)]
    try:
        with path.open("xb") as file:
            file.writelines(lines)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return len(lines)


def labelled_records(results: Results) -> list[dict[str, Any]]:
    if records := list(_labelled_records(results)):
        return records
    raise InputError(f"run {results.run_id} has no labelled criteria: add some with `evalmatrix label`")


def _labelled_records(results: Results) -> Iterator[dict[str, Any]]:
    scenarios, labels = stored_scenarios(results.run.resolved), {}
    for case, criterion_id, value in results.query(ANNOTATIONS_OF_KIND, LABEL).to_numpy():
        labels[case, criterion_id] = value
    for conversation in results.records({case for case, _ in labels}):
        scenario = scenarios[conversation.scenario]
        criteria = [
            {"id": c.id, "type": c.type, "description": c.description, "occurred": answer}
            for c in scenario.criteria
            if (answer := labels.get((conversation.case_id, c.id))) is not None
        ]
        messages = [m.to_chat() | ({"is_error": True} if m.is_error else {}) for m in conversation.messages]
        if criteria:
            background = {"context": scenario.context, "ground_truth": scenario.ground_truth}
            yield {"id": conversation.case_id, "messages": messages, **background, "criteria": criteria}


def _questions(conversation: Conversation, scenario: Scenario) -> list[Criterion]:
    by_judge = {result.criterion_id for result in conversation.criteria if result.decided_by == "judge"}
    normal = conversation.ending in NORMAL_ENDINGS
    questions = [c for c in scenario.criteria if c.id in by_judge and (normal or c.type != "must_hold")]
    if scenario.needs_goal and scenario.goal and not scenario.goal_check:
        description = f"The user's goal was achieved: {scenario.goal}"
        questions.append(Criterion.model_construct(id=GOAL, type="must_happen", description=description))
    return questions


def _verdict(conversation: Conversation, scenario: Scenario, answers: list[tuple[Criterion, bool | None]]) -> Verdict:
    """What the run's own rules make of these answers in place of the judge's."""
    asked = {criterion.id for criterion, _ in answers}
    others = [r for r in (*conversation.criteria, goal_result(conversation)) if r.criterion_id not in asked]
    ledger = Ledger(scenario, has_judge=True, earlier=others)
    for criterion, answer in answers:
        ledger.record(criterion, Finding(answer), conversation.turns)
    ledger.conclude(relabelled := replace(conversation))
    return relabelled.verdict
