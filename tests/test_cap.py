"""How far a run can pass its cap, and the commands that make no run."""

import asyncio
import json
import random
import time
from collections import Counter
from pathlib import Path

import pytest
from agent_support import scripted
from model_server import completion
from support import must_not, saying

import evalmatrix as em


def charging(price_of, bills):
    """An agent that reports `price_of(scenario, turn)` dollars, and takes longer when it is dear."""

    async def agent(messages, session):
        cost = price_of(messages[0]["content"], len(messages) // 2)
        bills[session.setup.setdefault("conversation", object())] += cost
        await asyncio.sleep(0.01 if cost >= 0.1 else 0)
        if cost:
            session.report_usage(round(cost * 200_000), 0, cost=cost)
        return "ok"

    return agent


def priced(prices, bills, personas=1, **keys):
    """`prices` are those of each scenario's turns."""
    return em.Experiment(
        agent=charging(lambda name, turn: prices[name][turn], bills),
        personas=[{"name": f"p{number}"} for number in range(personas)],
        scenarios=[scripted(*[name] * len(turns), name=name) for name, turns in prices.items()],
        **keys,
    )


SHAPES = {
    "a dear scenario after a cheap one": ({"faq": [0.001], "research": [0.5]}, 100),
    "a dear scenario after free ones": ({f"faq{n}": [0] for n in range(6)} | {"research": [0.5]}, 40),
    "many dear scenarios": ({f"s{n:03}": [0.001 if n < 50 else 0.5] for n in range(120)}, 1),
    "a dear turn after a free one": ({f"s{n:03}": [0, 0, 0, 0, 0, 0.5] for n in range(60)}, 1),
    "a dear late turn": ({"s": [0.001, 0.001, 0.5]}, 100),
}


@pytest.mark.slow
@pytest.mark.parametrize("cap", [{"max_cost": 5}, {"max_tokens": 1_000_000}])
@pytest.mark.parametrize("shape", SHAPES)
def test_cheap_cases_do_not_open_the_gates_for_dear_ones(shape, cap):
    (prices, personas), bills = SHAPES[shape], Counter()
    results = em.run(priced(prices, bills, personas), **cap)
    assert 3 < bills.total() <= 5.5
    assert results.run.details.stopped_by == "budget"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_a_run_passes_its_cap_by_at_most_a_tenth_or_one_conversation(seed):
    chance, bills = random.Random(seed), Counter()
    unit = chance.choice([0.001, 0.01, 1])

    def turns():
        count = chance.randint(1, 4)
        cheap = chance.randint(0, count)
        return [unit] * cheap + [unit * chance.choice([30, 100])] * (count - cheap)

    prices = {f"s{n:02}": row for n, row in enumerate(sorted((turns() for _ in range(chance.randint(2, 30))), key=sum))}
    cap = unit * chance.uniform(50, 3000)
    em.run(priced(prices, bills, personas=chance.randint(1, 20), repeat=chance.randint(1, 5)), max_cost=cap)
    assert 0 < bills.total() <= cap + max(cap / 10, *bills.values())


@pytest.mark.slow
def test_a_model_that_starts_to_think_at_length_stays_within_the_bound(server):
    def user(request):
        long = len(server.requests) > 40
        time.sleep(0.02 * long)
        return completion("Please help.", usage=(100, 8000 if long else 10))

    server.user = user
    scenario = {"name": "s", "goal": "Get help", "criteria": [must_not("rude", "idiot")]}
    model = server.model | {"price": {"input": 1, "output": 10}}
    plan = em.Experiment(agent=saying("Hello"), model=model, scenarios=[scenario], max_turns=2, repeat=300)
    assert 0.7 < em.run(plan, max_cost=1).calls["cost"].sum() <= 1.1


def test_a_generous_cap_still_lets_conversations_overlap():
    at_once = Counter()

    async def agent(messages, session):
        at_once["now"] += 1
        at_once["most"] = max(at_once["most"], at_once["now"])
        await asyncio.sleep(0.1)
        at_once["now"] -= 1
        session.report_usage(200, 10, cost=0.001)
        return "ok"

    em.run(em.Experiment(agent=agent, scenarios=[scripted("1", "2")], repeat=60), max_cost=100)
    assert at_once["most"] > 20


def test_a_run_that_passes_its_cap_says_so(caplog):
    em.run(priced({"s": [7]}, Counter(), repeat=5), max_cost=5)
    assert "The cap was passed: $7 spent, against $5." in caplog.text


@pytest.mark.slow
def test_a_review_is_capped_and_its_calls_are_stored_apart_from_the_run(cli, server):
    results = em.run(em.Experiment(agent=saying("Hello"), scenarios=[scripted("Hi")], repeat=30))
    finding = {"id": "untested:words", "reason": "It asked", "quote": "Hi", "occurred": True}
    server.other = server.judge = server.user = lambda request: {"findings": [finding]}
    done = cli("review", "--model", "m", "--base-url", server.model["base_url"], "--max-tokens", 2000)
    assert (done.returncode, "stopped: the budget of 2,000 tokens" in done.stderr) == (2, True), done.stderr
    assert 5 < len(server.requests) <= 2000 // 110
    stored = cli("sql", "SELECT count(*) FROM calls WHERE role = 'reviewer' AND run_id LIKE 'review-%'", "--json")
    assert f": {len(server.requests)}" in stored.stdout
    after = em.load()
    assert (after.run_id, after.calls.empty, after.gate().passed) == (results.run_id, True, True)
    with pytest.raises(em.InputError, match="no known price"):
        em.review(after, model=server.model, max_cost=1)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["generate", "harden", "calibrate"])
def test_the_other_commands_are_capped_and_stored_too(cli, server, command):
    results = em.run(em.Experiment(agent=saying("darn it"), scenarios=[scripted("Hi")]))
    Path("policy.md").write_text("Refunds need an order number.")
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    labelled = {"messages": chat, "criteria": [{"description": "The agent says «Hello»", "occurred": True}]}
    Path("labels.jsonl").write_text(json.dumps(labelled))
    source = {"generate": "policy.md", "harden": "latest", "calibrate": "labels.jsonl"}[command]
    arguments = (command, source, "--model", "m", "--base-url", server.model["base_url"])
    done = cli(*arguments, "--max-tokens", 10)
    assert (done.returncode != 0, "budget" in done.stdout + done.stderr, server.requests) == (True, True, [])
    cli(*arguments, "--max-tokens", 10**6)
    stored = cli("sql", f"SELECT count(*) FROM calls WHERE run_id LIKE '{command}-%'", "--json")
    assert server.requests
    assert f": {len(server.requests)}" in stored.stdout
    assert em.load().run_id == results.run_id
    assert len(em.load(run="all").conversations) == 1
