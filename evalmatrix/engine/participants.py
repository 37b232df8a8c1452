"""Everything that an experiment names, imported and checked before any model is called."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from evalmatrix.agents.load import load_adapter, visible_tools
from evalmatrix.agents.turns import Agent
from evalmatrix.engine.human import HumanUser
from evalmatrix.errors import InputError
from evalmatrix.judging.auditor import Auditors
from evalmatrix.llm.client import Client, Models
from evalmatrix.records import Call
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.persona import Persona
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.strict import name_of
from evalmatrix.user.users import FunctionUser, ModelUser, ScriptedUser, User
from evalmatrix.usercode.arguments import required_count
from evalmatrix.usercode.imports import resolve

# Each refusal costs a whole conversation, so an agent's limit is probed far less often than a model's.
_AGENT_CALM_ROUNDS = 50


class Participants:
    """The agents, the user and the auditors for the given scenarios. Use it with `async with participants.models`."""

    def __init__(self, experiment: ExperimentSpec, scenarios: Sequence[Scenario], *, need_keys: bool = True) -> None:
        self.experiment = experiment
        self.models = Models(experiment.folder, need_keys=need_keys)
        try:
            self.agents = {name: load_adapter(experiment, name) for name in experiment.named_agents}
            self._tools = visible_tools(experiment.tools, self.agents.values(), scenarios)
            for adapter in self.agents.values():
                adapter.connect(self.models, scenarios, experiment.timeout)
            needs_user = any(not scenario.script for scenario in scenarios)
            self.has_human = needs_user and experiment.user is not None and experiment.user.is_human
            self._user = self._load_user() if needs_user and not self.has_human else None
            self.auditors = Auditors(self.models, experiment.judge_model, scenarios, experiment.redact, self._tools)
            self.auditors.has_user_model = isinstance(self._user, Client)
        except InputError as error:
            raise InputError(f"{experiment.source}: {error}" if experiment.source else str(error)) from error

    def resolved(self) -> dict[str, Any]:
        """The experiment as it is stored."""
        return self.auditors.redactor.experiment(self.experiment.resolved() | {"tools": self._tools})

    def overrides(self) -> dict[str, Any]:
        """The keys that replaced those of the experiment's file, as they are stored."""
        return self.auditors.redactor.experiment(to_jsonable_python(self.experiment.overrides, fallback=name_of))

    def agent_endpoint(self, name: str) -> str:
        return f"agent {self.agents[name].endpoint or name}"

    def agent_caps(self) -> dict[str, int]:
        """By endpoint, the smallest cap of the agents that share it."""
        caps = sorted(((cap, name) for name in self.agents if (cap := self.agent_cap(name))), reverse=True)
        return {self.agent_endpoint(name): cap for cap, name in caps}

    def agent_cap(self, name: str) -> int | None:
        return self.experiment.agent_concurrency or self.agents[name].concurrency

    def agent(self, name: str, scenario: Scenario, calls: list[Call]) -> Agent:
        timeout = self.experiment.timeout
        limiter = self.models.limiters.get(self.agent_endpoint(name), self.agent_cap(name), timeout, _AGENT_CALM_ROUNDS)
        return Agent(self.agents[name], limiter, timeout, scenario.setup, calls)

    @property
    def user_client(self) -> Client | None:
        return self._user if isinstance(self._user, Client) else None

    def user(self, persona: Persona, scenario: Scenario, calls: list[Call]) -> User:
        if self.has_human and not scenario.script:
            return HumanUser(persona, scenario)
        if scenario.script or self._user is None:
            return ScriptedUser(scenario.script or [])
        if isinstance(self._user, Client):
            return ModelUser(self._user, persona, scenario, self.experiment.traits, calls, self.experiment.habits)
        return FunctionUser(self._user, persona, scenario, self.experiment.timeout)

    def _load_user(self) -> Client | Callable[..., Any]:
        model = self.experiment.user_model
        assert model is not None  # the experiment's own validation sees to it
        if self.experiment.user and model.function is not None:
            function: Callable[..., Any] = resolve(model.function, self.experiment.folder, "user")
            if not callable(function):
                raise InputError("user must be a function that takes persona, scenario and messages")
            # With one parameter it is a model, from messages to text.
            if required_count(function) != 1:
                return function
        return self.models.connect(model)
