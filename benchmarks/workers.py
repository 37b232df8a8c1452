"""Wall time of `evalmatrix run` with a CPU-bound agent, with no workers and with some. Start-up is included.

python benchmarks/workers.py [--cases 600] [--milliseconds 50] [--workers 2]

It needs an idle machine with a core for each worker. No model is called.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import evalmatrix as em

# It counts the CPU time of its own thread, so a turn is the same work however many run at once.
AGENT = """
import time

def agent(messages):
    until = time.thread_time() + {seconds}
    while time.thread_time() < until:
        sum(range(10_000))
    return "Hello"
"""


def write_experiment(folder: Path, cases: int, seconds: float) -> None:
    (folder / "bot.py").write_text(AGENT.format(seconds=seconds))
    criterion = {"type": "must_happen", "description": "Greets", "check": {"says": "Hello"}}
    scenario = {"name": "greeting", "script": ["Hi"], "criteria": [criterion]}
    experiment = {"agent": "bot:agent", "repeat": cases, "scenarios": [scenario]}
    (folder / "experiment.yaml").write_text(json.dumps(experiment))


def timed_run(folder: Path, cases: int, workers: int) -> float:
    store = folder / f"{workers}.duckdb"
    command = [sys.executable, "-m", "evalmatrix", "run", str(folder), "--store", str(store)]
    started = time.perf_counter()
    ran = subprocess.run(
        command + ["--workers", str(workers)] * bool(workers), capture_output=True, text=True, check=False
    )
    seconds = time.perf_counter() - started
    if ran.returncode:
        raise SystemExit(ran.stdout + ran.stderr)
    passed = (em.load(store).conversations["verdict"] == "pass").sum()
    if passed != cases:
        raise SystemExit(f"only {passed} of {cases} cases passed")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=600)
    parser.add_argument("--milliseconds", type=float, default=50, help="of CPU in each turn")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_experiment(Path(scratch), options.cases, options.milliseconds / 1000)
        alone, together = (timed_run(Path(scratch), options.cases, workers) for workers in (0, options.workers))
    print(f"{options.cases} cases of {options.milliseconds:g} ms of CPU")
    print(f"no workers: {alone:.1f} s")
    print(f"{options.workers} workers: {together:.1f} s, {alone / together:.2f} times as fast")


if __name__ == "__main__":
    main()
