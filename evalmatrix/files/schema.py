"""The JSON Schema of an experiment file, for editors."""

from typing import Any

from evalmatrix.files.entries import KINDS
from evalmatrix.spec.experiment import ExperimentSpec

_PATH = {"type": "string", "description": "The path of a file or folder"}
_FILE = {"type": "object", "properties": {"file": _PATH}, "required": ["file"], "additionalProperties": False}


def json_schema() -> dict[str, Any]:
    """The models' own schema, widened to all that a file may hold in their place."""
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
