"""CPU time of `harden` (without a model) and `replay`, on stores of several sizes.

python benchmarks/improve_speed.py 100 10000 100000
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import evalmatrix as em
from evalmatrix.files.starter import write_starter
from evalmatrix.records import PlannedCase, new_id
from evalmatrix.spec.matrix import case_id
from evalmatrix.store.journal import Journal


def fill(store: Path, played: em.Results, size: int) -> None:
    """Copies of the played conversations, as further attempts."""
    originals = list(played.records())
    with Journal(store, played.run_id) as journal:
        journal.write(played.run)
        for number in range(size):
            c, attempt = originals[number % len(originals)], number // len(originals)
            id_ = case_id(c.agent, c.persona, c.scenario, 0, attempt)
            copy = replace(c, attempt=attempt, case_id=id_, execution_id=new_id())
            journal.write_all([PlannedCase(**{name: getattr(copy, name) for name in PlannedCase.__slots__}), copy])


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_starter(folder)
        played = em.run(folder, store=folder / "played.duckdb")
        case = played.outcomes.query("verdict == 'fail'")["case_id"].iloc[0]
        em.harden(played)  # imports are not timed
        for size in map(int, sys.argv[1:]):
            fill(store := folder / f"{size}.duckdb", played, size)
            started = time.process_time()
            em.harden(store=store)
            hardened = time.process_time()
            em.replay(case, store=store)
            print(f"{size:>9,}: harden {hardened - started:.2f} s, replay {time.process_time() - hardened:.2f} s")


if __name__ == "__main__":
    main()
