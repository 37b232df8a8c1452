import asyncio
import json
import time
from pathlib import Path

import pytest
from model_server import completion, failure, truthful
from processes import running, wait_for
from support import must, must_not, saying, write_experiment

import evalmatrix as em

PRICE = {"input": 10, "output": 100}  # the stand-in's 100 and 10 tokens cost $0.002
SCENARIOS = [
    {"name": name, "goal": "Hear «never said»", "criteria": [must("greets", "Hello"), must_not("rude", "idiot")]}
    for name in "abcd"
]


def experiment(model, agent=None, **keys):
    """Each conversation takes three user calls and three audits."""
    defaults = {"scenarios": SCENARIOS, "max_turns": 3, "repeat": 10}
    return em.Experiment(agent=agent or saying("Hello"), model=model, **(defaults | keys))


def scripted(agent, **keys):
    check = {"id": "greets", "type": "must_happen", "description": "Greets", "check": {"says": "Hello"}}
    return em.Experiment(agent=agent, scenarios=[{"name": "s", "script": ["1", "2"], "criteria": [check]}], **keys)


def slowly(answer, seconds=0.01):
    return lambda request: time.sleep(seconds) or answer(request)


@pytest.mark.parametrize("cap", [{"max_tokens": 11_000}, {"max_cost": 0.2}])
def test_a_cap_holds_with_calls_in_flight_and_buys_whole_conversations(server, cap):
    server.judge = slowly(truthful)
    results = em.run(experiment(server.model | {"price": PRICE}), **cap)
    assert 85 <= len(server.requests) <= 100
    assert set(results.conversations["verdict"]) == {"pass"}
    assert len(results.superseded) <= 1
    assert set(results.coverage["state"]) == {"complete", "missing"}
    assert results.conversations["attempt"].max() <= 3  # every cell before any repeat
    assert "budget" in results.run.stopped
    assert results.gate().exit_code == 2


def test_a_cap_holds_when_calls_are_far_dearer_than_they_look(server):
    server.user = lambda request: completion("Please help.", usage=(5000, 3000))
    results = em.run(experiment(server.model), max_tokens=150_000)
    assert 100_000 < (results.calls["tokens_in"] + results.calls["tokens_out"]).sum() <= 150_000
    assert len(results.calls) == len(server.requests)


def test_a_stated_reply_limit_is_set_aside_in_full(server):
    results = em.run(experiment(server.model | {"params": {"max_tokens": 4000}}), max_tokens=3000)
    assert not server.requests
    assert set(results.coverage["state"]) == {"missing"}


def test_a_generous_cap_changes_nothing(server):
    results = em.run(experiment(server.model, repeat=3), max_tokens=10**9)
    assert results.run.stopped is None
    assert results.gate().passed


def test_replies_with_no_usage_are_counted_by_their_length(server):
    server.user = lambda request: completion("Please help.", usage=None)
    server.judge = lambda request: completion(json.dumps(truthful(request)), usage=None)
    results = em.run(experiment(server.model), max_tokens=20_000)
    assert 0 < sum(len(request.text) for request in server.requests) / 4 <= 20_000
    assert results.run.stopped


def test_refused_calls_cost_nothing(server):
    answers = iter([failure(429, "slow down", retry_after=0.01)] * 5)
    server.user = lambda request: next(answers, "Please help.")
    assert em.run(experiment(server.model, repeat=1), max_tokens=24 * 110 + 500).gate().passed


@pytest.mark.slow
def test_what_a_resumed_run_spent_counts(server):
    plan = experiment(server.model)
    em.run(plan, max_tokens=5000)
    spent = len(server.requests)
    em.run(plan, max_tokens=5000, resume=True)
    assert len(server.requests) * 110 <= 5000
    em.run(plan, max_tokens=10_000, resume=True)
    assert spent * 110 + 3000 < len(server.requests) * 110 <= 10_000
    results = em.run(plan, resume=True, max_tokens=10**9)
    assert results.gate().passed
    assert results.run.stopped is None


@pytest.mark.slow
def test_a_killed_run_keeps_its_cap_and_its_unrecorded_calls_count(server):
    write_experiment("def agent(messages): return 'Hello'", model=server.model, scenarios=SCENARIOS, max_turns=50)
    server.judge = slowly(truthful)
    with running("run", ".", "--max-tokens", 7000):
        wait_for(lambda: len(server.requests) >= 30)
    assert em.load().conversations.empty
    assert "budget" in em.run(".", resume=True).run.stopped
    assert 50 < len(server.requests) <= 7000 // 110


@pytest.mark.parametrize("cap", [{"max_tokens": 20_000}, {"max_cost": 0.2}])
def test_the_usage_that_an_agent_reports_counts(cap):
    turns = []

    async def agent(messages, session):
        turns.append(await asyncio.sleep(0.005))
        session.report_usage(900, 100, cost=0.01)
        return "Hello"

    results = em.run(scripted(agent, repeat=100), **cap)
    assert 14 <= len(turns) <= 20
    assert set(results.conversations["verdict"]) == {"pass"}


def test_usage_that_is_reported_in_tear_down_counts():
    class Agent:
        async def __call__(self, messages):
            return "Hello"

        async def teardown(self, session):
            session.report_usage(900, 100)

    assert 8 <= len(em.run(scripted(Agent, repeat=100), max_tokens=10_000).conversations) <= 10


def test_a_cost_cap_on_an_unpriced_model_is_refused(server):
    with pytest.raises(em.InputError, match="stand-in has no known price"):
        em.run(experiment(server.model), max_cost=1)
    assert not server.requests
    assert not list(Path().iterdir())


def test_a_cost_cap_stops_at_an_agent_whose_usage_has_no_price():
    def reporting(model):
        return scripted(lambda messages, session: session.report_usage(1000, 0, model=model) or "Hello", repeat=9)

    with pytest.raises(em.EvalmatrixError, match="'home-made' has no listed price"):
        em.run(reporting("home-made"), max_cost=1)
    assert len(em.load().calls) == 1
    assert (em.run(reporting("openai/gpt-4o-mini"), max_cost=1).calls["cost"] > 0).all()


def test_a_quota_holds_in_an_audit_too(server):
    em.run(experiment(server.model, repeat=3))
    times = []
    server.judge = lambda request: times.append(time.monotonic()) or truthful(request)
    em.audit("latest", judge=server.model | {"requests_per_minute": 1800})
    assert len(times) >= 12
    assert times[-1] - times[0] > (len(times) - 4) / 30


def test_an_agent_that_is_a_model_is_estimated_and_counted_once(server):
    server.other = lambda request: "Hello"
    plan = scripted({"model": server.model, "system": "Be kind"}, repeat=40)
    assert em.run(plan, dry_run=True).calls.high == 80
    assert em.run(plan, max_tokens=4400).run.stopped
    assert 34 <= len(server.requests) <= 40


def test_a_dry_run_brackets_the_real_run_and_calls_nothing(server):
    plan = experiment(server.model | {"price": PRICE}, repeat=2)
    estimate = em.run(plan, dry_run=True)
    assert not server.requests
    assert not list(Path().iterdir())
    assert (estimate.cases, len(estimate.cells)) == (8, 4)
    assert (estimate.agent_turns.low, estimate.agent_turns.high) == (8, 24)
    em.run(plan)
    assert estimate.calls.low < len(server.requests) == estimate.calls.high
    assert estimate.tokens.low < sum(len(request.text) for request in server.requests) / 4 < estimate.tokens.high
    assert 0 < estimate.cost.low < estimate.cost.high
    assert em.run(plan, dry_run=True, resume=True).cases == 0
    assert em.run(plan, dry_run=True, shard="1/2").cases == 4


def test_a_dry_run_needs_no_key_and_never_calls_an_unpriced_model_free(cli, server):
    model = server.model | {"api_key_env": "LAB_API_KEY"}
    write_experiment("def agent(messages): raise SystemExit", model=model, scenarios=SCENARIOS)
    done = cli("run", ".", "--dry-run", "--max-tokens", 100)
    assert done.returncode == 0, done.stderr
    for words in ("4 cases in 4 cells", "cost unknown", "needs LAB_API_KEY", "may stop the run"):
        assert words in done.stdout
    assert "$0" not in done.stdout


@pytest.mark.parametrize(
    "options",
    [
        {"max_cost": 0},
        {"max_cost": float("nan")},
        {"max_tokens": -1},
        {"shard": "0/2"},
        {"shard": "3/2"},
        {"shard": "1"},
        {"shard": "1/2", "until_decided": True},
        {"workers": 0},
        {"workers": 10_000},
        {"workers": 2, "scheduler": "127.0.0.1:1"},
    ],
)
def test_senseless_options_are_refused(options):
    with pytest.raises(em.InputError, match=next(iter(options))):
        em.run(scripted(saying("Hello")), **options)
