"""Which conversations an audit reads: `--filter` and `--sample`."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from evalmatrix.errors import InputError, suggest
from evalmatrix.options import AuditOptions
from evalmatrix.spec.strict import listed
from evalmatrix.text import as_cell

T = TypeVar("T")

_BY_NAME_ALONE = ("agent", "persona", "scenario", "tag")
_MOST_SUGGESTED = 200


def selected(cases: Sequence[T], fields_of: Callable[[T], Mapping[str, Any]], options: AuditOptions) -> Sequence[T]:
    """In their own order. Filters on one field are alternatives; different fields must all match."""
    if "seed" in options and "sample" not in options:
        raise InputError("a seed chooses a sample: add --sample N")
    if filters := list(listed(options.get("filters") or [])):
        cases = _filtered(cases, fields_of, filters)
    if (size := options.get("sample")) and size < len(cases):
        return [cases[i] for i in sorted(random.Random(options.get("seed") or 0).sample(range(len(cases)), size))]
    return cases


def _filtered(cases: Sequence[T], fields_of: Callable[[T], Mapping[str, Any]], filters: list[str]) -> list[T]:
    matches: dict[str, dict[str, set[int]]] = {text: {} for text in filters}  # by filter, then by field
    known: dict[str, dict[str, None]] = {}
    for index, case in enumerate(cases):
        for name, given in fields_of(case).items():
            values = known.setdefault(name, {})
            for value in map(str, map(as_cell, given if isinstance(given, list) else [given])):
                if len(values) < _MOST_SUGGESTED:
                    values[value] = None
                for text in filters:
                    if text.casefold() == f"{name}={value}".casefold() or (text == value and name in _BY_NAME_ALONE):
                        matches[text].setdefault(name, set()).add(index)
    wanted: dict[str, set[int]] = {}
    for text, found in matches.items():
        if not found:
            name, is_field, value = text.partition("=")
            names = [each for axis in _BY_NAME_ALONE for each in known.get(axis, ())]
            hint = suggest(value, list(known[name])) if is_field and name in known else None
            hint = hint or suggest(name, list(known) if is_field else names)
            raise InputError(f"the filter {text!r} matches no conversation. {hint}")
        if len(found) > 1:
            raise InputError(f"the filter {text!r} is ambiguous: write {' or '.join(f'{n}={text}' for n in found)}")
        for name, indexes in found.items():
            wanted.setdefault(name, set()).update(indexes)
    if not (kept := sorted(set.intersection(*wanted.values()))):
        raise InputError(f"no conversation matches all of these filters: {', '.join(filters)}")
    return [cases[index] for index in kept]
