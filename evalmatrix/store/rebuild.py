"""Stored rows back into the records that they came from."""

from collections.abc import Sequence
from datetime import UTC
from typing import Any, NamedTuple

import duckdb
import orjson

from evalmatrix.messages import Message, ToolCall
from evalmatrix.records import Audit, Brief, Call, Conversation, CriterionResult, Run, RunDetails
from evalmatrix.store.schema import TABLES

_PART_TYPES = {"messages": Message, "criteria": CriterionResult, "audits": Audit, "calls": Call}


class Outcome(NamedTuple):
    """How a case ended, without its conversation."""

    case_id: str
    execution_id: str
    agent: str
    persona: str
    scenario: str
    verdict: str
    fault: str | None
    ending: str
    overloaded: bool | None


def read_runs(db: duckdb.DuckDBPyConnection, run_id: str | None = None) -> list[Run]:
    """One run, or all of them from the oldest."""
    query = "SELECT * EXCLUDE (cases) FROM runs WHERE run_id = coalesce(?, run_id) ORDER BY started_at"
    return [Run(details=RunDetails(**row.pop("details")), **row) for row in _rows(db, query, run_id)]


def read_executions(db: duckdb.DuckDBPyConnection, run_id: str, execution_ids: Sequence[str]) -> list[Conversation]:
    """Whole conversations, in the order asked."""
    wanted = "run_id = ? AND execution_id IN (SELECT unnest(string_split(?, ',')))"
    values = (run_id, ",".join(execution_ids))
    rows = _rows(db, f"SELECT * EXCLUDE (recorded_at) FROM executions WHERE {wanted}", *values)
    found = {row["execution_id"]: Conversation(**row) for row in rows}
    for table in TABLES:
        if table.part:
            query = f"SELECT * EXCLUDE (run_id, case_id, position) FROM {table.name} WHERE {wanted} ORDER BY position"
            for row in _rows(db, query, *values):
                if "tool_calls" in row:
                    row["tool_calls"] = [ToolCall(**call) for call in row["tool_calls"]]
                parts = getattr(found[row.pop("execution_id")], table.part)
                parts.append(_PART_TYPES[table.part](**row))
    return [found[execution_id] for execution_id in execution_ids]


def read_planned_ids(db: duckdb.DuckDBPyConnection, run_id: str) -> set[str]:
    return {row[0] for row in db.execute("SELECT case_id FROM planned_cases WHERE run_id = ?", [run_id]).fetchall()}


def read_outcomes(db: duckdb.DuckDBPyConnection, run_id: str) -> list[Outcome]:
    query = f"SELECT {', '.join(Outcome._fields)} FROM conversations WHERE run_id = ?"
    return list(map(Outcome._make, db.execute(query, [run_id]).fetchall()))


def read_briefs(db: duckdb.DuckDBPyConnection) -> list[dict[str, list[Brief]]]:
    """The rewordings that runs have recorded, from the latest."""
    query = """SELECT details->'briefs' AS briefs FROM run_log WHERE briefs IS NOT NULL
               GROUP BY ALL ORDER BY max(recorded_at) DESC"""
    return [orjson.loads(row[0]) for row in db.execute(query).fetchall()]


def _rows(db: duckdb.DuckDBPyConnection, query: str, *values: object) -> list[dict[str, Any]]:
    columns = db.execute(query, values).description
    names = [column[0] for column in columns]
    rows = [dict(zip(names, row, strict=True)) for row in db.fetchall()]
    for name, kind, *_ in columns:
        if str(kind) in ("JSON", "TIMESTAMP"):
            read: Any = orjson.loads if str(kind) == "JSON" else lambda moment: moment.replace(tzinfo=UTC)
            for row in rows:
                row[name] = row[name] and read(row[name])
    return rows
