"""Model calls and agents' turns, as the meter sees them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import orjson

from evalmatrix.llm.errors import FatalError, ModelError
from evalmatrix.llm.meter import BYTES_IN_A_TOKEN, Ask, Metering, Usage
from evalmatrix.llm.prices import listed_price, price_of
from evalmatrix.llm.reply import Reply
from evalmatrix.records import Call
from evalmatrix.spec.model import Model

Send = Callable[[dict[str, Any], Call], Awaitable[Reply]]


class Metered:
    """One process's side of the meter, which is in the driver when there are workers."""

    def __init__(self, meter: Metering, *, caps_cost: bool) -> None:
        self.meter, self.caps_cost = meter, caps_cost

    def sending(self, send: Send, model: Model, endpoint: str) -> Send:
        """`send`, once the meter admits it."""
        price = price_of(model) if self.caps_cost else None

        async def metered(request: dict[str, Any], call: Call) -> Reply:
            size = len(orjson.dumps(request, default=str, option=orjson.OPT_NON_STR_KEYS))
            longest = request.get("max_completion_tokens") or request.get("max_tokens")
            ask = Ask(f"{call.role} {model.name}", endpoint, size, longest if isinstance(longest, int) else None, price)
            hold, usage = await self.meter.admit(ask), None
            try:
                reply = await send(request, call)
                tokens_in, tokens_out = reply.tokens_in, reply.tokens_out or 0
                if tokens_in is None:  # nobody counted
                    written = len(f"{reply.text}{reply.tool_calls or ''}".encode())
                    tokens_in, tokens_out = size // BYTES_IN_A_TOKEN, written // BYTES_IN_A_TOKEN
                cost = price.of(tokens_in, reply.tokens_cached or 0, tokens_out) if price else 0
                usage = Usage(tokens_in, tokens_out, cost if model.price or reply.cost is None else reply.cost)
                return reply
            except ModelError as error:
                usage = None if error.kind == "timeout" else Usage(answered=False)
                raise
            finally:
                self.meter.settle(hold, usage)

        return metered


class AgentUsage:
    """The usage that an agent reports in one execution."""

    def __init__(self, metered: Metered, agent: str, endpoint: str, calls: list[Call]) -> None:
        self._meter, self._caps_cost, self._calls = metered.meter, metered.caps_cost, calls
        self._ask = Ask(f"turn of {agent}", endpoint)
        self._seen = 0
        self._unpriced: str | None = None

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        hold = await self._meter.admit(self._ask)
        try:
            yield
        finally:
            self._meter.settle(hold, self._reported())
        self._refuse_unpriced()

    def close(self) -> None:
        """Counts what was reported after the last turn, as in tear-down."""
        if (usage := self._reported()) != Usage():
            self._meter.charge(usage)
            self._refuse_unpriced()

    def _reported(self) -> Usage:
        new = self._calls[self._seen :]
        self._seen += len(new)
        reported = [call for call in new if call.latency_ms is None]  # the others went through a client's meter
        for call in reported:
            if call.cost is None and self._caps_cost:
                if price := listed_price(call.model):
                    call.cost = price.of(call.tokens_in or 0, call.tokens_cached or 0, call.tokens_out or 0)
                else:
                    self._unpriced = call.model
        return Usage(
            sum(call.tokens_in or 0 for call in reported),
            sum(call.tokens_out or 0 for call in reported),
            sum(call.cost or 0 for call in reported),
        )

    def _refuse_unpriced(self) -> None:
        if self._unpriced:
            raise FatalError(
                f"--max-cost cannot hold: the agent reports tokens with no cost, and its model {self._unpriced!r} has "
                "no listed price. Report `cost` too, or use --max-tokens"
            )
