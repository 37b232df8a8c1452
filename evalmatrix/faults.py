"""A failure that ends one conversation."""

from collections.abc import Sequence

from evalmatrix.messages import Message
from evalmatrix.records import Fault

OVERLOADED = "the agent was overloaded"


class RoleFault(Exception):
    def __init__(
        self,
        fault: Fault,
        reason: str,
        *,
        timed_out: bool = False,
        rerun: bool = False,
        wait: float = 0,
        partial: Sequence[Message] = (),
    ) -> None:
        super().__init__(reason)
        self.fault, self.timed_out = fault, timed_out
        # Our own load or our own user spoilt this execution, so the case may start afresh after `wait` seconds.
        self.rerun, self.wait = rerun, wait
        self.partial = partial  # what the agent did on the turn before it failed
