"""report.html in an ordinary Firefox, which Playwright cannot drive. These speak WebDriver BiDi to it."""

import asyncio
import json
import re
import shutil
import subprocess
from pathlib import Path

import aiohttp
import pytest
from report_runs import QUOTE, SAID, stored_run

import evalmatrix as em

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
OFFLINE = {"network.dns.disabled": True, "network.proxy.type": 0}
ENTER, ESCAPE, DOWN = "\ue007", "\ue00c", "\ue015"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FIREFOX, reason="Firefox is not installed")]


@pytest.fixture
def firefox():
    """The address of a headless Firefox."""
    profile = Path("profile").absolute()
    profile.mkdir()
    (profile / "user.js").write_text("".join(f'user_pref("{k}", {json.dumps(v)});\n' for k, v in OFFLINE.items()))
    command = [FIREFOX, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(found[0] for line in process.stderr if (found := re.search(r"ws://\S+", line)))
        finally:
            process.terminate()
            process.communicate()


class Tab:
    def __init__(self, socket):
        self.socket, self.context, self.errors = socket, None, []

    async def send(self, method, **params):
        await self.socket.send_json({"id": 1, "method": method, "params": params})
        while (reply := await self.socket.receive_json(timeout=60))["type"] == "event":
            if reply["params"]["level"] == "error":
                self.errors.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]

    async def open(self, path):
        if not self.context:
            await self.send("session.new", capabilities={})
            self.context = (await self.send("browsingContext.create", type="tab"))["context"]
            await self.send("session.subscribe", events=["log.entryAdded"], contexts=[self.context])
        await self.send("browsingContext.navigate", context=self.context, url=path.as_uri(), wait="complete")

    async def press(self, keys):
        strokes = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        keyboard = {"type": "key", "id": "keyboard", "actions": strokes}
        await self.send("input.performActions", context=self.context, actions=[keyboard])

    async def value(self, expression):
        target = {"context": self.context}
        reply = await self.send("script.evaluate", expression=expression, target=target, awaitPromise=False)
        assert reply["type"] == "success", reply
        return reply["result"].get("value")

    async def shows(self, selector, text):
        for _ in range(200):
            if text in (found := await self.value(f"document.querySelector({selector!r})?.textContent ?? ''")):
                break
            await asyncio.sleep(0.1)
        assert text in found


def test_a_compressed_report_is_read_and_searched_by_keyboard(firefox):
    def disputed(conversation):
        conversation.criteria[0].disputed = conversation.verdict == "fail"
        conversation.messages[2].content = json.dumps({"lines": list(range(200))})
        conversation.messages[0].content = "padding " * 5_000

    personas = [{"name": f"p{number}"} for number in range(20)]
    results = stored_run(
        lambda case: "unverified" if case.cell.persona.name == "p1" else "pass", adjust=disputed, personas=personas
    )
    path = em.write_reports(results, Path("out").absolute())[0]
    assert b"application/gzip" in path.read_bytes()

    async def read():
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{firefox}/session") as socket:
            tab = Tab(socket)
            await tab.open(path)
            await tab.shows("#matrix", "✕ 2/2")
            await tab.value("document.querySelector('#matrix [tabindex=\"0\"]').focus()")
            await tab.press(DOWN + ENTER)
            await tab.shows("mark.broken", QUOTE)
            assert await tab.value("document.querySelector('mark.broken').getBoundingClientRect().bottom < innerHeight")
            await tab.shows(".criteria", "the judge's votes differed")
            await tab.shows(".audit li", f"amount did not occur. Only {SAID} so far")
            await tab.shows(".tool details", '{\n  "lines": [\n    0,')
            await tab.press(ESCAPE)
            await tab.shows("#matrix :focus", "✕ 2/2")
            await tab.press("t/do it (p9")
            await tab.shows("#count", "4 of 80 cases")
            await tab.shows("mark.hit", "do it (p9")
            await tab.open(path)
            assert await tab.value("getComputedStyle(document.body).backgroundColor") == "rgb(16, 19, 23)"
            assert tab.errors == []

    asyncio.run(read())
