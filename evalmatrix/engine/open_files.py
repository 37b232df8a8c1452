"""Keeps a run within the process's limit on open files, which is 256 on macOS."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

if sys.platform != "win32":
    import resource

_WANTED = 10_240  # the most that macOS grants
_SPARE = 64  # for the store, the journal and imports
_FOR_A_CONVERSATION = 5  # connections for the user, the agent and the judge's votes
_lock = threading.Lock()
_limits_before: list[int] = []  # one for each run under way; the first is the host program's own


@contextmanager
def more_open_files() -> Iterator[int]:
    """Raises the soft limit meanwhile, as far as is allowed, and gives the conversations that fit under it."""
    if sys.platform == "win32":  # sockets have no such limit
        yield sys.maxsize
        return
    with _lock:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        soft, hard = (sys.maxsize if limit == resource.RLIM_INFINITY else limit for limit in limits)
        _limits_before.append(soft)
        if soft < (wanted := min(hard, _WANTED)):
            with suppress(ValueError, OSError):
                _set_limit(wanted)
                soft = wanted
    try:
        yield max((soft - _open_now() - _SPARE) // _FOR_A_CONVERSATION, 1)
    finally:
        with _lock:
            before = _limits_before.pop()
            if not _limits_before and before < (soft := resource.getrlimit(resource.RLIMIT_NOFILE)[0]):
                # An agent's pooled connections outlive the run, and the results have yet to be read.
                _set_limit(min(max(before, _open_now() + _SPARE), soft))


def _set_limit(soft: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def _open_now() -> int:
    try:
        return len(os.listdir("/dev/fd"))
    except OSError:
        return 0
