"""Each cell's outcome as a test. The tests turn red when the run's gate does, on the cells that caused it."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict

from evalmatrix.records import Conversation
from evalmatrix.render.cases import every_case, label_of, state_of, why_stopped
from evalmatrix.render.console import printable
from evalmatrix.render.transcript import conversation_text, headline
from evalmatrix.results.gate import (
    FAILED,
    Critical,
    Gate,
    critical_gate,
    criticals_of,
    decide_rates,
    minimums_of,
    rate_gate,
    with_critical,
)
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.summary import Counts
from evalmatrix.store.reader import DEFAULT_STORE

_SHOWN = 3  # conversations in one message
_LONGEST_TEXT = 2_000


def outcomes_of(results: Snapshot, *, transcripts: bool) -> Iterator[tuple[str, ...]]:
    """Agent, persona, scenario, then `passed`, `tolerated`, `failed` or `error`, then the message."""
    overall, own = minimums_of(results.run.resolved)
    default = 1.0 if overall is None else overall
    holds = {
        key: rate_gate("", scenario.counts, own.get(key[1], default)).passed
        for key, scenario in results.summary.scenarios.items()
    }
    # Scenarios with low minimums of their own can all hold while the total does not.
    total_is_short = all(holds.values()) and not decide_rates(results).passed
    examples = _examples(results, transcripts)
    criticals: defaultdict[tuple[str, ...], list[Critical]] = defaultdict(list)
    for each in criticals_of(results):
        criticals[each.agent, each.persona, each.scenario].append(each)
    for cell, counts in results.summary.cells.items():
        agent, _, scenario = cell
        needed = default if total_is_short else own.get(scenario, default)
        gate = rate_gate(scenario, counts, needed)
        summary = _summary(counts, needed)
        tolerated = gate.exit_code == FAILED and holds[agent, scenario] and not total_is_short
        if critical := critical_gate(criticals[cell]):
            gate = critical if tolerated else with_critical(gate, critical)
            summary, tolerated = f"{summary}; {critical.reason}", False
        if gate.passed:
            yield *cell, "passed", ""
        elif tolerated:
            yield *cell, "tolerated", f"{summary}, but the scenario as a whole meets it"
        else:
            outcome = "failed" if gate.exit_code == FAILED else "error"
            yield *cell, outcome, _message(summary, gate, examples[cell], results, transcripts)


def _examples(results: Snapshot, transcripts: bool) -> dict[tuple[str, ...], list[Conversation]]:
    passed = results.outcomes.loc[results.outcomes["verdict"] == "pass", "case_id"]
    examples: defaultdict[tuple[str, ...], list[Conversation]] = defaultdict(list)
    for case in every_case(results, transcripts=transcripts, only=set(results.coverage["case_id"]) - set(passed)):
        found = examples[case.agent, case.persona, case.scenario]
        if sum(other.verdict == case.verdict for other in found) < _SHOWN:
            found.append(case)
    return examples


def _summary(counts: Counts, needed: float) -> str:
    states = ", ".join(f"{count:,} {name}" for name, count in asdict(counts).items() if count and name != "cases")
    return states + (f"; the minimum pass rate is {needed:g}" if needed < 1 else "")


def _message(summary: str, gate: Gate, examples: list[Conversation], results: Snapshot, transcripts: bool) -> str:
    verdict = "fail" if gate.exit_code == FAILED else "unknown"
    shown = [case for case in examples if case.verdict == verdict] or examples
    parts = [printable(f"{headline(shown[0])} ({summary})")]
    if stopped := why_stopped(results, transcripts=transcripts):
        parts.append(printable(stopped))
    path = results.store
    store = "" if path == DEFAULT_STORE.absolute() else f" --store {shlex.quote(str(path))}"
    for case in shown:
        if state_of(case) != "missing":
            title = printable(f"{label_of(case)}: evalmatrix show {case.case_id} --run {case.run_id}{store}")
            parts.append(f"{title}\n{conversation_text(case, longest=_LONGEST_TEXT)}")
    return "\n\n".join(parts)
