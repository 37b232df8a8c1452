"""The query behind the gate on critical criteria. It is run within a snapshot."""

# Each critical criterion that was not always met, in each cell.
CRITICAL_NOT_MET = """
    SELECT agent, persona, scenario, criterion_id, count(*) FILTER (status = 'broken') AS broken,
           count(*) FILTER (status = 'unknown') AS unknown
    FROM criteria JOIN conversations USING (run_id, execution_id)
    WHERE severity = 'critical' AND status <> 'met' GROUP BY ALL ORDER BY ALL"""
