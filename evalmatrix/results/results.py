"""What `run` and `load` return. Statistics and plots are imported on first use, so that a plain run starts quickly."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from evalmatrix.results.gate import MARGIN, Gate, decide
from evalmatrix.results.snapshot import Snapshot

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from evalmatrix.results.analyze import Analysis
    from evalmatrix.results.compare import Comparison


class Results(Snapshot):
    """A run's DataFrames, with its statistics, its gate and its plots."""

    def analyze(self, by: str | Sequence[str] | None = None) -> "Analysis":
        """Rates with intervals, trait effects and gaps in coverage. `by` names columns or traits to group by."""
        from evalmatrix.results.analyze import analyze

        return analyze(self, by)

    def compare(
        self,
        other: "Results | str | Path | None" = None,
        *,
        agents: tuple[str, str] | None = None,
        margin: float = MARGIN,
    ) -> "Comparison":
        """How `other` differs from these results, or the second of `agents` from the first."""
        from evalmatrix.results.compare import compare

        return compare(self, self if other is None else self._other(other), agents, margin)

    def gate(
        self,
        min_pass_rate: float | None = None,
        baseline: "Results | str | Path | None" = None,
        *,
        margin: float = MARGIN,
        allow_inconclusive: bool = False,
    ) -> Gate:
        """The exit code that this run deserves, and the reason."""
        if baseline is None:
            return decide(self, min_pass_rate)
        from evalmatrix.results.baseline import gate_against

        return gate_against(self._other(baseline), self, min_pass_rate, margin, allow_inconclusive)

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

    def plot_violations(self) -> "Figure":
        """How many violations of each criterion came on each turn."""
        from evalmatrix.render import plots

        return plots.plot_violations(self)

    def plot_comparison(
        self, other: "Results | str | Path | None" = None, *, agents: tuple[str, str] | None = None
    ) -> "Figure":
        return self.compare(other, agents=agents).plot()

    def __repr__(self) -> str:
        verdicts = self.outcomes["verdict"].value_counts()
        counts = ", ".join(f"{verdicts.get(name, 0):,} {name}" for name in ("pass", "fail", "unknown"))
        missing = len(self.coverage) - len(self.outcomes)
        return f"<Results of {', '.join(self.runs['run_id'])}: {counts}, {missing:,} missing>"

    def _repr_html_(self) -> str:
        from evalmatrix.render.display import results_html

        return results_html(self)

    def _other(self, other: "Results | str | Path") -> "Results":
        from evalmatrix.results.compare import load_baseline

        return other if isinstance(other, Results) else load_baseline(other, self.store)
