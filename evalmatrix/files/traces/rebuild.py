"""One history from a session's spans, which tell the same messages and calls many times over.

The outermost span with an input or an output is a run: it says what the user wrote and what they got back.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.exchanges import EARLIER_KEYS
from evalmatrix.files.side_calls import Request, side_calls
from evalmatrix.files.traces.content import (
    Call,
    Content,
    Entry,
    Words,
    is_user,
    last_user,
    other_texts,
    read_input,
    read_output,
    user_texts,
)
from evalmatrix.files.traces.spans import Span, in_time_order, mapping_in
from evalmatrix.files.traces.threads import (
    NO_CONTENT,
    UNCLEAR,
    Step,
    agents_thread,
    continues,
    in_order,
    steps_in,
    threads_of,
    without_doubles,
    wraps_calls,
)
from evalmatrix.files.traces.turns import merge, turn_of, with_output, with_tools
from evalmatrix.files.traces.untyped import unread_texts
from evalmatrix.messages.failures import ending_of
from evalmatrix.messages.leftovers import leftovers_in
from evalmatrix.messages.values import is_empty
from evalmatrix.text import as_text


@dataclass(slots=True)
class History:
    entries: list[Entry] = field(default_factory=list)
    system: str = ""
    failure: str | None = None  # why a turn did not end normally
    given: list[Entry] = field(default_factory=list)  # what came before the first trace, as that tells it
    leftovers: list[str] = field(default_factory=list)  # the texts of outputs that were not read
    is_unsure: bool = False  # a reply or a result may be missing, though nothing failed
    is_unclear: bool = False  # which of its model calls spoke to the user
    follows: str | None = None  # the id of a response from which it goes on, and which it lacks
    response_id: str | None = None  # of its last model call
    _last: Step | None = None  # the latest model call, if no run was around it

    def add_session(self, traces: list[list[Span]]) -> list[Span]:
        """Takes the roots of each trace, in time order. Returns those of the traces that are no side calls."""
        read = [(roots, without_doubles(steps_in(roots)), _runs_in(roots)) for roots in traces]
        sides = side_calls([_request(*trace) for trace in read] if len(read) > 1 else [])
        self.leftovers += leftovers_in(sides.texts)
        self.is_unclear = sides.is_unsure
        kept = [trace for place, trace in enumerate(read) if place not in sides.places]
        for trace in kept:
            self._add_trace(*trace)
        calls = [step.span for _, steps, _ in read for step in steps]
        known: set[str | None] = set()
        for call in calls:
            if call.follows not in known and None not in known:  # an earlier call with no id may be the one
                self.follows = self.follows or call.follows
            known.add(call.response_id)
            self.response_id = call.response_id
        return [root for roots, *_ in kept for root in roots]

    def _add_trace(self, roots: list[Span], every_step: list[Step], runs: list[Span]) -> None:
        inside = {id(span) for run in runs for span in run.walk()}
        rest = [span for root in roots for span in root.walk() if id(span) not in inside]
        steps = [step for step in every_step if id(step.span) not in inside]
        known = len(self.entries)
        if not runs:
            self._add_bare(steps, rest)
        elif all(run.kind == "turn" for run in runs):
            for run in runs:
                self._add_stated(run)
        else:
            self._add_runs(runs, steps, rest)
        if len(roots) == 1 and "POST" in roots[0].name.split()[:2]:
            _time_from_request(self.entries[known:], roots[0])
        if not any(run.kind == "turn" for run in runs):
            spans = [span for root in roots for span in root.walk()]
            self.leftovers += unread_texts(spans, runs)
            # Programs forget to end their spans, so one that is no tool's matters only if the reply never came.
            is_unanswered = any(map(is_user, self.entries[-1:]))
            self.is_unsure |= any(span.is_open and (span.kind == "tool" or is_unanswered) for span in spans)
        self._fail(next((root.error for root in roots if root.error and root.kind in ("agent", "other")), None))

    def _add_stated(self, run: Span) -> None:
        asked, said = read_input(run.input).checked(), read_output(run.output)
        entries = said.entries if run.error else said.checked()  # a failed turn may have failed for being unreadable
        late = [entry for entry in entries if isinstance(entry, Call) and entry.name is None]  # for earlier calls
        merge(self.entries, late, adds=False)
        entries = [entry for entry in entries if entry not in late]
        self.entries += _timed([*asked, *(entries or ([Words("assistant", "")] if run.output else []))], run)

    def _add_runs(self, runs: list[Span], steps: list[Step], rest: list[Span]) -> None:
        beside = [step for step in steps if not step.in_tool]
        # What comes before an agent cannot be its reply. What comes after it may be a judge, or the reply reworded.
        is_before = all((step.span.end or math.inf) <= (runs[0].start or 0) for step in beside)
        if beside and not (is_before and all(run.kind == "agent" for run in runs)):
            raise InputError(UNCLEAR.format(f"`{runs[0].name}` and `{beside[0].span.name}` both call a model"))
        for position, run in enumerate(runs):
            own_steps, spans = list(steps_in([run])), list(run.walk())[1:]
            own_steps += [replace(step, in_tool=True) for step in steps if _nearest(runs, step.span) is run]
            spans += [span for span in rest if _nearest(runs, span) is run]
            opening, turn = self._read_run(run, in_order(own_steps), spans)
            goes_on = user_texts(self.entries)[-1:] == user_texts(opening)[-2:-1]
            if position and run.name != runs[position - 1].name and not goes_on:
                raise InputError(UNCLEAR.format(f"`{runs[position - 1].name}` and `{run.name}` both give a reply"))
            self._add_turn(opening, turn, spans, run)
            metadata = {key: value for span in (run, *spans) for key, value in span.beside.items()}
            traces_tools = any(span.kind == "tool" for span in spans)
            self.leftovers += other_texts(run.output, metadata, self.entries, traces_tools=traces_tools)
        self._last = None

    def _read_run(self, run: Span, steps: list[Step], spans: list[Span]) -> tuple[list[Entry], list[Entry]]:
        """The messages that led to the run, and those that it added."""
        asked, said = read_input(run.input, run.system), read_output(run.output)
        if said.problem and steps and "messages" in (output := mapping_in(run.output)):  # the model calls tell the same
            shorter = read_output({key: value for key, value in output.items() if key != "messages"})
            said = shorter if shorter.reply else Content()
        if isinstance(said.data, dict):  # a graph's state repeats its input
            given = mapping_in(run.input)
            said.data = {key: value for key, value in said.data.items() if given.get(key) != value}
        self._fail(said.failure)
        said.entries += _graphs_answer(mapping_in(run.output), said)
        thread, said = agents_thread(threads_of(steps), said, has_failed=bool(run.error))
        self.is_unsure |= bool(steps and said.entries) and isinstance(last := said.entries[-1], Words) and not last.text
        first = thread[0].asked if thread else Content()
        self.system = self.system or asked.system or first.system
        opening = asked.checked()
        if not opening and asked.data is None and first.data is not None:
            raise InputError(f"the input of `{thread[0].span.name}` holds no messages, and `{run.name}` has none")
        if not opening and (asked.data is None or user_texts(first.entries)):
            opening = first.checked()
        elif not opening:
            opening = [Words("user", as_text(asked.data))]
        elif len(opening) == 1 and user_texts(first.entries)[-1:] == user_texts(opening) and not first.problem:
            opening = _after_replies(first.entries)  # only the model was given the earlier turns
        elif len(opening) == 1:  # they may be the earlier turns, or examples
            self._leave_over(first.entries[: max(last_user(first.entries), 0)])
        self.leftovers += leftovers_in([mapping_in(run.input).get(key) for key in EARLIER_KEYS])
        listed = said.checked()
        if len(user_texts(listed)) > len(user_texts(opening)):  # the output is the whole history
            opening = listed[: last_user(listed) + 1]
        _refuse_hidden_turns(thread, opening, spans)
        turn = turn_of(opening[last_user(opening) + 1 :], steps, thread, spans, has_reply=bool(said.reply))
        self._fail(run.error or (_failure(thread[-1]) if thread else _error_of_last(steps)) or _bad_ending(run))
        # The error may be on the span just beneath, since Langfuse's traces have none.
        beneath = (span for span in run.children if not said.reply or span.output == run.output)
        self._fail(next((span.error for span in beneath if span.error and span.kind in ("agent", "other")), None))
        return opening, with_output(turn, said.last_turn)

    def _add_bare(self, steps: list[Step], spans: list[Span]) -> None:
        """With no run around them, model calls are the conversation only if they are all one agent's."""
        speaking = [step for step in steps if not step.in_tool]
        if speaking and not any(step.asked.entries or step.asked.data for step in speaking):
            raise InputError(NO_CONTENT)
        turns: list[list[Step]] = []
        for step in speaking:
            if step.span.error and not step.said.entries and step is not speaking[-1]:
                continue  # it was tried again
            if step.asked.data is not None:
                raise InputError(f"the input of `{step.span.name}` holds no messages")
            if is_empty(step.span.output) and not step.span.error:
                raise InputError(f"`{step.span.name}` was recorded without its output")
            goes_on = bool(self._last and continues(step, self._last))
            same_agent = (
                self._last and step.asked.system == self._last.asked.system and (step.asked.system or not turns)
            )
            if self._last and not goes_on and not same_agent:
                raise InputError(UNCLEAR.format("it has model calls with separate histories"))
            if turns and goes_on and not (step.asked.entries and is_user(step.asked.entries[-1])):
                turns[-1].append(step)
            else:
                turns.append([step])
            self._last = step
        firsts = [turn[0].span for turn in turns]
        for thread in turns:
            first, opening = thread[0], thread[0].asked.checked()
            own = [span for span in spans if _nearest(firsts, span) is first.span]
            inner = [step for step in steps if step.in_tool and _nearest(firsts, step.span) is first.span]
            turn = turn_of(first.asked.last_turn, in_order(thread + inner), thread, own, has_reply=False)
            self.system = self.system or first.asked.system
            self._fail(_failure(thread[-1]))
            self._add_turn(opening, turn, own, replace(first.span, end=thread[-1].span.end))
        if not turns:
            self._add_tools(spans)
        self._fail(next((s.error for s in spans if s.kind == "agent" and s.error and not _is_in_tool(s, spans)), None))

    def _add_tools(self, spans: list[Span]) -> None:
        """A tool may run in a trace of its own, after the one in which the model asked for it."""
        start = len(self.entries)
        while start and isinstance(last := self.entries[start - 1], Call) and last.result is None:
            start -= 1
        self.entries[start:] = with_tools(self.entries[start:], spans)

    def _add_turn(self, opening: list[Entry], turn: list[Entry], spans: list[Span], run: Span) -> None:
        """`opening` may repeat any of the history so far, and `turn` repeats what follows its last user message."""
        asked = last_user(opening)
        known, told = user_texts(self.entries), user_texts(opening)
        given = opening[asked + 1 :]
        if not self.entries:
            self.given = opening if given else opening[: max(asked, 0)]
        if self.entries and (given or not told) and told[-1:] in ([], known[-1:]):  # the same turn goes on
            start = last_user(self.entries) + 1
            before = self.entries[start:]
            merge(before, turn[: len(given)])
            run = replace(run, start=self.entries[start - 1].time or run.start)
            self.entries[start:] = before + _timed(with_tools(turn, spans, len(given))[len(given) :], run)
            return
        starts = [index for index, entry in enumerate(opening) if is_user(entry)]
        shared = next((n for n in range(len(told) - 1, 0, -1) if known[-n:] == told[:n][-len(known) :]), 0)
        if self.entries and shared:  # a result or a reply may show only in the next turn's history
            before = self.entries[(start := last_user(self.entries) + 1) :]
            merge(before, [e for e in opening[starts[shared - 1] : starts[shared]] if isinstance(e, Call)])
            self.entries[start:] = before
        fresh = starts[shared] if shared else max(asked, 0) if self.entries else 0
        self._leave_over(opening[:fresh])
        self.entries += opening[fresh : max(asked, 0)]
        self.entries += _timed([*opening[max(asked, 0) : asked + 1], *with_tools(turn, spans, len(given))], run)

    def _leave_over(self, history: list[Entry]) -> None:
        """What the agent said or called by a history, though no span tells of it."""
        known = {entry.text if isinstance(entry, Words) else entry.name for entry in self.entries} if history else ()
        told = (entry.text if isinstance(entry, Words) else entry.name for entry in history if not is_user(entry))
        self.leftovers += [text for text in told if text and text not in known]

    def _fail(self, cause: str | None) -> None:
        self.failure = self.failure or cause


def _request(roots: list[Span], steps: list[Step], runs: list[Span]) -> Request:
    """What tells whether the trace is a side call."""
    step = next((step for step in reversed(steps) if not step.in_tool), None)
    run = next((run for run in runs if not step or run.name != step.span.name), None)  # or it is only the call's trace
    asked = step.asked if step else read_input(run.input) if run else Content()
    reply = (run and read_output(run.output).reply) or (step.said.reply if step else "")
    has_calls = any(isinstance(entry, Call) for each in steps for entry in (*each.asked.last_turn, *each.said.entries))
    return Request(
        asked.system,
        "".join((told := user_texts(asked.entries))[-1:]),
        reply,
        has_history=len(told) > 1 or bool(step and step.span.follows),
        acts=len(steps) != 1 or has_calls or any(s.kind in ("tool", "turn") for root in roots for s in root.walk()),
        handler=run.name if run else "",
    )


def _runs_in(roots: list[Span]) -> list[Span]:
    return in_time_order([run for root in roots for run in _runs(root, is_root=len(roots) == 1)])


def _runs(span: Span, *, is_root: bool = False) -> Iterator[Span]:
    if span.kind in ("aside", "tool") or (span.kind == "model" and not wraps_calls(span)):
        return
    has_content = not (is_empty(span.input) and is_empty(span.output))
    works = is_root or span.kind == "agent" or any(inner.kind in ("model", "tool") for inner in span.walk())
    turns = [inner for inner in span.walk() if inner.kind == "turn"]
    if turns or (has_content and works):
        yield from turns or [span]
    else:
        for child in span.children:
            yield from _runs(child, is_root=is_root and len(span.children) == 1)


def _nearest(starts: list[Span], span: Span) -> Span:
    """The last of them to start before the span did, or else the first."""
    return next((start for start in reversed(starts) if (start.start or 0) <= (span.start or 0)), starts[0])


def _is_in_tool(span: Span, spans: list[Span]) -> bool:
    return any(span in tool.walk() for tool in spans if tool.kind == "tool")


def _failure(step: Step) -> str | None:
    return step.span.error or step.said.failure or _bad_ending(step.span)


def _error_of_last(steps: list[Step]) -> str | None:
    """Where no model call gave the reply, which may then be the program's apology."""
    return next((_failure(step) for step in reversed(steps) if not step.in_tool), None)


def _bad_ending(span: Span) -> str | None:
    reason = span.stated.get("finish_reason")
    return None if ending_of(reason) == "complete" else reason


def _after_replies(entries: list[Entry]) -> list[Entry]:
    """Without the messages that a program put in the user's name just before the user's own."""
    end = start = max(last_user(entries), 0)
    while start and is_user(entries[start - 1]):
        start -= 1
    return entries[:start] + entries[end:]


def _refuse_hidden_turns(thread: list[Step], opening: list[Entry], spans: list[Span]) -> None:
    if not thread or any(span.kind == "tool" for span in spans):  # some agents give results in the user's name
        return
    told, first, last = (user_texts(e) for e in (opening, thread[0].asked.entries, thread[-1].asked.entries))
    if told[-1:] == first[-1:] and len(last) > len(first):
        raise InputError("its model was sent further user messages, which may be the user's turns or the program's own")


def _timed(entries: list[Entry], run: Span) -> list[Entry]:
    if entries and is_user(entries[0]):
        entries[0].time = run.start
    if entries and isinstance(last := entries[-1], Words) and last.role == "assistant" and run.start and run.end:
        last.time, last.latency_ms = run.end, round(max(run.end - run.start, 0) * 1000, 3)
    return entries


def _time_from_request(entries: list[Entry], request: Span) -> None:
    """The user also waits for what the handler does before it asks the model."""
    replies = [entry for entry in entries if isinstance(entry, Words) and entry.latency_ms is not None]
    if len(replies) == 1 and request.start and 0 < (replies[0].time or 0) <= (request.end or 0):
        _timed([*replies], replace(request, end=replies[0].time))


def _graphs_answer(state: dict[str, Any], said: Content) -> list[Entry]:
    """LangGraph's answers that are no message of a model's: structured output, or a `return_direct` tool's result."""
    messages, last = state.get("messages"), said.entries[-1] if said.entries else None
    if not isinstance(last, Call) or not isinstance(messages, list) or mapping_in(messages[-1]).get("type") != "tool":
        return []
    answer = state.get("structured_response") or (None if last.failed else last.result)
    return [Words("assistant", as_text(answer))] if answer else []
