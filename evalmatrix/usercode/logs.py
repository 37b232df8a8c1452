"""Masks and redacts evalmatrix's log records as they are made, whichever handlers the host program has."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from evalmatrix.secrets import clean


@dataclass(frozen=True)
class _CleanRecords:
    """A record factory. A filter would not do: it applies to one logger, and not to those below it."""

    make: Callable[..., logging.LogRecord]

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = self.make(*args, **kwargs)
        if (record.name or "").partition(".")[0] == "evalmatrix":
            record.msg, record.args = clean(record.getMessage()), ()
            if record.exc_info:
                record.exc_text, record.exc_info = clean(logging.Formatter().formatException(record.exc_info)), None
        return record


def start_cleaning_logs() -> None:
    logging.setLogRecordFactory(_CleanRecords(logging.getLogRecordFactory()))


def stop_cleaning_logs() -> None:
    if isinstance(factory := logging.getLogRecordFactory(), _CleanRecords):
        logging.setLogRecordFactory(factory.make)
