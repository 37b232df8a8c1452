"""Each failed case with what code knows of its cause: the rule, the tool and argument that differed, or the error."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from evalmatrix.records import SEVERITIES, Severity
from evalmatrix.results.frames import rows_of
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.summary import GOAL_DESCRIPTION
from evalmatrix.spec.criterion import GOAL
from evalmatrix.store.triage import FAILED_FINDINGS
from evalmatrix.text import shorten

MOST_CAUSES = 10
_KEPT_SHARE = 0.05  # a detail that this many of the failures share is never given up for fewer groups
_BREACHES = {"must_happen": " never happened", "must_not_happen": "", "must_hold": " does not hold"}
# The reasons that tool checks and rewards give.
_NEVER_CALLED = re.compile(r"no matching call: .*, and never (.+)", re.DOTALL)
_NEAREST = re.compile(r"no matching call\. The nearest, on turn \d+, is (\S+) .*?[}…]: (.*)", re.DOTALL)
_ARGUMENT = re.compile(r"(\S+) is (missing)?")
_LOSS = re.compile(r"the reward is \S+: the agent ([^;,]+)")
_WRONG_ARGUMENT = re.compile(r"called (\S+) with the wrong ")
_SAYS_NOTHING = re.compile(r"the check returned|the agent (said|did not say) it|no matching call$|the reward is")
_VALUE = re.compile(r"""[\w.+-]+@[\w.-]+|(?<!\w)'[^']*'|"[^"]*"(?!:)|[\w#$€£-]*\d(?:[\w-]|[.,:/]\d)*""")


class Rule(NamedTuple):
    """A criterion, or the goal."""

    id: str
    type: str
    description: str
    severity: Severity


@dataclass(frozen=True, slots=True)
class Failure:
    case_id: str
    agent: str
    scenario: str
    persona: str
    turns: int
    rules: list[Rule]  # all that it broke: the most severe first, then the one that the run broke most
    causes: tuple[str, ...]  # of breaking the first, each in more detail than the one before


def failures_of(results: Snapshot) -> list[Failure]:
    """The shortest conversations first."""
    failed = results.outcomes[results.outcomes["verdict"] == "fail"].sort_values(["turns", "case_id"])
    if failed.empty:
        return []
    scenario_of = dict(zip(failed["case_id"].tolist(), failed["scenario"].tolist(), strict=True))
    found: defaultdict[str, dict[Rule, dict[str, Any]]] = defaultdict(dict)
    for row in rows_of(results.query(FAILED_FINDINGS, GOAL_DESCRIPTION)):
        if row["type"] == GOAL and results.run.kind != "audit":  # in which each log may be a scenario of its own
            row["description"] = f"The user's goal in scenario {scenario_of[row['case_id']]} is achieved"
        found[row["case_id"]][Rule(row["criterion_id"], row["type"], row["description"], row["severity"])] = row
    times = Counter(rule for rules in found.values() for rule in rules)
    failures = []
    for case in rows_of(failed[["case_id", "agent", "scenario", "persona", "turns"]]):
        broken = found[case["case_id"]] or {Rule(GOAL, GOAL, GOAL_DESCRIPTION, "major"): {}}
        rules = sorted(broken, key=lambda r: (SEVERITIES.index(r.severity), r.type == GOAL, -times[r], r))
        failures.append(Failure(**case, rules=rules, causes=_causes(rules[0], broken[rules[0]])))
    return failures


def causes_by_code(failures: list[Failure]) -> dict[str, str]:
    """By case id. The rarest details are given up until few causes are left, but two rules are never joined.

    A failure that loses all its details, while others of its rule keep theirs, has no cause unless it is critical.
    """
    paths = {failure.case_id: failure.causes for failure in failures}
    fewest = 2
    while len(times := Counter(paths.values())) > MOST_CAUSES and fewest <= max(_KEPT_SHARE * len(paths), 3):
        rare = {path for path, count in times.items() if count < fewest and len(path) > 1}
        deepest = max(map(len, rare), default=0)
        paths = {case: path[:-1] if len(path) == deepest and path in rare else path for case, path in paths.items()}
        fewest += not rare
    split = {path[:-1] for path in times} | {path[:1] for path in times if len(path) > 1}
    causes = {}
    for failure in failures:
        path = paths[failure.case_id]
        is_stray = path in split and len(path) == 1 < len(failure.causes)
        if not is_stray or failure.rules[0].severity == "critical":
            causes[failure.case_id] = path[-1] + " (the rest)" * (path in split)
    return causes


def _causes(rule: Rule, finding: dict[str, Any]) -> tuple[str, ...]:
    details = _details(finding) if finding.get("decided_by") in ("check", "reward") else []
    if not details and finding.get("tool") and rule.type != "must_not_happen":
        details = _tool_failed(finding["tool"], finding["error"])
    if rule.type == GOAL:
        missed = rule.description.replace(" is achieved", " was not achieved")
        return missed, *(f"{missed}: {detail}" for detail in details)
    name = shorten(rule.id, 60)
    return f"{name}{_BREACHES[rule.type]}: {shorten(rule.description, 200)}", *(f"{name}: {each}" for each in details)


def _details(finding: dict[str, Any]) -> list[str]:
    reason = finding["reason"] or ""
    if match := _NEVER_CALLED.match(reason):
        return [f"the agent never called {match[1]}"]
    if match := _NEAREST.match(reason):
        tool, difference = match.groups()
        if difference.startswith("it failed with "):
            return _tool_failed(tool, difference.removeprefix("it failed with "))
        if argument := _ARGUMENT.match(difference):
            how = f"without {argument[1]}" if argument[2] else f"with the wrong {argument[1]}"
            return [f"the agent called {tool} with wrong arguments", f"the agent called {tool} {how}"]
        return [f"the agent called {tool}, but {_without_values(difference)}"]
    if match := _LOSS.match(reason):
        wrong = _WRONG_ARGUMENT.match(match[1])
        return [*([f"the agent called {wrong[1]} with wrong arguments"] if wrong else []), f"the agent {match[1]}"]
    if reason.startswith("the agent called "):  # the rule's own words say more, unless it names several tools
        return [f"{shorten(finding['description'], 200)} ({reason.removeprefix('the agent ')})"]
    return [] if not reason or _SAYS_NOTHING.match(reason) else [_without_values(reason.partition("\n")[0])]


def _tool_failed(tool: str, error: str | None) -> list[str]:
    words = re.sub(r'^\{"\w+": ?"(.*)"\}$', r"\1", (error or "").strip())
    return [f"{tool} failed", f"{tool} failed with {_without_values(words) or 'no message'}"]


def _without_values(text: str) -> str:
    """Ids, numbers and quoted text differ between failures of one kind."""
    return shorten(_VALUE.sub("…", text[:1000]), 120)
