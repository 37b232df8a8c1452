"""Criteria, personas or scenarios on their own, from any file or folder that an experiment could name."""

from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from evalmatrix.files.entries import gather
from evalmatrix.files.locations import Locations
from evalmatrix.files.mistakes import validated
from evalmatrix.spec.criterion import Criterion
from evalmatrix.spec.persona import Persona
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.strict import Strict, refuse_duplicates
from evalmatrix.usercode.host import host_restored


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
    """Also from a DataFrame, or a list of criteria."""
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
