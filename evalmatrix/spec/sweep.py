"""Persona variations: a grid of levels, or a seeded sample that fills the grid's space.

A sweep maps each trait, habit or categorical field to a list of levels or to a range, `{from, to, step}`.
The keys `sample` and `seed` turn the grid into a sample.
"""

import itertools
import math
import random
import statistics
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, WithJsonSchema
from pydantic_core import PydanticCustomError

from evalmatrix.errors import InputError, suggest
from evalmatrix.spec.dimensions import STYLES, Dimension, Level, check_habits, check_level, persona_at
from evalmatrix.spec.persona import BUILT_IN_TRAITS, CATEGORICAL_FIELDS, NO_HABITS, OFF, ON, Persona, habits_in, is_word
from evalmatrix.spec.strict import problem

SETTINGS = ("sample", "seed")
MAX_SAMPLE = 100_000
_FINEST_STEP = 0.001
_RANGE_KEYS = ("from", "to", "step")
_FIELDS = (*CATEGORICAL_FIELDS, "habits")


def _read_sweep(data: Any) -> dict[str, Any]:
    """The sweep in one form, however it was typed: lists of levels, ranges as mappings, and whole numbers."""
    if data is None:
        return {}
    if not isinstance(data, dict):
        raise problem("expected traits and their levels, such as {patience: [0.1, 0.5, 0.9]}")
    return {str(key): _setting(key, v) if key in SETTINGS else _axis(str(key), v) for key, v in data.items()}


_FRACTION = {"type": "number", "minimum": 0, "maximum": 1}
Sweep = Annotated[
    dict[str, Any],
    BeforeValidator(_read_sweep),
    WithJsonSchema(
        {
            "type": "object",
            "properties": {"sample": {"type": "integer", "minimum": 1}, "seed": {"type": "integer", "minimum": 0}},
            "additionalProperties": {
                "type": ["array", "object", "string", "number"],
                "items": {"anyOf": [_FRACTION, {"type": ["string", "boolean", "array"]}]},
                "propertyNames": {"enum": list(_RANGE_KEYS)},
                "additionalProperties": _FRACTION,
            },
        }
    ),
]


def with_own_traits(sweep: Sweep, dimensions: Mapping[str, Dimension]) -> Sweep:
    """A sample that names no trait is over them all. If some are the user's own, it is written out to be stored."""
    traits = [dimension for dimension in dimensions.values() if dimension.kind == "trait"]
    if "sample" not in sweep or sweep.keys() - set(SETTINGS) or len(traits) == len(BUILT_IN_TRAITS):
        return sweep
    return sweep | {trait.name: list(trait.values) or {"from": trait.low, "to": trait.high} for trait in traits}


def check_sweep(sweep: Sweep, dimensions: Mapping[str, Dimension]) -> None:
    """Refuses a sweep that cannot be played."""
    known = list(dict.fromkeys([*dimensions, *_FIELDS]))
    for name, axis in sweep.items():
        if name not in (*known, *SETTINGS):
            hint = f"{suggest(name, [*known, *SETTINGS])} Declare a trait of your own under `traits`."
            raise problem(f"cannot sweep the unknown trait {name!r}. {hint}", "sweep", name)
        if name == "habits":
            check_habits([habit for level in axis for habit in habits_in(level)], dimensions, "sweep", name)
            if any(key in dimensions and dimensions[key].kind == "habit" for key in sweep):
                raise problem("sweep either `habits` or single habits, not both", "sweep", name)
        elif name not in (*_FIELDS, *SETTINGS):
            for level in axis.values() if isinstance(axis, dict) else axis:
                check_level(dimensions[name], level, "sweep", name)
        if isinstance(axis, dict) and "step" not in axis and "sample" not in sweep:
            raise problem(f"the range of {name!r} needs a `step`, unless the sweep has a `sample`", "sweep", name)
    if "seed" in sweep and "sample" not in sweep:
        raise problem("a `seed` has no use without a `sample`", "sweep", "seed")
    if sweep.get("sample", 0) > (points := math.prod(map(len, axes_of(sweep).values()))):
        raise problem(f"cannot sample {sweep['sample']:,} personas from {points:,} combinations", "sweep", "sample")


def parse_sweep_options(options: list[str], sample: int | None = None, seed: int | None = None) -> dict[str, Any]:
    """The sweep that options such as `patience=0.1,0.5` and `trust=0:1:0.1` stand for."""
    sweep: dict[str, Any] = {}
    for option in options:
        name, equals, levels = (part.strip() for part in option.partition("="))
        if not (name and equals):
            raise InputError(f"--sweep {option!r}: write TRAIT=LEVEL,LEVEL,... or TRAIT=FROM:TO:STEP")
        if name in sweep:
            raise InputError(f"--sweep names {name!r} twice: give all its levels in one option")
        sweep[name] = levels
    sweep |= {name: value for name, value in zip(SETTINGS, (sample, seed), strict=True) if value is not None}
    try:
        return _read_sweep(sweep)
    except PydanticCustomError as error:
        raise InputError(f"--sweep: {error.message()}") from None


def sweep_personas(persona: Persona, sweep: Sweep, dimensions: Mapping[str, Dimension]) -> Iterator[Persona]:
    """The persona at each point of the sweep, named like `hurried[patience=0.1]`."""
    if not sweep:
        yield persona
        return
    axes = axes_of(sweep)
    sizes = tuple(map(len, axes.values()))
    grid = itertools.product(*map(range, sizes))
    for point in _sample(sizes, sweep["sample"], sweep.get("seed", 0)) if "sample" in sweep else grid:
        changes = {name: levels[index] for (name, levels), index in zip(axes.items(), point, strict=True)}
        yield persona_at(persona, changes, dimensions)


def axes_of(sweep: Sweep) -> dict[str, list[Level]]:
    """Each swept name's levels. Sorted by name, so that the order of the keys does not change any case's id."""
    axes = {name: axis for name, axis in sweep.items() if name not in SETTINGS}
    if not axes and "sample" in sweep:
        axes = {name: {"from": 0.0, "to": 1.0} for name in BUILT_IN_TRAITS}
    return {name: _steps(axis) if isinstance(axis, dict) else axis for name, axis in sorted(axes.items())}


def _steps(span: dict[str, float]) -> list[Level]:
    # In binary floating point, three steps of 0.1 are not 0.3.
    start, stop, step = (Decimal(str(span.get(key, _FINEST_STEP))) for key in _RANGE_KEYS)
    return [float(start + index * step) for index in range(int((stop - start) / step) + 1)]


@lru_cache(maxsize=4)
def _sample(sizes: tuple[int, ...], count: int, seed: int) -> list[tuple[int, ...]]:
    """Distinct points of a Latin hypercube: of several drawn, the one whose axes are least correlated.

    Only `random()` is used, because Python keeps its stream the same in every version and case ids hang on it.
    """
    draw = random.Random(seed).random

    def hypercube() -> list[list[int]]:
        orders = [sorted(range(count), key=lambda _: draw()) for _ in sizes]
        return [[int((rank + draw()) / count * size) for rank in o] for size, o in zip(sizes, orders, strict=True)]

    best = min((hypercube() for _ in range(max(1, min(50, 5_000 // count)))), key=_worst_correlation)
    points = dict.fromkeys(zip(*best, strict=True))
    while len(points) < count:  # with few levels, points coincide
        points |= dict.fromkeys(zip(*hypercube(), strict=True))
    return list(points)[:count]


def _worst_correlation(columns: list[list[int]]) -> float:
    pairs = itertools.combinations([column for column in columns if len(set(column)) > 1], 2)
    return max((round(abs(statistics.correlation(*pair)), 9) for pair in pairs), default=0.0)


def _setting(name: Literal["sample", "seed"], value: Any) -> int:
    least, most = (1, MAX_SAMPLE) if name == "sample" else (0, 2**63 - 1)
    if type(value) is not int or not least <= value <= most:
        raise problem(f"`{name}` must be a whole number from {least} to {most:,}, not {value!r}", name)
    return value


def _axis(name: str, value: Any) -> list[Level] | dict[str, float]:
    numeric = name not in _FIELDS
    if isinstance(value, str) and numeric and ":" in value and (name in BUILT_IN_TRAITS or "," not in value):
        if value.count(":") > 2:
            raise problem(f"write the range of {name!r} as FROM:TO:STEP, not {value!r}", name)
        value = dict(zip(_RANGE_KEYS, value.split(":"), strict=False))
    if isinstance(value, dict) and numeric:
        return _range(name, value)
    if isinstance(value, str):
        value = value.split(",")
    elif isinstance(value, float) and value > 1:
        # YAML 1.1 reads an unquoted 0:1:0.1 as minutes and seconds.
        raise problem(f"{name!r} must be from 0 to 1, not {value:g}. Put a range in quotes: '0:1:0.1'", name)
    several = isinstance(value, Iterable) and not isinstance(value, dict)
    levels: list[Level] = [_level(name, v) for v in (value if several else [value])]
    if not levels:
        raise problem(f"{name!r} has no levels", name)
    if len(set(levels)) < len(levels):
        raise problem(f"{name!r} has the level {max(levels, key=levels.count)!r} twice", name)
    return levels


def _level(name: str, value: Any) -> Level:
    """Whether a name of the user's own takes numbers or words is checked later, against the experiment."""
    if name == "habits" and isinstance(value, list | tuple):
        value = "+".join(map(str, value)) or NO_HABITS
    if name == "habits":
        return "+".join(sorted(set(habits_in(_category(name, value))))) or NO_HABITS
    if name in CATEGORICAL_FIELDS:
        return _category(name, value)
    if name not in BUILT_IN_TRAITS and isinstance(value, bool):
        return ON if value else OFF
    return value.strip() if name not in BUILT_IN_TRAITS and is_word(value) else _number(name, value)


def _range(name: str, span: dict[Any, Any]) -> dict[str, float]:
    for key in span.keys() - set(_RANGE_KEYS):
        raise problem(f"unknown key {key!r} in the range of {name!r}. {suggest(str(key), _RANGE_KEYS)}", name)
    read = {"from": 0.0, "to": 1.0} | {key: _number(name, value) for key, value in span.items()}
    if read["from"] >= read["to"]:
        raise problem(f"the range of {name!r} must rise, not go from {read['from']:g} to {read['to']:g}", name)
    if not _FINEST_STEP <= read.get("step", _FINEST_STEP) <= round(read["to"] - read["from"], 9):
        raise problem(f"the step of {name!r} must be from {_FINEST_STEP} to the width of its range", name)
    return read


def _number(name: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number <= 1:
        raise problem(f"a level of {name!r} must be a number from 0 to 1, not {value!r}", name)
    return abs(round(number, 9))  # as numpy's linspace makes them, levels carry noise


def _category(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise problem(f"a level of {name!r} must be text, not {value!r}", name)
    if name == "communication_style" and value.strip() not in STYLES:
        raise problem(f"unknown communication style {value!r}. {suggest(value, STYLES)}", name)
    return value.strip()
