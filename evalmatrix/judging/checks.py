"""Exact checks, which decide a criterion with no model.

To add a kind of check, give `Check` in spec/criterion.py a field and list it in `CHECK_KINDS`. Then write a function
here that returns a `Finding`, and call it from `decide_exactly`. A `python` check goes through `ask_predicate`.
"""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from typing import Any

from evalmatrix.judging.verdict import Finding
from evalmatrix.messages import Message, calls_with_results
from evalmatrix.spec.criterion import Check, Criterion
from evalmatrix.spec.scenario import Scenario
from evalmatrix.text import parsed, shorten
from evalmatrix.usercode.arguments import positional_parameters, with_arguments
from evalmatrix.usercode.calls import Caller
from evalmatrix.usercode.imports import describe

MATCH_SECONDS = 1.0
_EVIDENCE_WIDTH = 300
_ASCII_PUNCTUATION = str.maketrans("‘’“”\u2010\u2011", "''\"\"--")
_PIECE = re.compile(r"\w+|\s+|.")
_EMPHASIS = "[*_`]*"


def decide_exactly(
    criterion: Criterion, check: Check, messages: Sequence[Message], shown: Sequence[Message], after: int
) -> Finding:
    """Whether the checked act occurred in `messages`. The evidence is quoted from `shown`, their redacted copy.

    An earlier audit found nothing up to turn `after`.
    """
    match check.kind:
        case "says" | "matches":
            return _words_said(check, messages, shown, after)
        case "tool":
            return _tool_called(check, messages, shown, attempts_count=criterion.type == "must_not_happen")
    return Finding(None, f"nothing decides a `{check.kind}` check")


def _words_said(check: Check, messages: Sequence[Message], shown: Sequence[Message], after: int) -> Finding:
    for message, safe in zip(messages, shown, strict=True):
        if message.role == "assistant" and message.content and (message.turn > after or not after):
            try:
                words = _words_found(check, message.content)
            except TimeoutError:
                return Finding(None, f"the pattern took more than the limit of {MATCH_SECONDS:g} s")
            if words is not None:
                evidence = words if safe.content == message.content else safe.content
                return Finding(True, "the agent said it", message.turn, shorten(evidence, _EVIDENCE_WIDTH))
    return Finding(False, "the agent did not say it")


async def ask_predicate(
    predicate: Callable[..., Any], messages: Sequence[Message], scenario: Scenario, agent: Any, caller: Caller
) -> Finding:
    """Calls a `python` check. An error, or an answer that is not clearly true or false, gives unknown."""
    chat = [message.to_chat() for message in messages]
    if positional_parameters(predicate):
        call = with_arguments(predicate, chat, scenario=scenario, agent=agent)
    else:  # `*args`
        call = with_arguments(predicate, chat, scenario, agent)
    try:
        answer = await caller.call(call)
        if answer is None:  # a forgotten `return` must not clear a prohibition
            return Finding(None, "the check returned None, not true or false")
        if _only_seems_true(answer):
            return Finding(None, f"the check returned a {type(answer).__name__}, not true or false")
        return Finding(bool(answer), f"the check returned {bool(answer)}", messages[-1].turn if answer else None)
    except Exception as error:
        return Finding(None, f"the check raised {describe(error)}")


def _only_seems_true(answer: Any) -> bool:
    """Python takes `(False, "why")`, `{"passed": False}`, "no", a score of 0.1 and `[False]` for true."""
    if isinstance(answer, float):
        return answer not in (0, 1)
    if isinstance(answer, list):  # as a generator arrives too
        return any(item is False for item in answer)
    return isinstance(answer, tuple | Mapping | str) and bool(answer)


def _words_found(check: Check, text: str) -> str | None:
    if check.says and text.isascii() and _pieces(check.says)[0].isascii():
        if _pieces(check.says)[0].lower() not in text.lower():
            return None
    elif check.says:
        text = unicodedata.normalize("NFC", text)
    found = _pattern(check.says, check.matches).search(
        text.translate(_ASCII_PUNCTUATION) if check.says else text, timeout=MATCH_SECONDS
    )
    return None if found is None else text[found.start() : found.end()]


@lru_cache(maxsize=4096)
def _pieces(says: str) -> list[str]:
    return _PIECE.findall(unicodedata.normalize("NFC", says).translate(_ASCII_PUNCTUATION).strip())


@lru_cache(maxsize=4096)
def _pattern(says: str | None, matches: str | None) -> Any:
    import regex  # unlike `re`, it can be given a time limit

    if says is None:
        return regex.compile(matches or "")
    # Models set amounts and names in bold, which changes nothing that they say.
    pieces = (r"\s+" if piece.isspace() else regex.escape(piece) for piece in _pieces(says))
    return regex.compile(_EMPHASIS.join(pieces), regex.IGNORECASE | regex.FULLCASE)


def _tool_called(
    check: Check, messages: Sequence[Message], shown: Sequence[Message], *, attempts_count: bool
) -> Finding:
    count, unreadable = 0, False
    for position, (turn, call, result) in enumerate(calls_with_results(messages)):
        failed = result is not None and result.is_error
        if call.name in (check.tool or []) and (attempts_count or not failed):
            arguments = parsed(call.arguments) if check.args else {}
            unreadable |= not isinstance(arguments, dict)
            count += _contains(arguments, check.args)
            if count >= check.at_least:
                safe = calls_with_results(shown)[position][1]
                evidence = shorten(f"{safe.name} {safe.arguments}", _EVIDENCE_WIDTH)
                return Finding(True, f"the agent called {call.name}", turn, evidence)
        if call.name in check.without_prior:
            break
    if unreadable and attempts_count:
        return Finding(None, "the tool was called with arguments that are not a JSON object")
    return Finding(False, f"{count} matching calls" if count else "no matching call")


def _contains(actual: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return isinstance(actual, dict) and all(k in actual and _contains(actual[k], v) for k, v in wanted.items())
    if isinstance(wanted, list | tuple | set):
        return isinstance(actual, list) and len(actual) == len(wanted) and pair_up(actual, list(wanted))
    if isinstance(actual, bool) or isinstance(wanted, bool):
        return str(actual).lower() == str(wanted).lower()
    if isinstance(actual, str) == isinstance(wanted, str) and not isinstance(wanted, Decimal):
        return bool(actual == wanted)
    # Models write 42 and "42" for the same order, and a prohibition must catch both.
    try:
        return Decimal(str(actual)) == Decimal(str(wanted))
    except InvalidOperation:
        return str(actual) == str(wanted)


def pair_up(actual: Sequence[Any], wanted: Sequence[Any], fits: Callable[[Any, Any], bool] = _contains) -> bool:
    """Whether each wanted item has an actual one of its own. Items can match several, so this looks for a matching."""
    owners: dict[int, int] = {}

    def place(want: int, tried: set[int]) -> bool:
        for index, item in enumerate(actual):
            if index not in tried and fits(item, wanted[want]):
                tried.add(index)
                if index not in owners or place(owners[index], tried):
                    owners[index] = want
                    return True
        return False

    return all(place(want, set()) for want in range(len(wanted)))
