"""Personas, scenarios and criteria, gathered from wherever an experiment says they are."""

import os
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from evalmatrix.errors import InputError
from evalmatrix.files.documents import DOCUMENT_SUFFIXES, files_in, read_document, read_text
from evalmatrix.files.foreign import entries_of_suite, foreign_format
from evalmatrix.files.foreign.base import Imported, merge_imported
from evalmatrix.files.locations import Location, Locations
from evalmatrix.files.mistakes import validated
from evalmatrix.files.rows import COLUMNS, entries_from_rows
from evalmatrix.files.tables import TABLE_SUFFIXES, frame_rows, is_frame, read_table
from evalmatrix.spec.criterion import Criterion
from evalmatrix.spec.persona import Persona
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.strict import Strict, refuse_duplicates
from evalmatrix.text import shorten
from evalmatrix.usercode.host import host_restored

_SUFFIXES = (*DOCUMENT_SUFFIXES, *TABLE_SUFFIXES)
_EXAMPLES = {
    "personas": "{name: hurried}",
    "scenarios": "{name: refund, goal: Get a refund}",
    "criteria": "{type: must_happen, description: The agent apologises}",
}
KINDS = tuple(_EXAMPLES)


def gather(data: dict[str, Any], folder: Path, locations: Locations, kinds: tuple[str, ...] = KINDS) -> None:
    """Puts what files and DataFrames hold in their place, in an experiment or a scenario."""
    for key in (*kinds, "ground_truth"):
        if key in data:
            location = locations.get(data, key) or locations.get(data)
            where = f"{location}: {key}" if location else key
            given = data[key]
            data[key] = _entries(given, key, folder, locations, where) if key in kinds else _truth(given, folder, where)
    if "scenarios" in kinds and isinstance(data.get("scenarios"), list):
        merge_imported(data, locations)


def _truth(given: Any, folder: Path, where: str) -> Any:
    if not isinstance(given, dict):
        return given
    if list(given) != ["file"] or not isinstance(given["file"], str | os.PathLike):
        raise InputError(f"{where}: expected text or {{file: PATH}}")
    try:
        return read_text(folder / given["file"])
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _entries(given: Any, kind: str, folder: Path, locations: Locations, where: str) -> Any:
    """The entries behind a path, a DataFrame, or a list that mixes them. Validation refuses anything else."""
    if isinstance(given, str | os.PathLike) or is_frame(given):
        given = [given]
    if not isinstance(given, list | tuple):
        return given
    entries: list[Any] = []
    for item in given:
        if isinstance(item, str | os.PathLike):
            name, path = os.fspath(item), folder / item
            if not name.strip() or not (path.suffix.lower() in _SUFFIXES or os.path.exists(path)):
                raise InputError(
                    f"{where}: there is no file or folder {shorten(name, 200)!r}, "
                    f"and an entry is a mapping such as {_EXAMPLES[kind]}"
                )
            for file in files_in(path, _SUFFIXES):
                entries += [
                    _completed(entry, kind, file.parent, locations) for entry in _read_file(file, kind, locations)
                ]
        else:
            found = entries_from_rows(frame_rows(item, kind), kind, locations) if is_frame(item) else [item]
            entries += [_completed(entry, kind, folder, locations) for entry in found]
    return entries


def _completed(entry: Any, kind: str, folder: Path, locations: Locations) -> Any:
    if kind == "scenarios" and isinstance(entry, dict):
        # An entry with no location may be the caller's own dictionary, which must not change.
        entry = entry if locations.get(entry) else dict(entry)
        gather(entry, folder, locations, ("criteria",))
    return entry


def _read_file(path: Path, kind: str, locations: Locations) -> list[Any]:
    if path.suffix.lower() in TABLE_SUFFIXES:
        rows = read_table(path, COLUMNS[kind], kind)
        columns = {column for _, row in rows for column in row}
        is_golden = kind == "scenarios" and columns & {"input", "expected_outcome"} and not columns & {"goal", "script"}
        if is_golden:
            for location, row in rows:
                locations.put(row, None, location)
        entries = [row for _, row in rows] if is_golden else entries_from_rows(rows, kind, locations)
    elif path.suffix.lower() in DOCUMENT_SUFFIXES:
        entries = _listed(read_document(path, locations), path, kind, locations)
    else:
        raise InputError(f"{path}: expected a file that ends in one of {', '.join(_SUFFIXES)}")
    if not entries:
        raise InputError(f"{path}: the file holds no {kind}")
    if kind != "scenarios":
        return entries
    names = [path.stem] if len(entries) == 1 else (f"{path.stem}-{n}" for n in range(1, len(entries) + 1))
    return [_imported(entry, path, name, locations) or entry for entry, name in zip(entries, names, strict=True)]


def _listed(data: Any, path: Path, kind: str, locations: Locations) -> list[Any]:
    """A file holds a list of entries, that list under its key, or one entry that is named after the file."""
    if kind == "scenarios" and (suite := entries_of_suite(data, path)) is not None:
        data = suite
    if isinstance(data, dict):
        data.pop("$schema", None)
        if data.keys() - {"schema_version"} in ({kind}, {"goldens"}):
            data = data.get(kind, data.get("goldens"))
        else:
            if kind == "personas" or (kind == "scenarios" and not foreign_format(data, path)):
                data.setdefault("name", path.stem)
            data = [data]
    if data is None:
        return []
    if not isinstance(data, list) or not all(isinstance(entry, dict) for entry in data):
        raise InputError(f"{path}: expected a list of {kind}, each a mapping such as {_EXAMPLES[kind]}")
    for number, entry in enumerate(data, 1):
        locations.put(entry, None, locations.get(entry) or Location(path, number, unit="entry"))
    return data


def _imported(entry: dict[str, Any], path: Path, default_name: str, locations: Locations) -> Imported | None:
    if not (model := foreign_format(entry, path)):
        return None
    foreign = validated(model.model_validate, entry, locations)
    location = locations.get(entry) or Location(path)
    try:
        imported = foreign.imported(default_name)
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
    imported.notes += [f"{key!r} has no counterpart in evalmatrix and is not used" for key in foreign.unknown_keys()]
    imported.location = location
    return imported


class _Parts(Strict):
    criteria: list[Criterion] = []
    personas: list[Persona] = []
    scenarios: list[Scenario] = []

    @model_validator(mode="after")
    def _unique(self) -> Self:
        refuse_duplicates((criterion.id for criterion in self.criteria), "criterion id", "criteria")
        refuse_duplicates((persona.name for persona in self.personas), "persona name", "personas")
        refuse_duplicates((scenario.name for scenario in self.scenarios), "scenario name", "scenarios")
        return self


def load_criteria(path: Any) -> list[Criterion]:
    """Criteria without an experiment: from a file, a folder, a DataFrame or a list."""
    return _load("criteria", path).criteria


def load_personas(path: Path | str) -> list[Persona]:
    return _load("personas", path).personas


def load_scenarios(path: Path | str) -> list[Scenario]:
    return _load("scenarios", path).scenarios


@host_restored()
def _load(kind: str, path: Path | str) -> _Parts:
    data: dict[str, Any] = {kind: path}
    locations = Locations()
    gather(data, Path(), locations)
    return validated(_Parts.model_validate, {key: data[key] for key in data if key in _Parts.model_fields}, locations)
