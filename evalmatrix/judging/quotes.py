"""Finding a judge's quote in a transcript, whatever its case, spacing, punctuation, Markdown or JSON escaping."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence

from evalmatrix.messages import Message, ToolCall, calls_with_results

Span = tuple[int, int]
SOURCES = {"agent": "the agent's words or tool calls", "user": "the user's words", "tool": "a tool call or result"}

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts written without spaces: each character is a word
_LETTERS = rf"(?:[^\W_{_UNSPACED}]|[\u0300-\u036f])+"
_CONTRACTION = rf"['’](?!\w{{3}}){_LETTERS}"  # "can't" is one word, and "l'avoir" is two
_WORD = re.compile(rf"{_LETTERS}(?:{_CONTRACTION})*|[{_UNSPACED}]|[$%£€¥₹\u2600-\u27bf\U0001f000-\U0001faff]")
_JOINS_PARTICLES = re.compile("[\u0590-\u06ff\u1200-\u137f\uac00-\ud7af]")  # Hebrew, Arabic, Ethiopic and Hangul
_SHORTEST_STEM = 4  # letters, in other scripts
_ESCAPE = re.compile(r"\\+[nrt]|\]\((?:https?|mailto):[^\s)]*\)")
_CODE_POINTS = re.compile(r"(?:\\+u[0-9a-fA-F]{4})+")
_LABEL = re.compile(r"^\W*(?:agent|assistant)(?:[ _]tool)?(?:[ _]call)?\W*:", re.IGNORECASE | re.MULTILINE)
_OTHER_LABEL = re.compile(r"^\W*(?:user|tool[ _]result(?: \(failed)?)\W*:", re.IGNORECASE)
_ELLIPSIS = re.compile(r"\.{3}|…")


def locate(quote: str, text: str) -> Span | None:
    """Where the quote stands in the text, as whole words less any particle or ending. An ellipsis may skip some."""
    # A link's address is no part of the sentence around it, unless the quote includes it.
    for keep_links in (False, True):
        words = _words(text, keep_links)
        for pieces in ([quote], _ELLIPSIS.split(quote)):
            if span := _find([[word for word, _ in _words(piece, keep_links)] for piece in pieces], words):
                return span
    return None


def turn_of(quote: str, messages: Sequence[Message], after: int = 0) -> int | None:
    """The turn on which the agent said or called this. Turns up to `after` were cleared, so later ones come first."""
    own = sorted((m for m in messages if m.role == "assistant"), key=lambda m: bool(after) and m.turn <= after)
    for wording in dict.fromkeys((quote, _LABEL.sub("", quote))):
        for message in own:
            if locate(wording, message.content) or any(_is_call(wording, call) for call in message.tool_calls):
                return message.turn
    return _turn_that_completes(_LABEL.sub("", quote), [m for m in messages if m.role == "assistant"])


def turn_of_source(quote: str, messages: Sequence[Message], source: str, after: int = 0) -> int | None:
    """As `turn_of`, for any of `SOURCES`."""
    if source == "agent":
        return turn_of(quote, messages, after)
    if source == "user":
        lines = [Message("assistant", m.content, m.turn) for m in messages if m.role == "user"]
    else:
        answered = {id(result): call for _, call, result in calls_with_results(messages)}
        lines = [Message("assistant", "", m.turn, m.tool_calls) for m in messages if m.tool_calls]
        for result in (m for m in messages if m.role == "tool"):
            shown = dict.fromkeys((result_text(result), result_text(result, answered.get(id(result)))))
            lines += [Message("assistant", text, result.turn) for text in shown]
        lines.sort(key=lambda line: line.turn)
    return turn_of(_OTHER_LABEL.sub("", quote), lines, after)


def result_text(result: Message, answers: ToolCall | None = None) -> str:
    """A tool's result as the judge reads it: after the tool's name, or after the whole call that it `answers`."""
    origin = f"{answers.name} {answers.arguments}" if answers else result.name
    return f"{origin}: {result.content}" if origin else result.content


def unescaped(text: str) -> str:
    """JSON's escapes of code points as the characters that they stand for, however deeply it is nested."""
    return _CODE_POINTS.sub(_decoded, text) if "\\u" in text else text


def _turn_that_completes(quote: str, own: Sequence[Message]) -> int | None:
    """Some acts, such as a contradiction, show only in a quote that runs over several of the agent's messages."""
    lines = [" ".join((m.content, *(f"{call.name} {call.arguments}" for call in m.tool_calls))) for m in own]

    def holds(last: int) -> bool:
        return locate(quote.replace("\n", "…"), "\n".join(lines[: last + 1])) is not None

    return own[bisect_left(range(len(own)), True, key=holds)].turn if holds(len(own)) else None


def _is_call(quote: str, call: ToolCall) -> bool:
    text = f"{call.name} {call.arguments}"
    if locate(quote, text):
        return True
    # Judges reorder and leave out arguments.
    quoted, name = [word for word, _ in _words(quote)], [word for word, _ in _words(call.name)]
    return bool(name) and quoted[: len(name)] == name and set(quoted) <= {word for word, _ in _words(text)}


def _words(text: str, keep_links: bool = True) -> list[tuple[str, Span]]:
    # Padding keeps spans pointing into the original text. Only tool arguments, never highlighted, escape code points.
    plain = unescaped(_ESCAPE.sub(lambda m: m[0] if keep_links and m[0][0] == "]" else " " * len(m[0]), text))
    if plain.isascii():
        return [(m[0].lower().replace("'", ""), m.span()) for m in _WORD.finditer(plain)]
    # A ligature such as U+FDFA unfolds into several words, which must stay one.
    return [
        (re.sub("['’ ]", "", unicodedata.normalize("NFKC", m[0]).casefold()), m.span()) for m in _WORD.finditer(plain)
    ]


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
