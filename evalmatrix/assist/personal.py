"""Real conversations as material for `generate`, with the personal details that must not get into what it writes."""

import json
import random
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from evalmatrix.assist.facts import Facts
from evalmatrix.errors import InputError
from evalmatrix.files.documents import read_text
from evalmatrix.files.recorded import Log, LoggedConversation
from evalmatrix.files.records import SUFFIXES
from evalmatrix.messages.values import leaves
from evalmatrix.text import parsed, shorten
from evalmatrix.user.users import words_of

_SAMPLE, _MOST_MESSAGES, _LONGEST_MESSAGE = 30, 12, 400
_EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+", re.ASCII)
_DIGITS = 7  # of the shortest phone number
_DATE = r"\d{4}-\d\d-\d\d(?!\d)"
_NUMBER = re.compile(rf"(?<!\d)(?!{_DATE})\+?\(?\d(?:[ ()./‐-―-]{{0,3}}\d){{{_DIGITS - 1},}}")
_NAME_KEY = re.compile(r"(?:first|last|full|given|family|sur|customer|user)_?name$", re.IGNORECASE)
_INTRODUCTION = re.compile(r"(?i:my name is) ([A-ZÀ-Þ]\w+)(?: ([A-ZÀ-Þ]\w+))?")
_NEARLY_READ = re.compile("unknown message role|and was not read")  # in the refusal of a log
_CHAT = re.compile(r'"role"\s*:\s*"assistant"')


def log_at(path: Path) -> Log | None:
    """None for any other kind of document."""
    if not path.is_dir() and not path.name.lower().endswith((*SUFFIXES, ".gz")):
        return None
    try:
        return Log(path)
    except InputError as error:
        # As plain data it would be sent whole, with every personal detail in it.
        if path.is_dir() or _NEARLY_READ.search(str(error)) or _CHAT.search(read_text(path)):
            raise
        return None


class PersonalDetails:
    """The email addresses, and the phone, card and other long numbers, that occur anywhere in the logs."""

    def __init__(self) -> None:
        self._emails: set[str] = set()
        self._numbers: set[str] = set()  # both ends of each, so that a prefix or another spacing hides nothing
        self._names: set[str] = set()  # of the conversations that are shown

    def sample_of(self, log: Log, redact: Callable[[str], str]) -> str:
        """Notes the details of the whole log, and gives the words of a seeded sample of it with blanks for them."""
        for entry in log.entries:
            for _, text in _texts(log.conversation(entry)):
                text = _plain(text)
                self._emails.update(email.casefold() for email in (_EMAIL.findall(text) if "@" in text else ()))
                self._numbers.update(end for digits in _numbers(text) for end in (digits[:_DIGITS], digits[-_DIGITS:]))
        shown = []
        for entry in random.Random(0).sample(log.entries, min(len(log.entries), _SAMPLE)):
            conversation = log.conversation(entry)
            names = set(_names(conversation))
            self._names |= names
            lines = (
                (said["role"], shorten(_blanked(redact(said["content"]), names), _LONGEST_MESSAGE))
                for said in words_of(conversation.messages)[:_MOST_MESSAGES]
            )
            shown.append("\n".join(f"{role}: {json.dumps(text, ensure_ascii=False)}" for role, text in lines))
        return "\n\n".join(shown)

    def refuse(self, entry: dict[str, Any]) -> None:
        """Raises ValueError, which does not repeat it, if any text of the entry holds one of them."""
        for _, text in _values(entry):
            text = _plain(text)
            parts = {digits[at : at + _DIGITS] for digits in _numbers(text) for at in range(len(digits))}
            emails = {email.casefold() for email in _EMAIL.findall(text)}
            if parts & self._numbers or emails & self._emails or self._names.intersection(re.findall(r"\w+", text)):
                raise ValueError("it holds a personal detail from the log: use a [FILL IN: ...] blank")


def _blanked(text: str, names: set[str]) -> str:
    """Ids and amounts go too, since a scenario could not use them."""
    text = _NUMBER.sub("[FILL IN: a number]", _EMAIL.sub("[FILL IN: an email address]", _plain(text)))
    return re.sub(r"\w+", lambda word: "[name]" if word[0] in names else word[0], Facts([]).blanked(text))


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _numbers(text: str) -> Iterator[str]:
    return (re.sub(r"\D", "", number) for number in _NUMBER.findall(text))


def _names(conversation: LoggedConversation) -> Iterator[str]:
    """Those that a record labels as a person's, or that the user gives in so many words."""
    for key, text in _texts(conversation):
        found = text.split() if _NAME_KEY.search(key) else [n for pair in _INTRODUCTION.findall(text) for n in pair]
        yield from (_plain(name) for name in found if len(name) > 1 and name.istitle())


def _texts(conversation: LoggedConversation) -> Iterator[tuple[str, str]]:
    """Each with the key that it stands under, if any."""
    yield from _values(conversation.fields)
    for message in conversation.messages:
        yield from _values(parsed(message.content) if message.role == "tool" else message.content)
        for call in message.tool_calls:
            yield from _values(parsed(call.arguments))


def _values(value: Any) -> Iterator[tuple[str, str]]:
    return ((key, str(leaf)) for key, leaf in leaves(value) if leaf is not None)
