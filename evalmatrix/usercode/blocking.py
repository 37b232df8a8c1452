"""Notices async code that blocks the event loop, so that other conversations are not charged for its time."""

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, ref

from evalmatrix.usercode.host import LIBRARY_FOLDERS

log = logging.getLogger(__name__)
_INTERVAL = 0.02  # seconds between looks at the loop
_WORTH_NAMING = 0.5  # seconds spent on one line
_OUR_FOLDER = str(Path(__file__).parents[1])
_watches: "WeakKeyDictionary[asyncio.AbstractEventLoop, Watch]" = WeakKeyDictionary()


class Watch:
    """Looks at one loop from another thread. A task that is running at two looks in a row is holding the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.blocked = 0.0  # seconds in all
        self.calls: dict[asyncio.Future[Any], float] = {}  # users' calls under way, with each one's share of that
        self._loop, self._loop_thread = ref(loop), threading.get_ident()
        self._by_line: Counter[tuple[str, int]] = Counter()  # milliseconds
        self._named: set[str] = set()
        self._looking = False

    def start(self) -> None:
        """Call it on the loop, whenever users' code is about to run there."""
        if not self._looking:
            self._looking, self._loop_thread = True, threading.get_ident()
            threading.Thread(target=self._look, name="evalmatrix-watch", daemon=True).start()

    def _look(self) -> None:
        before, since, looked = None, time.monotonic(), time.monotonic()
        while (loop := self._loop()) and loop.is_running():
            task, now = asyncio.current_task(loop), time.monotonic()
            if task is not None and task is before:
                self._charge(task, now - since)
                since = now
            else:
                before, since = task, looked
            looked = now
            time.sleep(_INTERVAL)
        self._looking = False
        self._by_line.clear()
        self._named.clear()

    def _charge(self, task: "asyncio.Task[Any]", seconds: float) -> None:
        calls = list(self.calls)
        if task in calls:
            calls = [task]
        elif not calls or _is_ours(task):
            return
        for call in calls:  # nothing tells whose task a framework has started, so they share it
            with suppress(KeyError):  # it has just ended
                self.calls[call] += seconds / len(calls)
        self.blocked += seconds
        self._name_the_line(seconds)

    def _name_the_line(self, seconds: float) -> None:
        frame = sys._current_frames().get(self._loop_thread)
        stack = [(each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame)] if frame else []
        if not stack or any(file.startswith("<frozen importlib") for file, _ in stack):
            return  # an import is slow only once
        libraries = (_OUR_FOLDER, *map(str, LIBRARY_FOLDERS))
        file, line = next((place for place in stack if not place[0].startswith(libraries)), stack[0])
        self._by_line[stack[0]] += round(seconds * 1000)
        where = f"{Path(file).name}, line {line}"
        if self._by_line[stack[0]] >= _WORTH_NAMING * 1000 and where not in self._named:
            self._named.add(where)
            log.warning(
                "Async code blocks the event loop at %s, so every conversation waits for it. "
                "Await the slow call, or use a plain `def`, which gets a thread.",
                where,
            )


def watch() -> Watch:
    """That of the running loop."""
    loop = asyncio.get_running_loop()
    return _watches.get(loop) or _watches.setdefault(loop, Watch(loop))


def _is_ours(task: "asyncio.Task[Any]") -> bool:
    code = getattr(task.get_coro(), "cr_code", None)
    return code is not None and code.co_filename.startswith(_OUR_FOLDER)
