"""The body of an HTTP agent's response: its text, and the events that it holds if it is a stream."""

import json
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from evalmatrix.agents.base import AgentError
from evalmatrix.llm.reply import MAX_REPLY_BYTES
from evalmatrix.messages.failures import is_failure_kind

if TYPE_CHECKING:
    import aiohttp

Event = dict[str, Any]
VERCEL_LINE = "vercel-line"  # the name of an event made of a line such as `0:"Hello"`

_LINE_BREAK = re.compile(r"\r\n|\r|\n")  # not `splitlines`, which also breaks at characters that JSON text may hold
_DONE = re.compile(rb"(?:^|[\r\n])data: ?\[DONE\][\r\n]")
_SERVER_SENT = re.compile(r"(?:(?:id|retry|event)?:[^\r\n]*+[\r\n]++)*+data:")
_VERCEL = re.compile(r"""[03g]:"|[28]:\[|[9a-fh-k]:\{""")
_JSON_LINES = ("ndjson", "jsonl", "json-seq", "json-lines", "stream+json", "json-stream")
_NOT_JSON = object()


@dataclass
class Stream:
    events: list[Event] = field(default_factory=list)
    is_done: bool = False  # it sent `[DONE]`
    is_cut: bool = False  # in the middle of an event


class Body:
    """What has come of a response, which is worth auditing even if the rest never does."""

    def __init__(self) -> None:
        self._bytes = bytearray()
        self.content_type, self._charset = "", "utf-8"
        self.promises_finish = False  # Vercel's header says that a finish part will end the stream

    async def read(self, response: "aiohttp.ClientResponse") -> None:
        self.content_type, self._charset = response.content_type, response.charset or "utf-8"
        self.promises_finish = "x-vercel-ai-data-stream" in response.headers
        async for chunk in response.content.iter_any():
            if len(self._bytes) + len(chunk) > MAX_REPLY_BYTES:
                raise AgentError(f"its response is larger than the limit of {MAX_REPLY_BYTES:,} bytes")
            self._bytes += chunk
            if _DONE.search(self._bytes[-len(chunk) - 16 :]):
                return  # some servers leave the connection open

    def text(self) -> tuple[str, str | None]:
        """The text, and what is wrong with it if the bytes are not in the declared encoding."""
        problem = f"its response is not text in {self._charset}: name its `charset` in Content-Type"
        try:
            text = self._bytes.decode(self._charset)
        except (ValueError, LookupError):
            return self._bytes.decode("utf-8-sig", "replace"), problem
        return text.removeprefix("\ufeff"), problem if "\0" in text else None

    def stream(self, text: str) -> Stream | None:
        """None if the body is one piece. Many streams are served as plain text or JSON, so its start counts too."""
        start = text[:2000].lstrip()
        if self.content_type == "text/event-stream" or _SERVER_SENT.match(start):
            return _server_sent(text)
        lines = [line for line in _LINE_BREAK.split(text.replace("\x1e", "")) if line.strip()]
        if _VERCEL.match(start):
            return _vercel_lines(lines)
        is_declared = any(name in self.content_type for name in _JSON_LINES)
        if is_declared or (len(lines) > 1 and lines[1].startswith("{") and isinstance(_json(lines[0]), dict)):
            return _json_lines(lines)
        return None


def _server_sent(text: str) -> Stream:
    """Each event's JSON object, or else its data under `data`. Its name is under `event`."""
    stream, frames = Stream(), list[tuple[str, str]]()
    name, data = "", list[str]()
    for line in (*_LINE_BREAK.split(text), ""):  # many servers end without the blank line that closes an event
        key, _, value = line.partition(":")
        if key == "data":
            data.append(value.removeprefix(" "))
        elif key == "event":
            name = value.strip()
        elif line and key not in ("", "id", "retry"):  # a chunk with line breaks, sent as `data: {chunk}`
            data.append(line)
        elif not line:
            if data == ["[DONE]"]:
                stream.is_done = True
                break
            # Some servers leave out the blank lines between events too.
            is_many = len(data) > 1 and all(isinstance(_json(item), dict) for item in data)
            if data or name:
                frames += [(name or "message", item) for item in (data if is_many else ["\n".join(data)])]
            name, data = "", []
    values = [_json(data) for _, data in frames]
    if frames and not stream.is_done and values[-1] is _NOT_JSON:
        earlier = [value for value in values[:-1] if value is not _NOT_JSON]
        opens = ('{"', '"') if earlier and all(isinstance(value, str) for value in earlier) else ('{"',)
        stream.is_cut = frames[-1][1].startswith(opens) or (frames[-1][1] == "{" and bool(earlier))
        if stream.is_cut:
            del frames[-1], values[-1]
    # Among plain tokens, one such as `"yes"` or ` 5` is text, though it reads as JSON too.
    plain = {name for (name, data), v in zip(frames, values, strict=True) if data and not isinstance(v, str | dict)}
    for (name, raw), value in zip(frames, values, strict=True):
        if isinstance(value, dict) and value:
            stream.events.append(value | {"event": name} if is_failure_kind(name) else {"event": name} | value)
        else:
            is_json = (isinstance(value, str) and name not in plain) or (isinstance(value, list) and "{" in raw)
            stream.events.append({"event": name, "data": value if is_json or value == {} else raw})
    return stream


def _json_lines(lines: list[str]) -> Stream:
    stream = Stream()
    for line in lines:
        if line == "[DONE]":
            stream.is_done = True
        elif (value := _json(line)) is _NOT_JSON:
            stream.is_cut = True
        else:
            stream.events.append(value if isinstance(value, dict) else {"data": value})
    return stream


def _vercel_lines(lines: list[str]) -> Stream:
    stream = Stream()
    for line in lines:
        code, _, rest = line.partition(":")
        if (value := _json(rest)) is _NOT_JSON:
            stream.is_cut = True
        else:
            stream.events.append({"event": VERCEL_LINE, "code": code, "data": value})
    return stream


def _json(text: str) -> Any:
    """Not orjson, which refuses the half of an emoji that a piece may end with."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _NOT_JSON
