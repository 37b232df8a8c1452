"""The ways in which an experiment's users can differ, and the persona at any point among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, get_args

from evalmatrix.errors import suggest
from evalmatrix.spec.persona import (
    BUILT_IN_TRAITS,
    CATEGORICAL_FIELDS,
    NO_HABITS,
    OFF,
    ON,
    Persona,
    Trait,
    check_trait_name,
    habits_in,
    stock_habits,
)
from evalmatrix.spec.strict import problem

Level = float | str
STYLES: tuple[str, ...] = get_args(get_args(Persona.model_fields["communication_style"].annotation)[0])


@dataclass(frozen=True)
class Dimension:
    """A range from `low` to `high` or, if it has `values`, a choice between them."""

    name: str
    kind: Literal["trait", "field", "habit"]
    values: tuple[Level, ...] = ()
    low: float = 0.0
    high: float = 1.0


class Users(Protocol):
    """The part of an experiment that describes its users."""

    traits: dict[str, Trait]
    habits: dict[str, str]
    personas: list[Persona]
    sweep: dict[str, Any]


def dimensions_of(experiment: Users, *, swept: bool = False) -> dict[str, Dimension]:
    """Every trait and habit, and each categorical field in which the written personas differ.

    With `swept`, only those that the sweep names, if it names any, each narrowed to the sweep's range or levels.
    """
    found = {name: Dimension(name, "trait") for name in BUILT_IN_TRAITS}
    for name in (*experiment.traits, *(name for persona in experiment.personas for name in persona.traits)):
        declared = experiment.traits.get(name)
        found[name] = Dimension(name, "trait", tuple(declared.values or ()) if declared else ())
    for name in (*stock_habits(), *experiment.habits):
        found.setdefault(name, Dimension(name, "habit", (OFF, ON)))  # a trait of that name comes first
    for name in CATEGORICAL_FIELDS:
        values = tuple(dict.fromkeys(filter(None, (getattr(persona, name) for persona in experiment.personas))))
        if len(values) > 1:
            found[name] = Dimension(name, "field", values)
    narrowed = {}
    for name, axis in experiment.sweep.items() if swept else ():
        kind = found[name].kind if name in found else "field"
        if isinstance(axis, dict):
            narrowed[name] = Dimension(name, kind, low=axis["from"], high=axis["to"])
        elif isinstance(axis, list):
            narrowed[name] = Dimension(name, kind, tuple(axis))
    return narrowed or found


def persona_at(
    base: Persona, point: Mapping[str, Level], dimensions: Mapping[str, Dimension], name: str | None = None
) -> Persona:
    """The persona with these levels, by default named like `hurried[patience=0.1,typos=on]`."""
    changes: dict[str, Any] = {"habits": habits_in(str(point["habits"]))} if "habits" in point else {}
    for key, level in point.items():
        is_habit = key in dimensions and dimensions[key].kind == "habit"
        changes.setdefault(key, level == ON if is_habit else level)
    label = ",".join(f"{key}={level}" for key, level in point.items())
    return base.varied(name or f"{base.name}[{label}]", changes)


def check_users(experiment: Users) -> None:
    """Refuses a habit that nothing describes, and a level that its trait does not have."""
    dimensions = dimensions_of(experiment)
    for name in experiment.traits:
        check_trait_name(name)
    for name in experiment.habits:
        check_trait_name(name, "habits")
        if dimensions[name].kind != "habit" or name == NO_HABITS or {"+", ","} & set(name):
            raise problem(f"a habit cannot be named {name!r}: not like a trait, `none`, or with + or ,", "habits", name)
    for index, persona in enumerate(experiment.personas):
        check_habits(persona.habits, dimensions, "personas", index, "habits")
        for name, level in persona.traits.items():
            check_level(dimensions[name], level, "personas", index, "traits", name)


def check_habits(names: Sequence[str], dimensions: Mapping[str, Dimension], *place: str | int) -> None:
    known = [name for name, dimension in dimensions.items() if dimension.kind == "habit"]
    for name in names:
        if name in dimensions and name not in known:
            raise problem(f"{name!r} is a trait here, so it cannot be a habit too", *place)
        if name not in known:
            raise problem(f"unknown habit {name!r}. {suggest(name, known)} Describe your own under `habits`.", *place)


def check_level(dimension: Dimension, level: Level, *place: str | int) -> None:
    name, values = dimension.name, list(map(str, dimension.values))
    if values and level not in values:
        raise problem(f"{name!r} has no value {level!r}. {suggest(str(level), values)}", *place)
    if not values and isinstance(level, str):
        hint = "For a categorical trait, declare its `values` under the experiment's `traits`"
        raise problem(f"a level of {name!r} must be a number from 0 to 1, not {level!r}. {hint}", *place)
