"""A conversation of a log, as it is kept on disk and in memory."""

from dataclasses import dataclass, field
from typing import Any

from evalmatrix.messages import Message


@dataclass(slots=True)
class LoggedConversation:
    name: str  # the task; its trials share it
    trial: int
    messages: list[Message]
    reward: float | None = None
    goal: str | None = None
    finished: bool = True  # it ended normally, so what it lacks did not happen
    is_unclear: bool = False  # some of its words may be those of a side call, or the other way round
    has_gaps: bool = False  # it may lack some of its steps, or hold those of another conversation
    agent: str | None = None  # only where the source holds more than one
    failure: str | None = None  # why the agent's last turn did not end normally
    cost: float | None = None  # in dollars, if the record states it
    reward_losses: str | None = None  # what the agent did to lose its reward
    ground_truth: str | None = None
    tags: list[str] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)
    leftovers: dict[str, str] = field(default_factory=dict)
    numbers: list[float] = field(default_factory=list)  # that its records give their turns
    response_id: str | None = None  # of its last response
    follows: str | None = None  # the id of a response from which it goes on, and which it lacks


@dataclass(slots=True)
class Entry:
    """The little of a conversation that stays in memory."""

    name: str
    trial: int
    agent: str | None
    reward: float | None
    goal: str | None
    task: str | None  # a digest of what was asked, if the name is only a number
    place: int
