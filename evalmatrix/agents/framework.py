"""What the adapters of frameworks share."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from inspect import iscoroutinefunction, ismethod
from typing import Any

from evalmatrix.agents.base import Adapter, Connection, check_builder, description, opened_by_user
from evalmatrix.agents.session import Session
from evalmatrix.errors import InputError
from evalmatrix.llm.admission import playing
from evalmatrix.llm.prices import listed_price
from evalmatrix.messages import Chat
from evalmatrix.messages.leftovers import Unseen
from evalmatrix.messages.responses import Usage
from evalmatrix.spec.model import Price
from evalmatrix.usercode.calls import Caller
from evalmatrix.usercode.fingerprint import fingerprint

_IN_A_PLAIN_THREAD = (
    "was called in a thread that does not show which conversation it serves. "
    "Start it with `asyncio.to_thread`, or in a copy of the `contextvars`"
)
_in_a_turn: "set[FrameworkConnection]" = set()


class FrameworkAdapter(Adapter):
    """The framework's object serves every conversation. History and context belong to each connection."""

    connection_class: "type[FrameworkConnection]"

    def __init__(
        self, agent: Any, what: str, context: Callable[..., Any] | None = None, price: Price | None = None
    ) -> None:
        if context is not None:
            if not callable(context):
                raise InputError(f"{what}: `context` must be a class or a function, so that each execution has its own")
            check_builder(context, f"{what}: `context`")
        self.agent, self.what, self.context, self.price = agent, what, context, price
        self._about = self.find_tools()
        self.tools = None if self._about is None else list(self._about)

    @abstractmethod
    def find_tools(self) -> dict[str, str | None] | None:
        """Each tool's description by its name, or None if they cannot be found."""

    @abstractmethod
    def instructions(self) -> list[Any]: ...

    def open(self, session: Session, caller: Caller) -> Connection:
        return self.connection_class(self, session, caller)

    def describe(self) -> str:
        return description(self.instructions(), self._about or {})

    def code(self) -> str:
        functions = tuple(filter(callable, (*self.instructions(), self.context)))
        return self.describe() + fingerprint(functions)


class FrameworkConnection(Connection):
    def __init__(self, adapter: FrameworkAdapter, session: Session, caller: Caller) -> None:
        super().__init__(session, caller, adapter.context)
        self.adapter = adapter

    async def play(self, messages: list[Chat]) -> None:
        _in_a_turn.add(self)
        try:
            await self.caller.call(self.answer, opened_by_user(messages)[-1]["content"])
        finally:
            _in_a_turn.discard(self)

    @abstractmethod
    async def answer(self, text: str) -> None:
        """Runs the agent on the user's words, after the history that is kept in the framework's own form."""

    def doubt_checks_on(self, names: Iterable[str], reason: str) -> None:
        """Of functions that may have acted for the agent. They are no calls, and a check on one is unknown."""
        self.leftovers = self.leftovers | dict.fromkeys(names, Unseen(reason))

    def count_tokens(self, model: Any, tokens_in: int, cached: int, tokens_out: int) -> None:
        """Records one of the agent's model calls, at the model's listed price unless the experiment gives one."""
        if tokens_in or tokens_out:
            name = model if isinstance(model, str) and model else "agent"
            self.count(Usage(tokens_in, cached, tokens_out, None), name, self.adapter.price or listed_price(name))


def is_astray() -> bool:
    """Whether this code may serve a turn, in a thread that has lost the context which tells whose."""
    return bool(_in_a_turn) and playing.get() is None


def doubt_stray_calls(names: Sequence[str]) -> None:
    for connection in _in_a_turn.copy():
        connection.doubt_checks_on(names, _IN_A_PLAIN_THREAD)


def wrap_once(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    """For what a framework tells no hook. The wrapper stays, so it must do nothing outside our runs."""
    if (function := getattr(owner, name, None)) and not hasattr(function, "is_watched"):
        inner = wrapper(function)

        async def awaiting(*args: Any, **options: Any) -> Any:
            return await inner(*args, **options)

        wrapped = wraps(function)(awaiting if iscoroutinefunction(function) else inner)
        vars(wrapped)["is_watched"] = True
        setattr(owner, name, staticmethod(wrapped) if isinstance(owner, type) and ismethod(function) else wrapped)
