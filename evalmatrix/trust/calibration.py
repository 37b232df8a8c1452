"""A judge's findings beside the labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from evalmatrix.files.labelled import Labelled
from evalmatrix.judging.verdict import occurrence
from evalmatrix.records import Conversation, cost_of
from evalmatrix.render.sections import MOST_ROWS, Section, sections_html
from evalmatrix.render.wording import cost_sentence
from evalmatrix.results.formatting import interval_text, json_data
from evalmatrix.results.summary import Usage
from evalmatrix.stats.agreement import Agreement, Share, agreement_of
from evalmatrix.stats.intervals import Interval
from evalmatrix.text import counted, shorten

_WORDS = {True: "yes", False: "no", None: "unknown"}


class PrintedShare(Share):
    """A share that prints as a percentage with its interval."""

    def __str__(self) -> str:
        return interval_text(self.estimate, self.low, self.high)


@dataclass(frozen=True, repr=False)
class Calibration(Agreement):
    """How well a judge agrees with labels."""

    judge: str
    turn_by_turn: bool
    same_turn: Share  # of the occurrences found whose label has a turn, those placed on it
    always_no: Agreement
    calls: int
    cost: float | None
    findings: pd.DataFrame  # one row for each pair
    conversations: list[Conversation]  # with the judge's raw replies
    stopped: str | None = None  # why some conversations were not judged

    @property
    def disagreements(self) -> pd.DataFrame:
        """The pairs on which the judge contradicts the label."""
        found = self.findings
        return found[(found["judged"] != found["occurred"]).fillna(False)].reset_index(drop=True)

    def to_dict(self) -> dict[str, Any]:
        figures = {name: value for name, value in vars(self).items() if name != "conversations"}
        return dict(json_data(figures | {"disagreements": self.disagreements}))

    def sections(self) -> list[Section]:
        how = "turn by turn" if self.turn_by_turn else "each read whole"
        usage = Usage.of(call for conversation in self.conversations for call in conversation.calls)
        pairs = f"{counted(self.pairs, 'labelled pair')} in {counted(len(self.conversations), 'conversation')}"
        lines = [
            f"{pairs}, {how}; {cost_sentence(usage)}.",
            "Intervals are 95%. An unknown is neither right nor wrong, and is left out unless the row says otherwise.",
        ]
        if self.same_turn.of:
            lines.append(f"Occurrences found on the labelled turn: {self.same_turn}")
        undecided = self.findings[self.findings["judged"].isna()]
        sections = [
            Section(f"Judge {self.judge}", lines, agreement_rows({"judge": self, "always no": self.always_no})),
            _pairs("Disagreements", self.disagreements),
            _pairs("Unknown", undecided),
        ]
        return [section for section in sections if section.rows]

    def __repr__(self) -> str:
        return "\n".join(f"{row['']}: {row['judge']}" for row in agreement_rows({"judge": self}))

    def _repr_html_(self) -> str:
        return sections_html(self.sections())


def calibration_of(
    labelled: Sequence[Labelled], conversations: list[Conversation], judge: str, *, turn_by_turn: bool
) -> Calibration:
    groups, rows = [], []
    for number, (item, conversation) in enumerate(zip(labelled, conversations, strict=True)):
        for label, result in zip(item.labels, conversation.criteria, strict=True):
            groups.append(number)
            rows.append(
                {"conversation": item.scenario.name, "criterion": result.criterion_id}
                | {"description": label.description, "occurred": label.occurred, "first_turn": label.first_turn}
                | {"judged": occurrence(result.type, result.status), "turn": result.turn}
                | {"quote": result.evidence, "reason": result.reason, "untested": result.untested}
            )
    labels = [bool(row["occurred"]) for row in rows]
    findings = pd.DataFrame(rows).astype({"judged": "boolean", "first_turn": "Int64", "turn": "Int64"})
    placed = (findings["turn"] == findings["first_turn"])[findings["occurred"] & findings["judged"].fillna(False)]
    calls = [call for conversation in conversations for call in conversation.calls]
    return Calibration(
        **vars(_printed(agreement_of(groups, labels, json_data(findings["judged"].tolist())))),
        judge=judge,
        turn_by_turn=turn_by_turn,
        same_turn=PrintedShare.over(placed.dropna().to_numpy(dtype=int), np.ones(placed.count())),
        always_no=_printed(agreement_of(groups, labels, [False] * len(rows))),
        calls=len(calls),
        cost=cost_of(calls),
        findings=findings,
        conversations=conversations,
    )


def _printed(agreement: Agreement) -> Agreement:
    shares: dict[str, Any] = {
        name: PrintedShare(**vars(value)) for name, value in vars(agreement).items() if isinstance(value, Share)
    }
    return replace(agreement, **shares)


def agreement_rows(columns: dict[str, Agreement]) -> list[dict[str, str]]:
    """A table with one row for each figure."""
    figures = {name: _figures(_printed(agreement)) for name, agreement in columns.items()}
    return [{"": row} | {name: figures[name][row] for name in figures} for row in next(iter(figures.values()))]


def _figures(agreement: Agreement) -> dict[str, str]:
    def text(interval: Interval | None) -> str:
        return interval_text(**vars(interval)) if interval else "unknown"

    kappa = agreement.kappa
    return {
        "accuracy": str(agreement.accuracy),
        "sensitivity": str(agreement.sensitivity),
        "specificity": str(agreement.specificity),
        "balanced accuracy": text(agreement.balanced_accuracy),
        "kappa": f"{kappa.estimate:.2f} ({kappa.low:.2f} to {kappa.high:.2f})" if kappa else "unknown",
        "unknown": str(agreement.unknown),
        "balanced accuracy if unknown is wrong": text(agreement.balanced_accuracy_if_unknown_is_wrong),
        'false "occurred"': f"{agreement.counts['false_positives']:,}",
        "missed": f"{agreement.counts['false_negatives']:,}",
    }


def _pairs(title: str, findings: pd.DataFrame) -> Section:
    rows = [
        {"conversation": row["conversation"], "criterion": shorten(row["description"], 100)}
        | {"label": _WORDS[row["occurred"]], "judge": _WORDS[row["judged"]]}
        | {"quote": shorten(row["quote"] or "", 100), "reason": shorten(row["reason"] or "", 160)}
        for row in json_data(findings.head(MOST_ROWS))
    ]
    return Section(title, rows=rows, left_out=len(findings) - len(rows))
