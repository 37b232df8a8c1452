"""What the commands that read finished conversations have in common."""

from typing import Any

from evalmatrix.files.locations import Locations
from evalmatrix.files.mistakes import validated
from evalmatrix.spec.experiment import SOLE_AGENT
from evalmatrix.spec.matrix import case_id
from evalmatrix.spec.model import ModelLike
from evalmatrix.spec.strict import Code, Count, Fraction, Strict

RECORDED = "recorded"  # the persona of a conversation that took place elsewhere


class JudgeOptions(Strict):
    judge: ModelLike | None = None
    redact: Code | None = None
    concurrency: Count | None = None
    min_pass_rate: Fraction | None = None


def judge_options(**options: Any) -> JudgeOptions:
    return validated(JudgeOptions.model_validate, options, Locations())


def recorded_identity(task: str, trial: int = 0, agent: str | None = None, run_id: str = "") -> dict[str, Any]:
    """The fields of a planned case, for a conversation that took place elsewhere."""
    agent = agent or SOLE_AGENT
    names = {"agent": agent, "persona": RECORDED, "base_persona": RECORDED, "scenario": task, "attempt": trial}
    return {"run_id": run_id, "case_id": case_id(agent, RECORDED, task, 0, trial), **names}
