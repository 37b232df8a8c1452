"""How a simulated user behaves."""

import tomllib
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PlainValidator, TypeAdapter, WithJsonSchema, model_validator

from evalmatrix import prompts
from evalmatrix.records import CONVERSATION_COLUMNS
from evalmatrix.spec.strict import Fraction, Name, Names, Strict, Text, problem, refuse_duplicates

BUILT_IN_TRAITS = ("patience", "assertiveness", "politeness", "technical_level")
CATEGORICAL_FIELDS = ("communication_style", "emotional_arc", "cultural_context", "language")
NEUTRAL = 0.5
OFF, ON = "off", "on"  # the values of a habit
NO_HABITS = "none"


def is_word(value: Any) -> bool:
    """Whether this is text that cannot be taken for a number."""
    return isinstance(value, str) and any(map(str.isalpha, value)) and not _is_number(value)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


@cache
def _fraction() -> TypeAdapter[float]:
    return TypeAdapter(Fraction)


def _level(value: Any) -> Any:
    return value.strip() if is_word(value) else _fraction().validate_python(value)


def _described(values: Any) -> Any:
    """Lets a list stand for values that need no description."""
    is_texts = isinstance(values, list) and all(isinstance(value, str) for value in values)
    return {value: value for value in values} if is_texts else values


_Level = Annotated[
    Any, PlainValidator(_level), WithJsonSchema({"type": ["number", "string"], "minimum": 0, "maximum": 1})
]
_Values = Annotated[dict[Name, Text], BeforeValidator(_described, json_schema_input_type=dict[str, str] | list[str])]


class Trait(Strict):
    """A trait of the user's own: the behaviour at 0 and at 1 or, if it is categorical, at each of its values."""

    low: Text | None = None
    high: Text | None = None
    values: _Values | None = None

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if self.values is None:
            if not (self.low and self.high):
                raise problem("a trait needs both `low` and `high`, or else `values`")
        elif self.low or self.high:
            raise problem("a trait has either `low` and `high` or `values`, not both", "values")
        elif len(self.values) < 2 or not all(is_word(value) and "," not in value for value in self.values):
            raise problem("`values` needs two or more words or phrases, with no commas", "values")
        return self


class Persona(Strict):
    name: Name
    patience: Fraction = NEUTRAL
    assertiveness: Fraction = NEUTRAL
    politeness: Fraction = NEUTRAL
    technical_level: Fraction = NEUTRAL
    traits: dict[Name, _Level] = {}
    habits: Names = []
    background: str = ""
    communication_style: Literal["formal", "casual", "terse", "verbose"] | None = None
    emotional_arc: str | None = None
    cultural_context: str | None = None
    language: Name | None = None

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in self.traits:
            check_trait_name(name)
        refuse_duplicates(self.habits, "habit", "habits")
        return self

    @property
    def levels(self) -> dict[str, Any]:
        """Every trait, built in or not: a number, or a categorical trait's value. Each habit is there as true."""
        return {name: getattr(self, name) for name in BUILT_IN_TRAITS} | self.traits | dict.fromkeys(self.habits, True)

    def varied(self, name: str, changes: Mapping[str, Any]) -> "Persona":
        """A copy with some traits or categorical fields changed. True and false switch a habit on and off."""
        data: dict[str, Any] = self.model_dump() | {"name": name}
        for key, value in changes.items():
            if key in (*BUILT_IN_TRAITS, *CATEGORICAL_FIELDS, "habits"):
                data[key] = value
            elif isinstance(value, bool):
                data["habits"] = [habit for habit in data["habits"] if habit != key] + [key] * value
            else:
                data["traits"][key] = value
        return Persona.model_validate(data)


@cache
def stock_habits() -> dict[str, str]:
    """What each habit of the library makes the user do."""
    return tomllib.loads(prompts.read("habits.toml"))


def habits_in(level: str) -> list[str]:
    """The habits in a level of `habits`, such as `typos+piecemeal`."""
    return [] if level == NO_HABITS else [name.strip() for name in level.split("+")]


def check_trait_name(name: str, key: str = "traits") -> None:
    if name in BUILT_IN_TRAITS:
        raise problem(f"{name!r} is built in: set it on the persona itself, not under `{key}`", key, name)
    # Each trait and habit becomes a DataFrame column beside these.
    if name in (*CONVERSATION_COLUMNS, "criteria_meta", "state", "habits"):
        raise problem(f"{name!r} is the name of a result column; give the {key[:-1]} another name", key, name)
