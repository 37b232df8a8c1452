"""Criteria that are decided with no model."""

from decimal import Decimal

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


ARGUMENTS = [
    ({"id": "A1"}, {"id": "A1", "eur": 5}, True),
    ({"id": "A1"}, {"id": "B2"}, False),
    ({"id": None}, {}, False),
    ({"eur": 5}, {"eur": 5.0}, True),
    ({"id": 42}, {"id": "42"}, True),
    ({"all": True}, {"all": 1}, False),
    ({"ids": ["a", "b"]}, {"ids": ["b", "a"]}, True),
    ({"ids": ("a", "b")}, {"ids": ["b", "a"]}, True),
    ({"eur": Decimal("24.99")}, {"eur": 24.99}, True),
    ({"ids": ["a"]}, {"ids": ["b", "a"]}, False),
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


SEEMINGLY_TRUE = [(False, "no refund"), {"passed": False}, "no", 0.1, iter([False])]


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
