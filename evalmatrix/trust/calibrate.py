"""`calibrate`: a judge's error rates on labelled conversations."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from evalmatrix.engine.rejudge import judge_finished
from evalmatrix.engine.scheduler import run_jobs
from evalmatrix.engine.stored import JudgeOptions, folder_of, judge_options, recorded_identity, with_stored_judge
from evalmatrix.errors import InputError
from evalmatrix.files.labelled import Labelled, load_labelled
from evalmatrix.judging.auditor import Auditors
from evalmatrix.llm.client import Models
from evalmatrix.records import Conversation
from evalmatrix.render.results import Results
from evalmatrix.trust.calibration import Calibration, calibration_of
from evalmatrix.trust.label import labelled_records
from evalmatrix.usercode.host import host_restored
from evalmatrix.usercode.loop import run_blocking


@host_restored()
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
    judged: dict[int, Conversation] = {}

    async def judge(number: int, item: Labelled) -> None:
        finished = Conversation(**recorded_identity(item.scenario.name, number), ending="user", messages=item.messages)
        await judge_finished(finished, item.scenario, auditors, keep, "calibration", turn_by_turn=turn_by_turn)

    def keep(conversation: Conversation) -> None:
        judged[conversation.attempt] = conversation

    async with models:
        auditors = Auditors(models, options.judge, [item.scenario for item in labelled], options.redact)
        await run_jobs((partial(judge, *each) for each in enumerate(labelled)), models.limiters, options.concurrency)
    return [judged[number] for number in range(len(labelled))]
