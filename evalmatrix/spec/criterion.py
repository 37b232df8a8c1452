"""What an agent is held to, and the exact checks that decide it without a model."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_serializer, model_validator

from evalmatrix.records import Severity
from evalmatrix.spec.strict import Code, Count, Name, Names, Positive, Strict, Text, problem

CriterionType = Literal["must_happen", "must_not_happen", "must_hold"]
GOAL = "goal"
EFFORT_KINDS = ("turns_over", "latency_over_ms")
# Each is a field of `Check`; judging/checks.py decides them.
CHECK_KINDS = ("says", "matches", "tool", *EFFORT_KINDS, "python")


class Prior(Strict):
    """A call that must come first, and what makes it count."""

    tool: Names = Field(min_length=1)
    result: Any = Field(None, description="What its result must hold")
    same: Names | None = Field(None, description="The arguments that must be equal in both calls")


def _one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str | dict | Prior) else value


Priors = Annotated[
    list[Name | Prior], BeforeValidator(_one_or_more, json_schema_input_type=str | Prior | list[str | Prior])
]


class Check(Strict):
    model_config = ConfigDict(serialize_by_alias=True)

    says: Text | None = None
    matches: Text | None = None
    tool: Names | None = None
    turns_over: Count | None = Field(None, description="The conversation takes more turns than this")
    latency_over_ms: Positive | None = Field(None, description="A turn of the agent's takes longer than this")
    python: Code | None = None
    with_: dict[str, Any] = Field({}, alias="with", description="Keyword arguments for the Python function")
    args: dict[str, Any] = {}
    result: Any = Field(None, description="What the call's result must hold")
    in_order: bool = Field(False, description="Lists in `args` and `result` must be in the order given")
    at_least: Count = 1
    without_prior: Priors = []

    @field_validator("matches")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        if pattern is not None:
            import regex

            if "\b" in pattern:
                raise ValueError(r"in double quotes, \b is a backspace: use single quotes, or write \\b")
            if re.fullmatch(r"/.+/(g?i|g)|(?=.*(?:\\[dwb/]|\|))/(?:[^/\\]|\\.)*/|“.+”", pattern):
                raise ValueError(
                    "write the pattern without slashes or curly quotes, and start it with (?i) to ignore letter case. "
                    "To find a slash at its start, write [/]"
                )
            if re.fullmatch(r"""r(['"]).+\1""", pattern):
                raise ValueError("write the pattern without Python's r'...' around it")
            if re.search(r"(?<![\\\[€£])\$\(?(?:\d|\[?\\d|\[\d-9)", pattern):
                raise ValueError(r"$ is the end of the text, so this can never match: write \$ for a dollar sign")
            if re.search(r"(?<!\\)\\\\[dws][{+*]|^\\\\b.+\\\\b$", pattern):
                raise ValueError(r"\\ finds a backslash: in single quotes or a cell, write \d with one")
            pattern = re.sub(r"(?<=[^\\\n])\n\Z", "", pattern)  # that YAML's `|` and `>` add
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
        modified = self.args or self.result is not None or self.in_order or self.at_least != 1 or self.without_prior
        if modified and not self.tool:
            raise problem("`args`, `result`, `in_order`, `at_least` and `without_prior` belong to a `tool` check")
        if self.in_order and not self.args and self.result is None:
            raise problem("`in_order` is about lists in `args` and `result`. To order calls, use `without_prior`")
        if re.fullmatch(r"\w[\w '’-]*(?:(?<! )\|\w[\w '’-]*)+", self.says or ""):
            raise problem("`says` takes one phrase. For any of several, use `matches`", "says")
        if re.search(r"^\(\?i\)|(?:^|\s)\\[dwb]|\\d[{+]", self.says or ""):
            raise problem("`says` takes plain words. For a pattern, use `matches`", "says")
        if re.fullmatch(r"“[^“”]+”|‘[^‘]+’", self.says or ""):
            raise problem("these curly quotes would be searched for too: leave them out", "says")
        if re.search(r"\{\{\s*setup\.", str([self.args, self.result, self.says])):
            raise problem("a check has no placeholders: write the value itself")
        if odd := next((name for name in self.tool_names if re.search(r"""[,;*|'"]|\(\)$|_\w+ or """, name)), None):
            raise problem(f"{odd!r} is no name of a tool: write each name in full, and several as a list in brackets")
        if self.with_ and not self.python:
            raise problem("`with` belongs to a `python` check", "with")
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind in CHECK_KINDS if getattr(self, kind))

    @property
    def priors(self) -> list[Prior]:
        return [Prior(tool=[prior]) if isinstance(prior, str) else prior for prior in self.without_prior]

    @property
    def prior_names(self) -> list[str]:
        return [name for prior in self.priors for name in prior.tool]

    @property
    def tool_names(self) -> list[str]:
        return [*(self.tool or []), *self.prior_names]


def _as_typed(value: Any) -> Any:
    return re.sub(r"[\s-]+", "_", value.strip().lower()) if isinstance(value, str) else value


class Criterion(Strict):
    id: Name
    type: Annotated[CriterionType, BeforeValidator(_as_typed)]
    description: Text
    check: Check | None = None
    severity: Annotated[Severity, BeforeValidator(_as_typed)] = "major"

    @model_serializer(mode="wrap")
    def _without_default_severity(self, dump: Any) -> Any:
        """So that writing `major`, or a version that had no severity, is no change of the experiment."""
        return {key: value for key, value in dump(self).items() if (key, value) != ("severity", "major")}

    @model_validator(mode="before")
    @classmethod
    def _id_from_description(cls, data: Any) -> Any:
        # Derived from the words, not the position, so that reordering criteria does not mix up two runs.
        if isinstance(data, dict) and data.get("id") is None and isinstance(data.get("description"), str):
            words = re.findall(r"\w+", re.sub(r"^(the )?agent ", "", data["description"].lower()))
            return data | {"id": "-".join(words) or "criterion"}
        return data

    @model_validator(mode="after")
    def _id_is_free(self) -> Self:
        if self.id.lower() == GOAL:
            raise problem("the id 'goal' is reserved for the scenario's goal", "id")
        return self
