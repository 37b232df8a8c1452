"""Whether a stream in a service's own form came to its end. A connection that closes cleanly does not show that."""

import re
from collections.abc import Iterator

from evalmatrix.agents.http_body import Event
from evalmatrix.agents.http_unread import kinds_of
from evalmatrix.messages.values import filled, plain_key

# All of these are matched against plain names. Not `session` or `agent`, whose start often has no end in the turn.
_WHOLE = r"(run|workflow|message|stream|response|turn|chat|generation|)"
_OPENS = re.compile(rf"{_WHOLE}(?:start|started|begin)")
_CLOSES = re.compile(
    rf"{_WHOLE}(?:end|ended|stop|done|finish|finished|completed?|closed?|succeeded)|endofstream|endturn|eos"
)
# These end a stream only if nothing follows them.
_SAYS_LAST = re.compile(r"(?:is)?(?:final.*|done|finished|completed?|last|end)|(?:finish|stop|done)reason|stop")
_TRAILER = re.compile(r"usage|sources?|citations?|suggestions|meta(?:data)?|result|.*(?:end|done|finished|completed?)")
_OF_A_STEP = re.compile(r"tool|function|step|node|task|think|reasoning")
_KEEP_ALIVE = re.compile(r"ping|heartbeat|keepalive")
_STOPS_MID_SENTENCE = re.compile(r"[\w,]\s*\Z")


class StreamEnd:
    """A stream owes the end of what it opened, and the end that it sent in an earlier turn."""

    def __init__(self, earlier: "StreamEnd | None" = None) -> None:
        self._owed: list[str] = earlier._habit() if earlier else []
        self._closings: list[str] = []
        self._open: list[str] = []  # what has begun, such as `run` and `message`, from the outermost
        self._ends_on_closing = self._may_be_over = self._says_more = False

    def see(self, event: Event) -> None:
        kinds = [plain_key(kind[:60]) for kind in kinds_of(event)]
        if any(map(_KEEP_ALIVE.fullmatch, kinds)):
            return
        self._says_more = event.get("done") is False or (self._says_more and event.get("done") is not True)
        if any(map(_OF_A_STEP.search, kinds)):  # its start and its end are not the turn's
            self._ends_on_closing = self._may_be_over = False
            return
        before = len(self._closings)
        for name in (*kinds, *(plain_key(key) for key, value in event.items() if isinstance(value, dict))):
            if opened := _OPENS.fullmatch(name):
                self._open += [] if opened[1] in self._open else [opened[1]]
            elif closed := _CLOSES.fullmatch(name):
                del self._open[self._open.index(closed[1]) if closed[1] in self._open else 0 :]
                self._closings.append(name)
        flags = list(filter(_SAYS_LAST.fullmatch, (*kinds, *_flags(event))))
        is_closing = len(self._closings) > before
        self._closings += flags
        self._ends_on_closing = is_closing or bool(flags)
        self._may_be_over = bool(flags) or (not is_closing and any(map(_TRAILER.fullmatch, kinds)))

    def see_protocol(self, *, is_open: bool) -> None:
        """An event of a known protocol, which tells its own end."""
        self._ends_on_closing, self._may_be_over = False, not is_open

    def see_done(self) -> None:
        self._closings.append("[DONE]")
        self._ends_on_closing, self._open, self._says_more = True, [], False

    def is_early(self, words: str) -> bool:
        # Another closing event may stand for the usual one, as after a handoff.
        lacks_habit = bool(self._owed) and self._owed[-1] not in self._closings and {*self._closings} <= {*self._owed}
        # Many services send a bare `start` and never an end, so there the words must show it too.
        is_open = any(self._open) or bool(self._open and _STOPS_MID_SENTENCE.search(words[-100:]))
        return self._says_more or lacks_habit or (is_open and not self._may_be_over)

    def _habit(self) -> list[str]:
        return self._closings if self._ends_on_closing else self._owed


def opens(kind: str) -> bool:
    return _OPENS.fullmatch(plain_key(kind[:60])) is not None


def closes(kind: str) -> bool:
    return _CLOSES.fullmatch(plain_key(kind[:60])) is not None


def _flags(event: Event) -> Iterator[str]:
    """Such as `"done": true`, `"status": "completed"` and a finish reason."""
    for key, value in filled(event).items():
        if value is True or key.endswith("reason"):
            yield key
        elif key in ("status", "state") and isinstance(value, str):
            yield plain_key(value[:40])
