"""From `module:attribute` to the object, looking first in the experiment's folder."""

import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from evalmatrix.errors import InputError, suggest
from evalmatrix.secrets import clean, remember_environment, scrub
from evalmatrix.usercode.host import LIBRARY_FOLDERS, RENAMED_PREFIX, enter_folder

_PACKAGE = Path(__file__).parents[1]
_LONGEST_ERROR = 2000


def resolve(target: Any, folder: Path, what: str) -> Any:
    """The object that a name stands for. An object stands for itself."""
    if not isinstance(target, str):
        return target
    enter_folder(folder)
    module_name, _, path = target.partition(":")
    try:
        found: Any = _import(module_name.removesuffix(".py"), folder.resolve())
    except (Exception, SystemExit) as error:
        raise InputError(f"{what}: cannot import {target!r}: {_cause(error, module_name, folder)}") from error
    finally:
        remember_environment(os.environ)  # the module may have loaded keys of its own
    for name in path.split("."):
        if not hasattr(found, name):
            public = [attribute for attribute in dir(found) if not attribute.startswith("_")]
            raise InputError(f"{what}: {module_name} has no {name!r}. {suggest(name, public)}")
        found = getattr(found, name)
    return found


def _import(name: str, folder: Path) -> ModuleType:
    importlib.invalidate_caches()
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))
    if str(Path.cwd()) not in sys.path:  # where code that is named on the command line usually is
        sys.path.append(str(Path.cwd()))
    module, own = importlib.import_module(name), folder / f"{name}.py"
    if own.is_file() and not _is_from(module, own):
        # The name is taken by a module that is already loaded, such as `agents` or `code`.
        return _import_file(RENAMED_PREFIX + name, own)
    return module


def _import_file(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    if not _is_from(sys.modules.get(name), file) and spec and spec.loader:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _is_from(module: ModuleType | None, file: Path) -> bool:
    location = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(location, str) and Path(location).resolve() == file.resolve()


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
    own = [(file, line) for file, line in files if not any(map(file.is_relative_to, (_PACKAGE, *LIBRARY_FOLDERS)))]
    file, line = (own or files or [(_PACKAGE, None)])[-1]
    place = "" if file.is_relative_to(_PACKAGE) else f" ({file.name}, line {line})"
    text = f"{type(error).__name__}: {error}"
    return (clean(text)[:_LONGEST_ERROR] if len(text) > _LONGEST_ERROR else scrub(text)) + place
