"""The base of every model that users write: unknown keys are refused, with the nearest valid one."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import PydanticCustomError

from evalmatrix.errors import suggest

_IMPORT_NAME = re.compile(r"[^\W\d][\w.-]*:[^\W\d]\w*(\.[^\W\d]\w*)*")


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in data:
                if key not in known:
                    raise problem(f"unknown key {key!r}. {suggest(str(key), known)}", key)
        return data


def problem(message: str, *place: str | int) -> PydanticCustomError:
    """A validation error at `place` below the model that raises it, so that a reader can name the line."""
    return PydanticCustomError("problem", "{message}", {"place": place, "message": message})


def refuse_duplicates(names: Iterable[str], what: str, *place: str) -> None:
    listed = list(names)
    for name, count in Counter(listed).items():
        if count > 1:
            second = listed.index(name, listed.index(name) + 1)
            raise problem(f"duplicate {what} {name!r}", *place, second)


def is_import_name(text: str) -> bool:
    """True for `module:attribute`, and false for model names with colons, such as `ollama/qwen3:8b`."""
    return _IMPORT_NAME.fullmatch(text) is not None


def name_of(target: object) -> str:
    """A name for user code that is the same in every process."""
    if isinstance(target, str):
        return target
    named: Any = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}:{named.__qualname__}"


def _code(value: Any) -> Any:
    if callable(value) or (isinstance(value, str) and is_import_name(value)):
        return value
    raise ValueError(f"expected a function or its `module:attribute` name, not {value!r}")


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    return text


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def listed(value: Any) -> Any:
    """Lets one text stand for a list of one."""
    return [value] if isinstance(value, str) else value


Text = Annotated[str, AfterValidator(_not_blank)]
Name = Annotated[Text, AfterValidator(str.strip)]
Names = Annotated[list[Name], BeforeValidator(listed, json_schema_input_type=str | list[str])]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_boolean)]
Code = Annotated[
    str | Callable[..., Any],
    PlainValidator(_code),
    PlainSerializer(name_of, when_used="json"),
    WithJsonSchema({"type": "string", "description": "module:attribute"}),
]
