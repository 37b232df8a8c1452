"""One run, or all of a store's runs, as DataFrames."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import duckdb
import pandas as pd

from evalmatrix.errors import InputError
from evalmatrix.records import Conversation, Run
from evalmatrix.results.frames import read_frame, rows_of
from evalmatrix.results.summary import Summary
from evalmatrix.store import snapshot as sql
from evalmatrix.store.memory import in_little_memory
from evalmatrix.store.reader import find_run, pick_case, querying
from evalmatrix.store.rebuild import Shelf, read_runs

ALL_RUNS = "all"
_SHELVED_IN_MEMORY = 32_000_000  # bytes


class Snapshot:
    """The results that existed when it was made. Large frames are read on first use; no lock is kept."""

    def __init__(self, store: Path, run: str = "latest") -> None:
        self.store = store.absolute()
        with querying(store) as db:
            self._run_id = None if run == ALL_RUNS else find_run(db, run)
            self._runs = read_runs(db, self._run_id)
            self.runs = read_frame(db, sql.RUNS, self._run_id)
            self.coverage = read_frame(db, sql.COVERAGE, self._run_id)
            self.superseded = read_frame(db, sql.SUPERSEDED, self._run_id)
            # `conversations` without `criteria_meta`, which is slow to build and which no statistic needs.
            self.outcomes = read_frame(db, sql.CONVERSATIONS, self._run_id)

    @property
    def run(self) -> Run:
        if len(self._runs) != 1:
            raise InputError(f"these results hold {len(self._runs)} runs: load one of them")
        return self._runs[0]

    @property
    def run_id(self) -> str:
        return self.run.run_id

    @cached_property
    def summary(self) -> Summary:
        """The counts that the gate and every output use."""
        with self._connection() as db:

            def fetch(select: str, *values: object) -> list[tuple[Any, ...]]:
                return db.execute(sql.within_snapshot(select), values).fetchall()

            return in_little_memory(db, lambda: Summary(fetch, self._runs, len(self.superseded)))

    @cached_property
    def replaced(self) -> "list[Snapshot]":
        """The earlier runs of the shards that were run again."""
        return [Snapshot(self.store, run_id) for run_id in self.run.details.replaced]

    @cached_property
    def trait_names(self) -> list[str]:
        return list(self.coverage.columns[list(self.coverage.columns).index("state") + 1 :])

    @cached_property
    def conversations(self) -> pd.DataFrame:
        """One row for each case with a result, with a column for each trait."""
        found = self.query(sql.CRITERIA_META)
        owners = found.pop("execution_id").tolist()
        # Exact checks give many identical entries, so each is built once.
        codes = found.groupby(list(found.columns), dropna=False, sort=False).ngroup()
        entries = rows_of(found[~codes.duplicated()])
        meta: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        for execution_id, code in zip(owners, codes.tolist(), strict=True):
            meta[execution_id].append(entries[code])
        lists = [meta[execution_id] for execution_id in self.outcomes["execution_id"].tolist()]
        whole = self.outcomes.join(self.query(sql.OF_LOGS).set_index("execution_id"), on="execution_id")
        return whole.assign(criteria_meta=pd.Series(lists, dtype=object))

    @cached_property
    def fields_by_case(self) -> dict[str, dict[str, Any]]:
        """The other values that a log gave for each case, such as its channel."""
        found = self.query(sql.FIELDS)
        return {case: own for case, own in zip(found["case_id"], found["fields"], strict=True) if own}

    @cached_property
    def criteria(self) -> pd.DataFrame:
        return self.query(sql.CRITERIA)

    @cached_property
    def messages(self) -> pd.DataFrame:
        return self.query(sql.MESSAGES)

    @cached_property
    def audits(self) -> pd.DataFrame:
        return self.query(sql.AUDITS)

    @cached_property
    def calls(self) -> pd.DataFrame:
        """Every model call, those of superseded executions included: they were paid for too."""
        return self.query(sql.CALLS)

    @cached_property
    def annotations(self) -> pd.DataFrame:
        """What was added afterwards: labels, and reviews of the simulated user."""
        return self.query(sql.ANNOTATIONS)

    def query(self, select: str, *values: object) -> pd.DataFrame:
        """Runs a SELECT, without a WITH clause of its own, in which the relations hold only these results."""
        with self._connection() as db:
            return read_frame(db, sql.within_snapshot(select), *values)

    @contextmanager
    def _connection(self) -> Iterator[duckdb.DuckDBPyConnection]:
        with querying(self.store) as db:
            sql.register_snapshot(db, **self._keys)
            yield db

    @cached_property
    def _keys(self) -> dict[str, pd.DataFrame]:
        return {
            "cases": self.coverage[["run_id", "case_id"]].astype(object),
            "current": self.outcomes[["run_id", "execution_id"]].astype(object),
            "superseded": self.superseded[["run_id", "execution_id"]].astype(object),
        }

    def conversation(self, case: str) -> Conversation:
        """The whole record of one case, by its id or a unique prefix of it."""
        ids = self.outcomes.loc[self.outcomes["run_id"] == self.run_id, "case_id"].tolist()
        return next(self.records([pick_case(self.store, self.run_id, case, ids)]))

    def records(self, case_ids: Iterable[str] | None = None) -> Iterator[Conversation]:
        """Whole conversations, one at a time so that a large run needs little memory."""
        rows = self.outcomes if case_ids is None else self.outcomes[self.outcomes["case_id"].isin(list(case_ids))]
        for run_id, group in rows.groupby("run_id"):
            ids = group["execution_id"].tolist()
            with SpooledTemporaryFile(_SHELVED_IN_MEMORY) as file:
                with querying(self.store) as db:
                    shelf = Shelf(db, str(run_id), ids, file)
                yield from map(shelf.take, ids)
