"""The `evalmatrix` command. Command modules import the library only when they run, so that help is instant."""

import gc
import importlib
import os
import sys
import threading

from evalmatrix.cli.common import app, print_problem
from evalmatrix.errors import EvalmatrixError

_EXIT_PATIENCE = 3  # seconds
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # commands make many objects and little garbage

# Each adds its commands to `app`, and help lists them in this order.
for _name in ("init", "run", "browse", "analyze", "report", "merge", "improve", "audit", "trust"):
    importlib.import_module(f"{__name__}.{_name}")


def main() -> None:
    """The program. Whatever changes the whole process belongs here, and never in the library."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    code = invoke(sys.argv[1:])
    calls = sys.modules.get("evalmatrix.usercode.calls")
    if calls and calls.abandoned.is_set():
        # Python waits at exit for every thread pool, and a hung agent may be stuck in one of its own.
        sys.stdout.flush()
        timer = threading.Timer(_EXIT_PATIENCE, os._exit, [code])
        timer.daemon = True
        timer.start()
    sys.exit(code)


def invoke(arguments: list[str]) -> int:
    """Runs one command, and returns its exit code."""
    try:
        app(arguments, prog_name="evalmatrix")
    except SystemExit as leaving:
        return int(leaving.code or 0)
    except EvalmatrixError as error:
        print_problem("error", str(error))
        return 2
    return 0
