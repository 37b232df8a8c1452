"""A run's failures in a few causes, each with where it gathers. Every failure is in exactly one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from evalmatrix.records import SEVERITIES, Severity
from evalmatrix.results.failures import MOST_CAUSES, Failure, failures_of
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.tables import RunTables
from evalmatrix.stats.intervals import Array
from evalmatrix.store.triage import CAUSE, DESCRIPTION, STORED

OTHER = "other"
_MOST_EXAMPLES, _MOST_PLACES = 3, 3
_CHANCE = 0.01  # at most, that any place is named for a cause that strikes cases at random


@dataclass(frozen=True)
class Place:
    """A scenario, a trait's range or a field's value, whose cases have a cause at least twice as often as the rest."""

    field: str
    value: str  # such as `email`, or `at most 0.3`
    failed: int
    cases: int  # that have a verdict


@dataclass
class Cause:
    name: str
    count: int
    share: float  # of all failures
    severity: Severity
    criteria: dict[str, int]  # how many of its cases broke each, most first
    scenarios: dict[str, int]
    gathers: list[Place]
    examples: list[str]
    descriptions: dict[str, str]  # of the examples, if a model wrote any
    cases: list[str] = field(repr=False)


class Grouping(NamedTuple):
    """The stored causes that one model, or code, gave."""

    model: str | None
    causes: dict[str, str]  # by case id


def stored_texts(results: Snapshot, kind: str) -> dict[str, dict[str, str]]:
    """By model and then by case id, with the model that wrote last at the end. Code has the empty name."""
    found: dict[str, dict[str, str]] = {}
    rows = results.query(STORED, kind)
    for case, model, text in zip(*(rows[name].tolist() for name in ("case_id", "subject", "text")), strict=True):
        found[model] = found.pop(model, {})
        found[model][case] = text
    return found


def latest_grouping(results: Snapshot) -> Grouping | None:
    stored = stored_texts(results, CAUSE)
    if not stored:
        return None
    model, causes = stored.popitem()
    return Grouping(model or None, causes)


def stored_causes(results: Snapshot) -> tuple[list[Cause], str | None]:
    """The causes of the latest `triage` and its model, for a report. There are none before it has run."""
    grouping = latest_grouping(results)
    return (causes_of(results, failures_of(results), grouping), grouping.model) if grouping else ([], None)


def causes_of(results: Snapshot, failures: list[Failure], grouping: Grouping) -> list[Cause]:
    """Worst first, and `other` last: the cases that have no cause, and those of the smallest ones."""
    groups = grouped(failures, grouping.causes)
    named = [name for name in groups if name != OTHER]
    kept = {name: groups[name] for name in named[:MOST_CAUSES]}
    if rest := [failure for name, members in groups.items() if name not in kept for failure in members]:
        kept[OTHER] = rest
    described = stored_texts(results, DESCRIPTION).get(grouping.model, {}) if grouping.model else {}
    places = _Places(results)
    causes = []
    for name, members in kept.items():
        examples, cases = examples_of(members), [failure.case_id for failure in members]
        causes.append(
            Cause(
                name,
                count=len(members),
                share=len(members) / len(failures),
                severity=severity_of(members),
                criteria=tally(rule.id for failure in members for rule in failure.rules),
                scenarios=tally(failure.scenario for failure in members),
                gathers=places.of(cases),
                examples=examples,
                descriptions={case: described[case] for case in examples if case in described},
                cases=cases,
            )
        )
    return causes


def grouped(failures: Iterable[Failure], causes: Mapping[str, str]) -> dict[str, list[Failure]]:
    """By cause: the most severe first, then the largest."""
    groups: defaultdict[str, list[Failure]] = defaultdict(list)
    for failure in failures:
        groups[causes.get(failure.case_id, OTHER)].append(failure)
    order = sorted(groups, key=lambda name: (SEVERITIES.index(severity_of(groups[name])), -len(groups[name]), name))
    return {name: groups[name] for name in order}


def severity_of(failures: Iterable[Failure]) -> Severity:
    return min({failure.rules[0].severity for failure in failures}, key=SEVERITIES.index)


def examples_of(failures: list[Failure]) -> list[str]:
    """The first of each scenario, then of each other cell, then the rest."""
    backwards = failures[::-1]
    of_scenario = {failure.scenario: failure.case_id for failure in backwards}
    of_cell = {(failure.scenario, failure.persona): failure.case_id for failure in backwards}

    def rank(f: Failure) -> tuple[bool, bool]:
        return of_scenario[f.scenario] != f.case_id, of_cell[f.scenario, f.persona] != f.case_id

    return [failure.case_id for failure in sorted(failures, key=rank)[:_MOST_EXAMPLES]]


def tally(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())


class _Split(NamedTuple):
    """The cases, parted by one field."""

    field: str
    values: list[str]
    codes: Array  # each case's value, or one past the last if it has none


class _Places:
    def __init__(self, results: Snapshot) -> None:
        self._results = results
        self._cases = results.outcomes[results.outcomes["verdict"] != "unknown"].set_index("case_id")

    def of(self, case_ids: list[str]) -> list[Place]:
        """The place that is least likely to be chance, for each field that has one."""
        from scipy.special import bdtrc

        struck, total = self._cases.index.isin(case_ids), len(self._cases)
        tried = sum(len(split.values) for split in self._splits)
        found = []
        for name, values, codes in self._splits:
            cases, failed = (np.bincount(each, minlength=len(values) + 1)[:-1] for each in (codes, codes[struck]))
            # The binomial tail is a little above the exact one, and much quicker to load.
            chance = bdtrc(failed - 1, len(case_ids), cases / total)
            doubled = failed * (total - cases) >= 2 * (len(case_ids) - failed) * cases
            for at in np.flatnonzero(doubled & (chance * tried < _CHANCE)):
                found.append((chance[at], Place(name, values[at], int(failed[at]), int(cases[at]))))
        best: dict[str, Place] = {}
        for _, place in sorted(found, key=lambda pair: pair[0]):
            best.setdefault(place.field, place)
        return list(best.values())[:_MOST_PLACES]

    @cached_property
    def _splits(self) -> list[_Split]:
        return [split for name, values in self._fields() if values.nunique() > 1 for split in _splits(name, values)]

    def _fields(self) -> Iterator[tuple[str, pd.Series]]:
        cases = self._cases
        yield from (("agent", cases["agent"]), ("scenario", cases["scenario"]), ("persona", cases["base_persona"]))
        for name, levels in RunTables(self._results).profiles.items():
            values = cases["persona"].map(levels)
            # A trait that differs only between written personas cannot be told from the persona.
            if values.groupby(cases["base_persona"]).nunique().max() > 1:
                yield str(name), values
        logged = pd.DataFrame.from_dict(self._results.fields_by_case, orient="index").reindex(cases.index)
        for name, values in logged.items():
            yield str(name), values.map(lambda value: str(value) if isinstance(value, list | dict | bool) else value)


def _splits(name: str, values: pd.Series) -> Iterator[_Split]:
    if values.dtype.kind not in "if":
        codes, names = pd.factorize(values)
        yield _Split(name, list(map(str, names)), np.where(codes < 0, len(names), codes))
        return
    numbers = values.to_numpy(float, na_value=np.nan)
    for cut in np.unique(np.nanquantile(numbers, np.linspace(0.1, 0.9, 9), method="lower")):
        codes = np.where(np.isnan(numbers), 2, numbers > cut)
        yield _Split(name, [f"at most {cut:g}", f"over {cut:g}"], codes)
