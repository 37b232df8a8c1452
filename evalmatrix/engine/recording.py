"""LoggedConversation how a run ended, whatever ends it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from evalmatrix.errors import EvalmatrixError
from evalmatrix.records import Run, now
from evalmatrix.secrets import scrub
from evalmatrix.store.journal import Journal


@contextmanager
def ending_recorded(run: Run, journal: Journal) -> Iterator[None]:
    try:
        yield
    except asyncio.CancelledError:
        run.stopped = "interrupted"
        raise
    except EvalmatrixError as error:
        run.stopped = scrub(str(error))
        raise
    finally:
        run.finished_at = now()
        journal.write(run)
