"""The public `Experiment`, from Python or from a file, and the file's JSON Schema."""

import os
from pathlib import Path
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.documents import LINE_SUFFIXES, read_document
from evalmatrix.files.entries import KINDS, gather
from evalmatrix.files.foreign import entries_of_suite, foreign_format
from evalmatrix.files.locations import Location, Locations
from evalmatrix.files.mistakes import validated
from evalmatrix.files.tables import TABLE_SUFFIXES
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.strict import is_import_name
from evalmatrix.spec.sweep import SETTINGS
from evalmatrix.usercode.host import host_restored

_FILE_NAMES = ("experiment.yaml", "experiment.yml", "experiment.toml", "experiment.json")
_PATH = {"type": "string", "description": "The path of a file or folder"}
_FILE = {"type": "object", "properties": {"file": _PATH}, "required": ["file"], "additionalProperties": False}


class Experiment(ExperimentSpec):
    """Takes the keys of an experiment file. Personas, scenarios and criteria may be paths or DataFrames."""

    def __init__(self, /, **keys: Any) -> None:
        locations = Locations()
        gather(keys, Path(keys["source"]).parent if keys.get("source") else Path(), locations)
        self._fill(keys, locations)

    def _fill(self, keys: dict[str, Any], locations: Locations) -> None:
        validated(lambda data: ExperimentSpec.__init__(self, **data), keys, locations)


@host_restored()
def load_experiment(path: Path | str, overrides: dict[str, Any] | None = None) -> Experiment:
    """Reads an experiment, or scenarios alone (ours or another tool's), from a file or folder.

    `overrides` replace top-level keys; those set to None are ignored.
    """
    path, locations = _experiment_file(Path(path)), Locations()
    overrides = {key: value for key, value in (overrides or {}).items() if value is not None}
    source = Path(os.path.abspath(path))
    data = _read_experiment(path, locations)
    if data is None:
        data = _around_scenarios(path, overrides, locations)
    data["source"] = source
    data.setdefault("name", (source.parent.name if source.stem == "experiment" else "") or source.stem)
    _override(data, overrides, locations)
    gather(data, path.parent, locations)
    for scenario in data["scenarios"] if isinstance(data.get("scenarios"), list) else []:
        for key in overrides.keys() & {"max_turns", "variations"} if isinstance(scenario, dict) else ():
            scenario.pop(key, None)
    experiment = Experiment.__new__(Experiment)
    experiment._fill(data, locations)
    experiment.overrides = overrides
    return experiment


def _experiment_file(path: Path) -> Path:
    if not os.path.isdir(path):
        return path
    found = [path / name for name in _FILE_NAMES if (path / name).exists()]
    if len(found) > 1:
        raise InputError(f"{path}: the folder holds {' and '.join(file.name for file in found)}: name one of them")
    return found[0] if found else path


def _read_experiment(path: Path, locations: Locations) -> dict[str, Any] | None:
    """The file's keys, or None if the path holds only scenarios."""
    if os.path.isdir(path) or path.suffix.lower() in (*TABLE_SUFFIXES, *LINE_SUFFIXES):
        return None
    data = read_document(path, locations)
    if not isinstance(data, dict | list):
        raise InputError(f"{path}: expected an experiment: a mapping with `agent` and `scenarios`")
    if entries_of_suite(data, path) is not None or isinstance(data, list) or "schema_version" in data:
        return None
    if not data.keys() & {"agent", "agents", "scenarios"} and (
        data.keys() & {"goal", "script", "goldens"} or foreign_format(data, path)
    ):
        return None
    for key in sorted(data.keys() & {"source", "overrides"}):
        raise InputError(f"{locations.get(data, key) or path}: unknown key {key!r}")
    data.pop("$schema", None)
    return data


def _around_scenarios(path: Path, overrides: dict[str, Any], locations: Locations) -> dict[str, Any]:
    if not overrides.keys() & {"agent", "agents"}:
        holds = "holds no experiment.yaml, .toml or .json" if os.path.isdir(path) else "is not an experiment"
        raise InputError(f"{path}: {holds}. To run scenario files as they are, name --agent and --judge")
    data = {"scenarios": os.path.relpath(path, path.parent), "model": overrides.get("judge")}
    locations.put(data, None, Location(path))
    return data


def _override(data: dict[str, Any], overrides: dict[str, Any], locations: Locations) -> None:
    replaced = {"agent", "agents"} if overrides.keys() & {"agent", "agents"} else set()
    if "model" in overrides:
        replaced |= {"judge"} if _is_function(data.get("user")) else {"judge", "user"}
    for key in replaced:
        data.pop(key, None)
    sweeps = data.get("sweep"), overrides.get("sweep")
    if isinstance(sweeps[0], dict) and isinstance(sweeps[1], dict) and sweeps[1] and sweeps[1].keys() <= {*SETTINGS}:
        overrides = overrides | {"sweep": sweeps[0] | sweeps[1]}  # a sample or a seed alone keeps the file's traits
    for key, value in overrides.items():
        data[key] = value
        locations.put(data, key, Location("options"))


def _is_function(user: Any) -> bool:
    return bool(user.get("function")) if isinstance(user, dict) else isinstance(user, str) and is_import_name(user)


def json_schema() -> dict[str, Any]:
    """The schema for editors: that of the models, widened to allow paths wherever a file may give one."""
    schema = ExperimentSpec.model_json_schema()
    models = schema["$defs"]
    for keys, kinds in ((schema["properties"], KINDS), (models["Scenario"]["properties"], ("criteria",))):
        keys["ground_truth"]["anyOf"].append(_FILE)
        for kind in kinds:
            keys[kind] = {"anyOf": [_PATH, {"type": "array", "items": {"anyOf": [keys[kind]["items"], _PATH]}}]}
    models["Criterion"]["required"].remove("id")
    types = models["Criterion"]["properties"]["type"]["enum"]
    types += [name.replace("_", " ") for name in types]
    # An editor reads `42` as a number, where the file reader keeps the text.
    models["Scenario"]["properties"]["script"]["anyOf"][0]["items"] = {"type": ["string", "number", "boolean"]}
    schema["properties"]["$schema"] = {"type": "string"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "evalmatrix experiment"}
