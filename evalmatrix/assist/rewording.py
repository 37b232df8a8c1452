"""Rewordings of a scenario's brief: the goal and context that the simulated user is given."""

import json
from typing import Any

from evalmatrix.assist.asking import TEXT, Asker, Form, text_in
from evalmatrix.assist.facts import check_kept, facts_of, names_of
from evalmatrix.assist.similarity import overlap, share_kept
from evalmatrix.records import Brief

_FORM = Form("variation", "reword.txt", "rewordings", {"goal": TEXT, "context": TEXT})
_ALIKE = 0.9
# A weak model keeps the ids and tells another story. That shows in its length, and in the words that it loses.
_SHORTEST, _LONGEST, _SLACK, _LEAST_KEPT = 0.5, 1.5, 40, 1 / 3
_MOST_SHOWN = 10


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
