"""The queries that the statistics of a run start from. Each reads the relations of one run."""

LABEL, LABELLED_VERDICT = "label", "labelled_verdict"  # kinds of annotation

# Text is slow to bring into pandas, so each criterion comes once, with its findings as lists.
# A conversation's `number` is its place in the order of case ids.
FINDINGS_BY_CRITERION = """
    SELECT criterion_id, type, description, list(number) AS numbers, list(audited) AS audited,
           list(CASE status WHEN 'met' THEN 1 WHEN 'broken' THEN 0 ELSE -1 END) AS statuses,
           list(coalesce(turn, -1)) AS turns
    FROM criteria JOIN (SELECT case_id, row_number() OVER (ORDER BY case_id) - 1 AS number FROM conversations)
         USING (case_id)
    GROUP BY ALL ORDER BY ALL"""

LATENCY_BY_AGENT = """
    SELECT agent, median(latency_ms) AS p50, quantile_cont(latency_ms, 0.95) AS p95, max(latency_ms) AS max
    FROM messages JOIN conversations USING (case_id) WHERE latency_ms IS NOT NULL AND role != 'user' GROUP BY agent"""

AGENTS_THAT_CALL = """
    SELECT DISTINCT agent FROM messages JOIN conversations USING (case_id) WHERE json_array_length(tool_calls) > 0"""
