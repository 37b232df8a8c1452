"""Printing to a terminal, where transcript text must never act as markup or as an escape code."""

import re
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Blue and orange, which stay apart for those who confuse red and green.
STYLES = {"pass": "blue", "fail": "bold dark_orange", "unknown": "magenta", "missing": "magenta"}
_NARROWEST = 20  # columns that are worth wrapping text into
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text with each control character spelt out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def new_console(*, stderr: bool = False) -> Console:
    # A log has no width to fit, and wrapped lines are hard to search.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 200
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def table_of(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(Text(printable(header)), overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(str(cell))) for cell in row))
    return table


def print_labelled(console: Console, label: str, text: str, style: str) -> None:
    console.print(Text.assemble((printable(label), style), " ", hanging(console, text, len(label) + 1)), soft_wrap=True)


def hanging(console: Console, text: str, indent: int) -> str:
    """Printable, with its later lines indented so that none can pass for a label. A terminal gets whole words."""
    lines = printable(text).split("\n")
    if console.is_terminal and (room := console.width - indent) >= _NARROWEST:
        lines = [part.plain.rstrip() for line in lines for part in Text(line).wrap(console, room, overflow="fold")]
    return f"\n{' ' * indent}".join(lines)
