"""Checks the statistics on agents whose true pass rates are known: python benchmarks/simulation.py [PART ...]

Each draw is the same matrix run again. Its verdicts go through the functions that `analyze`, `compare` and
`--until-decided` call; only the conversations and the store are left out. Exits 1 if a target is missed.
"""

import argparse
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import norm
from statsmodels.stats.proportion import proportion_confint

from evalmatrix import Experiment
from evalmatrix.results.gate import MARGIN
from evalmatrix.results.until_decided import UntilDecided
from evalmatrix.spec.matrix import Cell, cells_of
from evalmatrix.spec.sweep import axes_of
from evalmatrix.stats.effects import Design, Effect, trait_effects
from evalmatrix.stats.paired import pair_cells, paired_test
from evalmatrix.stats.rates import CELL, rate_of_similar_scenarios, rate_table
from evalmatrix.stats.sequential import alpha_at, decide_minimums
from evalmatrix.stats.together import interactions

Random = np.random.Generator


@dataclass
class Figure:
    claim: str
    value: float
    least: float = -math.inf
    most: float = math.inf

    @property
    def missed(self) -> bool:
        return not self.least <= self.value <= self.most

    def __str__(self) -> str:
        target = f"at least {self.least:.0%}" if self.least > 0 else f"at most {self.most:.0%}" if self.most < 2 else ""
        return f"| {self.claim} | {self.value:.1%} | {target}{' MISSED' if self.missed else ''} |"


class Simulated:
    """An experiment's cells, each with a true pass rate."""

    def __init__(self, truth: Callable[[Cell], float], scenarios: int, personas: int = 1, **settings: Any) -> None:
        check = {"type": "must_happen", "description": "Greets", "check": {"says": "hello"}}
        self.experiment = Experiment(
            agent="simulated:agent",
            personas=[{"name": str(number)} for number in range(personas)],
            scenarios=[{"name": str(number), "script": ["Hi"], "criteria": [check]} for number in range(scenarios)],
            **settings,
        )
        self.cells = cells_of(self.experiment)
        self.rates = np.array([truth(cell) for cell in self.cells])
        self.table = pd.DataFrame([(c.agent, c.persona.name, c.scenario.name) for c in self.cells], columns=CELL)

    def run(self, random: Random) -> pd.DataFrame:
        repeat = self.experiment.repeat
        passed = random.binomial(repeat, self.rates)
        return self.table.assign(passed=passed, failed=repeat - passed, cases=repeat)

    def effects(self, random: Random) -> list[Effect]:
        return trait_effects(self.run(random), self.design)

    def findings(self, random: Random) -> list[set[str]]:
        """The traits that each finding of one run names: one for an effect, two for a pair."""
        cells = self.run(random)
        alone = [{effect.trait} for effect in trait_effects(cells, self.design) if effect.significant]
        return alone + [set(pair.where) for pair in interactions(cells, self.design)]

    @cached_property
    def design(self) -> Design:
        personas, sweep = {cell.persona.name: cell for cell in self.cells}, self.experiment.sweep
        levels = pd.DataFrame([cell.persona.levels for cell in personas.values()], index=list(personas))
        bases = np.array([int(cell.base_persona) for cell in personas.values()])
        return Design(levels[list(axes_of(sweep))], bases, "sample" in sweep)


def uneven(rate: float, number: int) -> float:
    """Alternately above and below the rate, as easy and hard scenarios are."""
    return rate + (0.8 if number % 2 else -0.8) * min(rate, 1 - rate)


def intervals(random: Random, draws: int) -> Iterator[Figure]:
    for layout in ("like cells", "easy and hard cells", "cells with unequal attempts"):
        covered, widths, exact_widths = [], [], []
        for rate in (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99):
            for size in (12, 24, 60, 120, 300, 600):
                rates = np.array([rate if layout == "like cells" else uneven(rate, cell) for cell in range(6)])
                attempts = np.array([3, 1] * 3 if "unequal" in layout else [2] * 6) * size // 12
                passed = random.binomial(attempts, rates, (draws, 6))
                counts = {"passed": passed, "failed": attempts - passed, "cases": attempts + 0 * passed}
                cells = pd.DataFrame({name: values.ravel() for name, values in counts.items()})
                table = rate_table(cells.assign(draw=np.repeat(range(draws), 6)), ["draw"])
                low, high = proportion_confint(passed.sum(axis=1), size, method="beta")
                covered.append(((table["low"] <= rate) & (rate <= table["high"])).mean())
                widths.append((table["high"] - table["low"]).mean())
                exact_widths.append((high - low).mean())
        yield Figure(f"Coverage at the worst of 42 points, {layout}", min(covered), least=0.93)
        if "unequal" not in layout:  # there, a plain count estimates another rate
            ratio = max(np.divide(widths, exact_widths))
            yield Figure(f"Mean width against Clopper-Pearson's at the worst point, {layout}", ratio, most=1)
    for scenarios in (4, 20):
        hits = 0
        for _ in range(draws):
            passed = random.binomial(10, random.beta(0.85, 0.15, scenarios))
            cells = pd.DataFrame({"scenario": range(scenarios), "passed": passed, "failed": 10 - passed})
            similar = rate_of_similar_scenarios(cells)
            hits += bool(similar and similar.low <= 0.85 <= similar.high)
        yield Figure(f"Coverage for new scenarios like these, from {scenarios} scenarios", hits / draws, least=0.93)


def effects(random: Random, draws: int) -> Iterator[Figure]:
    def step(cell: Cell) -> float:
        return 0.5 if cell.persona.patience < 0.35 else 0.9

    line, thirds = {"patience": "0:1:0.1"}, dict.fromkeys(("patience", "politeness", "assertiveness"), "0:1:0.5")
    flat = {
        "11 levels, rate 0.5, 396 conversations": Simulated(lambda cell: 0.5, 4, sweep=line, repeat=9),
        "11 levels, easy and hard scenarios, 396 conversations": Simulated(
            lambda cell: uneven(0.9, int(cell.scenario.name)), 12, 3, sweep=line
        ),
        "any of 3 traits in a grid, 324 conversations": Simulated(lambda cell: 0.7, 4, sweep=thirds, repeat=3),
    }
    for name, matrix in flat.items():
        found = sum(bool(matrix.findings(random)) for _ in range(draws))
        yield Figure(f"False effect: {name}", found / draws, most=0.06)

    matrix = Simulated(step, 4, sweep=line, repeat=9)
    found_effects = [matrix.effects(random)[0] for _ in range(draws)]
    thresholds = [effect.threshold for effect in found_effects if effect.threshold]
    near = sum(abs(threshold.level - 0.35) <= 0.1 + 1e-9 for threshold in thresholds)
    yield Figure("Step from 0.9 to 0.5 found within 0.1: 11 levels, 396 conversations", near / draws, least=0.9)
    yield Figure("The same, between the right two levels", sum(t.level == 0.35 for t in thresholds) / draws)
    yield Figure("The same, inside the span given", sum(t.low <= 0.35 <= t.high for t in thresholds) / draws)
    covered = sum(effect.low <= 0.4 <= effect.high for effect in found_effects)  # type: ignore[operator]
    yield Figure("The same, effect inside its interval", covered / draws, least=0.93)

    # A sample's chance imbalance stays however often it is run, so each draw is a new sample as well.
    for size, repeat in ((15, 10), (50, 2)):
        false = near = 0
        for seed in range(draws):
            sampled = Simulated(step, 4, sweep={"sample": size, "seed": seed}, repeat=repeat).effects(random)
            false += any(effect.significant for effect in sampled if effect.trait != "patience")
            near += any(e.trait == "patience" and e.threshold and abs(e.threshold.level - 0.35) <= 0.1 for e in sampled)
        name = f"{size} sampled personas, {4 * size * repeat} conversations"
        yield Figure(f"False effect: any of 3 idle traits beside the step, {name}", false / draws, most=0.06)
        yield Figure(f"Step found within 0.1: {name}", near / draws)


def pairs(random: Random, draws: int) -> Iterator[Figure]:
    def step(cell: Cell) -> float:
        return 0.5 if cell.persona.patience < 0.35 else 0.9

    def corner(cell: Cell) -> float:
        is_in = cell.persona.patience < 0.3 and cell.persona.politeness > 0.7 and cell.scenario.name == "0"
        return 0.2 if is_in else 0.98

    grid = dict.fromkeys(("patience", "politeness"), "0:1:0.25")
    for name, sweep, repeat in (("a grid", grid, 4), ("a sample of 100", {"sample": 100}, 1)):
        matrix = Simulated(step, 4, sweep=sweep, repeat=repeat)
        false = sum(any(traits != {"patience"} for traits in matrix.findings(random)) for _ in range(draws))
        yield Figure(f"False effect or pair beside a step: {name}, 400 conversations", false / draws, most=0.06)
    matrix = Simulated(corner, 4, sweep=grid, repeat=4)
    found = sum({"patience", "politeness"} in matrix.findings(random) for _ in range(draws))
    yield Figure(
        "A corner of one scenario at 0.2 against 0.98 found as a pair: a grid, 400 conversations", found / draws
    )


def comparisons(random: Random, draws: int) -> Iterator[Figure]:
    def regressed(base: Simulated, new: Simulated) -> float:
        tests = (paired_test(pair_cells(base.run(random), new.run(random), CELL), MARGIN) for _ in range(draws))
        return sum(test.decision == "regressed" for test in tests) / draws

    for scenarios, personas, repeat in ((4, 5, 10), (20, 10, 1)):
        shape = f"{scenarios} scenarios x {personas} personas x {repeat}"
        half, good, worse = (
            Simulated(lambda cell, rate=rate: rate, scenarios, personas, repeat=repeat)  # type: ignore[misc]
            for rate in (0.5, 0.9, 0.75)
        )
        yield Figure(f"Unchanged agent called regressed: rate 0.5, {shape}", regressed(half, half), most=0.06)
        yield Figure(f"Unchanged agent called regressed: rate 0.9, {shape}", regressed(good, good), most=0.06)
        yield Figure(f"Drop from 0.90 to 0.75 caught: {shape}", regressed(good, worse), least=0.9)
    long, short = (Simulated(lambda cell: 0.9, 4, 3, repeat=repeat) for repeat in (50, 1))
    yield Figure("Unchanged agent called regressed: 12 conversations against 600", regressed(long, short), most=0.06)
    base = Simulated(lambda cell: 0.9, 20, 10)
    hidden = Simulated(lambda cell: 0.0 if cell.scenario.name == "0" else 18 / 19, 20, 10)
    yield Figure("One scenario of 20 collapses under an unchanged total: caught", regressed(base, hidden), least=0.9)


def sequential(random: Random, draws: int) -> Iterator[Figure]:
    def play(rate: float, gate: float, scenarios: int, cap: int) -> tuple[float, Any]:
        """The mean number of conversations, and how often each exit code came."""
        matrix = Simulated(lambda cell: rate, scenarios, 4, min_pass_rate=gate, repeat=math.ceil(cap / 4))
        until = UntilDecided(matrix.experiment, matrix.cells)
        played, codes = 0, np.zeros(3)
        for _ in range(draws):
            outcomes: list[tuple[tuple[str, str, str], str]] = []
            counts = np.zeros((scenarios, 3))
            while cells := until.next_cells(outcomes):
                for cell, passed in zip(cells, random.random(len(cells)) < rate, strict=True):
                    outcomes.append(((cell.agent, cell.persona.name, cell.scenario.name), "pass" if passed else "fail"))
                    counts[int(cell.scenario.name)] += (passed, not passed, 1)
            played += len(outcomes)
            test = decide_minimums(counts, [None] * scenarios, gate, must_pass=True)
            codes[1 if test.refuted else 2 if test.undecided else 0] += 1
        return played / draws, codes / draws

    for gate in (0.7, 0.8):
        # One-sided, 5% of each error, for one pooled rate 0.05 above the gate: the smaller of the two sides' sizes.
        spread = math.sqrt(gate * (1 - gate)) + math.sqrt((gate + 0.05) * (0.95 - gate))
        fixed = math.ceil((norm.ppf(0.95) * spread / 0.05) ** 2)
        for scenarios in (1, 4):
            for rate, right in ((gate + 0.15, 0), (gate - 0.15, 1)):
                mean, codes = play(rate, gate, scenarios, fixed)
                name = f"gate {gate}, true rate {rate:.2f}, {scenarios} scenario{'s' * (scenarios > 1)}"
                yield Figure(f"Conversations against the fixed test's {fixed}: {name}", mean / fixed, most=0.5)
                yield Figure(f"Decided rightly: {name}", codes[right], least=0.95)
    _, codes = play(0.8, 0.8, 1, 400)
    yield Figure("An agent exactly at the gate passes within 400 conversations", codes[0], most=0.06)
    yield Figure("An agent exactly at the gate fails within 400 conversations", codes[1], most=0.06)

    matrix, false = Simulated(lambda cell: 0.8, 4, 5, repeat=10), 0
    for _ in range(draws):
        base, passed = matrix.run(random), np.zeros(len(matrix.cells), int)
        for rounds in range(1, 11):
            passed += random.random(len(passed)) < 0.8
            new = matrix.table.assign(passed=passed, failed=rounds - passed, cases=rounds)
            decision = paired_test(pair_cells(base, new, CELL), MARGIN, alpha_at(rounds, 10)).decision
            if decision != "inconclusive":
                break
        false += decision == "regressed"
    yield Figure("Unchanged agent called regressed after any of 10 rounds against a baseline", false / draws, most=0.06)


def main() -> None:
    parts = {part.__name__: part for part in (intervals, effects, pairs, comparisons, sequential)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--draws", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Figure | Measured | Target |\n| --- | --- | --- |")
    missed = False
    for name in options.parts or parts:
        for figure in parts[name](np.random.default_rng(options.seed), options.draws):
            print(figure, flush=True)
            missed |= figure.missed
    sys.exit(missed)


if __name__ == "__main__":
    main()
