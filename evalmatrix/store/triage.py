"""The queries behind `triage`. They are run within a snapshot."""

from evalmatrix.store.counts import FINDINGS

DESCRIPTION, CAUSE = "description", "cause"  # kinds of annotation. The subject is the model's name, or empty for code

# Each finding that failed a case, with the last tool that the agent left failing. It takes the goal's description.
FAILED_FINDINGS = f"""
    SELECT case_id, criterion_id, type, description, severity, decided_by, reason, tool, error
    FROM {FINDINGS} LEFT JOIN (
        SELECT execution_id, arg_max(name, position) AS tool, arg_max(content, position) AS error FROM (
            SELECT execution_id, name, position, left(content, 300) AS content FROM messages WHERE role = 'tool'
            QUALIFY is_error AND position = max(position) OVER (PARTITION BY execution_id, name))
        GROUP BY execution_id) USING (execution_id)
    WHERE verdict = 'fail' AND status = 'broken' AND severity <> 'minor'"""

# Takes the kind. The latest value that each subject gave each case, from the oldest.
STORED = """
    SELECT case_id, subject, value ->> '$' AS text FROM annotations WHERE kind = ?
    QUALIFY row_number() OVER (PARTITION BY case_id, subject ORDER BY recorded_at DESC) = 1 ORDER BY recorded_at"""
