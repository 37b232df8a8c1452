"""What `run` and `load` return.

Statistics and plots are imported on first use, so that a plain run loads neither scipy nor matplotlib.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from evalmatrix.errors import InputError
from evalmatrix.records import Conversation
from evalmatrix.render.notebook import block, displayed, tag
from evalmatrix.results.gate import MARGIN, Gate, all_of, decide, failures_first, rerun_gate
from evalmatrix.results.snapshot import Snapshot
from evalmatrix.store.reader import exists, past_replays

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from evalmatrix.render.analysis import Analysis
    from evalmatrix.render.comparison import Comparison
    from evalmatrix.render.exploration import Exploration


class Results(Snapshot):
    """A run's DataFrames, with its statistics, its gate and its plots."""

    # A command's gate, summary and reports all ask for the same comparison.
    _last_comparison: "tuple[object, Comparison] | None" = None

    def analyze(self, by: str | Sequence[str] | None = None) -> "Analysis":
        """Rates with intervals, trait effects and gaps in coverage. `by` names columns or traits to group by."""
        from evalmatrix.render.analysis import Analysis

        return Analysis.of(self, by)

    @cached_property
    def exploration(self) -> "Exploration":
        """What a run of `explore` found."""
        from evalmatrix.render.exploration import Exploration

        return Exploration(self)

    def compare(
        self,
        other: "Results | str | Path | None" = None,
        *,
        agents: tuple[str, str] | None = None,
        margin: float = MARGIN,
    ) -> "Comparison":
        """How `other` differs from these results, or the second of `agents` from the first."""
        from evalmatrix.render.comparison import Comparison
        from evalmatrix.results.comparison import compare

        asked = self if other is None else self._other(other), agents, margin
        refuse_searches(self, asked[0])
        if self._last_comparison is None or self._last_comparison[0] != asked:
            self._last_comparison = asked, Comparison(**vars(compare(self, *asked)))
        return self._last_comparison[1]

    def gate(
        self,
        min_pass_rate: float | None = None,
        baseline: "Results | str | Path | None" = None,
        *,
        margin: float = MARGIN,
        allow_inconclusive: bool = False,
    ) -> Gate:
        """The exit code that this run deserves, and the reason."""
        if self.run.kind == "explore" and min_pass_rate is None and baseline is None:
            return self.exploration.gate
        refuse_searches(self)
        base = None if baseline is None else self._other(baseline)
        if base is None:
            gate = decide(self, min_pass_rate)
        else:
            from evalmatrix.results.comparison import gate_against

            comparison = base.compare(self, margin=margin)
            gate = gate_against(comparison, self, min_pass_rate, allow_inconclusive)
        undone = rerun_gate(self, min_pass_rate, must_pass=base is None)
        return failures_first(all_of([gate, undone]) if undone else gate, self.summary.total)

    def plot_matrix(self, agent: str | None = None) -> "Figure":
        """The pass rate of each persona in each scenario."""
        from evalmatrix.render import plots

        return plots.plot_heatmap(self, "scenario", "persona", agent)

    def plot_map(self, x: str, y: str, agent: str | None = None) -> "Figure":
        """The pass rate across two traits."""
        from evalmatrix.render import plots

        return plots.plot_heatmap(self, x, y, agent)

    def plot_trait(self, trait: str, by: str = "agent") -> "Figure":
        """The pass rate along a trait, with its 95% band, as one curve for each value of `by`."""
        from evalmatrix.render import plots

        return plots.plot_trait(self, trait, by)

    def plot_weakness(self, number: int = 0) -> "Figure":
        """A map of one of the regions that `explore` confirmed, by default the worst."""
        from evalmatrix.render import plots

        return plots.plot_weakness(self.exploration, number)

    def plot_violations(self) -> "Figure":
        """How many violations of each criterion came on each turn."""
        from evalmatrix.render import plots

        return plots.plot_violations(self)

    def plot_comparison(
        self, other: "Results | str | Path | None" = None, *, agents: tuple[str, str] | None = None
    ) -> "Figure":
        return self.compare(other, agents=agents).plot()

    def records(self, case_ids: Iterable[str] | None = None) -> Iterator[Conversation]:
        """Whole conversations, which a notebook shows as tables."""
        return map(displayed, super().records(case_ids))

    def __repr__(self) -> str:
        total = self.summary.total
        counts = f"{total.passed:,} pass, {total.failed:,} fail, {total.unknown:,} unknown, {total.missing:,} missing"
        return f"<Results of {', '.join(self.runs['run_id'])}: {counts}>"

    def _repr_html_(self) -> str:
        if len(self.runs) != 1 or self.coverage.empty:
            return block([tag("p", repr(self))])
        from evalmatrix.render.analysis import rates_html

        return rates_html(self)

    def _other(self, other: "Results | str | Path") -> "Results":
        return other if isinstance(other, Results) else load_baseline(other, self.store)


def refuse_searches(*results: Snapshot) -> None:
    for run in (each.run for each in results if each.run.kind == "explore"):
        raise InputError(
            f"run {run.run_id} is a search, which plays most where the agent fails: "
            "it has no pass rate to gate on or compare. Use a run of `evalmatrix run`."
        )


def load_baseline(spec: str | Path, store: Path) -> Results:
    """The latest run of another store file, or the run of `store` that an id, a prefix or `latest` names."""
    path = Path(spec).expanduser()
    if isinstance(spec, Path) or path.suffix or len(path.parts) > 1 or (not path.is_dir() and exists(path)):
        if not exists(path):
            raise InputError(f"there is no store at {path} to compare with")
        return Results(path, past_replays(path, "latest", "explore"))
    return Results(store, past_replays(store, spec, "explore"))
