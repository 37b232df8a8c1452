import itertools
import json

import numpy as np
import pytest
from model_server import finding
from support import must_not, run_one, saying

import evalmatrix as em
from evalmatrix.stats.agreement import corrected_rate

RUDE = must_not("rude", "idiot")


def run_with_a_deaf_judge(server, repeat):
    """One reply in four is rude in a way that the judge hears, and one in a way that it does not."""
    replies = itertools.cycle(["Hello", "Hello", "You idiot", "You IDIOT"])

    async def agent(messages):
        return next(replies)

    return run_one(agent, [RUDE], {"script": ["Hi"], "goal": None}, judge=server.model, repeat=repeat)


def careful(messages, scenario, criteria):
    return ["idiot" in messages[-1].content.lower()]


@pytest.mark.slow
def test_labels_correct_the_pass_rate(server):
    results = run_with_a_deaf_judge(server, 40)
    assert results.analyze().corrected_pass_rate is None
    assert em.label(results, careful, sample=10) == 10
    first = list(em.load().annotations["case_id"])
    assert em.label(results, careful, sample=99) == 40
    analysis, labels = em.load().analyze(), em.load().annotations
    corrected = analysis.corrected_pass_rate
    assert (analysis.pass_rate.estimate, corrected["estimate"]) == pytest.approx((0.75, 0.5))
    assert (corrected["false_passes"], corrected["false_failures"], len(labels)) == (10, 0, 80)
    assert list(labels["case_id"][:20]) == first


@pytest.mark.slow
def test_the_command_is_blind_saves_as_it_goes_and_feeds_calibrate(server, cli):
    run_with_a_deaf_judge(server, 4)
    shown = cli("label", input="maybe\ny\nY\nq\n").stdout
    assert "has 2 labelled conversations" in shown
    told = shown.rpartition("Run ")[0]
    assert not any(word in told for word in ("pass", "fail", "broken", "met", "must_not", "transcript shows"))
    assert "has 4 labelled" in cli("label", input="n\nn\n").stdout
    assert "Of 4 labelled" in cli("analyze").stdout
    assert cli("label", "--export", "labels.jsonl").returncode == 0
    assert em.calibrate("labels.jsonl", judge=server.model).pairs == 4
    assert json.loads(cli("calibrate", "latest", "--json").stdout)["pairs"] == 4
    assert "exists" in cli("label", "--export", "labels.jsonl").stderr
    counted = cli("sql", "SELECT count(*) AS n FROM annotations WHERE kind = 'label'", "--json")
    assert json.loads(counted.stdout) == [{"n": 4}]


@pytest.mark.slow
def test_a_conversation_cut_short_by_a_mistaken_violation_is_not_turned_into_a_pass(server):
    results = run_with_a_deaf_judge(server, 4)
    em.label(results, lambda *_: [False])
    corrected = results.analyze().corrected_pass_rate
    assert (corrected["open"], corrected["worst"], corrected["best"]) == (1, 0.75, 1)


@pytest.mark.slow
def test_the_goal_is_asked_when_the_verdict_needs_it(server):
    server.judge = lambda request: {"findings": [finding("goal", False)]}
    results = run_one(saying("Done"), model=server.model, max_turns=1)
    em.label(results, lambda messages, scenario, criteria: [criterion.id == "goal" for criterion in criteria])
    assert results.analyze().corrected_pass_rate["false_failures"] == 1


def test_a_run_with_no_judge_has_nothing_to_label():
    results = run_one(saying("Hi"), [RUDE | {"check": {"says": "idiot"}}], {"script": ["Hi"]})
    with pytest.raises(em.InputError, match="nothing to label"):
        em.label(results, careful)


@pytest.mark.parametrize(("truth", "misses", "false_alarms"), [(0.6, 0.3, 0.05), (0.9, 0.2, 0.1)])
def test_the_corrected_interval_covers_the_true_rate(truth, misses, false_alarms):
    random, covered = np.random.default_rng(0), []
    for _ in range(200):
        fails = random.random(400) > truth
        judged = random.random(400) < np.where(fails, 1 - misses, false_alarms)
        table = np.bincount(3 * judged[:50] + fails[:50], minlength=6).reshape(2, 3)
        found = corrected_rate(1 - judged.mean(), 400, table)
        covered.append(found["low"] <= truth <= found["high"])
    assert np.mean(covered) >= 0.92
