"""`harden`."""

from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from evalmatrix.agents.load import describe_agent
from evalmatrix.assist.advice import advise
from evalmatrix.assist.asking import Asker, author_of
from evalmatrix.assist.origin import experiment_of, source_of
from evalmatrix.assist.outcomes import MOST_ADVISED, Hardening
from evalmatrix.assist.recheck import recheck_of
from evalmatrix.assist.weaknesses import Weakness, weaknesses_of
from evalmatrix.engine.scheduler import run_jobs
from evalmatrix.files.locations import Locations
from evalmatrix.files.mistakes import validated
from evalmatrix.judging.redaction import Redactor
from evalmatrix.llm.client import Models
from evalmatrix.llm.errors import FatalError
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.model import Model, ModelLike
from evalmatrix.store.reader import DEFAULT_STORE, past_replays
from evalmatrix.usercode.imports import resolve
from evalmatrix.usercode.loop import run_blocking


def harden(
    run: Snapshot | str = "latest",
    *,
    store: Path | str = DEFAULT_STORE,
    model: Any = None,
    experiment: ExperimentSpec | Path | str | None = None,
) -> Hardening:
    """Groups a run's failures and has a model recommend changes to the agent. It changes nothing.

    `model` defaults to the experiment's judge. With neither, the groups come without recommendations.
    """
    author: Model | None = model and validated(TypeAdapter(ModelLike).validate_python, model, Locations())
    results = run if isinstance(run, Snapshot) else Snapshot(Path(store), past_replays(Path(store), run))
    has_origin = experiment is not None or source_of(results.run)
    weaknesses = weaknesses_of(results)
    setting = experiment_of(results.run, experiment, {}) if weaknesses and has_origin else None
    result = Hardening(
        results.run_id,
        cases=len(results.coverage),
        failed=int((results.outcomes["verdict"] == "fail").sum()),
        no_verdict=int((results.coverage["state"] != "complete").sum()),
        weaknesses=weaknesses,
        recheck=recheck_of(results, setting.source if setting else None),
    )
    if weaknesses and (author := author or (author_of(setting) if setting else None)):
        result.model = author.name
        try:
            run_blocking(_advise_all(result, results, author, setting))
        except FatalError as error:
            result.stopped = str(error)
    return result


async def _advise_all(result: Hardening, results: Snapshot, author: Model, experiment: ExperimentSpec | None) -> None:
    async with Models(experiment.folder if experiment else Path.cwd()) as models:
        client, worst = models.connect(author), result.weaknesses[:MOST_ADVISED]
        shown = (case for weakness in worst for case in (*weakness.examples, weakness.contrast) if case)
        conversations = {conversation.case_id: conversation for conversation in results.records(shown)}
        jobs = [
            partial(advise, Asker(client, result.calls), weakness, _described(experiment, weakness), conversations)
            for weakness in worst
        ]
        await run_jobs(jobs, models.limiters)


def _described(experiment: ExperimentSpec | None, weakness: Weakness) -> str:
    if experiment is None or weakness.agent not in experiment.named_agents:
        return ""
    redactor = Redactor(resolve(experiment.redact, experiment.folder, "redact"))
    return redactor.text(describe_agent(experiment, weakness.agent))
