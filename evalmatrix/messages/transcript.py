"""A conversation while it is being read."""

from collections.abc import Sequence

from evalmatrix.messages.calls import ReportedCall, ReportedResult
from evalmatrix.messages.content import result_text, without_reasoning
from evalmatrix.messages.failures import shows_failure
from evalmatrix.messages.model import Message, Speaker, ToolCall
from evalmatrix.text import as_text


class Transcript:
    """Each user message starts the next turn, each call gets an id, and each result is paired with its call."""

    def __init__(self, turn: int = 0, default_role: Speaker | None = None) -> None:
        self.messages: list[Message] = []
        self.default_role = default_role  # of a message that names none; without one, such a message is refused
        self._turn = turn
        self._unanswered: list[ToolCall] = []

    def add(self, role: Speaker, text: str = "", calls: Sequence[ReportedCall] = ()) -> None:
        """Adds a message, and then the results that its calls carry."""
        self._turn += role == "user"
        if role == "assistant":
            text = without_reasoning(text, leading_only=True)
        message = Message(role, text, self._turn)
        for index, call in enumerate(calls):
            call_id = call.id or f"call_{self._turn}_{len(self.messages)}_{index}"
            message.tool_calls.append(ToolCall(as_text(call_id), as_text(call.name), call.arguments_text))
        self.messages.append(message)
        for call, added in zip(calls, message.tool_calls, strict=True):
            if call.result:
                self._append_result(call.result, added.id, added.name)
            else:
                self._unanswered.append(added)

    def add_result(self, result: ReportedResult) -> None:
        """A result with no id answers the earliest open call, of its tool if it names one."""
        call_id, name = (as_text(value) if value else None for value in (result.call_id, result.name))
        for call in self._unanswered:
            if call.id == call_id if call_id else name in (None, call.name):
                self._unanswered.remove(call)
                call_id, name = call.id, call.name
                break
        self._append_result(result, call_id, name)

    def _append_result(self, result: ReportedResult, call_id: str | None, name: str | None) -> None:
        text = result_text(result.content)
        failed = result.failed or shows_failure(text)
        self.messages.append(Message("tool", text, self._turn, tool_call_id=call_id, name=name, is_error=failed))
