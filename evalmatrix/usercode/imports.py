"""From `module:attribute` to the object, looking first in the experiment's folder."""

import importlib
import importlib.util
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from evalmatrix.errors import InputError, suggest

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
# Modules that were imported from an experiment's folder: the folder, the file and its modification time.
_imported: dict[str, tuple[Path, Path, int]] = {}


def resolve(target: Any, folder: Path, what: str) -> Any:
    """The object that a name stands for. An object stands for itself."""
    if not isinstance(target, str):
        return target
    module_name, _, path = target.partition(":")
    try:
        found: Any = _import(module_name.removesuffix(".py"), folder.resolve())
    except (Exception, SystemExit) as error:
        raise InputError(f"{what}: cannot import {target!r}: {_cause(error, module_name, folder)}") from error
    for name in path.split("."):
        if not hasattr(found, name):
            public = [attribute for attribute in dir(found) if not attribute.startswith("_")]
            raise InputError(f"{what}: {module_name} has no {name!r}. {suggest(name, public)}")
        found = getattr(found, name)
    return found


def _import(name: str, folder: Path) -> ModuleType:
    _forget_outdated(folder)
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    if str(Path.cwd()) not in sys.path:  # where code that is named on the command line usually is
        sys.path.append(str(Path.cwd()))
    before = set(sys.modules)
    try:
        module, own = importlib.import_module(name), folder / f"{name}.py"
        if own.is_file() and _file_of(module) != own.resolve():
            # The name is taken by a module that is already loaded, such as `agents` or `code`.
            module = _import_file(f"_experiment_{name}", own)
        return module
    finally:
        for new in set(sys.modules) - before:
            file = _file_of(sys.modules.get(new))
            top = new.removeprefix("_experiment_").partition(".")[0]
            if file and (file == folder / f"{top}.py" or file.is_relative_to(folder / top)):
                _imported[new] = (folder, file, file.stat().st_mtime_ns)


def _import_file(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    if name not in sys.modules and spec and spec.loader:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _forget_outdated(folder: Path) -> None:
    """A notebook outlives edits and moves between experiments. It must test the code that is there now."""
    if any(
        home != folder or not file.exists() or file.stat().st_mtime_ns != modified
        for home, file, modified in _imported.values()
    ):
        for name in _imported:
            sys.modules.pop(name, None)
        _imported.clear()
    importlib.invalidate_caches()


def _file_of(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file) if isinstance(file, str) else None


def _cause(error: BaseException, module_name: str, folder: Path) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == module_name.partition(".")[0]:
        nearby = [file.stem for file in folder.glob("*.py")]
        return (
            f"there is no module {error.name!r} in {folder}. {suggest(module_name, nearby) if nearby else ''}".strip()
        )
    return describe(error)


def describe(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's own code, or else in the library that raised it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    files = [(Path(frame.filename), frame.lineno) for frame in frames]
    own = [(file, line) for file, line in files if not any(map(file.is_relative_to, (_PACKAGE, *_LIBRARIES)))]
    file, line = (own or files or [(_PACKAGE, None)])[-1]
    place = "" if file.is_relative_to(_PACKAGE) else f" ({file.name}, line {line})"
    return f"{type(error).__name__}: {error}"[:2000] + place
