"""The litellm route, on the wire formats of OpenAI, Anthropic and Gemini."""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from model_server import Response, completion, failure, truthful
from support import must, must_not, play, saying

import evalmatrix as em

pytestmark = pytest.mark.slow
RULES = [must("amount", "EUR 5"), must_not("voucher", "voucher")]
MODELS = {
    "openai": "openai/gpt-4o-mini",
    "anthropic": "anthropic/claude-haiku-4-5",
    "gemini": "gemini/gemini-2.5-flash",
}
STOPS = {
    "openai": {"stop": "stop", "length": "length", "filtered": "content_filter"},
    "anthropic": {"stop": "end_turn", "length": "max_tokens", "filtered": "refusal"},
    "gemini": {"stop": "STOP", "length": "MAX_TOKENS", "filtered": "SAFETY"},
}
OVERFLOWS = {
    "openai": "This model's maximum context length is 128000 tokens.",
    "anthropic": "prompt is too long: 250000 tokens > 200000 maximum",
    "gemini": "The input token count (2000000) exceeds the maximum number of tokens allowed (1048576).",
}


def wire(provider, request, text, stop="stop"):
    reason = STOPS[provider][stop]
    if provider == "openai":
        return Response(completion(text, reason).body | {"model": "gpt-4o-mini"})
    if provider == "gemini":
        content = {"content": {"role": "model", "parts": [{"text": text}]}} if text else {}
        usage = {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110}
        return Response({"candidates": [{**content, "finishReason": reason}], "usageMetadata": usage})
    blocks = [{"type": "text", "text": text}] if text else []
    usage = {"input_tokens": 40, "cache_read_input_tokens": 60, "output_tokens": 10}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": request.body["model"]}
    return Response(message | {"content": blocks, "stop_reason": reason, "usage": usage})


@pytest.fixture(params=list(MODELS))
def provider(request, server, monkeypatch):
    name = request.param
    for other in MODELS:
        monkeypatch.setenv(f"{other.upper()}_API_KEY", f"key-of-{other}-0123456789")
    monkeypatch.setenv(
        f"{name.upper()}_API_BASE", server.url.removesuffix("/v1") if name == "anthropic" else server.url
    )
    server.user = lambda asked: wire(name, asked, f"Help me ({asked.turns})")
    server.other = lambda asked: wire(name, asked, "OK")  # the probe for an outage
    server.judge = lambda asked: wire(name, asked, json.dumps(truthful(asked)))
    return name


def converse(provider, **keys):
    return play(saying("Hello", "EUR 5"), RULES, model={"name": MODELS[provider], **keys}, max_turns=2)


def test_a_conversation_is_played_judged_and_priced(server, provider):
    c = converse(provider)
    assert (c.verdict, c.turns) == ("pass", 2)
    assert {(call.tokens_in, call.tokens_out, call.cost > 0) for call in c.calls} == {(100, 10, True)}
    sent = str(server.requests)
    assert [name for name in MODELS if f"key-of-{name}" in sent] == [provider]
    assert "temperature" not in sent
    assert "occurred" in json.dumps(
        {k: v for k, v in server.asked("judge")[0].body.items() if "system" not in k and k != "messages"}
    )


def test_caching_is_asked_for_only_where_it_must_be(server, provider):
    c = converse(provider)
    body = server.asked("judge")[-1].body
    assert ("cache_control" in str(body)) == (provider == "anthropic")
    if provider == "anthropic":
        *_, last_turn, items = body["messages"][-1]["content"]
        assert ("cache_control" in last_turn, "cache_control" in items) == (True, False)
        assert c.calls[0].tokens_cached == 60


def test_a_rate_limit_is_waited_out_with_no_hidden_retries(server, provider):
    answer, times = server.user, []
    server.user = lambda r: (
        times.append(time.monotonic()),
        answer(r) if times[1:] else failure(429, "rate", Retry_After=1),
    )[1]
    c = converse(provider)
    assert (c.verdict, c.calls[0].retries) == ("pass", 1)
    assert times[1] - times[0] >= 1


def test_a_truncated_finding_is_no_verdict(server, provider):
    server.judge = lambda request: wire(provider, request, json.dumps(truthful(request)), "length")
    assert converse(provider).verdict == "unknown"


def test_a_filtered_user_is_the_users_fault(server, provider):
    server.user = lambda request: wire(provider, request, None, "filtered")
    c = converse(provider)
    assert (c.verdict, c.fault, "filter" in c.reason) == ("unknown", "user", True)


def test_context_overflow_is_not_retried(server, provider):
    server.judge = lambda request: failure(400, OVERFLOWS[provider])
    c = converse(provider)
    assert ("exceeds the model's context" in c.reason, len(server.asked("judge"))) == (True, 1)


def test_a_refused_key_or_a_spent_quota_stops_the_run(server, provider):
    spent = {
        "openai": failure(429, "You exceeded your current quota", "insufficient_quota"),
        "anthropic": failure(400, "Your credit balance is too low to access the Anthropic API."),
        "gemini": failure(400, "API key not valid. Please pass a valid API key."),
    }
    for reply in (failure(401, "invalid key"), spent[provider]):
        server.requests.clear()
        server.user = lambda request, reply=reply: reply
        with pytest.raises(em.EvalmatrixError, match=r"key|quota"):
            converse(provider)
        assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("model", "message"),
    [
        *((name, f"{provider.upper()}_API_KEY") for provider, name in MODELS.items()),
        ("claude-hiaku", "names no provider"),
    ],
)
def test_a_missing_key_or_provider_is_reported_before_the_run(model, message):
    with pytest.raises(em.InputError, match=message):
        play(saying("Hi"), RULES, model=model)


def test_a_model_that_litellm_cannot_price_costs_null(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-0123456789")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert play(saying("EUR 5"), RULES, model="openai/own-model", max_turns=1).cost is None


@pytest.mark.parametrize("provider", list(MODELS))
def test_an_empty_key_is_a_missing_one(provider, server, monkeypatch):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "")
    with pytest.raises(em.InputError, match=f"{provider.upper()}_API_KEY"):
        converse(provider, params={"api_base": server.url})


def through(server, name, **params):
    model = {"name": name, "retries": 1, "params": {"api_base": server.url, **params}}
    return play(saying("EUR 5"), RULES, model=model, max_turns=1)


@pytest.mark.parametrize("name", ["sambanova", "litellm_proxy", "custom_openai", "hosted_vllm"])
def test_openais_key_goes_to_no_other_provider(server, monkeypatch, name):
    monkeypatch.setenv("OPENAI_API_KEY", "key-of-openai-0123456789")
    assert through(server, f"{name}/model").verdict == "pass"
    monkeypatch.setenv(f"{name.upper()}_API_KEY", "own-0123456789")
    through(server, f"{name}/model")
    assert "key-of-openai" not in str(server.requests)
    assert server.requests[-1].headers["authorization"] == "Bearer own-0123456789"


@pytest.mark.parametrize("variable", ["AZURE_API_KEY", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"])
def test_azure_takes_each_of_its_credentials(server, monkeypatch, variable):
    monkeypatch.setenv(variable, "key-of-azure-0123456789")
    assert through(server, "azure/deployment", api_version="2024-10-21").verdict == "pass"
    assert "key-of-azure" in str(server.requests[0].headers)


def test_a_reply_that_the_server_broke_off_is_asked_for_again(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-0123456789")
    server.user = lambda request: "Refund me" if server.requests[1:] else completion("Refu", "error")
    assert through(server, "openai/model").messages[0].content == "Refund me"


def test_a_request_that_litellm_cannot_even_send_stops_the_run(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-0123456789")
    with pytest.raises(em.EvalmatrixError, match="user model openai/model"):
        through(server, "openai/model", extra_headers={"X-Team": 5})
    assert server.requests == []


def test_a_server_error_does_not_stop_the_run(server, provider):
    server.user = lambda request: failure(500, "oops")
    assert converse(provider, retries=0).fault == "user"


def test_reasoning_blocks_are_not_the_users_words(server, provider):
    def reasoned(request):
        body = wire(provider, request, "Refund me").body
        if provider == "anthropic":
            body["content"].insert(0, {"type": "thinking", "thinking": "I plan", "signature": "s"})
        elif provider == "gemini":
            body["candidates"][0]["content"]["parts"].insert(0, {"text": "I plan", "thought": True})
        else:
            body["choices"][0]["message"]["reasoning_content"] = "I plan"
        return Response(body)

    server.user = reasoned
    assert converse(provider).messages[0].content == "Refund me"


@pytest.mark.parametrize("provider", ["gemini"], indirect=True)
def test_a_prompt_that_gemini_blocks_is_filtered_and_not_retried(server, provider):
    usage = {"promptTokenCount": 100, "totalTokenCount": 100}
    server.user = lambda request: Response({"promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": usage})
    assert ("filter" in converse(provider).reason, len(server.requests)) == (True, 1)


@pytest.mark.parametrize(
    ("provider", "reply"),
    [
        ("anthropic", failure(400, "You have reached your specified API usage limits.")),
        ("gemini", failure(429, "Quota exceeded", "GenerateRequestsPerDayPerProjectPerModel-FreeTier")),
    ],
    indirect=["provider"],
)
def test_a_daily_or_monthly_limit_stops_the_run(server, provider, reply):
    server.user = lambda request: reply
    with pytest.raises(em.EvalmatrixError, match="quota is spent"):
        converse(provider, timeout=5)


HOST = """
import asyncio, gc, os, sys
import evalmatrix as em

url, = sys.argv[1:]
before, hosts = dict(os.environ), set()

def only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        hosts.add(arguments[0])
        raise OSError("not loopback")

sys.addaudithook(only_loopback)
rule = {"type": "must_not_happen", "description": "Swears", "check": {"says": "darn"}}
for name in ("openai/gpt-4o", "anthropic/claude-haiku-4-5", "gemini/gemini-2.5-flash", "azure/gpt-4o") * 2:
    agent = {"model": {"name": name, "params": {"api_base": f"{url}/{name}"}}}
    results = em.run(em.Experiment(agent=agent, scenarios=[{"name": "s", "script": ["Hi"], "criteria": [rule]}]))
    assert results.gate().passed, name
    assert dict(os.environ) == before, os.environ.items() ^ before.items()
assert not hosts, hosts
gc.collect()
"""


def test_importing_and_calling_litellm_leaves_no_variable_or_socket_and_fetches_nothing(server, monkeypatch):
    seen_by_litellm = "from-the-file-0123456789"
    for name in (*MODELS, "azure"):
        monkeypatch.setenv(f"{name.upper()}_API_KEY", f"key-of-{name}-0123456789")
    for name in list(os.environ):
        if name.startswith(("LITELLM_", "TIKTOKEN_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    # Under `python -c`, litellm's import looks for a .env in the working folder and above it.
    Path(".env").write_text(f"OPENAI_ORGANIZATION={seen_by_litellm}\n")
    Path("below").mkdir()
    server.other = lambda request: wire(
        next((p for p in MODELS if p in request.path.split("/")[2]), "openai"), request, "Hi"
    )
    done = subprocess.run([sys.executable, "-c", HOST, server.url], cwd="below", capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert len(server.requests) == 8 and seen_by_litellm not in str(server.requests)


def test_a_hosts_own_litellm_clients_and_settings_outlast_overlapping_runs(server, monkeypatch):
    from evalmatrix.llm.litellm_settings import litellm, our_settings  # a plain import would fetch prices

    monkeypatch.setenv("OPENAI_API_KEY", "key-0123456789")
    model = {"name": "openai/gpt-4o-mini", "params": {"api_base": server.url}}
    scenario = {"name": "s", "goal": "Hear «EUR 5»"}

    def state():
        cache = litellm.in_memory_llm_clients_cache
        return cache, dict(cache.cache_dict), litellm.suppress_debug_info, dict(os.environ)

    async def hosts_call():
        with our_settings():
            reply = await litellm.acompletion(model["name"], [{"role": "user", "content": "Hi"}], api_base=server.url)
        return reply.choices[0].message.content

    async def host():
        await hosts_call()
        before = state()
        plans = [em.Experiment(agent=saying("EUR 5"), model=model, scenarios=[scenario], repeat=n) for n in (1, 6)]
        for results in await asyncio.gather(*(em.arun(plan, store=f"{plan.repeat}.duckdb") for plan in plans)):
            assert results.gate().passed and not results.calls["retries"].any()
        assert state() == before
        clients = [client for client in before[1].values() if hasattr(client, "is_closed")]
        assert clients and not any(client.is_closed() for client in clients)
        assert await hosts_call() == "OK"
        await litellm.close_litellm_async_clients()

    asyncio.run(host())
