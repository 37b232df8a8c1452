"""The agent under test, as an experiment names it."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

from evalmatrix.spec.model import HEADER_NAME, ModelLike, Price
from evalmatrix.spec.strict import Code, Count, Name, Strict, is_import_name, name_of, problem
from evalmatrix.spec.template import AGENT_VALUES, check_template, placeholders

# By the name of a base class, so that recognising an object imports no framework.
_FRAMEWORKS = {
    ("langchain_core", "Runnable"): "langchain",
    ("agents", "Agent"): "openai_agents",
    ("pydantic_ai", "AbstractAgent"): "pydantic_ai",
}


def framework_of(target: object) -> str | None:
    bases = ((base.__module__.partition(".")[0], base.__name__) for base in type(target).__mro__)
    return next((_FRAMEWORKS[base] for base in bases if base in _FRAMEWORKS), None)


def check_url(url: str) -> str:
    parts = urlsplit(url)
    if not url.startswith("${") and (parts.scheme not in ("http", "https") or not parts.hostname):
        raise ValueError("expected an http:// or https:// address")
    if "@" in parts.netloc:
        raise ValueError("keep credentials out of the address: send them in `headers`, as ${VARIABLE}")
    if "{{" in parts.netloc:
        raise ValueError("a {{placeholder}} cannot choose the host")
    return url


def _compiles(path: str) -> str:
    import jmespath

    try:
        jmespath.compile(path)
    except ValueError:
        raise ValueError(f"{path!r} is not a JMESPath, such as data.reply or choices[0].text") from None
    return path


JsonPath = Annotated[Name, AfterValidator(_compiles), Field(description="A JMESPath into the response")]


class HttpRequest(Strict):
    url: Annotated[Name, AfterValidator(check_url)]
    method: Literal["POST", "PUT", "PATCH", "GET", "DELETE"] = "POST"
    body: dict[str, Any] | list[Any] | None = None

    @model_validator(mode="after")
    def _check_placeholders(self) -> Self:
        for key in ("url", "body"):
            check_template(getattr(self, key), AGENT_VALUES, key)
        return self


class HttpAgent(HttpRequest):
    """A service. With neither `body` nor `reply` it speaks OpenAI's chat protocol."""

    headers: dict[Name, str] = {}
    api_key_env: Name | None = None
    model: Name | None = None
    version: Name | None = Field(None, description="Any text that changes when the service does")
    reply: JsonPath | None = None
    tool_calls: JsonPath | None = None
    ignore: list[Name] | None = Field(None, description="Keys to leave out of each response, at any depth")
    session_id: JsonPath | None = None
    usage: JsonPath = "usage"
    price: Price | None = None
    setup: HttpRequest | None = None
    teardown: HttpRequest | None = None

    @model_validator(mode="after")
    def _check_protocol(self) -> Self:
        check_template(self.headers, ("session_id", "setup", "turn"), "headers")
        for name, value in self.headers.items():
            if not HEADER_NAME.fullmatch(name):
                raise problem("this is not a header's name", "headers", name)
            if not value.isprintable():
                raise problem("a header cannot hold a line break or a control character", "headers", name)
        sent = placeholders([self.url, self.body])
        if not self.speaks_openai and not {"message", "messages"}.intersection(sent):
            raise problem("the agent would never hear the user: put {{message}} or {{messages}} in `body`", "body")
        if self.api_key_env and not self.api_key_env.isidentifier():
            raise problem("`api_key_env` is the name of an environment variable, not the key", "api_key_env")
        return self

    @property
    def speaks_openai(self) -> bool:
        return self.body is None and self.reply is None and self.method == "POST"


class TextFile(Strict):
    file: Path


def _as_system(value: Any) -> Any:
    if isinstance(value, Path):
        return TextFile(file=value)
    return value if isinstance(value, str) else TextFile.model_validate(value)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) or callable(value) else value


class PromptedAgent(Strict):
    """A model with instructions and tools."""

    model: ModelLike
    system: Annotated[str | TextFile, BeforeValidator(_as_system)] = ""
    tools: Annotated[list[Code], BeforeValidator(_as_list, json_schema_input_type=str | list[str])] = []
    max_steps: Count = Field(25, description="The most model calls in one turn")


def _framework_object(value: Any) -> Any:
    if framework_of(value) or (isinstance(value, str) and is_import_name(value)):
        return value
    raise ValueError("expected a LangChain, OpenAI Agents SDK or Pydantic AI agent, or its `module:attribute` name")


class FrameworkAgent(Strict):
    """A framework's own object, with what it needs for each execution."""

    use: Annotated[
        Any, PlainValidator(_framework_object, json_schema_input_type=str), PlainSerializer(name_of, when_used="json")
    ]
    context: Code | None = Field(None, description="Builds the run's context or dependencies for each execution")
    price: Price | None = None


def _as_agent(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("http://", "https://")):
        value = {"url": value}
    if isinstance(value, dict):
        return max(_DECLARED, key=lambda kind: _fit(kind, value)).model_validate(value)
    if isinstance(value, _DECLARED) or callable(value) or framework_of(value):
        return value
    if isinstance(value, str) and is_import_name(value):
        return value
    raise ValueError(
        "expected a function, class or framework agent, its `module:attribute` name, an http:// address, "
        "or a mapping with `url` or `model`"
    )


def _fit(kind: type[Strict], keys: dict[str, Any]) -> tuple[int, bool]:
    """How well the keys fit a kind of agent. The best fit validates them, so a misspelt `url` is named as one."""
    required = all(name in keys for name, field in kind.model_fields.items() if field.is_required())
    return len(keys.keys() & kind.model_fields.keys()), required


def _as_data(agent: Any) -> Any:
    return agent.model_dump(mode="json", fallback=name_of) if isinstance(agent, _DECLARED) else name_of(agent)


_DECLARED: tuple[type[Strict], ...] = (PromptedAgent, HttpAgent, FrameworkAgent)
AgentLike = Annotated[
    Any,
    PlainValidator(_as_agent, json_schema_input_type=str | HttpAgent | PromptedAgent | FrameworkAgent),
    PlainSerializer(_as_data, when_used="json"),
]
