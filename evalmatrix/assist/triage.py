"""`triage`: why a run's cases failed, as a few causes that are stored with the run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from evalmatrix.assist.asking import Asker, excerpt
from evalmatrix.assist.clustering import Clustering, Keep
from evalmatrix.engine.meter import Meter
from evalmatrix.engine.stored import JudgeOptions, folder_of, judge_options, stored_scenarios, with_stored_judge
from evalmatrix.judging.redaction import Redactor
from evalmatrix.llm.client import Models
from evalmatrix.llm.errors import FatalError
from evalmatrix.options import LimitOptions, with_keywords
from evalmatrix.records import Annotation, Call
from evalmatrix.render.cases import broken
from evalmatrix.results.failures import Failure, causes_by_code, failures_of
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.triage import OTHER, Cause, Grouping, causes_of, latest_grouping, stored_texts
from evalmatrix.store.journal import Journal
from evalmatrix.store.reader import DEFAULT_STORE, past_replays
from evalmatrix.store.triage import CAUSE, DESCRIPTION
from evalmatrix.text import counted, shorten
from evalmatrix.usercode.host import host_restored
from evalmatrix.usercode.imports import resolve
from evalmatrix.usercode.loop import run_blocking

_LONGEST_TRUTH = 12_000  # characters


@dataclass
class Triage:
    run_id: str
    cases: int
    failed: int
    no_verdict: int  # these are not read: unknown is not a failure
    causes: list[Cause] = field(default_factory=list)  # worst first, and `other` last
    model: str | None = None  # None if code made the groups
    shortfall: str | None = None  # None unless a model was asked and left some failure unsorted
    calls: list[Call] = field(default_factory=list, repr=False)
    is_search: bool = False  # it played most where the agent fails, so its counts make no rates


@host_restored()
@with_keywords
def triage(
    run: Snapshot | str = "latest",
    *,
    store: Path | str = DEFAULT_STORE,
    model: Any = None,
    redact: Any = None,
    announce: Callable[[str], None] | None = None,
    **limits: Unpack[LimitOptions],
) -> Triage:
    """Puts each of a run's failures under one of a few causes, and stores them for the report and for `harden`.

    With no `model`, the causes that a model gave before are kept if they cover every failure, and else the run's judge
    is asked. With no judge either, or with `model=False`, code groups by what it knows.
    `announce` is called with one sentence before a model is asked.
    """
    results = run if isinstance(run, Snapshot) else Snapshot(Path(store), past_replays(Path(store), run))
    meter, options = Meter("triage", results.store, limits), judge_options(judge=model or None, redact=redact)
    failures = failures_of(results)
    no_verdict = int((results.coverage["state"] != "complete").sum())
    result = Triage(
        results.run_id, len(results.coverage), len(failures), no_verdict, is_search=results.run.kind == "explore"
    )
    if not failures:
        return result
    grouping = latest_grouping(results) if model is None else None
    with Journal(results.store, f"{results.run_id}-triage") as journal:
        if not (grouping and grouping.model and all(failure.case_id in grouping.causes for failure in failures)):
            grouping, resolved = None, results.run.resolved
            if model is not False and (options.judge or resolved.get("judge") or resolved.get("model")):
                options = with_stored_judge(options, resolved)
                if announce and options.judge:
                    announce(f"asking {options.judge.name} for the causes of {counted(len(failures), 'failure')}")
                grouping = _ask(results, failures, options, meter, journal, result)
        grouping = grouping or Grouping(
            None, dict.fromkeys((f.case_id for f in failures), OTHER) | causes_by_code(failures)
        )
        if grouping != latest_grouping(results):
            _keeper(results, journal, grouping.model or "")(CAUSE, grouping.causes)
    result.causes, result.model = causes_of(results, failures, grouping), grouping.model
    return result


def _ask(
    results: Snapshot, failures: list[Failure], options: JudgeOptions, meter: Meter, journal: Journal, result: Triage
) -> Grouping | None:
    """None if the model sorted no failure. The calls and any shortfall go into `result`."""
    assert options.judge is not None
    name, models = options.judge.name, Models(folder_of(results.run.resolved))
    asker = Asker(models.connect(options.judge), result.calls)
    redactor = Redactor(resolve(options.redact, models.folder, "redact"))
    descriptions, causes = (stored_texts(results, kind).get(name, {}) for kind in (DESCRIPTION, CAUSE))
    clustering = Clustering(asker, redactor, _keeper(results, journal, name), descriptions, causes)
    requests = _requests(results, [f.case_id for f in failures if f.case_id not in descriptions], redactor)
    stopped = None
    try:
        run_blocking(meter.run_stages(models, result.calls, clustering.stages(requests)))
    except FatalError as error:
        stopped = str(error)
    if unsorted := len(failures) - len(causes):
        left = "now in `other`" if causes else "so code made the groups"
        why = stopped or next(reversed(asker.dropped), "it left them out")
        result.shortfall = (
            f"{name} described {len(descriptions):,} of {counted(len(failures), 'failure')} and left {unsorted:,} "
            f"unsorted ({left}): {why}. Run it again to go on from here"
        )
    return Grouping(name, causes) if causes else None


def _keeper(results: Snapshot, journal: Journal, model: str) -> Keep:
    executions = dict(zip(results.outcomes["case_id"].tolist(), results.outcomes["execution_id"].tolist(), strict=True))
    note = partial(Annotation, run_id=results.run_id, subject=model)

    def keep(kind: str, texts: Mapping[str, str]) -> None:
        journal.write_all(
            note(case_id=case, execution_id=executions[case], kind=kind, value=text) for case, text in texts.items()
        )

    return keep


def _requests(results: Snapshot, cases: list[str], redactor: Redactor) -> Iterator[tuple[str, str]]:
    scenarios = stored_scenarios(results.run.resolved) if cases else {}
    for conversation in results.records(cases):
        scenario = scenarios[conversation.scenario]
        truth = conversation.ground_truth or scenario.ground_truth
        lines = [f"Ground truth: {shorten(truth, _LONGEST_TRUTH)}"] if truth else []
        lines += [f"The user's goal: {shorten(scenario.goal, 2000)}"] if scenario.goal else []
        for found in (each for each in broken(conversation) if each.severity != "minor"):
            details = {"turn": found.turn, "quote": found.evidence, "reason": found.reason}
            lines.append(f"Broken ({found.type}): {shorten(found.description, 1000)}")
            lines += [f"  {label}: {shorten(str(text), 1000)}" for label, text in details.items() if text]
        conversation.messages = [redactor.message(message) for message in conversation.messages]
        yield conversation.case_id, redactor.text("\n".join(lines)) + f"\n\nTranscript:\n{excerpt(conversation)}"
