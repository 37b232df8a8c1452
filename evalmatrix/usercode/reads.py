"""Which files in an experiment's folder its code imports or reads, so that a later edit of one can be noticed."""

import hashlib
import inspect
import os
import re
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from evalmatrix.usercode.host import LIBRARY_FOLDERS, modules_from

_NOT_OWN = tuple(os.path.join(folder, "") for folder in (*LIBRARY_FOLDERS, Path(__file__).parents[1]))
_MOST_HASHED = 20_000_000  # bytes; a larger file is told by its start and its size
_MOST_FILES = 2_000
_FILE_NAME = re.compile(r"""["']([\w./ -]+\.\w{1,8})["']""")
_watching: "weakref.WeakSet[FileReads]" = weakref.WeakSet()


class FileReads:
    """`digests` grows as files are opened. A file that the code also writes is its state or log, and is left out."""

    def __init__(self, folder: Path, ignored: Path) -> None:
        """`ignored` is the start of the paths of our own files."""
        self.digests: dict[str, str] = {}
        self._folder, self._ignored = os.path.join(folder.resolve(), ""), str(ignored.resolve())
        self._seen = {os.path.realpath(file) for file in _calling_files()}  # edited just to add `resume=True`
        self._guessed: dict[str, int] = {}
        imported = modules_from([folder.resolve()], list(sys.modules)).values()
        for file in imported:
            self._read(str(file))
        self.guess_from(list(self.digests))  # they may have read files when they were imported
        _add_hook()
        _watching.add(self)

    def close(self) -> None:
        _watching.discard(self)

    def guess_from(self, modules: Iterable[str]) -> None:
        """For code that runs unseen: takes every file that it names in a string to be one that it reads."""
        for module in (Path(self._folder, name) for name in modules if name.endswith(".py")):
            for name in _FILE_NAME.findall(module.read_text(errors="replace")):
                for path in {os.path.normpath(base / name) for base in (module.parent, Path(self._folder))}:
                    if os.path.isfile(path) and self._read(path):
                        self._guessed[path] = os.stat(path).st_mtime_ns

    def include(self, names: Iterable[str]) -> None:
        """Adds the files that an earlier part of the run read, as they are now."""
        for name in names:
            self._seen.add(path := os.path.normpath(self._folder + name))
            self.digests[name] = _digest(Path(path))

    def current(self) -> dict[str, str]:
        for path, modified in list(self._guessed.items()):
            if not os.path.exists(path) or os.stat(path).st_mtime_ns != modified:
                del self._guessed[path]
                self._written(path)
        return dict(self.digests)

    def opened(self, path: str, *, writing: bool) -> None:
        if path.endswith(".pyc"):
            with suppress(ValueError):
                path, writing = source_from_cache(path), False
        if path.startswith(self._folder):
            if writing:
                self._written(path)
            else:
                self._read(path)

    def listed(self, path: str) -> None:
        """A folder of data, where a new file is a change too. Folders of code are listed by every import."""
        if path in self._seen or not path.startswith(self._folder):
            return
        self._seen.add(path)
        name = self._name(path)
        is_data = not any(part.startswith((".", "__")) for part in name.split("/")) and is_users_own(path)
        holds_ours = self._ignored.startswith(path) or path.startswith(self._ignored)
        if is_data and not holds_ours and not any(entry.endswith(".py") for entry in os.listdir(path)):
            self.digests[name] = _digest(Path(path))

    def _read(self, path: str) -> bool:
        if path in self._seen or not path.startswith(self._folder) or len(self.digests) >= _MOST_FILES:
            return False
        self._seen.add(path)
        name = self._name(path)
        hidden = any(part.startswith(".") for part in name.split("/"))  # such as `.env`, whose keys may change
        if hidden or path.startswith(self._ignored) or not is_users_own(path) or not os.path.isfile(path):
            return False
        self.digests[name] = _digest(Path(path))
        return True

    def _written(self, path: str) -> None:
        for changed in (path, os.path.dirname(path)):
            self._seen.add(changed)
            self.digests.pop(self._name(changed), None)

    def _name(self, path: str) -> str:
        return path.removeprefix(self._folder).replace(os.sep, "/")


def _digest(path: Path) -> str:
    """Line endings do not count, since git changes them from one machine to the next."""
    try:
        if path.is_dir():
            names = sorted(name for name in os.listdir(path) if not name.startswith("."))
            return hashlib.sha256(repr(names).encode()).hexdigest()[:16]
        with path.open("rb") as file:
            start, rest = file.read(_MOST_HASHED), max(path.stat().st_size - _MOST_HASHED, 0)
    except OSError:
        return "absent"
    return hashlib.sha256(start.replace(b"\r\n", b"\n") + str(rest).encode()).hexdigest()[:16]


def is_users_own(path: str) -> bool:
    return not path.startswith(_NOT_OWN)


def _calling_files() -> Iterable[str]:
    frame = inspect.currentframe()
    while frame:
        yield frame.f_code.co_filename
        frame = frame.f_back
    yield getattr(sys.modules.get("__main__"), "__file__", None) or ""


@cache
def _add_hook() -> None:
    sys.addaudithook(_on_event)  # Python cannot remove one, so between runs it does nothing


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.rename", "os.remove", "os.listdir", "os.scandir") or not _watching:
        return
    with suppress(OSError, TypeError, ValueError, RuntimeError):  # an error here would fail the user's own call
        path = os.path.abspath(os.fsdecode(arguments[event == "os.rename"]))
        writing = event != "open" or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
        for reads in list(_watching):
            if event in ("os.listdir", "os.scandir"):
                reads.listed(path)
            else:
                reads.opened(path, writing=writing)
