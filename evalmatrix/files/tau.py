"""Result files of tau-bench and tau2-bench, reworded as ordinary records."""

import re
from typing import Any

from evalmatrix.errors import InputError

_END_MARKER = re.compile(r"###(STOP|TRANSFER|OUT-OF-SCOPE)###")


def from_tau_bench(run: dict[str, Any]) -> dict[str, Any]:
    messages = [
        # Its tools report a failure only in their text.
        message | {"is_error": message.get("role") == "tool" and str(message.get("content")).startswith("Error")}
        for message in _mappings(run["traj"], "traj")
    ]
    return {
        "task_id": run.get("task_id"),
        "trial": run.get("trial"),
        "reward": run.get("reward"),
        "goal": _at(run, "info", "task", "instruction"),
        "messages": _without_markers(messages),
        # Running out of steps is a normal end; only a crash is not.
        "finished": bool(messages) and not _at(run, "info", "error"),
    }


def from_tau2(results: dict[str, Any]) -> list[dict[str, Any]]:
    goals = {str(task.get("id")): _goal(task) for task in _mappings(results.get("tasks") or [], "tasks")}
    return [
        {
            "task_id": run.get("task_id"),
            "trial": run.get("trial"),
            "reward": _at(run, "reward_info", "reward"),
            "goal": goals.get(str(run.get("task_id"))),
            "agent": _at(results, "info", "agent_info", "llm"),
            "messages": _without_markers(_tau2_messages(run.get("messages"))),
            "finished": run.get("termination_reason") in ("user_stop", "agent_stop", "max_steps"),
        }
        for run in _mappings(results["simulations"], "simulations")
    ]


def _goal(task: dict[str, Any]) -> Any:
    instructions = _at(task, "user_scenario", "instructions")
    return instructions.get("reason_for_call") if isinstance(instructions, dict) else instructions


def _tau2_messages(given: Any) -> list[dict[str, Any]]:
    """In some domains the user has tools of their own, whose calls must not count as the agent's."""
    messages = []
    for entry in _mappings(given, "messages"):
        for message in _mappings(entry.get("tool_messages", [entry]), "tool_messages"):
            if message.get("role") == "user":
                messages.append({"role": "user", "content": message.get("content")})
            elif message.get("role") != "tool":
                messages.append(message)
            elif message.get("requestor") != "user":
                messages.append(message | {"tool_call_id": message.get("id")})
    return messages


def _without_markers(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    kept = []
    for message in messages:
        if message.get("role") == "user":
            message = message | {"content": _END_MARKER.sub("", str(message.get("content") or "")).strip()}
            if not message["content"]:
                continue
        kept.append(message)
    return kept


def _mappings(value: Any, key: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise InputError(f"`{key}` must be a list of mappings")
    return value


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
