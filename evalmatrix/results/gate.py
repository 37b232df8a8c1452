"""Whether a run passes, whatever its missing and unknown cases would have been."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from evalmatrix.errors import InputError
from evalmatrix.records import RECORDED
from evalmatrix.results.summary import Counts
from evalmatrix.store.severity import CRITICAL_NOT_MET
from evalmatrix.text import counted, some

if TYPE_CHECKING:
    from evalmatrix.results.snapshot import Snapshot

PASSED, FAILED, UNDECIDED = 0, 1, 2
MARGIN = 0.05  # how far apart two pass rates can be and still count as equivalent
_Scope = tuple[str, str] | None  # an agent and a scenario, or the whole run


@dataclass(frozen=True)
class Gate:
    exit_code: int
    reason: str
    has_failures: bool = False  # it is undecided, and its reason starts with the cases that failed
    must_fail: bool = False  # it is undecided only because coverage is incomplete: no outcome could pass it

    @property
    def passed(self) -> bool:
        return self.exit_code == PASSED


def minimums_of(resolved: dict[str, Any], overall: float | None = None) -> tuple[float | None, dict[str, float]]:
    """The overall minimum pass rate, which is the experiment's unless one is given, and the scenarios' own."""
    if overall is not None and not 0 <= overall <= 1:
        raise InputError(f"the minimum pass rate is a share from 0 to 1, such as 0.9, not {overall:g}")
    own = {s["name"]: s["min_pass_rate"] for s in resolved.get("scenarios", []) if s.get("min_pass_rate") is not None}
    return resolved.get("min_pass_rate") if overall is None else overall, own


def all_of(gates: list[Gate]) -> Gate:
    """A failure outranks a doubt, and a doubt a pass."""
    code = max((gate.exit_code for gate in gates), key=(PASSED, UNDECIDED, FAILED).index)
    worst = sorted((gate for gate in gates if gate.exit_code == code), key=lambda gate: not gate.has_failures)
    return replace(worst[0], reason="; ".join(dict.fromkeys(gate.reason for gate in worst)))


class Critical(NamedTuple):
    """How often a critical criterion was not met in one cell. A missing case leaves it unknown."""

    agent: str
    persona: str
    scenario: str
    criterion_id: str
    broken: int
    unknown: int


def criticals_of(results: "Snapshot") -> list[Critical]:
    def ids(owner: dict[str, Any]) -> list[str]:
        return [c["id"] for c in owner.get("criteria") or [] if c.get("severity") == "critical"]

    resolved = results.run.resolved
    shared, own = ids(resolved), {scenario["name"]: ids(scenario) for scenario in resolved.get("scenarios") or []}
    if not shared and not any(own.values()):
        return []
    found = [Critical(*row) for row in results.query(CRITICAL_NOT_MET).to_numpy(dtype=object).tolist()]
    for cell, counts in results.summary.cells.items():
        if counts.missing:
            found += [Critical(*cell, id_, 0, counts.missing) for id_ in (*own.get(cell[2], []), *shared)]
    return found


def critical_gate(criticals: Iterable[Critical]) -> Gate | None:
    """What critical criteria do to any gate, whatever the rates. None if they were all met."""
    broken: Counter[str] = Counter()
    unknown: Counter[str] = Counter()
    for each in criticals:
        broken[each.criterion_id] += each.broken
        unknown[each.criterion_id] += each.unknown
    for code, state, counts in ((FAILED, "was broken", +broken), (UNDECIDED, "is unknown", +unknown)):
        for id_, cases in counts.most_common(1):
            return Gate(
                code, f"the critical criterion {id_} {state} in {counted(cases, 'case')}{_and_more(len(counts))}"
            )
    return None


def with_critical(gate: Gate, critical: Gate | None) -> Gate:
    return gate if critical is None else all_of([critical, gate])


def failures_first(gate: Gate, total: Counts) -> Gate:
    """An undecided gate must not hide that cases failed."""
    if gate.exit_code != UNDECIDED or not total.failed:
        return gate
    failed = f"{total.failed:,} of {counted(total.cases, 'case')} failed"
    return replace(gate, reason=f"{failed}{', and' if gate.must_fail else ';'} {gate.reason}", has_failures=True)


def decide(results: "Snapshot", min_pass_rate: float | None = None, *, must_pass: bool = True) -> Gate:
    """Applies the run's gate. It holds for each scenario of each agent, so that a total cannot hide one.

    With `must_pass`, a scenario that has no minimum may have no failure.
    """
    return with_critical(
        decide_rates(results, min_pass_rate, must_pass=must_pass), critical_gate(criticals_of(results))
    )


def decide_rates(results: "Snapshot", min_pass_rate: float | None = None, *, must_pass: bool = True) -> Gate:
    """The gate without its rule on critical criteria."""
    summary, details = results.summary, results.run.details
    total, scenarios = summary.total, {key: scenario.counts for key, scenario in summary.scenarios.items()}
    overall, own = minimums_of(results.run.resolved, min_pass_rate)
    if not total.cases and details.shard and not results.run.stopped:
        return Gate(PASSED, "this shard has no cases: the others have them all")
    if not total.cases:
        return Gate(UNDECIDED, "the run has no cases")
    if overall is None and not own:
        return _all_must_pass(total)

    labels = [
        f"scenario {name}" + (f" of agent {agent}" if summary.several_agents else "") for agent, name in scenarios
    ]
    if details.until_decided:
        return _sequential_gate(labels, scenarios, overall, own, must_pass=must_pass)
    default = float(must_pass) if overall is None else overall
    gates = [] if overall is None else [rate_gate("overall", total, overall)]
    is_log = results.run.kind == "audit" and all(persona == RECORDED for _, persona, _ in summary.cells)
    alone: defaultdict[str, list[Counts]] = defaultdict(list)
    for label, ((agent, name), counts) in zip(labels, scenarios.items(), strict=True):
        if is_log and counts.cases == 1 and name not in own:  # one logged conversation has no rate of its own
            alone[agent].append(counts)
        else:
            gates.append(rate_gate(label, counts, own.get(name, default)))
    for agent, each in alone.items():
        label = "single conversations" + f" of agent {agent}" * summary.several_agents
        if len(each) < total.cases:
            gates.append(rate_gate(label, sum(each, Counts()), default))
    for code in (FAILED, UNDECIDED):
        if found := [gate for gate in gates if gate.exit_code == code]:
            return Gate(code, found[0].reason + _and_more(len(found)))
    met = "which meets the" if alone else "and every scenario meets its"
    return Gate(PASSED, f"{total.passed:,} of {total.cases:,} passed, {met} minimum pass rate")


def rerun_gate(whole: "Snapshot", min_pass_rate: float | None, *, must_pass: bool) -> Gate | None:
    """Fails if the merged run would, had its shards not been run again. A shard alone has no rate to be held to.

    Only failures count, since an earlier run may have been cut short.
    """
    if not whole.replaced:
        return None
    critical = critical_gate(each for shard in whole.replaced for each in criticals_of(shard))
    if critical and critical.exit_code == FAILED:
        return Gate(FAILED, f"{_before_reruns(whole)}, {critical.reason}")
    overall, own = minimums_of(whole.run.resolved, min_pass_rate)
    default = float(must_pass) if overall is None else overall
    minimums: dict[_Scope, float] = {key: own.get(key[1], default) for key in whole.summary.scenarios}
    shortfall = _shortfall_before_reruns(whole, minimums | {None: overall or 0})
    return Gate(FAILED, shortfall) if shortfall else None


def rerun_gate_against(base: "Snapshot", whole: "Snapshot") -> Gate | None:
    """The earlier runs of its shards are not compared, so a fall below the baseline in them leaves it undecided."""
    if not whole.replaced:
        return None
    rates = {key: counts.passed / (counts.cases or 1) for key, counts in _scopes(base).items()}
    shortfall = _shortfall_before_reruns(whole, rates)
    return Gate(UNDECIDED, f"{shortfall}, which is below the baseline: run every shard afresh") if shortfall else None


def _shortfall_before_reruns(whole: "Snapshot", minimums: dict[_Scope, float]) -> str | None:
    lost: defaultdict[str | None, Counter[_Scope]] = defaultdict(Counter)
    shards = {run.run.details.shard: set(run.coverage["case_id"]) for run in whole.replaced}
    shards.pop(None, None)
    shards[None] = set(whole.coverage["case_id"]).difference(*shards.values())  # known only from an earlier merge
    for earlier in whole.replaced:
        played = set(earlier.coverage["case_id"])
        for shard, ids in shards.items():
            lost[shard] |= _failures(earlier, ids & played) - _failures(whole, ids & played)  # its worst run counts
    for key, counts in _scopes(whole).items():
        failed = counts.failed + sum(each[key] for each in lost.values())
        if failed > counts.failed and (counts.cases - failed) / counts.cases < minimums.get(key, 0):
            where = f"in scenario {key[1]}" if key else "overall"
            return f"{_before_reruns(whole)}, {failed:,} of {counted(counts.cases, 'case')} failed {where}"
    return None


def _scopes(results: "Snapshot") -> dict[_Scope, Counts]:
    return {**{key: each.counts for key, each in results.summary.scenarios.items()}, None: results.summary.total}


def _before_reruns(whole: "Snapshot") -> str:
    return f"before its shards were run again ({some(whole.run.details.replaced)})"


def _failures(results: "Snapshot", case_ids: Iterable[str]) -> Counter[_Scope]:
    cases = results.outcomes
    failed = cases[cases["case_id"].isin(list(case_ids)) & (cases["verdict"] == "fail")]
    return Counter([*zip(failed["agent"], failed["scenario"], strict=True), *[None] * len(failed)])


def rate_gate(label: str, counts: Counts, minimum: float) -> Gate:
    passed = f"{label}: {counts.passed:,} of {counts.cases:,} passed"
    needed = f"the minimum pass rate of {minimum:g}"
    if counts.passed / counts.cases >= minimum:
        return Gate(PASSED, passed)
    if (counts.passed + counts.undecided) / counts.cases < minimum:
        return Gate(FAILED, f"{passed}, below {needed}")
    return Gate(UNDECIDED, f"{passed}; {needed} hangs on {counts.undecided:,} with no verdict")


def _all_must_pass(total: Counts) -> Gate:
    if total.undecided:
        reason = f"coverage is incomplete: {total.undecided:,} of {total.cases:,} cases have no verdict"
        return Gate(UNDECIDED, reason, must_fail=bool(total.failed))
    if total.failed:
        return Gate(FAILED, f"{total.failed:,} of {counted(total.cases, 'case')} failed")
    return Gate(PASSED, f"{'all ' * (total.cases > 1)}{counted(total.cases, 'case')} passed")


def _sequential_gate(
    labels: list[str],
    scenarios: dict[tuple[str, str], Counts],
    overall: float | None,
    own: dict[str, float],
    *,
    must_pass: bool,
) -> Gate:
    """The gate of a run that stopped as soon as its minimum pass rates were decided."""
    import numpy as np

    from evalmatrix.stats.sequential import decide_minimums  # loads scipy

    rows = np.array([(counts.passed, counts.failed, counts.cases) for counts in scenarios.values()])
    test = decide_minimums(rows, [own.get(name) for _, name in scenarios], overall, must_pass=must_pass)
    found = test.refuted or test.undecided
    first = found[0] if found else -1  # the last row is the total
    passed = f"{test.passed[first]:,} of {test.cases[first]:,} passed"
    if not found:
        return Gate(PASSED, f"{passed}, which shows every minimum pass rate to hold")
    state = "shown to be below" if test.refuted else "not enough to decide"
    reason = f"{[*labels, 'overall'][first]}: {passed}, {state} the minimum pass rate of {test.minimums[first]:g}"
    return Gate(FAILED if test.refuted else UNDECIDED, reason + _and_more(len(found)))


def _and_more(found: int) -> str:
    return f" (and {found - 1} more)" if found > 1 else ""
