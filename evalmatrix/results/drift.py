"""What changed between two runs besides the agent."""

from typing import Any

from evalmatrix.records import RunDetails
from evalmatrix.results.plain import some


def differences(old: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The changes between two resolved experiments that could have moved the pass rate in the agent's place."""
    warnings = []
    for role, label in (("judge", "judge"), ("user", "user model")):
        before, after = (settings.get(role) or settings.get("model") for settings in (old, now))
        if before != after:
            names = [model.get("name") if isinstance(model, dict) else model for model in (before, after)]
            how = "in its settings" if names[0] == names[1] else f"({names[0] or 'none'}, then {names[1] or 'none'})"
            warnings.append(f"the {label} differs between the runs {how}")
    for key in ("max_turns", "on_violation", "on_goal", "ground_truth", "traits"):
        if old.get(key) != now.get(key):
            warnings.append(f"`{key}` differs between the runs")
    (old_criteria, old_rest), (new_criteria, new_rest) = _definitions(old), _definitions(now)
    shared = old_rest.keys() & new_rest.keys()
    keys = [key for key in old_criteria | new_criteria if key[0] is None or f"scenario {key[0]}" in shared]
    if changed := sorted({key[1] for key in keys if old_criteria.get(key) != new_criteria.get(key)}):
        warnings.append(f"the criteria differ between the runs: {some(changed)}")
    if changed := sorted(name for name in shared if old_rest[name] != new_rest[name]):
        warnings.append(f"written differently in the two runs: {some(changed)}")
    was, is_now = old.get("redacted") or {}, now.get("redacted") or {}
    if changed := sorted(p for p in was.keys() & is_now.keys() if was[p] != is_now[p] and not p.startswith("agent")):
        warnings.append(f"redacted text differs between the runs: {some(changed)}")
    return warnings


def other_wordings(old: RunDetails, now: RunDetails) -> list[str]:
    """From two runs' details: the scenarios in which one variation stood for two different briefs."""
    before, after = old.briefs, now.briefs
    shared = sorted(before.keys() & after.keys())
    changed = [name for name in shared if any(a != b for a, b in zip(before[name][1:], after[name][1:], strict=False))]
    return [f"worded differently in the two runs' variations: {some(changed)}"] if changed else []


def _definitions(resolved: dict[str, Any]) -> tuple[dict[tuple[str | None, str], Any], dict[str, Any]]:
    """Each criterion by its scenario and id, and the rest of each scenario and persona by its name."""
    scenarios = resolved.get("scenarios") or []
    criteria = {(owner.get("name"), c["id"]): c for owner in scenarios for c in owner.get("criteria") or []}
    criteria |= {(None, criterion["id"]): criterion for criterion in resolved.get("criteria") or []}
    rest = {f"scenario {s['name']}": s | dict.fromkeys(("criteria", "tags", "min_pass_rate")) for s in scenarios}
    return criteria, rest | {f"persona {persona['name']}": persona for persona in resolved.get("personas") or []}
