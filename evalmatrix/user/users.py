"""The three kinds of user: a script, a Python function and a model."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from evalmatrix.faults import REFUSED, RoleFault
from evalmatrix.llm.client import Client
from evalmatrix.llm.errors import ModelError
from evalmatrix.messages import Chat, Message, without_reasoning
from evalmatrix.records import Call
from evalmatrix.secrets import Veil
from evalmatrix.spec.persona import Persona, Trait
from evalmatrix.spec.scenario import Scenario
from evalmatrix.text import storable
from evalmatrix.user.checks import own_words, writes_on
from evalmatrix.user.prompt import user_brief, user_prompt
from evalmatrix.usercode.calls import Caller, DeadlineError
from evalmatrix.usercode.imports import describe

_END = re.compile(r"[*_`]*\[\s*END\s*\][*_`.]*", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Say:
    """The user's next move. With no text and no end, the user stayed silent."""

    text: str
    ends: bool = False

    @classmethod
    def read(cls, text: str) -> "Say":
        return cls(_END.sub("", text).strip(), _END.search(text) is not None)

    @property
    def silent(self) -> bool:
        return not self.text and not self.ends


class User(Protocol):
    async def next(self, messages: Sequence[Message]) -> Say: ...


class ScriptedUser:
    def __init__(self, script: Sequence[str]) -> None:
        self._script = script

    async def next(self, messages: Sequence[Message]) -> Say:
        done = sum(message.role == "user" for message in messages)
        return Say(self._script[done], ends=done + 1 == len(self._script))


class FunctionUser:
    def __init__(self, function: Callable[..., Any], persona: Persona, scenario: Scenario, timeout: float) -> None:
        self._function, self._timeout = function, timeout
        hidden: dict[str, Any] = {"criteria": [], "scores": {}, "goal_check": None, "ground_truth": None}
        self._persona, self._scenario = persona, scenario.model_copy(update=hidden)

    async def next(self, messages: Sequence[Message]) -> Say:
        say = await self._ask(messages)
        return await self._ask(messages) if say.silent else say

    async def _ask(self, messages: Sequence[Message]) -> Say:
        caller = Caller(self._timeout)
        try:
            text = await caller.call(self._function, self._persona, self._scenario, words_of(messages))
        except DeadlineError as error:
            raise RoleFault("user", f"the user function gave {error}", timed_out=True) from None
        except Exception as error:
            raise RoleFault("user", f"the user function raised {describe(error)}") from error
        finally:
            caller.close()
        if not isinstance(text, str | None):
            raise RoleFault("user", f"the user function returned {type(text).__name__}, not text")
        return Say.read(storable(text or ""))


class ModelUser:
    def __init__(
        self,
        client: Client,
        persona: Persona,
        scenario: Scenario,
        traits: Mapping[str, Trait],
        calls: list[Call],
        habits: Mapping[str, str] | None = None,
    ) -> None:
        self._client, self._calls = client, calls
        self._veil = Veil()
        self._brief = self._veil.hide(user_brief(persona, scenario, traits, habits or {}))

    async def next(self, messages: Sequence[Message]) -> Say:
        say = await self._ask(messages)
        if say is None or say.silent:
            say = await self._ask(messages, "(The next line is the user's, and is short but not empty.)\n")
        if say is None:
            # Once the agent has spoken it may be the cause, and starting afresh would drop its bad conversations.
            unprovoked = all(message.role == "user" for message in messages)
            raise RoleFault("user", "the user model's message was cut off at its token limit", rerun=unprovoked)
        return say

    async def _ask(self, messages: Sequence[Message], reminder: str = "") -> Say | None:
        """None if the message was cut off: what is left may be half a sentence, or reasoning with no closing tag."""
        prompt = user_prompt(self._brief, words_of(messages), reminder)
        try:
            reply = await self._client.complete(prompt, role="user", calls=self._calls)
        except ModelError as error:
            what = REFUSED if error.kind in ("filtered", "context") else "the user model failed"
            raise RoleFault("user", f"{what}: {error}", timed_out=error.kind == "timeout") from None
        text = without_reasoning(reply.text)
        if reply.truncated and not writes_on(text):
            return None
        say = Say.read(own_words(text))
        return Say(self._veil.restore(own_words(say.text)), say.ends)


def words_of(messages: Sequence[Message]) -> list[Chat]:
    """What a user can see: one message for each speaker's turn, with no tool calls or results."""
    words: list[Chat] = []
    for message in messages:
        if message.role == "user" or (message.role == "assistant" and (not words or words[-1]["role"] == "user")):
            words.append({"role": message.role, "content": message.content})
        elif message.role == "assistant" and message.content:
            words[-1]["content"] = f"{words[-1]['content']}\n{message.content}".lstrip("\n")
    return words
