"""Errors that are shown to the user as one message, with no traceback."""

import difflib
from collections.abc import Iterable


class EvalmatrixError(Exception):
    """Something that the user can put right. The CLI prints it and exits 2."""


class InputError(EvalmatrixError, ValueError):
    """A file, an option or an argument is wrong."""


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
