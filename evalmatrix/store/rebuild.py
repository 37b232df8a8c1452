"""Stored rows back into the records that they came from."""

import pickle
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC
from functools import partial
from io import BytesIO
from itertools import groupby
from operator import itemgetter
from typing import IO, Any, NamedTuple

import duckdb

from evalmatrix import json_text
from evalmatrix.messages import Message, ToolCall
from evalmatrix.records import Audit, Brief, Call, Conversation, CriterionResult, Run, RunDetails
from evalmatrix.store.memory import in_little_memory
from evalmatrix.store.schema import RUN_RECORDS, TABLES

_PART_TYPES = {"messages": Message, "criteria": CriterionResult, "audits": Audit, "calls": Call}
_ROWS_AT_ONCE = 256
_Columns = list[tuple[str, str]]  # names and types


class Outcome(NamedTuple):
    """How a case ended, without its conversation."""

    case_id: str
    execution_id: str
    agent: str
    persona: str
    scenario: str
    verdict: str
    fault: str | None
    ending: str
    overloaded: bool | None


def read_runs(db: duckdb.DuckDBPyConnection, run_id: str | None = None) -> list[Run]:
    """One run, or all of them from the oldest."""
    query = f"""SELECT * EXCLUDE (recorded_at) FROM ({RUN_RECORDS})
                WHERE run_id = coalesce(?, run_id) ORDER BY started_at"""
    return [Run(details=RunDetails(**row.pop("details")), **row) for row in _rows(db, query, run_id)]


def read_executions(db: duckdb.DuckDBPyConnection, run_id: str, execution_ids: Sequence[str]) -> list[Conversation]:
    """Whole conversations, in the order asked."""
    return list(map(Shelf(db, run_id, execution_ids, BytesIO()).take, execution_ids))


class Shelf:
    """Conversations put aside in a file by one pass over the store, to be taken one at a time in any order."""

    def __init__(
        self, db: duckdb.DuckDBPyConnection, run_id: str, execution_ids: Sequence[str], file: IO[bytes]
    ) -> None:
        self._file = file
        self._columns: dict[str | None, _Columns] = {}
        self._places = in_little_memory(db, partial(self._fill, db, run_id, ",".join(execution_ids)))

    def _fill(self, db: duckdb.DuckDBPyConnection, run_id: str, execution_ids: str) -> dict[str, list[int]]:
        places = defaultdict(list)
        for table in (table for table in TABLES if table.record == "conversation"):
            left_out = "run_id, case_id" if table.part else "recorded_at"
            query = f"""SELECT execution_id, * EXCLUDE (execution_id, {left_out}) FROM {table.name}
                        WHERE run_id = ? AND execution_id IN (SELECT unnest(string_split(?, ',')))"""
            self._columns[table.part] = _columns_of(db.execute(query, [run_id, execution_ids]))
            while rows := db.fetchmany(_ROWS_AT_ONCE):
                for execution_id, own in groupby(rows, itemgetter(0)):
                    places[execution_id].append(self._file.tell())
                    pickle.dump((table.part, list(own)), self._file)
        return places

    def take(self, execution_id: str) -> Conversation:
        rows: defaultdict[str | None, list[dict[str, Any]]] = defaultdict(list)
        for place in self._places[execution_id]:
            self._file.seek(place)
            part, values = pickle.load(self._file)
            rows[part] += _as_dicts(self._columns[part], values)
        conversation = Conversation(**rows[None][0])
        for part, kind in _PART_TYPES.items():
            for row in sorted(rows[part], key=itemgetter("position")):
                del row["execution_id"], row["position"]
                if "tool_calls" in row:
                    row["tool_calls"] = [ToolCall(**call) for call in row["tool_calls"]]
                getattr(conversation, part).append(kind(**row))
        return conversation


def read_planned_ids(db: duckdb.DuckDBPyConnection, run_id: str) -> set[str]:
    return {row[0] for row in db.execute("SELECT case_id FROM planned_cases WHERE run_id = ?", [run_id]).fetchall()}


def read_outcomes(db: duckdb.DuckDBPyConnection, run_id: str) -> list[Outcome]:
    query = f"SELECT {', '.join(Outcome._fields)} FROM conversations WHERE run_id = ?"
    return list(map(Outcome._make, db.execute(query, [run_id]).fetchall()))


def read_briefs(db: duckdb.DuckDBPyConnection) -> list[dict[str, list[Brief]]]:
    """The rewordings that runs have recorded, from the latest."""
    query = """SELECT details->'briefs' AS briefs FROM run_log WHERE briefs IS NOT NULL
               GROUP BY ALL ORDER BY max(recorded_at) DESC"""
    return [json_text.loads(row[0]) for row in db.execute(query).fetchall()]


def _rows(db: duckdb.DuckDBPyConnection, query: str, *values: object) -> list[dict[str, Any]]:
    return _as_dicts(_columns_of(db.execute(query, values)), db.fetchall())


def _columns_of(result: duckdb.DuckDBPyConnection) -> _Columns:
    return [(name, str(kind)) for name, kind, *_ in result.description]


def _as_dicts(columns: _Columns, values: list[tuple[Any, ...]]) -> list[dict[str, Any]]:
    names = [name for name, _ in columns]
    rows = [dict(zip(names, row, strict=True)) for row in values]
    for name, kind in columns:
        if kind in ("JSON", "TIMESTAMP"):
            read: Any = json_text.loads if kind == "JSON" else lambda moment: moment.replace(tzinfo=UTC)
            for row in rows:
                row[name] = row[name] and read(row[name])
    return rows
