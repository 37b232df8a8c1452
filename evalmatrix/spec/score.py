"""A number for each conversation, from a rubric that the judge applies or from a function."""

from dataclasses import fields
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from evalmatrix.records import Conversation
from evalmatrix.spec.strict import Code, Name, Number, Strict, Text, name_of, problem

DEFAULT_SCALE = [1.0, 5.0]
# A score is a column of `conversations`, beside these.
TAKEN_NAMES = {*(item.name for item in fields(Conversation)), "criteria_meta", "habits", "goal"}


class Score(Strict):
    model_config = ConfigDict(serialize_by_alias=True)

    rubric: Text | None = None
    scale: list[Number] = Field(DEFAULT_SCALE, min_length=2, max_length=2, description="A rubric's lowest and highest")
    python: Code | None = None
    with_: dict[str, Any] = Field({}, alias="with", description="Keyword arguments for the function")
    min: Number | None = Field(None, description="A conversation that scores less fails")

    @model_validator(mode="after")
    def _can_be_given(self) -> Self:
        low, high = self.scale
        if bool(self.rubric) == bool(self.python):
            raise problem("a score needs either `rubric` or `python`")
        if self.rubric and self.with_:
            raise problem("`with` belongs to a `python` score", "with")
        if self.python and self.scale != DEFAULT_SCALE:
            raise problem("`scale` belongs to a `rubric`", "scale")
        if low >= high:
            raise problem("`scale` is the lowest score and then the highest, such as [1, 5]", "scale")
        if self.rubric and self.min is not None and not low < self.min <= high:
            raise problem(f"`min` must be above {low:g} and at most {high:g}, the ends of the `scale`", "min")
        return self

    def is_given_like(self, other: "Score | None") -> bool:
        """Whether the two would give a conversation the same number."""
        mine, theirs = (s and s.model_dump(mode="json", exclude={"min"}, fallback=name_of) for s in (self, other))
        return mine == theirs


def _from_rubric(value: Any) -> Any:
    return {"rubric": value} if isinstance(value, str) else value


Scores = dict[Name, Annotated[Score, BeforeValidator(_from_rubric, json_schema_input_type=str | Score)]]


def stored_scores(resolved: dict[str, Any], scenario: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A stored scenario's scores, with those that it inherits."""
    return (resolved.get("scores") or {}) | (scenario.get("scores") or {})
