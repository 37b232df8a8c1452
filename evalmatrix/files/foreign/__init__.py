"""Other tools' scenario files."""

from pathlib import Path
from typing import Any

from evalmatrix.files.foreign.arksim import ArkSimScenario
from evalmatrix.files.foreign.base import Foreign
from evalmatrix.files.foreign.deepeval import ConversationalGolden, Golden
from evalmatrix.files.foreign.evaluatorq import Datapoint
from evalmatrix.files.foreign.vision_agents import BriefScenario, GoalScenario


def foreign_format(entry: dict[str, Any], path: Path) -> type[Foreign] | None:
    """The tool that wrote an entry, told by keys that no scenario of ours has."""
    if "scenario_id" in entry:
        return ArkSimScenario
    if isinstance(entry.get("inputs"), dict) or isinstance(entry.get("scenario"), dict):
        return Datapoint
    if "success" in entry:
        return GoalScenario
    if "goal" in entry or "script" in entry:
        return None
    if "scenario" in entry:
        return BriefScenario if "criteria" in entry or path.suffix.lower() == ".toml" else ConversationalGolden
    return Golden if "input" in entry else None
