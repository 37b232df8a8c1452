"""The agent under test in one execution of a case: its turns, and what its failures mean."""

import asyncio
import copy
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from evalmatrix.agents.base import Adapter, AgentError
from evalmatrix.agents.function import FunctionAdapter
from evalmatrix.agents.reply import UNREADABLE, read_reply, responses_in, salvage, why_unread
from evalmatrix.agents.session import Session
from evalmatrix.errors import InputError
from evalmatrix.faults import RoleFault
from evalmatrix.llm.errors import FatalError, ModelError, ServiceError, causes
from evalmatrix.llm.function import load_error
from evalmatrix.llm.limiter import Limiter, Streak, Ticket
from evalmatrix.messages import Message
from evalmatrix.messages.leftovers import Leftovers, Unseen
from evalmatrix.records import Call, now
from evalmatrix.secrets import scrub
from evalmatrix.usercode.blocking import watch
from evalmatrix.usercode.calls import Caller, DeadlineError
from evalmatrix.usercode.imports import describe

log = logging.getLogger(__name__)

_MODEL_CLIENTS = ("openai", "anthropic", "litellm", "evalmatrix", "pydantic_ai")
_GATEWAY_TIMEOUTS = (504, 524)

Calls = Literal["seen live", "seen at the end", "never shown"]


@dataclass(eq=False)
class ServiceFault(RoleFault):
    """The agent was overloaded, out of reach or gave a server error, with what tells whether our load is to blame."""

    reason: str
    error: ModelError
    limiter: Limiter
    streak: Streak
    is_service: bool
    calls: Calls  # when its tool calls reach us
    beside_others: bool  # another turn was in flight during this one
    others_left: bool  # and one still is
    times_unreachable: int  # the limiter's count at the conversation's first turn

    def __post_init__(self) -> None:
        super().__init__("agent", self.reason)

    @property
    def did_nothing(self) -> bool:
        return isinstance(self.error, ServiceError) and self.error.did_nothing

    @property
    def hung_up(self) -> bool:
        return self.error.kind == "transient" and self.error.status is None

    @property
    def went_down(self) -> bool:
        """Whether it has refused a connection since this conversation began."""
        return self.limiter.times_unreachable > self.times_unreachable

    @property
    def wait(self) -> float:
        return _wait_after(self.error)


class Agent:
    """Plays the agent's turns. A turn is never tried twice, since its tools may have acted."""

    def __init__(
        self, adapter: Adapter, limiter: Limiter, timeout: float, setup: dict[str, Any], calls: list[Call]
    ) -> None:
        self._limiter, self._is_service = limiter, adapter.endpoint is not None
        self._session = Session(copy.deepcopy(setup), calls=calls)
        self.caller = Caller(timeout)
        self._connection = adapter.open(self._session, self.caller)
        self._started, self._adapter = False, adapter
        self.still_running: Callable[[], bool] | None = None  # once it has timed out: whether it may yet act
        self._times_unreachable = 0  # the limiter's count at the first turn
        limiter.conversations += 1
        limiter.is_shared |= limiter.conversations > 1

    @property
    def instance(self) -> Any:
        """The user's own object, which a Python check gets."""
        return self._connection.instance

    @property
    def leftovers(self) -> Leftovers:
        return self._connection.leftovers

    async def reply(self, history: Sequence[Message], turn: int) -> list[Message]:
        ticket = await self._limiter.acquire(under_way=self._started)
        if not self._started:
            self._times_unreachable = self._limiter.times_unreachable
        elif self._times_unreachable != self._limiter.times_unreachable:
            self._limiter.release()
            reason = f"the agent went down before turn {turn}, and may have forgotten the conversation"
            raise RoleFault("agent", reason, rerun=True)
        when = "in its set-up"
        try:
            if not self._started:
                self._started = True
                await self._connection.set_up()
            when, started = f"on turn {turn}", time.monotonic()
            loop = watch()
            held_up = loop.blocked - self.caller.blocked
            await self._connection.play([message.to_chat() for message in history])
            held_up = loop.blocked - self.caller.blocked - held_up  # by other conversations' code
            latency = self._connection.seconds or max(time.monotonic() - started - held_up, 0)
            self._limiter.succeeded(ticket, "agent")
        except FatalError:
            raise
        except Exception as error:
            promised = self._session.records_live
            steps = self._connection.take_steps()
            partial = _stamped(salvage(steps, history, turn))
            calls = _calls_of(self._adapter, promised or any(message.tool_calls for message in partial))
            if any(isinstance(where, Unseen) for where in self.leftovers.values()):
                calls = "seen at the end"
            fault = self._fault(error, when, ticket, calls)
            if isinstance(fault, ServiceFault) and (unread := why_unread(steps, history)):
                fault = RoleFault("agent", f"{fault.reason}. It was not played again, since {unread}")
            fault.partial = partial
            raise fault from error
        finally:
            self._limiter.release()
        steps = self._connection.take_steps()
        try:
            responses = responses_in(steps, history)
            for response in responses:
                if response.usage:
                    self._connection.count(response.usage, response.model)
            messages, leftovers = read_reply(responses, turn)
        except UNREADABLE as error:
            reason = f"the agent's reply on turn {turn} cannot be read: {error}"
            raise RoleFault("agent", reason, partial=_stamped(salvage(steps, history, turn))) from None
        self._connection.leftovers = {**leftovers, **self._connection.leftovers}
        messages[-1].latency_ms = latency * 1000
        return _stamped(messages)

    async def tear_down(self) -> None:
        # While it is failing, its queue moves only for probes.
        capped = self._is_service and self._limiter.streak is None
        try:
            if self._started:
                await (self._tear_down_within_cap() if capped else self._connection.tear_down())
        except Exception as error:
            log.warning("The agent's teardown failed: %s", _cause(error))
            if isinstance(error, DeadlineError):
                self.still_running = self._may_be_busy
        finally:
            self._limiter.conversations -= 1
            self.caller.close()

    async def _tear_down_within_cap(self) -> None:
        """A service's cap covers every request that it gets."""
        try:
            await self._limiter.acquire(under_way=True)
        except asyncio.CancelledError:
            with suppress(Exception):  # which must not take the place of the cancellation
                await self._connection.tear_down()
            raise
        try:
            await self._connection.tear_down()
        finally:
            self._limiter.release()

    def _may_be_busy(self) -> bool:
        """Nothing tells when a service has finished a request that we, or its gateway, hung up on."""
        return self._is_service or self.caller.is_busy()

    def _fault(self, error: Exception, when: str, ticket: Ticket, calls: Calls) -> RoleFault:
        if isinstance(error, DeadlineError):
            self._limiter.timed_out()
            reason = f"the agent gave no answer within {self.caller.timeout:g} s {when}"
            self.still_running = self._may_be_busy
            return RoleFault("agent", reason, timed_out=True)
        if isinstance(error, ServiceError) and error.status in _GATEWAY_TIMEOUTS:
            self.still_running = self._may_be_busy
        elif _gave_up_waiting(error):
            self.still_running = lambda: True  # as with a service, nothing tells when that request ends
        load = error if isinstance(error, ModelError) else load_error(error)
        if load and load.kind == "fatal":
            raise FatalError(f"the agent: {load}") from None
        if load and (load.kind == "overloaded" or isinstance(load, ServiceError)):
            return self._service_fault(load, when, ticket, calls)
        if isinstance(error, AgentError | ModelError | InputError):
            timed_out = load is not None and load.kind == "timeout"
            return RoleFault("agent", f"the agent failed {when}: {_cause(error)}", timed_out=timed_out)
        log.debug("The agent raised %s", when, exc_info=error)
        return RoleFault("agent", f"the agent raised {describe(error)} {when}")

    def _service_fault(self, error: ModelError, when: str, ticket: Ticket, calls: Calls) -> ServiceFault:
        limiter, overloaded = self._limiter, error.kind == "overloaded"
        fault = ServiceFault(
            f"the agent {'was overloaded' if overloaded else 'failed'} {when}: {_cause(error)}",
            error,
            limiter,
            limiter.failed(self),
            self._is_service,
            calls,
            beside_others=limiter.overlapped(ticket),
            others_left=limiter.in_flight > 1,
            times_unreachable=self._times_unreachable,
        )
        if error.kind != "transient":
            limiter.refused(_wait_after(error))
        elif limiter.breaks_under_load:
            limiter.refused(0)
        else:
            limiter.breaks_under_load = limiter.broke() and fault.others_left
        limiter.times_unreachable += error.kind == "unreachable"
        if outage := fault.streak.outage:
            limiter.pause(outage.pause)
        return fault


def _gave_up_waiting(error: Exception) -> bool:
    """Whether the agent's own request timed out. One to its model changes nothing that a lock guards."""
    kinds = [type(cause) for cause in causes(error)]
    is_models = any(kind.__module__.startswith(_MODEL_CLIENTS) for kind in kinds)
    return not is_models and any(kind.__name__.startswith(("ReadTimeout", "SocketTimeout")) for kind in kinds)


def _wait_after(error: ModelError) -> float:
    return min(error.retry_after or 0.5, 60)


def _calls_of(adapter: Adapter, recorded: bool) -> Calls:
    """Only the failed turn can show that a function records as it goes: it may do so just before it returns."""
    if not adapter.shows_tool_calls:
        return "never shown"
    is_live = recorded if isinstance(adapter, FunctionAdapter) else adapter.endpoint is None
    return "seen live" if is_live else "seen at the end"


def _cause(error: Exception) -> str:
    return scrub(str(error) if isinstance(error, AgentError | ModelError | InputError) else describe(error))


def _stamped(messages: list[Message]) -> list[Message]:
    for message in messages:
        message.sent_at = now()
    return messages
