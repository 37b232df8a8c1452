"""A cap on a run's tokens and cost. What a call may use is set aside before it is sent."""

import math
import operator
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Self

from evalmatrix.llm.errors import FatalError
from evalmatrix.records import Call

_CHARGES_TO_LEARN = 4  # a first turn: the user, the agent, the judge and the user again
_CHARGES_IN_A_LONG_CONVERSATION = 100
_MARGIN = 1.5
_LEEWAY = 1.1  # times the cap: the most that is spent if every call in flight turns out at its worst


class BudgetSpentError(FatalError):
    """The next call does not fit. Unlike other fatal errors, this one is how the user asked the run to end."""


@dataclass(frozen=True, slots=True)
class Spend:
    """An amount of tokens and dollars: spent, reserved or allowed."""

    tokens: float = 0
    cost: float = 0
    tokens_out: float = 0  # how many of the tokens were in replies

    @classmethod
    def of(cls, calls: Iterable[Call]) -> "Spend":
        """The total of what these calls are known to have used."""
        tokens_in, tokens_out, cost = 0, 0, 0.0
        for call in calls:
            tokens_in += call.tokens_in or 0
            tokens_out += call.tokens_out or 0
            cost += call.cost or 0
        return cls(tokens_in + tokens_out, cost, tokens_out)

    def __add__(self, other: Self) -> "Spend":
        return Spend(self.tokens + other.tokens, self.cost + other.cost, self.tokens_out + other.tokens_out)

    def __mul__(self, factor: float) -> "Spend":
        return Spend(self.tokens * factor, self.cost * factor, self.tokens_out * factor)

    def __or__(self, other: Self) -> "Spend":
        """The larger of each figure."""
        return Spend(max(self.tokens, other.tokens), max(self.cost, other.cost), max(self.tokens_out, other.tokens_out))

    def __and__(self, other: Self) -> "Spend":
        """The smaller of each figure."""
        return Spend(min(self.tokens, other.tokens), min(self.cost, other.cost), min(self.tokens_out, other.tokens_out))

    def __bool__(self) -> bool:
        return bool(self.tokens or self.cost)

    def exceeds(self, other: "Spend") -> bool:
        return self.tokens > other.tokens or self.cost > other.cost


NO_CAP = Spend(math.inf, math.inf)


class Budget:
    """What a run has spent and reserved, against its cap."""

    def __init__(self, cap: Spend) -> None:
        self.cap = cap
        self.spent = Spend()
        # Called with spent plus reserved whenever that grows, so that it can be stored before a crash loses it.
        self.on_commit: Callable[[Spend], None] = lambda total: None
        self._reserved: dict[int, Spend] = {}
        self._worst: dict[int, Spend] = {}
        self._recent_reservations: deque[Spend] = deque(maxlen=16)
        self._charges, self._dearest_charge = 0, Spend()
        self._finished, self._dearest_conversation, self._all_finished = 0, Spend(), Spend()
        self._earlier = Spend()

    def carry_over(self, spent: Spend) -> None:
        """Starts from what the run spent before it was resumed."""
        self.spent = self._earlier = spent

    def try_reserving(self, reservation: int, likely: Spend, worst: Spend, *, alone: bool) -> bool:
        """Sets the likely amount aside, unless calls in flight must end first. Raises if it will never fit.

        A call that goes `alone` need not fit at its worst, or else the last part of a cap could never be spent.
        """
        total = sum(self._reserved.values(), self.spent + likely)
        if total.exceeds(self.cap):
            if alone:
                raise self._exhausted(total)
            return False
        if worst:
            if not alone and sum(self._worst.values(), self.spent + worst).exceeds(self.cap * _LEEWAY):
                return False
            self._reserved[reservation], self._worst[reservation] = likely, worst
            self._recent_reservations.append(likely)
            self.on_commit(total)
        return True

    def settle(self, reservation: int, used: Spend) -> None:
        """Replaces a reservation with what was used."""
        reserved = self._reserved.pop(reservation, Spend())
        self.spent += used
        self._charges, self._dearest_charge = self._charges + 1, self._dearest_charge | used
        self._worst.pop(reservation, None)
        if used.exceeds(reserved):
            self.on_commit(sum(self._reserved.values(), self.spent))

    def finished(self, calls: Iterable[Call]) -> None:
        """Learns what a whole conversation takes. A figure that a call lacks counts as the highest seen."""
        answered = [call for call in calls if call.error is None]
        total = Spend.of(answered) + Spend(
            self._dearest_charge.tokens * sum(call.tokens_in is None for call in answered),
            self._dearest_charge.cost * sum(call.cost is None for call in answered),
        )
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
        return not ((expected | self.spent) + each + self._dearest_reservation).exceeds(self.cap)

    def check_room(self) -> None:
        """Raises if even an average conversation, alone, would be cut off."""
        average = self._all_finished * (1 / max(self._finished, 1))
        if (total := self.spent + average + self._dearest_reservation).exceeds(self.cap):
            raise self._exhausted(total)

    @property
    def _dearest_reservation(self) -> Spend:
        """The room that a conversation's last call needs."""
        return reduce(operator.or_, self._recent_reservations, Spend())

    def _exhausted(self, wanted: Spend) -> BudgetSpentError:
        if wanted.tokens > self.cap.tokens:
            figures = f"{self.cap.tokens:,.0f} tokens has too little left ({self.spent.tokens:,.0f} spent)"
        else:
            figures = f"${self.cap.cost:,.6g} has too little left (${self.spent.cost:,.6g} spent)"
        return BudgetSpentError(f"the budget of {figures}")
