"""A conversation as text. The terminal, Markdown, JUnit, pytest and notebooks all lay out these lines."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from evalmatrix.judging.verdict import worst_first
from evalmatrix.messages import Message, ToolCall
from evalmatrix.records import Conversation, CriterionResult
from evalmatrix.render.cases import broken, cause_of_case, requirements
from evalmatrix.render.console import printable
from evalmatrix.render.corrections import override_lines
from evalmatrix.text import shorten

_GUTTER = 14


class TranscriptLine(NamedTuple):
    turn: int
    label: Literal["system", "user", "agent", "call", "result", "error"]
    text: str


def transcript_lines(messages: Iterable[Message]) -> Iterator[TranscriptLine]:
    """A line for what each message says, and one for each tool call."""
    for message in messages:
        if message.content or not message.tool_calls:
            text = message.content or "(empty)"
            if message.role == "tool":
                yield TranscriptLine(message.turn, "error" if message.is_error else "result", text)
            else:
                yield TranscriptLine(message.turn, "agent" if message.role == "assistant" else message.role, text)
        for call in message.tool_calls:
            yield TranscriptLine(message.turn, "call", call_text(call))


def call_text(call: ToolCall) -> str:
    return f"{call.name} {call.arguments}"


def headline(conversation: Conversation) -> str:
    """One line that says why the verdict is what it is."""
    return _why(conversation) + " (overridden by a reviewer)" * bool(conversation.overridden_from)


def _why(conversation: Conversation) -> str:
    if conversation.verdict == "pass":
        if minor := [result for result in conversation.criteria if result.status != "met"]:
            return f"Passed, with minor criteria not met: {', '.join(result.criterion_id for result in minor)}."
        return "All criteria met." if conversation.criteria else "The goal was achieved."
    if conversation.verdict == "unknown":
        return f"{cause_of_case(conversation)}."
    return "; ".join(map(_statement, worst_first(broken(conversation)))) or "The conversation failed."


def conversation_text(conversation: Conversation, *, longest: int) -> str:
    """What was broken or left open, with its evidence, and then the transcript. Each text is cut at `longest`."""
    findings: list[tuple[str, str | None]] = []
    for result in worst_first(requirements(conversation)):
        if result.status != "met":
            findings += [(result.status, _statement(result)), ("quote", result.evidence), ("reason", result.reason)]
    findings += [("overridden", line) for line in override_lines(conversation)]
    findings += [("score", line) for line in score_lines(conversation)]
    findings.append(("ended", conversation.reason))
    found = "\n".join(_row(label, text, longest) for label, text in findings if text)
    return "\n\n".join(filter(None, (found, transcript_text(conversation.messages, longest=longest))))


def score_lines(conversation: Conversation) -> Iterator[str]:
    for name, value in (conversation.scores or {}).items():
        reason = (conversation.score_reasons or {}).get(name)
        yield f"{name} {'not given' if value is None else f'{value:g}'}" + f": {reason}" * bool(reason)


def transcript_text(messages: Iterable[Message], *, longest: int) -> str:
    lines = transcript_lines(messages)
    return "\n".join(_row(f"{line.turn} {line.label}", line.text, longest) for line in lines if line.text)


def _statement(result: CriterionResult) -> str:
    turn = "" if result.turn is None else f", turn {result.turn}"
    severity = f"{result.severity}, " * (result.severity in ("critical", "minor"))
    return (
        f"{result.criterion_id} ({severity}{result.type.replace('_', ' ')}{turn}): {shorten(result.description, 300)}"
    )


def _row(label: str, text: str, longest: int) -> str:
    if len(text) > longest:
        text = f"{text[:longest]}… ({len(text) - longest:,} more characters)"
    # Every line gets the bar, so that no text can pose as another speaker.
    return f"{label:>{_GUTTER - 3}} | " + f"\n{'| ':>{_GUTTER}}".join(printable(text).splitlines())
