"""One run, or all of a store's runs, as DataFrames."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from evalmatrix.errors import InputError
from evalmatrix.records import Conversation, Run
from evalmatrix.results.frames import read_frame, rows_of
from evalmatrix.store.reader import find_run, pick_case, querying
from evalmatrix.store.rebuild import read_executions, read_runs
from evalmatrix.store.schema import LIST_COLUMNS

ALL_RUNS = "all"
_BATCH = 5_000
_META = """
    SELECT criterion_id AS id, * EXCLUDE (run_id, case_id, position, criterion_id),
           CASE status WHEN 'met' THEN true WHEN 'broken' THEN false END AS passed
    FROM criteria ORDER BY position"""


class Snapshot:
    """The results that existed when it was made. Large frames are read on first use; no lock is kept."""

    def __init__(self, store: Path, run: str = "latest") -> None:
        self.store = store.absolute()
        with querying(store) as db:
            self._run_id = None if run == ALL_RUNS else find_run(db, run)
            self._runs = read_runs(db, self._run_id)
            scope = "WHERE run_id = coalesce(?, run_id)"
            order = "ORDER BY run_id, agent, scenario, persona, variation, attempt"
            self.runs = read_frame(db, f"FROM runs {scope} ORDER BY started_at", self._run_id)
            self.coverage = read_frame(db, f"FROM coverage {scope} {order}", self._run_id)
            self.superseded = read_frame(db, f"FROM superseded {scope} {order}", self._run_id)
            # `conversations` without `criteria_meta`, which is slow to build and which no statistic needs.
            self.outcomes = read_frame(db, f"FROM conversations {scope} {order}", self._run_id)

    @property
    def run(self) -> Run:
        if len(self._runs) != 1:
            raise InputError(f"these results hold {len(self._runs)} runs: load one of them")
        return self._runs[0]

    @property
    def run_id(self) -> str:
        return self.run.run_id

    @cached_property
    def trait_names(self) -> list[str]:
        return list(self.coverage.columns[list(self.coverage.columns).index("state") + 1 :])

    @cached_property
    def conversations(self) -> pd.DataFrame:
        """One row for each case with a result, with a column for each trait."""
        found = self.query(_META)
        owners = found.pop("execution_id").tolist()
        # Exact checks give many identical entries, so each is built once.
        codes = found.groupby(list(found.columns), dropna=False, sort=False).ngroup()
        entries = rows_of(found[~codes.duplicated()])
        meta: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        for execution_id, code in zip(owners, codes.tolist(), strict=True):
            meta[execution_id].append(entries[code])
        lists = [meta[execution_id] for execution_id in self.outcomes["execution_id"].tolist()]
        return self.outcomes.assign(criteria_meta=pd.Series(lists, dtype=object))

    @cached_property
    def criteria(self) -> pd.DataFrame:
        return self.query("FROM criteria ORDER BY run_id, case_id, position")

    @cached_property
    def messages(self) -> pd.DataFrame:
        return self.query("FROM messages ORDER BY run_id, case_id, position")

    @cached_property
    def audits(self) -> pd.DataFrame:
        return self.query("FROM audits ORDER BY run_id, case_id, position")

    @cached_property
    def calls(self) -> pd.DataFrame:
        """Every model call, those of superseded executions included: they were paid for too."""
        return self.query("FROM calls ORDER BY run_id, case_id, position")

    @cached_property
    def annotations(self) -> pd.DataFrame:
        """What was added afterwards: labels, and reviews of the simulated user."""
        return self.query("FROM annotations ORDER BY recorded_at")

    def query(self, select: str, *values: object) -> pd.DataFrame:
        """Runs a SELECT, without a WITH clause of its own, in which the relations hold only these results."""
        keys = ["run_id", "execution_id"]
        scoped = {
            "conversations": f"(SELECT * {LIST_COLUMNS} FROM executions) SEMI JOIN held",
            "criteria": "execution_criteria SEMI JOIN held",
            "messages": "execution_messages SEMI JOIN held",
            "audits": "execution_audits SEMI JOIN held",
            "annotations": "stored_annotations SEMI JOIN held",
            "calls": "stored_calls SEMI JOIN (FROM held UNION ALL FROM dropped)",
        }
        views = ", ".join(f"{name} AS (FROM {source} USING (run_id, execution_id))" for name, source in scoped.items())
        stored = "stored_calls AS (FROM calls), stored_annotations AS (FROM annotations)"
        with querying(self.store) as db:
            db.register("held", self.outcomes[keys].astype(object))
            db.register("dropped", self.superseded[keys].astype(object))
            return read_frame(db, f"WITH {stored}, {views} {select}", *values)

    def conversation(self, case: str) -> Conversation:
        """The whole record of one case, by its id or a unique prefix of it."""
        ids = self.outcomes.loc[self.outcomes["run_id"] == self.run_id, "case_id"].tolist()
        return next(self.records([pick_case(self.store, self.run_id, case, ids)]))

    def records(self, case_ids: Iterable[str] | None = None) -> Iterator[Conversation]:
        """Whole conversations, a batch at a time so that a large run needs little memory."""
        rows = self.outcomes if case_ids is None else self.outcomes[self.outcomes["case_id"].isin(list(case_ids))]
        for run_id, group in rows.groupby("run_id"):
            ids = group["execution_id"].tolist()
            for start in range(0, len(ids), _BATCH):
                with querying(self.store) as db:
                    batch = read_executions(db, str(run_id), ids[start : start + _BATCH])
                yield from batch
