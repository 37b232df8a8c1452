"""The summary's two tables: personas against scenarios, and the scenarios. Each shows its worst rows that fit."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from evalmatrix.render.console import STYLES, printable, table_of
from evalmatrix.results.summary import Counts, ScenarioSummary, Summary
from evalmatrix.text import counted, natural, short_name, shorten, some

K = TypeVar("K", bound=tuple[str, ...])
_GAP, _WIDEST_NAME, _WIDEST_HEADING = 3, 36, 20  # columns

# The table by scenario, between its names and its failed criteria.
_FIGURES: dict[str, Callable[[ScenarioSummary], str]] = {
    "variations": lambda row: str(row.variations) if row.variations > 1 else "",
    "passed": lambda row: f"{row.counts.passed:,} of {row.counts.cases:,}",
    "no verdict": lambda row: f"{row.counts.undecided:,}" if row.counts.undecided else "",
    "turns": lambda row: "" if row.mean_turns is None else f"{row.mean_turns:.1f}",
    "median turn": lambda row: "" if row.median_turn_ms is None else f"{row.median_turn_ms:,.0f} ms",
}


class Fitted(NamedTuple):
    table: Table
    left_out: list[str]  # as in `12 scenarios`


def has_grid(summary: Summary) -> bool:
    """With one persona, a grid would only repeat the table by scenario."""
    return len(summary.base_personas) > 1


def is_swept(summary: Summary) -> bool:
    return all(persona.startswith(f"{base}[") for persona, base in summary.base_personas.items())


def grid_of(summary: Summary, width: int, most_rows: int) -> Fitted:
    """A sweep's rows are its points, each over all the written personas."""
    swept, bases = is_swept(summary), summary.base_personas
    several = len(set(bases.values())) > 1
    # A short name keeps its written persona where there is only one, so that `--filter` takes it as it is shown.
    row_of = {
        name: name.removeprefix(base) if swept and (several or short_name(name) == name) else name
        for name, base in bases.items()
    }
    cells: defaultdict[tuple[str, str, str], Counts] = defaultdict(Counts)
    for (agent, persona, scenario), counts in summary.cells.items():
        cells[row_of[persona], agent, scenario] += counts
    critical = [(row_of[persona], agent, scenario) for agent, persona, scenario in _critical_cells(summary)]
    rows = _worst_first(((key[:2], counts) for key, counts in cells.items()), (key[:2] for key in critical))
    scenarios = _worst_first(((key[2:], counts) for key, counts in cells.items()), (key[2:] for key in critical))
    shown = rows[:most_rows]
    if swept and shown == rows:  # a whole sweep reads best in the order of its levels
        shown.sort(key=_in_order)

    columns: list[list[Text]] = [_column("sweep" if swept else "persona", (_row_name(name) for name, _ in shown))]
    if summary.several_agents:
        columns.append(_column("agent", (shorten(agent, _WIDEST_HEADING) for _, agent in shown)))
    fixed = len(columns)
    for (scenario,) in scenarios:
        texts = (_cell_text(cells.get((*row, scenario))) for row in shown)
        column = _column(shorten(scenario, _WIDEST_HEADING), texts)
        if len(columns) > fixed and _width([*columns, column]) > width:
            break
        columns.append(column)
    left_out = _more(len(rows) - len(shown), "row") + _more(len(scenarios) + fixed - len(columns), "column")
    return Fitted(_table(columns), left_out)


def scenario_table(summary: Summary, width: int, most_rows: int) -> Fitted:
    ordered = _worst_first(
        (((name, agent), row.counts) for (agent, name), row in summary.scenarios.items()),
        ((scenario, agent) for agent, _, scenario in _critical_cells(summary)),
    )
    shown = ordered[:most_rows]
    rows = [summary.scenarios[agent, name] for name, agent in shown]
    columns = [_column("scenario", (shorten(name, _WIDEST_NAME) for name, _ in shown))]
    if summary.several_agents:
        columns.append(_column("agent", (shorten(agent, _WIDEST_HEADING) for _, agent in shown)))
    columns += [_column(title, map(figure, rows)) for title, figure in _FIGURES.items() if any(map(figure, rows))]
    # Where the names are long, the figures on the right give way to the failures.
    if any(failures := [bool(row.failed_criteria or row.counts.failed) for row in rows]):
        while _width(columns) + _GAP + _WIDEST_HEADING > width and columns[-1][0].plain in ("turns", "median turn"):
            columns.pop()
        room = max(width - _width(columns) - _GAP, _WIDEST_HEADING)
        texts = (
            rules_text(summary, row.failed_criteria, room) or "goal not achieved" * failed
            for row, failed in zip(rows, failures, strict=True)
        )
        columns.append(_column("failed criteria", (shorten(text, room) for text in texts)))
    return Fitted(_table(columns), _more(len(ordered) - len(shown), "row" if summary.several_agents else "scenario"))


def rules_text(summary: Summary, broken: Mapping[str, int], room: int) -> str:
    """As many of the broken criteria as fit, by severity and then by count."""
    marks = {"critical": "CRITICAL ", "major": "", "minor": "minor "}
    names = [
        f"{marks[summary.severities[id_]]}{shorten(id_, 60)} ({broken[id_]:,})" for id_ in summary.worst_of(broken)
    ]
    for count in range(min(len(names), room // _GAP), 0, -1):
        text = some(names, count)
        if cell_len(text) <= room or count == 1:
            return text
    return ""


def _critical_cells(summary: Summary) -> list[tuple[str, str, str]]:
    failures = (failure for failure in summary.failures if failure.severity == "critical")
    return [(cell.agent, cell.persona, cell.scenario) for failure in failures for cell in failure.cells if cell.broken]


def _worst_first(counted_keys: Iterable[tuple[K, Counts]], critical: Iterable[K]) -> list[K]:
    totals: defaultdict[K, Counts] = defaultdict(Counts)
    for key, counts in counted_keys:
        totals[key] += counts
    first = set(critical)

    def rank(key: K) -> tuple[bool, float, float]:
        counts = totals[key]
        return key not in first, -counts.failed / counts.cases, -counts.undecided / counts.cases

    return sorted(totals, key=lambda key: (rank(key), _in_order(key)))


def _in_order(key: tuple[str, ...]) -> list[list[tuple[str, float]]]:
    return [natural(name) for name in key]


def _row_name(name: str) -> str:
    short = short_name(name)
    return shorten(short[1:-1] if short.startswith("[") and short.endswith("]") else short, _WIDEST_NAME + 12)


def _cell_text(cell: Counts | None) -> Text:
    if cell is None:
        return Text()
    state = "fail" if cell.failed else "unknown" if cell.unknown else "missing" if cell.missing else "pass"
    if cell.cases == 1 or not cell.decided:
        return Text("FAIL" if state == "fail" else state, STYLES[state])
    return Text(f"{cell.passed}/{cell.decided}" + (f" +{cell.undecided}?" if cell.undecided else ""), STYLES[state])


def _column(title: str, cells: Iterable[str | Text]) -> list[Text]:
    return [cell if isinstance(cell, Text) else Text(printable(cell)) for cell in (title, *cells)]


def _width(columns: Sequence[list[Text]]) -> int:
    return sum(max(text.cell_len for text in column) + _GAP for column in columns) - _GAP


def _table(columns: Sequence[list[Text]]) -> Table:
    titles, *rows = zip(*columns, strict=True)
    return table_of([title.plain for title in titles], rows)


def _more(count: int, noun: str) -> list[str]:
    return [counted(count, f"more {noun}")] * bool(count)
