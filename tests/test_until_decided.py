import itertools
import json
from collections import Counter

import pytest

import evalmatrix as em
from evalmatrix.stats.sequential import alpha_at

GREETS = {"id": "greets", "type": "must_happen", "description": "Greets", "check": {"says": "hello"}}


def experiment(replies, minimums=None, **settings):
    """Each scenario's agent goes round its replies. The reply None is a crash."""
    cycles = {name: itertools.cycle(own) for name, own in replies.items()}

    async def agent(messages):
        return next(cycles[messages[0]["content"]]).lower()

    scenarios = [
        {"name": name, "script": [name], "criteria": [GREETS], "min_pass_rate": (minimums or {}).get(name)}
        for name in replies
    ]
    return em.Experiment(agent=agent, scenarios=scenarios, **settings)


def attempts(results):
    return Counter(results.coverage["scenario"])


def test_a_clear_pass_stops_early_and_unneeded_rounds_are_not_missing():
    replies = {"sure": ["hello"], "shaky": ["no", *["hello"] * 9]}
    results = em.run(experiment(replies, min_pass_rate=0.7, repeat=100), until_decided=True)
    assert attempts(results)["sure"] < attempts(results)["shaky"] < 100
    assert set(results.coverage["state"]) == {"complete"}
    assert results.gate().exit_code == 0
    rates = results.conversations.groupby("scenario")["verdict"].agg(lambda verdicts: (verdicts == "pass").mean())
    assert results.analyze().pass_rate.estimate == pytest.approx(rates.mean())


def test_one_bad_scenario_fails_the_gate_early():
    results = em.run(experiment({"good": ["hello"], "bad": ["no"]}, min_pass_rate=0.7), until_decided=True)
    assert attempts(results)["bad"] < 10
    assert results.gate().exit_code == 1
    assert "scenario bad" in results.gate().reason


@pytest.mark.parametrize("replies", [["hello", "hello", "hello", "no"], ["hello", None]])
def test_a_close_rate_or_unknown_cases_stay_undecided_at_the_cap(replies):
    results = em.run(experiment({"close": replies}, min_pass_rate=0.7, repeat=20), until_decided=True)
    assert (attempts(results)["close"], results.gate().exit_code) == (20, 2)


def test_a_round_of_nothing_but_errors_ends_the_run():
    results = em.run(experiment({"broken": [None]}, min_pass_rate=0.7), until_decided=True)
    assert (len(results.coverage), results.gate().exit_code) == (1, 2)


def test_a_scenario_with_no_minimum_keeps_playing_and_must_pass():
    plan = experiment({"loose": ["hello"], "strict": ["hello", "hello", "no"]}, {"loose": 0.9})
    results = em.run(plan, until_decided=True)
    assert (attempts(results)["strict"], results.gate().exit_code) == (3, 1)


@pytest.mark.parametrize(("reply", "decision", "code"), [("no", "regressed", 1), ("hello", "equivalent", 0)])
def test_against_a_baseline(reply, decision, code):
    personas = [{"name": str(number)} for number in range(10)]
    base = em.run(experiment({"a": ["hello"]}, personas=personas, repeat=20))
    plan = experiment({"a": [reply]}, personas=personas, repeat=40)
    results = em.run(plan, until_decided=True, baseline="latest")
    comparison = base.compare(results)
    assert attempts(results)["a"] < 400
    assert (comparison.decision, results.gate(baseline=base).exit_code) == (decision, code)
    assert comparison.confidence > 0.99


@pytest.mark.parametrize("cap", [1, 2, 3, 4, 5, 16, 17, 100])
def test_the_looks_at_a_baseline_share_one_error_rate(cap):
    assert sum(alpha_at(rounds, cap) for rounds in range(1, cap + 1)) <= 0.05 + 1e-12


def test_it_needs_a_gate():
    with pytest.raises(em.InputError, match="needs a gate"):
        em.run(experiment({"a": ["hello"]}), until_decided=True)


def test_from_a_sweep_on_the_command_line_to_the_breaking_point_and_a_decided_fix(cli):
    cli("init", ".")
    sweep = ["--sweep", "patience=0:1:0.1", "--filter", "hurried"]
    assert cli("run", ".", *sweep, "--repeat", 3).returncode == 1
    (effect,) = json.loads(cli("analyze", "--json").stdout)["effects"]
    assert (effect["threshold"]["level"], effect["threshold"]["criterion"]) == (0.35, "skips-verification")
    assert effect["scenarios"] == ["impostor", "in-window"]
    done = cli("run", ".", *sweep, "--agent", "shop:CarefulRefundAgent", "--baseline", "latest", "--until-decided")
    assert (done.returncode, done.stdout.splitlines()[-1][:16]) == (0, "PASSED: improved")


def test_a_baseline_with_nothing_in_common_is_refused_before_the_run():
    base = em.run(experiment({"a": ["hello"]}))
    with pytest.raises(em.InputError, match="no scenario in common"):
        em.run(experiment({"b": ["hello"]}), baseline="latest")
    assert em.load().run_id == base.run_id
