"""Where each value was written, so that a mistake can be shown at its file and line."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Key = str | int


class Location(NamedTuple):
    file: Path | str
    line: int | None = None
    typed: str | None = None  # the text of a number, boolean or null, as it was typed
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.line}" if self.line else str(self.file)


Line = tuple[Location, Sequence[Any]]  # the cells in one row of a table


class Step(NamedTuple):
    container: Any
    key: Key
    location: Location | None  # the value's own, or else the nearest one above it


class Locations:
    """The location of each value, kept apart from the data and found by the identity of its list or mapping."""

    def __init__(self) -> None:
        # The container is held too: its id would be reused if it were freed.
        self._found: dict[tuple[int, Key | None], tuple[Any, Location]] = {}

    def put(self, container: Any, key: Key | None, location: Location) -> None:
        """Records the location of one value in a container or, with no key, of the container itself."""
        self._found[id(container), key] = (container, location)

    def get(self, container: Any, key: Key | None = None) -> Location | None:
        found = self._found.get((id(container), key))
        return found[1] if found else None

    def along(self, data: Any, place: Sequence[Key]) -> Iterator[Step]:
        """The steps to a place. Parts that the data lacks, such as pydantic's union labels, are passed over."""
        location = self.get(data)
        for key in place:
            in_list = isinstance(data, list) and isinstance(key, int) and key < len(data)
            if in_list or (isinstance(data, dict) and key in data):
                location = self.get(data[key]) or self.get(data, key) or location
                yield Step(data, key, location)
                data = data[key]


class Formatted(str):
    """A workbook's number or date, which its cell shows in some other way than this."""
