"""Results that carry no mark of failure, and may still say that the tool did nothing.

These signs only ever make a check unknown: "Delivery failed" may be just what a tool was asked to find out.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

from evalmatrix.judging import result_words as known
from evalmatrix.messages.failures import error_in, is_set, shows_failure
from evalmatrix.messages.values import as_flag, fields_in, leaves, plain_key, structure_in, unwrapped, words_in_key

_SMALLEST_RECORD = 4  # keys. In fewer, every field is about the call
_STEM = 4  # letters that `verify` and `verified` share
_LABELLED_SENTENCE = re.compile(r"([\w ]+): ((?:\S+ ){2}.+)")
LONGEST_LABEL = 3  # words, as in `Ticket no. 7`


def may_not_have_acted(tool: str, arguments: str, text: str) -> bool:
    """What a look-up returns is what it found. From any other tool a negation is a doubt, and from one that is named
    for acting, so are words that do not say that it is done."""
    result = Result(tool, text, arguments)
    if result.has_form_of_failure():
        return True
    if result.purpose == "looks up":
        return False
    return _fields_show_setback(result) or _words_leave_doubt(result)


def may_have_found_failure(tool: str, arguments: str, text: str) -> bool:
    """Whether a look-up's mark of failure may be that of what it was asked about, such as a payment."""
    name, value = words_in_key(tool), unwrapped(text)
    if Result(tool, "").purpose != "looks up":
        return False
    if "error" in tool.lower():
        return True
    if not isinstance(value, dict) or plain_key(value.get("status", value.get("state"))) != "failed":
        return False
    rest = {key: item for key, item in value.items() if key not in ("status", "state")}
    is_record = any(given in rest.values() for _, given in leaves(structure_in(arguments)))
    return not shows_failure(rest) and not known.CHECKS.search(name[0]) and (is_record or "status" in name)


def _fields_show_setback(result: "Result") -> bool:
    flags, states = result.flags_of_the_act, result.states
    is_obstructed = result.names_an_obstacle() and (result.is_small or not any(map(result.says_done, states)))
    is_still_on = "canc" in result.stems and bool(states) and all(map(known.STILL_ON.fullmatch, states))
    is_undone = not any(flags) if flags else is_still_on
    return (
        is_undone
        or (not flags and result.only_denies())
        or is_obstructed
        or result.lists_no_success()
        or (result.counts_failures and "passed" not in result.value)
        or any(map(result.is_setback, states))
    )


def _words_leave_doubt(result: "Result") -> bool:
    states, remarks = result.states, result.sentences(known.REMARK_KEY)
    if any(map(result.says_done, (*states, *remarks[:1]))):
        remarks = [remark for remark in remarks if not known.ASKS_NOTHING.fullmatch(remark)]
    if remarks and result.says_done(remarks[0]):  # what follows is advice, unless the opening was only a fact
        is_fact = not result.has_own_verb(remarks[0]) and not re.search(r"(?i)success|^(?:done|ok)", remarks[0])
        is_weak = known.OF_THE_PAST.search(remarks[0])
        later = (r.lower() for r in remarks if is_fact and (is_weak or any(s in r.lower() for s in result.stems)))
        return any(known.FAILURE.search(remark) or shows_failure(remark) for remark in remarks) or any(
            result.is_setback(remark.replace("please", "")) for remark in later
        )
    if any(state.lower() in ("open", "new") for state in states):  # a ticket, and what follows is its subject
        return False
    if any(map(result.is_setback, remarks)):
        return True
    if result.flags_of_the_act or not result.is_small:
        return False
    if states:
        return not all(result.says_done(s) or known.UNDER_WAY.fullmatch(s) or _is_label(s) for s in states)
    is_only_words = all(known.REMARK_KEY.fullmatch(key) for key, _ in result.fields) and " " in "".join(remarks)
    must_say_so = (
        result.purpose == "acts" and is_only_words and not (_is_label(remarks[0]) and not remarks[0].isdigit())
    )
    return must_say_so and not any(map(result.says_done, remarks))


class Result:
    def __init__(self, tool: str, text: str, arguments: str = "") -> None:
        self._name = words_in_key(tool)
        self.stems = tuple(word[:_STEM] for word in self._name if len(word) >= _STEM)
        given = [value for _, value in leaves(structure_in(arguments)) if isinstance(value, str)]
        for value in filter(self.is_setback, given):  # a ticket's subject may well say that something failed
            text = text.replace(value, "x")
        self._whole = unwrapped(text)
        if isinstance(self._whole, dict) and list(self._whole) == [tool] and " " in str(self._whole[tool]):  # Dify's
            self._whole = unwrapped(self._whole[tool])
        self.value = fields_in(self._whole)
        keys = self.value if isinstance(self.value, dict) else ()
        self.is_small = len(keys) < _SMALLEST_RECORD
        self._fields = [(key, value) for key, value in _fields_of(self.value) if not key or value not in (*given, "x")]
        self.fields = [(plain_key(key), value) for key, value in self._fields]

    @cached_property
    def purpose(self) -> Literal["looks up", "acts"] | None:
        name = self._name
        verb = next((word for word in name if known.LOOKS_UP.fullmatch(word) or known.ACTS.fullmatch(word)), "")
        if known.ACTS.fullmatch(verb) or {("check", "in"), ("check", "out")} & set(pairwise(name)):
            return "acts"
        if verb or ("policy" in name and re.fullmatch(rf"policy|return|{known.MAY_ACT.pattern}", name[0])):
            return "looks up"
        return "acts" if name and known.MAY_ACT.fullmatch(name[0]) else None

    def has_form_of_failure(self) -> bool:
        """Whatever the tool is for."""
        if isinstance(self._whole, str) and (line := _LABELLED_SENTENCE.fullmatch(self._whole)):
            label, words = line.groups()  # as in `Denied: outside the window` or `Refunded: no, it is too old`
            opens_with_no = known.OPENS_WITH_NO.match(words) and not known.NO_TROUBLE.match(self._whole)
            is_refusal = self.purpose != "looks up" and not self.says_done(label) and self.is_setback(words)
            if opens_with_no or is_refusal or known.FAILURE.search(label) or self.is_setback(label):
                return True
        match value := self.value:
            case [False, *_]:  # as in `return False, "expired"`
                return True
            case [dict() as only]:
                return error_in(only) is not None
            case {"detail": detail} if len(value) == 1:  # the body of FastAPI's errors, which may say anything
                return not (
                    self.says_done(text := str(detail)) and (len(text.split()) <= LONGEST_LABEL or "success" in text)
                )
            case (
                {"status": False} | {"result": False} | {"code": _, "details": _, "hint": _}
            ):  # the last is PostgREST's
                return True
            case {"type": str() as kind, "title": _, "detail": _} if ":" in kind or "/" in kind:  # RFC 9457
                return True
            case {"code": int() as code} if 400 <= code < 600:
                return True
        top = value.items() if isinstance(value, dict) else [("", value)]
        envelopes = (structure_in(inner) for key, inner in top if key in ("data", "body"))
        openings = (
            _sentences(text)[:1]
            for key, text in top
            if isinstance(text, str) and known.TOP_KEY.fullmatch(plain_key(key))
        )
        return (
            any(
                isinstance(inner, dict) and (inner.get("success") is False or inner.get("error")) for inner in envelopes
            )
            or any(known.ERROR_LIST.fullmatch(plain_key(key)) for key in _filled_keys(value))
            or any(
                known.FAILURE.search(self._without_own_verb(sentence)) for opening in openings for sentence in opening
            )
        )

    def is_nothing(self) -> bool:
        """Or a search that lists nothing."""
        values = [value for key, value in self.fields if key not in ("success", "ok", "status", "error")]
        lists = (*known.FOUND_KEYS, *(f"{word.removesuffix('s')}s" for word in self._name[-1:]))
        is_record = any(value and not known.OF_A_PAGE.fullmatch(key) for key, value in self.fields)
        lists += () if is_record else ("data", "items")  # an order may have no `items`
        is_empty = any(key in lists and value is None for key, value in self.fields) and self.purpose == "looks up"
        return (
            is_empty or (bool(values) and all(value in (None, 0, "0", "-1") for value in values))
        ) and not self.answers(True)

    def only_denies(self) -> bool:
        """Such as `{"confirmed": false}` or `{"booking_id": null}`, with no flag or status beside it that says yes."""
        if not isinstance(self.value, dict) or any(map(self.says_done, self.states)):
            return False
        flags = {key.removeprefix("is"): value for key, value in self.fields if isinstance(value, bool)}
        ids = [value for key, value in self.fields if key.endswith("id") and not isinstance(value, bool)]  # not `paid`
        has_receipt = any(known.RECEIPT_KEY.fullmatch(key) and is_id(str(value)) for key, value in self.fields)
        is_record = any(ids) or has_receipt or not self.is_small
        keys = self._keys_of_the_outcome() if is_record else filter(known.OF_THE_OUTCOME.fullmatch, flags)
        if outcomes := [flags[key] for key in keys if key in flags]:
            return not any(outcomes) and not flags.get("success")
        texts = (value for _, value in self.fields if isinstance(value, str))
        if is_record or any(flags.values()) or any(map(self.says_done, texts)):
            return False
        return bool(ids) or self.has_false_flag(known.MAY_DENY) or (not self.value and self.purpose == "acts")

    def _keys_of_the_outcome(self) -> list[str]:
        """Of a record. A new booking is not yet `paid` or `delivered`, but a payment or a message should be."""
        if not (self.is_small or self.purpose == "acts") or not known.MAKES_A_RECORD.isdisjoint(self._name):
            return []
        every = (plain_key(str(key)).removeprefix("is") for key in self.value)
        books = not known.BOOKS.isdisjoint(self._name[:1])  # and then `can_cancel` is one of the booking's terms
        keys = (key for key in every if not (books and key.startswith("can")) or any(s in key for s in self.stems))
        sends = known.PAYS_OR_SENDS.search(" ".join(self._name))
        return [
            key for key in keys if known.OF_THE_OUTCOME.fullmatch(key) and (sends or not known.LATER.fullmatch(key))
        ]

    def lists_no_success(self) -> bool:
        """A service that takes records in bulk lists how each went, or those that it changed."""
        items = self.value.get("data") if isinstance(self.value, dict) else None
        if items == []:
            is_bare = self.value.keys() <= {"data", "count", "error"}
            return self.purpose == "acts" and is_bare and not self.value.get("count")
        return isinstance(items, list) and any(isinstance(item, dict) and error_in(item) for item in items)

    def is_only_words(self) -> bool:
        return all(isinstance(value, str) and known.TOP_KEY.fullmatch(key) for key, value in self.fields)

    def names_an_obstacle(self) -> bool:
        """By a key such as `failure_reason`, `requires_approval` or `mismatches`, or by an HTTP status."""
        return any(
            (
                is_set(value)
                and not re.search(r"(?i)attempts$|^no_?of", key)
                and (known.ERROR_KEY.fullmatch(plain_key(key)) or self.is_setback(" ".join(words_in_key(key))))
            )
            or (isinstance(value, int) and value >= 400 and error_in({key: value}) is not None)
            or (isinstance(value, str) and known.FIELD_ERROR.match(value) is not None)
            for key, value in self._fields
        )

    @property
    def counts_failures(self) -> bool:
        return isinstance(self.value, dict) and type(self.value.get("failed")) is int and self.value["failed"] > 0

    @cached_property
    def states(self) -> list[str]:
        return self.sentences(known.STATE_KEY)

    @cached_property
    def flags_of_the_act(self) -> list[bool]:
        """Such as `refunded`, `rows_affected`, or a `refund_id` that is null."""
        flags = []
        for key, value in ((key.removeprefix("is"), value) for key, value in self.fields):
            is_about_it = key.startswith((*known.GOES_AHEAD, *self.stems)) and not key.endswith(("id", "fee", "count"))
            if value is None and key.removesuffix("id").removesuffix("create") in self._name:
                flags.append(False)
            elif is_about_it or known.CHANGED_ROWS.fullmatch(key) or (self.is_small and known.DONE_FLAG.fullmatch(key)):
                flags += [flag for flag in [as_flag(value)] if flag is not None]
        return flags

    def answers(self, wanted: bool) -> list[str]:
        """The keys, such as `verified` or `pin_ok`, that give this answer. A status such as `verified` is a yes."""
        flags = ((key, False if value is None else as_flag(value)) for key, value in self.fields if key != "ok")
        keys = [key for key, flag in flags if flag is wanted and known.ENDS_IN_ANSWER.search(key)]
        states = [plain_key(state) for state in self.states] if wanted else []
        return [key.removeprefix("is") for key in (*keys, *filter(known.ANSWER.fullmatch, states))]

    def has_false_flag(self, keys: re.Pattern[str]) -> bool:
        """But for one such as `error` or `approval_required`, whose being false is good news."""
        return any(
            str(value).lower() == "false"
            and keys.fullmatch(plain_key(key))
            and not (error_in({key: True}) or self.is_setback(" ".join(words_in_key(key))))
            for key, value in self._fields
        )

    def sentences(self, keys: re.Pattern[str]) -> list[str]:
        texts = (value for key, value in self.fields if isinstance(value, str) and keys.fullmatch(key))
        return [sentence for text in texts for sentence in _sentences(text)]

    def is_setback(self, words: str) -> bool:
        words = self._without_own_verb(words)
        return bool(known.NEGATION.search(words) or known.DEMAND.search(words) or shows_failure(words))

    def _without_own_verb(self, words: str) -> str:
        """`blocked` is no setback from `block_card`."""
        return re.sub(r"(?i)\w+ed\b", lambda word: "" if word[0].lower().startswith(self.stems) else word[0], words)

    def says_done(self, sentence: str) -> bool:
        clause = re.split(r", (?:no|nothing|you|please)\b| and will no", sentence)[0].replace("cancelled and ", "")
        return bool(self.has_own_verb(clause) or known.DONE.search(clause)) and not self.is_setback(clause)

    def has_own_verb(self, words: str) -> bool:
        return any(re.search(rf"(?i)\b{stem}\w*(?:ed|ing)\b", words) for stem in self.stems)


def _fields_of(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Like `leaves`, with None for what is empty. The records that a field lists have states of their own."""
    value = structure_in(value)
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _fields_of(inner, str(name))
    elif isinstance(value, list) and value:
        for item in value:
            is_own = not isinstance(item, dict) or key in ("", "result", "results")
            yield from _fields_of(item, key) if is_own else [(key, "listed")]
    else:
        yield key, None if isinstance(value, dict | list) else value


def _filled_keys(value: Any) -> Iterator[str]:
    for key, inner in value.items() if isinstance(value, dict) else ():
        if inner and isinstance(inner, list | dict):
            yield from (key, *_filled_keys(inner))


def _sentences(text: str) -> list[str]:
    """The first few, with `not_verified` and `NotVerified` as words, and `no errors` as a yes."""
    words = text if is_id(text) else re.sub(r"_|(?<=[a-z])(?=[A-Z][a-z])", " ", text[:400])
    return list(filter(None, re.split(r"[.!?;]\s+|\s*\n\s*", known.NO_TROUBLE.sub("ok", words))))[:4]


def is_id(text: str) -> bool:
    return known.ID.fullmatch(text) is not None and not is_no(text.replace("_", " "))


def _is_label(sentence: str) -> bool:
    """Such as `Ticket T-7` or `3 May, 10:20`, which names what the call made."""
    words = sentence.split()
    return 0 < len(words) <= LONGEST_LABEL * sum(map(is_id, words))


def is_no(words: str) -> bool:
    return bool(known.NEGATION.search(words) or known.DEMAND.search(words) or known.UNFINISHED.search(words))
