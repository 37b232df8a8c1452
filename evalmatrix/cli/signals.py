"""Makes a CI job's stop, and a closed terminal, act as a first Ctrl-C does."""

import os
import signal
from types import FrameType


def stop_gracefully_on_signals() -> None:
    stopping = False

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal stopping
        if number == getattr(signal, "SIGHUP", None):
            _leave_closed_terminal()
        # Only a person's second Ctrl-C gives up: `timeout`, shells and CI runners all send more than one signal.
        if not stopping or number == signal.SIGINT:
            stopping = True
            raise KeyboardInterrupt

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:  # as under `nohup`
            signal.signal(number, stop)


def _leave_closed_terminal() -> None:
    """Printing to it would fail, before the reports are written."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
