"""Turning journal lines into table rows."""

import json
import logging
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import duckdb

from evalmatrix.store.memory import in_little_memory
from evalmatrix.store.schema import TABLES, Table

log = logging.getLogger(__name__)
SEGMENT_BYTES = 8_000_000  # bounds the memory and the lock time of one fold
_INHERITED = ("run_id", "case_id", "execution_id")
_WHOLE = "coalesce(list_count(identity) = len(identity), false)"  # no part of the key is null


def size_of(segment: Path) -> int:
    try:
        return segment.stat().st_size
    except FileNotFoundError:  # it has just been folded
        return 0


def in_batches(segments: Iterable[Path]) -> Iterator[list[Path]]:
    """Small segments go together, since a fold takes a dozen statements however few lines it has."""
    batch, size = [], 0
    for segment in segments:
        batch.append(segment)
        if (size := size + size_of(segment)) >= SEGMENT_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def fold_segments(db: duckdb.DuckDBPyConnection, segments: list[Path], into: str = "") -> list[Path]:
    """Adds the segments' new rows to the tables named `into` + name, and returns those with a damaged line."""
    damaged = in_little_memory(db, partial(_fold_texts, db, [_text_of(segment) for segment in segments], into))
    for number, lines in damaged.items():
        log.warning("%s has %d damaged lines. They are skipped, and the file is kept.", segments[number], lines)
    return [segments[number] for number in damaged]


def _text_of(segment: Path) -> str:
    try:
        return segment.read_bytes().decode(errors="backslashreplace")  # an escape that JSON refuses
    except FileNotFoundError:  # it has just been folded
        return ""


def _fold_texts(db: duckdb.DuckDBPyConnection, texts: list[str], into: str) -> dict[int, int]:
    damaged = _read_lines(db, texts)
    db.begin()
    for table in TABLES:
        if any(_start(table) in text for text in texts):
            add_new_rows(db, table, _rows(db, table), into)
    db.commit()
    return damaged


def add_new_rows(db: duckdb.DuckDBPyConnection, table: Table, query: str, into: str = "") -> None:
    """Inserts those rows of the query that the table does not have yet."""
    db.execute(
        f"INSERT INTO {into}{table.name} BY NAME SELECT * FROM ({query}) ANTI JOIN {table.name} USING ({table.key})"
    )


def _read_lines(db: duckdb.DuckDBPyConnection, texts: list[str]) -> dict[int, int]:
    """Fills `journal_lines` with each whole record once, and counts the damaged lines of each text that has any."""
    kinds = " ".join(f"WHEN starts_with(line, '{_start(t)}') THEN {_identity(t)}" for t in TABLES if not t.part)
    db.execute(
        f"""CREATE OR REPLACE TEMP TABLE journal_lines AS
            SELECT number, line, CASE WHEN NOT json_valid(line) THEN NULL {kinds} END AS identity
            FROM (SELECT number, unnest(string_split(text, chr(10))) AS line
                  FROM (VALUES {", ".join(f"({number}, ?)" for number in range(len(texts)))}) texts(number, text))""",
        texts,
    )
    # Whatever follows the last newline may still be being written, or was cut off by a crash.
    damaged = db.execute(
        f"""SELECT number, count(*) FROM journal_lines WHERE NOT {_WHOLE} AND trim(line, ' ' || chr(13)) <> ''
            AND rowid NOT IN (SELECT max(rowid) FROM journal_lines GROUP BY number) GROUP BY number"""
    ).fetchall()
    db.execute(
        f"""DELETE FROM journal_lines
            WHERE rowid NOT IN (SELECT min(rowid) FROM journal_lines WHERE {_WHOLE} GROUP BY identity)"""
    )
    return dict(damaged)


def _identity(table: Table) -> str:
    """SQL for the kind and key of the line's record."""
    paths = [name if name == "recorded_at" else f"{table.record}.{name}" for name in table.key.split(", ")]
    return f"list_append(json_extract_string(line, {[f'$.{path}' for path in paths]}), '{table.record}')"


def _start(table: Table) -> str:
    return f'{{"{table.record}":'


def _rows(db: duckdb.DuckDBPyConnection, table: Table) -> str:
    relation = db.sql(f"SELECT * FROM {table.name}")
    types = {name: str(kind) for name, kind in zip(relation.columns, relation.types, strict=True)}
    lines = f"journal_lines WHERE starts_with(line, '{_start(table)}')"
    if table.part is None:
        stamp = ", r.recorded_at" if types.pop("recorded_at", None) else ""
        shape = json.dumps({table.record: types, "recorded_at": "TIMESTAMP"})
        return f"SELECT unnest(r.{table.record}){stamp} FROM (SELECT from_json(line, '{shape}') AS r FROM {lines})"
    own = {name: kind for name, kind in types.items() if name not in (*_INHERITED, "position")}
    shape = json.dumps({table.record: dict.fromkeys(_INHERITED, "VARCHAR") | {table.part: [own]}})
    return f"""
        SELECT run_id, case_id, execution_id, position, unnest(item) FROM (
            SELECT r.run_id, r.case_id, r.execution_id, unnest(r.{table.part}) AS item,
                   unnest(range(len(r.{table.part}))) AS position
            FROM (SELECT from_json(line, '{shape}').{table.record} AS r FROM {lines}))"""
