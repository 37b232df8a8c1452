"""How a simulated user behaves."""

from typing import Any, Literal, Self

from pydantic import model_validator

from evalmatrix.records import CONVERSATION_COLUMNS
from evalmatrix.spec.strict import Fraction, Name, Strict, Text, problem

BUILT_IN_TRAITS = ("patience", "assertiveness", "politeness", "technical_level")
CATEGORICAL_FIELDS = ("communication_style", "emotional_arc", "cultural_context")
NEUTRAL = 0.5


class Trait(Strict):
    """A trait of the user's own, described by the behaviour at 0 and at 1."""

    low: Text
    high: Text


class Persona(Strict):
    name: Name
    patience: Fraction = NEUTRAL
    assertiveness: Fraction = NEUTRAL
    politeness: Fraction = NEUTRAL
    technical_level: Fraction = NEUTRAL
    traits: dict[Name, Fraction] = {}
    background: str = ""
    communication_style: Literal["formal", "casual", "terse", "verbose"] | None = None
    emotional_arc: str | None = None
    cultural_context: str | None = None

    @model_validator(mode="after")
    def _check_trait_names(self) -> Self:
        for name in self.traits:
            check_trait_name(name)
        return self

    @property
    def levels(self) -> dict[str, float]:
        """Every trait, built in or not."""
        return {name: getattr(self, name) for name in BUILT_IN_TRAITS} | self.traits

    def varied(self, name: str, changes: dict[str, Any]) -> "Persona":
        """A copy with some traits or categorical fields changed."""
        fields = {key: value for key, value in changes.items() if key in BUILT_IN_TRAITS + CATEGORICAL_FIELDS}
        traits = self.traits | {key: value for key, value in changes.items() if key not in fields}
        return Persona.model_validate(self.model_dump() | fields | {"name": name, "traits": traits})


def check_trait_name(name: str) -> None:
    if name in BUILT_IN_TRAITS:
        raise problem(f"{name!r} is built in: set it on the persona itself, not under `traits`", "traits", name)
    # Each trait becomes a DataFrame column beside these.
    if name in (*CONVERSATION_COLUMNS, "criteria_meta", "state"):
        raise problem(f"{name!r} is the name of a result column; give the trait another name", "traits", name)
