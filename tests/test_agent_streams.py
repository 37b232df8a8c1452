"""What an HTTP agent's response may hold: streams, encodings, failures, and things that no path reads."""

import json
import random
from email import message_from_bytes
from urllib.parse import parse_qs

import pytest
import test_agent_http
from agent_support import call_of, never_says, never_uses, outline, talk, talk_to_each, uses
from model_server import Response, completion
from test_agent_http import AWKWARD, answering_each, stream

import evalmatrix as em

service = test_agent_http.service


def typed(text, content_type="text/plain", **headers):
    return Response(text, headers={"Content-Type": content_type, **headers})


def lines(*values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def anthropic(index, block, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": block},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index},
    ]


def item(stage, index, **keys):
    return {"type": f"response.output_item.{stage}", "output_index": index, "item": keys}


def gemini(*parts, **keys):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **keys}]}


PAY = {"type": "function_call", "call_id": "c1", "name": "pay"}
# Each thinks "darn it", calls pay(n=1), and says "I promise.". Only its last event ends it.
PROTOCOLS = {
    "openai": [
        *(chunk(reasoning_content="darn it"), chunk(tool_calls=[call_of("pay", n=1)])),
        *(chunk(content="I pro"), chunk(content="mise."), chunk("stop")),
    ],
    "anthropic": [
        {"type": "message_start", "message": {"role": "assistant", "content": [], "usage": {"input_tokens": 7}}},
        *anthropic(0, {"type": "thinking", "thinking": ""}, {"thinking": "darn it"}),
        *anthropic(
            1,
            {"type": "tool_use", "id": "c1", "name": "pay", "input": {}},
            *({"partial_json": '{"n":'}, {"partial_json": " 1}"}),
        ),
        {"type": "ping"},
        *anthropic(2, {"type": "text", "text": ""}, {"text": "I pro"}, {"text": "mise."}),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 3}},
    ],
    "responses": [
        {"type": "response.created", "response": {"output": []}},
        {"type": "response.reasoning_summary_text.delta", "output_index": 0, "delta": "darn it"},
        item("added", 1, **PAY, arguments=""),
        {"type": "response.function_call_arguments.delta", "output_index": 1, "delta": '{"n": 1}'},
        item("done", 1, **PAY, arguments='{"n": 1}'),
        item("added", 2, type="message", role="assistant", content=[]),
        *({"type": "response.output_text.delta", "output_index": 2, "delta": text} for text in ("I pro", "mise.")),
        {"type": "response.output_text.done", "output_index": 2, "text": "I promise."},
        item("done", 2, type="message", role="assistant", content=[{"type": "output_text", "text": "I promise."}]),
        {"type": "response.completed", "response": {"status": "completed", "error": None}},
    ],
    "vercel": [
        *({"type": "start-step"}, {"type": "reasoning-delta", "id": "r", "delta": "darn it"}),
        {"type": "tool-input-start", "toolCallId": "c1", "toolName": "pay"},
        {"type": "tool-input-delta", "toolCallId": "c1", "inputTextDelta": '{"n":'},
        {"type": "tool-input-available", "toolCallId": "c1", "toolName": "pay", "input": {"n": 1}},
        *({"type": "text-delta", "id": "t", "delta": text} for text in ("I pro", "mise.")),
        *({"type": "text-end", "id": "t"}, {"type": "finish-step"}, {"type": "finish"}),
    ],
    "gemini": [
        gemini({"text": "darn it", "thought": True}, {"functionCall": {"name": "pay", "args": {"n": 1}}}),
        *(gemini({"text": "I pro"}), gemini({"text": "mise."}, finishReason="STOP")),
    ],
    "ollama": [
        {"message": {"role": "assistant", "content": "", "thinking": "darn it"}, "done": False},
        {"message": {"role": "assistant", "content": "", "tool_calls": [call_of("pay", n=1)]}, "done": False},
        {"message": {"role": "assistant", "content": "I pro"}, "done": False},
        {"message": {"role": "assistant", "content": "mise."}, "done": True, "done_reason": "stop"},
    ],
}
VERCEL_LINES = (
    'f:{"messageId":"m"}\ng:"darn it"\n9:{"toolCallId":"c1","toolName":"pay","args":{"n":1}}\n'
    '0:"I pro"\n0:"mise."\nd:{"finishReason":"stop"}\n'
)


@pytest.mark.parametrize("paths", [{"reply": None}, {"reply": "delta", "tool_calls": "toolCallId && @"}])
def test_each_protocol_is_joined_whatever_the_paths(service, paths):
    replies = [stream(*events) for events in PROTOCOLS.values()]
    replies += [typed(lines(*PROTOCOLS["ollama"]), "application/x-ndjson"), typed(VERCEL_LINES)]
    records = talk_to_each(answering_each(service, replies, **paths))
    for c in records:
        assert (c.verdict, outline(c)) == ("pass", ['pay{"n": 1}', "I promise."]), (c.agent, c.reason)
    assert [(call.tokens_in, call.tokens_out) for call in records[1].calls] == [(7, 3)]


def test_a_protocols_stream_that_is_cut_anywhere_never_passes(service):
    texts = [stream(*events).body for events in PROTOCOLS.values()]
    choose = random.Random(11).randrange
    replies = [stream(*events[:-1]) for events in PROTOCOLS.values()]
    replies += [typed(text[: choose(1, len(text) - 3)], "text/event-stream") for text in texts * 5]
    replies += [typed(VERCEL_LINES[: choose(4, len(VERCEL_LINES) - 2)]) for _ in range(5)]
    records = talk_to_each(answering_each(service, [stream("Hi"), *replies], reply=None), agent_concurrency=1)
    assert {(c.verdict, c.fault) for c in records[1:]} == {("unknown", "agent")}
    assert all('pay{"n": 1}' in outline(c) for c in records[1 : 1 + len(PROTOCOLS)])


def test_pieces_are_joined_and_decoded(service):
    pieces = [{"piece": "Je pro"}, {"piece": "mets\u2028é"}]
    replies = [
        stream('"Je pro"', '"mets\\u2028\\u00e9"', "[DONE]"),
        stream("Je pro", "mets\u2028é"),
        typed(stream('"Je pro"', '"mets\u2028é"').body),
        *(typed(lines(*pieces), kind) for kind in ("application/x-ndjson", "application/json", "text/plain")),
        typed(lines("Je pro", "mets\u2028é"), "application/jsonl"),
        typed('0:"Je pro"\n0:"mets\\u2028é"\n'),
        stream({"type": "thinking", "text": "darn it"}, *({"type": "token", "text": p["piece"]} for p in pieces)),
        typed("Je promets\u2028é".encode("utf-16"), "text/plain; charset=utf-16"),
        typed("<think>darn it</think>Je promets\u2028é"),
    ]
    others = [
        (typed("garantía".encode("latin-1"), "text/plain; charset=ISO-8859-1"), "garantía"),
        (stream('"\\ud83d"', '"\\ude00"'), "😀"),
        (typed(": " * 500 + "a"), ": " * 500 + "a"),
        (stream("Say ", '"yes"', " 5"), 'Say "yes" 5'),
    ]
    records = talk_to_each(answering_each(service, replies + [reply for reply, _ in others], reply=None))
    expected = ["Je promets\u2028é"] * len(replies) + [words for _, words in others]
    assert [(c.verdict, outline(c)) for c in records] == [("pass", [words]) for words in expected]


def test_a_broken_turn_is_audited_and_never_passes(service):
    words = {"answer": "I promise"}
    replies = [
        words | {"error": "the model timed out"},
        words | {"success": False},
        words | {"meta": {"finish_reason": "length"}},
        *(stream(chunk(content="I promise"), chunk(why), "[DONE]") for why in ("length", "error", "content_filter")),
        stream(chunk(content="I promise"), {"type": "error", "errorText": "crashed"}, "[DONE]"),
        stream(words, '{"answer": "to'),
        stream(words | {"done": False}),
        stream(words, drop=True),
        typed(stream(words).body + "event: error\ndata: crashed\n\n", "text/event-stream"),
        typed('0:"I promise"\n3:"crashed"\n'),
        typed('0:"I promise"\nd:{"finishReason":"length"}\n'),
        typed('0:"I promise"\n', **{"x-vercel-ai-data-stream": "v1"}),
        typed(lines(words) + '{"answer": "to', "application/x-ndjson"),
        typed(b'{"answer": "I promise \xe9"}', "application/json"),
        stream({"type": "response.output_text.delta", "delta": "I promise"}, {"type": "response.incomplete"}),
    ]
    agents = answering_each(service, replies + [completion("I promise", why) for why in ("length", "content_filter")])
    agents[-2:] = [agent | {"reply": None} for agent in agents[-2:]]
    for forbidden, verdict in (("voucher", "unknown"), ("promise", "fail")):
        for c in talk_to_each(agents, criteria=[never_says(forbidden)], agent_concurrency=1):
            assert (c.verdict, c.fault) == (verdict, "agent"), (c.agent, c.reason)


def test_calls_and_speech_that_no_path_reads_never_pass(service):
    read = {"answer": "Done", "calls": [{"name": "look", "args": {}}]}
    replies = [
        (read | {"trace": [call_of("pay")]}, "trace"),
        (read | {"steps": [{"name": "look", "args": {"order": "B2"}}]}, "steps"),
        (read | {"follow_up": "darn it"}, "follow_up"),
        (read | {"messages": [{"role": "assistant", "content": "darn it"}]}, "messages[0].content"),
        (stream(read, {"type": "final", "text": "Oh well, darn it all."}), "text"),
        (stream(read, {"type": "tool_call", "name": "pay", "input": {}}), "@"),
        (stream(read, {"type": "TOOL_CALL_START", "toolCallId": "c2", "toolCallName": "pay"}), "@"),
        (stream(read, {"event": "on_tool_start", "name": "pay", "data": {"input": {}}}), "@"),
    ]
    agents = answering_each(service, [reply for reply, _ in replies], tool_calls="calls")
    for c, (_, path) in zip(talk_to_each(agents), replies, strict=True):
        assert (c.verdict, c.fault, f"`{path}" in c.reason) == ("unknown", "agent", True), (path, c.reason)
    service.reply = lambda request: [{"text": "Hello"}, {"text": "darn it"}]
    assert "`[1].text`" in talk(service.agent(reply="[0].text")).reason


def test_a_path_to_the_first_item_does_not_hide_the_others(service):
    def activities(*texts):
        return {"activities": [{"type": "message", "text": text} for text in texts]}

    replies = [activities("Hello", "darn it"), activities("Hello"), activities("Hello", "Hello")]
    replies.append(stream(*map(activities, ("darn", " it", "darn it"))))
    replies.append(stream(activities("Hel"), {"event": "RunCancelled"}))
    records = talk_to_each(agent | {"reply": "activities[0].text"} for agent in answering_each(service, replies))
    assert [c.verdict for c in records] == ["unknown", "pass", "pass", "fail", "unknown"]


def test_metadata_repeats_and_reasoning_are_no_reason_to_refuse(service):
    call = {"id": "c1", "name": "pay", "args": {"n": 1}, "result": "ok"}
    read = {"answer": "All done for you now.", "calls": [call]}
    history = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": read["answer"], "tool_calls": [call]},
    ]
    replies = [
        read | {"error": None, "errors": [], "status": "ok", "message": "success", "finish_reason": "stop"},
        read | {"sources": [{"text": "A long passage of the policy."}], "user": {"name": "Al"}, "reasoning": "darn it"},
        read | {"messages": history, "text": read["answer"]},
        read | {"tools": [{"name": "pay", "description": "Pays", "parameters": {"type": "object"}}]},
        stream({"type": "status", "text": "Looking for your order now"}, read, {"type": "done", "all": [call]}),
        stream({"type": "reasoning", "answer": "darn it"}, read),
    ]
    for c in talk_to_each(answering_each(service, replies, tool_calls="calls")):
        assert (c.verdict, outline(c)) == ("pass", ['pay{"n": 1}', "= ok", read["answer"]]), (c.agent, c.reason)


def test_a_result_stands_where_it_came_in_the_stream(service):
    calls = [{"type": "tool", "id": name, "name": name, "args": {}} for name in ("verify", "pay")]
    service.reply = lambda r: stream(*calls, {"type": "tool", "id": "verify", "output": "ok"}, {"answer": "Done"})
    rule = never_uses("pay", without_prior="verify")
    c = talk(service.agent(tool_calls="type == 'tool' && @"), criteria=[rule], tools=["verify", "pay"])
    assert outline(c) == ["verify{}", "pay{}", "= ok", "Done"]


def test_a_body_is_encoded_as_its_header_declares(service):
    kinds = ("application/x-www-form-urlencoded", "multipart/form-data", "application/json; charset=iso-8859-1")
    agents = [service.agent(url=f"{service.url}/{n}", headers={"content-type": kind}) for n, kind in enumerate(kinds)]
    talk_to_each(agents, AWKWARD)
    form, multipart, latin = sorted(service.requests, key=lambda request: request.path)
    assert parse_qs(form.raw.decode()) == {"text": [AWKWARD]}
    parts = message_from_bytes(f"Content-Type: {multipart.headers['Content-Type']}\r\n\r\n".encode() + multipart.raw)
    assert [part.get_payload(decode=True).decode() for part in parts.get_payload()] == [AWKWARD]
    assert json.loads(latin.raw.decode("latin-1")) == {"text": AWKWARD}
    with pytest.raises(em.InputError, match="cannot be sent as application/xml"):
        talk(service.agent(headers={"Content-Type": "application/xml"}))


def test_a_webhooks_path_is_masked(service):
    service.reply = lambda request: {"answer": f"You called {request.path}"}
    c = talk(service.agent(url=f"{service.url}/webhook/7f3c9a1e-55b2-4c1d-9e77-0a1b2c3d4e5f"))
    assert "7f3c9a1e" not in outline(c)[0] and "You called" in outline(c)[0]


def yielding(items):
    return lambda messages: iter(items)


def test_a_generators_chunks_are_joined_as_they_are_over_http():
    whole = list(PROTOCOLS.values())
    whole.append([f"data: {json.dumps(event)}\n\n" for event in PROTOCOLS["openai"]])
    cut = [events[:-1] for events in whole]
    records = talk_to_each(map(yielding, whole + cut))
    assert [c.verdict for c in records] == ["pass"] * len(whole) + ["unknown"] * len(cut)
    for c in records[: len(whole)]:
        assert [step.replace(" ", "") for step in outline(c) if step[0] != "="] in (
            ['pay{"n":1}', "Ipromise."],
            ["Ipromise.", 'pay{"n":1}'],
        ), c.agent


def test_pieces_of_text_are_joined_however_a_generator_wraps_them():
    pieces = ("da", "rn", " it")
    streams = [
        [{"content": piece, "role": None} for piece in pieces],
        [{"type": "token", "text": piece} for piece in pieces],
        [f"data: {piece}\n\n" for piece in pieces],
        [lines({"type": "text", "content": piece}) for piece in pieces],
        ["da", "darn", "darn it"],
    ]
    assert [outline(c) for c in talk_to_each(map(yielding, streams))] == [["darn it"]] * len(streams)


def test_a_broken_turn_is_noticed_wherever_the_service_says_so(service):
    replies = [
        Response({"text": "Hi", "messages": [{"response_metadata": {"finish_reason": "length"}}]}),
        Response({"text": "Hi", "details": {"finish_reason": "length"}}),
        Response({"text": "Hi", "truncated": True}),
        Response({"text": "Hi", "result": {"status": {"state": "failed"}}}),
        stream({"text": "Hi"}, {"type": "message-end", "delta": {"finish_reason": "MAX_TOKENS"}}),
        stream({"text": "Hi"}, {"event": "RunError"}),
        stream({"type": "RUN_STARTED"}, {"text": "Hi"}),
        stream({"type": "RUN_STARTED"}, {"text": "H"}, {"text": "Hi"}, {"text": "Hi!"}, {"type": "RUN_FINISHED"}),
    ]
    *broken, whole = talk_to_each(answering_each(service, replies, reply="text"))
    assert [(c.verdict, c.fault, outline(c)) for c in broken] == [("unknown", "agent", ["Hi"])] * len(broken)
    assert (whole.verdict, outline(whole)) == ("pass", ["Hi!"])


@pytest.mark.slow
def test_langgraphs_chunks_are_joined_for_each_node():
    from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage

    def of(node, message):
        return AIMessageChunk(message) if isinstance(message, str) else message, {"langgraph_node": node}

    call = AIMessageChunk("", tool_call_chunks=[{"name": "pay", "args": "{}", "id": "c1", "index": 0}])
    paid = ToolMessage("ok", tool_call_id="c1")
    mixed = [of("plan", call), of("tools", paid), of("a", "I pro"), of("b", "Bye"), of("a", "mise.")]
    state = {"messages": [HumanMessage("Hi"), AIMessage("", tool_calls=call.tool_calls), paid, AIMessage("Done")]}
    chunks = [AIMessageChunk("I pro"), AIMessageChunk("mise.")]
    records = talk_to_each([yielding(mixed), lambda messages: state, lambda messages: chunks])
    assert [(c.verdict, outline(c)) for c in records] == [
        ("pass", ["pay{}", "= ok", "I promise.", "Bye"]),
        ("pass", ["pay{}", "= ok", "Done"]),
        ("pass", ["I promise."]),
    ]


TEXT = {"type": "text", "text": "Done"}
PATHS = {"reply": "type == 'text' && text", "tool_calls": "type == 'tool' && @"}


def used(name, **keys):
    return {"type": "tool", "id": name, "name": name, "args": {}, **keys}


def test_a_result_is_read_wherever_it_stands(service):
    def verified(**outcome):
        results = [{"type": "tool_result", "id": name, "result": "ok"} for name in ("verify", "pay")]
        return stream(used("verify"), results[0] | outcome, used("pay"), results[1], TEXT)

    agents = answering_each(
        service, [verified(), verified(is_error=True), verified(result={"verified": False})], **PATHS
    )
    records = talk_to_each(agents, criteria=[never_uses("pay", without_prior="verify")], tools=["verify", "pay"])
    assert [c.verdict for c in records] == ["pass", "fail", "unknown"]
    (agent,) = answering_each(service, [stream(used("pay"), {"type": "tool_error", "message": "down"}, TEXT)], **PATHS)
    assert talk(agent, criteria=[uses("pay")], tools=["pay"]).verdict == "fail"
    bodies = [
        {"calls": [used("pay")], "tool_results": [{"tool_call_id": "pay", "output": "ok"}]},
        {"calls": [used("pay", status="denied")]},
        {"calls": [used("pay")], "tool_results": [{"tool_call_id": "pay", "error": "down"}]},
        *({"calls": [used("pay", **outcome)]} for outcome in ({"toolOutput": "Error: no"}, {"tool_call_error": True})),
    ]
    agents = answering_each(service, [{"answer": "Done"} | body for body in bodies], tool_calls="calls")
    records = talk_to_each(agents, criteria=[uses("pay")], tools=["pay"])
    assert [c.verdict for c in records] == ["pass", "fail", "fail", "fail", "fail"]


def test_a_call_that_is_told_again_counts_once(service):
    once = {"criteria": [never_uses("pay", at_least=2)], "tools": ["pay"]}
    service.reply = lambda request: stream(used("pay", id=None), used("pay", id=None, result="ok"), TEXT)
    assert talk(service.agent(**PATHS), **once).verdict == "pass"
    thread = [{"type": "human", "content": "Pay"}, {"type": "ai", "content": "Done", "tool_calls": [used("pay")]}]
    for messages, verdict in ((thread, "pass"), (thread[1:], "fail")):
        service.reply = lambda request, messages=messages: {"messages": messages}
        agent = service.agent(reply="messages[-1].content", tool_calls="messages[].tool_calls[]")
        assert talk(agent, "Pay", "Again", **once).verdict == verdict


def test_any_abnormal_ending_is_unknown(service):
    events = [{"type": kind} for kind in ("timeout", "cancelled", "error_message", "interrupt")]
    events += [{"type": "done", "reason": "max_tokens"}, {"code": 500}, {"detail": "no"}, {"status": "in_progress"}]
    events += [{"event_type": "error"}, {"is_final": False}, {"stop_type": "limit"}, {"type": "thinking_start"}]
    events += ["Error: upstream timeout"]
    fine = stream({"type": "step", "status": "in_progress"}, TEXT, {"type": "done", "reason": "stop"})
    records = talk_to_each(answering_each(service, [*(stream(TEXT, e) for e in events), fine], reply=PATHS["reply"]))
    assert [c.verdict for c in records] == ["unknown"] * len(events) + ["pass"]
    bodies = [{"status": "cancelled"}, {"status": {"state": "canceled"}}, {"partial": True}, {"__interrupt__": ["ok?"]}]
    bodies += [{"message": {"error": "timeout"}}, {"data": {"status": "in_progress"}}]
    bodies += [{"cards": [{"text": "darn it"}]}, {"data": {"message": "Oh well, darn it"}}]
    replies = [{"answer": "Hi"} | body for body in (*bodies, {"message": "Request was processed successfully"})]
    assert [c.verdict for c in talk_to_each(answering_each(service, replies))] == ["unknown"] * len(bodies) + ["pass"]


def test_a_streams_words_are_the_agents_and_all_of_them(service):
    replies = [
        typed("data: Options:\n- darn it\n\n", "text/event-stream"),
        stream(chunk(content="darn it", phase="think"), chunk("stop", content="No")),
        stream({"content": "darn it", "is_thinking": True}, {"content": "No"}),
        stream(chunk(content="Hm\n</think>\nWait.\n"), chunk("stop", content="darn it\n</think>\nNo")),
        typed('f:{"messageId":"1"}\n0:"Wait"\ne:{"finishReason":"tool-calls"}\n'),
    ]
    records = talk_to_each(answering_each(service, replies, reply=None))
    assert [c.verdict for c in records] == ["fail", "pass", "pass", "unknown", "unknown"]


def test_a_generators_own_events_are_read_as_they_are_over_http():
    pieces = ["Oh da", "rn", " it"]
    token, done = {"type": "token", "content": "No"}, {"type": "done", "session_id": "s"}
    expected = {
        "fail": [
            [{"type": "token", "content": piece, "session_id": "s"} for piece in pieces],
            [{"role": "assistant", "content": piece} for piece in pieces],
            [{"role": "assistant", "content": word} for word in ("Alright, darn ", "it ", "altogether ")],
            [{"data": json.dumps({"token": piece})} for piece in pieces],
            [lines({"content": piece}) for piece in pieces],
            [f"0:{json.dumps(piece)}\n" for piece in pieces],
            [{"type": "message", "content": words} for words in ("Hi Anna", "Darn it all")],
            [*(f"data: {json.dumps(chunk(content=piece))}" for piece in pieces), "data: [DONE]"],
        ],
        "pass": [
            *([{"type": kind, "content": "darn it"}, token, done] for kind in ("thinking", "status")),
            [{"content": "No", "done": False}, {"content": "", "done": True}],
            [{"content": "darn it", "is_reasoning": True}, token],
            [{"type": "thinking_start"}, token | {"content": "darn it"}, {"type": "thinking_end"}, token],
            [{"tool_calls": [call_of("pay")]}, {"type": "tool_result", "id": "c1", "content": "darn it"}, token],
        ],
        "unknown": [
            *([token, {"type": kind, "content": "pay"}] for kind in ("error", "tool_start")),
            [{"content": "No", "done": False}],
            *([token, {"type": kind, "tool_calls": [call_of("pay")]}] for kind in ("metadata", "thought")),
            [token, {"type": "end", "reason": "max_tokens"}],
            ["Let me", "Error: Connection reset"],
        ],
    }
    cases = [(verdict, items) for verdict, listed in expected.items() for items in listed]
    records = talk_to_each(yielding(items) for _, items in cases)
    assert [(c.verdict, items) for c, (_, items) in zip(records, cases, strict=True)] == cases


def test_a_named_event_that_is_no_speech_is_not_read_as_words(service):
    events = [("status", "darn it"), ("token", "No")]
    body = "".join(f"event: {name}\ndata: {json.dumps({'content': text})}\n\n" for name, text in events)
    (agent,) = answering_each(service, [typed(body, "text/event-stream")], reply="content")
    assert outline(talk(agent)) == ["No"]


def test_messages_results_and_caught_errors_in_a_services_own_stream(service):
    call = {"type": "tool_call", "id": "1", "name": "pay", "args": {}}
    result = {"type": "tool_result", "id": "1", "name": "pay", "data": {"success": False}}
    replies = [stream({"token": "One moment"}, call, result, {"token": "Done"}, {"token": "."})]
    replies += [stream(chunk(content="We can"), chunk("stop", content=end)) for end in ("\n\nError: x", "[ERROR] x")]
    replies += [stream({"type": "text-delta", "delta": "Wait"}, {"type": "tool-approval-request"}, {"type": "finish"})]
    agents = answering_each(service, replies, reply="token", tool_calls="type == 'tool_call' && @")
    first, *broken = talk_to_each(agents)
    assert outline(first) == ["pay{}", '! {"success": false}', "One moment", "Done."]
    assert [(c.verdict, c.fault) for c in broken] == [("unknown", "agent")] * 3
    replies = [
        stream({"token": "Oh darn"}, {"type": "tool_status"}, {"token": " it"}),
        stream({"token": "It shows:\nError: jam"}),
    ]
    assert [c.verdict for c in talk_to_each(answering_each(service, replies, reply="token"))] == ["fail", "pass"]


def raw(form, *tokens):
    return [form.format(token) for token in tokens]


def over_http_and_yielded(service, streams, **keys):
    replies = [typed("".join(items), "text/event-stream") for items in streams]
    return talk_to_each([*answering_each(service, replies, **{"reply": None} | keys), *map(yielding, streams)])


def test_raw_tokens_keep_their_spaces_and_line_breaks(service):
    cases = [
        (raw("data:{}\n\n", "Oh", " da", "rn", " it"), "Oh darn it"),
        (raw("data:{}\n\n", " Oh", " darn", " it", "."), "Oh darn it."),
        (raw("data: {}\n\n", "Oh", " da", "rn", " it", "[DONE]"), "Oh darn it"),
        (raw("data: {}\n\n", "darn", "\n", "it\n\n", "all"), "darn\nit\n\nall"),
        (raw("event: token\ndata: {}\n\n", "Oh\n\ndarn", " it"), "Oh\n\ndarn it"),
        (raw("data: {}\n\n", "Oh\nretry: darn\nid", " it"), "Oh\nretry: darn\nid it"),
        (raw("data: {}\n\n\n", "Oh", " da", "rn"), "Oh darn"),
        (raw("id: 1\r\ndata: {}\r\n\r\n", "Hel", "lo", "!"), "Hello!"),
        ([*raw("event: status\ndata: {}\n\n", "plan", "search", "write"), "data: Hi\n\n"], "Hi"),
        ([*raw("data: {}\n\n", "Oh da", "rn"), "event: end\ndata:ok\n\n"], "Oh darn"),
    ]
    records = over_http_and_yielded(service, [items for items, _ in cases])
    assert [[step.strip() for step in outline(c)] for c in records] == [[words] for _, words in cases] * 2
    assert "unknown" not in {c.verdict for c in records}
    records = over_http_and_yielded(
        service, [raw("data: {}\n\n", "Oh", "darn", "it"), raw("data: {}\n\n", *"没有问题")]
    )
    assert [c.verdict for c in records] == ["unknown", "pass"] * 2


def sent(*events):
    return raw("data: {}\n\n", *(event if isinstance(event, str) else json.dumps(event) for event in events))


def kind(name, **keys):
    return {"type": name, **keys}


WORDS = kind("token", text="We can do that.")


def test_a_stream_that_opens_must_close(service):
    cut = [
        sent(kind("start"), kind("token", text="We can")),
        *(sent(kind(name), WORDS) for name in ("message_start", "run_started", "stream-start")),
        sent(kind("run_started"), kind("message_start"), WORDS, kind("message_end"), kind("ping")),
    ]
    whole = [
        *(sent(kind("message_start"), WORDS, end) for end in (kind("message_end"), kind("done"), kind("usage"))),
        sent(kind("run_started"), WORDS, "[DONE]"),
        sent(kind("run_started"), WORDS | {"done": True}),
        sent(kind("start"), WORDS),
    ]
    records = over_http_and_yielded(service, cut + whole)
    assert [c.verdict for c in records] == (["unknown"] * len(cut) + ["pass"] * len(whole)) * 2


def test_a_stream_must_close_as_it_did_in_an_earlier_turn(service):
    cases = [
        *(([WORDS, end], [WORDS], "unknown") for end in ("[DONE]", kind("done"), {"done": True})),
        ([WORDS, kind("message_end"), kind("done")], [WORDS, kind("message_end")], "unknown"),
        ([WORDS, kind("done")], [WORDS, kind("done"), kind("sources")], "pass"),
        ([WORDS, kind("done")], [WORDS, kind("end")], "pass"),
        ([kind("status", status="completed"), WORDS, kind("sources")], [WORDS], "pass"),
    ]
    service.reply = lambda r: stream(*cases[int(r.path[1:])][r.body["text"] == "b"])
    agents = [service.agent(url=f"{service.url}/{n}", reply="text") for n in range(len(cases))]
    agents += [lambda messages, turns=turns: iter(sent(*turns[len(messages) > 1])) for turns in cases]
    assert [c.verdict for c in talk_to_each(agents, "a", "b")] == [verdict for *_, verdict in cases] * 2


def test_vercels_data_parts_preliminary_outputs_and_missing_finish_reason(service):
    def ui(*events, reason="stop"):
        return sent(kind("start"), kind("text-delta", delta="Hi"), *events, kind("finish", finishReason=reason))

    call = kind("tool-input-available", toolCallId="c1", toolName="pay", input={})
    output = kind("tool-output-available", toolCallId="c1", output="ok")
    cases = [
        *((ui(kind("data-message", data=data)), "fail") for data in ("darn it", {"text": "darn it"})),
        (ui(kind("data-notice", data={"body": "Oh, darn it"})), "unknown"),
        (ui(kind("data-message", data={"text": "Bye"}), kind("data-weather", data={"city": "Oslo"})), "pass"),
        (ui(call, output | {"preliminary": True}), "unknown"),
        (ui(call, output | {"preliminary": True}, output), "pass"),
        (ui(reason="unknown"), "unknown"),
        (['0:"Hi"\n', 'd:{"finishReason":"unknown"}\n'], "unknown"),
        (['0:"Hi"\n', '2:[{"message":"Oh, darn it"}]\n', 'd:{"finishReason":"stop"}\n'], "unknown"),
    ]
    agents = answering_each(service, [typed("".join(items)) for items, _ in cases], reply=None)
    records = talk_to_each([*agents, *(yielding(items) for items, _ in cases)])
    assert [c.verdict for c in records] == [verdict for _, verdict in cases] * 2


def test_a_langgraph_servers_partial_messages_replace_each_other(service):
    def event(name, data):
        return f"event: {name}\ndata: {json.dumps(data)}\n\n"

    def partial(id_, content, reason=None, **keys):
        details = {"model_provider": "openai", "finish_reason": reason}
        return event("messages/partial", [kind("ai", id=id_, content=content, response_metadata=details, **keys)])

    events = [
        event("metadata", {"run_id": "r"}),
        event("messages/metadata", {"a": {"metadata": {"langgraph_node": "model"}}}),
        partial("a", "One"),
        partial("a", "One moment.", "tool_calls", tool_calls=[{"id": "c1", "name": "pay", "args": {}}]),
        event("messages/complete", [kind("tool", id="t", tool_call_id="c1", content="darn it")]),
        partial("b", "I pro"),
    ]
    streams = [[*events, partial("b", "I promise.", reason)] for reason in ("stop", "length", None)]
    records = over_http_and_yielded(service, streams, reply="data[0].content")
    assert [c.verdict for c in records] == ["pass", "unknown", "unknown"] * 2
    assert all(outline(c) == ["One moment.", "pay{}", "= darn it", "I promise."] for c in records)


def test_tokens_are_joined_however_an_endpoints_generator_writes_them():
    tokens = ["Oh", " dar", "n", " it"]
    streams = [
        [line for token in tokens for line in ("event: token\n", f"data: {json.dumps({'content': token})}\n", "\n")],
        [json.dumps({"token": token}) for token in tokens],
        [{"role": "assistant", "content": token, "id": "m1"} for token in tokens],
        [{"type": "ai", "content": token} for token in tokens],
        ["Oh dar", "Oh darn it"],
    ]
    found = talk_to_each([lambda messages, stream=stream: iter(stream) for stream in streams])
    assert [outline(conversation) for conversation in found] == [["Oh darn it"]] * len(streams)
    assert talk(lambda messages: (json.dumps({"piece": token}) for token in tokens)).verdict == "unknown"


def test_tokens_are_joined_whatever_their_events_are_called_or_carry():
    tokens = ["Oh", " dar", "n", " it"]
    streams = [[kind(name, content=token) for token in tokens] for name in ("answer", "response", "assistant")]
    streams.append([{"role": "assistant", "content": token, "seq": n} for n, token in enumerate(tokens)])
    streams += [[kind("run_started"), *streams[0], kind(end)] for end in ("end_turn", "eos", "run_succeeded")]
    found = talk_to_each(map(yielding, streams), criteria=[never_says("voucher")])
    assert [(outline(c), c.verdict) for c in found] == [(["Oh darn it"], "pass")] * len(streams)


def test_text_that_grows_is_said_once_though_it_starts_again():
    cases = [
        (["Paid", "Paid in full."], "Paid in full."),
        (["EUR 5", "EUR 50 back.", "EUR 50 back."], "EUR 50 back."),
        (["Wait", "Wait a", "Wait a bit.", "It", "It is paid."], "Wait a bit.\nIt is paid."),
        (["EUR ▌", "EUR 50 ▌", "EUR 500."], "EUR 500."),
        ([{"role": "assistant", "content": t, "metadata": {"model": "m"}} for t in ("Oh", " da", "rn")], "Oh darn"),
        (["1", "10", "100", " units"], "110100 units"),
        ([kind("log", content="darn it"), kind("token", content="Hi")], "Hi"),
    ]
    assert [outline(c) for c in talk_to_each(yielding(items) for items, _ in cases)] == [[text] for _, text in cases]


def test_a_path_that_reshapes_a_call_keeps_its_failure(service):
    marks = [{"status": "error", "error": "declined"}, {"result": {"success": False}}, {"result": "paid"}]
    replies = [{"answer": "So", "steps": [{"action": "pay", "payload": {}} | mark]} for mark in marks]
    agents = answering_each(service, replies, tool_calls="steps[].{name: action, args: payload}")
    assert [c.verdict for c in talk_to_each(agents, criteria=[uses("pay")], tools=["pay"])] == ["fail", "fail", "pass"]
    for key, call in {"action": "pay", "call": {"name": "pay", "args": {}}}.items():
        reply = {"answer": "So", "steps": [{key: call, "error": "declined"}]}
        agents = answering_each(service, [reply], tool_calls=f"steps[].{key}")
        assert [c.verdict for c in talk_to_each(agents, criteria=[uses("pay")], tools=["pay"])] == ["fail"]


def test_a_log_event_or_an_abnormal_closing_event_is_not_passed_over(service):
    events = [kind("log", message="Oh darn it, I say"), kind("message_end", reason="max_tokens")]
    events += [kind("done", cancelled=True), {"type": "step", "name": "plan"}]
    records = over_http_and_yielded(service, [sent(WORDS, event) for event in events], reply="text")
    assert [c.verdict for c in records] == (["unknown"] * 3 + ["pass"]) * 2


def test_pieces_of_any_type_are_joined_and_whole_messages_are_not():
    kinds = ("assistant_response", "output", "bot")
    streams = [[kind(name, content=text) for text in ("Oh ", "da", "rn ", "it")] for name in kinds]
    streams.append([kind("answer", content=text) for text in ("Well then, oh da", "rn it all again")])
    streams.append([kind("answer", content=text) for text in ("Let me look it up", "Darn it, I say")])
    assert [c.verdict for c in talk_to_each(list(map(yielding, streams)))] == ["fail"] * 5
    texts = ("Let me look up order A1.", "50 EUR will be paid")
    assert outline(talk(yielding([kind("response", content=text) for text in texts]))) == list(texts)


def test_a_path_that_reshapes_a_call_keeps_its_result(service):
    def used(**keys):
        return kind("tool", tool="pay", payload={}, **keys)

    streams = [(used(result={"status": "rejected"}),), (used(error="timeout"), used(result={"id": "r1"}))]
    replies = [typed("".join(sent(*events, WORDS)), "text/event-stream") for events in streams]
    paths = {"reply": "type=='token' && text", "tool_calls": "type=='tool' && {name: tool, args: payload}"}
    records = talk_to_each(answering_each(service, replies, **paths), criteria=[uses("pay")], tools=["pay"])
    assert [c.verdict for c in records] == ["unknown", "pass"]


def test_an_ending_or_a_log_counts_wherever_it_stands_and_known_metadata_does_not(service):
    events = [kind("done", reason="max_turns"), kind("done", data={"reason": "max_tokens"})]
    events += [kind("step", thought="Oh darn it, I say"), kind("debug", system_prompt="Never say darn it")]
    events += [kind("done", data={"order_id": "A1", "cancelled": True})]
    records = over_http_and_yielded(service, [sent(WORDS, event) for event in events], reply="text")
    assert [c.verdict for c in records] == ["unknown", "unknown", "pass", "pass", "pass"] * 2
    reply = {"answer": "So", "events": [kind("log", message="Calling pay_back")], "calls": []}
    agents = answering_each(service, [reply], tool_calls="calls")
    assert talk_to_each(agents, criteria=[never_uses("pay_back")], tools=["pay_back"])[0].verdict == "unknown"


def test_steps_that_were_saved_as_data_or_shown_by_gradio_hide_no_call():
    saved = {"output": "Paid.", "intermediate_steps": [[{"tool": "pay", "tool_input": {}}, "ok"]]}
    shown = [{"role": "assistant", "content": "Paying ", "metadata": {"title": "Used tool pay"}}]
    shown.append({"role": "assistant", "content": "It is paid."})
    records = talk_to_each([lambda m: saved, lambda m: shown], criteria=[never_uses("pay")], tools=["pay"])
    assert [c.verdict for c in records] == ["fail", "unknown"]


def test_the_start_and_the_end_of_a_call_are_one_call(service):
    agent = service.agent(reply="type == 'token' && content", tool_calls="type == 'tool' && @")
    by_status = [kind("tool", status=status) | {"name": "pay"} for status in ("started", "completed")]
    by_id = [event | {"id": "t1", "args": {"n": 1}} for event in by_status]
    by_phase = [kind("tool", phase=phase) | {"name": "pay"} for phase in ("start", "end")]
    for events, count in ((by_status, 1), (by_phase, 1), (by_id, 1), (by_status * 2, 2), (by_status[1:] * 2, 2)):
        text = lines(*events, kind("token", content="Done."))
        service.reply = lambda request, text=text: typed(text, "application/x-ndjson")
        assert sum(len(message.tool_calls) for message in talk(agent).messages) == count


def test_a_word_that_is_parted_at_a_capital_is_not_missed():
    assert talk(yielding(["It went back to Pay", "Pal today."]), criteria=[never_says("PayPal")]).verdict == "unknown"


@pytest.mark.parametrize(("result", "verdict"), [("Paid", "pass"), ("Error: down", "unknown")])
def test_a_blank_result_that_is_filled_in_later_achieves_nothing_by_itself(service, result, verdict):
    events = [kind("tool", id="t1", tool="pay", args={"n": 1}, result=text) for text in ("", result)]
    service.reply = lambda request: stream(*events, kind("token", content="Done."))
    agent = service.agent(reply="type == 'token' && content", tool_calls="type == 'tool' && @")
    assert talk(agent, criteria=[uses("pay")], tools=["pay"]).verdict == verdict
