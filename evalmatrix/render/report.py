"""What the four report files say about the run as a whole."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from evalmatrix.errors import InputError
from evalmatrix.records import Conversation, Run
from evalmatrix.render.cases import LEFT_OUT, broken, cause_of_case, state_of, why_stopped
from evalmatrix.render.wording import GATE_STATES, GATE_WORDS
from evalmatrix.results.comparison import ComparisonData, compare
from evalmatrix.results.gate import Gate
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.results.summary import BrokenCriterion, NoVerdict, State, Summary
from evalmatrix.results.triage import Cause, stored_causes

if TYPE_CHECKING:
    from evalmatrix.render.analysis import Analysis
    from evalmatrix.render.comparison import Comparison

_MOST_COMPARED = 3


@dataclass
class Report:
    """Without `transcripts`, its `gate`, `summary`, `stopped` and briefs quote no conversation."""

    results: Snapshot
    gate: Gate
    analysis: "Analysis"
    comparison: "Comparison | None"
    transcripts: bool
    baseline: Snapshot | None = None

    def __post_init__(self) -> None:
        self.run: Run = self.results.run
        if self.run.stopped and not self.transcripts:
            self.gate = Gate(self.gate.exit_code, self.gate.reason.replace(self.run.stopped, LEFT_OUT))
        self.state: State = GATE_STATES[self.gate.exit_code]
        self.title = GATE_WORDS[self.gate.exit_code]
        self.stopped = why_stopped(self.results, transcripts=self.transcripts)
        self.summary: Summary = self.results.summary if self.transcripts else self.results.summary.without_text()
        self._scenarios = {scenario["name"]: scenario for scenario in self.run.resolved.get("scenarios", [])}

    def group_number(self, group: BrokenCriterion | NoVerdict) -> int:
        """What stands for a broken criterion, or a cause of having no verdict, in the page's links."""
        return self._numbers[group.key if isinstance(group, BrokenCriterion) else group.cause]

    def groups_of(self, conversation: Conversation) -> list[int]:
        """The numbers of the groups that the case falls in."""
        keys: list[object] = [(r.criterion_id, r.type, r.description) for r in broken(conversation)]
        if state_of(conversation) in ("unknown", "missing"):
            keys.append(cause_of_case(conversation))
        return [self._numbers[key] for key in keys]

    @cached_property
    def _numbers(self) -> dict[object, int]:
        keys = [*(failure.key for failure in self.summary.failures), *(g.cause for g in self.summary.no_verdict)]
        return {key: number for number, key in enumerate(keys)}

    @cached_property
    def causes(self) -> tuple[list[Cause], str | None]:
        """Those of the latest `triage`, and its model. Their words can repeat what was said."""
        return stored_causes(self.results) if self.transcripts else ([], None)

    def cause_number(self, cause: Cause) -> int:
        """Its number in the page's links, which follows those of the groups."""
        return len(self._numbers) + self.causes[0].index(cause)

    @cached_property
    def between_agents(self) -> list[ComparisonData]:
        """The next few agents, each against the experiment's first."""
        written = [name for name in self.run.resolved.get("agents") or [] if name in self.summary.agents]
        names = list(dict.fromkeys([*written, *self.summary.agents]))
        comparisons = []
        for name in names[1 : 1 + _MOST_COMPARED]:
            with suppress(InputError):  # the two have no cell in common
                comparisons.append(compare(self.results, self.results, (names[0], name)))
        return comparisons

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
