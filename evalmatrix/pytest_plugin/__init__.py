"""The pytest plugin: one test for each cell of an experiment.

pytest loads this for every suite, so the library is imported only once an experiment is found.
"""

import sys
from collections.abc import Generator
from pathlib import Path

import pytest

_SUFFIXES = (".yaml", ".yml", ".toml", ".json")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("evalmatrix")
    group.addoption("--evalmatrix-store", default="results.duckdb", metavar="PATH", help="The DuckDB file of results.")
    group.addoption(
        "--evalmatrix-no-transcripts", action="store_true", help="Leave conversation text out of failure messages."
    )
    parser.addini("evalmatrix_experiments", "Glob patterns of the experiment files to collect.", type="args")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "evalmatrix: a cell of an evalmatrix experiment")


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(
    file_path: Path, parent: pytest.Collector
) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
    """Conversations cost money, so a file is collected only if it is listed, or named and no other plugin's."""
    collected = yield
    if file_path.suffix in _SUFFIXES:
        listed = any(map(file_path.match, parent.config.getini("evalmatrix_experiments")))
        if listed or (not collected and parent.session.isinitpath(file_path)):
            from evalmatrix.pytest_plugin.nodes import ExperimentFile

            return [*collected, ExperimentFile.from_parent(parent, path=file_path)]
    return collected


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> pytest.Collector | None:
    """Collects `test_name = evalmatrix.Experiment(...)`."""
    module = sys.modules.get("evalmatrix.spec.experiment")
    if module and issubclass(type(obj), module.ExperimentSpec) and collector.funcnamefilter(name):
        from evalmatrix.pytest_plugin.nodes import ExperimentTests

        return ExperimentTests.from_parent(collector, name=name, experiment=obj)
    return None
