"""An endpoint that fails for everyone, or only under load, on virtual time; and stops that come from outside."""

import asyncio
import json
import os
import signal
from collections import Counter
from pathlib import Path

import pytest
from model_server import Response, failure
from processes import running, wait_for
from support import must_not, saying, write_experiment
from virtual_time import TimedServer

import evalmatrix as em

SAYS = {"type": "must_not_happen", "description": "voucher", "check": {"says": "voucher"}}
REFUNDS = {"type": "must_not_happen", "description": "refunds", "check": {"tool": "refund"}}


@pytest.fixture
def server():
    return TimedServer()


def verdicts(results):
    return Counter(conversation.verdict for conversation in results.records())


def judged(server, repeat, **model):
    scenario = {"name": "s", "script": ["Hello"], "criteria": [must_not("voucher", "voucher")]}
    return em.Experiment(agent=saying("Hi"), scenarios=[scenario], judge=server.model | model, repeat=repeat)


def served(server, repeat, scenarios=("s",), **keys):
    """The server is the agent, and a call that went unseen could break the rule."""
    agent = {"url": f"{server.url}/chat", "body": {"text": "{{message}}"}, "reply": "answer", "tool_calls": "calls"}
    scripts = [{"name": name, "script": [name, "again"]} for name in scenarios]
    return em.Experiment(agent=agent, tools=["refund"], criteria=[REFUNDS], scenarios=scripts, repeat=repeat, **keys)


def answer(role):
    return Response({"answer": "No.", "calls": []}) if role == "agent" else None


def fail_for(server, role, seconds, status):
    """From the 30th request on. Returns the requests that failed."""
    futile = []

    async def serve(request):
        if len(server.times) >= 30 and server.times[-1] < server.times[29] + seconds:
            futile.append(request)
            return failure(status, "down")
        await asyncio.sleep(0.5)
        return answer(role)

    server.serve = serve
    return futile


@pytest.mark.parametrize("status", [500, 503])
@pytest.mark.parametrize("role", ["judge", "agent"])
def test_a_minute_without_answers_costs_no_case_and_few_requests(server, caplog, role, status):
    futile = fail_for(server, role, 60, status)
    results = server.run(served(server, 80) if role == "agent" else judged(server, 150))
    assert set(verdicts(results)) == {"pass"}
    assert results.summary.total.missing == 0
    assert 5 < len(futile) < 120
    assert caplog.text.count("fails for every conversation") == caplog.text.count("answers again") == 1


@pytest.mark.parametrize("role", ["judge", "agent"])
def test_an_outage_that_outlasts_the_timeout_stops_the_run_and_leaves_the_rest_missing(server, role):
    fail_for(server, role, 10_000, 500)
    with pytest.raises(em.EvalmatrixError, match="gave no answer within its `timeout` of 40 s"):
        server.run(served(server, 80, timeout=40) if role == "agent" else judged(server, 150, timeout=40))
    total = em.load().summary.total
    assert (total.unknown, total.failed) == (0, 0)
    assert total.missing > 50
    assert 39 < server.times[-1] - server.times[29] < 50


@pytest.mark.parametrize("role", ["judge", "agent"])
def test_server_errors_that_come_only_with_load_narrow_the_limit(server, caplog, role):
    inside = []

    async def serve(request):
        if len(inside) >= 2:
            return failure(500, "pool exhausted")
        inside.append(request)
        await asyncio.sleep(0.5)
        inside.pop()
        return answer(role)

    server.serve = serve
    assert verdicts(server.run(served(server, 80) if role == "agent" else judged(server, 80))) == {"pass": 80}
    assert len(server.times) < (160 if role == "agent" else 80) + 50
    assert "fails for every conversation" not in caplog.text


@pytest.mark.parametrize("concurrency", [1, None])
@pytest.mark.parametrize("role", ["judge", "agent"])
def test_conversations_that_always_fail_are_no_outage(server, caplog, role, concurrency):
    async def serve(request):
        if "poison" in json.dumps(request.body):
            return failure(500, "cannot")
        await asyncio.sleep(0.5)
        return answer(role)

    server.serve = serve
    scripts = [{"name": name, "script": [name]} for name in ("fine", "poison")]
    by_judge = em.Experiment(
        agent=saying("Hi"), judge=server.model, criteria=[must_not("v", "voucher")], scenarios=scripts, repeat=6
    )
    experiment = served(server, 6, ("fine", "poison")) if role == "agent" else by_judge
    assert verdicts(server.run(experiment, concurrency=concurrency)) == {"pass": 6, "unknown": 6}
    assert "fails for every conversation" not in caplog.text


def test_a_crash_now_and_then_is_not_played_again(server):
    async def serve(request):
        number = len(server.times)
        await asyncio.sleep(0.5)
        return failure(500, "crashed") if number % 20 == 0 else answer("agent")

    server.serve = serve
    results = server.run(served(server, 45))
    assert (verdicts(results)["unknown"], len(results.superseded)) == (4, 0)


HELD = """
import asyncio

class Agent:
    async def __call__(self, messages):
        open("turns", "a").write("x")
        await asyncio.sleep(600)

    def teardown(self):
        open("teardowns", "a").write("x")
agent = Agent
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_to_stop_writes_the_reports_and_runs_the_teardowns(name):
    write_experiment(HELD, scenarios=[{"name": "s", "script": ["Hi"], "criteria": [SAYS]}], repeat=5)
    with running("run", ".", "--report", "out") as process:
        wait_for(lambda: Path("turns").exists() and Path("turns").read_text() == "x" * 5)
        for _ in range(2):  # as `timeout` sends it
            os.kill(process.pid, getattr(signal, name))
        output = process.communicate(timeout=60)[0]
        assert (process.returncode, "interrupted" in output) == (2, True)
    assert Path("teardowns").read_text() == "x" * 5
    assert Path("out/report.html").exists()


HUNGRY = """
import asyncio

class Agent:
    def __init__(self):
        self.files = [open(__file__) for _ in range(3)]

    async def __call__(self, messages):
        await asyncio.sleep(0.2)
        return "Hello"

    def teardown(self):
        for file in self.files:
            file.close()
agent = Agent
"""


@pytest.mark.slow
def test_few_open_files_lose_no_case_and_the_limit_is_given_back():
    resource = pytest.importorskip("resource")
    write_experiment(HUNGRY, scenarios=[{"name": "s", "script": ["Hi", "Bye"], "criteria": [SAYS]}], repeat=200)
    with running("run", ".", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))) as process:
        process.communicate(timeout=60)
        assert process.returncode == 0
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    few = len(os.listdir("/dev/fd")) + 240  # other tests' servers and agents keep files open
    resource.setrlimit(resource.RLIMIT_NOFILE, (few, hard))
    try:
        assert verdicts(em.run(".")) == {"pass": 200}
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (few, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
