"""A note at the end of a locked store's file, so that a copy of the file alone shows which run it lacks.

DuckDB reads only the whole blocks that its header lists, and writes over the note when the file next grows.
Appending never touches a byte that is there, whatever the program that holds the lock is doing.
"""

import os
import re
import sys
from contextlib import suppress
from datetime import datetime
from io import FileIO
from pathlib import Path

from evalmatrix.records import Run

_NOTE = re.compile(rb"\nevalmatrix: run (\w+), started (\d{4}-\d\d-\d\dT[\d:.]+), is in the journal")
_PAGE = 4096  # the size of a file with no note is a multiple of this
# On POSIX, closing a file drops every lock that the process has on it: a notebook's connection would lose its own.
_kept_open: dict[tuple[int, int, str], FileIO] = {}


def note_absent(store: Path, run: Run) -> None:
    note = f"\nevalmatrix: run {run.run_id}, started {run.started_at:%Y-%m-%dT%H:%M:%S.%f}, is in the journal".encode()
    with suppress(OSError):  # Windows lets nobody else write to a file that DuckDB has open
        if size := store.stat().st_size:
            _opened(store, "a").write(note + b" " * ((size + len(note)) % _PAGE == 0))


def noted_runs(store: Path) -> dict[str, datetime]:
    """When each run started that once could not be put in the file. It may be there by now."""
    if not store.is_file() or (size := store.stat().st_size) % _PAGE == 0:
        return {}
    file = _opened(store, "r")
    file.seek(max(0, size - _PAGE))
    return {run.decode(): datetime.fromisoformat(start.decode()) for run, start in _NOTE.findall(file.read(_PAGE))}


def _opened(store: Path, mode: str) -> FileIO:
    if sys.platform == "win32":
        return FileIO(store, mode)
    status = os.stat(store)
    if (key := (status.st_dev, status.st_ino, mode)) not in _kept_open:
        _kept_open[key] = FileIO(store, mode)
    return _kept_open[key]
