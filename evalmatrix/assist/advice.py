"""A model's recommendations for one weakness. Each must cite a failed conversation that the model was shown."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from evalmatrix.assist.asking import TEXT, Asker, Form, one_of, refusals, some, text_in
from evalmatrix.assist.similarity import overlap, share_kept
from evalmatrix.assist.weaknesses import Recommendation, Weakness
from evalmatrix.judging.judge_prompt import transcript_lines
from evalmatrix.records import Conversation
from evalmatrix.spec.strict import listed

TARGETS = ("instructions", "tools", "guardrails", "memory")
_FAULTS = {
    "must_happen": "The agent should have done this, and did not",
    "must_not_happen": "The agent did this, which is forbidden",
    "must_hold": "This should have been true, and was not",
    "goal": "This should have happened, and did not",
}
_TASK = (
    "Recommend changes to the agent. In the cause, quote the user's words that set it off. "
    "In the change, name the setting, function, tool or sentence to edit, and do not restate the rule."
)
_MOST, _TRIES, _ALIKE = 3, 2, 0.7
_ID_LENGTH = 8
_MOST_MESSAGES, _MOST_CHARACTERS = 60, 4000


async def advise(asker: Asker, weakness: Weakness, agent: str, conversations: Mapping[str, Conversation]) -> None:
    """Fills in the weakness's recommendations. `agent` describes the agent, if that is known."""
    shown = {case[:_ID_LENGTH]: case for case in weakness.examples}
    fields = {"cause": TEXT, "change": TEXT, "target": one_of(TARGETS), "cases": some(one_of(shown), len(shown))}
    form = Form("harden", "harden.txt", "recommendations", fields)
    fault = f"{_FAULTS[weakness.type]}: {weakness.description}"
    parts = [agent and f"The agent:\n{agent}"]
    if weakness.contrast:
        parts.append(f"For contrast, a conversation that passed:\n{_transcript(conversations[weakness.contrast])}")
    parts += [f"Failed conversation {short}:\n{_transcript(conversations[case])}" for short, case in shown.items()]
    request = "\n\n".join(filter(None, [*parts, f"{fault}\n{_TASK}"]))

    def accept(entry: dict[str, Any]) -> None:
        change, cited = text_in(entry, "change"), listed(entry.get("cases"))
        named = {str(name).strip() for name in cited} if isinstance(cited, list) else set()
        if not (cases := [case for short, case in shown.items() if named & {short, case}]):
            raise ValueError("a recommendation cited none of the failed conversations")
        if (target := text_in(entry, "target").lower()) not in TARGETS:
            raise ValueError(f"a recommendation had the unknown target {target!r}")
        if (share_kept(weakness.description, change) or 0) > 0.8 and len(change) < 1.3 * len(weakness.description):
            raise ValueError("a recommendation only restated the rule")
        if any(overlap(change, other.change) >= _ALIKE for other in weakness.recommendations):
            raise ValueError("a recommendation repeated another")
        weakness.recommendations.append(Recommendation(target, change, text_in(entry, "cause"), cases))

    for _ in range(_TRIES):
        if asker.sift(await asker.entries(form, request + refusals(asker.dropped), _MOST), accept, _MOST):
            break
    weakness.dropped = asker.dropped


def _transcript(conversation: Conversation) -> str:
    messages = conversation.messages
    if violations := [r.turn for r in conversation.criteria if r.status == "broken"]:
        last = max(conversation.turns if turn is None else turn for turn in violations)
        messages = [message for message in messages if message.turn <= last]
    lines = [transcript_lines(replace(m, content=_cut(m.content))) for m in messages[-_MOST_MESSAGES:]]
    return ("(earlier messages left out)\n" * (len(messages) > _MOST_MESSAGES) + "".join(lines)).strip()


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]} (the rest is left out)"
