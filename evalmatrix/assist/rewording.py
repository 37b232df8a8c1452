"""Rewordings of a scenario's brief: the goal and context that the simulated user is given."""

import json
import re
from collections.abc import Callable
from difflib import SequenceMatcher
from typing import Any

from evalmatrix.assist.asking import TEXT, Asker, Form, text_in
from evalmatrix.assist.similarity import check_kept, facts_of, names_of, overlap, share_kept
from evalmatrix.records import Brief

_FORM = Form("variation", "reword.txt", "rewordings", {"goal": TEXT, "context": TEXT})
_ALIKE = 0.9
# A weak model keeps the ids and tells another story. That shows in its length, and in the words that it loses.
_SHORTEST, _LONGEST, _SLACK, _LEAST_KEPT = 0.5, 1.5, 40, 1 / 3
_MOST_SHOWN = 10
_TOKEN = re.compile(r"\w+|\W")
_PLACEHOLDER = re.compile(r"\[?(HIDDEN-\d+)\]?")


async def reword(asker: Asker, briefs: list[Brief], wanted: int) -> None:
    """Adds to `briefs`, which starts with the brief as written, until it has `wanted` or the model gives no more."""
    written = briefs[0]
    whole = _whole(written)
    facts = facts_of(whole)

    def request(count: int) -> str:
        lines = [f"Brief: {_json(written)}"]
        if keep := dict.fromkeys([*facts.values(), *names_of(whole)]):
            lines.append(f"Keep exactly, and in this order: {'; '.join(keep)}")
        lines += [f"Already used, so word it differently: {_json(brief)}" for brief in briefs[1:][-_MOST_SHOWN:]]
        return "\n".join([*lines, f"Write {count} new rewording{'s' * (count > 1)}."])

    def accept(entry: dict[str, Any]) -> None:
        # A context that the scenario lacks could only be invented.
        brief = Brief(goal=text_in(entry, "goal"), context=written["context"] and text_in(entry, "context"))
        for original, reworded in ((written["goal"], brief["goal"]), (written["context"], brief["context"])):
            check_kept(original, reworded, facts)
            if len(reworded) > _LONGEST * len(original) + _SLACK:
                raise ValueError("it added too much")
            kept = share_kept(original, reworded)
            if len(reworded) < _SHORTEST * len(original) or (kept is not None and kept < _LEAST_KEPT):
                raise ValueError("it left too much out")
        if any(overlap(_whole(brief), _whole(other)) >= _ALIKE for other in briefs):
            raise ValueError("it used the same words again")
        briefs.append(brief)

    await asker.collect(_FORM, wanted - len(briefs), request, accept)


def _whole(brief: Brief) -> str:
    return f"{brief['goal']}\n{brief['context']}"


def _json(brief: Brief) -> str:
    return json.dumps(brief, ensure_ascii=False)


class Masked:
    """A brief with placeholders for what `redact` removes. It can be reworded and stored, then filled in again."""

    def __init__(self, brief: Brief, redact: Callable[[str], str]) -> None:
        self._hidden: dict[str, str] = {}
        self.brief = Brief(goal=self._mask(brief["goal"], redact), context=self._mask(brief["context"], redact))

    def fill(self, brief: Brief) -> Brief:
        def filled(text: str) -> str:
            return _PLACEHOLDER.sub(lambda match: self._hidden.get(match[1], match[0]), text)

        return Brief(goal=filled(brief["goal"]), context=filled(brief["context"]))

    def _mask(self, text: str, redact: Callable[[str], str]) -> str:
        if (clean := redact(text)) == text:
            return text
        tokens, parts = _TOKEN.findall(text), []
        for change, start, end, *_ in SequenceMatcher(None, tokens, _TOKEN.findall(clean)).get_opcodes():
            part = "".join(tokens[start:end])
            if part and change != "equal":
                self._hidden[name := f"HIDDEN-{len(self._hidden) + 1}"] = part
                part = f"[{name}]"
            parts.append(part)
        return "".join(parts)
