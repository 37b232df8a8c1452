"""`run --watch`: each message, call and finding as it happens, already masked."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from rich.console import Console

from evalmatrix.records import Conversation, CriterionResult
from evalmatrix.render.console import STYLES, print_labelled, printable
from evalmatrix.render.terminal import STATUS_STYLES, finding_text, label_style
from evalmatrix.render.transcript import transcript_lines
from evalmatrix.results.summary import case_name
from evalmatrix.text import shorten

_LONGEST_DATA = 500  # characters of a call, a result or a system prompt


@dataclass
class _Shown:
    messages: int = 0
    statuses: dict[str, str] = field(default_factory=dict)  # by criterion


class Watch:
    """Conversations go on at once, so each line starts with its case's id."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._shown: dict[str, _Shown] = {}  # by execution
        self.shows_words = True  # a human user has them on the screen already

    def advanced(self, conversation: Conversation, findings: Iterable[CriterionResult]) -> None:
        c = conversation
        if c.execution_id not in self._shown:
            heading = f"{c.case_id[:8]} {' '.join(case_name(c.agent, c.persona, c.scenario).split())}"
            self._console.print(printable(heading), style="bold underline", soft_wrap=True)
        shown = self._shown.setdefault(c.execution_id, _Shown())
        for _, label, text in transcript_lines(c.messages[shown.messages :]):
            if label not in ("user", "agent"):
                self._print(c, label, shorten(text, _LONGEST_DATA), label_style(label))
            elif self.shows_words:
                self._print(c, label, text, label_style(label))
        shown.messages = len(c.messages)
        for result in findings:
            if result.status != shown.statuses.get(result.criterion_id, "unknown"):
                shown.statuses[result.criterion_id] = result.status
                self._print(c, result.status, finding_text(result), STATUS_STYLES[result.status])

    def ended(self, conversation: Conversation) -> None:
        """Prints all of a conversation that was played in another process, or in an earlier run."""
        c = conversation
        if c.case_id:  # or else it only carries model calls
            self.advanced(c, c.criteria)
            del self._shown[c.execution_id]
            label = "dropped" if c.discarded else c.verdict.upper()
            self._print(c, label, c.discarded or c.reason, STYLES[c.verdict])

    def _print(self, conversation: Conversation, label: str, text: str, style: str) -> None:
        print_labelled(self._console, f"{conversation.case_id[:8]} {label:7}", text, style)
