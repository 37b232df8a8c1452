"""A person at the keyboard as the user."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from evalmatrix.llm.errors import FatalError
from evalmatrix.messages import Message
from evalmatrix.render.console import new_console, print_labelled, printable
from evalmatrix.secrets import scrub
from evalmatrix.spec.persona import Persona
from evalmatrix.spec.scenario import Scenario
from evalmatrix.text import storable
from evalmatrix.user.users import Say, words_of


class HumanUser:
    """Sees what a simulated user would: the brief and the agent's words. It talks on stderr, and has no timeout."""

    def __init__(self, persona: Persona, scenario: Scenario) -> None:
        self._persona, self._scenario = persona, scenario
        self._console = new_console(stderr=True)
        self._briefed, self._seen = False, 0

    async def next(self, messages: Sequence[Message]) -> Say:
        self.catch_up(messages)
        while True:
            self._console.print("you    ", style="bold", end=" ")
            if not (line := await _next_line()):
                raise FatalError("the input ended before the conversations did")
            if not sys.stdin.isatty():  # which would have echoed it
                self._console.print(printable(scrub(line.strip())), soft_wrap=True)
            if not (say := Say.read(storable(line))).silent:
                self._seen += bool(say.text)
                return say

    def catch_up(self, messages: Sequence[Message]) -> None:
        """Shows what the person has not seen yet."""
        if not self._briefed:
            self._briefed = True
            self._brief()
        words = words_of(messages)
        for said in words[self._seen :]:
            self._say("you" if said["role"] == "user" else "agent", said["content"] or "(empty)")
        self._seen = len(words)

    def _brief(self) -> None:
        persona, scenario = self._persona, self._scenario
        self._console.print(printable(f"\n{persona.name} x {scenario.name}"), style="bold", soft_wrap=True)
        for label, text in (("who", persona.background), ("goal", scenario.goal), ("context", scenario.context)):
            if text:
                self._say(label, text)
        self._console.print("One line is one message. [END] ends this conversation, and Ctrl-D the run.", style="dim")

    def _say(self, label: str, text: str) -> None:
        print_labelled(self._console, label.ljust(7), scrub(text), "bold")


async def _next_line() -> str:
    """Empty at the end of input. The thread is a daemon, since nothing can interrupt its read."""
    line: Future[str] = Future()
    line.set_running_or_notify_cancel()

    def read() -> None:
        try:
            line.set_result(_read_line())
        except EOFError:
            line.set_result("")
        except (OSError, ValueError, RuntimeError) as error:
            line.set_exception(FatalError(f"a human user needs input that can be read: {error}"))

    threading.Thread(target=read, name="evalmatrix-input", daemon=True).start()
    return await asyncio.wrap_future(line)


def _read_line() -> str:
    is_replaced = sys.stdin is not sys.__stdin__ or not inspect.isbuiltin(input)  # as in a notebook
    if is_replaced or sys.stdin.isatty():
        return f"{input()}\n"
    # Python aborts at exit if a thread is still waiting in a buffered read of a pipe.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as pipe:
        return pipe.readline().decode(sys.stdin.encoding, "replace")
