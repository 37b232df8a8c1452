"""A run's own append-only record beside the store, so that a crash or a locked store loses nothing."""

import logging
import os
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Self

import orjson
from filelock import FileLock, Timeout

from evalmatrix.errors import StoreError
from evalmatrix.records import Annotation, Conversation, PlannedCase, Run, new_id, now
from evalmatrix.store.connection import StoreLockedError, create, journal_folder, writing
from evalmatrix.store.fold import fold_segment

log = logging.getLogger(__name__)
Record = Run | PlannedCase | Conversation | Annotation
_KINDS = {Run: "run", PlannedCase: "planned", Conversation: "conversation", Annotation: "annotation"}
_SEGMENT_BYTES = 8_000_000  # bounds the memory and the lock time of one fold
_LAST_FOLD_PATIENCE = 3.0


def segments_of(store: Path) -> list[Path]:
    return sorted(journal_folder(store).glob("*.jsonl"))


class Journal:
    """Appends records for one owner, usually a run id. A second process cannot write as the same owner."""

    def __init__(self, store: Path, owner: str) -> None:
        self._store, self._owner = store.resolve(), owner
        self._lock = _owner_lock(self._store, owner)
        self._current: FileIO | None = None
        self._full: deque[FileIO] = deque()
        self._wake = threading.Event()
        self._closing = False
        self._keeper = threading.Thread(target=self._keep, name="evalmatrix-journal", daemon=True)

    def __enter__(self) -> Self:
        try:
            journal_folder(self._store).mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except Timeout:
            raise StoreError(f"run {self._owner} is still going in another process") from None
        except OSError as error:
            raise StoreError(f"cannot write beside the store {self._store}: {error}") from error
        self._keeper.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._seal()
        self._closing = True
        self._wake.set()
        self._keeper.join()
        self._lock.release()
        fold_finished(self._store)

    def write(self, record: Record) -> None:
        """Once this returns, the record survives the death of the process."""
        self.write_all([record])

    def write_all(self, records: Iterable[Record]) -> None:
        pending = bytearray()
        for record in records:
            pending += orjson.dumps({_kind(record): record, "recorded_at": now()}) + b"\n"
            if len(pending) >= _SEGMENT_BYTES:
                self._append(pending)
        self._append(pending)

    def _append(self, data: bytearray) -> None:
        try:
            if self._current is None:
                name = f"{self._owner}.{now():%Y%m%d%H%M%S%f}-{new_id()}.jsonl"
                self._current = FileIO(journal_folder(self._store) / name, "x")
            while data:
                del data[: self._current.write(data)]
        except OSError as error:
            self._seal()  # a record appended to a torn line would be lost with it
            raise StoreError(f"cannot write the journal of {self._store}: {error.strerror}") from error
        if self._current.tell() >= _SEGMENT_BYTES:
            self._seal()
        self._wake.set()

    def _seal(self) -> None:
        if self._current is not None:
            full, self._current = self._current, None  # in this order, since the keeper closes what is full
            self._full.append(full)

    def _keep(self) -> None:
        """Syncs and folds off the event loop. Only this thread closes files, so it never syncs a closed one."""
        with suppress(StoreError):  # now, while the run waits on models, and not after it
            create(self._store)
        while self._full or not self._closing:
            if not self._full:
                self._wake.wait()
            self._wake.clear()
            if (current := self._current) is not None:
                with suppress(OSError):
                    os.fsync(current.fileno())
            while self._full:
                with suppress(OSError), self._full.popleft() as full:
                    os.fsync(full.fileno())
                if not self._closing:
                    with suppress(StoreError):  # the last fold tries again, and reports
                        _fold(self._store, Path(str(full.name)), patience=0)


def fold_finished(store: Path) -> None:
    """Moves into the store every segment whose writer has finished or died."""
    segments = segments_of(store)
    try:
        for owner in dict.fromkeys(segment.name.partition(".")[0] for segment in segments):
            with suppress(Timeout), _owner_lock(store, owner).acquire(blocking=False):
                for segment in segments:
                    if segment.name.startswith(owner + "."):
                        _fold(store, segment, _LAST_FOLD_PATIENCE)
    except StoreError as error:
        cause = "locked" if isinstance(error, StoreLockedError) else "not updated"
        log.warning(
            "The store is %s (%s). Nothing is lost: the results are in %s, where evalmatrix reads them, "
            "and the next run moves them into the store.",
            *(cause, error, journal_folder(store)),
        )


def _fold(store: Path, segment: Path, patience: float) -> None:
    with writing(store, patience) as db:
        whole = fold_segment(db, segment)
    if whole:
        segment.unlink(missing_ok=True)
    else:
        segment.rename(segment.with_suffix(".damaged"))


def _kind(record: Record) -> str:
    """By the nearest class: a conversation is also a planned case, and a loaded one is of a subclass."""
    return next(_KINDS[base] for base in type(record).__mro__ if base in _KINDS)


def _owner_lock(store: Path, owner: str) -> FileLock:
    return FileLock(journal_folder(store) / f"{owner}.lock", thread_local=False)
