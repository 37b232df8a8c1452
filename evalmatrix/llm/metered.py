# TEMPORARY
from types import SimpleNamespace
from typing import Any


def Metered(admission: Any, caps_cost: bool) -> Any:
    return SimpleNamespace(admission=admission, caps_cost=caps_cost)


def AgentUsage(models: Any, *arguments: Any) -> Any:
    return models.agent_usage(*arguments)
