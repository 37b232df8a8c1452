"""The application object, and the options that several commands share."""

import inspect
import json
import logging
import sys
from collections.abc import Callable
from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import typer

from evalmatrix.errors import InputError
from evalmatrix.options import Flag, parameters_of
from evalmatrix.secrets import scrub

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
ExperimentArgument = Annotated[
    Path, typer.Argument(help="An experiment file, its folder, or another tool's scenario files.")
]
AgentOption = Annotated[
    str | None, typer.Option(help="The agent to test: module:attribute, or an OpenAI-protocol URL.")
]
RolesModelOption = Annotated[str | None, typer.Option(help="The model that plays the user and judges.")]
RolesJudgeOption = Annotated[str | None, typer.Option(help="The model that judges.")]
RolesBaseUrlOption = Annotated[str | None, typer.Option(help="The OpenAI-protocol endpoint of the models named here.")]
MaxTurnsOption = Annotated[int | None, typer.Option(help="The most turns in one conversation.")]
StoreOption = Annotated[Path, typer.Option("--store", help="The DuckDB file of results.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunArgument = Annotated[str, typer.Argument(metavar="[RUN]", help="A run id, a unique prefix of one, or 'latest'.")]

JudgeOption = Annotated[str | None, typer.Option("--judge", "--model", help="The model that judges.")]
BaseUrlOption = Annotated[str | None, typer.Option(help="The OpenAI-protocol endpoint of that model.")]
KeyOption = Annotated[str | None, typer.Option(metavar="NAME", help="The environment variable that holds its key.")]
RedactOption = Annotated[
    str | None, typer.Option(help="A function, as module:attribute, that cleans each text before it is sent or stored.")
]
F = TypeVar("F", bound=Callable[..., None])


def _print_version(asked: bool) -> None:
    if asked:
        print(f"evalmatrix {metadata.version('evalmatrix')}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Test conversational AI agents: every persona against every scenario, audited every turn."""


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, default=str, allow_nan=False))


def with_flags(command: F) -> F:
    """Gives a command that takes `**options: Unpack[...]` a flag for each of those options."""
    own, options = parameters_of(command)
    flags = []
    for option in options:
        for flag in (note for note in getattr(option.annotation, "__metadata__", ()) if isinstance(note, Flag)):
            kind = (get_args(option.annotation.__origin__) or (bool,))[0]
            name = flag.name or f"--{option.name.replace('_', '-')}"
            typed = typer.Option(name, help=flag.help, metavar=flag.metavar)
            flags.append(option.replace(annotation=Annotated[kind if kind is bool else kind | None, typed]))
    command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags)}
    return command


def model_option(name: str | None, base_url: str | None, api_key_env: str | None = None, flag: str = "--model") -> Any:
    """A model named on the command line, as an experiment would hold it."""
    from evalmatrix.spec.strict import is_import_name  # pydantic

    if not (base_url or api_key_env):
        return name
    if not name:
        raise InputError(f"{'--base-url' if base_url else '--api-key-env'} needs the model's name too: add {flag}")
    if is_import_name(name):
        return name
    return {"name": name, "base_url": base_url} | ({"api_key_env": api_key_env} if api_key_env else {})


def role_options(base_url: str | None, **roles: str | None) -> dict[str, Any]:
    """`--model`, `--user` and `--judge`, as the keys of an experiment that they replace."""
    model_option(next(filter(None, roles.values()), None), base_url, flag="--model, --user or --judge")
    return {role: model_option(name, base_url) for role, name in roles.items() if name}


def start_logging(level: LogLevel) -> None:
    """Only for evalmatrix: the debug logs of HTTP clients hold keys."""
    logger = logging.getLogger("evalmatrix")
    logger.handlers, logger.propagate = [_SafeHandler()], False
    logger.setLevel(level.upper())


class _SafeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name not in ("evalmatrix.coverage", "evalmatrix.cap"):  # a command's last lines say these
            print_problem(record.levelname.lower(), self.format(record))


def print_problem(kind: str, text: str) -> None:
    from evalmatrix.render.console import printable  # rich

    print(f"{kind}: {printable(scrub(text))}", file=sys.stderr)
