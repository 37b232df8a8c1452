"""Shows a run as it goes: a bar on a terminal, and otherwise each case that did not pass and a count now and then."""

import sys
import threading
from collections import Counter
from collections.abc import Iterable
from typing import Self

from evalmatrix.records import Conversation, CriterionResult, Run
from evalmatrix.render.console import new_console, printable
from evalmatrix.render.watch import Watch
from evalmatrix.render.wording import cost_text
from evalmatrix.results.summary import Usage, case_name
from evalmatrix.spec.model import HUMAN
from evalmatrix.text import shorten

_SECONDS_BETWEEN_COUNTS = 15


class RunProgress:
    def __init__(self, *, watch: bool = False) -> None:
        """With `watch` it prints every message and finding too."""
        self.run: Run | None = None
        self._total, self._usage = 0, Usage()
        self._verdicts: Counter[str] = Counter()
        self._console = new_console(stderr=True)
        self._watch = Watch(self._console) if watch else None
        self._has_human = False
        self._ended = threading.Event()
        self._bar = None
        if sys.stderr.isatty():
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

            columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
            self._bar = Progress(*columns, console=self._console, transient=True)
            self._task = self._bar.add_task("")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        if self._bar:
            self._bar.stop()
        elif self._verdicts:
            self._print_count()

    def started(self, run: Run) -> None:
        self.run, user = run, run.resolved.get("user")
        self._has_human = isinstance(user, dict) and user.get("name") == HUMAN
        if self._has_human:  # whose typing nothing may write over
            self._bar = None
            if self._watch:
                self._watch.shows_words = False
        elif self._bar:
            self._bar.start()
        else:
            threading.Thread(target=self._keep_counting, name="evalmatrix-progress", daemon=True).start()

    def planned(self, count: int) -> None:
        self._total += count
        if self._bar:
            self._bar.update(self._task, total=self._total)

    def advanced(self, conversation: Conversation, findings: Iterable[CriterionResult]) -> None:
        if self._watch:
            self._watch.advanced(conversation, findings)

    def recorded(self, conversation: Conversation) -> None:
        c = conversation
        self._usage += Usage.of(c.calls)
        if self._watch:
            self._watch.ended(c)
        if c.discarded:
            return
        self._verdicts[c.verdict] += 1
        if self._bar:
            self._bar.update(self._task, advance=1, description=self._counts())
        elif not self._watch and (c.verdict != "pass" or self._has_human):
            # The summary gives a cause of unknowns once, however many cases share it.
            why = f": {shorten(c.reason, 120)}" if c.verdict == "fail" else f": fault {c.fault}" if c.fault else ""
            self._print(f"{c.verdict} {c.case_id[:8]} {case_name(c.agent, c.persona, c.scenario)}{why}")

    def _keep_counting(self) -> None:
        while not self._ended.wait(_SECONDS_BETWEEN_COUNTS):
            self._print_count()

    def _print_count(self) -> None:
        self._print(self._counts())

    def _counts(self) -> str:
        counts = ", ".join(f"{self._verdicts[verdict]} {verdict}" for verdict in ("pass", "fail", "unknown"))
        return counts + (f"  cost: {cost_text(self._usage)}" if self._usage.cost or self._usage.unpriced else "")

    def _print(self, text: str) -> None:
        # One write, since two threads print.
        sys.stderr.write(printable(f"[{self._verdicts.total()}/{self._total}] {' '.join(text.splitlines())}") + "\n")
