"""What `Results.exploration` holds: the findings of `explore` with their sentences and maps."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from evalmatrix.render.sections import Section, sections_html
from evalmatrix.results.exploration import ExplorationData, FailureRate, Weakness
from evalmatrix.results.formatting import json_data
from evalmatrix.results.searched import CELL_AXES, CRASH
from evalmatrix.spec.criterion import GOAL
from evalmatrix.spec.persona import ON
from evalmatrix.stats.intervals import Array
from evalmatrix.stats.regions import BINS, STEPS
from evalmatrix.stats.search import OUTER, SEVERE
from evalmatrix.text import counted, some

NO_PASS_RATE = (
    "The search plays most where the agent fails, so this run has no pass rate. An ordinary run measures one."
)
_MOST_TICKS = 12


@dataclass
class MapAxis:
    """Places run from 0 to 1."""

    name: str
    ticks: list[tuple[float, str]]
    spans: list[tuple[float, float]]  # of the region


@dataclass
class RegionMap:
    """The conversations that meet a weakness's other conditions, across two of its axes."""

    x: MapAxis
    y: MapAxis
    dots: list[tuple[float, float, str, str]]  # two places, `fail`, `pass` or `unknown`, and the case's id
    caption: str


class Exploration(ExplorationData):
    """The weaknesses that a search confirmed, and what it ruled out."""

    def sentence(self, weakness: Weakness) -> str:
        text = f"{self._scope(weakness)} the agent {_act(weakness)} in {_rate(weakness.inside)} of conversations"
        text += f", against {_rate(weakness.outside)} elsewhere." if weakness.outside else "."
        if unknown := weakness.inside.unknown + (weakness.outside.unknown if weakness.outside else 0):
            text += f" That leaves out {unknown:,} with no verdict."
        return text[0].upper() + text[1:]

    @property
    def findings(self) -> list[str]:
        return [self.sentence(weakness) for weakness in (*self.weaknesses, *self.crashes)]

    @property
    def remarks(self) -> list[str]:
        """What was suspected, ruled out and searched."""
        lines = [
            f"The critical criterion {id_!r} was broken, in no confirmed region. Examples: {_short(cases)}."
            for id_, cases in self.critical.items()
        ]
        if not self.run.finished_at:
            return [*lines, "The search has not finished. Regions are confirmed or ruled out at its end."]
        for lead in self.unconfirmed:
            count = lead.inside.conversations
            tried = (
                f"{lead.inside.failed:,} of {count:,} fresh conversations there did" if count else "it was not tested"
            )
            lines.append(
                f"Suspected but not confirmed: {self._scope(lead)} the agent {_act(lead)}; {tried}. "
                "A larger --budget would tell."
            )
        if self.failed and not self.weaknesses:
            kinds = [f"{kind} ({int(np.nansum(own)):,})" for kind, own in self.failures.items() if kind != CRASH]
            lines.append(f"{self.failed:,} failed, in no region that is shown to stand out: {some(kinds)}.")
        if not self.weaknesses and (shares := self.ruled_out):
            parts = [f"{math.floor(100 * share)}% with {counted(n, 'condition')}" for n, share in shares.items()]
            lines.append(
                f"Could a severe weakness, one that fails {SEVERE:.0%} of the time in one scenario, have been missed? "
                f"Of the possible ones, the search ruled out {', '.join(parts)}. "
                f"A condition is a habit, a value, or the top or bottom {OUTER:.0%} of a trait."
            )
        names = [dimension.name for dimension in self.searched.dimensions]
        scenarios = counted(len(self.searched.axes[0].values), "scenario")
        lines.append(f"Searched {some(names, 20)} in {scenarios}, with seed {self.seed}.")
        if self.scripted:
            lines.append(f"Left out, since a script ignores traits: {some(self.scripted)}.")
        return lines

    def lines(self) -> list[str]:
        """Everything, as the terminal prints it."""
        lines = []
        for weakness in (*self.weaknesses, *self.crashes):
            lines += [self.sentence(weakness), f"  examples, for `evalmatrix show`: {_short(weakness.cases)}", ""]
        return [*lines, *self.remarks, NO_PASS_RATE]

    def section(self) -> Section:
        return Section(f"Exploration {self.run.run_id} of {self.run.experiment}", self.lines())

    def to_dict(self) -> dict[str, Any]:
        """What `explore --json` prints."""

        def listed(weaknesses: list[Weakness]) -> list[dict[str, Any]]:
            return [{name: json_data(v) for name, v in vars(each).items() if name != "region"} for each in weaknesses]

        return {
            "conversations": self.conversations,
            **{name: listed(getattr(self, name)) for name in ("weaknesses", "crashes", "unconfirmed")},
            "critical": self.critical,
            "ruled_out": [{"conditions": count, "share": share} for count, share in self.ruled_out.items()],
            "unknown": self.unknown,
            "budget": self.budget,
            "seed": self.seed,
            "searched": [dimension.name for dimension in self.searched.dimensions],
            "findings": self.findings,
        }

    def map_of(self, weakness: Weakness) -> RegionMap:
        space, region = self.searched.space, weakness.region
        narrowed, users = space.conditions(region), range(len(CELL_AXES), len(space.axes))
        by_interest = [*(index for index in users if index in narrowed), *narrowed, *users, 0]
        shown = list(dict.fromkeys(by_interest))[:2]
        slab = region.copy()
        for index in shown:
            slab[space.spans[index]] = True
        rows = np.flatnonzero(space.holds(slab, self.points))
        outcomes = self.outcomes_of(weakness)[rows]
        states = np.select([outcomes == 1, outcomes == 0], ["fail", "pass"], "unknown").tolist()
        xs, ys = (self._places(index)[rows].tolist() for index in shown)
        dots = list(zip(xs, ys, states, (self.case_ids[row] for row in rows), strict=True))
        held = [self._condition(index, region) for index in narrowed if index not in shown]
        caption = f"Conversations with {' and '.join(held)}" if held else "All conversations"
        return RegionMap(self._map_axis(shown[0], region), self._map_axis(shown[1], region), dots, caption)

    def _places(self, index: int) -> Array:
        values, column = self.searched.axes[index].values, self.points[:, index]
        # The dots of one value are spread out, so that they do not hide each other.
        spread = np.random.default_rng(index).uniform(0.15, 0.85, len(column))
        return np.asarray((column + spread) / len(values) if values else column / STEPS)

    def _map_axis(self, index: int, region: Array) -> MapAxis:
        axis, bins = self.searched.axes[index], np.flatnonzero(region[self.searched.space.spans[index]]).tolist()
        if not (count := len(axis.values)):
            ticks = [(n / 4, f"{axis.low + (axis.high - axis.low) * n / 4:.3g}") for n in range(5)]
            return MapAxis(axis.name, ticks, [(bins[0] / BINS, (bins[-1] + 1) / BINS)])
        labelled = range(count) if count <= _MOST_TICKS else bins[:_MOST_TICKS]
        ticks = [((place + 0.5) / count, str(axis.values[place])) for place in labelled]
        return MapAxis(axis.name, ticks, [(place / count, (place + 1) / count) for place in bins])

    def _scope(self, weakness: Weakness) -> str:
        narrowed = self.searched.space.conditions(weakness.region)
        users = " and ".join(self._condition(index, weakness.region) for index in narrowed if index)
        scenarios = _either(weakness.scenarios) if 0 in narrowed else "any scenario"
        return f"with {users}, in {scenarios}," if users else f"with any user, in {scenarios},"

    def _condition(self, index: int, region: Array) -> str:
        axis, condition = self.searched.axes[index], self.searched.condition(region, index)
        if axis.kind == "habit":
            return f"{'the' if condition['values'] == [ON] else 'no'} habit {axis.name}"
        if axis.values:
            return f"{'the persona' if axis.name == 'base_persona' else axis.name} {_either(condition['values'])}"
        low, high = condition["low"], condition["high"]
        if low == axis.low:
            return f"{axis.name} below {high:g}"
        return f"{axis.name} above {low:g}" if high == axis.high else f"{axis.name} from {low:g} to {high:g}"

    def __repr__(self) -> str:
        return "\n".join([*self.findings, *self.remarks])

    def _repr_html_(self) -> str:
        return sections_html([self.section()])


def _short(cases: list[str]) -> str:
    return ", ".join(case[:8] for case in cases)


def _either(values: list[Any]) -> str:
    *first, last = map(repr, values)
    return f"{', '.join(first)} or {last}" if first else last


def _act(weakness: Weakness) -> str:
    return {CRASH: "crashes or hangs", GOAL: "misses the goal"}.get(
        weakness.criterion, f"breaks {weakness.criterion!r}"
    )


def _rate(rate: FailureRate) -> str:
    """In whole percents, with the interval rounded outwards."""
    if rate.estimate is None or rate.low is None or rate.high is None:
        return "an unknown share"
    return f"{rate.estimate:.0%} ({math.floor(100 * rate.low)} to {math.ceil(100 * rate.high)})"
