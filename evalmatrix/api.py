"""`run`, `arun` and `load`."""

import importlib
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

from evalmatrix.engine.launch import Launch
from evalmatrix.engine.options import RunOptions
from evalmatrix.errors import InputError
from evalmatrix.files.experiment import load_experiment
from evalmatrix.files.locations import Locations
from evalmatrix.files.mistakes import validated
from evalmatrix.records import Run
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.store.reader import DEFAULT_STORE
from evalmatrix.usercode.loop import run_blocking

if TYPE_CHECKING:
    from evalmatrix.engine.estimate import Estimate
    from evalmatrix.engine.merge import Merged
    from evalmatrix.results.results import Results

log = logging.getLogger(__name__)


class Work(Protocol):
    """Anything that records a run."""

    store: Path
    run: Run

    async def execute(self) -> None: ...


Source = ExperimentSpec | Path | str


@overload
def run(experiment: Source, *, dry_run: Literal[True], store: Path | str = ..., **options: Any) -> "Estimate": ...
@overload
def run(experiment: Source, *, dry_run: Literal[False] = ..., store: Path | str = ..., **options: Any) -> "Results": ...
def run(experiment: Source, *, store: Path | str = DEFAULT_STORE, **options: Any) -> "Results | Estimate":
    """Runs the matrix and returns its results. The options are those of `evalmatrix run`, with underscores.

    Those that replace a key of the file, such as `sweep` or `agent`, go to `load_experiment` instead.
    After an error or Ctrl-C, what had finished is in the store, and `resume=True` goes on from there.
    With `dry_run=True` it returns an estimate, and calls nothing.
    """
    launch = _prepare(experiment, store, options)
    if launch.options.dry_run:
        return launch.estimate()
    execute(launch)
    return results_of(launch)


async def arun(experiment: Source, *, store: Path | str = DEFAULT_STORE, **options: Any) -> "Results":
    """`run` on the caller's event loop, for agents whose clients are bound to it."""
    launch = _prepare(experiment, store, options)
    if launch.options.dry_run:
        raise InputError("a dry run waits for nothing: call `run(..., dry_run=True)`")
    await launch.execute()
    return results_of(launch)


def load(store: Path | str = DEFAULT_STORE, run: str = "latest") -> "Results":
    """A stored run, finished or not, by its id or a unique prefix of it; or `"latest"`; or `"all"`."""
    from evalmatrix.results.results import Results

    return Results(Path(store), run)


def merge(sources: Iterable[Path | str], *, store: Path | str = DEFAULT_STORE) -> "list[Merged]":
    """Joins stores into `store`, and tells which runs it made. The shards of one experiment become one run."""
    from evalmatrix.engine.merge import merge_stores

    return merge_stores([Path(sources)] if isinstance(sources, str | Path) else list(map(Path, sources)), Path(store))


def execute(launch: Work) -> None:
    # The run mostly waits on the network, so pandas loads beside it and not after it.
    run_blocking(launch.execute(), meanwhile=lambda: importlib.import_module("evalmatrix.results.results"))


def run_options(options: dict[str, Any]) -> RunOptions:
    return validated(RunOptions.model_validate, options, Locations())


def _prepare(experiment: Source, store: Path | str, options: dict[str, Any]) -> Launch:
    if keys := options.keys() & ExperimentSpec.model_fields.keys():
        key = min(keys)
        raise InputError(f"`{key}` is a key of the experiment: run `load_experiment(path, {{{key!r}: ...}})`")
    loaded = experiment if isinstance(experiment, ExperimentSpec) else load_experiment(experiment)
    return Launch(loaded, Path(store), run_options(options))


def results_of(launch: Work) -> "Results":
    results = load(launch.store, launch.run.run_id)
    if still_open := int((results.coverage["state"] != "complete").sum()):
        log.warning(
            "coverage: INCOMPLETE. %d of %d cases have no verdict: see `results.coverage`.",
            *(still_open, len(results.coverage)),
        )
    return results
