"""A Pydantic AI `Agent`."""

import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from inspect import isroutine, signature
from typing import Any

from pydantic_ai import Agent, DeferredToolRequests, NativeOutput, PromptedOutput, TextOutput, ToolOutput

from evalmatrix.agents.base import AgentError
from evalmatrix.agents.framework import FrameworkAdapter, FrameworkConnection, doubt_stray_calls, is_astray, wrap_once
from evalmatrix.agents.reply import said, tool_result
from evalmatrix.llm.client import Models
from evalmatrix.messages.calls import ReportedCall
from evalmatrix.spec.scenario import Scenario

_CALLS = ("tool-call", "builtin-tool-call")
_RESULTS = ("tool-return", "builtin-tool-return", "retry-prompt")
_AS_OUTPUT = "is an output function, whose calls and results no message shows. Make it a tool"
_answering: "ContextVar[_Connection | None]" = ContextVar("answering", default=None)


class _Connection(FrameworkConnection):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._history: list[Any] = []
        self._unanswered: set[str] = set()
        self._helpers = 0
        self._output_functions = _functions_in(self.adapter.agent.output_type)
        self.runs_tools = False  # otherwise a run inside this one is a validator's

    async def answer(self, text: str) -> None:
        wrap_once(Agent, "iter", _showing_calls)
        self.doubt_checks_on(self._output_functions, _AS_OUTPUT)
        async with self.adapter.agent.iter(text, message_history=self._history, deps=self.instance) as run:
            token = _answering.set(self)
            try:
                await self._follow(run)
            finally:
                _answering.reset(token)
        if isinstance(run.result.output, DeferredToolRequests):
            raise AgentError("it waits for a tool call to be approved or run, which a simulated user cannot do")
        self._history = run.result.all_messages()
        self._record_results(self._history[-1].parts)
        self.session.record(said(run.result.output, finish_reason=run.result.response.finish_reason))

    async def _follow(self, run: Any) -> None:
        """Node by node: a history processor may drop this turn's calls from the messages, and a failure ends them."""
        node = run.next_node
        while not Agent.is_end_node(node):
            if Agent.is_call_tools_node(node):
                self._record_response(node.model_response)
            elif Agent.is_model_request_node(node):
                self._record_results(node.request.parts)
            self.runs_tools = Agent.is_call_tools_node(node) and self._may_run_tools(node.model_response)
            node = await run.next(node)

    def _may_run_tools(self, response: Any) -> bool:
        """An output function may hand over to another agent. Any other output only goes to validators."""
        output = self.adapter.agent.output_type
        named = {each.name for each in (output if isinstance(output, list) else [output]) if type(each) is ToolOutput}
        is_output = all(call.name.startswith("final_result") or call.name in named for call in _calls(response.parts))
        return bool(self._output_functions) or not is_output

    def watch_helper(self, output_type: Any) -> Callable[[Any], None]:
        """What records the messages of a run inside a tool. The ids of its calls may be those of another run's."""
        self.doubt_checks_on(_functions_in(output_type), _AS_OUTPUT)
        self._helpers += 1
        prefix, seen = f"{self._helpers}:", list[Any]()

        def record(message: Any) -> None:
            if not any(message is other for other in seen):
                seen.append(message)
                if calls := _calls(message.parts, prefix):
                    self.session.record(said("", calls))
                    self._unanswered.update(call.id or "" for call in calls)
                self._record_results(message.parts, prefix)

        return record

    def _record_response(self, response: Any) -> None:
        """Final words wait for the run's end, since a validator may send them back."""
        usage, parts = response.usage, response.parts
        self.count_tokens(response.model_name, usage.input_tokens, usage.cache_read_tokens, usage.output_tokens)
        if calls := _calls(parts):
            goes_on = any(part.part_kind == "tool-call" for part in parts)
            end = len(parts) if goes_on else max(n for n, part in enumerate(parts) if part.part_kind in _CALLS)
            words = "".join(part.content for part in parts[:end] if part.part_kind == "text")
            self.session.record(said(words, calls, finish_reason=response.finish_reason))
            self._unanswered.update(call.id or "" for call in calls)
            self._record_results(parts)

    def _record_results(self, parts: Any, prefix: str = "") -> None:
        for part in parts:
            if part.part_kind in _RESULTS and (call_id := prefix + part.tool_call_id) in self._unanswered:
                self._unanswered.remove(call_id)
                failed = part.part_kind == "retry-prompt" or getattr(part, "outcome", "success") != "success"
                self.session.record(tool_result(call_id, part.content, failed=failed))


def _calls(parts: Any, prefix: str = "") -> list[ReportedCall]:
    return [ReportedCall(prefix + p.tool_call_id, p.tool_name, p.args or {}) for p in parts if p.part_kind in _CALLS]


def _functions_in(output: Any) -> list[str]:
    """The names of output functions, which no message shows, any more than their results."""
    if isinstance(output, list | tuple):
        return [name for each in output for name in _functions_in(each)]
    if isinstance(output, ToolOutput):
        return _functions_in(output.output)
    if isinstance(output, NativeOutput | PromptedOutput):
        return _functions_in(output.outputs)
    if isinstance(output, TextOutput):
        return _functions_in(output.output_function)
    return [output.__name__] if isroutine(output) else []


def _showing_calls(start: Any) -> Any:
    """Every way to run an agent goes through its `iter`."""

    @asynccontextmanager
    async def showing(agent: Any, *args: Any, **options: Any) -> AsyncIterator[Any]:
        record = None
        if (connection := _answering.get()) and connection.runs_tools:
            record = connection.watch_helper(options.get("output_type") or agent.output_type)
        elif is_astray():
            record = _record_stray
        if record and "capabilities" in signature(start).parameters:
            options["capabilities"] = [*(options.get("capabilities") or ()), _at_each_node(record)]
        async with start(agent, *args, **options) as run:
            try:
                yield run
            finally:
                if record:  # its last results, and whatever was run without hooks
                    for message in run.new_messages():
                        record(message)

    return showing


def _record_stray(message: Any) -> None:
    doubt_stray_calls([call.name for call in _calls(message.parts)])


def _at_each_node(record: Callable[[Any], None]) -> Any:
    from pydantic_ai.capabilities import Hooks

    async def before(context: Any, *, node: Any) -> Any:
        if Agent.is_call_tools_node(node):
            record(node.model_response)
        elif Agent.is_model_request_node(node):
            record(node.request)
        return node

    return Hooks(before_node_run=before)


class PydanticAIAdapter(FrameworkAdapter):
    connection_class = _Connection

    def connect(self, models: Models, scenarios: Sequence[Scenario], timeout: float) -> None:
        # Its first run would otherwise print a banner and ask Pydantic's server for the newest version.
        # The environment is restored when the run ends.
        os.environ.setdefault("PYDANTIC_AI_NO_BANNER", "1")
        os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")

    def find_tools(self) -> dict[str, str | None] | None:
        # Only plain toolsets: a wrapper can rename its tools, and a server lists them only while it runs.
        listed = [getattr(toolset, "tools", None) for toolset in self.agent.toolsets]
        return {name: tool.description for tools in listed if isinstance(tools, dict) for name, tool in tools.items()}

    def instructions(self) -> list[Any]:
        # The agent shows them nowhere in public.
        written = [*getattr(self.agent, "_system_prompts", ()), *getattr(self.agent, "_instructions", ())]
        return [getattr(part, "instruction", part) for part in written]


ADAPTER = PydanticAIAdapter
