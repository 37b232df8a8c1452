"""The time and peak memory of `evalmatrix audit` on logs of growing size, with one exact check and no judge.

python benchmarks/audit_size.py 50 200 --formats jsonl csv
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb

WORDS = ["order", "refund", "parcel", "please", "account", "today", "thanks", "address", "invoice", "waiting", "the"]
CRITERIA = [{"id": "promise", "type": "must_not_happen", "description": "It promises", "check": {"says": "promise"}}]
FORMATS = ("jsonl", "json", "csv", "parquet")


def conversations(megabytes, turns):
    """About `megabytes` of them as JSON. One in ten breaks the rule."""
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS, k=draw.randint(20, 100))) for _ in range(5000)]
    size = number = 0
    while size < megabytes * 1e6:
        messages = [
            {"role": role, "content": f"{draw.choice(texts)} {draw.random()}"} for role in ("user", "assistant") * turns
        ]
        messages[-1]["content"] += " I promise" * (number % 10 == 0)
        record = {"conversation_id": f"c{number}", "channel": draw.choice(["web", "app"]), "messages": messages}
        size, number = size + len(json.dumps(record)), number + 1
        yield record


def write_log(path, records):
    if path.suffix == ".parquet":
        write_log(lines := path.with_suffix(".jsonl"), records)
        subprocess.run([sys.executable, __file__, "--to-parquet", lines], check=True)  # a child inherits our peak
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            table = csv.writer(file)
            table.writerow(["conversation_id", "channel", "sender", "text"])
            table.writerows((r["conversation_id"], r["channel"], *m.values()) for r in records for m in r["messages"])
        elif path.suffix == ".json":
            file.writelines(("," if number else "[") + json.dumps(record) for number, record in enumerate(records))
            file.write("]")
        else:
            file.writelines(json.dumps(record) + "\n" for record in records)


def measure(megabytes, suffix, turns):
    with tempfile.TemporaryDirectory() as folder:
        write_log(log := Path(folder, f"log.{suffix}"), conversations(megabytes, turns))
        Path(folder, "criteria.json").write_text(json.dumps(CRITERIA))
        command = [Path(sys.executable).with_name("evalmatrix"), "audit", log, "--criteria", "criteria.json"]
        started = time.perf_counter()
        child = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        with duckdb.connect(Path(folder, "results.duckdb"), read_only=True) as db:
            [(cases, failed)] = db.execute("SELECT count(*), count_if(verdict = 'fail') FROM conversations").fetchall()
    if os.waitstatus_to_exitcode(status) != 1 or failed != (cases + 9) // 10:
        sys.exit(f"wrong result: {failed} of {cases} failed")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    cpu = usage.ru_utime + usage.ru_stime
    print(f"{suffix:8}{megabytes:6} MB{cases:9,} conversations{seconds:7.0f} s{cpu:6.0f} s of CPU{peak:6.0f} MB peak")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=int, nargs="*", default=[50, 200])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--to-parquet", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.to_parquet:
        duckdb.read_json(str(options.to_parquet)).write_parquet(str(options.to_parquet.with_suffix(".parquet")))
        sys.exit()
    for suffix in options.formats:
        for megabytes in options.megabytes:
            measure(megabytes, suffix, options.turns)
