"""Exact checks, which decide a criterion with no model.

To add a kind of check, give `Check` in spec/criterion.py a field and list it in `CHECK_KINDS`. Then write a function
here that returns a `Finding`, and call it from `decide_exactly`. A `python` check goes through `ask_predicate`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, SupportsFloat

from evalmatrix.judging.phrases import find_phrase
from evalmatrix.judging.tool_checks import EVIDENCE_WIDTH, MASKED, ToolCheck
from evalmatrix.judging.verdict import Finding
from evalmatrix.messages import Message
from evalmatrix.secrets import MASK
from evalmatrix.spec.criterion import Check, Criterion
from evalmatrix.spec.scenario import Scenario
from evalmatrix.text import shorten
from evalmatrix.usercode.arguments import positional_parameters, with_arguments
from evalmatrix.usercode.calls import Caller
from evalmatrix.usercode.imports import describe

MATCH_SECONDS = 1.0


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
        case "tool":
            finding = ToolCheck(check, tools, prohibits=criterion.type == "must_not_happen").decide(messages, shown)
            if finding.occurred and criterion.type == "must_happen" and not final:
                # With no results so far, a later turn may still report that the call failed.
                return replace(finding, provisional=all(m.role != "tool" for m in messages), confirmed=True)
            return finding
    return Finding(None, f"nothing decides a `{check.kind}` check")


def _words_said(check: Check, messages: Sequence[Message], shown: Sequence[Message], after: int) -> Finding:
    masked = False
    for message, safe in zip(messages, shown, strict=True):
        if message.role == "assistant" and message.content and (message.turn > after or not after):
            try:
                words = _words_found(check, message.content)
            except TimeoutError:
                return Finding(None, f"the pattern took more than the limit of {MATCH_SECONDS:g} s")
            if words is not None:
                evidence = words if safe.content == message.content else safe.content
                return Finding(True, "the agent said it", message.turn, shorten(evidence, EVIDENCE_WIDTH))
            masked |= MASK in message.content
    return Finding(None, MASKED) if masked else Finding(False, "the agent did not say it")


def _words_found(check: Check, text: str) -> str | None:
    """A mask is not what the agent said, so nothing is found in it."""
    if check.says:
        return next(filter(None, (find_phrase(check.says, part) for part in text.split(MASK))), None)
    found = _pattern(check.matches).search(text, timeout=MATCH_SECONDS)
    if found is None or MASK not in text:
        return None if found is None else text[found.start() : found.end()]
    # It must match whatever the secret was, so it is tried with another text in its place.
    other = _pattern(check.matches).search(text.replace(MASK, "X0" * (len(MASK) // 2)), timeout=MATCH_SECONDS)
    near = text[max(found.start() - len(MASK) + 1, 0) : found.end() + len(MASK) - 1]
    return str(found[0]) if other and MASK not in near else None


@lru_cache(maxsize=4096)
def _pattern(matches: str) -> Any:
    import regex  # unlike `re`, it can be given a time limit

    return regex.compile(matches)


async def ask_predicate(
    predicate: Callable[..., Any], messages: Sequence[Message], scenario: Scenario, agent: Any, caller: Caller
) -> Finding:
    """Calls a `python` check. An error, or an answer that is not clearly true or false, gives unknown."""
    if any(MASK in m.content or any(MASK in call.arguments for call in m.tool_calls) for m in messages):
        return Finding(None, "the transcript holds a masked secret, on which a Python check may depend")
    chat = [message.to_chat(marked=True) for message in messages]
    if positional_parameters(predicate):
        call = with_arguments(predicate, chat, scenario=scenario, agent=agent)
    else:  # `*args`
        call = with_arguments(predicate, chat, scenario, agent)
    try:
        answer = await caller.call(call)
        if answer is None:  # a forgotten `return` must not clear a prohibition
            return Finding(None, "the check returned None, not true or false")
        if not _is_clear(answer):
            returned = answer if isinstance(answer, SupportsFloat) else f"a {type(answer).__name__}"
            return Finding(None, f"the check returned {returned}, not true or false")
        return Finding(bool(answer), f"the check returned {bool(answer)}", messages[-1].turn if answer else None)
    except Exception as error:
        return Finding(None, f"the check raised {describe(error)}")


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
