"""Which arguments a user's function gets: one rule for agents, hooks, tools, checks and users.

Every function of a kind is *given* some arguments, by position. Others are *offered*, in an order. A required
positional parameter takes the next one offered. Any other parameter takes the one of its own name, if there is one.
"""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType
from typing import Any, NoReturn

from evalmatrix.errors import InputError
from evalmatrix.spec.scenario import Scenario

_OF_A_SCENARIO = re.compile(r"s|sc|scn|scen|case|\w*scenario")


class _Unasked(Scenario):
    """The scenario, for a parameter that may be meant for a value. As one, it would equal and hold nothing."""

    _parameter: str = ""

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(f"`{self._parameter}` got the scenario: give it a value under `with`, or name it `scenario`")

    __eq__ = __contains__ = __iter__ = __bool__ = __str__ = _refuse


def with_arguments(function: Callable[..., Any], /, *given: Any, **offered: Any) -> Callable[[], Any]:
    """The function with the given arguments, and with those offered that it takes."""
    by_position, by_name = _taken(function, len(given), list(offered))
    if "scenario" in by_position and isinstance(offered["scenario"], Scenario):
        name = positional_parameters(function)[len(given) + by_position.index("scenario")].name
        if not _OF_A_SCENARIO.fullmatch(name) and not _is_used_as_object(_code_in(function), name):
            offered["scenario"] = unasked = _Unasked.model_construct(**vars(offered["scenario"]))
            unasked._parameter = name
    return partial(function, *given, *map(offered.get, by_position), **{name: offered[name] for name in by_name})


def takes(function: Callable[..., Any], given: int, name: str) -> bool:
    """Whether it takes `name`, when that alone is offered after `given` arguments."""
    return any(_taken(function, given, [name]))


def check_arguments(function: Callable[..., Any], given: int, offered: Sequence[str], demand: str) -> None:
    """Refuses a function that cannot be called so. `demand` opens the error, as in "agent must take `messages`"."""
    by_position, by_name = _taken(function, given, offered)
    try:
        inspect.signature(function).bind(*range(given), *by_position, **dict.fromkeys(by_name))
    except TypeError as error:
        raise InputError(f"{demand}: {error}") from None
    except ValueError:  # built-in code has no signature
        return


def required_count(function: Callable[..., Any]) -> int:
    """How many positional arguments it cannot do without."""
    return sum(p.default is p.empty for p in positional_parameters(function))


def positional_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return [p for p in _parameters(function) if _is_positional(p)]


def is_read_whole(name: str, source: str) -> bool:
    """Whether the code takes the attributes of this variable without naming them."""
    return bool(re.search(rf"\b(?:getattr|vars|dict)\({name}[,)]|\b{name}\.(?:model_dump|dict|json|__dict__)", source))


def _code_in(function: Any) -> CodeType | None:
    function = inspect.unwrap(getattr(function, "func", function))
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


@lru_cache(maxsize=1024)
def _is_used_as_object(code: CodeType | None, name: str) -> bool:
    with suppress(OSError, TypeError):
        source = inspect.getsource(code)  # type: ignore[arg-type]
        keys = "|".join(Scenario.model_fields)
        return is_read_whole(name, source) or bool(re.search(rf"\b{name}\.(?:{keys})\b", source))
    return False


def _taken(function: Callable[..., Any], given: int, offered: Sequence[str]) -> tuple[list[str], list[str]]:
    """The offered names that it takes by position, and by name."""
    by_position: list[str] = []
    by_name: list[str] = []
    left = list(offered)
    for index, p in enumerate(_parameters(function)):
        if not left or (_is_positional(p) and index < given):
            continue
        is_next = _is_positional(p) and index == given + len(by_position)
        if is_next and (p.default is p.empty or p.name == left[0]):
            by_position.append(left.pop(0))
        elif p.name in left and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            by_name.append(left.pop(left.index(p.name)))
    return by_position, by_name


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def _is_positional(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
