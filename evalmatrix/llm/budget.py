"""A cap on a run's tokens and cost. What a call may use is set aside before it is sent."""

import asyncio
import math
import operator
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Self

from evalmatrix.llm.errors import FatalError
from evalmatrix.records import Call

BUDGET_STOP = "the budget of"
_CHARGES_TO_LEARN = 4  # a first turn: the user, the agent, the judge and the user again
_CHARGES_IN_A_LONG_CONVERSATION = 100
_MARGIN = 1.5


class BudgetSpentError(FatalError):
    """The next call does not fit. Unlike other fatal errors, this one is how the user asked the run to end."""


@dataclass(frozen=True, slots=True)
class Spend:
    tokens: float = 0
    cost: float = 0

    def __add__(self, other: Self) -> "Spend":
        return Spend(self.tokens + other.tokens, self.cost + other.cost)

    def __mul__(self, factor: float) -> "Spend":
        return Spend(self.tokens * factor, self.cost * factor)

    def __or__(self, other: Self) -> "Spend":
        """The larger of each."""
        return Spend(max(self.tokens, other.tokens), max(self.cost, other.cost))

    def __bool__(self) -> bool:
        return bool(self.tokens or self.cost)


NO_CAP = Spend(math.inf, math.inf)


class Budget:
    def __init__(self, cap: Spend) -> None:
        self.cap = cap
        self.spent = Spend()
        self.on_commit: Callable[[Spend], None] = lambda total: None  # hears the most that may be spent by now
        self._held: dict[int, Spend] = {}
        self._settled = asyncio.Event()
        self._recent_holds: deque[Spend] = deque(maxlen=16)
        self._charges, self._dearest_charge = 0, Spend()
        self._finished, self._dearest_conversation, self._all_finished = 0, Spend(), Spend()
        self._earlier = Spend()

    def carry_over(self, spent: Spend) -> None:
        self.spent = self._earlier = spent

    async def reserve(self, hold: int, amount: Spend) -> None:
        """Waits while calls in flight might leave room. Raises once none can."""
        while not self._fits(total := sum(self._held.values(), self.spent + amount)):
            if not self._held:
                raise self._exhausted(total)
            self._settled.clear()
            await self._settled.wait()
        if amount:
            self._held[hold] = amount
            self._recent_holds.append(amount)
            self.on_commit(total)

    def settle(self, hold: int, used: Spend) -> None:
        held = self._held.pop(hold, Spend())
        self.spent += used
        self._charges, self._dearest_charge = self._charges + 1, self._dearest_charge | used
        self._settled.set()
        if held | used != held:
            self.on_commit(sum(self._held.values(), self.spent))

    def finished(self, calls: Iterable[Call]) -> None:
        """Learns what a whole conversation takes."""
        total, guess = Spend(), self._dearest_charge
        for call in (call for call in calls if call.error is None):
            tokens = guess.tokens if call.tokens_in is None else call.tokens_in + (call.tokens_out or 0)
            total += Spend(tokens, guess.cost if call.cost is None else call.cost)
        self._finished, self._all_finished = self._finished + 1, self._all_finished + total
        self._dearest_conversation |= total

    def has_room_beside(self, running: int) -> bool:
        """Whether these conversations and one more can all be expected to finish: half of one is worth nothing."""
        if not self._finished and self._charges < _CHARGES_TO_LEARN:
            return False
        # The first to finish are the shortest, so caution fades only as more of them do.
        cautious = self._dearest_charge * (_CHARGES_IN_A_LONG_CONVERSATION / (1 + self._finished))
        each = cautious | self._dearest_conversation * _MARGIN
        expected = self._earlier + self._all_finished + each * running
        return self._fits((expected | self.spent) + each + self._dearest_hold)

    def check_room(self) -> None:
        """Raises if even an average conversation, alone, would be cut off."""
        average = self._all_finished * (1 / max(self._finished, 1))
        if not self._fits(total := self.spent + average + self._dearest_hold):
            raise self._exhausted(total)

    @property
    def _dearest_hold(self) -> Spend:
        """The room that a conversation's last call needs."""
        return reduce(operator.or_, self._recent_holds, Spend())

    def _fits(self, total: Spend) -> bool:
        return total.tokens <= self.cap.tokens and total.cost <= self.cap.cost

    def _exhausted(self, wanted: Spend) -> BudgetSpentError:
        if wanted.tokens > self.cap.tokens:
            figures = f"{self.cap.tokens:,.0f} tokens has too little left ({self.spent.tokens:,.0f} spent)"
        else:
            figures = f"${self.cap.cost:,.6g} has too little left (${self.spent.cost:,.6g} spent)"
        return BudgetSpentError(f"{BUDGET_STOP} {figures}")
