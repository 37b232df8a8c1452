"""Recording what an Agents SDK run does as it happens, with the runs inside its tools."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import agents
import agents.tool
from agents import Handoff, RunHooks, Runner
from agents.models import get_default_model

from evalmatrix.agents.framework import FrameworkConnection, doubt_stray_calls, is_astray, wrap_once
from evalmatrix.agents.reply import said, tool_result
from evalmatrix.llm.function import load_error
from evalmatrix.messages.calls import read_responses_call

_CHAT_MODELS = {
    "agents.models.openai_chatcompletions": "OpenAIChatCompletionsModel",
    "agents.extensions.models.litellm_model": "LitellmModel",
}
_recording: "ContextVar[Recorder | None]" = ContextVar("recording", default=None)
_in_guardrail = ContextVar("in_guardrail", default=False)


class Recorder(RunHooks):  # type: ignore[misc]
    """Records tool calls as they are made. Final words wait for the run's end, since a guardrail may withhold them."""

    def __init__(self, connection: FrameworkConnection) -> None:
        self._connection = connection
        self._counted = [0, 0, 0]
        self.status: Any = None  # of the model's last message
        self.unanswered: dict[Any, str | None] = {}  # the tool of each call
        self.raised: set[Any] = set()  # the calls whose tools did
        self.open_model_calls = 0  # of runs inside tools
        self.overloads: dict[str, BaseException] = {}  # of those, by a tool that has not worked since
        self.finish_reasons: dict[str, Any] = {}  # by the id of a chat completion

    @contextmanager
    def watching(self) -> Iterator[None]:
        _watch_the_sdk()
        token = _recording.set(self)
        try:
            yield
        finally:
            _recording.reset(token)

    def count_the_rest(self, usage: Any) -> None:
        """Of a whole run's usage, what is left was used by agents that ran as tools."""
        left = (max(used - seen, 0) for used, seen in zip(_tokens(usage), self._counted, strict=True))
        self._connection.count_tokens(None, *left)

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        tokens = _tokens(response.usage)
        self._connection.count_tokens(getattr(agent.model, "model", agent.model) or get_default_model(), *tokens)
        self._counted = [before + new for before, new in zip(self._counted, tokens, strict=True)]
        items = _items(response)
        self.status = next((item.get("status") for item in reversed(items) if item["type"] == "message"), None)
        for item in items[-1:]:
            self.status = self.finish_reasons.get(item.get("provider_data", {}).get("response_id")) or self.status
        if tokens[2] and tokens[2] == agent.model_settings.max_tokens:  # for other models that drop the finish reason
            self.status = "length"
        self.see_calls(response, speaks=True)

    def see_calls(self, response: Any, *, speaks: bool) -> None:
        """An agent that is used as a tool does not speak to the user."""
        items = _items(response)
        calls = [read_responses_call(item) for item in items if item["type"].endswith("_call")]
        messages = [item["content"] for item in items if item["type"] == "message" and speaks]
        if not any(item["type"] == "function_call" for item in items):
            del messages[-1:]  # the final output
        if calls or messages:
            words = "\n".join("".join(part.get("text", "") for part in parts) for parts in messages)
            self._connection.session.record(said(words, calls, finish_reason=self.status if speaks else None))
            self.unanswered |= {call.id: call.name for call in calls if not call.result}

    def note_calls(self, response: Any) -> None:
        reason = "was called by a guardrail's agent, which may or may not count as the agent's own act"
        self._connection.doubt_checks_on(_called_in(response), reason)

    def note_guardrail(self, data: Any, verdict: Any) -> None:
        """What it withholds is not recorded, since it may well be private."""
        if verdict.behavior["type"] != "allow":
            self._connection.doubt_checks_on([data.context.tool_name], "ran, and a guardrail replaced its result")

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        wrap_once(tool, "timeout_error_function", _noting_timeout)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> None:
        if (call_id := getattr(context, "tool_call_id", None)) not in self.raised:
            self.overloads.pop(tool.name, None)
        self.result(call_id, result)

    def raise_overload(self) -> None:
        """The SDK tells the agent of it as of any failed tool, but it is no fault of the agent's."""
        for error in self.overloads.values():
            raise error

    async def on_handoff(self, context: Any, from_agent: Any, to_agent: Any) -> None:
        """Of several in one response, the SDK takes the first."""
        names = handoffs_of(from_agent)
        call_id = next((call_id for call_id, name in self.unanswered.items() if name in names), None)
        self.result(call_id, json.dumps({"assistant": to_agent.name}))

    def result(self, call_id: Any, output: Any, *, failed: bool = False) -> None:
        if call_id in self.unanswered:
            del self.unanswered[call_id]
            self._connection.session.record(tool_result(call_id, output, failed=failed or call_id in self.raised))
            self.raised.discard(call_id)


class _AddedHooks(RunHooks):  # type: ignore[misc]
    """Passes on to a run's own hooks whatever the subclass does not take."""

    def __init__(self, own: Any) -> None:
        self.own = own or RunHooks()

    def __getattribute__(self, name: str) -> Any:
        is_passed_on = name.startswith("on_") and name not in vars(type(self))
        return getattr(self.own, name) if is_passed_on else super().__getattribute__(name)


class _StrayHooks(_AddedHooks):
    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        doubt_stray_calls(_called_in(response))
        await self.own.on_llm_end(context, agent, response)


class _HelperHooks(_AddedHooks):
    """Shows the calls of a run inside a tool."""

    def __init__(self, recorder: Recorder, own: Any, *, is_a_guardrails: bool) -> None:
        super().__init__(own)
        self.recorder, self.is_a_guardrails = recorder, is_a_guardrails

    async def on_llm_start(self, *args: Any) -> None:
        self.recorder.open_model_calls += 1
        await self.own.on_llm_start(*args)

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        self.recorder.open_model_calls -= 1
        if self.is_a_guardrails:
            self.recorder.note_calls(response)
        else:
            self.recorder.see_calls(response, speaks=False)
        await self.own.on_llm_end(context, agent, response)

    async def on_tool_start(self, *args: Any) -> None:
        await self.recorder.on_tool_start(*args)
        await self.own.on_tool_start(*args)

    async def on_tool_end(self, *args: Any) -> None:
        await self.recorder.on_tool_end(*args)
        await self.own.on_tool_end(*args)

    async def on_handoff(self, *args: Any, **named: Any) -> None:
        await self.recorder.on_handoff(*args, **named)
        await self.own.on_handoff(*args, **named)


def _watch_the_sdk() -> None:
    """No hook or result shows a run inside a tool or a guardrail, a tool's exception, or a chat's finish reason."""
    for name in ("run", "run_sync", "run_streamed"):
        wrap_once(Runner, name, _with_helper_hooks)
    for guardrail in (
        agents.InputGuardrail,
        agents.OutputGuardrail,
        agents.ToolInputGuardrail,
        agents.ToolOutputGuardrail,
    ):
        wrap_once(guardrail, "run", _as_guardrail)
    wrap_once(agents.tool, "maybe_invoke_function_tool_failure_error_function", _noting_failure)
    for module, name in _CHAT_MODELS.items():
        wrap_once(getattr(sys.modules.get(module), name, None), "_fetch_response", _noting_finish_reason)


def _with_helper_hooks(run: Any) -> Any:
    def running(*args: Any, **options: Any) -> Any:
        if (recorder := _recording.get()) and options.get("hooks") is not recorder:
            options["hooks"] = _HelperHooks(recorder, options.get("hooks"), is_a_guardrails=_in_guardrail.get())
        elif is_astray():
            options["hooks"] = _StrayHooks(options.get("hooks"))
        return run(*args, **options)

    return running


def _as_guardrail(run: Any) -> Any:
    async def running(*args: Any, **options: Any) -> Any:
        token = _in_guardrail.set(True)
        try:
            verdict = await run(*args, **options)
        finally:
            _in_guardrail.reset(token)
        if (recorder := _recording.get()) and isinstance(args[0], agents.ToolOutputGuardrail):
            recorder.note_guardrail(options.get("data") or args[1], verdict)
        return verdict

    return running


def _noting_failure(handle: Any) -> Any:
    def noting(*, function_tool: Any, context: Any, error: BaseException, **options: Any) -> Any:
        if recorder := _recording.get():
            recorder.raised.add(getattr(context, "tool_call_id", None))
            if recorder.open_model_calls and load_error(error):
                recorder.overloads[function_tool.name] = error
        return handle(function_tool=function_tool, context=context, error=error, **options)

    return noting


def _noting_timeout(handle: Any) -> Any:
    def noting(context: Any, error: BaseException) -> Any:
        if recorder := _recording.get():
            recorder.raised.add(getattr(context, "tool_call_id", None))
        return handle(context, error)

    return noting


def _noting_finish_reason(fetch: Any) -> Any:
    async def noting(*args: Any, **options: Any) -> Any:
        completion = await fetch(*args, **options)
        if (recorder := _recording.get()) and getattr(completion, "choices", None):
            recorder.finish_reasons[completion.id] = completion.choices[0].finish_reason
        return completion

    return noting


def _items(response: Any) -> list[dict[str, Any]]:
    return [item.model_dump(exclude_none=True, warnings=False) for item in response.output]


def _called_in(response: Any) -> list[str]:
    return [item["name"] for item in _items(response) if item["type"] == "function_call"]


def _tokens(usage: Any) -> tuple[int, int, int]:
    return usage.input_tokens, usage.input_tokens_details.cached_tokens or 0, usage.output_tokens


def handoffs_of(agent: Any) -> dict[str, str]:
    """Each one's description by the name of its tool."""
    return dict(
        (to.tool_name, to.tool_description)
        if isinstance(to, Handoff)
        else (Handoff.default_tool_name(to), Handoff.default_tool_description(to))
        for to in agent.handoffs
    )
