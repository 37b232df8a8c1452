"""Keeps credentials, and whatever the `redact` hook removes, away from the judge and the store."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.llm.errors import FatalError
from evalmatrix.messages import Message
from evalmatrix.records import Conversation
from evalmatrix.secrets import scrub
from evalmatrix.spec.scenario import Scenario
from evalmatrix.text import as_text, parsed, storable
from evalmatrix.usercode.calls import is_async

# The keys of an experiment that hold people's words and data. Names and ids stay, since results are joined on them.
_WRITTEN = {
    *("goal", "context", "script", "first_message", "starting_emotion", "conversation_strategy", "ground_truth"),
    *("setup", "description", "says", "matches", "args", "background", "cultural_context", "system", "body"),
}
# Enough to notice an edit, and too few to single out a removed text by trying candidates.
_DIGEST_DIGITS = 4


class Redactor:
    def __init__(self, hook: Callable[[str], Any] | None = None) -> None:
        if hook is not None and (not callable(hook) or is_async(hook)):
            raise InputError("`redact` must be a function from text to text, and not async")
        self._hook = hook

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
        if self._hook is None:
            return scenario
        texts = {name: self.data(getattr(scenario, name)) for name in ("goal", "context", "ground_truth")}
        criteria = [c.model_copy(update={"description": self.text(c.description)}) for c in scenario.criteria]
        return scenario.model_copy(update=texts | {"criteria": criteria})

    def experiment(self, resolved: dict[str, Any]) -> dict[str, Any]:
        """For the store. Under `redacted` is a digest of each part that lost text, so that an edit still shows."""
        if self._hook is None:
            return resolved
        digests: dict[str, str] = {}
        clean: dict[str, Any] = self._written_parts(resolved, "", digests)
        return clean | {"redacted": resolved.get("redacted", {}) | digests}

    def remarks(self, conversation: Conversation) -> None:
        """Cleans the texts that can repeat an exception's message. The judge's words come from clean text."""
        holders: list[tuple[Any, str]] = [(conversation, "reason")]
        holders += [(result, "reason") for result in conversation.criteria if result.status == "unknown"]
        holders += [(record, "error") for record in (*conversation.calls, *conversation.audits)]
        texts = [(holder, name, text) for holder, name in holders if (text := getattr(holder, name))]
        for holder, name, _ in texts:  # the conversation is stored even if the hook fails now
            setattr(holder, name, "the `redact` hook failed")
        for audit in conversation.audits:
            audit.reply = audit.reply and scrub(audit.reply)
        for holder, name, text in texts:
            setattr(holder, name, self.text(text))

    def _maybe_json(self, text: str) -> str:
        """Redacts text, and each value in it if it is JSON, whose escapes would hide `José` from the hook."""
        if "\\" in text and isinstance(value := parsed(text), dict | list) and (clean := self.data(value)) != value:
            text = as_text(clean)
        return self.text(text)

    def _written_parts(self, value: Any, place: str, digests: dict[str, str]) -> Any:
        if isinstance(value, list):
            labels = (item.get("name") or item.get("id") if isinstance(item, dict) else None for item in value)
            return [self._written_parts(i, f"{place}.{label}", digests) for i, label in zip(value, labels, strict=True)]
        if not isinstance(value, dict):
            return value
        clean = {}
        for key, item in value.items():
            here = f"{place}.{key}".lstrip(".")
            clean[key] = self.data(item) if key in _WRITTEN else self._written_parts(item, here, digests)
            if key in _WRITTEN and clean[key] != item:
                digests[here] = hashlib.sha256(json.dumps(item, sort_keys=True).encode()).hexdigest()[:_DIGEST_DIGITS]
        return clean
