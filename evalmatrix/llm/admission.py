"""Whether a model call or an agent's turn may start, given the run's budget and its endpoint's quota.

A call is admitted with a reservation of the most that it is likely to use, and settled with what it did use. Calls go
side by side only while the cap could bear the worst of them all. Workers ask the driver through the same three methods.
A run with no cap and no quota skips all this.
"""

import asyncio
import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Hashable, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

import orjson

from evalmatrix import json_text
from evalmatrix.llm.budget import Budget, BudgetSpentError, Spend
from evalmatrix.llm.errors import FatalError
from evalmatrix.llm.limiter import Quota
from evalmatrix.llm.prices import listed_price
from evalmatrix.llm.reply import Reply
from evalmatrix.records import Call, Conversation
from evalmatrix.spec.model import Price

_BYTES_IN_A_TOKEN = 3  # until a provider has counted; English has about 4
_FIRST_REPLY_TOKENS = 256
_PROMPT_MARGIN, _REPLY_MARGIN = 1.25, 2
_SPREAD = 100  # how many times the cheapest reply or turn the next may cost
_LONG_REPLY_TOKENS = 8192  # a model may think for this long however briefly it has answered so far
# A turn that its scenario has not reached before may be a tool loop, where the others were small talk.
_SPREAD_TO_A_TOOL_LOOP, _TOOL_LOOP = 1000, Spend(200_000, 1.0)

playing: ContextVar[Conversation | None] = ContextVar("playing", default=None)  # what this task's calls belong to

# `unbilled`: refused, or never sent. `unknown`: no answer came but it may be billed, so its whole reservation counts.
Outcome = Spend | Literal["unbilled", "unknown"]


@dataclass(frozen=True, slots=True)
class Place:
    """Where in a run a call is made. Calls at equal places are alike in cost."""

    agent: str = ""
    scenario: str = ""
    turn: int = 0
    started: float = field(default=0, compare=False)  # when its conversation did

    @classmethod
    def current(cls) -> "Place":
        c = playing.get()
        return cls(c.agent, c.scenario, c.turns, c.started_at.timestamp()) if c else cls()


@dataclass(frozen=True, slots=True)
class PlannedCall:
    """A model call, or an agent's turn, that is about to start."""

    kind: str  # calls of one kind are alike in size
    endpoint: str
    size: int = 0  # the request's bytes; 0 for an agent's turn
    longest_reply: int | None = None  # tokens, where the request limits them
    price: Price | None = None
    place: Place = field(default_factory=Place.current)

    @property
    def groups(self) -> tuple[Hashable, Hashable]:
        """The calls that it is like: those of its turn in any scenario, and those at its very place."""
        return (self.kind, self.place.turn), (self.kind, self.place)

    @property
    def within_turn(self) -> bool:
        """Whether an agent's turn, which was admitted itself, waits for this call."""
        return self.kind.startswith("agent ")

    @classmethod
    def of(cls, request: dict[str, Any], kind: str, endpoint: str, price: Price | None) -> Self:
        size = len(json_text.dumps(request, default=str, option=orjson.OPT_NON_STR_KEYS))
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
    cheapest: Spend = field(default_factory=Spend)  # of those that used anything
    cheapest_at: dict[Place, Spend] = field(default_factory=dict)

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

    def worst(self, call: PlannedCall, most: Spend) -> Spend:
        """What the call uses if it is a bad surprise. `most` is what it is likely to use at most."""
        if call.size:
            longest = call.longest_reply or max(_LONG_REPLY_TOKENS, self.cheapest.tokens_out * _SPREAD)
            more = math.ceil(max(longest - most.tokens_out, 0))
            return most + Spend(more, call.price.of(0, 0, more) if call.price else 0, more)
        if here := self.cheapest_at.get(call.place):
            return most | here * _SPREAD
        return most | self.cheapest * _SPREAD | (self.cheapest * _SPREAD_TO_A_TOOL_LOOP & _TOOL_LOOP)

    def learn(self, call: PlannedCall, used: Spend) -> None:
        self.tokens_for_a_byte = max(self.tokens_for_a_byte or 0, (used.tokens - used.tokens_out) / max(call.size, 1))
        self.dearest |= used
        if used:
            self.cheapest = (self.cheapest or used) & used
            self.cheapest_at[call.place] = self.cheapest_at.get(call.place, used) & used


@dataclass(eq=False)
class _Ticket:
    """A call, from when it asks to start until it is settled."""

    number: int
    call: PlannedCall
    most: Spend = field(default_factory=Spend)
    novelty: Hashable = None  # what it is the first to try
    granted: asyncio.Future[BudgetSpentError | None] = field(default_factory=asyncio.Future)


class RunAdmission:
    """The admission of the process that holds the budget and the quotas."""

    def __init__(self, budget: Budget | None, quotas: Mapping[str, Quota], changed: Callable[[], None]) -> None:
        """`quotas` are by endpoint. `changed` is called whenever there may be room for another conversation."""
        self._budget, self._quotas, self._changed = budget, quotas, changed
        self._forecasts: defaultdict[str, _Forecast] = defaultdict(_Forecast)
        self._admitted: dict[int, _Ticket] = {}
        self._numbers = itertools.count(1)
        self._waiting: list[_Ticket] = []  # the oldest conversation's first, so that a cap buys whole ones
        self._short_of_room = False
        self._tried: set[Hashable] = set()
        self._being_tried: set[Hashable] = set()

    def has_room_beside(self, running: int) -> bool:
        """Whether to start another conversation while this many are running."""
        if self._short_of_room or any(quota.waiting for quota in self._quotas.values()):
            return False
        return not self._budget or self._budget.has_room_beside(running)

    async def admit(self, call: PlannedCall) -> int:
        ticket = _Ticket(next(self._numbers), call)
        try:
            if self._budget:
                bisect.insort(self._waiting, ticket, key=lambda t: (not t.call.within_turn, t.call.place.started))
                self._grant()
                if refusal := await ticket.granted:
                    raise refusal
            else:
                ticket.most, self._admitted[ticket.number] = self._forecasts[call.kind].most(call), ticket
            if quota := self._quotas.get(call.endpoint):
                await quota.take(ticket.most.tokens)
        except BaseException:
            self._release(ticket, Spend())
            raise
        self._changed()
        return ticket.number

    def settle(self, reservation: int, outcome: Outcome) -> None:
        ticket = self._admitted[reservation]
        call = ticket.call
        if isinstance(outcome, Spend):
            self._forecasts[call.kind].learn(call, used := outcome)
        else:
            used = Spend() if outcome == "unbilled" else ticket.most
        if self._budget and outcome != "unbilled":
            self._tried.update(call.groups)
        if quota := self._quotas.get(call.endpoint):
            quota.give_back(ticket.most.tokens, used.tokens)
        self._release(ticket, used)

    def charge(self, spent: Spend) -> None:
        if self._budget:
            self._budget.settle(next(self._numbers), spent)

    def _release(self, ticket: _Ticket, used: Spend) -> None:
        if self._admitted.pop(ticket.number, None) and self._budget:
            self._being_tried.discard(ticket.novelty)
            self._budget.settle(ticket.number, used)
        if self._waiting:
            # Soon and not now: the conversation that goes on asks for its next call first.
            asyncio.get_running_loop().call_soon(self._grant)
        self._changed()

    def _grant(self) -> None:
        """Starts waiting calls in order, up to the first that the budget has no room for."""
        self._short_of_room = False
        for ticket in self._waiting:
            if ticket.granted.done() or (novelty := self._novelty(ticket.call)) in self._being_tried:
                continue
            try:
                if not self._reserve(ticket):
                    self._short_of_room = True
                    break
            except BudgetSpentError as refusal:
                ticket.granted.set_result(refusal)
                continue
            if novelty:
                ticket.novelty = novelty
                self._being_tried.add(novelty)
            self._admitted[ticket.number] = ticket
            ticket.granted.set_result(None)
        self._waiting = [ticket for ticket in self._waiting if not ticket.granted.done()]

    def _reserve(self, ticket: _Ticket) -> bool:
        assert self._budget is not None
        call, forecast = ticket.call, self._forecasts[ticket.call.kind]
        ticket.most = forecast.most(call)
        alone = not any(t.most and (t.call.size or not call.within_turn) for t in self._admitted.values())
        return self._budget.try_reserving(ticket.number, ticket.most, forecast.worst(call, ticket.most), alone=alone)

    def _novelty(self, call: PlannedCall) -> Hashable:
        """What is new about the call, if anything. Its cost is then a guess, so those like it wait for its answer."""
        if self._forecasts[call.kind].tokens_for_a_byte is None:
            return call.kind if call.size else "an agent's first turn"
        return next((group for group in call.groups if group not in self._tried), None)


class AgentUsage:
    """Admits the turns of one execution of an agent, and counts the usage that the agent reports in `calls`."""

    def __init__(self, admission: Admission, agent: str, endpoint: str, calls: list[Call], *, caps_cost: bool) -> None:
        self._admission, self._caps_cost, self._calls = admission, caps_cost, calls
        self._kind, self._endpoint = f"turn of {agent}", endpoint
        self._seen = 0
        self._unpriced: str | None = None

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        reservation = await self._admission.admit(PlannedCall(self._kind, self._endpoint))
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
