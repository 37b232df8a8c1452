"""Two runs, or two agents of one run, cell by cell; and the gate of a run that has a baseline."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from evalmatrix.errors import InputError
from evalmatrix.records import Run
from evalmatrix.results.formatting import change_text, percent
from evalmatrix.results.gate import (
    FAILED,
    MARGIN,
    PASSED,
    UNDECIDED,
    Gate,
    all_of,
    critical_gate,
    criticals_of,
    decide_rates,
    minimums_of,
    rerun_gate_against,
    with_critical,
)
from evalmatrix.results.scores import ScoreChange, compare_scores
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.tables import CriterionTables, Rate, RunTables, overall_rate, own_cells
from evalmatrix.spec.changes import Change, changes, check_name, edited, readers_of, with_edited_data
from evalmatrix.spec.criterion import GOAL
from evalmatrix.spec.matrix import Cell
from evalmatrix.spec.score import stored_scores
from evalmatrix.stats.intervals import ALPHA, Interval
from evalmatrix.stats.paired import Decision, PairedTest, moves, pair_cells, paired_test
from evalmatrix.stats.rates import CELL, COUNTS
from evalmatrix.stats.sequential import alpha_at
from evalmatrix.text import counted, some

_HOW_TO_PAIR = {
    "agent": " Name the two agents to compare.",
    "persona": " Give both runs the same personas and --sweep.",
}
_ROLES = {"judge": "judge", "user": "user model"}
# Those that can move a pass rate.
_SETTINGS = ("max_turns", "on_violation", "on_goal", "audit_at", "ground_truth", "traits", "habits")
_CRITERIA = "the criteria differ between the runs"
_WRITTEN = "written differently in the two runs"
_REDACTED = "redacted text differs between the runs"


@dataclass(frozen=True)
class Side:
    run_id: str
    agent: str | None  # None if agents are paired by name
    store: str
    pass_rate: Rate  # over the cells that both sides have
    unpaired_cells: int
    unpaired_not_passed: int  # cases in those cells


@dataclass(repr=False)
class ComparisonData:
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
    scores: list[ScoreChange]  # they have no say in the decision, but for a `min`
    warnings: list[str]
    changed_criteria: list[str]  # with any, the two pass rates do not measure the same thing
    critical: Gate | None  # if a critical criterion of the new side was broken or is unknown
    undone: Gate | None  # if it was below the base before its shards were run again

    def gate(self, allow_inconclusive: bool = False) -> Gate:
        """`allow_inconclusive` excuses too little data, and neither gaps in coverage nor changed criteria."""
        excused = allow_inconclusive and not (self.unknown or self.base.unpaired_cells or self.changed_criteria)
        codes = {"regressed": FAILED, "inconclusive": PASSED if excused else UNDECIDED}
        gate = with_critical(Gate(codes.get(self.decision, PASSED), f"{self.decision}: {self.reason}"), self.critical)
        return all_of([gate, self.undone]) if self.undone else gate

    @property
    def exit_code(self) -> int:
        return self.gate().exit_code


def compare(
    base: Snapshot, new: Snapshot, agents: tuple[str, str] | None = None, margin: float = MARGIN
) -> ComparisonData:
    if not 0 < margin < 1:
        raise InputError(f"the margin is a share between 0 and 1, such as 0.05 for five points, not {margin:g}")
    old, now = RunTables(base), RunTables(new)
    if base.run_id == new.run_id and (not agents or agents[0] == agents[1]):
        raise InputError(
            f"both sides are run {base.run_id}: name two runs from `evalmatrix runs`, or two agents of one run"
        )
    others = edited(base.run.details.tasks, new.run.details.tasks)  # task 7 of one log need not be task 7 of another
    for frame in (now.cells, now.cases) if others else ():
        frame.loc[frame["scenario"].isin(others), "scenario"] += " (another task)"
    names = agents or _sole_agents(old.cells, now.cells)
    base_cells, new_cells = (own_cells(m.cells, name) for m, name in zip((old, now), names, strict=True))
    shared = _shared_conversations(base, new) if names[0] == names[1] else set()
    fresh = [_without(shared, tables, cells) for tables, cells in ((old, base_cells), (now, new_cells))]
    all_shared = bool(shared) and pair_cells(fresh[0], fresh[1], CELL).empty
    pairs = _paired(base_cells, new_cells)
    alpha = _alpha(now)
    test = paired_test(pair_cells(fresh[0], fresh[1], CELL) if shared and not all_shared else pairs, margin, alpha)
    decision, reason = test.decision, _reason(test, margin)
    if all_shared:
        decision, reason = "inconclusive", "one side's conversations were all carried over, so they show nothing new"
    before, after = (
        _side(tables, cells, pairs, name)
        for tables, cells, name in zip((old, now), (base_cells, new_cells), names, strict=True)
    )
    if test.basis == "unknown" and test.difference and not all_shared:
        gaps = {"the new side": after.pass_rate.unknown, "the base": before.pass_rate.unknown}
        where = " and ".join(f"{counted(count, 'case')} of {side}" for side, count in gaps.items() if count)
        reason = f"coverage is incomplete: no verdict for {where}"
    warnings = _other_changes(old.run, now.run)
    if shared:
        warnings.append(
            f"{counted(len(shared), 'conversation')} carried over from the base are no evidence, and are left out"
        )
    if before.unpaired_cells:
        warnings.append(dropped := f"the new side lacks {counted(before.unpaired_cells, 'cell')} of the base")
        if decision != "regressed":
            decision, reason = "inconclusive", f"coverage is incomplete: {dropped}"
    if after.unpaired_cells:
        warnings.append(f"the base lacks {counted(after.unpaired_cells, 'cell')} of the new side, left out here")
    if changed := _changed_criteria(old.run, now.run, set(pairs["scenario"])):
        store = shlex.quote(before.store)
        decision = "inconclusive"
        reason = (
            f"{_CRITERIA} ({some(changed)}). Judge the baseline by today's, and compare with that run: "
            f"evalmatrix audit {base.run_id} --criteria {shlex.quote(_experiment_file(now.run))} --store {store}"
        )
    moved_cells = moves(pairs, CELL).query("change < 0 or change > 0").drop(columns="p")
    cases = [_cases_of(tables.cases, cells) for tables, cells in ((old, base_cells), (now, new_cells))]
    return ComparisonData(
        decision=decision,
        reason=reason,
        difference=None if all_shared else test.difference,
        difference_range=test.difference_range,
        unknown=test.unknown,
        detectable_drop=test.detectable_drop,
        scenarios=test.scenarios,
        confidence=1 - alpha,
        margin=margin,
        paired_cells=len(pairs),
        base=before,
        new=after,
        cells=_with_examples(moved_cells, CELL, *cases),
        criteria=_moved_criteria(_findings(old, cases[0]), _findings(now, cases[1])),
        scores=compare_scores(old, now, names, shared, alpha),
        warnings=warnings,
        changed_criteria=changed,
        critical=critical_gate(each for each in criticals_of(new) if names[1] in (None, each.agent)),
        undone=rerun_gate_against(base, new) if base.run_id != new.run_id else None,
    )


def gate_against(
    comparison: ComparisonData, results: Snapshot, min_pass_rate: float | None, allow_inconclusive: bool
) -> Gate:
    """The comparison with a baseline replaces the rule that all must pass. A minimum pass rate still applies."""
    overall, own = minimums_of(results.run.resolved, min_pass_rate)
    gates = [decide_rates(results, min_pass_rate, must_pass=False)] if own or overall is not None else []
    gates.append(comparison.gate(allow_inconclusive))
    if overall is None and (count := comparison.new.unpaired_not_passed):
        advice = "set a minimum pass rate, or make a new baseline"
        gates.append(Gate(UNDECIDED, f"{counted(count, 'case')} that the baseline lacks did not pass: {advice}"))
    return all_of(gates)


def check_baseline(baseline: Snapshot, cells: Sequence[Cell]) -> None:
    """Refuses a baseline that shares no cell with the run, before anything is paid for."""
    planned = pd.DataFrame([cell.key for cell in cells], columns=CELL)
    pairs_of_runs(RunTables(baseline).cells, planned.assign(**dict.fromkeys(COUNTS, 0)))


def pairs_of_runs(base: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    old, now = _sole_agents(base, new)
    return _paired(own_cells(base, old), own_cells(new, now))


def _shared_conversations(base: Snapshot, new: Snapshot) -> set[str]:
    """The cases whose conversation, with its verdict, was carried from one run into the other or into both."""
    columns = ["reused", "reused_from", "execution_id", "verdict"]
    old, now = (results.outcomes.set_index("case_id")[columns] for results in (base, new))
    both = old.join(now.add_suffix("_new"), how="inner")
    same = both["reused_from"].fillna(both["execution_id"]) == both["reused_from_new"].fillna(both["execution_id_new"])
    carried = both[["reused", "reused_new"]].eq("carried").fillna(False).any(axis=1)
    as_it_was = both["verdict"] == both["verdict_new"]  # a reviewer may since have overridden one side
    return set(both.index[same & carried & as_it_was])


def _without(case_ids: set[str], tables: RunTables, cells: pd.DataFrame) -> pd.DataFrame:
    """The cells without those cases in their counts."""
    if not case_ids:
        return cells
    left_out = tables.cases[tables.cases["case_id"].isin(case_ids)].groupby("cell")[COUNTS].sum()
    return cells.assign(**(cells[COUNTS] - left_out.reindex(cells.index, fill_value=0))).query("cases > 0")


def _reason(test: PairedTest, margin: float) -> str:
    if test.difference is None:
        return "no cell has a verdict on both sides"
    overall = f"the pass rate changed by {change_text(**vars(test.difference))}"
    if test.basis == "scenarios":
        fell = some([_fall(row) for row in test.fallen.to_dict("records")], 3)
        return (
            f"{fell}; overall {overall}" if test.decision == "regressed" else f"{fell}, on too few attempts to be sure"
        )
    within = f"within the margin of {100 * margin:g} points"
    endings = {"equivalent": f", {within}", "inconclusive": f": too few conversations to place it {within}"}
    return overall + endings.get(test.decision, "")


def _fall(row: dict[Any, Any]) -> str:
    agent = f" of agent {row['agent']}" if "agent" in row else ""
    return f"scenario {row['scenario']}{agent} fell from {percent(row['base'])} to {percent(row['new'])}"


def _other_changes(old: Run, now: Run) -> list[str]:
    """A warning for each kind of change, besides the agent, that could have moved the pass rate."""
    before, after = (
        r.resolved | {role: r.resolved.get(role) or r.resolved.get("model") for role in _ROLES} for r in (old, now)
    )
    found = changes(before, after, addresses=True)
    keys = {change.path[0] for change in found}
    warnings = []
    for role, label in _ROLES.items():
        if role in keys:
            names = [model.get("name") if isinstance(model, dict) else model for model in (before[role], after[role])]
            how = "in its settings" if names[0] == names[1] else f"({names[0] or 'none'}, then {names[1] or 'none'})"
            warnings.append(f"the {label} differs between the runs {how}")
    warnings += [f"`{key}` differs between the runs" for key in _SETTINGS if key in keys]
    listed: dict[str, set[str]] = {words: set() for words in (_CRITERIA, _WRITTEN, _REDACTED)}
    for change in found:
        for words, name in _parts_changed(change):
            listed[words].add(name)
    listed[_CRITERIA] = set(_changed_criteria(old, now))
    listed["worded differently in the two runs' variations"] = {
        name
        for name, briefs in old.details.briefs.items()
        if any(a != b for a, b in zip(briefs[1:], now.details.briefs.get(name, [])[1:], strict=False))
    }
    return warnings + [f"{words}: {some(sorted(parts))}" for words, parts in listed.items() if parts]


def _changed_criteria(old: Run, now: Run, scenarios: set[str] | None = None) -> list[str]:
    """The ids of what a verdict is decided by, where that differs in a scenario of both runs."""
    before, after = _deciders(old), _deciders(now)
    code = set(edited(old.details.functions, now.details.functions))
    code |= with_edited_data(old.details.check_data, now.details.check_data)
    readers = readers_of(edited(old.details.files, now.details.files), old.details.check_files, now.details.check_files)
    changed = set()
    for name in before.keys() & after.keys() & (before.keys() if scenarios is None else scenarios):
        if before[name] != after[name]:
            changed |= {change.path[1] for change in changes({"criteria": before[name]}, {"criteria": after[name]})}
        changed |= {id_ for id_ in after[name] if code and check_name(name, id_) in code}
        changed |= {id_ for id_, each in after[name].items() if (each.get("check") or each).get("python") in readers}
    return sorted(changed)


def _deciders(run: Run) -> dict[str, dict[str, Any]]:
    """By scenario and id: the criteria and scores that can fail it, and its goal if a pass needs that."""
    found = {}
    for scenario in run.resolved.get("scenarios") or []:
        listed = (*(scenario.get("criteria") or []), *(run.resolved.get("criteria") or []))
        # Critical and major criteria fail the same conversations.
        criteria = {c["id"]: c | {"severity": None} for c in listed if c.get("severity") != "minor"}
        criteria |= {name: s for name, s in stored_scores(run.resolved, scenario).items() if s.get("min") is not None}
        if scenario.get("control") or not criteria:
            criteria[GOAL] = {"check": scenario.get("goal_check"), "id": GOAL}
            criteria[GOAL]["description"] = None if scenario.get("goal_check") else scenario.get("goal")
        checks = [each.get("check") or {} for each in criteria.values()]
        if any(not check or check.get("python") for check in checks):  # the judge and Python checks are given it
            truths = (run.resolved.get("ground_truth"), scenario.get("ground_truth"))
            criteria["ground_truth"] = {"id": "ground_truth", "text": " ".join(" ".join(filter(None, truths)).split())}
        found[scenario["name"]] = criteria
    return found


def _experiment_file(run: Run) -> str:
    source = run.resolved.get("source")
    return shown_path(Path(source)) if source else "FILE"


def shown_path(path: Path) -> str:
    """Reports hold no absolute path."""
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name


def _parts_changed(change: Change) -> list[tuple[str, str]]:
    """The warning that a change belongs under, with the names for it. What only one run has is not paired."""
    match change.path:
        case ("scenarios" | "personas" as kind, name, key, *_) if key not in ("tags", "criteria", "scores"):
            return [(_WRITTEN, f"{kind.removesuffix('s')} {name}")]
        case ("redacted", place) if change.before and change.after and not place.startswith("agent"):
            return [(_REDACTED, place)]
    return []


def _alpha(tables: RunTables) -> float:
    cap = tables.run.details.until_decided
    return alpha_at(int(tables.cases["attempt"].max()) + 1, cap) if cap else ALPHA


def _sole_agents(base: pd.DataFrame, new: pd.DataFrame) -> tuple[str | None, str | None]:
    """Two runs of one agent each are paired whatever the agents are called. Otherwise they are paired by name."""
    old, now = base["agent"].unique(), new["agent"].unique()
    return (old[0], now[0]) if len(old) == len(now) == 1 else (None, None)


def _paired(base: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    pairs = pair_cells(base, new, CELL)
    if pairs.empty:
        apart = [name for name in CELL if not set(base[name]) & set(new[name])] or ["cell"]
        hint = _HOW_TO_PAIR.get(apart[0], "")
        raise InputError(f"the two sides have no {apart[0]} in common, so there is nothing to compare.{hint}")
    return pairs


def _side(tables: RunTables, cells: pd.DataFrame, pairs: pd.DataFrame, agent: str | None) -> Side:
    shared = cells.merge(pairs[CELL])
    not_passed = int((cells["cases"] - cells["passed"]).sum() - (shared["cases"] - shared["passed"]).sum())
    path = shown_path(tables.results.store)
    return Side(tables.run.run_id, agent, path, overall_rate(shared), len(cells) - len(shared), not_passed)


def _cases_of(cases: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    own = cases[cases["cell"].isin(cells.index)]
    return own.assign(agent=own["cell"].map(cells["agent"]))


def _findings(tables: RunTables, cases: pd.DataFrame) -> pd.DataFrame:
    criteria = CriterionTables(tables)
    findings = criteria.findings.join(criteria.listed["criterion_id"], on="criterion")
    return findings[["row", "criterion_id", *COUNTS]].join(cases[[*CELL, "case_id"]], on="row", how="inner")


def _moved_criteria(base: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    cell, keys = [*CELL, "criterion_id"], ["agent", "scenario", "criterion_id"]
    counts = [findings.groupby(cell, sort=False)[COUNTS].sum().reset_index() for findings in (base, new)]
    return _with_examples(
        moves(pair_cells(counts[0], counts[1], cell), keys).query("change < 0 or change > 0"), keys, base, new
    )


def _with_examples(moved: pd.DataFrame, keys: list[str], base: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """Adds a case that failed on the worse side, and one of the same cell that passed on the better."""
    moved = moved.assign(fell=moved["change"] < 0)
    cell, sides = list(dict.fromkeys([*keys, *CELL])), []
    for side, cases, outcome_if_fell in (("base", base, "passed"), ("new", new, "failed")):
        known = cases[cases["passed"] + cases["failed"] > 0]
        examples = known[cell].assign(fell=known[outcome_if_fell] > 0, **{f"{side}_case": known["case_id"]})
        sides.append(examples.drop_duplicates([*cell, "fell"]))
    pairs = sides[0].merge(sides[1]).drop_duplicates([*keys, "fell"])
    moved = moved.merge(pairs[[*keys, "fell", "base_case", "new_case"]], how="left")
    return moved.drop(columns=["fell"] if moved["agent"].ne("").any() else ["fell", "agent"])
