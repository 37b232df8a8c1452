"""A run's caps and quotas, of which a shard gets its share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from evalmatrix.engine.participants import Participants
from evalmatrix.engine.shards import shard_numbers
from evalmatrix.errors import InputError
from evalmatrix.llm.budget import NO_CAP, Budget, Spend
from evalmatrix.llm.meter import Meter
from evalmatrix.llm.metered import Metered
from evalmatrix.llm.prices import price_of
from evalmatrix.llm.quota import quotas_of
from evalmatrix.records import Annotation, Conversation, Run
from evalmatrix.store.journal import Journal
from evalmatrix.store.reader import querying

_SPENT = "spent"


class Limits:
    """Puts the participants's calls under a meter, if the run needs one. Raises if a cap could not be kept."""

    def __init__(self, participants: Participants, run: Run, *, has_workers: bool) -> None:
        caps, shards = run.details.caps, shard_numbers(run.details.shard)[1]
        if "cost" in caps:
            _require_prices(participants)
        self.cap = Spend(caps.get("tokens", math.inf), caps.get("cost", math.inf)) * (1 / shards)
        self._run_id, self._budget = run.run_id, None if self.cap == NO_CAP else Budget(self.cap)
        models = participants.models.by_endpoint()
        slots = [(endpoint, model.concurrency) for endpoint, model in models]
        slots += [(participants.agent_endpoint(name), participants.agent_cap(name)) for name in participants.agents]
        # In a single process the limiters see to concurrency.
        quotas = quotas_of(models, slots if has_workers or shards > 1 else (), shards)
        self.meter = None
        if self._budget or quotas:
            self.meter = Meter(self._budget, quotas, participants.models.limiters.changed.set)
            participants.models.measure_with(Metered(self.meter, caps_cost="cost" in caps))

    @contextmanager
    def kept(self, store: Path, journal: Journal, *, resumed: bool) -> Iterator[None]:
        if not (budget := self._budget):
            yield
            return
        if resumed:
            budget.carry_over(_spent_so_far(store, self._run_id))
        budget.on_commit = partial(_note_spending, journal, self._run_id)
        try:
            yield
        finally:
            budget.on_commit(budget.spent)

    def has_room_beside(self, running: int) -> bool:
        return not self.meter or self.meter.has_room_beside(running)

    def starting(self) -> None:
        if self._budget:
            self._budget.check_room()

    def recorded(self, conversation: Conversation) -> None:
        if self._budget:
            self._budget.finished(conversation.calls)


def _require_prices(participants: Participants) -> None:
    for client in participants.models.clients:
        if price_of(client.model) is None:
            raise InputError(
                f"--max-cost cannot hold, because the model {client.model.name} has no known price. State it in "
                "dollars for a million tokens, as `price: {input: 1, output: 5}`, or use --max-tokens"
            )


def _note_spending(journal: Journal, run_id: str, total: Spend) -> None:
    """A crash loses unfinished conversations with their calls, but not what they cost."""
    value = {"tokens": total.tokens, "cost": total.cost}
    journal.write(Annotation(run_id=run_id, case_id="", execution_id="", kind=_SPENT, value=value))


def _spent_so_far(store: Path, run_id: str) -> Spend:
    recorded = "SELECT sum(tokens_in + tokens_out), sum(cost) FROM calls WHERE run_id = $1"
    noted = """SELECT (value->>'tokens')::DOUBLE, (value->>'cost')::DOUBLE FROM annotations
               WHERE run_id = $1 AND kind = $2 ORDER BY recorded_at DESC LIMIT 1"""
    with querying(store) as db:
        rows = db.execute(f"({recorded}) UNION ALL ({noted})", [run_id, _SPENT]).fetchall()
    return Spend(*(max(value or 0 for value in column) for column in zip(*rows, strict=True)))
