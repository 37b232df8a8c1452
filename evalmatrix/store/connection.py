"""Opening the DuckDB file, which one process can write or several can read, but never both."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import duckdb
from filelock import FileLock

from evalmatrix.errors import StoreError
from evalmatrix.store.schema import MIGRATIONS, migrate, version_of

# Within a process DuckDB refuses a reader beside a writer instead of waiting.
_one_at_a_time = threading.RLock()
_MOST_BYTES_TO_COMPACT = 128_000_000
# Windows translates the rest of its message into the user's language.
_SIGNS_OF_A_LOCK = ("set lock", "another process", "is already open in", "different configuration")


class StoreLockedError(StoreError):
    """Another program has the store open."""


def journal_folder(store: Path) -> Path:
    return store.with_name(store.name + ".journal")


def segments_of(store: Path) -> list[Path]:
    return sorted(journal_folder(store).glob("*.jsonl"))


def is_made(store: Path) -> bool:
    """An empty file, as `mktemp` leaves, is only a name for a store."""
    return store.exists() and (store.is_dir() or store.stat().st_size > 0)


def create(store: Path) -> None:
    """Makes a missing store, whole or not at all: half a header, left by a crash, could never be opened again."""
    if is_made(store):
        return
    target = store.resolve()
    draft = journal_folder(target) / "draft.duckdb"
    with _one_at_a_time, _explained(store):
        draft.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(draft.with_suffix(".lock")):
            if is_made(target):
                return
            for suffix in ("", ".wal"):
                Path(f"{draft}{suffix}").unlink(missing_ok=True)
            # Without this, DuckDB 1.x cannot open a file that a later version made.
            with offline(duckdb.connect(draft, config={"storage_compatibility_version": "v1.0.0"})) as db:
                migrate(db)
                db.checkpoint()  # closing would hide a full disk
            draft.replace(target)


@contextmanager
def writing(store: Path, patience: float) -> Iterator[duckdb.DuckDBPyConnection]:
    """The store at the current format, created if need be. Waits `patience` seconds for a lock."""
    create(store)
    with _one_at_a_time, _explained(store), _connect(store, patience, read_only=False) as db:
        prepare_to_write(db, store)
        yield db


def prepare_to_write(db: duckdb.DuckDBPyConnection, file: Path) -> None:
    # DuckDB joins small groups of rows as it closes, in memory and whatever their bytes.
    if file.stat().st_size > _MOST_BYTES_TO_COMPACT:
        db.execute("SET max_vacuum_tasks = 0")
    migrate(db)


@contextmanager
def reading(store: Path, patience: float) -> Iterator[duckdb.DuckDBPyConnection | None]:
    """The store, left unchanged, or None if it is missing, locked or of an older format."""
    with _one_at_a_time, _explained(store), ExitStack() as stack:
        db = None
        if is_made(store):
            with suppress(StoreLockedError):
                db = stack.enter_context(_connect(store, patience, read_only=True))
        yield db if db is not None and version_of(db) == len(MIGRATIONS) else None


def check_readable(store: Path) -> None:
    """Refuses, before a run is paid for, a file that is no store or whose format is too new."""
    if is_made(store):
        with (
            _one_at_a_time,
            _explained(store),
            suppress(StoreLockedError),
            _connect(store, patience=0, read_only=True) as db,
        ):
            version_of(db)


def _connect(store: Path, patience: float, *, read_only: bool) -> duckdb.DuckDBPyConnection:
    deadline = time.monotonic() + patience
    while True:
        try:
            return offline(_open(store, read_only))
        except (duckdb.IOException, duckdb.ConnectionException) as error:
            if not any(sign in str(error) for sign in _SIGNS_OF_A_LOCK):
                raise
            if time.monotonic() >= deadline:
                raise StoreLockedError(f"{store} is open in another program") from None
            time.sleep(0.05)


def _open(store: Path, read_only: bool) -> duckdb.DuckDBPyConnection:
    try:
        return duckdb.connect(store, read_only=read_only)
    except duckdb.ConnectionException:
        # This process, a notebook perhaps, has it open in the other mode. A reader can share that.
        return duckdb.connect(store)


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def offline(db: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyConnection:
    db.execute("SET autoinstall_known_extensions = false")
    # In Jupyter without ipywidgets the bar is off already, and setting it is an error.
    if db.execute("SELECT current_setting('enable_progress_bar')").fetchall()[0][0]:
        db.execute("SET enable_progress_bar = false")
    return db


@contextmanager
def _explained(store: Path) -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, OSError) as error:
        raise StoreError(f"cannot use the store {store}: {error}") from error
