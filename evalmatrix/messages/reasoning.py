"""Reasoning that a model writes into its text, which is no part of what it said."""

import re

_TAGS = "think|thinking|thought|reasoning|scratchpad|seed:think"
_OPEN = rf"(?:<(?:{_TAGS})>|\[THINK\]|◁think▷|<\|channel>thought|<\|channel\|>analysis<\|message\|>)"
_CLOSE = (
    rf"(?:</(?:{_TAGS})>|\[/THINK\]|◁/think▷|<channel\|>"
    r"|(?:<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>)"
)
_UP_TO_LAST_CLOSE = re.compile(rf".*{_CLOSE}", re.DOTALL | re.IGNORECASE)
_UNCLOSED = re.compile(rf"{_OPEN}.*", re.DOTALL | re.IGNORECASE)
_TAG = re.compile(rf"(?P<open>{_OPEN})|{_CLOSE}", re.IGNORECASE)
_CLOSING_TAG = re.compile(rf"{_CLOSE}\s*", re.IGNORECASE)
_END_OF_CHANNEL = re.compile(r"<\|(?:return|end)\|>\s*\Z")
_SENTENCE_END = re.compile(r"(?:\A|[\n.!?。！？])[ \t]*\Z")
_BEFORE_A_MENTION = " \t`'\"“‘(*:"


def without_reasoning(text: str) -> str:
    """A judge's or a simulated user's answer: whatever a tag may mark as reasoning is dropped."""
    if _TAG.search(text):
        closed = _UP_TO_LAST_CLOSE.match(text)
        text = _UNCLOSED.sub("", text[closed.end() :] if closed else text)
    return _END_OF_CHANNEL.sub("", text).strip()


def spoken(text: str) -> tuple[str, bool]:
    """An agent's words, and whether it stopped in the middle of its reasoning.

    A tag inside a sentence or in code is only mentioned, and hides nothing from the audit.
    """
    said, start, position = "", 0, 0
    while tag := _TAG.search(text, position):
        before, is_first, position = text[start : tag.start()], position == 0, tag.end()
        if before.count("`") % 2:
            continue
        if not tag["open"]:  # the opening tag was in the prompt
            if is_first and before[-1:] not in tuple(_BEFORE_A_MENTION) and text[position:].strip():
                start = position = len(text) - len(text[position:].lstrip())
        elif _SENTENCE_END.search(before[-200:]):
            close = _CLOSING_TAG.search(text, position)
            if close is None:
                return (said + text[start:], False) if (said + before).strip() else ("", True)
            said += before if (said + before).strip() else ""
            start = position = close.end()
    return said + text[start:], False
