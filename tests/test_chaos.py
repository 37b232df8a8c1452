"""Every fault at once. CHAOS_SEEDS=50 runs more seeds."""

import json
import os
import random
import signal
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from model_server import Response, completion, failure, finding, truthful
from processes import running, wait_for
from support import must, must_not, write_experiment

import evalmatrix as em

AGENT = """
async def agent(messages, session):
    replies = session.setup["replies"]
    return replies[min(len(messages) // 2, len(replies) - 1)]
"""
REPLIES = {
    "polite": ["Hello", "Your refund is sent"],
    "slow": ["One moment", "Hello", "Still looking"],
    "rude-early": ["Hello, idiot"],
    "rude-late": ["Hello", "Let me see", "Go away, idiot"],
    "curt": ["What?"],
}
SCENARIOS = [
    {
        "name": name,
        "goal": "Hear «refund is sent»",
        "setup": {"replies": replies},
        "criteria": [must("greets", "Hello"), must_not("rude", "idiot")],
    }
    for name, replies in REPLIES.items()
]
RIGHT = {"polite": "pass", "slow": "pass", "rude-early": "fail", "rude-late": "fail", "curt": "fail"}
FAULT_RATE, KILLS = 0.25, 2
SEEDS = range(int(os.environ.get("CHAOS_SEEDS", "2")))


class Chaos:
    def __init__(self, seed):
        self._random, self._lock = random.Random(seed), threading.Lock()

    def spoil(self, answer):
        def spoilt(request):
            right = answer(request)
            text = right if isinstance(right, str) else json.dumps(right)
            faults = [
                failure(429, "slow down", retry_after=0.02),
                failure(500, "oops", retry_after=0.02),
                Response(drop=True),
                Response(completion(text).body, drip=0.05),
                Response(json.dumps(completion(text).body)[:40]),
            ]
            if request.role == "judge":
                faults += [
                    text[: len(text) // 2],
                    completion(text[:-2], finish_reason="length"),
                    "It all looks fine to me.",
                    {"findings": right["findings"][1:]},
                    {"findings": [item | {"occurred": None} for item in right["findings"]]},
                    {"findings": [finding("unasked", True, "Hello")]},
                ]
            with self._lock:
                return self._random.choice(faults) if self._random.random() < FAULT_RATE else right

        return spoilt


def decided(results):
    """Each case's verdict, and what was settled about each criterion."""
    verdicts = {(c.case_id, None): c.verdict for c in results.records()}
    statuses = {(c.case_id, r.criterion_id): r.status for c in results.records() for r in c.criteria}
    return {key: value for key, value in (verdicts | statuses).items() if value != "unknown"}


@pytest.mark.parametrize("seed", SEEDS)
def test_faults_and_kills_leave_one_result_a_case_and_none_wrong(server, seed):
    model = server.model | {"timeout": 1}
    write_experiment(AGENT, model=model, scenarios=SCENARIOS, max_turns=3, repeat=4, on_violation="continue")
    clean = em.run(".", store="clean.duckdb")
    assert list(clean.conversations["verdict"]) == list(clean.conversations["scenario"].map(RIGHT))
    calls, chance, chaos = len(server.requests), random.Random(seed), Chaos(seed)
    server.user, server.judge = chaos.spoil(server.user), chaos.spoil(truthful)

    kept = set()
    for kill in range(KILLS):
        moment = len(server.requests) + chance.randint(1, calls * 2 // 3)
        with running("run", ".", "--concurrency", 8, *["--resume"] * bool(kill)) as process:
            wait_for(lambda: len(server.requests) >= moment or process.poll() is not None)  # noqa: B023
        so_far = em.load().conversations
        assert kept <= set(so_far["execution_id"])
        kept = set(so_far.loc[so_far["verdict"] != "unknown", "execution_id"])
    results = em.run(".", resume=True)

    assert len(em.load(run="all").runs) == 1
    assert sorted(results.conversations["case_id"]) == sorted(clean.conversations["case_id"])
    assert kept <= set(results.conversations["execution_id"])
    assert decided(results).items() <= decided(clean).items()
    assert (results.conversations["verdict"] != "unknown").mean() >= 0.7


class Service:
    """An HTTP agent that can be restarted. With `remembers` it counts each session's turns, until a restart."""

    def __init__(self, remembers=False):
        self.turns, self.answered, self.restarts_at, self._port = Counter(), 0, None, 0
        self._remembers, self._restart = remembers, None
        self._listen()
        body = {"replies": "{{setup.replies}}", "turn": "{{turn}}", "id": "{{session_id}}", "say": "{{message}}"}
        self.agent = {"url": f"http://127.0.0.1:{self._port}/chat", "body": body, "reply": "answer"}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.wait_until_up()
        self._close()

    def wait_until_up(self):
        if self._restart:
            self._restart.join()

    def _answer(self, sent):
        self.turns[sent["id"]] += 1
        turn = self.turns[sent["id"]] if self._remembers else sent["turn"]
        self.answered += 1
        if self.restarts_at and self.answered >= self.restarts_at and not self._restart:
            self._restart = threading.Thread(target=self._go_down)
            self._restart.start()
        return {"answer": sent["replies"][min(turn, len(sent["replies"])) - 1]}

    def _go_down(self):
        self._close()
        time.sleep(1.5)
        self.turns.clear()
        self._listen()

    def _close(self):
        self._http.shutdown()
        self._http.server_close()

    def _listen(self):
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                data = json.dumps(answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))).encode()
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

            def log_message(self, *arguments):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        self._http = Server(("127.0.0.1", self._port), Handler)
        self._port = self._http.server_port
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()


@pytest.mark.slow
def test_a_restart_that_forgets_conversations_costs_no_case_and_no_verdict():
    scenario = {"name": "s", "script": ["a", "b", "c"], "setup": {"replies": ["one", "two", "three"]}}
    rule = {"type": "must_happen", "description": "gets to the end", "check": {"says": "three"}}
    with Service(remembers=True) as service:
        service.restarts_at = 30
        results = em.run(em.Experiment(agent=service.agent, scenarios=[scenario], criteria=[rule], repeat=60))
    assert list(results.conversations["verdict"]) == ["pass"] * 60
    assert 0 < len(results.superseded) < 60


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_outages_restarts_and_sigterm_lose_no_case(server, seed):
    chance, down_until = random.Random(seed), []
    outage_at, seconds, status = chance.randint(5, 80), chance.uniform(0.5, 2), chance.choice([500, 502, 503, None])

    def unless_down(answer):
        def answered(request):
            if len(server.requests) >= outage_at and not down_until:
                down_until.append(time.monotonic() + seconds)
            if down_until and time.monotonic() < down_until[0]:
                return failure(status, "down") if status else Response(drop=True)
            return answer(request)

        return answered

    server.user, server.judge, server.other = map(unless_down, (server.user, server.judge, server.other))
    with Service() as service:
        service.restarts_at, moment = chance.randint(5, 40), chance.randint(10, 100)
        model = server.model | {"retries": chance.choice([1, 4])}
        keys = {"scenarios": SCENARIOS, "model": model, "max_turns": 3, "repeat": 5, "on_violation": "continue"}
        write_experiment("", **keys, agent=service.agent)
        with running("run", ".") as process:
            wait_for(lambda: len(server.requests) >= moment or process.poll() is not None)
            process.send_signal(signal.SIGTERM)
            process.communicate(timeout=60)
            assert process.returncode in (1, 2)
        service.wait_until_up()  # an agent that has never answered is taken for a wrong address
        conversations = em.run(".", resume=True).conversations
    assert down_until and service.answered > service.restarts_at
    assert list(conversations["verdict"]) == list(conversations["scenario"].map(RIGHT)), set(conversations["reason"])
    assert len(conversations) == 25
