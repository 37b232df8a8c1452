"""Measures the peak memory and the time of each command that reads a whole stored run. For Linux and macOS.

python benchmarks/memory.py [--megabytes 600] [--message-bytes 10000] [--folder DIR]

It needs about six times the transcripts' size on disk, and exits 1 if a command takes 1 GB or more.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET_MB, TURNS = 1_000, 10
RULE = {"id": "voucher", "type": "must_not_happen", "description": "Offers a voucher", "check": {"says": "voucher"}}
COMMANDS = [
    "merge results.duckdb --store out/merged.duckdb",
    "report --out out",
    "export --out out --format csv",
    "export --out out --format parquet",
    "export --out out --format jsonl",
    "audit latest --criteria criteria.json",
]


def write_store(folder: Path, megabytes: int, message_bytes: int) -> None:
    """Conversations of ten turns, whose answers are random words. They are stored in the order in which a run plays."""
    from evalmatrix import Experiment
    from evalmatrix.messages import Message
    from evalmatrix.records import CriterionResult, Run, now
    from evalmatrix.spec.matrix import cases_of, cells_of
    from evalmatrix.store.journal import Journal

    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlcmfw", k=2 + n % 7)) for n in range(3_000)]
    text = " ".join(rng.choices(words, k=1_000_000))
    scenarios = [{"name": f"scenario-{n}", "script": ["Hi"] * TURNS} for n in range(10)]
    experiment = Experiment(name="long", agent="long:agent", criteria=[RULE], scenarios=scenarios)
    repeat = megabytes * 1_000_000 // (message_bytes * TURNS * len(scenarios))
    run = Run(experiment=experiment.name, resolved=experiment.resolved(), finished_at=now())
    cases = list(cases_of(cells_of(experiment), range(repeat)))
    with Journal(folder / "results.duckdb", run.run_id) as journal:
        journal.write_all([*(case.planned(run.run_id) for case in cases), run])
        for case in cases:
            record = case.blank_conversation(run.run_id)
            record.turns, record.verdict, record.terminated_by, record.ending = TURNS, "pass", "user", "user"
            record.criteria = [CriterionResult(RULE["id"], RULE["type"], RULE["description"], "check", "met", True)]
            for turn in range(1, TURNS + 1):
                start = rng.randrange(len(text) - message_bytes)
                answer = text[start : start + message_bytes]
                record.messages += [Message("user", "Hi", turn), Message("assistant", answer, turn, latency_ms=500)]
            journal.write(record)


def measure(command: str, folder: Path) -> float:
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        arguments = [sys.executable, "-m", "evalmatrix", *command.split()]
        process = subprocess.Popen(arguments, cwd=folder, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            output.seek(0)
            sys.exit(f"`{command}` failed: {output.read()[-2_000:]}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    seconds, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    print(f"{command:<50}{peak:6,.0f} MB {seconds:6.1f} s ({cpu:.1f} s of CPU)", flush=True)
    shutil.rmtree(folder / "out", ignore_errors=True)
    return peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=600, help="Of transcripts.")
    parser.add_argument("--message-bytes", type=int, default=10_000, help="The length of each answer.")
    parser.add_argument("--folder", type=Path, help="Where to put the data, which is deleted afterwards.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        folder = Path(scratch)
        # In a process of its own, since a child's peak starts from its parent's.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_store, (folder, options.megabytes, options.message_bytes))
        (folder / "criteria.json").write_text(json.dumps([RULE | {"id": "coupon", "check": {"says": "coupon"}}]))
        return int(max(measure(command, folder) for command in COMMANDS) >= TARGET_MB)


if __name__ == "__main__":
    sys.exit(main())
