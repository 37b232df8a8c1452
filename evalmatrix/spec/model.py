"""A language model, as an experiment names it."""

import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from evalmatrix.spec.strict import Code, Count, Name, Positive, Strict, is_import_name, name_of, problem

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
HUMAN = "human"  # as the `user`, a person at the keyboard
LOCAL = "local/"  # before a GGUF file that runs in this process


class Price(Strict):
    """US dollars for a million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cached: float | None = Field(None, ge=0)

    def of(self, tokens_in: int, tokens_cached: int, tokens_out: int) -> float:
        cached = self.input if self.cached is None else self.cached
        return ((tokens_in - tokens_cached) * self.input + tokens_cached * cached + tokens_out * self.output) / 1e6


class Model(Strict):
    name: Name
    base_url: str | None = None
    api_key_env: Name | None = None
    api_key_header: Name | None = Field(None, description="The header for the key, in place of a bearer token")
    params: dict[str, Any] = {}
    timeout: Positive = Field(300, description="Seconds for one call")
    retries: int = Field(4, ge=0, description="Further tries after a server error or a dropped connection")
    price: Price | None = None
    concurrency: Count | None = None
    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None
    function: Code | None = Field(None, description="A function from messages to text, in place of a provider")

    @property
    def is_human(self) -> bool:
        return self.name == HUMAN and self.base_url is None and self.function is None

    @model_validator(mode="after")
    def _check_route(self) -> Self:
        if self.base_url is not None:
            url = urlsplit(self.base_url)
            if url.scheme not in ("http", "https") or not url.hostname:
                raise problem("`base_url` must be an http:// or https:// address", "base_url")
            if url.username or url.password:
                raise problem("keep credentials out of `base_url`: name a variable in `api_key_env`", "base_url")
        if self.api_key_env and not self.api_key_env.isidentifier():
            raise problem("`api_key_env` is the name of an environment variable, not the key", "api_key_env")
        if self.api_key_header and not (self.base_url and self.api_key_env):
            raise problem("`api_key_header` needs `base_url` and `api_key_env`", "api_key_header")
        if self.api_key_header and not HEADER_NAME.fullmatch(self.api_key_header):
            raise problem("this is not a header's name", "api_key_header")
        if "api_key" in self.params:
            raise problem("keep the key out of the experiment: name its variable in `api_key_env`", "params")
        if self.params.get("stream"):
            raise problem("replies are read whole: remove `stream`", "params")
        return self


def _as_model(value: Any) -> Any:
    if callable(value) or (isinstance(value, str) and is_import_name(value)):
        return {"name": name_of(value), "function": value}
    return {"name": value} if isinstance(value, str) else value


ModelLike = Annotated[Model, BeforeValidator(_as_model, json_schema_input_type=str | Model)]
