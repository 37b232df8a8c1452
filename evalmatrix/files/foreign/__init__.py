"""Other tools' scenario files."""

from pathlib import Path
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.foreign.arksim import ArkSimScenario
from evalmatrix.files.foreign.base import Foreign
from evalmatrix.files.foreign.deepeval import ConversationalGolden, Golden
from evalmatrix.files.foreign.evaluatorq import Datapoint
from evalmatrix.files.foreign.promptfoo import SIMULATED_USER, PromptfooTest, tests_of
from evalmatrix.files.foreign.tau2 import Tau2Task
from evalmatrix.files.foreign.vision_agents import BriefScenario, GoalScenario

# Suites that are not read, each by keys that together mark it.
_UNREAD = {
    "an eval set of Google's ADK": (("eval_set_id",), ("evalSetId",), ("eval_cases",), ("query", "expected_tool_use")),
    "a file of Rasa's tests": (("test_cases",), ("stories",), ("test_case", "steps")),
    "a test plan of AWS Agent Evaluation": (("evaluator", "target", "tests"),),
    "a sample of Ragas": (("user_input", "reference"),),
    "an example of LangSmith": (("inputs", "outputs", "dataset_id"),),
}


def entries_of_suite(data: Any, path: Path) -> list[dict[str, Any]] | None:
    """The entries, if the whole file is another tool's configuration. A tool whose suites are not read is named."""
    entry = data[0] if isinstance(data, list) and data else data
    if not isinstance(entry, dict) or entry.keys() & {"agent", "agents", "goal", "script", "scenario"}:
        return None
    if (entry is data and entry.keys() & {"defaultTest", "prompts", "providers"}) or SIMULATED_USER in str(
        entry.get("tests")
    ):
        try:
            return tests_of(entry)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    for what, marks in _UNREAD.items():
        if any(entry.keys() >= set(keys) for keys in marks):
            raise InputError(f"{path}: this is {what}, which is not read. Write each test as a scenario")
    return None


def foreign_format(entry: dict[str, Any], path: Path) -> type[Foreign] | None:
    """The tool that wrote an entry, told by keys that no scenario of ours has."""
    if "user_scenario" in entry:
        return Tau2Task
    if isinstance(entry.get("provider"), dict) and entry["provider"].get("id") == SIMULATED_USER:
        return PromptfooTest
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
