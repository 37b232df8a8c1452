"""The options of the commands that have a model read finished conversations."""

from typing import Annotated, Any

from typer import Option

from evalmatrix.cli.common import model_option
from evalmatrix.errors import InputError

JudgeOption = Annotated[str | None, Option("--judge", "--model", help="The model that judges.")]
BaseUrlOption = Annotated[str | None, Option(help="The OpenAI-protocol endpoint of that model.")]
KeyOption = Annotated[str | None, Option(metavar="NAME", help="The environment variable that holds its key.")]
RedactOption = Annotated[
    str | None, Option(help="A function, as module:attribute, that cleans each text before it is sent or stored.")
]
ConcurrencyOption = Annotated[int | None, Option(help="A cap on conversations at once.  [default: 256]")]


def judge_of(name: str | None, base_url: str | None, api_key_env: str | None) -> Any:
    if (base_url or api_key_env) and not name:
        raise InputError("--base-url and --api-key-env need the model's name too: add --judge")
    if api_key_env:
        return {"name": name, "base_url": base_url, "api_key_env": api_key_env}
    return model_option(name, base_url)
