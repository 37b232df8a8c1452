"""API keys, from the environment or a `.env` file."""

import os

from evalmatrix.errors import InputError
from evalmatrix.secrets import remember
from evalmatrix.spec.model import Model


class MissingKeyError(InputError):
    """Only a dry run can do without it."""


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


def key_header(model: Model) -> dict[str, str]:
    """The header that carries the named key: a bearer token, unless `api_key_header` names another."""
    key = named_key(model)
    if key is None:
        return {}
    return {model.api_key_header: key} if model.api_key_header else {"Authorization": f"Bearer {key}"}
