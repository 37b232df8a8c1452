"""Each cell's outcome as a test. The tests turn red when the run's gate does, on the cells that caused it."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from evalmatrix.records import Conversation
from evalmatrix.render.cases import every_case, label_of, state_of
from evalmatrix.render.console import printable
from evalmatrix.render.digest import Digest
from evalmatrix.render.evidence import explain, headline
from evalmatrix.results.gate import FAILED, Gate, rate_gate, tally
from evalmatrix.results.results import Results
from evalmatrix.store.reader import DEFAULT_STORE

_SHOWN = 3  # conversations in one message
_LONGEST_TEXT = 2_000


def outcomes_of(results: Results, *, transcripts: bool) -> Iterator[tuple[str, ...]]:
    """Agent, persona, scenario, then `passed`, `tolerated`, `failed` or `error`, then the message."""
    digest = Digest(results, transcripts)

    def minimum(scenario: str) -> float:
        return 1.0 if (rate := digest.setting(scenario, "min_pass_rate")) is None else rate

    scenarios, cells = _tallies(results, "agent", "scenario"), _tallies(results, "agent", "persona", "scenario")
    holds = {key: rate_gate("", counts, minimum(key[1])).passed for key, counts in scenarios.items()}
    # Scenarios with low minimums of their own can all hold while the total does not.
    total_is_short = all(holds.values()) and not digest.gate.passed
    examples = _examples(results, transcripts)
    for cell, counts in cells.items():
        agent, _, scenario = cell
        needed = digest.run.resolved["min_pass_rate"] if total_is_short else minimum(scenario)
        gate = rate_gate(scenario, counts, needed)
        summary = _summary(counts, needed)
        if gate.passed:
            yield *cell, "passed", ""
        elif gate.exit_code == FAILED and holds[agent, scenario] and not total_is_short:
            yield *cell, "tolerated", f"{summary}, but the scenario as a whole meets it"
        else:
            outcome = "failed" if gate.exit_code == FAILED else "error"
            yield *cell, outcome, _message(summary, gate, examples[cell], digest)


def _tallies(results: Results, *by: str) -> dict[Any, Any]:
    return tally(results, list(by)).to_dict("index")


def _examples(results: Results, transcripts: bool) -> dict[tuple[str, ...], list[Conversation]]:
    passed = results.outcomes.loc[results.outcomes["verdict"] == "pass", "case_id"]
    examples: defaultdict[tuple[str, ...], list[Conversation]] = defaultdict(list)
    for case in every_case(results, transcripts=transcripts, only=set(results.coverage["case_id"]) - set(passed)):
        found = examples[case.agent, case.persona, case.scenario]
        if sum(other.verdict == case.verdict for other in found) < _SHOWN:
            found.append(case)
    return examples


def _summary(counts: dict[str, int], needed: float) -> str:
    states = ", ".join(
        f"{counts[name]:,} {name}" for name in ("passed", "failed", "unknown", "missing") if counts[name]
    )
    return states + (f"; the minimum pass rate is {needed:g}" if needed < 1 else "")


def _message(summary: str, gate: Gate, examples: list[Conversation], digest: Digest) -> str:
    verdict = "fail" if gate.exit_code == FAILED else "unknown"
    shown = [case for case in examples if case.verdict == verdict]
    parts = [printable(f"{headline(shown[0])} ({summary})")]
    if digest.stopped:
        parts.append(printable(digest.stopped))
    path = digest.results.store
    store = "" if path == DEFAULT_STORE.absolute() else f" --store {shlex.quote(str(path))}"
    for case in shown:
        if state_of(case) != "missing":
            title = printable(f"{label_of(case)}: evalmatrix show {case.case_id} --run {case.run_id}{store}")
            parts.append(f"{title}\n{explain(case, longest=_LONGEST_TEXT)}")
    return "\n\n".join(parts)
