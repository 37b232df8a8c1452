"""A function, or a class with a fresh instance for each execution."""

import inspect
from typing import Any

from evalmatrix.agents.base import Adapter, Connection, check_builder, source_of
from evalmatrix.agents.session import Session
from evalmatrix.agents.stream_end import StreamEnd
from evalmatrix.agents.yielded import Yielded
from evalmatrix.errors import InputError
from evalmatrix.messages import Chat
from evalmatrix.usercode.arguments import check_arguments
from evalmatrix.usercode.calls import Caller


class FunctionAdapter(Adapter):
    def __init__(self, target: Any, what: str) -> None:
        is_class = inspect.isclass(target)
        if not (any("__call__" in vars(base) for base in target.__mro__) if is_class else callable(target)):
            raise InputError(
                f"{what} must be a function, a class with `__call__(self, messages)` or a framework's agent, "
                f"not {target.__name__ if is_class else type(target).__name__}"
            )
        if is_class:
            check_builder(target, what)
        else:
            check_arguments(target, 1, ["session"], f"{what} must take `messages` and at most a session")
        self.target, self.what = target, what

    def open(self, session: Session, caller: Caller) -> Connection:
        if inspect.isclass(self.target):
            return _FunctionConnection(session, caller, self.target)
        connection = _FunctionConnection(session, caller)
        connection.instance = self.target
        return connection

    def describe(self) -> str:
        return self.code() or inspect.getdoc(self.target) or ""

    def code(self) -> str:
        return source_of(self.target)


class _FunctionConnection(Connection):
    _end: StreamEnd | None = None

    async def play(self, messages: list[Chat]) -> None:
        self._end = StreamEnd(self._end)
        yielded = Yielded(self.session, self._end, messages[-1]["content"] if messages else None)
        try:
            answer = await self.call(self.instance, messages, each=yielded.take)
        finally:
            yielded.finish()
        self.session.record_answer(answer)
