"""Whatever happens to some lines of a journal, each of the others is read, and read once."""

import json
import os
import random
from pathlib import Path

import pytest
from support import must_not, saying

import evalmatrix as em
from evalmatrix.store.journal import Journal
from evalmatrix.store.reader import querying
from evalmatrix.store.rebuild import read_runs

SEEDS = int(os.environ.get("EVALMATRIX_JOURNAL_SEEDS", "3"))
ODD = [
    *(b"null", b"5", b"[]", b"{}", b'"text"', b"[" * 5000 + b"]" * 5000, b'{"other":{"run_id":"r"}}', b'{"run":null}'),
    *(b'{"conversation":5}', b'{"conversation":{}}', b'{"planned":[1]}', b'{"conversation":{"run_id":"r"}}'),
]


def overwritten(line, draw, byte):
    start = draw.randrange(len(line))
    return line[:start] + byte * draw.randint(1, 40) + line[start + draw.randint(1, 40) :]


KEEPING = [
    lambda line, draw: [line],
    lambda line, draw: [line, line],
    lambda line, draw: [line, line.replace(b'"recorded_at":"2', b'"recorded_at":"3')],
    lambda line, draw: [line + b"\r", b""],
    lambda line, draw: [draw.choice(ODD), line],
]
LOSING = [
    lambda line, draw: [line[: draw.randrange(1, len(line))]],
    lambda line, draw: [line[draw.randrange(1, len(line)) :]],
    lambda line, draw: [line[: draw.randrange(1, len(line))] + line],
    lambda line, draw: [overwritten(line, draw, b"\0")],
    lambda line, draw: [overwritten(line, draw, b"\xff")],
    lambda line, draw: [line.replace(b'{"conversation"', b'{"conversatiom"')],
]


def play_into(store, repeat=1):
    rule = must_not("voucher", "voucher") | {"check": {"says": "voucher"}}
    scenario = {"name": "only", "script": ["Hi"], "criteria": [rule]}
    return em.run(em.Experiment(agent=saying("Caf\u00e9"), scenarios=[scenario], repeat=repeat), store=store)


@pytest.fixture
def lines():
    """The journal of a run of 60 conversations: the run's own line, and then one for each."""
    conversations = list(play_into("results.duckdb", 60).records())
    with querying(Path("results.duckdb")) as db:
        runs = read_runs(db)
    Path("copy.duckdb").mkdir()  # nothing can be folded into it, so the journal stays
    with Journal(Path("copy.duckdb"), "owner") as journal:
        journal.write_all([*runs, *conversations])
    return next(Path("copy.duckdb.journal").glob("*.jsonl")).read_bytes().splitlines()


def left_behind(store, data):
    """As by a run that was killed."""
    Path(f"{store}.journal").mkdir()
    Path(f"{store}.journal/owner.1.jsonl").write_bytes(data)


def stored(store, run_id):
    with querying(Path(store)) as db:
        cases = db.execute("SELECT case_id FROM conversations WHERE run_id = ?", [run_id]).fetchall()
        messages = db.execute("SELECT content FROM messages WHERE run_id = ?", [run_id]).fetchall()
        assert db.execute("FROM executions WHERE execution_id IS NULL").fetchall() == []
    assert sorted(messages) == [("Caf\u00e9",)] * len(cases) + [("Hi",)] * len(cases)
    return sorted(case_id for (case_id,) in cases)


def test_every_whole_record_is_read_once_and_a_damaged_file_is_kept(lines):
    run_id = json.loads(lines[0])["run"]["run_id"]
    for seed in range(SEEDS):
        draw, written, whole, store = random.Random(seed), lines[:1], [], f"{seed}.duckdb"
        for line in lines[1:]:
            change = draw.choice(KEEPING + LOSING)
            written += change(line, draw)
            whole += [json.loads(line)["conversation"]["case_id"]] * (change in KEEPING)
        left_behind(store, b"\n".join([*written, lines[1][:50]]))
        assert stored(store, run_id) == sorted(whole)
        assert len(em.load(store).conversations) == len(whole)
        play_into(store)
        assert stored(store, run_id) == sorted(whole)
        assert [file.suffix for file in Path(f"{store}.journal").glob("owner.1.*")] == [".damaged"]


@pytest.mark.parametrize(("end", "kept"), [(b"", False), (b'\n{"conversation":{"ru', False), (b"\n[]\n", True)])
def test_a_torn_last_line_is_no_damage_but_a_line_that_is_no_record_is(lines, end, kept):
    left_behind("killed.duckdb", b"\n".join(lines) + end)
    play_into("killed.duckdb")
    assert len(stored("killed.duckdb", json.loads(lines[0])["run"]["run_id"])) == 60
    assert any(Path("killed.duckdb.journal").glob("owner.1.*")) == kept


def test_many_small_journals_are_folded_together_and_only_the_damaged_one_is_kept(lines):
    play_into("many.duckdb")
    for number, line in enumerate(lines):
        end = b"\n[]\n" if number == 7 else b'\n{"conversation":{"ru'
        Path(f"many.duckdb.journal/owner{number}.1.jsonl").write_bytes(line + end)
    assert len(stored("many.duckdb", json.loads(lines[0])["run"]["run_id"])) == 60
    assert [file.name for file in Path("many.duckdb.journal").glob("*.1.*")] == ["owner7.1.damaged"]
