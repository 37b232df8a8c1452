"""The queries behind `view`: a store's runs over time, whether they have changed, and a search of one."""

from evalmatrix.store.analysis import LABELLED_VERDICT

# Rows are only ever added, so their number tells one state of a run from the next.
ROWS_BY_RUN = """
    SELECT run_id, count(*) FROM (
        SELECT run_id FROM run_log UNION ALL SELECT run_id FROM planned_cases
        UNION ALL SELECT run_id FROM executions UNION ALL SELECT run_id FROM annotations WHERE case_id <> '')
    SEMI JOIN run_log USING (run_id) GROUP BY run_id"""

RUNS = """
    SELECT run_id, experiment, label, kind, started_at, finished_at, stopped, git_commit
    FROM runs ORDER BY started_at DESC"""

LABELLED_RUNS = f"""
    SELECT DISTINCT run_id FROM annotations SEMI JOIN run_log USING (run_id) WHERE kind = '{LABELLED_VERDICT}'"""

CELLS = """
    SELECT run_id, p.agent, p.scenario, p.persona, count(*) AS cases, count(*) FILTER (verdict = 'pass') AS passed,
           count(*) FILTER (verdict = 'fail') AS failed, count(overridden_from) AS overridden
    FROM planned_cases p LEFT JOIN conversations USING (run_id, case_id) GROUP BY ALL"""

# For `Results.query`. It takes a regular expression. A system prompt is left out: every conversation has the same.
SEARCH = """
    SELECT DISTINCT case_id FROM (
        SELECT case_id, content AS text FROM messages WHERE role <> 'system'
        UNION ALL SELECT case_id, call.name || ' ' || call.arguments FROM (
            SELECT case_id, unnest(from_json(tool_calls, '[{"name": "VARCHAR", "arguments": "VARCHAR"}]')) AS call
            FROM messages WHERE tool_calls::VARCHAR <> '[]')
        UNION ALL SELECT case_id, unnest([reason, goal_override_note]) FROM conversations
        UNION ALL SELECT case_id, unnest([evidence, override_note]) FROM criteria
        UNION ALL SELECT case_id, unnest([criterion_id, description, reason]) FROM criteria WHERE status <> 'met')
    WHERE regexp_matches(text, ?, 'i')"""
