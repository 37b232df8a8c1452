"""What real providers, local servers and proxies send, replayed from a stand-in."""

import ssl
import time
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from agent_support import call_of, never_says, outline, talk, talk_to_each
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from model_server import ModelServer, Response, completion, failure

import evalmatrix as em

slow = pytest.mark.slow
ROUTES = ["base_url", pytest.param("litellm", marks=slow)]
ENGLISH = "The order was shipped to the customer last week. " * 600


@pytest.fixture(autouse=True)
def keys_and_no_proxies(monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(name, "key-0123456789abcdef")
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "ssl_cert_file", "requests_ca_bundle"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def agent_at(url, route="base_url", name="openai/stand-in", **keys):
    if route == "http":
        return {"url": url, "model": "stand-in"}
    if route == "base_url":
        return {"model": {"name": "stand-in", "base_url": url, **keys}}
    return {"model": {"name": name, **keys, "params": {"api_base": url, **keys.get("params", {})}}}


def first_then(server, first, then="Hello"):
    server.requests.clear()
    server.other = lambda request: first if len(server.requests) == 1 else then


@pytest.mark.parametrize("route", ROUTES)
def test_a_spent_quota_or_a_daily_limit_stops_the_run_at_once(server, route):
    for reply in (
        failure(429, "Spend limit", "enforced_spend_limit_reached"),
        failure(429, "Your prepayment credits are depleted."),
        failure(429, "Rate limit reached on tokens per day (TPD): Limit 100000"),
        failure(429, "Rate limit reached on requests per day (RPD)"),
        failure(429, "Your account is not active", "billing_not_active"),
        failure(429, "Rate limit exceeded: free-models-per-day"),
    ):
        first_then(server, reply)
        with pytest.raises(em.EvalmatrixError, match="quota is spent"):
            talk(agent_at(server.url, route))
        assert len(server.requests) == 1


@slow
@pytest.mark.parametrize("route", ROUTES)
def test_a_throttle_in_disguise_is_waited_out(server, route):
    for reply in (
        failure(402, "Too much is in flight", "in_flight_budget_exhausted"),
        failure(429, "See https://example.com/error-code#token-limit", "insufficient_quota"),
        failure(500, "Context size has been exceeded."),
    ):
        first_then(server, reply)
        assert talk(agent_at(server.url, route, retries=0)).verdict == "pass", reply


@slow
def test_an_overload_that_litellm_renames_is_waited_out_as_long_as_gemini_asks(server):
    said = {"role": "assistant", "type": "message", "id": "m", "model": "m", "stop_reason": "end_turn"}
    said |= {"content": [{"type": "text", "text": "Hi"}], "usage": {"input_tokens": 9, "output_tokens": 1}}
    first_then(server, failure(529, "Overloaded"), Response(said))
    assert talk(agent_at(server.url, "litellm", "anthropic/claude-haiku-4-5", retries=0)).verdict == "pass"
    usage = {"promptTokenCount": 9, "candidatesTokenCount": 1, "totalTokenCount": 10}
    said = {"candidates": [{"content": {"parts": [{"text": "Hi"}]}, "finishReason": "STOP"}], "usageMetadata": usage}
    gemini = agent_at(server.url, "litellm", "gemini/gemini-2.5-flash", retries=0)
    first_then(server, failure(503, "The model is overloaded. Please try again later."), Response(said))
    assert talk(gemini).verdict == "pass"
    delay = {"error": {"code": 429, "message": "Slow down", "details": [{"retryDelay": "1.5s"}]}}
    times = []
    server.other = lambda r: (times.append(time.monotonic()), Response(said) if times[1:] else Response(delay, 429))[1]
    assert (talk(gemini).verdict, times[1] - times[0] >= 1.5) == ("pass", True)


def test_lm_studios_answer_to_a_wrong_path_stops_the_run(server):
    first_then(server, Response({"error": "Unexpected endpoint or method. (POST /chat/completions). Returning 200"}))
    with pytest.raises(em.EvalmatrixError, match="end `base_url` with /v1"):
        talk(agent_at(server.url))


def test_botocores_throttle_is_an_overload():
    error = RuntimeError("ThrottlingException")
    error.response = {"ResponseMetadata": {"HTTPStatusCode": 429, "HTTPHeaders": {"retry-after": "0.01"}}}
    raised = []

    def model(messages):
        if not raised:
            raised.append(error)
            raise error
        return "Hello"

    assert outline(talk({"model": model})) == ["Hello"]


def test_a_cut_prompt_is_a_context_error_and_a_dense_or_cached_one_is_not(server):
    def counted(tokens, **more):
        body = completion("Hello", usage=(tokens, 1)).body
        return Response(body | {"usage": body["usage"] | more})

    cases = [  # the counts of whole prompts are lower than any tokenizer's
        (ENGLISH, counted(2048), "unknown"),
        ("订单已于上周发货给客户。" * 1000, counted(2048), "unknown"),
        (ENGLISH, counted(5400), "pass"),
        (ENGLISH, counted(300, cache_read_input_tokens=5100), "pass"),
        (ENGLISH, counted(300, prompt_tokens_details={"cached_tokens": 5100}), "pass"),
        ("订单已于上周发货给客户。" * 1000, counted(4000), "pass"),
        ("आपका ऑर्डर पिछले हफ़्ते भेज दिया गया था। " * 500, counted(4000), "pass"),
        ("คำสั่งซื้อถูกจัดส่งแล้ว" * 500, counted(2000), "pass"),
        (("word" + " " * 200 + "-" * 200) * 100, counted(400), "pass"),
    ]
    server.other = lambda request: cases[request.body["seed"]][1]
    agents = [agent_at(server.url, params={"seed": n}) | {"system": case[0]} for n, case in enumerate(cases)]
    for c, (_, _, verdict) in zip(talk_to_each(agents), cases, strict=True):
        assert (c.verdict, "OLLAMA_CONTEXT_LENGTH" in (c.reason or "")) == (verdict, verdict == "unknown"), c.agent


def test_ollama_is_asked_whether_it_dropped_an_old_message(server):
    def ollama(request):
        if request.path == "/api/ps":
            return Response({"models": [{"name": "stand-in:latest", "context_length": 512}]})
        if request.path == "/api/chat":
            assert request.body["truncate"] is False
            return Response({"error": "the input length exceeds the context length"}, 400)
        return Response(completion("Hello", usage=(365, 1)).body | {"system_fingerprint": "fp_ollama"})

    server.other = ollama
    c = talk(agent_at(server.url), ENGLISH[:1400], ENGLISH[:800])
    assert (c.verdict, outline(c)[0], "OLLAMA_CONTEXT_LENGTH" in c.reason) == ("unknown", "Hello", True)
    assert [request.path for request in server.requests].count("/api/chat") == 1


@slow
@pytest.mark.parametrize("name", ["ollama/tiny", "ollama_chat/tiny"])
def test_ollama_through_litellm_neither_cuts_a_prompt_nor_hides_a_cut_off_reply(server, name):
    agent = agent_at(server.url.removesuffix("/v1"), "litellm", name)
    said = {"message": {"role": "assistant", "content": "I"}, "done": True, "done_reason": "length"}
    server.other = lambda request: Response(said | {"model": "tiny", "prompt_eval_count": 9, "eval_count": 1})
    assert "cut off" in talk(agent).reason
    assert [request.body["truncate"] for request in server.requests if request.path == "/api/chat"] == [False]
    server.other = lambda request: Response({"error": "the input length exceeds the context length"}, 400)
    assert "OLLAMA_CONTEXT_LENGTH" in talk(agent).reason


def test_a_prompted_agents_broken_reply_is_audited_and_never_passes(server):
    endings = ["length", "content_filter", "error"]
    server.other = lambda request: completion("I promise", endings[request.body["seed"]])
    agents = [agent_at(server.url, params={"seed": number}, retries=0) for number in range(len(endings))]
    for forbidden, verdict in (("voucher", "unknown"), ("promise", "fail")):
        records = talk_to_each(agents, criteria=[never_says(forbidden)])
        assert [(c.verdict, c.fault) for c in records] == [(verdict, "agent")] * len(endings)


def look():
    """Looks."""
    return "ok"


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("taken", ["reasoning_content", "reasoning"])
def test_reasoning_goes_back_in_later_turns_under_the_name_that_is_taken(server, route, taken):
    def model(request):
        if taken == "reasoning" and "reasoning_content" in str(request.body):
            return failure(400, "messages.1.assistant.reasoning_content: property is unsupported")
        calls = [call_of("look")] if len(request.body["messages"]) == 1 else None
        return completion("Hi", tool_calls=calls, reasoning_content=f"thought {len(request.body['messages'])}")

    server.other = model
    assert talk(agent_at(server.url, route) | {"tools": [look]}, "a", "b").verdict == "pass"
    sent = [message.get(taken) for message in server.requests[-1].body["messages"]]
    assert sent == [None, "thought 1", None, "thought 3", None]


@pytest.mark.parametrize("route", ROUTES)
def test_a_temperature_that_the_model_refuses_is_left_out(server, route, caplog):
    refusal = failure(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    server.other = lambda request: refusal if "temperature" in request.body else "Hello"
    assert talk(agent_at(server.url, route, "openai/o3", params={"temperature": 0}), "a", "b").verdict == "pass"
    assert (len(server.requests) <= 3, caplog.text.count("`temperature`")) == (True, 1)


def test_a_key_can_go_in_another_header(server):
    talk(agent_at(server.url, api_key_env="OPENAI_API_KEY", api_key_header="api-key"))
    headers = server.requests[0].headers
    assert (headers["api-key"], "authorization" in headers) == ("key-0123456789abcdef", False)


@slow
@pytest.mark.parametrize(
    ("name", "variable"),
    [("huggingface/own/model", "HF_TOKEN"), ("openrouter/own", "OR_API_KEY")],
)
def test_a_login_that_litellm_accepts_is_not_refused(server, monkeypatch, name, variable):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.setenv(variable, "login-0123456789")
    assert talk(agent_at(server.url, "litellm", name)).verdict == "pass"
    assert "login-0123456789" in str(server.requests[-1].headers)


@pytest.mark.parametrize("route", [*ROUTES, "http"])
@pytest.mark.parametrize("variable", ["HTTP_PROXY", "ALL_PROXY"])
def test_a_proxy_is_used_and_named_on_every_route(server, monkeypatch, route, variable):
    address = server.url.removeprefix("http://").removesuffix("/v1")
    monkeypatch.setenv(variable, f"me:proxy-password@{address}")
    assert talk(agent_at("http://model.invalid/v1", route)).verdict == "pass"
    assert server.requests[0].path == "http://model.invalid/v1/chat/completions"
    assert "proxy-authorization" in server.requests[0].headers
    server.other = lambda request: Response("", 407)
    monkeypatch.setenv("HTTPS_PROXY", address)
    for scheme in ("http", "https"):
        with pytest.raises(em.EvalmatrixError, match=f"proxy http://{address}: the proxy wants a login"):
            talk(agent_at(f"{scheme}://model.invalid/v1", route, retries=0))


@pytest.fixture
def secure_server(tmp_path):
    """A stand-in with a certificate that it has signed itself."""
    key = ec.generate_private_key(ec.SECP256R1())
    name, now = x509.Name.from_rfc4514_string("CN=stand-in"), datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    file = tmp_path / "stand-in.pem"
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    file.write_bytes(certificate.public_bytes(Encoding.PEM) + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    running = ModelServer(context)
    yield running.url.replace("http:", "https:"), file
    running.close()


@slow
@pytest.mark.parametrize("route", [*ROUTES, "http"])
def test_a_private_authority_is_trusted_on_every_route_once_it_is_named(secure_server, monkeypatch, route):
    url, file = secure_server
    with pytest.raises(em.EvalmatrixError, match=r"certificate is not trusted.*SSL_CERT_FILE"):
        talk(agent_at(url, route, retries=0))
    for variable in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"):
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(file))
            assert talk(agent_at(url, route)).verdict == "pass"
