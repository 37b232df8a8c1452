"""What `harden` advises on: each cause that `triage` finds, for each agent that has it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from evalmatrix.records import SEVERITIES, Severity
from evalmatrix.results.failures import Failure, Rule, causes_by_code, failures_of
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.triage import OTHER, examples_of, grouped, latest_grouping, severity_of, tally
from evalmatrix.spec.criterion import GOAL


@dataclass(frozen=True)
class Recommendation:
    target: str
    change: str
    cause: str
    cases: list[str]  # failed conversations that the model was shown


@dataclass
class Weakness:
    """One cause of one agent's failures, with the criterion that most of them broke."""

    agent: str
    cause: str
    criterion_id: str
    type: str
    description: str
    severity: Severity
    failed: int
    decided: int  # the agent's cases in which that criterion was decided
    also_broken: list[Rule]
    scenarios: dict[str, int]  # failures in each, most first
    personas: dict[str, int]
    examples: list[str]
    contrast: str | None  # a conversation that passed, in a scenario that others failed
    recommendations: list[Recommendation] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # why the model's other answers were of no use


def weaknesses_of(results: Snapshot) -> list[Weakness]:
    """Worst first. A failure that has no stored cause, or only `other`, goes by what code knows of it."""
    failures, stored = failures_of(results), latest_grouping(results)
    causes = {case: name for case, name in stored.causes.items() if name != OTHER} if stored else {}
    causes |= causes_by_code([failure for failure in failures if failure.case_id not in causes])
    causes = {failure.case_id: causes.get(failure.case_id, failure.causes[0]) for failure in failures}
    by_agent: defaultdict[str, list[Failure]] = defaultdict(list)
    for failure in failures:
        by_agent[failure.agent].append(failure)
    passed = results.outcomes[results.outcomes["verdict"] == "pass"].sort_values(["turns", "case_id"])
    shortest = passed.drop_duplicates(["agent", "scenario"]).set_index(["agent", "scenario"])["case_id"].to_dict()
    found = []
    for agent, own in by_agent.items():
        for cause, members in grouped(own, causes).items():
            rule = Counter(failure.rules[0] for failure in members).most_common(1)[0][0]
            broken = Counter(each for failure in members for each in failure.rules if each != rule)
            scenarios = tally(failure.scenario for failure in members)
            weakness = Weakness(
                agent=agent,
                cause=cause,
                criterion_id=rule.id,
                type=rule.type,
                description=rule.description,
                severity=severity_of(members),
                failed=len(members),
                decided=max(_decided(results, agent, rule, scenarios), len(members)),
                also_broken=[each for each, _ in broken.most_common()],
                scenarios=scenarios,
                personas=tally(failure.persona for failure in members),
                examples=examples_of(members),
                contrast=next((shortest[agent, name] for name in scenarios if (agent, name) in shortest), None),
            )
            found.append(weakness)
    return sorted(found, key=lambda w: (SEVERITIES.index(w.severity), -w.failed, w.decided, w.agent, w.cause))


def _decided(results: Snapshot, agent: str, rule: Rule, scenarios: dict[str, int]) -> int:
    """Goals differ, so only those of its own scenarios count."""
    return sum(
        cell.broken + cell.met
        for failure in results.summary.failures
        if failure.key == rule[:3] or failure.type == rule.type == GOAL
        for cell in failure.cells
        if cell.agent == agent and (rule.type != GOAL or cell.scenario in scenarios)
    )
