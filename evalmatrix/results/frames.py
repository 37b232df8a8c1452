"""Query results as DataFrames with nullable dtypes, so that unknown never turns into false or zero."""

from typing import Any

import duckdb
import orjson
import pandas as pd

from evalmatrix import json_text

_DTYPES: dict[str, Any] = {"BOOLEAN": "boolean", "INTEGER": "Int64", "BIGINT": "Int64", "DOUBLE": "Float64"}
_VECTORS_A_CHUNK = 8  # of 2,048 rows each


def read_frame(db: duckdb.DuckDBPyConnection, query: str, *values: object) -> pd.DataFrame:
    kinds = {name: str(kind) for name, kind, *_ in db.execute(query, values).description}
    chunks = [_typed(db.fetch_df_chunk(_VECTORS_A_CHUNK), kinds)]
    while len(chunks[-1]) and len(chunk := db.fetch_df_chunk(_VECTORS_A_CHUNK)):
        chunks.append(_typed(chunk, kinds))
    frame = pd.concat(chunks, ignore_index=True) if len(chunks) > 1 else chunks[0]
    frame = _with_trait_columns(frame) if "traits" in frame else frame
    return _with_score_columns(frame) if kinds.get("scores") == "JSON" else frame


def _typed(frame: pd.DataFrame, kinds: dict[str, str]) -> pd.DataFrame:
    for name, kind_name in kinds.items():
        if kind_name in _DTYPES:
            frame[name] = frame[name].astype(_DTYPES[kind_name])
        elif kind_name == "VARCHAR" or name == "traits":
            # Most columns repeat a few texts, and rows that share them take a fraction of the memory.
            codes, texts = pd.factorize(frame[name].to_numpy(dtype=object))
            frame[name] = pd.array(texts, dtype="string").take(codes, allow_fill=True)
        elif kind_name == "TIMESTAMP":
            frame[name] = frame[name].dt.tz_localize("UTC")
        elif kind_name == "VARCHAR[]":
            frame[name] = pd.Series([items.tolist() for items in frame[name].to_numpy()], dtype=object)
        elif kind_name == "JSON":
            values_read = [json_text.loads(text) if isinstance(text, str) else None for text in frame[name].tolist()]
            frame[name] = pd.Series(values_read, dtype=object)
    return frame


def rows_of(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Each row in Python's own types, with None for a null. Several times faster than `to_dict`."""
    null: Any = None
    names, columns = list(frame.columns), [values.to_numpy(dtype=object, na_value=null) for _, values in frame.items()]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _with_trait_columns(frame: pd.DataFrame) -> pd.DataFrame:
    # Many rows share a persona, so each distinct set of traits is parsed once.
    codes, texts = pd.factorize(frame["traits"])
    distinct = [orjson.loads(text) for text in texts]
    frame["traits"] = pd.Series([distinct[code] for code in codes], dtype=object)
    levels = _trait_columns(distinct).take(codes).reset_index(drop=True)
    return pd.concat([frame, levels], axis=1)


def _with_score_columns(frame: pd.DataFrame) -> pd.DataFrame:
    given = frame["scores"].dropna()
    if given.empty:
        return frame
    scores = pd.DataFrame(given.tolist(), index=given.index).astype("Float64")
    return frame.join(scores.drop(columns=frame.columns, errors="ignore"))  # another run may have such a trait


def _trait_columns(personas: list[dict[str, Any]]) -> pd.DataFrame:
    """Numbers for a trait, text for a categorical one, and true or false for a habit. `habits` names them together."""
    columns: dict[str, pd.Series[Any]] = {}
    for name in dict.fromkeys(name for traits in personas for name in traits):
        levels = [traits.get(name) for traits in personas]
        kinds = {type(level) for level in levels if level is not None}
        if kinds == {bool}:
            columns[name] = pd.Series([bool(level) for level in levels], dtype="boolean")
        else:
            columns[name] = pd.Series(levels, dtype="string" if str in kinds else "Float64")
    habits = ["+".join(sorted(name for name, level in traits.items() if level is True)) for traits in personas]
    if any(habits):
        columns["habits"] = pd.Series([names or "none" for names in habits], dtype="string")
    return pd.DataFrame(columns, index=range(len(personas)))
