"""What an audit holds conversations to: a list of criteria, or those of an experiment."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.documents import read_document
from evalmatrix.files.entries import load_criteria
from evalmatrix.files.experiment import load_experiment
from evalmatrix.files.locations import Locations
from evalmatrix.spec.criterion import Criterion
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.scenario import Scenario

_OF_A_SCENARIO = ("criteria", "goal_check", "control", "ground_truth")


@dataclass
class Standards:
    shared: list[Criterion]
    folder: Path | None = None  # where its Python checks are
    experiment: ExperimentSpec | None = None
    _own: dict[str, Scenario] = field(init=False)

    def __post_init__(self) -> None:
        given = self.experiment
        self._own = {scenario.name: given.complete(scenario) for scenario in given.scenarios} if given else {}

    @property
    def criteria(self) -> list[Criterion]:
        return [*self.shared, *(criterion for scenario in self._own.values() for criterion in scenario.criteria)]

    def applied_to(self, scenario: Scenario) -> Scenario:
        """An experiment's scenario of the same name replaces all that decides a verdict.

        Otherwise the shared criteria replace the scenario's, but for its checks of the agent's end state.
        """
        if own := self._own.get(scenario.name):
            return scenario.model_copy(update={key: getattr(own, key) for key in _OF_A_SCENARIO})
        ids = {criterion.id for criterion in self.shared}
        end_states = [
            c for c in scenario.criteria if c.type == "must_hold" and c.check and c.check.python and c.id not in ids
        ]
        truth = self.experiment and self.experiment.ground_truth
        update = {"criteria": self.shared + end_states, "ground_truth": truth or scenario.ground_truth}
        return scenario.model_copy(update=update)


def load_standards(given: Any) -> Standards:
    """From an experiment or its file, or from whatever an experiment's `criteria` takes."""
    if isinstance(given, Path | str) and _is_experiment(Path(given)):
        given = load_experiment(given)
    if isinstance(given, ExperimentSpec):
        return Standards(given.criteria, given.folder, given)
    if not (criteria := load_criteria(given)):
        raise InputError("the list of criteria is empty")
    has_code = isinstance(given, Path | str) and any(c.check and c.check.python for c in criteria)
    return Standards(criteria, Path(given).absolute().parent if has_code else None)


def _is_experiment(path: Path) -> bool:
    if path.is_dir():
        return any(path.glob("experiment.*"))
    data = read_document(path, Locations()) if path.suffix.lower() in (".yaml", ".yml", ".toml", ".json") else None
    return isinstance(data, dict) and "scenarios" in data
