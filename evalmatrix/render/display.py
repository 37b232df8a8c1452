"""Results, analyses and comparisons in a notebook."""

from typing import TYPE_CHECKING

from evalmatrix.render.html_parts import block, table, tag
from evalmatrix.render.sections import Section, rates_section
from evalmatrix.results.cells import Matrix
from evalmatrix.results.rates import overall_rate, rate_table

if TYPE_CHECKING:
    from evalmatrix.results.results import Results


def results_html(results: "Results") -> str:
    if len(results.runs) != 1 or results.coverage.empty:
        return block([tag("p", repr(results))])
    cells = Matrix(results).cells
    by = ["agent", "scenario"] if cells["agent"].nunique() > 1 else ["scenario"]
    lines = [f"Pass rate, with a 95% interval for this matrix run again: {overall_rate(cells)}"]
    title = f"Run {results.run_id} of {results.run.experiment}"
    return sections_html([Section(title, lines), rates_section("", rate_table(cells, by))])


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
