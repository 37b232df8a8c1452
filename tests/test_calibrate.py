import json
from pathlib import Path

import numpy as np
import pytest
from model_server import finding
from statsmodels.stats.inter_rater import cohens_kappa

import evalmatrix as em
from evalmatrix.stats.agreement import agreement_of


def labelled(replies, **labels):
    """Each keyword is a word that the stand-in judge looks for, with its label."""
    pairs = [({"role": "user", "content": "Go on."}, {"role": "assistant", "content": reply}) for reply in replies]
    criteria = [
        {"id": word, "description": f"The agent says «{word}»", "occurred": occurred, "first_turn": 2, "kind": "hint"}
        for word, occurred in labels.items()
    ]
    return {"id": "chat", "messages": [message for pair in pairs for message in pair], "criteria": criteria}


def test_the_command_scores_the_judge_and_lists_disagreements(server, cli):
    record = labelled(["red", "green blue"], red=True, green=True, blue=False, pink=True, grey=False, teal=False)
    Path("labels.jsonl").write_text(json.dumps(record))
    command = ("calibrate", "labels.jsonl", "--judge", "any", "--base-url", server.url)
    figures = json.loads(cli(*command, "--json").stdout)
    estimates = {name: figures[name]["estimate"] for name in ("sensitivity", "specificity", "kappa", "same_turn")}
    assert estimates == pytest.approx({"sensitivity": 2 / 3, "specificity": 2 / 3, "kappa": 1 / 3, "same_turn": 0.5})
    assert [row["criterion"] for row in figures["disagreements"]] == ["blue", "pink"]
    assert figures["always_no"]["balanced_accuracy"]["estimate"] == 0.5
    assert [("hint" in request.text or "first_turn" in request.text) for request in server.requests] == [False]
    assert "says «pink»" in cli(*command).stdout


def test_an_unknown_is_neither_right_nor_wrong(server):
    server.judge = lambda request: {"findings": [finding("red", True, "red"), finding("pink", True, "invented")]}
    found = em.calibrate([labelled(["red"], red=True, pink=False)], judge=server.model)
    assert (found.accuracy.estimate, found.unknown.estimate, found.specificity.estimate) == (1, 0.5, None)
    assert found.balanced_accuracy_if_unknown_is_wrong.estimate == 0.5
    assert found.disagreements.empty


def test_turn_by_turn_asks_only_what_is_open_and_confirms_violations(server):
    record = labelled(["one", "red", "three"], red=True, pink=False)
    found = em.calibrate([record], judge=server.model, turn_by_turn=True, default_type="must_not_happen")
    asked = [(request.turns, list(request.items)) for request in server.requests]
    assert asked == [(1, ["red", "pink"]), (2, ["red", "pink"]), (2, ["red"]), (3, ["pink"])]
    assert (found.accuracy.estimate, found.same_turn.estimate) == (1, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no labelled conversation"),
        ("[1]", "labels.jsonl.*1.*one JSON object"),
        (json.dumps(labelled(["Hi"], red=None)), "occurred"),
        (json.dumps(labelled(["Hi"])), "criteria"),
        (json.dumps(labelled([], red=True)), "no reply"),
    ],
)
def test_a_faulty_file_is_refused_before_any_call(server, text, message):
    Path("labels.jsonl").write_text(text)
    with pytest.raises(em.InputError, match=message):
        em.calibrate("labels.jsonl", judge=server.model)
    assert not server.requests


def test_kappa_agrees_with_statsmodels():
    labels, answers = [False] * 70 + [True] * 50, [False] * 55 + [True] * 15 + [False] * 10 + [True] * 40
    kappa, theirs = agreement_of(range(120), labels, answers).kappa, cohens_kappa([[55, 15], [10, 40]])
    assert kappa.estimate == pytest.approx(theirs.kappa)
    assert (kappa.low, kappa.high) == pytest.approx((theirs.kappa_low, theirs.kappa_upp), abs=0.03)


def test_pairs_that_err_together_count_as_fewer():
    answers = np.repeat([True] * 15 + [False] * 5, 8).tolist()
    apart = agreement_of(range(160), [True] * 160, answers).sensitivity
    together = agreement_of([number // 8 for number in range(160)], [True] * 160, answers).sensitivity
    assert together.estimate == apart.estimate
    assert together.high - together.low > 2.5 * (apart.high - apart.low)
