"""Plain tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from evalmatrix.render.console import printable

# Blue and orange, which stay apart for those who confuse red and green.
STYLES = {"pass": "blue", "fail": "bold dark_orange", "unknown": "magenta", "missing": "magenta"}


def table_of(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(Text(printable(header)), overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(str(cell))) for cell in row))
    return table


def dollars(amount: float) -> str:
    return (
        f"${amount:,.2f}" if amount >= 1 or amount == 0 else f"${amount:.4f}" if amount >= 0.0001 else "under $0.0001"
    )
