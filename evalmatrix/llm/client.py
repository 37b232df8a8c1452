"""One `complete()` for every role and route: retries, deadlines, limits and usage."""

import asyncio
import logging
import math
import random
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from tenacity import RetryCallState, Retrying, retry_if_exception

from evalmatrix.llm.admission import Admission, AgentUsage, Outcome, PlannedCall, RunAdmission
from evalmatrix.llm.errors import FatalError, ForbiddenError, ModelError
from evalmatrix.llm.function import FunctionTransport
from evalmatrix.llm.keys import MissingKeyError
from evalmatrix.llm.limiter import STREAK, Limiters, Streak, clock, quotas_of
from evalmatrix.llm.prices import price_of
from evalmatrix.llm.reply import BrokenReply, Reply, Transport
from evalmatrix.records import Call
from evalmatrix.secrets import remember_settings, scrub_data
from evalmatrix.spec.model import LOCAL, Model, Price
from evalmatrix.usercode.blocking import watch
from evalmatrix.usercode.calls import DeadlineError
from evalmatrix.usercode.host import enter_folder
from evalmatrix.usercode.imports import resolve

log = logging.getLogger(__name__)
# A message's content may be a list of texts: the parts that recur on the next call, then one that does not.
Prompt = list[dict[str, Any]]
_REJECTIONS_BEFORE_FATAL = 3
_MOST_REFUSALS = 100
_MANY_FAILURES = 12  # more than the calls that start at once, which may all meet one passing fault
_POLLING, _WAIT_FOR_OTHERS = 0.05, 10  # seconds
_NO_ANSWER = ("overloaded", "transient", "unreachable", "timeout")
_PROBE = [{"role": "user", "content": "Reply with the word OK."}]
# The seconds that an agent's turn has left. They run only while a request is out, never while it waits or backs off.
turn_time_left = ContextVar("turn_time_left", default=math.inf)


_ON_NO_ANSWER = retry_if_exception(lambda error: isinstance(error, ModelError) and error.kind in _NO_ANSWER)


class _StartAfresh(Exception):
    """The call failed in an outage that is now over, or timed out only because the event loop was blocked."""


@dataclass(slots=True)
class _Tries:
    """How one call has fared so far."""

    started: float
    errors: list[ModelError] = field(default_factory=list)
    pauses: list[float] = field(default_factory=list)
    streak: Streak | None = None  # the endpoint's failures in a row, when the call last failed
    probed: bool = False

    @property
    def kinds(self) -> list[str]:
        return [error.kind for error in self.errors]

    @property
    def is_widespread(self) -> bool:
        """Many calls have failed in a row, or a few have failed twice."""
        failing = len(self.streak.cases) if self.streak and self.errors[-1].status != 429 else 0
        return failing >= (STREAK if len(self.errors) > 1 else _MANY_FAILURES)


class Models:
    """The models of one run. Connect to each before the run starts, so that a missing key costs nothing."""

    def __init__(self, folder: Path, *, need_keys: bool = True) -> None:
        """A dry run does without `need_keys`: what is lacking is listed in `missing_keys`, and nothing is called."""
        enter_folder(folder)
        self.folder = folder
        self.limiters = Limiters()
        self.clients: list[Client] = []
        self.admission: Admission | None = None  # none without a cap or a quota
        self.caps_cost = False
        self.missing_keys: list[str] = []
        self._need_keys = need_keys

    def connect(self, model: Model) -> "Client":
        client = next((client for client in self.clients if client.model == model), None)
        if client is None:
            remember_settings(model.params)
            try:
                transport = self._transport(model)
            except MissingKeyError as error:
                if self._need_keys:
                    raise
                self.missing_keys.append(str(error))
                transport = FunctionTransport(model, partial(_refuse, str(error)))
            self.clients.append(client := Client(model, transport, self.limiters))
            if quotas := quotas_of(self.by_endpoint()):
                self.use_admission(RunAdmission(None, quotas, self.limiters.changed.set), caps_cost=False)
        return client

    def by_endpoint(self) -> list[tuple[str, Model]]:
        return [(client.transport.endpoint, client.model) for client in self.clients]

    def use_admission(self, admission: Admission, *, caps_cost: bool) -> None:
        """Has every call ask `admission` first. Call it once every model is connected."""
        self.admission, self.caps_cost = admission, caps_cost
        for client in self.clients:
            client.admission, client.capped_price = admission, price_of(client.model) if caps_cost else None

    def agent_usage(self, agent: str, endpoint: str, calls: list[Call]) -> AgentUsage | None:
        """What holds one execution of an agent to the run's caps and quotas, if there are any."""
        if self.admission is None:
            return None
        return AgentUsage(self.admission, agent, endpoint, calls, caps_cost=self.caps_cost)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        for client in self.clients:
            await client.transport.close()

    def _transport(self, model: Model) -> Transport:
        if model.function is not None:
            return FunctionTransport(model, resolve(model.function, self.folder, "model"))
        if model.base_url:
            from evalmatrix.llm.http import HttpTransport

            return HttpTransport(model)
        if model.name.startswith(LOCAL):
            from evalmatrix.llm.local import LocalTransport

            local = LocalTransport(model, self.folder)
            self.limiters.get(local.endpoint, 1, model.timeout)  # a call that queued inside it would time out
            return local
        from evalmatrix.llm.provider import ProviderTransport

        return ProviderTransport(model)


class Client:
    """Calls one model."""

    def __init__(self, model: Model, transport: Transport, limiters: Limiters) -> None:
        self.model, self.transport = model, transport
        self._limiter = limiters.get(transport.endpoint, model.concurrency, model.timeout)
        self.admission: Admission | None = None
        self.capped_price: Price | None = None  # what calls are reserved at, under a cap on cost
        self._takes_schemas: bool | None = None  # until the endpoint has shown which
        self._last_answer: float | None = None
        self._rejections = 0

    async def complete(
        self,
        prompt: Prompt,
        *,
        role: str,
        calls: list[Call],
        schema: dict[str, Any] | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> Reply:
        """Adds the call to `calls` however it ends. Raises ModelError, or FatalError if the run cannot go on."""
        call = Call(role, self.model.name)
        if role != "agent":  # the agent under test gets the true text
            prompt = scrub_data(prompt)
        request = {"messages": self._rendered(prompt), **({"tools": tools} if tools else {}), **self.model.params}
        try:
            reply = await self._structured(request, schema, call, calls)
        except ModelError as error:
            call.error = str(error)
            if self._is_fatal(error):
                raise FatalError(f"{role} model {self.model.name}: {error}") from None
            raise
        except asyncio.CancelledError:
            call.error = "cancelled"
            raise
        finally:
            if call.latency_ms is not None:  # it was sent
                calls.append(call)
        call.tokens_in, call.tokens_cached, call.tokens_out = reply.tokens_in, reply.tokens_cached, reply.tokens_out
        call.cost = self._cost(reply)
        if reply.blocked:
            raise BrokenReply(reply.blocked_kind, reply.blocked, reply)
        return reply

    async def _structured(
        self, request: dict[str, Any], schema: dict[str, Any] | None, call: Call, calls: list[Call]
    ) -> Reply:
        """Asks for structured output, and again without it if the endpoint refuses."""
        if schema is None or self._takes_schemas is False or "response_format" in request:
            return await self._retried(request, call, calls)
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
        try:
            reply = await self._retried(request | {"response_format": shape}, call, calls)
        except ModelError as error:
            if error.kind != "rejected" and not any(word in str(error) for word in ("response_format", "json_schema")):
                raise
        else:
            self._takes_schemas = True
            return reply
        call.retries += 1
        reply = await self._retried(request, call, calls)
        self._takes_schemas = bool(self._takes_schemas)  # one rejection does not undo what has worked
        return reply

    async def _retried(self, request: dict[str, Any], call: Call, calls: list[Call]) -> Reply:
        while True:  # neither an outage nor our own blocked loop uses up a call's tries
            with suppress(_StartAfresh):
                return await self._tried(request, call, calls)
            call.retries += 1

    async def _tried(self, request: dict[str, Any], call: Call, calls: list[Call]) -> Reply:
        tries = _Tries(clock())

        def give_up(state: RetryCallState) -> bool:
            tries.errors.append(_error_of(state))
            tries.streak = self._limiter.streak
            return self._gives_up(tries.errors[-1], tries.kinds, tries.started)

        try:
            # Not AsyncRetrying, which inspects its callbacks on every call and so adds a fifth to a run's CPU.
            for attempt in Retrying(tries.pauses.append, give_up, _pause, _ON_NO_ANSWER, reraise=True):
                if tries.pauses:
                    await self._before_retry(tries, call, calls)
                with attempt:
                    return await self._send(request, call)
        except ModelError as error:
            if error.kind in _NO_ANSWER:
                await self._look_for_outage(tries, call.role, calls, is_last=True)
            raise
        raise AssertionError("the last try returns or raises")

    async def _before_retry(self, tries: "_Tries", call: Call, calls: list[Call]) -> None:
        error = tries.errors[-1]
        log.info("%s model %s: %s; trying again", call.role, self.model.name, error)
        if not tries.is_widespread or error.retry_after or self.model.function is not None:
            await asyncio.sleep(tries.pauses[-1])
        # Before the last try too, since an outage that ended just after it would pass for the call's own failure.
        is_last = self._gives_up(error, [*tries.kinds, error.kind], tries.started)
        await self._look_for_outage(tries, call.role, calls, is_last=is_last)
        call.retries += 1

    async def _look_for_outage(self, tries: "_Tries", role: str, calls: list[Call], *, is_last: bool) -> None:
        error = tries.errors[-1]
        is_due = is_last and (not tries.probed or error.kind == "overloaded")
        tries.probed |= is_due
        if (
            tries.streak
            and (is_due or tries.is_widespread)
            and await self._waited_out(tries.streak, error, role, calls)
        ):
            raise _StartAfresh

    def _gives_up(self, error: ModelError, failures: list[str], started: float) -> bool:
        if error.kind == "overloaded":
            # A busy endpoint is worth waiting for while it answers anybody.
            silent_for = clock() - max(started, self._last_answer or 0)
            too_long = silent_for + (error.retry_after or 0) > self.model.timeout
            return too_long or failures.count("overloaded") > _MOST_REFUSALS
        if error.kind == "timeout":
            return failures.count("timeout") > min(1, self.model.retries)
        return failures.count("transient") + failures.count("unreachable") > self.model.retries

    async def _waited_out(self, streak: Streak, error: ModelError, role: str, calls: list[Call]) -> bool:
        """Whether the failure was part of an outage, which is now over. Raises FatalError if it does not end.

        A tiny request tells an endpoint that is down from requests that it cannot serve. One call sends it for all.
        """
        limiter = self._limiter
        if self.model.function is not None or (error.kind == "unreachable" and not limiter.has_answered):
            return False  # the function's own failure, or a wrong address
        async with limiter.probing:
            try:
                if streak is limiter.streak:
                    limiter.hold()
                # Calls in flight may yet be answered, and a probe beside them could fail from their load.
                patience = clock() + min(self.model.timeout / 4, _WAIT_FOR_OTHERS)
                while streak is limiter.streak and limiter.in_flight and clock() < patience:
                    await asyncio.sleep(_POLLING)
                while streak is limiter.streak:
                    failure = await self._probe(role, calls)
                    if failure is None:
                        limiter.answered()
                    elif streak is limiter.streak:
                        outage = limiter.outage(f"the model {self.model.name}", str(failure))
                        await asyncio.sleep(outage.probe_failed(str(failure), failure.retry_after))
            finally:
                limiter.let_go()
        return streak.outage is not None

    async def _probe(self, role: str, calls: list[Call]) -> ModelError | None:
        """Why the endpoint gave no answer, if it gave none. It skips the queues, which waiting calls fill."""
        request, started = {"messages": _PROBE, **self.model.params}, clock()
        try:
            async with asyncio.timeout(self.model.timeout):
                reply = await self.transport.send(request)
        except TimeoutError:
            return ModelError("timeout", f"no answer within {self.model.timeout:g} s")
        except ModelError as error:
            return error if error.kind in _NO_ANSWER and not isinstance(error, BrokenReply) else None
        cost, tokens = self._cost(reply), (reply.tokens_in, reply.tokens_cached, reply.tokens_out)
        calls.append(Call(role, self.model.name, *tokens, cost, latency_ms=(clock() - started) * 1000))
        if self.admission:
            planned = PlannedCall.of(request, "probe", self.transport.endpoint, self.capped_price)
            self.admission.charge(planned.spent(reply, cost))
        return None

    async def _send(self, request: dict[str, Any], call: Call) -> Reply:
        """One try, once the run's budget and the endpoint's quota allow it."""
        if self.admission is None:
            return await self._once(request, call)
        kind = f"{call.role} {self.model.name}"
        planned = PlannedCall.of(request, kind, self.transport.endpoint, self.capped_price)
        reservation = await self.admission.admit(planned)
        outcome: Outcome = "unknown"
        try:
            reply = await self._once(request, call)
            outcome = planned.spent(reply, self._cost(reply))
            return reply
        except ModelError as error:
            outcome = "unknown" if error.kind == "timeout" else "unbilled"
            raise
        finally:
            self.admission.settle(reservation, outcome)

    async def _once(self, request: dict[str, Any], call: Call) -> Reply:
        """One request, within the endpoint's concurrency and the deadline."""
        ticket, loop = await self._limiter.acquire(), watch()
        blocked = loop.blocked
        try:
            async with asyncio.timeout(min(self.model.timeout, turn_time_left.get())):
                reply = await self.transport.send(request)
            self._limiter.succeeded(ticket, call.role)
            self._last_answer, self._rejections = clock(), 0
            return reply
        except TimeoutError:
            self._limiter.timed_out()
            if loop.blocked - blocked > (clock() - ticket.started) / 4:
                raise _StartAfresh from None
            if turn_time_left.get() < self.model.timeout:
                call.error = "the turn's time ran out"
                raise DeadlineError from None
            self._limiter.failed(id(call))
            raise ModelError("timeout", f"no answer within {self.model.timeout:g} s") from None
        except ModelError as error:
            if error.kind in _NO_ANSWER:
                self._limiter.failed(id(call))
            if error.kind == "transient":
                self._limiter.broke()
                if call.retries >= 2:
                    self._limiter.make_room()
            if error.kind == "overloaded":
                self._limiter.refused(min(error.retry_after or 0.25, self.model.timeout))
            raise
        finally:
            call.latency_ms = max(clock() - ticket.started - (loop.blocked - blocked), 0) * 1000
            self._limiter.release()

    def _is_fatal(self, error: ModelError) -> bool:
        """Whether to stop the run. Until the model has answered once, more errors are taken for a wrong setting."""
        if self._last_answer is not None and isinstance(error, ForbiddenError):
            self._rejections += 1
            return self._rejections >= _REJECTIONS_BEFORE_FATAL
        if self._last_answer is not None or self.model.function is not None:
            return error.kind == "fatal"
        self._rejections += error.kind == "rejected"
        return error.kind in ("fatal", "unreachable") or self._rejections >= _REJECTIONS_BEFORE_FATAL

    def _rendered(self, prompt: Prompt) -> Prompt:
        mark = getattr(self.transport, "mark_cache_points", None)
        return (mark and mark(prompt)) or [
            message | {"content": "".join(message["content"])} if isinstance(message["content"], list) else message
            for message in prompt
        ]

    def _cost(self, reply: Reply) -> float | None:
        if self.model.price is None or reply.tokens_in is None:
            return reply.cost
        return self.model.price.of(reply.tokens_in, reply.tokens_cached or 0, reply.tokens_out or 0)


def _refuse(reason: str, messages: object) -> str:
    raise MissingKeyError(reason)


def _error_of(state: RetryCallState) -> ModelError:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, ModelError)
    return error


def _pause(state: RetryCallState) -> float:
    if asked := _error_of(state).retry_after:
        return min(asked, 600) * random.uniform(1, 1.1)
    return min(0.25 * 2.0 ** min(state.attempt_number, 8), 30) * random.uniform(0.5, 1)
