"""The counts that close a run. They take no statistics, so they are quick at any size."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from evalmatrix.results.gate import tally
from evalmatrix.results.snapshot import Snapshot

_EXAMPLES = 3


@dataclass(frozen=True)
class Gap:
    """The cases that have no verdict for one cause."""

    state: str
    cause: str
    cases: int
    examples: list[str]


@dataclass(frozen=True)
class Overview:
    counts: dict[str, int]  # passed, failed, unknown, missing and cases
    scenarios: list[dict[str, Any]]
    rules_broken: dict[str, int]
    rules_undecided: int
    rules_held: bool
    gaps: list[Gap]
    superseded: int
    usage: list[dict[str, Any]]  # by role
    unseen_tools: list[str]


def overview_of(results: Snapshot) -> Overview:
    outcomes, by = results.outcomes, ["agent", "scenario"]
    counts = tally(results, by)
    total = {str(name): int(count) for name, count in counts.sum().items()}
    found = results.query(_FACTS).iloc[0]
    latency = {(row["agent"], row["scenario"]): row["ms"] for row in found["latency"]}
    broken = outcomes[[*by, "rules_broken"]].explode("rules_broken").dropna().value_counts()
    failed: dict[Any, dict[str, int]] = {}
    for (agent, scenario, rule), count in zip(broken.index, broken.tolist(), strict=True):
        failed.setdefault((agent, scenario), {})[rule] = count
    turns = outcomes.groupby(by)["turns"].mean().to_dict()
    variations = results.coverage.groupby(by)["variation"].nunique().to_dict()
    scenarios: list[dict[Any, Any]] = [
        dict(zip(by, key, strict=True))
        | row
        | {"variations": variations[key], "mean_turns": turns.get(key), "median_turn_ms": latency.get(key)}
        | {"failed_criteria": failed.get(key, {})}
        for key, row in zip(counts.index, counts.to_dict("records"), strict=True)
    ]
    by_rule = broken.groupby("rules_broken").sum().sort_values(ascending=False)
    return Overview(
        counts=total,
        scenarios=scenarios,
        rules_broken={str(rule): int(count) for rule, count in by_rule.items()},
        rules_undecided=int(found["undecided"]),
        rules_held=bool(outcomes["criteria_met"].fillna(False).all()) and not total["missing"],
        gaps=gaps_by_cause(results),
        superseded=len(results.superseded),
        usage=found["usage"],
        unseen_tools=[tool for tool in results.run.resolved.get("tools") or [] if tool not in found["tools"]],
    )


USAGE = """
    SELECT role, count(*) AS calls, sum(tokens_in)::BIGINT AS tokens_in, sum(tokens_out)::BIGINT AS tokens_out,
           sum(cost) AS cost, count(*) FILTER (cost IS NULL AND error IS NULL) AS unpriced
    FROM calls GROUP BY role"""
# One query, because each opens the store.
_FACTS = f"""
    SELECT
        (SELECT count(*) FROM criteria WHERE status = 'unknown') AS undecided,
        (SELECT coalesce(to_json(list(t)), '[]') FROM (
            SELECT agent, scenario, median(latency_ms) AS ms
            FROM messages JOIN conversations USING (run_id, execution_id) GROUP BY ALL) t) AS latency,
        (SELECT coalesce(to_json(list(t ORDER BY role)), '[]') FROM ({USAGE}) t) AS usage,
        (SELECT coalesce(to_json(list(DISTINCT tool)), '[]') FROM (
            SELECT unnest(json_extract_string(tool_calls, '$[*].name')) AS tool
            FROM messages WHERE tool_calls::VARCHAR <> '[]')) AS tools"""


def gaps_by_cause(results: Snapshot) -> list[Gap]:
    unknown = results.outcomes[results.outcomes["verdict"] == "unknown"]
    missing = results.coverage[results.coverage["state"] == "missing"]
    run = results.run
    why_missing = "the run was stopped" if run.stopped else "not run" if run.finished_at else "the run has not finished"
    causes = unknown["reason"].str.replace(r" on turn \d+", "", regex=True)
    gaps = [_gap("unknown", str(cause), cases) for cause, cases in unknown.groupby(causes)]
    gaps += [_gap("missing", why_missing, missing)] if len(missing) else []
    return sorted(gaps, key=lambda gap: -gap.cases)


def _gap(state: str, cause: str, cases: pd.DataFrame) -> Gap:
    return Gap(state, cause, len(cases), examples_of(cases))


def examples_of(cases: pd.DataFrame) -> list[str]:
    first = cases.head(_EXAMPLES)[["persona", "scenario", "case_id"]].to_numpy()
    return [f"{persona} x {scenario} ({id_[:8]})" for persona, scenario, id_ in first]
