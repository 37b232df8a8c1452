"""Queries on the results that existed at one moment, whatever a run has added to the store since."""

import duckdb

from evalmatrix.store.schema import LIST_COLUMNS

MATRIX_ORDER = "run_id, agent, scenario, persona, variation, attempt"

# Read when a snapshot is made. Each takes a run id, or null for every run.
_OF_RUN = "WHERE run_id = coalesce(?, run_id)"
RUNS = f"FROM runs {_OF_RUN} ORDER BY started_at"
COVERAGE = f"FROM coverage {_OF_RUN} ORDER BY {MATRIX_ORDER}"
SUPERSEDED = f"FROM superseded {_OF_RUN} ORDER BY {MATRIX_ORDER}"
CONVERSATIONS = f"SELECT * EXCLUDE (fields, ground_truth) FROM conversations {_OF_RUN} ORDER BY {MATRIX_ORDER}"

# Read later, through `within_snapshot`.
CRITERIA, MESSAGES, AUDITS, CALLS = (
    f"FROM {relation} ORDER BY run_id, case_id, position" for relation in ("criteria", "messages", "audits", "calls")
)
OF_LOGS = "SELECT execution_id, fields, ground_truth FROM conversations"  # which may be as large as the log
FIELDS = "SELECT case_id, fields FROM conversations WHERE fields IS NOT NULL"
ANNOTATIONS = "FROM annotations ORDER BY recorded_at"
CRITERIA_META = """
    SELECT criterion_id AS id, * EXCLUDE (run_id, case_id, position, criterion_id),
           CASE status WHEN 'met' THEN true WHEN 'broken' THEN false END AS passed
    FROM criteria ORDER BY position"""

_RELATIONS = f"""
    stored_calls AS (FROM calls),
    stored_annotations AS (FROM annotations),
    planned AS (FROM planned_cases SEMI JOIN asked USING (run_id, case_id)),
    conversations AS (FROM (SELECT * {LIST_COLUMNS} FROM executions) SEMI JOIN held USING (run_id, execution_id)),
    criteria AS (FROM execution_criteria SEMI JOIN held USING (run_id, execution_id)),
    messages AS (FROM execution_messages SEMI JOIN held USING (run_id, execution_id)),
    audits AS (FROM execution_audits SEMI JOIN held USING (run_id, execution_id)),
    annotations AS (FROM stored_annotations SEMI JOIN held USING (run_id, execution_id)),
    calls AS (FROM stored_calls SEMI JOIN (FROM held UNION ALL FROM dropped) USING (run_id, execution_id))"""


def register_snapshot(db: duckdb.DuckDBPyConnection, *, cases: object, current: object, superseded: object) -> None:
    """Tells the connection which rows the snapshot has. Each is a DataFrame of run ids with case or execution ids."""
    db.register("asked", cases)
    db.register("held", current)
    db.register("dropped", superseded)


def within_snapshot(select: str) -> str:
    """A SELECT, which has no WITH clause of its own, with its relations narrowed to the registered snapshot."""
    return f"WITH {_RELATIONS} {select}"


def current_executions(db: duckdb.DuckDBPyConnection, run_id: str, prefix: str) -> dict[str, str]:
    """By case id, the execution that is the result of each of the run's cases whose id starts so."""
    query = "SELECT case_id, execution_id FROM current_executions WHERE run_id = ? AND starts_with(case_id, ?)"
    return dict(db.execute(query, [run_id, prefix]).fetchall())
