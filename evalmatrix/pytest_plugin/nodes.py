"""An experiment as pytest's collectors and tests."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest
from filelock import FileLock

from evalmatrix.errors import EvalmatrixError
from evalmatrix.files.experiment import load_experiment
from evalmatrix.render.console import printable
from evalmatrix.secrets import scrub
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.matrix import Cell, cells_of

_RUNS = pytest.StashKey[dict[str, dict[tuple[str, ...], tuple[str, str]]]]()
_CUT_SHORT = "The experiment's run was cut short in another test. What had finished is in the store."


class ExperimentTests(pytest.Collector):
    """Runs the selected cells together when the first of them is set up. The others look their outcome up."""

    def __init__(self, *, experiment: ExperimentSpec | None = None, **keys: Any) -> None:
        super().__init__(**keys)
        self._given = experiment
        self.key = f"{self.path} {self.nodeid}"  # pytest can collect one experiment twice, for two arguments

    @cached_property
    def experiment(self) -> ExperimentSpec:
        return self._given or load_experiment(self.path)

    def collect(self) -> Iterator["CellTest"]:
        try:
            cells = cells_of(self.experiment)
        except EvalmatrixError as error:
            raise self.CollectError(_told(error)) from None
        for cell in cells:
            agent = f"{cell.agent}-" if self.experiment.agents else ""
            yield CellTest.from_parent(self, name=f"{cell.scenario.name}[{agent}{cell.persona.name}]", cell=cell)

    def outcome_of(self, cell: tuple[str, str, str]) -> tuple[str, str]:
        runs = self.config.stash.setdefault(_RUNS, {})
        if self.key not in runs:
            runs[self.key] = {}  # so that a run that a timeout or a bug cuts short is not paid for again
            worker = getattr(self.config, "workerinput", None)
            rows = self._run_for_all_workers(worker["testrunuid"]) if worker else self._run()
            runs[self.key] = {tuple(key): (outcome, message) for *key, outcome, message in rows}
        return runs[self.key].get(cell, ("error", _CUT_SHORT))

    def _run_for_all_workers(self, session_id: str) -> list[tuple[str, ...]]:
        """Every xdist worker sees every test. The first to need an outcome runs them all, and the others wait."""
        basetemp = self.config.getoption("basetemp")
        name = hashlib.sha256(f"{session_id} {self.key}".encode()).hexdigest()
        shared = Path(Path(basetemp).parent if basetemp else tempfile.gettempdir(), f"evalmatrix-{name}.json")
        with FileLock(shared.with_suffix(".lock")):
            if not shared.exists():
                shared.write_text("[]")  # what the others find if this worker dies
                shared.write_text(json.dumps(self._run()))
            return list(map(tuple, json.loads(shared.read_text())))

    def _selected(self) -> list[tuple[str, str, str]]:
        own = [item for item in self.session.items if isinstance(item, CellTest) and item.parent.key == self.key]
        return list(dict.fromkeys(item.cell for item in own if not item.is_skipped))

    def _run(self) -> list[tuple[str, ...]]:
        from evalmatrix.api import run
        from evalmatrix.pytest_plugin.outcomes import outcomes_of

        store = self.config.invocation_params.dir / self.config.getoption("evalmatrix_store")
        try:
            results = run(self.experiment, store=store, cells=self._selected())
        except EvalmatrixError as error:
            return [(*cell, "error", _told(error)) for cell in self._selected()]
        return list(outcomes_of(results, transcripts=not self.config.getoption("evalmatrix_no_transcripts")))


class ExperimentFile(ExperimentTests, pytest.File):
    pass


class CellTest(pytest.Function):
    """A `Function`, so that autouse fixtures can start the agent's server or set keys."""

    parent: ExperimentTests

    def __init__(self, *, cell: Cell, **keys: Any) -> None:
        super().__init__(callobj=lambda: None, **keys)
        self.cell = cell.key
        self.add_marker("evalmatrix")
        self.extra_keyword_matches.update(cell.scenario.tags)

    @property
    def is_skipped(self) -> bool:
        conditions = [mark.args or [mark.kwargs.get("condition", True)] for mark in self.iter_markers("skipif")]
        holds = any(condition and not isinstance(condition, str) for mark in conditions for condition in mark)
        return holds or self.get_closest_marker("skip") is not None

    def setup(self) -> None:
        """pytest calls a failure here an error, which is what a cell with no verdict is."""
        super().setup()
        if not self.config.getoption("setuponly", False):
            outcome, message = self.parent.outcome_of(self.cell)
            if outcome == "error":
                pytest.fail(message, pytrace=False)

    def runtest(self) -> None:
        outcome, message = self.parent.outcome_of(self.cell)
        if outcome == "tolerated":
            pytest.xfail(message)
        if outcome != "passed":
            pytest.fail(message, pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


def _told(error: EvalmatrixError) -> str:
    return printable(scrub(str(error)))
