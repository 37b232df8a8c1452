"""A failure that ends one conversation."""

from collections.abc import Sequence

from evalmatrix.messages import Message
from evalmatrix.records import Fault

# Ends the reason of a pass whose earlier execution failed in a turn that may have hidden something.
REPLAYED = "played again after a failed turn that was not seen whole"
# Starts the reason of a case in which a content filter or a full context stopped the user.
REFUSED = "the user model failed on the transcript"


class RoleFault(Exception):
    def __init__(
        self,
        fault: Fault,
        reason: str,
        *,
        timed_out: bool = False,
        rerun: bool = False,
        partial: Sequence[Message] = (),
    ) -> None:
        super().__init__(reason)
        self.fault, self.timed_out = fault, timed_out
        self.rerun = rerun  # our own user, or a restart, spoilt this execution, so the case may start afresh
        self.partial = partial  # what the agent did on the turn before it failed
