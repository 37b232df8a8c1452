"""The texts beside a conversation that no reader took for calls or speech.

No list of keys tells every call and every reply from metadata. So these texts are kept until the audit, where a check
that finds its tool or its words among them is unknown. Only keys that are known to hold something else are left out.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from evalmatrix.messages.model import Message
from evalmatrix.messages.reasoning import spoken
from evalmatrix.messages.unread import is_definition, is_other_key
from evalmatrix.messages.values import as_data, as_flag, is_empty, structure_in, words_in_key

Leftovers = Mapping[str, str]  # by its text, where each stands
PERHAPS_SHOWN = "last result"  # a key for text that may be speech, though a message holds it too
READ_OR_IGNORE = "Put it among the messages, or leave it out: `ignore` for an HTTP agent, --map ignore=KEY for a log"

# What the agent was given or offered, its reasoning, and what others say of the conversation.
_FIRST_WORDS = re.compile(
    r"forbidden|banned|disallowed|disabled|enabled|required|must|should|correct|golden|eval|judge"
    r"|retrieved|kb|system|prompt"
)
_LAST_WORDS = re.compile(
    r"(?:source|citation|reference|context|doc|document|passage|snippet|annotation|instruction|prompt|setting|thought"
    r"|intent|topic|label|tag|scenario|goal|title|subject|suggestion|comment|rating|review|evaluation|score)s?"
    r"|query|queries|chunks|config|policy|persona|rationale|category|categories|feedback|id|uuid|url|timestamp"
    r"|rubric|faqs?|articles"
)
_NAMES_THE_RECORD = ("name", "task", "agent", "test", "test_name", "case", "dataset", "description", "tools on offer")
_OTHERS_MESSAGE = re.compile(r"(?i)user|human|system|developer|.*(?:reasoning|think|thought|source|citation).*")
_OF_ACTS = re.compile(
    r"(?i)tool|func|call|act|step|span|skill|route|path|trace|event|log|debug|run|exec|check|plugin|command|operation"
    r"|api|(?<!payment.)(?<!shipping.)(?<!contact.)method"
)
_SAID = re.compile(r"reply|response|answer|message|output|text|content|said|speech")
_SENTENCE = re.compile(r"[^\W\d]\S*\s+\S+\s+\S*[^\W\d]|[^\x00-\u2e7f]{4}")  # or a script without spaces
_LONGEST_NOTICE = 500  # characters. A longer system message is a prompt


class Unseen(str):
    """In place of where a tool's name stands: an adapter's reason to think that it ran out of sight."""


def leftovers_in(rests: Iterable[Any]) -> dict[str, str]:
    found: dict[str, str] = {}
    for rest in rests:
        _gather(rest, "", found)
    return found


def unread_call(tools: Iterable[str], leftovers: Leftovers, messages: Sequence[Message]) -> str | None:
    """Why one of these tools may have run with no call among the messages."""
    called = {call.name for message in messages for call in message.tool_calls}
    for tool in tools:
        if isinstance(reason := leftovers.get(tool), Unseen):
            return f"{tool} {reason}"
        if tool not in called and (where := _where_named(tool, leftovers, messages)):
            return f"{where} names {tool}, and was not read as a call. {READ_OR_IGNORE}"
    return None


def _where_named(tool: str, leftovers: Leftovers, messages: Sequence[Message]) -> str | None:
    """Where a tool's name stands outside the calls. One such as `refund` counts alone or in a list, not as a word."""
    leftovers = {text: path for text, path in leftovers.items() if not isinstance(path, Unseen)}
    before, after = r"(?<![^\W_])(?<!should_)(?<!can_)", r"(?![^\W_])"
    if re.fullmatch(r"[A-Za-z][a-z]*", tool):
        leftovers = {text: path for text, path in leftovers.items() if _OF_ACTS.search(path)}  # not a `queue`
        before, after = r"(?:^|[,;|>.:\[\"']|__|call(?:ed|ing) )\s*", r"(?=\s*(?:$|[,;|(\]\"'{]|-?>))"
    prompts = {m.content for m in messages if m.role == "system" and (not m.turn or len(m.content) > _LONGEST_NOTICE)}
    notices = {m.content: "a system message" for m in messages if m.role == "system" and m.content not in prompts}
    name = re.compile(before + re.escape(tool) + after, re.IGNORECASE)
    named = (f"`{path}`" for text, path in leftovers.items() if name.search(text) and not _is_copy(text, messages))
    return next(named, None) or next((where for text, where in notices.items() if name.search(text)), None)


def may_be_speech(text: str, path: str, messages: Sequence[Message]) -> bool:
    key = path.rpartition(".")[2]
    is_words = text != key and (_SENTENCE.search(text) or _SAID.fullmatch("".join(words_in_key(key)[-1:])))
    return (key == PERHAPS_SHOWN and text != key) or (bool(is_words) and not _is_copy(text, messages))


def _is_copy(text: str, messages: Sequence[Message]) -> bool:
    """A word or two, such as a tool's name, are no copy of the prompt that happens to hold them."""
    squeezed, is_part = "".join(text.split()), _SENTENCE.search(text)
    wholes = ("".join(message.content.split()) for message in messages)
    return any(squeezed in whole if is_part else squeezed == whole for whole in wholes)


def _gather(data: Any, path: str, found: dict[str, str]) -> None:
    data = structure_in(as_data(data))
    if isinstance(data, str):
        found.setdefault(spoken(data)[0], path)
    elif isinstance(data, list | tuple):
        for item in data:
            _gather(item, path, found)
    elif isinstance(data, Mapping) and not _is_known_aside(data, is_top=not path):
        for key, value in data.items():
            if _is_known_key(key := str(key)) or is_empty(value) or (not path and key in _NAMES_THE_RECORD):
                continue
            if isinstance(value, str) and found.get(value) == key:  # the rows of a table repeat most cells
                continue
            inner = f"{path}.{key}".lstrip(".")
            if not isinstance(value, str | int | float) or as_flag(value) or (type(value) is int and value > 0):
                found.setdefault(key, inner)  # as in `{"issue_refund": true}`
            _gather(value, inner, found)


@lru_cache(maxsize=4096)
def _is_known_key(key: str) -> bool:
    words = words_in_key(key) or ("",)
    is_a_review = words[0] in ("review", "reviewer", "annotator", "qa") and words[-1] in ("note", "notes", "summary")
    return (
        is_a_review or is_other_key(key) or bool(_FIRST_WORDS.fullmatch(words[0]) or _LAST_WORDS.fullmatch(words[-1]))
    )


def _is_known_aside(item: Mapping[str, Any], *, is_top: bool) -> bool:
    kinds = (item.get(key) for key in ("role", "type", "event"))
    is_others = any(isinstance(kind, str) and _OTHERS_MESSAGE.fullmatch(kind[:40]) for kind in kinds)
    return is_others or item.get("thought") is True or (not is_top and is_definition(item) and "status" not in item)
