"""What every adapter provides."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from evalmatrix.agents.session import Session
from evalmatrix.llm.client import Models
from evalmatrix.messages import Chat
from evalmatrix.messages.responses import Usage
from evalmatrix.spec.model import Price
from evalmatrix.spec.scenario import Scenario
from evalmatrix.usercode.arguments import check_arguments, with_arguments
from evalmatrix.usercode.calls import Caller

# Most providers refuse a chat that no user has opened.
_JOINED = {"role": "user", "content": "(The user has joined the chat and waits for your greeting.)"}


class AgentError(Exception):
    """The agent failed in a way that the message explains by itself."""


class Connection(ABC):
    """One execution's own use of the agent: its instance or history, its set-up and its teardown."""

    # Set by a connection that times itself: the seconds that the last turn took, without our own waiting.
    seconds: float | None = None

    def __init__(self, session: Session, caller: Caller, build: Callable[..., Any] | None = None) -> None:
        self.session, self.caller, self._build = session, caller, build
        self.instance: Any = None  # the user's own object, which a Python check gets
        self.leftovers: dict[str, str] = {}  # of all its turns so far

    async def set_up(self) -> None:
        if self._build is not None:
            self.instance = await self.call(self._build)
        await self._hook("setup")

    async def tear_down(self) -> None:
        await self._hook("teardown")

    @abstractmethod
    async def play(self, messages: list[Chat]) -> None:
        """Has the agent answer. Raises DeadlineError when the turn's time is up."""

    def take_steps(self) -> list[Any]:
        """What the agent said and did in the turn, however it ended. Called once for each `play`."""
        return self.session.take_steps()

    async def call(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Calls the user's code, with the session if it asks for one."""
        return await self.caller.call(with_arguments(function, *args, session=self.session), **options)

    def count(self, usage: Usage, model: Any, price: Price | None = None) -> None:
        """Records one of the agent's own model calls. Without a price, its cost is what the provider stated."""
        cached = usage.tokens_cached
        cost = price.of(usage.tokens_in, cached, usage.tokens_out) if price else usage.cost
        self.session.report_usage(
            usage.tokens_in, usage.tokens_out, tokens_cached=cached, cost=cost, model=model or "agent"
        )

    async def _hook(self, name: str) -> None:
        if inspect.isroutine(hook := getattr(self.instance, name, None)):
            await self.call(hook)


class Adapter(ABC):
    """One agent of an experiment. It is shared by all executions, and opens a `Connection` for each."""

    what = "agent"  # its name in messages
    tools: list[str] | None = None  # None if only the experiment can tell
    shows_tool_calls = True
    concurrency: int | None = None  # the cap on turns at once, unless the experiment sets one
    endpoint: str | None = None  # agents with the same endpoint share that cap

    def connect(self, models: Models, scenarios: Sequence[Scenario], timeout: float) -> None:  # noqa: B027
        """Refuses now whatever would fail every case, such as a missing key."""

    @abstractmethod
    def open(self, session: Session, caller: Caller) -> Connection: ...

    @abstractmethod
    def describe(self) -> str:
        """What the agent is for, as told to a model that writes scenarios."""

    def code(self) -> str:
        """The agent's source or instructions. A run is resumed only if they are unchanged."""
        return self.describe()


def check_builder(build: Any, what: str) -> None:
    """Refuses a class or function that cannot make an execution's own object."""
    check_arguments(build, 0, ["session"], f"{what} must be built with no arguments, or only a session")


def source_of(target: Any) -> str:
    """The source of a function, or of a class and its bases. It leaves out what they call or read."""
    target = getattr(target, "func", target)  # of a partial
    owner = target if inspect.isclass(target) or inspect.isroutine(target) else type(target)
    sources = []
    for part in owner.__mro__[:-1] if inspect.isclass(owner) else [owner]:
        try:
            sources.append(inspect.getsource(part))
        except (OSError, TypeError, SyntaxError):
            continue
    return "\n".join(sources)


def description(instructions: Iterable[Any], tools: Mapping[str, str | None]) -> str:
    """Instructions may be texts, or functions that write them."""
    texts = [text if isinstance(text, str) else source_of(text) for text in instructions if text]
    listed = [f"- {name}: {' '.join((about or '').split())}".removesuffix(": ") for name, about in tools.items()]
    sections = {"Instructions": "\n\n".join(texts), "Tools": "\n".join(listed)}
    return "\n\n".join(f"{title}:\n{text}" for title, text in sections.items() if text)


def opened_by_user(messages: list[Chat]) -> list[Chat]:
    """The messages, after a line that says the user has joined if the agent is to speak first."""
    return messages if messages and messages[0]["role"] == "user" else [_JOINED, *messages]
