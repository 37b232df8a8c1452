"""Lends the process to an experiment, and gives it back to the host program as it was.

An experiment's code reads `os.environ` and imports through `sys.path` and `sys.modules`, and a process has one of
each. So runs overlap only if they can share them. Otherwise the later run waits for the earlier ones.
"""

import asyncio
import gc
import inspect
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from evalmatrix.errors import InputError
from evalmatrix.secrets import active_hook, forget, remember_environment
from evalmatrix.usercode.logs import start_cleaning_logs, stop_cleaning_logs

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

LIBRARY_FOLDERS = [
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
    *(Path(entry) for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))),
]
RENAMED_PREFIX = "_experiment_"  # for an experiment's module whose own name is taken
# Hundreds of calls in flight outlive Python's default threshold, and collections then take a third of the CPU.
OBJECTS_BETWEEN_COLLECTIONS = 50_000
_POLL_SECONDS = 0.05


class ProcessInUseError(InputError):
    """Another run is using the process, with other keys or other modules of the same names."""


class _Loan:
    """What the process was like before the runs that now use it, and the folders that they have entered."""

    def __init__(self, env_texts: set[bytes]) -> None:
        self.env_texts = env_texts
        self.folders: set[Path] = set()
        self._environment, self._path, self._modules = dict(os.environ), list(sys.path), set(sys.modules)
        self._began = time.time()

    def conflict(self, folder: Path, env_texts: set[bytes]) -> str | None:
        """Why a run from `folder` cannot share the process, if it cannot."""
        if env_texts != self.env_texts:
            return "has another .env"
        for other in self.folders - {folder}:
            if shared := _module_names(folder) & _module_names(other):
                return f"has its own module {min(shared)!r}"
        if any(file.is_file() and file.stat().st_mtime > self._began for file in self._own_modules().values()):
            return "uses code that has since been edited"
        return None

    def forget_modules(self) -> None:
        for name in self._own_modules():
            module = sys.modules.pop(name, None)
            package, _, attribute = name.rpartition(".")
            if package in self._modules and getattr(sys.modules.get(package), attribute, None) is module:
                delattr(sys.modules[package], attribute)

    def give_back(self) -> None:
        self.forget_modules()
        sys.path[:] = self._path
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment.items() - os.environ.items())

    def _own_modules(self) -> dict[str, Path]:
        added = [Path(entry).absolute() for entry in sys.path if entry not in self._path]
        roots = self.folders | {root for root in added if not any(map(root.is_relative_to, LIBRARY_FOLDERS))}
        return modules_from(roots, set(sys.modules) - self._modules)


class _Call:
    """One call of a public function. Calls that it makes count as part of it."""

    def __init__(self) -> None:
        self.folders: set[Path] = set()
        self.known: dict[tuple[Any, int], tuple[Any, Any]] = {}


_lock = threading.RLock()
_current: ContextVar[_Call | None] = ContextVar("evalmatrix_call", default=None)
_calls: set[_Call] = set()
_loan: _Loan | None = None
_host_threshold = 0


class host_restored:
    """A context manager and decorator. Afterwards the environment, imports and collector are as they were before.

    Of `sys.modules` it drops only the experiment's own modules. If calls overlap, the last to end restores.
    """

    def __enter__(self) -> None:
        self._scope = _scope()
        self._scope.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._scope.__exit__(*exception)

    def __call__(self, function: F) -> F:
        @wraps(function)
        def blocking(*args: Any, **kwargs: Any) -> Any:
            with _scope():
                return function(*args, **kwargs)

        @wraps(function)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            # The error comes before anything is called or stored, so starting again is a way to wait.
            while True:
                with suppress(ProcessInUseError), _scope():
                    return await function(*args, **kwargs)
                await asyncio.sleep(_POLL_SECONDS)

        return cast(F, awaited if inspect.iscoroutinefunction(function) else blocking)


@contextmanager
def _scope() -> Iterator[None]:
    global _loan, _host_threshold
    if _current.get() in _calls:
        yield
        return
    call = _Call()
    with _lock:
        if not _calls:
            _host_threshold = gc.get_threshold()[0]
            gc.set_threshold(_host_threshold and max(_host_threshold, OBJECTS_BETWEEN_COLLECTIONS))
            forget()  # not as a call ends, since its error and its results have yet to be printed
            remember_environment(os.environ)
            start_cleaning_logs()
        _calls.add(call)
    token, no_hook = _current.set(call), active_hook.set(None)
    try:
        yield
    finally:
        with _lock:
            _calls.remove(call)
            if not _calls:
                gc.set_threshold(_host_threshold)
                stop_cleaning_logs()
            if _loan and call.folders and not any(other.folders for other in _calls):
                loan, _loan = _loan, None
                loan.give_back()
        active_hook.reset(no_hook)
        _current.reset(token)


def once_per_call(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Remembers the result for each object until the public call ends, since code may be edited before the next."""

    @wraps(function)
    def remembering(target: Any) -> T:
        known = call.known if (call := _current.get()) and call in _calls else {}
        if (key := (function, id(target))) not in known:
            known[key] = target, function(target)  # the object is kept, so that no other takes its id
        return cast(T, known[key][1])

    return remembering


def enter_folder(folder: Path) -> None:
    """Adds the `.env` files of an experiment's folder and of the working folder. What is already set wins.

    The enclosing `host_restored` takes them away again, with the modules that are imported from the folder.
    """
    folder, call = folder.resolve(), _current.get()
    if call not in _calls or call is None:
        call = _Call()  # on a worker, whose process is ours
    while folder not in call.folders:
        with _lock:
            conflict = _try_entering(folder, call)
        if conflict is None:
            return
        message = f"{folder}: another run in this process {conflict}. Run them one after the other"
        if call.folders:  # two calls could wait for each other
            raise InputError(message)
        if _on_event_loop():  # which the other run may need in order to end
            raise ProcessInUseError(message)
        time.sleep(_POLL_SECONDS)


def _try_entering(folder: Path, call: _Call) -> str | None:
    global _loan
    files = _env_files(folder)
    texts = {_read_env(file, Path.read_bytes) for file in files}
    if _loan and any(other.folders for other in _calls - {call}):
        if call in _calls and (conflict := _loan.conflict(folder, texts)):
            return conflict
    elif (
        _loan and not call.folders and (call in _calls or folder not in _loan.folders or _loan.conflict(folder, texts))
    ):
        _loan.forget_modules()  # left by code outside `host_restored`
        _loan = None
    _loan = _loan or _Loan(texts)
    _loan.env_texts |= texts
    _loan.folders.add(folder)
    call.folders.add(folder)
    for file in files:
        from dotenv import load_dotenv

        _read_env(file, lambda path: load_dotenv(path, encoding="utf-8-sig"))
    remember_environment(os.environ)
    return None


def names_in_env_files(folder: Path) -> set[str]:
    names = set[str]()
    for file in _env_files(folder):
        from dotenv import dotenv_values

        names.update(_read_env(file, lambda path: dotenv_values(path, encoding="utf-8-sig")))
    return names


def _env_files(folder: Path) -> list[Path]:
    return [file for file in dict.fromkeys((folder / ".env", Path.cwd() / ".env")) if file.is_file()]


def _read_env(file: Path, read: Callable[[Path], Any]) -> Any:
    try:
        return read(file)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {file}: save it as UTF-8 ({type(error).__name__})") from None


def _on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _module_names(folder: Path) -> set[str]:
    return {file.stem for file in folder.glob("*.py")} | {file.parent.name for file in folder.glob("*/*.py")}


def modules_from(folders: Iterable[Path], names: Iterable[str]) -> dict[str, Path]:
    """Those of the named modules that were imported from the folders, each with its file, or a package's folder.

    A virtual environment inside a folder does not count.
    """
    # As text, since a run may have imported thousands of modules.
    prefixes, found = [os.path.join(folder, "") for folder in folders], {}
    for name in names:
        top = name.removeprefix(RENAMED_PREFIX).partition(".")[0]
        attributes = getattr(sys.modules.get(name), "__dict__", {})
        location = attributes.get("__file__")
        if location is None and "__path__" in attributes:
            with suppress(KeyError, TypeError):  # a namespace package whose parent is gone
                location = next(iter(attributes["__path__"]), None)
        if isinstance(location, str) and top not in ("evalmatrix", "__main__"):
            homes = [prefix + top for prefix in prefixes]
            if any(location in (home, f"{home}.py") or location.startswith(home + os.sep) for home in homes):
                found[name] = Path(location)
    return found
