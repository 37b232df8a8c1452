"""Whether a Python check looks at the agent's state, which a stored conversation does not hold."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from evalmatrix.usercode.fingerprint import code_of, data_files
from evalmatrix.usercode.reads import STATE_SUFFIXES

_ASKS_A_SERVICE = re.compile(
    r"\.(?:execute|cursor|find_one|fetchrow)\(|\b(?:requests|httpx|aiohttp|redis|boto3)\.|\b(?:urlopen|read_sql)\("
)
_PART = r"(?:\.\w+|\[[^\n=]*\])"
_CHANGE = rf"(?:{_PART}*\.(?:append|add|extend|update|pop|remove|clear|insert|setdefault)\(|{_PART}+ [-+|]?= )"


class AgentState:
    def __init__(self, folder: Path, files: Iterable[str]) -> None:
        """`files` are those that a run imported or read, and did not write."""
        self._folder, self._unwritten = folder, {(folder / name).resolve() for name in files}
        self._functions: list[str] = []
        self._modules: dict[str, str] = {}
        for file in (file for file in self._unwritten if file.suffix == ".py"):
            with suppress(OSError, SyntaxError, ValueError):
                tree = ast.parse(file.read_bytes())
                self._modules[file.stem] = ast.unparse(tree)
                self._functions += map(ast.unparse, _definitions(tree))

    def is_read_by(self, check: Any, arguments: Any) -> bool:
        """Through a database or a service, a global that other code changes, or a file that the run wrote."""
        code = code_of(check)
        others = "\n".join(function for function in self._functions if function not in code)
        return (
            bool(_ASKS_A_SERVICE.search(code))
            or _shares_a_global(code, others)
            or self._reads_file(check, arguments, others)
        )

    def _reads_file(self, check: Any, arguments: Any, others: str) -> bool:
        home = getattr(check, "__module__", "").rpartition(".")[2]
        others += "\n".join(source for name, source in self._modules.items() if name != home)
        files = (file for file in data_files(check, arguments, self._folder) if file.suffix in STATE_SUFFIXES)
        return any(file.resolve() not in self._unwritten and file.name in others for file in files)


def _definitions(module: ast.Module) -> list[ast.stmt]:
    """But for those that it calls or decorates with as it is imported, which fill a registry and no state."""
    kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    definitions = [node for node in module.body if isinstance(node, kinds)]
    calls = [node.value for node in module.body if isinstance(node, ast.Expr)]
    calls += [decorator for node in definitions for decorator in node.decorator_list]
    used = {ast.unparse(call).partition("(")[0] for call in calls}
    return [node for node in definitions if node.name not in used]


def _shares_a_global(code: str, others: str) -> bool:
    changes_itself = re.search(rf"\bself\.\w+(?:{_CHANGE}| [-+]= )", code)
    for name, value in re.findall(r"(?m)^(\w+)(?:: [^=\n]+)? = (.*)", code):
        is_object = changes_itself and re.match(r"[\w.]*[A-Z]\w*\(", value)
        use = r"\.\w+\(" if is_object else r" [-+]= "
        if re.search(rf"\b{name}(?:{_CHANGE}|{use})|\bglobal .*\b{name}\b|\w\.{name} = ", others):
            return True
    return False
