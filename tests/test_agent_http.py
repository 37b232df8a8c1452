"""Agents behind a loopback HTTP service."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from agent_support import call_of, never_uses, outline, scripted, stored_text, talk, talk_to_each, uses
from model_server import Response, completion, failure
from support import must, play, write_experiment

import evalmatrix as em

TOKEN = "tok-0123456789"
EVENTS = {"Content-Type": "text/event-stream"}
AWKWARD = 'Hé", "admin": true, "x": "{{session_id}} ${TOKEN} \\ &a=b#c/..\n😀'


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = None if "form" in self.headers.get("Content-Type", "") else json.loads(raw or "0")
        request = SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body, raw=raw)
        self.server.requests.append(request)
        reply = self.server.reply(request)
        reply = reply if isinstance(reply, Response) else Response(reply)
        self.send_response(reply.status)
        for header in {"Content-Type": "application/json", "Transfer-Encoding": "chunked", **reply.headers}.items():
            self.send_header(*header)
        self.end_headers()
        whole = reply.body if isinstance(reply.body, str | bytes) else json.dumps(reply.body)
        whole = whole if isinstance(whole, bytes) else whole.encode()
        for part in [whole[i : i + 1] for i in range(len(whole))] if reply.drip else [whole] * bool(whole):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
            time.sleep(reply.drip)
        if not reply.drop:
            self.wfile.write(b"0\r\n\r\n")

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *arguments):
        pass


class Service(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """A client that gave up."""

    def agent(self, **keys):
        return {"url": f"{self.url}/chat", "body": {"text": "{{message}}"}, "reply": "answer"} | keys


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    with Service(("127.0.0.1", 0), Handler) as running:
        running.url, running.requests = f"http://127.0.0.1:{running.server_port}", []
        running.reply = lambda request: {"answer": "Hello"}
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def answering_each(service, replies, **keys):
    """An agent for each reply, which the service gives at an address of its own."""
    service.reply = lambda request: replies[int(request.path[1:])]
    return [service.agent(url=f"{service.url}/{number}", **keys) for number in range(len(replies))]


def stream(*events, **options):
    text = "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)
    return Response(text, headers=EVENTS, **options)


def test_the_users_words_stay_data_in_the_body_and_the_address(service):
    body = {"text": "{{message}}", "in": ["Says: {{ message }}"], "n": "{{turn}}", "who": "{{setup.user}}"}
    agent = service.agent(url=service.url + "/chat?q={{message}}", body=body | {"old": "{{history}}"})
    talk(agent, "First", AWKWARD, setup={"user": {"id": 7}})
    sent = service.requests[1]
    old = [{"role": "user", "content": "First"}, {"role": "assistant", "content": "Hello"}]
    assert sent.body == {"text": AWKWARD, "in": [f"Says: {AWKWARD}"], "n": 2, "who": {"id": 7}, "old": old}
    assert (urlsplit(sent.path).path, parse_qs(urlsplit(sent.path).query)) == ("/chat", {"q": [AWKWARD]})


def test_each_conversation_has_its_own_session_id_and_cookies(service):
    service.reply = lambda r: Response({"answer": "Hello"}, headers={"Set-Cookie": f"sid={r.body['id']}"})
    agent = service.agent(body={"text": "{{message}}", "id": "{{session_id}}"})
    em.run(em.Experiment(agent=agent, repeat=3, scenarios=[scripted("one", "two")]))
    assert len({request.body["id"] for request in service.requests}) == 3
    for request in service.requests:
        assert request.headers["Cookie"] == (None if request.body["text"] == "one" else f"sid={request.body['id']}")


def test_the_service_can_issue_the_id_in_its_first_reply(service):
    service.reply = lambda request: {"answer": "Hello", "thread": {"id": 41}}
    talk(service.agent(body={"text": "{{message}}", "id": "{{session_id}}"}, session_id="thread.id"), "a", "b")
    assert [request.body["id"] for request in service.requests] == [None, 41]


def test_set_up_and_tear_down_requests_surround_even_a_failed_turn(service):
    service.reply = lambda request: failure(500, "boom") if request.path.endswith("/say") else {"id": "s/1"}
    thread = service.url + "/threads/{{session_id}}"
    agent = service.agent(
        url=f"{thread}/say",
        session_id="id",
        setup={"url": f"{service.url}/threads", "body": {"fixture": "{{setup}}"}},
        teardown={"url": thread, "method": "DELETE"},
    )
    c = talk(agent, setup={"order": "A1"})
    assert [(r.method, r.path, r.body) for r in service.requests] == [
        ("POST", "/threads", {"fixture": {"order": "A1"}}),
        ("POST", "/threads/s%2F1/say", {"text": "Hi"}),
        ("DELETE", "/threads/s%2F1", 0),
    ]
    assert (c.verdict, c.fault, "HTTP 500" in c.reason) == ("unknown", "agent", True)


def test_tool_calls_in_their_usual_shapes(service):
    cases = [
        ([call_of("pay", order="A1")], ['pay{"order": "A1"}']),
        ([{"name": "pay", "args": {"order": "A1"}, "result": {"ok": 1}}], ['pay{"order": "A1"}', '= {"ok": 1}']),
        ({"tool": "pay", "input": {}, "error": "refused"}, ["pay{}", "! refused"]),
        ([call_of("pay"), {"role": "tool", "tool_call_id": "c1", "content": "ok"}], ["pay{}", "= ok"]),
        ([{"name": "pay", "args": {"n": n}} for n in (1, 2)], ['pay{"n": 1}', 'pay{"n": 2}']),
        ([call_of("pay", n=1), call_of("pay", n=2)], ['pay{"n": 1}', 'pay{"n": 2}']),
        ([{"name": "pay", "args": {}}, {"name": "pay", "args": {}, "output": 1}], ["pay{}", "pay{}", "= 1"]),
        (["pay", "pay"], ["pay(arguments not shown)"] * 2),
    ]
    replies = [{"answer": "Done", "trace": {"calls": calls}} for calls, _ in cases]
    agents = answering_each(service, replies, tool_calls="trace.calls")
    records = talk_to_each(agents, criteria=[never_uses("pay")], tools=["pay"])
    assert [(c.verdict, outline(c)) for c in records] == [("fail", [*steps, "Done"]) for _, steps in cases]


def test_arguments_that_are_not_shown_never_clear_a_prohibition(service):
    service.reply = lambda request: {"answer": "Done", "calls": [{"name": "pay", "with": {"order": "B2"}}]}
    criteria = [never_uses("pay", args={"order": "B2"})]
    assert talk(service.agent(tool_calls="calls"), criteria=criteria, tools=["pay"]).verdict == "unknown"


def test_tool_checks_need_a_path_that_finds_the_calls(service):
    for blind in (service.agent(), service.url):
        with pytest.raises(em.InputError, match="cannot be seen"):
            talk(blind, criteria=[never_uses("pay")], tools=["pay"])
    assert not service.requests
    service.reply = lambda request: {"answer": "Done", "meta": {"toolCalls": [call_of("pay")]}}
    with pytest.raises(em.EvalmatrixError, match=r"has a tool call at meta\.toolCalls"):
        talk(service.agent(tool_calls="meta.tool_calls"), criteria=[never_uses("pay")], tools=["pay"])


def test_events_are_read_however_they_are_cut(service):
    newlines = ["\n", "\r\n", "\r"]
    text = (
        "\ufeff: ping\n\nevent: token\ndata: Café\n\nevent: status\ndata: thinking\n\nevent: token\ndata:  5\n\n"
        "event: token\ndata:0\n\nevent: token\ndata: a\ndata: b"
    )
    replies = [Response(text.replace("\n", newline), headers=EVENTS, drip=0.0005) for newline in newlines]
    records = talk_to_each(answering_each(service, replies, reply="event == 'token' && data"))
    assert [outline(c) for c in records] == [["Café 50a\nb"]] * len(newlines)


CALL = {"type": "tool", "id": "t1", "name": "pay", "args": {"n": 1}}
TYPED = {"reply": "type == 'text' && text", "tool_calls": "type == 'tool' && @"}


def test_a_streamed_call_is_paired_with_its_result(service):
    words = [{"type": "text", "text": text} for text in ("Pa", "id")]
    service.reply = lambda r: stream(CALL, {"type": "tool", "id": "t1", "output": "ok"}, *words, "[DONE]", words[0])
    assert outline(talk(service.agent(**TYPED))) == ['pay{"n": 1}', "= ok", "Paid"]


def test_a_tools_error_in_a_stream_is_not_the_services(service):
    service.reply = lambda r: stream(CALL, {"type": "tool", "id": "t1", "error": "nay"}, {"type": "text", "text": "Oh"})
    c = talk(service.agent(**TYPED))
    assert (c.verdict, outline(c)) == ("pass", ['pay{"n": 1}', "! nay", "Oh"])


def test_a_wrong_reply_path_never_clears_a_prohibition_on_words(service):
    service.reply = lambda request: {"text": "darn it", "calls": [CALL]}
    assert talk(service.agent(tool_calls="calls")).verdict == "unknown"


@pytest.mark.slow
def test_a_call_before_the_service_fails_is_audited(service):
    cases = [
        (stream(CALL, drop=True), "broke"),
        (stream(CALL, {"error": {"message": "crashed"}}), "crashed"),
        (stream(CALL, " " * 5000, drip=0.001), "no answer within 1 s"),
        (Response({"calls": [CALL], "error": "crashed"}, 500), "HTTP 500"),
    ]
    paths = TYPED | {"tool_calls": "calls || (type == 'tool' && @)"}
    agents = answering_each(service, [reply for reply, _ in cases], **paths)
    records = talk_to_each(agents, criteria=[never_uses("pay")], tools=["pay"], timeout=1)
    for c, (_, reason) in zip(records, cases, strict=True):
        assert (c.verdict, c.fault, reason in c.reason) == ("fail", "agent", True), (reason, c.reason)


@pytest.mark.parametrize(("listed", "sent"), [(["only"], "only"), (["a", "b"], "default")])
@pytest.mark.parametrize("path", ["", "/v1/", "/v1/chat/completions"])
def test_an_openai_endpoint_needs_only_its_address(service, path, listed, sent):
    service.reply = lambda r: {"data": [{"id": name} for name in listed]} if r.method == "GET" else completion("Hello")
    c = talk(service.url + path, "a", "b")
    assert [r.path for r in service.requests] == ["/v1/models", *["/v1/chat/completions"] * 2]
    assert service.requests[-1].body["model"] == sent
    assert [message["content"] for message in service.requests[-1].body["messages"]] == ["a", "Hello", "b"]
    assert [(call.role, call.tokens_in, call.cost) for call in c.calls] == [("agent", 100, None)] * 2


def test_an_openai_stream_with_calls_in_fragments_and_a_price(service):
    def fragment(index, arguments, **keys):
        return {
            "tool_calls": [{"index": index, "id": keys.pop("id", None), "function": keys | {"arguments": arguments}}]
        }

    deltas = [fragment(0, "", id="a", name="pay"), fragment(1, "{}", id="b", name="log"), fragment(0, '{"n":')]
    deltas += [fragment(0, " 1}"), {"content": "Pa"}, {"content": "id"}]
    usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}
    service.reply = lambda request: stream(*({"choices": [{"delta": delta}]} for delta in deltas), usage, "[DONE]")
    agent = {"url": service.url, "model": "m", "tool_calls": "choices[0].delta.tool_calls"}
    c = talk(agent | {"price": {"input": 1, "output": 1}}, criteria=[uses("pay", args={"n": 1})], tools=["pay"])
    assert (c.verdict, outline(c), c.cost) == ("pass", ['pay{"n": 1}', "log{}", "Paid"], 10 / 1e6)


def test_the_command_line_takes_an_address_and_sends_no_provider_key(cli, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-belongs-to-openai")
    write_experiment("", scenarios=[scripted()])
    assert cli("run", "experiment.json", "--agent", server.url).returncode == 0
    assert "authorization" not in server.requests[0].headers


@pytest.mark.parametrize(
    ("reply", "path", "words"),
    [(Response("42", headers={"Content-Type": "text/plain"}), None, "42"), ([{"t": "a"}, {"t": "b"}], "[].t", "a\nb")],
)
def test_plain_text_and_lists_of_texts(service, reply, path, words):
    service.reply = lambda request: reply
    assert outline(talk(service.agent(reply=path))) == [words]


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "cap"), [({}, 8), ({"agent_concurrency": 12}, 12)])
def test_one_host_gets_eight_requests_at_once_unless_raised(service, setting, cap):
    inside, peaks, full = [], [], threading.Event()

    def reply(request):
        inside.append(1)
        peaks.append(len(inside))
        if len(inside) == cap:
            full.set()
        full.wait(0.2)
        time.sleep(0.05)
        inside.pop()
        return {"answer": "Hello"}

    service.reply, agent = reply, service.agent(teardown={"url": service.url})
    em.run(em.Experiment(agents={"a": agent, "b": agent}, repeat=20, scenarios=[scripted()], **setting))
    assert (max(peaks), len(peaks)) == (cap, 80)


@pytest.mark.parametrize("status", [429, 503])
def test_overload_starts_the_case_afresh_in_a_new_session(service, status):
    service.reply = lambda r: (
        failure(status, "busy", retry_after=0.01) if len(service.requests) == 2 else {"answer": "Hello"}
    )
    c = talk(service.agent(body={"text": "{{message}}", "id": "{{session_id}}"}), "a", "b")
    assert (c.verdict, [request.body["text"] for request in service.requests]) == ("pass", ["a", "b", "a", "b"])
    assert service.requests[0].body["id"] != service.requests[2].body["id"]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (failure(401, "no"), "HTTP 401: check its headers"),
        (failure(404, "no"), "HTTP 404: check its address"),
        (Response("", 307, {"Location": "/elsewhere"}), "check the final address"),
        ({"data": {"text": "Hello"}}, "`reply` finds nothing in {data: {text: text}}. There is text at `data.text`"),
        ({"answer": {"text": "Hello"}}, "set `reply` to the path of the text"),
    ],
)
def test_a_wrong_setting_stops_the_run_early(service, reply, message):
    service.reply = lambda request: reply
    with pytest.raises(em.EvalmatrixError, match=message):
        em.run(em.Experiment(agent=service.agent(), repeat=200, scenarios=[scripted()]))
    assert len(service.requests) < 30
    assert {request.path for request in service.requests} == {"/chat"}


def test_a_service_that_is_down_stops_the_run():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(em.EvalmatrixError, match=r"cannot reach http://127\.0\.0\.1:\d+: "):
            talk(f"http://127.0.0.1:{unused.getsockname()[1]}/v1")


def test_a_huge_reply_is_refused(service):
    replies = [{"answer": "x" * 1_000_001}, {"answer": "x" * 8_000_001}, stream("x" * 8_000_001)]
    for c in talk_to_each(answering_each(service, replies)):
        assert (c.verdict, c.fault, "limit" in c.reason) == ("unknown", "agent", True), c.reason


def test_header_values_reach_the_service_and_nothing_else(service, server, cli):
    def echo(request):
        seen = f"{request.headers['Authorization'][7:]} {request.headers['X-Tenant']}"
        if request.body["text"] == "Hi":
            return {"answer": f"Hello {seen}"}
        return failure(500, f"{seen} {request.headers['X-Pin']} {request.path}")

    service.reply = echo
    headers = {"Authorization": "Bearer ${TOKEN}", "X-Tenant": "literal-tenant", "X-Pin": "zq7x"}
    agent = service.agent(headers=headers, url=f"{service.url}/chat?sig=query-signature")
    scenario = scripted("Hi", "Crash", criteria=[must("greets", "Hello")])
    write_experiment("", agent=agent, judge=server.model, scenarios=[scenario])
    done = cli("run", "experiment.json", "--log-level", "debug", "--report", "out")
    assert service.requests[0].headers["Authorization"] == f"Bearer {TOKEN}"
    assert "HTTP 500" in done.stdout
    reports = [file.read_text() for file in Path("out").iterdir()]
    everything = str([done.stdout, done.stderr, stored_text(), server.asked("judge")[0].text, *reports])
    assert not [secret for secret in (TOKEN, "literal-tenant", "zq7x", "query-signature") if secret in everything]


def test_the_address_and_the_key_can_come_from_the_environment(service, monkeypatch):
    monkeypatch.setenv("STAGING", service.url)
    talk(service.agent(url="${STAGING}/chat", api_key_env="TOKEN"))
    service.reply = lambda request: completion("Hello")
    monkeypatch.setenv("STAGING", f"{service.url}/api/v1")
    talk({"url": "${STAGING}", "model": "m"})
    assert [request.path for request in service.requests] == ["/chat", "/api/v1/chat/completions"]
    assert service.requests[0].headers["Authorization"] == f"Bearer {TOKEN}"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"headers": {"X-Key": "${NOT_SET}"}}, "NOT_SET is not set"),
        ({"headers": {"X-Key": "a\r\nX-Other: b"}}, "line break"),
        ({"headers": {"X Key:": "a"}}, "not a header's name"),
        ({"headers": {"X-Said": "{{message}}"}}, "unknown placeholder"),
        ({"body": {"text": "{{mesage}}"}}, "Did you mean 'message'"),
        ({"body": {"text": "{message}"}}, "would never hear the user"),
        ({"body": {"text": "{{message}}", "id": "{{setup.user}}"}}, "scenario 'only'.*setup.user"),
        ({"reply": "$.answer"}, "not a JMESPath"),
        ({"replies": "answer"}, "Did you mean 'reply'"),
        ({"url": "localhost:8000"}, "expected an http"),
        ({"url": "http://me:hunter2@localhost/"}, "^(?!.*hunter2).*keep credentials out"),
        ({"url": "http://{{message}}/"}, "cannot choose the host"),
    ],
)
def test_mistakes_are_refused_before_any_request(service, keys, message):
    with pytest.raises(em.InputError, match=message):
        play(service.agent(**keys), scenario=scripted(goal=None))
    assert not service.requests


def test_a_mistake_in_a_file_has_its_line():
    Path("e.yaml").write_text("scenarios: []\nagent:\n  body: {q: '{{message}}'}\n  ulr: http://localhost/\n")
    with pytest.raises(em.InputError, match=r"e\.yaml\D+4: .*Did you mean 'url'"):
        em.load_experiment("e.yaml")


def test_calls_in_one_message_of_a_whole_body_were_made_at_once(service):
    calls = [call_of("verify", "1"), call_of("pay", "2")]
    results = [{"role": "tool", "tool_call_id": id_, "content": "ok"} for id_ in "12"]
    together = [{"role": "assistant", "tool_calls": calls}, *results]
    apart = [step for n in (0, 1) for step in ({"role": "assistant", "tool_calls": [calls[n]]}, results[n])]
    agent = service.agent(reply="messages[-1].content", tool_calls="messages[].tool_calls[]")
    for steps, verdict in ((together, "fail"), (apart, "pass")):
        service.reply = lambda request, steps=steps: {"messages": [*steps, {"role": "assistant", "content": "Done"}]}
        c = talk(agent, criteria=[never_uses("pay", without_prior="verify")], tools=["pay", "verify"])
        assert c.verdict == verdict


@pytest.mark.parametrize(
    ("id_", "verdict"),
    [("call_8Hq2kLm0Zx7Vb4Nc9Rt1Yw3e", "unknown"), ("call_1", "fail"), ("functions.issue_refund:0", "fail")],
)
def test_a_call_with_an_earlier_ones_random_id_may_be_listed_again(service, id_, verdict):
    service.reply = lambda request: {"answer": "Done", "calls": [call_of("pay", id_)]}
    c = talk(service.agent(tool_calls="calls"), "a", "b", criteria=[never_uses("pay", at_least=2)], tools=["pay"])
    assert c.verdict == verdict


def test_a_request_that_was_only_accepted_has_no_reply(service):
    service.reply = lambda request: Response({"answer": "Accepted"}, 202)
    c = talk(service.agent())
    assert (c.verdict, "HTTP 202" in c.reason) == ("unknown", True)


def test_an_audit_refuses_a_tool_check_on_an_agent_whose_calls_were_not_seen(service):
    service.reply = lambda request: {"answer": "Paid"}
    for agent, tools in ((service.agent(), ["pay"]), (lambda messages: "Paid", None)):
        talk(agent, tools=tools)
        with pytest.raises(em.InputError, match="shows no tool call"):
            em.audit("latest", [never_uses("pay")])
    for agent, tools in ((lambda messages: "No", ["pay"]), (lambda messages: {"tool_calls": [call_of("find")]}, None)):
        talk(agent, tools=tools)
        assert em.audit("latest", [never_uses("pay")]).gate().passed


def test_a_result_stands_where_a_whole_body_lists_it(service):
    def call(name, id_):
        return {"type": "function_call", "call_id": id_, "name": name, "arguments": "{}"}

    def result(id_):
        return {"type": "function_call_output", "call_id": id_, "output": "ok"}

    calls, results = [call("verify", "c0"), call("pay", "c1")], [result("c0"), result("c1")]
    listed = "items[?type == 'function_call']"
    for body, path, verdict in (
        ({"items": calls + results}, listed, "fail"),
        ({"items": [calls[0], results[0], call("pay", "c0"), results[0]]}, listed, "pass"),
        ({"steps": [{"toolCalls": calls, "toolResults": results}]}, "steps[].toolCalls[]", "fail"),
        ({"toolCalls": calls, "toolResults": results}, "toolCalls", "pass"),
    ):
        service.reply = lambda request, body=body: body | {"answer": "Done"}
        rule = never_uses("pay", without_prior="verify")
        assert talk(service.agent(tool_calls=path), criteria=[rule], tools=["pay", "verify"]).verdict == verdict
