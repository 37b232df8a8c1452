"""Picks the adapter for an agent.

A new adapter is one file in this folder.

- For a framework, subclass the two classes of `framework.py`, name the adapter `ADAPTER`, and have `framework_of` in
  `spec/agent.py` return the file's name for the framework's objects. The file is imported only when it is used.
- For any other kind, subclass `Adapter` and `Connection` of `base.py`, declare its settings in `spec/agent.py`, and
  add a branch to `load_adapter`.
"""

import importlib
from collections.abc import Collection, Sequence
from typing import Any

from evalmatrix.agents.base import Adapter
from evalmatrix.agents.function import FunctionAdapter
from evalmatrix.agents.prompted import PromptedAdapter
from evalmatrix.errors import InputError, suggest
from evalmatrix.spec.agent import FrameworkAgent, HttpAgent, PromptedAgent, framework_of
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.scenario import Scenario
from evalmatrix.usercode.imports import resolve


def load_adapter(experiment: ExperimentSpec, name: str) -> Adapter:
    """Imports and checks the agent's code. It needs no key and calls nothing."""
    what = "agent" if experiment.agent is not None else f"agent {name!r}"
    declared, folder = experiment.named_agents[name], experiment.folder
    if isinstance(declared, HttpAgent):
        from evalmatrix.agents.http import HttpAdapter  # it loads aiohttp

        return HttpAdapter(declared, what)
    if isinstance(declared, PromptedAgent):
        return PromptedAdapter(declared, folder, what)
    if isinstance(declared, FrameworkAgent):
        context = resolve(declared.context, folder, what)
        return _framework_adapter(resolve(declared.use, folder, what), what, context=context, price=declared.price)
    target = resolve(declared, folder, what)
    return _framework_adapter(target, what) if framework_of(target) else FunctionAdapter(target, what)


def describe_agent(experiment: ExperimentSpec, name: str) -> str:
    """The agent's instructions and tools where they are known, and otherwise its source."""
    adapter = load_adapter(experiment, name)
    listed = f"Tools: {', '.join(experiment.tools)}" if experiment.tools and adapter.tools is None else ""
    return f"{adapter.describe()}\n\n{listed}".strip()


def _framework_adapter(target: Any, what: str, **settings: Any) -> Adapter:
    if not (framework := framework_of(target)):
        raise InputError(f"{what}: `use` must name a LangChain, OpenAI Agents SDK or Pydantic AI agent")
    adapter: Adapter = importlib.import_module(f"evalmatrix.agents.{framework}").ADAPTER(target, what, **settings)
    return adapter


def visible_tools(
    listed: list[str] | None, agents: Collection[Adapter], scenarios: Sequence[Scenario]
) -> list[str] | None:
    """The experiment's own list, or else the adapters'. Refuses a check that could never see its tool."""
    tools = listed
    if listed is None and all(agent.tools is not None for agent in agents):
        # Of all agents, since one version may lack the tool that the next one adds.
        tools = list(dict.fromkeys(name for agent in agents for name in agent.tools or []))
    blind = next((agent for agent in agents if not agent.shows_tool_calls), None)
    for scenario in scenarios:
        for name in (name for check in scenario.checks for name in check.tool_names):
            checks = f"scenario {scenario.name!r} checks the"
            if blind:
                raise InputError(
                    f"{checks} tool {name!r}, but the tool calls of the HTTP {blind.what} cannot be seen: "
                    "give their path in its response as `tool_calls`"
                )
            if tools is None:
                raise InputError(f"{checks} tool {name!r}: list under `tools` the tools whose calls the agent returns")
            if name not in tools:
                raise InputError(f"{checks} unknown tool {name!r}. {suggest(name, tools)}")
    return tools
