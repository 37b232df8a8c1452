"""Holds every call to the run's budget and to its endpoint's quota. A run with neither has no meter."""

import asyncio
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from evalmatrix.llm.budget import Budget, Spend
from evalmatrix.llm.quota import Quota
from evalmatrix.spec.model import Price

BYTES_IN_A_TOKEN = 3  # until a provider has counted; English has about 4
_FIRST_REPLY_TOKENS = 256
_PROMPT_MARGIN, _REPLY_MARGIN = 1.25, 2


@dataclass(frozen=True, slots=True)
class Ask:
    """A model call, or an agent's turn, that is about to start."""

    kind: str  # calls of one kind are alike in size
    endpoint: str
    size: int = 0  # the request's bytes; 0 for an agent's turn
    longest_reply: int | None = None  # tokens, where the request limits them
    price: Price | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    tokens_in: float = 0
    tokens_out: float = 0
    cost: float = 0
    answered: bool = True


class Metering(Protocol):
    async def admit(self, ask: Ask) -> int:
        """Waits until the call may start, and returns a hold to settle."""

    def settle(self, hold: int, usage: Usage | None) -> None:
        """None is for a call that may have been billed though no answer came. It counts as all that was set aside."""

    def charge(self, usage: Usage) -> None:
        """Counts what was used without asking."""


@dataclass
class _Gauge:
    """What calls of one kind have used so far."""

    tokens_for_a_byte: float | None = None
    longest_reply: float = 0
    dearest: Spend = field(default_factory=Spend)
    first: asyncio.Lock = field(default_factory=asyncio.Lock)

    def most(self, ask: Ask) -> Spend:
        if not ask.size:
            return self.dearest * _REPLY_MARGIN
        if self.tokens_for_a_byte is None:
            tokens_in, likely_out = ask.size / BYTES_IN_A_TOKEN, float(_FIRST_REPLY_TOKENS)
        else:
            tokens_in = ask.size * self.tokens_for_a_byte * _PROMPT_MARGIN
            likely_out = self.longest_reply * _REPLY_MARGIN
        tokens_out = max(ask.longest_reply or likely_out, self.longest_reply)
        cost = ask.price.of(math.ceil(tokens_in), 0, math.ceil(tokens_out)) if ask.price else 0
        return Spend(tokens_in + tokens_out, max(cost, self.dearest.cost))

    def learn(self, ask: Ask, usage: Usage) -> None:
        self.tokens_for_a_byte = max(self.tokens_for_a_byte or 0, usage.tokens_in / max(ask.size, 1))
        self.longest_reply = max(self.longest_reply, usage.tokens_out)
        self.dearest |= _spend(usage)


class Meter:
    def __init__(self, budget: Budget | None, quotas: Mapping[str, Quota], changed: Callable[[], None]) -> None:
        """`quotas` are by endpoint. `changed` is called whenever there may be room for another conversation."""
        self.budget, self._quotas, self._changed = budget, quotas, changed
        self._gauges: defaultdict[str, _Gauge] = defaultdict(_Gauge)
        self._holds: dict[int, tuple[Ask, Spend, bool]] = {}
        self._numbers = itertools.count(1)

    def has_room_beside(self, running: int) -> bool:
        if any(quota.waiting for quota in self._quotas.values()):
            return False
        return not self.budget or self.budget.has_room_beside(running)

    async def admit(self, ask: Ask) -> int:
        hold, gauge, quota = next(self._numbers), self._gauges[ask.kind], self._quotas.get(ask.endpoint)
        alone = bool(self.budget) and await self._first_of_its_kind(gauge)
        most = gauge.most(ask)
        try:
            if self.budget:
                await self.budget.reserve(hold, most)
            if quota:
                await quota.take(most.tokens)
        except BaseException:
            self._release(hold, gauge, Spend(), alone)
            raise
        self._holds[hold] = (ask, most, alone)
        self._changed()
        return hold

    def settle(self, hold: int, usage: Usage | None) -> None:
        ask, most, alone = self._holds.pop(hold)
        gauge, used = self._gauges[ask.kind], most if usage is None else _spend(usage)
        if usage and usage.answered:
            gauge.learn(ask, usage)
        if quota := self._quotas.get(ask.endpoint):
            quota.give_back(most.tokens, used.tokens)
        self._release(hold, gauge, used, alone)

    def charge(self, usage: Usage) -> None:
        if self.budget:
            self.budget.settle(next(self._numbers), _spend(usage))

    async def _first_of_its_kind(self, gauge: _Gauge) -> bool:
        """Until one has been answered their size is a guess, so they go one at a time."""
        if gauge.tokens_for_a_byte is None:
            await gauge.first.acquire()
            if gauge.tokens_for_a_byte is None:
                return True
            gauge.first.release()
        return False

    def _release(self, hold: int, gauge: _Gauge, used: Spend, alone: bool) -> None:
        if alone:
            gauge.first.release()
        self._changed()
        if self.budget:
            self.budget.settle(hold, used)


def _spend(usage: Usage) -> Spend:
    return Spend(usage.tokens_in + usage.tokens_out, usage.cost)
