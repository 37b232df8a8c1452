"""What is left to do in a run that stopped."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from evalmatrix.engine.case_runner import Sink
from evalmatrix.engine.options import RunOptions
from evalmatrix.engine.participants import Auditors
from evalmatrix.engine.provenance import changes
from evalmatrix.errors import InputError
from evalmatrix.faults import OVERLOADED
from evalmatrix.judging.verdict import NORMAL_ENDINGS
from evalmatrix.llm.budget import BUDGET_STOP
from evalmatrix.records import Conversation, CriterionResult, Run, new_id, now
from evalmatrix.spec.criterion import GOAL
from evalmatrix.spec.matrix import CellKey
from evalmatrix.spec.scenario import Scenario
from evalmatrix.store.reader import find_run, latest_first, querying
from evalmatrix.store.rebuild import read_executions, read_runs


@dataclass
class Progress:
    """A run's stored state. A case that is in neither `done` nor `unjudged` is played."""

    done: dict[str, tuple[CellKey, str]] = field(default_factory=dict)  # case id: its cell and verdict
    unjudged: dict[str, Conversation] = field(default_factory=dict)
    planned: set[str] = field(default_factory=set)


def run_to_resume(store: Path, fresh: Run, options: RunOptions) -> Run:
    """The stored run that `fresh` continues. Refuses if the two would not measure the same thing."""
    with querying(store) as db:
        runs = read_runs(db, find_run(db, options.resume) if isinstance(options.resume, str) else None)
        age = {run_id: position for position, run_id in enumerate(latest_first(db))}
    candidates = [run for run in runs if run.kind == "run" and run.experiment == fresh.experiment]
    if not candidates:
        raise InputError(f"{store} has no run of the experiment {fresh.experiment!r} to resume")
    same_shard = [run for run in candidates if options.shard and run.details.shard == options.shard]
    run = min(same_shard or candidates, key=lambda run: age[run.run_id])
    if changed := [*changes(run.resolved, fresh.resolved), *_other_changes(run, fresh)]:
        more = f"\n  and {len(changed) - 10} more" if len(changed) > 10 else ""
        listed = "\n  ".join(changed[:10]) + more
        raise InputError(
            f"cannot resume run {run.run_id}, because the experiment has changed:\n  {listed}\n"
            "Undo the change and repeat the run's options, or start a new run."
        )
    # A cap outlives a crash. To resume a run that its cap stopped, and name none, is to lift it.
    kept = {} if (run.stopped or "").startswith(BUDGET_STOP) else run.details.caps
    details = replace(run.details, caps=kept | fresh.details.caps)
    return replace(run, resolved=fresh.resolved, details=details, finished_at=None, stopped=None)


def _other_changes(run: Run, fresh: Run) -> Iterator[str]:
    for agent, digest in fresh.details.code.items():
        if digest and run.details.code.get(agent) not in (None, digest):
            yield "the agent's code was edited" + ("" if len(fresh.details.code) == 1 else f" ({agent})")
    # Left out, these are taken from the run.
    for name in ("filters", "cells", "shard", "until_decided"):
        if fresh.details[name] and fresh.details[name] != run.details[name]:
            yield f"{name} was {run.details[name] or 'not set'}, is now {fresh.details[name]}"


def read_progress(store: Path, run_id: str, *, retry_agent_errors: bool) -> Progress:
    progress, unjudged = Progress(), []
    query = """
        SELECT case_id, execution_id, agent, persona, scenario, verdict, fault, ending, starts_with(reason, ?)
        FROM conversations WHERE run_id = ?"""
    with querying(store) as db:
        planned = db.execute("SELECT case_id FROM planned_cases WHERE run_id = ?", [run_id]).fetchall()
        progress.planned = {row[0] for row in planned}
        for case_id, execution_id, *cell, verdict, fault, ending, overloaded in db.execute(
            query, [OVERLOADED, run_id]
        ).fetchall():
            # Playing a crashed agent again would launder a flaky one into a pass.
            play = fault == "user" or overloaded or (fault == "agent" and retry_agent_errors)
            if verdict == "unknown" and fault == "judge" and ending in NORMAL_ENDINGS:
                unjudged.append(execution_id)
            elif verdict != "unknown" or not play:
                progress.done[case_id] = (tuple(cell), verdict)
        for conversation in read_executions(db, run_id, unjudged):
            undecided = Counter(r.decided_by for r in conversation.criteria if r.status == "unknown")
            if not undecided["check"] or not retry_agent_errors:  # a Python check needs a live agent
                progress.unjudged[conversation.case_id] = conversation
    return progress


async def judge_again(stored: Conversation, scenario: Scenario, auditors: Auditors, record: Sink) -> None:
    """Records a new execution on the stored transcript, in which the judge is asked only what it left open."""
    conversation = replace(stored, execution_id=new_id(), fault=None, messages=[], audits=list(stored.audits), calls=[])
    auditor = auditors.auditor(conversation, scenario, earlier=[*stored.criteria, goal_result(stored)])
    auditor.add(stored.messages)
    try:
        await auditor.ask_judge(final=True)
    except BaseException:
        if conversation.calls:
            record(replace(conversation, discarded="the run was stopped"))
        raise
    auditor.conclude()
    both = stored.cost is not None and conversation.cost is not None
    conversation.cost = (stored.cost or 0) + (conversation.cost or 0) if both else None
    conversation.finished_at = now()
    record(conversation)


def goal_result(stored: Conversation) -> CriterionResult:
    """The stored goal, in the form that carries it over into another audit."""
    result = CriterionResult(GOAL, "must_happen", "", "judge", turn=stored.goal_turn, evidence=stored.goal_evidence)
    if stored.goal_achieved:
        result.status = "met"
    elif stored.goal_achieved is False:
        result.audited_through = stored.turns
    return result
