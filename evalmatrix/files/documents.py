"""Files as lists and mappings: YAML, TOML, JSON and JSON Lines."""

import gzip
import io
import json
import os
import re
import tomllib
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import date, time
from pathlib import Path
from typing import IO, Any, cast

from evalmatrix.errors import InputError, suggest
from evalmatrix.files.limits import MAX_DEPTH, MAX_FILE_BYTES, MAX_RECORD_BYTES, MB, too_deep
from evalmatrix.files.locations import Location, Locations
from evalmatrix.files.yaml_text import read_yaml
from evalmatrix.text import storable

LINE_SUFFIXES = (".jsonl", ".ndjson")
DOCUMENT_SUFFIXES = (".yaml", ".yml", ".toml", ".json", *LINE_SUFFIXES)
# Data that a reader may not take. It is refused by name, since passing over it would shrink a run without a word.
_UNREADABLE = (".xls", ".ods", ".numbers", ".parquet", ".gz")
_DEEP_TOML_KEY = re.compile(
    rf"""(?:^|[{{,])[\[ \t]{{0,20}}(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+') *+\. *+){{{MAX_DEPTH}}}""", re.MULTILINE
)


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """A file that ends in `.gz` is unpacked as it is read."""
    if not os.path.exists(path):
        beside = sorted(os.listdir(path.parent)) if os.path.isdir(path.parent) else []
        hint = suggest(path.name, beside)
        raise InputError(f"{path}: no such file or folder{'. ' + hint if hint.startswith('Did') else ''}")
    try:
        if not path.is_file():
            raise InputError(f"{path}: expected a file")
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield cast(IO[bytes], file)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def format_of(path: Path) -> str:
    """The suffix, or the one before `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    with opened(path) as file:
        if path.stat().st_size > limit or len(data := file.read(limit + 1)) > limit:
            raise InputError(f"{path}: the file is larger than {limit // MB:,} MB, which is the limit")
        return data


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    return decoded(read_bytes(path, limit), path)


def decoded(data: bytes, path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise _not_utf8(Location(path, error.object.count(b"\n", 0, error.start) + 1)) from None


def text_lines(path: Path) -> Iterator[str]:
    """One at a time, however large the file is."""
    with opened(path) as file, io.TextIOWrapper(file, encoding="utf-8-sig") as text:
        number = 0
        try:
            while line := text.readline(MAX_RECORD_BYTES):
                number += 1
                if len(line) == MAX_RECORD_BYTES:
                    raise InputError(f"{Location(path, number)}: longer than {MAX_RECORD_BYTES // MB} MB, the limit")
                yield line
        except UnicodeDecodeError as error:
            raise _not_utf8(Location(path, number + error.object.count(b"\n", 0, error.start) + 1)) from None


def _not_utf8(location: Location) -> InputError:
    return InputError(f"{location}: not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8')")


def files_in(path: Path, suffixes: Collection[str]) -> list[Path]:
    """A file itself, or those below a folder, by name. Hidden files and Excel's lock files are left out."""
    if not os.path.isdir(path):
        return [path]
    files: list[Path] = []
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        files += [Path(folder, name) for name in names if not name.startswith((".", "~$"))]
    if wanted := sorted(file for file in files if file.suffix.lower() in (*suffixes, *_UNREADABLE)):
        return wanted
    raise InputError(f"{path}: the folder holds no {', '.join(suffixes)} file")


def read_document(path: Path, locations: Locations) -> Any:
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return read_yaml(text, path, locations)
    if suffix in LINE_SUFFIXES:
        data: Any = []
        for location, line in numbered_lines(text, path):
            data.append(read_json(line, location))
            locations.put(data[-1], None, location)
    elif suffix == ".json":
        data = read_json(text, Location(path))
    elif suffix == ".toml":
        data = _read_toml(text, path)
    else:
        raise InputError(f"{path}: expected a file that ends in one of {', '.join(DOCUMENT_SUFFIXES)}")
    locations.put(data, None, Location(path))
    return data


def numbered_lines(text: str, path: Path) -> Iterator[tuple[Location, str]]:
    # Not splitlines(), which also splits at characters that JSON text may hold.
    return ((Location(path, number), line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def read_json(text: str, location: Location) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise InputError(f"{location}: duplicate key {key!r}")
            mapping[key] = value
        return mapping

    return _json_data(parse_json(text, location, object_pairs_hook=unique), location)


def parse_json(text: str, location: Location, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        at = location if location.line else location._replace(line=error.lineno)
        hint = (
            ". A file with one value a line is named .jsonl" if error.msg == "Extra data" and not location.line else ""
        )
        raise InputError(f"{at}: not valid JSON: {error.msg} (column {error.colno}){hint}") from None
    except ValueError:
        raise InputError(f"{location}: a number has too many digits") from None
    except RecursionError:
        raise too_deep(location) from None


def _read_toml(text: str, path: Path) -> Any:
    if _DEEP_TOML_KEY.search(text):  # the parser's time grows with the square of a key's length
        raise too_deep(path)
    try:
        data = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise too_deep(path) from None
    return _json_data(data, Location(path))


def _json_data(value: Any, location: Location, depth: int = 0) -> Any:
    """Only what JSON and the store can hold, within the depth limit."""
    if isinstance(value, dict | list):
        if depth >= MAX_DEPTH:
            raise too_deep(location)
        if isinstance(value, list):
            return [_json_data(item, location, depth + 1) for item in value]
        return {storable(key): _json_data(item, location, depth + 1) for key, item in value.items()}
    if isinstance(value, date | time):
        return value.isoformat()
    return storable(value) if isinstance(value, str) else value
