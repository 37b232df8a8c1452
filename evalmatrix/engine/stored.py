"""The experiment and the judge behind a stored run, for the commands that work on one."""

import os
import re
from pathlib import Path
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.experiment import load_experiment
from evalmatrix.files.locations import Locations
from evalmatrix.files.mistakes import validated
from evalmatrix.records import RECORDED, Annotation, Conversation, Run
from evalmatrix.secrets import MASK
from evalmatrix.spec.criterion import Check, Criterion
from evalmatrix.spec.experiment import SOLE_AGENT, ExperimentSpec
from evalmatrix.spec.matrix import case_id
from evalmatrix.spec.model import ModelLike
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.score import Score, stored_scores
from evalmatrix.spec.strict import Code, Count, Fraction, Strict, is_import_name
from evalmatrix.text import as_text


class JudgeOptions(Strict):
    judge: ModelLike | None = None
    redact: Code | None = None
    concurrency: Count | None = None
    min_pass_rate: Fraction | None = None


def judge_options(**options: Any) -> JudgeOptions:
    return validated(JudgeOptions.model_validate, options, Locations())


def stored_scenarios(resolved: dict[str, Any]) -> dict[str, Scenario]:
    """By name, with what they inherit. They are not validated again: a lambda's stored name cannot be imported."""
    return {written["name"]: _scenario(written, resolved) for written in resolved["scenarios"]}


def _scenario(written: dict[str, Any], resolved: dict[str, Any]) -> Scenario:
    def check(data: dict[str, Any] | None) -> Check | None:
        return Check.model_construct(**data) if data else None

    listed = [*written.get("criteria", []), *resolved.get("criteria", [])]
    truths = [truth for owner in (resolved, written) if (truth := owner.get("ground_truth"))]
    parts: dict[str, Any] = {
        "criteria": [Criterion.model_construct(**data | {"check": check(data["check"])}) for data in listed],
        "scores": {name: Score.model_construct(**data) for name, data in stored_scores(resolved, written).items()},
        "goal_check": check(written.get("goal_check")),
        "ground_truth": "\n\n".join(truths) or None,
        **{key: written.get(key) or resolved.get(key) for key in ("max_turns", "variations")},
    }
    return Scenario.model_construct(**written | parts)


def with_stored_judge(options: JudgeOptions, resolved: dict[str, Any]) -> JudgeOptions:
    """The run's own judge unless another is named, and its `redact` hook, since scenarios are stored whole."""
    judge = options.judge or resolved.get("judge") or resolved.get("model")
    if isinstance(judge, dict) and (MASK in as_text(judge) or not _importable(judge.get("function"))):
        raise InputError(f"the run's judge, {judge['name']}, cannot be rebuilt from the store: name one with --judge")
    redact = options.redact or resolved.get("redact")
    if isinstance(redact, str) and not _importable(redact):
        raise InputError(f"the run's `redact` hook, {redact}, cannot be imported: name it with --redact")
    return judge_options(**dict(options) | {"judge": judge, "redact": redact})


def folder_of(resolved: dict[str, Any]) -> Path:
    """Where the run's code and `.env` file are, if that is on this machine."""
    folder = Path(resolved.get("source") or "").parent
    return folder.absolute() if folder.is_dir() else Path.cwd()


def annotation(conversation: Conversation, kind: str, subject: str, value: Any) -> Annotation:
    ids = {name: getattr(conversation, name) for name in ("run_id", "case_id", "execution_id")}
    return Annotation(**ids, kind=kind, subject=subject, value=value)


def is_run_name(source: Path | str) -> bool:
    """As opposed to the path of a file."""
    return source == "latest" or bool(re.fullmatch("[0-9a-f]+", str(source)) and not os.path.exists(source))


def _importable(name: str | None) -> bool:
    return name is None or is_import_name(name)


def recorded_identity(task: str, trial: int = 0, agent: str | None = None, run_id: str = "") -> dict[str, Any]:
    """The fields of a planned case, for a conversation that took place elsewhere."""
    agent = agent or SOLE_AGENT
    names = {"agent": agent, "persona": RECORDED, "base_persona": RECORDED, "scenario": task, "attempt": trial}
    return {"run_id": run_id, "case_id": case_id(agent, RECORDED, task, 0, trial), **names}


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
    earlier = {key: value for key, value in earlier.items() if key not in overrides}
    if earlier.pop("redacted", None) or MASK in as_text(earlier):
        raise InputError(f"the options of run {run.run_id} were masked when it was stored: pass `experiment=`")
    return load_experiment(path, earlier | overrides)
