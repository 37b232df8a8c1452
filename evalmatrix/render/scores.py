"""Scores in sentences and tables, for an analysis and a comparison."""

from collections.abc import Sequence

from evalmatrix.render.sections import MOST_ROWS, Section, cell_text
from evalmatrix.results.scores import ScoreAnalysis, ScoreChange, ScoreEffect, ScoreMean
from evalmatrix.text import counted


def score_lines(scores: ScoreAnalysis) -> list[str]:
    lines = [
        f"{mean.score}: {_figure(mean)} over {counted(mean.given, 'conversation')}"
        + f"; {mean.null:,} more could not be scored" * bool(mean.null)
        for mean in scores.means
    ]
    several = len({effect.agent for effect in scores.effects}) > 1
    lines += [f"Agent {e.agent}: " * several + _effect(e) for e in scores.effects if e.significant]
    if scores.effects and not any(effect.significant for effect in scores.effects):
        lines.append("No trait is shown to move a score.")
    return lines


def score_section(scores: ScoreAnalysis) -> Section:
    groups = scores.groups if len(scores.groups) > len(scores.means) else []
    rows = [
        {"score name": mean.score}
        | {name: cell_text(level) for name, level in mean.group.items()}
        | {"mean score": _figure(mean), "scored": f"{mean.given:,}", "not scored": cell_text(mean.null or None)}
        for mean in groups[:MOST_ROWS]
    ]
    return Section("Scores", score_lines(scores), rows, len(groups) - len(rows))


def score_changes(changes: Sequence[ScoreChange]) -> Section:
    return Section("Scores", [f"{change.score}: {_change(change)}" for change in changes])


def _change(change: ScoreChange) -> str:
    if change.redefined:
        return "the two runs define it differently, so it is not compared"
    if change.base is None or change.new is None:
        return "no cell has it on both sides"
    return (
        f"{_number(change.base)}, then {_number(change.new)}: {_figure(change, '+')} "
        f"over {counted(change.paired_cells, 'paired cell')}" + f"; {change.null:,} not scored" * bool(change.null)
    )


def _effect(effect: ScoreEffect) -> str:
    start, end = (f"{level:g}" if isinstance(level, float) else level for level in (effect.from_level, effect.to_level))
    return f"As {effect.trait} goes from {start} to {end}, {effect.score} changes by {_figure(effect, '+')}."


def _figure(figure: ScoreMean | ScoreEffect | ScoreChange, sign: str = "") -> str:
    if figure.estimate is None:
        return "unknown"
    if figure.low is None or figure.high is None:
        return _number(figure.estimate, sign)
    return f"{_number(figure.estimate, sign)} ({_number(figure.low, sign)} to {_number(figure.high, sign)})"


def _number(value: float, sign: str = "") -> str:
    return f"{value:{sign},.0f}" if abs(value) >= 100 else f"{value:{sign}.3g}"
