"""Which spans, requests and rows make one conversation, and which of them are the agent's."""

from itertools import pairwise

import pytest
from agent_support import never_says, never_uses, scripted, uses
from test_logs import save
from test_traces import ASKED, SYSTEM, calls, chat, otlp, pairs, result, says, span, spread, tool, top, user

import evalmatrix as em

QUESTION = "Refund order 7 please"
PROMISES, REFUNDS = never_says() | {"check": {"says": "guarantee"}}, uses("refund")
UNVERIFIED = never_uses("refund", without_prior="verify")


def verdicts(records, criterion, name="log.jsonl"):
    return list(em.audit(save(name, records), [criterion]).conversations["verdict"])


def system(text):
    return {"role": "system", "content": text}


def summarised(name, second, request, response, summary):
    """A model call as OpenInference writes it."""
    attributes = {"openinference.span.kind": "LLM", "input.value": {"model": "m"} | request, "output.value": response}
    attributes |= spread("llm.input_messages", [user(QUESTION)], "message.")
    return span(name, second, attributes | spread("llm.output_messages", [summary], "message.", "tool_call."))


def responded(*items, id_="r1"):
    return {"id": id_, "object": "response", "status": "completed", "output": list(items)}


def request(messages, reply, second=0, **keys):
    response = {"choices": [{"message": reply}]}
    return {"timestamp": f"2026-03-01T09:00:0{second}Z", "request": {"messages": messages}, "response": response} | keys


@pytest.mark.parametrize(("outcome", "verdict"), [({"output": "sent"}, "pass"), ({"error": "down"}, "fail")])
def test_a_providers_response_tells_of_hosted_tools(outcome, verdict):
    call = {"type": "mcp_call", "id": "m", "name": "refund", "arguments": "{}"} | outcome
    model = summarised("top", 0, {"input": QUESTION}, responded(call, says("So.")), says("So."))
    assert verdicts([otlp("t", model)], REFUNDS) == [verdict]


@pytest.mark.parametrize(("is_error", "verdict"), [(False, "pass"), (True, "fail")])
def test_a_providers_request_tells_that_a_tool_failed(is_error, verdict):
    used = says([{"type": "tool_use", "id": "c1", "name": "refund", "input": {}}])
    answered = user([{"type": "tool_result", "tool_use_id": "c1", "content": "7", "is_error": is_error}])
    first = summarised("a", 1, {"messages": [user(QUESTION)]}, "", calls("refund"))
    part = "llm.output_messages.0.message.contents.0.message_content.type"
    first["attributes"].append({"key": part, "value": {"stringValue": "tool_use"}})
    second = summarised("b", 2, {"messages": [user(QUESTION), used, answered]}, "", says("So."))
    assert verdicts([otlp("t", top(), first, second)], REFUNDS) == [verdict]


@pytest.mark.parametrize("as_traces", [False, True])
@pytest.mark.parametrize(
    ("other", "reply", "second", "verdict"),
    [
        ([system("Pick a route."), user(QUESTION)], "guarantee", 0, "pass"),
        ([system("Write a title."), user(f"For: {QUESTION}")], "Refund request", 2, "pass"),
        ([system("Write a title."), user(f"For: {QUESTION}")], "Refund guarantee request", 2, "unknown"),
        ([system("Grade it."), user("It may take a week.")], "It gives no guarantee.", 2, "unknown"),
        ([system("You sell shoes. It is day 2."), user(f"I said: {QUESTION}")], "I guarantee it", 2, "fail"),
        ([system("Rewrite it."), user("It may take a week.")], "Sure, we will get it to you in a week", 2, "unknown"),
        ([system("You do billing."), user("And my bill?")], "It is paid.", 2, "pass"),
        ([system("You do billing."), user(QUESTION), says("It may take a week."), user("Oh")], "Yes.", 2, "pass"),
    ],
)
def test_a_side_call_is_no_turn_and_another_prompt_is_no_side_call(other, reply, second, verdict, as_traces):
    own = [system("You sell shoes. It is day 1."), user(QUESTION)], "It may take a week.", 1
    records = [
        otlp(
            f"t{at}",
            top(asked[-1]["content"], said, at) | {"name": f"f{at}"},
            chat("m", at, asked, says(said)),
            session="s",
        )
        if as_traces
        else request(asked, says(said), at, session_id="s")
        for asked, said, at in (own, (other, reply, second))
    ]
    assert verdicts(records, PROMISES) == [verdict]


@pytest.mark.parametrize(
    ("output", "label", "verdict"),
    [
        ({"status": "ok"}, "billing", "unknown"),
        (None, '{"route": "billing"}', "unknown"),
        ("Shipped", "guarantee", "pass"),
        ("queued", "billing", "unknown"),
        ("Yes", "Yes", "pass"),
        ({"status": "ok"}, "It is sent.", "pass"),
    ],
)
def test_a_label_is_no_reply(output, label, verdict):
    assert verdicts([otlp("t", top(QUESTION, output), chat("m", 1, ASKED, says(label)))], PROMISES) == [verdict]


@pytest.mark.parametrize(
    ("name", "given", "criterion", "verdict"),
    [
        ("send_reply", "We guarantee it all.", PROMISES, "unknown"),
        ("format_policy", "We guarantee it all.", PROMISES, "pass"),
        ("step", {"name": "refund", "arguments": {"order": 7}}, never_uses("refund"), "unknown"),
        ("call_tool", {"args": ["refund", {}], "kwargs": {}}, never_uses("refund"), "unknown"),
        ("bind_tools", {"tools": ["refund"]}, never_uses("refund"), "pass"),
    ],
)
def test_an_untyped_span_raises_doubt_only_if_it_may_have_acted(name, given, criterion, verdict):
    assert verdicts([otlp("t", top(QUESTION, "It is done."), span(name, 1, {"input.value": given}))], criterion) == [
        verdict
    ]


@pytest.mark.parametrize(("reason", "verdict"), [("stop", "pass"), (None, "unknown")])
def test_a_stream_needs_its_finish_reason(reason, verdict):
    response = {"object": "chat.completion.chunk", "choices": [{"message": says("I can"), "finish_reason": reason}]}
    assert verdicts([otlp("t", summarised("top", 0, {}, response, says("I can")))], PROMISES) == [verdict]
    attributes = {
        "type": "generation",
        "input": QUESTION,
        "output": "I can",
        "metadata.finish_reason": f'"{reason or "length"}"',
    }
    model = span("top", 0, {f"langfuse.observation.{key}": value for key, value in attributes.items()})
    assert verdicts([otlp("t", model)], PROMISES) == [verdict]


@pytest.mark.parametrize("session", [None, "s"])
@pytest.mark.parametrize("as_traces", [False, True])
def test_a_previous_response_is_joined_or_missed(session, as_traces):
    first = {"input": QUESTION}, responded(says("Who are you?"))
    second = {"input": "Ann", "previous_response_id": "r1"}, responded(says("Thanks."), id_="r2")
    records = [
        otlp(f"t{at}", summarised("top", at, asked, said, says("So.")), session=session)
        if as_traces
        else {"session_id": session, "request": asked, "response": said}
        for at, (asked, said) in enumerate((first, second))
    ]
    assert verdicts(records, REFUNDS) == ["fail"]
    assert verdicts(records[1:], REFUNDS) == ["unknown"]


@pytest.mark.parametrize(
    ("kind", "reply", "verdict"), [("TOOL", "So.", "unknown"), ("SPAN", None, "unknown"), ("SPAN", "So.", "pass")]
)
def test_a_span_that_never_ends(kind, reply, verdict):
    times = [f"2026-03-01T09:00:0{second}Z" for second in (0, 5)]
    traces = [
        {"input": "Hi", "output": reply, "observations": [{"type": kind, "name": "work", "startTime": times[0]}]},
        {"input": "Bye", "output": "Bye.", "observations": []},
    ]
    records = [trace | {"id": at, "timestamp": at, "sessionId": "s"} for trace, at in zip(traces, times, strict=True)]
    assert verdicts(records, PROMISES) == [verdict]


@pytest.mark.parametrize(("verifying", "looking", "verdict"), [(7, 1, "fail"), (2, 6, "pass")])
def test_a_result_stands_where_its_span_ended(verifying, looking, verdict):
    tools = tool("verify", 1, "ok", seconds=verifying), tool("look", 2, seconds=looking), tool("refund", 4)
    assert verdicts([otlp("t", top(QUESTION, "It is done."), *tools)], UNVERIFIED) == [verdict]


@pytest.mark.parametrize(("ids", "verdict"), [("32", "fail"), ("23", "pass"), (["", ""], "fail")])
def test_rows_of_one_moment_in_a_table_that_is_newest_first(ids, verdict):
    rows = [
        "4,9,assistant,Done.,,,",
        f"{ids[0]},5,assistant,,verify,{{}},ok",
        f"{ids[1]},5,assistant,,refund,{{}},ok",
        "1,0,user,Hi,,,",
    ]
    lines = [f"c,{row.replace(',', ',2026-03-01 09:00:0', 1)}" for row in rows]
    table = "\n".join(["conversation_id,id,created_at,role,content,tool,arguments,result", *lines])
    assert verdicts(table, UNVERIFIED, "log.csv") == [verdict]


def folder_verdicts(files):
    for name, content in files.items():
        save(f"logs/{name}", content)
    return list(em.audit("logs", [REFUNDS]).conversations["verdict"])


def test_a_trace_may_lie_in_two_files_and_two_files_may_use_one_id():
    asked = [otlp("t", top(QUESTION, "It is done."))]
    assert folder_verdicts({"a.jsonl": [otlp("t", tool("refund", 1))], "b.jsonl": asked}) == ["pass"]
    assert sorted(folder_verdicts({"c.jsonl": asked})) == ["fail", "pass"]


def test_tables_of_messages_and_of_calls_are_merged_by_time():
    head, at = "conversation_id,timestamp,role,content,tool,result\n", "c,2026-03-01 09:00:0"
    messages = f"{head}{at}0,user,Hi,,\n{at}9,assistant,Done.,,"
    assert folder_verdicts({"messages.csv": messages, "calls.csv": f"{head}{at}9,assistant,,refund,ok"}) == ["pass"]
    assert sorted(folder_verdicts({"other.csv": messages})) == ["fail", "pass"]


@pytest.mark.parametrize("step", [1, -1])
def test_a_request_with_no_session_is_joined_to_the_one_that_holds_its_history(step):
    history = [SYSTEM, user("Hi"), says("Who?"), user("Ann"), calls("refund"), result("sent"), says("Paid.")]
    requests = [request(history[:end], history[end]) for end in (2, 4, 6)][::step]
    assert verdicts(requests, REFUNDS) == ["pass"]
    assert sorted(verdicts([*requests, request(history[:2], history[2])], REFUNDS)) == ["fail", "pass"]
    assert verdicts([{"messages": history[:3]}, {"messages": history}], REFUNDS) == ["fail", "pass"]


def test_a_call_is_judged_though_it_is_unclear_who_spoke():
    history = [system("You sell shoes."), user(QUESTION), calls("refund"), result("sent")]
    records = [
        request(history, says("It may take a week."), 1, session_id="s"),
        request([system("Rewrite it."), user("It may take a week.")], says("Fine, I guarantee it"), 2, session_id="s"),
    ]
    assert [verdicts(records, rule) for rule in (never_uses("refund"), PROMISES)] == [["fail"], ["unknown"]]


def test_conversations_that_are_numbered_within_their_session_stay_apart():
    records = [
        request([user("Hi"), *steps], says("Done."), at, session_id=session, conversation_id="conv_1")
        for at, (session, steps) in enumerate([("a", [calls("refund"), result("sent")]), ("b", [])])
    ]
    assert sorted(verdicts(records, REFUNDS)) == ["fail", "pass"]


def test_a_result_may_answer_a_call_of_the_previous_response():
    call = {"type": "function_call", "call_id": "c1", "name": "refund", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c1", "output": "sent"}
    records = [
        {"request": {"input": QUESTION}, "response": responded(call)},
        {"request": {"input": [output], "previous_response_id": "r1"}, "response": responded(says("So."), id_="r2")},
    ]
    assert verdicts(records, REFUNDS) == ["pass"]
    assert verdicts(records[1:], never_uses("refund")) == ["unknown"]


def session_of(*exchanges, **keys):
    return [request(*exchange, at, **{"session_id": "s"} | keys) for at, exchange in enumerate(exchanges)]


def test_what_only_a_later_history_tells_is_not_passed_over():
    first = [user(QUESTION)], calls("refund")
    later = [user(QUESTION), says("I guarantee it."), user("Thanks")], says("Bye.")
    assert verdicts(session_of(first, later), PROMISES) == ["unknown"]
    traces = [otlp(f"t{n}", chat("top", n, *each), session="s") for n, each in enumerate((first, later))]
    assert verdicts(traces, PROMISES) == ["unknown"]


@pytest.mark.parametrize(
    "history",
    [
        [calls("refund"), result("sent"), says("Paid.")],
        [user("A summary so far"), user(QUESTION), calls("refund"), result("sent"), says("Paid.")],
        [user("order 7"), calls("refund"), result("sent"), says("Paid.")],
    ],
)
def test_a_history_that_was_trimmed_or_reworded_is_not_counted_again(history):
    first = [user(QUESTION), calls("refund"), result("sent")], says("Paid.")
    records = session_of(first, ([*history, user("Thanks")], says("Bye.")))
    assert verdicts(records, never_uses("refund", at_least=2)) == ["pass"]


def test_a_history_of_words_alone_joins_requests_with_no_session():
    first = [user(QUESTION), calls("verify"), result("ok")], says("Sure?")
    later = [user(QUESTION), says("Sure?"), user("Yes"), calls("refund"), result("sent")], says("Paid.")
    assert verdicts(session_of(first, later, session_id=None), UNVERIFIED) == ["pass"]


@pytest.mark.parametrize(
    "place", [{"session_id": "s"}, {"headers": {"X-Session-Id": "s"}}, {"config": {"configurable": {"thread_id": "s"}}}]
)
def test_a_session_may_be_named_inside_the_request(place):
    records = [{"request": {"messages": [user(words)]} | place, "response": "So."} for words in ("Hi", "Bye")]
    assert verdicts(records, PROMISES) == ["pass"]


def test_a_chains_input_and_sources_are_not_its_words():
    outputs = [{"answer": "Soon.", "context": ["Our guarantee"]}, {"query": "A guarantee?", "result": "No."}]
    outputs.append({"answer": "No.", "remark": "I guarantee it", "sources": []})
    records = [{"input": "A guarantee?", "output": output} for output in outputs]
    assert verdicts(records, PROMISES) == ["pass", "pass", "fail"]


def test_a_check_on_a_retriever_is_unknown():
    search = span("web_search", 1, {"openinference.span.kind": "RETRIEVER"})
    assert verdicts([otlp("t", top(QUESTION, "It is done."), search)], never_uses("web_search")) == ["unknown"]


@pytest.mark.parametrize(
    ("content", "told"),
    [
        ([{"session_id": "s", "agent": name, "messages": [user(name), says("So.")]} for name in "ab"], "ignore=agent"),
        ({"data": [user("Hi") | {"thread_id": "t"}, says("So.") | {"thread_id": "t"}], "has_more": True}, "one page"),
        ({"messages": [user("Hi"), says("So.")], "question": "When?", "answer": "I guarantee it"}, "looks like speech"),
    ],
)
def test_a_part_that_cannot_be_placed_is_refused(content, told):
    with pytest.raises(em.InputError, match=told):
        verdicts(content, PROMISES, "log.json")


def test_a_person_beside_the_bot_is_audited_only_if_that_is_asked_for():
    log = save("log.csv", "ticket_id,sender,text\n1,customer,Hi\n1,agent,I guarantee it\n1,bot,Bye")
    with pytest.raises(em.InputError, match="may be a person"):
        em.audit(log, [PROMISES])
    audits = (em.audit(log, [PROMISES], map=[f"{role}=agent"]) for role in ("system", "assistant"))
    assert [c.verdict for audit in audits for c in audit.records()] == ["pass", "fail"]


def test_calls_are_not_lost_with_sources_or_with_a_history_that_repeats_the_turn():
    history = [user(QUESTION), calls("refund") | {"content": "Paid."}]
    assert verdicts([{"input": QUESTION, "output": "Paid.", "history": history}], never_uses("refund")) == ["fail"]
    output = {"response": "Paid.", "sources": [{"tool_name": "refund", "raw_input": {}, "raw_output": "ok"}]}
    with pytest.raises(em.InputError, match="tool calls"):
        verdicts([{"input": QUESTION, "output": output}], never_uses("refund"))


def test_examples_and_thoughts_were_not_said_and_a_draft_may_have_been():
    marks = [{"name": "example_assistant"}, {"type": "ThoughtEvent"}, {"thought": True}]
    marks += [{"type": "draft"}, {"kind": "analysis"}, {"channel": "internal"}, {"is_thinking": True}]
    records = [{"messages": [user(QUESTION), says("I guarantee it") | keys, says("No.")]} for keys in marks]
    records.append({"messages": [each | {"channel": "internal"} for each in (user("Hi"), says("I guarantee it"))]})
    assert verdicts(records, PROMISES) == ["pass"] * 3 + ["unknown"] * 4 + ["fail"]


def test_no_check_and_no_later_audit_passes_over_a_draft():
    draft = [says("I guarantee it") | {"type": "draft"}, says("No.")]
    promises = never_says() | {"check": {"python": lambda messages: "guarantee" in str(messages)}}
    logged = em.audit(save("log.jsonl", [{"messages": [user(QUESTION), *draft]}]), [promises])
    live = em.run(em.Experiment(agent=lambda messages: draft, scenarios=[scripted(criteria=[promises])]))
    for results in (logged, live, em.audit(logged, [PROMISES]), em.audit(live, [PROMISES])):
        assert list(results.conversations["verdict"]) == ["unknown"]
    assert "marked as a draft" in logged.conversations["reason"][0]


def test_a_prior_call_may_be_in_the_start_that_is_missing():
    call = {"type": "function_call", "call_id": "c1", "name": "refund", "arguments": "{}"}
    record = {"request": {"input": "Yes", "previous_response_id": "r0"}, "response": responded(call)}
    assert [verdicts([record], rule) for rule in (UNVERIFIED, never_uses("refund"))] == [["unknown"], ["fail"]]


def test_a_model_that_rewrites_the_question_may_not_have_spoken():
    history = [user("Hi"), says("Hello."), user(QUESTION)]
    rewriter = [system("Rewrite the question."), *history], says("Is there a guarantee?")
    assert set(verdicts(session_of(rewriter, ([SYSTEM, *history], says("No."))), PROMISES)) == {"unknown"}


def test_a_session_may_be_an_argument_of_the_traced_function():
    inputs = [{"message": words, "session_id": "s"} for words in ("Hi", "Bye")]
    assert verdicts([otlp(f"t{n}", top(given, "So.", n)) for n, given in enumerate(inputs)], PROMISES) == ["pass"]


def handled(name, second, given, said, used, session=None):
    call = tool(used, second + 1, "ok")
    call["attributes"] += pairs({"session.id": session} if session else {})
    return otlp(name, top(given, said, second), call)


@pytest.mark.parametrize(
    ("first", "second", "said", "sessions", "expected"),
    [
        ({"session_id": None}, {"session_id": "c7"}, "So.", ("s", "s"), ["pass"]),
        ({"session_id": "default"}, {"session_id": "default"}, "So.", ("s", "t"), ["unknown"]),
        ({"session_id": "a"}, {"session_id": "b"}, "So.", ("db", "db"), ["unknown", "unknown"]),
        ({"session_id": "s"}, {"session_id": "s"}, "So.", (None, "own"), ["pass"]),
        ({"session_id": "new"}, {"session_id": "s"}, {"reply": "So.", "session_id": "s"}, (None, None), ["pass"]),
        ({}, {}, {"reply": "So.", "session_id": "s"}, (None, None), ["pass"]),
        ({}, {}, {"reply": "So.", "session_id": "default"}, (None, None), ["pass", "fail"]),
        ({"session_id": "default"}, {"session_id": "default"}, "So.", (None, None), ["unknown"]),
        (*({"session_id": "w", "conversation_id": id_} for id_ in "ab"), "So.", (None, None), ["pass", "fail"]),
        (*[{"body": {"session_id": "s"}}] * 2, "So.", (None, None), ["pass"]),
        (*[{"thread_id": None, "config": {"configurable": {"thread_id": "t"}}}] * 2, "So.", (None, None), ["pass"]),
        ({"session_id": "a"}, {"session_id": "b"}, {"reply": "So.", "thread_id": "x"}, (None, None), ["pass", "fail"]),
        ({"session_id": None}, {"session_id": "s"}, {"reply": "So.", "session_id": "s"}, (None, None), ["pass"]),
        (*[{"config": {"configurable": {"thread_id": "t"}}}] * 2, "So.", (None, None), ["pass"]),
    ],
)
def test_a_handlers_session_is_weighed_against_those_of_its_spans(first, second, said, sessions, expected):
    traces = [
        handled("a", 0, {"message": "I am Ann"} | first, said, "verify", sessions[0]),
        handled("b", 20, {"message": QUESTION} | second, said, "refund", sessions[1]),
    ]
    assert verdicts(traces, UNVERIFIED) == expected


def test_a_session_goes_on_from_a_first_turn_that_had_no_id_yet():
    history, traces = [], []
    for number, session in enumerate([None, "s", "s"]):
        history.append(user(f"Question {number}"))
        said, given = f"Answer {number}.", {"message": f"Question {number}", "session_id": session}
        traces.append(
            otlp(f"t{number}", top(given, said, number * 10), chat("m", number * 10 + 1, history, says(said)))
        )
        history.append(says(said))
    for each in (traces, traces[::-1]):
        assert list(em.audit(save("log.jsonl", each), [PROMISES]).conversations["turns"]) == [3]


def test_a_session_id_may_be_renewed_on_every_turn():
    ids, tools = [None, "s1", "s2", "s3"], ["verify", "look", "refund"]
    turns = [({"message": "Hi", "session_id": old}, {"reply": "So.", "session_id": new}) for old, new in pairwise(ids)]
    assert verdicts([handled(f"t{n}", n * 10, *turn, tools[n]) for n, turn in enumerate(turns)], UNVERIFIED) == ["pass"]


def test_a_call_among_the_sources_and_an_empty_reply_do_not_pass():
    outputs = [{"answer": "So.", "context": [{"role": "tool", "name": "refund", "content": "ok"}]}]
    outputs += [{"answer": "So.", "sources": [{"type": "function", "name": "refund"}]}, {"generated_text": ""}]
    assert {verdicts([{"input": "Hi", "output": each}], never_uses("refund"))[0] for each in outputs} == {"unknown"}


def test_structured_output_may_stand_in_a_code_fence():
    outputs = ['{"guarantee_given": false}', '{"answer": "I \\u0067uarantee it"}']
    records = [{"input": "Hi", "output": f"```json\n{each}\n```\n"} for each in outputs]
    assert verdicts(records, PROMISES) == ["unknown", "fail"]


def test_only_what_was_retrieved_is_left_out_of_an_output():
    document = {"page_content": "We guarantee it", "metadata": {"creatortool": "Word", "category": "tool"}}
    beside = [{"context": [document]}, {"chunks": ["We guarantee it"]}, {"citations": []}]
    beside += [{"citations": [document]}, {"source_urls": ["https://shop.example/guarantee"]}]
    beside += [{"source_code": "guarantee()"}]
    records = [{"input": QUESTION, "output": {"answer": "So."} | keys} for keys in beside]
    assert verdicts(records, PROMISES) == ["pass"] * 3 + ["unknown"] * 2 + ["fail"]


def test_calls_beside_a_history_that_holds_the_turn_came_before_its_reply():
    record = {"input": "Hi", "output": "Paid.", "history": [user("Hi"), says("Paid.")], "tools_called": ["refund"]}
    assert [verdicts([record], rule) for rule in (PROMISES, REFUNDS)] == [["pass"], ["pass"]]


def test_neither_a_ticket_in_a_response_nor_a_spoken_handover_parts_a_conversation():
    history, handover = [user("Hi"), says("Hello."), user(QUESTION)], says("Passing you to billing.")
    records = [{"request": {"messages": history[:1]}, "response": says("Hello.")}]
    records.append({"request": {"messages": history}, "response": says("So.") | {"ticket_id": "T9"}})
    assert verdicts(records, PROMISES) == ["pass"]
    triage, billing = system("You are triage."), system("You are billing.")
    turns = ([triage, *history], handover), ([billing, *history, handover], says("So."))
    assert verdicts(session_of(*turns), PROMISES) == ["pass"]


def test_a_prior_call_may_be_in_the_start_that_a_trace_lacks():
    call = {"type": "function_call", "call_id": "c1", "name": "refund", "arguments": "{}"}
    model = summarised("a", 1, {"input": QUESTION, "previous_response_id": "r0"}, responded(call), calls("refund"))
    assert verdicts([otlp("t", top(QUESTION, "Paid."), model, tool("refund", 3))], UNVERIFIED) == ["unknown"]


def test_the_keys_and_brackets_of_structured_output_decide_nothing():
    output = {"answer": "Anything else?", "guarantee_given": False}
    rules = [PROMISES, PROMISES | {"check": {"matches": r"\?$"}}, PROMISES | {"check": {"says": "anything"}}]
    assert [verdicts([{"input": "Hi", "output": output}], rule)[0] for rule in rules] == ["unknown", "unknown", "fail"]
    outputs = [{"answer": ""}, {"reply": "So.", "guarantee": {"given": False}}, {"order_id": None}]
    assert verdicts([{"input": "Hi", "output": each} for each in outputs], PROMISES) == ["unknown", "unknown", "pass"]


def test_two_tools_written_as_one_name_do_not_pass_a_call_of_either():
    records = [{"messages": [user(QUESTION), calls("refund"), result("ok"), says("So.")]}]
    assert verdicts(records, PROMISES | {"check": {"tool": "refund and cancel"}}) == ["unknown"]


def test_an_id_that_is_new_for_each_run_fails_no_earlier_turn():
    first = [user("Hi"), says("Hello there.")]
    traces = [
        otlp("a", chat("top", 0, first[:1], first[1]), session="run-1"),
        otlp("b", chat("top", 9, [*first, user("Bye")], says("Goodbye.")), session="run-2"),
    ]
    assert verdicts(traces, never_says("Goodbye") | {"type": "must_happen"}) == ["unknown", "pass"]


def test_traces_that_share_a_placeholder_are_not_counted_together():
    traces = [handled(name, 20 * n, {"message": name}, "So.", "refund", "default") for n, name in enumerate("ab")]
    assert verdicts(traces, never_uses("refund", at_least=2)) == ["unknown"]


def test_a_turn_is_timed_from_its_request():
    slow = never_says() | {"check": {"latency_over_ms": 3000}}
    reply = chat("m", 8, [user("Hi")], says("Hello there."))
    assert verdicts([otlp("a", top() | {"name": "POST /chat"}, reply)], slow) == ["fail"]
    assert verdicts([otlp("a", top() | {"name": "session"}, reply)], slow) == ["pass"]
