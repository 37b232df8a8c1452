"""`calibrate`: a judge's error rates on labelled conversations."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from evalmatrix.engine.meter import Meter
from evalmatrix.engine.rejudge import judge_finished
from evalmatrix.engine.stored import JudgeOptions, folder_of, judge_options, recorded_identity, with_stored_judge
from evalmatrix.errors import InputError
from evalmatrix.files.labelled import Labelled, load_labelled
from evalmatrix.judging.auditor import Auditors
from evalmatrix.llm.budget import BudgetSpentError
from evalmatrix.llm.client import Models
from evalmatrix.options import LimitOptions, with_keywords
from evalmatrix.records import Call, Conversation
from evalmatrix.render.results import Results
from evalmatrix.trust.calibration import Calibration, calibration_of
from evalmatrix.trust.label import labelled_records
from evalmatrix.usercode.host import host_restored
from evalmatrix.usercode.loop import run_blocking


@host_restored()
@with_keywords
def calibrate(
    labels: Path | str | Results | Iterable[dict[str, Any]],
    *,
    judge: Any = None,
    turn_by_turn: bool = False,
    default_type: str = "must_happen",
    redact: Any = None,
    store: Path | str | None = None,
    **limits: Unpack[LimitOptions],
) -> Calibration:
    """Has the judge audit each labelled conversation, exactly as it would in a run, and scores its findings.

    `labels` is a JSONL file, the mappings that it would hold, or a run that has been labelled.
    `default_type` is for criteria that name no type. It matters because only a violation is confirmed by more calls.
    The calls are kept in `store`.
    """
    options = judge_options(judge=judge, redact=redact)
    meter = Meter("calibrate", store or (labels.store if isinstance(labels, Results) else "results.duckdb"), limits)
    folder = Path.cwd()
    if isinstance(labels, Results):
        options, folder = with_stored_judge(options, labels.run.resolved), folder_of(labels.run.resolved)
        labels = labelled_records(labels)
    if options.judge is None:
        raise InputError("name the judge to measure with --judge")
    labelled = load_labelled(labels, default_type)
    judged, stopped = run_blocking(_read_all(labelled, Models(folder), options, meter, turn_by_turn))
    items, conversations = [labelled[n] for n in sorted(judged)], [judged[n] for n in sorted(judged)]
    return replace(calibration_of(items, conversations, options.judge.name, turn_by_turn=turn_by_turn), stopped=stopped)


async def _read_all(
    labelled: list[Labelled], models: Models, options: JudgeOptions, meter: Meter, turn_by_turn: bool
) -> tuple[dict[int, Conversation], str | None]:
    """The judged conversations by their position, and why it stopped early, if it did."""
    judged: dict[int, Conversation] = {}
    calls: list[Call] = []

    async def judge(number: int, item: Labelled) -> None:
        finished = Conversation(**recorded_identity(item.scenario.name, number), ending="user", messages=item.messages)
        await judge_finished(finished, item.scenario, auditors, keep, "calibration", turn_by_turn=turn_by_turn)

    def keep(conversation: Conversation) -> None:
        calls.extend(conversation.calls)
        if not conversation.discarded:
            judged[conversation.attempt] = conversation

    auditors = Auditors(models, options.judge, [item.scenario for item in labelled], options.redact)
    try:
        await meter.run(models, calls, (partial(judge, *each) for each in enumerate(labelled)))
    except BudgetSpentError as error:
        if not judged:
            raise
        return judged, str(error)
    return judged, None
