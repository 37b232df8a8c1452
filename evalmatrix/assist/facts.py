"""The ids, addresses and amounts that exist, so that a generated scenario cannot rest on an invented one."""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal, InvalidOperation

from evalmatrix.spec.scenario import BLANK

_NUMBER = r"\d+(?:[.,]\d+)*"
_CURRENCY = (
    r"[$€£¥₹₩₽₺円元원]|(?<![a-z])(?:USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|INR|CNY|KRW|BRL|MXN|SEK|NOK|DKK|PLN|ZAR|AED"
    r"|(?:dollar|euro|pound|rupee|peso|franc|cent)s?|yen)(?![a-z])"
)
# Letters are ASCII, since Chinese and Japanese put no space around an id. The first alternative that fits wins.
_FACT = re.compile(
    rf"""(?P<blank>{BLANK.pattern.replace(" ", "[ ]")})
    | (?P<address>https?://[^\s<>"',]*[^\s<>"'.,;:!?)]
        | (?<![a-z\d_.+-])[a-z\d_.+-]+@[a-z\d-]+(?:\.[a-z\d-]+)+
        | \d+\s(?-i:[A-Z][a-z]+\s){{1,3}}(?:street|st|road|rd|avenue|ave|lane|drive|boulevard)\b)
    | (?P<amount>(?:{_CURRENCY})\s?{_NUMBER} | (?<![a-z\d]){_NUMBER}\s?(?:{_CURRENCY}))
    | (?<![a-z\d])(?:
        (?P<time>\d+[\s-]?(?:second|minute|hour|day|night|week|month|year)s?\b | \d\d?[:.]\d\d\s?[ap]m)
        | (?P<id>(?=[a-z])(?:[a-z]++[_-]){{0,4}}[a-z]*+\d[a-z\d]*(?:[_-][a-z\d]+)* | \d{{3,}}(?:[a-z\d]*[_-][a-z\d]+)+
            | \d+[a-z]+\d[a-z\d]* | \d{{3,}}[a-z]+)
        | (?P<number>\d+(?:[.,]\d+)+ | \d{{3,}} | (?:(?<=\#)|(?<=order\s)|(?<=number\s))\d+)
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_KINDS = {"address": "an address", "amount": "an amount", "id": "an id", "number": "a number"}


class Facts:
    """What `texts` and `data` state. In prose a small bare number is a count; in data it may be any id or amount."""

    def __init__(self, texts: Iterable[str], data: Iterable[str] = ()) -> None:
        self._known = {_key(match) for text in texts for match in _facts_in(text)}
        for text in data:
            # A comma may part two cells, or the digits of one.
            for reading in (text, text.replace(",", " ")):
                self._known.update(map(_key, _facts_in(reading)), map(_value, re.findall(_NUMBER, reading)))

    def __bool__(self) -> bool:
        return bool(self._known)

    def invented(self, text: str) -> list[str]:
        return list(dict.fromkeys(match[0] for match in _facts_in(text) if self._is_invented(match)))

    def blanked(self, text: str) -> str:
        """The text with a marked blank for each invented fact."""
        return _FACT.sub(lambda m: f"[FILL IN: {_KINDS[str(m.lastgroup)]}]" if self._is_invented(m) else m[0], text)

    def _is_invented(self, match: re.Match[str]) -> bool:
        return match.lastgroup in _KINDS and _key(match) not in self._known


def _facts_in(text: str) -> Iterator[re.Match[str]]:
    return (match for match in _FACT.finditer(text) if match.lastgroup in _KINDS)


def _key(match: re.Match[str]) -> str | Decimal:
    if match.lastgroup in ("amount", "number"):
        return _value(re.findall(_NUMBER, match[0])[0])
    return match[0].casefold()


def _value(number: str) -> str | Decimal:
    """So that 1,200.50, 1.200,50 and 1200.5 are one amount."""
    ungrouped = re.sub(r"[.,](?=\d{3}(?:[.,]|$))", "", number)
    try:
        return Decimal(ungrouped.replace(",", "."))
    except InvalidOperation:
        return number
