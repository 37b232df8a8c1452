"""Shows a run as it goes: a bar on a terminal, and otherwise one plain line for each conversation."""

import sys
from collections import Counter
from typing import Self

from evalmatrix.records import Conversation, Run
from evalmatrix.render.console import new_console, printable
from evalmatrix.render.wording import cost_text
from evalmatrix.results.summary import Usage
from evalmatrix.text import shorten


class RunProgress:
    def __init__(self) -> None:
        self.run: Run | None = None
        self._total, self._usage = 0, Usage()
        self._verdicts: Counter[str] = Counter()
        self._bar = None
        if sys.stderr.isatty():
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

            columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
            self._bar = Progress(*columns, console=new_console(stderr=True), transient=True)
            self._task = self._bar.add_task("")

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()

    def started(self, run: Run) -> None:
        self.run = run

    def planned(self, count: int) -> None:
        self._total += count
        if self._bar:
            self._bar.update(self._task, total=self._total)

    def recorded(self, conversation: Conversation) -> None:
        self._usage += Usage.of(conversation.calls)
        if conversation.discarded:
            return
        self._verdicts[conversation.verdict] += 1
        if self._bar:
            counts = ", ".join(f"{self._verdicts[verdict]} {verdict}" for verdict in ("pass", "fail", "unknown"))
            self._bar.update(self._task, advance=1, description=f"{counts}  {self._spent()}")
            return
        c = conversation
        names = f"{c.persona} x {c.scenario}" + ("" if c.agent == "agent" else f" ({c.agent})")
        # The summary gives a cause of unknowns once, however many cases share it.
        why = f": {shorten(c.reason, 120)}" if c.verdict == "fail" else f": fault {c.fault}" if c.fault else ""
        line = f"[{self._verdicts.total()}/{self._total}] {c.verdict} {c.case_id[:8]} {names}{why}  {self._spent()}"
        print(printable(" ".join(line.splitlines()).rstrip()), file=sys.stderr)

    def _spent(self) -> str:
        return f"cost: {cost_text(self._usage)}" if self._usage.cost or self._usage.unpriced else ""
