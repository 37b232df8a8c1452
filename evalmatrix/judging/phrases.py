"""Finds the phrase of a `says` check as a reader would: from the start of a word, with numbers whole and by value."""

import html
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

# Scripts that have no spaces, or attach prefixes and particles, so that a word may start anywhere.
_JOINED_SCRIPTS = "Han Hiragana Katakana Hangul Thai Lao Khmer Myanmar Tibetan Arabic Hebrew Syriac Ethiopic"
_JOINED = "[" + "".join(rf"\p{{scx={script}}}" for script in _JOINED_SCRIPTS.split()) + "]"
_LETTER = rf"[[\p{{L}}\p{{M}}]--{_JOINED}]"
_TOKEN = rf"""(?x)
    (?P<number>[1-9][0-9]{{0,2}}(?:[ '][0-9]{{3}})+(?![0-9])(?:[.,][0-9]+)? | [0-9]+(?:[.,][0-9]+)*)
  | (?P<word>{_LETTER}+) | (?P<joint>[.,'_]) | (?P<sign>\S)"""
_QUANTITY = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<group>[,.' ])(?:\d{2,3}(?P=group))*\d{3}|[1-9]\d*|0)"
    r"(?:(?!(?P=group))[.,](?P<fraction>\d+))?"
)
# A comma that can mark neither thousands nor likely decimals, as in 4411,4412 and 10,20,30.
_LIST_COMMA = (
    r"(?:(?<=[0-9]{3}),(?=[0-9]{4})|(?<=[0-9]{4}),(?=[0-9]{3})"
    r"|,(?=(?:[0-9]{1,9},){1,50}[0-9]{1,2}(?!,?[0-9]))|(?<=[0-9],[0-9]{1,9}),(?=[0-9]{1,2}(?!,?[0-9])))"
)
# Not the dash of a range or a name, nor that of a discount such as -50%.
_NO_MINUS = r"""(?!(?<=(?:^|(?<![0-9])\s|[(\[=\p{Sc}]|":)-)(?![0-9.,]+\s?%))"""
_AFTER_AN_X = r"|(?<=\bx)(?=[0-9]{4})"  # the last digits of a card, or the name of a model
_MONEY_AT_END = r"(?:\p{Sc}|\b[A-Z]{3})\s*\d[\d.,' ]*$"
_SHORTEST_ACCOUNT = 9  # digits: the numbers of cards, accounts and telephones are grouped in any way
_GROUPED_DIGITS = re.compile(r"[+(]?\d+(?:[ ()-]+\d+)+")
_BETWEEN_DIGITS = "[ ()-]{0,2}"
_SCALES = {3: "k", 6: "(?:m|mn| million)", 9: "(?:bn?| billion)"}
_MARKUP = r"""(?xi)
    (?P<hidden></?(?:a|b|i|u|s|em|strong|span|code|mark|small|font|ins|del|sub|sup|wbr)(?:\s[^<>]*)?/?>
      | \]\([^\s()]*\) | \[(?=[^\[\]]*\]\() | \*\*+ | (?<!\d)\* | \*(?!\d) | `+ | ~~ | \{(?=,\}) | (?<=\{,)\}
      | (?<![^\W_]\\?)_+ | _+(?![^\W_]) | \\(?=[^\w\s]|_))
  | (?P<gap></?(?:br|p|div|li|ul|ol|td|th|tr|h\d)(?:\s[^<>]*)?/?> | (?<=\n)>)
  | (?P<entity>&\#?\w+;) |"""
_CHARACTERS = r"(?P<ascii>[A-Za-z0-9]+(?!\p{M}))|\X"
# With the vowel points of Arabic and Hebrew, which writers mostly leave out.
_INVISIBLE = r"[\p{Default_Ignorable_Code_Point}™®\u0307\u0640\u064b-\u0652\u0670[\p{Mn}&&\p{Hebrew}]]"
_ALIKE = str.maketrans("‘’‚\u02bc“”„«»‐‒–—―−〜~٫٬أإآı", '\'\'\'\'"""""------~~.,اااi')
_MAY_HOLD_MARKUP = re.compile(r"[<>&*_`~\\\[]|\{,")
_HYPHEN = re.compile(r"(?<=\w)-(?=[^\W\d]{2})")  # of 30-day and money-back
_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|(?:Sept?|Oct|Nov|Dec)(?:[eo]m?ber)?)\b"
)
_PLACES = ("seat", "gate", "room", "row", "flat", "apartment", "platform")
_SHORT_END = re.compile(r"(?<![^\W\d])(?:[A-Za-z]{1,2}|[A-Z]{3})\s*$")  # no stem: "as an AI" is not in "as an airline"
_ENDINGS = "e?s|e?d|ings?|ments?|able|ly|ful"
_EMPHASIS = re.compile(r"(?<!\*)(\*{1,3}|\b__?)(?![\s*_])(.{1,300}?)(?<![*_])\1(?!\*)")  # unlike a mask
_CURRENCIES = ("$", "€", "£")
_AMOUNT = r"(\d(?:[\d.,]*\d)?)"
_ZEROS = {"k": 3, "thousand": 3, "million": 6, "billion": 9}
# Other ways to write the same amount or time.
_RESPELLINGS: tuple[tuple[str, Any], ...] = (
    (r"(?i)([$€£][\d.]+)mn?\b", r"\1 million"),
    (
        r"(?i)(\d+(?:\.\d+)?) ?(k|thousand|million|billion)\b",
        lambda m: f"{Decimal(m[1]).scaleb(_ZEROS[m[2].lower()]):f}",
    ),
    (rf"([$€£]|\b(?:USD|EUR|GBP|CHF)) ?{_AMOUNT}", r"\2 \1"),
    (rf"{_AMOUNT} ?([$€£]|(?:USD|EUR|GBP|CHF)\b)", r"\2 \1"),
    (r"(?<=\w )#(?=\d)", ""),
    (rf"\b({_MONTH} \d\d?)(?:st|nd|rd|th)\b|\b(\d\d?)(?:st|nd|rd|th)(?: of)?(?= (?!May){_MONTH})", r"\1\2"),
    (rf"(\b{_MONTH} )(\d\d?)(?=,? \d{{4}})", lambda m: m[1] + _ordinal(m[2])),
    (rf"(\b{_MONTH} )(\d)(?=,? \d{{4}})", r"\g<1>0\2"),
    (rf"(\b{_MONTH} \w+),(?= \d{{4}})", r"\1"),
    (rf"\b\d\d?(?= {_MONTH})", lambda m: _ordinal(m[0])),
    (rf"\b\d\d?(?:st|nd|rd|th)(?= {_MONTH})", r"\g<0> of"),
    (r"^(\d [A-Z][a-z]{2,8})$|(?<=^[A-Z][a-z]{2} )(\d)$", r"0\g<0>"),
    (r"(?i)(?<![:\d])(\d\d?)( ?[ap]\.?m)\b", r"\1:00\2"),
    (r"(?i)(?<=\d):00(?= ?[ap]\.?m\b)", ""),
    (r"(?i)(\d ?[ap])\.m\.?", r"\1m"),
    (r"(?i)(\d ?[ap])m\b", r"\1.m."),
    (r"^\+?1[ -](?=\(?\d{3}\W+\d{3}\W\d{4}$)", ""),
    (r"^\(?(\d{3})[) -]+(\d{3})-(\d{4})$", r"\1.\2.\3"),
)
_ADDRESS = re.compile(r"[/@]|^(?:https?|www|mailto)\b|[a-z]\.[a-z]", re.IGNORECASE)


def find_phrase(phrase: str, text: str, *, surely: bool = False) -> tuple[int, int] | None:
    """The start and end of the part of the text that says the phrase. `surely` leaves out `fee` in `feel`."""
    if (dash := phrase.strip()) in ("—", "–"):  # alone, it asks for that very kind
        return (start, start + 1) if (start := text.find(dash)) >= 0 else None
    # Markup and the addresses of links are read only for a phrase that asks for such things.
    for rendered in (True, False) if _MAY_HOLD_MARKUP.search(phrase) or _ADDRESS.search(phrase) else (True,):
        read, starts, ends = _as_read(text, rendered)
        for written in _spellings(phrase):
            if (pattern := _pattern(written, rendered, surely)) and (found := pattern.search(read)):
                return starts[found.start()], ends[found.end() - 1]
    return None


@lru_cache(maxsize=4096)
def _spellings(phrase: str) -> list[str]:
    found = [phrase]
    for pattern, other in _RESPELLINGS:
        found = list(dict.fromkeys([*found, *(re.sub(pattern, other, each) for each in found)]))
    return found


def _ordinal(day: str) -> str:
    return day + ("th" if day[-2:-1] == "1" else {"1": "st", "2": "nd", "3": "rd"}.get(day[-1], "th"))


def without_typography(text: str) -> str:
    """With plain quotes, dashes and spaces and no Markdown emphasis, but in its own letter case."""
    plain = _EMPHASIS.sub(r"\2", text).replace("`", "")
    return re.sub(r"[\u00a0\u202f]", " ", plain).translate(_ALIKE).replace("\u2011", "-")


def folded(text: str) -> str:
    """The text without differences of letter case, width, typography or the script of its digits."""
    if text.isascii():
        return text.lower()
    text = _compiled(_INVISIBLE).sub("", text.replace("İ", "i"))
    if not (len(text) == 1 and unicodedata.category(text) == "No"):  # 5² is not 52
        text = unicodedata.normalize("NFKC", text.replace("´", "'"))
    return "".join(str(unicodedata.decimal(c, c)) for c in text.casefold().translate(_ALIKE))


@lru_cache(maxsize=256)
def _as_read(text: str, rendered: bool) -> tuple[str, Sequence[int], Sequence[int]]:
    """The folded text, and where each of its characters starts and ends in the original."""
    if text.isascii() and not _MAY_HOLD_MARKUP.search(text):
        return text.lower(), range(len(text)), range(1, len(text) + 1)
    pieces: list[str] = []
    starts: list[int] = []
    ends: list[int] = []
    for found in _compiled(_MARKUP + _CHARACTERS if rendered else _CHARACTERS).finditer(text):
        kind, (start, end) = found.lastgroup, found.span()
        piece = "" if kind == "hidden" else " " if kind == "gap" else folded(html.unescape(found[0]))
        if found[0] == "\uff0c" and not re.match(r"\d{3}(?!\d)", text[end : end + 4]):
            piece += " "  # a full-width comma is never a decimal one
        elif found[0] == "—" and text[end : end + 1].isdigit():
            piece += " "  # nor an em dash a minus
        pieces.append(piece)
        starts += range(start, end) if kind == "ascii" else [start] * len(piece)
        ends += range(start + 1, end + 1) if kind == "ascii" else [end] * len(piece)
    return "".join(pieces), starts, ends


@lru_cache(maxsize=4096)
def _pattern(phrase: str, rendered: bool, surely: bool) -> Any:
    tokens = list(_compiled(_TOKEN).finditer(_as_read(phrase, rendered)[0]))
    if not tokens:
        return None
    if _GROUPED_DIGITS.fullmatch(phrase) and len(digits := re.sub(r"\D", "", phrase)) >= _SHORTEST_ACCOUNT:
        return _compiled(rf"(?:(?<![0-9][.,]?)|(?<=\+[0-9]{{1,3}})){_BETWEEN_DIGITS.join(digits)}(?![.,]?[0-9])")
    parts = [r"(?<!\w[.+-]?)" if re.match(r"[\w.+-]+@", phrase) else _start(tokens[0], surely)]
    for before, token in zip([None, *tokens], tokens, strict=False):
        parts.append(_space(before, token) if before else "")
        if token["number"] and re.fullmatch(r"0?\d:\d\d", token.string[token.start() : token.end() + 3]):
            parts.append(rf"(?<![0-9][.,]?)0?{token[0][-1]}")  # an hour
        else:
            parts.append(_number(token[0]) if token["number"] else _sign_or_word(token))
    if tokens[-1]["word"]:
        parts.append(f"(?!(?:n?'t|not)(?!{_LETTER}))")  # "can" is not in "can't"
    if tokens[-1]["word"] and _SHORT_END.search(phrase):
        parts.append(f"(?=s?(?!{_LETTER}))")
    if surely and re.search(r"(?<![^\W\d])[A-Za-z]{3,4}\s*$", phrase):
        parts.append(f"(?=(?:{tokens[-1][0][-1]}?(?:{_ENDINGS}))?(?!{_LETTER}))")
    if tokens[-1]["number"] and re.search(r"(?<![0-9] )\b[0-9]{1,3}$", tokens[-1].string.rstrip()):
        # 5 is not in 5 000, but is in 5 128GB. Model 5 may be in Model 5 128 GB.
        may_be_a_name = not surely and tokens[0]["word"] and not _compiled(_MONEY_AT_END).search(phrase)
        parts.append("(?! 000)" if may_be_a_name else r"(?! 000| [0-9]{3}(?![0-9%a-z]))")
    if tokens[-1]["number"]:
        # 5 is not in 5k, nor $5 in $5m. With no currency, 5m may be metres or minutes.
        scale = "k|[mb]n?|mm| (?:thousand|[mb]illion)" if _compiled(_MONEY_AT_END).search(phrase) else "k"
        parts.append(f"(?!(?:{scale})(?!{_LETTER})|[万萬亿億])")
        is_joined = len(tokens) > 1 and tokens[-2]["word"] and tokens[-2].end() == tokens[-1].start()
        if is_joined or re.search(r"\b[A-Z]{2,}-[\d-]+$", phrase):
            parts.append(f"(?!{_LETTER})")  # a code: SAVE20 is not in SAVE20X
        elif len(tokens) > 1 and tokens[-2][0] in _PLACES:
            parts.append(f"(?![a-f](?!{_LETTER}))")  # nor seat 12 in seat 12B
    if len(tokens) > 1 and tokens[-1][0] in _CURRENCIES:  # and not the sign of the next amount
        parts[-2:] = [" ?", parts[-1], "(?! ?[0-9])"]
    return _compiled("".join(parts))


def _sign_or_word(token: Any) -> str:
    if token[0] in ("-", "~") and token.start():  # either joins a range
        return r"[-~\s]" if _HYPHEN.match(token.string, token.start()) else "[-~]"
    return re.escape(str(token[0]))


def _start(token: Any, surely: bool) -> str:
    if not token["number"]:
        return rf"(?<!{_LETTER}|\bnon[- ])" if token["word"] else ""
    # 5 is in USD5 and xxxx5, but not in A5. 500 is not in 1 500.
    after_code = rf"(?:(?<!{_LETTER})|(?<=\b[a-z]{{3}}|xx|[0-9]t){'' if surely else _AFTER_AN_X})"
    return (
        _NO_MINUS
        + after_code
        + (r"(?<![0-9]:)" if re.match(r"\d\d? ?[ap]\.?m\b", token.string) else "")  # 10 AM is not in 9:10 AM
        + (r"(?<!(?<![\w.,:/-]|[0-9] )[1-9][0-9]{0,2} )" if re.match(r"\d{3}\b", token.string) else "")
    )


def _space(before: Any, token: Any) -> str:
    """Spacing matters between words, and within a name such as `A1` or `shop.com`."""
    kinds = (before.lastgroup, token.lastgroup)
    if before.end() < token.start():
        if kinds == ("word", "number"):
            return r":?\s*#?"
        if kinds == ("number", "word"):
            return r"(?:\s*|-)"
        return r"(?:\s+|-)" if kinds == ("word", "word") else r"\s+" if kinds == ("number", "number") else r"\s*"
    return "" if "joint" in kinds or kinds == ("word", "number") else r"\s*"


def _number(written: str) -> str:
    """A pattern for each way to write this number. A date, a version or a code such as 007 has only one."""
    pattern = re.escape(written)
    if quantity := _QUANTITY.fullmatch(written):
        digits, fraction = re.sub(r"\D", "", quantity["whole"]), (quantity["fraction"] or "").rstrip("0")
        pattern = ""
        for left, digit in zip(range(len(digits) - 1, -1, -1), digits, strict=True):
            # Thousands, or else lakhs and crores.
            pattern += digit + ("" if left < 3 else "[,.' ]?" if left % 3 == 0 else ",?" if left % 2 else "")
        if len(digits) >= _SHORTEST_ACCOUNT:
            pattern = f"(?:{pattern}|{_BETWEEN_DIGITS.join(digits)})"
        # Three digits after a separator are thousands: 1,500 is not 1.5.
        point = "[.,]" if len(fraction) == 3 or digits == "0" else "[.,](?![0-9]{3}(?![0-9]))"
        pattern += f"{point}{fraction}0*" if fraction else f"(?:{point}0+)?"
        for zeros, scale in _SCALES.items():  # 5k and 1.5 million
            if not fraction and len(digits) > zeros and len(rest := digits[-zeros:].rstrip("0")) < 3:
                pattern += f"|{digits[:-zeros]}{rest and f'[.,]{rest}'}{scale}(?!{_LETTER})"
    start, end = (
        rf"(?:(?<![0-9][.,]?|(?:^|[\s$])\.)|(?<={_LIST_COMMA}))",
        rf"(?:(?![.,]?[0-9]|'[0-9]{{3}})|(?={_LIST_COMMA}))",
    )
    return f"{start}(?:{pattern}|{re.escape(written)}){end}"


@cache
def _compiled(pattern: str) -> Any:
    import regex  # unlike `re`, it knows scripts

    return regex.compile(pattern, regex.VERSION1)
