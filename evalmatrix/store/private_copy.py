"""A copy to read in place of a store that is locked or older, kept for as long as the store stays as it is."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb

from evalmatrix.store.connection import StoreLockedError, is_made, offline, prepare_to_write, segments_of
from evalmatrix.store.fold import fold_segments, in_batches, size_of

_MOST_KEPT = 2  # a run's store and its baseline's


class _Copy:
    def __init__(self, store: Path) -> None:
        self.stamp = stamp_of(store)
        self.folded: dict[Path, int] = {}  # the size that each segment had
        self._folder = tempfile.TemporaryDirectory(prefix="evalmatrix-")  # deleted with this object, or at exit
        self.path = Path(self._folder.name, "copy.duckdb")
        for suffix in ("", ".wal"):
            if is_made(source := Path(f"{store}{suffix}")):
                try:
                    shutil.copyfile(source, f"{self.path}{suffix}")
                except PermissionError:  # on Windows
                    raise StoreLockedError(
                        f"{store} is open in another program, and cannot be read until that closes it. Nothing is lost."
                    ) from None


_copies: dict[Path, _Copy] = {}


def is_copied(store: Path) -> bool:
    return (copy := _copies.get(store)) is not None and copy.stamp == stamp_of(store)


@contextmanager
def private_copy(store: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """At the current format, with the journal's rows in it."""
    while True:
        segments = {segment: size_of(segment) for segment in segments_of(store)}
        copy = _copies.pop(store, None)
        if copy is None or copy.stamp != stamp_of(store) or not copy.folded.keys() <= segments.keys():
            copy = _Copy(store)
        with offline(duckdb.connect(copy.path)) as db:
            prepare_to_write(db, copy.path)
            for batch in in_batches(
                [segment for segment, size in segments.items() if copy.folded.get(segment) != size]
            ):
                fold_segments(db, batch)
            if not all(segment.exists() for segment in segments):  # folded into the store after it was copied
                continue
            copy.folded, _copies[store] = segments, copy
            for oldest in list(_copies)[:-_MOST_KEPT]:
                del _copies[oldest]
            yield db
            return


def stamp_of(store: Path) -> list[tuple[int, ...]]:
    found = []
    for path in (store, Path(f"{store}.wal")):
        with suppress(FileNotFoundError):
            found.append(path.stat())
    return [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in found]
