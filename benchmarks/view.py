"""Times `evalmatrix view` on a synthetic run, in headless Chromium.

python benchmarks/view.py [--size 100000] [--keep DIR]

Each of three fresh servers is opened as a person would: the list of runs, two seconds to read it, and then the run.
It is also opened at once, with no such pause. Exits 1 if the run takes 2 s or more to open after the pause.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright
from report import records

from evalmatrix.store.journal import Journal

TARGET_SECONDS, OPENINGS, PAUSE = 2.0, 3, 2.0
OPENED = "open the run"


@contextmanager
def timed(seconds: list[float]) -> Iterator[None]:
    started = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - started)


def visit(browser: Browser, store: Path, times: dict[str, list[float]], *, at_once: bool) -> None:
    command = [sys.executable, "-m", "evalmatrix", "view", "--store", str(store)]
    with browser.new_page() as page, subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        page.set_default_timeout(300_000)
        try:
            with timed(times["start the server"]):
                address = server.stdout.readline().strip()
            if at_once:
                with timed(times["open the run at once"]):
                    page.goto(f"{address}run?run=latest")
                    page.wait_for_selector("#matrix a.cell")
                return
            with timed(times["list the runs"]):
                page.goto(address)
            time.sleep(PAUSE)
            with timed(times[OPENED]):
                page.click("#runs a")
                page.wait_for_selector("#matrix a.cell")
            with timed(times["list its cases, and show the first"]):
                page.click("#to-list")
                page.wait_for_selector("#detail .turn")
            with timed(times["show another"]):
                shown = page.query_selector("#detail .conversation")
                page.keyboard.press("j")
                shown.wait_for_element_state("hidden")
            with timed(times["search them all"]):
                page.fill("#search", "words that nobody said")
                page.wait_for_selector("#detail .empty")
        finally:
            server.terminate()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="Keep the store in this folder, and reuse it. report.py's will do.")
    options = parser.parse_args()
    times: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        store = Path(options.keep or scratch, str(options.size), "results.duckdb").absolute()
        if not store.exists():
            with Journal(store, "benchmark") as journal:
                journal.write_all(records(options.size))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for at_once in (False, True) * OPENINGS:
            visit(browser, store, times, at_once=at_once)
    print(f"{options.size:,} conversations, medians")
    for step, seconds in times.items():
        print(f"  {step}: {statistics.median(seconds):.2f} s")
    return int(statistics.median(times[OPENED]) >= TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
