"""Keeps credentials, and whatever the `redact` hook removes, away from the judge and the store."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from pydantic import ValidationError

from evalmatrix.errors import InputError
from evalmatrix.llm.errors import FatalError
from evalmatrix.messages import Message
from evalmatrix.records import Conversation
from evalmatrix.secrets import active_hook, digest, remember_settings, scrub, scrub_data, tell_apart
from evalmatrix.spec.criterion import Criterion
from evalmatrix.spec.scenario import Scenario
from evalmatrix.text import as_text, parsed, storable, without_own_folders
from evalmatrix.usercode.calls import is_async

# The keys of an experiment that hold people's words and data. Names and ids stay, since results are joined on them.
_WRITTEN = {
    *("goal", "context", "script", "first_message", "starting_emotion", "conversation_strategy", "ground_truth"),
    *("setup", "description", "says", "matches", "args", "result", "background", "cultural_context", "system", "body"),
    *("with", "rubric"),
}
_BRIEF = ("goal", "context", "ground_truth")  # what the judge reads of a scenario, besides its criteria


class Redactor:
    def __init__(self, hook: Callable[[str], Any] | None = None) -> None:
        if hook is not None and (not callable(hook) or is_async(hook)):
            raise InputError("`redact` must be a function from text to text, and not async")
        self._hook = hook
        if hook:
            active_hook.set(self.text)

    def text(self, text: str) -> str:
        text = scrub(text)  # first, since the hook may change a part of a credential
        if self._hook and text:
            try:
                text = self._hook(text)
            except Exception as error:
                # Not its message, which may hold the very text.
                raise FatalError(f"the `redact` hook raised {type(error).__name__}") from None
            if not isinstance(text, str):
                raise FatalError(f"the `redact` hook must return text, not {type(text).__name__}")
        return storable(text)

    def data(self, value: Any) -> Any:
        """Redacts every text, key and number in JSON data."""
        if isinstance(value, dict):
            return {self.text(str(key)): self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        if value is None or isinstance(value, bool):
            return value
        return value if (clean := self.text(str(value))) == str(value) else clean

    def message(self, message: Message) -> Message:
        content = self._maybe_json(message.content)
        arguments = [self._maybe_json(call.arguments) for call in message.tool_calls]
        if content == message.content and arguments == [call.arguments for call in message.tool_calls]:
            return message
        calls = [replace(call, arguments=text) for call, text in zip(message.tool_calls, arguments, strict=True)]
        return replace(message, content=content, tool_calls=calls)

    def scenario(self, scenario: Scenario) -> Scenario:
        """The scenario as the judge and the stored results show it. Exact checks keep their true values."""
        remember_settings(scenario.setup)
        written = {name: getattr(scenario, name) for name in _BRIEF}
        tell_apart(" ".join(filter(None, [*written.values(), *(c.description for c in scenario.criteria)])))
        texts = {name: self.data(text) for name, text in written.items()}
        criteria = [self._criterion(criterion) for criterion in scenario.criteria]
        scores = {name: s.model_copy(update={"rubric": self.data(s.rubric)}) for name, s in scenario.scores.items()}
        if texts == written and criteria == scenario.criteria and scores == scenario.scores:
            return scenario
        return scenario.model_copy(update=texts | {"criteria": criteria, "scores": scores})

    def experiment(self, resolved: dict[str, Any]) -> dict[str, Any]:
        """For the store. Under `redacted` is a digest of each part that lost text, so that an edit still shows."""
        scenarios = _entries(resolved, "scenarios")
        remember_settings([scenario.get("setup") for scenario in scenarios])
        for owner in (resolved, *scenarios):
            descriptions = (criterion.get("description") for criterion in _entries(owner, "criteria"))
            tell_apart(" ".join(text for text in (*map(owner.get, _BRIEF), *descriptions) if isinstance(text, str)))
        digests: dict[str, str] = {}
        clean: dict[str, Any] = self._written_parts(resolved, "", digests)
        return clean | {"redacted": resolved.get("redacted", {}) | digests} if self._hook or digests else clean

    def remarks(self, conversation: Conversation) -> None:
        """Cleans the texts that can repeat an exception's message or a check's values. The judge reads clean text."""
        holders: list[tuple[Any, str]] = [(conversation, "reason")]
        holders += [(r, "reason") for r in conversation.criteria if r.status == "unknown" or r.decided_by == "check"]
        holders += [(record, "error") for record in (*conversation.calls, *conversation.audits)]
        texts = [(holder, name, text) for holder, name in holders if (text := getattr(holder, name))]
        for holder, name, _ in texts:  # the conversation is stored even if the hook fails now
            setattr(holder, name, "the `redact` hook failed")
        for audit in conversation.audits:
            audit.reply = audit.reply and scrub(audit.reply)
        for result in conversation.criteria:
            result.reason, result.evidence = scrub_data([result.reason, result.evidence])
        for holder, name, text in texts:
            setattr(holder, name, without_own_folders(self.text(text)))

    def criterion_id(self, written: str, description: str) -> str:
        """An id that was made from a description must not keep the words that the description loses."""
        if (shown := self.text(description)) == description or written != _id_from(description):
            return written
        return f"{_id_from(shown)}-{digest(description)}"  # two may differ only in what was removed

    def _maybe_json(self, text: str) -> str:
        """Redacts text, and each value in it if it is JSON, whose escapes would hide `José` from the hook."""
        if "\\" in text and isinstance(value := parsed(text), dict | list) and (clean := self.data(value)) != value:
            text = as_text(clean)
        return self.text(text)

    def _criterion(self, criterion: Criterion) -> Criterion:
        if (shown := self.text(criterion.description)) == criterion.description:
            return criterion
        shown_id = self.criterion_id(criterion.id, criterion.description)
        return criterion.model_copy(update={"id": shown_id, "description": shown})

    def _written_parts(self, value: Any, place: str, digests: dict[str, str]) -> Any:
        if isinstance(value, list):
            items = [self._with_clean_id(item) for item in value] if place.endswith("criteria") else value
            labels = (item.get("name") or item.get("id") if isinstance(item, dict) else None for item in items)
            return [self._written_parts(i, f"{place}.{label}", digests) for i, label in zip(items, labels, strict=True)]
        if not isinstance(value, dict):
            return value
        clean = {}
        for key, item in value.items():
            here = f"{place}.{key}".lstrip(".")
            clean[key] = self.data(item) if key in _WRITTEN else self._written_parts(item, here, digests)
            if key in _WRITTEN and clean[key] != item:
                digests[here] = digest(item)
        return clean

    def _with_clean_id(self, criterion: Any) -> Any:
        if not isinstance(criterion, dict) or not all(isinstance(criterion.get(k), str) for k in ("id", "description")):
            return criterion
        return criterion | {"id": self.criterion_id(criterion["id"], criterion["description"])}


def _entries(owner: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Those that are written out. An option that replaces the key may name files instead."""
    listed = owner.get(key)
    return [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []


@lru_cache(maxsize=1024)
def _id_from(description: str) -> str:
    try:
        return Criterion.model_validate({"type": "must_hold", "description": description}).id
    except ValidationError:  # nothing is left of it
        return "criterion"
