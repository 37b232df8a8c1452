"""Joining stores. The shards of one experiment become one run, and every other run is copied as it is."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evalmatrix.engine.provenance import differences
from evalmatrix.engine.shards import shard_numbers, whole_plan
from evalmatrix.errors import InputError
from evalmatrix.records import Run
from evalmatrix.store.connection import check_readable
from evalmatrix.store.journal import Journal
from evalmatrix.store.reader import exists, querying
from evalmatrix.store.rebuild import read_runs
from evalmatrix.store.transfer import copy_runs
from evalmatrix.text import short_digest
from evalmatrix.usercode.reads import joined_digests, joined_names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Merged:
    """A run that the target store now holds."""

    run_id: str
    experiment: str
    shards: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    run_again: bool = False  # a shard whose later run was merged in its place


def merge_stores(sources: Sequence[Path], target: Path) -> list[Merged]:
    check_readable(target)
    held = {source: _runs_in(source) for source in dict.fromkeys(map(_store_of, sources))}
    if empty := [source for source, runs in held.items() if not runs]:
        raise InputError(f"{empty[0]} holds no runs")
    # Of two copies of a run, the one that got further comes last.
    copies = sorted((run for runs in held.values() for run in runs), key=lambda r: r.finished_at or r.started_at)
    runs = sorted({run.run_id: run for run in copies}.values(), key=lambda run: run.started_at)
    stored = _runs_in(target) if exists(target) else []
    new_ids = {run.run_id: run.run_id for run in runs}
    wholes = []
    for shards, replaced in _sets_of_shards(runs):
        earlier = next((run for run in reversed(stored) if _continues(run, shards)), None)
        wholes.append((whole := _whole(shards, earlier), earlier))
        replaced += [run.run_id for run in stored if _is_outrun(run, whole)]
        whole.details.replaced = sorted({*whole.details.replaced, *replaced})
        new_ids |= dict.fromkeys((shard.run_id for shard in shards.values()), whole.run_id)
    for whole, earlier in wholes:
        if earlier is None or whole.details != earlier.details:
            with Journal(target, whole.run_id) as journal:  # the plan first, so that half a merge looks incomplete
                journal.write_all([*whole_plan(whole, whole.run_id), whole])
    for source, own in held.items():
        copy_runs(source, target, {run.run_id: new_ids[run.run_id] for run in own})
    copied = [run for run in runs if new_ids[run.run_id] == run.run_id]
    return [_described(run) for run in {run.run_id: run for run in (*copied, *(w for w, _ in wholes))}.values()]


def _store_of(path: Path) -> Path:
    """A pattern such as `shards/*` also matches what lies beside a store."""
    return path.with_suffix("") if path.suffix in (".journal", ".wal") else path


def _runs_in(store: Path) -> list[Run]:
    with querying(store) as db:
        return read_runs(db)


def _sets_of_shards(runs: Sequence[Run]) -> list[tuple[dict[str, Run], list[str]]]:
    """Each set has the latest run of each shard, and comes with the ids of the earlier ones."""
    sets: list[dict[str, Run]] = []
    replaced: defaultdict[int, list[str]] = defaultdict(list)
    for shard, run in ((run.details.shard, run) for run in runs if run.details.shard):
        namesakes = [
            # Against every shard, since each knows only the files that it read.
            (s, list(dict.fromkeys(change for other in s.values() for change in _differences(other, run))))
            for s in sets
            if _any(s).experiment == run.experiment
        ]
        own = next((shards for shards, changed in namesakes if not changed), None)
        if own is None:
            sets.append(own := {})
            if namesakes:
                log.warning(
                    "Shard %s of %r (run %s) is kept apart from the shards before it: %s.",
                    *(shard, run.experiment, run.run_id, "; ".join(namesakes[-1][1][:3])),
                )
        if shard in own:
            replaced[id(own)].append(own[shard].run_id)
            log.warning(
                "Shard %s of %r was run again. The later run is merged, and run %s is copied as it is.",
                *(shard, run.experiment, own[shard].run_id),
            )
        own[shard] = run
    return [(shards, replaced[id(shards)]) for shards in sets]


def _differences(first: Run, other: Run) -> Iterator[str]:
    yield from differences(first, other)
    if first.git_commit and other.git_commit and first.git_commit != other.git_commit:
        yield "the git commit differs"
    if first.details.division != other.details.division:
        yield "the cases were divided differently"


def _continues(run: Run, shards: dict[str, Run]) -> bool:
    """Whether this is an earlier merge of the same shards, or one that lacks them."""
    merged = run.details.shards
    return (
        bool(merged)
        and all(merged[name]["run_id"] == shard.run_id for name, shard in shards.items() if name in merged)
        and not any(change for shard in shards.values() for change in _differences(run, shard))
    )


def _is_outrun(run: Run, whole: Run) -> bool:
    """Whether this is an earlier merge with another run of some shards, which shares or lacks the rest."""
    before, now = run.details.shards, whole.details.shards
    are_same = {before[name]["run_id"] == now[name]["run_id"] for name in before.keys() & now.keys()}
    if False not in are_same or run.experiment != whole.experiment:
        return False
    return True in are_same or (bool(_absent(list(before))) and not any(_differences(run, whole)))


def _whole(shards: dict[str, Run], earlier: Run | None) -> Run:
    states = dict(earlier.details.shards) if earlier else {}
    for name, shard in shards.items():
        ended = shard.finished_at.isoformat() if shard.finished_at else None
        states[name] = {"run_id": shard.run_id, "finished_at": ended, "stopped": shard.stopped}
    states = dict(sorted(states.items(), key=lambda item: shard_numbers(item[0])))
    parts, first = [*shards.values(), *filter(None, [earlier])], earlier or _any(shards)
    starts = [part.details.last_started or part.started_at.isoformat() for part in parts]
    own = replace(first.details, shard=None, caps={}, variations=[], briefs=_briefs(parts, earlier))
    own.files = joined_digests(part.details.files for part in parts)
    own.check_files = joined_names(part.details.check_files for part in parts)
    causes = [f"shard {name} is absent" for name in _absent(list(states))]
    causes += [
        f"shard {name}: {state['stopped'] or 'it did not finish'}"
        for name, state in states.items()
        if state["stopped"] or not state["finished_at"]
    ]
    name = " ".join(state["run_id"] for state in states.values())
    return replace(
        first,
        run_id=earlier.run_id if earlier else short_digest(name),
        started_at=min(part.started_at for part in parts),
        finished_at=max((part.finished_at for part in parts if part.finished_at), default=None),
        stopped="; ".join(causes[:5]) or None,
        details=replace(own, shards=states, last_started=max(starts)),
    )


def _briefs(parts: Sequence[Run], earlier: Run | None) -> dict[str, list[Any]]:
    """Each shard words variations for itself, so each is taken from the shard that played it."""
    briefs: dict[str, list[Any]] = {}
    for part in (*filter(None, [earlier]), *parts):
        for scenario, worded in part.details.briefs.items():
            known = briefs.setdefault(scenario, [])
            known += worded[len(known) :]
    for part in parts:
        for scenario, variation in part.details.variations:
            for brief in part.details.briefs.get(scenario, [])[variation : variation + 1]:
                briefs[scenario][variation] = brief
    return briefs


def _described(run: Run) -> Merged:
    shards = list(run.details.shards)
    absent = _absent(shards) if shards else []
    return Merged(run.run_id, run.experiment, shards, absent, bool(run.details.shard))


def _absent(shards: list[str]) -> list[str]:
    count = shard_numbers(shards[0])[1]
    return [name for index in range(1, count + 1) if (name := f"{index}/{count}") not in shards]


def _any(shards: dict[str, Run]) -> Run:
    return next(iter(shards.values()))
