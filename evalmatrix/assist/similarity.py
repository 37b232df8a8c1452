"""Comparing two texts: the words that they share, and whether one keeps the other's ids, amounts and dates."""

import re
from collections import defaultdict
from collections.abc import Iterable

_FILLERS = {"a", "an", "the", "to", "of", "is", "was", "it", "i", "my", "you", "your", "and", "please"}
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = {word: str(value) for value, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())}


def overlap(first: str, second: str) -> float:
    """The share of their words that both have, from 0 to 1."""
    one, other = _word_set(first), _word_set(second)
    return len(one & other) / len(one | other) if one or other else 1.0


def share_kept(original: str, other: str) -> float | None:
    """The share of the original's longer words that the other has too, whatever their endings. None if it has few."""
    one, two = ({word[:4] for word in _word_set(text) if len(word) >= 4} for text in (original, other))
    return len(one & two) / len(one) if len(one) >= 5 else None


def _word_set(text: str) -> set[str]:
    # In scripts written without spaces, each character counts as a word.
    return set(re.findall(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W\u0e00-\u0e7f\u3040-\u9fff]+", text.casefold())) - _FILLERS


_NUMBERS |= {word: str(10 * value) for value, word in enumerate(_TENS.split(), 2)}


_UNITS = "second|minute|hour|day|night|week|fortnight|month|year"


_WORDS = (
    "hundred|thousand|million|billion|dozen|half|twice|percent|yesterday|today|tonight|tomorrow|noon|midnight"
    "|(?:mon|tues|wednes|thurs|fri|satur|sun)day|(?:dollar|euro|pound|cent)s?"
    "|january|february|march|april|june|july|august|september|october|november|december"
)


# Edges are ASCII, since Chinese and Japanese put no space around an id.
_START, _END = r"(?<![A-Za-z\d])", r"(?![A-Za-z\d])"


_FACT = re.compile(
    rf"""https?://[^\s<>"']*[^\s<>"'.,;:!?)]
    | (?<![A-Za-z\d_.+-])[A-Za-z\d_.+-]+@[A-Za-z\d-]+(?:\.[A-Za-z\d-]+)+
    | {_START}(?:
        (?:\d+(?:[.,]\d+)*|{"|".join(_NUMBERS)})[\s-]+(?:(?:business|working|calendar)\s)?(?:{_UNITS})s?
        | an?\s(?:day|week|month|year|hour)
        | (?:last|next|this)\s(?:{_UNITS}|weekend)
        | \d{{1,2}}(?::\d\d)?\s?[ap]\.?m
        | -?(?:[A-Za-z]+[_-]){{0,8}}[A-Za-z]*\d[A-Za-z\d]*(?:[_.,:/-][A-Za-z\d]+)*
        | {_WORDS} | {"|".join(word for word in _NUMBERS if word != "one")}
        | (?-i:[A-Z]{{2,}}(?:[_-][A-Z]+)*)
    ){_END}
    | [$€£¥₹%]""",
    re.IGNORECASE | re.VERBOSE,
)


# A capital in mid-sentence, or words in quotation marks.
_NAME = re.compile(r"""(?<=[\w,] )[A-ZÀ-Þ][^\W\d_]+\b|(?<=["“])\w[^"“”\n]{0,80}(?=["”])""")


_BOUND = re.compile(
    r"\b(?:(?P<above>more than|longer than|older than|over|above|at least|upwards of|in excess of)"
    r"|(?P<below>less than|fewer than|under|below|at most|up to|within))"
    rf"\s(?=(?:[A-Z]{{3}}\s?|[$€£¥₹])?(?:\d|an?\s(?:{_UNITS})|(?:{'|'.join(_NUMBERS)})\b))",
    re.IGNORECASE,
)


_NEGATION = re.compile(r"\b(?:not|no|never|cannot|without|neither|nor|none|nothing|nobody)\b|n['’]t\b", re.IGNORECASE)


def facts_of(text: str) -> dict[str, str]:
    """Ids, amounts, dates and durations in order: each as it is compared, and as it is written."""
    return {_normalised(match[0]): match[0] for match in _FACT.finditer(text)}


def names_of(text: str) -> list[str]:
    return _NAME.findall(text)


def check_kept(original: str, reworded: str, known: Iterable[str]) -> None:
    """Raises ValueError if a fact is lost or has changed places, or if one appears that is not `known`."""
    before, after = facts_of(original), facts_of(reworded)
    lost = [written for fact, written in before.items() if fact not in after]
    lost += [name for name in names_of(original) if name.casefold() not in reworded.casefold()]
    bounds = {match.lastgroup for match in _BOUND.finditer(reworded)}
    lost += [match[0].strip() for match in _BOUND.finditer(original) if match.lastgroup not in bounds]
    if lost:
        raise ValueError(f"it lost {', '.join(dict.fromkeys(lost))}")
    if added := [after[fact] for fact in sorted(after.keys() - set(known))]:
        raise ValueError(f"it added {', '.join(added)}")
    # "From A1 to B2" must not become "from B2 to A1".
    for was, now in zip(_by_shape(before, before), _by_shape(after, before), strict=True):
        if was != now:
            raise ValueError(f"it changed the order of {' and '.join(before[fact] for fact in was)}")
    if _NEGATION.search(original) and not _NEGATION.search(reworded):
        raise ValueError('it lost a "not"')


def _normalised(fact: str) -> str:
    if time := re.fullmatch(r"([\d:]+)\s?([ap])\.?m", fact.lower()):
        return f"{time[1]}{time[2]}m"
    if re.match(rf"\S+[\s-].*(?:{_UNITS})s?$|[A-Za-z]+$", fact, re.IGNORECASE) and not fact.isupper():
        words = re.split(r"[\s-]+", fact.lower().removesuffix("s"))
        return " ".join("1" if word in ("a", "an") else _NUMBERS.get(word, word) for word in words)
    return fact


def _by_shape(facts: Iterable[str], among: dict[str, str]) -> list[list[str]]:
    groups = defaultdict(list)
    for fact in facts:
        if fact in among and not fact.isalpha():
            groups[re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", fact))].append(fact)
    return [groups[shape] for shape in sorted(groups)]
