"""The body of an HTTP agent's response: its text, and the events that it holds if it is a stream."""

import json
import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from evalmatrix.agents.base import AgentError
from evalmatrix.agents.http_unread import is_speech, names_reasoning
from evalmatrix.llm.reply import MAX_REPLY_BYTES
from evalmatrix.messages.failures import is_failure_kind

if TYPE_CHECKING:
    import aiohttp

Event = dict[str, Any]
VERCEL_LINE = "vercel-line"  # the name of an event made of a line such as `0:"Hello"`

_LINE_BREAK = re.compile(r"\r\n|\r|\n")  # not `splitlines`, which also breaks at characters that JSON text may hold
_DONE = re.compile(rb"(?:^|[\r\n])data: ?\[DONE\][\r\n]")
_SERVER_SENT = re.compile(r"(?:(?:id|retry|event)?:[^\r\n]*+[\r\n]++)*+data:")
_FIELD = re.compile(r"data(?::|\Z)|event:|id:|retry: ?\d+\Z|:")
_VERCEL = re.compile(r"""[03g]:"|[28]:\[|[9a-fh-k]:\{""")
_JSON_LINES = ("ndjson", "jsonl", "json-seq", "json-lines", "stream+json", "json-stream")
_UNSPACED = re.compile(r"[^\s\u0e00-\uabff]*")  # not in a script such as Thai or Chinese, which has no spaces
_NOT_JSON = object()


@dataclass
class Stream:
    events: list[Event] = field(default_factory=list)
    is_done: bool = False  # it sent `[DONE]`
    is_cut: bool = False  # in the middle of an event
    problem: str | None = None  # why its text cannot be trusted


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
    stream = Stream()
    frames, stream.is_done = _frames(text)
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
    for name in (name for name in plain if is_speech({"event": name}) and not names_reasoning(name)):
        words = [raw for other, raw in frames if other == name and raw]
        seams = sum(a != b and a[-1].isalpha() and b[0].isalpha() for a, b in pairwise(words))
        text = "".join(words).replace("\n", "").strip()
        if seams > 1 and _UNSPACED.fullmatch(text):  # each space was taken for padding, or never sent
            stream.problem = "its stream has words with no spaces between them: send each piece as JSON"
    return stream


def _frames(text: str) -> tuple[list[tuple[str, str]], bool]:
    """The name and the data of each event, and whether `[DONE]` came.

    Many servers write `data:` and a token as it is, with no space for padding or with its line breaks unescaped.
    """
    blocks: list[tuple[str, list[str], int]] = []  # with the line breaks beyond the two that close an event
    unpadded, is_done = set[str](), False
    parts = re.split(r"\n\n(\n*)", _LINE_BREAK.sub("\n", text))
    for block, breaks in zip(parts[::2], (*parts[1::2], ""), strict=True):
        name, data, lines = "", list[str](), list(filter(None, block.split("\n")))
        if lines and blocks and not _FIELD.match(lines[0]) and _is_token(blocks[-1][1]):
            name, earlier, more = blocks.pop()  # a token with a blank line in it goes on
            blocks.append((name, earlier, more + 2))
        for line in lines:
            key, _, value = line.partition(":")
            if not _FIELD.match(line):
                data.append(line)
            elif key == "event":
                name = value.strip()
            elif key == "data":
                data.append(f"\r{value}")  # no line holds a `\r`, so it can mark where padding may stand
        if is_done := [line.strip() for line in data] == ["[DONE]"]:
            break
        # Some servers leave out the blank lines between events too.
        is_many = len(data) > 1 and all(isinstance(_json(item), dict) for item in data)
        if data or name:
            name = name or "message"
            blocks += [(name, item, len(breaks)) for item in ([[line] for line in data] if is_many else [data])]
            if _is_token(data) and any(re.match(r"\r[^ ]", line) for line in data):
                unpadded.add(name)
    starts = [data[0] for _, data, _ in blocks if _is_token(data)]
    has_tokens = any(re.match(r"\r  \S", line) for line in starts)  # a word's own space, after the padding
    if has_tokens and starts[0].startswith("\r "):
        unpadded.clear()
    # Line breaks after every token are the server's own. After whole lines, they are the text's.
    are_words = has_tokens or len(blocks) == 1 or all(" " not in line.strip() for line in starts)
    usual = min((breaks for *_, breaks in blocks), default=0) if are_words else 0
    frames = []
    for name, data, more in blocks:
        joined = re.sub("\r" if name in unpadded else "\r ?", "", "\n".join(data))
        frames.append((name, joined + "\n" * (more - usual) if _is_token(data) else joined))
    return frames, is_done


def _is_token(data: list[str]) -> bool:
    """As opposed to JSON, around which spaces and line breaks mean nothing."""
    return bool(data) and not any(isinstance(_json(text), dict | list | str) for text in (data[0], "\n".join(data)))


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
