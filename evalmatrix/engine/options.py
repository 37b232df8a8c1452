"""Checking the options of a run before anything is paid for."""

import re
from functools import cache
from typing import Any, TypeVar, cast, get_type_hints

from pydantic import create_model

from evalmatrix.errors import InputError
from evalmatrix.files.locations import Locations
from evalmatrix.files.mistakes import validated
from evalmatrix.options import RunOptions
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.strict import Strict

T = TypeVar("T")
MAX_SHARDS, MAX_WORKERS = 1000, 128


def checked(kind: Any, options: T) -> T:
    """The options that are set. `kind` is one of the classes in `evalmatrix.options`."""
    given = {name: value for name, value in cast(dict[str, Any], options).items() if value is not None}
    return cast(T, validated(_model_of(kind).model_validate, given, Locations()).model_dump(exclude_unset=True))


def checked_for_run(options: RunOptions) -> RunOptions:
    if keys := options.keys() & ExperimentSpec.model_fields.keys():
        key = min(keys)
        raise InputError(f"`{key}` is a key of the experiment: run `load_experiment(path, {{{key!r}: ...}})`")
    options = checked(RunOptions, options)
    if (shard := options.get("shard")) is not None:
        options["shard"] = _read_shard(shard)
    if options.get("retry_agent_errors") and not options.get("resume"):
        raise InputError("retrying agent errors belongs to a resumed run: add `--resume`")
    if options.get("workers") and options.get("scheduler"):
        raise InputError("`--workers` starts a cluster and `--scheduler` joins one: give one of them")
    if (options.get("workers") or 0) > MAX_WORKERS:
        raise InputError(f"workers: the limit is {MAX_WORKERS} workers, and each plays many conversations at once")
    if shard and options.get("until_decided"):
        raise InputError("`--until-decided` needs every result before each round, and shards do not share theirs")
    return options


def _read_shard(shard: str) -> str:
    numbers = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", shard)
    if not numbers or not 1 <= int(numbers[1]) <= int(numbers[2]) <= MAX_SHARDS:
        raise InputError(
            f"shard: expected I/N such as 1/4, with I from 1 to N and N up to {MAX_SHARDS:,}, not {shard!r}"
        )
    return f"{int(numbers[1])}/{int(numbers[2])}"


@cache
def _model_of(kind: Any) -> type[Strict]:
    fields: dict[str, Any] = {name: (hint, None) for name, hint in get_type_hints(kind, include_extras=True).items()}
    return create_model(kind.__name__, __base__=Strict, **fields)
