"""Recording one turn of a LangChain or LangGraph run."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolMessage, convert_to_messages
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool
from langchain_core.tracers.context import register_configure_hook

from evalmatrix.agents.framework import FrameworkConnection, doubt_stray_calls, is_astray, wrap_once
from evalmatrix.agents.graph_messages import has_answer, is_agents, not_run, perhaps_said, why_waiting
from evalmatrix.agents.reply import ANSWER_KEYS, direct_answers, said, tool_result, value_text
from evalmatrix.messages import Chat
from evalmatrix.messages.calls import ReportedCall, ReportedResult, arguments_that_ran, call_id
from evalmatrix.messages.content import is_result
from evalmatrix.messages.failures import why_broken
from evalmatrix.messages.responses import closing
from evalmatrix.messages.values import leaves
from evalmatrix.text import parsed

_LONGEST_LABEL = 20  # characters: a classifier is often given just enough tokens for its answer
_recording: "ContextVar[Recorder | None]" = ContextVar("recording", default=None)
_at_work: "set[Recorder]" = set()
register_configure_hook(_recording, inheritable=True)


class Recorder(BaseCallbackHandler):  # type: ignore[misc]
    """Records a turn from callbacks, which show tools inside sub-agents, and messages, which show calls never run."""

    run_inline = True

    def __init__(self, connection: FrameworkConnection, tools: dict[str, Any], *, is_graph: bool) -> None:
        self._connection, self._is_graph = connection, is_graph
        self._direct = {name for name, tool in tools.items() if tool.return_direct}
        self._steps: list[Any] = []
        self._calls: dict[str, Chat] = {}  # the step that holds each call
        self._results: dict[str, ReportedResult] = {}
        self._running: dict[UUID | None, str] = {}
        self._passed_on: set[str] = set()
        self._owners: dict[str, str] = {}
        self._started: Counter[str] = Counter()
        self._parallel: list[list[Any]] = []  # the calls that a model made in one message, until one of them starts
        self._waiting: list[Any] = []  # and those of them that have not started since
        self._endings: list[tuple[str, Any]] = []  # each model call's words, and why it did not end normally

    def on_llm_end(self, response: Any, **_: Any) -> None:
        for generations in response.generations:
            message: Any = getattr(generations[0], "message", None) if generations else None
            details = {"response_metadata": getattr(message, "response_metadata", None)}
            cause = generations and why_broken(details | {"generation_info": generations[0].generation_info})
            self._endings += [(first.text.strip(), cause) for first in generations[:1]]
            if calls := getattr(message, "tool_calls", []):
                self._parallel.append(calls)
            if usage := getattr(message, "usage_metadata", None):
                cached = usage.get("input_token_details", {}).get("cache_read") or 0
                model = message.response_metadata.get("model_name") or message.response_metadata.get("model")
                self._connection.count_tokens(model, usage["input_tokens"], cached, usage["output_tokens"])

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **given: Any) -> None:
        arguments = given.get("inputs")
        asked = self._start_parallel(given.get("tool_call_id"), serialized["name"], arguments or input_str)
        if not asked and self._is_wrapped(serialized["name"], arguments or input_str):
            self._running[run_id] = ""
            return
        call_id = self._running[run_id] = _unique(asked or run_id, serialized["name"], self._started)
        (call,) = self._call(call_id, serialized["name"], input_str if arguments is None else arguments)["tool_calls"]
        is_by_hand = not given.get("tool_call_id") and arguments  # so nothing was injected for the tool alone
        call.arguments = arguments if is_by_hand else arguments_that_ran(call.arguments, arguments)

    def _is_wrapped(self, name: str, arguments: Any) -> bool:
        """Whether it starts inside a tool of that name, which passes its call on for the first time."""
        call_id = self._running.get(getattr(ensure_config().get("callbacks"), "parent_run_id", None))
        if not call_id or call_id in self._passed_on:
            return False
        (call,) = self._calls[call_id]["tool_calls"]
        if is_same := call.name == name and _are_same(call.arguments, arguments):
            self._passed_on.add(call_id)
        return bool(is_same)

    def knows(self, given_id: Any) -> bool:
        return any(call_id.startswith(f"{given_id} ") for call_id in list(self._calls))

    def expects(self, given_id: Any) -> bool:
        return self.knows(given_id) or any(call["id"] == given_id for calls in self._parallel[:] for call in calls)

    def _start_parallel(self, given: Any, name: str, arguments: Any) -> Any:
        """Records the calls of one message together, so that none seems to have waited for another. Returns its id."""

        def is_it(call: Any) -> bool:
            return bool(
                call["name"] == name and (call["id"] == given if given else _are_among(call["args"], arguments))
            )

        if calls := next((calls for calls in self._parallel if any(map(is_it, calls))), None):
            self._parallel.remove(calls)
            self._waiting += calls
            counts = self._started.copy()
            for call in (call for call in calls if call["id"]):
                self._call(_unique(call["id"], call["name"], counts), call["name"], call["args"])
        if started := max(filter(is_it, self._waiting), key=lambda call: call["args"] == arguments, default=None):
            self._waiting.remove(started)
        return started["id"] if started else given

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        call_id = self._running.pop(run_id)
        output = next((m for m in _results_in(output) if call_id.startswith(f"{m.tool_call_id} ")), output)
        is_message = isinstance(output, ToolMessage)
        failed = is_message and output.status == "error"
        self._result(call_id, output.content if is_message else output, failed)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._result(self._running.pop(run_id), f"{type(error).__name__}: {error}", True)

    def see(self, messages: list[Any], *, final: bool) -> None:
        """Words are taken only from the `final` messages, since a guardrail may still rewrite them."""
        seen: Counter[str] = Counter()
        waiting: defaultdict[str, list[str]] = defaultdict(list)
        spoken: list[Chat] = []  # words with no call, until it is known which call came after them
        for message in messages:
            if isinstance(message, ToolMessage):
                if ids := waiting[message.tool_call_id]:
                    self._result(ids.pop(0), message.content, message.status == "error")
                elif final and not self.knows(message.tool_call_id):
                    self._steps.append(tool_result(message.tool_call_id, message.content))  # of a call that is not seen
            elif isinstance(message, AIMessage):
                steps = []
                for call in (call for call in (*message.tool_calls, *message.invalid_tool_calls) if call["name"]):
                    waiting[call["id"]].append(call_id := _unique(call["id"] or call["args"], call["name"], seen))
                    steps.append(self._call(call_id, call["name"], call["args"]))
                if final and steps:
                    place = next(n for n, step in enumerate(self._steps) if step is steps[0])
                    self._steps[place:place], spoken = spoken, []
                    _say(message, steps[0])
                elif final:
                    spoken.append(_say(message, said("")))
            elif final and getattr(message, "role", None) in ("assistant", "ai"):
                spoken.append({"role": "assistant", "content": message.content})
        self._steps += spoken

    def add_answer(self, messages: list[Any], changed: dict[str, Any], asked: str) -> None:
        """Takes an answer that is no AIMessage: structured output, or whatever else the run ended on."""
        ending = list(takewhile(lambda message: not is_agents(message), reversed(messages)))[::-1]
        words = str(messages[-1].text) if messages and not ending else None
        keys = ("structured_response",) if words else ("structured_response", *ANSWER_KEYS)
        rest: dict[str, Any] = {
            key: value
            for key, value in changed.items()
            if value != asked and key not in ("messages", "structured_response")
        }
        if (answer := next((changed[key] for key in keys if changed.get(key) is not None), None)) is not None:
            if parsed(value_text(answer)) != parsed(words or ""):
                self._steps.append(said(answer))
        elif any(message.type == "human" for message in ending) and any(m.text for m in filter(is_agents, messages)):
            # A critic's, or a colleague's.
            rest["last message"] = {"role": "assistant", "content": str(ending[-1].text)}
        elif not has_answer(messages) or any(getattr(m, "name", None) in self._direct for m in ending):
            self._steps += direct_answers(ending)
        else:
            rest |= perhaps_said(ending)
        failure = why_broken(changed)
        if messages and self._is_graph:
            failure = failure or (why_waiting(messages) if answer is None else None)
            rest |= not_run(messages)
        for place, (text, cause) in enumerate(reversed(self._endings)):  # a parser or a node may have dropped it
            is_reply = len(text) > _LONGEST_LABEL and (not place or text in (words or ""))
            failure = failure or (cause if is_reply or text == (words or "").strip() else None)
        self._steps.append(closing(failure, rest))

    def steps(self) -> list[Any]:
        return list(self._steps)

    def _call(self, call_id: str, name: str, arguments: Any) -> Chat:
        if call_id not in self._calls:
            self._calls[call_id] = said("", [ReportedCall(self._shown_id(call_id), name, arguments or {})])
            self._steps.append(self._calls[call_id])
        return self._calls[call_id]

    def _result(self, call_id: str, result: Any, failed: bool) -> None:
        if known := self._results.get(call_id):
            if failed and not known.failed:  # a middleware has overruled the tool
                known.content, known.failed = value_text(result), True
        elif call_id in self._calls:
            self._results[call_id] = tool_result(self._shown_id(call_id), result, failed=failed)
            self._steps.append(self._results[call_id])

    def _shown_id(self, call_id: str) -> str:
        """The provider's own, for the first call that has it."""
        given = call_id.rsplit(" ", 2)[0]
        return given if self._owners.setdefault(given, call_id) == call_id else call_id


def _unique(given: Any, name: str, counts: Counter[str]) -> str:
    """Some providers give every call the same id. Callbacks and messages each count its uses, and so agree."""
    counts[key := f"{given} {name}"] += 1
    return f"{key} {counts[key]}"


def _say(message: Any, step: Chat) -> Chat:
    """The content goes to the reader whole, since it may hold tools that the provider ran."""
    content = message.content
    if isinstance(content, list):
        listed = {call["id"] for call in (*message.tool_calls, *message.invalid_tool_calls)}
        content = [p for p in content if isinstance(p, str) or is_result(p) or call_id(p) not in listed]
    step["content"], step["refusal"] = content, message.additional_kwargs.get("refusal")
    step["tool_outputs"] = message.additional_kwargs.get("tool_outputs")
    step["function_call"] = None if message.tool_calls else message.additional_kwargs.get("function_call")
    step["error"] = why_broken({key: getattr(message, key) for key in ("response_metadata", "additional_kwargs")})
    return step


def _are_among(asked: dict[str, Any], given: Any) -> bool:
    """A node that runs a call by hand may add arguments, or pass the only one bare."""
    if isinstance(given, dict):
        return asked.items() <= given.items()
    return list(asked.values()) == [given] or (not asked and given == "{}")


def _are_same(*arguments: Any) -> bool:
    """The only one may be passed bare."""
    first, second = ([value for _, value in leaves(each)] for each in arguments)
    return first == second


def _results_in(output: Any) -> Iterator[Any]:
    """A `Command` holds its tool's result among other messages, and a tool may return several."""
    for command in output if isinstance(output, list) else [output]:
        messages = update.get("messages") if isinstance(update := getattr(command, "update", None), dict) else command
        for message in messages if isinstance(messages, list) else [messages]:
            if isinstance(message, ToolMessage) or (message is not command and _is_result_as_dict(message)):
                yield from convert_to_messages([message])


def _is_result_as_dict(message: Any) -> bool:
    return isinstance(message, dict) and "tool_call_id" in message


@contextmanager
def watching(recorder: Recorder) -> Iterator[None]:
    """Callbacks are lost where a node gives its own, so LangChain is told to add this one to every run."""
    for name in ("run", "arun"):
        wrap_once(BaseTool, name, _noting_strays)
    token = _recording.set(recorder)
    _at_work.add(recorder)
    try:
        yield
    finally:
        _at_work.discard(recorder)
        _recording.reset(token)


def _noting_strays(run: Any) -> Any:
    """A tool that is run in a plain thread is seen only if it was given the config, or a graph's own call."""

    def running(tool: Any, *args: Any, **options: Any) -> Any:
        handlers = getattr(options.get("callbacks"), "handlers", ())
        is_seen = (each in handlers or each.expects(options.get("tool_call_id")) for each in _at_work.copy())
        if is_astray() and not any(is_seen):
            doubt_stray_calls([tool.name])
        return run(tool, *args, **options)

    return running
