"""The HTTP server of `view`. It listens on loopback, and answers only requests that have its key."""

import asyncio
import re
import secrets
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import orjson
from aiohttp import web
from pydantic import ValidationError, validate_call

from evalmatrix import json_text
from evalmatrix.errors import EvalmatrixError, InputError
from evalmatrix.secrets import scrub
from evalmatrix.view.site import Site

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

# With any port, since a tunnel may have another. Another name is a site that points its own at this machine.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def serve(store: Path, port: int, ready: Callable[[str], None]) -> None:
    """Serves until Ctrl-C. `ready` is given the address, which holds the key. Port 0 is any free one."""
    site, key = Site(store), secrets.token_urlsafe(24)
    site.version()  # refuses what is no store
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {error.strerror}") from None
    # One thread does all the work, so the site needs no lock.
    with listener, ThreadPoolExecutor(1, "evalmatrix-view") as worker:
        ready(f"http://127.0.0.1:{listener.getsockname()[1]}/{key}/")
        web.run_app(_app(site, key, worker), sock=listener, print=None, access_log=None, shutdown_timeout=5)


def _app(site: Site, key: str, worker: ThreadPoolExecutor) -> web.Application:
    prepared: list[object] = []

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        refusal = _refusal(request, key)
        response = web.Response(status=403, text=refusal) if refusal else await handler(request)
        response.headers.update(_HEADERS)
        if not refusal and not prepared:  # while the first page is being read
            prepared.append(worker.submit(site.prepare_latest))
        return response

    def page(make: Callable[..., str]) -> Handler:
        def respond(text: str, status: int = 200) -> web.Response:
            return web.Response(status=status, text=text, content_type="text/html")

        return _handler(worker, make, respond, lambda message: respond(site.error_page(message), 400))

    def data(make: Callable[..., Any]) -> Handler:
        def respond(value: Any) -> web.Response:
            return web.Response(body=json_text.dumps(value), content_type="application/json")

        return _handler(worker, make, respond, lambda message: web.Response(status=400, text=message))

    # The key is in the path and not in a cookie, which every other server on this machine would be sent too.
    app = web.Application(middlewares=[guard])
    pages: dict[str, Callable[..., str]]
    pages = {"": site.runs_page, "run": site.run_page, "compare": site.compare_page, "label": site.label_page}
    reads = (site.version, site.cases, site.conversation, site.search, site.question)
    app.add_routes([web.get(f"/{key}/{path}", page(make)) for path, make in pages.items()])
    app.add_routes([web.get(f"/{key}/api/{make.__name__}", data(make)) for make in reads])
    app.add_routes([web.post(f"/{key}/api/{make.__name__}", data(make)) for make in (site.override, site.answer)])
    return app


def _refusal(request: web.Request, key: str) -> str | None:
    host = request.headers.get("Host", "")
    if not _OWN_HOST.fullmatch(host):
        return "This server answers only to 127.0.0.1 and localhost."
    # A browser may leave out the origin of a request that only reads.
    own = f"http://{host}"
    if request.headers.get("Origin", own if request.method in ("GET", "HEAD") else None) != own:
        return "This request comes from another site."
    given = request.raw_path.removeprefix("/").partition("/")[0]
    if not (given.isascii() and secrets.compare_digest(given, key)):
        return "Open the whole address that `evalmatrix view` printed. It has a new key each time."
    return None


def _handler(
    worker: ThreadPoolExecutor,
    make: Callable[..., Any],
    respond: Callable[[Any], web.Response],
    refuse: Callable[[str], web.Response],
) -> Handler:
    checked = validate_call(make)

    async def handle(request: web.Request) -> web.Response:
        given: Any = None
        with suppress(orjson.JSONDecodeError):
            given = orjson.loads(await request.read()) if request.method == "POST" else dict(request.query)
        if not isinstance(given, dict):
            return refuse("the request's body is not a JSON object")
        try:
            return respond(await asyncio.get_running_loop().run_in_executor(worker, partial(checked, **given)))
        except ValidationError as error:
            return refuse("; ".join(f"{each['loc'][0]}: {each['msg']}" for each in error.errors()))
        except EvalmatrixError as error:
            return refuse(scrub(str(error)))

    return handle
