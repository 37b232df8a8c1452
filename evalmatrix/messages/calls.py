"""Tool calls and their results, under the keys that any protocol gives them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.messages.failures import error_in, has_failed, shows_failure
from evalmatrix.messages.values import as_data, as_flag, is_empty, plain_key, structure_in
from evalmatrix.text import as_text, parsed

_LINK_KEYS = (
    "tool_call_id",
    "tool_use_id",
    "call_id",
    "toolCallId",
    "toolUseId",
    "callId",
)  # from a result to its call
_ID_KEYS = (*_LINK_KEYS, "id")
_NAME_KEYS = ("name", "tool", "tool_name", "toolName", "function", "function_name")
_ARGUMENT_KEYS = (
    *("arguments", "args", "input", "parameters", "params"),
    *("tool_input", "toolInput", "tool_args", "input_parameters", "inputParameters", "params_as_json"),
)
_RESULT_KEYS = ("result", "output", "response", "observation", "content", "tool_output", "toolOutput", "tool_result")
_RESULT_EVENT = re.compile(r"(?i)tool.?(call.?)?(result|output|response)")
_PAYLOAD_KEYS = ("data", "payload", "value", "text", "message", "summary", "result_preview")  # of such an event
_HOLDS_RESULT = re.compile(r"(?:tool|function)?(?:result|output|response|return)(?:value|data|json|text|body)?|body")
_ANSWERED_STATES = ("result", "output-available")
_STARTED = re.compile(r"(?i)(?:start(?:ed|ing)?|begin|pending|running|calling|executing|in.?progress)$")
_ENDED = re.compile(r"(?i)(?:completed?|finish(?:ed)?|done|end(?:ed)?|success|succeeded)$")
_FAILED_EVENT = re.compile(r"(?i)tool.?(call.?)?(error|fail)")
_NOT_RUN = re.compile(r"denied|rejected|declined|cancell?ed|skipped|blocked|(pending|awaiting|requires)approval")
_OUTCOME_KEYS = ("error", "output", "outputs", "results", "status")
_NOT_ARGUMENTS = ("id", "call_id", "type", "name", "result", *_OUTCOME_KEYS)
# Not an empty object, which would clear a prohibition on certain arguments.
_NOT_SHOWN = "(arguments not shown)"


@dataclass(slots=True)
class ReportedResult:
    content: Any
    failed: bool = False
    call_id: Any = None
    name: Any = None


@dataclass(slots=True)
class ReportedCall:
    """A tool call as its source gives it, which may be without an id and may be with its result."""

    id: Any
    name: Any
    arguments: Any  # None if the source does not show them
    result: ReportedResult | None = None

    @property
    def arguments_text(self) -> str:
        return _NOT_SHOWN if self.arguments is None else as_text(self.arguments or {})

    def repeats(self, other: "ReportedCall") -> bool:
        """Whether this is the other call again, as when a message lists its calls in two forms."""
        if self.name and self.name != other.name:
            return False
        if self.id and str(self.id) == str(other.id):
            return True
        same = self.arguments is None or structure_in(self.arguments_text) == structure_in(other.arguments_text)
        return bool(self.name and same and not (self.id and other.id))


def read_call(item: Any) -> ReportedCall:
    if isinstance(item, ReportedCall):
        return item
    if isinstance(item, str) and re.fullmatch(r"[\w.-]+", item) and not as_flag(item):  # only its name
        return ReportedCall(None, item, None)
    call = read_fragment(item) if isinstance(item := as_data(item), Mapping) else None
    if call is None or not call.name:
        raise InputError("a tool call needs a function name")
    return call


def read_calls(items: Any) -> list[ReportedCall]:
    if isinstance(items, list) and len(items) == 1 and isinstance(items[0], str):
        (items,) = items
    if isinstance(items, str):  # a cell that lists names
        items = re.split(r"\s*[,;|\n]\s*", items.strip("[]{} \n"))
    if not isinstance(items, list | tuple):
        raise InputError("`tool_calls` must be a list")
    return [read_call(item) for item in items]


def read_responses_call(item: Mapping[str, Any]) -> ReportedCall:
    """A call of OpenAI's Responses API, where a hosted tool has a type, such as `web_search_call`, for a name."""
    rest = {key: value for key, value in item.items() if key not in _NOT_ARGUMENTS}
    name = item.get("name") or item["type"].removesuffix("_call")
    if item["type"] in ("function_call", "tool_call"):
        return read_call(item)
    call = ReportedCall(call_id(item), name, item.get("arguments", rest))
    if not item.get("call_id"):  # the provider ran it, so it carries its own result
        outcome = next(filter(None, map(item.get, _OUTCOME_KEYS)), "")
        is_done = item.get("status") in (None, "completed")
        call.result = ReportedResult(outcome, not is_done or has_failed(item, outcome))
    return call


def read_result(item: Mapping[str, Any], content: Any = None) -> ReportedResult:
    """The result that a message or a part holds. Its own `id` is not the call's."""
    held = _payloads(item)
    if len(held) < 2:
        return _outcome(item, next(iter(held.values()), None) if content is None else content)
    # An error in the `data` beside a result may be only a detail, so it is kept for the checks to doubt.
    result = _outcome(item, held if content is None or shows_failure(held.get("data")) else content)
    result.failed |= any(shows_failure(value) for key, value in held.items() if key != "data")
    return result


def _payloads(item: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that may hold a result. Beside one that is named for it, `payload` may be what the tool was given."""
    given = {key: value for key, value in item.items() if not is_empty(value)}
    usual = next((key for key in _RESULT_KEYS if key in given), None)
    named = [usual] if usual else [key for key in given if _HOLDS_RESULT.fullmatch(plain_key(key))]
    others = ("text", "message", "data") if named else _PAYLOAD_KEYS
    return {key: value for key, value in given.items() if key in named or plain_key(key) in others}


def _outcome(item: Mapping[str, Any], content: Any = None) -> ReportedResult:
    content, failed = as_data(_first(item, _RESULT_KEYS) if content is None else content), False
    if isinstance(content, Mapping) and "toolCallId" in item and isinstance(kind := content.get("type"), str):
        failed = kind.startswith("error-") or kind == "execution-denied"  # the Vercel AI SDK wraps each output
        content = content.get("value", content)
    failed |= any(_FAILED_EVENT.search(str(item.get(key))[:60]) for key in ("type", "event"))
    if content in (None, "") and (error := error_in(item)) not in (None, True):
        content = error
    return ReportedResult(content, failed or has_failed(item, content), _first(item, _LINK_KEYS), _name(item))


def call_id(item: Mapping[str, Any]) -> Any:
    return _first(item, _ID_KEYS)


class CallJoiner:
    """Joins items into calls. A stream sends a call in fragments, and a service may list its result separately."""

    def __init__(self) -> None:
        self.calls: list[ReportedCall] = []
        self._indexes: list[Any] = []  # each call's `index`, by which its fragments refer to it
        self._started: list[ReportedCall] = []  # the calls whose status says that they are running

    def add(self, item: Mapping[str, Any], *, streamed: bool) -> bool:
        """False if the item neither names a tool nor continues a call."""
        fragment, index = read_fragment(item), item.get("index")
        if streamed and self._only_ends(fragment, item):
            return True
        call = self._continued(fragment, index, streamed=streamed)
        if call is None:
            if not fragment.name:
                return False
            self.calls.append(call := ReportedCall(fragment.id, fragment.name, None))
            self._indexes.append(index)
            if _is_at(_STARTED, item):
                self._started.append(call)
        if fragment.arguments is not None:
            appends = streamed and isinstance(fragment.arguments, str) and not fragment.result
            call.arguments = (call.arguments or "") + fragment.arguments if appends else as_text(fragment.arguments)
        call.result = fragment.result
        return True

    def awaits(self, item: Mapping[str, Any]) -> bool:
        """Whether the item is the result of a call that has none yet."""
        fragment = read_fragment(item)
        is_failure = fragment.result is not None and fragment.result.failed
        return (
            bool(fragment.id or fragment.name or is_failure)
            and self._continued(fragment, None, streamed=True) is not None
        )

    def _only_ends(self, fragment: ReportedCall, item: Mapping[str, Any]) -> bool:
        """Whether the event says that a call which had started is over, and nothing else."""
        if fragment.result or not fragment.name or not _is_at(_ENDED, item):
            return False
        for call in self._started:
            if not call.result and fragment.id == call.id and replace(fragment, id=None).repeats(call):
                self._started.remove(call)
                return True
        return False

    def _continued(self, fragment: ReportedCall, index: Any, *, streamed: bool) -> ReportedCall | None:
        opens = fragment.name and fragment.arguments is not None and not (fragment.result and fragment.id)
        known = list(zip(self.calls, self._indexes, strict=True))
        for call, its_index in known if fragment.result and fragment.id else reversed(known):  # ids may be reused
            if call.result or (fragment.name and fragment.name != call.name):
                continue
            if streamed and fragment.result and fragment.repeats(call):  # its end repeats its start
                return call
            if opens and isinstance(parsed(call.arguments or ""), dict):
                continue  # another call of the same tool
            if fragment.id == call.id if fragment.id else index == its_index and (fragment.result or not fragment.name):
                return call
        return None


def read_fragment(item: Mapping[str, Any]) -> ReportedCall:
    """Whatever the item holds of a call and its result."""
    for key in ("function", "custom"):
        if isinstance(inner := as_data(item.get(key)), Mapping):
            item = {**item, **inner}
    if _first(item, _RESULT_KEYS) is None and _RESULT_EVENT.fullmatch(str(_first(item, ("type", "event")))[:40]):
        item = {**item, "result": _first(item, _PAYLOAD_KEYS)}
    outcome = _outcome(item)
    if outcome.content is None and (
        _NOT_RUN.fullmatch(plain_key(str(item.get("status"))[:40])) or item.get("executed") is False
    ):
        outcome.failed = True
    is_answered = outcome.failed or outcome.content is not None or item.get("state") in _ANSWERED_STATES
    result = outcome if is_answered else None
    return ReportedCall(call_id(item), _name(item), _arguments(item), result)


def _is_at(stage: re.Pattern[str], event: Mapping[str, Any]) -> bool:
    return any(stage.search(str(event.get(key))[:40]) for key in ("status", "state", "phase", "type", "event"))


def _name(item: Mapping[str, Any]) -> Any:
    name = _first(item, _NAME_KEYS)
    return name if isinstance(name, str | int) else None


def _arguments(item: Mapping[str, Any]) -> Any:
    given = [item[key] for key in _ARGUMENT_KEYS if item.get(key) is not None]
    return next(filter(None, given), given[0]) if given else None


def _first(item: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)


def arguments_that_ran(asked: Any, given: Any) -> Any:
    """The model's arguments, with the values that the tool was given: a middleware may have changed them."""
    if isinstance(asked, dict) and isinstance(given, dict):
        return {key: given.get(key, value) for key, value in asked.items()}
    return asked
