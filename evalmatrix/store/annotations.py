"""Queries on a run's labels and reviews. Those without a function are for `Results.query`."""

from typing import Any

import duckdb

from evalmatrix import json_text
from evalmatrix.store.analysis import LABELLED_VERDICT

JUDGED_CASES = "SELECT DISTINCT case_id FROM audits WHERE purpose <> 'check'"
ANNOTATED_CASES = "SELECT DISTINCT case_id, kind FROM annotations"
# Takes the kind. A later row replaces an earlier one.
ANNOTATIONS_OF_KIND = "SELECT case_id, subject, value FROM annotations WHERE kind = ? ORDER BY recorded_at"
# Takes the reviewing model's name, and gives its latest finding on each subject.
REVIEW_FINDINGS = """
    SELECT case_id, persona, scenario, verdict, subject, (value ->> 'problem')::BOOLEAN AS problem,
           value ->> 'reason' AS reason, value ->> 'quote' AS quote
    FROM annotations JOIN conversations USING (run_id, case_id, execution_id)
    WHERE kind = 'review' AND (value ->> 'model') = ?
    QUALIFY row_number() OVER (PARTITION BY execution_id, subject ORDER BY annotations.recorded_at DESC) = 1
    ORDER BY scenario, persona, case_id, subject"""

# The verdicts as they were before any override.
_JUDGED = "(SELECT *, coalesce(overridden_from, verdict) AS judged FROM conversations WHERE judged <> 'unknown')"
JUDGED_BY_CELL = f"SELECT count(*) FILTER (judged = 'pass'), count(*) FROM {_JUDGED} GROUP BY agent, persona, scenario"
JUDGED_AGAINST_LABELLED = f"""
    SELECT judged, labelled, count(*) AS cases FROM {_JUDGED} JOIN (
        SELECT execution_id, arg_max(value ->> '$', recorded_at) AS labelled
        FROM annotations WHERE kind = '{LABELLED_VERDICT}' GROUP BY ALL) USING (execution_id)
    GROUP BY ALL"""


def read_annotations(db: duckdb.DuckDBPyConnection, run_id: str, execution_id: str) -> list[tuple[str, str, Any]]:
    """The kind, subject and value of each, from the oldest."""
    query = "SELECT kind, subject, value FROM annotations WHERE run_id = ? AND execution_id = ? ORDER BY recorded_at"
    rows = db.execute(query, [run_id, execution_id]).fetchall()
    return [(kind, subject, value and json_text.loads(value)) for kind, subject, value in rows]
