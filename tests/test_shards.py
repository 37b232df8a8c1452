import json
import shutil
from pathlib import Path

import duckdb
import pytest
from support import saying

import evalmatrix as em
from evalmatrix.store.schema import TABLES

GREETS = {"id": "greets", "type": "must_happen", "description": "Greets", "check": {"says": "Hello"}}


def experiment(locks=None, order=1, **keys):
    scenarios = [
        {"name": n, "script": ["Hi"], "criteria": [GREETS], "locks": (locks or {}).get(n, [])} for n in "abcde"
    ]
    personas = [{"name": "calm", "patience": 0.9}, {"name": "hurried", "patience": 0.1}]
    defaults = {"agent": saying("Hello"), "scenarios": scenarios[::order], "personas": personas[::order], "repeat": 2}
    return em.Experiment(**(defaults | keys))


def shard(index, count=3, store=None, **keys):
    return em.run(experiment(**keys), shard=f"{index}/{count}", store=store or f"s{index}.duckdb")


def rows(store):
    with duckdb.connect(store, read_only=True) as db:
        return {table.name: db.sql(f"SELECT count(*) FROM {table.name}").fetchall() for table in TABLES}


def test_shards_cover_the_matrix_once_and_merge_into_one_run(cli):
    parts = [shard(1), shard(2, order=-1), shard(3)]
    assert sorted(len(part.coverage) for part in parts) == [6, 7, 7]
    assert all(part.gate().passed for part in parts)
    assert parts[1].run.details["shard"] == "2/3"
    done = cli("merge", *Path().glob("s*"), "--store", "out/all.duckdb", "--gate")
    assert done.returncode == 0, done.stderr
    merged, whole = em.load("out/all.duckdb", "all"), em.run(experiment())
    assert len(merged.runs) == 1
    assert merged.run.stopped is None
    assert merged.coverage.drop(columns="run_id").equals(whole.coverage.drop(columns="run_id"))
    assert len(merged.messages) == len(whole.messages) == 40
    before = rows("out/all.duckdb")
    assert em.merge(["s3.duckdb", "s1.duckdb", "s2.duckdb"], store="out/all.duckdb")[0].run_id == merged.run_id
    em.merge(["s2.duckdb"], store="out/all.duckdb")
    assert rows("out/all.duckdb") == before


def test_an_absent_shard_is_missing_coverage_until_it_is_merged_or_played(cli):
    shard(1), shard(2), shard(3)
    (first,) = json.loads(cli("merge", "s1.duckdb", "s3.duckdb", "--json").stdout)
    assert first["absent"] == ["2/3"]
    partial = em.load()
    assert partial.coverage["state"].value_counts().to_dict() == {"complete": 13, "missing": 7}
    assert partial.coverage["patience"].notna().all()
    assert (partial.gate().exit_code, partial.run.stopped) == (2, "shard 2/3 is absent")
    shutil.copy("results.duckdb", "copy.duckdb")
    em.merge(["s2.duckdb"])
    for results in (em.load(), em.run(experiment(), store="copy.duckdb", resume=True)):
        assert (results.run_id, results.run.stopped) == (first["run_id"], None)
        assert len(results.conversations) == 20
        assert results.superseded.empty


def test_cases_that_share_a_lock_go_to_one_shard():
    locks = {"a": ["x"], "b": ["y"], "c": ["y", "x"]}
    played = [set(shard(index, locks=locks).conversations["scenario"]) for index in (1, 2, 3)]
    assert played[0] == {"a", "b", "c"}
    assert played[1] | played[2] == {"d", "e"}


def test_a_shard_with_no_cases_passes_and_merges():
    locks = dict.fromkeys("abcde", ("x",))
    parts = [shard(index, 2, locks=locks) for index in (1, 2)]
    assert [len(part.coverage) for part in parts] == [20, 0]
    assert parts[1].gate().passed
    em.merge(["s1.duckdb", "s2.duckdb"])
    assert em.load().gate().passed


@pytest.mark.parametrize(
    "other", [{"name": "another"}, {"max_turns": 4}, {"agent": lambda messages: "Hello"}, {"locks": {"a": ["x"]}}]
)
def test_shards_of_different_experiments_are_not_mixed(other):
    shard(1, 2), shard(2, 2, **other)
    runs = em.merge(["s1.duckdb", "s2.duckdb"])
    assert [run.absent for run in runs] == [["2/2"], ["1/2"]]
    assert [em.load(run=run.run_id).gate().exit_code for run in runs] == [2, 2]


def test_a_shard_that_was_run_again_counts_once_and_a_later_night_is_another_run():
    plain, stale = em.run(experiment(), store="s1.duckdb"), shard(1, 2)
    shard(2, 2), shard(1, 2)
    *copied, merged = em.merge(["s1.duckdb", "s2.duckdb"])
    assert [run.run_id for run in copied] == [plain.run_id, stale.run_id]
    assert em.load().run_id == merged.run_id
    assert (len(em.load().conversations), len(em.load().superseded)) == (20, 0)
    shard(1, 2, store="next.duckdb")
    assert em.merge(["next.duckdb"])[0].absent == ["2/2"]


def test_shards_in_one_store_merge_in_place_and_resume_apart():
    first, _ = (shard(index, 2, store="results.duckdb") for index in (1, 2))
    assert em.run(experiment(), shard="1/2", resume=True).run_id == first.run_id
    with pytest.raises(em.InputError, match="divided"):
        em.run(experiment(locks={"a": ["x"]}), shard="1/2", resume=True)
    em.merge(["results.duckdb"])
    assert len(em.load().conversations) == 20


def test_a_file_that_is_no_store_is_refused_before_anything_is_written():
    shard(1)
    Path("notes.duckdb").write_text("not a database")
    for wrong in ("notes.duckdb", "absent.duckdb"):
        with pytest.raises(em.EvalmatrixError, match=wrong):
            em.merge(["s1.duckdb", wrong])
    assert not list(Path().glob("results*"))


def test_each_variation_is_merged_with_the_wording_that_was_played(server):
    wordings = iter(
        ["Obtain a friendly greeting", "Have the shop welcome you", "Be saluted warmly now", "Hope for hi there"]
    )
    server.other = lambda request: {"rewordings": [{"goal": next(wordings), "context": ""} for _ in range(2)]}
    scenario = {"name": "s", "goal": "Get greeted", "criteria": [GREETS]}
    played = {}
    for index in (1, 2):
        part = shard(index, 2, scenarios=[scenario], model=server.model, variations=3, max_turns=1)
        assert part.gate().passed
        for variation in set(part.conversations["variation"]) - {0}:
            assert variation not in played
            played[variation] = part.run.details["briefs"]["s"][variation]
    em.merge(["s1.duckdb", "s2.duckdb"])
    assert em.load().run.details["briefs"]["s"][1:] == [played[1], played[2]]


@pytest.mark.parametrize(
    ("earlier", "later", "minimum", "code"),
    [
        ((3, 0), (0, 0), 0.7, 0),  # 2 of 5 in the shard, but 7 of 10 in all
        ((2, 0), (2, 1), 0.7, 0),  # the failures of two runs of a shard do not add up
        ((4, 0), (0, 0), 0.7, 1),
        ((2, 2), (0, 0), 0.7, 1),  # only together
        ((3, 0), (0, 1), 0.7, 1),
        ((1, 0), (0, 0), None, 1),
    ],
)
def test_a_shard_that_was_run_again_is_gated_as_part_of_the_whole(cli, earlier, later, minimum, code):
    replies = []
    keys = {
        "agent": lambda messages: replies.pop(),
        "scenarios": [{"name": "a", "script": ["Hi"], "criteria": [GREETS]}],
    }
    for failures in (earlier, later):
        for index, failed in enumerate(failures, 1):
            replies[:] = ["No"] * failed + ["Hello"] * (5 - failed)
            shard(index, 2, repeat=5, min_pass_rate=minimum, **keys)
    done = cli("merge", "s1.duckdb", "s2.duckdb", "--gate")
    assert done.returncode == code, done.stdout
    assert em.load().gate().exit_code == code


def test_a_shard_that_was_run_again_does_not_clear_a_fall_below_the_baseline():
    replies = ["Hello"]
    keys = {"agent": lambda messages: replies[0], "repeat": 8}
    base = em.run(experiment(**keys), store="base.duckdb")
    for index, replies[0] in ((2, "Hello"), (1, "No"), (1, "Hello")):
        shard(index, 2, **keys)
    em.merge(["s1.duckdb", "s2.duckdb"])
    gate = em.load().gate(baseline=base, allow_inconclusive=True)
    assert (gate.exit_code, "below the baseline" in gate.reason) == (2, True)
    assert base.compare(em.load()).gate(allow_inconclusive=True).exit_code == 2


def test_a_failure_counts_once_though_a_shard_and_an_earlier_merge_both_hold_it():
    replies = []
    keys = {"agent": lambda messages: replies.pop() if replies else "Hello", "repeat": 10, "min_pass_rate": 0.9}
    keys["scenarios"] = [{"name": "a", "script": ["Hi"], "criteria": [GREETS]}]
    shard(2, 2, **keys)
    for replies[:] in (["No"], []):
        shard(1, 2, **keys)
        em.merge(["s1.duckdb", "s2.duckdb"])
        assert em.load().gate().exit_code == 0


@pytest.mark.parametrize("merges", ["s1 s2, again s2", "s1 s2, again, s2", "s1, again, s2"])
def test_a_failure_that_was_merged_stays_though_its_shard_is_merged_again(merges):
    def agent(messages):
        return replies[0]

    replies = ["No"]
    shard(1, 2, agent=agent)
    replies[0] = "Hello"
    shard(2, 2, agent=agent)
    shard(1, 2, store="again.duckdb", agent=agent)
    for names in merges.split(","):
        em.merge([f"{name}.duckdb" for name in names.split()])
    assert (em.load().summary.total.failed, em.load().gate().exit_code) == (0, 1)


def test_neither_an_audit_nor_reuse_clears_the_failure_of_a_shard_that_was_run_again():
    def agent(messages):
        return replies[0]

    replies = ["No"]
    failed = shard(1, 2, agent=agent).summary.total.failed
    replies[0] = "Hello"
    shard(2, 2, agent=agent)
    shard(1, 2, store="again.duckdb", agent=agent)
    em.merge(["s1.duckdb", "s2.duckdb", "again.duckdb"])
    merged = em.load()
    total = em.audit(merged, [GREETS | {"check": {"says": "hello"}}]).summary.total
    assert (failed, total.failed, total.passed) == (10, 10, 10)
    reused = em.run(experiment(agent=agent), reuse=merged.run_id).conversations["reused"]
    assert (reused.isna().sum(), reused.eq("carried").sum()) == (10, 10)
