"""DeepEval goldens, of a conversation or of a single turn."""

from typing import Annotated, Any

from pydantic import AliasChoices, AliasGenerator, BeforeValidator, ConfigDict
from pydantic.alias_generators import to_camel

from evalmatrix.files.foreign.base import Arguments, Foreign, Imported, Part, Unpacked, bullets, criteria, paragraphs
from evalmatrix.files.foreign.trajectory import ExpectedCall, Trajectory
from evalmatrix.spec.strict import Text
from evalmatrix.text import as_text

_EITHER_CASE = ConfigDict(alias_generator=AliasGenerator(validation_alias=lambda key: AliasChoices(key, to_camel(key))))
# Its CSV and JSONL files join a list with bars.
_Joined = Annotated[list[str], BeforeValidator(lambda value: value.split("|") if isinstance(value, str) else value)]


class _Turn(Part):
    role: str
    content: str


class _Persona(Part):
    name: str | None = None
    characteristics: str
    metadata: Any = None


class _Expectations(Part):
    model_config = _EITHER_CASE
    must: list[Text] = []
    must_not: list[Text] = []


class _Tool(Part):
    model_config = _EITHER_CASE
    name: Text
    input_parameters: Arguments | None = None


class _Golden(Foreign):
    model_config = _EITHER_CASE
    name: str | None = None
    context: _Joined | None = None
    expectations: Annotated[_Expectations, Unpacked] | None = None
    expected_tools: Annotated[list[_Tool], Unpacked] | None = None
    # Labels, which change nothing in a run.
    id: Any = None
    comments: Any = None
    source_file: Any = None
    additional_metadata: Any = None
    custom_column_key_values: Any = None

    def _imported(self, name: str, scenario: dict[str, Any], expected: str | None) -> Imported:
        wanted = self.expectations or _Expectations()
        held = [{"id": "expected", "type": "must_hold", "description": expected}] if expected else []
        held += criteria("must_hold", wanted.must) + criteria("must_not_happen", wanted.must_not)
        truth = "\n".join(self.context or []) or None
        imported = Imported(scenario | {"name": self.name or name, "criteria": held, "ground_truth": truth})
        if self.expected_tools:
            calls = tuple(ExpectedCall(tool.name, tool.input_parameters or {}) for tool in self.expected_tools)
            Trajectory(calls, "contains").add_to(imported, "tools")
        return imported


class ConversationalGolden(_Golden):
    scenario: Text
    expected_outcome: str | None = None
    user_description: str | None = None
    persona: Annotated[_Persona, Unpacked] | None = None
    turns: Annotated[list[_Turn], Unpacked] | None = None

    def imported(self, default_name: str) -> Imported:
        turns = self.turns or []
        said = [turn.content for turn in turns if turn.role == "user" and turn.content.strip()]
        context = bullets("What you might say later, if it fits the conversation:", said[1:])
        scenario = {"goal": self.scenario, "first_message": said[0] if said else None, "context": context}
        outcome = self.expected_outcome and f"The conversation reaches this outcome: {self.expected_outcome}"
        imported = self._imported(default_name, scenario, outcome)
        if len(turns) > len(said[:1]):
            imported.notes.append(
                "`turns` are not replayed: the first user message opens the conversation, the user knows the later "
                "ones, and the agent writes its own replies"
            )
        persona = self.persona or _Persona(characteristics=self.user_description or "")
        if background := paragraphs(persona.characteristics, as_text(persona.metadata or "")):
            imported.persona = {"name": persona.name or "user", "background": background}
        return imported


class Golden(_Golden):
    input: Text
    expected_output: str | None = None

    def imported(self, default_name: str) -> Imported:
        expected = self.expected_output and f"The agent's reply agrees in substance with this: {self.expected_output}"
        scenario = {"script": [self.input], "goal": None if expected else f"Get a good answer to this: {self.input}"}
        return self._imported(default_name, scenario, expected)
