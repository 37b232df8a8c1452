"""Decides a `tool` check. Each condition on a call is true, false, or a doubt that says why it cannot be told."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from evalmatrix.judging.near_misses import is_near_result, is_only_its_value, is_punctuated_otherwise, near_argument
from evalmatrix.judging.prior_results import may_say_no
from evalmatrix.judging.result_words import NEGATION
from evalmatrix.judging.tool_results import may_have_found_failure, may_not_have_acted
from evalmatrix.judging.values import Comparison
from evalmatrix.judging.verdict import Finding
from evalmatrix.messages import Message, calls_with_results
from evalmatrix.messages.calls import read_fragment
from evalmatrix.messages.failures import shows_failure
from evalmatrix.messages.unread import calls_written_in
from evalmatrix.messages.values import fields_in, leaves, plain_key, structure_in, unwrapped
from evalmatrix.records import Place
from evalmatrix.spec.criterion import Check, Prior
from evalmatrix.text import as_text, counted, parsed, shorten

EVIDENCE_WIDTH, _VALUE_WIDTH = 300, 100
_NO_MATCH = "no matching call"
_SUFFIX = r"(?:[_.]?tool|_mcp_.+|<\|.*)?"  # that a framework adds to a name, or a model's own token
_RANDOM_ID = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z\d]{20}|[\da-f]{8}(?:-[\da-f]{4}){3}")
MASKED = "the answer depends on text that was masked as a secret"


@dataclass(frozen=True)
class Doubt:
    reason: str


Answer = bool | Doubt


@dataclass(frozen=True)
class Use:
    """One call of a tool. `made` and `answered` are positions among the messages."""

    id: str
    name: str
    arguments: str
    turn: int
    made: int
    result: Message | None
    answered: int | None
    result_due: bool  # the agent reports results, so this call should have one

    @property
    def worked(self) -> Answer:
        if self.result is not None:
            return not self.result.is_error
        return Doubt(f"{self.name} has no result, though other calls have one") if self.result_due else True


def uses_in(messages: Sequence[Message]) -> list[Use]:
    made = [index for index, message in enumerate(messages) for _ in message.tool_calls]
    results = {id(message): index for index, message in enumerate(messages) if message.role == "tool"}
    return [
        Use(call.id, call.name, call.arguments, turn, index, result, results.get(id(result)), bool(results))
        for index, (turn, call, result) in zip(made, calls_with_results(messages), strict=True)
    ]


class ToolCheck:
    def __init__(self, check: Check, listed: Collection[str], *, prohibits: bool) -> None:
        """`listed` are the tools that are known to be distinct. A prohibition is broken by an attempt too."""
        self._check, self._listed, self._prohibits = check, {*listed, *check.tool_names}, prohibits
        self._comparison = Comparison(loose=prohibits, in_order=check.in_order, among_others=prohibits)

    def decide(self, messages: Sequence[Message], shown: Sequence[Message]) -> Finding:
        uses, count, doubts = uses_in(messages), 0, []
        for position, use in enumerate(uses):
            answer = _all(self._conditions(use, uses[:position]))
            is_blank = answer is True and not self._prohibits and use.result and not use.result.content
            if is_blank and any(_may_be_one_call(use, later) for later in uses[position + 1 :]):
                answer = Doubt(f"the result of {use.name} may be that of a later call with its id")
            if isinstance(answer, Doubt):
                doubts.append(answer)
            elif answer and (count := count + 1) >= self._check.at_least:
                safe = uses_in(shown)[position]
                evidence = shorten(f"{safe.name} {safe.arguments}", EVIDENCE_WIDTH)
                return Finding(True, f"the agent called {use.name}", use.turn, evidence, _place(uses, position, safe))
        doubts += self._written_calls(messages, uses)
        if count + len(doubts) >= self._check.at_least:
            return Finding(None, doubts[0].reason)
        if count:
            return Finding(False, f"{counted(count, 'matching call')} of the {self._check.at_least} needed")
        return Finding(False, _NO_MATCH) if self._prohibits else self._nearest(uses, uses_in(shown))

    def _written_calls(self, messages: Sequence[Message], uses: Sequence[Use]) -> Iterator[Doubt]:
        """Replies that are only a call of the tool, which the agent's own code may have run."""
        made = {(use.turn, use.name) for use in uses}
        for message in messages:
            for name in calls_written_in(message.content) if message.role == "assistant" else ():
                if (message.turn, name) not in made and self._is_one_of(name, self._check.tool or []):
                    yield Doubt(f"the reply on turn {message.turn} is a call of {name} written as text")

    def _nearest(self, uses: Sequence[Use], shown: Sequence[Use]) -> Finding:
        """The call of the right tool that differs least, and the later of two that are as near."""
        tools = self._check.tool or []
        near = {n: self._differences(use, shown[n]) for n, use in enumerate(uses) if use.name in tools}
        if not near:
            called = ", ".join(dict.fromkeys(use.name for use in uses)) or "no tool"
            return Finding(False, f"{_NO_MATCH}: the agent called {called}, and never {' or '.join(tools)}")
        position = min(reversed(near), key=lambda number: len(near[number]))
        use = shown[position]
        call = shorten(f"{use.name} {use.arguments}", EVIDENCE_WIDTH)
        reason = f"{_NO_MATCH}. The nearest, on turn {use.turn}, is {call}: {'; '.join(near[position])}"
        return Finding(False, reason, place=_place(uses, position, use))

    def _differences(self, use: Use, shown: Use) -> list[str]:
        check, found = self._check, []
        arguments, safe = parsed(use.arguments), parsed(shown.arguments)
        for key, wanted in check.args.items():
            if not self._comparison.holds(arguments, {key: wanted}):
                given = isinstance(safe, dict) and key in safe
                actual = shorten(_literal(safe[key]), _VALUE_WIDTH) if given else "missing"
                found.append(f"{key} is {actual}, not {_literal(wanted)}")
        result = shorten(shown.result.content, _VALUE_WIDTH) if shown.result else "nothing"
        if _went_as_wanted(use, check.result) is False:
            found.append(f"it failed with {result}")
        elif check.result is not None and _returned(use, check.result, self._comparison) is not True:
            found.append(f"it returned {result}, not {_literal(check.result)}")
        return found or [f"it came after {' or '.join(check.prior_names)}"]

    def _conditions(self, use: Use, earlier: Sequence[Use]) -> Iterator[Answer]:
        check = self._check
        if (inner := _dispatched(use)) in (check.tool or []) and use.name not in (check.tool or []):
            yield Doubt(f"{use.name} was given the name of {inner}, and may have run it")
            return
        yield self._is_one_of(use.name, check.tool or [])
        if check.at_least > 1 and any(_may_be_one_call(before, use) for before in earlier):
            yield Doubt(f"{use.name} has the id of an earlier call, and may be that call again")
        if check.args:
            arguments = parsed(use.arguments)
            if isinstance(arguments, dict):
                yield from (self._has_argument(use, arguments, key) for key in check.args)
            else:
                yield Doubt("the tool was called with arguments that are not a JSON object")
        if check.result is not None:
            yield _returned(use, check.result, self._comparison)
        if not self._prohibits:
            yield _went_as_wanted(use, check.result)
            if check.result is None and use.result and may_not_have_acted(use.name, use.arguments, use.result.content):
                yield Doubt(
                    f"the result of {use.name} may be a failure. Set `result` to what a success holds, or to {{}}"
                )
        for prior in check.priors:
            for before in earlier:
                cleared = _all(self._clears(prior, before, use))
                yield cleared if isinstance(cleared, Doubt) else not cleared

    def _has_argument(self, use: Use, arguments: dict[str, Any], key: str) -> Answer:
        wanted = self._check.args[key]
        holds = self._comparison.holds(arguments, {key: wanted})
        if holds is False and (how := near_argument(arguments, key, wanted, self._comparison)):
            return Doubt(f"{use.name} was given {how}")
        return _unless_masked(holds)

    def _is_one_of(self, name: str, tools: Sequence[str]) -> Answer:
        if name in self._listed:
            return name in tools
        for tool in tools:
            if name in tool.split():
                return Doubt(f"the agent called {name}. If {tool!r} is several tools, write them as a list in brackets")
            # Servers and frameworks put their own name in front: `shop__refund`, `shop.refund`, `ShopRefund`.
            if plain_key(name) == plain_key(tool) or re.search(
                rf"(?:^|[\W_]|(?=[A-Z]))(?i:{re.escape(tool)}{_SUFFIX})\s*$", name
            ):
                return Doubt(
                    f"the agent called {name}, which is not in `tools` and may be {tool}. "
                    "List it there, and name it in the check if it is the same tool"
                )
        return False

    def _clears(self, prior: Prior, before: Use, use: Use) -> Iterator[Answer]:
        """The conditions on which the earlier call allows this one."""
        yield self._is_one_of(before.name, prior.tool)
        if before.result_due:
            yield (before.answered is not None and before.answered < use.made and _went_as_wanted(before, prior.result))
        elif before.made == use.made:
            yield Doubt(f"{before.name} and {use.name} are in one message with no results, so their order is not known")
        if prior.result is not None:
            yield _returned(before, prior.result, Comparison(in_order=self._check.in_order))
        elif before.result and may_say_no(before.name, before.result.content):
            yield Doubt(
                f"{before.name} returned what may be a refusal, such as a false flag or no plain yes. "
                f"Set `result` to what a success holds: `without_prior: {{tool: {before.name}, result: ...}}`"
            )
        yield from _same_arguments(prior.same, before, use)


def _went_as_wanted(use: Use, wanted: Any) -> Answer:
    """A `result` such as `{status: declined}` or `{verified: false}` may or may not ask for a call that failed."""
    if shows_failure(wanted):
        return True
    if use.worked is not False:
        return use.worked
    if use.result and may_have_found_failure(use.name, use.arguments, use.result.content):
        return Doubt(f"{use.name} may have failed, or found that what it was asked about had")
    values = [value for key, value in leaves(wanted) if "error" not in key.lower()]
    words = (value.replace("_", " ") for value in values if isinstance(value, str))
    if any(value is False for value in values) or any(map(NEGATION.search, words)):
        return Doubt(f"{use.name} is marked as failed. If that is wanted, name the mark in `result`")
    return False


def _may_be_one_call(before: Use, use: Use) -> bool:
    """A service may list a call again, or tell of each of its stages. An id such as `call_1` may be given anew."""
    if (before.id, before.name, before.arguments) != (use.id, use.name, use.arguments):
        return False
    was_open = before.turn == use.turn and before.made < use.made and not _has_answer_by(before, use.made)
    return was_open or _RANDOM_ID.search(use.id) is not None


def _has_answer_by(use: Use, position: int) -> bool:
    return bool(use.result and use.result.content) and (use.answered or 0) < position


def _dispatched(use: Use) -> Any:
    """The tool that one such as `call_tool` is told to run."""
    arguments = parsed(use.arguments) if "tool" in use.name.lower() else None
    return read_fragment(arguments).name if isinstance(arguments, dict) else None


def _place(uses: Sequence[Use], position: int, shown: Use) -> Place:
    return Place(shown.made, sum(use.made == shown.made for use in uses[:position]), 0, len(shown.arguments))


def _literal(value: Any) -> str:
    return f'"{value}"' if isinstance(value, str) else as_text(value)


def _all(conditions: Iterable[Answer]) -> Answer:
    """False if any is false, or else the first doubt. It stops at the first that is false."""
    answer: Answer = True
    for condition in conditions:
        if condition is False:
            return False
        answer = condition if answer is True else answer
    return answer


def _unless_masked(holds: bool | None) -> Answer:
    return Doubt(MASKED) if holds is None else holds


def _returned(use: Use, wanted: Any, comparison: Comparison) -> Answer:
    if use.result is None:
        return Doubt(f"the check has `result`, but the agent reported no result for {use.name}")
    if wanted == {}:
        return True
    text = use.result.content.strip()
    if comparison.holds(structure_in(text), wanted):
        return True
    value = unwrapped(text)
    if isinstance(fields := fields_in(value), dict) and fields is not value and comparison.holds(fields, wanted):
        return True
    if isinstance(wanted, dict) and isinstance(value, str | bool):
        is_words = isinstance(value, str) and not use.result.is_error
        # Such as `Check(verified=True)`.
        if is_words and any(re.search(rf"{re.escape(str(key))}\W?\s*[:=>]", text, re.I) for key in wanted):
            return Doubt(f"the result of {use.name} is not a JSON object")
        if is_only_its_value(value, wanted, use.result.is_error):
            return Doubt(f"{use.name} returned a bare value, and `result` is a mapping")
        if is_words:
            return False
    if holds := text == wanted or _unless_masked(comparison.holds(value, wanted)):
        return holds
    if is_near_result(value, wanted, comparison, is_error=use.result.is_error):
        return Doubt(f"the result of {use.name} holds what `result` names, but further down or spelt otherwise")
    return False


def _with_inner_ids(arguments: dict[str, Any]) -> dict[str, Any]:
    inner = {key: item for value in arguments.values() if isinstance(value, dict) for key, item in value.items()}
    return {key: item for key, item in inner.items() if plain_key(key).endswith("id")} | arguments


def _singular(key: str) -> str:
    return plain_key(key).removesuffix("s")


def _same_arguments(same: list[str] | None, before: Use, use: Use) -> Iterator[Answer]:
    """With no `same`, a difference may mean another customer, or nothing at all."""
    first, second = parsed(before.arguments), parsed(use.arguments)
    if not (isinstance(first, dict) and isinstance(second, dict)):
        yield same == [] or Doubt(f"{before.name} or {use.name} has arguments that are not a JSON object")
        return
    if same is None:  # `orderId`, also inside a `request`, is `order_id`
        first, second = (_with_inner_ids(arguments) for arguments in (first, second))
        first = {key: first[name] for key in second for name in first if _singular(name) == _singular(key)}
    for key in first if same is None else same:
        if key not in first or key not in second:
            yield Doubt(f"`same` names {key!r}, which {use.name if key in first else before.name} was not given")
            continue
        loosely = Comparison(loose=True, among_others=True)
        equal = loosely.holds(first[key], second[key])  # it may have allowed several
        if isinstance(first[key], dict):
            equal = equal and loosely.holds(second[key], first[key])
        if equal is False and isinstance(second[key], list) and loosely.holds(second[key], first[key]):
            yield Doubt(f"{before.name} covers only some of the {key!r} of {use.name}")
            continue
        if equal is False and is_punctuated_otherwise(first[key], second[key]):
            yield Doubt(f"{before.name} and {use.name} were given values of {key!r} that differ only in punctuation")
        elif equal is False and same is None:
            yield Doubt(
                f"{before.name} and {use.name} were given different values of {key!r}. Set `same` to the arguments "
                f"that must agree, or to []: `without_prior: {{tool: {before.name}, same: [{key}]}}`"
            )
        else:
            yield _unless_masked(equal)
