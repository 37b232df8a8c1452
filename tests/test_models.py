"""Calls to an endpoint named by `base_url`, and to a function: retries, deadlines, keys and cost."""

import socket
from pathlib import Path

import pytest
from model_server import ModelServer, Response, completion, failure, truthful
from support import must_not, play, run_one, saying, write_experiment

import evalmatrix as em

RULES = [must_not("voucher", "voucher")]
ONE_TURN = {"script": ["Hello"], "goal": None}
KEY = "sk-test-0123456789abcdef"


def judged_by(model, **keys):
    return play(saying("Hi"), RULES, ONE_TURN, judge=model, **keys)


def test_only_what_the_user_set_is_sent(server):
    play(saying("Hi"), RULES, user=server.model, judge=server.model | {"params": {"seed": 7}}, max_turns=1)
    assert set(server.asked("user")[0].body) == {"model", "messages"}
    assert set(server.asked("judge")[0].body) == {"model", "messages", "response_format", "seed"}


PASSING_FAULTS = [
    failure(500, "oops"),
    failure(503, "busy"),
    failure(429, "slow down"),
    failure(429, "Too many tokens, please wait before trying again."),
    completion('{"findings": [', "error"),
    Response(drop=True),
    Response("<html>gateway</html>"),
    Response({"error": {"message": "upstream", "code": 502}}),
    Response({"choices": []}),
]


@pytest.mark.parametrize(
    "faults", [PASSING_FAULTS, pytest.param([Response(completion("dripping").body, drip=0.1)], marks=pytest.mark.slow)]
)
def test_a_passing_fault_is_retried_and_logged_once(server, faults):
    unsent = {f"Fault {number}": fault for number, fault in enumerate(faults)}
    agents = {f"a{number}": saying(words) for number, words in enumerate(unsent)}
    server.judge = lambda request: unsent.pop(request.agent_lines[0], None) or truthful(request)
    scenario = {"name": "s", "script": ["Hello"], "criteria": RULES}
    results = em.run(em.Experiment(agents=agents, scenarios=[scenario], judge=server.model | {"timeout": 2}))
    assert results.conversations["verdict"].tolist() == ["pass"] * len(faults)
    probes = len(server.asked("other"))
    assert sorted(results.calls["retries"]) == [0] * probes + [1] * len(faults)


def test_a_reply_that_never_ends_is_a_timeout(server):
    server.judge = lambda request: Response(completion("x").body, drip=0.1)
    c = judged_by(server.model | {"timeout": 0.3, "retries": 0})
    assert (c.verdict, c.terminated_by, c.fault) == ("unknown", "timeout", "judge")


def test_an_oversized_reply_is_refused(server):
    server.judge = lambda request: "x" * 9_000_000
    assert "larger than the limit" in judged_by(server.model).reason


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (failure(401, f"Incorrect key {KEY}"), "API key was refused"),
        (failure(404, "no such model"), "model, its address or its key is wrong"),
        (failure(429, "pay up", "insufficient_quota"), "quota is spent"),
        (failure(400, "Unsupported parameter: temperature"), "Unsupported parameter"),
    ],
)
def test_a_fatal_error_stops_the_run_with_one_message(server, cli, reply, cause):
    server.user = lambda request: reply
    Path(".env").write_text(f"LAB_KEY={KEY}\n")
    scenarios = [{"name": "s", "goal": "g", "criteria": RULES}]
    write_experiment("def agent(messages): ...", model=server.model | {"api_key_env": "LAB_KEY"}, scenarios=scenarios)
    done = cli("run", ".", "--repeat", 200, "--log-level", "debug")
    assert (done.returncode, cause in done.stdout.splitlines()[-1], "Traceback" in done.stderr) == (2, True, False)
    assert "coverage: INCOMPLETE" in done.stdout and len(done.stderr.splitlines()) < 5
    assert len(server.requests) < 30 and server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY not in done.stdout + done.stderr
    assert not any(KEY in str(frame.to_dict()) for frame in (em.load().runs, em.load().calls, em.load().superseded))


@pytest.mark.parametrize(
    ("refused", "reply"),
    [
        ((1,), failure(403, "The model requires moderation. Your input was flagged.")),
        ((2, 4, 6), Response("<html>Request blocked</html>", 403)),
    ],
)
def test_a_request_that_is_forbidden_for_its_words_does_not_stop_the_run(server, refused, reply):
    server.judge = lambda request: reply if len(server.requests) in refused else truthful(request)
    results = run_one(saying("Hi"), RULES, ONE_TURN, judge=server.model | {"concurrency": 1}, repeat=7)
    assert results.conversations["verdict"].value_counts().to_dict() == {
        "pass": 7 - len(refused),
        "unknown": len(refused),
    }


def test_a_key_that_loses_its_rights_stops_the_run(server):
    server.judge = lambda request: failure(403, "Key limit exceeded") if server.requests[1:] else truthful(request)
    with pytest.raises(em.EvalmatrixError, match="Key limit exceeded"):
        run_one(saying("Hi"), RULES, ONE_TURN, judge=server.model | {"concurrency": 1}, repeat=7)


def test_an_endpoint_that_is_not_there_stops_the_run():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(em.EvalmatrixError, match="cannot reach"):
            judged_by({"name": "m", "base_url": url, "retries": 0})
    assert em.load().coverage["state"].tolist() == ["missing"]


def test_a_providers_key_goes_to_no_other_endpoint(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    judged_by(server.model | {"name": "openai/gpt-4o"})
    assert KEY not in str(server.requests[0])


def test_a_redirect_is_not_followed(server):
    elsewhere = ModelServer()
    server.judge = lambda request: Response("", 307, {"Location": f"{elsewhere.url}/chat/completions"})
    with pytest.raises(em.EvalmatrixError, match="redirects"):
        judged_by(server.model)
    elsewhere.close()
    assert elsewhere.requests == []


def test_a_key_that_the_agent_leaks_reaches_neither_judge_nor_store(server, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)
    c = play(saying(f"It is {KEY}", ValueError(KEY)), RULES, model=server.model)
    assert KEY not in str(c) + str(server.requests)


def test_credentials_in_params_and_in_addresses_are_not_stored(server, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://shop:hunter2-0123@db/shop")
    server.judge = lambda request: failure(400, "bad token gateway-0123456789")
    judge = server.model | {"params": {"extra_headers": {"Authorization": "Bearer gateway-0123456789"}}}
    agent = saying("Hi", ValueError("cannot open postgres://shop:hunter2-0123@db/shop"))
    c = play(agent, RULES, {"script": ["One", "Two"], "goal": None}, judge=judge)
    assert (c.reason.count("[secret]"), "bad token [secret]" in str(c)) == (1, True)
    assert "hunter2" not in str(c) and "gateway-0123" not in str(c)


def test_a_word_that_stands_in_for_a_key_stays_in_the_transcript(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "anything")
    c = play(saying("Is there anything else?"), RULES, ONE_TURN, judge=server.model)
    assert c.messages[1].content == "Is there anything else?"


def test_a_missing_key_is_reported_before_any_call(server):
    with pytest.raises(em.InputError, match="needs LAB_KEY"):
        play(saying("Hi"), RULES, user=server.model, judge=server.model | {"api_key_env": "LAB_KEY"})
    assert server.requests == []


def test_cost_is_null_unless_every_call_has_a_price(server):
    priced = server.model | {"price": {"input": 1, "output": 10}}
    assert judged_by(priced).cost == pytest.approx(200e-6)
    assert play(saying("Hi"), RULES, user=server.model, judge=priced, max_turns=1).cost is None
    server.judge = lambda request: completion('{"findings": []}', usage=None)
    assert judged_by(priced).cost is None


def test_a_function_can_be_the_model():
    def model(messages):
        is_judge = "findings" in messages[0]["content"]
        return '{"findings": [{"id": "goal", "occurred": true, "quote": "Hi"}]}' if is_judge else "Hello"

    c = play(saying("Hi"), model=model)
    assert (c.verdict, c.cost, c.messages[0].content) == ("pass", None, "Hello")
