"""An event loop whose clock jumps over waits, and a stand-in provider that lives on it.

Minutes of quotas, latency and back-off then take milliseconds, and a busy machine cannot change what a test measures.
Agents and checks must be async: the clock does not wait for threads.
"""

import asyncio
import json
import selectors
import socket

from aiohttp import web
from model_server import Request, StandIn

import evalmatrix as em


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        if not timeout:
            return super().select(timeout)
        events = super().select(0.001)  # for bytes on their way over loopback
        if not events:
            self.now += timeout
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


class TimedServer(StandIn):
    """`times` are when requests arrived. Tests replace `serve` with a coroutine that waits, or gives a Response."""

    def __init__(self):
        self.times, self._listening = [], socket.create_server(("127.0.0.1", 0))
        super().__init__(self._listening.getsockname()[1])

    async def serve(self, request):
        return None

    def run(self, experiment, **options):
        """`em.arun` on virtual time. The server closes afterwards."""
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            return runner.run(self._run(experiment, options))

    async def _run(self, experiment, options):
        runner = web.ServerRunner(web.Server(self._handle, access_log=None))
        await runner.setup()
        await web.SockSite(runner, self._listening, backlog=1024).start()
        try:
            return await em.arun(experiment, **options)
        finally:
            await runner.cleanup()

    async def _handle(self, sent):
        request = Request(sent.path, dict(sent.headers), await sent.json())
        self.times.append(asyncio.get_running_loop().time())
        reply = await self.serve(request) or self.answer(request)
        return web.Response(text=json.dumps(reply.body), status=reply.status, headers=reply.headers)
