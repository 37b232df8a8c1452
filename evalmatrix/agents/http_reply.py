"""One turn of an HTTP agent, gathered from its response or from each event of its stream."""

from collections.abc import AsyncIterator, Iterator
from itertools import islice
from typing import Any

import aiohttp
import jmespath

from evalmatrix.agents.base import AgentError
from evalmatrix.agents.reply import said
from evalmatrix.llm.reply import MAX_REPLY_BYTES
from evalmatrix.messages.calls import CallJoiner
from evalmatrix.messages.dialects import calls_of
from evalmatrix.messages.responses import Usage, choice_message, read_usage
from evalmatrix.spec.agent import HttpAgent
from evalmatrix.text import as_text, parsed


class HttpReply:
    """Finds the words and the calls by the declared paths, or where OpenAI's protocol has them."""

    def __init__(self, declared: HttpAgent) -> None:
        self._declared = declared
        self._texts: list[str] = []
        self._joiner = CallJoiner()
        self.found_reply = self.found_calls = False
        self.usage: Usage | None = None
        self.model: Any = None
        self.error: Any = None  # a failure that the service reports with status 200

    def add_calls(self, data: Any, *, streamed: bool) -> bool:
        """Takes the tool calls in the data, and tells whether there were any."""
        calls = self._calls_in(data)
        if calls is not None:
            self.found_calls = True
            calls = parsed(calls) if isinstance(calls, str) else calls
            for item in calls if isinstance(calls, list) else [calls]:
                if not self._joiner.add(item if isinstance(item, dict) else {"name": item}, streamed=streamed):
                    raise AgentError(f"`tool_calls` leads to {outline(item)}, which has no `name`")
        return bool(calls)

    def add(self, data: Any, *, streamed: bool) -> None:
        is_tool_event = self.add_calls(data, streamed=streamed) and streamed
        words = self._words_in(data)
        parts = [] if words is None else words if isinstance(words, list) else [words]
        if any(isinstance(part, dict | list) for part in parts):
            raise AgentError(f"set `reply` to the path of the text in {with_text_paths(data)}")
        if words is not None:
            self.found_reply = True
            self._texts.append("\n".join(map(as_text, parts)))
        self.usage = read_usage(found(self._declared.usage, data)) or self.usage
        self.model = found("model", data) or self.model
        if isinstance(data, dict) and not is_tool_event and (streamed or not any(parts)):
            self.error = data.get("error") or (data if data.get("event") == "error" else None)

    @property
    def has_calls(self) -> bool:
        return bool(self._joiner.calls)

    def steps(self) -> list[Any]:
        return [*self._joiner.calls, said("".join(self._texts))]

    def _words_in(self, data: Any) -> Any:
        if self._declared.reply:
            return found(self._declared.reply, data)
        if not self._declared.speaks_openai:
            return data
        message = choice_message(data)
        return message.get("refusal") if message.get("content") is None else message["content"]

    def _calls_in(self, data: Any) -> Any:
        if self._declared.tool_calls:
            return found(self._declared.tool_calls, data)
        return (calls_of(choice_message(data)) or None) if self._declared.speaks_openai else None


async def events_of(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    """Each server-sent event's JSON object, or else its data under `data`. Its name is under `event`."""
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


def found(path: str, data: Any) -> Any:
    """The value at a JMESPath. False becomes None, since `type == 'token' && text` gives it on other events."""
    value = jmespath.search(path, data)
    return None if value is False else value


def with_text_paths(data: Any) -> str:
    """The outline of a response, and the first few paths that `reply` could be."""
    paths = [f"`{path}`" for path in islice(_paths_of_text(data), 4) if path]
    return outline(data) + (f". There is text at {', '.join(paths)}" if paths else "")


def _paths_of_text(data: Any, path: str = "", depth: int = 4) -> Iterator[str]:
    if isinstance(data, str):
        yield path.lstrip(".")
    elif isinstance(data, list) and data and depth:
        yield from _paths_of_text(data[0], f"{path}[0]", depth - 1)
    elif isinstance(data, dict) and depth:
        for key, item in data.items():
            yield from _paths_of_text(item, f"{path}.{key}" if key.isidentifier() else f'{path}."{key}"', depth - 1)


def outline(data: Any, depth: int = 3) -> str:
    """The keys without the values, which may be private."""
    if isinstance(data, list):
        return f"[{outline(data[0], depth) if data else ''}]"
    if not isinstance(data, dict):
        return "text" if isinstance(data, str) else "null" if data is None else "a value"
    keys = [f"{key}: {outline(item, depth - 1)}" for key, item in list(data.items())[:12]] if depth else ["..."]
    return f"{{{', '.join(keys)}}}"
