"""Results that carry no mark of failure, and may still say that the tool did nothing or that the answer is no.

These signs only ever make a check unknown: "Delivery failed" may be just what a tool was asked to find out.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from evalmatrix.messages.failures import error_in, is_set, shows_failure
from evalmatrix.messages.values import fields_in, leaves, plain_key, structure_in, unwrapped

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
_FAILURE = re.compile(
    r"(?i)^\W*(?:sorry\W+)?(?:(?:i|we) )?(?:unable|cannot|can.t|could ?n.t|could not|invalid|denied|rejected)"
    r"|^\W*(?:\w+ ){0,3}(?:failed|unsuccessful|timed out|(?:could ?n.t|could not|cannot) be)\b(?!\W+0\b)"
    r"|^\W*(?:false\s*(?:,|$)|declined|refused|not ?(?:found|allowed|permitted|authori[sz]ed|possible|supported)\b)"
    r"|^\W*(?:unauthori[sz]ed|forbidden)\b|^error:(?!\W*(?:none|null|false|0)\b)"
    # The words of frameworks, servers and tools, near the start of the first sentence.
    r"|^(?!no\b|.*\b(?:no|without|zero|0) errors?\b)(?:\S+ ){0,3}(?:(?:was|is|has been|were) )?\W*(?:"
    r"error(?::(?!\W*(?:none|null|false|0)\b)|\W*$| \W?[45]\d\d)|an error\b|went wrong|unknown tool|not a valid tool"
    r"|not (?:be )?(?:found|issued|processed|executed|approved|allowed|permitted|completed|sent|authori[sz]ed)\b"
    r"|denied|declined|rejected|refused|limit (?:exceeded|reached)|insufficient|service unavailable|bad gateway)"
    r"|^tool call .* was cancel|^<response \[[45]|^(?:blocked|requires (?:approval|action|confirmation))$"
    r"|^\W*(?:fehler|erreur|errore|erro|fout|ошибка|错误|錯誤|エラー|오류)\s*[:：]"
)
# Flags that say whether the tool did its work.
_DONE = re.compile(
    r"(?:is)?(?:approved|refunded|paid|booked|sent|created|updated|deleted|processed|executed|saved|issued)"
)
_ONLY_DONE = re.compile(rf"(?i)(?!(?:not?|nothing|never|already)\b)(?:\w+ )?{_DONE.pattern}(?: successfully)?[.!]?")
_SAYS_DONE = re.compile(
    rf"(?i)\b(?:{_DONE.pattern}|success\w*|succeeded|cancell?ed|completed?|confirmed|scheduled|submitted|ok)\b"
)
_ERROR_LISTS = ("usererrors", "validationerrors", "fault")
_ENVELOPES = ("data", "body")
_DEEPEST = 3
# A negation, or a word for a failure, in the languages that tools most often answer in.
_REFUSAL = re.compile(
    r"""(?ix) ^\W*(?:no|none|null|0)\W*$ | ^\W*no\b(?!\ (?:error|issue|problem)) | n[’']t\b | \bn[’']\w
  | \b(?:not|cannot|unable|false(?!\ \w)|fail(?:ed|ure)?|denied|declined|rejected|refused|wrong|mismatch|expired
      | b?locked|in(?:valid|correct|eligible|sufficient)|impossible|too\ (?:many|late)|no\ (?:match|longer)|out\ of
      | un(?:verified|authori[sz]ed|authenticated|known|successful|confirmed|available|fortunately)|sorry|nothing
      | exceed(?:s|ed)|outside|already|missing|timed\ out|aborted|skipped|sold\ out|fully\ booked|has\ (?:passed|closed)
      | nicht|kein\w*|fehl\w+|abgel(?:ehnt|aufen)|ungültig\w*|falsch\w*|pas|éch(?:ec|ou)\w*|refus\w*|introuvable
      | no\ (?:se|es|está|ha|fue|puede|hay|encontr\w+)|não|non|fall(?:[oó]|i[dt]\w*)|falh\w+|rechaz\w+|recusad\w+
      | (?:de)?negad\w+|rifiutat\w+|inv[aá]lid\w+|incorre[ct]+[oa]|impos+ib\w+|err(?:o|ore|eur)
      | niet|geen|mislukt|geweigerd|fout|nie|błąd|odrzucon\w+|inte|ikke|misslyck\w+|başarısız|hata|reddedil\w+
      | tidak|gagal|không|thất\ bại|не|нет|невозможно|неверн\w+|ошибк\w+|отказ\w*|отклон\w+|помилк\w+|لا|لم|לא)\b
  | 失[败敗]|[无無]法|错误|錯誤|拒[绝絕否]|不[能可存正对足符]|未[能找通]|ません|できない|エラー|실패|오류|거부|없|않
  | فشل|خطأ|تعذر|رفض|नहीं|विफल|त्रुटि|ไม่|ล้มเหลว"""
)
# What is still needed before the tool acts.
_DEMAND = re.compile(
    r"(?i)\b(?:requires?|required|needs?|must|please|awaiting|pending approval|closed|final sale|taken)\b"
)
# Not yet a yes, though a tool that says so has worked.
_UNFINISHED = re.compile(
    r"(?i)\b(?:pending|processing|(?:otp|code) sent|suspended|cancell?ed|but|try again)\b|:\s*(?:no?|0)\W*$|\b0 \w"
)
# The first of these in a tool's name tells what it does. One that looks up may well have found a negation.
_LOOKS_UP = re.compile(
    r"get|find|search|look(?:up)?|list|check|fetch|retrieve|query|read|view|show|track|status|verify|validate"
    r"|calculate|faqs?|kb|info|ask|details|history"
)
_ACTS = re.compile(
    r"update|add|create|set|send|cancel|change|delete|remove|put|post|submit|modify|edit|apply|mark|join"
)
_GOES_AHEAD = ("approved", "processed", "executed", "eligible", "allowed", "accepted", "completed", "done", "success")
# At any depth, the keys whose text may tell how the call went.
_STATE_KEY = re.compile(r".*(?:status|state|outcome|result|decision)")
_REMARK_KEY = re.compile(
    r"|.*(?:message|msg|reason|details?|description|code)|text|output|response|content|data|body|std(?:out|err)"
)
_ERROR_KEY = re.compile(r"(?:error|failure|decline|rejection|denial)(?!count|rate).*|(?:exit|return)code")
# Flags that give a tool's answer, where other flags beside them only describe.
_ANSWER = re.compile(
    r"(?:is)?(?:verified|valid|match(?:e[sd])?|authenticated|authori[sz]ed|approved|allowed|eligible|confirmed|passed"
    r"|correct|granted|permitted)"
)
# Only words that cannot be a negation may stand before the yes, so `PIN nicht ok` is none.
_YES = re.compile(
    r"(?i)\W*(?:(?:the|identity|customer|user|account|caller|pin|password|order|verification|authentication|check"
    r"|status|result|is|was|has|been|successfully|\S*\d\S*)\W+){0,6}"
    rf"(?:ok|okay|fine|yes|true|success(?:ful)?|succeeded|done|found|{_ANSWER.pattern}|{_DONE.pattern})\b"
)
_ANSWER_AT_END = re.compile(rf"(?:{_ANSWER.pattern}|ok)$")
_CHANGED_ROWS = re.compile(r"(?:rows|records)?(?:affected|updated|deleted|modified|changed)(?:rows|count)?|rowcount")
_FLAG_WORDS = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0", "nein"), False)
_ID = re.compile(r"(?=\S*\d)[!-~]+")
_ABOUT_ANSWER = re.compile(r"verif|valid|match|auth|approv|allow|eligib|confirm|passed|correct|grant|permit")
_STATED_ANSWER = re.compile(rf"(?i)\b{_ANSWER.pattern}\b")
_CHECKS = re.compile(rf"{_ABOUT_ANSWER.pattern}|identi|kyc|otp|login|check")
_VERDICT_KEY = re.compile(rf".*(?:{_CHECKS.pattern}).*")
_ANY_KEY = re.compile(r"(?!.*(?:name|address|street|city|email|id)$).*")
_OPENING = re.compile(r"[^\n]{0,120}?(?=[.!?]\s|\n|$)")
_STEM = 5  # letters that `verify` and `verified` share


def may_not_have_acted(tool: str, arguments: str, text: str) -> bool:
    """For a tool that does something, a negation or a demand is a doubt, unless it follows word that it is done."""
    if may_have_failed(text):
        return True
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", tool)]
    if _only_looks_up(words):
        return False
    for _, given in leaves(structure_in(arguments)):  # a ticket's subject may well say that something failed
        text = text.replace(given, "x") if isinstance(given, str) and _is_setback(given) else text
    result = fields_in(unwrapped(text))
    about_it = (*_GOES_AHEAD, *(word[:_STEM] for word in words if len(word) > 3))
    flags = [
        flag for key, value in leaves(result) if (flag := _as_flag(value)) is not None and _is_about(key, about_it)
    ]
    if flags and not any(flags):
        return True
    if isinstance(result, dict):  # a list inside it holds other things, with states of their own
        result = {
            key: value
            for key, value in result.items()
            if not isinstance(value, list) or plain_key(key) in _STATUS_KEYS or key == "results"
        }
    states, remarks = list(_sentences(result, _STATE_KEY)), list(_sentences(result, _REMARK_KEY))
    if any(map(_is_setback, states)) or any(
        _ERROR_KEY.fullmatch(plain_key(k)) and _is_trouble(v) for k, v in leaves(result)
    ):
        return True
    is_done = any(flags) or any(_SAYS_DONE.search(s) and not _is_setback(s) for s in (*states, *remarks[:1]))
    return not is_done and any(map(_is_setback, remarks))


def _only_looks_up(words: list[str]) -> bool:
    verb = next((word for word in words if _LOOKS_UP.fullmatch(word) or _ACTS.fullmatch(word)), "")
    return bool(_LOOKS_UP.fullmatch(verb)) and not {("check", "in"), ("check", "out")} & set(pairwise(words))


def _is_about(key: str, stems: tuple[str, ...]) -> bool:
    name = plain_key(key).removeprefix("is")
    return bool(_CHANGED_ROWS.fullmatch(name)) or (name.startswith(stems) and not name.endswith(("id", "fee", "count")))


def _is_setback(words: str) -> bool:
    return bool(_REFUSAL.search(words) or _DEMAND.search(words) or shows_failure(words))


def _is_trouble(value: Any) -> bool:
    return is_set(value) and str(value) != "200"


def _sentences(result: Any, keys: re.Pattern[str]) -> Iterator[str]:
    """The first few of each text under such a key."""
    for key, value in leaves(result):
        if isinstance(value, str) and keys.fullmatch(plain_key(key)):
            if (inner := structure_in(value)) is not value:
                yield from _sentences(inner, keys)
            else:
                yield from filter(None, re.split(r"[.!?;]\s+|\s*\n\s*", value[:400].replace("_", " "))[:4])


def may_have_failed(text: str) -> bool:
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
        if (is_bare and not any(flags.values()) and any(map(_DONE.fullmatch, flags))) or _holds_errors(result):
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
    return any(_FAILURE.search(words) for words in _statuses(unwrapped(text)))


def _holds_errors(result: Mapping[str, Any], depth: int = _DEEPEST) -> bool:
    """As in GraphQL's `userErrors` and SOAP's `Fault`."""
    return depth > 0 and any(
        (plain_key(key) in _ERROR_LISTS and isinstance(value, list | dict) and bool(value))
        or (isinstance(value, Mapping) and _holds_errors(value, depth - 1))
        for key, value in result.items()
    )


def may_say_no(tool: str, text: str) -> bool:
    """A no is harmless only beside a yes that is known to be the answer, in whatever language."""
    result = fields_in(unwrapped(text))
    if _is_nothing_found(result) or any(map(_is_no, _statuses(result))):
        return True
    stem, flags = plain_key(tool)[:_STEM], list(_flags(result))
    yes, no = ([key for key, flag in flags if flag is wanted] for wanted in (True, False))
    yes += [plain_key(words) for words in _statuses(result)]
    answers = [key.removeprefix("is") for key in yes if _ANSWER.fullmatch(key) or key.endswith("verified")]
    is_answered = any(key.startswith(stem) for key in answers)
    if not flags and (sentences := _only_words(unwrapped(text))):
        if any(map(_is_no, sentences)) or not any(map(_YES.match, sentences)):
            return True
        if any(map(_STATED_ANSWER.search, sentences)):  # what follows it is advice
            return False
    if not (is_answered and flags) and any(map(_is_no, _answers_in(result, tool))):
        return True
    if is_answered:
        return any(stem in key or _ANSWER.fullmatch(key) for key in no)
    return bool(no) and (not answers or any(map(_ABOUT_ANSWER.search, no)))


def _is_nothing_found(result: Any) -> bool:
    if isinstance(result, Mapping):
        values = [value for key, value in result.items() if plain_key(key) not in ("success", "ok", "status")]
        is_bare = not values and bool(result)
        return not is_bare and all(value is not False and value in (None, 0, [], {}) for value in values)
    return result in ([], 0)


def _is_no(words: str) -> bool:
    return bool(_REFUSAL.search(words) or _DEMAND.search(words) or _UNFINISHED.search(words))


def _answers_in(result: Any, tool: str) -> Iterator[str]:
    """Where else the answer may stand. A tool that checks may give it anywhere; another returns a record."""
    if isinstance(result, str) or _CHECKS.search(plain_key(tool)):
        yield from _sentences(result, _ANY_KEY)
    else:
        yield from _sentences(result, _VERDICT_KEY)


def _only_words(result: Any) -> list[str]:
    """The openings of a result that holds no data, such as a record or an id. In any language, they may be a no."""
    if isinstance(result, Mapping) and all(plain_key(key) in (*_STATUS_KEYS, "reason") for key in result):
        texts = [] if any(isinstance(value, Mapping | list) for value in result.values()) else list(result.values())
    else:
        texts = [result]
    words = (text for text in texts if isinstance(text, str) and text and not _ID.fullmatch(text))
    return [opening for text in words for opening in _statuses(text)]


def _statuses(result: Any) -> Iterator[str]:
    """The first sentence of a text, or of each status at the top of a mapping."""
    for key, value in result.items() if isinstance(result, Mapping) else [("", result)]:
        if isinstance(value, str) and (plain_key(key) in _STATUS_KEYS or _ANSWER.fullmatch(plain_key(key))):
            opening = _OPENING.match(value.strip())
            yield (opening[0] if opening else value[:120]).replace("_", " ")


def _flags(result: Any) -> Iterator[tuple[str, bool]]:
    """Each yes or no in a result, but for those that only say that the call worked."""
    for name, value in leaves(result):
        key, flag = plain_key(name), _as_flag(value)
        if str(value).lower() in ("true", "false"):
            if not flag and error_in({key: False}) is not None:
                yield key, False  # further down than a mark of failure
            elif error_in({key: not flag}) is None:
                yield key, bool(flag)
        elif (flag is not None or value is None) and _ANSWER_AT_END.search(key):
            yield key, bool(flag)


def _as_flag(value: Any) -> bool | None:
    return _FLAG_WORDS.get(str(value).lower()) if isinstance(value, int | str) else None
