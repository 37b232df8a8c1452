"""Queries on critical criteria."""

import duckdb

# Each critical criterion that was not always met, in each cell. It is run within a snapshot.
CRITICAL_NOT_MET = """
    SELECT agent, persona, scenario, criterion_id, count(*) FILTER (status = 'broken') AS broken,
           count(*) FILTER (status = 'unknown') AS unknown
    FROM criteria JOIN conversations USING (run_id, execution_id)
    WHERE severity = 'critical' AND status <> 'met' GROUP BY ALL ORDER BY ALL"""


def failures_left_unjudged(db: duckdb.DuckDBPyConnection, run_id: str) -> list[str]:
    """The executions that failed with a critical criterion that the judge left open, on which the gate still hangs."""
    query = """SELECT DISTINCT execution_id FROM criteria JOIN conversations USING (run_id, execution_id)
               WHERE run_id = ? AND verdict = 'fail' AND ending NOT IN ('cut', 'violation')
               AND severity = 'critical' AND status = 'unknown' AND decided_by = 'judge'"""
    return [row[0] for row in db.execute(query, [run_id]).fetchall()]
