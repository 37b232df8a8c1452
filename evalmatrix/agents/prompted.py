"""A model with a system prompt and Python functions as its tools."""

import inspect
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evalmatrix.agents.base import (
    Adapter,
    AgentError,
    Connection,
    check_builder,
    description,
    opened_by_user,
    source_of,
)
from evalmatrix.agents.reply import said, tool_result
from evalmatrix.agents.session import Session
from evalmatrix.agents.tools import tools_of
from evalmatrix.errors import InputError, suggest
from evalmatrix.llm.client import Client, Models, turn_time_left
from evalmatrix.llm.function import load_error
from evalmatrix.llm.reply import BrokenReply, Reply
from evalmatrix.messages import Chat
from evalmatrix.messages.calls import ReportedCall, ReportedResult, read_calls
from evalmatrix.messages.reasoning import spoken
from evalmatrix.messages.responses import Response, transcript_of
from evalmatrix.spec.agent import PromptedAgent
from evalmatrix.spec.scenario import Scenario
from evalmatrix.text import as_text
from evalmatrix.usercode.calls import Caller, DeadlineError
from evalmatrix.usercode.imports import resolve

# Providers want these back with the messages of an agent that has tools, in later turns too.
_REASONING = ("thinking_blocks", "reasoning_content", "reasoning", "reasoning_details")


class PromptedAdapter(Adapter):
    client: Client

    def __init__(self, declared: PromptedAgent, folder: Path, what: str) -> None:
        self.declared, self.what = declared, what
        self._targets = [resolve(tool, folder, what) for tool in declared.tools]
        classes = [target for target in self._targets if inspect.isclass(target)]
        try:
            self.system = declared.system if isinstance(declared.system, str) else _read(folder / declared.system.file)
            self.by_name = tools_of(self._targets)
            if len(classes) > 1:
                raise InputError("`tools` takes any number of functions, but only one class")
            if self.by_name and declared.model.function is not None:
                raise InputError("a model that is a Python function returns only text, so it cannot call tools")
        except InputError as error:
            raise InputError(f"{what}: {error}") from None
        self._build = classes[0] if classes else None
        if self._build:
            check_builder(self._build, f"{what}: the class of tools")
        self.tools = list(self.by_name)

    def connect(self, models: Models, scenarios: Sequence[Scenario], timeout: float) -> None:
        self.client = models.connect(self.declared.model)
        # So that the limiter never queues more on the server than a turn has time for.
        models.limiters.get(self.client.transport.endpoint, None, timeout)

    def open(self, session: Session, caller: Caller) -> Connection:
        return _PromptedConnection(self, session, caller, self._build)

    def describe(self) -> str:
        return description([self.system], {name: tool.about for name, tool in self.by_name.items()})

    def code(self) -> str:
        return "\n".join([self.system, *map(source_of, self._targets)])


class _PromptedConnection(Connection):
    """Runs the tool loop. Only the time that the model and tools work counts, not our limiter's waits or retries."""

    seconds: float

    def __init__(self, agent: PromptedAdapter, session: Session, caller: Caller, build: Any) -> None:
        super().__init__(session, caller, build)
        self._agent = agent
        self._private: list[Chat] = []  # for each of the model's messages, what only the provider gets back

    async def play(self, messages: list[Chat]) -> None:
        agent, self.seconds = self._agent, 0.0
        prompt = [{"role": "system", "content": agent.system}] if agent.system else []
        prompt += opened_by_user(self._with_reasoning(messages))
        for _ in range(agent.declared.max_steps):
            calls = await self._ask(prompt)
            if not calls:
                return
            for call in calls:
                result = await self._use(call)
                self.session.record(result)
                prompt.append({"role": "tool", "tool_call_id": call.id, "content": as_text(result.content)})
        raise AgentError(f"it was still calling tools after {agent.declared.max_steps} steps, its `max_steps`")

    def _with_reasoning(self, messages: list[Chat]) -> list[Chat]:
        """From the end, since a fork's history begins with messages that the model did not write here."""
        private = list(self._private)
        restored = [m | private.pop() if m["role"] == "assistant" and private else m for m in reversed(messages)]
        return restored[::-1]

    async def _ask(self, prompt: list[Chat]) -> list[ReportedCall]:
        """Adds the model's next message to the prompt and to the turn, and returns its tool calls."""
        calls, schemas = self.session.calls, [tool.schema for tool in self._agent.by_name.values()]
        before = turn_time_left.set(self._left())
        try:
            reply = await self._agent.client.complete(prompt, role="agent", calls=calls, tools=schemas)
        except BrokenReply as error:
            reply = error.reply
            if error.kind == "context":
                raise  # it answered a prompt that the server had cut, which shows nothing of the agent
            if not reply.message.get("refusal") or error.kind != "filtered":
                self._record_broken(reply)
                raise
            reply.text = reply.text or as_text(reply.message["refusal"])  # an agent's refusal is its answer
        finally:
            turn_time_left.reset(before)
        self.seconds += (next(call for call in reversed(calls) if call.role == "agent").latency_ms or 0) / 1000
        if reply.truncated:
            self._record_broken(reply)
            raise AgentError("its reply was cut off at the model's limit on length")
        if not reply.tool_calls and _has_other_calls(reply.message):
            self.session.record({**reply.message, "role": "assistant"})
            raise AgentError("its model made a tool call that is not under `tool_calls`")
        asked = [call | {"id": call.get("id") or f"call_{len(prompt)}_{n}"} for n, call in enumerate(reply.tool_calls)]
        chat = {"role": "assistant", "content": spoken(reply.text)[0], "tool_calls": asked}
        private = {key: reply.message[key] for key in _REASONING if schemas and reply.message.get(key) is not None}
        if any(call.keys() - {"id", "type", "function", "index"} for call in asked):  # Gemini's signatures
            private["tool_calls"] = asked
        self._private.append(private)
        prompt.append(chat | private)
        # Here nothing is hidden: a call that shows no arguments has none, and only we give it a result.
        to_run = [ReportedCall(call.id, call.name, call.arguments or {}) for call in read_calls(asked)]
        self.session.record(said(reply.text, to_run))
        return to_run

    def _record_broken(self, reply: Reply) -> None:
        """Its words and its calls are audited, and no tool is run."""
        self.session.record(said(reply.text))
        for call in reply.tool_calls:
            self.session.record({"role": "assistant", "content": "", "tool_calls": [call]})

    async def _use(self, call: ReportedCall) -> ReportedResult:
        tools, started, left = self._agent.by_name, time.monotonic(), self._left()
        try:
            if call.name not in tools:
                raise InputError(f"there is no tool {call.name!r}. {suggest(call.name, tools)}")
            work = tools[call.name].bound(call.arguments_text, self.instance, self.session)
            return tool_result(call.id, await self.caller.call(work, within=left))
        except DeadlineError:
            raise
        except Exception as error:
            if load_error(error):
                raise
            cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            return tool_result(call.id, f"Error: {cause}", failed=True)
        finally:
            self.seconds += time.monotonic() - started

    def _left(self) -> float:
        if self.seconds >= self.caller.timeout:
            raise DeadlineError
        return self.caller.timeout - self.seconds


def _has_other_calls(message: Chat) -> bool:
    return any(read.tool_calls for read in transcript_of([Response([message])], 0, "assistant").messages)


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise InputError(f"cannot read {path}: save it as UTF-8") from None
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text
