"""Going on with a run that stopped: which run, whether it may go on, and what is left to do."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from evalmatrix.engine.provenance import differences
from evalmatrix.errors import InputError
from evalmatrix.faults import REFUSED
from evalmatrix.records import Conversation, Run
from evalmatrix.spec.matrix import CellKey
from evalmatrix.store.reader import find_run, latest_first, querying
from evalmatrix.store.rebuild import read_executions, read_outcomes, read_planned_ids, read_runs
from evalmatrix.store.severity import failures_left_unjudged

_MOST_LISTED = 10


@dataclass
class Progress:
    """A run's stored state. A case that is in neither `done` nor `unjudged` is played."""

    done: dict[str, tuple[CellKey, str]] = field(default_factory=dict)  # by case id: its cell and verdict
    unjudged: dict[str, Conversation] = field(default_factory=dict)
    planned: set[str] = field(default_factory=set)


def run_to_resume(store: Path, fresh: Run, which: bool | str) -> Run:
    """The run with this id, or else the latest of the same experiment and shard."""
    with querying(store) as db:
        runs = read_runs(db, find_run(db, which) if isinstance(which, str) else None)
        age = {run_id: position for position, run_id in enumerate(latest_first(db))}
    candidates = [run for run in runs if run.kind == fresh.kind and run.experiment == fresh.experiment]
    if not candidates:
        what = "run" if fresh.kind == "run" else f"run of `{fresh.kind}`"
        raise InputError(f"{store} has no {what} of the experiment {fresh.experiment!r} to resume")
    same_shard = [run for run in candidates if fresh.details.shard and run.details.shard == fresh.details.shard]
    return min(same_shard or candidates, key=lambda run: age[run.run_id])


def audit_to_resume(store: Path) -> Run:
    with querying(store) as db:
        audits = [run for run in read_runs(db) if run.kind == "audit"]
    if not audits:
        raise InputError(f"{store} has no audit to resume")
    return audits[-1]


def continued(stored: Run, fresh: Run) -> Run:
    """The stored run, with the settings of `fresh`. Refuses if the two would not measure the same thing."""
    changed = differences(stored, fresh)
    for name in ("filters", "cells", "shard"):  # left out, these are taken from the stored run
        if fresh.details[name] and fresh.details[name] != stored.details[name]:
            changed.append(f"{name} was {stored.details[name] or 'not set'}, is now {fresh.details[name]}")
    if changed:
        more = [f"and {len(changed) - _MOST_LISTED} more"] if len(changed) > _MOST_LISTED else []
        listed = "\n  ".join([*changed[:_MOST_LISTED], *more])
        raise InputError(
            f"cannot resume {stored.kind} {stored.run_id}, because the experiment has changed:\n  {listed}\n"
            f"Undo the change and repeat the {stored.kind}'s options, or start a new {stored.kind}."
        )
    old, new = stored.details, fresh.details
    details = replace(old, caps=old.caps | new.caps, functions=old.functions | new.functions, stopped_by=None)
    details.label = new.label or old.label
    return replace(stored, resolved=fresh.resolved, details=details, finished_at=None, stopped=None)


def read_progress(store: Path, run: Run, retry_agent_errors: bool) -> Progress:
    progress, unknown = Progress(), []
    with querying(store) as db:
        progress.planned = read_planned_ids(db, run.run_id)
        for outcome in read_outcomes(db, run.run_id):
            progress.done[outcome.case_id] = (outcome.agent, outcome.persona, outcome.scenario), outcome.verdict
            if outcome.verdict == "unknown":
                unknown.append(outcome.execution_id)
        for conversation in read_executions(db, run.run_id, unknown):
            if run.kind != "audit" and is_played_again(conversation, retry_agent_errors):
                del progress.done[conversation.case_id]
            elif conversation.fault == "judge" and conversation.ending != "cut":
                del progress.done[conversation.case_id]
                progress.unjudged[conversation.case_id] = conversation
        for conversation in read_executions(db, run.run_id, failures_left_unjudged(db, run.run_id)):
            del progress.done[conversation.case_id]
            progress.unjudged[conversation.case_id] = conversation
    return progress


def is_played_again(unknown: Conversation, retry_agent_errors: bool) -> bool:
    """Unasked, only where the agent cannot have been the cause. Otherwise a flaky agent is retried into a pass."""
    if unknown.overridden_from and unknown.ending == "violation":  # a reviewer cleared what had stopped it
        return True
    if retry_agent_errors:
        needs_agent = any(r.decided_by == "check" and r.status == "unknown" for r in unknown.criteria)
        return unknown.fault != "judge" or needs_agent
    if any(result.doubt for result in unknown.criteria):  # the judge had suspected a violation
        return False
    cut_by_user = unknown.fault == "user" and unknown.ending == "cut"
    # What the agent had said may be why the transcript was refused.
    user_model_failed = any(call.role == "user" and call.error for call in unknown.calls) and REFUSED not in (
        unknown.reason or ""
    )
    return bool(unknown.overloaded) or (cut_by_user and (not unknown.turns or user_model_failed))
