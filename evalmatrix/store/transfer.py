"""Copying runs between stores."""

import tempfile
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import duckdb

from evalmatrix.store.connection import literal, writing
from evalmatrix.store.fold import add_new_rows
from evalmatrix.store.memory import in_little_memory, settings
from evalmatrix.store.reader import check_has_latest, querying
from evalmatrix.store.schema import TABLES

_PATIENCE = 10.0
_OWN_TO_A_RUN = ("run_log", "planned_cases")
# Rows flow through as they come, and a join never gathers the side that has the text.
_STREAMING = {"preserve_insertion_order": "false", "disabled_optimizers": "join_order,build_side_probe_side"}


def copy_runs(source: Path, target: Path, new_ids: Mapping[str, str]) -> None:
    """Adds the rows that the target lacks, journals included. A run given another id leaves its record and plan."""
    # Through files, so that one store is open at a time: the two may be the same, or in use.
    with tempfile.TemporaryDirectory(prefix="evalmatrix-") as folder:
        with querying(source) as db:
            check_has_latest(db)
            _name_runs(db, new_ids.items())
            with settings(db, _STREAMING):
                in_little_memory(db, partial(_write_files, db, folder))
        with writing(target, _PATIENCE) as db, settings(db, _STREAMING):
            in_little_memory(db, partial(_add_files, db, folder))


def _write_files(db: duckdb.DuckDBPyConnection, folder: str) -> None:
    for table in TABLES:
        same_id = "WHERE new_id = run_id" * (table.name in _OWN_TO_A_RUN)
        rows = f"SELECT t.* REPLACE (new_id AS run_id) FROM {table.name} t JOIN copied USING (run_id) {same_id}"
        path = literal(str(Path(folder, table.name)))
        db.execute(f"COPY ({rows}) TO {path} (FORMAT parquet, ROW_GROUP_SIZE_BYTES '16MB')")


def _add_files(db: duckdb.DuckDBPyConnection, folder: str) -> None:
    db.begin()
    for table in TABLES:
        add_new_rows(
            db, table, f"FROM read_parquet({literal(str(Path(folder, table.name)))}, hive_partitioning = false)"
        )
    db.commit()


def _name_runs(db: duckdb.DuckDBPyConnection, pairs: Iterable[tuple[str, str]]) -> None:
    db.execute("CREATE OR REPLACE TEMP TABLE copied (run_id VARCHAR, new_id VARCHAR)")
    db.executemany("INSERT INTO copied VALUES (?, ?)", list(pairs))
