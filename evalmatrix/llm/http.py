"""The transport for an OpenAI-protocol endpoint named by `base_url`."""

import urllib.request
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import orjson

from evalmatrix.llm.errors import ModelError, classify
from evalmatrix.llm.keys import named_key
from evalmatrix.llm.reply import MAX_REPLY_BYTES, Reply, read_completion
from evalmatrix.spec.model import Model
from evalmatrix.text import as_text, parsed


def new_session() -> aiohttp.ClientSession:
    """With no pool limit, timeout or cookies: the limiter and the deadline decide, and calls stay independent."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(), cookie_jar=aiohttp.DummyCookieJar()
    )


def proxy_for(url: str) -> str | None:
    # Once, here: aiohttp's `trust_env` looks it up on a thread for every request, and sends .netrc passwords too.
    parts = urlsplit(url)
    if parts.hostname in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)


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
        self._name = model.name
        # Only a key named for this model is sent: OPENAI_API_KEY belongs to OpenAI.
        key = named_key(model)
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._session: aiohttp.ClientSession | None = None

    async def send(self, request: dict[str, Any]) -> Reply:
        self._session = self._session or new_session()
        # `params` are written the same way on both routes, and these two are litellm's.
        body = {"model": self._name, **request, **request.get("extra_body", {})}
        body.pop("extra_body", None)
        headers = self._headers | body.pop("extra_headers", {})
        try:
            async with self._session.post(
                self._url, data=orjson.dumps(body), headers=headers, proxy=self._proxy, allow_redirects=False
            ) as response:
                text = await read_body(response)
        except aiohttp.ClientConnectorError as error:
            raise ModelError("unreachable", f"cannot reach {self.endpoint}: {error.os_error}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ModelError("transient", f"the connection to {self.endpoint} broke: {type(error).__name__}") from None
        if response.status >= 300:
            raise classify(response.status, text, response.headers)
        data = parsed(text)
        if isinstance(data, dict) and data.get("error") and not data.get("choices"):
            # Gateways report an upstream failure with status 200.
            code = data["error"].get("code") if isinstance(data["error"], dict) else None
            raise classify(code if isinstance(code, int) and code >= 400 else 502, as_text(data))
        return read_completion(data)

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None
