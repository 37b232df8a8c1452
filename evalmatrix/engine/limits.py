"""Holds a run to its caps and to its endpoints' quotas. A shard gets its share of each."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from evalmatrix.engine.shards import shard_numbers
from evalmatrix.errors import InputError
from evalmatrix.llm.admission import RunAdmission
from evalmatrix.llm.budget import NO_CAP, Budget, Spend
from evalmatrix.llm.client import Models
from evalmatrix.llm.limiter import quotas_of
from evalmatrix.llm.prices import price_of
from evalmatrix.options import LimitOptions
from evalmatrix.records import Conversation, Run
from evalmatrix.store.journal import Journal
from evalmatrix.store.spending import note_spending, spent_so_far

log = logging.getLogger("evalmatrix.cap")


def caps_of(options: LimitOptions) -> dict[str, float]:
    """As a run's details hold them."""
    caps = {"tokens": options.get("max_tokens"), "cost": options.get("max_cost")}
    return {name: cap for name, cap in caps.items() if cap}


def overspending(run: Run, spent: Spend) -> str | None:
    """A sentence, if this is more than the run's cap."""
    cap = _cap_of(run)
    if spent.cost > cap.cost and not math.isclose(spent.cost, cap.cost):
        figures = f"${spent.cost:,.6g} spent, against ${cap.cost:,.6g}"
    elif spent.tokens > cap.tokens:
        figures = f"{spent.tokens:,.0f} tokens spent, against {cap.tokens:,.0f}"
    else:
        return None
    return f"The cap was passed: {figures}. What a call costs is known only once it has ended."


def _cap_of(run: Run) -> Spend:
    caps, shards = run.details.caps, shard_numbers(run.details.shard)[1]
    return Spend(caps.get("tokens", math.inf), caps.get("cost", math.inf)) * (1 / shards)


class RunLimits:
    """A run's budget and quotas. Build it once every model is connected. Raises if a cap could not be kept."""

    def __init__(
        self, models: Models, run: Run, agent_caps: Mapping[str, int | None] | None = None, *, has_workers: bool = False
    ) -> None:
        """`agent_caps` are the most turns at once that each agent's endpoint takes."""
        caps, shards = run.details.caps, shard_numbers(run.details.shard)[1]
        if "cost" in caps:
            _require_prices(models)
        self.cap = _cap_of(run)
        self._run, self._budget = run, None if self.cap == NO_CAP else Budget(self.cap)
        slots = [(endpoint, model.concurrency) for endpoint, model in models.by_endpoint()]
        slots += (agent_caps or {}).items()
        # In a single process the limiters see to concurrency.
        quotas = quotas_of(models.by_endpoint(), slots if has_workers or shards > 1 else (), shards)
        self.admission: RunAdmission | None = None
        if self._budget or quotas:
            self.admission = RunAdmission(self._budget, quotas, models.limiters.changed.set)
            models.use_admission(self.admission, caps_cost="cost" in caps)

    @contextmanager
    def recording(self, store: Path, journal: Journal, *, resumed: bool) -> Iterator[None]:
        """Writes what is spent to the journal meanwhile. A resumed run starts from what it had spent."""
        if not (budget := self._budget):
            yield
            return
        if resumed:
            budget.carry_over(Spend(*spent_so_far(store, self._run.run_id)))
        budget.on_commit = lambda total: note_spending(journal, self._run.run_id, total.tokens, total.cost)
        try:
            yield
        finally:
            budget.on_commit(budget.spent)
            if sentence := overspending(self._run, budget.spent):
                log.warning(sentence)

    def has_room_beside(self, running: int) -> bool:
        """Whether to start another conversation while this many are running."""
        return not self.admission or self.admission.has_room_beside(running)

    def check_room(self) -> None:
        """Raises BudgetSpentError if a conversation that started now would be cut off."""
        if self._budget:
            self._budget.check_room()

    def recorded(self, conversation: Conversation) -> None:
        """Learns what a conversation takes."""
        if self._budget:
            self._budget.finished(conversation.calls)


def _require_prices(models: Models) -> None:
    for client in models.clients:
        if price_of(client.model) is None:
            raise InputError(
                f"--max-cost cannot hold, because the model {client.model.name} has no known price. State it in "
                "dollars for a million tokens, as `price: {input: 1, output: 5}`, or use --max-tokens"
            )
