"""Users' own queries, and the list of runs."""

import json
from pathlib import Path
from typing import Any

import duckdb

from evalmatrix.errors import InputError
from evalmatrix.store.reader import querying

RUN_LIST = """
    SELECT run_id, experiment, kind, started_at, finished_at, cases,
           coalesce(passed, 0) AS passed, coalesce(failed, 0) AS failed, coalesce(unknown, 0) AS unknown,
           cases - coalesce(passed + failed + unknown, 0) AS missing, stopped
    FROM runs LEFT JOIN (
        SELECT run_id, count(*) FILTER (verdict = 'pass') AS passed, count(*) FILTER (verdict = 'fail') AS failed,
               count(*) FILTER (verdict = 'unknown') AS unknown
        FROM conversations GROUP BY run_id) USING (run_id)
    ORDER BY started_at DESC"""


def select(store: Path, query: str) -> tuple[list[str], list[list[Any]]]:
    """The columns and rows of a read-only query, as plain JSON values."""
    with querying(store) as db:
        try:
            statements = db.extract_statements(query)
            if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
                raise InputError("give one SELECT statement: `sql` only reads")
            relation = db.sql(query)
            values = ", ".join(f"#{position + 1}" for position in range(len(relation.columns)))
            rows = relation.project(f"json_array({values})").fetchall()
        except duckdb.Error as error:
            raise InputError(str(error)) from None
        # DuckDB writes NaN and Infinity, which JSON does not have.
        return relation.columns, [json.loads(row[0], parse_constant=lambda _: None) for row in rows]
