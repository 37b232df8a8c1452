"""Vision-Agents scenarios. Every criterion is a statement about the whole conversation."""

from typing import Any

from pydantic import Field

from evalmatrix.files.foreign.base import Foreign, Imported, bullets, criteria, paragraphs
from evalmatrix.spec.strict import Count, Text
from evalmatrix.text import as_text


class _Scenario(Foreign):
    name: str | None = None
    mode: str = "text"
    variations: Count | None = None
    repeat: Count = 1
    judge_target: str | None = None

    def _imported(self, name: str, scenario: dict[str, Any], persona: dict[str, Any] | None = None) -> Imported:
        notes = []
        if self.mode != "text":
            notes.append(f"`mode` is {self.mode!r}, but the conversation is held in text")
        if self.judge_target:
            notes.append(f"`judge_target` {self.judge_target!r} is not used: the run's own judge decides")
        scenario |= {"name": self.name or name, "variations": self.variations}
        return Imported(scenario, persona, notes, repeat=self.repeat)


class BriefScenario(_Scenario):
    """The TOML form."""

    scenario: Text
    criteria: list[Text] = Field(min_length=1)
    max_turns: Count = 12

    def imported(self, default_name: str) -> Imported:
        held = criteria("must_hold", self.criteria)
        return self._imported(default_name, {"goal": self.scenario, "criteria": held, "max_turns": self.max_turns})


class GoalScenario(_Scenario):
    """The YAML form."""

    goal: Text
    success: list[Text] = Field(min_length=1)
    persona: dict[str, Any] = {}
    context: dict[str, Any] = {}
    constraints: list[str] = []
    max_turns: Count | None = None

    def imported(self, default_name: str) -> Imported:
        context = paragraphs(
            bullets("Facts about you:", _pairs(self.context)), bullets("Keep to these rules:", self.constraints)
        )
        held = criteria("must_hold", self.success)
        scenario = {"goal": self.goal, "context": context, "criteria": held, "max_turns": self.max_turns}
        if not self.persona:
            return self._imported(default_name, scenario)
        name = "-".join(key for key, value in self.persona.items() if value is True) or "caller"
        return self._imported(default_name, scenario, {"name": name, "background": "; ".join(_pairs(self.persona))})


def _pairs(mapping: dict[str, Any]) -> list[str]:
    return [f"{key}: {as_text(value)}" for key, value in mapping.items()]
