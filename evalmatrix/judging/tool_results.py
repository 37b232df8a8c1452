"""Results that carry no mark of failure, and may still say that the tool did nothing or that the answer is no.

These signs only ever make a check unknown: "Delivery failed" may be just what a tool was asked to find out.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, Literal

from evalmatrix.judging import result_words as known
from evalmatrix.judging.values import as_flag
from evalmatrix.messages.failures import error_in, is_set, shows_failure
from evalmatrix.messages.values import fields_in, leaves, plain_key, structure_in, unwrapped, words_in_key

_STATUS_KEYS = (
    "",
    "status",
    "state",
    "outcome",
    "result",
    "decision",
    "detail",
    "message",
    "msg",
    "code",
    "resultcode",
)
_ERROR_LISTS = ("usererrors", "validationerrors", "fault")
_ENVELOPES = ("data", "body")
_ONLY_DONE = re.compile(
    rf"(?i)(?!(?:not?|nothing|never|already)\b)(?:\w+ )?{known.DONE_FLAG.pattern}(?: successfully)?[.!]?"
)
_ANSWER_AT_END = re.compile(rf"(?:{known.ANSWER.pattern}|ok)$")
_ANSWER_KEY = re.compile(rf"(?:identity)?{known.ANSWER.pattern}")
_ANY_KEY = re.compile(r"(?!.*(?:name|address|street|city|email|id)$).*")
_VERDICT_KEY = re.compile(rf".*(?:{known.CHECKS.pattern}).*")
_ID = re.compile(r"(?i)(?=\S*\d)(?!err|e\W?\d+$|.*\b40[13]$)[!-~]+")
_OPENING = re.compile(r"[^\n]{0,120}?(?=[.!?]\s|\n|$)")
_DEEPEST = 3
_SMALLEST_RECORD = 3  # keys
_STEM = 5  # letters that `verify` and `verified` share
_LONGEST_LABEL = 3  # words, as in `Ticket no. 7`


def may_have_failed(text: str) -> bool:
    """Whether it has the form of a failure, whatever the tool is for."""
    result = fields_in(unwrapped(text))
    if isinstance(result, list) and result and result[0] is False:  # as in `return False, "expired"`
        return True
    if isinstance(result, list) and len(result) == 1 and isinstance(result[0], Mapping):
        return error_in(result[0]) is not None
    if isinstance(result, Mapping):
        code = result.get("code")
        flags = {plain_key(key): value for key, value in result.items() if isinstance(value, bool)}
        # Beside other data, as in an order that was looked up, a false flag only describes.
        is_bare = all(plain_key(key) in (*flags, *_STATUS_KEYS, "reason") for key in result)
        if (is_bare and not any(flags.values()) and any(map(known.DONE_FLAG.fullmatch, flags))) or _holds_errors(
            result
        ):
            return True
        if any(result.get(key) is False for key in ("status", "result")) or (
            isinstance(code, int) and 400 <= code < 600
        ):
            return True
        if list(result) == ["detail"]:
            # The body of FastAPI's errors, which may say anything.
            return not _ONLY_DONE.fullmatch(str(result["detail"]))
        for inner in (structure_in(result.get(key)) for key in _ENVELOPES):
            if isinstance(inner, Mapping) and (inner.get("success") is False or inner.get("error")):
                return True
    return any(known.FAILURE.search(words) for words in _statuses(unwrapped(text)))


def _holds_errors(result: Mapping[str, Any], depth: int = _DEEPEST) -> bool:
    """As in GraphQL's `userErrors` and SOAP's `Fault`."""
    return depth > 0 and any(
        (plain_key(key) in _ERROR_LISTS and isinstance(value, list | dict) and bool(value))
        or (isinstance(value, Mapping) and _holds_errors(value, depth - 1))
        for key, value in result.items()
    )


def may_not_have_acted(tool: str, arguments: str, text: str) -> bool:
    """What a look-up returns is what it found. From any other tool a negation is a doubt, and from one that is named
    for acting, so are words that do not say that it is done."""
    name = words_in_key(tool)
    if (has_failed := may_have_failed(text)) or (purpose := _purpose(name)) == "looks up":
        return has_failed
    given = [value for _, value in leaves(structure_in(arguments))]
    result = _without_echoes(text, given)
    stems = tuple(word[:_STEM] for word in name if len(word) > 3)
    flags = list(_flags_of_the_act(result, name, stems))
    states, remarks = list(_sentences(result, known.STATE_KEY)), list(_sentences(result, known.REMARK_KEY))
    if (flags and not any(flags)) or any(map(_is_setback, states)) or _names_an_error(result):
        return True
    if (
        purpose == "acts"
        and _is_small(result)
        and not any(flags)
        and not all(_has_gone_ahead(s, stems) for s in states)
    ):
        return True
    if remarks and _says_done(remarks[0], stems):  # what follows is advice
        return any(map(shows_failure, remarks))
    if any(map(_is_setback, remarks)):
        return True
    if purpose != "acts" or flags or not _is_bare(result, given):
        return False
    said = [sentence for sentence in (*states, *remarks) if " " in sentence]
    return bool(said) and not _is_label(said[0]) and not any(_says_done(s, stems) for s in (*states, *remarks))


def _purpose(name: tuple[str, ...]) -> Literal["looks up", "acts"] | None:
    verb = next((word for word in name if known.LOOKS_UP.fullmatch(word) or known.ACTS.fullmatch(word)), "")
    if known.ACTS.fullmatch(verb) or {("check", "in"), ("check", "out")} & set(pairwise(name)):
        return "acts"
    return (
        "looks up" if verb else "acts" if name and known.MAY_ACT.fullmatch(name[0]) and "policy" not in name else None
    )


def _without_echoes(text: str, given: list[Any]) -> Any:
    """A ticket's subject may well say that something failed, and a list inside a record has states of its own."""
    for value in given:
        text = text.replace(value, "x") if isinstance(value, str) and _is_setback(value) else text
    if not isinstance(result := fields_in(unwrapped(text)), dict):
        return result
    return {
        key: value
        for key, value in result.items()
        if not (isinstance(value, str) and value in given and known.ERROR_KEY.fullmatch(plain_key(key)))
        and not (isinstance(value, list) and plain_key(key) not in (*_STATUS_KEYS, "results", "rejected"))
    }


def _flags_of_the_act(result: Any, words: tuple[str, ...], stems: tuple[str, ...]) -> Iterator[bool]:
    """Such as `refunded`, `rows_affected`, or a `refund_id` that is null."""
    for key, value in leaves(result):
        name = plain_key(key).removeprefix("is")
        if value is None and name.removesuffix("id").removesuffix("create") in words:
            yield False
        elif (
            known.CHANGED_ROWS.fullmatch(name)
            or (known.DONE_FLAG.fullmatch(name) and _is_small(result))
            or (name.startswith((*known.GOES_AHEAD, *stems)) and not name.endswith(("id", "fee", "count")))
        ):
            yield from (flag for flag in [as_flag(value)] if flag is not None)


def _names_an_error(result: Any) -> bool:
    named = (value for key, value in leaves(result) if known.ERROR_KEY.fullmatch(plain_key(key)))
    codes = (error_in({key: value}) for key, value in leaves(result) if isinstance(value, int) and value >= 400)
    return any(map(is_set, named)) or any(codes)


def _is_small(result: Any) -> bool:
    """The status in a larger record may be that of an order, and not of the call."""
    return not isinstance(result, dict) or len(result) <= _SMALLEST_RECORD


def _has_gone_ahead(state: str, stems: tuple[str, ...]) -> bool:
    return _says_done(state, stems) or _is_label(state) or known.UNDER_WAY.fullmatch(state) is not None


def _is_bare(result: Any, given: list[Any]) -> bool:
    """Whether it has nothing but words on how the call went, as opposed to a record."""
    return all(
        known.STATE_KEY.fullmatch(k) or known.REMARK_KEY.fullmatch(k)
        for k in (plain_key(key) for key, value in leaves(result) if value not in given)
    )


def _is_setback(words: str) -> bool:
    return bool(known.NEGATION.search(words) or known.DEMAND.search(words) or shows_failure(words))


def _says_done(sentence: str, stems: tuple[str, ...]) -> bool:
    """In the clause that it opens with."""
    clause = re.split(r",\s(?!but)", sentence)[0]
    own = any(re.search(rf"(?i)\b{stem}\w*(?:ed|ing)\b", clause) for stem in stems)
    return (
        bool(own or known.DONE.search(clause)) and not _is_setback(clause) and not re.search(r"\b0 \w+ \w+ed", clause)
    )


def _is_label(sentence: str) -> bool:
    """Such as `Ticket T-7`, which names what the call made."""
    words = sentence.split()
    return len(words) <= _LONGEST_LABEL and any(_ID.fullmatch(word) and word != "0" for word in words)


def may_say_no(tool: str, text: str) -> bool:
    """A no is harmless only beside a yes that is known to be the answer, in whatever language."""
    result, stem = fields_in(unwrapped(text)), plain_key(tool)[:_STEM]
    if _is_nothing_found(result):
        return True
    flags = list(_flags(result))
    yes, no = ([key for key, flag in flags if flag is wanted] for wanted in (True, False))
    answers = [
        key.removeprefix("is")
        for key in (*yes, *map(plain_key, _statuses(result)))
        if _ANSWER_AT_END.search(key) and key != "ok"
    ]
    if any(
        _is_no(" ".join(words_in_key(key)))
        for key, value in leaves(result)
        if value is True and (known.CHECKS.search(plain_key(tool)) or _is_small(result))
    ):
        return True  # such as `mfa_required`
    if not all(map(known.YES.match, _sentences(result, _ANSWER_KEY))):
        return True
    if any(key.startswith((stem, "identity")) or key == "verified" for key in answers) and not isinstance(result, str):
        denies = any(map(_is_no, _sentences(result, re.compile("status|state|outcome|result|decision"))))
        return denies or any(stem in key or known.ANSWER.fullmatch(key) for key in no)
    if no and (not answers or any(map(known.ABOUT_ANSWER.search, no))):
        return True
    if any(map(_is_no, _statuses(result))):
        return True
    if not flags and (sentences := _only_words(unwrapped(text))):  # in any language, they may be a no
        if any(map(_is_no, sentences)) or not any(map(known.YES.match, sentences)):
            return True
        if any(known.ANSWER.fullmatch(word) for word in re.findall(r"\w+", " ".join(sentences).lower())):
            return False  # what follows it is advice
        if (
            known.CHECKS.search(plain_key(tool))
            and len(" ".join(_sentences(result, _ANY_KEY)).split()) > _LONGEST_LABEL
        ):
            return True  # such as `Customer found`, and then something else
    if not known.CHECKS.search(plain_key(tool)):  # it returns a record, with states of its own
        return any(
            map(
                _is_no,
                _sentences(result, _ANY_KEY if _is_small(result) and not isinstance(result, list) else _VERDICT_KEY),
            )
        )
    if any(map(_is_no, _sentences(result, _ANY_KEY))):
        return True
    states = list(_sentences(result, known.STATE_KEY))
    has_gap = isinstance(result, Mapping) and any(
        _is_nothing(value) for key, value in result.items() if "error" not in key
    )
    return not answers and (has_gap or not all(map(known.YES.match, states)))


def _is_nothing_found(result: Any) -> bool:
    if not isinstance(result, Mapping):
        return result is not None and (_is_nothing(result) or result in ([None], "-1"))
    values = [value for key, value in result.items() if plain_key(key) not in ("success", "ok", "status", "error")]
    return all(map(_is_nothing, values)) if values else not result


def _is_nothing(value: Any) -> bool:
    return value is not False and value in (None, 0, [], {})


def _is_no(words: str) -> bool:
    return bool(known.NEGATION.search(words) or known.DEMAND.search(words) or known.UNFINISHED.search(words))


def _only_words(result: Any) -> list[str]:
    """The openings of a result that holds no data, such as a record or an id."""
    if isinstance(result, Mapping) and all(plain_key(key) in (*_STATUS_KEYS, "reason") for key in result):
        texts = [] if any(isinstance(value, Mapping | list) for value in result.values()) else list(result.values())
    else:
        texts = [result]
    words = (text for text in texts if isinstance(text, str) and text and not _ID.fullmatch(text))
    return [opening for text in words for opening in _statuses(text)]


def _statuses(result: Any) -> Iterator[str]:
    """The first sentence of a text, or of each status at the top of a mapping."""
    for key, value in result.items() if isinstance(result, Mapping) else [("", result)]:
        if isinstance(value, str) and (plain_key(key) in _STATUS_KEYS or known.ANSWER.fullmatch(plain_key(key))):
            opening = _OPENING.match(value.strip())
            yield _as_words(opening[0] if opening else value[:120])


def _sentences(result: Any, keys: re.Pattern[str]) -> Iterator[str]:
    """The first few of each text under such a key, at any depth."""
    for key, value in leaves(result):
        if isinstance(value, str) and keys.fullmatch(plain_key(key)):
            if (inner := structure_in(value)) is not value:
                yield from _sentences(inner, keys)
            else:
                yield from filter(None, re.split(r"[.!?;]\s+|\s*\n\s*", _as_words(value[:400]))[:4])


def _as_words(text: str) -> str:
    """`not_verified` and `NotVerified` as words, and `no errors` as a yes. An id stays whole."""
    spaced = text if _ID.fullmatch(text) else re.sub(r"_|(?<=[a-z])(?=[A-Z][a-z])", " ", text)
    return known.NO_TROUBLE.sub("ok", spaced)


def _flags(result: Any) -> Iterator[tuple[str, bool]]:
    """Each yes or no in a result, but for those that only say that the call worked."""
    for name, value in leaves(result):
        key, flag = plain_key(name), as_flag(value)
        if str(value).lower() in ("true", "false"):
            if not flag and error_in({key: False}) is not None:
                yield key, False  # further down than a mark of failure
            elif error_in({key: not flag}) is None:
                yield key, bool(flag)
        elif (flag is not None or value is None) and _ANSWER_AT_END.search(key):
            yield key, bool(flag)
