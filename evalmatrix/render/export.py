"""A store's relations as CSV, Parquet or JSONL files."""

from pathlib import Path

import duckdb

from evalmatrix.errors import InputError, suggest
from evalmatrix.render.output import replacing
from evalmatrix.results.snapshot import ALL_RUNS
from evalmatrix.store.reader import find_run, querying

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
_MATRIX_ORDER = "run_id, agent, scenario, persona, variation, attempt"
_ORDER = {"conversations": _MATRIX_ORDER, "coverage": _MATRIX_ORDER, "runs": "started_at"}
# What a spreadsheet takes for the start of a formula, in ASCII and in full width.
_FORMULA = r"'^([\t\r\n]|[\s\pZ\pC]*[=+\-@＝＋－＠])'"


def export(
    store: Path,
    out: Path,
    *,
    run: str = "latest",
    table: str | None = None,
    file_format: str | None = None,
    transcripts: bool = True,
) -> list[Path]:
    """Writes one relation to a file, or, where `out` has no extension, a file for each relation to a folder."""
    file_format, paths = _plan(out, table, file_format)
    if store.resolve() in [path.resolve() for path in paths.values()]:
        raise InputError(f"{out} is the store itself: name another file")
    with querying(store) as db:
        db.execute("SET TimeZone = 'UTC'")
        scope = "true" if run == ALL_RUNS else f"run_id = {_literal(find_run(db, run))}"
        with replacing(list(paths.values())) as drafts:
            for name, draft in zip(paths, drafts, strict=True):
                rows = _rows(db, name, scope, transcripts)
                if file_format == "csv":
                    rows = _for_spreadsheets(db, rows)
                db.execute(f"COPY ({rows}) TO {_literal(str(draft.absolute()))} ({FORMATS[file_format]})")
    return list(paths.values())


def _plan(out: Path, table: str | None, file_format: str | None) -> tuple[str, dict[str, Path]]:
    is_folder = out.is_dir() or not out.suffix
    extension = "" if is_folder else out.suffix[1:].lower()
    file_format = (file_format or extension or "csv").lower()
    if file_format not in FORMATS:
        raise InputError(f"cannot export as {file_format!r}. Choose from: {', '.join(FORMATS)}.")
    if extension in (*FORMATS, "duckdb") and extension != file_format:
        raise InputError(f"{out} is not the name of a {file_format} file")
    if table is not None and table not in TEXT_COLUMNS:
        raise InputError(f"there is no table {table!r}. {suggest(table, TEXT_COLUMNS)}")
    if not is_folder:
        return file_format, {table or "conversations": out}
    return file_format, {name: out / f"{name}.{file_format}" for name in ([table] if table else TEXT_COLUMNS)}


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
