"""How a run is carried out, as opposed to what it tests.

Each option is declared here once. `em.run` takes it as a keyword, and `evalmatrix run` as a flag.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypedDict, TypeVar, get_args, get_type_hints

from annotated_types import Ge, Gt, MaxLen

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Flag:
    """An option on the command line, where it takes the first of its types."""

    help: str
    name: str | None = None  # if it is not the keyword with hyphens
    metavar: str | None = None


class ConcurrencyOption(TypedDict, total=False):
    concurrency: Annotated[
        int | None, Ge(1), Flag("A cap on conversations at once.  [default: 256, and more as is borne]")
    ]


class LimitOptions(ConcurrencyOption, total=False):
    max_cost: Annotated[float | None, Gt(0), Flag("Stop before all roles together pass this many US dollars.")]
    max_tokens: Annotated[int | None, Ge(1), Flag("Stop before all roles together pass this many tokens.")]


class LabelOption(TypedDict, total=False):
    label: Annotated[str | None, MaxLen(200), Flag("A name for this run in `runs` and `view`.", metavar="TEXT")]


class AuditOptions(LimitOptions, LabelOption, total=False):
    resume: Annotated[bool, Flag("Go on with the latest audit.")]
    map: Annotated[
        list[str] | dict[str, str] | str | None,
        Flag(
            "Where a log has a field, as in content=body.text, or who a speaker is. Repeatable.", metavar="FIELD=PATH"
        ),
    ]
    ground_truth: Annotated[Path | str | None, Flag("A policy or facts, which only the judge sees.", metavar="FILE")]
    filters: Annotated[
        list[str] | str | None,
        Flag("A task, agent or tag, or FIELD=VALUE. Repeatable.", "--filter", "NAME"),
    ]
    sample: Annotated[int | None, Ge(1), Flag("Audit this many conversations, drawn at random.", metavar="N")]
    seed: Annotated[int | None, Flag("Which sample.  [default: 0]")]


class ExploreOptions(LimitOptions, LabelOption, total=False):
    filters: Annotated[
        list[str] | str | None,
        Flag("An agent, persona, scenario or tag, or AXIS=NAME. Repeatable.", "--filter", "NAME"),
    ]
    resume: Annotated[bool | str, Flag("Go on with this experiment's latest run.")]  # or with the run of this id
    retry_agent_errors: Annotated[bool, Flag("With --resume, also play cases where the agent crashed or hung.")]


class RunOptions(ExploreOptions, total=False):
    cells: list[tuple[str, str, str]] | None  # only these agents, personas and scenarios
    until_decided: Annotated[bool, Flag("Repeat only while the gate is open.")]
    reuse: Annotated[str | Path | None, Flag("Take what has not changed from this run or store file.", metavar="RUN")]
    shard: Annotated[str | None, Flag("Play only part I of N, counting from 1.", metavar="I/N")]
    otel: Annotated[bool, Flag("Send each case as a trace to OTEL_EXPORTER_OTLP_ENDPOINT.")]
    workers: Annotated[int | None, Ge(1), Flag("Play in this many local processes.")]
    scheduler: Annotated[str | None, Flag("Play on this Dask cluster.", metavar="ADDRESS")]


def parameters_of(function: Callable[..., Any]) -> tuple[list[inspect.Parameter], list[inspect.Parameter]]:
    """The function's own parameters, and a keyword for each key of its `**options: Unpack[...]`."""
    *own, unpacked = inspect.signature(function).parameters.values()
    (options,) = get_args(unpacked.annotation)
    plain_types = get_type_hints(options)
    return own, [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=False if bool in (plain_types[name], *get_args(plain_types[name])) else None,
            annotation=hint,
        )
        for name, hint in get_type_hints(options, include_extras=True).items()
    ]


def with_keywords(function: F) -> F:
    """Lists the options in the signature, for `help()` and notebooks. Editors read `Unpack` by themselves."""
    own, options = parameters_of(function)
    bare = [p.replace(annotation=getattr(p.annotation, "__origin__", p.annotation)) for p in options]
    function.__signature__ = inspect.signature(function).replace(parameters=[*own, *bare])  # type: ignore[attr-defined]
    return function
