"""Conversations that are over, from a log or a stored run: the source of `audit`."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalmatrix.engine.case_runner import Sink
from evalmatrix.engine.drive import Outcomes, Round, Source
from evalmatrix.engine.limits import RunLimits, caps_of
from evalmatrix.engine.provenance import CheckData, function_digests, new_run, readers_of_truth
from evalmatrix.engine.rejudge import goal_result, judge_finished
from evalmatrix.engine.resume import audit_to_resume, continued
from evalmatrix.engine.scheduler import Job
from evalmatrix.engine.selection import selected
from evalmatrix.engine.standards import Standards, load_standards, with_own_truth
from evalmatrix.engine.stored import (
    JudgeOptions,
    folder_of,
    is_run_name,
    recorded_identity,
    stored_scenarios,
    with_stored_judge,
)
from evalmatrix.errors import InputError, suggest
from evalmatrix.files.documents import read_text
from evalmatrix.files.recorded import Entry, Log, LoggedConversation
from evalmatrix.judging.auditor import Auditors
from evalmatrix.judging.redaction import Redactor
from evalmatrix.llm.client import Models
from evalmatrix.messages.leftovers import Leftovers
from evalmatrix.options import AuditOptions
from evalmatrix.records import Conversation, CriterionResult, PlannedCase, RunDetails
from evalmatrix.secrets import MASK, digest, mask_settings
from evalmatrix.spec.changes import check_name, edited, with_edited_data
from evalmatrix.spec.criterion import GOAL, Check, Criterion
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.strict import listed, name_of
from evalmatrix.store.connection import check_readable
from evalmatrix.store.journal import Journal
from evalmatrix.store.reader import past_replays
from evalmatrix.text import as_text
from evalmatrix.usercode.host import enter_folder
from evalmatrix.usercode.imports import resolve

if TYPE_CHECKING:
    from evalmatrix.results.snapshot import Snapshot

_REWARD = Criterion(id="reward", type="must_hold", description="The recorded reward is 1")
_INHERITED = (
    "briefs",
    "filters",
    "overrides",
    "until_decided",
    "tasks",
)  # not `shard`: an audit is no part of that run
_FULL_REWARD = 1 - 1e-6


@dataclass(frozen=True, slots=True)
class Subject:
    """A conversation with its messages and its ending, and what it is now held to."""

    conversation: Conversation
    scenario: Scenario
    carried: Sequence[CriterionResult] = ()
    kept_scores: Collection[str] = ()
    added: Collection[str] = ()  # the criteria that it was not played under
    leftovers: Leftovers | None = None  # only a log has them


@dataclass
class AuditInput:
    """What an audit reads."""

    name: str
    options: JudgeOptions  # with what a stored run adds to them
    resolved: dict[str, Any]
    details: RunDetails
    planned: Iterable[PlannedCase]
    subjects: Iterable[Subject]
    scenario_of: Callable[[Conversation], Scenario]
    to_decide: list[Scenario]  # with only the criteria and goals that do not carry over
    folder: Path
    unused_keys: list[str] = field(default_factory=list)


class AuditSource(Source):
    def __init__(
        self, source: "Snapshot | Path | str", criteria: Any, store: Path, settings: JudgeOptions, options: AuditOptions
    ) -> None:
        self.store, self.concurrency = store.absolute(), options.get("concurrency")
        earlier = audit_to_resume(self.store) if options.get("resume") else None
        if earlier and source == "latest":  # which by now is the audit itself
            source = earlier.details.source or source
        self._input = found = open_input(source, criteria, self.store, settings, options)
        found.details.caps = caps_of(options)
        judge = found.options.judge
        for criterion in (criterion for scenario in found.to_decide for criterion in scenario.criteria):
            if not judge and not criterion.check:
                raise InputError(f"criterion {criterion.id!r} needs a judge: add --judge MODEL, or give it a `check`")
        for name in (name for s in found.to_decide for name, score in s.scores.items() if score.rubric and not judge):
            raise InputError(f"the score {name!r} needs a judge: add --judge MODEL")
        self.models = Models(found.folder)
        self.auditors = Auditors(self.models, judge, found.to_decide, found.options.redact, found.resolved.get("tools"))
        clean = self.auditors.redactor.data
        found.details.label, found.details.filters = clean(options.get("label")), clean(found.details.filters)
        given = found.options.model_dump(mode="json", fallback=name_of, exclude={"concurrency"})
        resolved = self.auditors.redactor.experiment(found.resolved)
        resolved = resolved | {key: mask_settings(value) for key, value in given.items() if value is not None}
        self.run = replace(new_run(found.name, resolved, found.details, found.folder), kind="audit")
        if earlier:
            self.run, self.resumed = continued(earlier, self.run), True
        self.limits = RunLimits(self.models, self.run)

    def rounds(self, outcomes: Outcomes) -> Iterator[Round]:
        yield Round((replace(case, run_id=self.run.run_id) for case in self._input.planned), self._jobs)

    def scenario_of(self, conversation: Conversation) -> Scenario:
        return with_own_truth(self._input.scenario_of(conversation), conversation)

    def opened(self, journal: Journal, record: Sink) -> AbstractAsyncContextManager[None]:
        self._record = record
        return nullcontext()

    async def _jobs(self, case_ids: Container[str]) -> Iterator[Job]:
        return (partial(self._judge, s) for s in self._input.subjects if s.conversation.case_id in case_ids)

    async def _judge(self, subject: Subject) -> None:
        conversation, clean = subject.conversation, self.auditors.redactor.data
        scenario = with_own_truth(subject.scenario, conversation)
        conversation.fields, conversation.ground_truth = clean(conversation.fields), clean(conversation.ground_truth)
        conversation.tags, reasons = clean(conversation.tags), conversation.score_reasons
        conversation.score_reasons = reasons and {name: clean(reason) for name, reason in reasons.items()}
        # What carries over may be from a run that had no `redact` hook.
        carried = [
            replace(r, evidence=clean(r.evidence), reason=clean(r.reason), override_note=clean(r.override_note))
            for r in subject.carried
        ]
        given = (conversation, scenario, self.auditors, self._record, self.run.run_id, carried)
        await judge_finished(*given, kept_scores=subject.kept_scores, added=subject.added, leftovers=subject.leftovers)


def open_input(
    source: "Snapshot | Path | str",
    criteria: Any,
    store: Path,
    settings: JudgeOptions,
    options: AuditOptions,
    *,
    dry_run: bool = False,
) -> AuditInput:
    """A dry run needs nothing to decide."""
    check_readable(store)
    truth = read_text(Path(path)) if (path := options.get("ground_truth")) else None
    if truth is not None and not truth.strip():
        raise InputError(f"{path}: the file of ground truth is empty")
    standards = None if criteria is None else load_standards(criteria, truth)
    if standards and standards.experiment:
        roles = {"judge": standards.experiment.judge_model, "redact": standards.experiment.redact}
        settings = settings.model_copy(update={key: getattr(settings, key) or roles[key] for key in roles})
    if isinstance(source, Path | str) and not is_run_name(source) and Path(source).suffix != ".duckdb":
        found = _from_file(Path(source), standards, truth, settings, options, dry_run)
    else:
        if options.get("map"):
            raise InputError("--map names the fields of a log, and this is a stored run")
        if isinstance(source, Path | str):
            from evalmatrix.results.snapshot import Snapshot  # pandas

            source = (
                Snapshot(store, past_replays(store, str(source))) if is_run_name(source) else Snapshot(Path(source))
            )
        if standards is None and settings.judge is None and truth is None and not dry_run:
            raise InputError(
                f"say what is to change for run {source.run_id}: add --criteria FILE, --judge MODEL or both"
            )
        found = _from_run(source, standards, truth, settings, options)
    found.details.filters = [*found.details.filters, *listed(options.get("filters") or [])]
    return found


def _from_file(
    path: Path, standards: Standards | None, truth: str | None, settings: JudgeOptions, options: AuditOptions, dry: bool
) -> AuditInput:
    log = Log(path, options.get("map"))
    entries = selected(log.entries, lambda e: log.conversation(e).fields | _names(e), options)
    folder = (standards and standards.folder) or Path.cwd()
    enter_folder(folder)  # its `.env` file may hold secrets
    _clean_names(log.entries, Redactor(resolve(settings.redact, folder, "redact")), standards.own if standards else ())
    most = max((each.reward for each in log.entries if each.reward is not None), default=None)
    by_reward = standards is None and most is not None
    if by_reward and most and most > 1 and not dry:
        raise InputError(f"{path}: a reward of 1 is a pass, and these go up to {most:g}. Scale them, or add --criteria")
    if standards is None and not by_reward and not (settings.judge and any(e.goal for e in entries)) and not dry:
        raise InputError(f"{path} has no rewards, so there is nothing to decide: add --criteria FILE")
    shared = standards.shared if standards else [_REWARD] if by_reward else []
    truth = standards.ground_truth if standards else truth
    template = Scenario(name="recorded", goal="recorded", criteria=shared, ground_truth=truth)
    template.scores = standards.experiment.scores if standards and standards.experiment else {}

    def scenario_of(entry: Entry) -> Scenario:
        """Made afresh each time, since a large log has more of them than memory should hold."""
        scenario = template.model_copy(update={"name": entry.name, "goal": entry.goal if settings.judge else None})
        return standards.applied_to(scenario) if standards and entry.name in standards.own else scenario

    written, kinds = {}, {}
    for scenario in map(scenario_of, entries):
        if not (scenario.criteria or scenario.scores or scenario.has_goal) and standards:
            raise InputError(f"the experiment has no shared `criteria`, and no scenario named {scenario.name!r}")
        is_own = standards and scenario.name in standards.own
        kinds[scenario.name if is_own else "", bool(scenario.goal)] = scenario
        brief = {"name": scenario.name, "goal": scenario.goal}
        written[scenario.name] = _written(brief, scenario, shared, truth) if is_own else brief
    has_code = any(scenario.functions for scenario in kinds.values())
    by_case = cache(lambda: {recorded_identity(e.name, e.trial, e.agent)["case_id"]: e for e in entries})
    return AuditInput(
        name=Path(path.resolve().name.removesuffix(".gz")).stem,
        options=settings,
        resolved={
            "criteria": _as_stored(shared),
            "scores": _stored_scores(template),
            "ground_truth": truth,
            "scenarios": list(written.values()),
            "tools": _tools(standards.criteria if standards else []),
            "repeat": max(each.trial for each in entries) + 1,
        },
        details=RunDetails(
            source=str(path),
            digest=log.digest_of(entries),
            functions=function_digests(map(scenario_of, entries), folder) if has_code else {},
            check_data=CheckData(map(scenario_of, entries), folder).digests() if has_code else {},
            tasks={each.name: each.task for each in reversed(entries) if each.task},
        ),
        planned=(PlannedCase(**recorded_identity(e.name, e.trial, e.agent)) for e in entries),
        subjects=(_recorded(log.conversation(each), scenario_of(each), by_reward) for each in entries),
        scenario_of=lambda conversation: scenario_of(by_case()[conversation.case_id]),
        to_decide=[s.model_copy(update={"criteria": []}) if by_reward else s for s in kinds.values()],
        folder=folder,
        unused_keys=sorted(log.unused_keys),
    )


def _clean_names(entries: Sequence[Entry], redactor: Redactor, declared: Container[str]) -> None:
    """A log may name a conversation by an address or a token. Names that lose text are still told apart."""
    shown: dict[str, str] = {}
    taken: Counter[str] = Counter()
    for entry in entries:
        if entry.name not in shown and entry.name not in declared and (text := redactor.text(entry.name)) != entry.name:
            taken[text := f"{text}-{digest(entry.name)}"] += 1
            shown[entry.name] = text if taken[text] == 1 else f"{text} ({taken[text]})"
        entry.name = shown.get(entry.name, entry.name)


def _names(entry: Entry) -> dict[str, Any]:
    return {"scenario": entry.name, "attempt": entry.trial} | ({"agent": entry.agent} if entry.agent else {})


def _recorded(each: LoggedConversation, scenario: Scenario, by_reward: bool) -> Subject:
    conversation = Conversation(
        **recorded_identity(each.name, each.trial, each.agent),
        messages=each.messages,
        reward=each.reward,
        ending="user" if each.finished else "cut",
        fault="agent" if each.failure else None,
        reason=each.failure or "the recording does not show a normal end",
        cost=each.cost,
        tags=each.tags,
        fields=each.fields or None,
        ground_truth=each.ground_truth,
    )
    if not by_reward:
        return Subject(conversation, scenario, leftovers=each.leftovers)
    result = CriterionResult(_REWARD.id, _REWARD.type, _REWARD.description, "reward", reason="no reward was recorded")
    if each.reward is not None:
        result.status = "met" if each.reward >= _FULL_REWARD else "broken"
        losses = f": the agent {each.reward_losses}" if each.reward_losses and result.status == "broken" else ""
        result.reason = f"the reward is {each.reward:g}{losses}"
    return Subject(conversation, scenario, [result])


def _from_run(
    results: "Snapshot", standards: Standards | None, truth: str | None, options: JudgeOptions, choice: AuditOptions
) -> AuditInput:
    """Under new criteria the judged goal carries over. So does a check, unless it or its code has changed."""
    run = results.run
    if run.kind == "explore":
        raise InputError(
            f"run {run.run_id} is a search, which plays most where the agent fails, so an audit of it would give a "
            "false pass rate. Audit a run of `evalmatrix run`"
        )
    resolved: dict[str, Any] = run.resolved | ({"ground_truth": truth} if truth else {})
    # An audit's `tools` may be only those that its criteria named.
    listed_tools = run.resolved.get("tools") if run.kind != "audit" else None
    if standards and listed_tools:
        _refuse_unlisted(standards.criteria, listed_tools)
    folder = (standards and standards.folder) or folder_of(run.resolved)
    functions, scenarios, to_decide, standing = dict(run.details.functions), {}, [], {}
    check_data, added = dict(run.details.check_data), {}
    judge = resolved.get("judge") or resolved.get("model")
    has_new_judge = options.judge and options.judge.name != (judge["name"] if isinstance(judge, dict) else judge)
    if standards and standards.experiment:
        _refuse_renamed(stored_scenarios(resolved), standards)
    for name, old in stored_scenarios(resolved).items():
        scenario = scenarios[name] = standards.applied_to(old) if standards else old
        today = _digests_today(scenario, folder)
        for check in (c.check for c in scenario.criteria if standards and c in standards.criteria and c.check):
            resolve(check.python, folder, f"scenario {name!r}")  # one that is named again must not stand unread
        # Without a digest of the code as it was, only a check that is named again is run again.
        outdated = today.keys() - functions.keys() if standards else set()
        outdated &= {check_name(name, c.id) for c in (standards.criteria if standards else [])}
        outdated |= set(edited(functions, today))
        if old.ground_truth != scenario.ground_truth:
            outdated |= {check_name(name, id_) for id_ in readers_of_truth(scenario, folder)} & today.keys()
        data_today = CheckData([scenario], folder).digests()
        outdated |= with_edited_data(check_data, data_today)
        functions |= {key: today[key] for key in outdated}
        check_data |= {key: data_today[key] for key in check_data.keys() & data_today.keys()}
        before, now = _exact(old), _exact(scenario)
        ids = {id_ for id_ in now if now[id_] == before.get(id_) and check_name(name, id_) not in outdated}
        has_same_basis = (old.goal, old.ground_truth) == (scenario.goal, scenario.ground_truth) and not truth
        if standards and has_same_basis and not has_new_judge and not old.goal_check and not scenario.goal_check:
            ids.add(GOAL)
        ids |= {
            id_
            for id_, score in scenario.scores.items()
            if score.is_given_like(old.scores.get(id_))
            and (check_name(name, id_) not in outdated if score.python else options.judge is None and not truth)
        }
        update: dict[str, Any] = {"criteria": [c for c in scenario.criteria if c.id not in ids]}
        update["scores"] = {id_: score for id_, score in scenario.scores.items() if id_ not in ids}
        to_decide.append(
            scenario.model_copy(update=update | ({"goal": None, "goal_check": None} if GOAL in ids else {}))
        )
        standing[name] = ids
        was = {c.id: _as_stored([c]) for c in old.criteria}
        added[name] = {c.id for c in scenario.criteria if was.get(c.id) != _as_stored([c])}
        added[name] |= {GOAL} if (old.goal, before.get(GOAL)) != (scenario.goal, now.get(GOAL)) else set()

    ever_added = {name: sorted({*ids, *run.details.added.get(name, ())}) for name, ids in added.items()}

    def subject(stored: Conversation) -> Subject:
        carried = [r for r in (*stored.criteria, goal_result(stored)) if r.criterion_id in standing[stored.scenario]]
        unchanged = {c.id for c in scenarios[stored.scenario].criteria if not c.check} - added[stored.scenario]
        carried += [r for r in stored.criteria if r.overridden_from and r.criterion_id in unchanged and standards]
        if stored.redacted is None:  # format 1 did not record it
            masked = any(MASK in as_text(message.to_chat()) for message in stored.messages)
            stored.redacted = masked or bool(run.resolved.get("redact"))
        name = stored.scenario
        return Subject(stored, scenarios[name], carried, standing[name], ever_added[name])

    if standards:
        truth = standards.ground_truth or resolved.get("ground_truth")
        if truth and not all((scenario.ground_truth or "").startswith(truth) for scenario in scenarios.values()):
            truth = None  # it is no longer shared
        written = [_written(each, scenarios[each["name"]], standards.shared, truth) for each in resolved["scenarios"]]
        resolved |= {
            "scenarios": written,
            "criteria": _as_stored(standards.shared),
            "scores": {},
            "ground_truth": truth,
        }
        if standards.experiment:
            resolved["min_pass_rate"] = standards.experiment.min_pass_rate
            for each in (each for each in written if each["name"] in standards.own):
                each["min_pass_rate"] = standards.own[each["name"]].min_pass_rate
        resolved["tools"] = listed_tools or _tools(standards.criteria)
    cases = results.coverage[[item.name for item in fields(PlannedCase)]].to_dict("records")
    stated = results.fields_by_case if choice.get("filters") else {}
    names = ("agent", "persona", "scenario", "attempt")
    cases = list(selected(cases, lambda c: stated.get(c["case_id"], {}) | {name: c[name] for name in names}, choice))
    return AuditInput(
        name=run.experiment,
        options=with_stored_judge(options, run.resolved) if any(s.is_judged for s in to_decide) else options,
        resolved=resolved,
        details=RunDetails(
            **{key: run.details[key] for key in _INHERITED},
            source=run.run_id,
            functions=functions,
            check_data=check_data,
            added={name: ids for name, ids in ever_added.items() if ids},
        ),
        planned=[PlannedCase(**{str(key): value for key, value in case.items()}) for case in cases],
        subjects=map(subject, results.records(case["case_id"] for case in cases)),
        scenario_of=lambda conversation: scenarios[conversation.scenario],
        to_decide=to_decide,
        folder=folder,
    )


def _exact(scenario: Scenario) -> dict[str, Any]:
    """By id, what is decided without a judge."""
    found = {c.id: _as_stored([c]) for c in scenario.criteria if c.check or c.id == _REWARD.id}
    return found | ({GOAL: _as_stored([scenario.goal_check])} if scenario.goal_check else {})


def _digests_today(scenario: Scenario, folder: Path) -> dict[str, str]:
    """Of the Python checks that can be imported. A lambda cannot, nor can the checks of a store from elsewhere."""
    digests: dict[str, str] = {}
    alone: list[dict[str, Any]] = [{"goal_check": scenario.goal_check}]
    alone += [{"criteria": [c]} for c in scenario.criteria if c.check and c.check.python]
    alone += [{"scores": {name: score}} for name, score in scenario.scores.items() if score.python]
    bare = scenario.model_copy(update={"criteria": [], "goal_check": None, "scores": {}})
    for update in alone:
        with suppress(InputError):
            digests |= function_digests([bare.model_copy(update=update)], folder)
    return digests


def _written(stored: dict[str, Any], scenario: Scenario, shared: list[Criterion], truth: str | None) -> dict[str, Any]:
    """The stored form of a scenario, with what the audit holds it to beside the shared criteria and ground truth."""
    own = _as_stored([criterion for criterion in scenario.criteria if criterion not in shared])
    goal_check = scenario.goal_check and _as_stored([scenario.goal_check])[0]
    held = {
        "goal": scenario.goal,
        "criteria": own,
        "scores": _stored_scores(scenario),
        "goal_check": goal_check,
        "control": scenario.control,
        "ground_truth": (scenario.ground_truth or "").removeprefix(truth or "").strip() or None,
    }
    return stored | {key: value for key, value in held.items() if value or key in stored}


def _refuse_renamed(stored: dict[str, Scenario], standards: Standards) -> None:
    """Under the shared criteria alone, a scenario that was only renamed would lose its own."""
    added = [scenario for name, scenario in standards.own.items() if name not in stored]
    for name, old in ((name, old) for name, old in stored.items() if name not in standards.own):
        for new in (new for new in added if (new.goal, new.script) == (old.goal, old.script)):
            raise InputError(
                f"the run's scenario {name!r} is now called {new.name!r}: give it its old name to audit it"
            )


def _refuse_unlisted(criteria: list[Criterion], tools: list[str]) -> None:
    """A prohibition must not pass because its tool is misspelt."""
    for name in set(_tools(criteria)) - set(tools):
        raise InputError(f"the criteria check {name!r}, which is not among the run's tools. {suggest(name, tools)}")


def _tools(criteria: list[Criterion]) -> list[str]:
    return list(dict.fromkeys(name for c in criteria if c.check for name in c.check.tool_names))


def _stored_scores(scenario: Scenario) -> dict[str, Any]:
    return {name: score.model_dump(mode="json", fallback=name_of) for name, score in scenario.scores.items()}


def _as_stored(criteria: Sequence[Criterion | Check]) -> list[dict[str, Any]]:
    return [criterion.model_dump(mode="json", fallback=name_of) for criterion in criteria]
