"""Tells watchers of each file that this process opens, each folder that it lists and each program that it starts."""

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.util import source_from_cache
from typing import Any, Literal, NamedTuple, Protocol

_EVENTS = {
    "open",
    "os.rename",
    "os.remove",
    "os.listdir",
    "os.scandir",
    "glob.glob",
    "pathlib.Path.glob",
    "pathlib.Path.rglob",
    "subprocess.Popen",
    "os.system",
}
_is_ours = ContextVar("is_ours", default=False)
_check = ContextVar("check", default="")
_watching: "weakref.WeakSet[Watcher]" = weakref.WeakSet()


class Access(NamedTuple):
    kind: Literal["read", "write", "list", "match", "start"]
    path: str  # a pattern for `match`, and the working folder for `start`
    check: str = ""  # the Python check that was running
    command: str = ""


class Watcher(Protocol):
    def note(self, access: Access) -> None: ...


def watch(watcher: Watcher) -> None:
    _add_hook()
    _watching.add(watcher)


def stop_watching(watcher: Watcher) -> None:
    _watching.discard(watcher)


@contextmanager
def reading_for(check: str) -> Iterator[None]:
    """The files that are opened meanwhile are that check's data."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


@contextmanager
def unwatched() -> Iterator[None]:
    """Our own reading is not the user's."""
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


@cache
def _add_hook() -> None:
    sys.addaudithook(_on_event)  # Python cannot remove one, so between runs it does nothing


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _watching or _is_ours.get():
        return
    with suppress(OSError, TypeError, ValueError, RuntimeError):  # an error here would fail the user's own call
        if event in ("os.listdir", "os.scandir") and "importlib" in sys._getframe(1).f_code.co_filename:
            return  # every import lists folders of code
        access = _access(event, arguments)
        for watcher in list(_watching):
            watcher.note(access)


def _access(event: str, arguments: tuple[Any, ...]) -> Access:
    if event in ("subprocess.Popen", "os.system"):
        command, cwd = (arguments[0], None) if event == "os.system" else arguments[1:3]
        return Access("start", os.path.abspath(cwd or ""), command=str(command))
    path = os.path.abspath(os.fsdecode(arguments[event == "os.rename"]))
    if event.startswith("pathlib"):
        return Access("match", os.path.join(path, "**" * event.endswith("rglob"), arguments[1]), _check.get())
    if event == "glob.glob":
        return Access("match", path, _check.get())
    if event in ("os.listdir", "os.scandir"):
        return Access("list", path, _check.get())
    if path.endswith(".pyc"):
        with suppress(ValueError):
            return Access("read", source_from_cache(path))
    is_writing = event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
    return Access("write" if is_writing else "read", path, _check.get())
