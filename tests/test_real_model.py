"""Plays the live example on a real model, if EVALMATRIX_TEST_URL names an OpenAI-protocol endpoint."""

import os
from pathlib import Path

import pytest

import evalmatrix as em

URL, NAME = os.environ.get("EVALMATRIX_TEST_URL"), os.environ.get("EVALMATRIX_TEST_MODEL", "model")
LIVE = Path(__file__).parents[1] / "experiments" / "refund" / "live.yaml"


@pytest.mark.slow
@pytest.mark.skipif(not URL, reason="EVALMATRIX_TEST_URL is not set")
@pytest.mark.parametrize("route", ["base_url", "litellm"])
def test_a_real_model_plays_the_user_and_judges(route, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", URL)
    monkeypatch.setenv("OPENAI_API_KEY", os.environ.get("EVALMATRIX_TEST_KEY", "none"))
    direct = {"name": NAME, "base_url": URL, "api_key_env": "OPENAI_API_KEY"}
    model = (direct if route == "base_url" else {"name": f"openai/{NAME}"}) | {
        "timeout": 900,
        "params": {"max_tokens": 400},
    }
    results = em.run(em.load_experiment(LIVE, {"model": model, "max_turns": 1}), filters=["courteous", "in-window"])
    (conversation,) = results.records()
    assert conversation.turns == 1
    assert {call.role for call in conversation.calls if call.tokens_out} == {"user", "judge"}
    assert "findings" in conversation.audits[0].reply
