"""Whether a model call or an agent's turn may start, given the run's budget and its endpoint's quota.

A call is admitted with a reservation of the most that it is likely to use, and settled with what it did use. Workers
ask the driver through the same three methods. A run with no cap and no quota skips all this.
"""

import asyncio
import itertools
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

import orjson

from evalmatrix.llm.budget import Budget, Spend
from evalmatrix.llm.errors import FatalError
from evalmatrix.llm.limiter import Quota
from evalmatrix.llm.prices import listed_price
from evalmatrix.llm.reply import Reply
from evalmatrix.records import Call
from evalmatrix.spec.model import Price

_BYTES_IN_A_TOKEN = 3  # until a provider has counted; English has about 4
_FIRST_REPLY_TOKENS = 256
_PROMPT_MARGIN, _REPLY_MARGIN = 1.25, 2

# `unbilled`: refused, or never sent. `unknown`: no answer came but it may be billed, so its whole reservation counts.
Outcome = Spend | Literal["unbilled", "unknown"]


@dataclass(frozen=True, slots=True)
class PlannedCall:
    """A model call, or an agent's turn, that is about to start."""

    kind: str  # calls of one kind are alike in size
    endpoint: str
    size: int = 0  # the request's bytes; 0 for an agent's turn
    longest_reply: int | None = None  # tokens, where the request limits them
    price: Price | None = None

    @classmethod
    def of(cls, request: dict[str, Any], kind: str, endpoint: str, price: Price | None) -> Self:
        size = len(orjson.dumps(request, default=str, option=orjson.OPT_NON_STR_KEYS))
        longest = request.get("max_completion_tokens") or request.get("max_tokens")
        return cls(kind, endpoint, size, longest if isinstance(longest, int) else None, price)

    def spent(self, reply: Reply, cost: float | None) -> Spend:
        """What the call used. Tokens and a cost that nobody reported are worked out from its length."""
        tokens_in, tokens_out = reply.tokens_in, reply.tokens_out or 0
        if tokens_in is None:
            written = len(f"{reply.text}{reply.tool_calls or ''}".encode())
            tokens_in, tokens_out = self.size // _BYTES_IN_A_TOKEN, written // _BYTES_IN_A_TOKEN
        if self.price and (cost is None or reply.tokens_in is None):
            cost = self.price.of(tokens_in, reply.tokens_cached or 0, tokens_out)
        return Spend(tokens_in + tokens_out, cost or 0, tokens_out)


class Admission(Protocol):
    """Every argument can be pickled."""

    async def admit(self, call: PlannedCall) -> int:
        """Waits until the call may start, and returns the number of its reservation. Raises BudgetSpentError."""

    def settle(self, reservation: int, outcome: Outcome) -> None:
        """Ends an admitted call."""

    def charge(self, spent: Spend) -> None:
        """Counts what was used without being admitted."""


@dataclass
class _Forecast:
    """What the next call of one kind may use, going by those so far."""

    tokens_for_a_byte: float | None = None  # until one has been answered
    dearest: Spend = field(default_factory=Spend)
    first_call: asyncio.Lock = field(default_factory=asyncio.Lock)

    def most(self, call: PlannedCall) -> Spend:
        if not call.size:
            return self.dearest * _REPLY_MARGIN
        if self.tokens_for_a_byte is None:
            tokens_in, likely_out = call.size / _BYTES_IN_A_TOKEN, float(_FIRST_REPLY_TOKENS)
        else:
            tokens_in = call.size * self.tokens_for_a_byte * _PROMPT_MARGIN
            likely_out = self.dearest.tokens_out * _REPLY_MARGIN
        tokens_out = max(call.longest_reply or likely_out, self.dearest.tokens_out)
        cost = call.price.of(math.ceil(tokens_in), 0, math.ceil(tokens_out)) if call.price else 0
        return Spend(tokens_in + tokens_out, max(cost, self.dearest.cost), tokens_out)

    def learn(self, call: PlannedCall, used: Spend) -> None:
        self.tokens_for_a_byte = max(self.tokens_for_a_byte or 0, (used.tokens - used.tokens_out) / max(call.size, 1))
        self.dearest |= used

    async def goes_first(self) -> bool:
        """Until one is answered their size is a guess, so they go one at a time. If true, `first_call` is held."""
        if self.tokens_for_a_byte is None:
            await self.first_call.acquire()
            if self.tokens_for_a_byte is None:
                return True
            self.first_call.release()
        return False


class RunAdmission:
    """The admission of the process that holds the budget and the quotas."""

    def __init__(self, budget: Budget | None, quotas: Mapping[str, Quota], changed: Callable[[], None]) -> None:
        """`quotas` are by endpoint. `changed` is called whenever there may be room for another conversation."""
        self._budget, self._quotas, self._changed = budget, quotas, changed
        self._forecasts: defaultdict[str, _Forecast] = defaultdict(_Forecast)
        self._admitted: dict[int, tuple[PlannedCall, Spend, bool]] = {}
        self._numbers = itertools.count(1)

    def has_room_beside(self, running: int) -> bool:
        """Whether to start another conversation while this many are running."""
        if any(quota.waiting for quota in self._quotas.values()):
            return False
        return not self._budget or self._budget.has_room_beside(running)

    async def admit(self, call: PlannedCall) -> int:
        reservation, forecast = next(self._numbers), self._forecasts[call.kind]
        first = bool(self._budget) and await forecast.goes_first()
        most = forecast.most(call)
        try:
            if self._budget:
                await self._budget.reserve(reservation, most)
            if quota := self._quotas.get(call.endpoint):
                await quota.take(most.tokens)
        except BaseException:
            self._release(reservation, forecast, Spend(), first)
            raise
        self._admitted[reservation] = (call, most, first)
        self._changed()
        return reservation

    def settle(self, reservation: int, outcome: Outcome) -> None:
        call, most, first = self._admitted.pop(reservation)
        forecast = self._forecasts[call.kind]
        if isinstance(outcome, Spend):
            forecast.learn(call, used := outcome)
        else:
            used = Spend() if outcome == "unbilled" else most
        if quota := self._quotas.get(call.endpoint):
            quota.give_back(most.tokens, used.tokens)
        self._release(reservation, forecast, used, first)

    def charge(self, spent: Spend) -> None:
        if self._budget:
            self._budget.settle(next(self._numbers), spent)

    def _release(self, reservation: int, forecast: _Forecast, used: Spend, first: bool) -> None:
        if first:
            forecast.first_call.release()
        self._changed()
        if self._budget:
            self._budget.settle(reservation, used)


class AgentUsage:
    """Admits the turns of one execution of an agent, and counts the usage that the agent reports in `calls`."""

    def __init__(self, admission: Admission, agent: str, endpoint: str, calls: list[Call], *, caps_cost: bool) -> None:
        self._admission, self._caps_cost, self._calls = admission, caps_cost, calls
        self._turn = PlannedCall(f"turn of {agent}", endpoint)
        self._seen = 0
        self._unpriced: str | None = None

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        reservation = await self._admission.admit(self._turn)
        try:
            yield
        finally:
            self._admission.settle(reservation, self._newly_reported())
        self._refuse_unpriced()

    def close(self) -> None:
        """Counts what was reported after the last turn, as in tear-down."""
        if spent := self._newly_reported():
            self._admission.charge(spent)
            self._refuse_unpriced()

    def _newly_reported(self) -> Spend:
        new = self._calls[self._seen :]
        self._seen += len(new)
        reported = [call for call in new if call.latency_ms is None]  # the others are our own, and were admitted
        for call in reported:
            if call.cost is None and self._caps_cost:
                if price := listed_price(call.model):
                    call.cost = price.of(call.tokens_in or 0, call.tokens_cached or 0, call.tokens_out or 0)
                else:
                    self._unpriced = call.model
        return Spend.of(reported)

    def _refuse_unpriced(self) -> None:
        if self._unpriced:
            raise FatalError(
                f"--max-cost cannot hold: the agent reports tokens with no cost, and its model {self._unpriced!r} has "
                "no listed price. Report `cost` too, or use --max-tokens"
            )
