"""An experiment and its code, packed for a worker that may share no disk with the driver."""

import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import cloudpickle

from evalmatrix.engine.participants import Participants
from evalmatrix.engine.provenance import code_digest
from evalmatrix.errors import InputError
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.scenario import Scenario
from evalmatrix.usercode.host import enter_folder, modules_from
from evalmatrix.usercode.imports import describe


@dataclass(frozen=True)
class PackedExperiment:
    version: str
    folder: str
    modules: list[str]  # those that were imported from the experiment's folder
    files: dict[str, bytes]  # their sources, by path within it
    pickled: bytes
    digests: dict[str, str | None]

    @classmethod
    def pack(cls, participants: Participants, scenarios: list[Scenario]) -> "PackedExperiment":
        folder = participants.experiment.folder.resolve()
        own = modules_from([folder], list(sys.modules))
        try:
            pickled = cloudpickle.dumps((participants.experiment.model_copy(update={"source": None}), scenarios))
        except Exception as error:
            raise InputError(
                f"the experiment cannot be sent to workers ({describe(error)}). Name its code as module:attribute, "
                "or build what cannot be pickled inside the agent"
            ) from None
        sources = [file for file in own.values() if file.suffix == ".py" and file.is_file()]
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in sources}
        return cls(metadata.version("evalmatrix"), str(folder), list(own), files, pickled, _digests(participants))

    def unpack(self, scratch: Path) -> Participants:
        """Uses the experiment's folder, with its data files and `.env`, if this machine has the same code there."""
        if (version := metadata.version("evalmatrix")) != self.version:
            raise InputError(f"it has evalmatrix {version}, and the driver has {self.version}")
        folder = Path(self.folder)
        same = all((folder / n).is_file() and (folder / n).read_bytes() == code for n, code in self.files.items())
        if not (same and folder.is_dir()):
            folder = scratch
            for name, code in self.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(code)
        enter_folder(folder)
        for name in self.modules:  # a worker outlives edits
            sys.modules.pop(name, None)
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
        experiment: ExperimentSpec
        experiment, scenarios = cloudpickle.loads(self.pickled)
        participants = Participants(experiment.model_copy(update={"source": folder / "experiment"}), scenarios)
        for name, digest in _digests(participants).items():
            if digest and self.digests[name] not in (None, digest):
                raise InputError(f"its code for the agent {name!r} differs from the driver's")
        return participants


def _digests(participants: Participants) -> dict[str, str | None]:
    return {name: code_digest(agent.code()) for name, agent in participants.agents.items()}
