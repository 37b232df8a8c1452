"""Headed sections of plain text and tables, and how the terminal and a notebook lay them out."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from rich.console import Console
from rich.text import Text

from evalmatrix.render.console import printable, table_of
from evalmatrix.render.notebook import block, table, tag
from evalmatrix.results.formatting import json_data
from evalmatrix.text import counted

MOST_ROWS = 30


@dataclass
class Section:
    title: str
    lines: list[str] = field(default_factory=list)
    rows: list[dict[str, str]] = field(default_factory=list)
    left_out: int = 0  # rows

    @property
    def columns(self) -> list[str]:
        """Those that have something in them."""
        return [name for name in self.rows[0] if any(row[name] for row in self.rows)] if self.rows else []


def table_section(title: str, frame: pd.DataFrame, most: int = MOST_ROWS) -> Section:
    rows = [{name.replace("_", " "): cell_text(v) for name, v in row.items()} for row in json_data(frame.head(most))]
    return Section(title, rows=rows, left_out=len(frame) - len(rows))


def cell_text(value: Any) -> str:
    if isinstance(value, list):
        return value[0] if len(value) == 1 else counted(len(value), "scenario")
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def sections_html(sections: list[Section]) -> str:
    parts = []
    for section in sections:
        parts += [tag("h4", section.title)] if section.title else []
        parts += [tag("p", line) for line in section.lines]
        if section.rows:
            parts.append(table(section.columns, [[row[name] for name in section.columns] for row in section.rows]))
        if section.left_out:
            parts.append(tag("p", f"and {section.left_out:,} more"))
    return block(parts)


def print_sections(console: Console, sections: list[Section]) -> None:
    for number, section in enumerate(sections):
        if number:
            console.print()
        console.print(one_line(section.title), style="bold")
        for line in section.lines:
            console.print(one_line(line), soft_wrap=True)
        if section.rows:
            columns = section.columns
            rows = [[one_line(row[name]) for name in columns] for row in section.rows]
            console.print(table_of([one_line(name).plain for name in columns], rows))
        if section.left_out:
            console.print(f"and {section.left_out:,} more, which --json lists")


def one_line(text: str) -> Text:
    """A name with a line break in it must not pose as a line of the report."""
    return Text(printable(text).replace("\n", "\\n"))
