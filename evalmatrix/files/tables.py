"""CSV files, workbooks and DataFrames as rows, however the header is placed and spelt."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.documents import format_of, read_text, text_lines
from evalmatrix.files.limits import MAX_RECORD_BYTES
from evalmatrix.files.locations import Line, Location
from evalmatrix.text import as_cell

_TEXT_SUFFIXES = (".csv", ".tsv")
TABLE_SUFFIXES = (*_TEXT_SUFFIXES, ".xlsx", ".xlsm")
Row = tuple[Location, dict[str, Any]]  # blank cells are left out
_HEADER_WITHIN = 50
_OF_CALLS = re.compile(r"(?i)(?<![a-z])(tool|function|action)")
_OF_A_CALL = re.compile(r"(?i)(?<![a-z])(tool|function|arg(ument)?s\b)")
_NO_TITLE = re.compile(r"^[\d\W]{5,}$|^(\S+ +){8}")  # a time, a long number or a sentence


def read_table(path: Path, known: Collection[str], sheet: str) -> list[Row]:
    """The rows below the header, which is the row that names the most `known` columns."""
    if path.suffix.lower() in _TEXT_SUFFIXES:
        text = read_text(path)
        lines = list(_read_csv(path, known, lambda: io.StringIO(text)))
    else:
        lines = _choose_sheet(path, known, sheet)
    score, start = _find_header(lines, known)
    if not score:
        raise InputError(f"{path}: no header row found. It names columns such as {', '.join(list(known)[:6])}")
    return list(_rows(lines[start], lines[start + 1 :]))


def log_rows(path: Path, known: Collection[str]) -> Iterator[Row]:
    """One at a time, with their blank cells. A log's titles may be unknown, and a speaker may look like a title."""
    known = set(known)
    is_text = format_of(path) in _TEXT_SUFFIXES
    lines = (
        _read_csv(path, known, partial(text_lines, path)) if is_text else _choose_sheet(path, known, "conversations")
    )
    lines = iter(lines)
    top = list(islice(lines, _HEADER_WITHIN))
    score, start = _find_header(top, known)
    if score < 2:
        start = next((index for index, (_, cells) in enumerate(top) if sum(map(bool, cells)) > 1), start)
    if not top or (score < 2 and any(_NO_TITLE.search(cell.strip()) for cell in top[start][1])):
        raise InputError(f"{path}: no header row found. It names columns such as role and content, or input and output")
    blank = dict.fromkeys(filter(None, map(column_name, top[start][1])), "")
    for location, row in _rows(top[start], chain(top[start + 1 :], lines)):
        yield location, blank | row


def is_frame(value: Any) -> bool:
    """Whether it is a DataFrame, told without importing pandas."""
    return any(kind.__name__ == "DataFrame" and kind.__module__.startswith("pandas") for kind in type(value).__mro__)


def frame_rows(frame: Any, what: str) -> list[Row]:
    if frame.index.name is not None and frame.index.name not in frame.columns:
        frame = frame.reset_index()
    source = f"the {what} DataFrame"
    values = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    lines = [(Location(source, number, unit="row"), list(map(as_cell, row))) for number, row in enumerate(values, 1)]
    return list(_rows((Location(source), [str(column) for column in frame.columns]), lines))


def column_name(title: str) -> str:
    """`Technical Level (0-1)` is `technical_level`. What follows a dot, as in `setup.orderId`, keeps its spelling."""
    head, dot, rest = re.sub(r"[(\[][^()\[\]]*[)\]]", "", title).strip().partition(".")
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", head))
    return "_".join(words).lower() + (dot + rest.strip() if rest else "")


def _find_header(lines: Sequence[Line], known: Collection[str]) -> tuple[int, int]:
    scores = [
        len({column_name(cell[:100]) for cell in cells}.intersection(known)) for _, cells in lines[:_HEADER_WITHIN]
    ]
    return (max(scores), scores.index(max(scores))) if scores else (0, 0)


def _read_csv(path: Path, known: Collection[str], text: Callable[[], Iterable[str]]) -> Iterator[Line]:
    """`text` gives the file's lines afresh each time."""

    def lines(source: Iterable[str], delimiter: str, strict: bool) -> Iterator[Line]:
        reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=strict)
        start = 1
        try:
            for cells in reader:
                if any(cells):
                    yield Location(path, start), cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{Location(path, start)}: not valid CSV: {error}. Check this row's quotes") from None

    def score(delimiter: str) -> tuple[int, int]:
        top = list(islice(lines(islice(text(), 2000), delimiter, False), _HEADER_WITHIN))
        found, start = _find_header(top, known)
        return found, len(top[start][1]) if top and not found else 0

    before = csv.field_size_limit(MAX_RECORD_BYTES)
    try:
        delimiter, source = max(",;\t|", key=score), text()
        try:
            deque(lines(text(), delimiter, True), 0)
        except InputError:  # spaces after a closing quote are harmless, but the strict reader refuses them
            source = (re.sub(rf'(?<!")" +(?=[{delimiter}\n]|$)', '"', line) for line in source)
        yield from lines(source, delimiter, True)
    finally:
        csv.field_size_limit(before)


def _lists_actions(titles: Sequence[str]) -> bool:
    """Without a conversation beside it, an action is one for a person to take."""
    return "action" in map(str.lower, titles) and bool(re.search(r"(?i)conversation|session|thread", " ".join(titles)))


def _choose_sheet(path: Path, known: Collection[str], wanted: str) -> list[Line]:
    from evalmatrix.files.workbooks import Workbook

    book = Workbook(path)
    names = [name for name in book.sheets if column_name(name) == wanted] or book.sheets
    if wanted == "conversations":
        names = [name for name in names if not _OF_CALLS.search(name)] or names
    tables = {name: lines for name in names if _find_header(lines := book.lines(name), known)[0]}
    if len(tables) > 1:
        raise InputError(f"{path}: sheets {' and '.join(map(repr, tables))} could each be meant: name one {wanted!r}")
    chosen = next(iter(tables.values()), [])
    for name in book.sheets if wanted == "conversations" and chosen else ():
        lines = [] if name in tables else book.lines(name)
        titles = lines[0][1] if len(lines) > 1 else []
        if titles and (_OF_CALLS.search(name) or any(map(_OF_A_CALL.search, titles)) or _lists_actions(titles)):
            raise InputError(f"{path}: the sheet {name!r} looks like tool calls: put each in its conversation's rows")
        if titles == chosen[0][1]:
            raise InputError(f"{path}: the sheet {name!r} has the same columns as {names[0]!r}: join them in one")
    return chosen


def _rows(header: Line, lines: Iterable[Line]) -> Iterator[Row]:
    where, titles = header
    columns = [column_name(title) for title in titles]
    if twice := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise InputError(f"{where}: duplicate column {twice[0]!r}")
    for location, cells in lines:
        row: dict[str, Any] = {}
        for index, cell in enumerate(cells if cells != titles else ()):
            cell = cell.strip() if type(cell) is str else cell
            if cell == "":
                continue
            if index < len(columns) and columns[index]:
                row[columns[index]] = cell
            elif index or not str(cell).isdigit():  # pandas saves its row numbers in a first column with no title
                raise InputError(
                    f"{location}: cell {index + 1} has no column title above it. "
                    "If a cell holds the separator, as in 0,5 or a sentence, put quotes around it"
                )
        if row:
            yield location, row
