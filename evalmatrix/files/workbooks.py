"""The sheets of an Excel workbook, as the text that their cells show."""

import io
import re
import warnings
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.worksheet.cell_range import CellRange

from evalmatrix.errors import InputError
from evalmatrix.files.documents import read_bytes
from evalmatrix.files.limits import MAX_CELLS, MAX_UNPACKED_BYTES, MB
from evalmatrix.files.locations import Formatted, Line, Location
from evalmatrix.text import as_cell

_PLAIN_FORMATS = ("General", "@", "0", "yyyy-mm-dd")


class Workbook:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._content = read_bytes(path)
        self._book = self._open(data_only=False)
        self.sheets: list[str] = [sheet.title for sheet in self._book.worksheets if sheet.sheet_state == "visible"]

    def lines(self, name: str) -> list[Line]:
        sheet = self._book[name]
        self._refuse_too_many(sheet.max_row * sheet.max_column)
        source = f"{self.path}, sheet {name!r}"
        grid = [[self._text(cell, source) for cell in row] for row in sheet.iter_rows()]
        for merged in sheet.merged_cells.ranges:
            # A cell that is merged downwards stands for each of its rows.
            for row in grid[merged.min_row : merged.max_row]:
                row[merged.min_col - 1] = grid[merged.min_row - 1][merged.min_col - 1]
        return [(Location(source, number, unit="row"), row) for number, row in enumerate(grid, 1) if any(row)]

    @cached_property
    def _computed(self) -> Any:
        return self._open(data_only=True)

    def _open(self, data_only: bool) -> Any:
        try:
            self._check_size()
            with warnings.catch_warnings(action="ignore"):  # about styles and drop-down lists
                return openpyxl.load_workbook(io.BytesIO(self._content), data_only=data_only, keep_links=False)
        except InputError:
            raise
        except Exception as error:  # openpyxl lets through whatever the zip and XML readers raise
            raise InputError(f"{self.path}: not an xlsx workbook, or protected by a password ({error})") from None

    def _check_size(self) -> None:
        with zipfile.ZipFile(io.BytesIO(self._content)) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{self.path}: unpacks to more than {MAX_UNPACKED_BYTES // MB} MB, which is the limit")
            for part in archive.namelist():
                # Loading makes an object for every merged cell.
                sizes = [
                    CellRange(ref.decode()).size for ref in re.findall(rb'mergeCell ref="(.+?)"', archive.read(part))
                ]
                self._refuse_too_many(sum(size["rows"] * size["columns"] for size in sizes))

    def _refuse_too_many(self, cells: int) -> None:
        if cells > MAX_CELLS:
            raise InputError(
                f"{self.path}: a sheet spans more than {MAX_CELLS:,} cells, which is the limit. "
                "Delete its unused rows and columns"
            )

    def _text(self, cell: Any, source: str) -> str:
        if cell.data_type == "f":
            cell = self._computed[cell.parent.title][cell.coordinate]
            if cell.value is None and cell.data_type == "n":
                raise InputError(f"{source}, cell {cell.coordinate}: the formula has no saved value. Open and save it")
        if cell.data_type == "e":
            raise InputError(f"{source}, cell {cell.coordinate}: holds the error {cell.value}")
        if type(cell.value) is int and not cell.number_format.strip("0"):
            return str(cell.value).zfill(len(cell.number_format))
        if type(cell.value) in (int, float) and cell.number_format.endswith("%"):
            return f"{as_cell(cell.value * 100.0)}%"
        is_as_shown = isinstance(cell.value, str | bool | None) or cell.number_format in _PLAIN_FORMATS
        return (str if is_as_shown else Formatted)(as_cell(cell.value))
