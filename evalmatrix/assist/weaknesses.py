"""A run's failures, grouped by what was broken."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import pandas as pd

from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.summary import GOAL_DESCRIPTION, BrokenCriterion, CellFindings
from evalmatrix.spec.criterion import GOAL
from evalmatrix.store.counts import BROKEN_CASES

_MOST_EXAMPLES = 3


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
    advised_with: str | None = None  # a worse weakness's criterion, which each of these conversations broke too


def weaknesses_of(results: Snapshot) -> tuple[list[Weakness], list[list[Weakness]]]:
    """Worst first. Then the same in groups, each led by a weakness whose conversations hold all the others'."""
    decided = results.query(BROKEN_CASES, GOAL_DESCRIPTION)
    rows = decided.groupby(["criterion_id", "type", "description", "agent"]).indices
    found = []
    for failure in results.summary.failures:
        # Goals differ, so each scenario's is a weakness of its own.
        parts: defaultdict[tuple[str, str], list[CellFindings]] = defaultdict(list)
        for cell in failure.cells:
            parts[cell.agent, cell.scenario if failure.type == GOAL else ""].append(cell)
        for (agent, _), cells in parts.items():
            if any(cell.broken for cell in cells):
                found.append(_weakness(failure, cells, decided.iloc[rows[*failure.key, agent]]))
    found.sort(key=lambda f: (-f[0].failed, f[0].decided, f[0].agent, f[0].criterion_id, f[0].description))
    groups: list[list[Weakness]] = []
    led_to: defaultdict[str, set[int]] = defaultdict(set)  # for each case, the groups whose leader it broke
    for weakness, cases in found:
        if shared := set.intersection(*(led_to[case] for case in cases)):
            group = groups[min(shared)]
            weakness.advised_with = group[0].criterion_id
            group.append(weakness)
        else:
            for case in cases:
                led_to[case].add(len(groups))
            groups.append([weakness])
    return [weakness for weakness, _ in found], groups


def _weakness(failure: BrokenCriterion, cells: list[CellFindings], cases: pd.DataFrame) -> tuple[Weakness, list[str]]:
    """The weakness, and the cases that show it."""
    scenarios: Counter[str] = Counter()
    personas: Counter[str] = Counter()
    for cell in cells:
        if cell.broken:
            scenarios[cell.scenario] += cell.broken
            personas[cell.persona] += cell.broken
    cases = cases[cases["scenario"].isin(list(scenarios))]
    failed, passed = cases[cases["status"] == "broken"], cases[cases["verdict"] == "pass"]
    # The shortest conversation of each scenario, then of each other cell, then the rest.
    spread = [failed.drop_duplicates(keys)["case_id"] for keys in (["scenario"], ["scenario", "persona"], ["case_id"])]
    goal = f"The user's goal in scenario {cells[0].scenario} is achieved"
    weakness = Weakness(
        agent=cells[0].agent,
        criterion_id=failure.criterion_id,
        type=failure.type,
        description=goal if failure.type == GOAL else failure.description,
        failed=scenarios.total(),
        decided=sum(cell.broken + cell.met for cell in cells),
        scenarios=dict(scenarios.most_common()),
        personas=dict(personas.most_common()),
        examples=pd.concat(spread).drop_duplicates().head(_MOST_EXAMPLES).tolist(),
        contrast=passed["case_id"].iloc[0] if len(passed) else None,
    )
    return weakness, failed["case_id"].tolist()
