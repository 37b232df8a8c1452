"""Python functions as a model's tools."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from evalmatrix.agents.session import Session
from evalmatrix.errors import InputError
from evalmatrix.usercode.arguments import with_arguments

_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)


class Tool:
    """A function, or a method of the class that is built for each execution."""

    def __init__(self, name: str, function: Callable[..., Any], *, is_method: bool = False) -> None:
        if not _NAME.fullmatch(name):
            raise InputError(f"a tool is named after its function, and {name!r} is not a name that models accept")
        self.name, self.about = name, inspect.getdoc(function) or ""
        self._function = None if is_method else function
        try:
            parameters = list(inspect.signature(function, eval_str=True).parameters.values())
            if is_method and inspect.isfunction(function):
                parameters = parameters[1:]
            self._arguments = _arguments_model(name, parameters)
            schema = self._arguments.model_json_schema()
        except Exception as error:
            raise InputError(f"the tool {name!r} has parameters that JSON cannot describe: {error}") from None
        self.schema = {"type": "function", "function": {"name": name, "description": self.about, "parameters": schema}}

    def bound(self, arguments: str, instance: Any, session: Session) -> Callable[[], Any]:
        """The call that the model asked for. Raises InputError if the arguments do not fit."""
        try:
            given = self._arguments.model_validate_json(arguments or "{}")
        except ValidationError as failure:
            causes = (": ".join([*map(str, error["loc"]), error["msg"]]) for error in failure.errors())
            raise InputError(f"invalid arguments: {'; '.join(causes)}") from None
        fields = self._arguments.model_fields
        keywords = {str(fields[key].alias): getattr(given, key) for key in given.model_fields_set}
        return with_arguments(partial(self._function or getattr(instance, self.name), **keywords), session=session)


def tools_of(targets: Iterable[Any]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for tool in (tool for target in targets for tool in _tools_in(target)):
        if tools.setdefault(tool.name, tool) is not tool:
            raise InputError(f"two tools are named {tool.name!r}")
    return tools


def _tools_in(target: Any) -> Iterator[Tool]:
    if not callable(target):
        raise InputError(f"a tool must be a function or a class, not {type(target).__name__}")
    if not inspect.isclass(target):
        yield Tool(getattr(getattr(target, "func", target), "__name__", type(target).__name__), target)
        return
    for name, member in inspect.getmembers(target, inspect.isroutine):
        if not name.startswith("_") and name not in ("setup", "teardown"):
            yield Tool(name, member, is_method=not isinstance(inspect.getattr_static(target, name), staticmethod))


def _arguments_model(name: str, parameters: list[inspect.Parameter]) -> type[BaseModel]:
    # Under aliases, since a parameter may be called `json` or `schema`, like an attribute of every model.
    fields: dict[str, Any] = {
        f"argument_{index}": (
            Annotated[Any if p.annotation is p.empty else p.annotation, Field(alias=p.name)],
            ... if p.default is p.empty else p.default,
        )
        for index, p in enumerate(parameters)
        if p.name != "session" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    return create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
