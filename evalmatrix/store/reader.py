"""Reading a store together with the journals that have not reached it yet."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import duckdb

from evalmatrix.errors import InputError, StoreError
from evalmatrix.store.absent import noted_runs
from evalmatrix.store.connection import is_made, reading, segments_of
from evalmatrix.store.fold import SEGMENT_BYTES, fold_segments, in_batches, size_of
from evalmatrix.store.journal import fold_if_free
from evalmatrix.store.private_copy import is_copied, private_copy
from evalmatrix.store.schema import TABLES, VIEWS

DEFAULT_STORE = Path("results.duckdb")
_PATIENCE = 2.0
_MOST_OVERLAID = 3 * SEGMENT_BYTES  # a longer journal is read once, into a copy, and not for each query


def exists(store: Path) -> bool:
    return store.exists() or bool(segments_of(store.resolve()))


@contextmanager
def querying(store: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """A connection whose relations include runs in progress. It blocks writers, so close it soon."""
    if not exists(store):
        raise InputError(f"there is no store at {store}. Run an experiment first, or name the store with --store.")
    store = store.resolve()
    fold_if_free(store)
    while True:
        was_made = is_made(store)
        with reading(store, 0 if is_copied(store) else _PATIENCE) as db, ExitStack() as stack:
            segments = segments_of(store)
            if db is None or sum(map(size_of, segments)) > _MOST_OVERLAID:
                db = stack.enter_context(private_copy(store))
            elif segments:
                _overlay(db, segments)
            # With no file to lock, a first fold may have moved rows out of the journal unseen.
            if was_made or not is_made(store):
                _look_for_absent_run(db, store)
                yield db
                return


def check_has_latest(db: duckdb.DuckDBPyConnection) -> None:
    """Refuses to let an older run stand for one that the store is known to lack."""
    if run_id := db.execute("SELECT getvariable('absent_run')").fetchall()[0][0]:
        raise StoreError(
            f"the store lacks its latest run, {run_id}: it was locked then, so that run is in the .journal folder "
            "beside it, which is not here. Copy that folder too, or name an earlier run by its id."
        )


def _look_for_absent_run(db: duckdb.DuckDBPyConnection, store: Path) -> None:
    for run_id, started in noted_runs(store).items():
        query = "FROM run_log WHERE run_id = ? OR started_at > ? LIMIT 1"
        if not db.execute(query, [run_id, started]).fetchall():
            db.execute("SET VARIABLE absent_run = ?", [run_id])


def latest_first(db: duckdb.DuckDBPyConnection) -> dict[str, str]:
    """Each run's id, with its kind. A merged run is as recent as its last shard, and comes before it."""
    query = """SELECT run_id, kind FROM (
                   SELECT run_id, kind, max(started_at) AS started, max((details->>'last_started')::TIMESTAMP) AS merged
                   FROM run_log GROUP BY ALL)
               ORDER BY coalesce(merged, started) DESC, merged NULLS LAST"""
    return dict(db.execute(query).fetchall())


def find_run(db: duckdb.DuckDBPyConnection, run: str) -> str:
    """The id that `latest`, a run id or a unique prefix of one stands for."""
    if run == "latest":
        check_has_latest(db)
    ids = list(latest_first(db))
    if not ids:
        raise InputError("the store has no runs")
    if found := ids[0] if run == "latest" else _only_match(run, ids, "run"):
        return found
    raise InputError(f"no run starts with {run!r}. `evalmatrix runs` lists them, and --store names another store.")


def past_replays(store: Path, run: str, *also: str) -> str:
    """For `latest`, the last run that is not a replay: that holds one cell, and is neither baseline nor source.

    Runs of the kinds in `also` are passed over too.
    """
    if run != "latest":
        return run
    with querying(store) as db:
        check_has_latest(db)
        return next((run_id for run_id, kind in latest_first(db).items() if kind not in ("replay", *also)), run)


def names_a_run(store: Path, text: str) -> bool:
    """Whether this can only mean a run: no case id starts with it."""
    query = """SELECT EXISTS (FROM run_log WHERE starts_with(run_id, $1))
               AND NOT EXISTS (FROM planned_cases WHERE starts_with(case_id, $1))"""
    with querying(store) as db:
        return text == "latest" or bool(db.execute(query, [text]).fetchall()[0][0])


def pick_case(store: Path, run_id: str, prefix: str, ids: list[str]) -> str:
    """One of a run's conversations. If it has no such case, the error says where to find it."""
    if matching := _only_match(prefix, ids, "case"):
        return matching
    with querying(store) as db:
        rows = db.execute("SELECT run_id FROM conversations WHERE starts_with(case_id, ?)", [prefix]).fetchall()
        holders = {row[0] for row in rows}
        other = next((candidate for candidate in latest_first(db) if candidate in holders), None)
    where = f"Another run has one: --run {other}" if other else "No other run in the store has one"
    raise InputError(f"run {run_id} has no conversation whose case id starts with {prefix!r}. {where}.")


def _only_match(prefix: str, ids: list[str], what: str) -> str | None:
    matching = [prefix] if prefix in ids else [candidate for candidate in ids if candidate.startswith(prefix)]
    if len(matching) > 1:
        raise InputError(f"{len(matching)} {what}s start with {prefix!r}: {', '.join(matching[:5])}")
    return matching[0] if matching else None


def _overlay(db: duckdb.DuckDBPyConnection, segments: list[Path]) -> None:
    """Shadows each relation with a temporary view that adds the journal's rows."""
    catalog = db.execute("SELECT current_database()").fetchall()[0][0].replace('"', '""')
    for table in TABLES:
        stored = f'"{catalog}".main.{table.name}'
        db.execute(f"CREATE TEMP TABLE pending_{table.name} AS FROM {stored} LIMIT 0")
        db.execute(f"CREATE TEMP VIEW {table.name} AS FROM {stored} UNION ALL FROM pending_{table.name}")
    for name, query in VIEWS.items():
        db.execute(f"CREATE TEMP VIEW {name} AS {query}")
    for batch in in_batches(segments):
        fold_segments(db, batch, into="pending_")
