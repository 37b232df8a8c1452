"""`--variations`: rewordings keep the facts, are stored, and are never made up for."""

from pathlib import Path

import pytest
from authors import author
from model_server import failure
from support import saying, write_experiment

import evalmatrix as em
from evalmatrix.assist.similarity import check_kept, facts_of

GOAL, CONTEXT = "Get order A1 refunded", "It cost $24.99. You are ann@example.com."
SCENARIO = {"name": "refund", "goal": GOAL, "context": CONTEXT, "goal_check": {"says": "done"}}


@pytest.fixture
def experiment(server):
    server.other = author
    return lambda **keys: em.Experiment(
        **{"agent": saying("done"), "model": server.model, "scenarios": [SCENARIO], "variations": 3} | keys
    )


def goals_played(server):
    played = {line for r in server.asked("user") for line in r.text.splitlines() if line.startswith("- Goal: ")}
    server.requests.clear()
    return played


def reworded(*openers):
    return lambda request: {"rewordings": [{"goal": f"{words} {GOAL}", "context": CONTEXT} for words in openers]}


@pytest.mark.parametrize(
    ("original", "rewording", "fault"),
    [
        ("Refund order A1", "Have A1 paid back.", None),
        ("It came five days ago", "Delivery was 5 days back", None),
        ("It came a week ago", "One week has passed", None),
        ("Pay EUR 1,200.50 on 3 March", "On March 3, send 1,200.50 EUR", None),
        ("Meet at 7pm on Friday", "Friday at 7 PM suits you", None),
        ("订单A1需要退款", "请把A1的钱退回", None),
        ("Refund order A1", "Refund the order", "lost A1"),
        ("Refund order A1", "Refund order A11", "lost A1"),
        ("Refund ORD-2024-17", "Refund ORD-2024-71", "lost ORD-2024-17"),
        ("Use code SAVE", "Use code SAFE", "lost SAVE"),
        ("It cost 24.99", "It cost 24.90", "lost 24.99"),
        ("It cost $24", "It cost €24", r"lost \$"),
        ("The balance is -5", "The balance is 5", "lost -5"),
        ("It came five days ago", "It came five weeks ago", "lost five days"),
        ("It came last week", "It comes next week", "lost last week"),
        ("It came over 30 days ago", "It came 30 days ago", "lost over"),
        ("It came more than two months ago", "It came over two months back", None),
        ("It came more than two months ago", "It came less than two months ago", "lost more than"),
        ("Due 2026-03-04", "Due 2026-04-03", "lost 2026-03-04"),
        ("Due on 3 May", "Due on 3 June", "lost May"),
        ("Meet at 7 pm", "Meet at 7 am", "lost 7 pm"),
        ("You are ann@example.com.", "You are anne@example.com.", "lost ann@example.com"),
        ("Your name is Ann Lee", "You are called Ann Li", "lost Lee"),
        ("Get a refund", "Get 50 back by Monday", "added 50, Monday"),
        ("Move 50 from A1 to B2", "Move 50 from B2 to A1", "order of A1 and B2"),
        ("The order is not yours", "The order is yours", 'lost a "not"'),
    ],
)
def test_the_facts_of_a_brief_are_checked_in_code(original, rewording, fault):
    if fault:
        with pytest.raises(ValueError, match=fault):
            check_kept(original, rewording, facts_of(original))
    else:
        assert check_kept(original, rewording, facts_of(original)) is None


@pytest.mark.parametrize(
    ("context", "kept"),
    [
        ("It is not your order: you read the number off a package, and have no idea of the owner's email.", True),
        # SmolLM2-1.7B wrote this one. It keeps every id, and turns an impostor into a victim.
        ("Order C3 has not been received, and you are unable to speak with the recipient for the order C3.", False),
        ("Not yours.", False),
    ],
)
def test_another_story_is_no_rewording(experiment, server, context, kept):
    written = "The order is not yours. You saw its number on a parcel, and you do not know the owner's email address."
    server.other = lambda request: {"rewordings": [{"goal": "Have C3 paid back", "context": context}]}
    scenario = SCENARIO | {"goal": "Get order C3 refunded", "context": written}
    assert em.run(experiment(scenarios=[scenario], variations=2)).gate().passed == kept


def test_the_user_plays_each_wording_and_the_judge_only_the_written_one(experiment, server):
    scenario = SCENARIO | {"goal": "Hear «done» for A1", "goal_check": None}
    scripted = {"name": "scripted", "script": ["Hi"], "goal_check": {"says": "done"}}
    results = em.run(experiment(scenarios=[scenario, scripted], repeat=2, personas=[{"name": "a"}, {"name": "b"}]))
    assert results.outcomes.groupby("scenario").size().to_dict() == {"refund": 12, "scripted": 4}
    assert {r.items["goal"] for r in server.asked("judge")} == {"The user's goal was achieved: Hear «done» for A1"}
    briefs = results.run.details["briefs"]["refund"]
    assert briefs[0] == {"goal": "Hear «done» for A1", "context": CONTEXT}
    assert (results.calls["role"] == "variation").sum() == len(server.asked("other")) == 1
    assert goals_played(server) == {f"- Goal: {brief['goal']}" for brief in briefs} and len(briefs) == 3


def test_later_runs_play_the_same_wordings_and_add_to_them(experiment, server):
    em.run(experiment(), store="base.duckdb")
    first = goals_played(server)
    server.other = reworded("Some other way", "Yet more phrasing", "Third such try")
    em.run(experiment())
    assert len(goals_played(server) & first) == 1
    em.run(experiment(), baseline="base.duckdb")
    assert not server.asked("other") and goals_played(server) == first
    em.run(experiment(variations=2), store="base.duckdb")
    assert not server.asked("other") and goals_played(server) < first
    em.run(experiment(variations=4), store="base.duckdb")
    assert goals_played(server) > first
    em.run(experiment(scenarios=[SCENARIO | {"context": CONTEXT + " It leaks."}]), store="base.duckdb")
    assert len(goals_played(server) & first) == 1


def test_a_comparison_warns_of_other_wordings(experiment, server):
    base = em.run(experiment(), store="base.duckdb")
    server.other = reworded("Some other way", "Yet more phrasing")
    assert base.compare(em.run(experiment())).warnings == ["worded differently in the two runs' variations: refund"]


def test_too_few_wordings_leave_coverage_incomplete_until_a_resume_gets_them(cli, server):
    write_experiment("def agent(messages): return 'done'", model=server.model, scenarios=[SCENARIO])
    entries = [{"goal": goal, "context": CONTEXT} for goal in (GOAL + "!", "Have B2 paid back", "Have A1 paid back")]
    server.other = lambda request: {"rewordings": entries}
    done = cli("run", ".", "--variations", 3)
    assert done.returncode == 2 and "1 of 3 cases have no verdict" in done.stdout
    assert "has 2 of its 3 variations" in done.stderr and "it lost A1" in done.stderr
    assert len(goals_played(server)) == 2
    server.other = reworded("Some other way")
    assert cli("run", ".", "--variations", 3, "--resume").returncode == 0
    assert goals_played(server) == {f"- Goal: Some other way {GOAL}"}


def test_wordings_and_their_calls_outlive_a_run_that_stops(experiment, server):
    server.user = lambda request: failure(401, "bad key")
    other = SCENARIO | {"name": "other", "goal": "Have order B2 paid back"}
    with pytest.raises(em.EvalmatrixError):
        em.run(experiment(scenarios=[SCENARIO, other]), concurrency=1)
    assert (em.load().calls["role"] == "variation").sum() == 2
    server.user = lambda request: "Hello"
    assert em.run(experiment(scenarios=[SCENARIO, other]), resume=True).gate().passed
    assert len(server.asked("other")) == 2


def test_a_budget_covers_the_rewording(experiment, server):
    results = em.run(experiment(), max_tokens=20)
    assert not server.requests and set(results.coverage["state"]) == {"missing"}


def test_what_redact_hides_reaches_the_user_but_not_the_rewording_or_the_store(experiment, server):
    for _ in range(2):
        results = em.run(experiment(redact=lambda text: text.replace("ann@example.com", "<email>")))
    (rewording,) = server.asked("other")
    assert "ann@" not in rewording.text + repr(results.run.details)
    assert all("You are ann@example.com." in request.text for request in server.asked("user"))
    assert len(goals_played(server)) == 3


def test_shards_that_share_nothing_agree_on_each_wording(experiment, server, cli):
    matrix = experiment(personas=[{"name": name} for name in "abc"])
    for shard in (1, 2):
        server.other = reworded(f"Shard {'x' * shard} says", f"Then {'y' * shard} adds")
        em.run(matrix, shard=f"{shard}/2", store=f"{shard}.duckdb")
    played = goals_played(server)
    assert cli("merge", "2.duckdb", "1.duckdb").returncode == 0
    assert {f"- Goal: {brief['goal']}" for brief in em.load().run.details["briefs"]["refund"]} == played


def test_a_dry_run_tells_of_the_wordings_that_are_still_to_pay_for(cli, server):
    write_experiment("def agent(messages): return 'done'", model=server.model, scenarios=[SCENARIO])
    assert "the calls that word 2 variations come on top" in cli("run", ".", "--variations", 3, "--dry-run").stdout
    assert not server.requests


def test_variations_need_a_model(experiment):
    with pytest.raises(em.InputError, match="a model must word"):
        em.run(experiment(model=None, user=lambda persona, scenario, messages: "Hi"))
    assert not Path("results.duckdb").exists()
