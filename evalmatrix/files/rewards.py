"""What a trial of tau-bench or tau2-bench lost its reward for, in words that hold no values and so can be grouped."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from evalmatrix.text import parsed

# The benchmarks' tools that change no data, and so cannot be why the database differs.
_READS = ("get_", "find_", "list_", "search_", "check_", "calculate", "think", "transfer_to_human")
_UNSAID = "did not tell the user a required fact"


class _Action(NamedTuple):
    name: str
    arguments: dict[str, Any]


def tau_bench_losses(run: dict[str, Any]) -> str | None:
    """Each loss as the rest of a sentence about the agent, the likeliest cause first, joined by semicolons."""
    info = _mapping(run.get("info"))
    if not (scored := _mapping(info.get("reward_info"))):
        return "ran out of steps" if "reward_info" in info else None
    expected = [_action(action) for action in _mappings(_mapping(info.get("task")).get("actions"))]
    parts = _mapping(scored.get("info"))
    # With a task's outputs to check, the file no longer says whether the database was right.
    losses = [] if parts.get("r_actions") == 1 else list(_differences(expected, _done(run.get("traj"))))
    return _joined([*losses, *[_UNSAID] * (parts.get("r_outputs") == 0)])


def tau2_losses(run: dict[str, Any]) -> str | None:
    """As `tau_bench_losses`."""
    if run.get("termination_reason") == "max_steps":
        return "ran out of steps"
    scored = _mapping(run.get("reward_info"))
    lost = [part for part, reward in _mapping(scored.get("reward_breakdown")).items() if reward == 0]
    losses: list[str] = []
    if "DB" in lost or "ACTION" in lost:
        actions = (_mapping(check.get("action")) for check in _mappings(scored.get("action_checks")))
        expected = [_action(action) for action in actions if action.get("requestor") != "user"]
        losses += list(_differences(expected, _done(run.get("messages"))))
    for check in _mappings(scored.get("env_assertions")) if "ENV_ASSERTION" in lost else []:
        losses += [f"left {_mapping(check.get('env_assertion')).get('func_name')} unmet"] * (not check.get("met"))
    losses += [_UNSAID] * ("COMMUNICATE" in lost)
    return _joined([*losses, *(f"scored 0 for {part}" for part in lost)])


def _differences(expected: list[_Action], done: list[_Action]) -> Iterator[str]:
    missed, extra = [], [action for action in done if not action.name.startswith(_READS)]
    for wanted in (action for action in expected if not action.name.startswith(_READS)):
        if same := next((each for each in extra if each.name == wanted.name and not _differing(wanted, each)), None):
            extra.remove(same)
        else:
            missed.append(wanted)
    for wanted in missed:
        if near := [each for each in extra if each.name == wanted.name]:
            extra.remove(nearest := min(near, key=lambda each: len(_differing(wanted, each))))
            yield f"called {wanted.name} with the wrong {', '.join(_differing(wanted, nearest))}"
        else:
            yield f"left out a call of {wanted.name}"
    yield from (f"made a needless call of {action.name}" for action in extra)


def _differing(wanted: _Action, given: _Action) -> list[str]:
    return [key for key, value in wanted.arguments.items() if not _holds(given.arguments.get(key), value)]


def _holds(given: Any, wanted: Any) -> bool:
    """The tools ignore keys that they do not know."""
    if isinstance(wanted, dict) and isinstance(given, dict):
        return all(_holds(given.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list) and isinstance(given, list):
        return len(given) == len(wanted) and all(map(_holds, given, wanted))
    return bool(given == wanted)


def _done(messages: Any) -> list[_Action]:
    """The agent's calls that worked. Results come in the order of their calls."""
    waiting: list[_Action] = []
    done = []
    for entry in _mappings(messages):
        for message in _mappings(entry.get("tool_messages", [entry])):
            if message.get("role") != "tool":
                calls = _mappings(message.get("tool_calls")) if message.get("role") == "assistant" else []
                waiting = [_action(_mapping(call.get("function")) or call) for call in calls]
            elif waiting:
                action = waiting.pop(0)
                if not (message.get("error") or str(message.get("content")).startswith("Error")):
                    done.append(action)
    return done


def _action(call: dict[str, Any]) -> _Action:
    arguments = call.get("kwargs") or call.get("arguments")
    return _Action(str(call.get("name")), _mapping(parsed(arguments) if isinstance(arguments, str) else arguments))


def _joined(losses: list[str]) -> str | None:
    return "; ".join(dict.fromkeys(losses)) or None


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _mappings(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
