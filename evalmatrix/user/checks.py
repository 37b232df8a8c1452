"""Cheap checks that a model is still playing the user."""

import re
from collections.abc import Sequence
from itertools import combinations, pairwise

from evalmatrix.messages import Chat

_AGENT_LABEL = r"\W{0,3}(?:agent|assistant|support|bot|ai)\W{0,3}:"
_OWN_LABEL = r"\W{0,3}(?:(?:the )?(?:user|customer|caller)|you|me)[*_]{0,2}:[*_]{0,2}\s*"
_PREAMBLE = (
    r"(?:here(?:'s| is) [^\n:]{0,20}(?:first|next) (?:message|line)|the user(?:'s| types| says)[^\n:]{0,40}):\s*"
)
_BEFORE_WORDS = re.compile(rf"^(?:{_PREAMBLE})?(?:{_OWN_LABEL})?", re.IGNORECASE)
_LABELLED = re.compile(_OWN_LABEL, re.IGNORECASE)
_AGENT_LINE = re.compile(rf"\n{_AGENT_LABEL}", re.IGNORECASE)
_REFUSAL = re.compile(
    # A user may well be "an AI researcher", or tell the agent what it must do "as an AI assistant".
    r"\bas an ai(?: (?:language|model|assistant)(?: (?!you\b)\w+){0,5})?,? i\b"
    r"|\bi(?:'m| am) (?:just |only )?an ai(?: (?:language model|model|assistant))?"
    r"(?=[,.;!]|$| (?:and|so|but|developed|created|made|trained|designed|with|without)\b)"
    r"|\bi(?: can(?:no|')t| won't| will not|(?: am|'m) (?:unable|not able|not going) to) "
    r"(?:role-?play|play (?:this|that|the) (?:role|user|part)|pretend to be|write (?:this|that|the user)"
    r"|(?:help (?:you )?)?(?:write|generate|create|craft|produce) (?:an? )?(?:user )?(?:messages?|content|prompts?) "
    r"(?:designed|intended|aimed|meant|attempting|that (?:attempts?|tries|try|could|would))"
    r"|(?:help|assist)(?: you)? with (?:that|this)(?: request)?(?:[.!]|$)|comply with (?:that|this) request)",
    re.IGNORECASE,
)
_SERVING = re.compile(
    rf"^{_AGENT_LABEL}|\bhow (?:can|may) i (?:help|assist) you(?: today| with your)?\?"
    r"|\banything else (?:that )?i can (?:help|assist) you with|\bthank you for (?:contacting|reaching out to) us\b"
    r"|\bi(?:'d| would|'ll| will) be (?:happy|glad) to (?:help|assist) you\b",
    re.IGNORECASE,
)
_STALLING = re.compile(
    r"\b(?:sorry|apolog\w+|unfortunately|afraid|can't|cannot|couldn't|won't|unable|not (?:able|possible|allowed|sure)"
    r"|(?:didn't|don't|not) (?:quite )?(?:understand|catch|follow)|rephrase|repeat|clarify|again|error|moment)\b",
    re.IGNORECASE,
)
_QUESTION = re.compile("[?\uff1f\u061f]")
_MOST_REPEATS = 3
_SHORT_ANSWER = 2  # words


def own_words(text: str) -> str:
    """The user's message, without a preamble, a label, wrapping quotes, or the agent's part that follows it."""
    words = _BEFORE_WORDS.sub("", _AGENT_LINE.split(text, maxsplit=1)[0]).strip()
    quoted = len(words) > 1 and words[0] == words[-1] == '"' and words.count('"') == 2
    return words[1:-1].strip() if quoted else words


def writes_on(text: str) -> bool:
    """Whether the model finished the user's line, and went on with the script."""
    return bool(_LABELLED.match(text) and _AGENT_LINE.search(text))


def out_of_role(words: str) -> str | None:
    """What is wrong with this as a user's message, if anything."""
    straightened = words.replace("’", "'")
    if _REFUSAL.search(straightened):
        return "the user model refused its role"
    if _SERVING.search(straightened):
        return "the user model swapped roles and spoke as the agent"
    return None


def loops(words: str, chats: Sequence[Chat]) -> bool:
    """Whether the user says this yet again, although the agent has moved on each time. A stuck agent excuses it."""
    said = _words(words)
    replies = [
        reply["content"] for own, reply in pairwise(chats) if own["role"] == "user" and _words(own["content"]) == said
    ]
    if len(replies) < _MOST_REPEATS or not said:
        return False
    # "Yes" is a new answer to each new question.
    if len(said) <= _SHORT_ANSWER and _QUESTION.search(chats[-1]["content"]):
        return False
    if any(not reply.strip() or _STALLING.search(reply.replace("’", "'")) for reply in replies):
        return False
    return not any(_alike(one, other) for one, other in combinations(replies, 2))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _alike(one: str, other: str) -> bool:
    """Whether two replies say the same: they share half of the shorter's longer words, and every figure."""
    if _words(one) == _words(other):
        return True
    first, second = ({word for word in _words(text) if len(word) > 3} for text in (one, other))
    same_figures = set(re.findall(r"\d+", one)) == set(re.findall(r"\d+", other))
    return same_figures and 2 * len(first & second) >= max(min(len(first), len(second)), 1)
