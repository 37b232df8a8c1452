"""The requests to an HTTP agent, and the credentials in them."""

import json
import os
import re
from collections.abc import Mapping
from email.message import Message
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit
from uuid import uuid4

from evalmatrix import json_text
from evalmatrix.errors import InputError
from evalmatrix.llm.network import proxy_for, tls_for
from evalmatrix.secrets import MASK, remember, remember_address, scrub
from evalmatrix.spec.agent import HttpAgent, HttpRequest, check_url
from evalmatrix.spec.template import fill_data, fill_text, placeholders, variables
from evalmatrix.text import as_text

CHAT_ROUTE = "/chat/completions"
FORM = "application/x-www-form-urlencoded"
_MULTIPART = "multipart/form-data"
_PUBLIC_HEADERS = ("accept", "content-type", "cache-control", "user-agent")


class Requests:
    """Reads the environment once, so that a missing variable stops the run before it starts."""

    def __init__(self, declared: HttpAgent) -> None:
        key = {"Authorization": f"Bearer ${{{declared.api_key_env}}}"} if declared.api_key_env else {}
        self._headers = key | declared.headers
        requests = [request for request in (declared, declared.setup, declared.teardown) if request]
        self.templates = [self._headers, *([request.url, request.body] for request in requests)]
        self._environment = {name: _variable(name) for name in variables(self.templates)}
        self.chat = _openai_request(self._checked(declared.url)) if declared.speaks_openai else declared
        self._proxies = {request.url: proxy_for(self._checked(request.url)) for request in (*requests, self.chat)}
        self._tls = {request.url: tls_for(self._checked(request.url)) for request in (*requests, self.chat)}
        self._type, self._charset = self._body_type()
        self.origin = self.origin_of(declared)
        queries = [request.url.partition("?")[2] for request in requests]
        private = [value for name, value in self._headers.items() if name.lower() not in _PUBLIC_HEADERS]
        secrets = [self._environment[name] for name in variables([private, queries, [r.body for r in requests]])]
        for value in private:
            if not placeholders(value):
                filled = fill_text(value, {}, self._environment)
                secrets += [filled, filled.removeprefix("Bearer ").removeprefix("Basic ")]
        for request in requests:
            remember_address(self._checked(request.url))
        for secret in secrets:
            remember(secret)
        literal = [value for r in requests for _, value in parse_qsl(urlsplit(self._checked(r.url)).query)]
        self._hidden = sorted(filter(None, [*secrets, *literal]), key=len, reverse=True)

    def origin_of(self, request: HttpRequest) -> str:
        """All that messages tell of an address, since a webhook's path is a credential too."""
        parts = urlsplit(self._checked(request.url))
        return f"{parts.scheme}://{parts.netloc}"

    def options(self, request: HttpRequest, values: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of aiohttp's `request`."""
        headers = {name: fill_text(value, values, self._environment) for name, value in self._headers.items()}
        body = fill_data(request.body, values, self._environment)
        data = None if body is None else self._encoded(body, headers)
        return {
            "method": request.method,
            "url": fill_text(request.url, values, self._environment, _in_url),
            "headers": headers,
            "data": data,
            "ssl": self._tls[request.url],
            "proxy": self._proxies[request.url],
            "allow_redirects": False,  # the headers would go along to a host that nobody named
        }

    def hide(self, text: str) -> str:
        """For error responses, which often repeat the request: masks even values too short to mask everywhere."""
        for secret in self._hidden:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", MASK, text)
        return scrub(text)

    def _body_type(self) -> tuple[str, str]:
        """The media type and the charset that the headers declare."""
        header = Message()
        declared = (value for name, value in self._headers.items() if name.lower() == "content-type")
        header["Content-Type"] = next(declared, "application/json")
        kind, charset = header.get_content_type(), header.get_content_charset("utf-8")
        # Browsers send JSON as plain text, to spare a preflight request.
        if "json" not in kind and kind not in (FORM, _MULTIPART, "text/plain"):
            raise InputError(f"`body` cannot be sent as {kind}: use application/json, {FORM} or {_MULTIPART}")
        if kind in (FORM, _MULTIPART) and isinstance(self.chat.body, list):
            raise InputError(f"a `body` that is sent as {kind} must be a mapping")
        try:
            "".encode(charset)
        except LookupError:
            raise InputError(f"Content-Type names the unknown charset {charset!r}") from None
        return kind, charset

    def _encoded(self, body: Any, headers: dict[str, str]) -> bytes:
        """The body as Content-Type declares it. That header is set if it is missing, or needs a boundary."""
        name = next((name for name in headers if name.lower() == "content-type"), "Content-Type")
        headers.setdefault(name, self._type)
        try:
            if self._type not in (FORM, _MULTIPART) or not isinstance(body, dict):
                data = json_text.dumps(body, default=str)
                return data if self._charset == "utf-8" else json.dumps(json_text.loads(data)).encode(self._charset)
            fields = {key: as_text(value) for key, value in body.items() if value is not None}
            if self._type == FORM:
                return urlencode(fields, encoding=self._charset).encode()
            boundary = uuid4().hex
            headers[name] = f"{_MULTIPART}; boundary={boundary}"
            parts = [
                f'--{boundary}\r\nContent-Disposition: form-data; name="{quote(key, "[] ")}"\r\n\r\n{value}\r\n'
                for key, value in fields.items()
            ]
            return f"{''.join(parts)}--{boundary}--\r\n".encode(self._charset)
        except UnicodeEncodeError:
            raise InputError(f"the message cannot be written in {self._charset}, the charset of Content-Type") from None

    def _checked(self, url: str) -> str:
        for name in variables(url):
            url = url.replace(f"${{{name}}}", self._environment[name])
        try:
            urlsplit(url).port  # noqa: B018  # raises unless it is a number
            return check_url(url)
        except ValueError:
            raise InputError("`url` must come to an http:// or https:// address with no credentials in it") from None


def _openai_request(url: str) -> HttpRequest:
    base, mark, query = url.partition("?")
    base = base.rstrip("/")
    if not base.endswith(CHAT_ROUTE):
        base += CHAT_ROUTE if urlsplit(base).path else f"/v1{CHAT_ROUTE}"
    body = {"model": "{{model}}", "messages": "{{messages}}"}
    return HttpRequest.model_construct(url=base + mark + query, method="POST", body=body)


def _in_url(text: str) -> str:
    if text in (".", ".."):
        raise InputError(f"{text!r} cannot be sent as a part of an address")
    return quote(text, safe="")


def _variable(name: str) -> str:
    value = os.environ.get(name, "").strip()
    if not value:
        raise InputError(f"{name} is not set: set it in the environment or in .env")
    if not value.isprintable():
        raise InputError(f"{name} holds a line break or a control character")
    return value
