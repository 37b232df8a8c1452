"""`calibrate`: a judge's error rates on labelled conversations."""

from collections.abc import Iterable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from evalmatrix.engine.judging import JudgeOptions, judge_options, recorded_identity
from evalmatrix.engine.participants import Auditors
from evalmatrix.engine.scheduler import run_jobs
from evalmatrix.engine.stored import folder_of, with_stored_judge
from evalmatrix.errors import InputError
from evalmatrix.files.labelled import Labelled, load_labelled
from evalmatrix.llm.client import Models
from evalmatrix.records import Conversation
from evalmatrix.results.results import Results
from evalmatrix.trust.calibration import Calibration, calibration_of
from evalmatrix.trust.label import labelled_records
from evalmatrix.usercode.loop import run_blocking


def calibrate(
    labels: Path | str | Results | Iterable[dict[str, Any]],
    *,
    judge: Any = None,
    turn_by_turn: bool = False,
    default_type: str = "must_happen",
    redact: Any = None,
    concurrency: int | None = None,
) -> Calibration:
    """Has the judge audit each labelled conversation, exactly as it would in a run, and scores its findings.

    `labels` is a JSONL file, the mappings that it would hold, or a run that has been labelled.
    `default_type` is for criteria that name no type. It matters because only a violation is confirmed by more calls.
    """
    options = judge_options(judge=judge, redact=redact, concurrency=concurrency)
    folder = Path.cwd()
    if isinstance(labels, Results):
        options, folder = with_stored_judge(options, labels.run.resolved), folder_of(labels.run.resolved)
        labels = labelled_records(labels)
    if options.judge is None:
        raise InputError("name the judge to measure with --judge")
    labelled = load_labelled(labels, default_type)
    conversations = run_blocking(_read_all(labelled, Models(folder), options, turn_by_turn))
    return calibration_of(labelled, conversations, options.judge.name, turn_by_turn=turn_by_turn)


async def _read_all(
    labelled: list[Labelled], models: Models, options: JudgeOptions, turn_by_turn: bool
) -> list[Conversation]:
    conversations = [Conversation(**recorded_identity(item.scenario.name), ending="user") for item in labelled]
    async with models:
        auditors = Auditors(models, options.judge, [item.scenario for item in labelled], options.redact)
        jobs = (partial(_read, *pair, auditors, turn_by_turn) for pair in zip(labelled, conversations, strict=True))
        await run_jobs(jobs, models.limiters, options.concurrency)
    return conversations


async def _read(item: Labelled, conversation: Conversation, auditors: Auditors, turn_by_turn: bool) -> None:
    auditor = auditors.auditor(conversation, item.scenario)
    for turn, messages in groupby(item.messages, lambda message: message.turn):
        auditor.add(messages)
        if turn_by_turn and turn:
            await auditor.ask_judge(final=False)
    if not turn_by_turn or auditor.ledger.has_holds:
        await auditor.ask_judge(final=True)
    auditor.conclude()
