"""API keys, from the environment or a `.env` file."""

import os
from pathlib import Path

from evalmatrix.errors import InputError
from evalmatrix.secrets import remember, remember_environment
from evalmatrix.spec.model import Model


class MissingKeyError(InputError):
    """Only a dry run can do without it."""


def load_environment(folder: Path) -> None:
    """Adds the `.env` files beside the experiment and in the working folder. What is already set wins."""
    for file in dict.fromkeys((folder.resolve() / ".env", Path.cwd() / ".env")):
        if file.is_file():
            from dotenv import load_dotenv

            try:
                load_dotenv(file, encoding="utf-8-sig")
            except (OSError, ValueError) as error:
                raise InputError(f"cannot read {file}: save it as UTF-8 ({type(error).__name__})") from None
    remember_environment(os.environ)


def named_key(model: Model) -> str | None:
    """The key in the model's `api_key_env`, if it names one."""
    if model.api_key_env is None:
        return None
    key = os.environ.get(model.api_key_env, "").strip()
    if not key:
        raise MissingKeyError(f"model {model.name} needs {model.api_key_env}: set it in the environment or in .env")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{model.api_key_env} holds characters that an API key cannot have")
    remember(key)
    return key
