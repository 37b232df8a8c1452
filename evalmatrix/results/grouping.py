"""Rates by anything that is known about a case."""

from typing import Any

import numpy as np
import pandas as pd

from evalmatrix.errors import InputError, suggest
from evalmatrix.results.cells import CELL, COUNTS, Matrix
from evalmatrix.results.rates import rate_table

_CASE_COLUMNS = (*CELL, "base_persona", "variation", "attempt")
_MOST_LEVELS = 21


def column_of(matrix: Matrix, name: str) -> "pd.Series[Any]":
    """Each case's value. A case has a row for each of its tags."""
    cases = matrix.cases
    if name in _CASE_COLUMNS:
        return cases[name]
    if name in matrix.personas:
        return cases["persona"].map(matrix.personas[name])
    if name in ("control", "tag"):
        return cases["scenario"].map(matrix.scenarios["tags" if name == "tag" else name]).explode()
    raise InputError(f"cannot group by {name!r}. {suggest(name, [*_CASE_COLUMNS, 'tag', 'control', *matrix.personas])}")


def levels_of(matrix: Matrix, name: str, bands: int) -> "pd.Series[Any]":
    """Each case's value. A sample's many levels are gathered into bands, each named by its middle."""
    values = column_of(matrix, name)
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


def grouped_rates(matrix: Matrix, rows: pd.DataFrame, by: list[str], *own: str) -> pd.DataFrame:
    # A trait may have the name of another column, such as `low`, so the groups get their names last.
    keys = {f"by{number}": name for number, name in enumerate(by)}
    table = rates_by(rows, {key: column_of(matrix, name) for key, name in keys.items()}, *own)
    taken = {*table, "criterion_id", "type", "description", "scenarios"}
    return table.rename(columns={key: f"{name}_level" if name in taken else name for key, name in keys.items()})
