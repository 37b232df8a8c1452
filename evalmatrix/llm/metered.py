# TEMPORARY
from typing import Any


def AgentUsage(models: Any, *arguments: Any) -> Any:
    return models.agent_usage(*arguments)
