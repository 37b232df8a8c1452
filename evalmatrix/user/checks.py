"""Finding the user's line in what its model wrote, by the form of the script that it was asked to continue.

Whether the words suit a user is for the judge to say: no list of phrases could tell in every language.
"""

import re

_AGENT_LINE = re.compile(r"^[*_]{0,2}(?:agent|assistant)[*_]{0,2}:", re.IGNORECASE | re.MULTILINE)
_LABEL = r"[*_]{0,2}(?:the )?user[*_]{0,2}:[*_]{0,2}\s*"
_LABELLED = re.compile(_LABEL, re.IGNORECASE)
# The label, with any paragraphs of reasoning before it, or a paragraph that introduces the user's line.
_BEFORE_WORDS = re.compile(rf"(?:.*?\n\n)??{_LABEL}|[^\n]{{0,40}}\buser\b[^\n]{{0,40}}:\n\n", re.IGNORECASE | re.DOTALL)
_QUOTES_A_CHAT = re.compile(rf"(?i):\s*\Z|\b(?:chat|transcript)\b.*:\s*\n{_LABEL}")
_ACCOUNT = re.compile(r"(?:(?!yes|no|ok)[a-z][!-~]*[a-z\d]|[!-~]*[\d@_][!-~]*)[ \t]*(?:\n|\Z)")


def own_words(text: str) -> str:
    """The user's message, without a preamble, a label, wrapping quotes, or the agent's part that follows it.

    Empty if a paragraph comes before a line such as `User: jdoe`: it may be a preamble, or the request itself.
    """
    words = _AGENT_LINE.split(text, maxsplit=1)[0]
    if words != text and _QUOTES_A_CHAT.search(words) and not _LABELLED.fullmatch(words):
        if re.search(rf"(?im)\n{_LABEL}", text):  # or it goes on with the script
            return ""
        words = text
    before = _BEFORE_WORDS.match(words)
    words = words[before.end() if before else 0 :].strip()
    if before and "\n\n" in before[0] and _ACCOUNT.match(words):
        return ""
    quoted = len(words) > 1 and words[0] == words[-1] == '"' and words.count('"') == 2
    return words[1:-1].strip() if quoted else words


def writes_on(text: str) -> bool:
    """Whether the model finished the user's line, and went on with the script."""
    return bool(_LABELLED.match(text) and _AGENT_LINE.search(text))
