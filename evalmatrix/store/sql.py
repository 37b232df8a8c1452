"""Users' own queries."""

import json
from pathlib import Path
from typing import Any

import duckdb

from evalmatrix.errors import InputError
from evalmatrix.store.reader import querying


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
