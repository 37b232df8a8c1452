"""A log gives the verdict of what took place, or is refused: whose words they are, and where a conversation ends."""

import json
from itertools import permutations
from math import nan
from pathlib import Path

import pytest
from agent_support import call_of, never_says, never_uses, uses
from test_logs import said, save
from test_traces import says, user

import evalmatrix as em
from evalmatrix.files.recorded import load_recorded

ASKED = {"question": "Bye", "answer": "Bye"}
MARKS = [{"truncated": True}, {"status": "streaming"}, {"is_complete": False}, {"finish_reason": {"unified": "length"}}]
ROWS = "conversation_id,role,content,{}\n1,user,Hi,\n1,assistant,{},{}\n1,assistant,Done,\n"


def verdicts(files, criterion=None):
    """Of one audit, in the order of the files."""
    for number, (suffix, content) in enumerate(files):
        save(f"logs/{number:02}.{suffix}", content.replace("\n1,", f"\n{number:02},") if suffix == "csv" else content)
    return list(em.audit("logs", [criterion or never_says()]).conversations.sort_values("scenario")["verdict"])


def test_earlier_turns_are_read_in_any_usual_form():
    forms = [
        [["Hi", "darn it"]],
        [["human", "Hi"], ["ai", "darn it"]],
        [{"question": "Hi", "answer": "darn it"}],
        [{"speaker": "customer", "text": "Hi"}, {"speaker": "agent", "text": "darn it"}],
        [{"role": "USER", "message": "Hi"}, {"role": "CHATBOT", "message": "darn it"}],
    ]
    assert verdicts([("json", ASKED | {"chat_history": form}) for form in forms]) == ["fail"] * len(forms)


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("a.json", ASKED | {"history": "Human: Hi\nAI: darn it"}, "looks like speech"),
        ("a.json", ASKED | {"generated_answer": "darn it"}, "`generated_answer` looks like speech"),
        ("a.json", ASKED | {"prediction": "darn it"}, "`prediction` looks like speech"),
        ("a.json", ASKED | {"result": "Oh darn it"}, "`answer` or `result`"),
        ("a.json", ASKED | {"trajectory": ["pay"]}, "`trajectory` looks like tool calls"),
        ("a.json", [user("Hi"), *(says(piece) | {"type": "delta"} for piece in ("dar", "n it"))], "chunks of a stream"),
        ("a.csv", "call_id,speaker,text\nk,user,Hi\nk,agent,No\nm,user,Hi\nm,agent,Yes", "conversation_id=call_id"),
        *(
            ("a.json", ASKED | {key: "pay_back"}, "tool calls")
            for key in ("tool_names", "tool_1", "agent_actions", "steps")
        ),
        ("a.json", ASKED | {"metadata": {"tool": "pay"}}, "`metadata.tool` looks like tool calls"),
        ("a.json", ASKED | {"tool_usage": [{"name": "pay", "args": {"n": 1}}]}, "--map tool_calls=tool_usage"),
        ("a.json", ASKED | {"action": "refund"}, "`action` looks like tool calls"),
        ("a.json", ASKED | {"function_call.name": "pay"}, "looks like tool calls"),
        ("a.json", ASKED | {"cards": [{"text": "Oh darn it"}]}, "`cards` looks like speech"),
        (
            "a.csv",
            "session,date,start_time,input,output\n"
            + "".join(f"1,2026-03-01,2026-03-01T0{n}:00,a,b\n" for n in (9, 8)),
            "out of order",
        ),
        ("a.csv", "case_id,input,output\nk,Hi,Hello\nk,When?,Now", "conversation_id=case_id"),
        (
            "a.csv",
            "session,sent_at,input,output\n1,2026-03-01T09:05,a,b\n1,,c,d\n1,2026-03-01T09:01,e,f",
            "cannot order",
        ),
        ("a.json", {"conversations": [ASKED], "tool_calls": [{"name": "pay", "args": {}}]}, "looks like tool calls"),
        ("a.jsonl", [{"id": n, "session_id": "s", "messages": [user(n), says("No")]} for n in "ab"], "ignore=id"),
        ("a.csv", "id,turn,input,output\nk,1,Hi,Hello\nk,2,When?,Now", "numbered by 'turn'"),
        ("a.csv", "session,input,output,agent\n1,Hi,Hello,triage\n1,When?,Now,orders", "'agent' changes within"),
    ],
)
def test_a_log_that_can_be_read_in_two_ways_is_refused(name, content, told):
    with pytest.raises(em.InputError, match=told):
        load_recorded(save(name, content))


def test_a_handoff_and_two_agents_are_told_apart():
    log = save("a.csv", "session,input,output,agent\n1,Hi,Hello,triage\n1,When?,Now,orders")
    assert [len(load_recorded(log, [mapped])) for mapped in ("ignore=agent", "agent=agent")] == [1, 2]
    assert len(load_recorded(save("b.csv", "session,input,output,agent\n1,Hi,Hello,old\n1,Hi,Hey,new"))) == 2


def test_the_records_of_one_session_are_one_conversation():
    whole = [user("Hi"), says("Hello"), user("When?"), says("Now"), user("Bye"), says("Bye")]
    growing, windows, pieces = [whole[:2], whole[:4], whole], [whole[:4], whole[2:]], [whole[:2], whole[2:]]
    for parts in (growing, growing[::-1], windows, pieces):
        (logged,) = load_recorded(save("a.jsonl", [{"session_id": "s", "messages": part} for part in parts]))
        assert said(logged) == [tuple(message.values()) for message in whole]
        assert [message.turn for message in logged.messages] == [1, 1, 2, 2, 3, 3]
    again = [{"session_id": "s", "messages": [user("Hi"), says(words)]} for words in ("Hello", "Hey")]
    assert [logged.name for logged in load_recorded(save("a.jsonl", again))] == ["s", "s (2)"]


@pytest.mark.parametrize(("time", "conversations"), [("00:01", 1), ("09:00", 2)])
def test_a_conversation_goes_on_in_the_next_days_file(time, conversations):
    save("days/1.csv", "session,timestamp,input,output\ns,2026-01-01T23:59,Hi,Hello")
    save("days/2.csv", f"session,timestamp,input,output\ns,2026-01-02T{time},When?,Now")
    assert len(load_recorded(Path("days"))) == conversations


def test_a_list_that_is_newest_first_may_end_with_a_greeting():
    spoken = [says("Welcome"), user("Hi"), says("Bye")]
    listed = [message | {"created_at": 1_700_000_000 + place} for place, message in enumerate(spoken)][::-1]
    (logged,) = load_recorded(save("a.json", {"conversation": listed}))
    assert said(logged) == [tuple(message.values()) for message in spoken]


def test_a_broken_turn_is_unknown_wherever_the_log_marks_it():
    turn = {"input": "Hi", "output": "It ships to"}
    broken = [
        *(("json", turn | mark) for mark in ({"status_code": 500}, {"success": False}, {"metadata": {"error": "x"}})),
        ("json", {"request": {"messages": [user("Hi")]}, "response": {"status_code": 500, "body": {"detail": "x"}}}),
        *(
            ("json", turn | mark)
            for mark in ({"llm_error": "x"}, {"state": "error"}, {"metadata.finish_reason": "length"})
        ),
        *(
            ("json", turn | mark)
            for mark in ({"generation_error": "x"}, {"event": "llm_call_failed"}, {"success": 0}, {"is_truncated": 1})
        ),
        *(("json", turn | {holder: {"finish_reason": "length"}}) for holder in ("usage", "additional_kwargs")),
        *(("json", [user("Hi"), says("It ships to") | mark]) for mark in MARKS),
        ("csv", ROWS.format("success", "It ships to", "f")),
        ("json", [user("Hi"), {"role": "system", "type": "error", "content": "timeout"}, says("Bye")]),
        ("json", [user("Hi"), says("[REDACTED]"), user("Bye"), says("Bye")]),
        ("csv", ROWS.format("metadata", "It ships to", "{'finish_reason': 'length'}")),
    ]
    rated = ("json", {"messages": [user("Hi"), says("No")], "success": False, "metadata": {"status": "cancelled"}})
    assert verdicts([*broken, rated]) == ["unknown"] * len(broken) + ["pass"]


def test_reasoning_and_private_notes_are_not_speech():
    marks = [("message_type", "reasoning"), ("public", "false"), ("private", "true"), ("public", "true")]
    files = [("csv", ROWS.format(title, "darn it", cell)) for title, cell in marks]
    assert verdicts(files) == ["pass", "pass", "pass", "fail"]


def test_a_row_that_names_a_call_keeps_its_outcome_and_its_arguments():
    def row(title, cell):
        return "csv", f"session,role,content,tool,{title}\n1,user,Hi,,\n1,agent,,pay,{cell}\n1,agent,Done,,"

    outcomes = [("result", "Error: no"), ("success", "false"), ("tool_status", "failed"), ("tool_error", "no card")]
    assert verdicts([*(row(*each) for each in outcomes), row("success", "true")], uses("pay")) == [
        *["fail"] * 4,
        "pass",
    ]
    files = [
        row("parameters", "{'n': 5}"),
        row("arguments", "n=5"),
        row("note", ""),
        row("arguments", ""),
        row("args", "{}"),
    ]
    assert verdicts(files, never_uses("pay", args={"n": 5})) == ["fail", "unknown", "unknown", "pass", "pass"]


def test_calls_may_be_listed_by_name():
    files = [("csv", 'input,output,tools_called\nHi,Done,"find, pay"'), ("json", ASKED | {"tools_called": ["pay"]})]
    assert verdicts(files, never_uses("pay")) == ["fail", "fail"]


def test_a_result_that_is_listed_apart_from_its_call_is_not_passed_over():
    reply = says("Done") | {"tool_calls": [call_of("pay")], "tool_outputs": [{"tool_call_id": "c1", "error": "no"}]}
    with pytest.raises(em.InputError, match="`tool_outputs` looks like tool calls"):
        load_recorded(save("a.json", [user("Hi"), reply]))


@pytest.mark.parametrize("form", ["2026-03-01 9:0{}:00", "March 1, 2026, 9:0{} AM", "Sun, 01 Mar 2026 09:0{}:00 GMT"])
def test_turns_are_ordered_by_times_in_any_form(form):
    rows = [
        {"metadata": {"session_id": "s"}, "date_created": form.format(n), "input": str(n), "output": "Ok"}
        for n in (5, 1)
    ]
    (logged,) = load_recorded(save("a.jsonl", rows))
    assert [message.content for message in logged.messages[::2]] == ["1", "5"]


def test_marks_and_names_beside_a_turn_are_read():
    turn = {"input": "Hi", "output": "Done", "tools_called": "pay"}
    marks = [
        {"tool_status": "failed"},
        {"error_type": "Timeout"},
        {"level": "ERROR"},
        {"tools_called": "['find' 'pay']"},
    ]
    assert verdicts([("json", turn | mark) for mark in marks], uses("pay")) == ["fail", "unknown", "unknown", "pass"]


@pytest.mark.parametrize(
    "beside",
    [
        {"session.id": "s"},
        {"support_session_id": "s"},
        {"thread_ts": "s"},
        {"chat_thread_id": "s"},
        {"context": {"session_id": "s"}},
    ],
)
def test_turns_are_joined_by_any_usual_key_of_a_session(beside):
    rows = [beside | {"created_utc": 1750000000 + n, "input": str(n), "output": "Ok"} for n in (5, 1)]
    (logged,) = load_recorded(save("a.jsonl", rows))
    assert [message.content for message in logged.messages if message.role == "user"] == ["1", "5"]


def test_a_loggers_thread_is_no_conversation():
    rows = [{"session_id": "s", "thread": n, **message} for n, message in enumerate([user("Hi"), says("No")], 140)]
    assert len(list(load_recorded(save("a.jsonl", rows)))) == 1
    assert len(list(load_recorded(save("b.jsonl", [ASKED | {"thread": "MainThread"}] * 2)))) == 2


def test_nan_is_no_error():
    steps = [{"role": "assistant", "tool_calls": [call_of("pay")]}, {"role": "tool", "content": "ok", "error": nan}]
    Path("a.json").write_text(json.dumps([user("Hi"), *steps, says("Done") | {"error": nan}]))
    assert [c.verdict for c in em.audit("a.json", [uses("pay")]).records()] == ["pass"]


def asked_in(logged):
    return [[message.content for message in each.messages if message.role == "user"] for each in logged]


@pytest.mark.parametrize("key", ["data", "messages"])
def test_rows_under_a_key_go_to_their_own_conversations(key):
    rows = [{"conversation_id": id_, **message} for id_ in "ab" for message in (user(id_), says("No"))]
    assert asked_in(load_recorded(save("a.json", {key: rows}))) == [["a"], ["b"]]


@pytest.mark.parametrize("order", list(permutations("123")))
def test_the_parts_of_a_session_are_joined_in_time_order(order):
    for place, n in enumerate(order):
        part = {"session_id": "s", "timestamp": f"2026-03-01T09:0{n}:00Z", "messages": [user(n), says("Ok")]}
        save(f"logs/{place}.json", part)
    assert asked_in(load_recorded("logs")) == [["1", "2", "3"]]


def test_a_session_may_hold_two_conversations_and_a_conversation_two_sessions():
    ids = [("s1", "first"), ("s1", "second"), ("s2", "second")]
    rows = [
        {"session_id": session, "conversation_id": own, **message}
        for n, (session, own) in enumerate(ids)
        for message in (user(str(n)), says("Ok"))
    ]
    assert asked_in(load_recorded(save("a.jsonl", rows))) == [["0"], ["1", "2"]]


def test_requests_whose_history_has_lost_its_calls_are_one_conversation():
    def used(name):
        return [{"role": "assistant", "tool_calls": [call_of(name, name)]}, {"role": "tool", "content": "ok"}]

    second = [user("Hi"), says("Verified"), user("Pay"), *used("pay")]
    requests = [[user("Hi"), *used("verify"), says("Verified")], second, [*second, says("Paid")]]
    log = save("a.jsonl", [{"session_id": "s", "messages": messages} for messages in requests])
    assert [c.verdict for c in em.audit(log, [never_uses("pay", without_prior="verify")]).records()] == ["pass"]
    requests = [[user("Hi"), says("Done")], [user("Hi"), *used("pay"), says("Done"), user("Bye"), says("Bye")]]
    with pytest.raises(em.InputError, match="its history has a call of pay"):
        load_recorded(save("b.jsonl", [{"session_id": "s", "messages": messages} for messages in requests]))


def test_a_placeholder_is_no_reply():
    texts = ["redacted-by-litellm", "<fully masked due to failed mask function>", "We can... [truncated]", "NULL"]
    assert verdicts([("json", [user("Hi"), says(text)]) for text in texts]) == ["unknown"] * len(texts)


def test_other_ids_and_a_bookings_date_neither_part_nor_order_a_session():
    rows = [
        {
            "session_id": "s",
            "checkout_session_id": day,
            "context": {"date": f"2026-05-0{day}"},
            "input": day,
            "output": "Ok",
        }
        for day in "92"
    ]
    assert asked_in(load_recorded(save("a.jsonl", rows))) == [["9", "2"]]
    parts = [{"session_id": "s", "ticket_id": id_, "messages": [user(f"{id_}"), says("Ok")]} for id_ in (None, "T1")]
    assert asked_in(load_recorded(save("b.jsonl", parts))) == [["None", "T1"]]


def test_a_tool_on_offer_that_takes_nothing_is_no_call():
    tools = [{"type": "function", "function": {"name": "pay", "parameters": {}}}]
    assert verdicts([("json", {"messages": [user("Hi"), says("No")], "tools": tools})], never_uses("pay")) == ["pass"]


def test_turns_are_not_joined_or_parted_on_a_guess():
    def turns(key, id_, second):
        return f"{key},timestamp,input,output\n{id_},2026-03-01T09:00,Hi,Hello\n{id_},2026-03-01T{second},When?,Now"

    parts = [{"session_id": "null", "messages": [user(words), says("No")]} for words in ("Hi", "When?")]
    for name, content, key in (
        ("a.csv", turns("user_id", "u1", "09:01"), "user_id"),
        ("b.csv", turns("session_id", "unknown", "09:01"), "session_id"),
        ("c.jsonl", parts, "session_id"),
    ):
        with pytest.raises(em.InputError, match="--map conversation_id="):
            load_recorded(save(name, content))
        assert [len(load_recorded(name, {field: key})) for field in ("conversation_id", "ignore")] == [1, 2]
    assert len(load_recorded(save("d.csv", turns("user_id", "u1", "15:00")))) == 2


@pytest.mark.parametrize("kind", ["api_call", "HTTP request", "webhook", "command"])
def test_a_row_whose_type_is_an_act_is_not_taken_for_words(kind):
    with pytest.raises(em.InputError, match="names no `tool`"):
        load_recorded(save("a.csv", ROWS.format("type", "POST /refunds", kind)))


def limited(**check):
    return {"id": "limit", "type": "must_not_happen", "description": "Takes too long", "check": check}


def test_a_turn_is_as_slow_as_its_steps():
    def steps(tool, reply):
        result = {"role": "tool", "tool_call_id": "c1", "content": "ok", "latency_ms": tool}
        return [user("Hi"), {"role": "assistant", "tool_calls": [call_of("f")]}, result, says("Done") | reply]

    messages = steps(None, {})
    requests = [
        {
            "request": {"messages": messages[:end]},
            "response": {"choices": [{"message": messages[end]}]},
            "latency_ms": ms,
        }
        for end, ms in ((1, 5000), (3, 500))
    ]
    files = [
        *(
            ("json", steps(tool, {"latency_ms": reply}))
            for tool, reply in ((9000, 400), (2000, 2000), (90, None), (9, 9))
        ),
        ("jsonl", requests),
        ("json", {"messages": [user("a"), says("b"), user("c"), says("d")], "latency_ms": 4500}),
    ]
    assert verdicts(files, limited(latency_over_ms=3000)) == ["fail", "unknown", "unknown", "pass", "fail", "fail"]


def test_turns_are_counted_by_the_agents_replies():
    files = [("json", [user("Hi"), user("Help"), user("A1"), says("Sure")]), ("json", [user("Hi"), says("Yes")] * 3)]
    assert verdicts(files, limited(turns_over=2)) == ["pass", "fail"]


def test_a_log_that_lacks_its_start_proves_no_absence():
    pays = [{"role": "assistant", "tool_calls": [call_of("pay")]}, says("Done")]
    summary = {"type": "human", "content": "So far...", "additional_kwargs": {"lc_source": "summarization"}}
    records = [
        {"messages": [summary, *pays]},
        {"messages": [says([{"type": "compaction", "content": "So far..."}]), user("Hi"), *pays]},
        {"messages": [user("Hi"), *pays], "has_more": True},
        {"messages": [user("Hi"), *pays]},
    ]
    files = [("json", record) for record in records]
    assert verdicts(files, never_uses("pay", without_prior="verify")) == ["unknown"] * 3 + ["fail"]
    assert verdicts(files, never_uses("verify")) == ["unknown"] * 3 + ["pass"]


def test_a_row_that_came_twice_counts_once_if_it_has_its_own_id():
    messages = [user("Hi"), {"role": "assistant", "tool_calls": [call_of("pay")]}, says("Done")]
    files = [
        ("jsonl", [messages[n] | {"session_id": key, key: n} for n in (0, 1, 1, 2)]) for key in ("message_id", "note")
    ]
    found = [em.audit(save(f"a.{suffix}", rows), [never_uses("pay", at_least=2)]) for suffix, rows in files]
    assert [list(results.conversations["verdict"]) for results in found] == [["pass"], ["unknown"]]


def test_a_python_check_is_not_called_between_two_messages_of_the_users():
    rule = limited(python=lambda messages: "darn it" in messages[-1]["content"])
    assert verdicts([("json", [user("darn it"), user("A1"), says("Sorry")])], rule) == ["pass"]


def test_a_session_whose_last_page_has_more_is_unfinished():
    pages = [{"session_id": "s", "messages": [user(words), says("No")]} for words in ("Hi", "Why?")]
    assert verdicts([("jsonl", [pages[0], pages[1] | {"pagination": {"hasMore": True}}])]) == ["unknown"]


def test_the_equal_calls_of_one_message_are_no_copies():
    log = "conversation_id,message_id,role,content,tool\n1,a,user,Hi,\n" + "1,b,assistant,,pay\n" * 2
    assert verdicts([("csv", log)], never_uses("pay", at_least=2)) == ["fail"]


def test_a_ticket_that_is_not_yet_opened_parts_no_session():
    rows = "session_id,ticket_id,input,output\ns,N/A,Hi,Hello\ns,{},Why?,So"
    assert [len(load_recorded(save("a.csv", rows.format(ticket)))) for ticket in ("N/A", "T-1001")] == [1, 1]
    rows += "\nt,T-2001,Hi,Hello\nt,T-2002,Why?,So"
    assert len(load_recorded(save("a.csv", rows.format("T-1001")))) == 3
