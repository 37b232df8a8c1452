"""The commands that tell whether a change to the agent cured a run's failures."""

import math
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalmatrix.results.snapshot import Snapshot
from evalmatrix.store.reader import DEFAULT_STORE

_FAILURES_WANTED = 12  # with fewer, curing them all may still compare as inconclusive
_MOST_NAMED = 12


@dataclass(frozen=True)
class Recheck:
    """Cells picked for failing do better next time by luck alone, so they need a fresh baseline: `before`."""

    filters: list[str]  # the failing cells and the controls
    repeat: int
    before: str | None  # the commands are None for an experiment that has no file
    after: str | None
    whole: str | None


def recheck_of(results: Snapshot, source: Path | None) -> Recheck | None:
    run, failed = results.run, results.outcomes[results.outcomes["verdict"] == "fail"]
    if failed.empty or run.kind != "run":
        return None
    filters = _filters(results)
    attempts = results.coverage["attempt"].nunique()
    repeat = max(run.resolved.get("repeat", 1), math.ceil(_FAILURES_WANTED * attempts / len(failed)))
    if source is None:
        return Recheck(filters, repeat, None, None, None)
    overrides = run.details.overrides

    def command(filters: list[str], overrides: dict[str, Any], *more: str) -> str:
        store = [] if results.store == DEFAULT_STORE.absolute() else ["--store", _near(results.store)]
        chosen = [word for text in filters for word in ("--filter", text)]
        return shlex.join(["evalmatrix", "run", _near(source), *_flags(overrides), *chosen, *store, *more])

    before = command(filters, overrides | {"repeat": repeat})
    whole = command(run.details.filters or [], overrides, "--baseline", run.run_id)
    return Recheck(filters, repeat, before, f"{before} --baseline latest", whole)


def _filters(results: Snapshot) -> list[str]:
    failed = results.outcomes[results.outcomes["verdict"] == "fail"]
    scenarios = results.run.resolved.get("scenarios", [])
    controls = [scenario for scenario in scenarios if scenario.get("control")]
    personas = set(failed["persona" if failed["persona"].nunique() <= _MOST_NAMED else "base_persona"])
    for control in controls:
        if (only := control.get("personas")) and not set(failed["base_persona"]) & set(only):
            personas.add(only[0])
    wanted = {
        "agent": set(failed["agent"]) if results.run.resolved.get("agents") else set(),
        "persona": personas,
        "scenario": {*failed["scenario"], *(control["name"] for control in controls)},
    }
    if len(wanted["scenario"]) == len(scenarios):
        del wanted["scenario"]
    return [f"{axis}={name}" for axis, names in wanted.items() for name in sorted(names)]


def _flags(overrides: dict[str, Any]) -> Iterator[str]:
    """The options of `run` that these overrides came from."""
    flags = dict(overrides)
    for role in ("model", "user", "judge"):
        if isinstance(overrides.get(role), dict):
            flags[role], flags["base_url"] = overrides[role]["name"], overrides[role]["base_url"]
    for name, levels in flags.pop("sweep", {}).items():
        if isinstance(levels, int):
            flags[name] = levels
        elif isinstance(levels, dict):
            yield from ("--sweep", f"{name}={':'.join(str(levels[k]) for k in ('from', 'to', 'step') if k in levels)}")
        else:
            yield from ("--sweep", f"{name}={','.join(map(str, levels))}")
    for key, value in flags.items():
        yield from (f"--{key.replace('_', '-')}", str(value))


def _near(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
