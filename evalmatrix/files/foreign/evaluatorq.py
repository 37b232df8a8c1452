"""evaluatorq datapoints: a persona and a scenario a line, bare or inside a data set's `inputs`."""

from typing import Annotated, Any

from pydantic import model_validator

from evalmatrix.files.foreign.base import Foreign, Imported, Part, Unpacked, paragraphs
from evalmatrix.spec.strict import Fraction, Text

_INPUT_FORMATS = {
    "plain_text": "",
    "with_url": "Include relevant links in your messages.",
    "with_attachment": "Refer to files that you have attached.",
    "form_data": "Lay out your messages like a filled-in form.",
    "code_block": "Include code or logs in code blocks.",
    "mixed_media": "Mix text with links, code and references to attached files.",
}


class _Persona(Part):
    name: Text
    patience: Fraction | None = None
    assertiveness: Fraction | None = None
    politeness: Fraction | None = None
    technical_level: Fraction | None = None
    communication_style: str | None = None
    background: str | None = None
    emotional_arc: str | None = None
    cultural_context: str | None = None


class _Criterion(Part):
    description: Text
    type: str


class _Scenario(Part):
    name: Text
    goal: Text
    context: str | None = None
    starting_emotion: str | None = None
    conversation_strategy: str | None = None
    ground_truth: str | None = None
    criteria: list[_Criterion] | None = None
    is_edge_case: bool | None = None
    input_format: str | None = None


class Datapoint(Foreign):
    persona: Annotated[_Persona, Unpacked] | None = None
    scenario: Annotated[_Scenario, Unpacked]
    first_message: str | None = None
    # Labels, and a prompt that evaluatorq itself rebuilds from the persona and the scenario.
    id: Any = None
    category: Any = None
    user_system_prompt: Any = None

    @model_validator(mode="before")
    @classmethod
    def _open_envelope(cls, data: dict[str, Any]) -> dict[str, Any]:
        if isinstance(data.get("inputs"), dict):
            data = {key: value for key, value in data.items() if key != "inputs"} | data["inputs"]
            if "scenario" not in data and "goal" in data:  # its earlier, flat form
                name, goal, context = (data.pop(key, None) for key in ("scenario_name", "goal", "context"))
                data["scenario"] = {"name": name or goal, "goal": goal, "context": context}
                data.setdefault("persona", {"name": data.pop("persona_name", None) or "user"})
        return data

    def imported(self, default_name: str) -> Imported:
        given, notes = self.scenario, []
        criteria = [
            {"type": kind, "description": text}
            for kind, text in dict.fromkeys((c.type, c.description) for c in given.criteria or [])
        ]
        if given.input_format not in (None, *_INPUT_FORMATS):
            notes.append(f"`input_format` {given.input_format!r} is not used")
        scenario = given.model_dump(
            include={"name", "goal", "starting_emotion", "conversation_strategy", "ground_truth"}
        )
        scenario |= {
            "context": paragraphs(given.context, _INPUT_FORMATS.get(given.input_format or "")),
            "criteria": criteria,
            "tags": ["edge_case"] if given.is_edge_case else [],
            "first_message": (self.first_message or "").strip() or None,
        }
        persona = (
            self.persona.model_dump(include=set(_Persona.model_fields), exclude_none=True) if self.persona else None
        )
        return Imported(scenario, persona, notes)
