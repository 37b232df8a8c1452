"""# TEMPORARY: names that `results.summary` has replaced."""

from dataclasses import dataclass, make_dataclass
from typing import Any

from evalmatrix.results.snapshot import Snapshot
from evalmatrix.store.counts import USAGE as _USAGE

USAGE = f"FROM ({_USAGE})"


@dataclass(frozen=True)
class Gap:
    state: str
    cause: str
    cases: int
    examples: list[str]


def gaps_by_cause(results: Snapshot) -> list[Gap]:
    return [Gap(g.state, g.reason, g.cases, g.examples) for g in results.summary.no_verdict]


def overview_of(results: Snapshot) -> Any:
    fields = results.summary.to_dict()
    return make_dataclass("Overview", list(fields))(**fields)
