"""A span, in the one form to which every tracing tool's records are mapped."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, Literal

from evalmatrix.files.grouping import is_session_attribute
from evalmatrix.messages.values import is_empty, plain_key, structure_in

# `aside` is work that is not the agent's own, such as a guardrail or an evaluator, with everything beneath it.
# `turn` states all the messages of one turn, so nothing beneath it is read.
Kind = Literal["model", "tool", "agent", "turn", "aside", "other"]


@dataclass(slots=True, eq=False)
class Span:
    trace: str
    id: str
    parent: str | None = None
    name: str = ""  # of a tool span, the tool's
    kind: Kind = "other"
    start: float | None = None  # seconds since 1970
    end: float | None = None
    input: Any = None
    output: Any = None
    system: Any = None  # instructions that are recorded apart from the input
    call_id: str | None = None
    response_id: str | None = None
    follows: str | None = None  # the id of a response which the provider kept, and from which this call goes on
    error: str | None = None
    session: str | None = None
    cost: float | None = None  # in dollars, with that of the spans beneath it
    tags: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    beside: dict[str, Any] = field(default_factory=dict)  # metadata that may list calls, and is not read
    stated: dict[str, Any] = field(default_factory=dict)  # keys of the conversation's record, such as `finished`
    expected: list[str] = field(default_factory=list)  # the ids of other spans that it says its trace has
    has_children: bool = False  # by its totals, though it does not name them
    is_event: bool = False  # it only adds messages to the span with its id
    children: list["Span"] = field(default_factory=list)

    def update(self, later: "Span") -> None:
        """A span may be written more than once, as when it starts and when it ends."""
        if later.is_event or self.is_event:
            for name in ("input", "output"):
                mine, more = getattr(self, name), getattr(later, name)
                if later.is_event and isinstance(mine, list) and more and (self.is_event or self.kind == "model"):
                    setattr(later, name, mine + more)
        for name in _FIELDS:
            if not is_empty(value := getattr(later, name)) and (name, value) != ("kind", "other"):
                setattr(self, name, value)

    @property
    def is_open(self) -> bool:
        return bool(self.start) and not self.end and not self.error and is_empty(self.output)

    def walk(self) -> Iterator["Span"]:
        """It and all the spans beneath it, but for asides."""
        if self.kind != "aside":
            yield self
            for child in self.children:
                yield from child.walk()


_FIELDS = [item.name for item in fields(Span)]


def in_time_order(spans: list[Span]) -> list[Span]:
    """In the file's order, unless all have a time."""
    return spans if any(span.start is None for span in spans) else sorted(spans, key=lambda span: span.start or 0)


def seconds(value: Any) -> float | None:
    """A time given as ISO text, which is UTC unless it says otherwise, or as a count since 1970 in any unit."""
    if isinstance(value, list) and len(value) == 2 and all(isinstance(part, int) for part in value):
        return float(value[0] + value[1] / 1e9)  # the JavaScript SDK's seconds and nanoseconds
    if count := number(value):
        return count / next((unit for unit in (1e9, 1e6, 1e3) if count > unit * 1e8), 1)
    with suppress(ValueError):
        moment = datetime.fromisoformat(str(value))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return found if 0 < (found := float(value)) < 1e20 else None
    return None


def text_of(value: Any) -> str | None:
    return None if is_empty(value) else str(value)


def pick(item: Mapping[str, Any], *keys: str) -> Any:
    return next((item[key] for key in keys if not is_empty(item.get(key))), None)


def mapping_in(value: Any) -> dict[str, Any]:
    """A table's cell holds a mapping as text."""
    return found if isinstance(found := structure_in(value), dict) else {}


def list_in(value: Any) -> list[Any]:
    return found if isinstance(found := structure_in(value), list) else []


def scalars(item: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in item.items() if isinstance(value, str | int | float) and value != ""}


def link_responses(span: Span, response: Any, *settings: Any) -> None:
    """Notes the ids by which a model call goes on from another, wherever its request's settings were recorded."""
    span.response_id = text_of((response := mapping_in(response)).get("id")) if "output" in response else None
    previous = (mapping_in(holder).get("previous_response_id") for holder in (response, *settings))
    span.follows = text_of(next(filter(None, previous), None))


def calls_among(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in metadata.items() if plain_key(key) in ("toolcalls", "toolscalled", "toolsused")
    }


def session_among(attributes: Mapping[str, Any]) -> str | None:
    return next((text_of(value) for key, value in scalars(attributes).items() if is_session_attribute(key)), None)
