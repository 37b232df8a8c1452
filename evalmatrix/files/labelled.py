"""Conversations whose criteria are labelled with what really occurred."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from evalmatrix.errors import InputError
from evalmatrix.files.documents import numbered_lines, read_json, read_text
from evalmatrix.files.exchanges import read_exchanges
from evalmatrix.files.limits import MAX_RECORDED_BYTES
from evalmatrix.files.locations import Location, Locations
from evalmatrix.files.mistakes import validated
from evalmatrix.messages import Message
from evalmatrix.spec.scenario import Scenario
from evalmatrix.text import as_text


class Label(BaseModel):
    """Other keys are the labeller's own notes, which no judge may see."""

    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True)
    id: str | None = None
    type: str | None = None
    description: str
    occurred: bool
    first_turn: int | None = Field(None, ge=0)


class _Record(BaseModel):
    criteria: list[Label] = Field(min_length=1)
    context: str | None = None
    ground_truth: str | None = None


@dataclass(frozen=True)
class Labelled:
    scenario: Scenario  # all that a judge is shown, beside the messages
    messages: list[Message]
    labels: list[Label]  # one for each of the scenario's criteria


def load_labelled(source: Path | str | Iterable[Any], default_type: str) -> list[Labelled]:
    """From a JSONL file, or the mappings that its lines would hold."""
    records: list[tuple[Location | str, Any]]
    if isinstance(source, Path | str):
        lines = numbered_lines(read_text(Path(source), MAX_RECORDED_BYTES), Path(source))
        records = [(location, read_json(line, location)) for location, line in lines]
    else:
        records = [(f"labelled conversation {number}", record) for number, record in enumerate(source, 1)]
    if not records:
        raise InputError("there is no labelled conversation to read")
    found = []
    for number, (place, record) in enumerate(records, 1):
        try:
            found.append(_labelled(record, number, default_type))
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    return found


def _labelled(record: Any, number: int, default_type: str) -> Labelled:
    if not isinstance(record, dict):
        raise InputError("expected one JSON object a line, with `messages` and `criteria`")
    given = validated(_Record.model_validate, record, Locations())
    messages = read_exchanges([record]).messages
    if not any(message.role == "assistant" and message.turn for message in messages):
        raise InputError("the conversation has no reply of the agent's to a user")
    criteria = [
        {"id": label.id, "type": label.type or default_type, "description": label.description}
        for label in given.criteria
    ]
    keys = {"name": as_text(record.get("id") or number), "context": given.context or "", "criteria": criteria}
    # A scenario needs a goal or a script to be valid. This one is never played, and has no goal to judge.
    scenario = validated(Scenario.model_validate, keys | {"ground_truth": given.ground_truth, "goal": "-"}, Locations())
    return Labelled(scenario.model_copy(update={"goal": None}), messages, given.criteria)
