"""An analysis in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from evalmatrix.render.console import printable
from evalmatrix.render.sections import Section, analysis_sections
from evalmatrix.results.analyze import Analysis


def print_analysis(console: Console, analysis: Analysis) -> None:
    print_sections(console, analysis_sections(analysis))


def print_sections(console: Console, sections: list[Section]) -> None:
    for number, section in enumerate(sections):
        if number:
            console.print()
        console.print(one_line(section.title), style="bold")
        for line in section.lines:
            console.print(one_line(line), soft_wrap=True)
        if section.rows:
            table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for name in section.columns:
                table.add_column(one_line(name), overflow="fold")
            for row in section.rows:
                table.add_row(*(one_line(row[name]) for name in section.columns))
            console.print(table)
        if section.left_out:
            console.print(f"and {section.left_out:,} more, which --json lists")


def one_line(text: str) -> Text:
    """A name with a line break in it must not pose as a line of the report."""
    return Text(printable(text).replace("\n", "\\n"))
