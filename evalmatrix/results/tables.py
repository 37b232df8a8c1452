"""A run as the tables that every statistic starts from, and its rates by anything that is known about a case."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from evalmatrix.errors import InputError, suggest
from evalmatrix.results.formatting import interval_text, json_data, percent
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.spec.persona import CATEGORICAL_FIELDS, OFF, ON
from evalmatrix.stats.rates import CELL, COUNTS, rate_table
from evalmatrix.store.analysis import FINDINGS_BY_CRITERION
from evalmatrix.text import as_cell

CRITERION = ["criterion_id", "type", "description"]
_OUTCOME = ["verdict", "goal_achieved", "rules_broken", "fault", "terminated_by", "reason", "turns", "cost"]
_CASE_COLUMNS = (*CELL, "base_persona", "variation", "attempt")
_MOST_LEVELS = 21


class RunTables:
    """`cases` has a row for each case asked for, with its cell's number; `cells` has each cell's counts.

    Traits are kept apart, in `personas` and `profiles`, so that a trait of the user's own can have any name.
    """

    def __init__(self, results: Snapshot) -> None:
        self.results, self.run = results, results.run
        asked, outcomes = results.coverage, results.outcomes
        cases = asked[["case_id", *CELL, "base_persona", "variation", "attempt", "state"]]
        self._rows = pd.Index(cases["case_id"])
        cases = cases.join(outcomes[_OUTCOME].set_axis(self.rows_of(outcomes["case_id"])))
        self.cases = with_counts(cases, cases["verdict"].map({"pass": True, "fail": False}))
        self.cases["cell"] = cases.groupby(CELL, sort=False).ngroup()
        named = self.cases.drop_duplicates("cell").set_index("cell")[[*CELL, "base_persona"]]
        self.cells = named.join(self.cases.groupby("cell")[COUNTS].sum())
        traits = asked[["persona", *results.trait_names]].drop_duplicates("persona").set_index("persona")
        fields = outcomes[["persona", *CATEGORICAL_FIELDS]].drop_duplicates("persona").set_index("persona")
        self.profiles = pd.DataFrame({name: _plain(levels) for name, levels in traits.items()}, traits.index).join(
            fields
        )
        # `habits` and the single habits say the same, so the statistics take only the form that was swept.
        as_one = "habits" in (self.run.resolved.get("sweep") or {})
        repeated = list(traits.select_dtypes("boolean")) if as_one else ["habits"]
        self.personas = self.profiles.drop(columns=repeated, errors="ignore")
        self.scenarios = outcomes[["scenario", "control", "tags"]].drop_duplicates("scenario").set_index("scenario")

    def rows_of(self, case_ids: "pd.Series[str]") -> Any:
        return self._rows.get_indexer(pd.Index(case_ids))


def _plain(levels: "pd.Series[Any]") -> "pd.Series[Any]":
    """A trait's levels as floats, or else as text."""
    if levels.dtype.kind == "b":
        return levels.map({True: ON, False: OFF}).astype("string")
    return levels.astype(float) if levels.dtype.kind == "f" else levels


class CriterionTables:
    """`listed` has a row for each criterion; `findings` has one for each criterion of each case asked for.

    Criteria with the same id, type and words are one, in whichever scenarios they stand. A finding holds only numbers:
    its `criterion`, the `row` and `cell` of its case, whether it `passed` or `failed`, and the `turn` of a violation.
    """

    def __init__(self, tables: RunTables) -> None:
        rows = tables.results.query(FINDINGS_BY_CRITERION)
        self.listed = rows[CRITERION]

        def joined(name: str) -> Any:
            return np.concatenate([np.zeros(0, int), *rows[name].to_numpy()])

        recorded = tables.cases["case_id"][tables.cases["state"] != "missing"]
        found = pd.DataFrame(
            {
                "criterion": np.repeat(np.arange(len(rows)), [len(numbers) for numbers in rows["numbers"]]),
                "row": recorded.index[np.argsort(recorded.to_numpy(dtype=str))][joined("numbers")],
                "status": joined("statuses"),
                "audited": joined("audited"),
                "turn": joined("turns"),
            }
        )
        scenario, names = pd.factorize(tables.cases["scenario"])
        stands = found[["criterion"]].assign(scenario=scenario[found["row"]]).drop_duplicates()
        missing = np.flatnonzero(tables.cases["state"] == "missing")
        unplayed = pd.DataFrame({"row": missing, "scenario": scenario[missing]}).merge(stands)
        found = pd.concat(
            [found, unplayed[["criterion", "row"]].assign(status=-1, audited=0, turn=-1)], ignore_index=True
        )
        found["cell"] = tables.cases["cell"].to_numpy()[found["row"]]
        self.findings = with_counts(found, (found["status"] == 1).astype("boolean").mask(found["status"] < 0))
        scenarios: list[list[str]] = [[] for _ in range(len(rows))]
        for criterion, name in zip(stands["criterion"], names[stands["scenario"]], strict=True):
            scenarios[criterion].append(name)
        self.listed = self.listed.assign(scenarios=pd.Series(list(map(sorted, scenarios)), dtype=object))

    def named(self, table: pd.DataFrame) -> pd.DataFrame:
        """The table with the criteria's names in place of their numbers."""
        names = self.listed.iloc[table["criterion"]].reset_index(drop=True)
        return pd.concat([names, table.drop(columns="criterion").reset_index(drop=True)], axis=1)

    def violations_by_turn(self) -> pd.DataFrame:
        broken = self.findings[(self.findings["failed"] == 1) & (self.findings["turn"] >= 0)]
        counts = self.named(broken.groupby(["criterion", "turn"]).size().reset_index(name="violations"))
        return counts.groupby(["criterion_id", "turn"])[["violations"]].sum().reset_index()


@dataclass(frozen=True)
class Rate:
    """`low` and `high` bound the rate of this matrix run again. All three are None if no case has a verdict."""

    estimate: float | None
    low: float | None
    high: float | None
    passed: int
    failed: int
    unknown: int  # missing cases too
    worst: float  # the rate if every unknown case failed
    best: float  # and if every one passed

    @classmethod
    def from_row(cls, row: Any) -> "Rate":
        return cls(**{item.name: json_data(row[item.name]) for item in fields(cls)})

    def __str__(self) -> str:
        known = interval_text(self.estimate, self.low, self.high)
        if not self.unknown:
            return known
        return f"{known}; {self.unknown:,} unknown could make it {percent(self.worst)} to {percent(self.best)}"


def overall_rate(cells: pd.DataFrame) -> Rate:
    return Rate.from_row(rate_table(cells, []).to_dict("records")[0])


def with_counts(rows: pd.DataFrame, outcome: "pd.Series[Any]") -> pd.DataFrame:
    """The rows with the columns of COUNTS, from an outcome that is true, false or null."""
    known = outcome.astype("boolean")
    return rows.assign(passed=known.fillna(False).astype(int), failed=(~known).fillna(False).astype(int), cases=1)


def own_cells(cells: pd.DataFrame, agent: str | None) -> pd.DataFrame:
    """The cells of one agent, without its name so that they pair with another's; or all cells."""
    if agent is None:
        return cells
    if not (own := cells["agent"] == agent).any():
        raise InputError(f"the run has no agent {agent!r}. {suggest(agent, cells['agent'].unique())}")
    return cells[own].assign(agent="")


def column_of(tables: RunTables, name: str) -> "pd.Series[Any]":
    """Each case's value. A case has a row for each of its tags."""
    cases = tables.cases
    if name in _CASE_COLUMNS:
        return cases[name]
    stated = {case: own[name] for case, own in tables.results.fields_by_case.items() if name in own}
    if stated:
        return _field_levels(cases["case_id"].astype(object).map(stated.get).explode())
    if name in tables.profiles:
        return cases["persona"].map(tables.profiles[name])
    if name in ("control", "tag"):
        return cases["scenario"].map(tables.scenarios["tags" if name == "tag" else name]).explode()
    logged = dict.fromkeys(key for own in tables.results.fields_by_case.values() for key in own)
    known = [*logged, *_CASE_COLUMNS, "tag", "control", *tables.profiles]
    raise InputError(f"cannot group by {name!r}. {suggest(name, known)}")


def _field_levels(values: "pd.Series[Any]") -> "pd.Series[Any]":
    """A log's values as text. A measure with many levels, such as a cost, is gathered into quarters."""
    texts = values.map(as_cell, na_action="ignore").astype("string")
    numbers = pd.to_numeric(texts, errors="coerce").astype(float)
    if texts.nunique() <= _MOST_LEVELS or not np.isfinite(numbers[texts.notna().to_numpy()]).all():
        return texts
    quarters = numbers.groupby(np.searchsorted(numbers.quantile([0.25, 0.5, 0.75]).to_numpy(), numbers.to_numpy()))
    spans = zip(quarters.transform("min"), quarters.transform("max"), texts.notna(), strict=True)
    return pd.Series([f"{low:g} to {high:g}" if has else None for low, high, has in spans], texts.index, "string")


def levels_of(tables: RunTables, name: str, bands: int) -> "pd.Series[Any]":
    """Each case's value. A sample's many levels are gathered into bands, each named by its middle."""
    values = column_of(tables, name)
    if values.isna().all():
        raise InputError(f"no case has a {name}")
    if values.dtype.kind != "f" or values.nunique() <= (11 if bands < 10 else _MOST_LEVELS):
        return values
    edges = np.linspace(values.min(), values.max(), bands + 1)
    return pd.cut(values, edges.tolist(), labels=(edges[:-1] + edges[1:]) / 2, include_lowest=True).astype(float)


def rates_by(rows: pd.DataFrame, keys: "dict[str, pd.Series[Any]]", *own: str) -> pd.DataFrame:
    """Rates of rows that are indexed like their cases, by the rows' `own` columns and by the cases' `keys`."""
    counts = rows[[*own, "cell", *COUNTS]]
    for key, values in keys.items():
        counts = counts.join(values.rename(key))
    cells = counts.groupby([*own, *keys, "cell"], dropna=False, sort=False, observed=True)[COUNTS].sum().reset_index()
    return rate_table(cells, [*own, *keys])


def grouped_rates(tables: RunTables, rows: pd.DataFrame, by: list[str], *own: str) -> pd.DataFrame:
    # A trait may have the name of another column, such as `low`, so the groups get their names last.
    keys = {f"by{number}": name for number, name in enumerate(by)}
    table = rates_by(rows, {key: column_of(tables, name) for key, name in keys.items()}, *own)
    taken = {*table, "criterion_id", "type", "description", "scenarios"}
    return table.rename(columns={key: f"{name}_level" if name in taken else name for key, name in keys.items()})
