"""A compiled LangGraph graph, which is what LangChain's `create_agent` returns, or any other runnable."""

import inspect
from collections.abc import Iterator
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
from langchain_core.runnables.base import RunnableBindingBase

from evalmatrix.agents.base import AgentError
from evalmatrix.agents.framework import FrameworkAdapter, FrameworkConnection
from evalmatrix.agents.graph_messages import is_agents, turn_so_far
from evalmatrix.agents.langchain_recorder import Recorder, watching
from evalmatrix.agents.reply import ANSWER_KEYS, value_text
from evalmatrix.errors import InputError


class _Connection(FrameworkConnection):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._state: dict[str, Any] = {"messages": []}
        self._tools = _tools_of(self.adapter.agent)
        self._recorder = self._new_recorder()

    async def answer(self, text: str) -> None:
        self._recorder = self._new_recorder()
        ids = {"thread_id": self.session.id, "session_id": self.session.id}
        config = {"callbacks": [self._recorder], "configurable": ids}
        run = self._run_graph if _is_graph(self.adapter.agent) else self._run_chain
        with watching(self._recorder):
            messages, changed = await run(HumanMessage(text), config)
        self._recorder.see(messages, final=True)
        self._recorder.add_answer(messages, changed, text)

    def take_steps(self) -> list[Any]:
        return self._recorder.steps()

    def _new_recorder(self) -> Recorder:
        return Recorder(self, self._tools, is_graph=_is_graph(self.adapter.agent))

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
        shown = _unwrapped(graph).output_channels
        if "messages" not in shown and any(isinstance(changed.get(key), str) for key in ANSWER_KEYS if key in shown):
            changed = {key: value for key, value in changed.items() if key in shown or key not in ANSWER_KEYS}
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
