"""One conversation in the terminal, with each finding under the turn that settled it."""

from itertools import groupby

from rich.console import Console
from rich.text import Text

from evalmatrix.messages import Message
from evalmatrix.records import Conversation, CriterionResult
from evalmatrix.render.console import printable
from evalmatrix.render.tables import STYLES

_STATUS_STYLES = {"met": STYLES["pass"], "broken": STYLES["fail"], "unknown": STYLES["unknown"]}


def print_conversation(console: Console, conversation: Conversation) -> None:
    c = conversation
    console.print(printable(f"case {c.case_id}: {c.persona} x {c.scenario}, agent {c.agent}"), style="bold")
    for turn, messages in groupby(c.messages, lambda message: message.turn):
        console.print(f"\nturn {turn}", style="dim")
        for message in messages:
            print_message(console, message)
        for result in c.criteria:
            if result.turn == turn:
                _print_result(console, result)
    console.print()
    for result in c.criteria:
        if result.turn is None:
            _print_result(console, result)
    goal = {True: "achieved", False: "not achieved", None: "unknown"}[c.goal_achieved]
    console.print(f"goal: {goal}; terminated by: {c.terminated_by}" + (f"; fault: {c.fault}" if c.fault else ""))
    _print_labelled(console, f"{c.verdict}:", c.reason, STYLES[c.verdict])


def print_message(console: Console, message: Message) -> None:
    label = {"assistant": "agent", "tool": "error" if message.is_error else "result"}.get(message.role, message.role)
    if message.content or not message.tool_calls:
        _print_labelled(console, label.ljust(7), message.content, "dim" if message.role == "tool" else "bold")
    for call in message.tool_calls:
        _print_labelled(console, "call   ", f"{call.name} {call.arguments}", "dim")


def _print_result(console: Console, result: CriterionResult) -> None:
    detail = f'"{result.evidence}"' if result.evidence else result.reason or "not audited"
    text = f"{result.criterion_id} ({result.type}): {detail}" + " (disputed)" * result.disputed
    _print_labelled(console, result.status.ljust(7), text, _STATUS_STYLES[result.status])


def _print_labelled(console: Console, label: str, text: str, style: str) -> None:
    # Indented, so that no line of the text can pass for a label.
    body = printable(text).replace("\n", "\n" + " " * (len(label) + 1))
    console.print(Text.assemble((label, style), " ", body), soft_wrap=True)
