import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pytest
from processes import running, wait_for
from support import write_experiment

import evalmatrix as em

GREETS = {"id": "greets", "type": "must_happen", "description": "Greets", "check": {"says": "Hello"}}
SCRIPTED = [{"name": "s", "script": ["Hi"], "criteria": [GREETS]}]
# While the file `hold` exists, every turn after the twentieth waits.
AGENT = """
import asyncio, itertools, os
count = itertools.count()

async def agent(messages):
    late = next(count) >= 20
    while late and os.path.exists("hold"):
        open(f"waiting-{os.getpid()}", "w").close()
        await asyncio.sleep(0.02)
    return "Hello"
"""


@contextmanager
def notebook(read_only):
    code = f"import duckdb; db = duckdb.connect('results.duckdb', read_only={read_only}); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield
        process.communicate(b"\n")


def stored():
    with duckdb.connect("results.duckdb", read_only=True) as db:
        return db.sql("SELECT count(*) FROM conversations").fetchall()[0][0]


@pytest.mark.slow
def test_two_runs_at_once_lose_nothing_and_can_be_watched():
    write_experiment(AGENT, scenarios=SCRIPTED, repeat=30)
    Path("hold").touch()
    with running("run", ".") as first, running("run", ".") as second:
        wait_for(lambda: len(list(Path().glob("waiting-*"))) == 2 and len(em.load(run="all").conversations) == 40)
        so_far = em.load()
        assert (so_far.run.finished_at, len(so_far.coverage), so_far.gate().exit_code) == (None, 30, 2)
        Path("hold").unlink()
        while first.poll() is None or second.poll() is None:
            assert 40 <= len(em.load(run="all").conversations) <= 60
        assert (first.returncode, second.returncode) == (0, 0)
    assert len(so_far.messages) == 40  # what was loaded stays as it was
    assert list(em.load(run="all").conversations.groupby("run_id").size()) == [30, 30]


@pytest.mark.slow
@pytest.mark.parametrize("read_only", [True, False])
def test_a_notebook_that_holds_the_file_delays_the_fold_and_loses_nothing(read_only, caplog):
    write_experiment(AGENT, scenarios=SCRIPTED, repeat=2)
    em.run(".")
    with notebook(read_only):
        results = em.run(".", shard="1/1")
        assert len(results.outcomes) == 2
        if read_only:
            em.merge(["results.duckdb"], store="merged.duckdb")
            assert len(em.load("merged.duckdb", "all").messages) == 8
    assert "The store is locked" in caplog.text
    assert stored() == 2
    em.run(".")
    assert stored() == 6
    assert not list(Path("results.duckdb.journal").glob("*.jsonl"))


@pytest.mark.parametrize("read_only", [pytest.param(True, marks=pytest.mark.slow), False])
def test_a_connection_in_the_same_notebook_loses_nothing(read_only):
    write_experiment(AGENT, scenarios=SCRIPTED, repeat=2)
    em.run(".")
    with duckdb.connect("results.duckdb", read_only=read_only):
        assert len(em.run(".").messages) == 4
    assert len(em.load(run="all").conversations) == 4


def test_an_empty_file_is_only_a_name_for_the_store():
    write_experiment(AGENT, scenarios=SCRIPTED)
    Path("results.duckdb").touch()
    assert em.run(".").gate().passed
    assert stored() == 1
