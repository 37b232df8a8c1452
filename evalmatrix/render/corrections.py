"""What reviewers have put right in a run, in the words of every output: blind labels, and overrides."""

from typing import TYPE_CHECKING, Any

from evalmatrix.records import Conversation, CriterionResult
from evalmatrix.results.correction import corrected_pass_rate
from evalmatrix.spec.criterion import GOAL
from evalmatrix.text import counted

if TYPE_CHECKING:
    from evalmatrix.results.snapshot import Snapshot


def corrections(results: "Snapshot") -> list[str]:
    """The sentences that stand beside a run's headline. There are none until somebody has reviewed it."""
    corrected = corrected_pass_rate(results)
    lines = [correction_sentence(corrected)] if corrected else []
    overridden = results.outcomes[results.outcomes["overridden_from"].notna()]
    if len(overridden):
        changed = int((overridden["overridden_from"] != overridden["verdict"]).sum())
        cases = counted(len(overridden), "case")
        lines.append(f"A reviewer overrode findings in {cases}, which changed {counted(changed, 'verdict')}.")
    return lines


def correction_sentence(found: dict[str, Any]) -> str:
    from evalmatrix.results.formatting import interval_text, percent  # pandas

    text = (
        f"Pass rate, corrected for the judge's errors: {interval_text(found['estimate'], found['low'], found['high'])}."
        f" Of {found['labelled']:,} labelled, {found['false_passes']:,} passed wrongly and"
        f" {found['false_failures']:,} failed wrongly."
    )
    if found["open"]:
        span = f"{percent(found['worst'])} to {percent(found['best'])}"
        text += f" The labels leave {found['open']:,} without a verdict, and such cases could make it {span}."
    return text


def override_lines(conversation: Conversation) -> list[str]:
    """A line for each finding that was overridden, the goal included."""
    c = conversation
    goal = CriterionResult(GOAL, GOAL, "", "judge", "met" if c.goal_achieved else "broken")
    goal.overridden_from, goal.override_note = c.goal_overridden_from, c.goal_override_note
    return [
        f"{r.criterion_id} was {r.overridden_from}, now {r.status}"
        + (f": {r.override_note}" if r.override_note else "")
        for r in (*c.criteria, goal)
        if r.overridden_from
    ]
