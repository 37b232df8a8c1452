"""Which of the user's files an experiment's code imports or reads, so that a later edit of one can be noticed."""

import glob
import hashlib
import inspect
import io
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

from evalmatrix.secrets import is_named_like_credential, scrub
from evalmatrix.text import short_digest
from evalmatrix.usercode.accesses import Access, stop_watching, unwatched, watch
from evalmatrix.usercode.host import LIBRARY_FOLDERS, modules_from, names_in_env_files

_NOT_OWN = tuple(os.path.join(folder, "") for folder in (*LIBRARY_FOLDERS, Path(__file__).parents[1]))
_MOST_HASHED = 20_000_000  # bytes; a larger file is told by its start and its size
_MOST_FILES = 2_000
_FILE_NAME = re.compile(r"""["'](?:\{[^{}]*\}(?=/))?([\w./ -]+\.\w{1,8})\\?["']""")
_PATTERN = re.compile(r"""glob\(\s*f?["']([\w./ *-]*\*[\w./ *-]*)["']""")
_COMPUTED_NAME = re.compile(r"""f["']([\w./ -]*\{[^{}]*\}[\w./ -]*\.(?:md|txt|json|ya?ml|toml|csv))["']""")
_ADDED_SUFFIX = re.compile(r"""(?:\+ ?|with_suffix\()["'](\.(?:md|txt|ya?ml|toml))["']""")
_IMPORTED = re.compile(r"^\s*(?:from|import) (\w[\w.]*)", re.MULTILINE)
_FOLDER_NAME = re.compile(r"""["']([\w-][\w/-]{0,80})["']""")
_OPTIONAL = re.compile(r"\.(?:md|txt|json|ya?ml|toml|csv)$")
_HIDDEN = re.compile(r"\.(?:env|envrc|git|venv|tox|coverage.*|.*cache.*|DS_Store)|.*\.journal")
_OURS = re.compile(r"(?:^|/)experiment\.\w+$|\.duckdb$")  # code names these to start a run, not to read them
_PATH_JOINTS = (re.compile(r"""["']\s*/\s*["']"""), re.compile(r"""["']\s*,\s*["']"""))  # of `Path` and `join`
_VARIABLE = re.compile(r"""(?:environ(?:\.get)?|getenv)[(\[]\s*["'](\w+)""")
_PLACEHOLDER = re.compile(r"\$\{(\w+)")
# Addresses, limits and the machine's own variables, which change no verdict.
_INCIDENTAL = re.compile(
    r"(?i)^(?:path|home|ci|(?:github|ci|runner|pytest|evalmatrix)_.*)$|_api_base$"
    r"|(?:^|_)(?:pin|dsn|ur[il]|host|port|endpoint|proxy|timeout|retries|log|tmpdir)(?:_|$)"
)
_SWITCH = re.compile(r"(?i)true|false|yes|no|on|off|0|1")
_SETTING = re.compile(r"(?i)(?:^|_)(?:model|prompt|instructions?|temperature)(?:_(?:name|id|version|file|path))?$")
STATE_SUFFIXES = (".db", ".sqlite", ".sqlite3", ".json", ".jsonl", ".csv", ".log")  # which another process may write
_DOTENV = ".env"
# Files in these are the machine's, unless the experiment is there too.
_SYSTEM = ("proc", "sys", "dev", "etc", "usr", "var", "run", "lib", "nix", "snap", "System", "Library", "private")
_MACHINES = {
    *(os.sep + name for name in _SYSTEM),
    *(str(Path.home() / name) for name in ("Library", "AppData")),
    *(tempfile.gettempdir(), sys.prefix, sys.base_prefix, os.environ.get("SYSTEMROOT", sys.prefix)),
}
_PROGRAM_SUFFIXES = (".py", ".sh", ".js", ".mjs", ".ts", ".txt", ".md", ".j2", ".prompt")
_NO_PROGRAM = re.compile(
    r"(?i)\..*|__pycache__|node_modules|venv|tests?|test_.*py|conftest\.py|(readme|changelog|report|summary|out(put)?)\..*"
)


class FileReads:
    """`digests` grows as files are opened. A file that the code also writes is its state or log, and is left out."""

    def __init__(self, folder: Path, ignored: Path) -> None:
        """`ignored` is the start of the paths of our own files."""
        self.digests: dict[str, str] = {}
        self.by_check: dict[str, set[str]] = {}  # the names of the files that each Python check has opened
        self._has_program, self._started_at = False, time.time_ns()
        self._folder, self._ignored = os.path.join(folder.resolve(), ""), str(ignored.resolve())
        self._calling = {os.path.realpath(file) for file in _calling_files()}  # edited just to add `resume=True`
        self._seen = set(self._calling)
        self._searched: set[str] = set()
        self._variables: set[str] = set()
        self._guessed: dict[str, int | None] = {}
        machines = (os.path.join(name, "") for name in _MACHINES)
        self._foreign = (*_NOT_OWN, *(name for name in machines if not self._folder.startswith(name)))
        imported = modules_from([folder.resolve()], list(sys.modules)).values()
        for file in (*imported, *self._modules_elsewhere()):
            self._read(str(file))
        for file in filter(lambda file: file.endswith(".py") and os.path.isfile(file), self._calling):
            if not file.startswith(self._foreign):
                self.note_variables(Path(file).read_text(errors="replace"))
        watch(self)

    def close(self) -> None:
        stop_watching(self)

    def _guess_from(self, modules: Iterable[str]) -> None:
        """Takes every file that they name in a string to be one that they read.

        A database, another process or a worker reads it unseen. One that is absent may be looked for.
        """
        for module in (Path(os.path.normpath(Path(self._folder, name))) for name in modules if name.endswith(".py")):
            source = module.read_text(errors="replace")
            imported = _IMPORTED.findall(source)  # it may be a script, which another process runs
            scripts = "".join(f' "{name.replace(".", "/")}.py"' for name in imported)
            for path in files_named(source + scripts, module.parent, Path(self._folder)):
                if self._read(path):
                    self._guessed[path] = modified_at(path)
            if re.search(r"exists\(|is_?file\(|FileNotFoundError", source):
                for name in filter(_OPTIONAL.search, _file_names(source)):
                    path = os.path.normpath(module.parent / name)
                    if path not in self._seen and path.startswith(self._folder) and not os.path.exists(path):
                        self.digests[self._name(path)], self._guessed[path] = file_digest(Path(path)), None

    def note_variables(self, code: str) -> None:
        """Notes the environment variables that may change what it does. Each counts as a file, `$NAME`."""
        self._variables.update(filter(_SETTING.search, _PLACEHOLDER.findall(code)))
        self._variables.update(settings_among(variables_named(code)))

    def include(self, names: Iterable[str]) -> None:
        """Adds the files that an earlier part of the run read, as they are now."""
        for name in names:
            if name.startswith("$"):
                self._variables.add(name[1:])
            elif name != _DOTENV:
                self._seen.add(path := os.path.normpath(os.path.join(self._folder, name)))
                self.digests[name] = file_digest(Path(path))

    def current(self) -> dict[str, str]:
        while modules := [name for name in self.digests if name.endswith(".py") and name not in self._searched]:
            self._searched.update(modules)
            self._guess_from(filter(lambda name: os.path.isfile(os.path.join(self._folder, name)), modules))
        for path, modified in list(self._guessed.items()):
            if modified_at(path) != modified:
                del self._guessed[path]
                self._written(path)
        for name in sorted(self._variables):
            self.digests.setdefault(f"${name}", short_digest(ascii(os.environ.get(name)))[:8])
        if _DOTENV not in self.digests:
            self.digests[_DOTENV] = self._dotenv_digest()
        return dict(self.digests)

    def _dotenv_digest(self) -> str:
        """Of its settings as they are in force, since a settings class reads them without naming them."""
        return short_digest(ascii(list(settings_among(names_in_env_files(Path(self._folder))).items())))[:8]

    def note(self, access: Access) -> None:
        kind, path, check, command = access
        if kind == "start":
            self._started(command, path)
        elif kind == "match":
            self._matched(path)
        elif path.startswith(self._foreign):
            return
        elif kind == "list":
            self._listed(path)
        elif kind == "write" or (check and (modified_at(path) or 0) > self._started_at):  # a service keeps its state so
            self._written(path)
        else:
            if not path.endswith(STATE_SUFFIXES):
                self._guessed.pop(path, None)  # so a later change is an edit, unless the code is seen to write it
            self._read(path)
        if check and not path.endswith(".py") and self._name(path) in self.digests:
            self.by_check.setdefault(check, set()).add(self._name(path))

    def _started(self, command: str, cwd: str) -> None:
        """A process reads unseen. So if it is a program in the folder, any code or prompt there may be its own."""
        words = re.findall(r"\w[\w./-]*|/[\w./-]+", command)
        names = (name for word in words for name in (word, f"{word.replace('.', '/')}.py", f"{word}/__main__.py"))
        homes = (self._folder, os.path.join(self._folder, "src"), cwd)
        programs = (name for name in names if name.endswith(_PROGRAM_SUFFIXES[:5]) or f"./{name}" in command)
        paths = (os.path.join(home, name) for name in programs for home in homes)
        if self._has_program or not any(path.startswith(self._folder) and os.path.isfile(path) for path in paths):
            return
        self._has_program = True
        with unwatched():
            for folder, inner, files in os.walk(self._folder):
                inner[:] = filterfalse(_NO_PROGRAM.fullmatch, inner)
                for path in (os.path.join(folder, name) for name in filterfalse(_NO_PROGRAM.fullmatch, files)):
                    is_own = path.endswith(_PROGRAM_SUFFIXES) or "prompt" in self._name(path)
                    if is_own and len(self.digests) < _MOST_FILES / 2 and self._read(path):  # real reads need room
                        self._guessed[path] = modified_at(path)

    def _listed(self, path: str) -> None:
        """A folder in which a new file is a change too."""
        if path in self._seen or self._folder.startswith(os.path.join(path, "")):
            return
        self._seen.add(path)
        name = self._name(path)
        is_data = not (_is_hidden(name) or "/__" in f"/{name}" or path in map(os.path.abspath, sys.path))
        holds_ours = self._ignored.startswith(path) or path.startswith(self._ignored)
        if is_data and not holds_ours:
            self.digests[name] = file_digest(Path(path))

    def _matched(self, pattern: str) -> None:
        """As with a folder, but also for the one that holds the store and the code."""
        if pattern not in self._seen and pattern.startswith(self._folder) and re.search(r"\*.*\.\w+$", pattern):
            self._seen.add(pattern)
            self.digests[self._name(pattern)] = file_digest(Path(pattern))

    def _read(self, path: str) -> bool:
        if path in self._seen or path.startswith(self._foreign) or len(self.digests) >= _MOST_FILES:
            return False
        self._seen.add(path)
        name = self._name(path)
        if _is_hidden(name) or path.startswith(self._ignored) or not os.path.isfile(path):
            return False
        self.digests[name] = file_digest(Path(path))
        if path.endswith(".py"):
            self.note_variables(Path(path).read_text(errors="replace"))
        return True

    def _written(self, path: str) -> None:
        patterns = (seen for seen in list(self._seen) if "*" in seen and fnmatch(path, seen))
        for changed in (path, os.path.dirname(path), *patterns):
            self._seen.add(changed)
            self.digests.pop(self._name(changed), None)

    def _name(self, path: str) -> str:
        with suppress(ValueError):  # on another drive
            path = os.path.relpath(path, self._folder)
        return path.replace(os.sep, "/")

    def _modules_elsewhere(self) -> Iterable[str]:
        """Those that are loaded already, but for the tests that a test runner has collected."""
        not_elsewhere = (*self._foreign, self._folder)
        for module in list(sys.modules.values()):
            file = getattr(module, "__dict__", {}).get("__file__")
            is_elsewhere = isinstance(file, str) and not file.startswith(not_elsewhere)
            if is_elsewhere and not os.path.basename(str(file)).startswith(("test_", "conftest.")):
                yield os.path.abspath(str(file))


class WorkerReads:
    """Keeps what the code does to files on a worker, for the driver's `FileReads`."""

    def __init__(self, folder: str) -> None:
        self._folder = os.path.join(folder, "")
        self._foreign = (*_NOT_OWN, *(os.path.join(name, "") for name in _MACHINES))
        self._seen: set[Access] = set()
        self._new: list[Access] = []
        watch(self)

    def close(self) -> None:
        stop_watching(self)

    def note(self, access: Access) -> None:
        is_own = access.path.startswith(self._folder) or not access.path.startswith(self._foreign)
        if (is_own or access.kind == "start") and access not in self._seen:
            self._seen.add(access)
            self._new.append(access)

    def take_new(self) -> list[Access]:
        return [self._new.pop(0) for _ in range(len(self._new))]  # other threads may be adding more


def variables_named(code: str) -> list[str]:
    return _VARIABLE.findall(code)


def settings_among(names: Iterable[str], given: Mapping[str, Any] = os.environ) -> dict[str, str]:
    """The variables that may change what code does, with their values. Of a key, not even a digest is kept."""
    values = {
        name: given.get(name) or "" for name in sorted(names) if _SETTING.search(name) or not _INCIDENTAL.search(name)
    }
    return {
        name: value
        for name, value in values.items()
        if _SWITCH.fullmatch(value) or (not is_named_like_credential(name) and scrub(value) == value)
    }


def divides_a_run(name: str) -> bool:
    """Whether a change to this file or variable refuses a resume or a merge. Any change rules out reuse.

    A variable of unknown meaning, such as a shard's number, may well differ between the parts of one run.
    """
    return not name.startswith("$") or bool(_SETTING.search(name[1:]))


def joined_digests(parts: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Those of one run's parts. What differed between them matches nothing later."""
    joined: dict[str, str] = {}
    for part in parts:
        for name, digest in part.items():
            joined[name] = digest if joined.get(name, digest) == digest else "mixed"
    return joined


def joined_names(parts: Iterable[Mapping[str, Iterable[str]]]) -> dict[str, list[str]]:
    joined: dict[str, list[str]] = {}
    for check, names in (pair for part in parts for pair in list(part.items())):
        joined[check] = sorted({*joined.get(check, ()), *names})
    return joined


@unwatched()
def files_named(source: str, home: Path, *others: Path) -> list[str]:
    """The files that the strings in a module's code name, from its folder, the one above, the working one or others."""
    bases, folders = {home, home.parent, Path.cwd(), *others}, set(_FOLDER_NAME.findall(source))
    for _ in range(2):  # a path is often built in steps, as in `PROMPTS / "system.md"`
        bases |= {base / name for base in bases for name in folders if os.path.isdir(base / name)}
    paths = {os.path.normpath(base / name) for base in bases for name in _file_names(source)}
    computed = [re.sub(r"\{[^}]*\}", "*", name) for name in _COMPUTED_NAME.findall(source)]
    computed += [f"*{suffix}" for suffix in _ADDED_SUFFIX.findall(source)]
    patterns = computed + _PATTERN.findall(source) + ["*"] * bool(re.search(r"listdir\(|iterdir\(", source))
    for folder in (home / name for name in ("", *folders)) if patterns else ():
        for pattern in (pattern for pattern in patterns if folder != home or pattern.strip("*/")):
            paths.update(
                map(os.path.normpath, islice(glob.iglob(f"{glob.escape(str(folder))}/{pattern}"), _MOST_FILES))
            )
    return sorted(path for path in paths if os.path.isfile(path) and not _OURS.search(path))


def _file_names(source: str) -> set[str]:
    texts = (source, *(joint.sub("/", source) for joint in _PATH_JOINTS))
    names = {name for text in texts for name in _FILE_NAME.findall(text)}
    return names | {name.lstrip("/") for name in names}  # as in `HERE + "/words.txt"`


def _is_hidden(name: str) -> bool:
    """Keys, caches and the journal of another store. Outside the experiment's folder, any hidden file."""
    parts = [part for part in name.split("/") if part != ".."]
    return any(_HIDDEN.fullmatch(part) or (part.startswith(".") and name.startswith("../")) for part in parts)


def modified_at(path: Path | str) -> int | None:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else None


@unwatched()
def file_digest(path: Path) -> str:
    """Line endings do not count, since git changes them from one machine to the next."""
    try:
        if "*" in str(path):
            return short_digest(repr(sorted(map(os.path.basename, glob.glob(str(path), recursive=True)))))
        if path.is_dir():
            names = sorted(name for name in os.listdir(path) if not name.startswith((".", "__pycache__")))
            return short_digest(repr(names))
        if path.name.startswith(".env."):
            from dotenv import dotenv_values

            values = dotenv_values(stream=io.StringIO(path.read_text("utf-8-sig", "replace")), interpolate=False)
            return short_digest(ascii(settings_among(values, values)))[:8]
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
