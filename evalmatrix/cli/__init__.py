"""The `evalmatrix` command. Command modules import the library only when they run, so that help is instant."""

import gc
import importlib
import os
import sys
import threading
import traceback
from io import TextIOWrapper

import typer

from evalmatrix.cli.common import app, print_problem
from evalmatrix.cli.signals import stop_gracefully_on_signals
from evalmatrix.errors import EvalmatrixError

_EXIT_PATIENCE = 3  # seconds
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # commands make many objects and little garbage

# Each adds its commands to `app`, and help lists them in this order.
for _name in ("init", "run", "explore", "browse", "view", "analyze", "report", "merge", "improve", "audit", "trust"):
    importlib.import_module(f"{__name__}.{_name}")


def main() -> None:
    """The program. Whatever changes the whole process belongs here, and never in the library."""
    stop_gracefully_on_signals()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):  # a name may have letters that the console's encoding lacks
            stream.reconfigure(errors="backslashreplace")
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
    """Runs one command, and returns its exit code. Only a verdict gives 1, which says that the agent failed."""
    try:
        app(arguments, prog_name="evalmatrix")
    except SystemExit as leaving:
        if isinstance(leaving.code, str):
            print_problem("error", leaving.code)
            return 2
        # Typer and rich also leave with 1 when a pipe closes or input ends.
        return 2 if leaving.code == 1 and not isinstance(leaving.__context__, typer.Exit) else leaving.code or 0
    except EvalmatrixError as error:
        print_problem("error", str(error))
        return 2
    except BaseException as error:
        print_problem("traceback", traceback.format_exc().rstrip())
        print_problem(
            "error",
            f"evalmatrix itself failed ({type(error).__name__}), which says nothing about the agent. Any finished "
            "conversations are in the store, and `--resume` goes on from them. Please report the traceback above.",
        )
        return 2
    return 0
