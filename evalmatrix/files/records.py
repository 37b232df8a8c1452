"""The records of a log file, one at a time: its lines, its rows, or the items of its list."""

import glob
import io
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb
import ijson
import orjson

from evalmatrix import json_text
from evalmatrix.errors import InputError
from evalmatrix.files.documents import LINE_SUFFIXES, decoded, format_of, opened, parse_json, text_lines
from evalmatrix.files.exchanges import INPUT_KEYS, OUTPUT_KEYS
from evalmatrix.files.grouping import session_ids
from evalmatrix.files.limits import MAX_RECORD_BYTES, MB
from evalmatrix.files.locations import Location
from evalmatrix.files.tables import TABLE_SUFFIXES, log_rows
from evalmatrix.files.tau import from_inspect, from_tau2
from evalmatrix.files.traces import is_trace
from evalmatrix.messages.dialects import is_message
from evalmatrix.messages.unread import Unread
from evalmatrix.messages.values import as_flag
from evalmatrix.text import parsed, shorten

Row = tuple[Location, Any]

SUFFIXES = (".json", *LINE_SUFFIXES, *TABLE_SUFFIXES, ".parquet")
_PARSED_WHOLE = 30 * MB
# By the key of its list: what rewords a result file as records, and the other keys that it needs.
_RESULT_FILES: dict[str, tuple[Callable[[dict[str, Any], Iterable[Any]], Iterable[Any]], tuple[str, ...]]] = {
    "simulations": (from_tau2, ("tasks", "info")),
    "samples": (from_inspect, ("eval",)),
}
_LIST_KEYS = (
    *(*_RESULT_FILES, "conversations", "data", "sessions", "chats", "threads", "tickets"),
    *("dialogues", "transcripts", "logs", "records", "rows", "results", "items"),
)


def records_in(path: Path, titles: Collection[str]) -> Iterator[Row]:
    """`titles` are those by which a table's header is found."""
    suffix = format_of(path)
    if suffix in TABLE_SUFFIXES:
        return ((location, row | _typed_cells(row)) for location, row in log_rows(path, titles))
    if suffix in LINE_SUFFIXES:
        lines = ((Location(path, number), line) for number, line in enumerate(text_lines(path), 1) if line.strip())
        return ((location, _parse(line.rstrip("\n"), location)) for location, line in lines)
    if suffix == ".parquet":
        return _parquet_rows(path)
    if suffix == ".json":
        return _json_items(path)
    raise InputError(f"{path}: expected a file that ends in one of {', '.join(SUFFIXES)}")


def _typed_cells(row: dict[str, Any]) -> dict[str, Any]:
    switches: dict[str, bool] = {key: bool(as_flag(row[key])) for key in ("finished", "is_error") if row.get(key)}
    if as_flag(row.get("error")) is False:  # any other text is the error itself
        switches["error"] = False
    return switches | {key: parsed(row[key]) for key in ("tool_calls", "tools_called") if row.get(key)}


def _parse(text: str, location: Location) -> Any:
    with suppress(orjson.JSONDecodeError):
        return json_text.loads(text)
    # The slower parser accepts what Python's own logs hold, such as NaN, and names the line of a real mistake.
    return parse_json(text, location, parse_constant=lambda name: None)


def _parquet_rows(path: Path) -> Iterator[Row]:
    with opened(path), duckdb.connect(config={"threads": 1}) as db:
        try:
            db.execute(
                "SELECT to_json(whole_row) FROM read_parquet(?, hive_partitioning = false) whole_row",
                [glob.escape(str(path.absolute()))],
            )
            for number, (text,) in enumerate(iter(db.fetchone, None), 1):
                yield (location := Location(path, number, unit="row")), _parse(text, location)
        except duckdb.Error as error:
            raise InputError(f"{path}: cannot be read as Parquet: {shorten(str(error), 200)}") from None


def _json_items(path: Path) -> Iterator[Row]:
    with opened(path) as file:
        start = file.read(_PARSED_WHOLE + 1)
    key = _streamed_list(path, start) if len(start) > _PARSED_WHOLE else None
    data: Any
    if key is None:
        data = _parse(decoded(start if len(start) <= _PARSED_WHOLE else _whole(path), path), Location(path))
        key = "" if isinstance(data, list) else None if is_trace(data) else _list_key(data)
        if key is None:
            yield Location(path), data
            return
        items = data[key] if key else data
        if key and data.get("has_more") is True and any(map(is_message, items)):
            raise InputError(f"{path}: `has_more` says that this is one page of the messages: export them all")
        if key and key not in _RESULT_FILES and (beside_it := next(Unread([]).calls(data | {key: None}, ""), None)):
            raise InputError(f"{path}: `{beside_it}` looks like tool calls: put each among its conversation's messages")
    else:
        beside = _RESULT_FILES[key][1] if key in _RESULT_FILES else ()
        data = {name: next(_streamed(path, name), None) for name in beside}
        items = _streamed(path, f"{key}.item".lstrip("."))
    del start
    if key in _RESULT_FILES:
        items = _reworded(path, _RESULT_FILES[key][0], data, items)
    for number, item in enumerate(items, 1):
        yield Location(path, number, unit="entry"), item


def _reworded(path: Path, reword: Callable[..., Iterable[Any]], data: Any, items: Iterable[Any]) -> Iterator[Any]:
    try:
        yield from reword(data, items)
    except InputError as error:
        raise InputError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None


def _list_key(data: Any) -> str | None:
    """The key under which a file lists its conversations. None if the file is one conversation itself."""
    key = next((key for key in _LIST_KEYS if isinstance(data, dict) and isinstance(data.get(key), list)), None)
    for listed in ("messages", key) if isinstance(data, dict) and not session_ids(data) else ():
        rows = filter(is_message, data[listed]) if isinstance(data.get(listed), list) else ()
        sessions = {id_ for row in rows for id_ in list(session_ids(row).values())[:1]}
        if len(sessions) > (listed == "messages"):  # its messages are the rows of a table
            return listed
    if key is None or key in _RESULT_FILES:
        return key
    return None if data.keys() & {"messages", *INPUT_KEYS[:7], *OUTPUT_KEYS} or any(map(is_message, data[key])) else key


def _streamed_list(path: Path, start: bytes) -> str | None:
    """The key of a large file's list, which is empty if the file is itself that list."""
    with suppress(ijson.JSONError):
        for prefix, event, _ in ijson.parse(io.BytesIO(start.removeprefix(b"\xef\xbb\xbf"))):
            if event == "start_array" and prefix in ("", *_LIST_KEYS):
                return str(prefix)
    return None


def _streamed(path: Path, prefix: str) -> Iterator[Any]:
    with opened(path) as file:
        if file.read(3) != b"\xef\xbb\xbf":
            file.seek(0)
        try:
            yield from ijson.items(file, prefix, use_float=True)
        except ijson.JSONError as error:
            raise InputError(
                f"{path}: {shorten(str(error), 120)}. Over {_PARSED_WHOLE // MB} MB, a .json file must be strict "
                "JSON, with no NaN or number past 64 bits. A .jsonl file, with one record a line, may hold those"
            ) from None


def _whole(path: Path) -> bytes:
    with opened(path) as file:
        if len(data := file.read(MAX_RECORD_BYTES + 1)) > MAX_RECORD_BYTES:
            raise InputError(
                f"{path}: one record is larger than {MAX_RECORD_BYTES // MB} MB, which is the limit. "
                "Save the file as a list, or as .jsonl"
            )
        return data
