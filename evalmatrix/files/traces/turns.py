"""One turn's words and calls, from the model calls, tool spans and output that each tell a part of it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from evalmatrix.files.traces.content import (
    Call,
    Entry,
    Words,
    read_output,
    twin_of,
    user_texts,
)
from evalmatrix.files.traces.spans import Span, in_time_order
from evalmatrix.files.traces.threads import Step
from evalmatrix.messages.calls import arguments_that_ran
from evalmatrix.messages.content import result_text
from evalmatrix.messages.failures import shows_failure
from evalmatrix.messages.values import structure_in
from evalmatrix.text import as_text

_CLOCK_STEP = 0.001  # seconds to which a start may be rounded down


def turn_of(
    given: list[Entry], steps: list[Step], thread: list[Step], spans: list[Span], *, has_reply: bool
) -> list[Entry]:
    """What the model calls show of a turn. With `has_reply`, the last words are left for the run's output to give."""
    turn = list(given)
    inner: list[Call] = []
    for step in steps:
        is_own = step in thread
        told = [entry for entry in step.asked.last_turn if isinstance(entry, Call) and (entry.id or entry.name)]
        merge(turn, told, adds=is_own)
        following = next((later for later in thread[thread.index(step) + 1 :]), None) if is_own else None
        sent_on = following.asked.last_turn if following and user_texts(following.asked.entries) else step.said.entries
        is_draft = not any(twin_of(entry, sent_on) for entry in step.said.entries)
        made = step.said.checked() if is_own else step.said.entries
        has_calls = any(isinstance(entry, Call) for entry in made)
        speaks = is_own and (has_calls or not (is_draft or (has_reply and not following)))
        for position, entry in enumerate(entry for entry in made if speaks or isinstance(entry, Call)):
            turn.append(entry := replace(entry, time=step.span.start))
            if isinstance(entry, Call):
                entry.joins &= position > 0
                inner += [] if is_own or not thread else [entry]
    # An inner call that nothing ran or answered is structured output, such as a router's choice.
    names = {span.name for span in spans if span.kind != "model"}
    return [e for e in turn if not (isinstance(e, Call) and e in inner and e.result is None and e.name not in names)]


def with_output(turn: list[Entry], output: list[Entry]) -> list[Entry]:
    """Adds the run's output, which may be its reply alone or all its messages."""
    if output and isinstance(last := output[-1], Words):
        merge(turn, output[:-1])
        if not (turn and twin_of(last, turn[-1:])) and (output[:-1] or not twin_of(last, turn)):
            turn.append(last)
    else:
        merge(turn, output)
    return turn


def merge(turn: list[Entry], told: Sequence[Entry], *, adds: bool = True) -> None:
    """Takes in another telling of the turn: results for the calls that it has, and whatever it lacks."""
    free, position = list(turn), len(turn)
    pairs = []
    for entry in told:
        is_result = isinstance(entry, Call) and entry.name is None
        pairs.append((entry, twin := twin_of(entry, turn if is_result else free)))
        if twin and not is_result:
            free.remove(twin)
    for entry, twin in reversed(pairs):
        if isinstance(entry, Call) and isinstance(twin, Call):
            twin.result, twin.failed = entry.result if twin.result is None else twin.result, twin.failed or entry.failed
        if twin:
            position = turn.index(twin)
        elif adds:
            turn.insert(position, entry)


def with_tools(turn: list[Entry], spans: list[Span], given: int = 0) -> list[Entry]:
    """Each tool span is one of the turn's calls, or else a further call. The first `given` entries came before."""
    before, turn = turn[:given], turn[given:]
    free = [entry for entry in turn if isinstance(entry, Call)]
    names = {call.name for call in free} - {span.name for span in spans if span.kind == "tool"}
    tools = [span for span in spans if span.kind == "tool" or (span.kind == "other" and span.name in names)]
    doubles = {id(inner) for tool in tools for inner in list(tool.walk())[1:] if inner.name == tool.name}
    unmatched = []
    for span in in_time_order([tool for tool in tools if id(tool) not in doubles]):
        ran = _call_of(span)
        if isinstance(twin := twin_of(ran, free), Call):
            free.remove(twin)
            _add_outcome(twin, ran)
        else:
            unmatched.append((span, ran))
    busy_until = 0.0
    for span, ran in unmatched:  # a span may show the arguments in another form than the model gave them
        if same := next((call for call in free if call.name == ran.name and not (call.id and ran.id)), None):
            free.remove(same)
            _add_outcome(same, ran)
        elif span.kind == "tool" and not (ran.id and any(isinstance(e, Call) and e.id == ran.id for e in before)):
            ran.joins = (span.start or busy_until) < busy_until  # none of the message's calls had its result yet
            ran.end = None if any(inner in tools for inner in list(span.walk())[1:]) else span.end
            ran.end = ran.end and max(ran.end - _CLOCK_STEP, span.start or 0)
            busy_until = min(busy_until if ran.joins else math.inf, ran.end or 0)
            ends_in_words = bool(turn) and isinstance(turn[-1], Words)
            later = (i for i, e in enumerate(turn) if e.time and ran.time and e.time > ran.time and _opens(e))
            turn.insert(next(later, len(turn) - ends_in_words), ran)
    return before + turn


def _opens(entry: Entry) -> bool:
    return isinstance(entry, Words) or not entry.joins


def _call_of(span: Span) -> Call:
    arguments = given = structure_in(span.input)
    output = span.output
    if (
        isinstance(arguments, dict)
        and isinstance(arguments.get("kwargs"), dict)
        and ("args" in arguments or len(arguments) == 1)
    ):
        arguments = ({"args": arguments["args"]} if arguments.get("args") else {}) | arguments[
            "kwargs"
        ]  # as a decorator records them
    if isinstance(given, dict) and "input_str" in given:  # LangChain's callback
        arguments = given.get("inputs") or structure_in(given["input_str"])
    call = Call(span.call_id, span.name, None if arguments is None else as_text(arguments), time=span.start)
    match read_output(output).entries if isinstance(structure_in(output), dict) else None:
        case [Call(name=None) as message]:  # LangChain's tools return a message
            call.id, call.result, call.failed = call.id or message.id, message.result, message.failed
        case _ if output is not None:
            call.result = result_text(output)
    if span.error:
        call.result, call.failed = call.result or span.error, True
    return call


def _add_outcome(call: Call, ran: Call) -> None:
    asked = structure_in(call.arguments)
    used = arguments_that_ran(asked, structure_in(ran.arguments))
    if used is not asked and used != asked:
        call.arguments = as_text(used)
    call.result = ran.result if call.result is None else call.result
    call.failed |= ran.failed or shows_failure(ran.result)
