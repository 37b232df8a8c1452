"""Server-sent events, as the HTML standard defines them."""

from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from evalmatrix.agents.base import AgentError
from evalmatrix.llm.reply import MAX_REPLY_BYTES
from evalmatrix.text import parsed


async def events_of(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    """Each event's JSON object, or else its data under `data`. The event's name is under `event`."""
    name, data = "", []
    async for line in _lines(response):
        key, _, value = line.partition(":")
        if key == "data":
            data.append(value.removeprefix(" "))
        elif key == "event":
            name = value.strip()
        elif not line:
            if data == ["[DONE]"]:
                return
            if data or name:
                text = "\n".join(data)
                content = parsed(text)
                # A token such as ` 5` or `true` is text, though it reads as JSON too.
                content = content if isinstance(content, dict | list) else text
                yield {"event": name or "message"} | (content if isinstance(content, dict) else {"data": content})
            name, data = "", []


async def _lines(response: aiohttp.ClientResponse) -> AsyncIterator[str]:
    unfinished, size, after_return = bytearray(), 0, False
    async for chunk in response.content.iter_any():
        if (size := size + len(chunk)) > MAX_REPLY_BYTES:
            raise AgentError(f"its stream is larger than the limit of {MAX_REPLY_BYTES:,} bytes")
        for piece in chunk.removeprefix(b"\n" if after_return else b"").splitlines(keepends=True):
            unfinished += piece
            if piece.endswith((b"\n", b"\r")):
                yield unfinished.decode("utf-8-sig", "replace").rstrip("\r\n")
                unfinished.clear()
        after_return = chunk.endswith(b"\r")
    # Many servers end without the blank line that closes the last event.
    yield unfinished.decode("utf-8-sig", "replace")
    yield ""
