"""Whatever an agent returns, as the messages of its turn."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, pairwise, takewhile
from types import SimpleNamespace
from typing import Any

from pydantic_core import to_jsonable_python

from evalmatrix.agents.graph_messages import has_answer, not_run, perhaps_said, why_waiting
from evalmatrix.agents.http_unread import failure_in, is_under_way
from evalmatrix.errors import InputError
from evalmatrix.messages import Chat, Message, calls_with_results
from evalmatrix.messages.calls import ReportedCall, ReportedResult, read_fragment
from evalmatrix.messages.failures import why_broken
from evalmatrix.messages.leftovers import Leftovers
from evalmatrix.messages.responses import Response, closing, read_response, read_words, transcript_of
from evalmatrix.messages.values import as_data
from evalmatrix.text import as_text

MAX_TURN_CHARACTERS = 1_000_000
UNREADABLE = (AttributeError, LookupError, RecursionError, TypeError, ValueError)
ANSWER_KEYS = ("output", "answer", "response", "final_answer", "reply")
_CURSORS = ("▌", "▍", "█")
_NO_RESULT = "(no result: the turn failed)"


def said(words: Any, calls: Iterable[ReportedCall] = (), *, finish_reason: Any = None) -> Chat:
    """A step for an adapter to record: the agent's words, which may be structured output, and its calls."""
    step = {"role": "assistant", "content": value_text(words), "tool_calls": list(calls)}
    return step | {"finish_reason": finish_reason} if finish_reason else step


def tool_result(call_id: Any, value: Any, *, failed: bool = False) -> ReportedResult:
    """A step for an adapter to record: what a Python tool returned."""
    return ReportedResult(value_text(value), failed, call_id)


def value_text(value: Any) -> str:
    """Text as it is, None as no text, and anything else as JSON, models and dataclasses too."""
    if value is None or isinstance(value, str):
        return value or ""
    return as_text(to_jsonable_python(value, fallback=str, bytes_mode="base64"))


def joined_text(pieces: Sequence[str]) -> str:
    """Some streams, such as Gradio's, send all the text so far each time. Two pieces may look like that by chance."""
    if sum(piece.endswith(_CURSORS) for piece in pieces) > 1:
        pieces = [piece[:-1].removesuffix(" ") if piece.endswith(_CURSORS) else piece for piece in pieces]
    if len(pieces) > 2 and pieces[-1] == "".join(pieces[:-1]):  # others, such as ADK's, end with all of it
        return pieces[-1]
    if grows(pieces):
        return pieces[-1]
    if wholes := _wholes_of_growing(pieces):
        return "\n".join(wholes)
    are_messages = all(
        " " in a and " " in b and a[-1].strip() and b[0].isupper() for a, b in pairwise(filter(None, pieces))
    )
    return "\n".join(filter(None, pieces)) if are_messages else "".join(pieces)


def grows(pieces: Sequence[str]) -> bool:
    """Whether each has all the text so far, perhaps after a placeholder and with a cursor at its end."""
    texts = [piece.rstrip("".join(_CURSORS)) for piece in pieces]
    if len(distinct := [text for text, _ in groupby(texts) if text]) == 2:
        first, last = distinct
        return len(first.strip()) > 1 and " " in last.strip() and last.startswith(first)
    return any(
        len(set(part) - {""}) > 2 and all(b.startswith(a) for a, b in pairwise(part)) for part in (texts, texts[1:])
    )


def _wholes_of_growing(pieces: Sequence[str]) -> list[str]:
    """The last piece of each message, if the text grows, and starts again for the next."""
    runs: list[list[str]] = []
    for piece in filter(None, pieces):
        if runs and piece.startswith(runs[-1][-1]):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return [run[-1] for run in runs] if any(len(set(run)) > 2 and " " in run[-1].strip() for run in runs) else []


def steps_returned(answer: Any) -> Sequence[Any]:
    """One step, a list of them, a graph's state that has them under `messages`, or a dict with one key for words."""
    match answer:
        case {"messages": list() as messages} if messages and not answer.keys() & {"role", "content", "choices"}:
            rest = {key: value for key, value in answer.items() if key != "messages"}
            structured = rest.pop("structured_response", None)
            if structured is None and getattr(messages[-1], "type", None) == "tool":
                structured = next(filter(None, map(rest.get, ANSWER_KEYS)), None)
            # Other texts in a state may be what the user is shown, so they are left to the check for unread speech.
            ending = closing(
                why_broken(rest) or (why_waiting(messages) if structured is None else None), rest | not_run(messages)
            )
            return [*messages, *([] if structured is None else [said(structured)]), ending]
        case dict() if not answer.keys() & {"role", "type", "content", "parts", "choices", "candidates"}:
            keys = [key for key in ANSWER_KEYS if isinstance(answer.get(key), str) and answer[key]]
            call = read_fragment(answer)  # whose `output` or `response` is its result
            if len(keys) == 1 and not (call.name and call.arguments is not None):
                return _plain_steps(dict(answer), keys[0])
    return answer if isinstance(answer, list | tuple) else [answer]


def _plain_steps(rest: dict[str, Any], key: str) -> list[Any]:
    words, calls = rest.pop(key), rest.pop("tool_calls", None)
    steps: list[Any] = [{"role": "assistant", "tool_calls": calls}] if calls else []
    if key == "output" and "input" in rest:  # LangChain's `AgentExecutor`, which repeats what it was given
        rest.pop("chat_history", None)
    with suppress(AttributeError, KeyError, TypeError, ValueError):  # in any other form, they are left unread
        pairs = rest["intermediate_steps"]
        actions = [(SimpleNamespace(**call) if isinstance(call, dict) else call, result) for call, result in pairs]
        steps += [ReportedCall(None, call.tool, call.tool_input, tool_result(None, result)) for call, result in actions]
        del rest["intermediate_steps"]
    return [*steps, words, closing(failure_in(rest) or ("incomplete" if is_under_way(rest) else None), rest)]


def direct_answers(ending: Iterable[Any]) -> list[Chat]:
    """The user is shown the LangChain messages that a run ends on, such as the result of a `return_direct` tool."""
    return [
        said(str(m.text) or m.content) for m in ending if m.type != "system" and getattr(m, "status", "") != "error"
    ]


def closing_results(steps: Sequence[Any]) -> list[Any]:
    """The steps that say LangChain's tool messages at the end of a turn that neither broke nor gave text."""
    if any(isinstance(step, str) or (isinstance(step, Response) and step.ending != "complete") for step in steps):
        return []
    latest = [step for step in reversed(steps) if not isinstance(step, Response) or step.items]
    results = list(takewhile(lambda step: getattr(step, "type", None) == "tool" and hasattr(step, "text"), latest))
    before = as_data(latest[len(results)]) if 0 < len(results) < len(latest) else None
    if not (isinstance(before, Mapping) and before.get("tool_calls")):
        return []
    if has_answer(takewhile(lambda step: getattr(step, "type", None) != "human", latest)):
        return [closing(None, perhaps_said(results))]
    return direct_answers(results[::-1])


def responses_in(steps: Sequence[Any], history: Sequence[Message]) -> list[Response]:
    """The turn's own steps. Many agents return the whole history with their answer at its end."""
    responses = [_as_response(step) for step in _after_history(steps, history)]
    waiting = [call for _, call, result in calls_with_results(history) if result is None]
    return [Response(waiting), *responses] if waiting else responses


def read_reply(responses: Sequence[Response], turn: int) -> tuple[list[Message], Leftovers]:
    transcript = transcript_of(responses, turn, "assistant")
    if transcript.failure:
        raise InputError(f"it holds a response that did not end normally ({transcript.failure})")
    transcript.check()
    messages = transcript.messages or [Message("assistant", turn=turn)]
    if other := next((message.role for message in messages if message.role not in ("assistant", "tool")), None):
        raise InputError(f"it holds a {other} message; return only what the agent said and did")
    if (size := sum(map(_size, messages))) > MAX_TURN_CHARACTERS:
        raise InputError(f"it has {size:,} characters, and the limit for one turn is {MAX_TURN_CHARACTERS:,}")
    return messages, transcript.leftovers()


def why_unread(steps: Sequence[Any], history: Sequence[Message]) -> str | None:
    """What a failed turn holds that may be a call or speech, and that `salvage` leaves out."""
    try:
        transcript_of(responses_in(steps, history), 0, "assistant").check()
    except UNREADABLE as error:
        return f"what it had reported cannot be read: {error}"
    return None


def salvage(steps: Sequence[Any], history: Sequence[Message], turn: int) -> list[Message]:
    """The steps of a failed turn that can be read and that fit within the limit."""
    steps = _after_history(steps, history)
    if last_user_step(steps):
        return []  # it cannot be told which of them are old
    kept, room = [], MAX_TURN_CHARACTERS
    for step in steps:
        with suppress(*UNREADABLE):
            response = _as_response(step)
            messages = _read([response])
            size, roles = sum(map(_size, messages)), {message.role for message in messages}
            if not roles & {"system", "user"} and (size or "tool" in roles) and size <= room:
                room -= size
                kept.append(response)
    messages = _read(kept, turn)
    # Such a call breaks a prohibition, but nothing shows that it achieved anything.
    cut = [call for _, call, result in calls_with_results(messages) if result is None]
    return messages + [Message("tool", _NO_RESULT, turn, tool_call_id=c.id, name=c.name, is_error=True) for c in cut]


def last_user_step(steps: Sequence[Any]) -> tuple[int, str] | None:
    """The index and the words of the last step in which a user speaks."""
    for index in reversed(range(len(steps))):
        step = steps[index]
        if isinstance(step, str) or (isinstance(step, dict) and step.get("role") in ("assistant", "tool")):
            continue  # nearly every step, which need not be read twice
        with suppress(*UNREADABLE):
            if words := [message.content for message in _read([_as_response(step)]) if message.role == "user"]:
                return index, words[-1]
    return None


def _after_history(steps: Sequence[Any], history: Sequence[Message]) -> Sequence[Any]:
    last = last_user_step(steps)
    if not (last and history and last[1] == history[-1].content):
        return steps
    earlier = last_user_step(steps[: last[0]])  # it may have passed the user's words on to another agent
    is_echo = (
        earlier and earlier[1] == last[1] and not any(m.role == "user" and m.content == last[1] for m in history[:-1])
    )
    return [*_after_history(steps[: last[0]], history), *steps[last[0] + 1 :]] if is_echo else steps[last[0] + 1 :]


def _as_response(step: Any) -> Response:
    if isinstance(step, Response):
        return step
    if isinstance(step, str):
        return read_words(step)
    if isinstance(step, ReportedCall | ReportedResult):
        return Response([step])
    body = as_data(step)
    if not isinstance(body, Mapping):
        raise InputError(f"expected text, a message or a list of messages, not {type(step).__name__}")
    return read_response(body) or Response([body])


def _read(responses: Iterable[Response], turn: int = 0) -> list[Message]:
    """As much as can be read."""
    return transcript_of(responses, turn, "assistant").messages


def _size(message: Message) -> int:
    return len(message.content) + sum(len(call.name) + len(call.arguments) for call in message.tool_calls)
