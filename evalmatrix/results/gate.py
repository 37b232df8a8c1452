"""Whether a run passes, whatever its missing and unknown cases would have been."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from evalmatrix.errors import InputError
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.text import counted

PASSED, FAILED, UNDECIDED = 0, 1, 2
MARGIN = 0.05  # how far apart two pass rates can be and still count as equivalent


@dataclass(frozen=True)
class Gate:
    exit_code: int
    reason: str

    @property
    def passed(self) -> bool:
        return self.exit_code == PASSED


def tally(results: Snapshot, by: list[str]) -> pd.DataFrame:
    """Counts of `passed`, `failed`, `unknown`, `missing` and all `cases`, for each group of the cases asked for."""
    keys = ["run_id", "case_id"]
    cases = results.coverage.merge(results.outcomes[[*keys, "verdict"]], on=keys, how="left")
    verdict = cases["verdict"].fillna("missing")
    names = {"passed": "pass", "failed": "fail", "unknown": "unknown", "missing": "missing"}
    flags = pd.DataFrame({column: (verdict == value).astype(int) for column, value in names.items()}).assign(cases=1)
    return flags.groupby([cases[column] for column in by], sort=False, dropna=False).sum()


def minimums_of(resolved: dict[str, Any], overall: float | None = None) -> tuple[float | None, dict[str, float]]:
    """The overall minimum pass rate, which is the experiment's unless one is given, and the scenarios' own."""
    if overall is not None and not 0 <= overall <= 1:
        raise InputError(f"the minimum pass rate is a share from 0 to 1, such as 0.9, not {overall:g}")
    own = {s["name"]: s["min_pass_rate"] for s in resolved.get("scenarios", []) if s.get("min_pass_rate") is not None}
    return resolved.get("min_pass_rate") if overall is None else overall, own


def all_of(gates: list[Gate]) -> Gate:
    """A failure outranks a doubt, and a doubt a pass."""
    code = max((gate.exit_code for gate in gates), key=(PASSED, UNDECIDED, FAILED).index)
    return Gate(code, "; ".join(gate.reason for gate in gates if gate.exit_code == code))


def decide(results: Snapshot, min_pass_rate: float | None = None, *, must_pass: bool = True) -> Gate:
    """Applies the run's gate. It holds for each scenario of each agent, so that a total cannot hide one.

    With `must_pass`, a scenario that has no minimum may have no failure.
    """
    counts = tally(results, ["agent", "scenario"])
    overall, own = minimums_of(results.run.resolved, min_pass_rate)
    if results.run.details.until_decided and (own or overall is not None) and len(counts):
        from evalmatrix.stats.sequential import weigh

        return weigh(
            list(counts.index), counts[["passed", "failed", "cases"]].to_numpy(), overall, own, must_pass=must_pass
        ).gate

    total = counts.sum()
    cases, still_open = int(total["cases"]), int(total["unknown"] + total["missing"])
    if not cases and results.run.details.shard and not results.run.stopped:
        return Gate(PASSED, "this shard has no cases: the others have them all")
    if not cases:
        return Gate(UNDECIDED, "the run has no cases")
    if overall is None and not own:
        if still_open:
            failed = f", and {total['failed']:,} failed" if total["failed"] else ""
            return Gate(UNDECIDED, f"coverage is incomplete: {still_open:,} of {cases:,} cases have no verdict{failed}")
        if total["failed"]:
            return Gate(FAILED, f"{total['failed']:,} of {counted(cases, 'case')} failed")
        return Gate(PASSED, f"{'all ' * (cases > 1)}{counted(cases, 'case')} passed")

    several = counts.index.get_level_values("agent").nunique() > 1
    gates = [] if overall is None else [rate_gate("overall", total, overall)]
    for (agent, scenario), row in zip(counts.index, (row for _, row in counts.iterrows()), strict=True):
        label = f"scenario {scenario}" + (f" of agent {agent}" if several else "")
        gates.append(rate_gate(label, row, own.get(scenario, float(must_pass) if overall is None else overall)))
    for code in (FAILED, UNDECIDED):
        if found := [gate for gate in gates if gate.exit_code == code]:
            more = f" (and {len(found) - 1} more)" if len(found) > 1 else ""
            return Gate(code, found[0].reason + more)
    return Gate(PASSED, f"{total['passed']:,} of {cases:,} passed, and every scenario meets its minimum pass rate")


def rate_gate(label: str, counts: "pd.Series[int]", minimum: float) -> Gate:
    passed, cases = int(counts["passed"]), int(counts["cases"])
    still_open = cases - passed - int(counts["failed"])
    summary = f"{label}: {passed:,} of {cases:,} passed"
    if passed / cases >= minimum:
        return Gate(PASSED, summary)
    if (passed + still_open) / cases < minimum:
        return Gate(FAILED, f"{summary}, below the minimum pass rate of {minimum:g}")
    return Gate(UNDECIDED, f"{summary}; the minimum pass rate of {minimum:g} hangs on {still_open:,} with no verdict")
