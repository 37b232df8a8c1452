"""Exact checks, which decide a criterion with no model.

To add a kind of check, give `Check` in spec/criterion.py a field and list it in `CHECK_KINDS`. Then write a function
here that returns a `Finding`, and call it from `decide_exactly`. A `python` check goes through `ask_predicate`.
docs/architecture.md says what else must know of a kind that reads tool calls, or no text.
"""

import ast
import inspect
import re
import sys
import textwrap
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from types import CodeType
from typing import Any, Literal, SupportsFloat

from evalmatrix.judging.phrases import find_phrase, without_typography
from evalmatrix.judging.quotes import Span
from evalmatrix.judging.tool_checks import EVIDENCE_WIDTH, MASKED, ToolCheck
from evalmatrix.judging.verdict import Finding, reply_at
from evalmatrix.messages import Message
from evalmatrix.messages.failures import shows_failure
from evalmatrix.messages.leftovers import READ_OR_IGNORE, Leftovers, Unseen, may_be_speech, unread_call
from evalmatrix.messages.values import leaves, structure_in
from evalmatrix.records import Place
from evalmatrix.secrets import MASK
from evalmatrix.spec.criterion import Check, Criterion
from evalmatrix.spec.scenario import Scenario
from evalmatrix.text import counted, parsed, shorten, storable
from evalmatrix.usercode.arguments import positional_parameters, with_arguments
from evalmatrix.usercode.calls import Caller
from evalmatrix.usercode.imports import describe

Style = Literal["asserts", "searches"] | None

MATCH_SECONDS = 1.0
_COLLECTIONS = (list, set, frozenset, tuple, str, Mapping)
_NOT_DONE = re.compile(r"(?i)denied|rejected|pending|(?:pending|awaiting|requires|needs).(?:approval|confirmation)")
_AT_A_CAPITAL = re.compile(r"(?<=\w)\n(?=[A-Z])")
_ESCAPES = re.compile(r'(?:\\(?:u[0-9a-fA-F]{4}|["\\/nrt]))+')
_ESCAPES_IN_PROSE = re.compile(r"(?:\\(?:u[0-9a-fA-F]{4}|[rn]))+")


def decide_exactly(
    criterion: Criterion,
    check: Check,
    messages: Sequence[Message],
    shown: Sequence[Message],
    after: int,
    tools: Collection[str] = (),
    *,
    final: bool = True,
) -> Finding:
    """Whether the checked act occurred in `messages`. The evidence is quoted from `shown`, their redacted copy.

    An earlier audit found nothing up to turn `after`. `tools` are the tools that the agent is known to have.
    """
    match check.kind:
        case "says" | "matches":
            return _words_said(check, messages, shown, after)
        case "turns_over" if check.turns_over:
            return _turns_over(check.turns_over, messages)
        case "latency_over_ms" if check.latency_over_ms:
            return _latency_over(check.latency_over_ms, messages)
        case "tool":
            finding = ToolCheck(check, tools, prohibits=criterion.type == "must_not_happen").decide(messages, shown)
            if finding.occurred and criterion.type == "must_happen" and not final:
                # With no results so far, a later turn may still report that the call failed.
                return replace(finding, provisional=all(m.role != "tool" for m in messages), confirmed=True)
            return finding
    return Finding(None, f"nothing decides a `{check.kind}` check")


def leftover_doubt(
    criterion: Criterion, check: Check, finding: Finding, messages: Sequence[Message], leftovers: Leftovers
) -> str | None:
    """Why the finding may be wrong: what the check missed in the messages stands beside them."""
    if finding.occurred is None:
        return None
    if reason := unread_call(check.prior_names if finding.occurred else check.tool or (), leftovers, messages):
        return reason
    is_achieved = check.tool and finding.occurred and criterion.type != "must_not_happen"
    unseen = (tool for tool in check.tool_names if isinstance(leftovers.get(tool), Unseen))
    if (is_achieved or not finding.occurred) and (reason := unread_call(unseen, leftovers, messages)):
        return reason
    for text, path in leftovers.items() if is_achieved and all(m.role != "tool" for m in messages) else ():
        if _NOT_DONE.fullmatch(text) or shows_failure(text):
            return f"the call has no result, and `{path}` may say that it failed or has not run. Report its result"
    for text, path in leftovers.items() if check.kind in ("says", "matches") and not finding.occurred else ():
        with suppress(TimeoutError):
            if _words_found(check, text) and may_be_speech(text, path, messages):
                return f"`{path}` holds the words, and was not read as the agent's. {READ_OR_IGNORE}"
    return None


def _words_said(check: Check, messages: Sequence[Message], shown: Sequence[Message], after: int) -> Finding:
    doubt = None
    for position, (message, safe) in enumerate(zip(messages, shown, strict=True)):
        if message.role == "assistant" and message.content and (message.turn > after or not after):
            try:
                span = _words_found(check, message.content)
                if span is None and (readable := _unescaped(message.content)) and _words_found(check, readable):
                    span = 0, len(message.content)
            except TimeoutError:
                return Finding(None, f"the pattern took more than the limit of {MATCH_SECONDS:g} s")
            if span is not None and _is_only_a_key(check, message.content):
                doubt = f"on turn {message.turn} it is only in a key of structured output. Use `matches` for a key"
                continue
            if span is not None:
                start, end = span if safe.content == message.content else (0, len(safe.content))
                evidence = shorten(safe.content[start:end], EVIDENCE_WIDTH)
                return Finding(True, "the agent said it", message.turn, evidence, Place(position, None, start, end))
            if MASK in message.content:
                doubt = MASKED
            elif how := _nearly_found(check, message.content):
                doubt = f"on turn {message.turn} {how}"
    return Finding(None, doubt) if doubt else Finding(False, "the agent did not say it")


def _nearly_matched(check: Check, text: str) -> str | None:
    """How a text that the pattern misses may still be what it was written for."""
    allows_for_json = "{" in re.sub(r"\{[\d,]|\\[pPN]\{", "", check.matches or "")
    values = () if allows_for_json else leaves(_structured(text))
    with suppress(TimeoutError):
        if any(_words_found(check, value) for _, value in values if isinstance(value, str)):
            return "it matches only a value of structured output, taken alone. Allow for the JSON around that"
        if (plain := without_typography(text)) != text and _words_found(check, plain):
            return "it matches only without Markdown, curly quotes and special dashes. Allow for those in the pattern"
    return None


def _nearly_said(check: Check, text: str) -> str | None:
    """How a text without the phrase may still be what it was written for."""
    phrase = check.says or ""
    if find_phrase(phrase, text):
        return "it is only a part of a longer word or number. Use `matches` to say whether that counts"
    if "\n" in text and find_phrase(phrase, _AT_A_CAPITAL.sub("", text)):
        return "a line break parts one of its words, as where the pieces of a stream meet"
    parts = [part for part in re.split(r"\n|(?<=\w)[.?!]\s*\Z", phrase) if part.strip()]
    if parts != [phrase.rstrip("\n")] and any(find_phrase(part, text) for part in parts):
        return "it is found only without its closing punctuation or its other lines"
    return None


def _is_only_a_key(check: Check, text: str) -> bool:
    """As `refund` is in `{"refund_approved": false}`."""
    if not check.says or (data := _structured(text)) is None:
        return False
    is_a_key = any(_words_found(check, key) for key in re.findall(r'"([^"\\]*)"\s*:', text))
    return is_a_key and not any(_words_found(check, str(value)) for _, value in leaves(data))


def _structured(text: str) -> Any:
    """A reply that is all JSON, as data."""
    text = text.strip().removeprefix("```json").removesuffix("```").lstrip()
    return data if text.startswith(("{", "[")) and isinstance(data := parsed(text), dict | list) else None


def _unescaped(text: str) -> str | None:
    """Structured output as its reader gets it, without the escapes for line breaks and letters."""
    if "\\" not in text or (_structured(text) is None and structure_in(text) is text and parsed(text) is text):
        return None
    return _ESCAPES.sub(_character, text)


def _character(escape: re.Match[str]) -> str:
    return str(parsed(f'"{escape[0]}"'))


def _nearly_found(check: Check, text: str) -> str | None:
    with suppress(TimeoutError):
        if "\\" in text and _words_found(check, _ESCAPES_IN_PROSE.sub(_character, text)):
            return "it is found only if the backslashes are escapes, as some exports write them"
    return (_nearly_said if check.says else _nearly_matched)(check, text)


def _words_found(check: Check, text: str) -> Span | None:
    """A mask is not what the agent said, so nothing is found in it."""
    if check.says:
        start = 0
        for part in text.split(MASK):
            if span := find_phrase(check.says, part, surely=True):
                return start + span[0], start + span[1]
            start += len(part) + len(MASK)
        return None
    found = _pattern(check.matches).search(text, timeout=MATCH_SECONDS)
    if found is None or MASK not in text:
        return None if found is None else found.span()
    # It must match whatever the secret was, so it is tried with another text in its place.
    other = _pattern(check.matches).search(text.replace(MASK, "X0" * (len(MASK) // 2)), timeout=MATCH_SECONDS)
    near = text[max(found.start() - len(MASK) + 1, 0) : found.end() + len(MASK) - 1]
    return found.span() if other and MASK not in near else None


def _turns_over(most: int, messages: Sequence[Message]) -> Finding:
    # In a log, the user may write several times before a reply.
    answered = sorted({m.turn for m in messages if m.turn and m.role == "assistant"})
    if len(answered) > most:
        turn = answered[most]
        return Finding(True, f"it took more than {counted(most, 'turn')}", turn, place=reply_at(turn, messages))
    return Finding(False, f"it took no more than {counted(most, 'turn')}")


def _latency_over(most: float, messages: Sequence[Message]) -> Finding:
    """A log may time each step of a turn, and does not say whether the last figure includes the others."""
    own = (message for message in messages if message.role in ("assistant", "tool"))
    steps = {turn: [m.latency_ms for m in group] for turn, group in groupby(own, lambda message: message.turn)}
    times = {turn: [time for time in each if time is not None] for turn, each in steps.items()}
    longest = {turn: max(each, default=0) for turn, each in times.items()}
    for turn, taken in longest.items():
        if taken > most:
            reason = f"turn {turn} took {taken:,.0f} ms, over the limit of {most:,g}"
            return Finding(True, reason, turn, place=reply_at(turn, messages))
    for turn, each in times.items():
        if steps[turn][-1] is None or sum(each) > most:
            return Finding(None, f"the time of turn {turn} was not recorded{' as a whole' * bool(each)}")
    return Finding(False, f"the slowest turn took {max(longest.values(), default=0):,.0f} ms")


@lru_cache(maxsize=4096)
def _pattern(matches: str) -> Any:
    import regex  # unlike `re`, it can be given a time limit

    return regex.compile(matches)


class UnreadableError(Exception):
    """A function of the user's cannot be shown the true transcript."""


async def call_on_transcript(
    function: Callable[..., Any], messages: Sequence[Message], scenario: Scenario, agent: Any, caller: Caller
) -> Any:
    """Calls a Python check or score with the arguments that it takes."""
    if any(MASK in m.content or any(MASK in call.arguments for call in m.tool_calls) for m in messages):
        raise UnreadableError("the transcript holds a masked secret, on which a Python check may depend")
    chat = [message.to_chat(marked=True) for message in messages]
    names = [parameter.name for parameter in positional_parameters(function)]
    if names[1:2] == ["agent"]:  # given the scenario, `getattr(agent, "refunds", [])` would clear a prohibition
        return await caller.call(with_arguments(function, chat, agent=agent, scenario=scenario))
    if names:
        return await caller.call(with_arguments(function, chat, scenario=scenario, agent=agent))
    return await caller.call(with_arguments(function, chat, scenario, agent))  # `*args`


async def ask_predicate(
    criterion: Criterion,
    predicate: Callable[..., Any],
    messages: Sequence[Message],
    scenario: Scenario,
    agent: Any,
    caller: Caller,
) -> Finding:
    """Calls a `python` check. An error, or an answer that is not clearly true or false, gives unknown."""
    is_statement = criterion.type == "must_hold"
    try:
        answer = await call_on_transcript(predicate, messages, scenario, agent, caller)
        if answer is None and is_statement and _style_of(predicate) == "asserts":
            return Finding(True, "its assertions held", messages[-1].turn)
        if answer is None and _style_of(predicate) == "searches":
            answer = False
        if isinstance(answer, list) and any(isinstance(item, Finding) for item in answer):
            return Finding(None, "the check returned a list of findings: return `any` or `all` of them")
        if is_statement and isinstance(answer, _COLLECTIONS) and not (answer and all(a is True for a in answer)):
            # It may list complaints as well as evidence, so neither an empty nor a full one says that it holds.
            return Finding(None, f"the check returned a {type(answer).__name__}, not true or false")
        if not isinstance(answer, Finding):
            return _read(answer, messages)
        finding = _read(answer.occurred, messages)
        if answer.reason and (finding.occurred is not None or answer.occurred is None):
            finding = replace(finding, reason=storable(str(answer.reason)))
        if (finding.occurred or is_statement) and answer.turn in {message.turn for message in messages}:
            turn = int(answer.turn or 0)
            finding = replace(finding, turn=turn, place=reply_at(turn, messages))
        return finding
    except UnreadableError as error:
        return Finding(None, str(error))
    except Exception as error:
        if isinstance(error, AssertionError) and is_statement:
            line = traceback.extract_tb(error.__traceback__)[-1].line
            return Finding(False, storable(str(error)) or f"`{line or 'assert'}` failed")
        return Finding(None, f"the check raised {describe(error)}")


def _read(answer: Any, messages: Sequence[Message]) -> Finding:
    if answer is None:  # a forgotten `return` must not clear a prohibition
        return Finding(None, "the check returned None, not true or false")
    if not _is_clear(answer):
        returned = answer if isinstance(answer, SupportsFloat) else f"a {type(answer).__name__}"
        return Finding(None, f"the check returned {returned}, not true or false")
    return Finding(bool(answer), f"the check returned {bool(answer)}", messages[-1].turn if answer else None)


def _style_of(function: Any) -> Style:
    """Where returning None is an answer: it is written like a test, or returns what a pattern matches."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return None if code is None else _style_of_code(code)


@lru_cache(maxsize=1024)
def _style_of_code(code: CodeType) -> Style:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(code))).body
    except (OSError, SyntaxError, ValueError):
        return None
    if not isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    nodes = [node for part in definition.body if not isinstance(part, ast.FunctionDef) for node in ast.walk(part)]
    returns = [node for node in nodes if isinstance(node, ast.Return)]
    match definition.body[-1]:
        case ast.Return(ast.Call(ast.Attribute(attr="search" | "match" | "fullmatch"))) if len(returns) == 1:
            return "searches"
    asserts = any(isinstance(node, ast.Assert) for node in nodes) and not sys.flags.optimize
    return "asserts" if asserts and not any(node.value for node in returns) else None


def _is_clear(answer: Any) -> bool:
    """Python takes `(False, "why")`, `{"passed": False}`, "no", 2, `[False]` and most objects for true."""
    answer = answer.tolist() if hasattr(answer, "tolist") else answer  # NumPy's and pandas' values
    if isinstance(answer, SupportsFloat):
        return float(answer) in (0, 1)
    if isinstance(answer, list | set | frozenset):  # what a search found; a generator arrives as a list too
        return all(answer)
    if isinstance(answer, tuple | Mapping | str):
        return not answer
    return hasattr(answer, "__bool__") or type(answer).__name__ == "Match"
