"""One `complete()` for every role and route: retries, deadlines, limits and usage."""

import asyncio
import logging
import math
import random
import time
from collections import Counter
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from evalmatrix.llm.errors import FatalError, ForbiddenError, ModelError
from evalmatrix.llm.function import FunctionTransport
from evalmatrix.llm.keys import load_environment
from evalmatrix.llm.limiter import Limiters
from evalmatrix.llm.meter import Meter
from evalmatrix.llm.metered import Metered, Send
from evalmatrix.llm.quota import quotas_of
from evalmatrix.llm.reply import Reply, Transport
from evalmatrix.records import Call
from evalmatrix.secrets import remember_settings
from evalmatrix.spec.model import LOCAL, Model
from evalmatrix.usercode.calls import DeadlineError
from evalmatrix.usercode.imports import resolve

log = logging.getLogger(__name__)
# A message's content may be a list of texts: the parts that recur on the next call, then one that does not.
Prompt = list[dict[str, Any]]
_REJECTIONS_BEFORE_FATAL = 3
# The seconds that an agent's turn has left. They run only while a request is out, never while it waits or backs off.
turn_time_left = ContextVar("turn_time_left", default=math.inf)


class Models:
    """The models of one run. Connect to each before the run starts, so that a missing key costs nothing."""

    def __init__(self, folder: Path) -> None:
        load_environment(folder)
        self.folder = folder
        self.limiters = Limiters()
        self.clients: list[Client] = []
        self.metered: Metered | None = None

    def connect(self, model: Model) -> "Client":
        client = next((client for client in self.clients if client.model == model), None)
        if client is None:
            remember_settings(model.params)
            self.clients.append(client := Client(model, self._transport(model), self.limiters))
            if quotas := quotas_of(self.by_endpoint()):
                self.measure_with(Metered(Meter(None, quotas, self.limiters.changed.set), caps_cost=False))
        return client

    def by_endpoint(self) -> list[tuple[str, Model]]:
        return [(client.transport.endpoint, client.model) for client in self.clients]

    def measure_with(self, metered: Metered) -> None:
        """Replaces the meter of stated quotas. Call it once every model is connected."""
        self.metered = metered
        for client in self.clients:
            client.measure_with(metered)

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
    def __init__(self, model: Model, transport: Transport, limiters: Limiters) -> None:
        self.model, self.transport = model, transport
        self._limiter = limiters.get(transport.endpoint, model.concurrency, model.timeout)
        self._send: Send = self._once
        self._takes_schemas: bool | None = None  # until the endpoint has shown which
        self._last_answer: float | None = None
        self._rejections = 0

    def measure_with(self, metered: Metered) -> None:
        self._send = metered.sending(self._once, self.model, self.transport.endpoint)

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
        request = {"messages": self._rendered(prompt), **({"tools": tools} if tools else {}), **self.model.params}
        try:
            reply = await self._structured(request, schema, call)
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
            raise ModelError("filtered", reply.blocked)
        return reply

    async def _structured(self, request: dict[str, Any], schema: dict[str, Any] | None, call: Call) -> Reply:
        if schema is None or self._takes_schemas is False or "response_format" in request:
            return await self._retried(request, call)
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
        try:
            reply = await self._retried(request | {"response_format": shape}, call)
        except ModelError as error:
            if error.kind != "rejected" and not any(word in str(error) for word in ("response_format", "json_schema")):
                raise
        else:
            self._takes_schemas = True
            return reply
        call.retries += 1
        reply = await self._retried(request, call)
        self._takes_schemas = bool(self._takes_schemas)  # one rejection does not undo what has worked
        return reply

    async def _retried(self, request: dict[str, Any], call: Call) -> Reply:
        started = time.monotonic()
        try:  # most calls succeed, and setting up tenacity costs a fifth of one
            return await self._send(request, call)
        except ModelError as error:
            unseen = [error]
        failures: Counter[str] = Counter()

        async def attempt() -> Reply:
            if unseen:
                raise unseen.pop()
            return await self._send(request, call)

        def give_up(state: RetryCallState) -> bool:
            error = _error_of(state)
            failures[error.kind] += 1
            if error.kind == "overloaded":
                # A busy endpoint is worth waiting for while it answers anybody.
                silent_for = time.monotonic() - max(started, self._last_answer or 0)
                return silent_for + (error.retry_after or 0) > self.model.timeout or failures["overloaded"] > 100
            if error.kind == "timeout":
                return failures["timeout"] > min(1, self.model.retries)
            broken = failures["transient"] + failures["unreachable"]
            return error.kind not in ("transient", "unreachable") or broken > self.model.retries

        def note(state: RetryCallState) -> None:
            call.retries += 1
            log.info("%s model %s: %s; trying again", call.role, self.model.name, _error_of(state))

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(ModelError), stop=give_up, wait=_pause, before_sleep=note, reraise=True
        )
        reply: Reply = await retrying(attempt)
        return reply

    async def _once(self, request: dict[str, Any], call: Call) -> Reply:
        ticket = await self._limiter.acquire()
        try:
            async with asyncio.timeout(min(self.model.timeout, turn_time_left.get())):
                reply = await self.transport.send(request)
            self._limiter.succeeded(ticket, call.role)
            self._last_answer, self._rejections = time.monotonic(), 0
            return reply
        except TimeoutError:
            self._limiter.timed_out()
            if turn_time_left.get() < self.model.timeout:
                call.error = "the turn's time ran out"
                raise DeadlineError from None
            raise ModelError("timeout", f"no answer within {self.model.timeout:g} s") from None
        except ModelError as error:
            if error.kind == "overloaded":
                self._limiter.refused(min(error.retry_after or 0.25, self.model.timeout))
            raise
        finally:
            call.latency_ms = (time.monotonic() - ticket.started) * 1000
            self._limiter.release()

    def _is_fatal(self, error: ModelError) -> bool:
        """Errors that are one call's bad luck once the model has answered are a wrong setting before that."""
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


def _error_of(state: RetryCallState) -> ModelError:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, ModelError)
    return error


def _pause(state: RetryCallState) -> float:
    asked = _error_of(state).retry_after
    if asked:
        return min(asked, 600) * random.uniform(1, 1.1)
    return min(0.25 * 2.0 ** min(state.attempt_number, 8), 30) * random.uniform(0.5, 1)
