"""Times whole `analyze` and `compare` processes on synthetic runs: python benchmarks/analyze_speed.py [SIZE ...]

Each run sweeps two traits over 20 scenarios, with three criteria and six messages in a conversation.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from evalmatrix import Experiment
from evalmatrix.messages import Message
from evalmatrix.records import Call, Conversation, CriterionResult, Run
from evalmatrix.spec.matrix import Case, cases_of, cells_of
from evalmatrix.store.journal import Journal


def write_run(store: Path, size: int) -> str:
    criteria = [{"id": name, "type": "must_not_happen", "description": name, "check": {"says": name}} for name in "abc"]
    experiment = Experiment(
        agent="synthetic:agent",
        scenarios=[{"name": f"scenario-{n}", "script": ["Hi"], "criteria": criteria} for n in range(20)],
        sweep={"patience": "0:1:0.25"} | ({"politeness": "0:0.9:0.1"} if size >= 1000 else {}),
    )
    cells, run = cells_of(experiment), Run(experiment="synthetic", resolved=experiment.resolved())
    cases = list(cases_of(cells, range(size // len(cells))))
    with Journal(store, run.run_id) as journal:
        journal.write_all([run, *(case.planned(run.run_id) for case in cases)])
        journal.write_all(play(case, run.run_id) for case in cases)
    return run.run_id


def play(case: Case, run_id: str) -> Conversation:
    conversation = case.blank_conversation(run_id)
    broken = ["a"] if random.random() < (0.5 if case.cell.persona.patience < 0.35 else 0.1) else []
    conversation.verdict, conversation.rules_broken = "fail" if broken else "pass", broken
    conversation.terminated_by, conversation.turns, conversation.cost = "user", 3, 0.003
    for turn in (1, 2, 3):
        reply = Message("assistant", "Your order is on its way. " * 4, turn, latency_ms=random.uniform(200, 900))
        conversation.messages += [Message("user", "Where is my order? " * 3, turn), reply]
        conversation.calls.append(Call("judge", "model", 500, 0, 50, 0.001, latency_ms=400))
    for name in "abc":
        result = CriterionResult(name, "must_not_happen", name, "check", "met", audited=True, audited_through=3)
        if name in broken:
            result.status, result.turn = "broken", 3
        conversation.criteria.append(result)
    return conversation


def timed(*arguments: str) -> str:
    """The best of three."""
    times = []
    for _ in range(3):
        start, before = time.perf_counter(), os.times()
        done = subprocess.run([sys.executable, "-m", "evalmatrix", *arguments], capture_output=True, text=True)
        if done.stderr:
            sys.exit(done.stderr)
        after = os.times()
        cpu = after.children_user + after.children_system - before.children_user - before.children_system
        times.append((time.perf_counter() - start, cpu))
    return "{:.2f} s ({:.2f} s of CPU)".format(*min(times))


def main() -> None:
    random.seed(0)
    for size in map(int, sys.argv[1:] or (100, 10_000, 100_000)):
        with tempfile.TemporaryDirectory() as folder:
            base, store = Path(folder, "base.duckdb"), Path(folder, "results.duckdb")
            write_run(base, size)
            write_run(store, size)
            analyze, compare = (
                timed("analyze", "--store", str(store)),
                timed("compare", str(base), "--store", str(store)),
            )
            print(f"{size:,} conversations: analyze {analyze}, compare {compare}")


if __name__ == "__main__":
    main()
