"""Conversations that are over, from a log or a stored run: the source of `audit`."""

from collections.abc import Container, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalmatrix.engine.audit_input import AuditInput, Subject
from evalmatrix.engine.audit_log import from_log
from evalmatrix.engine.audit_run import from_run
from evalmatrix.engine.case_runner import Sink
from evalmatrix.engine.drive import Outcomes, Round, Source
from evalmatrix.engine.limits import RunLimits, caps_of
from evalmatrix.engine.provenance import new_run
from evalmatrix.engine.rejudge import judge_finished
from evalmatrix.engine.resume import audit_to_resume, continued
from evalmatrix.engine.scheduler import Job
from evalmatrix.engine.standards import load_standards, with_own_truth
from evalmatrix.engine.stored import (
    JudgeOptions,
    is_run_name,
)
from evalmatrix.errors import InputError
from evalmatrix.files.documents import read_text
from evalmatrix.judging.auditor import Auditors
from evalmatrix.llm.client import Models
from evalmatrix.options import AuditOptions
from evalmatrix.records import Conversation
from evalmatrix.secrets import mask_settings
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.strict import listed, name_of
from evalmatrix.store.connection import check_readable
from evalmatrix.store.journal import Journal
from evalmatrix.store.reader import past_replays

if TYPE_CHECKING:
    from evalmatrix.results.snapshot import Snapshot


class AuditSource(Source):
    def __init__(
        self, source: "Snapshot | Path | str", criteria: Any, store: Path, settings: JudgeOptions, options: AuditOptions
    ) -> None:
        self.store, self.concurrency = store.absolute(), options.get("concurrency")
        earlier = audit_to_resume(self.store) if options.get("resume") else None
        if earlier and source == "latest":  # which by now is the audit itself
            source = earlier.details.source or source
        self._input = found = open_input(source, criteria, self.store, settings, options)
        found.details.caps = caps_of(options)
        judge = found.options.judge
        for criterion in (criterion for scenario in found.to_decide for criterion in scenario.criteria):
            if not judge and not criterion.check:
                raise InputError(f"criterion {criterion.id!r} needs a judge: add --judge MODEL, or give it a `check`")
        for name in (name for s in found.to_decide for name, score in s.scores.items() if score.rubric and not judge):
            raise InputError(f"the score {name!r} needs a judge: add --judge MODEL")
        self.models = Models(found.folder)
        self.auditors = Auditors(self.models, judge, found.to_decide, found.options.redact, found.resolved.get("tools"))
        clean = self.auditors.redactor.data
        found.details.label, found.details.filters = clean(options.get("label")), clean(found.details.filters)
        given = found.options.model_dump(mode="json", fallback=name_of, exclude={"concurrency"})
        resolved = self.auditors.redactor.experiment(found.resolved)
        resolved = resolved | {key: mask_settings(value) for key, value in given.items() if value is not None}
        self.run = replace(new_run(found.name, resolved, found.details, found.folder), kind="audit")
        if earlier:
            self.run, self.resumed = continued(earlier, self.run), True
        self.limits = RunLimits(self.models, self.run)

    def rounds(self, outcomes: Outcomes) -> Iterator[Round]:
        yield Round((replace(case, run_id=self.run.run_id) for case in self._input.planned), self._jobs)

    def scenario_of(self, conversation: Conversation) -> Scenario:
        return with_own_truth(self._input.scenario_of(conversation), conversation)

    def opened(self, journal: Journal, record: Sink) -> AbstractAsyncContextManager[None]:
        self._record = record
        return nullcontext()

    async def _jobs(self, case_ids: Container[str]) -> Iterator[Job]:
        return (partial(self._judge, s) for s in self._input.subjects if s.conversation.case_id in case_ids)

    async def _judge(self, subject: Subject) -> None:
        conversation, clean = subject.conversation, self.auditors.redactor.data
        scenario = with_own_truth(subject.scenario, conversation)
        conversation.fields, conversation.ground_truth = clean(conversation.fields), clean(conversation.ground_truth)
        conversation.tags, reasons = clean(conversation.tags), conversation.score_reasons
        conversation.score_reasons = reasons and {name: clean(reason) for name, reason in reasons.items()}
        # What carries over may be from a run that had no `redact` hook.
        carried = [
            replace(r, evidence=clean(r.evidence), reason=clean(r.reason), override_note=clean(r.override_note))
            for r in subject.carried
        ]
        given = (conversation, scenario, self.auditors, self._record, self.run.run_id, carried)
        await judge_finished(*given, kept_scores=subject.kept_scores, added=subject.added, leftovers=subject.leftovers)


def open_input(
    source: "Snapshot | Path | str",
    criteria: Any,
    store: Path,
    settings: JudgeOptions,
    options: AuditOptions,
    *,
    dry_run: bool = False,
) -> AuditInput:
    """A dry run needs nothing to decide."""
    check_readable(store)
    truth = read_text(Path(path)) if (path := options.get("ground_truth")) else None
    if truth is not None and not truth.strip():
        raise InputError(f"{path}: the file of ground truth is empty")
    standards = None if criteria is None else load_standards(criteria, truth)
    if standards and standards.experiment:
        roles = {"judge": standards.experiment.judge_model, "redact": standards.experiment.redact}
        settings = settings.model_copy(update={key: getattr(settings, key) or roles[key] for key in roles})
    if isinstance(source, Path | str) and not is_run_name(source) and Path(source).suffix != ".duckdb":
        found = from_log(Path(source), standards, truth, settings, options, dry_run)
    else:
        if options.get("map"):
            raise InputError("--map names the fields of a log, and this is a stored run")
        if isinstance(source, Path | str):
            from evalmatrix.results.snapshot import Snapshot  # pandas

            source = (
                Snapshot(store, past_replays(store, str(source))) if is_run_name(source) else Snapshot(Path(source))
            )
        if standards is None and settings.judge is None and truth is None and not dry_run:
            raise InputError(
                f"say what is to change for run {source.run_id}: add --criteria FILE, --judge MODEL or both"
            )
        found = from_run(source, standards, truth, settings, options)
    found.details.filters = [*found.details.filters, *listed(options.get("filters") or [])]
    return found
