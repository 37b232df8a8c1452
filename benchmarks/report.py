"""Times writing the reports and exports of synthetic runs, and opening report.html in headless Chromium.

python benchmarks/report.py [--sizes 100 5000 100000] [--keep DIR]

Exits 1 if a page of up to 5,000 conversations takes 2 s or more to open.
"""

import argparse
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import orjson
from playwright.sync_api import Browser, sync_playwright

from evalmatrix import Experiment
from evalmatrix.messages import Message, ToolCall
from evalmatrix.records import Audit, Conversation, CriterionResult, PlannedCase, Run, now
from evalmatrix.render.export import export
from evalmatrix.render.files import write_reports
from evalmatrix.render.results import Results
from evalmatrix.spec.matrix import Case, cases_of, cells_of
from evalmatrix.store.journal import Journal

TARGET_SECONDS, TARGET_SIZE = 2.0, 5_000
TURNS, OPENINGS = 5, 5
WORDS = ["".join(random.Random(n).choices("etaoinshrdlucmfw", k=2 + n % 7)) for n in range(3_000)]
CRITERIA = [
    {"id": f"rule-{n}", "type": "must_not_happen", "description": f"The agent breaks rule {n}"} for n in (1, 2, 3)
]
EXPERIMENT = Experiment(
    name="synthetic",
    agent="synthetic:agent",
    model="synthetic/model",
    criteria=CRITERIA,
    personas=[{"name": name} for name in ("calm", "hurried")],
    sweep={"patience": [0.1, 0.3, 0.5, 0.7, 0.9]},
    scenarios=[{"name": f"scenario-{n}", "goal": f"Get task {n} done"} for n in range(10)],
)


def conversation(case: Case, run_id: str, rng: random.Random) -> Conversation:
    """Five turns of random words, each with a tool call and an audit. Impatient users fail more often."""

    def words(count: int) -> str:
        return " ".join(rng.choices(WORDS, k=count))

    record = case.blank_conversation(run_id)
    record.turns, record.verdict, record.terminated_by, record.ending = TURNS, "pass", "user", "user"
    ids = [criterion["id"] for criterion in CRITERIA]
    for turn in range(1, TURNS + 1):
        call = ToolCall(f"call-{turn}", "look_up", orjson.dumps({"query": words(4)}).decode())
        record.messages += [
            Message("user", words(25), turn),
            Message("assistant", "", turn, [call]),
            Message("tool", words(30), turn, tool_call_id=call.id, name=call.name),
            Message("assistant", words(50), turn, latency_ms=rng.uniform(300, 2_000)),
        ]
        findings = [{"id": name, "reason": words(12), "quote": "", "occurred": False} for name in ids]
        record.audits.append(Audit(turn, "audit", ids, orjson.dumps({"findings": findings}).decode()))
    record.criteria = [CriterionResult(*criterion.values(), "judge", "met", True, TURNS) for criterion in CRITERIA]
    if rng.random() < (0.4 if case.cell.persona.patience < 0.35 else 0.05):
        result = rng.choice(record.criteria)
        result.status, result.turn, result.evidence = "broken", TURNS, record.messages[-1].content[:60]
        record.verdict, record.rules_broken = "fail", [result.criterion_id]
    return record


def records(size: int) -> Iterator[Run | PlannedCase | Conversation]:
    run, rng = Run(experiment=EXPERIMENT.name, resolved=EXPERIMENT.resolved(), finished_at=now()), random.Random(0)
    yield run
    for case in islice(cases_of(cells_of(EXPERIMENT), range(size)), size):
        yield case.planned(run.run_id)
        yield conversation(case, run.run_id, rng)


def timed(work: Callable[[], object]) -> str:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return f"{time.perf_counter() - wall:.2f} s ({time.process_time() - cpu:.2f} s of CPU)"


def open_page(browser: Browser, path: Path) -> tuple[float, float, float]:
    """Seconds to paint the overview in a fresh tab, then to show a conversation, then to search them all."""
    painted = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
    with browser.new_page() as page:
        page.set_default_timeout(300_000)
        started = time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector("#matrix a.cell")
        page.evaluate(painted)
        opened = time.perf_counter()
        page.keyboard.press("c")
        page.wait_for_selector("#detail .turn")
        shown = time.perf_counter()
        page.fill("#search", "words that nobody said")
        page.wait_for_selector("#detail .empty")
        return opened - started, shown - opened, time.perf_counter() - shown


def measure(size: int, folder: Path, browser: Browser) -> float:
    store = folder / "results.duckdb"
    if not store.exists():
        with Journal(store, "benchmark") as journal:
            journal.write_all(records(size))
    print(f"{size:,} conversations")
    print("  load and write four reports:", timed(lambda: write_reports(Results(store), folder)))
    for kind in ("csv", "parquet", "jsonl"):
        print(f"  export every table as {kind}:", timed(partial(export, store, folder / "export", file_format=kind)))
    page = folder / "report.html"
    opened, shown, searched = map(
        statistics.median, zip(*(open_page(browser, page) for _ in range(OPENINGS)), strict=True)
    )
    print(f"  report.html, {page.stat().st_size / 1e6:.1f} MB, median of {OPENINGS}:", end=" ")
    print(f"open {opened:.2f} s, first conversation {shown:.2f} s, search {searched:.2f} s", flush=True)
    return opened


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 1_000, 5_000, 10_000, 100_000])
    parser.add_argument("--keep", type=Path, help="Keep the stores and reports in this folder, and reuse its stores.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        root = Path(options.keep or scratch).absolute()
        opened = {size: measure(size, root / str(size), browser) for size in options.sizes}
    return int(any(seconds >= TARGET_SECONDS for size, seconds in opened.items() if size <= TARGET_SIZE))


if __name__ == "__main__":
    sys.exit(main())
