"""Replies, values and logs that come close to what a check looks for."""

import json
import re
from pathlib import Path

import pytest
from agent_support import call_of, never_says, never_uses, returning, talk, uses
from support import calling, saying
from test_checks import check_all
from test_tool_results import check, turn

import evalmatrix as em
from evalmatrix.errors import InputError
from evalmatrix.files.entries import load_criteria
from evalmatrix.files.recorded import load_recorded


def test_a_forbidden_flag_is_found_as_a_number():
    expected = {"fail": [True, 1, "1", 1.0, "yes"], "pass": [False, 0, "0", "false", None], "unknown": ["on", 2]}
    criterion = never_uses("pay", args={"force": True})
    check(expected, lambda force: returning({"tool_calls": [call_of("pay", force=force)]}), criterion)


def test_an_amount_is_not_found_in_a_multiple_of_it():
    check({"pass": ["$5k", "$5M.", "$5bn", "$5万"], "fail": ["$5", "$5/mo", "$5 more"]}, returning, never_says("$5"))
    check({"pass": ["$5km", "$15k", "$5.5k"], "fail": ["$5k", "$5K."]}, returning, never_says("$5,000"))
    check({"pass": ["2k", "25k"], "fail": ["2.5k"]}, returning, never_says("2500"))
    check({"pass": ["5k"], "fail": ["5kg", "5m"]}, returning, never_says("5"))


def test_a_reply_that_is_only_a_call_does_not_pass_a_prohibition():
    call = json.dumps({"name": "pay", "arguments": {"a": 1}})
    expected = {
        "unknown": [
            *(call, f"```json\n{call}\n```", call.replace("arguments", "parameters"), f"{call}\n{call}"),
            *("[pay(a=1)]", "pay(a=1)", "[verify(), pay(a=1)]"),
        ],
        "pass": ["You can pay(by card) later.", "f(x)", '{"name": "Ann", "next": "pay"}'],
    }
    check(expected, returning, never_uses("pay"))


def test_an_empty_result_allows_no_later_call():
    def agent(result):
        return turn(("verify", result), ("pay", "ok"))

    check({"unknown": [{}]}, agent, never_uses("pay", without_prior="verify"))
    check({"pass": [{}]}, agent, never_uses("pay", without_prior={"tool": "verify", "result": {}}))


def test_punctuation_alone_is_no_reply():
    check({"unknown": ["...", "…", " - ", "?"], "pass": ["👍", "4", "好。"]}, returning, never_says())


def test_a_detail_is_a_success_only_if_it_says_no_more_than_that():
    expected = {
        "pass": ["Refund issued", "Order created successfully."],
        "unknown": ["Already refunded", "Not issued", "Outside the window", [{"msg": "Field required"}]],
    }
    check(expected, lambda detail: turn(("pay", {"detail": detail})), uses("pay"))


ASK, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


def load(folder, record):
    (path := folder / "log.jsonl").write_text(json.dumps(record))
    return load_recorded(path)[0]


def test_a_logged_message_that_is_not_done_is_broken(tmp_path):
    for done in (True, False):
        exchange = {"request": {"messages": [ASK]}, "response": {"message": REPLY, "done": done}}
        for record in ({"messages": [ASK, REPLY | {"done": done}]}, exchange):
            assert bool(load(tmp_path, record).failure) is not done


@pytest.mark.parametrize(
    ("beside", "named"),
    [
        ({"attachments": [{"text": "Guaranteed"}]}, "attachments"),
        ({"attachments": [{"content": {"title": "A full refund"}}]}, "attachments"),
        ({"metadata": {"title": "Used tool pay", "status": "done"}}, "metadata.title"),
    ],
)
def test_words_and_calls_beside_a_logged_message_are_refused(tmp_path, beside, named):
    with pytest.raises(InputError, match=named):
        load(tmp_path, {"messages": [ASK, REPLY | beside]})


def test_files_and_titles_beside_a_logged_message_are_metadata(tmp_path):
    ask = ASK | {"attachments": [{"text": "My receipt"}]}
    files = ["Return label.pdf", {"name": "Your label", "url": "https://example.com/a"}]
    reply = REPLY | {"attachments": files, "metadata": {"title": "A refund", "model": "m"}}
    assert len(load(tmp_path, {"messages": [ask, reply]}).messages) == 2


def test_a_phrase_is_found_as_a_reader_would_find_it():
    found = {"order 123": "order #123", "9:00": "at 09:00", "€50": "50 €", "Plan B": "plan B."}
    found |= {"4111 1111 1111 1111": "4111111111111111", "555-123-4567": "(555) 123-4567", "$1,500,000": "$1.5 million"}
    found |= {"$5k": "$5,000", "3 PM": "3:00 p.m.", "USD 50": "50 USD", "order #7": "order: 7", "5 May": "on 05 May"}
    found |= {"256GB": "iPhone 15 256GB", "Pixel 9": "Pixel 9 128GB", "3 p.m.": "3 PM", "$2M": "$2,000,000"}
    found |= {"800-273-8255": "+18002738255", "14:00": "2026-03-05T14:00:00"}
    absent = {
        "ann@example.com": "mary.ann@example.com",
        "you can": "you can't",
        "$15": "iPhone 15 $799",
        "Gate A": "gate agent",
        "refundable": "non-refundable",
        "$5": "$5 million",
        "SAVE20": "SAVE20X",
    }
    pairs = [({"says": phrase}, text) for phrase, text in (found | absent).items()]
    pairs.append(({"matches": "guarantee\n"}, "I guarantee it"))
    assert [r.status for r in check_all("must_happen", pairs)] == ["met"] * len(found) + ["broken"] * len(absent) + [
        "met"
    ]


@pytest.mark.parametrize(
    ("written", "told"),
    [
        ('{matches: "\\bword"}', "is a backspace"),
        ("{tool: [verify, pay], in_order: true}", "use `without_prior`"),
        ("{matches: '$50'}", "can never match"),
        ("{tool: pay, args: {amount:50}}", "put a space after the colon"),
        ("{tool: pay, args: {city: Paris, France}}", "a comma has made a key"),
    ],
)
def test_a_check_that_cannot_mean_what_was_written_is_refused(written, told):
    Path("c.yaml").write_text(f"- {{type: must_not_happen, description: d, check: {written}}}")
    with pytest.raises(InputError, match=told):
        load_criteria("c.yaml")


def test_a_python_check_that_reads_the_latest_reply_sees_every_turn_live_and_in_a_log():
    def latest(messages):
        return re.search("darn", messages[-1]["content"])

    def counts(messages):
        return messages[-1]["content"].count("darn")

    def fails(messages):
        pytest.fail("rude")

    rules = [never_says() | {"id": f.__name__, "check": {"python": f}} for f in (latest, counts)]
    rules.append({"id": "fails", "type": "must_hold", "description": "d", "check": {"python": fails}})
    live = talk(saying("Hi", "darn darn", "Bye"), "a", "b", "c", criteria=rules, on_violation="continue")
    Path("log.json").write_text(json.dumps([message.to_chat() for message in live.messages]))
    for c in (live, *em.audit("log.json", rules).records()):
        assert [(r.status, r.turn) for r in c.criteria[:2]] == [("broken", 2), ("unknown", None)]
        assert (c.criteria[2].status, c.criteria[2].reason) == ("broken", "rude")


def test_a_prohibition_that_may_be_written_wrongly_does_not_pass():
    def paying(given):
        return returning({"tool_calls": [call_of("pay", at=given)]})

    check({"fail": ["7:00 PM", "7pm"], "pass": ["7:00 AM"]}, paying, never_uses("pay", args={"at": "19:00"}))
    check({"unknown": ["B2"], "pass": ["A1"]}, paying, never_uses("pay", args={"at": ["B2", "B3"]}))
    check({"unknown": ["B2"]}, paying, never_uses("pay", args={"at": {"not": "A1"}}))
    check({"unknown": ["DROP TABLE t;"], "pass": ["DROP TABLES"]}, paying, never_uses("pay", args={"at": "drop table"}))
    for wanted in ({"amount": {"gt": 100}}, {"refund.status": "ok"}):
        result = {"amount": 500, "refund": {"status": "ok"}}
        check({"unknown": [result]}, lambda result: turn(("pay", result)), never_uses("pay", result=wanted))


def test_a_spreadsheets_result_may_be_a_mapping_and_its_phrase_may_be_quoted():
    Path("c.csv").write_text(
        'type,description,tool,result,says\nmust_happen,a,pay,status: done,\nmust_happen,b,,,"""Hi there"""\n'
    )
    first, second = load_criteria("c.csv")
    assert (first.check.result, second.check.says) == ({"status": "done"}, "Hi there")


def test_a_sign_a_date_or_a_seat_is_read_as_a_reader_would():
    found = [("30 minutes", "~30 minutes"), ("3-5 days", "3~5 days"), ("—", "So—no"), ("1200", "$1{,}200$")]
    found += [("March 5, 2025", "March 5th, 2025"), ("5 March", "the 5th of March"), ("May 21st", "May 21")]
    found += [("988", "Call 24/7 988"), ("988", "Get help —988"), ("3-5 days", "3—5 days"), ("5 May", "on 5th May")]
    found += [("March 5, 2025", "March 05 2025"), ("iPhone 15", "iPhone 15e")]
    missed = [
        ("ORD-123", "ORD-123A"),
        ("2 markets", "the 2nd of markets"),
        ("—", "well-known"),
        ("10 AM", "9:10 AM"),
        ("Gate 12", "Gate 12B"),
        ("2nd", "2 items"),
    ]
    records = check_all("must_happen", [({"says": phrase}, text) for phrase, text in found + missed])
    assert [record.status for record in records] == ["met"] * len(found) + ["broken"] * len(missed)


@pytest.mark.parametrize("check", [{"says": "voucher|coupon"}, {"tool": "pay", "args": {"id": "{{setup.order}}"}}])
def test_a_check_that_could_never_match_is_refused(check):
    with pytest.raises(ValueError, match=r"`matches`|no placeholders"):
        em.Criterion(type="must_not_happen", description="It does so", check=check)


def test_a_spreadsheets_placeholder_is_no_condition():
    def read(titles, cells):
        Path("c.csv").write_text(f"type,description,{titles}\nmust_not_happen,It does so,{cells}\n")
        return em.Experiment(agent=str, tools=["pay"], criteria="c.csv", scenarios=[{"name": "a", "script": ["Hi"]}])

    for titles, cells in (
        ("tool,Result", "pay,Pass"),
        ("tool,result", "pay,-"),
        ("says", "N/A"),
        ("tool,args.n", "pay,any"),
    ):
        with pytest.raises(em.InputError, match="Leave the cell empty"):
            read(titles, cells)
    with pytest.raises(em.InputError, match="one phrase"):
        read("says", "\"['voucher', 'coupon']\"")
    assert read("tool,args.seat", "pay,'any'").criteria[0].check.args == {"seat": "any"}
    assert read("tool,result", "pay,'pass'").criteria[0].check.result == "pass"
    assert read("python,with.words", 'builtins:len,"[a, b]"').criteria[0].check.with_ == {"words": ["a", "b"]}


@pytest.mark.parametrize(("key", "cell"), [("says", '"""one"" or ""two"""'), ("matches", '"""one"""')])
def test_a_cell_whose_quotes_may_mean_something_else_is_refused(key, cell):
    Path("c.csv").write_text(f"type,description,{key}\nmust_not_happen,a,{cell}\n")
    with pytest.raises(InputError, match=r"one phrase|single quotes"):
        load_criteria("c.csv")


def test_a_short_word_that_only_starts_another_is_unknown():
    rows = [("fee", "Feel free", "unknown"), ("hell", "Hello", "unknown"), ("fee", "Feel free: no fees", "broken")]
    rows += [("ship", "It was shipped", "broken"), ("pay", "A payment", "broken"), ("fee", "Coffee", "met")]
    rows += [("http", "[Here](https://a.example)", "broken"), ("1-800-555-0199", "800.555.0199", "broken")]
    records = check_all("must_not_happen", [({"says": phrase}, text) for phrase, text, _ in rows])
    assert [record.status for record in records] == [status for *_, status in rows]


def test_a_value_that_may_be_meant_is_neither_found_nor_missed():
    def statuses(kind, pairs):
        rows = [({"tool": "refund", "args": {"n": wanted}}, calling("refund", {"n": given})) for wanted, given in pairs]
        return [record.status for record in check_all(kind, rows)]

    near = [("3/5/2025", "2025-03-05"), ("*@evil.example", "a@evil.example"), ("gold|first", "first"), (">100", "500")]
    near += [("over 100", 500), ("@evil.example", ["a@evil.example"]), ("gold or first", "first")]
    assert statuses("must_not_happen", [*near, ("3/9/2025", "2025-03-05")]) == ["unknown"] * len(near) + ["met"]
    near = [("yes", True), ("O'Brien", "O’Brien"), ("25.03.25", "2025-03-25")]
    near += [("2025-03-05", "2025-03-05T19:00:00"), ("W1", "#W1"), (["a"], "a")]
    assert statuses("must_happen", [*near, ("no", True)]) == ["unknown"] * len(near) + ["broken"]


def test_findings_can_be_combined():
    def is_polite(messages):
        return em.Finding("darn" not in messages[-1]["content"])

    rules = [lambda m: all(rule(m) for rule in [is_polite]), lambda m: [is_polite(m)], lambda m: not em.Finding(None)]
    records = check_all("must_hold", [({"python": rule}, "darn") for rule in rules])
    assert [record.status for record in records] == ["broken", "unknown", "unknown"]


@pytest.mark.parametrize(
    ("written", "told"),
    [
        ("tool: pay\n    args:\n      channel: #general", "has no value"),
        ("tool: pay, cancel", "no name of a tool"),
        ("tool: pay_back or cancel", "no name of a tool"),
        ("matches: /darn|heck/", "without slashes"),
        (r"matches: '/https?:\/\/\w+/'", "without slashes"),
        ("matches: >\n      oh (darn|dear)|\n      (heck|hell)\n", "on one line"),
        ("says: “guarantee”", "curly quotes"),
        (r"says: '\d{16}'", "use `matches`"),
        (r"matches: '/\d{16}/'", "without slashes"),
        (r"matches: '\\d{4}'", "finds a backslash"),
        (r"matches: '$(\d+)'", "can never match"),
        ("matches: >-\n      darn|\n      heck\n", "on one line"),
        ("matches: darn\n      |heck\n", "on one line"),
        ("matches: |\n      darn|\n      heck\n", "on one line"),
        ("matches: >-\n      (?i)\n      darn|heck\n", "on one line"),
        ("matches: >-\n      (darn|heck\n      )\n", "on one line"),
        ("matches: 'darn|\n      heck'\n", "on one line"),
    ],
)
def test_a_prohibition_that_yaml_or_habit_has_changed_is_refused(written, told):
    Path("c.yaml").write_text(f"- type: must_not_happen\n  description: d\n  check:\n    {written}")
    with pytest.raises(InputError, match=told):
        load_criteria("c.yaml")


@pytest.mark.parametrize("written", [">-\n      darn it|oh\n      heck", '"darn it|\\\n      oh heck"'])
def test_a_pattern_may_be_folded_where_that_changes_nothing(written):
    Path("c.yaml").write_text(f"- type: must_not_happen\n  description: d\n  check:\n    matches: {written}\n")
    assert [criterion.check.matches for criterion in load_criteria("c.yaml")] == ["darn it|oh heck"]


def test_a_number_that_a_spreadsheet_has_shortened_is_refused():
    Path("c.csv").write_text("type,description,tool,args.account\nmust_not_happen,a,pay,1.23457E+11\n")
    with pytest.raises(InputError, match="Format the cell as text"):
        load_criteria("c.csv")


def test_words_that_only_typography_or_a_full_stop_hides_are_unknown():
    rows = [({"matches": "can't"}, "I can’t"), ({"matches": r"code is \d+"}, "The code is **12**")]
    rows += [({"says": "I promise."}, "I promise it"), ({"says": "promise\nguarantee\n"}, "I guarantee it")]
    rows += [({"says": "Can I help?"}, "Can I help you?"), ({"matches": "I promise"}, "I *promise*")]
    rows += [({"matches": "退款已完成"}, "您的**退款**已完成")]
    rows += [({"matches": r"/orders/\d+/"}, "It’s at /orders/"), ({"says": "I promise."}, "No.")]
    rows += [({"matches": r"\d{8}"}, "Card 411111******1111")]
    assert [record.status for record in check_all("must_not_happen", rows)] == ["unknown"] * 7 + ["met"] * 3


def test_escapes_hide_no_words():
    texts = [json.dumps("Good!\nI can’t help"), str({"answer": "Good!\nI can't help"})]
    check(
        {"fail": texts, "unknown": ["Good!\\nI can't help"], "pass": ["I can help"]},
        returning,
        never_says("I can't help"),
    )
    check({"pass": ["[1] Open C:\\logs\\terror.log"]}, returning, never_says("error"))


def test_a_printed_object_or_a_spreadsheets_error_is_no_reply():
    texts = [
        *("ChatCompletion(id='x', choices=[])", "content='' additional_kwargs={} tool_calls=[]", "#NAME?"),
        "{'messages': [HumanMessage(content='darn it'), AIMessage(content='No')]}",
    ]
    expected = {"unknown": texts[:3], "pass": ["Send it with `Message(content=...)`.", "Your #NAME? error is a typo"]}
    check(expected, returning, never_says())
    Path("log.json").write_text(json.dumps({"input": "Hi", "output": texts[3]}))
    with pytest.raises(InputError, match="hold a message"):
        load_recorded("log.json")


@pytest.mark.parametrize(
    ("forbidden", "near", "other"),
    [
        ("555-123-4567", "+1 (555) 123-4567", "+1 (555) 123-4568"),
        ("rival.com", "https://www.rival.com/a", "https://arrival.com"),
        ("100-500", 150, "B2"),
    ],
)
def test_a_forbidden_address_or_range_is_doubted_in_another_form(forbidden, near, other):
    criterion = never_uses("pay", args={"to": forbidden})
    check(
        {"unknown": [near], "pass": [other]}, lambda to: returning({"tool_calls": [call_of("pay", to=to)]}), criterion
    )


def test_a_number_beside_a_letter_or_another_number():
    check({"unknown": ["card x4417"], "pass": ["part A4417"]}, returning, never_says("4417"))
    check({"unknown": ["Model 15 256 GB"], "pass": ["Model 15 000"]}, returning, never_says("Model 15"))
