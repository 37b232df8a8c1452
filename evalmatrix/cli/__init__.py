"""The `evalmatrix` command. Command modules import the library only when they run, so that help is instant."""

import importlib
import os
import sys
import threading

from evalmatrix.cli.common import app
from evalmatrix.errors import EvalmatrixError

_EXIT_PATIENCE = 3  # seconds

# Each adds its commands to `app`, and help lists them in this order.
for _name in ("init", "run", "browse", "analyze", "report", "merge", "improve", "audit", "trust", "schema"):
    importlib.import_module(f"{__name__}.{_name}")


def main() -> None:
    """The program. Whatever changes the whole process belongs here, and never in the library."""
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
        from evalmatrix.render.console import printable
        from evalmatrix.secrets import scrub

        print(f"error: {printable(scrub(str(error)))}", file=sys.stderr)
        return 2
    return 0
