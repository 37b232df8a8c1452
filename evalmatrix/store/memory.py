"""Keeping DuckDB's memory small while it goes through transcripts. Left alone, it takes 80% of the machine's."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import duckdb

from evalmatrix.store.connection import literal

T = TypeVar("T")
_LIMITS = {"memory_limit": "400MB", "threads": "2"}  # each thread needs room of its own


def in_little_memory(db: duckdb.DuckDBPyConnection, work: Callable[[], T]) -> T:
    """Does the work within a limit, spilling to disk. If it cannot be done so, it is done again without the limit."""
    # DuckDB's own folder is beside the store, where it may not write, and where two readers would share it.
    with tempfile.TemporaryDirectory(prefix="evalmatrix-") as spill, settings(db, {"temp_directory": spill}):
        try:
            with settings(db, _LIMITS):
                try:
                    return work()
                except duckdb.Error:
                    with suppress(duckdb.TransactionException):  # if none is open
                        db.rollback()
                    raise
        except (duckdb.OutOfMemoryException, duckdb.TransactionException):  # the second is a commit that ran out
            return work()


@contextmanager
def settings(db: duckdb.DuckDBPyConnection, values: dict[str, str]) -> Iterator[None]:
    """They are put back afterwards, since a notebook's own connection to the store shares them."""
    before = db.execute("SELECT " + ", ".join(f"current_setting('{name}')::VARCHAR" for name in values)).fetchall()[0]
    _set(db, values)
    try:
        yield
    finally:
        _set(db, dict(zip(values, before, strict=True)))


def _set(db: duckdb.DuckDBPyConnection, values: dict[str, str]) -> None:
    for name, value in values.items():
        with suppress(duckdb.Error):  # such as a spill folder that is in use, or a limit below what is held already
            db.execute(f"SET {name} = {literal(value)}")
