"""An endpoint that fails for everyone: how often to try it meanwhile, and when to stop the run."""

import asyncio
import logging

from evalmatrix.llm.errors import FatalError

log = logging.getLogger(__name__)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0  # seconds between probes


class Outage:
    """One spell without answers. The endpoint's limiter ends it at the first answer."""

    def __init__(self, what: str, cause: str, since: float, timeout: float) -> None:
        self._what, self._since, self._timeout = what, since, timeout
        self._loop = asyncio.get_running_loop()
        self.pause = _FIRST_PAUSE / 2
        self.over = asyncio.Event()
        log.warning("Waiting up to %g s for %s, which fails for every conversation: %s", timeout, what, cause)

    def probe_failed(self, cause: str, retry_after: float | None) -> float:
        """The seconds until the next probe. Raises FatalError once the endpoint has been given its `timeout`."""
        left = self._since + self._timeout - self._loop.time()
        if left <= 0 or (retry_after or 0) > self._timeout:
            raise FatalError(f"{self._what} gave no answer within its `timeout` of {self._timeout:g} s: {cause}")
        self.pause = min(self.pause * 2, _LONGEST_PAUSE)
        return min(max(self.pause, retry_after or 0), left)

    def end(self) -> None:
        log.warning("After %.0f s, %s answers again. The run goes on.", self._loop.time() - self._since, self._what)
        self.over.set()
