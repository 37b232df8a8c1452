"""The briefs that a run's variations play. A run records them, and later runs play the same ones."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from evalmatrix.assist.asking import Asker
from evalmatrix.assist.rewording import Masked, reword
from evalmatrix.engine.participants import Participants
from evalmatrix.engine.scheduler import run_jobs
from evalmatrix.engine.setup import Setup
from evalmatrix.errors import InputError
from evalmatrix.llm.client import Client
from evalmatrix.records import Brief, Call, Conversation, Run, cost_of
from evalmatrix.spec.matrix import Case, variations_of
from evalmatrix.store.journal import Journal
from evalmatrix.store.reader import exists, querying
from evalmatrix.store.rebuild import read_briefs

log = logging.getLogger(__name__)
Briefs = dict[str, list[Brief]]  # by scenario, then by variation


class Variations:
    def __init__(self, setup: Setup, baseline: Run | None = None) -> None:
        participants, cells = setup.participants, setup.cells
        self._participants, self._run = participants, setup.run
        self._scenarios = {cell.scenario.name: cell.scenario for cell in cells if variations_of(cell) > 1}
        self._client = _writer(participants, min(self._scenarios)) if self._scenarios else None
        self._masked = {
            name: Masked(s.brief, participants.auditors.redactor.text) for name, s in self._scenarios.items()
        }
        self._briefs: Briefs = {}
        self._asked: set[str] = set()
        self._unbilled: dict[str, tuple[Case, list[Call]]] = {}
        if self._scenarios:
            self._recall(setup.run, baseline, setup.store)

    def _recall(self, run: Run, baseline: Run | None, store: Path) -> None:
        """Takes the run's own rewordings of each brief, or else the baseline's, or else the store's latest."""
        known: dict[tuple[str, str], list[Brief]] = {}
        for source in (run.details.briefs, baseline and baseline.details.briefs, *_stored(store)):
            for briefs in (source or {}).values():
                # A later source may only add to what an earlier one has settled.
                if briefs[: len(taken := known.setdefault(_key(briefs[0]), []))] == taken:
                    taken[:] = briefs
        self._briefs = run.details.briefs
        for name, scenario in self._scenarios.items():
            written = self._masked[name].brief
            self._briefs[name] = known.get(_key(written), [written])[: scenario.variations]

    @property
    def lacking(self) -> int:
        return sum((s.variations or 1) - len(self._briefs[name]) for name, s in self._scenarios.items())

    async def brief(self, cases: list[Case], concurrency: int | None) -> list[Case]:
        """The cases with their briefs, after rewording those that are lacking. Some may still have none."""
        if not self._scenarios:
            return cases
        lacking = {case.cell.scenario.name: case for case in cases if case.variation and not self._brief_of(case)}
        jobs = [partial(self._reword, case) for name, case in lacking.items() if name not in self._asked]
        self._asked.update(lacking)
        await run_jobs(jobs, self._participants.models.limiters, concurrency)
        if jobs:
            self._journal.write(self._run)
        return [replace(case, brief=self._brief_of(case)) if case.variation else case for case in cases]

    def bill(self, conversation: Conversation) -> None:
        """The store keeps calls by conversation, so those of a rewording go with its scenario's first."""
        if unbilled := self._unbilled.pop(conversation.scenario, None):
            conversation.calls[:0] = unbilled[1]
            own, added = conversation.cost, cost_of(unbilled[1])
            conversation.cost = None if own is None or added is None else own + added

    @contextmanager
    def billing(self, journal: Journal) -> Iterator[None]:
        """In the end, records the calls of scenarios that the run stopped short of."""
        self._journal = journal
        try:
            yield
        finally:
            for case, calls in self._unbilled.values():
                if calls:
                    blank = case.blank_conversation(self._run.run_id)
                    journal.write(replace(blank, calls=calls, cost=cost_of(calls), discarded="the run was stopped"))

    def _brief_of(self, case: Case) -> Brief | None:
        briefs = self._briefs[name := case.cell.scenario.name]
        return self._masked[name].fill(briefs[case.variation]) if case.variation < len(briefs) else None

    async def _reword(self, case: Case) -> None:
        assert self._client is not None
        name, wanted, asker = case.cell.scenario.name, variations_of(case.cell), Asker(self._client)
        self._unbilled[name] = case, asker.calls
        await reword(asker, self._briefs[name], wanted)
        if (got := len(self._briefs[name])) < wanted:
            log.warning(
                "Scenario %s has %d of its %d variations, and the cases of the others get no verdict. "
                "Rewordings were refused because %s.",
                *(name, got, wanted, "; ".join(list(dict.fromkeys(asker.dropped))[:3])),
            )


def _writer(participants: Participants, scenario: str) -> Client:
    """The model that plays the user, or the judge if a function does."""
    if client := participants.user_client:
        return client
    if model := participants.experiment.judge_model:
        return participants.models.connect(model)
    raise InputError(f"scenario {scenario!r} has variations, which a model must word: name one with --model")


def _stored(store: Path) -> list[Briefs]:
    if not exists(store):
        return []
    with querying(store) as db:
        return read_briefs(db)


def _key(brief: Brief) -> tuple[str, str]:
    return brief["goal"], brief["context"]
