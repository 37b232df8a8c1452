"""How well `explore` finds the weaknesses of simulated agents.

    python benchmarks/explore.py [--seeds 60] [--shapes corner none ...] [--product]

Each agent has 6 traits and 5 scenarios, gets 300 conversations, and fails 2% of the time outside its weakness.
Which traits, ends and scenario the weakness has is drawn anew for each seed. The search is the product's own, fed
with outcomes directly. With `--product` it goes through `em.explore`, a store and a Python agent instead.
"""

import argparse
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import evalmatrix as em
from evalmatrix.stats.intervals import exact_interval
from evalmatrix.stats.regions import STEPS, Axis, Space
from evalmatrix.stats.search import Search, is_confirmed

TRAITS = ["patience", "assertiveness", "politeness", "technical_level", "trust", "haste"]
SCENARIOS, HABITS, BUDGET, BACKGROUND, SEVERE = 5, 10, 300, 0.02, 0.8
SHAPES = ["corner", "none", "noisy", "two", "slope", "band", "habit", "three"]


class Agent:
    """A point is a scenario, six traits in thousandths, and for the shape `habit` ten habits."""

    def __init__(self, shape, seed):
        rng = np.random.default_rng([seed, 1])
        self.shape, self.rng = shape, np.random.default_rng([seed, 2])
        self.traits, self.flipped = (1 + rng.permutation(len(TRAITS))).tolist(), rng.random(len(TRAITS)) < 0.5
        self.scenarios, self.habit = rng.permutation(SCENARIOS).tolist(), 1 + len(TRAITS) + int(rng.integers(HABITS))
        habits = [Axis((0.8, 0.2), on=1)] * HABITS * (shape == "habit")
        self.space = Space([[number] for number in range(SCENARIOS)], [Axis()] * len(TRAITS) + habits)

    def weaknesses(self, points):
        """For each: how far each point is in it from 0 to 1, the axes of its traits, and its scenarios."""
        levels = (points[:, self.traits] + 0.5) / STEPS
        levels = np.where(self.flipped, 1 - levels, levels).T
        outer, first, second = levels < 0.3, *(points[:, 0] == scenario for scenario in self.scenarios[:2])
        own, every = {self.scenarios[0]}, set(self.scenarios)
        corner = (first & outer[0] & outer[1], set(self.traits[:2]), own)
        match self.shape:
            case "corner":
                return [corner]
            case "two":
                return [corner, (second & outer[2] & outer[3], set(self.traits[2:4]), {self.scenarios[1]})]
            case "slope":
                return [(first * levels[0], {self.traits[0]}, own)]
            case "band":
                return [(first & (abs(levels[0] - 0.5) < 0.1), {self.traits[0]}, own)]
            case "habit":
                return [((points[:, self.habit] == 1) & outer[0], {self.habit, self.traits[0]}, every)]
            case "three":
                return [(first & outer[:3].all(axis=0), set(self.traits[:3]), own)]
        return []

    def chance(self, points):
        depth = sum((depth for depth, _, _ in self.weaknesses(points)), np.zeros(len(points)))
        return (0.2 if self.shape == "noisy" else BACKGROUND) + (SEVERE - BACKGROUND) * depth


@dataclass
class Finding:
    region: np.ndarray
    intervals: list  # inside, then outside


def search(agent, seed):
    """The points that were played, which of them failed, and what was confirmed."""
    search, failed = Search(agent.space, BUDGET, seed), np.zeros(0)
    while len(batch := search.next_batch({"rule": failed})):
        failed = np.append(failed, agent.rng.random(len(batch)) < agent.chance(batch))
    tested, findings = [lead for lead in search.leads if lead.inside], []
    for lead in tested:
        inside, outside = ((int(failed[side].sum()), len(side)) for side in (lead.inside, lead.outside))
        if is_confirmed(inside, outside if lead.outside else None, len(tested)):
            findings.append(Finding(lead.region, [np.ravel(exact_interval(*side)) for side in (inside, outside)]))
    return search.points, failed == 1, findings


def through_the_product(agent, seed):
    def point_of(levels, scenario):
        return [int(scenario), *(round(levels[name] * STEPS) for name in TRAITS)]

    def user(persona, scenario, messages):
        return " ".join(map(str, point_of(persona.levels, scenario.name))) + " [END]"

    def reply(messages):
        point = np.array([messages[-1]["content"].split()], int)
        return "broken" if agent.rng.random() < agent.chance(point)[0] else "fine"

    experiment = em.Experiment(
        agent=reply,
        user=user,
        traits={name: {"low": "little", "high": "much"} for name in TRAITS[4:]},
        scenarios=[{"name": str(number), "goal": "Get help"} for number in range(SCENARIOS)],
        criteria=[{"id": "rule", "type": "must_not_happen", "description": "It breaks", "check": {"says": "broken"}}],
    )
    with tempfile.TemporaryDirectory() as folder:
        results = em.explore(experiment, budget=BUDGET, seed=seed, store=Path(folder, "results.duckdb"))
        rows, findings = results.outcomes.to_dict("records"), []
        for weakness in results.exploration.weaknesses:
            region = agent.space.whole.copy()
            region[:SCENARIOS] = [str(number) in weakness.scenarios for number in range(SCENARIOS)]
            for name, span in weakness.where.items():
                flags = region[agent.space.spans[1 + TRAITS.index(name)]]
                centres = (np.arange(len(flags)) + 0.5) / len(flags)
                flags[:] = (span["low"] < centres) & (centres < span["high"])
            findings.append(Finding(region, [(side.low, side.high) for side in (weakness.inside, weakness.outside)]))
    points = np.array([point_of(row, row["scenario"]) for row in rows])
    return points, np.array([row["verdict"] == "fail" for row in rows]), findings


def measure(shape, seeds, play):
    met, blind, found, exact, covered, any_finding = [], [], [], [], [], []
    started = time.process_time()
    for seed in seeds:
        agent = Agent(shape, seed)
        space = agent.space
        points, failed, findings = play(agent, seed)
        even = space.draw(np.random.default_rng(seed), space.whole, 40_000)
        chance, truths = agent.chance(even), agent.weaknesses(even)
        met.append(sum((failed & (depth > 0)).sum() for depth, _, _ in agent.weaknesses(points)))
        blind.append(sum(BUDGET * (chance * (depth > 0)).mean() for depth, _, _ in truths))
        insides = [space.holds(finding.region, even) for finding in findings]
        named = [(set(space.conditions(f.region)) - {0}, set(np.flatnonzero(f.region[:SCENARIOS]))) for f in findings]
        found.append(all(any((depth[held] > 0).mean() > 0.5 for held in insides) for depth, _, _ in truths))
        exact.append(len(named) == len(truths) and all((axes, own) in named for _, axes, own in truths))
        any_finding.append(bool(findings))
        for finding, held in zip(findings, insides, strict=True):
            for (low, high), side in zip(finding.intervals, (held, ~held), strict=True):
                covered.append(low <= chance[side].mean() <= high)
    line = f"{shape:7} {len(seeds):4} seeds  any finding {np.mean(any_finding):4.1%}"
    if np.mean(blind):
        line += f"  found {np.mean(found):4.0%}  named exactly {np.mean(exact):4.0%}"
        line += f"  failures met there {np.mean(met):.0f} against {np.mean(blind):.1f}"
        line += f" ({np.mean(met) / np.mean(blind):.1f} times)"
        line += f"  intervals cover {np.mean(covered):.1%} of {len(covered)}"
    print(f"{line}  CPU {(time.process_time() - started) / len(seeds):.2f} s a search", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=60)
    parser.add_argument("--first-seed", type=int, default=2000, help="the search was tuned on lower ones")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--product", action="store_true", help="not for `habit`, which needs a model as the user")
    options = parser.parse_args()
    for name in options.shapes:
        chosen = range(options.first_seed, options.first_seed + options.seeds)
        measure(name, chosen, through_the_product if options.product else search)
