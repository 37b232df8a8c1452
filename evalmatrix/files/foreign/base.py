"""What the readers of other tools' scenarios share, and how their scenarios join an experiment."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

from evalmatrix.files.locations import Location, Locations
from evalmatrix.text import parsed

log = logging.getLogger("evalmatrix")

# Some tools save a nested value as JSON text.
Unpacked = BeforeValidator(lambda value: parsed(value) if isinstance(value, str) else value)
Arguments = Annotated[dict[str, Any], Unpacked]


@dataclass
class Imported:
    scenario: dict[str, Any]
    persona: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)  # what could not be honoured
    tools: list[str] = field(default_factory=list)
    repeat: int = 1
    location: Location = Location("")  # noqa: RUF009 (a Location is immutable)


class Part(BaseModel):
    """An entry in another tool's format. Unknown keys are kept, so that a note can name them."""

    model_config = ConfigDict(extra="allow", defer_build=True, hide_input_in_errors=True)

    def unknown_keys(self) -> Iterator[str]:
        yield from (key for key, value in (self.model_extra or {}).items() if value not in (None, "", [], {}))
        for name in type(self).model_fields:
            value = getattr(self, name)
            for part in value if isinstance(value, list) else [value]:
                if isinstance(part, Part):
                    yield from (f"{name}.{key}" for key in part.unknown_keys())


class Foreign(Part):
    def imported(self, default_name: str) -> Imported:
        raise NotImplementedError


def criteria(kind: str, descriptions: list[str]) -> list[dict[str, Any]]:
    return [{"type": kind, "description": description} for description in dict.fromkeys(descriptions)]


def paragraphs(*parts: str | None) -> str:
    return "\n\n".join(part for part in parts if part)


def bullets(title: str, items: list[str]) -> str:
    return "\n- ".join([title, *items]) if items else ""


def merge_imported(data: dict[str, Any], locations: Locations) -> None:
    """Turns the imported entries of `scenarios` into scenarios. Each is played only by the user it came with."""
    entries = data["scenarios"]
    imports = [entry for entry in entries if isinstance(entry, Imported)]
    given = data.get("personas") or [{"name": "neutral"}]
    if not imports or not isinstance(given, list):
        return
    own = [name for persona in given if (name := _name(persona))]
    personas, scenarios = _Names(own), _Names([_name(entry) for entry in entries])
    added: dict[str, dict[str, Any]] = {}
    shared: dict[str, dict[str, Any]] = {}
    data["scenarios"] = []
    for entry in entries:
        if isinstance(entry, Imported):
            scenario, players = entry.scenario, own
            if entry.persona:
                if (key := repr(entry.persona)) not in added:
                    added[key] = entry.persona | {"name": personas.unique(entry.persona["name"])}
                    locations.put(added[key], None, entry.location)
                players = [added[key]["name"]]
            twin = shared.get(key := repr(scenario))
            if twin and entry.persona and players[0] not in twin["personas"]:
                twin["personas"] += players
                continue
            shared[key] = scenario | {"name": scenarios.unique(scenario["name"]), "personas": list(players)}
            locations.put(shared[key], None, entry.location)
            data["scenarios"].append(shared[key])
        else:
            data["scenarios"].append(entry)
    for index, scenario in enumerate(data["scenarios"]):
        if not added and isinstance(scenario, dict) and scenario.get("personas") == own:
            del scenario["personas"]
        elif added and isinstance(scenario, dict):
            scenario.setdefault("personas", own)
        elif added and isinstance(scenario, BaseModel) and not getattr(scenario, "personas", None):
            data["scenarios"][index] = scenario.model_copy(update={"personas": own})
    if added:
        needs_own = data.get("personas") or not all(isinstance(entry, Imported) and entry.persona for entry in entries)
        data["personas"] = [*(given if needs_own else []), *added.values()]
    _merge_settings(data, imports)


def _merge_settings(data: dict[str, Any], imports: list[Imported]) -> None:
    notes = [f"{entry.location.file}: {note}" for entry in imports for note in entry.notes]
    if tools := [tool for entry in imports for tool in entry.tools]:
        data.setdefault("tools", list(dict.fromkeys(tools)))
    if "repeat" not in data and (most := max(entry.repeat for entry in imports)) > 1:
        data["repeat"] = most
        if any(entry.repeat != most for entry in imports):
            notes.append(f"`repeat` differs between the scenarios; each is run {most} times, the highest given")
    for note in dict.fromkeys(notes):
        log.warning("%s", note)


def _name(entry: Any) -> str:
    return str((entry.get("name") if isinstance(entry, dict) else getattr(entry, "name", None)) or "").strip()


class _Names:
    """Other tools let names repeat. The second `Refund` becomes `Refund (2)`."""

    def __init__(self, taken: list[str]) -> None:
        self.counts = dict.fromkeys(taken, 1)

    def unique(self, wanted: str) -> str:
        name = wanted = wanted.strip()
        while name in self.counts:
            self.counts[wanted] += 1
            name = f"{wanted} ({self.counts[wanted]})"
        self.counts[name] = 1
        return name
