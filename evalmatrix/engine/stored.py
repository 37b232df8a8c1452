"""A stored run's experiment, back as far as reading its conversations again needs it."""

import os
import re
from pathlib import Path
from typing import Any

from evalmatrix.engine.judging import JudgeOptions, judge_options
from evalmatrix.errors import InputError
from evalmatrix.records import Annotation, Conversation
from evalmatrix.secrets import MASK
from evalmatrix.spec.criterion import Check, Criterion
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.strict import is_import_name
from evalmatrix.text import as_text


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
        "goal_check": check(written.get("goal_check")),
        "ground_truth": "\n\n".join(truths) or None,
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
