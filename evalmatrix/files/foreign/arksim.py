"""ArkSim scenarios."""

from typing import Any, Literal

from evalmatrix.files.foreign.base import Foreign, Imported, Part, paragraphs
from evalmatrix.files.foreign.trajectory import ExpectedCall, Mode, Trajectory
from evalmatrix.spec.strict import Text


class _Knowledge(Part):
    content: str = ""


class _Call(Part):
    name: Text
    arguments: dict[str, Any] = {}
    arg_match_mode: Literal["exact", "ignore", "partial"] = "ignore"

    def expected(self) -> ExpectedCall:
        arguments = {} if self.arg_match_mode == "ignore" else self.arguments
        return ExpectedCall(self.name, arguments, exact=self.arg_match_mode == "exact")


class _Assertion(Part):
    type: Literal["tool_calls"]
    expected: list[_Call]
    match_mode: Mode = "unordered"


class ArkSimScenario(Foreign):
    scenario_id: Text
    user_id: Text = "user"
    goal: Text
    agent_context: str = ""
    user_profile: str = ""
    knowledge: list[_Knowledge] = []
    assertions: list[_Assertion] = []
    origin: Any = None  # how the scenario was generated

    def imported(self, default_name: str) -> Imported:
        facts = [item.content for item in self.knowledge if item.content]
        about = (
            self.agent_context and f'The agent that you talk to, not you, was given this role: "{self.agent_context}"'
        )
        scenario: dict[str, Any] = {
            "name": self.scenario_id,
            "goal": self.goal,
            "context": paragraphs(*facts, about),
            "ground_truth": paragraphs(*facts) or None,
            "control": True,  # ArkSim scores the goal as well as the assertions
            "criteria": [],
        }
        imported = Imported(scenario, {"name": self.user_id, "background": self.user_profile})
        for number, assertion in enumerate((assertion for assertion in self.assertions if assertion.expected), 1):
            trajectory = Trajectory(tuple(call.expected() for call in assertion.expected), assertion.match_mode)
            trajectory.add_to(imported, "tools" if number == 1 else f"tools-{number}")
        return imported
