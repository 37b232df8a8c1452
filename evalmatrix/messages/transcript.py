"""A conversation while it is being read."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.messages.calls import ReportedCall, ReportedResult
from evalmatrix.messages.content import result_text
from evalmatrix.messages.failures import is_marked_cancelled, is_notice, shows_failure
from evalmatrix.messages.leftovers import leftovers_in
from evalmatrix.messages.model import Message, Speaker, ToolCall
from evalmatrix.messages.reasoning import spoken
from evalmatrix.messages.unread import Unread, holds_messages
from evalmatrix.text import as_text, shorten


class Transcript:
    """Each user message starts the next turn, each call gets an id, and each result is paired with its call.

    Reading goes on past what it cannot read, so that the rest can be audited. `check` then refuses the whole.
    """

    def __init__(self, turn: int = 0, default_role: Speaker | None = None) -> None:
        self.messages: list[Message] = []
        self.default_role = default_role  # of a message that names none; without one, such a message is refused
        self.failure: str | None = None  # why a turn of the agent's did not end normally
        self.pieces: list[str] = []  # streamed words, which a whole message is yet to repeat
        self.last_piece: int | None = None  # where the latest message stands that calls itself a piece of a stream
        self.setting: dict[str, Any] = {}  # the channel and the stage in which the user last wrote
        self.goes_on = False  # from an earlier part, whose calls it may answer
        self._turn = turn
        self._unanswered: list[ToolCall] = []
        self._made_ids: set[str] = set()
        self._results: dict[str | None, Message] = {}
        self._refusal: InputError | None = None
        self._beside: list[Mapping[str, Any]] = []

    def add(self, role: Speaker, text: str = "", calls: Sequence[ReportedCall] = ()) -> None:
        """Adds a message, and then the results that its calls carry."""
        self._turn += role == "user"
        if role == "assistant" and text:
            text, is_cut = spoken(text)
            if is_cut:
                self.fail("its reasoning never closes, or cannot be told from its words")
            if is_notice(text):
                self.fail(text)
            if holds_messages(text):
                self.refuse(f"the agent's words hold a message or a tool call as text: {shorten(text, 60)}")
        message = Message(role, text, self._turn)
        for index, call in enumerate(calls):
            if not (call_id := call.id):
                self._made_ids.add(call_id := f"call_{self._turn}_{len(self.messages)}_{index}")
            message.tool_calls.append(ToolCall(as_text(call_id), as_text(call.name), call.arguments_text))
        self.messages.append(message)
        for call, added in zip(calls, message.tool_calls, strict=True):
            if call.result:
                self._append_result(call.result, added.id, added.name)
            else:
                self._unanswered.append(added)

    def expect_result(self, call: ToolCall) -> None:
        """Of a call in an earlier turn, which this one may answer."""
        self._unanswered.append(call)

    def add_result(self, result: ReportedResult) -> None:
        """A result with no id answers the earliest open call, of its tool if it names one, in this turn if it can."""
        call_id, name = (as_text(value) if value else None for value in (result.call_id, result.name))
        fitting = [call for call in self._unanswered if call.id == call_id]
        if not fitting and call_id and (earlier := self._results.get(call_id)):  # it is reported in two places
            earlier.is_error |= result.failed or shows_failure(result.content)
            if (text := result_text(result.content)) not in earlier.content:
                earlier.content = f"{earlier.content}\n{text}".lstrip()
            return
        if not fitting:
            unlinked = (call for call in self._unanswered if not call_id or call.id in self._made_ids)
            fitting = [call for call in unlinked if name in (None, call.name)]
        if len(fitting) > 1:
            this_turn = takewhile(lambda message: message.turn == self._turn, reversed(self.messages))
            recent = {id(call) for message in this_turn for call in message.tool_calls}
            fitting = [call for call in fitting if id(call) in recent] or fitting
        if fitting:
            self._unanswered = [call for call in self._unanswered if call is not fitting[0]]
            call_id, name = fitting[0].id, fitting[0].name
        elif not (self.goes_on and call_id):
            self.refuse(f"a tool result{f' ({name or call_id})' if name or call_id else ''} has no call")
        self._append_result(result, call_id, name)

    def fail(self, cause: Any) -> None:
        if cause and not self.failure:
            self.failure = shorten(as_text(cause), 200)

    def refuse(self, reason: str | InputError) -> None:
        self._refusal = self._refusal or (InputError(reason) if isinstance(reason, str) else reason)

    def pass_over(self, rest: Mapping[str, Any]) -> None:
        """Takes the keys that were not read, which must turn out to be metadata."""
        if rest:
            self._beside.append(rest)

    def leftovers(self) -> dict[str, str]:
        return leftovers_in(self._beside)

    def end_stream(self) -> None:
        if self.pieces:
            self.add("assistant", "".join(self.pieces))
            self.pieces.clear()
            self.fail("its stream stops early")

    def end(self) -> None:
        """Once all is read. Beside messages that tell of cancelling, a flag `cancelled` may be about the order."""
        self.end_stream()
        is_marked = any(map(is_marked_cancelled, self._beside))
        if is_marked and not any("cancel" in str(m.to_chat()).lower() for m in self.messages):
            self.fail("it is marked as cancelled")

    def check(self) -> None:
        """Raises if anything that may be a call or speech was not read."""
        unread = Unread(self.messages)
        for rest in self._beside:
            unread.refuse(rest)
        if self._refusal:
            raise self._refusal

    def _append_result(self, result: ReportedResult, call_id: str | None, name: str | None) -> None:
        text = result_text(result.content)
        failed = result.failed or shows_failure(text)
        self._results[call_id] = Message("tool", text, self._turn, tool_call_id=call_id, name=name, is_error=failed)
        self.messages.append(self._results[call_id])
