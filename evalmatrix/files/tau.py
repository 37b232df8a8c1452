"""Result files of tau-bench, tau2-bench and Inspect, reworded as ordinary records."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.rewards import tau2_losses, tau_bench_losses

_END_MARKER = re.compile(r"###(STOP|TRANSFER|OUT-OF-SCOPE)###")


def from_tau_bench(run: dict[str, Any]) -> dict[str, Any]:
    messages = _mappings(run["traj"], "traj")
    return {
        "task_id": run.get("task_id"),
        "trial": run.get("trial"),
        "reward": run.get("reward"),
        "reward_losses": tau_bench_losses(run),
        "goal": _at(run, "info", "task", "instruction"),
        "messages": _without_markers(messages),
        # Running out of steps is a normal end; only a crash is not.
        "finished": bool(messages) and not _at(run, "info", "error"),
    }


def from_tau2(results: dict[str, Any], simulations: Iterable[Any]) -> Iterator[dict[str, Any]]:
    goals = {str(task.get("id")): _goal(task) for task in _mappings(results.get("tasks") or [], "tasks")}
    return (
        {
            "task_id": run.get("task_id"),
            "trial": run.get("trial"),
            "reward": _at(run, "reward_info", "reward"),
            "reward_losses": tau2_losses(run),
            "goal": goals.get(str(run.get("task_id"))),
            "agent": _at(results, "info", "agent_info", "llm"),
            "policy": run.get("policy") or _at(results, "info", "environment_info", "policy"),
            "cost": _tau2_cost(run),
            "messages": _without_markers(_tau2_messages(run.get("messages"))),
            "finished": run.get("termination_reason") in ("user_stop", "agent_stop", "max_steps"),
        }
        for run in _each(simulations, "simulations")
    )


def from_inspect(log: dict[str, Any], samples: Iterable[Any]) -> Iterator[dict[str, Any]]:
    return (_from_sample(sample, log) for sample in _each(samples, "samples"))


def _from_sample(sample: dict[str, Any], log: dict[str, Any]) -> dict[str, Any]:
    if "messages" not in sample:
        return sample
    choices = _mappings(_at(sample, "output", "choices") or [], "choices")
    epoch = sample.get("epoch")
    return {
        "task_id": sample.get("id"),
        "trial": epoch - 1 if isinstance(epoch, int) and epoch else None,
        "agent": _at(log, "eval", "model"),
        "messages": sample["messages"],
        "error": sample.get("error") or _at(sample, "output", "error"),
        "stop_reason": choices[0].get("stop_reason") if choices else None,
        "finished": False if sample.get("limit") else None,
        # The messages lack the calls of a sub-agent, and those that were compacted away.
        "events": [event for event in _mappings(sample.get("events") or [], "events") if event.get("event") == "tool"],
    }


def _tau2_cost(run: dict[str, Any]) -> float | None:
    agent, user = run.get("agent_cost"), run.get("user_cost") or 0
    return agent + user if isinstance(agent, int | float) and isinstance(user, int | float) else None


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
                messages.append(message | {"raw_data": None})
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


def _each(items: Iterable[Any], key: str) -> Iterator[dict[str, Any]]:
    return (_mappings([item], key)[0] for item in items)


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
