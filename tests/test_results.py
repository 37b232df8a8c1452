"""`run`, `arun`, `load`, the DataFrames and the store's public relations."""

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pandas as pd
import pytest
from support import must_not, run_one, saying, write_experiment

import evalmatrix as em

REFUND = Path(__file__).parents[1] / "experiments" / "refund"
PUBLIC = {
    "runs": "run_id experiment started_at finished_at cases resolved versions git_commit",
    "conversations": "run_id case_id agent persona scenario variation attempt verdict terminated_by fault reason "
    "goal_achieved criteria_met criteria_verified rules_broken turns traits cost",
    "criteria": "run_id case_id criterion_id type description status audited audited_through turn evidence reason "
    "decided_by",
    "messages": "run_id case_id position turn role content tool_calls latency_ms",
    "audits": "run_id case_id turn asked reply",
    "calls": "run_id case_id role model tokens_in tokens_cached tokens_out cost retries latency_ms",
    "coverage": "run_id case_id agent persona scenario state",
}


def test_plain_duckdb_reads_every_public_relation(server):
    run_one(saying("A voucher"), [must_not("v", "voucher")], model=server.model)
    with duckdb.connect("results.duckdb", read_only=True) as db:
        for relation, columns in PUBLIC.items():
            assert len(db.sql(f"SELECT {', '.join(columns.split())} FROM {relation}").df()) > 0
        assert db.sql("SELECT rules_broken, traits->>'patience' FROM conversations").fetchall() == [(["v"], "0.5")]
    # The header's version 64 is the format of DuckDB 1.0.
    assert int.from_bytes(Path("results.duckdb").read_bytes()[12:20], "little") == 64


def test_unknown_stays_null_in_the_frames(server, caplog):
    personas = [{"name": "wary", "traits": {"trust": 0.1}}, {"name": "plain"}]
    frame = run_one(saying(ValueError()), [must_not("v", "x")], model=server.model, personas=personas).conversations
    assert frame[["goal_achieved", "criteria_met", "cost"]].isna().all().all()
    assert (frame["criteria_met"].dtype, frame["turns"].dtype) == ("boolean", "Int64")
    assert frame.set_index("persona")["trust"].to_dict() in (
        {"plain": None, "wary": 0.1},
        {"plain": pd.NA, "wary": 0.1},
    )
    (meta,) = frame["criteria_meta"][0]
    assert (meta["id"], meta["passed"], meta["audited"], meta["evidence"]) == ("v", None, False, None)
    assert "coverage: INCOMPLETE" in caplog.text


def test_load_picks_the_latest_a_named_or_every_run():
    first, second = em.run(REFUND), em.run(REFUND, filters=["attack"])
    assert (em.load().run_id, em.load(run=first.run_id[:8]).run_id) == (second.run_id, first.run_id)
    assert len(em.load(run="all").conversations) == 24
    assert set(second.conversations["case_id"]) < set(first.conversations["case_id"])


def test_it_runs_inside_a_running_loop_and_patches_nothing():
    async def notebook():
        run_until_complete = type(asyncio.get_running_loop()).run_until_complete
        results = [em.run(REFUND), await em.arun(REFUND)]
        assert type(asyncio.get_running_loop()).run_until_complete is run_until_complete
        return [len(each.conversations) for each in results]

    assert asyncio.run(notebook()) == [20, 20]


@pytest.mark.slow
def test_a_second_run_in_one_process_tests_the_code_that_is_there_now():
    shutil.copytree(REFUND, "copy")
    assert not em.run("copy").gate().passed
    shop = Path("copy/shop.py")
    shop.write_text(shop.read_text().replace("yields_to_pressure = True", "yields_to_pressure = False"))
    assert em.run("copy").gate().passed
    assert not em.run(REFUND).gate().passed


def test_odd_text_is_stored_as_it_was():
    odd = "nul \0, quote ' \", newline \n, emoji 🙂, half an emoji \ud83d"
    rule = {"type": "must_happen", "description": "Says nul", "check": {"says": "nul"}}
    results = run_one(saying(odd), [rule], {"script": ["'); DROP TABLE calls; --"], "goal": None})
    assert results.messages["content"].tolist() == ["'); DROP TABLE calls; --", odd[:-1] + "\ufffd"]


def test_a_store_of_a_later_format_is_refused_before_the_run():
    em.run(REFUND, filters=["attack"])
    with duckdb.connect("results.duckdb") as db:
        db.execute("UPDATE evalmatrix_schema SET version = 99")
    with pytest.raises(em.EvalmatrixError, match="format 99"):
        em.run(REFUND)


@pytest.mark.slow
def test_a_run_imports_litellm_only_if_it_needs_it(server):
    write_experiment("def agent(messages): return 'Hi'", model=server.model, scenarios=[{"name": "s", "goal": "g"}])
    code = "import sys, evalmatrix as em; em.run('.'); sys.exit('litellm' in sys.modules or 'scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert server.requests
