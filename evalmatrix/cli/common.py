"""The application object, and the options that several commands share."""

import json
import logging
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120, "help_option_names": ["--help", "-h"]},
    # Typer's own tracebacks print local variables, which can hold keys.
    pretty_exceptions_enable=False,
)


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


LogLevelOption = Annotated[LogLevel, typer.Option(case_sensitive=False, help="`debug` adds the agent's tracebacks.")]
STORE = Path("results.duckdb")
StoreOption = Annotated[Path, typer.Option("--store", help="The DuckDB file of results.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunArgument = Annotated[str, typer.Argument(metavar="[RUN]", help="A run id, a unique prefix of one, or 'latest'.")]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"evalmatrix {metadata.version('evalmatrix')}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Test conversational AI agents: every persona against every scenario, audited every turn."""


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, default=str, allow_nan=False))


def model_option(name: str | None, base_url: str | None) -> Any:
    """A model named on the command line, as an experiment would hold it."""
    from evalmatrix.spec.strict import is_import_name

    return {"name": name, "base_url": base_url} if name and base_url and not is_import_name(name) else name


def start_logging(level: LogLevel) -> None:
    """Only for evalmatrix: the debug logs of HTTP clients hold keys."""
    logger = logging.getLogger("evalmatrix")
    logger.handlers, logger.propagate = [_SafeHandler()], False
    logger.setLevel(level.upper())


class _SafeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from evalmatrix.render.console import printable
        from evalmatrix.secrets import scrub

        print(f"{record.levelname.lower()}: {printable(scrub(self.format(record)))}", file=sys.stderr)
