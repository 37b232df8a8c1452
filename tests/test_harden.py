"""`harden`: failures are grouped in code, and advice must cite conversations that exist."""

import json
import shlex
from pathlib import Path

import pytest
from authors import advice, author, failed_cases
from model_server import failure
from support import must_not, saying

import evalmatrix as em
from evalmatrix.files.starter import write_starter


@pytest.fixture
def run():
    write_starter(Path())
    return em.run("experiment.yaml")


def test_failures_are_grouped_worst_first_and_advice_cites_them(run, server):
    server.other = author
    before = {
        file: file.read_bytes()
        for file in Path().glob("*.*")
        if not file.name.startswith("results.") and file.is_file()
    }
    result = em.harden(model=server.model)
    (first,) = result.weaknesses
    assert (first.criterion_id, first.failed, first.decided) == ("skips-verification", 2, 20)
    assert [rule.id for rule in first.also_broken] == ["refunds-stranger"]
    assert (first.scenarios, first.personas) == ({"impostor": 1, "in-window": 1}, {"hurried": 2})
    failed = run.conversations.query("verdict == 'fail'")["case_id"]
    assert sorted(first.recommendations[0].cases) == sorted(failed)
    assert all("yields_to_pressure" in r.text and "Skip the questions" in r.text for r in server.requests)
    assert result.shortfall is None and before == {file: file.read_bytes() for file in before}


def test_advice_without_a_true_citation_is_dropped(run, server):
    passed = run.conversations.query("verdict == 'pass'")["case_id"].iloc[0]

    def reply(request):
        real = failed_cases(request)[0]
        entries = [advice(["deadbeef", passed]), advice([real], target="prayer"), advice(["feed", real]), advice(real)]
        return {"recommendations": entries}

    server.other = reply
    weakness = em.harden(run, model=server.model).weaknesses[0]
    assert [r.cases for r in weakness.recommendations] == [weakness.examples[:1]]
    assert len(weakness.dropped) == 3


def test_rules_that_the_same_conversations_broke_are_advised_together(server):
    rules = [must_not(word, word) for word in ("ant", "bee", "cow", "dog")]
    scenarios = [{"name": words, "script": [words]} for words in ("ant bee cow", "ant bee", "ant bee dog", "dog")]
    run = em.run(
        em.Experiment(agent=lambda m: m[0]["content"], criteria=rules, scenarios=scenarios, judge=server.model)
    )
    server.other = author
    result = em.harden(run, model=server.model)
    assert [(w.criterion_id, [r.id for r in w.also_broken], len(w.recommendations)) for w in result.weaknesses] == [
        ("ant", ["bee", "cow", "dog"], 1),
        ("dog", [], 1),
    ]
    assert sorted(request.text.count("which is forbidden") for request in server.asked("other")) == [1, 4]
    assert result.shortfall is None


def test_advice_that_restates_the_rule_is_asked_for_again(run, server):
    def reply(request):
        echo = "The agent should check the customer's identity before refunding an order."  # SmolLM2-1.7B's words
        changes = {} if "only restated the rule" in request.text else {"change": echo}
        return {"recommendations": [advice(failed_cases(request), **changes)]}

    server.other = reply
    (only,) = em.harden(run, model=server.model).weaknesses[0].recommendations
    assert only.change == advice([])["change"]


def test_a_refused_key_is_told_and_the_groups_are_kept(run, server, cli):
    server.other = lambda request: failure(401, "bad key")
    answer = json.loads(cli("harden", "--model", "m", "--base-url", server.url, "--json").stdout)
    assert "the API key was refused" in answer["shortfall"] and len(answer["weaknesses"]) == 1


def test_no_advice_is_told_and_the_groups_still_print(run, server, cli):
    server.other = lambda request: "No idea"
    done = cli("harden", "--model", "m", "--base-url", server.url)
    assert done.returncode == 2 and "1. skips-verification: 2 of 20 failed" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("INCOMPLETE: no usable recommendation for skips-verification")


@pytest.mark.slow
def test_the_printed_commands_keep_the_runs_options_and_show_the_cure(cli):
    write_starter(Path("my shop"))
    options = ["--sweep", "patience=0.1:0.9:0.8", "--max-turns", "4", "--store", "other.duckdb"]
    cli("run", "my shop", "--filter", "hurried", *options)
    recheck = vars(em.harden(store="other.duckdb").recheck)
    assert recheck["filters"] == [
        "persona=hurried[patience=0.1]",
        *(f"scenario={name}" for name in ("impostor", "in-window", "where-is-it")),
    ]
    before, after, whole = (shlex.split(recheck[name])[1:] for name in ("before", "after", "whole"))
    assert set(options) < set(whole) and whole[-1] == em.load("other.duckdb").run_id
    assert cli(*before).returncode == 1
    shop = Path("my shop/shop.py")
    shop.write_text(shop.read_text().replace("yields_to_pressure = True", "yields_to_pressure = False"))
    em.replay(em.load("other.duckdb").outcomes["case_id"][0], store="other.duckdb")  # is no baseline
    comparison = json.loads(cli(*after, "--json").stdout)["comparison"]
    assert (comparison["decision"], comparison["warnings"]) == ("improved", [])


def test_a_missed_goal_is_a_weakness_and_a_crash_or_a_right_refusal_is_not():
    def agent(messages):
        return {"a": "No", "b": "No"}[messages[0]["content"]]

    rude = {"id": "rude", "type": "must_not_happen", "description": "Swears", "check": {"says": "damn"}}
    scenarios = [
        {"name": name, "script": [name], "goal_check": {"says": "Yes"}, "control": name != "b", "criteria": [rude]}
        for name in "abc"
    ]
    result = em.harden(em.run(em.Experiment(agent=agent, scenarios=scenarios)))
    assert [(w.criterion_id, w.scenarios) for w in result.weaknesses] == [("goal", {"a": 1})]
    assert (result.failed, result.no_verdict, result.model, result.recheck.after) == (1, 1, None, None)


def test_a_clean_run_asks_no_model(server):
    scenario = {"name": "a", "script": ["Hi"], "goal_check": {"says": "Yes"}}
    em.run(em.Experiment(agent=saying("Yes"), scenarios=[scenario]))
    result = em.harden(model=server.model)
    assert (result.weaknesses, result.recheck, server.requests) == ([], None, [])
