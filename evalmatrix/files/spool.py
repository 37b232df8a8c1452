"""Values that wait on disk, so that a large log needs little memory."""

import pickle
import weakref
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import Any

_IN_MEMORY = 16_000_000  # bytes


class Spool:
    """Its file has no name, and goes when the spool does."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, self._file.close)

    def add(self, value: Any) -> int:
        """Returns the place from which to `take` it."""
        place = self._size
        if self._file.tell() != place:  # a seek would flush the buffer
            self._file.seek(place)
        self._size += self._file.write(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        return place

    def take(self, place: int) -> Any:
        self._file.seek(place)
        return pickle.load(self._file)

    def items(self) -> Iterator[tuple[int, Any]]:
        place = 0
        while place < self._size:
            value, end = self.take(place), self._file.tell()
            yield place, value
            place = end
