"""The tasks of tau2-bench."""

from typing import Any

from pydantic import ConfigDict

from evalmatrix.files.foreign.base import Foreign, Imported, Part, bullets, criteria, paragraphs
from evalmatrix.files.foreign.trajectory import ExpectedCall, Trajectory
from evalmatrix.spec.strict import Text

_END_STATE = (
    "What the agent changes with its tools is what the reference calls in the ground truth change, and nothing else. "
    "Calls that only look something up may differ"
)


class _Instructions(Part):
    domain: str | None = None
    reason_for_call: Text
    known_info: str | None = None
    unknown_info: str | None = None
    task_instructions: str | None = None


class _User(Part):
    persona: str | None = None
    instructions: _Instructions | Text


class _Action(Part):
    name: Text
    arguments: dict[str, Any] = {}
    requestor: str = "assistant"
    compare_args: list[str] | None = None
    action_id: Any = None
    info: Any = None

    def expected(self) -> ExpectedCall:
        compared = self.arguments if self.compare_args is None else self.compare_args
        return ExpectedCall(self.name, {key: value for key, value in self.arguments.items() if key in compared})


class _Evaluation(Part):
    actions: list[_Action] | None = None
    communicate_info: list[Text] | None = None
    nl_assertions: list[Text] | None = None
    env_assertions: list[Any] | None = None
    reward_basis: list[str] = ["DB", "COMMUNICATE"]


class Tau2Task(Foreign):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    id: Text | None = None
    user_scenario: _User
    evaluation_criteria: _Evaluation | None = None
    initial_state: dict[str, Any] | None = None
    # Labels, which change nothing in a run.
    description: Any = None
    ticket: Any = None
    annotations: Any = None
    issues: Any = None

    def imported(self, default_name: str) -> Imported:
        told, wanted = self.user_scenario.instructions, self.evaluation_criteria or _Evaluation()
        told = _Instructions(reason_for_call=told) if isinstance(told, str) else told
        unknown = told.unknown_info and f"What you do not know: {told.unknown_info}"
        facts = [f"The agent tells the user this: {fact}" for fact in wanted.communicate_info or []]
        scenario: dict[str, Any] = {
            "name": self.id or default_name,
            "goal": told.reason_for_call,
            "context": paragraphs(told.known_info, unknown, told.task_instructions),
            "criteria": criteria("must_hold", wanted.nl_assertions or []) + criteria("must_happen", facts),
            "setup": {"initial_state": self.initial_state} if self.initial_state else {},
        }
        persona = self.user_scenario.persona
        imported = Imported(scenario, {"name": "user", "background": persona} if persona else None)
        own = [action for action in wanted.actions or [] if action.requestor == "assistant"]
        if own and "ACTION" in wanted.reward_basis:
            Trajectory(tuple(action.expected() for action in own), "contains").add_to(imported, "actions")
        if wanted.actions is not None and "DB" in wanted.reward_basis:
            calls = [str(ExpectedCall(action.name, action.arguments)) for action in own]
            scenario["ground_truth"] = bullets("The reference calls:", calls) or "There are no reference calls."
            scenario["criteria"].append({"id": "end-state", "type": "must_hold", "description": _END_STATE})
            imported.notes.append("tau2's database is not compared: the judge reads the agent's calls beside `actions`")
        if wanted.env_assertions or len(own) < len(wanted.actions or []):
            scenario["control"] = True
            imported.notes.append(
                "`env_assertions` and the user's own tools need tau2, so a pass needs the goal instead"
            )
        return imported
