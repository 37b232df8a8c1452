"""Two runs, or two agents of one run, cell by cell."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from evalmatrix.errors import InputError, suggest
from evalmatrix.render.display import sections_html
from evalmatrix.render.sections import Section, comparison_sections
from evalmatrix.results.cells import CELL, COUNTS, Matrix
from evalmatrix.results.criteria import Criteria
from evalmatrix.results.drift import differences, other_wordings
from evalmatrix.results.gate import FAILED, MARGIN, PASSED, UNDECIDED, Gate
from evalmatrix.results.paired import Decision, moves, pair_cells, rule
from evalmatrix.results.plain import plain
from evalmatrix.results.rates import Rate, overall_rate
from evalmatrix.results.results import Results
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.stats.intervals import ALPHA, Interval
from evalmatrix.stats.sequential import alpha_at
from evalmatrix.store.reader import exists, past_replays
from evalmatrix.text import counted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HOW_TO_PAIR = {
    "agent": " Name the two agents to compare.",
    "persona": " Give both runs the same personas and --sweep.",
}


@dataclass(frozen=True)
class Side:
    run_id: str
    agent: str | None  # None if agents are paired by name
    store: str
    pass_rate: Rate  # over the cells that both sides have
    unpaired_cells: int
    unpaired_not_passed: int  # cases in those cells


@dataclass(repr=False)
class Comparison:
    decision: Decision
    reason: str
    difference: Interval | None  # new minus base; None if no cell has a verdict on both sides
    difference_range: tuple[float, float]
    confidence: float  # above 0.95 if the new run could have stopped early
    unknown: int
    margin: float
    detectable_drop: float | None
    paired_cells: int
    base: Side
    new: Side
    scenarios: pd.DataFrame
    cells: pd.DataFrame  # those that moved, each with a case from either side to read
    criteria: pd.DataFrame  # likewise
    warnings: list[str]

    def gate(self, allow_inconclusive: bool = False) -> Gate:
        """`allow_inconclusive` excuses too little data. It does not excuse cases that have no verdict."""
        excused = allow_inconclusive and not self.unknown
        codes = {"regressed": FAILED, "inconclusive": PASSED if excused else UNDECIDED}
        return Gate(codes.get(self.decision, PASSED), f"{self.decision}: {self.reason}")

    @property
    def exit_code(self) -> int:
        return self.gate().exit_code

    def to_dict(self) -> dict[str, Any]:
        return dict(plain(self), difference=plain(self.difference) or dict.fromkeys(("estimate", "low", "high")))

    def plot(self) -> "Figure":
        """Each scenario's pass rate before and after."""
        from evalmatrix.render.plots import plot_comparison

        return plot_comparison(self)

    def __repr__(self) -> str:
        return "\n".join([self.gate().reason, *self.warnings])

    def _repr_html_(self) -> str:
        return sections_html([*comparison_sections(self), Section("Decision", [self.gate().reason])])


def load_baseline(spec: str | Path, store: Path) -> Results:
    """The latest run of another store file, or the run of `store` that an id, a prefix or `latest` names."""
    path = Path(spec).expanduser()
    if isinstance(spec, Path) or path.suffix or len(path.parts) > 1 or (not path.is_dir() and exists(path)):
        if not exists(path):
            raise InputError(f"there is no store at {path} to compare with")
        return Results(path, past_replays(path, "latest"))
    return Results(store, past_replays(store, spec))


def compare(base: Snapshot, new: Snapshot, agents: tuple[str, str] | None = None, margin: float = MARGIN) -> Comparison:
    if not 0 < margin < 1:
        raise InputError(f"the margin is a share between 0 and 1, such as 0.05 for five points, not {margin:g}")
    old, now = Matrix(base), Matrix(new)
    if base.run_id == new.run_id and (not agents or agents[0] == agents[1]):
        raise InputError(
            f"both sides are run {base.run_id}: name two runs from `evalmatrix runs`, or two agents of one run"
        )
    names = agents or _sole_agents(old.cells, now.cells)
    base_cells, new_cells = (own_cells(m.cells, name) for m, name in zip((old, now), names, strict=True))
    pairs = _paired(base_cells, new_cells)
    alpha = _alpha(now)
    ruling = rule(pairs, margin, alpha)
    before, after = (
        _side(matrix, cells, pairs, name)
        for matrix, cells, name in zip((old, now), (base_cells, new_cells), names, strict=True)
    )
    warnings = differences(old.run.resolved, now.run.resolved) + other_wordings(old.run.details, now.run.details)
    if before.unpaired_cells:
        warnings.append(dropped := f"the new side lacks {counted(before.unpaired_cells, 'cell')} of the base")
        if ruling.decision in ("improved", "equivalent"):
            ruling = replace(ruling, decision="inconclusive", reason=f"coverage is incomplete: {dropped}")
    if after.unpaired_cells:
        warnings.append(f"the base lacks {counted(after.unpaired_cells, 'cell')} of the new side, left out here")
    moved_cells = moves(pairs, CELL).query("change < 0 or change > 0").drop(columns="p")
    cases = [_cases_of(matrix.cases, cells) for matrix, cells in ((old, base_cells), (now, new_cells))]
    return Comparison(
        **vars(ruling),
        confidence=1 - alpha,
        margin=margin,
        paired_cells=len(pairs),
        base=before,
        new=after,
        cells=_with_examples(moved_cells, CELL, *cases),
        criteria=_moved_criteria(_findings(old, cases[0]), _findings(now, cases[1])),
        warnings=warnings,
    )


def pairs_of_runs(base: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    old, now = _sole_agents(base, new)
    return _paired(own_cells(base, old), own_cells(new, now))


def _alpha(matrix: Matrix) -> float:
    cap = matrix.run.details.until_decided
    return alpha_at(int(matrix.cases["attempt"].max()) + 1, cap) if cap else ALPHA


def _sole_agents(base: pd.DataFrame, new: pd.DataFrame) -> tuple[str | None, str | None]:
    """Two runs of one agent each are paired whatever the agents are called. Otherwise they are paired by name."""
    old, now = base["agent"].unique(), new["agent"].unique()
    return (old[0], now[0]) if len(old) == len(now) == 1 else (None, None)


def own_cells(cells: pd.DataFrame, agent: str | None) -> pd.DataFrame:
    """The cells of one agent, without its name so that they pair with another's; or all cells."""
    if agent is None:
        return cells
    if not (own := cells["agent"] == agent).any():
        raise InputError(f"the run has no agent {agent!r}. {suggest(agent, cells['agent'].unique())}")
    return cells[own].assign(agent="")


def _paired(base: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    pairs = pair_cells(base, new, CELL)
    if pairs.empty:
        apart = [name for name in CELL if not set(base[name]) & set(new[name])] or ["cell"]
        hint = _HOW_TO_PAIR.get(apart[0], "")
        raise InputError(f"the two sides have no {apart[0]} in common, so there is nothing to compare.{hint}")
    return pairs


def _side(matrix: Matrix, cells: pd.DataFrame, pairs: pd.DataFrame, agent: str | None) -> Side:
    shared = cells.merge(pairs[CELL])
    not_passed = int((cells["cases"] - cells["passed"]).sum() - (shared["cases"] - shared["passed"]).sum())
    store = matrix.results.store
    path = str(store.relative_to(Path.cwd()) if store.is_relative_to(Path.cwd()) else store)
    return Side(matrix.run.run_id, agent, path, overall_rate(shared), len(cells) - len(shared), not_passed)


def _cases_of(cases: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    own = cases[cases["cell"].isin(cells.index)]
    return own.assign(agent=own["cell"].map(cells["agent"]))


def _findings(matrix: Matrix, cases: pd.DataFrame) -> pd.DataFrame:
    criteria = Criteria(matrix)
    findings = criteria.findings.join(criteria.listed["criterion_id"], on="criterion")
    return findings[["row", "criterion_id", *COUNTS]].join(cases[[*CELL, "case_id"]], on="row", how="inner")


def _moved_criteria(base: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    cell, keys = [*CELL, "criterion_id"], ["agent", "scenario", "criterion_id"]
    counts = [findings.groupby(cell, sort=False)[COUNTS].sum().reset_index() for findings in (base, new)]
    return _with_examples(
        moves(pair_cells(counts[0], counts[1], cell), keys).query("change < 0 or change > 0"), keys, base, new
    )


def _with_examples(moved: pd.DataFrame, keys: list[str], base: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """Adds a case that failed on the worse side and one that passed on the better."""
    moved = moved.assign(fell=moved["change"] < 0)
    for side, cases, outcome_if_fell in (("base", base, "passed"), ("new", new, "failed")):
        known = cases[cases["passed"] + cases["failed"] > 0]
        examples = known[keys].assign(fell=known[outcome_if_fell] > 0, **{f"{side}_case": known["case_id"]})
        moved = moved.merge(examples.drop_duplicates([*keys, "fell"]), how="left")
    return moved.drop(columns=["fell"] if moved["agent"].ne("").any() else ["fell", "agent"])
