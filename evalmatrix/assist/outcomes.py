"""What `generate` and `harden` return."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from evalmatrix.records import Call
from evalmatrix.spec.persona import Persona
from evalmatrix.spec.scenario import Scenario

if TYPE_CHECKING:  # these need pandas
    from evalmatrix.assist.recheck import Recheck
    from evalmatrix.assist.weaknesses import Weakness

MOST_ADVISED = 10  # weaknesses, the worst first


@dataclass
class Generated:
    asked: int
    scenarios: list[Scenario] = field(default_factory=list)
    personas: list[Persona] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # why each other answer or criterion was of no use
    calls: list[Call] = field(default_factory=list, repr=False)
    stopped: str | None = None
    path: Path | None = None

    @property
    def shortfall(self) -> str | None:
        """None if all that was asked for is here."""
        if (count := len(self.scenarios) + len(self.personas)) == self.asked:
            return None
        no_control = bool(self.scenarios) and not any(scenario.control for scenario in self.scenarios)
        stopped = f": {self.stopped}" if self.stopped else ""
        return f"got {count} of the {self.asked} asked for{', and no control' * no_control}{stopped}"


@dataclass
class Hardening:
    run_id: str
    cases: int
    failed: int
    no_verdict: int  # these are not read: unknown is not a failure
    weaknesses: list["Weakness"]
    recheck: "Recheck | None"
    model: str | None = None  # None if no model was asked
    stopped: str | None = None
    calls: list[Call] = field(default_factory=list, repr=False)

    @property
    def shortfall(self) -> str | None:
        """None if the model, when there is one, had advice for each weakness that it was asked about."""
        asked = self.weaknesses[:MOST_ADVISED] if self.model else []
        if not (lacking := [weakness.criterion_id for weakness in asked if not weakness.recommendations]):
            return None
        return f"no usable recommendation for {', '.join(lacking)}" + (f": {self.stopped}" if self.stopped else "")
