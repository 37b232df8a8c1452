"""Whether a Python check looks at the agent's state, which a stored conversation does not hold."""

import ast
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from evalmatrix.usercode.arguments import positional_parameters
from evalmatrix.usercode.fingerprint import code_of, data_files
from evalmatrix.usercode.reads import file_digest

_ASKS_A_SERVICE = re.compile(
    r"\.(?:execute|cursor|find_one|fetchrow)\(|\b(?:urlopen|read_sql)\("
    r"|\b(?:requests|httpx|aiohttp|redis|boto3)\.(?:get|post|request|client|resource|from_url|[A-Z]\w+)\("
)
_CHANGE = r"\.(?:append|add|extend|update|pop|remove|clear|insert|setdefault)\(|(?:\[.*\])? [-+|]?= "
_CANNOT_CHANGE = re.compile(
    r"(?:re\.compile|frozenset|logging\.getLogger|os\.(?:getenv|path)|os\.environ)\b|\w+ / |f?['\"]"
    r"|(?:\w+\.)?(?:Path|Decimal|date|datetime|timedelta|dedent|int|float|str)\(|\(.*\)\.read_text\("
)


class AgentState:
    def __init__(self, folder: Path, files: Mapping[str, str], agents: str) -> None:
        """`files` are the digests of those that a run imported or read, and `agents` names their code."""
        self._folder = folder
        self._digests = {(folder / name).resolve(): digest for name, digest in files.items()}
        modules: dict[Path, ast.Module] = {}
        for file in (file for file in self._digests if file.suffix == ".py"):
            with suppress(OSError, SyntaxError, ValueError):
                modules[file] = ast.parse(file.read_bytes())
        self._modules = _imported(modules, agents) or modules
        self._answers: dict[tuple[int, str], bool] = {}

    @cached_property
    def _sources(self) -> dict[Path, str]:
        return {file: ast.unparse(tree) for file, tree in self._modules.items()}

    @cached_property
    def _functions(self) -> list[str]:
        return [ast.unparse(node) for tree in self._modules.values() for node in _definitions(tree)]

    def is_read_by(self, check: Any, arguments: Any) -> bool:
        """Through a database or a service, or a global or a changed file that the agent's code names too."""
        if (key := (id(check), repr(arguments))) not in self._answers:
            code, home = code_of(check), sys.modules.get(getattr(check, "__module__", ""))
            functions = "\n".join(source for source in self._functions if source not in code)
            own = Path(getattr(home, "__file__", None) or "").resolve()
            whole = functions + "\n".join(source for file, source in self._sources.items() if file != own)
            files = (file.resolve() for file in data_files(check, arguments, self._folder) if file.name in whole)
            self._answers[key] = (
                bool(_ASKS_A_SERVICE.search(code))
                or _shares_a_global(code, functions)
                or any(self._digests.get(file) != file_digest(file) for file in files)
            )
        return self._answers[key]


def ignores_transcript(check: Any) -> bool:
    """Then it can only be about the end state."""
    first = positional_parameters(check)[:1]
    return bool(first) and len(re.findall(rf"\b{first[0].name}\b", code_of(check))) == 1


def _imported(modules: dict[Path, ast.Module], agents: str) -> dict[Path, ast.Module]:
    """Those that the agents are named in, and those that they import."""
    names, found = set(re.findall(r"(\w+)[.:]", agents)), dict[Path, ast.Module]()
    called = {file: file.parent.name if file.stem == "__init__" else file.stem for file in modules}
    while new := {file: tree for file, tree in modules.items() if file not in found and called[file] in names}:
        found |= new
        imports = (
            node for tree in new.values() for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)
        )
        names.update(re.findall(r"\w+", " ".join(map(ast.unparse, imports))))
    return found


def _definitions(module: ast.Module) -> list[ast.stmt]:
    """But for those that it calls or decorates with as it is imported, which fill a registry and no state."""
    kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    definitions = [node for node in module.body if isinstance(node, kinds)]
    calls = [node.value for node in module.body if isinstance(node, ast.Expr)]
    calls += [decorator for node in definitions for decorator in node.decorator_list]
    used = {ast.unparse(call).partition("(")[0] for call in calls}
    return [node for node in definitions if node.name not in used]


def _shares_a_global(code: str, others: str) -> bool:
    classes = re.findall(r"(?m)^class (\w+).*(?:\n(?:    .*)?)*?\n    \w+(?:: [^=\n]+)? = (?:[\[{0]|set\()", code)
    for name, value in re.findall(r"(?m)^(\w+)(?:: [^=\n]+)? = (.*)", code):
        changed = rf"\b(?:global|del) .*\b{name}\b|(?:\.|(?<![\w.])(?=\w+[.\[]))\b{name}(?:{_CHANGE})"
        if re.search(changed if _is_plain(value) else rf"\b{name}\b", others):
            return True
    return any(re.search(rf"\b{name}\b", others) for name in classes)


def _is_plain(value: str) -> bool:
    """A constant or a flat table of them, which code cannot change without that showing where it names it."""
    try:
        data = ast.literal_eval(value)
    except (SyntaxError, TypeError, ValueError):
        return _CANNOT_CHANGE.match(value) is not None
    if not isinstance(data, dict | list | set):
        return True
    return bool(data) and all(
        isinstance(item, str | int | float) for item in (data.values() if isinstance(data, dict) else data)
    )
