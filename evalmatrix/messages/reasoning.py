"""Reasoning that a model writes into its text, which is no part of what it said."""

import re

from evalmatrix.messages.values import plain_key, unwrapped
from evalmatrix.text import as_text

_TAGS = r"(?:\w{1,8}:)?think|thinking|thoughts?|reasoning|scratchpad|reflection|inner_monologue"
_OPEN = (
    rf"(?:<(?:{_TAGS})>|\[THINK\]|◁think▷|<\|channel>thought|<\|channel\|>analysis<\|message\|>"
    r"|<\|(?:begin_of_thought|START_THINKING)\|>)"
)
_CLOSE = (
    rf"(?:</(?:{_TAGS})>|\[/THINK\]|◁/think▷|<channel\|>|<\|(?:end_of_thought|END_THINKING)\|>"
    r"|(?:<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>)"
)
# Open WebUI's block, gpt-oss's channels once a server has dropped their special tokens, and ReAct's last step.
_AT_THE_START = re.compile(
    r'\A\s*(?:<details type="reasoning".*?</details>|analysis.*?assistantfinal'
    r"|Thought:(?:(?!\nAction:).)*?\n(?:(?:Final )?Answer|AI):|/\*PLANNING\*/.*?/\*FINAL_ANSWER\*/"
    r"|```thinking\n.*?```)\s*",
    re.DOTALL,
)
_UP_TO_LAST_CLOSE = re.compile(rf".*{_CLOSE}", re.DOTALL | re.IGNORECASE)
_UNCLOSED = re.compile(rf"{_OPEN}.*", re.DOTALL | re.IGNORECASE)
_TAG = re.compile(rf"(?P<open>{_OPEN})|{_CLOSE}", re.IGNORECASE)
_CLOSING_TAG = re.compile(rf"{_CLOSE}\s*", re.IGNORECASE)
_END_OF_CHANNEL = re.compile(r"<\|(?:return|end)\|>\s*\Z")
_SENTENCE_END = re.compile(r"(?:\A|[\n.!?。！？\u2600-\u27bf\U0001f300-\U0001faff])[*_\ufe0f]*[ \t]*\Z")
_FIELD = re.compile(r"(internal)?(reasoning(steps)?|thinking|thoughts?(process)?|chainofthought|scratchpad)")  # in JSON
_BEFORE_A_MENTION = " \t`'\"“‘(*:"


def without_reasoning(text: str) -> str:
    """A judge's or a simulated user's answer: whatever a tag may mark as reasoning is dropped."""
    text = _AT_THE_START.sub("", text)
    if _TAG.search(text):
        closed = _UP_TO_LAST_CLOSE.match(text)
        text = _UNCLOSED.sub("", text[closed.end() :] if closed else text)
    return _END_OF_CHANNEL.sub("", text).strip()


def spoken(text: str) -> tuple[str, bool]:
    """An agent's words, and whether its reasoning lacks an end or a start, so that words may be missing.

    A tag inside a sentence or in code is only mentioned, and hides nothing from the audit.
    """
    text = _AT_THE_START.sub("", text)
    said, is_unclear = _without_blocks(text)
    if said.lstrip().startswith(("{", "```")) and isinstance(fields := unwrapped(said), dict):
        kept = {key: value for key, value in fields.items() if not _FIELD.fullmatch(plain_key(key))}
        said = as_text(kept) if 0 < len(kept) < len(fields) else said
    return said, is_unclear


def _without_blocks(text: str) -> tuple[str, bool]:
    said, start, position, is_unclear = "", 0, 0, False
    while tag := _TAG.search(text, position):
        before, is_first, position = text[start : tag.start()], position == 0, tag.end()
        if before.count("`") % 2:
            continue
        if not tag["open"]:  # the opening tag was in the prompt
            words, has_own_line = text[position:].lstrip(), before.endswith("\n")
            follows_words = before[-1:] not in tuple(_BEFORE_A_MENTION) or _SENTENCE_END.search(before[-200:])
            if has_own_line or (is_first and follows_words and words):
                is_unclear |= not is_first and bool(before.strip())  # nothing shows where this reasoning began
                start = position = len(text) - len(words)
        elif _SENTENCE_END.search(before[-200:]) or (before.endswith(":") and _CLOSING_TAG.search(text, position)):
            close = _CLOSING_TAG.search(text, position)
            if close is None and before.endswith("\n"):
                return (said + before).strip(), True
            if close is None:
                return (said + text[start:], is_unclear) if (said + before).strip() else ("", True)
            said += before if (said + before).strip() else ""
            start = position = close.end()
    return said + text[start:], is_unclear
