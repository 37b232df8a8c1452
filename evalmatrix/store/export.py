"""Copying a relation out of the store, as CSV, Parquet or JSONL."""

import tempfile
from pathlib import Path

import duckdb

from evalmatrix.store.connection import literal
from evalmatrix.store.memory import in_little_memory, settings
from evalmatrix.store.snapshot import MATRIX_ORDER

FORMATS = {"csv": "FORMAT csv, HEADER, FORCE_QUOTE *", "parquet": "FORMAT parquet", "jsonl": "FORMAT json"}
# Each relation's columns that can hold or quote what was said. A run's settings hold its scripts.
TEXT_COLUMNS = {
    "conversations": ["reason", "goal_evidence", "score_reasons", "goal_override_note", "fields", "ground_truth"],
    "criteria": ["evidence", "reason", "override_note"],
    "messages": ["content", "tool_calls", "tool_call_id"],
    "audits": ["reply", "error"],
    "calls": ["error"],
    "coverage": [],
    "runs": ["stopped", "resolved", "details"],
}
_ORDER = {"conversations": MATRIX_ORDER, "coverage": MATRIX_ORDER, "runs": "started_at"}
_SORTED_BYTES = 64_000_000
_GROUP_BYTES, _MOST_ROWS_IN_A_GROUP = 16_000_000, 122_880
# What a spreadsheet takes for the start of a formula, in ASCII and in full width.
_FORMULA = r"'^([\t\r\n]|[\s\pZ\pC]*[=+\-@＝＋－＠])'"


def copy_table(
    db: duckdb.DuckDBPyConnection, table: str, path: Path, file_format: str, *, run_id: str | None, transcripts: bool
) -> None:
    """Writes the relation's rows of one run, or of every run, with a column for each trait and score."""
    db.execute("SET TimeZone = 'UTC'")
    scope = "true" if run_id is None else f"run_id = {literal(run_id)}"
    in_little_memory(db, lambda: _copy(db, table, scope, path, file_format, transcripts))


def _copy(
    db: duckdb.DuckDBPyConnection, table: str, scope: str, path: Path, file_format: str, transcripts: bool
) -> None:
    size = " + ".join(["1", *(f"coalesce(strlen({name}::VARCHAR), 0)" for name in TEXT_COLUMNS[table] if transcripts)])
    total, count = db.execute(f"SELECT coalesce(sum({size}), 1), count(*) FROM {table} WHERE {scope}").fetchall()[0]
    # Parquet's writer holds a whole group of rows in memory.
    parquet = f"FORMAT parquet, ROW_GROUP_SIZE {max(1, min(_MOST_ROWS_IN_A_GROUP, _GROUP_BYTES * count // total))}"
    # With more threads, DuckDB gathers what they write, to keep it in order.
    with tempfile.TemporaryDirectory(prefix="evalmatrix-") as folder, settings(db, {"threads": "1"}):
        rows = _rows(db, table, scope, transcripts)
        if total > _SORTED_BYTES and table not in _ORDER:  # DuckDB runs out of memory sorting long texts, even on disk
            files = []
            for number, part in enumerate(_parts(db, table, scope, size)):
                files.append(literal(str(Path(folder, str(number)))))
                db.execute(f"COPY ({_rows(db, table, part, transcripts)}) TO {files[-1]} ({parquet})")
            rows = f"FROM read_parquet([{', '.join(files)}], hive_partitioning = false)"
        if file_format == "csv":
            rows = _for_spreadsheets(db, rows)
        options = parquet if file_format == "parquet" else FORMATS[file_format]
        db.execute(f"COPY ({rows}) TO {literal(str(path.absolute()))} ({options})")


def _parts(db: duckdb.DuckDBPyConnection, table: str, scope: str, size: str) -> list[str]:
    """Conditions that divide the rows, in order, into parts small enough to sort in memory."""
    ranges = db.execute(
        f"""SELECT run_id, min(case_id), max(case_id) FROM (
                SELECT run_id, case_id, sum(sum({size})) OVER (ORDER BY run_id, case_id) // {_SORTED_BYTES} AS part
                FROM {table} WHERE {scope} GROUP BY run_id, case_id)
            GROUP BY run_id, part ORDER BY 1, 2"""
    ).fetchall()
    return ["run_id = {} AND case_id BETWEEN {} AND {}".format(*map(literal, found)) for found in ranges]


def _rows(db: duckdb.DuckDBPyConnection, table: str, scope: str, transcripts: bool) -> str:
    source = f"FROM {table} WHERE {scope}"
    types = _types(db, source)
    columns = [
        f"{_value(table, name, kind)} AS {_identifier(name)}"
        for name, kind in types.items()
        if transcripts or name not in TEXT_COLUMNS[table]
    ]
    if "traits" in types:
        for (trait,) in db.execute(f"SELECT DISTINCT unnest(json_keys(traits)) {source} ORDER BY 1").fetchall():
            columns.append(f"{_level(db, trait, source)} AS {_identifier(trait)}")
    if "scores" in types:
        for (name,) in db.execute(f"SELECT DISTINCT unnest(json_keys(scores)) {source} ORDER BY 1").fetchall():
            columns.append(f"(scores ->> {_pointer(name)})::DOUBLE AS {_identifier(name)}")
    return f"SELECT {', '.join(columns)} {source} ORDER BY {_ORDER.get(table, 'run_id, case_id, position')}"


def _value(table: str, name: str, kind: str) -> str:
    if table == "runs" and name in ("resolved", "details"):  # a file's folder says where its user keeps things
        file_name = rf"json_object('source', regexp_extract({name} ->> 'source', '[^/\\]*$'))"
        return f"if(({name} ->> 'source') IS NULL, {name}, json_merge_patch({name}, {file_name}))"
    return f"{name} AT TIME ZONE 'UTC'" if kind == "TIMESTAMP" else _identifier(name)


def _pointer(key: str) -> str:
    return literal("/" + key.replace("~", "~0").replace("/", "~1"))


def _level(db: duckdb.DuckDBPyConnection, trait: str, source: str) -> str:
    """A number, a category's text, or whether a habit is on: it is stored only where it is."""
    pointer = _pointer(trait)
    kinds = {kind for (kind,) in db.execute(f"SELECT DISTINCT json_type(traits, {pointer}) {source}").fetchall()}
    level = f"(traits ->> {pointer})"
    if "VARCHAR" in kinds:
        return level
    return f"({level} IS NOT NULL)" if "BOOLEAN" in kinds else f"{level}::DOUBLE"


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


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
