"""The experiment behind a stored run, as its file reads today."""

from pathlib import Path
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.experiment import load_experiment
from evalmatrix.records import Run
from evalmatrix.secrets import mask_settings
from evalmatrix.spec.experiment import ExperimentSpec


def note_overrides(run: Run, overrides: dict[str, Any]) -> None:
    """Records the options that the file was read with, for `replay` and `harden` to read it the same way."""
    run.details.overrides = mask_settings({key: value for key, value in overrides.items() if value is not None})


def source_of(run: Run) -> Path | None:
    source = run.resolved.get("source")
    return Path(source) if source and Path(source).exists() else None


def experiment_of(run: Run, given: ExperimentSpec | Path | str | None, overrides: dict[str, Any]) -> ExperimentSpec:
    """A file is read with the options that the run was given, and then with these."""
    overrides = {key: value for key, value in overrides.items() if value is not None}
    if isinstance(given, ExperimentSpec):
        if overrides:
            raise InputError(f"set `{min(overrides)}` on the experiment itself")
        return given
    if not (path := given or source_of(run)):
        source = run.resolved.get("source")
        cause = f"{source} is not here" if source else "it was not made from an experiment file"
        raise InputError(f"name the experiment of run {run.run_id} with --experiment, or `experiment=`: {cause}")
    replaced = ("user", "judge") if "model" in overrides else ()
    earlier = {key: value for key, value in run.details.overrides.items() if key not in replaced}
    return load_experiment(path, earlier | overrides)
