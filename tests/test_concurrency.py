"""Concurrency that finds its limit, stated quotas and back-off, on virtual time."""

import asyncio
from itertools import pairwise

import pytest
from model_server import failure, truthful
from support import must_not, saying
from virtual_time import TimedServer

import evalmatrix as em

RULES = [must_not("voucher", "voucher")]


@pytest.fixture
def server():
    return TimedServer()


class Gauge:
    """Counts what is in flight, and keeps the count that each arrival found."""

    def __init__(self):
        self.now, self.seen = 0, []

    def __enter__(self):
        self.now += 1
        self.seen.append(self.now)
        return self.now

    def __exit__(self, *exception):
        self.now -= 1


def slowed(server, seconds, admits=10_000):
    gauge = Gauge()

    async def serve(request):
        with gauge as count:
            if count > admits:
                return failure(429, "too many", retry_after_ms=100)
            return await asyncio.sleep(seconds)

    server.serve = serve
    return gauge


def judged(judge, repeat):
    """Each conversation takes one call."""
    scenario = {"name": "s", "script": ["Hello"], "criteria": RULES}
    return em.Experiment(agent=saying("Hi"), scenarios=[scenario], judge=judge, repeat=repeat)


def conversed(user, judge, repeat):
    """Each conversation takes three user calls and three audits."""
    scenario = {"name": "s", "goal": "Hear «never said»", "criteria": RULES}
    return em.Experiment(agent=saying("Hi"), scenarios=[scenario], user=user, judge=judge, repeat=repeat, max_turns=3)


def all_pass(results, count):
    return [conversation.verdict for conversation in results.records()] == ["pass"] * count


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


def test_it_starts_narrow_and_widens(server):
    gauge = slowed(server, 1)
    assert all_pass(server.run(judged(server.model, 100)), 100)
    assert sum(time < server.times[0] + 1 for time in server.times) == 8 < max(gauge.seen)


def test_an_endpoint_that_refuses_the_excess_loses_no_case(server):
    slowed(server, 1, admits=3)
    results = server.run(judged(server.model, 80))
    assert all_pass(results, 80)
    assert 0 < results.calls["retries"].sum() < 80


def test_a_server_that_queues_gets_no_timeouts(server):
    slots = asyncio.Semaphore(2)

    async def serve(request):  # sent all at once, the last of these would wait 8 s
        async with slots:
            await asyncio.sleep(0.1)

    server.serve = serve
    results = server.run(judged(server.model | {"timeout": 5}, 160))
    assert all_pass(results, 160)
    assert results.calls["retries"].sum() == 0


def test_roles_on_one_endpoint_share_its_cap(server):
    gauge = slowed(server, 1)
    server.run(conversed(server.model, server.model | {"concurrency": 2}, 10))
    assert max(gauge.seen) == 2


@pytest.mark.parametrize("quota", [{"requests_per_minute": 20}, {"tokens_per_minute": 20 * 110}])
def test_roles_on_one_endpoint_share_its_quota(server, quota):
    assert all_pass(server.run(conversed(server.model, server.model | {"name": "another"} | quota, 8)), 8)
    assert len(server.times) == 48
    busiest_minute = max(sum(start <= time < start + 60 for time in server.times) for start in server.times)
    assert 10 <= busiest_minute <= 20


def test_shards_divide_caps_and_quotas(server):
    model = server.model | {"requests_per_minute": 60}
    server.run(conversed(model, model, 40), max_tokens=11_000, shard="2/4")
    assert 12 <= len(server.requests) <= 25
    assert 4 <= min(gaps(server.times)) < 4.1


def test_retry_after_is_honoured(server):
    server.judge = lambda request: truthful(request) if server.times[1:] else failure(429, "", Retry_After=40)
    assert all_pass(server.run(judged(server.model, 1)), 1)
    assert 40 <= gaps(server.times)[0] <= 44


def test_server_errors_are_retried_with_growing_pauses_and_then_given_up(server):
    server.judge = lambda request: truthful(request) if len(server.times) == 1 else failure(500, "oops")
    results = server.run(judged(server.model | {"retries": 4}, 2), concurrency=1)
    assert sorted(results.calls["retries"]) == [0, 0, 4]  # with the probe, which finds that the endpoint is up
    pauses = gaps([time for time, sent in zip(server.times, server.requests, strict=True) if sent.role == "judge"][1:])
    assert pauses == sorted(pauses) and 0.25 <= pauses[0] <= 0.5 and 2 <= pauses[-1] <= 4


def gauged_agent(gauge, admits=10_000):
    class RateLimitError(Exception):
        status_code = 429

    async def agent(messages):
        with gauge as count:
            if count > admits:
                raise RuntimeError("the framework's own error") from RateLimitError()
            await asyncio.sleep(1)
            return "Hi"

    return agent


def checked(agent, scenarios=({"name": "s"},), **keys):
    rule = RULES[0] | {"check": {"says": "voucher"}}
    scripted = [{"script": ["One", "Two"], **scenario} for scenario in scenarios]
    return em.Experiment(agent=agent, criteria=[rule], scenarios=scripted, **keys)


def test_the_run_and_the_agent_have_caps_of_their_own():
    run, agent = Gauge(), Gauge()
    TimedServer().run(checked(gauged_agent(run), repeat=30), concurrency=3)
    TimedServer().run(checked(gauged_agent(agent), repeat=30, agent_concurrency=2))
    assert (max(run.seen), max(agent.seen)) == (3, 2)


def test_an_agents_rate_limit_is_our_load_and_its_case_starts_afresh(server):
    results = server.run(checked(gauged_agent(Gauge(), admits=3), repeat=40))
    assert all_pass(results, 40)
    assert 0 < len(results.superseded) < 20
    assert results.superseded["discarded"].str.contains("overloaded").all()


def test_cases_that_share_a_lock_never_overlap(server):
    open_now, overlaps = [], set()

    class Agent:
        def __init__(self, session):
            self.name = session.setup["name"]
            overlaps.update(frozenset((self.name, other)) for other in open_now)
            open_now.append(self.name)

        async def __call__(self, messages):
            await asyncio.sleep(1)
            return "Hi"

        async def teardown(self):
            open_now.remove(self.name)

    locks = {"a": ["x"], "b": ["y", "x"], "c": ["z"]}
    scenarios = [{"name": name, "locks": held, "setup": {"name": name}} for name, held in locks.items()]
    assert all_pass(server.run(checked(Agent, scenarios, repeat=4)), 12)
    assert overlaps and overlaps <= {frozenset("ac"), frozenset("bc")}
