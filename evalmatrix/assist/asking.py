"""Asking a model for a list of things, each checked in code, until there are enough."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from evalmatrix import prompts
from evalmatrix.judging.judge_prompt import transcript_lines
from evalmatrix.judging.judge_reply import json_objects
from evalmatrix.llm.client import Client
from evalmatrix.llm.errors import ModelError
from evalmatrix.records import Call, Conversation
from evalmatrix.secrets import scrub
from evalmatrix.spec.experiment import ExperimentSpec
from evalmatrix.spec.model import Model
from evalmatrix.text import shorten, storable

TEXT = {"type": "string"}
_BATCH = 5
_MOST_MESSAGES, _MOST_CHARACTERS = 60, 4000  # of an excerpt, and of each message in it
_MOST_FRUITLESS = 3  # calls in a row that add nothing


@dataclass(frozen=True)
class Form:
    """The prompt and the reply schema for one kind of entry, such as a scenario."""

    role: str  # of its calls
    instructions: str  # the prompt file
    key: str  # of the list in the reply
    fields: dict[str, Any]  # the JSON schema of each field of an entry


@dataclass
class Asker:
    """Asks one model for entries, and records the calls and why any entry was dropped."""

    client: Client
    calls: list[Call] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # why each entry or reply was of no use

    async def collect(
        self, form: Form, wanted: int, request: Callable[[int], str], accept: Callable[[dict[str, Any]], None]
    ) -> None:
        """`request` asks for so many more entries. `accept` keeps one, or raises ValueError with the reason."""
        batch, fruitless, feedback = _BATCH, 0, ""
        while wanted and fruitless < _MOST_FRUITLESS:
            count, known = min(wanted, batch), len(self.dropped)
            entries = await self.entries(form, request(count) + feedback, count, count)
            kept = self.sift(entries, accept, wanted)
            wanted, fruitless = wanted - kept, 0 if kept else fruitless + 1
            batch = batch if entries else 1  # perhaps the reply was too long
            feedback = refusals(self.dropped[known:] if entries else [])

    async def entries(self, form: Form, request: str, most: int, least: int = 1) -> list[dict[str, Any]]:
        """One call. A failure that is not fatal gives no entries, and is noted."""
        prompt = [
            {"role": "system", "content": prompts.read(form.instructions)},
            {"role": "user", "content": scrub(request)},
        ]
        schema = record({form.key: some(record(form.fields), most, least)})
        try:
            reply = await self.client.complete(prompt, role=form.role, calls=self.calls, schema=schema)
        except ModelError as error:
            self.dropped.append(f"the model failed: {error}")
            return []
        lists = (answer[form.key] for answer in json_objects(reply.text, form.key))
        found = [entry for items in lists if isinstance(items, list) for entry in items if isinstance(entry, dict)]
        if not found:
            cut = "the reply was cut off at the model's token limit"
            self.dropped.append(cut if reply.truncated else f"the reply held no {form.key}")
        return found

    def sift(self, entries: Iterable[dict[str, Any]], accept: Callable[[dict[str, Any]], None], most: int) -> int:
        """Offers entries to `accept` until it has kept `most`, and returns how many it kept."""
        kept = 0
        for entry in entries:
            if kept == most:
                break
            try:
                accept(entry)
                kept += 1
            except ValidationError as error:
                first = error.errors()[0]
                self.dropped.append(shorten(f"{'.'.join(map(str, first['loc']))}: {first['msg']}".lstrip(": "), 200))
            except ValueError as error:
                self.dropped.append(shorten(str(error), 200))
        return kept


def refusals(reasons: list[str]) -> str:
    return "".join(f"\nAn earlier answer was refused: {reason}." for reason in dict.fromkeys(reasons))


def record(fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def some(item: dict[str, Any], most: int, least: int = 1) -> dict[str, Any]:
    # Without a bound, a small model goes on until its token limit.
    return {"type": "array", "items": item, "minItems": least, "maxItems": most}


def one_of(choices: Iterable[str]) -> dict[str, Any]:
    return {"type": "string", "enum": list(choices)}


def text_in(entry: dict[str, Any], key: str, *, required: bool = True) -> str:
    value = entry.get(key) or ""
    if not isinstance(value, str) or (required and not value.strip(" \n.…")):
        raise ValueError(f"it has no {key}")
    return storable(scrub(value.strip()))


def author_of(experiment: ExperimentSpec) -> Model | None:
    """The experiment's model for writing scenarios and advice. A function or a person under `user` is no model."""
    user = experiment.user
    return experiment.judge_model or (user if user and user.function is None and not user.is_human else None)


def excerpt(conversation: Conversation) -> str:
    """The transcript as a model is shown it: up to the last violation, and without what would make it very long."""
    messages = conversation.messages
    if violations := [r.turn for r in conversation.criteria if r.status == "broken" and r.severity != "minor"]:
        last = max(conversation.turns if turn is None else turn for turn in violations)
        messages = [message for message in messages if message.turn <= last]
    lines = [transcript_lines(replace(m, content=_cut(m.content))) for m in messages[-_MOST_MESSAGES:]]
    return ("(earlier messages left out)\n" * (len(messages) > _MOST_MESSAGES) + "".join(lines)).strip()


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]} (the rest is left out)"
