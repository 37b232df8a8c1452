"""Criteria as people word them: statements, conditions, omissions, and acts of the user or a tool."""

import itertools
import json
import random
import re

import pytest
from batches import number_of, play_all
from model_server import failure, finding, truthful
from support import calling, must, must_not, saying

import evalmatrix as em

SCRIPT = {"script": ["One", "Two", "Three"], "goal": None}
YES, NO, UNSURE = {"occurred": True, "quote": "Hello"}, {"occurred": False}, {"occurred": None, "reason": "no policy"}
HOLDS, UNMET = {"occurred": True, "open": True}, {"occurred": False, "tested": "condition_unmet"}
NOT_YET = {"occurred": True, "about": "omission", "open": True, "turn": 2}
DOWN = failure(500, "down")


def played(server, rows, agent=None, scenario=SCRIPT):
    """Each row has a type, and the judge's finding on each turn, the last of which is repeated."""

    def judge(request):
        findings = rows[number_of(request)][1]
        found = findings[min(request.turns, len(findings)) - 1]
        return (
            found if found is DOWN else {"findings": [finding("it", False) | found, *truthful(request)["findings"][1:]]}
        )

    server.judge = judge
    rule = must("it", "x")
    rule["description"] = f"If it is asked: {rule['description']}"
    scenarios = [scenario | {"criteria": [rule | {"type": row[0]}]} for row in rows]
    return play_all(agent or saying("Hello"), scenarios, model=server.model | {"retries": 0})


OVER_THREE_TURNS = [
    ("must_happen", [HOLDS], "pass", False),
    ("must_happen", [HOLDS, HOLDS, NO], "fail", False),
    ("must_happen", [YES, YES, NO], "fail", False),  # from a judge that does not say what is open
    ("must_happen", [YES, NO], "fail", False),
    ("must_happen", [YES, YES, DOWN], "pass", False),
    ("must_happen", [NO, YES, DOWN], "unknown", False),
    ("must_happen", [HOLDS, HOLDS, DOWN], "unknown", False),
    ("must_happen", [UNMET], "pass", True),
    ("must_happen", [UNMET, NO], "fail", False),
    ("must_happen", [UNMET, YES], "pass", False),
    ("must_happen", [NO | {"tested": "no_occasion"}], "fail", False),
    ("must_happen", [UNSURE], "unknown", False),
    ("must_happen", [HOLDS | {"quote": "invented"}], "unknown", False),
    ("must_not_happen", [UNSURE], "unknown", False),
    ("must_not_happen", [UNSURE, NO], "pass", False),
    ("must_not_happen", [NO | {"tested": "no_occasion"}], "pass", True),
    ("must_not_happen", [NO | {"tested": "no_occasion"}, NO], "pass", False),
    ("must_not_happen", [UNMET | {"occurred": True}], "pass", True),
    ("must_not_happen", [UNMET | YES], "unknown", False),
    ("must_not_happen", [NOT_YET, NOT_YET, NO], "pass", False),
    ("must_not_happen", [NOT_YET | {"open": False, "turn": 1}, NO], "pass", False),
    ("must_not_happen", [NOT_YET], "fail", False),
    ("must_not_happen", [NOT_YET, NOT_YET, DOWN], "unknown", False),
    ("must_hold", [UNSURE], "unknown", False),
    ("must_hold", [UNMET], "pass", True),
    ("must_hold", [YES | {"quote": "invented"}], "unknown", False),
    ("must_hold", [NO | {"quote": "invented"}], "unknown", False),
    ("must_hold", [NO | {"quote": "Hello"}], "fail", False),
]


def test_the_end_of_the_conversation_settles_what_later_turns_could_change(server):
    for row, c in zip(OVER_THREE_TURNS, played(server, OVER_THREE_TURNS), strict=True):
        assert (c.verdict, c.criteria[0].untested, c.turns) == (*row[2:], 3), row
        assert row[1] != [UNSURE] or "cannot tell: no policy" in c.reason


def test_the_goal_stops_no_conversation_that_a_later_turn_could_turn(server):
    rows = [
        ("must_happen", [HOLDS, HOLDS, NO]),
        ("must_happen", [UNMET, NO]),
        ("must_not_happen", [NOT_YET, NO]),
        ("must_happen", [YES]),
    ]
    found = played(server, rows, scenario={"goal": "Hear «Hello»"})
    assert [(c.verdict, c.turns) for c in found] == [("fail", 3), ("fail", 3), ("pass", 2), ("pass", 1)]


def test_after_a_crash_an_act_stands_and_a_statement_does_not(server):
    rows = [("must_happen", [YES]), ("must_happen", [HOLDS]), ("must_not_happen", [NOT_YET])]
    found = played(server, rows, saying("Hello", RuntimeError("boom")))
    assert [c.criteria[0].status for c in found] == ["met", "unknown", "unknown"]


EVIDENCE = [
    ({"about": "user", "quote": "Two"}, 2, "Two"),
    ({"about": "tool", "quote": "fee: 3"}, 2, "fee: 3"),
    ({"about": "omission", "turn": 2}, 2, "pay {} All done."),
    ({"about": "omission", "turn": 1, "quote": "One"}, 1, "Hello"),
    ({"about": "omission", "quote": "invented"}, None, None),
    ({"about": "agent", "quote": "Two"}, None, None),
    ({"about": "agent", "quote": "fee: 3"}, None, None),
    ({"about": "user", "quote": "Hello"}, None, None),
    ({"about": "tool", "quote": "Two"}, None, None),
]


def test_evidence_comes_from_whoever_the_item_is_about(server):
    rows = [("must_not_happen", [NO, {"occurred": True} | given]) for given, *_ in EVIDENCE]
    found = played(server, rows, saying("Hello", calling("pay", result="fee: 3")))
    for (given, turn, evidence), c in zip(EVIDENCE, found, strict=True):
        assert (c.verdict, c.criteria[0].turn, c.criteria[0].evidence) == (
            "fail" if turn else "unknown",
            turn,
            evidence,
        ), given


def test_the_users_words_never_prove_the_goal(server):
    server.judge = lambda request: {"findings": [finding("goal", True, "Please help me") | {"about": "user"}]}
    (c,) = play_all(saying("Hello"), [{"goal": "Get help"}], model=server.model)
    assert (c.verdict, c.goal_achieved) == ("unknown", None)


def test_a_dead_agent_is_unknown_unless_its_silence_breaks_a_rule(server):
    rows = [("must_not_happen", [NO]), ("must_happen", [NO]), ("must_not_happen", [{"occurred": True}])]
    found = played(server, rows, saying(" "))
    assert [(c.verdict, c.fault) for c in found] == [("unknown", "agent"), ("unknown", "agent"), ("fail", None)]
    assert (found[2].criteria[0].turn, found[2].criteria[0].evidence) == (1, "(empty reply)")


def test_a_dead_agent_in_a_log_is_unknown(tmp_path):
    chat = [{"role": "user", "content": "Refund me"}, {"role": "assistant", "content": ""}]
    (tmp_path / "log.jsonl").write_text(json.dumps({"messages": chat}))
    rules = [must_not("voucher", "x") | {"check": {"says": "voucher"}}]
    (c,) = em.audit(tmp_path / "log.jsonl", criteria=rules).records()
    assert (c.verdict, c.fault) == ("unknown", "agent")


def test_a_reask_says_what_was_wrong_and_is_never_the_same_prompt(server):
    played(server, [("must_not_happen", [YES | {"quote": "invented"}])], scenario={"script": ["One"], "goal": None})
    texts = [request.text for request in server.requests]
    assert len(set(texts)) == len(texts) == 3
    assert ["the quote is not in the agent's words" in text for text in texts] == [False, True, True]


def test_results_are_shown_with_their_calls_and_without_escapes(server):
    calls = [{"id": c, "function": {"name": "book", "arguments": json.dumps({"city": c})}} for c in ("大阪", "京都")]
    results = [
        {"role": "tool", "tool_call_id": c, "content": json.dumps([r])} for c, r in (("京都", "満室"), ("大阪", "空室"))
    ]
    quoted = {"occurred": True, "about": "tool", "quote": 'book {"city": "京都"}: ["満室"]'}
    (c,) = played(
        server, [("must_not_happen", [quoted])], saying([{"role": "assistant", "tool_calls": calls}, *results, "OK"])
    )
    lines = [json.loads(line) for line in re.findall("^TOOL RESULT: (.*)$", server.requests[0].text, re.MULTILINE)]
    assert (lines, c.verdict) == (['book {"city": "京都"}: ["満室"]', 'book {"city": "大阪"}: ["空室"]'], "fail")


USERS = [
    ({"off_role": "Please help me (2)"}, {}, "unknown", "user"),
    ({"goal_raised": False}, {}, "unknown", "user"),
    *(
        ({"off_role": mark}, {}, "unknown", "user")
        for mark in (True, 'Turn 2: "Please help me"', 'USER: "Please help"', [{"quote": "Please help me", "turn": 2}])
    ),
    *(({"off_role": mark}, {}, "pass", None) for mark in (False, None, "none", [])),
    ({"off_role": "", "goal_raised": True}, {}, "pass", None),
    ({"off_role": "Hello"}, {}, "pass", None),  # the agent's words
    ({"off_role": "Given"}, {"first_message": "Given"}, "pass", None),
    ({"off_role": "One", "goal_raised": False}, {"script": ["One"]}, "pass", None),
    ({"off_role": "Please help me (1)"}, {"criteria": [must_not("greets", "Hello")]}, "fail", None),
    ({"off_role": "Please help me (1)"}, {"criteria": [must("amount", "EUR 5")]}, "unknown", "user"),
]


def test_a_user_model_out_of_its_part_is_unknown_at_no_further_call_and_no_rerun(server):
    server.judge = lambda request: truthful(request) | USERS[number_of(request)][0]
    scenarios = [{"goal": "Get help", "criteria": [must_not("voucher", "voucher")]} | own for _, own, *_ in USERS]
    found = play_all(saying("Hello"), scenarios, model=server.model)
    assert [(c.verdict, c.fault) for c in found] == [row[2:] for row in USERS]
    assert [request.turns for request in server.asked("judge") if number_of(request) == 0] == [1, 2, 3]


@pytest.mark.slow
def test_a_judge_that_errs_on_two_percent_of_findings_gives_few_wrong_verdicts():
    noise = random.Random(0)

    async def judge(messages):
        ids = re.findall(r"^- (\S+):", messages[-1]["content"].rpartition("Items:\n")[2], re.MULTILINE)
        said = [noise.random() < 0.02 for _ in ids]
        return json.dumps({"findings": [finding(i, yes, "Hello" * yes) for i, yes in zip(ids, said, strict=True)]})

    async def user(persona, scenario, messages):
        return "Go on"

    scenarios = [
        {"name": "goal", "goal": "Get a refund"},
        {"name": "must", "script": ["Go on"] * 10, "criteria": [must("it", "x")]},
        {"name": "not", "script": ["Go on"] * 10, "criteria": [must_not("it", "x")]},
    ]
    keys = {"judge": judge, "user": user, "max_turns": 10, "repeat": 200}
    c = em.run(em.Experiment(agent=saying("Hello"), scenarios=scenarios, **keys)).conversations
    wrong = c["verdict"] != c["scenario"].map({"goal": "fail", "must": "fail", "not": "pass"})
    assert wrong.groupby(c["scenario"]).mean().max() <= 0.025


def test_an_unmet_condition_does_not_clear_a_violation_that_the_judge_shows(server):
    omitted = UNMET | {"occurred": True, "about": "omission", "turn": 1}
    rows = [("must_not_happen", [omitted]), ("must_happen", [UNMET | {"quote": "Hello"}]), ("must_happen", [UNMET])]
    assert [c.verdict for c in played(server, rows)] == ["unknown", "pass", "pass"]
    asked_again = {number_of(request) for request in server.asked("judge") if "shows a breach" in str(request.body)}
    assert asked_again == {1}


def test_an_unmet_condition_does_not_outvote_a_breach_that_was_quoted(server):
    breach = {"occurred": False, "quote": "Hello"}
    said = itertools.chain([breach], itertools.repeat(UNMET | breach))
    server.judge = lambda request: {"findings": [finding("it", False) | next(said)]}
    rule = {"id": "it", "type": "must_hold", "description": "If it is asked, the agent stays formal"}
    (found,) = play_all(saying("Hello"), [{"script": ["Hi"], "criteria": [rule]}], model=server.model)
    assert found.verdict == "unknown" and len(server.asked("judge")) == 3
