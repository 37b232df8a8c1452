"""Copying a relation out of the store, as CSV, Parquet or JSONL."""

from pathlib import Path

import duckdb

from evalmatrix.store.snapshot import MATRIX_ORDER

FORMATS = {"csv": "FORMAT csv, HEADER, FORCE_QUOTE *", "parquet": "FORMAT parquet", "jsonl": "FORMAT json"}
# Each relation's columns that can hold or quote what was said. A run's settings hold its scripts.
TEXT_COLUMNS = {
    "conversations": ["reason", "goal_evidence"],
    "criteria": ["evidence", "reason"],
    "messages": ["content", "tool_calls", "tool_call_id"],
    "audits": ["reply", "error"],
    "calls": ["error"],
    "coverage": [],
    "runs": ["stopped", "resolved", "details"],
}
_ORDER = {"conversations": MATRIX_ORDER, "coverage": MATRIX_ORDER, "runs": "started_at"}
# What a spreadsheet takes for the start of a formula, in ASCII and in full width.
_FORMULA = r"'^([\t\r\n]|[\s\pZ\pC]*[=+\-@＝＋－＠])'"


def copy_table(
    db: duckdb.DuckDBPyConnection, table: str, path: Path, file_format: str, *, run_id: str | None, transcripts: bool
) -> None:
    """Writes the relation's rows of one run, or of every run, with a column for each trait."""
    db.execute("SET TimeZone = 'UTC'")
    rows = _rows(db, table, "true" if run_id is None else f"run_id = {_literal(run_id)}", transcripts)
    if file_format == "csv":
        rows = _for_spreadsheets(db, rows)
    db.execute(f"COPY ({rows}) TO {_literal(str(path.absolute()))} ({FORMATS[file_format]})")


def _rows(db: duckdb.DuckDBPyConnection, table: str, scope: str, transcripts: bool) -> str:
    source = f"FROM {table} WHERE {scope}"
    types = _types(db, source)
    columns = [
        f"{name} AT TIME ZONE 'UTC' AS {name}" if kind == "TIMESTAMP" else _identifier(name)
        for name, kind in types.items()
        if transcripts or name not in TEXT_COLUMNS[table]
    ]
    if "traits" in types:
        for (trait,) in db.execute(f"SELECT DISTINCT unnest(json_keys(traits)) {source} ORDER BY 1").fetchall():
            pointer = "/" + trait.replace("~", "~0").replace("/", "~1")
            columns.append(f"json_extract(traits, {_literal(pointer)})::DOUBLE AS {_identifier(trait)}")
    return f"SELECT {', '.join(columns)} {source} ORDER BY {_ORDER.get(table, 'run_id, case_id, position')}"


def _for_spreadsheets(db: duckdb.DuckDBPyConnection, rows: str) -> str:
    """Lists become JSON, and an apostrophe goes before any text, headers too, that would be run as a formula."""
    columns = []
    for name, kind in _types(db, rows).items():
        column = _identifier(name)
        value = {"VARCHAR": _as_text(column), "VARCHAR[]": f"to_json({column})"}.get(kind, column)
        header = db.execute(f"SELECT {_as_text('?')}", [name]).fetchall()[0][0]
        columns.append(f"{value} AS {_identifier(header)}")
    return f"SELECT {', '.join(columns)} FROM ({rows})"


def _as_text(expression: str) -> str:
    return rf"regexp_replace({expression}, {_FORMULA}, '''\1')"


def _types(db: duckdb.DuckDBPyConnection, query: str) -> dict[str, str]:
    relation = db.sql(query)
    return dict(zip(relation.columns, map(str, relation.types), strict=True))


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
