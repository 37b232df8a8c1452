import shutil
import subprocess
import sys
import tarfile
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


def copy_alone():
    shutil.copyfile("results.duckdb", "copy.duckdb")
    return "copy.duckdb"


@pytest.mark.slow
@pytest.mark.parametrize("read_only", [True, False])
def test_a_copy_of_a_locked_store_shows_that_it_lacks_a_run(read_only, cli):
    write_experiment(AGENT, scenarios=SCRIPTED)
    older = em.run(".").run_id
    write_experiment("def agent(messages): return 'Go away'", scenarios=SCRIPTED)
    with notebook(read_only):
        latest = em.run(".").run_id
        copy = copy_alone()
    for command in (["report", "--gate", "--store", copy], ["merge", copy, "--gate", "--store", "merged.duckdb"]):
        done = cli(*command)
        assert (done.returncode, f"lacks its latest run, {latest}" in done.stderr) == (2, True)
    assert em.load(copy, older).gate().passed
    newer = em.run(".", store=copy).run_id
    assert em.load(copy).run_id == newer
    assert cli("runs").returncode == 0  # reading folds the journal
    assert not list(Path("results.duckdb.journal").glob("*.jsonl"))
    assert em.load(copy_alone()).gate().exit_code == 1


@pytest.mark.slow
def test_a_run_is_in_the_store_from_its_start():
    write_experiment(AGENT, scenarios=SCRIPTED, repeat=30)
    older = em.run(".").run_id
    Path("hold").touch()
    with running("run", ".") as process:
        wait_for(lambda: list(Path().glob("waiting-*")) and len(list(Path().glob("*.journal/*.jsonl"))) == 1)
        process.kill()
    copied = em.load(copy_alone())
    assert (copied.run_id != older, copied.gate().exit_code) == (True, 2)


@pytest.mark.slow
def test_a_store_that_must_be_copied_to_be_read_is_copied_once(monkeypatch):
    write_experiment(AGENT, scenarios=SCRIPTED)
    em.run(".")
    copies, copyfile = [], shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: copies.append(copyfile(*paths)))
    with notebook(read_only=False):
        results = em.load()
        assert (len(results.messages), len(list(results.records())), len(copies)) == (2, 1, 1)


def test_a_notebooks_own_connection_keeps_its_settings():
    write_experiment(AGENT, scenarios=SCRIPTED)
    em.run(".")
    query = "SELECT value FROM duckdb_settings() WHERE name IN ('memory_limit', 'threads', 'temp_directory')"
    with duckdb.connect("results.duckdb") as db:
        db.execute("SET memory_limit = '2GiB'; SET threads = 3")
        before = db.execute(query).fetchall()
        assert len(list(em.run(".").records())) == 1
        assert db.execute(query).fetchall() == before


def refuse(*arguments, **options):
    raise PermissionError(13, "Zugriff verweigert")


@pytest.mark.slow
def test_windows_names_a_lock_in_its_own_language_and_refuses_a_copy(monkeypatch):
    write_experiment(AGENT, scenarios=SCRIPTED)
    em.run(".")

    def locked(*arguments, **options):
        raise duckdb.IOException("Cannot open file: Der Prozess kann nicht zugreifen.\nFile is already open in a.exe")

    with monkeypatch.context() as patch:
        patch.setattr(duckdb, "connect", locked)
        patch.setattr(shutil, "copyfile", refuse)
        with pytest.raises(em.EvalmatrixError, match=r"open in another program.*Nothing is lost"):
            em.run(".")
    assert len(em.load(run="all").conversations) == 2


def test_windows_keeps_a_journal_file_that_a_reader_has_open(monkeypatch):
    write_experiment(AGENT, scenarios=SCRIPTED, repeat=2)
    unlink = Path.unlink
    with monkeypatch.context() as patch:
        patch.setattr(
            Path, "unlink", lambda path, **keys: refuse() if path.suffix == ".jsonl" else unlink(path, **keys)
        )
        assert len(em.run(".").messages) == 4
    assert len(em.load().messages) == 4
    assert not list(Path("results.duckdb.journal").glob("*.jsonl"))


def test_a_store_of_an_older_format_is_copied_once_and_left_as_it_is(monkeypatch):
    with tarfile.open(Path(__file__).parent / "fixtures" / "old_store" / "store.tar.xz") as archive:
        archive.extractall(filter="data")
    before = Path("results.duckdb").read_bytes()
    copies, copyfile = [], shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: copies.append(copyfile(*paths)))
    results = em.load()
    assert len(results.messages) == sum(len(record.messages) for record in results.records()) > 0
    assert (len(copies), Path("results.duckdb").read_bytes() == before) == (1, True)
