"""What every report says about the run as a whole."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from evalmatrix.render.cases import LEFT_OUT, State
from evalmatrix.render.failures import Failures
from evalmatrix.results.gate import FAILED, PASSED, UNDECIDED, Gate, tally
from evalmatrix.results.results import Results

if TYPE_CHECKING:
    from evalmatrix.results.analyze import Analysis

GATES: dict[int, tuple[State, str]] = {
    PASSED: ("pass", "Passed"),
    FAILED: ("fail", "Failed"),
    UNDECIDED: ("unknown", "Undecided"),
}


@dataclass(frozen=True)
class Counts:
    cases: int
    passed: int
    failed: int
    unknown: int
    missing: int

    @property
    def decided(self) -> int:
        return self.passed + self.failed

    @property
    def undecided(self) -> int:
        return self.unknown + self.missing


class Digest:
    def __init__(
        self, results: Results, transcripts: bool, baseline: Results | None = None, gate: Gate | None = None
    ) -> None:
        self.results, self.run, self.transcripts = results, results.run, transcripts
        self.comparison = baseline.compare(results) if baseline else None
        gate = gate or results.gate(baseline=baseline)
        if self.run.stopped and not transcripts:
            gate = Gate(gate.exit_code, gate.reason.replace(self.run.stopped, LEFT_OUT))
        self.gate = gate
        self.state, self.title = GATES[gate.exit_code]
        table = tally(results, ["agent", "scenario"])
        rows: dict[Any, Any] = table.to_dict("index")
        self.counts: dict[tuple[str, str], Counts] = {key: Counts(**row) for key, row in rows.items()}
        self.total = Counts(**{str(name): int(count) for name, count in table.sum().items()})
        self.several_agents = len({agent for agent, _ in self.counts}) > 1
        self.failures = Failures()  # filled as the cases are read
        self._scenarios = {scenario["name"]: scenario for scenario in self.run.resolved.get("scenarios", [])}

    @cached_property
    def analysis(self) -> "Analysis":
        return self.results.analyze()

    @property
    def stopped(self) -> str | None:
        """Why the run is short of cases. The cause can be an error that quotes a conversation."""
        if self.run.stopped:
            return f"The run stopped early: {self.run.stopped}" if self.transcripts else "The run stopped early."
        return "The run has not finished." if self.total.missing and not self.run.finished_at else None

    def model(self, role: str) -> str | None:
        """The name of the model that was the `judge` or the `user`."""
        model = self.run.resolved.get(role) or self.run.resolved.get("model")
        return model.get("name") if isinstance(model, dict) else model

    def setting(self, scenario: str, name: str) -> Any:
        """A scenario's own setting, or else the experiment's."""
        own = self._scenarios.get(scenario, {}).get(name)
        return self.run.resolved.get(name) if own is None else own

    def criteria(self, scenario: str) -> list[str]:
        own = self._scenarios.get(scenario, {}).get("criteria", [])
        return [criterion["description"] for criterion in [*own, *self.run.resolved.get("criteria", [])]]

    def brief(self, scenario: str, variation: int = 0) -> str:
        """What the simulated user was told. It goes with the transcripts, since a user repeats it."""
        if not self.transcripts:
            return LEFT_OUT
        wordings = self.run.details.briefs.get(scenario, [])
        told = wordings[variation] if variation < len(wordings) else self._scenarios.get(scenario, {})
        return "\n\n".join(text for text in (told.get("goal"), told.get("context")) if text)
