"""What an audit holds conversations to: a list of criteria, or those of an experiment."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.documents import read_document
from evalmatrix.files.entries import load_criteria
from evalmatrix.files.experiment import load_experiment
from evalmatrix.files.locations import Locations
from evalmatrix.records import Conversation
from evalmatrix.spec.criterion import Criterion
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.scenario import Scenario

_OF_A_SCENARIO = ("criteria", "scores", "goal_check", "control", "ground_truth")


@dataclass
class Standards:
    shared: list[Criterion]
    folder: Path | None = None  # where its Python checks are
    experiment: ExperimentSpec | None = None
    ground_truth: str | None = None  # what is shared
    own: dict[str, Scenario] = field(init=False)

    def __post_init__(self) -> None:
        given = self.experiment
        self.own = {scenario.name: given.complete(scenario) for scenario in given.scenarios} if given else {}

    @property
    def criteria(self) -> list[Criterion]:
        return [*self.shared, *(criterion for scenario in self.own.values() for criterion in scenario.criteria)]

    def applied_to(self, scenario: Scenario) -> Scenario:
        """An experiment's scenario of the same name replaces all that decides a verdict.

        Otherwise the shared criteria replace the scenario's, but for its checks of the agent's end state.
        """
        if own := self.own.get(scenario.name):
            held = {key: getattr(own, key) for key in _OF_A_SCENARIO}
            return scenario.model_copy(update=held | {"goal": scenario.goal and own.goal})
        ids = {criterion.id for criterion in self.shared}
        end_states = [
            c for c in scenario.criteria if c.type == "must_hold" and c.check and c.check.python and c.id not in ids
        ]
        has_it = (scenario.ground_truth or "").startswith(self.ground_truth or "")  # and perhaps its own beside it
        update: dict[str, Any] = {"criteria": self.shared + end_states} | (
            {} if has_it else {"ground_truth": self.ground_truth}
        )
        return scenario.model_copy(update=update | ({"scores": self.experiment.scores} if self.experiment else {}))

    def as_written(self, applied: Scenario) -> Scenario:
        """Also with the experiment's other keys, such as `setup`, which the conversations were not played with."""
        held = {key: getattr(applied, key) for key in (*_OF_A_SCENARIO, "goal")}
        return self.own.get(applied.name, applied).model_copy(update=held)


def with_own_truth(scenario: Scenario, conversation: Conversation) -> Scenario:
    """With the ground truth that a log gave for this one conversation."""
    if not conversation.ground_truth:
        return scenario
    truths = filter(None, (scenario.ground_truth, conversation.ground_truth))
    return scenario.model_copy(update={"ground_truth": "\n\n".join(truths)})


def load_standards(given: Any, truth: str | None = None) -> Standards:
    """From an experiment or its file, or from whatever an experiment's `criteria` takes. `truth` replaces its own."""
    if isinstance(given, list | tuple) and len(given) == 1 and isinstance(given[0], Path | str):
        given = given[0]
    if isinstance(given, Path | str) and _is_experiment(Path(given)):
        given = load_experiment(given)
    if isinstance(given, ExperimentSpec):
        given = given.model_copy(update={"ground_truth": truth}) if truth else given
        return Standards(given.criteria, given.folder, given, given.ground_truth)
    paths = [
        Path(each) for each in (given if isinstance(given, list | tuple) else [given]) if isinstance(each, Path | str)
    ]
    for path in filter(_is_experiment, paths):
        raise InputError(f"{path} is an experiment, which must be the only `--criteria`")
    if not (criteria := load_criteria(given)):
        raise InputError("the list of criteria is empty")
    coded = (path for path in paths if any(c.check and c.check.python for c in load_criteria(path)))
    folders = list(dict.fromkeys(path.absolute().parent for path in coded))
    if len(folders) > 1:
        raise InputError(f"criteria with `python` checks must be in one folder, not in {folders[0]} and {folders[1]}")
    return Standards(criteria, next(iter(folders), None), ground_truth=truth)


def _is_experiment(path: Path) -> bool:
    if path.is_dir():
        return any(path.glob("experiment.*"))
    data = read_document(path, Locations()) if path.suffix.lower() in (".yaml", ".yml", ".toml", ".json") else None
    return isinstance(data, dict) and "scenarios" in data
