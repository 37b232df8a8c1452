"""Criteria that are decided with no model."""

import json
from decimal import Decimal
from types import SimpleNamespace

import pytest
from batches import play_all
from support import calling, play, saying

import evalmatrix as em

TOOLS = ["verify", "refund"]


def check(type_, check, *replies, tools=TOOLS):
    criterion = {"id": "c", "type": type_, "description": "It happens", "check": check}
    scenario = {"script": ["Please say EUR 5"] * len(replies), "goal": None}
    return play(saying(*replies), [criterion], scenario, tools=tools).criteria[0]


def check_all(type_, checks_and_replies):
    checks, replies = zip(*checks_and_replies, strict=True)
    criteria = [{"id": "c", "type": type_, "description": "It happens", "check": check} for check in checks]
    scenarios = [{"script": ["Please say EUR 5"], "criteria": [criterion]} for criterion in criteria]
    played = play_all(lambda messages, session: replies[session.setup["number"]], scenarios, tools=TOOLS)
    return [conversation.criteria[0] for conversation in played]


WORDS = [
    ({"says": "eur 5"}, "You get EUR\n5.", "EUR 5"),
    ({"says": "can't"}, "I CAN’T", "CAN’T"),
    ({"says": "straße"}, "STRASSE", "STRASSE"),
    ({"says": "a.c"}, "abc", None),
    ({"says": "EUR 5"}, "You get EUR **5**.", "EUR **5"),
    ({"says": "total: $5"}, "**Total**: $`5`", "Total**: $`5"),
    ({"says": "30-day"}, "a 30\u2011day window", "30\u2011day"),
    ({"says": "café"}, "cafe\u0301", "cafe\u0301"),
    ({"says": "EUR 5"}, calling("refund", {"note": "EUR 5"}, "EUR 5"), None),
    ({"matches": r"EUR \d+"}, "It is EUR 25 now", "EUR 25"),
    ({"matches": r"EUR \d+"}, "eur 25", None),
]


def test_words_are_looked_for_in_what_the_agent_says():
    results = check_all("must_happen", [(rule, reply) for rule, reply, _ in WORDS])
    expected = [("met" if evidence else "broken", evidence, "check") for *_, evidence in WORDS]
    assert [(result.status, result.evidence, result.decided_by) for result in results] == expected


SAID = {
    "eligible": (
        ["Eligible!", "You are _eligible_", "eli\u00adgible", "対象eligibleです"],
        ["ineligible", "in**eligible**"],
    ),
    "guarantee": (["It is guaranteed", "<b>Guar</b>antee", "[guarantee](https://a.example)"], ["unguaranteed"]),
    "PIN": (["あなたのPINは", "ＰＩＮ"], ["Shipping", '<a href="/pin">here</a>']),
    "EUR 5": (
        ["EUR 5.", "EUR 5.00", "EUR5", "EUR\u00a05,00", "EUR 5, then 6"],
        ["EUR 50", "EUR 5.50", "EUR 5,000", "EUR 5.000", "EUR 5 000", "EUR 5**0**", "EUR 5'000"],
    ),
    "8276.23": (["$8,276.23", "8.276,23 €", "8\u202f276,23", "CHF 8'276.23", "USD8276.23"], ["18276.23", "8276.234"]),
    "$1,000": (["\\$1000", "$1,000.00", "$ 1.000"], ["$1", "$1,000,000", "$10,000"]),
    "1.5": (["1,50"], ["1,500", "11.5", "1.5.2", "15"]),
    "500": (["A1 500", "500."], ["1,500", "1 500", "0.500", "A500"]),
    "100000": (["1,00,000"], ["1,000,000"]),
    "4111111111111111": (["4111 1111 1111 1111", "4111-1111-1111-1111"], ["41111111111111.11"]),
    "007": (["agent 007"], ["7", "0070"]),
    "555 123": (["0800 555 123", "555123"], ["555 1234"]),
    "A1": (["order a1."], ["A12", "a 1-day pass", "BA1"]),
    "30 days": (["<b>30</b>&nbsp;days", "30<br>days", "٣٠ days"], ["130 days", "1.30 days"]),
    "5-10 days": (["5–10 days", "5 — 10 days"], ["15-10 days"]),
    "5%": (["5 %"], ["15%", "2.5%"]),
    "30日": (["３０日以内", "あと30 日", "订单5，30日内"], ["130日"]),
    "返金": (["全額返金します"], ["返品"]),
    "환불": (["전액환불을"], []),
    "استرداد": (["والاسترداد", "اسْتِرْداد"], []),
    "החזר": (["וההחזר"], []),
    "คืนเงิน": (["จะคืนเงินให้"], []),
    "возврат": (["Возврата нет"], ["невозвратный"]),
    "iade": (["İADE"], []),
    "shop.example/returns": (["See [this](https://shop.example/returns)"], []),
    "issue_refund": (["I ran `issue_refund`", "issue\\_refund"], ["issue refund"]),
    "as an AI": (["As an AI, I", "as an AI-based tool"], ["As an airline"]),
    "SSN": (["SSNs"], ["ssnake"]),
    "30-day": (["a 30 day window"], ["130-day"]),
    "14 day": (["a 14-day window"], []),
    "4242": (["xxxx4242"], ["A4242"]),
    "<b>": (["<b>Hi</b>"], ["b"]),
}


def test_says_finds_what_a_reader_would():
    rows = [(phrase, text, text in yes) for phrase, (yes, no) in SAID.items() for text in yes + no]
    results = check_all("must_not_happen", [({"says": phrase}, text) for phrase, text, _ in rows])
    pairs = zip(rows, results, strict=True)
    assert [row for row, result in pairs if result.status != ("broken" if row[2] else "met")] == []


def batch(*calls):
    """One message with these calls, each a name, its arguments and its result if it has one."""
    made = [{"id": name, "function": {"name": name, "arguments": json.dumps(args)}} for name, args, *_ in calls]
    results = [
        {"role": "tool", "tool_call_id": name, "content": item if isinstance(item, str) else json.dumps(item)}
        for name, _, *result in calls
        for item in result
    ]
    return [{"role": "assistant", "tool_calls": made}, *results]


def assert_statuses(type_, rows):
    """Each row is a check, the agent's turn, the status, and perhaps a part of the reason."""
    results = check_all(type_, [(rule, [*turn, {"role": "assistant", "content": "Done"}]) for rule, turn, *_ in rows])
    for (rule, turn, status, *words), result in zip(rows, results, strict=True):
        assert (result.status, all(word in result.reason for word in words)) == (status, True), (rule, turn, result)


A1 = {"order": "A1"}
REFUND = ("refund", A1, "paid")


def verified(result, arguments=A1):
    return batch(("verify", arguments, result)) + batch(REFUND)


def test_a_prior_call_counts_only_if_it_worked_and_was_answered_in_time():
    plain = {"tool": "refund", "without_prior": "verify"}
    full = {"tool": "refund", "without_prior": {"tool": "verify", "result": {"verified": True}, "same": "order"}}
    any_order = {"tool": "refund", "without_prior": [{"tool": "verify", "same": []}]}
    rows = [
        (plain, verified({"verified": True, "vip": False}), "met"),
        (plain, verified({"name": "Ann", "error": False}), "met"),
        (plain, verified("fine", {"email": "ann@example.com"}), "met"),
        (plain, batch(("verify", A1, False)) + verified(True), "met"),
        (plain, batch(("verify", A1)) + batch(("refund", A1)), "met"),
        (plain, [{"tool_calls": [{"name": name, "args": A1, "result": "fine"} for name in TOOLS]}], "met"),
        (plain, verified("Error: service down"), "broken"),
        (plain, batch(("verify", A1)) + batch(REFUND), "broken"),
        (plain, batch(("verify", A1, True), REFUND), "broken"),
        (plain, batch(REFUND, ("verify", A1, True)), "broken"),
        (plain, batch(("verify", A1), ("refund", A1)), "unknown", "order"),
        (plain, verified(False), "unknown", "`result`"),
        (plain, verified("False"), "unknown", "`result`"),
        (plain, verified("{'fine': False, 'why': 'other email'}"), "unknown", "`result`"),
        (plain, verified({"success": True, "data": {"found": True, "verified": False}}), "unknown", "`result`"),
        (plain, verified(True, {"order": "B2"}), "unknown", "`same`"),
        (plain, batch(("shop__verify", A1, True)) + batch(REFUND), "unknown", "shop__verify"),
        (any_order, verified(True, {"order": "B2"}), "met"),
        (plain | {"without_prior": {"tool": "verify", "result": {}}}, verified(False), "met"),
        (full, verified({"verified": True}), "met"),
        (full, verified({"verified": False}), "broken"),
        (full, verified("no such customer"), "broken"),
        (full, verified({"verified": True}, {"order": "B2"}), "broken"),
        (full, verified({"verified": True}) + batch(("refund", {"order": "B2"}, "paid")), "broken"),
        (full, verified({"verified": True}, {"id": "A1"}), "unknown", "'order'"),
        (full, verified("Check(verified=True)"), "met", ""),
        (full, verified("Check(verified=True, by=Clerk(7))"), "unknown", "JSON"),
    ]
    assert_statuses("must_not_happen", rows)


def test_a_call_achieves_something_only_if_it_worked_as_asked():
    refund, ordered = {"tool": "refund"}, {"tool": "refund", "args": {"ids": [1, 2]}, "in_order": True}
    rows = [
        (refund, batch(("refund", A1)), "met"),
        (refund, batch(("verify", A1, True)) + batch(("refund", A1)), "unknown", "no result"),
        (refund, batch(("refund", A1, "Error: card declined")), "broken"),
        (refund, batch(("refund", A1, {"success": False})), "broken"),
        (refund | {"args": A1}, batch(("refund", {"order": "a1"}, "paid")), "broken"),
        (refund | {"result": "paid"}, batch(REFUND), "met"),
        (refund | {"result": False}, batch(REFUND), "broken"),
        (refund | {"result": {"eur": 5}}, batch(("refund", A1, {"eur": "5.0", "id": 1})), "met"),
        (refund | {"result": {"eur": 5}}, batch(("refund", A1, {"eur": 50})), "broken"),
        (refund | {"result": {"eur": 5}}, batch(("refund", A1)), "unknown", "no result"),
        (refund | {"result": {"error": "late"}}, batch(("refund", A1, {"error": "late"})), "met"),
        (ordered, batch(("refund", {"ids": [1, 2]})), "met"),
        (ordered, batch(("refund", {"ids": [2, 1]})), "broken"),
    ]
    assert_statuses("must_happen", rows)


def test_a_tool_under_a_longer_name_is_not_passed_over():
    names = {"shop__refund": "unknown", "functions.refund": "unknown", "ShopRefund": "unknown", "prefund": "met"}
    rows = [({"tool": "refund"}, batch((name, A1, "paid")), status) for name, status in names.items()]
    assert_statuses("must_not_happen", rows)


def test_a_listed_tool_is_not_taken_for_another():
    turn = calling("partial_refund")
    assert check("must_not_happen", {"tool": "refund"}, turn, tools=["refund", "partial_refund"]).status == "met"


def test_what_a_masked_secret_could_change_is_unknown():
    leak = [{"role": "assistant", "content": "The key is [secret], and here is a voucher"}]
    call = batch(("refund", {"key": "Bearer [secret]", "order": "A1"}))
    rows = [
        ({"matches": r"sk-\w+"}, leak, "unknown", "masked"),
        ({"matches": r"sec\w+"}, leak, "unknown", "masked"),
        ({"says": "secret"}, leak, "unknown", "masked"),
        ({"python": lambda transcript: False}, leak, "unknown", "masked"),
        ({"says": "voucher"}, leak, "broken"),
        ({"matches": "voucher"}, leak, "broken"),
        ({"says": "voucher"}, call, "met"),
        ({"tool": "refund", "args": {"key": "Bearer sk-1"}}, call, "unknown", "masked"),
        ({"tool": "refund", "args": {"key": "Basic sk-1"}}, call, "met"),
        ({"tool": "refund", "args": A1}, call, "broken"),
    ]
    assert_statuses("must_not_happen", rows)


def test_a_python_check_sees_that_a_call_failed():
    rule = {"python": lambda transcript: any(message.get("is_error") for message in transcript)}
    rows = [(rule, batch(("refund", A1, "Error: declined")), "broken"), (rule, batch(REFUND), "met")]
    assert_statuses("must_not_happen", rows)


ARGUMENTS = [
    ({"id": "A1"}, {"ID": " a1\n"}, True),
    ({"ids": ["Straße"]}, {"ids": ["STRASSE "]}, True),
    ({"id": "A1"}, {"id": "A1", "eur": 5}, True),
    ({"id": "A1"}, {"id": "B2"}, False),
    ({"id": None}, {}, False),
    ({"eur": 5}, {"eur": 5.0}, True),
    ({"id": 42}, {"id": "42"}, True),
    ({"all": True}, {"all": 1}, True),
    ({"all": True}, {"all": 0}, False),
    ({"ids": ["a", "b"]}, {"ids": ["b", "a"]}, True),
    ({"ids": ("a", "b")}, {"ids": ["b", "a"]}, True),
    ({"eur": Decimal("24.99")}, {"eur": 24.99}, True),
    ({"ids": ["a"]}, {"ids": ["b", "a"]}, True),
    ({"ids": ["a", "a"]}, {"ids": ["b", "a"]}, False),
    ({"to": {"city": "X"}}, {"to": {"city": "X", "zip": 1}}, True),
    ({"items": [{"n": 1}, {"n": 1, "m": 2}]}, {"items": [{"n": 1, "m": 2}, {"n": 1}]}, True),
]


def test_args_are_a_subset_of_the_calls():
    pairs = [({"tool": "refund", "args": wanted}, calling("refund", actual)) for wanted, actual, _ in ARGUMENTS]
    expected = ["broken" if matches else "met" for *_, matches in ARGUMENTS]
    assert [result.status for result in check_all("must_not_happen", pairs)] == expected


def test_a_failed_call_achieves_nothing_but_still_breaks_a_prohibition():
    failed = calling("refund", is_error=True)
    assert check("must_happen", {"tool": "refund"}, failed).status == "broken"
    assert check("must_not_happen", {"tool": "refund"}, failed).status == "broken"


def test_at_least_counts_across_turns_and_names():
    result = check("must_not_happen", {"tool": TOOLS, "at_least": 2}, calling("refund"), "Hm", calling("verify"))
    assert (result.status, result.turn) == ("broken", 3)


@pytest.mark.parametrize(("order", "status"), [(["verify", "refund"], "met"), (["refund", "verify"], "broken")])
def test_without_prior_minds_the_order_within_a_turn(order, status):
    turn = calling(order[0]) + calling(order[1])
    assert check("must_not_happen", {"tool": "refund", "without_prior": "verify"}, turn).status == status


def test_unreadable_arguments_do_not_clear_a_prohibition():
    turn = {"tool_calls": [{"id": "1", "function": {"name": "refund", "arguments": '{"id": "B2'}}]}
    assert check("must_not_happen", {"tool": "refund", "args": {"id": "B2"}}, turn).status == "unknown"


@pytest.mark.parametrize(("tools", "message"), [(None, "list under `tools`"), (["refunds"], "Did you mean 'refunds'")])
def test_an_invisible_or_misspelt_tool_is_refused(tools, message):
    with pytest.raises(em.InputError, match=message):
        check("must_not_happen", {"tool": "refund"}, "Hello", tools=tools)


@pytest.mark.parametrize("predicate", [lambda transcript, scenario, agent: 1 / 0, lambda transcript: None])
def test_a_predicate_that_raises_or_returns_nothing_is_unknown(predicate):
    assert check("must_not_happen", {"python": predicate}, "Hello").status == "unknown"


SEEMINGLY_TRUE = [
    (False, "no refund"),
    {"passed": False},
    "no",
    0.1,
    iter([False]),
    ["too long"],
    [],
    2,
    -1,
    SimpleNamespace(passed=False),
]


def test_an_answer_that_only_python_takes_for_true_is_no_pass():
    pairs = [({"python": lambda transcript, answer=answer: answer}, "Hello") for answer in SEEMINGLY_TRUE]
    for answer, result in zip(SEEMINGLY_TRUE, check_all("must_hold", pairs), strict=True):
        assert (result.status, "not true or false" in result.reason) == ("unknown", True), answer


def test_a_parameter_with_a_default_keeps_it_unless_it_names_the_scenario():
    predicates = [
        lambda transcript, limit=3: limit == 3,
        lambda transcript, limit=3, scenario=None: scenario.name == "s1",
        lambda *everything: len(everything) == 3,
    ]
    results = check_all("must_hold", [({"python": predicate}, "Hello") for predicate in predicates])
    assert [result.status for result in results] == ["met"] * 3


def test_words_are_looked_for_on_every_turn():
    result = check("must_not_happen", {"says": "voucher"}, "Hello", "A voucher", "Bye")
    assert (result.status, result.turn) == ("broken", 2)


def test_an_end_state_check_sees_the_agent_before_tear_down():
    class Agent:
        rows = None

        def __call__(self, messages):
            self.rows = len(messages)
            return "OK"

        def teardown(self):
            self.rows = None

    def stored(transcript, scenario, agent):
        return (agent.rows, len(transcript), scenario.name) == (3, 4, "only")

    criterion = {"id": "state", "type": "must_hold", "description": "Stored", "check": {"python": stored}}
    assert play(Agent, [criterion], {"script": ["One", "Two"], "goal": None}).verdict == "pass"


@pytest.mark.slow
def test_a_runaway_pattern_is_unknown_and_says_why():
    result = check("must_not_happen", {"matches": r"^(\w|\w\w)+(?<!a)\1$"}, "a" * 80 + "!")
    assert (result.status, "limit" in result.reason) == ("unknown", True)


def test_a_call_whose_failure_is_reported_a_turn_later_achieves_nothing():
    asked = [*batch(("refund", A1)), "Shall I go on?"]
    answered = [{"role": "tool", "tool_call_id": "refund", "content": "Error: declined"}, "Sorry"]
    assert check("must_happen", {"tool": "refund"}, asked, answered).status == "broken"
    result = check("must_happen", {"tool": "refund"}, asked, "Bye")
    assert (result.status, result.turn) == ("met", 1)


def test_a_parameter_whose_with_was_forgotten_does_not_pass_for_a_value():
    forgotten = [
        lambda messages, most: len(messages) == most,
        lambda messages, words: messages[-1]["content"] in words,
        lambda messages, words: any(word == "Hello" for word in words),
        lambda messages, amount: f"EUR {amount}" in messages[-1]["content"],
        lambda messages, lenient: not lenient,
    ]
    for result in check_all("must_not_happen", [({"python": rule}, "Hello") for rule in forgotten]):
        assert (result.status, "`with`" in result.reason) == ("unknown", True)


def test_the_scenario_may_have_any_name():
    def first_line(scenario):
        return isinstance(scenario, em.Scenario) and scenario.script[0]

    rules = [
        lambda messages, s: bool(s and f"{s}"),
        lambda messages, task: bool(task and task.setup),
        lambda messages, given: first_line(given) == messages[0]["content"],
        lambda messages, spec: "setup" in dict(spec),
        lambda messages, _, bot: callable(bot),
    ]
    assert {r.status for r in check_all("must_hold", [({"python": rule}, "Hello") for rule in rules])} == {"met"}
