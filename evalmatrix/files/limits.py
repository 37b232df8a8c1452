"""Limits on what is read, far above real use. docs/limits.md states them."""

from evalmatrix.errors import InputError

MB = 1_000_000
MAX_FILE_BYTES = 20 * MB
MAX_UNPACKED_BYTES = 100 * MB
MAX_RECORDED_BYTES = 1_000 * MB  # of labelled conversations, which are read whole
MAX_RECORD_BYTES = 200 * MB  # of one line or value in a log
MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000
MAX_CELLS = 2_000_000


def too_deep(where: object) -> InputError:
    return InputError(f"{where}: lists and mappings are nested more than {MAX_DEPTH} deep, which is the limit")
