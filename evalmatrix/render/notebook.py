"""HTML for notebooks, in which all text is escaped."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

from evalmatrix.records import Conversation
from evalmatrix.render.transcript import transcript_lines


def tag(name: str, text: object, style: str = "") -> str:
    styled = f' style="{style}"' if style else ""
    return f"<{name}{styled}>{escape('' if text is None else str(text))}</{name}>"


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    style = "text-align:left;vertical-align:top;white-space:pre-wrap"
    lines = ["".join(tag("th", name, style) for name in columns)]
    lines += ["".join(tag("td", value, style) for value in row) for row in rows]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def block(parts: Iterable[str]) -> str:
    # Without these classes Jupyter sets whatever lies between two prices as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


@dataclass(slots=True, kw_only=True)
class DisplayedConversation(Conversation):
    """A conversation that a notebook shows as a table."""

    def _repr_html_(self) -> str:
        return conversation_html(self)


def displayed(conversation: Conversation) -> Conversation:
    """The same object, now able to show itself. Nothing is copied, since a report reads every conversation."""
    conversation.__class__ = DisplayedConversation
    return conversation


def conversation_html(conversation: Conversation) -> str:
    c = conversation
    found = [(r.criterion_id, r.type, r.status, r.turn, r.description, r.evidence or r.reason) for r in c.criteria]
    goal = {True: " The goal was achieved.", False: " The goal was not achieved.", None: ""}[c.goal_achieved]
    return block(
        [
            tag("h4", f"{c.verdict}: {c.persona} in {c.scenario}"),
            tag("p", f"Case {c.case_id}, agent {c.agent}, attempt {c.attempt}.{goal}"),
            tag("p", f"Ended by {c.terminated_by}" + (f": {c.reason}" if c.reason else "")),
            table(("criterion", "type", "status", "turn", "description", "evidence"), found) if found else "",
            table(("turn", "speaker", "message"), transcript_lines(c.messages)),
        ]
    )
