"""A digest of a function together with the user's own functions and constants that it refers to.

Unlike a digest of its file, it stays the same when only an agent in that file is edited.
"""

import ast
import dis
import inspect
import re
import sys
import textwrap
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from importlib.util import resolve_name
from pathlib import Path
from tempfile import gettempdir
from types import CodeType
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


class _Held(str):
    """A part that is a value which the code holds, and may be its state."""


def fingerprint(target: Any) -> str:
    return _digest(_parts(target, set()))


@once_per_call
def code_of(target: Any) -> str:
    return "\n".join(_parts(target, set()))


@once_per_call
def check_fingerprint(target: Any) -> str:
    """With all that it was built with, such as a list of words or a limit: unlike an agent, a check keeps no state."""
    variables = settings_among(variables_named(code := code_of(target)))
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
    code = _digest(part for part in _parts(target, set()) if not isinstance(part, _Held))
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


def _parts(value: Any, seen: set[Any]) -> Iterator[str]:
    if _is_constant(value):
        yield _Held(repr(value))
        return
    if id(value) in seen:
        return
    seen.add(id(value))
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


def _code_parts(code: Any, seen: set[Any]) -> Iterator[str]:
    home = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None)  # `wraps` copies this
    if (module := sys.modules.get(home or "")) and not _is_own(module):
        return
    yield _source(getattr(code, "__code__", code))
    if inspect.isclass(code):
        if module:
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


def _globals(names: list[str], namespace: dict[str, Any], seen: set[Any]) -> Iterator[str]:
    for name in (name for name in names if name in namespace):
        value = namespace[name]
        if inspect.ismodule(value):
            if _is_own(value) and id(value) not in seen:
                yield from _globals(names, vars(value), seen | {id(value)})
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


def _assignments(name: str, namespace: dict[str, Any], seen: set[Any]) -> list[str]:
    """The statements that set or fill a global, here or where it was imported from, with all that those refer to."""
    try:
        statements = _statements(inspect.getsource(sys.modules[namespace["__name__"]]))
    except (KeyError, OSError, TypeError, SyntaxError):
        return []
    if (key := (id(namespace), name)) in seen:
        return [name]
    seen.add(key)
    found = []
    for statement in (part for whole in statements for part in (whole.body if isinstance(whole, ast.Try) else [whole])):
        if isinstance(statement, ast.ImportFrom):
            module = "." * statement.level + (statement.module or "")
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
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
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


def _is_own(module: Any) -> bool:
    file = getattr(module, "__file__", None)
    return is_users_own(file) if file else module.__name__ == "__main__"
