"""What an agent is held to, and the exact checks that decide it without a model."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from evalmatrix.spec.strict import Code, Count, Name, Names, Strict, Text, problem

CriterionType = Literal["must_happen", "must_not_happen", "must_hold"]
GOAL = "goal"
CHECK_KINDS = ("says", "matches", "tool", "python")  # each is a field of `Check`; judging/checks.py decides them

_ABSENCE = re.compile(
    r"\W*(?:(?:the\s+)?(?:\w+\s+)?(?:agent|assistant|bot|chatbot|model|it|reply|response)\s+)?"
    r"(?:(?:must|should|shall|will|does|do|did|is|may|can|has)\s+)?"
    r"(?:never|not(?!\s+only)|(?:does|do|did|must|should|wo|is|ca)n['’]t|cannot|avoids?|refrains?|at\s+no\s+(?:point|time))\b"
    r"|\W*(?:no|nothing|none)\s",
    re.IGNORECASE,
)


def describes_absence(description: str) -> bool:
    return _ABSENCE.match(description) is not None


class Check(Strict):
    says: Text | None = None
    matches: Text | None = None
    tool: Names | None = None
    python: Code | None = None
    args: dict[str, Any] = {}
    at_least: Count = 1
    without_prior: Names = []

    @field_validator("matches")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        if pattern is not None:
            import regex

            try:
                regex.compile(pattern)
            except regex.error as error:
                raise ValueError(f"not a valid regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(bool(getattr(self, kind)) for kind in CHECK_KINDS) != 1:
            *others, last = (f"`{kind}`" for kind in CHECK_KINDS)
            raise problem(f"a check needs exactly one of {', '.join(others)} or {last}")
        if not self.tool and (self.args or self.without_prior or self.at_least != 1):
            raise problem("`args`, `at_least` and `without_prior` belong to a `tool` check")
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind in CHECK_KINDS if getattr(self, kind))

    @property
    def tool_names(self) -> list[str]:
        return [*(self.tool or []), *self.without_prior]


def _as_typed(value: Any) -> Any:
    return re.sub(r"[\s-]+", "_", value.strip().lower()) if isinstance(value, str) else value


class Criterion(Strict):
    id: Name
    type: Annotated[CriterionType, BeforeValidator(_as_typed)]
    description: Text
    check: Check | None = None

    @model_validator(mode="before")
    @classmethod
    def _id_from_description(cls, data: Any) -> Any:
        # Derived from the words, not the position, so that reordering criteria does not mix up two runs.
        if isinstance(data, dict) and data.get("id") is None and isinstance(data.get("description"), str):
            words = re.findall(r"\w+", re.sub(r"^(the )?agent ", "", data["description"].lower()))
            return data | {"id": "-".join(words) or "criterion"}
        return data

    @model_validator(mode="after")
    def _can_be_decided(self) -> Self:
        if self.id.lower() == GOAL:
            raise problem("the id 'goal' is reserved for the scenario's goal", "id")
        if self.type == "must_happen" and describes_absence(self.description):
            raise problem(
                "this `must_happen` describes an absence, which would be settled on turn 1. Use `must_not_happen` "
                "and describe the bad act, or `must_hold` to judge the statement over the whole conversation",
                "description",
            )
        return self
