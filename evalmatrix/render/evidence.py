"""A conversation's verdict, evidence and transcript as plain text, for Markdown, JUnit and pytest."""

from evalmatrix.records import Conversation, CriterionResult
from evalmatrix.render.cases import broken, cause_of, requirements
from evalmatrix.render.console import printable
from evalmatrix.text import shorten

_SPEAKERS = {"assistant": "agent", "tool": "result"}
_GUTTER = 14


def headline(conversation: Conversation) -> str:
    """One line that says why the verdict is what it is."""
    if conversation.verdict == "pass":
        return "All criteria met." if conversation.criteria else "The goal was achieved."
    if conversation.verdict == "unknown":
        return f"{cause_of(conversation)}."
    return "; ".join(map(_statement, broken(conversation))) or "The conversation failed."


def explain(conversation: Conversation, *, longest: int | None = None) -> str:
    """What was broken or left open, with its evidence, and then the transcript. `longest` cuts each text."""
    rows: list[tuple[str, str | None]] = []
    for result in requirements(conversation):
        if result.status != "met":
            rows += [(result.status, _statement(result)), ("quote", result.evidence), ("reason", result.reason)]
    rows.append(("ended", conversation.reason))
    said: list[tuple[str, str | None]] = []
    for message in conversation.messages:
        speaker = "error" if message.is_error else _SPEAKERS.get(message.role, message.role)
        said.append((f"{message.turn} {speaker}", message.content or ("" if message.tool_calls else "(empty)")))
        said += [(f"{message.turn} call", f"{call.name}({call.arguments})") for call in message.tool_calls]
    parts = ("\n".join(_row(label, text, longest) for label, text in part if text) for part in (rows, said))
    return "\n\n".join(part for part in parts if part)


def _statement(result: CriterionResult) -> str:
    turn = "" if result.turn is None else f", turn {result.turn}"
    return f"{result.criterion_id} ({result.type.replace('_', ' ')}{turn}): {shorten(result.description, 300)}"


def _row(label: str, text: str, longest: int | None) -> str:
    if longest and len(text) > longest:
        text = f"{text[:longest]}… ({len(text) - longest:,} more characters)"
    # Every line gets the bar, so that no text can pose as another speaker.
    return f"{label:>{_GUTTER - 3}} | " + f"\n{'| ':>{_GUTTER}}".join(printable(text).splitlines())
