"""`override`: a reviewer replaces one finding. The case gets a new execution, and the earlier one stays on record."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from evalmatrix.engine.rejudge import goal_result
from evalmatrix.engine.stored import annotation, folder_of, stored_scenarios
from evalmatrix.errors import InputError, StoreError
from evalmatrix.faults import REPLAYED
from evalmatrix.judging.verdict import NORMAL_ENDINGS, Ledger
from evalmatrix.records import Conversation, Run, Status, new_id
from evalmatrix.render.cases import requirements
from evalmatrix.render.results import Results
from evalmatrix.secrets import clean
from evalmatrix.spec.criterion import GOAL
from evalmatrix.store.annotations import read_annotations
from evalmatrix.store.journal import Journal
from evalmatrix.store.reader import find_run, pick_case, querying
from evalmatrix.store.rebuild import read_executions, read_runs
from evalmatrix.store.snapshot import current_executions
from evalmatrix.text import storable
from evalmatrix.usercode.host import enter_folder, host_restored

LONGEST_NOTE = 2_000


def override(results: Results, case: str, criterion: str, *, status: Literal["met", "broken"], note: str) -> Results:
    """Sets the status of a case's criterion, or of its `goal`, and returns the run's results as they then are."""
    override_finding(results.store, results.run_id, case, criterion, status, note)
    return Results(results.store, results.run_id)


@host_restored()
def override_finding(store: Path, run: str, case: str, criterion: str, status: str, note: str) -> Conversation:
    """Records the case's new execution, and returns it."""
    if status not in ("met", "broken"):
        raise InputError(f"the status is `met` or `broken`, not {status!r}")
    if not 0 < len(note.strip()) <= LONGEST_NOTE:
        raise InputError(f"an override needs a note that says why, of up to {LONGEST_NOTE:,} characters")
    with querying(store) as db:
        (record,) = read_runs(db, find_run(db, run))
    run_id = record.run_id
    enter_folder(folder_of(record.resolved))  # so that the secrets of its `.env` file are masked in the note
    with Journal(store, run_id) as journal:  # as the run itself, so that nothing else changes the case meanwhile
        with querying(store) as db:
            executions = current_executions(db, run_id, case)
        case_id = pick_case(store, run_id, case, list(executions))
        with querying(store) as db:
            (stored,) = read_executions(db, run_id, [executions[case_id]])
            notes = read_annotations(db, run_id, stored.execution_id)
        new = _overridden(record, stored, criterion, "met" if status == "met" else "broken", note)
        # Labels and reviews are of the same words, so they go along.
        journal.write_all([*(annotation(new, *each) for each in notes), new])
    with querying(store) as db:
        if current_executions(db, run_id, case_id)[case_id] != new.execution_id:
            raise StoreError(f"the override does not count: case {case_id} was recorded later than this clock's time")
    return new


def _overridden(run: Run, stored: Conversation, criterion: str, status: Status, note: str) -> Conversation:
    found = {result.criterion_id: result.status for result in requirements(stored)}
    if criterion not in found:
        raise InputError(f"the verdict of case {stored.case_id} rests on {', '.join(found)}, not on {criterion!r}")
    goal = replace(goal_result(stored), overridden_from=stored.goal_overridden_from)
    goal.override_note = stored.goal_override_note
    if stored.goal_achieved is False:
        goal.status = "broken"
    results = {result.criterion_id: replace(result) for result in (*stored.criteria, goal)}
    result = results[criterion]
    if found[criterion] == status and not result.overridden_from:
        raise InputError(f"{criterion} is already {status} in case {stored.case_id}")
    result.overridden_from = result.overridden_from or found[criterion]
    result.status, result.override_note = status, clean(storable(note.strip()))
    result.doubt, result.untested = None, False

    keeps_fault = stored.ending == "cut" or stored.fault in ("agent", "user")
    new = replace(stored, execution_id=new_id(), fault=stored.fault if keeps_fault else None, calls=[])
    new.overridden_from = stored.overridden_from or stored.verdict
    scenario = stored_scenarios(run.resolved)[stored.scenario]
    Ledger(scenario, has_judge=True, earlier=results.values()).conclude(new)
    new.goal_overridden_from, new.goal_override_note = results[GOAL].overridden_from, results[GOAL].override_note
    if not keeps_fault and new.ending not in NORMAL_ENDINGS:
        new.fault = None  # it was the early stop that left the rest open
        if new.verdict == "unknown":
            advice = ": `run --resume` plays it again" if run.kind == "run" else ""
            new.reason = f"it was stopped at a violation that a reviewer has cleared{advice}"
    if stored.reason.endswith(REPLAYED) and not new.reason.endswith(REPLAYED):
        new.reason += f"; {REPLAYED}"
    return new
