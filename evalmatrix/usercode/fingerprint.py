"""A digest of a function together with the user's own functions and constants that it refers to.

Unlike a digest of its file, it stays the same when only an agent in that file is edited.
"""

import ast
import dis
import inspect
import os
import re
import sys
import textwrap
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from importlib.util import resolve_name
from itertools import pairwise
from pathlib import Path
from tempfile import gettempdir
from types import CodeType, MappingProxyType
from typing import Any

from evalmatrix.text import short_digest
from evalmatrix.usercode.host import once_per_call
from evalmatrix.usercode.reads import file_digest, files_named, is_users_own, settings_among, variables_named

# Keys, addresses and generated names differ from one process to the next, and change no behaviour.
_INCIDENTAL_NAME = re.compile(r"(?i)(?:^|_)(?:key|token|secret|password|url|host|port|dir|timeout)$")
_GENERATED = re.compile(
    rf"\S*[0-9a-f]{{8}}-?[0-9a-f]{{4}}\S*|\d{{4}}-\d\d-\d\d[T ][\d:.+Z-]+|{re.escape(gettempdir())}\S*"
)
_READING = re.compile(r"\b(?:open|read_\w+)\(")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_DEEPEST = 3
_OWN_SCOPE = re.compile(r"\b(?:globals\(\)|modules\[__name__\])|(?<![\w.])(?:eval|exec)\(")
# Each gives the start of a module's name, which is empty if all of it is computed.
_IMPORT_CALL = re.compile(r"""\b(?:import_module\(|__import__\(|sys\.modules\[(?!__name__))(?:f?["']([\w.]*))?""")
_MODULE_FILE = re.compile(r"""["'](\w[\w/]*)\.py["']""")
_IMPORT = re.compile(r"^\s*(?:from \.*([\w.]*) )?import (.+)", re.MULTILINE)

_Seen = dict[Any, Any]  # the values that a walk has met


class _Held(str):
    """A part that is a value which the code holds, and may be its state."""


def fingerprint(target: Any) -> str:
    return _digest(_parts(target, {}))


@once_per_call
def code_of(target: Any) -> str:
    """Of a check, with what it may reach without naming it. An agent is told by its files as well."""
    seen: _Seen = {}
    parts, done = list(_parts(target, seen)), 0
    while reached := list(seen.values())[done:]:
        code, done = "\n".join(parts), len(seen)
        unnamed = [each for value in reached for each in _unnamed(value, code, seen)]
        parts += sorted(part for each in unnamed for part in _whole(each, seen))  # a set has no order
    functions = (value for value in seen.values() if inspect.isfunction(value) and _is_own_code(value))
    files: dict[Path, str] = {}
    for function in functions:
        _add_imported(_source(function.__code__), Path(function.__code__.co_filename).parent, files)
    return "\n".join([*parts, *sorted(set(files.values()))])


@once_per_call
def check_fingerprint(target: Any) -> str:
    """With all that it was built with, such as a list of words or a limit: unlike an agent, a check keeps no state."""
    names = variables_named(code := code_of(target))
    if "BaseSettings" in code:  # whose fields name the variables
        names += [name for name in os.environ if re.search(rf"(?m)^ +{re.escape(name.lower())}:", code.lower())]
    variables = settings_among(names)
    return _digest(
        [code, *(f"{name}={values}" for name, values in (*_given(target, _DEEPEST), *variables.items()) if values)]
    )


def data_files(target: Any, arguments: Any, folder: Path) -> list[Path]:
    """The files that a check's code or arguments name, which it may open when it is called."""
    module = sys.modules.get(getattr(target, "__module__", None) or "")
    home = Path(getattr(module, "__file__", None) or folder / "_").absolute().parent
    helpers = (
        inspect.getmodule(value)
        for value in list(getattr(module, "__dict__", {}).values())
        if callable(value) or inspect.ismodule(value)
    )
    homes = {
        Path(file).parent
        for helper in helpers
        if helper and _is_own(helper) and (file := getattr(helper, "__file__", None))
    }
    named = files_named(f"{code_of(target)}\n{arguments!r}", home, folder, *homes)
    return [Path(file) for file in named if not file.endswith(".py")]


def setting_digests(target: Any) -> dict[str, str]:
    """Of an object's code, and of each value that it was built with, so that those it changes can be left out."""
    code = _digest(part for part in _parts(target, {}) if not isinstance(part, _Held))
    return {"code": code} | {f"`{name}`": _digest(values) for name, values in _given(target, _DEEPEST) if values}


def _digest(parts: Iterable[str]) -> str:
    return short_digest("\n".join(parts))


def _given(holder: Any, depth: int, *, is_argument: bool = False) -> Iterator[tuple[str, list[str]]]:
    """Every text counts. A number or a list does if it is named like a parameter, since the rest are often state."""
    holder = holder.__self__ if inspect.ismethod(holder) else holder
    values: dict[Any, Any] = {}
    parameters: Container[str] = ()
    if isinstance(holder, partial):
        parameters = values = {f"argument {n}": value for n, value in enumerate(holder.args, 1)} | holder.keywords
    elif isinstance(holder, dict):
        values, parameters = holder, holder if is_argument else ()
    elif inspect.isfunction(holder):
        values = dict(
            zip(
                holder.__code__.co_varnames[: holder.__code__.co_argcount][::-1],
                (holder.__defaults__ or ())[::-1],
                strict=False,
            )
        )
        values |= holder.__kwdefaults__ or {}
        parameters = {*values, *_parameters_of_maker(holder)}
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that is not set yet
                values[name] = cell.cell_contents
    elif _is_own(sys.modules.get(type(holder).__module__, sys)):
        values = getattr(holder, "__dict__", {})
        with suppress(TypeError, ValueError):
            parameters = inspect.signature(type(holder)).parameters
    for name, value in list(values.items()):
        if _INCIDENTAL_NAME.search(str(name)) or (isinstance(value, str) and _GENERATED.fullmatch(value)):
            continue
        value = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        value = tuple(value) if isinstance(value, list) else value
        is_given = name in parameters or str(name).lstrip("_") in parameters
        if isinstance(value, str) or (is_given and _is_constant(value)):
            yield name, [repr(value)]
        elif depth:
            yield (
                name,
                sorted(f"{key}={inner}" for key, inner in _given(value, depth - 1, is_argument=is_given) if inner),
            )


def _parameters_of_maker(function: Any) -> tuple[str, ...]:
    """Of the function that a closure was defined in, where a module has it by name."""
    maker = function.__globals__.get(function.__qualname__.partition(".")[0])
    if not inspect.isfunction(maker) or maker is function:
        return ()
    return tuple(inspect.signature(maker).parameters)


def _parts(value: Any, seen: _Seen) -> Iterator[str]:
    if _is_constant(value):
        yield _Held(repr(value))
        return
    if id(value) in seen:
        return
    seen[id(value)] = value
    if isinstance(value, partial):
        value = (value.func, *value.args, *value.keywords.values())
    if inspect.ismethod(value):
        yield from _settings(value.__self__)
    if isinstance(value, dict):
        yield from _settings(value)
    elif isinstance(value, tuple):
        for part in value:
            yield from _parts(part, seen)
    elif (inspect.isroutine(value) and not isinstance(value, cached_property)) or inspect.isclass(value):
        yield from _code_parts(getattr(value, "__func__", value), seen)
        if hasattr(value, "__wrapped__"):
            yield from _parts(value.__wrapped__, seen)
    elif isinstance(value, property | cached_property):
        yield from _parts(value.fget if isinstance(value, property) else value.func, seen)
    elif callable(value):
        yield from _parts(getattr(value, "__wrapped__", type(value)), seen)
        yield from _settings(value)


def _settings(holder: Any) -> Iterator[str]:
    """The texts that an object or a mapping was given, such as a prompt. Numbers and lists are often its state."""
    items = holder if isinstance(holder, dict) else {} if inspect.isclass(holder) else getattr(holder, "__dict__", {})
    return (_Held(f"{key}={value}") for key, value in list(items.items()) if isinstance(value, str))


def _code_parts(code: Any, seen: _Seen) -> Iterator[str]:
    if not _is_own_code(code):
        return
    yield _source(getattr(code, "__code__", code))
    if inspect.isclass(code):
        if module := sys.modules.get(code.__module__):
            yield from _globals(sorted(set(re.findall(r"\w+", _class_attributes(code)))), vars(module), seen)
        for member in (
            *code.__bases__,
            *(m for m in vars(code).values() if inspect.isroutine(m) or isinstance(m, property | cached_property)),
        ):
            yield from _parts(member, seen)
    elif inspect.isfunction(code):
        yield from _parts((*(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).values()), seen)
        for cell in code.__closure__ or ():
            with suppress(ValueError):  # a variable that is not set yet
                yield from _parts(cell.cell_contents, seen)
        yield from _globals(sorted(_names(code.__code__) | _names_of_defaults(code)), code.__globals__, seen)
        yield from _local_imports(code)


def _unnamed(value: Any, code: str, seen: _Seen) -> Iterator[Any]:
    """The modules, classes and functions that a check's `code` can get at through a value."""
    if inspect.isfunction(value):
        if _is_own_code(value):
            if _OWN_SCOPE.search(_source(value.__code__)):
                yield sys.modules.get(value.__globals__.get("__name__", ""))
            names = _passed_on(value.__code__)
            for module in filter(inspect.ismodule, list(seen.values())):
                if any(value.__globals__.get(n) is module or module.__name__.endswith(f".{n}") for n in names):
                    yield module
        yield from _held(getattr(value, "registry", None), code)  # of `singledispatch`
    elif inspect.isclass(value):
        if _is_own_code(value):
            yield from type.__subclasses__(value) if "__subclasses__" in code else ()
            yield from _held([each for name, each in vars(value).items() if not name.startswith("__")], code)
    elif not inspect.ismodule(value):
        yield from _held(getattr(value, "__dict__", None) if callable(value) and _is_own_code(value) else value, code)


def _held(registry: Any, code: str) -> Iterator[Any]:
    """The code in a registry of any shape. An object whose methods are not called is data, and may be state."""
    level, met = [registry], set[int]()
    for _ in range(_DEEPEST + 2):
        values, level = {id(each): each for each in level if id(each) not in met and not _is_constant(each)}, []
        met.update(values)
        for value in values.values():
            if isinstance(value, dict | MappingProxyType):
                level += list(value.values())
            elif isinstance(value, list | tuple | set | frozenset):
                level += list(value)
            elif inspect.ismodule(value) or isinstance(value, partial) or (callable(value) and _is_own_code(value)):
                yield value
            elif _is_own_code(kind := type(value)):
                level += list(getattr(value, "__dict__", {}).values())
                if id(kind) not in met and any(f".{name}(" in code for name in dir(kind)):
                    yield kind
                met.add(id(kind))


def _whole(value: Any, seen: _Seen) -> Iterator[str]:
    """Where a name is computed, any of a module's may be meant."""
    if not inspect.ismodule(value):
        yield from _parts(value, seen)
    elif _is_own(value) and (key := (id(value), None)) not in seen:
        members = {name: each for name, each in vars(value).items() if not name.startswith("__")}
        inner = f"{value.__name__}."
        seen[key] = [each for each in members.values() if inspect.ismodule(each) and each.__name__.startswith(inner)]
        # A notebook's variables come and go.
        names = [name for name, each in members.items() if callable(each) or value.__name__ != "__main__"]
        yield from _globals(sorted(names), vars(value), seen)


def _passed_on(code: CodeType) -> set[str]:
    """The names that it uses for more than one attribute, such as `rules` in `getattr(rules, name)`."""
    names = {
        step.argval
        for step, then in pairwise(each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
        if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR")
        and (then.opname not in ("LOAD_ATTR", "LOAD_METHOD") or then.argval == "__dict__")
        and not (then.opname == "LOAD_CONST" and isinstance(then.argval, str) and then.argval.isupper())  # its state
    }
    return names.union(*(_passed_on(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _add_imported(source: str, home: Path, files: dict[Path, str]) -> None:
    """Adds the text of the user's modules that the code may import as it runs, and of those that they import."""
    patterns = [start.lstrip(".").replace(".", "/") + "*" for start in _IMPORT_CALL.findall(source)]
    patterns += _MODULE_FILE.findall(source)
    for package, names in _IMPORT.findall(source):
        modules = [package, *(f"{package}.{name}" for name in re.findall(r"\w[\w.]*", names))]
        patterns += [module.strip(".").replace(".", "/") for module in modules if module]
    for pattern in patterns:
        for base in (home,) if pattern == "*" else (home, *home.parents[:2], Path.cwd()):
            for file in (*base.glob(f"{pattern}.py"), *base.glob(f"{pattern}/*.py")):
                if file not in files and file.is_file() and is_users_own(str(file)):
                    files[file] = file.read_text(encoding="utf-8", errors="replace")
                    _add_imported(files[file], file.parent, files)


def _names_of_defaults(function: Any) -> set[str]:
    """Such as `WORDS` in `def has(text, words=WORDS)`."""
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    lists = [default for default in defaults if isinstance(default, list | set | dict)]
    return {name for name, value in list(function.__globals__.items()) if any(value is each for each in lists)}


def _class_attributes(kind: type) -> str:
    """Their statements, which may refer to globals and to other classes."""
    with suppress(SyntaxError, IndexError, AttributeError):
        body = ast.parse(_source(kind)).body[0].body  # type: ignore[attr-defined]
        return " ".join(ast.unparse(part) for part in body if isinstance(part, ast.Assign | ast.AnnAssign))
    return ""


def _local_imports(function: Any) -> Iterator[str]:
    """The user's modules that it imports when it is called, each as a whole."""
    home = Path(function.__code__.co_filename).parent
    for name in (
        step.argval for step in dis.get_instructions(function) if step.opname in ("IMPORT_NAME", "IMPORT_FROM")
    ):
        for module in (base / name.replace(".", "/") for base in (home, *home.parents[:2]) if name):
            files = [module.parent / f"{module.name}.py", *sorted(module.glob("*.py"))]
            yield from (file_digest(file) for file in files if file.is_file() and is_users_own(str(file)))


def _globals(names: list[str], namespace: dict[str, Any], seen: _Seen) -> Iterator[str]:
    for name in (name for name in names if name in namespace):
        value = namespace[name]
        if inspect.ismodule(value):
            if _is_own(value) and (key := (id(value), *names, None)) not in seen:
                seen[key] = value
                yield from _globals(names, vars(value), seen)
        elif callable(value):
            yield from _parts(value, seen)
            if getattr(value, "__qualname__", None) != name:  # it was built, as in `scan = Scanner(["word"])`
                yield from _assignments(name, namespace, seen)
        else:
            # As written, since a list or a counter may have changed while an earlier run used it.
            yield from _assignments(name, namespace, seen) or _parts(value, seen)
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
            for function in list(filter(callable, items)):  # a decorator may have listed them
                yield from _parts(function, seen)


def _assignments(name: str, namespace: dict[str, Any], seen: _Seen) -> list[str]:
    """The statements that set or fill a global, here or where it was imported from, with all that those refer to."""
    try:
        statements = _statements(inspect.getsource(sys.modules[namespace["__name__"]]))
    except (KeyError, OSError, TypeError, SyntaxError):
        return []
    if (key := (id(namespace), name)) in seen:
        return [name]
    seen[key] = namespace.get(name)
    found = []
    for statement in (part for whole in statements for part in (whole.body if isinstance(whole, ast.Try) else [whole])):
        if isinstance(statement, ast.ImportFrom):
            module = "." * statement.level + (statement.module or "")
            origin = None
            with suppress(ImportError):  # a relative import in a `try`, for when the module is in a package
                origin = sys.modules.get(resolve_name(module, namespace.get("__package__")))
            for alias in statement.names:
                if alias.name == "*" or (alias.asname or alias.name) == name:
                    found += (
                        _assignments(alias.name.strip("*") or name, vars(origin), seen)
                        if origin and _is_own(origin)
                        else []
                    )
        elif _changes(statement, name, namespace):
            found.append(source := ast.unparse(statement))
            used = {getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(statement)}
            found += map(str, _globals(sorted(used - {name}), namespace, seen))
            if _READING.search(source := "\n".join(found)):  # such as a list of forbidden words
                home = Path(namespace.get("__file__") or "_").absolute().parent
                found += sorted({file_digest(Path(file)) for file in files_named(source, home)})
    return found


@lru_cache(maxsize=32)
def _statements(source: str) -> list[ast.stmt]:
    return ast.parse(source).body


def _changes(statement: ast.stmt, name: str, namespace: dict[str, Any]) -> bool:
    """Whether it assigns to the global, or is only a call of its method or of a function that refers to it."""
    if isinstance(statement, _DEFINITIONS) or "__name__" in ast.unparse(getattr(statement, "test", ast.Pass())):
        return False
    for node in ast.walk(statement):
        target = node.value.func if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else node
        if target is node and not isinstance(getattr(node, "ctx", None), ast.Store):
            continue
        while isinstance(target, ast.Attribute | ast.Subscript | ast.Call):
            target = target.func if isinstance(target, ast.Call) else target.value
        code = getattr(namespace.get(found := getattr(target, "id", "")), "__code__", None)
        if found == name or (code and name in _names(code)):
            return True
    return False


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _source(code: Any) -> str:
    """Without comments or layout. Code with no source, as typed at a prompt, is told by its names and constants."""
    try:
        source = textwrap.dedent(inspect.getsource(code))
    except (OSError, TypeError):
        compiled = code if isinstance(code, CodeType) else None
        return repr([compiled.co_names, *filter(_is_constant, compiled.co_consts)]) if compiled else ""
    try:
        return ast.unparse(ast.parse(source))
    except SyntaxError:  # a lambda in the middle of a statement
        return source


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, str | bytes | int | float | re.Pattern | None)


def _is_own_code(code: Any) -> bool:
    home = code.__globals__.get("__name__") if inspect.isfunction(code) else None  # `wraps` copies `__module__`
    home = home or getattr(code, "__module__", None)
    return not (module := sys.modules.get(home or "")) or _is_own(module)


def _is_own(module: Any) -> bool:
    file = getattr(module, "__file__", None)
    return is_users_own(file) if file else module.__name__ == "__main__"
