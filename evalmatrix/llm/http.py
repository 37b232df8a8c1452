"""The transport for an OpenAI-protocol endpoint named by `base_url`."""

from typing import Any
from urllib.parse import urlsplit

import aiohttp

from evalmatrix import json_text
from evalmatrix.llm.concessions import Concessions
from evalmatrix.llm.context import Ollama, is_cut, mark_cut
from evalmatrix.llm.errors import ModelError, classify
from evalmatrix.llm.keys import key_header
from evalmatrix.llm.network import never_reached, proxy_for, proxy_refusal, through, tls_for
from evalmatrix.llm.reply import MAX_REPLY_BYTES, Reply, read_completion
from evalmatrix.spec.model import Model
from evalmatrix.text import as_text, parsed


def new_session(request_class: type[aiohttp.ClientRequest] = aiohttp.ClientRequest) -> aiohttp.ClientSession:
    """With no pool limit, timeout or cookies: the limiter and the deadline decide, and calls stay independent."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        request_class=request_class,
    )


async def read_body(response: aiohttp.ClientResponse) -> str:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > MAX_REPLY_BYTES:
            raise ModelError("rejected", f"the reply is larger than the limit of {MAX_REPLY_BYTES:,} bytes")
    return body.decode(errors="replace")


class HttpTransport:
    def __init__(self, model: Model) -> None:
        base = urlsplit(model.base_url or "")
        path = base.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self.endpoint = f"{base.scheme}://{base.netloc}"
        self._url = base._replace(path=path).geturl()
        self._proxy = proxy_for(self._url)
        self._route: dict[str, Any] = {"proxy": self._proxy, "ssl": tls_for(self._url), "allow_redirects": False}
        self._name = model.name
        # Only a key named for this model is sent: OPENAI_API_KEY belongs to OpenAI.
        self._headers = {"Content-Type": "application/json"} | key_header(model)
        self._concessions = Concessions(model.name)
        self._ollama = Ollama(self.endpoint + path.removesuffix("/v1/chat/completions"), model.name)
        self._session: aiohttp.ClientSession | None = None

    async def send(self, request: dict[str, Any]) -> Reply:
        return await self._concessions.send(self._send, request)

    async def _send(self, request: dict[str, Any]) -> Reply:
        self._session = self._session or new_session()
        # `params` are written the same way on both routes, and these two are litellm's.
        body = {"model": self._name, **request, **request.get("extra_body", {})}
        body.pop("extra_body", None)
        headers = self._headers | body.pop("extra_headers", {})
        try:
            async with self._session.post(
                self._url, data=json_text.dumps(body), headers=headers, **self._route
            ) as response:
                text = await read_body(response)
        except (aiohttp.ClientError, OSError) as error:
            if cause := never_reached(error, self.endpoint, self._proxy):
                raise ModelError("unreachable", cause) from None
            broke = f"the connection to {through(self.endpoint, self._proxy)} broke: {type(error).__name__}"
            raise ModelError("transient", broke) from None
        if cause := proxy_refusal(response.status, self.endpoint, self._proxy):
            raise ModelError("fatal", cause)
        if response.status >= 300:
            raise classify(response.status, text, response.headers)
        data = parsed(text)
        if isinstance(data, dict) and data.get("error") and not data.get("choices"):
            if "Unexpected endpoint" in text:  # LM Studio's answer to any wrong path
                raise ModelError("fatal", f"{self.endpoint} does not know this path: end `base_url` with /v1")
            # Gateways report an upstream failure with status 200.
            code = data["error"].get("code") if isinstance(data["error"], dict) else None
            raise classify(code if isinstance(code, int) and code >= 400 else 502, as_text(data))
        reply = read_completion(data)
        if is_cut(body["messages"], reply, data.get("usage")) or (
            data.get("system_fingerprint") == "fp_ollama"
            and await self._ollama.has_cut(self._session, body, reply.tokens_in or 0, headers=headers, **self._route)
        ):
            mark_cut(reply)
        return reply

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None
