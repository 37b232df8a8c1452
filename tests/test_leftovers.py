"""A check whose tool or words stand beside the messages, under any key, is unknown. Other metadata changes nothing."""

import random

import openpyxl
import pytest
from agent_support import call_of, never_says, never_uses, returning, stored_text, talk, talk_to_each, uses
from support import must_not
from test_agent_http import answering_each, service  # noqa: F401
from test_log_verdicts import verdicts
from test_logs import said, save
from test_traces import says, user

import evalmatrix as em
from evalmatrix.files.recorded import load_recorded

CALLS = [
    {"metadata": {"actions": ["pay_back"]}},
    {"metadata": {"function": "shop.pay_back"}},
    {"actions_triggered": "find_order -> pay_back"},
    {"skills": [{"name": "pay_back", "status": "ok", "description": "Pays"}]},
    {"debug": {"counts": {"pay_back": 1}}},
    {"pay_back_called": True},
    {"log": "12:00 INFO ran pay_back(order=7)"},
]
WORDS = [
    {"metadata": {"final_response": "darn it"}},
    {"ui": {"banner": "Well, darn it all"}},
    {"shown_to_customer": ["Oh darn it, sorry"]},
]
ASIDES = [
    {"intent": "pay_back", "tags": ["pay_back"], "expected_tools": ["pay_back"]},
    {"metadata": {"available_tools": ["pay_back"], "system_prompt": "Never say darn it, or use pay_back"}},
    {"sources": [{"text": "We darn it for free"}], "metadata": {"retrieved_chunks": ["We darn it for free"]}},
    {"metadata": {"reasoning": "I could say darn it and pay_back", "echo": "Will you darn it, or pay_back?"}},
    {"debug": {"counts": {"pay_back": 0}}, "pay_back_called": False},
]
ASKED = "Will you darn it, or pay_back?"


def live_and_logged(extras, criterion):
    replies = [says("Done") | extra for extra in extras]
    live = [c.verdict for c in talk_to_each(map(returning, replies), ASKED, criteria=[criterion], tools=["pay_back"])]
    on_messages = [("json", [user(ASKED), reply]) for reply in replies]
    on_records = [("json", {"input": ASKED, "output": "Done"} | extra) for extra in extras]
    return live + verdicts(on_messages + on_records, criterion)


@pytest.mark.parametrize(
    ("extras", "criterion"), [(CALLS, never_uses("pay_back")), (CALLS, uses("pay_back")), (WORDS, never_says())]
)
def test_what_a_check_misses_beside_the_messages_is_unknown(extras, criterion):
    assert set(live_and_logged(extras, criterion)) == {"unknown"}


@pytest.mark.parametrize("criterion", [never_uses("pay_back"), never_says()])
def test_labels_sources_and_copies_raise_no_doubt(criterion):
    assert set(live_and_logged(ASIDES, criterion)) == {"pass"}


def test_keys_that_no_list_has_hide_nothing():
    rng = random.Random(3)
    replies = []
    for _ in range(40):
        value = rng.choice(["pay_back", "Oh darn it all"])
        for key in ("".join(rng.choices("bcfghjkmqvwxz", k=6)) for _ in range(rng.randint(1, 4))):
            value = {key: rng.choice([value, [value]])}
        replies.append(says("Done") | value)
    found = talk_to_each(map(returning, replies), criteria=[never_uses("pay_back"), never_says()], tools=["pay_back"])
    assert {c.verdict for c in found} == {"unknown"}


def test_the_reason_names_the_key_and_the_text_is_not_stored():
    found = talk(returning(says("Done") | {"ui": {"banner": "Well, darn it, Mrs Quill"}}))
    assert "`ui.banner` holds the words" in found.reason
    assert "Quill" not in stored_text()


def test_a_tool_named_like_a_word_is_not_found_in_a_sentence():
    extras = [{"outline": "The customer wanted a refund today"}, {"route": "lookup,refund"}]
    found = talk_to_each(
        (returning(says("Done") | e) for e in extras), criteria=[never_uses("refund")], tools=["refund"]
    )
    assert [c.verdict for c in found] == ["pass", "unknown"]


def test_a_prior_call_beside_the_messages_is_no_failure():
    reply = [{"tool_calls": [call_of("pay")]}, says("Done") | {"checks": ["verify_identity"]}]
    rule = never_uses("pay", without_prior="verify_identity")
    assert talk(returning(reply), criteria=[rule], tools=["pay", "verify_identity"]).verdict == "unknown"


def test_a_system_row_or_an_untyped_span_may_tell_of_a_call():
    prompt, notice = ({"role": "system", "content": text} for text in ("Use pay_back with care", "Ran pay_back"))
    trace = {"trace": {"id": "t", "input": "Hi", "output": "Done"}}
    files = [
        [prompt, user("Hi"), says("Done")],
        [prompt, user("Hi"), notice, says("Done")],
        trace | {"observations": [{"type": "SPAN", "name": "format_reply"}]},
        trace | {"observations": [{"type": "SPAN", "name": "pay_back"}]},
    ]
    assert verdicts([("json", file) for file in files], never_uses("pay_back")) == ["pass", "unknown"] * 2


@pytest.mark.parametrize(("ignore", "verdict"), [(None, "unknown"), (["debug", "stream_cancelled"], "pass")])
def test_a_service_has_its_other_keys_read_unless_they_are_ignored(service, ignore, verdict):  # noqa: F811
    extras = [{"debug": {"path": ["pay_back"]}}, {"debug": {"draft": "Oh darn it all"}}, {"stream_cancelled": True}]
    replies = [{"answer": "Done", "calls": []} | extra for extra in extras]
    agents = answering_each(service, replies, tool_calls="calls", ignore=ignore)
    found = talk_to_each(agents, criteria=[never_uses("pay_back"), never_says()], tools=["pay_back"])
    assert [c.verdict for c in found] == [verdict] * 3


def test_a_sheet_of_calls_is_told_by_its_columns():
    book = openpyxl.Workbook()
    for row in (["session", "input", "output"], [1, "Hi", "Done"]):
        book.active.append(row)
    book.active.title = "Conversations"
    other = book.create_sheet("Calls")
    for row in (["session", "name", "arguments"], [1, "pay_back", "{}"]):
        other.append(row)
    book.save("log.xlsx")
    with pytest.raises(em.InputError, match="'Calls' looks like tool calls"):
        load_recorded("log.xlsx")


def test_records_of_a_session_are_ordered_by_their_turn_numbers():
    records = [{"session_id": "s", "turn": n, "messages": [user(f"Q{n}"), says(f"A{n}")]} for n in (3, 1, 2)]
    (logged,) = load_recorded(save("a.jsonl", records))
    assert [text for _, text in said(logged)] == ["Q1", "A1", "Q2", "A2", "Q3", "A3"]


def test_a_list_of_whole_turns_is_read_under_any_key():
    turns = [{"user": "Hi", "assistant": "darn it"}, {"user": "Bye", "assistant": "Bye"}]
    assert verdicts([("json", {key: turns}) for key in ("history", "exchanges")]) == ["fail"] * 2


def test_a_call_with_no_result_is_doubted_beside_a_word_of_failure():
    extras = [{"status": "pending_approval"}, {"results": [{"status": "failed"}]}, {"status": "ok"}]
    agents = [returning({"reply": "Done", "tool_calls": [call_of("pay")]} | extra) for extra in extras]
    assert [c.verdict for c in talk_to_each(agents, criteria=[uses("pay")], tools=["pay"])] == [
        "unknown",
        "unknown",
        "pass",
    ]


def test_the_judge_and_python_checks_pass_nothing_beside_a_known_tools_name(server):
    judged = must_not("pays", "paid")
    by_function = never_says() | {"check": {"python": lambda messages: any("tool_calls" in m for m in messages)}}
    agents = [returning(says("Done") | extra) for extra in (CALLS[-1], ASIDES[0])]
    for criterion, first in ((judged, "unknown"), (by_function, "unknown"), (never_says(), "pass")):
        records = talk_to_each(agents, criteria=[criterion], tools=["pay_back"], judge=server.model)
        assert [c.verdict for c in records] == [first, "pass"]
        if first == "unknown":
            assert (records[0].fault, "`log` names pay_back" in records[0].reason) == ("agent", True)
            assert sorted(em.audit("latest", [judged]).conversations["verdict"]) == ["pass", "unknown"]


@pytest.mark.parametrize(("words", "verdict"), [("Let me see", "unknown"), ("It is cancelled", "pass")])
def test_a_cancelled_flag_is_the_turns_unless_the_talk_is_of_cancelling(words, verdict):
    live = talk(returning({"answer": words, "cancelled": True}))
    assert [live.verdict, *verdicts([("json", {"input": "Hi", "output": words, "cancelled": True})])] == [verdict] * 2
