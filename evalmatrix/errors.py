"""Errors that are shown to the user as one message, with no traceback."""

import difflib
from collections.abc import Iterable


class EvalmatrixError(Exception):
    """Something that the user can put right. The CLI prints it and exits 2."""


class InputError(EvalmatrixError, ValueError):
    """A file, an option or an argument is wrong."""


class ShapeError(InputError):
    """A message or a record is in no known shape."""


class SpeakerError(ShapeError):
    """A message's role is not known."""


class UnreadError(InputError):
    """A key that was not read looks like tool calls or speech."""

    def __init__(self, message: str, key: str = "", lists_calls: bool = False) -> None:
        super().__init__(message)
        self.key, self.lists_calls = key, lists_calls


class StoreError(EvalmatrixError):
    """The store or its journal cannot be read or written."""


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """The sentence that follows an unknown name: the nearest valid one, or else the choices."""
    names = list(dict.fromkeys(valid))
    if nearest := difflib.get_close_matches(wrong.lower(), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not names:
        return "There are none."
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."
