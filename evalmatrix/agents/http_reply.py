"""One turn of an HTTP agent, gathered from its response or from each event of its stream."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import jmespath

from evalmatrix.agents.base import AgentError, said, tool_result
from evalmatrix.messages import Chat
from evalmatrix.spec.agent import HttpAgent
from evalmatrix.text import as_text, parsed

_OPENAI_REPLY = "not_null(choices[0].delta.content, choices[0].message.content, choices[0].message.refusal)"
_OPENAI_CALLS = "choices[0].delta.tool_calls || choices[0].message.tool_calls"
_ID = ("tool_call_id", "call_id", "toolCallId", "id")
_NAME = ("name", "tool", "tool_name", "toolName")
_ARGUMENTS = ("arguments", "args", "input", "parameters", "params", "tool_input")
_RESULT = ("result", "output", "response", "observation", "content")
# Not an empty object, which would clear a prohibition on certain arguments.
_NOT_SHOWN = "(arguments not shown)"


@dataclass
class _Call:
    id: Any
    index: Any
    name: Any = None
    arguments: str | None = None
    result: Any = None
    failed: bool = False


class HttpReply:
    def __init__(self, declared: HttpAgent) -> None:
        self._declared = declared
        self._reply_path = declared.reply or (_OPENAI_REPLY if declared.speaks_openai else None)
        self._calls_path = declared.tool_calls or (_OPENAI_CALLS if declared.speaks_openai else None)
        self._texts: list[str] = []
        self._calls: list[_Call] = []
        self.found_reply = self.found_calls = False
        self.usage: Any = None
        self.model: Any = None
        self.error: Any = None  # a failure that the service reports with status 200

    def add_calls(self, data: Any, *, streamed: bool) -> bool:
        """Whether the data holds any."""
        calls = found(self._calls_path, data) if self._calls_path else None
        if calls is not None:
            self.found_calls = True
            calls = parsed(calls) if isinstance(calls, str) else calls
            for item in calls if isinstance(calls, list) else [calls]:
                self._add_call(item, streamed)
        return bool(calls)

    def add(self, data: Any, *, streamed: bool) -> None:
        is_tool_event = self.add_calls(data, streamed=streamed) and streamed
        words = found(self._reply_path, data) if self._reply_path else data
        parts = [] if words is None else words if isinstance(words, list) else [words]
        if any(isinstance(part, dict | list) for part in parts):
            raise AgentError(f"set `reply` to the path of the text in {with_text_paths(data)}")
        if words is not None:
            self.found_reply = True
            self._texts.append("\n".join(map(as_text, parts)))
        self.usage = found(self._declared.usage, data) or self.usage
        self.model = found("model", data) or self.model
        if isinstance(data, dict) and not is_tool_event and (streamed or not any(parts)):
            self.error = data.get("error") or (data if data.get("event") == "error" else None)

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def steps(self) -> list[Chat]:
        steps = []
        for call in self._calls:
            steps.append(said("", [(call.id, call.name, _NOT_SHOWN if call.arguments is None else call.arguments)]))
            if call.result is not None or call.failed:
                steps.append(tool_result(call.id, call.result, is_error=call.failed) | {"name": call.name})
        return [*steps, said("".join(self._texts))]

    def _add_call(self, item: Any, streamed: bool) -> None:
        if not isinstance(item, dict):
            item = {"name": item}
        if isinstance(item.get("function"), dict):
            item = item | item["function"]
        id_, index, name, arguments = (
            _first(item, _ID),
            item.get("index"),
            _first(item, _NAME),
            _first(item, _ARGUMENTS),
        )
        error = item.get("error")
        result = _first(item, _RESULT) if not error or error is True else error
        failed = bool(error or item.get("is_error") or item.get("status") in ("error", "failed"))
        is_result = result is not None or failed
        call = self._continued(id_, index, name, is_result=is_result, opens=bool(name) and arguments is not None)
        if call is None:
            if not name:
                raise AgentError(f"`tool_calls` leads to {outline(item)}, which has no `name`")
            self._calls.append(call := _Call(id_, index, name))
        if arguments is not None:
            is_fragment = streamed and isinstance(arguments, str) and not is_result
            call.arguments = (call.arguments or "") + arguments if is_fragment else as_text(arguments)
        if is_result:
            call.result, call.failed = result, failed

    def _continued(self, id_: Any, index: Any, name: Any, *, is_result: bool, opens: bool) -> _Call | None:
        """The call that an item adds to. Streams send a call in fragments, and its result as another item."""
        for call in reversed(self._calls):
            if call.result is not None or call.failed or (name and name != call.name):
                continue
            if opens and isinstance(parsed(call.arguments or ""), dict) and not (is_result and id_):
                continue  # another call of the same tool
            if id_ == call.id if id_ else index == call.index and (is_result or not name):
                return call
        return None


def found(path: str, data: Any) -> Any:
    """None also for false, which is what a filter such as `type == 'token' && text` gives on other events."""
    value = jmespath.search(path, data)
    return None if value is False else value


def paths_of_calls(data: Any, path: str = "") -> Iterator[str]:
    """Where the data holds something with a tool's name and arguments."""
    if isinstance(data, list):
        for item in data:
            yield from paths_of_calls(item, path)
    elif isinstance(data, dict):
        if isinstance(_first(data, _NAME), str) and _first(data, _ARGUMENTS) is not None:
            yield path.removesuffix(".function") or "@"
        for key, item in data.items():
            yield from paths_of_calls(item, f"{path}.{key}".lstrip("."))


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


def _first(item: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)
