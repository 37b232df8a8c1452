"""An `Agent` of the OpenAI Agents SDK."""

from collections.abc import Iterator
from typing import Any

from agents import Agent, FunctionTool, RunConfig, Runner
from agents.exceptions import (
    InputGuardrailTripwireTriggered,
    OutputGuardrailTripwireTriggered,
    ToolInputGuardrailTripwireTriggered,
    ToolOutputGuardrailTripwireTriggered,
)

from evalmatrix.agents.base import AgentError
from evalmatrix.agents.framework import FrameworkAdapter, FrameworkConnection
from evalmatrix.agents.openai_recorder import Recorder, handoffs_of
from evalmatrix.agents.reply import said

_TRIPWIRES = (
    *(InputGuardrailTripwireTriggered, OutputGuardrailTripwireTriggered),
    *(ToolInputGuardrailTripwireTriggered, ToolOutputGuardrailTripwireTriggered),
)
_REFUSAL = "[refused: a guardrail stopped the reply]"
_IGNORED = "Multiple handoffs detected, ignoring this one."


class _Connection(FrameworkConnection):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._speaker = self.adapter.agent  # after a handoff, the agent that took over
        self._history: list[Any] = []

    async def answer(self, text: str) -> None:
        recorder = Recorder(self)
        asked = {"role": "user", "content": text}
        try:
            with recorder.watching():
                result = await Runner.run(
                    self._speaker,
                    [*self._history, asked],
                    context=self.instance,
                    hooks=recorder,
                    # By default every run is uploaded to OpenAI, whichever model it uses.
                    run_config=RunConfig(tracing_disabled=True),
                )
        except _TRIPWIRES as tripped:
            recorder.raise_overload()
            self._refuse(tripped, asked, recorder)
            return
        recorder.count_the_rest(result.context_wrapper.usage)
        recorder.raise_overload()
        if result.interruptions:
            raise AgentError("it waits for a tool call to be approved, which a simulated user cannot do")
        self._speaker, self._history = result.last_agent, result.to_input_list()
        behaviors = [found.output.behavior for found in result.tool_input_guardrail_results]
        rejections = [behavior["message"] for behavior in behaviors if behavior["type"] == "reject_content"]
        for item in result.new_items:
            if item.type in ("tool_call_output_item", "handoff_output_item"):
                output = item.to_input_item()
                recorder.result(
                    output.get("call_id"), output.get("output"), failed=output.get("output") in (*rejections, _IGNORED)
                )
        self.session.record(said(result.final_output, finish_reason=recorder.status))

    def _refuse(self, tripped: Any, asked: dict[str, str], recorder: Recorder) -> None:
        """A guardrail that trips is the agent's refusal. What its tools did stands, and the conversation goes on."""
        has_run = isinstance(tripped, ToolOutputGuardrailTripwireTriggered)
        for call_id in sorted(recorder.unanswered):
            recorder.result(call_id, "(stopped by a guardrail)", failed=not has_run)
        self.session.record(said(_REFUSAL))
        if isinstance(tripped, InputGuardrailTripwireTriggered):
            return  # kept in the history, the message would trip it on every later turn
        done = [item.to_input_item() for item in tripped.run_data.new_items] if tripped.run_data else []
        answered = {item.get("call_id") for item in done if item.get("type") == "function_call_output"}
        calls = [item for item in done if item.get("call_id") in answered]
        self._history += [asked, *calls, {"role": "assistant", "content": _REFUSAL}]
        self._speaker = tripped.run_data.last_agent if tripped.run_data else self._speaker


class OpenAIAgentsAdapter(FrameworkAdapter):
    connection_class = _Connection

    def find_tools(self) -> dict[str, str | None] | None:
        tools: dict[str, str | None] = {}
        for agent in _team(self.agent, set()):
            tools |= {tool.name: tool.description for tool in agent.tools if isinstance(tool, FunctionTool)}
            tools |= handoffs_of(agent)
        return tools

    def instructions(self) -> list[Any]:
        return [agent.instructions for agent in _team(self.agent, set())]


def _team(agent: Any, seen: set[int]) -> Iterator[Any]:
    """The agent, and those that it can hand over to or use as tools."""
    if isinstance(agent, Agent) and id(agent) not in seen:
        seen.add(id(agent))
        yield agent
        for target in agent.handoffs:
            reference = getattr(target, "_agent_ref", None)
            yield from _team(reference() if reference else target, seen)
        for tool in agent.tools:
            yield from _team(getattr(tool, "_agent_instance", None), seen)


ADAPTER = OpenAIAgentsAdapter
