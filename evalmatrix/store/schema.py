"""The tables and views of a store, and the migrations that lead to them.

Tables are append-only, so folding a journal twice or joining two stores never changes a row. The public
relations are views that pick each case's current execution.
"""

from dataclasses import dataclass

import duckdb

from evalmatrix.errors import StoreError

# Never edit a released migration: add another. A store's version is the number that it has had.
MIGRATIONS = [
    """
    CREATE TABLE run_log (
        run_id VARCHAR, experiment VARCHAR, kind VARCHAR, started_at TIMESTAMP, finished_at TIMESTAMP,
        stopped VARCHAR, resolved JSON, details JSON, versions JSON, git_commit VARCHAR, recorded_at TIMESTAMP);
    CREATE TABLE planned_cases (
        run_id VARCHAR, case_id VARCHAR, agent VARCHAR, persona VARCHAR, scenario VARCHAR, variation INTEGER,
        attempt INTEGER, base_persona VARCHAR, traits JSON);
    CREATE TABLE executions (
        run_id VARCHAR, case_id VARCHAR, agent VARCHAR, persona VARCHAR, scenario VARCHAR, variation INTEGER,
        attempt INTEGER, verdict VARCHAR, terminated_by VARCHAR, fault VARCHAR, reason VARCHAR,
        goal_achieved BOOLEAN, criteria_met BOOLEAN, criteria_verified BOOLEAN, rules_broken JSON,
        turns INTEGER, traits JSON, cost DOUBLE, base_persona VARCHAR, ending VARCHAR, goal_turn INTEGER,
        goal_evidence VARCHAR, control BOOLEAN, tags JSON, communication_style VARCHAR, emotional_arc VARCHAR,
        cultural_context VARCHAR, reward DOUBLE, started_at TIMESTAMP, finished_at TIMESTAMP, execution_id VARCHAR,
        discarded VARCHAR, recorded_at TIMESTAMP);
    CREATE TABLE execution_criteria (
        run_id VARCHAR, case_id VARCHAR, position INTEGER, criterion_id VARCHAR, type VARCHAR, description VARCHAR,
        status VARCHAR, audited BOOLEAN, audited_through INTEGER, turn INTEGER, evidence VARCHAR, reason VARCHAR,
        decided_by VARCHAR, disputed BOOLEAN, doubt VARCHAR, execution_id VARCHAR);
    CREATE TABLE execution_messages (
        run_id VARCHAR, case_id VARCHAR, position INTEGER, turn INTEGER, role VARCHAR, content VARCHAR,
        tool_calls JSON, tool_call_id VARCHAR, name VARCHAR, is_error BOOLEAN, latency_ms DOUBLE, sent_at TIMESTAMP,
        execution_id VARCHAR);
    CREATE TABLE execution_audits (
        run_id VARCHAR, case_id VARCHAR, position INTEGER, turn INTEGER, purpose VARCHAR, asked VARCHAR[],
        reply VARCHAR, error VARCHAR, execution_id VARCHAR);
    CREATE TABLE calls (
        run_id VARCHAR, case_id VARCHAR, position INTEGER, role VARCHAR, model VARCHAR, tokens_in BIGINT,
        tokens_cached BIGINT, tokens_out BIGINT, cost DOUBLE, retries INTEGER, latency_ms DOUBLE, error VARCHAR,
        execution_id VARCHAR);
    CREATE TABLE annotations (
        run_id VARCHAR, case_id VARCHAR, execution_id VARCHAR, kind VARCHAR, subject VARCHAR, value JSON,
        annotation_id VARCHAR, recorded_at TIMESTAMP);
    """,
    """
    ALTER TABLE executions ADD COLUMN overloaded BOOLEAN;
    ALTER TABLE executions ADD COLUMN redacted BOOLEAN;
    ALTER TABLE executions ADD COLUMN reused VARCHAR;
    ALTER TABLE executions ADD COLUMN reused_from VARCHAR;
    ALTER TABLE execution_criteria ADD COLUMN untested BOOLEAN DEFAULT false;
    ALTER TABLE executions ADD COLUMN language VARCHAR;
    ALTER TABLE execution_criteria ADD COLUMN severity VARCHAR DEFAULT 'major';
    ALTER TABLE execution_criteria ADD COLUMN evidence_message INTEGER;
    ALTER TABLE execution_criteria ADD COLUMN evidence_call INTEGER;
    ALTER TABLE execution_criteria ADD COLUMN evidence_start INTEGER;
    ALTER TABLE execution_criteria ADD COLUMN evidence_end INTEGER;
    ALTER TABLE executions ADD COLUMN goal_message INTEGER;
    ALTER TABLE executions ADD COLUMN goal_call INTEGER;
    ALTER TABLE executions ADD COLUMN goal_start INTEGER;
    ALTER TABLE executions ADD COLUMN goal_end INTEGER;
    ALTER TABLE executions ADD COLUMN scores JSON;
    ALTER TABLE executions ADD COLUMN score_reasons JSON;
    ALTER TABLE execution_criteria ADD COLUMN overridden_from VARCHAR;
    ALTER TABLE execution_criteria ADD COLUMN override_note VARCHAR;
    ALTER TABLE executions ADD COLUMN overridden_from VARCHAR;
    ALTER TABLE executions ADD COLUMN goal_overridden_from VARCHAR;
    ALTER TABLE executions ADD COLUMN goal_override_note VARCHAR;
    ALTER TABLE executions ADD COLUMN fields JSON;
    ALTER TABLE executions ADD COLUMN ground_truth VARCHAR;
    -- Last: DuckDB cannot commit an update to a table that was altered after it.
    UPDATE executions SET overloaded = starts_with(reason, 'the agent was overloaded');
    UPDATE run_log SET details = json_merge_patch(details, '{"stopped_by": "budget"}')
        WHERE starts_with(stopped, 'the budget of');
    """,
]

# These lists are stored as JSON: DuckDB 1.0 cannot read a later version's list column if every list is empty.
LIST_COLUMNS = "REPLACE (rules_broken::VARCHAR[] AS rules_broken, tags::VARCHAR[] AS tags)"

# Each run's latest record.
RUN_RECORDS = "FROM run_log QUALIFY row_number() OVER (PARTITION BY run_id ORDER BY recorded_at DESC) = 1"

VIEWS = {
    "current_executions": """
        SELECT run_id, case_id, arg_max(execution_id, recorded_at) AS execution_id
        FROM executions WHERE discarded IS NULL GROUP BY run_id, case_id""",
    "conversations": f"""
        SELECT * EXCLUDE (discarded, recorded_at) {LIST_COLUMNS}
        FROM executions SEMI JOIN current_executions USING (run_id, execution_id)""",
    "superseded": f"""
        SELECT * EXCLUDE (recorded_at) {LIST_COLUMNS}
        FROM executions ANTI JOIN current_executions USING (run_id, execution_id)""",
    "criteria": "SELECT * FROM execution_criteria SEMI JOIN current_executions USING (run_id, execution_id)",
    "messages": "SELECT * FROM execution_messages SEMI JOIN current_executions USING (run_id, execution_id)",
    "audits": "SELECT * FROM execution_audits SEMI JOIN current_executions USING (run_id, execution_id)",
    "coverage": """
        SELECT p.*, CASE WHEN c.verdict IS NULL THEN 'missing' WHEN c.verdict = 'unknown' THEN 'unknown'
                         ELSE 'complete' END AS state
        FROM planned_cases p LEFT JOIN conversations c USING (run_id, case_id)""",
    # As in `analyze`, every cell weighs the same. An exploration seeks out failures, so it has no rate.
    "runs": f"""
        SELECT run_id, experiment, started_at, finished_at,
               (SELECT count(*) FROM planned_cases p WHERE p.run_id = run.run_id) AS cases,
               kind, stopped, resolved, details, versions, git_commit, details ->> 'label' AS label,
               CASE WHEN kind <> 'explore' THEN rate END AS pass_rate
        FROM ({RUN_RECORDS}) run LEFT JOIN (
            SELECT run_id, round(avg(rate), 12) AS rate FROM (
                SELECT run_id, avg((verdict = 'pass')::INTEGER) AS rate FROM conversations
                WHERE verdict <> 'unknown' GROUP BY run_id, agent, persona, scenario)
            GROUP BY run_id) USING (run_id)""",
}


@dataclass(frozen=True)
class Table:
    name: str
    key: str  # the columns that tell whether a row is already stored
    record: str  # the kind of journal record that fills it
    part: str | None = None  # the list inside that record, for a table with several rows to a record


TABLES = [
    Table("run_log", "run_id, recorded_at", "run"),
    Table("planned_cases", "run_id, case_id", "planned"),
    Table("execution_criteria", "run_id, execution_id", "conversation", "criteria"),
    Table("execution_messages", "run_id, execution_id", "conversation", "messages"),
    Table("execution_audits", "run_id, execution_id", "conversation", "audits"),
    Table("calls", "run_id, execution_id", "conversation", "calls"),
    Table("executions", "run_id, execution_id", "conversation"),
    Table("annotations", "run_id, annotation_id", "annotation"),
]


def version_of(db: duckdb.DuckDBPyConnection) -> int:
    try:
        version: int = db.execute("SELECT version FROM evalmatrix_schema").fetchall()[0][0]
    except duckdb.CatalogException:
        return 0
    if version > len(MIGRATIONS):
        raise StoreError(f"this store has format {version} and this evalmatrix reads up to {len(MIGRATIONS)}: upgrade")
    return version


def migrate(db: duckdb.DuckDBPyConnection) -> None:
    version = version_of(db)
    if version == len(MIGRATIONS):
        return
    db.begin()
    for migration in MIGRATIONS[version:]:
        db.execute(migration)
    for name, query in VIEWS.items():
        db.execute(f"CREATE {'OR REPLACE ' if version else ''}VIEW {name} AS {query}")
    db.execute(f"CREATE OR REPLACE TABLE evalmatrix_schema AS SELECT {len(MIGRATIONS)} AS version")
    db.commit()
