"""What `--dry-run` prints."""

from collections.abc import Callable

from rich.console import Console

from evalmatrix.engine.estimate import Estimate, Range, RoleEstimate
from evalmatrix.engine.preview import Preview
from evalmatrix.render.console import printable, table_of
from evalmatrix.render.transcript import transcript_text
from evalmatrix.render.wording import dollars
from evalmatrix.text import counted, shorten

_MOST_ROWS = 200
_SAMPLE_MESSAGES, _LONGEST_TEXT, _LONGEST_LIST = 30, 300, 600


def print_estimate(console: Console, estimate: Estimate) -> None:
    cells = estimate.cells
    if cells:
        listed = (list(cell.values()) for cell in cells[:_MOST_ROWS])
        console.print(table_of(["agent", "persona", "scenario", "cases"], listed))
        if len(cells) > _MOST_ROWS:
            console.print(f"and {len(cells) - _MOST_ROWS:,} more cells: --json lists them all")
        console.print()
    if estimate.roles:
        rows = ([r.role, r.model, _span(r.calls), _span(r.tokens), _span(r.cost, dollars)] for r in estimate.roles)
        console.print(table_of(["role", "model", "calls", "tokens", "cost"], rows))
        console.print()
    lines = [
        f"{estimate.experiment}: {counted(estimate.cases, 'case')} in {counted(len(cells), 'cell')}, "
        f"{_span(estimate.agent_turns)} agent turns"
        if cells
        else f"{estimate.experiment}: no case would be played",
        f"estimate: {_span(estimate.calls)} model calls, {_span(estimate.tokens)} tokens, "
        f"cost {_span(estimate.cost, dollars)}",
        *(f"note: {note}" for note in estimate.notes),
        "Dry run: nothing was called or stored.",
    ]
    console.print(printable("\n".join(lines)), soft_wrap=True)


def print_preview(console: Console, seen: Preview) -> None:
    more = len(seen.sample) - _SAMPLE_MESSAGES
    lines = [
        f"sample: {seen.sample_name}",
        transcript_text(seen.sample[:_SAMPLE_MESSAGES], longest=_LONGEST_TEXT),
        *([f"and {counted(more, 'more message')}"] if more > 0 else []),
        "",
        f"read: {counted(seen.conversations, 'conversation')}, {counted(seen.turns, 'turn')}, "
        f"{counted(seen.replies, 'agent message')}, {counted(seen.tool_calls, 'tool call')}",
        f"with no normal end: {seen.unfinished:,}; with ground truth: {seen.with_ground_truth:,}",
    ]
    named = {
        "tools called": [f"{name} ({count:,})" for name, count in seen.tools.items()],
        "fields kept": seen.fields,
        "keys not used": seen.unused_keys,
    }
    lines += [f"{label}: {shorten(', '.join(names), _LONGEST_LIST) or 'none'}" for label, names in named.items()]
    lines.append(f"estimate: {_role_sentence(seen.judge) if seen.judge else 'no judge is named, so no model calls'}")
    console.print(printable("\n".join([*lines, "Dry run: nothing was called or stored."])), soft_wrap=True)


def _role_sentence(role: RoleEstimate) -> str:
    return f"{_span(role.calls)} calls to {role.model}, {_span(role.tokens)} tokens, cost {_span(role.cost, dollars)}"


def _span(span: Range | None, show: Callable[[float], str] = "{:,.0f}".format) -> str:
    return "unknown (no price)" if span is None else " to ".join(dict.fromkeys((show(span.low), show(span.high))))
