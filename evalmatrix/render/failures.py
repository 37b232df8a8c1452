"""A run's failures grouped by criterion, and its cases with no verdict grouped by cause."""

from collections import Counter
from dataclasses import dataclass, field

from evalmatrix.records import Conversation, CriterionResult
from evalmatrix.render.cases import cause_of, requirements, state_of

AXES = ("agent", "scenario", "persona")


@dataclass
class Breach:
    """One criterion, wherever it is used."""

    number: int
    example: CriterionResult
    example_case: str = ""
    statuses: Counter[str] = field(default_factory=Counter)
    turns: Counter[int] = field(default_factory=Counter)
    decided_at: Counter[tuple[str, str]] = field(default_factory=Counter)
    broken_at: Counter[tuple[str, str]] = field(default_factory=Counter)

    @property
    def broken(self) -> int:
        return self.statuses["broken"]

    @property
    def decided(self) -> int:
        return self.broken + self.statuses["met"]

    @property
    def unknown(self) -> int:
        return self.statuses["unknown"]

    def places(self, axis: str) -> list[tuple[str, int, int]]:
        """Each agent, scenario or persona that broke it, with its broken and decided counts, worst first."""
        found = [(at[1], count, self.decided_at[at]) for at, count in self.broken_at.items() if at[0] == axis]
        return sorted(found, key=lambda place: (-place[1] / place[2], -place[1]))

    def add(self, conversation: Conversation, result: CriterionResult) -> None:
        self.statuses[result.status] += 1
        if result.status == "unknown":
            return
        places = [(axis, getattr(conversation, axis)) for axis in AXES]
        self.decided_at.update(places)
        if result.status == "broken":
            self.broken_at.update(places)
            if result.turn is not None:
                self.turns[result.turn] += 1
            if not self.example_case or (result.evidence and not self.example.evidence):
                self.example, self.example_case = result, conversation.case_id


@dataclass
class Gap:
    """The cases that have no verdict for one cause."""

    number: int
    cause: str
    example_case: str
    example_reason: str
    cases: int = 0


class Failures:
    def __init__(self) -> None:
        self._breaches: dict[tuple[str, str, str], Breach] = {}
        self._gaps: dict[str, Gap] = {}

    @property
    def breaches(self) -> list[Breach]:
        """The criteria that were broken, worst first."""
        found = [breach for breach in self._breaches.values() if breach.broken]
        return sorted(found, key=lambda breach: (-breach.broken, breach.decided, breach.example.criterion_id))

    @property
    def gaps(self) -> list[Gap]:
        return sorted(self._gaps.values(), key=lambda gap: -gap.cases)

    def add(self, conversation: Conversation) -> list[int]:
        """Counts the case, and returns the numbers of the groups that it falls in."""
        groups = []
        for result in requirements(conversation):
            # Two scenarios can use one id for different rules.
            key = (result.criterion_id, result.type, result.description)
            if key not in self._breaches:
                self._breaches[key] = Breach(self._next_number(), result)
            self._breaches[key].add(conversation, result)
            if result.status == "broken":
                groups.append(self._breaches[key].number)
        if state_of(conversation) in ("unknown", "missing"):
            cause = cause_of(conversation)
            if cause not in self._gaps:
                self._gaps[cause] = Gap(self._next_number(), cause, conversation.case_id, conversation.reason)
            self._gaps[cause].cases += 1
            groups.append(self._gaps[cause].number)
        return groups

    def _next_number(self) -> int:
        return len(self._breaches) + len(self._gaps)
