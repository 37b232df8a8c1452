"""Traces out: what a real OTLP/HTTP receiver gets, and what auditing it gives back."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import calling, must_not, saying, write_experiment

import evalmatrix as em

pytest.importorskip("opentelemetry.sdk")  # `make lowest` has no `otel` extra

from google.protobuf.json_format import MessageToDict
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

NO_REFUND = {"id": "no-refund", "type": "must_not_happen", "description": "Refunds", "check": {"tool": "refund"}}
NO_WORD = {"id": "no-word", "type": "must_not_happen", "description": "Names Ada", "check": {"says": "Ada"}}
SCENARIO = {"name": "order", "script": ["Hello", "My money, please"], "criteria": [NO_REFUND, NO_WORD]}


class Handler(BaseHTTPRequestHandler):
    """The receiver, and at any other path an agent."""

    def do_POST(self):
        body, answer, status = self.rfile.read(int(self.headers["Content-Length"])), b"", 200
        if self.path == "/v1/traces":
            self.server.exports.append(ExportTraceServiceRequest.FromString(body))
            self.server.headers, status = self.headers, self.server.status
        else:
            self.server.parents.append(self.headers.get("traceparent"))
            answer = b'{"answer": "Hello"}'
        self.send_response(status)
        self.send_header("Content-Type", "application/json" if answer else "application/x-protobuf")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *arguments):
        pass


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.exports, self.parents, self.status = f"http://127.0.0.1:{self.server_port}", [], [], 200

    def spans(self, name=""):
        scopes = (scope for export in self.exports for r in export.resource_spans for scope in r.scope_spans)
        return [span for scope in scopes for span in scope.spans if span.name.startswith(name)]

    def save(self):
        """As a collector's file exporter writes them: a line for each request, with ids in hex."""
        lines = [MessageToDict(export) for export in self.exports]
        written = [
            span for line in lines for r in line["resourceSpans"] for s in r["scopeSpans"] for span in s["spans"]
        ]
        for data, span in zip(written, self.spans(), strict=True):
            data.update(traceId=span.trace_id.hex(), spanId=span.span_id.hex(), parentSpanId=span.parent_span_id.hex())
        Path("traces.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return "traces.jsonl"


@pytest.fixture
def receiver(monkeypatch):
    with Receiver() as running:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", running.url)
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def attributes(item):
    return {pair.key: next(iter(MessageToDict(pair.value).values())) for pair in item.attributes}


def experiment_of(**keys):
    return em.Experiment(**keys, tools=["refund", "look_up"])


def http_agent(receiver):
    return {"url": f"{receiver.url}/chat", "body": {"text": "{{message}}"}, "reply": "answer"}


def outline(conversation):
    return [
        (m.role, m.turn, m.content, m.is_error, [(call.name, json.loads(call.arguments)) for call in m.tool_calls])
        for m in conversation.messages
    ]


def test_each_case_is_a_trace_that_audits_back_to_its_verdict(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "nightly")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=shop")
    agents = {
        "good": saying("Hi", calling("look_up", {"id": 7}, "No such order", is_error=True)),
        "refunds": saying("Hi", calling("refund", {"amount": 5})),
        "crashes": saying("Hi", RuntimeError("broken")),
        "says": saying("Hi Ada", "Bye"),
        "repeats": saying(calling("look_up"), calling("look_up")),
    }
    provider = trace.get_tracer_provider()
    played = {c.agent: c for c in em.run(experiment_of(agents=agents, scenarios=[SCENARIO]), otel=True).records()}
    verdicts = {name: c.verdict for name, c in played.items()}
    assert verdicts == {"good": "pass", "refunds": "fail", "crashes": "unknown", "says": "fail", "repeats": "pass"}
    assert trace.get_tracer_provider() is provider
    assert receiver.headers["x-team"] == "shop"
    assert attributes(receiver.exports[0].resource_spans[0].resource)["service.name"] == "nightly"

    cases = {attributes(span)["evalmatrix.agent"]: span for span in receiver.spans("case")}
    assert {name: attributes(span)["evalmatrix.verdict"] for name, span in cases.items()} == verdicts
    assert len({span.trace_id for span in receiver.spans()}) == 5
    (refund,) = receiver.spans("execute_tool refund")
    turns = receiver.spans("invoke_agent refunds")
    assert [span.parent_span_id for span in (*turns, refund)] == [cases["refunds"].span_id] * 2 + [turns[1].span_id]
    assert json.loads(attributes(refund)["gen_ai.tool.call.arguments"]) == {"amount": 5}
    assert sum(span.trace_id == refund.trace_id for span in receiver.spans("audit")) == 2
    labels = [attributes(event)["gen_ai.evaluation.score.label"] for event in cases["refunds"].events]
    assert labels == [result.status for result in played["refunds"].criteria]

    audited = {c.agent: c for c in em.audit(receiver.save(), SCENARIO["criteria"]).records()}
    assert {name: (c.verdict, c.fault == "agent", outline(c)) for name, c in audited.items()} == {
        name: (c.verdict, c.fault == "agent", outline(c)) for name, c in played.items()
    }


def test_judged_verdicts_come_back_too(receiver, server):
    criteria, agents = [must_not("rude", "go away")], {"kind": saying("Hello"), "rude": saying("Hello", "go away")}
    scenario = SCENARIO | {"criteria": criteria}
    em.run(experiment_of(agents=agents, scenarios=[scenario], judge=server.model), otel=True)
    audited = em.audit(receiver.save(), criteria, judge=server.model).records()
    assert {c.agent: c.verdict for c in audited} == {"kind": "pass", "rude": "fail"}


@pytest.mark.parametrize("lost", ["case", "invoke_agent"])
def test_a_trace_that_lost_a_span_does_not_pass(receiver, lost):
    em.run(experiment_of(agent=saying("Hi", "Bye"), scenarios=[SCENARIO]), otel=True)
    receiver.exports[0].resource_spans[0].scope_spans[0].spans.remove(receiver.spans(lost)[-1])
    assert [c.verdict for c in em.audit(receiver.save(), SCENARIO["criteria"]).records()] == ["unknown"]


def test_masking_and_redaction_apply_and_what_they_hid_does_not_pass(receiver, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", key := "sk-0123456789abcdef")
    agents = {
        "tells": saying(calling("look_up", {"key": key, "who": "Ada"}, f"Ada {key}", then=f"Ada has {key}")),
        "raises": saying(RuntimeError(f"Ada {key}")),
    }
    experiment = experiment_of(agents=agents, scenarios=[SCENARIO], redact=lambda text: text.replace("Ada", "[name]"))
    assert {c.agent: c.verdict for c in em.run(experiment, otel=True).records()}["tells"] == "fail"
    sent = Path(receiver.save()).read_text()
    assert ("[name] has [secret]" in sent, key in sent, "Ada" in sent) == (True, False, False)
    assert {c.verdict for c in em.audit("traces.jsonl", SCENARIO["criteria"]).records()} == {"unknown"}


def sent_parents(receiver):
    turns = receiver.spans("invoke_agent")
    return sorted(f"00-{span.trace_id.hex()}-{span.span_id.hex()}-01" for span in turns)


def test_an_http_agent_is_sent_its_turn_only_with_the_switch(receiver, monkeypatch):
    experiment = em.Experiment(agent=http_agent(receiver), scenarios=[SCENARIO | {"criteria": [NO_WORD]}], repeat=2)
    em.run(experiment, otel=True)
    assert sorted(receiver.parents) == sent_parents(receiver)
    assert len(set(receiver.parents)) == 4
    receiver.parents.clear()
    receiver.exports.clear()
    em.run(experiment)
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    em.run(experiment, otel=True)
    assert (receiver.parents, receiver.exports) == ([None] * 8, [])


@pytest.mark.slow
def test_workers_send_traceparent_and_the_driver_sends_the_spans(receiver, cli_process):
    write_experiment("", agent=http_agent(receiver), scenarios=[SCENARIO | {"criteria": [NO_WORD]}], repeat=3)
    done = cli_process("run", "experiment.json", "--otel", "--workers", "1")
    assert done.returncode == 0, done.stderr
    assert (sorted(receiver.parents), len(receiver.spans("case"))) == (sent_parents(receiver), 3)


@pytest.mark.slow
def test_no_trace_of_a_fast_run_is_dropped(receiver):
    em.run(experiment_of(agent=saying("Hi"), scenarios=[SCENARIO], repeat=500), otel=True)
    assert (len(receiver.spans("case")), len(receiver.spans())) == (500, 2500)


def test_a_receiver_that_refuses_costs_no_result(receiver, caplog, monkeypatch):
    receiver.status, experiment = 401, experiment_of(agent=saying("Hi"), scenarios=[SCENARIO], repeat=2)
    assert [c.verdict for c in em.run(experiment, otel=True).records()] == ["pass", "pass"]
    assert "2 of 2 traces could not be sent" in caplog.text
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with pytest.raises(em.InputError, match="http/protobuf"):
        em.run(experiment, otel=True)
