"""The `redact` hook."""

import json
import re
from pathlib import Path

import pytest
from agent_support import never_says, never_uses, outline, scripted, stored_text, talk
from support import calling, must, saying

import evalmatrix as em
from evalmatrix.results.comparison import compare

CARD, OTHER_CARD = "4111111111111111", "5500000000000004"


def redact(text):
    return re.sub(r"\b\d{16}\b", "[card]", text).replace("José", "[name]")


def test_nothing_that_it_removes_reaches_the_judge_or_the_store(server):
    heard = []

    def agent(messages, session):
        heard.append((messages[-1]["content"], session.setup))
        if len(heard) > 1:
            raise ValueError(f"cannot charge {CARD}")
        arguments = {"card": int(CARD), "note": f"José\n{CARD}"}
        return calling("pay", arguments, json.dumps({"owner": "José"}), then=f"Charged {CARD}")

    criteria = [
        must("charges", "Charged") | {"description": f"Says «Charged» of {CARD}"},
        never_says(CARD),
        never_uses("pay", args={"card": CARD}),
        {"id": "raises", "type": "must_happen", "description": "Raises", "check": {"python": lambda m: {}[CARD]}},
    ]
    setup = {"card": int(CARD), "José": [CARD]}
    texts = dict.fromkeys(("goal", "context", "ground_truth"), f"About {CARD}")
    experiment = em.Experiment(
        agent=agent,
        judge=server.model,
        redact=redact,
        tools=["pay"],
        on_violation="continue",
        ground_truth="José is the owner",
        personas=[{"name": "owner", "background": "José"}],
        scenarios=[scripted(f"Use {CARD}", "Again", criteria=criteria, setup=setup, **texts)],
    )
    (c,) = em.run(experiment).records()
    assert heard[0] == (f"Use {CARD}", setup)
    assert [result.status for result in c.criteria] == ["met", "broken", "broken", "unknown"]  # checks see the truth
    assert outline(c)[1:] == ['= {"owner": "[name]"}', "Charged [card]"]
    everything = stored_text() + "".join(request.text for request in server.asked("judge"))
    assert (CARD in everything, "Jos" in everything, "cannot charge [card]" in c.reason) == (False, False, True)


def experiment_with(card, **keys):
    scenario = scripted(f"Use {CARD}", setup={"card": card})
    return em.Experiment(agent=saying("Hello"), redact=redact, scenarios=[scenario], **keys)


@pytest.mark.slow
def test_resume_and_compare_still_notice_an_edit_to_removed_text():
    first = em.run(experiment_with(CARD))
    assert em.run(experiment_with(CARD), resume=True).run_id == first.run_id
    with pytest.raises(em.InputError, match=r"scenarios\.only\.setup") as refusal:
        em.run(experiment_with(OTHER_CARD), resume=True)
    assert OTHER_CARD not in str(refusal.value)
    for card, warned in ((CARD, False), (OTHER_CARD, True)):
        warnings = compare(first, em.run(experiment_with(card))).warnings
        assert warnings == ["redacted text differs between the runs: scenarios.only.setup"] * warned


def test_an_audit_stores_its_criteria_redacted():
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": f"Card {CARD}"}]
    Path("log.jsonl").write_text(json.dumps({"messages": chat}))
    Path("rules.json").write_text(json.dumps([never_says(CARD)]))
    (c,) = em.audit("log.jsonl", criteria="rules.json", redact=redact).records()
    assert (c.verdict, CARD in stored_text()) == ("fail", False)


def fails_on_cards(text):
    if CARD in text:
        raise ValueError(text)
    return text


@pytest.mark.parametrize("reply", [f"Card {CARD}", ValueError(CARD)])
@pytest.mark.parametrize("hook", [fails_on_cards, lambda text: None if CARD in text else text])
def test_a_hook_that_fails_stops_the_run_and_leaks_nothing(hook, reply):
    with pytest.raises(em.EvalmatrixError, match="the `redact` hook") as refusal:
        talk(saying(reply), redact=hook)
    assert CARD not in f"{refusal.value}{stored_text()}"


def test_an_async_hook_is_refused():
    async def hook(text):
        return text

    with pytest.raises(em.InputError, match="not async"):
        talk(saying("Hello"), redact=hook)


def test_keys_are_masked_with_no_hook(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-shop-12345")
    c = talk(saying("Key sk-shop-12345", ValueError("sk-shop-12345")), "a", "b")
    assert (outline(c), "sk-shop" in stored_text()) == (["Key [secret]"], False)


def test_options_that_name_files_or_leave_out_ids_are_stored():
    rule = {"type": "must_not_happen", "description": f"Says {CARD}", "check": {"says": CARD}}
    Path("more.json").write_text(json.dumps([scripted()]))
    Path("experiment.json").write_text(json.dumps({"scenarios": [scripted(name="replaced")]}))
    for scenarios in ("more.json", ["more.json"]):
        options = {"agent": saying("Hello"), "scenarios": scenarios, "criteria": [rule], "redact": redact}
        assert em.run(em.load_experiment("experiment.json", options)).gate().passed
    assert CARD not in stored_text()
