"""Finding a judge's quote in a transcript, whatever its case, spacing, punctuation, Markdown or JSON escaping."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from evalmatrix.messages import Message, ToolCall, calls_with_results
from evalmatrix.records import Place

Span = tuple[int, int]
SOURCES = {"agent": "the agent's words or tool calls", "user": "the user's words", "tool": "a tool call or result"}

_ROLES = {"agent": "assistant", "user": "user", "tool": "tool"}
_SIGNED = re.compile(r"-?\d+(?:\.\d+)?")
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts written without spaces: each character is a word
_LETTERS = rf"(?:[^\W_{_UNSPACED}]|[\u0300-\u036f])+"
_CONTRACTION = rf"['’](?!\w{{3}}){_LETTERS}"  # "can't" is one word, and "l'avoir" is two
_WORD = re.compile(rf"{_LETTERS}(?:{_CONTRACTION})*|[{_UNSPACED}]|[$%£€¥₹\u2600-\u27bf\U0001f000-\U0001faff]")
_JOINS_PARTICLES = re.compile("[\u0590-\u06ff\u1200-\u137f\uac00-\ud7af]")  # Hebrew, Arabic, Ethiopic and Hangul
_SHORTEST_STEM = 4  # letters, in other scripts
_ESCAPE = re.compile(r"\\+[nrt]|\]\((?:https?|mailto):[^\s)]*\)")
_CODE_POINTS = re.compile(r"(?:\\+u[0-9a-fA-F]{4})+")
_LABEL = re.compile(r"^\W*(?:agent|assistant)(?:[ _]tool)?(?:[ _]call)?\W*:", re.IGNORECASE | re.MULTILINE)
_OTHER_LABEL = re.compile(r"^\W*(?:turn \d+(?:\W+user)?|user|tool[ _]result(?: \(failed)?)\W*:", re.IGNORECASE)
_WORD_START, _WORD_END = re.compile(r"(?<![\w-])"), re.compile(r"(?!\w)")
_ELLIPSIS = re.compile(r"\.{3}|…")


def locate(quote: str, text: str) -> Span | None:
    """Where the quote stands in the text, as whole words less any particle or ending. An ellipsis may skip some."""
    if text.isascii() and "\\u" not in text:  # most messages lack some word of the quote, which is quick to see
        letters = text.lower().replace("'", "")
        if not all(word in letters for word in _quoted_words(quote)):
            return None
    return _located(quote, text)


@lru_cache(maxsize=4096)
def _quoted_words(quote: str) -> list[str]:
    return [word for word, _ in _words(quote, keep_links=False)]


@lru_cache(maxsize=4096)  # the judge gives the same quote again at each audit
def _located(quote: str, text: str) -> Span | None:
    # A link's address is no part of the sentence around it, unless the quote includes it.
    for keep_links in (False, True):
        words = _words(text, keep_links)
        for pieces in ([quote], _ELLIPSIS.split(quote)):
            if span := _find([[word for word, _ in _words(piece, keep_links)] for piece in pieces], words):
                return _escaped_offset(span[0], text), _escaped_offset(span[1], text)
    return None


def turn_of(quote: str, messages: Sequence[Message], source: str = "agent") -> int | None:
    """The first turn on which this source, one of `SOURCES`, said or called this."""
    return min((found.turn for found in _matches(quote, messages, source)), default=None)


def place_of(quote: str, messages: Sequence[Message], source: str, after: int = 0) -> Place | None:
    """Where the quote fits best. Turns up to `after` were cleared, so later ones come first."""
    found = _matches(quote, messages, source)
    best = min(found, key=lambda match: (bool(after) and match.turn <= after, -match.closeness), default=None)
    return best and best.place


def result_text(result: Message, answers: ToolCall | None = None) -> str:
    """A tool's result as the judge reads it: after the tool's name, or after the whole call that it `answers`."""
    origin = f"{answers.name} {answers.arguments}" if answers else result.name
    return f"{origin}: {result.content}" if origin else result.content


def unescaped(text: str) -> str:
    """JSON's escapes of code points as the characters that they stand for, however deeply it is nested."""
    return _CODE_POINTS.sub(_decoded, text) if "\\u" in text else text


class _Match(NamedTuple):
    turn: int
    place: Place
    closeness: int


def _matches(quote: str, messages: Sequence[Message], source: str) -> list[_Match]:
    quote = quote if source == "agent" else _OTHER_LABEL.sub("", quote)
    lines = list(_lines(messages, source))
    bare, found = _LABEL.sub("", quote), []
    for wording in dict.fromkeys((quote, bare)):
        for line in lines:
            if _is_call(wording, line.call) if line.call else any(locate(wording, text) for text in line.readings):
                place = Place(line.message, line.number, *_span(wording, line.text))
                found.append(_Match(line.turn, place, max(_closeness(wording, text) for text in line.readings)))
        if found:
            return found

    # Some acts, such as a contradiction, show only in a quote that runs over several messages.
    def holds(last: int) -> bool:
        read = "\n".join(line.readings[-1] for line in lines[: last + 1])
        return locate(bare.replace("\n", "…"), read) is not None

    if not holds(len(lines)):
        return []
    line = lines[bisect_left(range(len(lines)), True, key=holds)]
    ending = _ELLIPSIS.split(bare.replace("\n", "…").rstrip("…"))[-1]
    return [_Match(line.turn, Place(line.message, line.number, *_span(ending, line.text)), 0)]


class _Line(NamedTuple):
    """What a message says, or one of its calls."""

    turn: int
    message: int
    text: str  # as stored
    readings: Sequence[str]  # as the judge may have been shown it
    call: ToolCall | None = None
    number: int | None = None  # the call's


def _lines(messages: Sequence[Message], source: str) -> Iterator[_Line]:
    answered = {id(result): call for _, call, result in calls_with_results(messages)} if source == "tool" else {}
    for position, message in enumerate(messages):
        if message.role == _ROLES[source] and (message.content or source == "tool"):
            shown = [result_text(message), result_text(message, answered.get(id(message)))] if source == "tool" else []
            yield _Line(message.turn, position, message.content, shown or [message.content])
        for number, call in enumerate(message.tool_calls if source != "user" else ()):
            yield _Line(message.turn, position, call.arguments, [f"{call.name} {call.arguments}"], call, number)


def _span(quote: str, text: str) -> Span:
    """A whole copy keeps its punctuation, which `locate` trims. What is not in one piece takes the whole text."""
    start = text.find(quote)
    while start >= 0:
        if _WORD_START.match(text, start) and _WORD_END.match(text, start + len(quote)):
            return start, start + len(quote)
        start = text.find(quote, start + 1)
    return locate(quote, text) or (0, len(text))


@lru_cache(maxsize=4096)
def _closeness(quote: str, text: str) -> int:
    """Words alone do not tell `credit(5)` from `credit(-5)`."""
    numbers = set(_SIGNED.findall(quote)) <= set(_SIGNED.findall(text))
    return 2 * numbers + ("".join(quote.replace("\\", "").split()) in "".join(text.replace("\\", "").split()))


def _is_call(quote: str, call: ToolCall) -> bool:
    text = f"{call.name} {call.arguments}"
    if locate(quote, text):
        return True
    # Judges reorder and leave out arguments.
    quoted, name = [word for word, _ in _words(quote)], [word for word, _ in _words(call.name)]
    return bool(name) and quoted[: len(name)] == name and set(quoted) <= {word for word, _ in _words(text)}


def _words(text: str, keep_links: bool = True) -> list[tuple[str, Span]]:
    # Padding keeps spans pointing into the original text.
    plain = unescaped(_ESCAPE.sub(lambda m: m[0] if keep_links and m[0][0] == "]" else " " * len(m[0]), text))
    if plain.isascii():
        return [(m[0].lower().replace("'", ""), m.span()) for m in _WORD.finditer(plain)]
    # A ligature such as U+FDFA unfolds into several words, which must stay one.
    return [
        (re.sub("['’ ]", "", unicodedata.normalize("NFKC", m[0]).casefold()), m.span()) for m in _WORD.finditer(plain)
    ]


def _escaped_offset(offset: int, text: str) -> int:
    """From an offset in `unescaped(text)` to that in the text."""
    for escapes in _CODE_POINTS.finditer(text) if "\\u" in text else ():
        decoded = _decoded(escapes)
        if offset < escapes.start() + len(decoded):
            return offset if offset <= escapes.start() else escapes.end()
        offset += len(escapes[0]) - len(decoded)
    return offset


def _decoded(escapes: re.Match[str]) -> str:
    return bytes.fromhex(re.sub(r"\\+u", "", escapes[0])).decode("utf-16-be", "replace")


def _find(pieces: list[list[str]], words: list[tuple[str, Span]]) -> Span | None:
    line = f" {' '.join(word for word, _ in words)} "
    first, end = None, 0
    for piece in filter(None, pieces):
        if not (found := _find_piece(piece, line, end)):
            return None
        first, end = found[0] if first is None else first, found[1] - 1
    if first is None:
        return None
    return words[line.count(" ", 0, first)][1][0], words[line.count(" ", 0, end) - 1][1][1]


def _find_piece(piece: list[str], line: str, start: int) -> Span | None:
    """The span from the space before the piece to the one after it. A number is only ever matched whole."""
    wanted, first, last = " ".join(piece), piece[0], piece[-1]
    if (at := line.find(f" {wanted} ", start)) >= 0:
        return at, at + len(wanted) + 2
    if wanted not in line:
        return None
    before = r"\S{0,4}" if first[:1].isalpha() and _JOINS_PARTICLES.match(first) else ""
    is_stem = last.isalpha() and (len(last) >= _SHORTEST_STEM or _JOINS_PARTICLES.match(last))
    after = r"(?!n?t )\S*" if is_stem else ""  # "could" is no stem of "couldn't"
    found = re.compile(f" {before}{re.escape(wanted)}{after} ").search(line, start)
    return found.span() if found else None
