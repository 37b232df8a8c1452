"""A run's own append-only record beside the store, so that a crash or a locked store loses nothing."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from evalmatrix import json_text
from evalmatrix.errors import StoreError
from evalmatrix.records import Annotation, Conversation, PlannedCase, Run, new_id, now
from evalmatrix.store.absent import note_absent
from evalmatrix.store.connection import StoreLockedError, create, journal_folder, reading, segments_of, writing
from evalmatrix.store.fold import SEGMENT_BYTES, fold_segments, in_batches

log = logging.getLogger(__name__)
Record = Run | PlannedCase | Conversation | Annotation
_KINDS = {Run: "run", PlannedCase: "planned", Conversation: "conversation", Annotation: "annotation"}
_LAST_FOLD_PATIENCE = 3.0
_SECONDS_BETWEEN_SYNCS = 0.02  # waking for every record of a fast run takes CPU from it
_SECONDS_BETWEEN_TRIES = 2.0  # of a store that was locked
_OWNER_PATIENCE = 0.5  # a reader takes an owner's lock for a moment, to see whether it has finished


class Journal:
    """Appends records for one owner, usually a run id. A second process cannot write as the same owner."""

    def __init__(self, store: Path, owner: str) -> None:
        self._store, self._owner = store.resolve(), owner
        self._lock = _owner_lock(self._store, owner)
        self._current: FileIO | None = None
        self._full: deque[FileIO] = deque()
        self._wake = threading.Event()
        self._closing = False
        self._run: Run | None = None
        self._noted = False
        self._keeper = threading.Thread(target=self._keep, name="evalmatrix-journal", daemon=True)

    def __enter__(self) -> Self:
        try:
            journal_folder(self._store).mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=_OWNER_PATIENCE)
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
        try:
            _fold(self._store, _finished(self._store), _LAST_FOLD_PATIENCE)
        except StoreError as error:
            self._note_absence()
            log.warning(
                "The store is %s (%s). Nothing is lost: the results are in %s, where evalmatrix reads them, "
                "and a later command moves them into the store. Until then, copy that folder along with the store.",
                *("locked" if isinstance(error, StoreLockedError) else "not updated", error),
                journal_folder(self._store),
            )

    def write(self, record: Record) -> None:
        """Once this returns, the record survives the death of the process."""
        self.write_all([record])

    def write_all(self, records: Iterable[Record]) -> None:
        pending, known = bytearray(), self._run
        for record in records:
            if isinstance(record, Run):
                self._run = record
            pending += json_text.dumps({_kind(record): record, "recorded_at": now()}) + b"\n"
            if len(pending) >= SEGMENT_BYTES:
                self._append(pending)
        self._append(pending)
        if self._run and not known:  # into the store at once, so that a copy of it never passes for an earlier run's
            self._seal()
            self._wake.set()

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
        if self._current.tell() >= SEGMENT_BYTES:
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
        unfolded: list[Path] = []
        next_try = 0.0
        while self._full or not self._closing:
            if not self._full:
                self._wake.wait(_SECONDS_BETWEEN_TRIES if unfolded else None)
            self._wake.clear()
            if (current := self._current) is not None:
                with suppress(OSError):
                    os.fsync(current.fileno())
                time.sleep(_SECONDS_BETWEEN_SYNCS)
            while self._full:
                with suppress(OSError), self._full.popleft() as full:
                    os.fsync(full.fileno())
                unfolded.append(Path(str(full.name)))
            if unfolded and not self._closing and time.monotonic() >= next_try:
                batch = next(in_batches(unfolded))
                try:
                    _fold(self._store, batch, patience=0)
                    del unfolded[: len(batch)]
                    self._wake.set()
                except StoreError:  # the last fold tries again, and reports
                    self._note_absence()
                    next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES

    def _note_absence(self) -> None:
        if self._run and not self._noted:
            self._noted = True
            note_absent(self._store, self._run)


def fold_if_free(store: Path) -> None:
    """For a reader: folds the finished journals, unless that takes a wait or changes the store's format."""
    with suppress(StoreError, OSError):
        if finished := _finished(store):
            with reading(store, patience=0) as db:
                is_current = db is not None
            if is_current:
                _fold(store, finished, patience=0)


def _finished(store: Path) -> list[Path]:
    """The segments whose writer has finished or died. If it starts again, it writes new ones."""
    by_owner: dict[str, list[Path]] = {}
    for segment in segments_of(store):
        by_owner.setdefault(segment.name.partition(".")[0], []).append(segment)
    finished = []
    for owner, segments in by_owner.items():
        with suppress(Timeout), _owner_lock(store, owner).acquire(blocking=False):
            finished += segments
    return finished


def _fold(store: Path, segments: list[Path], patience: float) -> None:
    for batch in in_batches(segments):
        with writing(store, patience) as db:
            damaged = fold_segments(db, batch)
        for segment in batch:
            # Windows keeps a file that a reader has open. Folding it again changes nothing.
            with suppress(FileNotFoundError, PermissionError):
                if segment in damaged:
                    segment.replace(segment.with_suffix(".damaged"))
                else:
                    segment.unlink()


def _kind(record: Record) -> str:
    """By the nearest class: a conversation is also a planned case, and a loaded one is of a subclass."""
    return next(_KINDS[base] for base in type(record).__mro__ if base in _KINDS)


def _owner_lock(store: Path, owner: str) -> FileLock:
    return FileLock(journal_folder(store) / f"{owner}.lock", thread_local=False)
