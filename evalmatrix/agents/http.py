"""An agent behind an HTTP endpoint."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NoReturn
from urllib.parse import parse_qsl

import aiohttp

from evalmatrix.agents.base import Adapter, AgentError, Connection, opened_by_user
from evalmatrix.agents.http_body import Body
from evalmatrix.agents.http_reply import HttpReply, WrongPath, found, outline, unread_items, with_text_paths
from evalmatrix.agents.http_request import CHAT_ROUTE, FORM, Requests
from evalmatrix.agents.http_unread import Heard, logged_in, without_asides
from evalmatrix.agents.reply import salvage
from evalmatrix.agents.session import Session
from evalmatrix.agents.trace_context import trace_headers
from evalmatrix.errors import InputError
from evalmatrix.llm.client import Models
from evalmatrix.llm.errors import OVERLOADED_STATUSES, FatalError, ModelError, ServiceError, quota_is_spent, retry_after
from evalmatrix.llm.http import read_body
from evalmatrix.llm.network import never_reached, proxy_refusal, through
from evalmatrix.messages import Chat
from evalmatrix.messages.leftovers import leftovers_in
from evalmatrix.messages.reasoning import spoken
from evalmatrix.spec.agent import HttpAgent, HttpRequest
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.template import look_up, placeholders
from evalmatrix.text import as_text, parsed, shorten
from evalmatrix.usercode.calls import Caller, DeadlineError

_WRONG_SETTINGS = (401, 403, 404, 405)
_MISSES_BEFORE_FATAL = 3


class HttpAdapter(Adapter):
    concurrency = 8  # it is often a staging service
    requests: Requests

    def __init__(self, declared: HttpAgent, what: str) -> None:
        self.declared, self.what = declared, what
        self.shows_tool_calls = declared.tool_calls is not None
        self.model = declared.model
        # What has worked in this run. Until it has, a failure is a wrong setting and not the agent's.
        self.has_answered = self.has_shown_calls = False
        self.misses = 0

    def connect(self, models: Models, scenarios: Sequence[Scenario], timeout: float) -> None:
        where = self.what
        try:
            self.requests = Requests(self.declared)
            needed = [name for name in placeholders(self.requests.templates) if name.startswith("setup.")]
            for scenario in scenarios if needed else ():
                where = f"scenario {scenario.name!r}"
                for name in needed:
                    look_up({"setup": scenario.setup}, name)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        self.endpoint = self.requests.origin

    def open(self, session: Session, caller: Caller) -> Connection:
        return _HttpConnection(self, session, caller)

    def describe(self) -> str:
        return "An HTTP service. Its instructions are not known."

    def code(self) -> str:
        return ""


class _HttpConnection(Connection):
    def __init__(self, agent: HttpAdapter, session: Session, caller: Caller) -> None:
        super().__init__(session, caller)
        self._agent, self._declared = agent, agent.declared
        self._client: aiohttp.ClientSession | None = None
        self._reply = HttpReply(agent.declared)
        # With a `session_id` path the service issues the id, and there is none until it has.
        self._id: Any = None if agent.declared.session_id else session.id
        self._messages: list[Chat] = []
        self._last: Any = None
        self._heard = Heard()
        self.instance = session

    async def set_up(self) -> None:
        # A connection for each request: one that the service closes between turns would pass for its crash.
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.CookieJar(unsafe=True, quote_cookie=False),  # unsafe: from IP addresses too
        )
        if self._declared.speaks_openai and self._agent.model is None:
            self._agent.model = await self._served_model()
        if self._declared.setup:
            await self._send(self._declared.setup, self._take_id)

    async def tear_down(self) -> None:
        try:
            if self._declared.teardown and self._id is not None:
                await self._send(self._declared.teardown, lambda body: None)
        finally:
            if self._client:
                await self._client.close()

    async def play(self, messages: list[Chat]) -> None:
        agent, self._messages = self._agent, messages
        self._reply.asked = messages[-1]["content"] if messages else ""
        await self._send(agent.requests.chat, self._take)
        reply = self._reply
        agent.has_shown_calls |= reply.found_calls
        if reply.failure:
            agent.has_answered |= reply.found_reply
            code = found("code", reply.failure)  # gateways pass an upstream status on this way
            self._refused(200, as_text(reply.failure), None, is_overloaded=code in OVERLOADED_STATUSES)
        if reply.is_cut:
            raise AgentError("its stream stopped before the end")
        said = salvage(reply.steps(), [], 0)
        self._heard.add(said)
        self._heard.add_words(reply.asked)
        self._refuse_unread_calls()
        # Calls with no words are a turn only if the path is known to be right, or every `says` check would be blind.
        is_proven = agent.has_answered or self._declared.speaks_openai
        if not reply.found_reply and not (is_proven and any(message.tool_calls for message in said)):
            self._miss(f"the path `reply` finds nothing in {with_text_paths(self._last)}")
        if self._id is None:
            self._miss(f"the path `session_id` finds nothing in {outline(self._last)}")
        agent.has_answered = True
        read = {spoken(text)[0] for text in reply.texts}
        for rest in reply.rest if said else ():  # with nothing read, the reader is about to say why
            logged, rest = logged_in(rest), without_asides(rest)
            self.leftovers |= {text: at for text, at in leftovers_in([rest, logged]).items() if text not in read}
            if path := self._heard.unread_speech(rest) or unread_items(rest, self._declared.reply or "", self._heard):
                raise AgentError(f"the response has words at `{path}` that were not read: make `reply` find them too")

    def _refuse_unread_calls(self) -> None:
        path = next(filter(None, map(self._heard.unread_call, self._reply.rest)), None)
        if path and self._declared.tool_calls and not self._agent.has_shown_calls:
            raise FatalError(
                f"{self._agent.what}: `tool_calls` finds nothing, but the response has a tool call at {path}"
            )
        if path:
            raise AgentError(f"the response has a tool call at `{path}` that was not read: make `tool_calls` find it")

    def take_steps(self) -> list[Any]:
        reply, self._reply = self._reply, HttpReply(self._declared, self._reply)
        if usage := reply.usage:
            self.count(usage, reply.model or self._agent.model, self._declared.price)
        return reply.steps()

    def _take(self, body: Body) -> None:
        text, problem = body.text()
        try:
            if stream := body.stream(text):
                stream.events[:] = _without_keys(stream.events, self._declared.ignore)
                self._last = max(stream.events[:20], key=lambda event: len(as_text(event)), default=None)
                for event in stream.events:
                    self._note_id(event)
                self._reply.add_stream(stream, promises_finish=body.promises_finish)
            else:
                self._last = _without_keys(self._whole(text, body.content_type), self._declared.ignore)
                self._note_id(self._last)
                self._reply.add_whole(self._last)
        except WrongPath as error:
            if not self._reply.failure:
                self._miss(str(error))
        if problem:
            raise AgentError(problem)

    def _whole(self, text: str, content_type: str) -> Any:
        if content_type == FORM:
            return dict(parse_qsl(text, keep_blank_values=True))
        data, is_json = parsed(text), "json" in content_type
        if is_json and data is text and text.lstrip().startswith(("{", "[", '"')):
            raise AgentError("its response is not valid JSON, as when it is cut short")
        # Served as text, `42` is words. An object is not, since its escapes would hide words from the checks.
        is_data = is_json or self._declared.reply or self._declared.speaks_openai or isinstance(data, dict)
        return data if is_data else text

    def _take_id(self, body: Body) -> None:
        text = body.text()[0]
        stream = body.stream(text)
        for data in stream.events if stream else [parsed(text)]:
            self._note_id(data)

    def _note_id(self, data: Any) -> None:
        if self._declared.session_id and (issued := found(self._declared.session_id, data)) is not None:
            self._id = issued
            self.session.id = as_text(issued)

    async def _served_model(self) -> str:
        """The only model that the endpoint lists. A service that wraps an agent usually takes any name."""
        listed: list[Any] = []
        request = self._agent.requests.chat.model_copy(update={"method": "GET", "body": None})
        options = self._agent.requests.options(request, self._values())
        options["url"] = options["url"].replace(CHAT_ROUTE, "/models")
        assert self._client is not None
        try:
            async with asyncio.timeout(min(self.caller.timeout, 5)), self._client.request(**options) as response:
                listed = found("data[].id", parsed(await read_body(response))) or []
        except (aiohttp.ClientError, OSError, ModelError):
            pass  # the chat request reports whatever matters
        return as_text(listed[0]) if len(listed) == 1 else "default"

    async def _send(self, request: HttpRequest, take: Callable[[Body], None]) -> None:
        body = Body()
        try:
            response = await self._exchange(request, body)
        except (AgentError, DeadlineError, ServiceError):
            with suppress(AgentError, FatalError):  # what came before the failure is audited
                take(body)
            raise
        if response.status >= 300:
            text = body.text()[0]
            with suppress(AgentError):  # an error's body may still list what was done
                self._reply.add_calls(parsed(text), streamed=False)
            self._refused(response.status, text, retry_after(response.headers, text))
        take(body)
        if response.status == HTTPStatus.ACCEPTED and request is self._agent.requests.chat:
            self._miss("it answers HTTP 202, by which its reply is yet to come")

    async def _exchange(self, request: HttpRequest, body: Body) -> aiohttp.ClientResponse:
        assert self._client is not None
        options = self._agent.requests.options(request, self._values())
        turn = sum(message["role"] == "user" for message in self._messages)
        options["headers"] |= trace_headers(turn if request is self._agent.requests.chat else None)
        origin, proxy = self._agent.requests.origin_of(request), options["proxy"]
        try:
            async with asyncio.timeout(self.caller.timeout), self._client.request(**options) as response:
                if not (cause := proxy_refusal(response.status, origin, proxy)):
                    await body.read(response)
                    return response
        except TimeoutError:
            raise DeadlineError from None
        except (aiohttp.ClientError, OSError) as error:  # not its message, which holds the whole address
            if not (cause := never_reached(error, origin, proxy)):
                broke = f"the connection to {through(origin, proxy)} broke: {type(error).__name__}"
                raise ServiceError("transient", broke) from None
        if not self._agent.has_answered:
            raise FatalError(f"{self._agent.what}: {cause}")
        raise ServiceError("unreachable", cause)

    def _values(self) -> dict[str, Any]:
        words = _words(self._messages)
        return {
            "message": self._messages[-1]["content"] if self._messages else "",
            "messages": opened_by_user(words) if self._declared.speaks_openai else words,
            "history": words[:-1],
            "turn": sum(message["role"] == "user" for message in self._messages),
            "session_id": self._id,
            "setup": self.session.setup,
            "model": self._agent.model,
        }

    def _refused(self, status: int, body: str, wait: float | None, *, is_overloaded: bool = False) -> NoReturn:
        detail = f"HTTP {status}: {shorten(self._agent.requests.hide(body), 2000)}".removesuffix(": ")
        if is_overloaded or status in OVERLOADED_STATUSES:
            if quota_is_spent(body):
                raise FatalError(f"{self._agent.what}: the quota is spent (HTTP {status})")
            raise ServiceError("overloaded", detail, wait, status)
        if status >= 500:
            raise ServiceError("transient", detail, wait, status)
        if not self._agent.has_answered and (status in _WRONG_SETTINGS or 300 <= status < 400):
            advice = "its headers" if status in (401, 403) else "the final address" if status < 400 else "its address"
            model = " and `model`" if self._declared.speaks_openai and status == 404 else ""
            self._miss(f"{self._agent.endpoint} answers HTTP {status}: check {advice}{model}", misses=1)
        raise AgentError(detail)

    def _miss(self, cause: str, misses: int = _MISSES_BEFORE_FATAL) -> NoReturn:
        """Fails the turn, or stops the run after so many misses if the service has never answered."""
        self._agent.misses += 1
        if not self._agent.has_answered and self._agent.misses >= misses:
            raise FatalError(f"{self._agent.what}: {cause}")
        raise AgentError(cause)


def _words(messages: list[Chat]) -> list[Chat]:
    """What a chat window would send back: the service keeps its tool calls to itself."""
    return [{"role": m["role"], "content": m["content"]} for m in messages if m["role"] != "tool" and m["content"]]


def _without_keys(data: Any, keys: list[str] | None) -> Any:
    if not keys:
        return data
    if isinstance(data, dict):
        return {key: _without_keys(item, keys) for key, item in data.items() if key not in keys}
    return [_without_keys(item, keys) for item in data] if isinstance(data, list) else data
