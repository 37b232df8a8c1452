"""`audit`: judging conversations that are over, as a new run, without calling the agent."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalmatrix.api import execute, load, results_of
from evalmatrix.engine.judging import JudgeOptions, judge_options
from evalmatrix.engine.participants import Auditors
from evalmatrix.engine.provenance import changes, git_commit, versions
from evalmatrix.engine.reaudit import Subject, reaudit
from evalmatrix.engine.recording import ending_recorded
from evalmatrix.engine.rounds import Watcher
from evalmatrix.engine.scheduler import run_jobs
from evalmatrix.engine.sources import Source, from_file, from_run
from evalmatrix.engine.stored import is_run_name
from evalmatrix.errors import InputError
from evalmatrix.files.criteria import load_criteria
from evalmatrix.llm.client import Models
from evalmatrix.records import Run
from evalmatrix.secrets import mask_settings
from evalmatrix.spec.criterion import Criterion
from evalmatrix.spec.strict import name_of
from evalmatrix.store.connection import check_readable
from evalmatrix.store.journal import Journal
from evalmatrix.store.reader import DEFAULT_STORE, querying
from evalmatrix.store.rebuild import read_runs

if TYPE_CHECKING:
    from evalmatrix.results.results import Results


def audit(
    source: "Path | str | Results",
    criteria: Path | str | Sequence[Criterion | dict[str, Any]] | None = None,
    *,
    store: Path | str | None = None,
    **options: Any,
) -> "Results":
    """Judges a file or folder of recorded conversations, or a stored run, and returns the new run's results.

    The options are `judge`, `redact`, `concurrency`, `min_pass_rate` and `resume`. The store is by default that of the
    results that are audited, or else `results.duckdb`.
    """
    auditing = Auditing(source, criteria, Path(store or getattr(source, "store", DEFAULT_STORE)), options)
    execute(auditing)
    return results_of(auditing)


class Auditing:
    """Building one raises for every mistake that can be found without calling a model."""

    def __init__(
        self,
        source: "Path | str | Results",
        criteria: Any,
        store: Path,
        options: dict[str, Any],
        watcher: Watcher | None = None,
    ) -> None:
        self.store, self._watcher = store.absolute(), watcher
        given = judge_options(**{key: value for key, value in options.items() if key != "resume"})
        earlier = _last_audit(self.store) if options.get("resume") else None
        if earlier and source == "latest":  # which by now is the audit itself
            source = earlier.details.source or source
        check_readable(self.store)
        self._source = found = _open(source, listed := _criteria(criteria), given, self.store)
        if isinstance(criteria, Path | str) and any(c.check and c.check.python for c in listed or []):
            found.folder = Path(criteria).absolute().parent
        judge = found.options.judge
        for criterion in (criterion for scenario in found.to_decide for criterion in scenario.criteria):
            if not judge and not criterion.check:
                raise InputError(f"criterion {criterion.id!r} needs a judge: add --judge MODEL, or give it a `check`")
        self._models = Models(found.folder)
        self._auditors = Auditors(self._models, judge, found.to_decide, found.options.redact)
        settings = found.options.model_dump(mode="json", fallback=name_of, exclude={"concurrency"})
        self._resuming = earlier is not None
        self.run = Run(
            experiment=found.name,
            kind="audit",
            resolved=self._auditors.redactor.experiment(found.resolved)
            | {key: mask_settings(v) for key, v in settings.items() if v is not None},
            details=found.details,
            versions=versions(),
            git_commit=git_commit(found.folder),
        )
        if earlier:
            self.run = _continued(earlier, self.run)

    async def execute(self) -> None:
        run, source = self.run, self._source
        with Journal(self.store, run.run_id) as journal, ending_recorded(run, journal):
            done = _finished_cases(self.store, run.run_id) if self._resuming else set()
            planned = [] if self._resuming else [replace(case, run_id=run.run_id) for case in source.planned]
            journal.write_all([*planned, run])
            if self._watcher:
                self._watcher.planned(len(source.planned) - len(done))
            async with self._models:
                jobs = (partial(self._audit, s, journal) for s in source.subjects if s.conversation.case_id not in done)
                await run_jobs(jobs, self._models.limiters, source.options.concurrency)

    async def _audit(self, subject: Subject, journal: Journal) -> None:
        conversation = await reaudit(subject, self.run.run_id, self._auditors)
        journal.write(conversation)
        if self._watcher:
            self._watcher.recorded(conversation)


def _last_audit(store: Path) -> Run:
    with querying(store) as db:
        audits = [run for run in read_runs(db) if run.kind == "audit"]
    if not audits:
        raise InputError(f"{store} has no audit to resume")
    return audits[-1]


def _continued(earlier: Run, fresh: Run) -> Run:
    key = "digest" if fresh.details.digest else "source"
    changed = ["the conversations are not the same"] if earlier.details[key] != fresh.details[key] else []
    for change in changed or changes(earlier.resolved, fresh.resolved):
        raise InputError(f"cannot resume audit {earlier.run_id}: {change}. Repeat its options, or start a new one")
    return replace(earlier, resolved=fresh.resolved, finished_at=None, stopped=None)


def _finished_cases(store: Path, run_id: str) -> set[str]:
    """All but those that have no verdict because the judge gave none."""
    query = """SELECT case_id FROM conversations
               WHERE run_id = ? AND (verdict <> 'unknown' OR fault IS DISTINCT FROM 'judge' OR ending = 'cut')"""
    with querying(store) as db:
        return {row[0] for row in db.execute(query, [run_id]).fetchall()}


def _criteria(given: Any) -> list[Criterion] | None:
    if given is None:
        return None
    if criteria := load_criteria(given):
        return criteria
    raise InputError("the list of criteria is empty")


def _open(
    source: "Path | str | Results", criteria: list[Criterion] | None, options: JudgeOptions, store: Path
) -> Source:
    if not isinstance(source, Path | str):
        return from_run(source, criteria, options)
    if is_run_name(source):
        return from_run(load(store, str(source)), criteria, options)
    if Path(source).suffix == ".duckdb":
        return from_run(load(source), criteria, options)
    return from_file(Path(source), criteria, options)
