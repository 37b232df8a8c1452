"""`harden`: a model's advice on each cause of a run's failures, and the commands that test a fix."""

import math
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from pydantic import TypeAdapter

from evalmatrix.agents.load import describe_agent
from evalmatrix.assist.asking import TEXT, Asker, Form, author_of, excerpt, one_of, refusals, some, text_in
from evalmatrix.assist.similarity import overlap, share_kept
from evalmatrix.assist.weaknesses import Recommendation, Weakness, weaknesses_of
from evalmatrix.engine.meter import Meter
from evalmatrix.engine.scheduler import Job
from evalmatrix.engine.stored import experiment_of, source_of
from evalmatrix.files.locations import Locations
from evalmatrix.files.mistakes import validated
from evalmatrix.judging.redaction import Redactor
from evalmatrix.llm.client import Client, Models
from evalmatrix.llm.errors import FatalError
from evalmatrix.options import LimitOptions, with_keywords
from evalmatrix.records import Call, Conversation
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.model import Model, ModelLike
from evalmatrix.spec.strict import listed
from evalmatrix.store.reader import DEFAULT_STORE, past_replays
from evalmatrix.usercode.host import host_restored
from evalmatrix.usercode.imports import resolve
from evalmatrix.usercode.loop import run_blocking

MOST_ADVISED = 10  # weaknesses, the worst first
TARGETS = ("instructions", "tools", "guardrails", "memory")
_FAULTS = {
    "must_happen": "The agent should have done this, and did not",
    "must_not_happen": "The agent did this, which is forbidden",
    "must_hold": "This should have been true, and was not",
    "goal": "This should have happened, and did not",
}
_TASK = (
    "Recommend changes to the agent. In the cause, quote the user's words that set it off. "
    "In the change, name the setting, function, tool or sentence to edit, and do not restate the rule."
)
_MOST_RECOMMENDATIONS, _TRIES, _ALIKE = 3, 2, 0.7
_ID_LENGTH = 8
_FAILURES_WANTED = 12  # with fewer, curing them all may still compare as inconclusive
_MOST_NAMED = 12


@dataclass(frozen=True)
class Recheck:
    """The commands that tell whether a change to the agent cured the failures.

    Cells picked for failing do better next time by luck alone, so they need a fresh baseline: `before`.
    """

    filters: list[str]  # the failing cells and the controls
    repeat: int
    before: str | None  # the commands are None for an experiment that has no file
    after: str | None
    whole: str | None


@dataclass
class Hardening:
    run_id: str
    cases: int
    failed: int
    no_verdict: int  # these are not read: unknown is not a failure
    weaknesses: list[Weakness]
    recheck: Recheck | None
    model: str | None = None  # None if no model was asked
    stopped: str | None = None
    calls: list[Call] = field(default_factory=list, repr=False)

    @property
    def shortfall(self) -> str | None:
        """None if the model, when there is one, had advice for each weakness that it was asked about."""
        asked = self.weaknesses[:MOST_ADVISED] if self.model else []
        lacking = dict.fromkeys(w.criterion_id for w in asked if not w.recommendations)
        if not lacking:
            return None
        return f"no usable recommendation for {', '.join(lacking)}" + (f": {self.stopped}" if self.stopped else "")


@host_restored()
@with_keywords
def harden(
    run: Snapshot | str = "latest",
    *,
    store: Path | str = DEFAULT_STORE,
    model: Any = None,
    experiment: ExperimentSpec | Path | str | None = None,
    **limits: Unpack[LimitOptions],
) -> Hardening:
    """Has a model recommend changes to the agent for each cause of a run's failures. It changes no file or result.

    The causes are those that `triage` stored, or else those that code can tell.
    `model` defaults to the experiment's judge. With neither, the groups come without recommendations.
    """
    author: Model | None = model and validated(TypeAdapter(ModelLike).validate_python, model, Locations())
    results = run if isinstance(run, Snapshot) else Snapshot(Path(store), past_replays(Path(store), run))
    meter = Meter("harden", results.store, limits)
    has_origin = experiment is not None or source_of(results.run)
    weaknesses = weaknesses_of(results)
    loaded = experiment_of(results.run, experiment, {}) if weaknesses and has_origin else None
    result = Hardening(
        results.run_id,
        cases=len(results.coverage),
        failed=int((results.outcomes["verdict"] == "fail").sum()),
        no_verdict=int((results.coverage["state"] != "complete").sum()),
        weaknesses=weaknesses,
        recheck=_recheck_of(results, loaded.source if loaded else None),
    )
    if weaknesses and (author := author or (author_of(loaded) if loaded else None)):
        result.model = author.name
        try:
            models = Models(loaded.folder if loaded else Path.cwd())
            jobs = _jobs(weaknesses[:MOST_ADVISED], models.connect(author), result.calls, results, loaded)
            run_blocking(meter.run(models, result.calls, jobs))
        except FatalError as error:
            result.stopped = str(error)
    return result


def _jobs(
    weaknesses: list[Weakness], client: Client, calls: list[Call], results: Snapshot, experiment: ExperimentSpec | None
) -> list[Job]:
    shown = (case for weakness in weaknesses for case in (*weakness.examples, weakness.contrast) if case)
    conversations = {conversation.case_id: conversation for conversation in results.records(shown)}
    return [partial(_advise, Asker(client, calls), w, _described(experiment, w), conversations) for w in weaknesses]


def _described(experiment: ExperimentSpec | None, weakness: Weakness) -> str:
    if experiment is None or weakness.agent not in experiment.named_agents:
        return ""
    redactor = Redactor(resolve(experiment.redact, experiment.folder, "redact"))
    return redactor.text(describe_agent(experiment, weakness.agent))


async def _advise(asker: Asker, weakness: Weakness, agent: str, conversations: Mapping[str, Conversation]) -> None:
    """Gives it recommendations, each citing a failed conversation. `agent` describes the agent."""
    shown = {case[:_ID_LENGTH]: case for case in weakness.examples}
    fields = {"cause": TEXT, "change": TEXT, "target": one_of(TARGETS), "cases": some(one_of(shown), len(shown))}
    form = Form("harden", "harden.txt", "recommendations", fields)
    fault = f"What these failures share: {weakness.cause}\n{_FAULTS[weakness.type]}: {weakness.description}"
    if others := weakness.also_broken[:MOST_ADVISED]:
        fault += "\nSome also broke these rules. If one change cures them all, recommend only that.\n"
        fault += "\n".join(f"{_FAULTS[rule.type]}: {rule.description}" for rule in others)
    parts = [agent and f"The agent:\n{agent}"]
    if weakness.contrast:
        parts.append(f"For contrast, a conversation that passed:\n{excerpt(conversations[weakness.contrast])}")
    parts += [f"Failed conversation {short}:\n{excerpt(conversations[case])}" for short, case in shown.items()]
    request = "\n\n".join(filter(None, [*parts, f"{fault}\n{_TASK}"]))

    def accept(entry: dict[str, Any]) -> None:
        change, cited = text_in(entry, "change"), listed(entry.get("cases"))
        named = {str(name).strip() for name in cited} if isinstance(cited, list) else set()
        if not (cases := [case for short, case in shown.items() if named & {short, case}]):
            raise ValueError("a recommendation cited none of the failed conversations")
        if (target := text_in(entry, "target").lower()) not in TARGETS:
            raise ValueError(f"a recommendation had the unknown target {target!r}")
        if (share_kept(weakness.description, change) or 0) > 0.8 and len(change) < 1.3 * len(weakness.description):
            raise ValueError("a recommendation only restated the rule")
        if any(overlap(change, other.change) >= _ALIKE for other in weakness.recommendations):
            raise ValueError("a recommendation repeated another")
        weakness.recommendations.append(Recommendation(target, change, text_in(entry, "cause"), cases))

    for _ in range(_TRIES):
        if asker.sift(
            await asker.entries(form, request + refusals(asker.dropped), _MOST_RECOMMENDATIONS),
            accept,
            _MOST_RECOMMENDATIONS,
        ):
            break
    weakness.dropped = asker.dropped


def _recheck_of(results: Snapshot, source: Path | None) -> Recheck | None:
    run, failed = results.run, results.outcomes[results.outcomes["verdict"] == "fail"]
    if failed.empty or run.kind != "run":
        return None
    filters = _filters(results)
    attempts = results.coverage["attempt"].nunique()
    repeat = max(run.resolved.get("repeat", 1), math.ceil(_FAILURES_WANTED * attempts / len(failed)))
    if source is None:
        return Recheck(filters, repeat, None, None, None)
    overrides = run.details.overrides

    def command(filters: list[str], overrides: dict[str, Any], *more: str) -> str:
        store = [] if results.store == DEFAULT_STORE.absolute() else ["--store", _near(results.store)]
        chosen = [word for text in filters for word in ("--filter", text)]
        return shlex.join(["evalmatrix", "run", _near(source), *_flags(overrides), *chosen, *store, *more])

    before = command(filters, overrides | {"repeat": repeat})
    whole = command(run.details.filters or [], overrides, "--baseline", run.run_id)
    return Recheck(filters, repeat, before, f"{before} --baseline latest", whole)


def _filters(results: Snapshot) -> list[str]:
    failed = results.outcomes[results.outcomes["verdict"] == "fail"]
    scenarios = results.run.resolved.get("scenarios", [])
    controls = [scenario for scenario in scenarios if scenario.get("control")]
    personas = set(failed["persona" if failed["persona"].nunique() <= _MOST_NAMED else "base_persona"])
    for control in controls:
        if (only := control.get("personas")) and not set(failed["base_persona"]) & set(only):
            personas.add(only[0])
    wanted = {
        "agent": set(failed["agent"]) if results.run.resolved.get("agents") else set(),
        "persona": personas,
        "scenario": {*failed["scenario"], *(control["name"] for control in controls)},
    }
    if len(wanted["scenario"]) == len(scenarios):
        del wanted["scenario"]
    return [f"{axis}={name}" for axis, names in wanted.items() for name in sorted(names)]


def _flags(overrides: dict[str, Any]) -> Iterator[str]:
    """The options of `run` that these overrides came from."""
    flags = dict(overrides)
    for role in ("model", "user", "judge"):
        if isinstance(overrides.get(role), dict):
            flags[role], flags["base_url"] = overrides[role]["name"], overrides[role]["base_url"]
    for name, levels in flags.pop("sweep", {}).items():
        if isinstance(levels, int):
            flags[name] = levels
        elif isinstance(levels, dict):
            yield from ("--sweep", f"{name}={':'.join(str(levels[k]) for k in ('from', 'to', 'step') if k in levels)}")
        else:
            yield from ("--sweep", f"{name}={','.join(map(str, levels))}")
    for key, value in flags.items():
        yield from (f"--{key.replace('_', '-')}", str(value))


def _near(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
