"""The pytest plugin: one test for each cell of an experiment.

pytest loads this for every suite, so it must load under any pytest and pluggy, and it imports the library only once an
experiment is found.
"""

from __future__ import annotations

import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

_SUFFIXES = (".yaml", ".yml", ".toml", ".json")
_IS_SUPPORTED = hasattr(pytest, "version_tuple")  # which came with pytest 7
_TOO_OLD = "evalmatrix's experiments need pytest 7 or later"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("evalmatrix")
    group.addoption("--evalmatrix-store", default="results.duckdb", metavar="PATH", help="The DuckDB file of results.")
    group.addoption(
        "--evalmatrix-no-transcripts", action="store_true", help="Leave conversation text out of failure messages."
    )
    parser.addini("evalmatrix_experiments", "Glob patterns of the experiment files to collect.", type="args")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "evalmatrix: a cell of an evalmatrix experiment")
    if _IS_SUPPORTED:
        config.pluginmanager.register(_Files())
    elif config.getini("evalmatrix_experiments"):
        raise pytest.UsageError(_TOO_OLD)


class _Files:
    """Registered apart, since an older pytest refuses to start with a hook that takes `file_path`."""

    @pytest.hookimpl(hookwrapper=True)  # pluggy before 1.1 has no `wrapper`
    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> Generator[None, Any, None]:
        """Conversations cost money, so a file is collected only if it is listed, or named and no other plugin's."""
        outcome = yield
        if file_path.suffix in _SUFFIXES and not outcome.excinfo:
            collected = outcome.get_result()
            listed = any(map(file_path.match, parent.config.getini("evalmatrix_experiments")))
            if listed or (not collected and parent.session.isinitpath(file_path)):
                from evalmatrix.pytest_plugin.nodes import ExperimentFile

                outcome.force_result([*collected, ExperimentFile.from_parent(parent, path=file_path)])


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> pytest.Collector | None:
    """Collects `test_name = evalmatrix.Experiment(...)`."""
    module = sys.modules.get("evalmatrix.spec.experiment")
    if module and issubclass(type(obj), module.ExperimentSpec) and collector.funcnamefilter(name):
        if not _IS_SUPPORTED:
            raise pytest.UsageError(_TOO_OLD)
        from evalmatrix.pytest_plugin.nodes import ExperimentTests

        return ExperimentTests.from_parent(collector, name=name, experiment=obj)
    return None
