"""A trace's model calls, and which of them are the agent's.

Calls that go on from one another form a thread, and the thread that ends in the reply to the user is the agent's.
Others are inner calls, such as a router's: their words are not the agent's, though the tools that they ran are.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.traces.content import (
    Call,
    Content,
    Words,
    read_input,
    read_output,
    twin_of,
    user_texts,
)
from evalmatrix.files.traces.spans import Span, in_time_order
from evalmatrix.messages.failures import is_no_reply, is_receipt
from evalmatrix.messages.values import is_empty, structure_in
from evalmatrix.text import as_text

_LABEL = re.compile(r"[a-z\d][!-~]* [!-~]*[a-z\d]")  # such as `refund request`, or a date and a time
_STATUS = re.compile(r"Ok|Success|Done|Sent|Queued|Completed?|True|False")
NO_CONTENT = (
    "its model calls were recorded without their messages. Turn on the capture of content where the agent is traced, "
    "as with OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
)
UNCLEAR = "{}, and no span above them has an output that tells which one answered the user"


@dataclass(slots=True, eq=False)
class Step:
    """A model call."""

    span: Span
    asked: Content
    said: Content
    in_tool: bool  # a tool made it, as when an agent calls another


def steps_in(spans: list[Span]) -> list[Step]:
    tools = [inner for span in spans for inner in span.walk() if inner.kind == "tool"]

    def found(span: Span, parent: Span, in_tool: bool, in_model: bool) -> Iterator[Step]:
        if is_step := span.kind == "model" and not in_model and not _wraps_model(span):
            said = read_output(span.output)
            if said.data is not None:  # structured output
                said = read_output([{"role": "assistant", "content": as_text(said.data)}])
            yield Step(span, read_input(span.input, span.system), said, in_tool or _runs_during(span, parent, tools))
        for child in span.children if span.kind != "aside" else ():
            yield from found(child, span, in_tool or span.kind == "tool", (in_model or is_step) and span.kind != "tool")

    return in_order([step for span in spans for step in found(span, span, False, False)])


def in_order(steps: list[Step]) -> list[Step]:
    by_span = {id(step.span): step for step in steps}
    return [by_span[id(span)] for span in in_time_order([step.span for step in steps])]


def without_doubles(steps: list[Step]) -> list[Step]:
    """Two libraries may record one call side by side. The inner record becomes an aside."""
    kept: list[Step] = []
    for step in steps:
        outer = kept[-1] if kept else None
        if outer and step.span.end and step.span.end <= (outer.span.end or 0) and _is_same_call(step, outer):
            step.span.kind, step.span.cost = "aside", None
        else:
            kept.append(step)
    return kept


def wraps_calls(span: Span) -> bool:
    """Whether a model span stands for several calls, as one around an agent's whole loop does."""
    return _wraps_model(span) and sum(not step.in_tool for step in steps_in([span])) > 1


def _wraps_model(span: Span) -> bool:
    """A framework and the client beneath it may both record one call. The innermost that has an output counts."""
    return any(
        (child.kind == "model" and not is_empty(child.output)) or _wraps_model(child)
        for child in span.children
        if child.kind not in ("tool", "aside")
    )


def _is_same_call(step: Step, other: Step) -> bool:
    if step.span.start == other.span.start or user_texts(step.asked.entries) != user_texts(other.asked.entries):
        return False
    return bool(step.said.entries) and all(twin_of(entry, other.said.entries) for entry in step.said.entries)


def _runs_during(span: Span, parent: Span, tools: list[Span]) -> bool:
    """Some frameworks put an agent that is called as a tool beside that tool's span, and not beneath it."""
    start, end = span.start or 0, span.end or 0
    return (
        start < end
        and parent is not span
        and any((tool.start or end) <= start and end <= (tool.end or 0) and tool not in parent.walk() for tool in tools)
    )


def continues(step: Step, earlier: Step) -> bool:
    if not user_texts(step.asked.entries):
        return bool(step.asked.entries) or step.span.name == earlier.span.name
    is_another = step.span.trace == earlier.span.trace and step.asked.system != earlier.asked.system
    # A judge is shown the agent's words too. Only a call hands the conversation over to other instructions.
    said = [entry for entry in earlier.said.entries if isinstance(entry, Call) or not is_another]
    return any(twin_of(entry, step.asked.entries) for entry in said)


def threads_of(steps: list[Step]) -> list[list[Step]]:
    threads: list[list[Step]] = []
    for step in steps:
        if step.in_tool or (step.span.error and step is not steps[-1] and not step.said.entries):
            continue
        if thread := next((thread for thread in reversed(threads) if continues(step, thread[-1])), None):
            thread.append(step)
        else:
            threads.append([step])
    return threads


def agents_thread(threads: list[list[Step]], said: Content, *, has_failed: bool) -> tuple[list[Step], Content]:
    """The thread that speaks to the user, if one does, and the run's output as messages."""
    texts = {said.reply} if said.data is None else set(_texts_in(said.data))
    matching = [thread for thread in threads if is_prose(thread[-1].said.reply) and thread[-1].said.reply in texts]
    if len({thread[-1].said.reply for thread in matching}) > 1:
        raise InputError("its output holds the words of several model calls, and no key tells which is the reply")
    for thread in reversed(threads):
        for end in reversed(range(len(thread))):
            if (
                (reply := thread[end].said.reply) in texts
                and reply
                and (is_prose(reply) or not any(map(is_prose, texts)))
            ):
                return thread[: end + 1], said if said.data is None else Content([Words("assistant", reply)])
    sentences = (text for text in texts if said.data is None or not _LABEL.fullmatch(text))
    if threads and len(said.entries) <= bool(said.reply) and not said.problem and not any(map(is_prose, sentences)):
        if all(_is_label(thread, said) for thread in threads):  # so the program wrote the reply
            is_word = said.reply.isalpha() and said.reply.istitle() and not _STATUS.fullmatch(said.reply)
            return [], said if is_word and not is_no_reply(said.reply) else Content([Words("assistant", "")])
        said = Content()  # such as a status or a stream's wrapper: the words reached the user some other way
    if said.data is not None:
        replies = [reply for thread in threads if is_prose(reply := thread[-1].said.reply)]
        if (
            len(threads) == 1
            and replies
            and not any(replies[0] in text for text in texts)
            and structure_in(replies[0]) != said.data
        ):
            raise InputError("its output lacks the model's words, and no key tells which of the two is the reply")
        said = read_output([{"role": "assistant", "content": as_text(said.data)}])
    if said.entries or said.problem:
        # The reply was reworded after the model wrote it, so only the model's calls are taken.
        quoted = [thread for thread in threads if is_prose(reply := thread[-1].said.reply) and reply in said.reply]
        return threads[0] if len(threads) == 1 else quoted[-1] if quoted else [], said
    if len(threads) > 1 and not has_failed:
        raise InputError(UNCLEAR.format("it has model calls with separate histories"))
    if len(threads) == 1 and not has_failed and is_empty(threads[0][-1].span.output) and not threads[0][-1].span.error:
        raise InputError(NO_CONTENT)
    return threads[0] if len(threads) == 1 else [], said


def _is_label(thread: list[Step], output: Content) -> bool:
    """Whether it is one call that gave a word or two of data, as a classifier does, which the run did not return."""
    said = thread[0].said
    if len(thread) > 1 or len(said.entries) > 1 or not said.reply or is_no_reply(said.reply):
        return False
    data = structure_in(said.reply)
    return data != output.data and all(_LABEL.fullmatch(text) or not is_prose(text) for text in _texts_in(data))


def is_prose(text: str) -> bool:
    return (
        (" " in text or text.endswith((".", "!", "?")) or not text.isascii())
        and not is_no_reply(text)
        and not is_receipt(text)
        and not text.startswith(("data:", "event:"))
    )


def _texts_in(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data.strip()
    elif isinstance(data, list) and all(isinstance(item, str) for item in data):  # perhaps what a generator yielded
        yield from (text.strip() for text in (*data, "".join(data)))
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _texts_in(item)
