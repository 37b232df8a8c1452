"""Everything that an experiment names, imported and checked before any model is called."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from evalmatrix.agents.load import load_adapter, visible_tools
from evalmatrix.agents.turns import Agent
from evalmatrix.errors import InputError
from evalmatrix.judging.auditor import Auditor
from evalmatrix.judging.redaction import Redactor
from evalmatrix.llm.client import Client, Models
from evalmatrix.records import Call, Conversation, CriterionResult
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.persona import Persona
from evalmatrix.spec.scenario import Scenario
from evalmatrix.user.users import FunctionUser, ModelUser, ScriptedUser, User
from evalmatrix.usercode.calls import positional_parameters
from evalmatrix.usercode.imports import resolve

# Each refusal costs a whole conversation, so an agent's limit is probed far less often than a model's.
_AGENT_CALM_ROUNDS = 50


class Auditors:
    """What it takes to audit: the judge, the Python checks and the `redact` hook."""

    def __init__(self, models: Models, judge: Any, scenarios: Iterable[Scenario], redact: Any = None) -> None:
        self.redactor = Redactor(resolve(redact, models.folder, "redact"))
        self._judge: Client | None = None
        self._predicates: dict[str, Callable[..., Any]] = {}
        for scenario in scenarios:
            for check in scenario.checks:
                if isinstance(check.python, str) and check.python not in self._predicates:
                    self._predicates[check.python] = resolve(check.python, models.folder, f"scenario {scenario.name!r}")
            if judge and not self._judge and scenario.is_judged:
                self._judge = models.connect(judge)

    def auditor(
        self, conversation: Conversation, scenario: Scenario, earlier: Iterable[CriterionResult] = ()
    ) -> Auditor:
        return Auditor(conversation, scenario, self._judge, self.redactor, self._predicate_of, earlier)

    def _predicate_of(self, code: str | Callable[..., Any]) -> Callable[..., Any]:
        return self._predicates[code] if isinstance(code, str) else code


class Participants:
    """The agents, the user and the auditors for the given scenarios. Use it with `async with participants.models`."""

    def __init__(self, experiment: ExperimentSpec, scenarios: Sequence[Scenario], models: Models | None = None) -> None:
        self.experiment = experiment
        self.models = models or Models(experiment.folder)
        try:
            self.agents = {name: load_adapter(experiment, name) for name in experiment.named_agents}
            self._tools = visible_tools(experiment.tools, self.agents.values(), scenarios)
            for adapter in self.agents.values():
                adapter.connect(self.models, scenarios, experiment.timeout)
            self._user = self._load_user() if any(not scenario.script for scenario in scenarios) else None
            self.auditors = Auditors(self.models, experiment.judge_model, scenarios, experiment.redact)
        except InputError as error:
            raise InputError(f"{experiment.source}: {error}" if experiment.source else str(error)) from error

    def resolved(self) -> dict[str, Any]:
        """The experiment as it is stored."""
        return self.auditors.redactor.experiment(self.experiment.resolved() | {"tools": self._tools})

    def agent_endpoint(self, name: str) -> str:
        return f"agent {self.agents[name].endpoint or name}"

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
        if scenario.script or self._user is None:
            return ScriptedUser(scenario.script or [])
        if isinstance(self._user, Client):
            return ModelUser(self._user, persona, scenario, self.experiment.traits, calls)
        return FunctionUser(self._user, persona, scenario, self.experiment.timeout)

    def _load_user(self) -> Client | Callable[..., Any]:
        model = self.experiment.user_model
        assert model is not None  # the experiment's own validation sees to it
        if self.experiment.user and model.function is not None:
            function: Callable[..., Any] = resolve(model.function, self.experiment.folder, "user")
            if not callable(function):
                raise InputError("user must be a function that takes persona, scenario and messages")
            # With one parameter it is a model, from messages to text.
            if sum(p.default is p.empty for p in positional_parameters(function)) != 1:
                return function
        return self.models.connect(model)
