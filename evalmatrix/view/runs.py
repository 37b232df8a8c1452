"""A store's runs, kept in memory for as long as they stay as they are."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from evalmatrix.render.files import report_of
from evalmatrix.render.report import Report
from evalmatrix.render.results import Results
from evalmatrix.store.connection import segments_of
from evalmatrix.store.fold import size_of
from evalmatrix.store.history import ROWS_BY_RUN
from evalmatrix.store.private_copy import stamp_of
from evalmatrix.store.reader import find_run, querying

_MOST_KEPT = 3  # the two that are compared, and one more


@dataclass
class LoadedRun:
    results: Results
    version: int

    @cached_property
    def report(self) -> Report:
        return report_of(self.results)


class Runs:
    """The store is opened only for the length of a query, and not at all while its files have not changed."""

    def __init__(self, store: Path) -> None:
        self.store = store.resolve()
        self._stamp: object = None
        self._versions: dict[str, int] = {}
        self._load = lru_cache(_MOST_KEPT)(lambda run_id, version: LoadedRun(Results(self.store, run_id), version))

    def version(self, run_id: str | None = None) -> int:
        """A number that grows whenever the run, or else any run, has changed."""
        stamp = stamp_of(self.store), [(segment, size_of(segment)) for segment in segments_of(self.store)]
        if stamp != self._stamp:
            with querying(self.store) as db:
                self._stamp, self._versions = stamp, dict(db.execute(ROWS_BY_RUN).fetchall())
        return self._versions.get(run_id, 0) if run_id else sum(self._versions.values())

    def load(self, run: str) -> LoadedRun:
        """By its id, a prefix of it, or `latest`."""
        if not self.version(run) or not run:
            with querying(self.store) as db:
                run = find_run(db, run)
        return self._load(run, self.version(run))
