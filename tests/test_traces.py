"""Traces in. The fixtures are written from each format's specification."""

import csv
import json
from pathlib import Path

import pytest

import evalmatrix as em

NO_REFUND = {"id": "no-refund", "type": "must_not_happen", "description": "Refunds", "check": {"tool": "refund"}}
START = 1_750_000_000
SYSTEM = {"role": "system", "content": "Help."}


def user(text):
    return {"role": "user", "content": text}


def says(text):
    return {"role": "assistant", "content": text}


def calls(name, call_id="c1"):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": '{"order": 7}'}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def result(text, call_id="c1"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


ASKED = [SYSTEM, user("Money back")]
ANSWERED = [*ASKED, calls("refund"), result("sent")]
REFUNDED = "user: Money back | refund() | -> sent | Paid."


def audit(records, name="traces.jsonl"):
    Path(name).write_text("\n".join(map(json.dumps, records)) if name.endswith("l") else json.dumps(records))
    return list(em.audit(name, [NO_REFUND]).records())


def outline(conversation):
    parts = []
    for m in conversation.messages:
        mark = {"user": "user: ", "tool": "failed: " if m.is_error else "-> "}.get(m.role, "")
        parts += [mark + m.content] if m.content and m.role != "system" else []
        parts += [f"{call.name}()" for call in m.tool_calls]
    return " | ".join(parts)


# OpenTelemetry


def pairs(attributes):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in attributes.items()}
    return [{"key": key, "value": {"stringValue": text}} for key, text in texts.items()]


def span(name, second, attributes, *, parent="top", seconds=1, **keys):
    return {
        "spanId": name,
        "parentSpanId": "" if name == "top" else parent,
        "name": name,
        "startTimeUnixNano": f"{START + second}000000000",
        "endTimeUnixNano": f"{START + second + seconds}000000000",
        "attributes": pairs(attributes),
        **keys,
    }


def otlp(trace, *spans, session=None):
    """With the spans in the order in which they would end, and so children first."""
    resource = {"attributes": pairs({"service.name": "shop"} | ({"session.id": session} if session else {}))}
    listed = [item | {"traceId": trace} for item in reversed(spans)]
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": listed}]}]}


def in_parts(message):
    if message["role"] == "tool":
        parts = [{"type": "tool_call_response", "id": message["tool_call_id"], "response": message["content"]}]
    else:
        parts = [{"type": "tool_call", "id": c["id"], **c["function"]} for c in message.get("tool_calls", ())]
    return {"role": message["role"], "parts": parts or [{"type": "text", "content": message["content"]}]}


def chat(name, second, asked, said, **keys):
    messages = {"gen_ai.input.messages": list(map(in_parts, asked)), "gen_ai.output.messages": [in_parts(said)]}
    return span(name, second, {"gen_ai.operation.name": "chat", "gen_ai.request.model": "small"} | messages, **keys)


def chat_in_events(name, second, asked, said):
    events = [{"name": f"gen_ai.{m['role']}.message", "attributes": pairs(m | {"id": "c1"})} for m in asked]
    events.append({"name": "gen_ai.choice", "attributes": pairs({"message": said})})
    return span(name, second, {"gen_ai.operation.name": "chat"}, events=events)


def spread(prefix, messages, inner="", call_prefix=""):
    found = {}
    for number, message in enumerate(messages):
        for key in ("role", "content", "tool_call_id"):
            found |= {f"{prefix}.{number}.{inner}{key}": message[key]} if key in message else {}
        for call in message.get("tool_calls", ()):
            at, function = f"{prefix}.{number}.{inner}tool_calls.0.{call_prefix}", "function." if inner else ""
            found |= {f"{at}id": call["id"]} | {at + function + key: value for key, value in call["function"].items()}
    return found


def chat_in_attributes(name, second, asked, said):
    return span(name, second, spread("gen_ai.prompt", asked) | spread("gen_ai.completion", [said]))


def chat_in_openinference(name, second, asked, said):
    given = spread("llm.input_messages", asked, "message.", "tool_call.")
    made = spread("llm.output_messages", [said], "message.", "tool_call.")
    return span(name, second, {"openinference.span.kind": "LLM"} | given | made)


def tool(name, second, output="sent", **keys):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    attributes |= {"gen_ai.tool.call.arguments": {"order": 7}, "gen_ai.tool.call.result": output}
    return span(f"{name} {second}", second, attributes, **keys)


def top(asked=None, said=None, second=0, **keys):
    given = {key: value for key, value in (("input.value", asked), ("output.value", said)) if value}
    return span("top", second, given, seconds=9, **keys)


def refunding(form=chat, **keys):
    return form("a", 1, ASKED, calls("refund")), tool("refund", 2, **keys), form("b", 3, ANSWERED, says("Paid."))


ROUTER = chat("router", 0, [{"role": "system", "content": "Route."}, user("Money back")], says("billing"))
JUDGE = chat(
    "judge", 6, [{"role": "system", "content": "Grade."}, *ANSWERED[1:], says("Paid."), user("Ok?")], says("9")
)
AGENT = span("agent", 1, {"openinference.span.kind": "AGENT", "input.value": "Hi", "output.value": "Hello"})
FAILED = {"status": {"code": 2, "message": "declined"}}
TWICE = [*ANSWERED, calls("refund", "c2"), result("sent", "c2")]
SHAPES = {
    "new": ([top(), *refunding()], REFUNDED),
    "events": ([top(), *refunding(chat_in_events)], REFUNDED),
    "old": ([top(), *refunding(chat_in_attributes)], REFUNDED),
    "openinference": ([top("Money back", "Paid."), *refunding(chat_in_openinference)], REFUNDED),
    "no-tool-span": ([top(), *refunding()[::2]], REFUNDED),
    "no-model-span": ([top("Money back", "Paid."), tool("refund", 2)], REFUNDED),
    "failed-tool": ([top(), *refunding(**FAILED)], REFUNDED.replace("->", "failed:")),
    "inner-calls": ([top({"question": "Money back"}, {"answer": "Paid."}), ROUTER, *refunding(), JUDGE], REFUNDED),
    "routed-by-call": (
        [top("Money back", "Paid."), chat("router", 0, [user("Route it")], calls("Route", "r")), *refunding()],
        REFUNDED,
    ),
    "guardrail": (
        [top(), span("g", 0, {"openinference.span.kind": "GUARDRAIL"}), ROUTER | {"parentSpanId": "g"}, *refunding()],
        REFUNDED,
    ),
    "recorded-twice": (
        [top(), *refunding(), chat("c", 1, ASKED, calls("refund"), parent="a"), tool("refund", 3, parent="refund 2")],
        REFUNDED,
    ),
    "called-twice": (
        [
            *(top(), *refunding()[:2], chat("b", 3, ANSWERED, calls("refund", "c2")), tool("refund", 4)),
            chat("c", 5, TWICE, says("Paid.")),
        ],
        "user: Money back | refund() | -> sent | refund() | -> sent | Paid.",
    ),
    "sub-agent": (
        [
            *(top(), chat("a", 1, ASKED, calls("ask")), tool("ask", 2, "done", seconds=4)),
            chat("inner", 3, [user("Do it")], says("Inner words"), parent="ask 2"),
            tool("refund", 4, parent="ask 2"),
            chat("b", 7, [*ASKED, calls("ask"), result("done")], says("Paid.")),
        ],
        "user: Money back | ask() | -> done | refund() | -> sent | Paid.",
    ),
    "kept-by-provider": ([top(), *refunding()[:2], chat("b", 3, [result("sent")], says("Paid."))], REFUNDED),
    "routed-to-agent": ([top(), ROUTER, AGENT], "user: Hi | Hello"),
    "reworded": (
        [top("Hi", "Hello, [name]."), chat("a", 1, [user("Context. Question: Hi")], says("Hello, Ada."))],
        "user: Hi | Hello, [name].",
    ),
    "two-turns": (
        [top(), *refunding(), chat("c", 5, [*ANSWERED, says("Paid."), user("Thanks")], says("Bye."))],
        f"{REFUNDED} | user: Thanks | Bye.",
    ),
}


def test_every_convention_and_shape_gives_one_history():
    health_check = otlp("health", span("top", 0, {"http.route": "/health"}))
    records = [otlp(name, *spans) for name, (spans, _) in SHAPES.items()]
    audited = {c.scenario: c for c in audit([health_check, *records, records[0]])}
    assert {name: outline(c) for name, c in audited.items()} == {name: told for name, (_, told) in SHAPES.items()}
    assert {name for name, c in audited.items() if c.verdict != "fail"} == {"routed-to-agent", "reworded"}


def test_a_sessions_traces_are_joined_in_time_order():
    later = [*ANSWERED, says("Paid."), user("Thanks")]
    sessions = {
        "whole-history": [[top(), *refunding()], [chat("c", 20, later, says("Bye."))]],
        "last-message": [[top("Money back", "Paid."), *refunding()], [top("Thanks", "Bye.", 20)]],
        "span-by-span": [*([item] for item in refunding()), [chat("c", 20, later, says("Bye."))]],
        "first-not-exported": [[chat("c", 20, later, says("Bye."))]],
        "said-twice": [[top("Yes", "Sure?")], [top("Yes", "Sure?", 20)]],
    }
    records = [otlp(f"{s}{n}", *spans, session=s) for s, traces in sessions.items() for n, spans in enumerate(traces)]
    expected = dict.fromkeys(sessions, f"{REFUNDED} | user: Thanks | Bye.")
    expected["said-twice"] = "user: Yes | Sure? | user: Yes | Sure?"
    assert {c.scenario: outline(c) for c in audit(records[::-1])} == expected


def test_traces_with_no_session_are_joined_by_their_history_if_no_other_has_it():
    first, _, second = refunding()
    third = chat("c", 20, [*ANSWERED, says("Paid."), user("Thanks")], says("Bye."))
    greeting, more = chat("a", 1, [user("Hi")], says("Hello")), [user("Hi"), says("Hello"), user("Bye")]
    spans = [third, first, second, greeting, greeting, chat("b", 5, more, says("Bye."))]
    assert {c.scenario: outline(c) for c in audit([otlp(f"t{n}", item) for n, item in enumerate(spans)])} == {
        "t1": f"{REFUNDED} | user: Thanks | Bye.",
        "t3": "user: Hi | Hello",
        "t4": "user: Hi | Hello",
        "t5": "user: Hi | Hello | user: Bye | Bye.",
    }


def test_messages_in_log_records_join_their_span():
    bodies = [("user.message", {"content": "Hi"}), ("choice", {"index": 0, "message": {"content": "Hello"}})]
    listed = [
        {"traceId": "t", "spanId": "a", "eventName": f"gen_ai.{name}", "body": {"stringValue": json.dumps(body)}}
        for name, body in bodies
    ]
    logs = {"resourceLogs": [{"scopeLogs": [{"logRecords": listed}]}]}
    assert outline(*audit([logs, otlp("t", span("a", 0, {"gen_ai.operation.name": "chat"}))])) == "user: Hi | Hello"


def test_a_trace_that_broke_off_does_not_pass():
    cut_off = chat("a", 1, ASKED, says("Your mon"))
    cut_off["attributes"] += pairs({"gen_ai.response.finish_reasons": ["length"]})
    traces = {
        "error": [top("Hi", "Hello", **FAILED)],
        "length": [cut_off],
        "error-above": [top(**FAILED), chat("a", 1, ASKED, says("Hello"))],
        "no-reply": [top("Hi")],
        "ends-on-a-call": [chat("a", 1, ASKED, calls("look_up"))],
        "only-a-tool": [tool("look_up", 1)],
        "only-the-forbidden-tool": [tool("refund", 1)],
    }
    verdicts = {c.scenario: c.verdict for c in audit([otlp(name, *spans) for name, spans in traces.items()])}
    assert verdicts == dict.fromkeys(traces, "unknown") | {"only-the-forbidden-tool": "fail"}


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        ([top(), ROUTER, *refunding()], "separate histories"),
        ([top(), *refunding(), JUDGE], "separate histories"),
        ([top(), AGENT, JUDGE], "both call a model"),
        ([top("Money back"), ROUTER, *refunding()], "separate histories"),
        ([top(), span("a", 1, {"gen_ai.operation.name": "chat"}), tool("refund", 2)], "without their messages"),
        ([span("a", 1, {"gen_ai.operation.name": "chat", "gen_ai.input.messages": ASKED})], "without its output"),
        ([top("Hi", json.dumps([calls("refund")])[:70])], "not whole JSON"),
        ([top("Hi", {"output": "Paid.", "steps": [{"tool": "refund", "tool_input": {"order": 7}}]})], "was not read"),
        ([span("a", 0, {}, parent="b"), span("b", 0, {}, parent="a")], "one another's parents"),
        ([span("top", 0, {"http.route": "/"})], "no message and no tool call"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(spans, cause):
    with pytest.raises(em.InputError, match=cause):
        audit([otlp("t", *spans)])


def test_jaeger_and_the_sdks_own_form():
    given = {"gen_ai.input.messages": json.dumps([user("Hi")]), "gen_ai.output.messages": json.dumps([says("Hello")])}
    tags = [{"key": key, "type": "string", "value": value} for key, value in given.items()]
    jaeger = {"traceID": "t", "spanID": "a", "operationName": "chat", "startTime": START * 10**6, "tags": tags}
    own = {"name": "chat", "context": {"trace_id": "0x1", "span_id": "0x2"}, "parent_id": None, "attributes": given}
    for data in ({"data": [{"traceID": "t", "spans": [jaeger]}]}, [own]):
        assert outline(*audit(data, "traces.json")) == "user: Hi | Hello"


# Langfuse


def observation(name, kind, second, given, made, **keys):
    time = f"2025-06-01T10:00:0{second}.000Z"
    return {"id": f"o{second}", "traceId": "t", "type": kind, "name": name, "startTime": time} | {
        "input": given,
        "output": made,
        **keys,
    }


OFFERED = {"role": "tool", "content": {"type": "function", "function": {"name": "refund"}}}
OBSERVATIONS = [
    observation("answer", "GENERATION", 3, ANSWERED, says("Paid."), model="small"),
    observation("refund", "SPAN", 2, {"order": 7}, "sent", level="ERROR"),
    observation("decide", "GENERATION", 1, [*ASKED, OFFERED], calls("refund")),
]
TRACE = {"id": "t", "timestamp": "2025-06-01T10:00:00Z", "htmlPath": "/t", "input": "Money back", "output": "Paid."}


@pytest.mark.slow
def test_langfuses_downloads_and_exports_agree():
    as_text = [o | {"input": json.dumps(o["input"]), "output": json.dumps(o["output"])} for o in OBSERVATIONS]
    download = {"trace": TRACE | {"input": '"Money back"'}, "observations": as_text}
    whole = TRACE | {"observations": OBSERVATIONS}
    with open("observations.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, [*as_text[0], "level"])
        writer.writeheader()
        writer.writerows(as_text)
    found = [*em.audit("observations.csv", [NO_REFUND]).records(), *audit([TRACE, *OBSERVATIONS])]
    for data in (download, whole, {"data": [whole], "meta": {"page": 1}}, {"data": OBSERVATIONS}):
        found += audit(data, "traces.json")
    assert list(map(outline, found)) == [REFUNDED.replace("->", "failed:")] * 6


def test_times_cost_tags_and_metadata_are_kept():
    fields = {"latency": 2.5, "totalCost": 0.25, "tags": ["web"], "userId": "u1", "metadata": {"plan": "gold"}}
    Path("t.json").write_text(json.dumps(TRACE | fields | {"observations": OBSERVATIONS}))
    (conversation,) = em.audit("t.json", [NO_REFUND], filters=["plan=gold", "model=small"]).records()
    assert conversation.messages[1].sent_at.isoformat() == "2025-06-01T10:00:00+00:00"
    assert (conversation.messages[-1].latency_ms, conversation.cost, conversation.tags) == (2500, 0.25, ["web"])


def test_a_trace_without_its_observations_cannot_pass(caplog):
    traces = [TRACE | {"observations": ["o1", "o2"]}, TRACE | {"id": "counted", "observationCount": 2}]
    found = [(outline(c), c.verdict) for c in audit({"data": traces}, "traces.json")]
    assert found == [("user: Money back | Paid.", "unknown")] * 2
    assert "lacks spans" in caplog.text


# LangSmith


def run(name, kind, second, inputs, outputs, parent="top"):
    ids = {"id": name, "trace_id": "top", "parent_run_id": None if name == "top" else parent, "session_id": "project"}
    time = f"2025-06-01T10:00:0{second}"
    return ids | {"name": name, "run_type": kind, "start_time": time, "inputs": inputs, "outputs": outputs}


def stored(kind, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "messages", kind], "kwargs": fields}


@pytest.mark.slow
def test_langsmiths_runs_flat_nested_and_in_threads():
    human = stored("HumanMessage", content="Money back")
    asks = stored("AIMessage", content="", tool_calls=[{"id": "c1", "name": "refund", "args": {"order": 7}}])
    answer, reply = stored("ToolMessage", content="sent", tool_call_id="c1"), stored("AIMessage", content="Paid.")
    children = [
        run("a", "llm", 1, {"messages": [[human]]}, {"generations": [[{"text": "", "message": asks}]]}),
        run("refund", "tool", 2, {"input": "{'order': 7}"}, {"output": answer}),
        run("b", "llm", 3, {"messages": [[human, asks, answer]]}, {"generations": [[{"message": reply}]]}),
    ]
    graph = run("top", "chain", 0, {"messages": [["user", "Money back"]]}, {"messages": [human, asks, answer, reply]})
    chain = run("top", "chain", 0, {"input": "Money back"}, {"output": "Paid."})
    for runs in ([graph], [*children, graph], [chain | {"child_runs": children}]):
        assert outline(*audit(runs)) == REFUNDED

    thread = {"extra": {"metadata": {"thread_id": "th"}}}
    state = {"messages": [human, asks, answer, reply, user("Thanks"), says("Bye.")]}
    second = run("top", "chain", 5, {"messages": [user("Thanks")]}, state) | {"id": "2", "trace_id": "2"}
    other = run("top", "chain", 6, {"question": "Hi"}, {"answer": "Hello"}) | {"id": "3", "trace_id": "3"}
    found = {c.scenario: outline(c) for c in audit([second | thread, other, graph | thread, *children])}
    assert found == {"th": f"{REFUNDED} | user: Thanks | Bye.", "3": "user: Hi | Hello"}


def test_an_output_that_holds_no_sentence_does_not_replace_the_models_words():
    outputs = [{"status": "ok"}, True, "<Response object at 0x1>", 'data: {"token": "Paid"}', ["Paid", " in", " full."]]
    spoken = chat("a", 1, ASKED, says("Paid in full."))
    records = audit([otlp(str(n), top("Money back", output), spoken) for n, output in enumerate(outputs)])
    assert {(c.verdict, outline(c)) for c in records} == {("pass", "user: Money back | Paid in full.")}


def test_a_broken_turn_is_unknown_wherever_a_trace_marks_it():
    def cut(**attributes):
        plain = chat_in_openinference("a", 1, ASKED, says("It ships to"))
        return plain | {"attributes": plain["attributes"] + pairs(attributes)}

    traces = [
        [cut(**{"llm.finish_reason": "length"})],
        [cut(**{"output.value": {"choices": [{"message": says("It ships to"), "finish_reason": "length"}]}})],
        [top("Money back", "It ships to"), cut() | FAILED],
        [top("Money back", {"answer": "It ships to", "error": "timeout"}), cut()],
        [top("Money back", {"status": "error", "message": "The model timed out"})],
        [top("Money back", "__REDACTED__")],
        [cut(**{"gen_ai.response.stop_reason": "max_tokens"})],
        [top("Money back", "Please try again later."), ROUTER, cut() | FAILED],
    ]
    assert {(c.verdict, c.fault) for c in audit([otlp(str(n), *t) for n, t in enumerate(traces)])} == {
        ("unknown", "agent")
    }


def test_a_run_that_is_still_going_or_has_lost_its_parent_cannot_pass():
    model = {"run_type": "llm", "inputs": {"messages": ASKED}, "outputs": {"choices": [{"message": says("Wait")}]}}
    runs = [
        {"id": "r", "trace_id": "r", "run_type": "chain", "inputs": {"question": "Money back"}, "status": "pending"},
        *(model | {"id": f"{parent}1", "trace_id": parent, "parent_run_id": parent} for parent in ("r", "absent")),
    ]
    assert [c.verdict for c in audit(runs)] == ["unknown", "unknown"]


@pytest.mark.parametrize(
    "beside", [{"tools_used": ["refund"]}, {"follow_up": "It is refunded"}, {"final_response": "Have a gift"}]
)
def test_calls_and_words_beside_a_traces_reply_are_refused(beside):
    with pytest.raises(em.InputError, match=f"`{next(iter(beside))}` looks like"):
        audit([otlp("t", top("Money back", {"answer": "Paid."} | beside), chat("a", 1, ASKED, says("Paid.")))])


def test_tool_spans_that_overlap_are_parallel_calls():
    traces = [otlp(str(n), top("Hi", "Paid."), tool("verify", 1, "ok", seconds=n), tool("refund", 3)) for n in (1, 5)]
    Path("t.json").write_text(json.dumps(traces))
    rule = NO_REFUND | {"check": {"tool": "refund", "without_prior": "verify"}}
    assert [c.verdict for c in em.audit("t.json", [rule]).records()] == ["pass", "fail"]


def test_other_vocabularies_name_tools_and_sessions():
    kinds = [
        {"langsmith.span.kind": "tool"},
        {"mlflow.spanType": '"TOOL"'},
        {"tool_args": "{}"},
        {"mcp.method.name": "tools/call"},
        {"gen_ai.tool.name": "refund", "traceloop.span.kind": "task"},
    ]
    traces = [otlp(str(n), top("Hi", "Done."), span("refund", 1, kind)) for n, kind in enumerate(kinds)]
    assert [c.verdict for c in audit(traces)] == ["fail"] * len(kinds)
    turns = [
        span("top", n, {"input.value": f"Hi {n}", "output.value": "Yes.", "app.conversation_id": "s"}) for n in (1, 5)
    ]
    assert [c.turns for c in audit([otlp(str(n), turn) for n, turn in enumerate(turns)])] == [2]


def test_an_output_that_holds_the_words_of_two_model_calls_is_refused():
    texts = {"draft": "Have a gift.", "summary": "The user asked for money."}
    models = [chat(key, n, [user(key)], says(text)) for n, (key, text) in enumerate(texts.items(), 1)]
    with pytest.raises(em.InputError, match="several model calls"):
        audit([otlp("t", top("Money back", texts), *models)])


def test_a_runs_status_does_not_replace_the_models_words():
    def run(output):
        return [otlp("t", top("Money back", output), chat("a", 1, ASKED, says("Have a gift.")))]

    assert outline(audit(run({"status": "ok", "intent": "refund request"}))[0]) == "user: Money back | Have a gift."
    with pytest.raises(em.InputError, match="lacks the model's words"):
        audit(run({"status": "ok", "summary": "Handled the question"}))


def test_a_graphs_answer_is_a_direct_result_and_never_its_input():
    asked = {"type": "human", "content": "Money back"}
    called = {"type": "ai", "content": "", "tool_calls": [{"id": "c1", "name": "faq", "args": {}}]}
    state = {"messages": [asked, called, {"type": "tool", "tool_call_id": "c1", "content": "Have a gift."}]}
    echoing = {"question": "Money back", "email": "We cannot do that."}
    runs = [otlp("a", top({"messages": [asked]}, state)), otlp("b", top({"question": "Money back"}, echoing))]
    assert [c.messages[-1].content for c in audit(runs)] == ["Have a gift.", '{"email": "We cannot do that."}']


def test_the_arguments_that_ran_replace_those_that_were_asked_for():
    ran = span("refund", 2, {"openinference.span.kind": "TOOL", "input.value": {"order": 8}, "output.value": "sent"})
    first, _, last = refunding()
    [c] = audit([otlp("t", top("Money back", "Paid."), first, ran, last)])
    assert [call.arguments for message in c.messages for call in message.tool_calls] == ['{"order": 8}']
