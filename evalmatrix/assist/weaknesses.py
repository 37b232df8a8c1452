"""A run's failures, grouped by what was broken."""

from dataclasses import dataclass, field

import pandas as pd

from evalmatrix.results.snapshot import Snapshot

_MOST_EXAMPLES = 3
_RULE = ["agent", "criterion_id", "type", "description"]
# A goal counts where a pass needs it. Goals differ, so each scenario's is a rule of its own.
_DECIDED = """
    SELECT agent, criterion_id, type, description, c.case_id, persona, scenario, turns, verdict,
           status = 'broken' AS broken
    FROM criteria JOIN conversations c USING (run_id, execution_id) WHERE status <> 'unknown'
    UNION ALL
    SELECT agent, 'goal', 'goal', 'The user''s goal in scenario ' || scenario || ' is achieved', case_id, persona,
           scenario, turns, verdict, NOT goal_achieved
    FROM conversations c WHERE goal_achieved IS NOT NULL
        AND (control OR NOT EXISTS (FROM criteria WHERE execution_id = c.execution_id))"""


@dataclass(frozen=True)
class Recommendation:
    target: str
    change: str
    cause: str
    cases: list[str]  # failed conversations that the model was shown


@dataclass
class Weakness:
    """One criterion, or one scenario's goal, that one agent failed."""

    agent: str
    criterion_id: str
    type: str
    description: str
    failed: int
    decided: int
    scenarios: dict[str, int]  # failures in each, most first
    personas: dict[str, int]
    examples: list[str]
    contrast: str | None  # a conversation that passed, in a scenario that others failed
    recommendations: list[Recommendation] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # why the model's other answers were of no use


def weaknesses_of(results: Snapshot) -> list[Weakness]:
    """Worst first."""
    rules = f"({_DECIDED}) QUALIFY bool_or(broken) OVER (PARTITION BY {', '.join(_RULE)})"
    findings = results.query(f"FROM {rules} ORDER BY turns, case_id")
    found = [_weakness(cases) for _, cases in findings.groupby(_RULE)]
    return sorted(found, key=lambda weakness: (-weakness.failed, weakness.decided))


def _weakness(cases: pd.DataFrame) -> Weakness:
    failed = cases[cases["broken"]]
    # The shortest conversation of each scenario, then of each other cell, then the rest.
    spread = [failed.drop_duplicates(keys)["case_id"] for keys in (["scenario"], ["scenario", "persona"], ["case_id"])]
    passed = cases[(cases["verdict"] == "pass") & cases["scenario"].isin(failed["scenario"])]
    return Weakness(
        **{name: cases[name].iloc[0] for name in _RULE},
        failed=len(failed),
        decided=len(cases),
        scenarios=_counts(failed["scenario"]),
        personas=_counts(failed["persona"]),
        examples=pd.concat(spread).drop_duplicates().head(_MOST_EXAMPLES).tolist(),
        contrast=passed["case_id"].iloc[0] if len(passed) else None,
    )


def _counts(names: "pd.Series[str]") -> dict[str, int]:
    return {str(name): int(count) for name, count in names.value_counts().items()}
