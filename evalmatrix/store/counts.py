"""The queries that count a run. All but `RUN_LIST` are run within a snapshot."""

_VERDICTS = """
    count(case_id) AS cases, count(*) FILTER (verdict = 'pass') AS passed, count(*) FILTER (verdict = 'fail') AS failed,
    count(*) FILTER (verdict = 'unknown') AS unknown, count(case_id) FILTER (verdict IS NULL) AS missing"""

RUN_LIST = f"""
    SELECT run_id, experiment, kind, started_at, finished_at, {_VERDICTS}, stopped, label, pass_rate
    FROM (SELECT * EXCLUDE (cases) FROM runs) LEFT JOIN (
        SELECT run_id, case_id, verdict FROM planned_cases LEFT JOIN conversations USING (run_id, case_id)
    ) USING (run_id)
    GROUP BY ALL ORDER BY started_at DESC"""

# Every case asked for. One that is missing has no verdict.
_CASES = """(
    SELECT p.*, verdict, fault, terminated_by, reason, turns, criteria_met
    FROM planned p LEFT JOIN conversations USING (run_id, case_id))"""
_IN_ORDER = "ORDER BY agent, scenario, persona, variation, attempt"
_EXAMPLES = f"list((case_id, agent, persona, scenario) {_IN_ORDER})[:3] AS examples"

# A row for the whole run, for each agent, for each of its scenarios and for each cell. What is summed over is null.
COUNTS = f"""
    SELECT agent, scenario, persona, any_value(base_persona), count(DISTINCT variation), avg(turns),
           count(*) FILTER (criteria_met), {_VERDICTS}
    FROM {_CASES} GROUP BY ROLLUP (agent, scenario, persona) ORDER BY agent, scenario, persona"""

# The cases that have no verdict, grouped by reason, whatever the turn.
NO_VERDICT = rf"""
    SELECT run_id, coalesce(verdict, 'missing') AS state, if(verdict = 'unknown', fault, NULL),
           verdict = 'unknown' AND terminated_by = 'timeout',
           if(verdict = 'unknown', regexp_replace(reason, ' on turn \d+', '', 'g'), '') AS why,
           count(*) AS cases, {_EXAMPLES}
    FROM {_CASES} WHERE coalesce(verdict, 'unknown') = 'unknown' GROUP BY 1, 2, 3, 4, 5 ORDER BY cases DESC, why"""

# Three failures to read: the critical first, and as unlike in what they broke and in their agent as can be.
FAILED_EXAMPLES = f"""
    SELECT case_id, agent, persona, scenario, reason FROM conversations WHERE verdict = 'fail'
    ORDER BY execution_id NOT IN (SELECT execution_id FROM criteria WHERE status = 'broken' AND severity = 'critical'),
             row_number() OVER (PARTITION BY agent, rules_broken {_IN_ORDER}),
             count(*) OVER (PARTITION BY agent, rules_broken) DESC, agent, scenario, persona, variation, attempt
    LIMIT 3"""

# All that verdicts rest on: each criterion, and the goal where a pass needs it. It takes the goal's description.
FINDINGS = """(
    SELECT criterion_id, type, description, status, turn, evidence, f.reason,
           coalesce(severity, 'major') AS severity, decided_by, execution_id,
           c.case_id, agent, scenario, persona, variation, attempt, turns, verdict
    FROM criteria f JOIN conversations c USING (run_id, execution_id)
    UNION ALL
    SELECT 'goal', 'goal', ?, CASE goal_achieved WHEN true THEN 'met' WHEN false THEN 'broken' ELSE 'unknown' END,
           goal_turn, goal_evidence, NULL, 'major', NULL, execution_id,
           case_id, agent, scenario, persona, variation, attempt, turns, verdict
    FROM conversations c
    WHERE control OR NOT EXISTS (
        FROM criteria WHERE execution_id = c.execution_id AND severity IS DISTINCT FROM 'minor'))"""
# Two scenarios can use one id for different rules.
_CRITERION = "criterion_id, type, description"

# Each broken criterion, with the turns on which it broke and its first example that has a quote.
BROKEN = f"""
    SELECT {_CRITERION}, list(turn ORDER BY turn) FILTER (turn IS NOT NULL),
           arg_min((case_id, turn, evidence, reason),
                   (coalesce(evidence, '') = '', agent, scenario, persona, variation, attempt)),
           list(DISTINCT severity)
    FROM {FINDINGS} WHERE status = 'broken' GROUP BY {_CRITERION}"""

# How each broken criterion fared in each cell.
BROKEN_BY_CELL = f"""
    SELECT {_CRITERION}, agent, scenario, persona, count(*) FILTER (status = 'broken') AS broken,
           count(*) FILTER (status = 'met'), count(*) FILTER (status = 'unknown')
    FROM {FINDINGS} GROUP BY {_CRITERION}, agent, scenario, persona
    QUALIFY sum(broken) OVER (PARTITION BY {_CRITERION}) > 0 ORDER BY agent, scenario, persona"""

USAGE = """
    SELECT role, count(*) AS calls, sum(tokens_in)::BIGINT AS tokens_in, sum(tokens_out)::BIGINT AS tokens_out,
           sum(cost) AS cost, count(*) FILTER (cost IS NULL AND error IS NULL) AS unpriced
    FROM calls GROUP BY role ORDER BY role"""

TURN_TIMES = """
    SELECT agent, scenario, median(latency_ms) FROM messages JOIN conversations USING (run_id, execution_id)
    GROUP BY agent, scenario"""

TOOLS_CALLED = """
    SELECT DISTINCT unnest(json_extract_string(tool_calls, '$[*].name')) FROM messages
    WHERE tool_calls::VARCHAR <> '[]'"""

BROKEN_CRITERIA = "SELECT count(*) FROM criteria WHERE status = 'broken'"
UNDECIDED_CRITERIA = "SELECT count(*) FROM criteria WHERE status = 'unknown'"


# Each criterion that was met where its occasion never arose: how often, and how often it was met at all.
UNTESTED = """
    SELECT criterion_id, count(*) FILTER (untested) AS vacuous, count(*) FROM criteria WHERE status = 'met'
    GROUP BY criterion_id HAVING vacuous > 0 ORDER BY vacuous DESC, criterion_id"""

UNTESTED_PASSES = """
    SELECT case_id FROM conversations
    WHERE verdict = 'pass' AND execution_id IN (SELECT execution_id FROM criteria WHERE untested AND status = 'met')"""

PASSES_WITH_REASON = "SELECT count(*) FROM conversations WHERE verdict = 'pass' AND ends_with(reason, ?)"
