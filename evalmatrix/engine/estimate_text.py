"""What `--dry-run` prints."""

from collections.abc import Callable

from rich.console import Console

from evalmatrix.engine.estimate import Estimate, Range
from evalmatrix.render.console import printable, table_of
from evalmatrix.render.wording import dollars
from evalmatrix.text import counted

_MOST_ROWS = 200


def print_estimate(console: Console, estimate: Estimate) -> None:
    cells = estimate.cells
    console.print(table_of(["agent", "persona", "scenario", "cases"], (list(c.values()) for c in cells[:_MOST_ROWS])))
    if len(cells) > _MOST_ROWS:
        console.print(f"and {len(cells) - _MOST_ROWS:,} more cells: --json lists them all")
    console.print()
    if estimate.roles:
        rows = ([r.role, r.model, _span(r.calls), _span(r.tokens), _span(r.cost, dollars)] for r in estimate.roles)
        console.print(table_of(["role", "model", "calls", "tokens", "cost"], rows))
        console.print()
    lines = [
        f"{estimate.experiment}: {counted(estimate.cases, 'case')} in {counted(len(cells), 'cell')}, "
        f"{_span(estimate.agent_turns)} agent turns",
        f"estimate: {_span(estimate.calls)} model calls, {_span(estimate.tokens)} tokens, "
        f"cost {_span(estimate.cost, dollars)}",
        *(f"note: {note}" for note in estimate.notes),
        "Dry run: nothing was called or stored.",
    ]
    console.print(printable("\n".join(lines)), soft_wrap=True)


def _span(span: Range | None, show: Callable[[float], str] = "{:,.0f}".format) -> str:
    return "unknown (no price)" if span is None else " to ".join(dict.fromkeys((show(span.low), show(span.high))))
