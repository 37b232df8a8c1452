"""CPU time of each file reader at several sizes: python benchmarks/formats.py [RECORDED_FILE ...]"""

import csv
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import openpyxl

from evalmatrix.files.entries import load_scenarios
from evalmatrix.files.recorded import load_recorded

SIZES = (100, 10_000, 100_000)
CALL = {"id": "c", "function": {"name": "find", "arguments": '{"id": "A1"}'}}
TURN = [
    {"role": "user", "content": "Where is order A1?"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "shipped"},
    {"role": "assistant", "content": "It has shipped."},
]


def write_files(folder: Path, size: int) -> None:
    names = [f"s{number}" for number in range(size)]
    rule = {"type": "must_happen", "description": "Apologises"}
    scenarios = [{"name": name, "goal": "Get a refund", "criteria": [rule]} for name in names]
    (folder / "scenarios.json").write_text(json.dumps(scenarios))
    (folder / "scenarios.yaml").write_text("".join(f"- {json.dumps(entry)}\n" for entry in scenarios).replace('"', ""))
    points = ({"persona": {"name": "p"}, "scenario": entry} for entry in scenarios)
    (folder / "scenarios-evaluatorq.jsonl").write_text("\n".join(map(json.dumps, points)))
    (folder / "log.jsonl").write_text("\n".join(json.dumps({"id": name, "messages": TURN * 2}) for name in names))
    (folder / "log.csv").write_text("input,output\n" + "Where is order A1?,It has shipped.\n" * size)
    rows = [["name", "goal", "must happen"], *([name, "Get a refund", "Apologises"] for name in names)]
    with (folder / "scenarios.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in rows:
        sheet.append(row)
    book.save(folder / "scenarios.xlsx")


def report(load: Callable[[Path], list], path: Path) -> None:
    start = time.process_time()
    count = len(load(path))
    print(f"{path.name:34} {count:>8,} entries {time.process_time() - start:8.3f} s")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        report(load_recorded, Path(argument))
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), size)
            for path in sorted(Path(folder).iterdir()):
                report(load_recorded if path.stem == "log" else load_scenarios, path)
