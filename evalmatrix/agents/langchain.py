"""A compiled LangGraph graph, which is what LangChain's `create_agent` returns, or any other runnable."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import takewhile
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage, convert_to_messages
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool

from evalmatrix.agents.base import AgentError
from evalmatrix.agents.framework import FrameworkAdapter, FrameworkConnection, doubt_stray_calls, is_astray, wrap_once
from evalmatrix.agents.graph_messages import has_answer, is_agents, not_run, perhaps_said, turn_so_far, why_waiting
from evalmatrix.agents.reply import ANSWER_KEYS, direct_answers, said, tool_result, value_text
from evalmatrix.errors import InputError
from evalmatrix.messages import Chat
from evalmatrix.messages.calls import ReportedCall, ReportedResult, arguments_that_ran, call_id
from evalmatrix.messages.content import is_result
from evalmatrix.messages.failures import why_broken
from evalmatrix.messages.responses import closing
from evalmatrix.text import parsed

_LONGEST_LABEL = 20  # characters: a classifier is often given just enough tokens for its answer


class _Recorder(BaseCallbackHandler):  # type: ignore[misc]
    """Records a turn from callbacks, which show tools inside sub-agents, and messages, which show calls never run."""

    run_inline = True

    def __init__(self, connection: FrameworkConnection) -> None:
        self._connection = connection
        self._steps: list[Any] = []
        self._calls: dict[str, Chat] = {}  # the step that holds each call
        self._results: dict[str, ReportedResult] = {}
        self._running: dict[UUID, str] = {}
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
        call_id = self._running[run_id] = _unique(asked or run_id, serialized["name"], self._started)
        (call,) = self._call(call_id, serialized["name"], input_str if arguments is None else arguments)["tool_calls"]
        is_by_hand = not given.get("tool_call_id") and arguments  # so nothing was injected for the tool alone
        call.arguments = arguments if is_by_hand else arguments_that_ran(call.arguments, arguments)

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
        if started := next(filter(is_it, self._waiting), None):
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
                elif final and not any(given.startswith(f"{message.tool_call_id} ") for given in self._calls):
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
        direct = {name for name, tool in _tools_of(self._connection.adapter.agent).items() if tool.return_direct}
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
        elif not has_answer(messages) or any(getattr(m, "name", None) in direct for m in ending):
            self._steps += direct_answers(ending)
        else:
            rest |= perhaps_said(ending)
        failure = why_broken(changed)
        if messages and _is_graph(self._connection.adapter.agent):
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


class _Connection(FrameworkConnection):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._state: dict[str, Any] = {"messages": []}
        self._recorder = _Recorder(self)

    async def answer(self, text: str) -> None:
        for name in ("run", "arun"):
            wrap_once(BaseTool, name, _noting_strays)
        self._recorder = _Recorder(self)
        ids = {"thread_id": self.session.id, "session_id": self.session.id}
        config = {"callbacks": [self._recorder], "configurable": ids}
        run = self._run_graph if _is_graph(self.adapter.agent) else self._run_chain
        messages, changed = await run(HumanMessage(text), config)
        self._recorder.see(messages, final=True)
        self._recorder.add_answer(messages, changed, text)

    def take_steps(self) -> list[Any]:
        return self._recorder.steps()

    async def _run_graph(self, asked: Any, config: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The turn's new messages, and the other keys of the state that it set."""
        graph = self.adapter.agent
        # A checkpointer holds the state under the thread's id. Without one, we carry it from turn to turn.
        given = {"messages": [asked]} if _unwrapped(graph).checkpointer else _with(self._state, asked)
        context = {} if self.instance is None else {"context": self.instance}
        old: dict[Any, Any] | None = None
        new: dict[Any, Any] = {}
        written: set[str] = set()
        async for mode, state in graph.astream(given, config, stream_mode=["values", "updates"], **context):
            if "__interrupt__" in state:
                raise AgentError("it waits at an interrupt, which a simulated user cannot answer")
            if mode == "updates":
                for update in state.values():
                    parts = update if isinstance(update, list) else [update]
                    written.update(key for part in parts if isinstance(part, dict) for key in part)
                continue
            self._state, by_id = state, {getattr(m, "id", None) or id(m): m for m in state["messages"]}
            old = by_id if old is None else old  # the first state is the input
            own = {key: message for key, message in by_id.items() if key not in old}
            new = turn_so_far(new, own, is_trimmed=next(reversed(old), None) not in by_id)
            self._recorder.see(convert_to_messages(new.values()), final=False)
        messages, changed = convert_to_messages(new.values()), {key: self._state.get(key) for key in written}
        if old and not any(map(is_agents, messages)):  # a reply that takes the id of an earlier one replaces it
            replies = (m for m in self._state["messages"] if isinstance(m, AIMessage) and m.id in old)
            messages += [message for message in replies if message != old[message.id]]
        if "messages" not in _unwrapped(graph).output_channels and any(map(changed.get, ANSWER_KEYS)):
            messages = [m.model_copy(update={"content": ""}) if is_agents(m) else m for m in messages]  # only drafts
        return messages, changed

    async def _run_chain(self, asked: Any, config: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        chain, history = self.adapter.agent, self._state["messages"]
        forms = {
            "messages": {"messages": [*history, asked]},
            "input": {"input": asked.content, "chat_history": history},
            None: [*history, asked],
        }
        output = await chain.ainvoke(forms[self.adapter.takes], config)  # type: ignore[attr-defined]
        changed: dict[str, Any] = {}
        if isinstance(output, dict):
            given: Any = forms[self.adapter.takes]  # type: ignore[attr-defined]
            changed = {key: value for key, value in output.items() if key not in given or value != given[key]}
            retrieved = [key for key, value in changed.items() if key == "context" or _holds_documents(value)]
            changed = {key: value for key, value in changed.items() if key not in retrieved}
            keys = ("messages", *ANSWER_KEYS, *(changed if retrieved and len(changed) == 1 else ()))
            output = next((changed.pop(key) for key in keys if key in changed), changed)
        if not isinstance(output, list):
            output = [output if isinstance(output, BaseMessage) else AIMessage(value_text(output))]
        known = {id(message) for message in (*history, asked)}
        new: list[Any] = convert_to_messages([message for message in output if id(message) not in known])
        self._state = {"messages": [*history, asked, *new]}
        return new, changed


class LangChainAdapter(FrameworkAdapter):
    connection_class = _Connection

    def __init__(self, agent: Any, what: str, **settings: Any) -> None:
        super().__init__(agent, what, **settings)
        keys = list(_unwrapped(agent).channels if _is_graph(agent) else agent.get_input_schema().model_fields)
        self.takes = next((key for key in ("messages", "input") if key in keys), None)
        if self.takes != "messages" if _is_graph(agent) else not self.takes and keys != ["root"]:
            raise InputError(f"{what} takes no `messages`: call it from a function that fills in its own input")

    def find_tools(self) -> dict[str, str | None] | None:
        return {name: tool.description for name, tool in _tools_of(self.agent).items()} or None

    def instructions(self) -> list[Any]:
        """`create_agent` keeps its system prompt in the model node's closure. Other graphs have only their code."""
        functions = [
            function
            for part in _parts(self.agent)
            if inspect.isfunction(function := getattr(part, "func", None) or getattr(part, "afunc", None))
        ]
        held = [value for function in functions for value in inspect.getclosurevars(function).nonlocals.values()]
        prompts = [str(value.text) for value in held if isinstance(value, BaseMessage) and value.type == "system"]
        return [*prompts, *(f for f in functions if not f.__module__.startswith(("langchain", "langgraph")))]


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


def _results_in(output: Any) -> Iterator[Any]:
    """A `Command` holds its tool's result among other messages, and a tool may return several."""
    for command in output if isinstance(output, list) else [output]:
        messages = update.get("messages") if isinstance(update := getattr(command, "update", None), dict) else command
        for message in messages if isinstance(messages, list) else [messages]:
            if isinstance(message, ToolMessage) or (message is not command and _is_result_as_dict(message)):
                yield from convert_to_messages([message])


def _is_result_as_dict(message: Any) -> bool:
    return isinstance(message, dict) and "tool_call_id" in message


def _noting_strays(run: Any) -> Any:
    """A tool that is run in a plain thread reaches no callback, unless it was given the config."""

    def running(tool: Any, *args: Any, **options: Any) -> Any:
        handlers = getattr(options.get("callbacks"), "handlers", ())
        if is_astray() and not any(isinstance(handler, _Recorder) for handler in handlers):
            doubt_stray_calls([tool.name])
        return run(tool, *args, **options)

    return running


def _holds_documents(value: Any) -> bool:
    return isinstance(value, list) and any(hasattr(item, "page_content") for item in value)


def _is_graph(agent: Any) -> bool:
    return hasattr(_unwrapped(agent), "channels") and hasattr(_unwrapped(agent), "nodes")


def _unwrapped(runnable: Any) -> Any:
    """What `with_retry` and `bind` wrap."""
    return _unwrapped(runnable.bound) if isinstance(runnable, RunnableBindingBase) else runnable


def _parts(runnable: Any) -> Iterator[Any]:
    """The runnable, and the nodes of its graph and subgraphs."""
    yield runnable
    for node in _unwrapped(runnable).nodes.values() if _is_graph(runnable) else ():
        yield from _parts(node.bound)


def _tools_of(runnable: Any) -> dict[str, Any]:
    return {name: tool for part in _parts(runnable) for name, tool in getattr(part, "tools_by_name", {}).items()}


def _with(state: dict[str, Any], asked: Any) -> dict[str, Any]:
    return state | {"messages": [*state["messages"], asked]}


ADAPTER = LangChainAdapter
