"""`run`, `arun`, `audit`, `load` and `merge`: the engine, put together with what it needs from the layers above it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from evalmatrix.assist.variations import Variations
from evalmatrix.engine.drive import Outcomes, Watcher, drive, drive_and_load, load_finished
from evalmatrix.engine.estimate import Estimate, estimate
from evalmatrix.engine.live import LiveSource
from evalmatrix.engine.merge import Merged, merge_stores
from evalmatrix.engine.options import checked, checked_for_run
from evalmatrix.engine.preview import Preview, preview
from evalmatrix.engine.recorded import AuditSource, open_input
from evalmatrix.engine.reuse import Reuse
from evalmatrix.engine.setup import Setup
from evalmatrix.engine.stored import judge_options
from evalmatrix.errors import InputError
from evalmatrix.files.experiment import load_experiment
from evalmatrix.options import AuditOptions, RunOptions, with_keywords
from evalmatrix.render.wording import reuse_sentence
from evalmatrix.spec.criterion import Criterion
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.matrix import Case
from evalmatrix.store.reader import DEFAULT_STORE
from evalmatrix.text import counted
from evalmatrix.usercode.host import host_restored

if TYPE_CHECKING:
    from evalmatrix.render.results import Results
    from evalmatrix.results.until_decided import UntilDecided

_Criteria = ExperimentSpec | Path | str | Sequence[Criterion | dict[str, Any] | Path | str] | None


@overload
def run(
    experiment: ExperimentSpec | Path | str,
    *,
    dry_run: Literal[False] = False,
    store: Path | str = ...,
    baseline: "Results | Path | str | None" = ...,
    watcher: Watcher | None = ...,
    **options: Unpack[RunOptions],
) -> "Results": ...
@overload
def run(
    experiment: ExperimentSpec | Path | str,
    *,
    dry_run: Literal[True],
    store: Path | str = ...,
    baseline: "Results | Path | str | None" = ...,
    **options: Unpack[RunOptions],
) -> Estimate: ...
@host_restored()
@with_keywords
def run(
    experiment: ExperimentSpec | Path | str,
    *,
    dry_run: bool = False,
    store: Path | str = DEFAULT_STORE,
    baseline: "Results | Path | str | None" = None,
    watcher: Watcher | None = None,
    **options: Unpack[RunOptions],
) -> "Results | Estimate":
    """Runs the matrix and returns its results. The options are those of `evalmatrix run`, with underscores.

    Those that replace a key of the file, such as `sweep` or `agent`, go to `load_experiment` instead.
    After an error or Ctrl-C, what had finished is in the store, and `resume=True` goes on from there.
    With `dry_run=True` it returns an estimate, and calls nothing.
    """
    setup = _setup(experiment, store, options, dry_run=dry_run)
    source, variations, reuse = _live_source(setup, baseline)
    if not dry_run:
        return drive_and_load(source, watcher)
    done, attempts = source.progress().done, range(setup.run.details.until_decided or setup.experiment.repeat)
    left = [case for case in setup.cases(setup.cells, attempts) if case.id not in done]
    by_action: dict[str, list[Case]] = {"played": [], "rejudged": [], "carried": []}
    for case in left:
        by_action[reuse.action(case) if reuse else "played"].append(case)
    rejudged = [reuse.without_kept_scores(case) for case in by_action["rejudged"]] if reuse else []
    found = estimate(setup.participants, by_action["played"], source.limits.cap, rejudged)
    if reuse:
        found.notes.extend(
            [reuse_sentence(*(len(by_action[name]) for name in ("carried", "rejudged", "played"))), *reuse.notes]
        )
    if variations.lacking:
        found.notes.append(f"the calls that word {counted(variations.lacking, 'variation')} come on top")
    return found


@host_restored()
@with_keywords
async def arun(
    experiment: ExperimentSpec | Path | str,
    *,
    store: Path | str = DEFAULT_STORE,
    baseline: "Results | Path | str | None" = None,
    watcher: Watcher | None = None,
    **options: Unpack[RunOptions],
) -> "Results":
    """`run` on the caller's event loop, for agents whose clients are bound to it."""
    source, *_ = _live_source(_setup(experiment, store, options), baseline)
    await drive(source, watcher)
    return load_finished(source)


@overload
def audit(
    source: "Results | Path | str",
    criteria: _Criteria = None,
    *,
    dry_run: Literal[False] = False,
    judge: Any = None,
    redact: Any = None,
    min_pass_rate: float | None = None,
    store: Path | str | None = None,
    watcher: Watcher | None = None,
    **options: Unpack[AuditOptions],
) -> "Results": ...
@overload
def audit(
    source: "Results | Path | str",
    criteria: _Criteria = None,
    *,
    dry_run: Literal[True],
    judge: Any = None,
    redact: Any = None,
    store: Path | str | None = None,
    **options: Unpack[AuditOptions],
) -> Preview: ...
@host_restored()
@with_keywords
def audit(
    source: "Results | Path | str",
    criteria: _Criteria = None,
    *,
    dry_run: bool = False,
    judge: Any = None,
    redact: Any = None,
    min_pass_rate: float | None = None,
    store: Path | str | None = None,
    watcher: Watcher | None = None,
    **options: Unpack[AuditOptions],
) -> "Results | Preview":
    """Judges a file or folder of recorded conversations, or a stored run, and returns the new run's results.

    The store is by default that of the results that are audited, or else `results.duckdb`.
    With `dry_run=True` it returns what it understood and an estimate, and calls nothing.
    """
    settings = judge_options(judge=judge, redact=redact, min_pass_rate=min_pass_rate)
    path = Path(store or getattr(source, "store", DEFAULT_STORE))
    options = checked(AuditOptions, options)
    if dry_run:
        return preview(open_input(source, criteria, path, settings, options, dry_run=True))
    return drive_and_load(AuditSource(source, criteria, path, settings, options), watcher)


def load(store: Path | str = DEFAULT_STORE, run: str = "latest") -> "Results":
    """A stored run, finished or not, by its id or a unique prefix of it; or `"latest"`; or `"all"`."""
    from evalmatrix.render.results import Results  # pandas

    return Results(Path(store), run)


def merge(sources: Iterable[Path | str], *, store: Path | str = DEFAULT_STORE) -> list[Merged]:
    """Joins stores into `store`, and tells which runs it made. The shards of one experiment become one run."""
    return merge_stores([Path(sources)] if isinstance(sources, str | Path) else list(map(Path, sources)), Path(store))


def _setup(
    experiment: ExperimentSpec | Path | str, store: Path | str, options: RunOptions, *, dry_run: bool = False
) -> Setup:
    options = checked_for_run(options)
    loaded = experiment if isinstance(experiment, ExperimentSpec) else load_experiment(experiment)
    return Setup(loaded, Path(store), options, dry_run=dry_run)


def _live_source(setup: Setup, baseline: "Results | Path | str | None") -> tuple[LiveSource, Variations, Reuse | None]:
    base = _baseline(setup, baseline) if baseline else None  # now, while `latest` is not yet this run
    earlier = _reused(setup)
    variations = Variations(setup, next((each.run for each in (earlier, base) if each), None))
    reuse = Reuse(setup, earlier) if earlier else None
    rule = None
    if setup.options.get("until_decided") or setup.run.details.until_decided:
        from evalmatrix.results.until_decided import UntilDecided  # pandas and scipy

        rule = UntilDecided(setup.experiment, setup.cells, base)
        setup.run.details.until_decided = rule.max_rounds
    return LiveSource(setup, partial(_rounds, setup, rule), variations, reuse), variations, reuse


def _rounds(setup: Setup, rule: "UntilDecided | None", outcomes: Outcomes) -> Iterator[list[Case]]:
    yield setup.cases(setup.cells, range(1 if rule else setup.experiment.repeat))
    for attempt in range(1, rule.max_rounds if rule else 0):
        if not (rule and (cells := rule.next_cells(outcomes))):
            return
        yield setup.cases(cells, [attempt])


def _baseline(setup: Setup, baseline: "Results | Path | str") -> "Results":
    from evalmatrix.render.results import load_baseline, refuse_searches  # pandas
    from evalmatrix.results.comparison import check_baseline

    base = load_baseline(baseline, setup.store) if isinstance(baseline, Path | str) else baseline
    if base.run_id == setup.run.run_id:
        raise InputError("the baseline is the run that is being resumed: name the earlier run by its id")
    refuse_searches(base)
    check_baseline(base, setup.cells)
    return base


def _reused(setup: Setup) -> "Results | None":
    """A resumed run goes on reusing the run that it began with."""
    if not (name := setup.options.get("reuse") or setup.run.details.reused):
        return None
    from evalmatrix.render.results import load_baseline  # pandas

    if name == "latest" and setup.run.details.reused:  # which by now is the resumed run itself
        name = setup.run.details.reused
    return load_baseline(name, setup.store)
