"""Whether two texts say nearly the same."""

import re

_FILLERS = {"a", "an", "the", "to", "of", "is", "was", "it", "i", "my", "you", "your", "and", "please"}


def overlap(first: str, second: str) -> float:
    """The share of their words that both have, from 0 to 1."""
    one, other = _words(first), _words(second)
    return len(one & other) / len(one | other) if one or other else 1.0


def share_kept(original: str, other: str) -> float | None:
    """The share of the original's longer words that the other has too, whatever their endings. None if it has few."""
    one, two = ({word[:4] for word in _words(text) if len(word) >= 4} for text in (original, other))
    return len(one & two) / len(one) if len(one) >= 5 else None


def _words(text: str) -> set[str]:
    # In scripts written without spaces, each character counts as a word.
    return set(re.findall(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W\u0e00-\u0e7f\u3040-\u9fff]+", text.casefold())) - _FILLERS
