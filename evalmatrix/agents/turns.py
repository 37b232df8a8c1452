"""The agent under test in one execution of a case: its turns, and what its failures mean."""

import copy
import logging
import time
from collections.abc import Sequence
from typing import Any

from evalmatrix.agents.base import Adapter, AgentError
from evalmatrix.agents.reply import UNREADABLE, read_reply, responses_in, salvage
from evalmatrix.agents.session import Session
from evalmatrix.errors import InputError
from evalmatrix.faults import OVERLOADED, RoleFault
from evalmatrix.llm.errors import FatalError, ModelError
from evalmatrix.llm.function import load_error
from evalmatrix.llm.limiter import Limiter
from evalmatrix.messages import Message
from evalmatrix.records import Call, now
from evalmatrix.secrets import scrub
from evalmatrix.usercode.calls import Caller, DeadlineError
from evalmatrix.usercode.imports import describe

log = logging.getLogger(__name__)


class Agent:
    """Plays the agent's turns. A turn is never tried twice, since its tools may have acted."""

    def __init__(
        self, adapter: Adapter, limiter: Limiter, timeout: float, setup: dict[str, Any], calls: list[Call]
    ) -> None:
        self._limiter, self._is_service = limiter, adapter.endpoint is not None
        self._session = Session(copy.deepcopy(setup), calls=calls)
        self.caller = Caller(timeout)
        self._connection = adapter.open(self._session, self.caller)
        self._started = False

    @property
    def instance(self) -> Any:
        """The user's own object, which a Python check gets."""
        return self._connection.instance

    async def reply(self, history: Sequence[Message], turn: int) -> list[Message]:
        ticket = await self._limiter.acquire()
        when = "in its set-up"
        try:
            if not self._started:
                self._started = True
                await self._connection.set_up()
            when, started = f"on turn {turn}", time.monotonic()
            await self._connection.play([message.to_chat() for message in history])
            latency = self._connection.seconds or time.monotonic() - started
            self._limiter.succeeded(ticket, "agent")
        except FatalError:
            raise
        except Exception as error:
            fault = self._fault(error, when)
            fault.partial = _stamped(salvage(self._connection.take_steps(), history, turn))
            raise fault from error
        finally:
            self._limiter.release()
        steps = self._connection.take_steps()
        try:
            responses = responses_in(steps, history)
            for response in responses:
                if response.usage:
                    self._connection.count(response.usage, response.model)
            messages = read_reply(responses, turn)
        except UNREADABLE as error:
            reason = f"the agent's reply on turn {turn} cannot be read: {error}"
            raise RoleFault("agent", reason, partial=_stamped(salvage(steps, history, turn))) from None
        messages[-1].latency_ms = latency * 1000
        return _stamped(messages)

    async def tear_down(self) -> None:
        try:
            if self._started:
                await (self._tear_down_within_cap() if self._is_service else self._connection.tear_down())
        except Exception as error:
            log.warning("The agent's teardown failed: %s", _cause(error))
        finally:
            self.caller.close()

    async def _tear_down_within_cap(self) -> None:
        """A service's cap covers every request that it gets."""
        await self._limiter.acquire()
        try:
            await self._connection.tear_down()
        finally:
            self._limiter.release()

    def _fault(self, error: Exception, when: str) -> RoleFault:
        if isinstance(error, DeadlineError):
            self._limiter.timed_out()
            reason = f"the agent gave no answer within {self.caller.timeout:g} s {when}"
            return RoleFault("agent", reason, timed_out=True)
        load = error if isinstance(error, ModelError) else load_error(error)
        if load and load.kind == "fatal":
            raise FatalError(f"the agent: {load}") from None
        if load and load.kind == "overloaded":
            wait = min(load.retry_after or 0.5, 60)
            self._limiter.refused(wait)
            return RoleFault("agent", f"{OVERLOADED} {when}: {load}", rerun=True, wait=wait)
        if isinstance(error, AgentError | ModelError | InputError):
            timed_out = load is not None and load.kind == "timeout"
            return RoleFault("agent", f"the agent failed {when}: {_cause(error)}", timed_out=timed_out)
        log.debug("The agent raised %s", when, exc_info=error)
        return RoleFault("agent", f"the agent raised {describe(error)} {when}")


def _cause(error: Exception) -> str:
    return scrub(str(error) if isinstance(error, AgentError | ModelError | InputError) else describe(error))


def _stamped(messages: list[Message]) -> list[Message]:
    for message in messages:
        message.sent_at = now()
    return messages
