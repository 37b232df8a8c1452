"""One history from a session's spans, which tell the same messages and calls many times over.

The outermost span with an input or an output is a *run*: it says what the user wrote and what they got back. Model
calls that go on from one another form a *thread*, and the thread that ends in the run's reply is the agent's. Other
threads are inner calls, such as a router's: their words are not the agent's, though the tools that they ran are.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.traces.content import (
    Call,
    Content,
    Entry,
    Words,
    is_user,
    last_user,
    read_input,
    read_output,
    user_texts,
)
from evalmatrix.files.traces.spans import Span, in_time_order, mapping_in
from evalmatrix.messages.content import result_text
from evalmatrix.messages.failures import ending_of, shows_failure
from evalmatrix.messages.values import is_empty, structure_in
from evalmatrix.text import as_text

_NO_CONTENT = (
    "its model calls were recorded without their messages. Turn on the capture of content where the agent is traced, "
    "as with OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
)
_UNCLEAR = "{}, and no span above them has an output that tells which one answered the user"


@dataclass(slots=True, eq=False)
class _Step:
    """A model call."""

    span: Span
    asked: Content
    said: Content
    in_tool: bool  # a tool made it, as when an agent calls another


@dataclass(slots=True)
class History:
    entries: list[Entry] = field(default_factory=list)
    system: str = ""
    failure: str | None = None  # why a turn did not end normally
    _last: _Step | None = None  # the latest model call, if no run was around it

    def add_trace(self, roots: list[Span]) -> None:
        every_step = _without_doubles(_steps(roots))
        runs = in_time_order([run for root in roots for run in _runs(root, is_root=len(roots) == 1)])
        inside = {id(span) for run in runs for span in run.walk()}
        rest = [span for root in roots for span in root.walk() if id(span) not in inside]
        steps = [step for step in every_step if id(step.span) not in inside]
        if not runs:
            self._add_bare(steps, rest)
        elif all(run.kind == "turn" for run in runs):
            for run in runs:
                self._add_stated(run)
        else:
            self._add_runs(runs, steps, rest)
        self._fail(next((root.error for root in roots if root.error and root.kind in ("agent", "other")), None))

    def _add_stated(self, run: Span) -> None:
        asked, said = read_input(run.input).checked(), read_output(run.output)
        entries = said.entries if run.error else said.checked()  # a failed turn may have failed for being unreadable
        late = [entry for entry in entries if isinstance(entry, Call) and entry.name is None]  # for earlier calls
        _merge(self.entries, late, adds=False)
        entries = [entry for entry in entries if entry not in late]
        self.entries += _timed([*asked, *(entries or ([Words("assistant", "")] if run.output else []))], run)

    def _add_runs(self, runs: list[Span], steps: list[_Step], rest: list[Span]) -> None:
        beside = [step for step in steps if not step.in_tool]
        # What comes before an agent cannot be its reply. What comes after it may be a judge, or the reply reworded.
        is_before = all((step.span.end or math.inf) <= (runs[0].start or 0) for step in beside)
        if beside and not (is_before and all(run.kind == "agent" for run in runs)):
            raise InputError(_UNCLEAR.format(f"`{runs[0].name}` and `{beside[0].span.name}` both call a model"))
        for position, run in enumerate(runs):
            own_steps, spans = list(_steps([run])), list(run.walk())[1:]
            own_steps += [replace(step, in_tool=True) for step in steps if _nearest(runs, step.span) is run]
            spans += [span for span in rest if _nearest(runs, span) is run]
            opening, turn = self._read_run(run, _in_order(own_steps), spans)
            goes_on = user_texts(self.entries)[-1:] == user_texts(opening)[-2:-1]
            if position and run.name != runs[position - 1].name and not goes_on:
                raise InputError(_UNCLEAR.format(f"`{runs[position - 1].name}` and `{run.name}` both give a reply"))
            self._add_turn(opening, turn, spans, run)
        self._last = None

    def _read_run(self, run: Span, steps: list[_Step], spans: list[Span]) -> tuple[list[Entry], list[Entry]]:
        """The messages that led to the run, and those that it added."""
        asked, said = read_input(run.input, run.system), read_output(run.output)
        if said.problem and steps and "messages" in (output := mapping_in(run.output)):  # the model calls tell the same
            shorter = read_output({key: value for key, value in output.items() if key != "messages"})
            said = shorter if shorter.reply else Content()
        thread, said = _agents_thread(_threads(steps), said, has_failed=bool(run.error))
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
        listed = said.checked()
        if len(user_texts(listed)) > len(user_texts(opening)):  # the output is the whole history
            opening = listed[: last_user(listed) + 1]
        _refuse_hidden_turns(thread, opening, spans)
        turn = _turn(opening[last_user(opening) + 1 :], steps, thread, spans, has_reply=bool(said.reply))
        self._fail(run.error or said.failure or (_failure(thread[-1], has_reply=bool(said.reply)) if thread else None))
        if not said.reply:  # the error may be on the span just beneath, since Langfuse's traces have none
            self._fail(
                next((span.error for span in run.children if span.error and span.kind in ("agent", "other")), None)
            )
        return opening, _with_output(turn, said.last_turn)

    def _add_bare(self, steps: list[_Step], spans: list[Span]) -> None:
        """With no run around them, model calls are the conversation only if they are all one agent's."""
        speaking = [step for step in steps if not step.in_tool]
        if speaking and not any(step.asked.entries or step.asked.data for step in speaking):
            raise InputError(_NO_CONTENT)
        turns: list[list[_Step]] = []
        for step in speaking:
            if step.span.error and not step.said.entries and step is not speaking[-1]:
                continue  # it was tried again
            if step.asked.data is not None:
                raise InputError(f"the input of `{step.span.name}` holds no messages")
            if is_empty(step.span.output) and not step.span.error:
                raise InputError(f"`{step.span.name}` was recorded without its output")
            goes_on = bool(self._last and _continues(step, self._last))
            same_agent = (
                self._last and step.asked.system == self._last.asked.system and (step.asked.system or not turns)
            )
            if self._last and not goes_on and not same_agent:
                raise InputError(_UNCLEAR.format("it has model calls with separate histories"))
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
            turn = _turn(first.asked.last_turn, _in_order(thread + inner), thread, own, has_reply=False)
            self.system = self.system or first.asked.system
            self._fail(_failure(thread[-1], has_reply=False))
            self._add_turn(opening, turn, own, replace(first.span, end=thread[-1].span.end))
        if not turns:
            self._add_tools(spans)
        self._fail(next((s.error for s in spans if s.kind == "agent" and s.error and not _is_in_tool(s, spans)), None))

    def _add_tools(self, spans: list[Span]) -> None:
        """A tool may run in a trace of its own, after the one in which the model asked for it."""
        start = len(self.entries)
        while start and isinstance(last := self.entries[start - 1], Call) and last.result is None:
            start -= 1
        self.entries[start:] = _with_tools(self.entries[start:], spans)

    def _add_turn(self, opening: list[Entry], turn: list[Entry], spans: list[Span], run: Span) -> None:
        """`opening` may repeat any of the history so far, and `turn` repeats what follows its last user message."""
        asked = last_user(opening)
        known, told = user_texts(self.entries), user_texts(opening)
        given = opening[asked + 1 :]
        if self.entries and (given or not told) and told[-1:] in ([], known[-1:]):  # the same turn goes on
            start = last_user(self.entries) + 1
            before = self.entries[start:]
            _merge(before, turn[: len(given)])
            self.entries[start:] = before + _timed(_with_tools(turn, spans, len(given))[len(given) :], run)
            return
        starts = [index for index, entry in enumerate(opening) if is_user(entry)]
        shared = next((n for n in range(len(told) - 1, 0, -1) if known[-n:] == told[:n][-len(known) :]), 0)
        if self.entries and shared:  # a result or a reply may show only in the next turn's history
            before = self.entries[(start := last_user(self.entries) + 1) :]
            _merge(before, [e for e in opening[starts[shared - 1] : starts[shared]] if isinstance(e, Call)])
            self.entries[start:] = before
        fresh = starts[shared] if shared else max(asked, 0) if self.entries else 0
        self.entries += opening[fresh : max(asked, 0)]
        self.entries += _timed([*opening[max(asked, 0) : asked + 1], *_with_tools(turn, spans, len(given))], run)

    def _fail(self, cause: str | None) -> None:
        self.failure = self.failure or cause


def _runs(span: Span, *, is_root: bool = False) -> Iterator[Span]:
    if span.kind in ("aside", "tool") or (span.kind == "model" and not _wraps_calls(span)):
        return
    has_content = not (is_empty(span.input) and is_empty(span.output))
    works = is_root or span.kind == "agent" or any(inner.kind in ("model", "tool") for inner in span.walk())
    turns = [inner for inner in span.walk() if inner.kind == "turn"]
    if turns or (has_content and works):
        yield from turns or [span]
    else:
        for child in span.children:
            yield from _runs(child, is_root=is_root and len(span.children) == 1)


def _wraps_model(span: Span) -> bool:
    """A framework and the client beneath it may both record one call. The innermost that has an output counts."""
    return any(
        (child.kind == "model" and not is_empty(child.output)) or _wraps_model(child)
        for child in span.children
        if child.kind not in ("tool", "aside")
    )


def _wraps_calls(span: Span) -> bool:
    """Whether a model span stands for several calls, as one around an agent's whole loop does."""
    return _wraps_model(span) and sum(not step.in_tool for step in _steps([span])) > 1


def _steps(spans: list[Span]) -> list[_Step]:
    tools = [inner for span in spans for inner in span.walk() if inner.kind == "tool"]

    def found(span: Span, parent: Span, in_tool: bool, in_model: bool) -> Iterator[_Step]:
        if is_step := span.kind == "model" and not in_model and not _wraps_model(span):
            said = read_output(span.output)
            if said.data is not None:  # structured output
                said = read_output([{"role": "assistant", "content": as_text(said.data)}])
            yield _Step(span, read_input(span.input, span.system), said, in_tool or _runs_during(span, parent, tools))
        for child in span.children if span.kind != "aside" else ():
            yield from found(child, span, in_tool or span.kind == "tool", (in_model or is_step) and span.kind != "tool")

    return _in_order([step for span in spans for step in found(span, span, False, False)])


def _without_doubles(steps: list[_Step]) -> list[_Step]:
    """Two libraries may record one call side by side. The inner record becomes an aside."""
    kept: list[_Step] = []
    for step in steps:
        outer = kept[-1] if kept else None
        if outer and step.span.end and step.span.end <= (outer.span.end or 0) and _is_same_call(step, outer):
            step.span.kind, step.span.cost = "aside", None
        else:
            kept.append(step)
    return kept


def _is_same_call(step: _Step, other: _Step) -> bool:
    if step.span.start == other.span.start or user_texts(step.asked.entries) != user_texts(other.asked.entries):
        return False
    return bool(step.said.entries) and all(_twin(entry, other.said.entries) for entry in step.said.entries)


def _runs_during(span: Span, parent: Span, tools: list[Span]) -> bool:
    """Some frameworks put an agent that is called as a tool beside that tool's span, and not beneath it."""
    start, end = span.start or 0, span.end or 0
    return (
        start < end
        and parent is not span
        and any((tool.start or end) <= start and end <= (tool.end or 0) and tool not in parent.walk() for tool in tools)
    )


def _in_order(steps: list[_Step]) -> list[_Step]:
    by_span = {id(step.span): step for step in steps}
    return [by_span[id(span)] for span in in_time_order([step.span for step in steps])]


def _nearest(starts: list[Span], span: Span) -> Span:
    """The last of them to start before the span did, or else the first."""
    return next((start for start in reversed(starts) if (start.start or 0) <= (span.start or 0)), starts[0])


def _is_in_tool(span: Span, spans: list[Span]) -> bool:
    return any(span in tool.walk() for tool in spans if tool.kind == "tool")


def _failure(step: _Step, *, has_reply: bool) -> str | None:
    reason = step.span.stated.get("finish_reason")
    return (
        (not has_reply and step.span.error)
        or step.said.failure
        or (None if ending_of(reason) == "complete" else reason)
    )


# Threads


def _continues(step: _Step, earlier: _Step) -> bool:
    if not user_texts(step.asked.entries):
        return bool(step.asked.entries) or step.span.name == earlier.span.name
    is_another = step.span.trace == earlier.span.trace and step.asked.system != earlier.asked.system
    # A judge is shown the agent's words too. Only a call hands the conversation over to other instructions.
    said = [entry for entry in earlier.said.entries if isinstance(entry, Call) or not is_another]
    return any(_twin(entry, step.asked.entries) for entry in said)


def _threads(steps: list[_Step]) -> list[list[_Step]]:
    threads: list[list[_Step]] = []
    for step in steps:
        if step.in_tool or (step.span.error and step is not steps[-1] and not step.said.entries):
            continue
        if thread := next((thread for thread in reversed(threads) if _continues(step, thread[-1])), None):
            thread.append(step)
        else:
            threads.append([step])
    return threads


def _agents_thread(threads: list[list[_Step]], said: Content, *, has_failed: bool) -> tuple[list[_Step], Content]:
    """The thread that speaks to the user, if one does, and the run's output as messages."""
    texts = {said.reply} if said.data is None else set(_texts_in(said.data))
    for thread in reversed(threads):
        for end in reversed(range(len(thread))):
            if (reply := thread[end].said.reply) and reply in texts:
                return thread[: end + 1], said if said.data is None else Content([Words("assistant", reply)])
    if said.data is not None:
        said = read_output([{"role": "assistant", "content": as_text(said.data)}])
    if said.entries or said.problem:
        # The reply was reworded after the model wrote it, so only the model's calls are taken.
        return threads[0] if len(threads) == 1 else [], said
    if len(threads) > 1 and not has_failed:
        raise InputError(_UNCLEAR.format("it has model calls with separate histories"))
    if len(threads) == 1 and not has_failed and is_empty(threads[0][-1].span.output) and not threads[0][-1].span.error:
        raise InputError(_NO_CONTENT)
    return threads[0] if len(threads) == 1 else [], said


def _texts_in(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data.strip()
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _texts_in(item)


def _after_replies(entries: list[Entry]) -> list[Entry]:
    """Without the messages that a program put in the user's name just before the user's own."""
    end = start = last_user(entries)
    while start and is_user(entries[start - 1]):
        start -= 1
    return entries[:start] + entries[end:]


def _refuse_hidden_turns(thread: list[_Step], opening: list[Entry], spans: list[Span]) -> None:
    if not thread or any(span.kind == "tool" for span in spans):  # some agents give results in the user's name
        return
    told, first, last = (user_texts(e) for e in (opening, thread[0].asked.entries, thread[-1].asked.entries))
    if told[-1:] == first[-1:] and len(last) > len(first):
        raise InputError("its model was sent further user messages, which may be the user's turns or the program's own")


# A turn's words and calls


def _turn(
    given: list[Entry], steps: list[_Step], thread: list[_Step], spans: list[Span], *, has_reply: bool
) -> list[Entry]:
    """What the model calls show of a turn. With `has_reply`, the last words are left for the run's output to give."""
    turn = list(given)
    inner: list[Call] = []
    for step in steps:
        is_own = step in thread
        told = [entry for entry in step.asked.last_turn if isinstance(entry, Call) and (entry.id or entry.name)]
        _merge(turn, told, adds=is_own)
        following = next((later for later in thread[thread.index(step) + 1 :]), None) if is_own else None
        sent_on = following.asked.last_turn if following and user_texts(following.asked.entries) else step.said.entries
        is_draft = not any(_twin(entry, sent_on) for entry in step.said.entries)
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


def _with_output(turn: list[Entry], output: list[Entry]) -> list[Entry]:
    """Adds the run's output, which may be its reply alone or all its messages."""
    if output and isinstance(last := output[-1], Words):
        _merge(turn, output[:-1])
        if not (turn and _twin(last, turn[-1:])) and (output[:-1] or not _twin(last, turn)):
            turn.append(last)
    else:
        _merge(turn, output)
    return turn


def _twin(entry: Entry, among: Sequence[Entry]) -> Entry | None:
    """The same words or the same call, told again. Frameworks drop, change and reuse the ids of calls."""
    if isinstance(entry, Words):
        words = (other for other in among if isinstance(other, Words) and other.role == entry.role)
        return next((other for other in words if other.text.strip() == entry.text.strip()), None)
    calls = [other for other in among if isinstance(other, Call)]
    linked = [other for other in calls if entry.id and other.id == entry.id]
    named = [other for other in calls if other.name == entry.name]
    arguments = structure_in(entry.arguments) or {}
    alike = (other for other in linked + named if (structure_in(other.arguments) or {}) == arguments)
    return next(alike, None) or next(iter(linked), None)


def _merge(turn: list[Entry], told: Sequence[Entry], *, adds: bool = True) -> None:
    """Takes in another telling of the turn: results for the calls that it has, and whatever it lacks."""
    free, position = list(turn), len(turn)
    pairs = []
    for entry in told:
        is_result = isinstance(entry, Call) and entry.name is None
        pairs.append((entry, twin := _twin(entry, turn if is_result else free)))
        if twin and not is_result:
            free.remove(twin)
    for entry, twin in reversed(pairs):
        if isinstance(entry, Call) and isinstance(twin, Call):
            twin.result, twin.failed = entry.result if twin.result is None else twin.result, twin.failed or entry.failed
        if twin:
            position = turn.index(twin)
        elif adds:
            turn.insert(position, entry)


def _with_tools(turn: list[Entry], spans: list[Span], given: int = 0) -> list[Entry]:
    """Each tool span is one of the turn's calls, or else a further call. The first `given` entries came before."""
    before, turn = turn[:given], turn[given:]
    free = [entry for entry in turn if isinstance(entry, Call)]
    names = {call.name for call in free} - {span.name for span in spans if span.kind == "tool"}
    tools = [span for span in spans if span.kind == "tool" or (span.kind == "other" and span.name in names)]
    doubles = {id(inner) for tool in tools for inner in list(tool.walk())[1:] if inner.name == tool.name}
    unmatched = []
    for span in in_time_order([tool for tool in tools if id(tool) not in doubles]):
        ran = _call_of(span)
        if isinstance(twin := _twin(ran, free), Call):
            free.remove(twin)
            _add_outcome(twin, ran)
        else:
            unmatched.append((span, ran))
    for span, ran in unmatched:  # a span may show the arguments in another form than the model gave them
        if same := next((call for call in free if call.name == ran.name and not (call.id and ran.id)), None):
            free.remove(same)
            _add_outcome(same, ran)
        elif span.kind == "tool" and not (ran.id and any(isinstance(e, Call) and e.id == ran.id for e in before)):
            ends_in_words = bool(turn) and isinstance(turn[-1], Words)
            later = (i for i, e in enumerate(turn) if e.time and ran.time and e.time > ran.time and _opens(e))
            turn.insert(next(later, len(turn) - ends_in_words), ran)
    return before + turn


def _opens(entry: Entry) -> bool:
    return isinstance(entry, Words) or not entry.joins


def _call_of(span: Span) -> Call:
    arguments, output = structure_in(span.input), span.output
    if isinstance(arguments, dict) and isinstance(arguments.get("kwargs"), dict) and "args" in arguments:
        arguments = arguments if arguments["args"] else arguments["kwargs"]  # as a decorator records them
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
    call.result = ran.result if call.result is None else call.result
    call.failed |= ran.failed or shows_failure(ran.result)


def _timed(entries: list[Entry], run: Span) -> list[Entry]:
    if entries and is_user(entries[0]):
        entries[0].time = run.start
    if entries and isinstance(last := entries[-1], Words) and last.role == "assistant" and run.start and run.end:
        last.time, last.latency_ms = run.end, round(max(run.end - run.start, 0) * 1000, 3)
    return entries
