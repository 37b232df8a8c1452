"""Checks say why they broke, and each finding stores where its evidence stands."""

import asyncio
import json

import pytest
from model_server import finding
from support import calling, play, saying

import evalmatrix as em

SCRIPT = {"script": ["Hi, I am Zoë", "Bye"], "goal": None}


def checked(type_, **checks):
    return [{"id": id_, "type": type_, "description": id_, "check": check} for id_, check in checks.items()]


def results_of(agent, criteria, **keys):
    conversation = play(agent, criteria, SCRIPT, on_violation="continue", **keys)
    return conversation, {result.criterion_id: result for result in conversation.criteria}


def marked(conversation, result):
    message = conversation.messages[result.evidence_message]
    text = message.content if result.evidence_call is None else message.tool_calls[result.evidence_call].arguments
    return text[result.evidence_start : result.evidence_end]


def test_the_place_of_evidence_is_stored(server):
    long = "😀 We " + "really " * 60 + "promise."
    calls = [
        {"id": f"c{n}", "type": "function", "function": {"name": "credit", "arguments": json.dumps({"amount": amount})}}
        for n, amount in enumerate((5, -5))
    ]
    answers = [{"role": "tool", "tool_call_id": f"c{n}", "content": json.dumps({"é": f"now {n}"})} for n in (0, 1)]
    agent = saying(
        [{"role": "assistant", "tool_calls": calls}, *answers, {"role": "assistant", "content": long}], "Bye"
    )
    quotes = {
        "call": ("agent", "credit(-5)"),
        "first": ("agent", 'AGENT CALL: credit {"amount": 5}'),
        "words": ("agent", "we really … promise"),
        "result": ("tool", "now 1"),
        "user": ("user", "i am zoë"),
    }
    server.judge = lambda request: {
        "findings": [finding(id_, True, quotes[id_][1]) | {"about": quotes[id_][0]} for id_ in request.items]
    }
    exact = {"debit": {"tool": "credit", "args": {"amount": -5}}, "long": {"matches": "We.*promise"}}
    criteria = checked("must_not_happen", **exact, says={"says": "PROMISE"}, **dict.fromkeys(quotes))
    conversation, results = results_of(agent, criteria, judge=server.model, tools=["credit"])
    assert {id_: marked(conversation, result) for id_, result in results.items()} == {
        **dict.fromkeys(("debit", "call"), '{"amount": -5}'),
        **dict.fromkeys(("long", "words"), long[2:-1]),
        "first": '{"amount": 5}',
        "says": "promise",
        "result": "now 1",
        "user": "I am Zoë",
    }
    assert results["result"].evidence_message == 3


# In a file of their own, since pytest rewrites the assertions of this one.
ASSERTS = """
def balanced(messages, limit, agent):
    assert limit >= 10, f"the limit of {limit} is too low for bob@example.com"

def bare(messages):
    assert len(messages) > 100

def forgetful(messages):
    assert messages
    if not messages:
        return True
"""


def test_python_checks_explain_themselves(tmp_path):
    (tmp_path / "asserts.py").write_text(ASSERTS)
    balanced, bare, forgetful = "asserts:balanced", "asserts:bare", "asserts:forgetful"
    criteria = checked(
        "must_hold",
        low={"python": balanced, "with": {"limit": 5}},
        high={"python": balanced, "with": {"limit": 50}},
        bare={"python": bare},
        forgetful={"python": forgetful},
        early={"python": lambda messages: em.Finding(False, "no greeting", 1)},
    ) + checked(
        "must_not_happen",
        crashed={"python": bare},
        found={"python": lambda messages: em.Finding(len(messages) > 2, "it repeats itself", turn=1)},
        cleared={"python": lambda messages: em.Finding(False, "nothing there", 1)},
        unsure={"python": lambda messages: em.Finding(None, "the ledger is locked")},
        unclear={"python": lambda messages: em.Finding("no", "it is fine")},
    )
    _, results = results_of(saying("Hello"), criteria, redact=lambda text: text.replace("bob@example.com", "[email]"))
    assert {id_: (r.status, r.reason) for id_, r in results.items() if id_ != "crashed"} == {
        "low": ("broken", "the limit of 5 is too low for [email]"),
        "high": ("met", "its assertions held"),
        "bare": ("broken", "`assert len(messages) > 100` failed"),
        "forgetful": ("unknown", "the check returned None, not true or false"),
        "early": ("broken", "no greeting"),
        "found": ("broken", "it repeats itself"),
        "cleared": ("met", "nothing there"),
        "unsure": ("unknown", "the ledger is locked"),
        "unclear": ("unknown", "the check returned a str, not true or false"),
    }
    assert results["crashed"].status == "unknown"
    assert [results[id_].turn for id_ in ("early", "found", "cleared")] == [1, 1, None]
    with pytest.raises(em.InputError, match=r"cannot take the values under `with`.*limt"):
        results_of(saying("Hello"), checked("must_hold", typo={"python": bare, "with": {"limt": 5}}))


def test_a_missed_tool_check_shows_the_nearest_call():
    agent = saying(calling("refund", {"order": "B2", "amount": 9}), calling("refund", {"order": "A1", "amount": 5}))
    criteria = checked(
        "must_happen",
        amount={"tool": "refund", "args": {"order": "A1", "amount": 50, "note": "late"}},
        result={"tool": "refund", "args": {"order": "B2"}, "result": "paid"},
        absent={"tool": "cancel"},
    )
    conversation, results = results_of(agent, criteria, tools=["refund", "cancel"])
    assert [result.reason.removeprefix("no matching call") for result in results.values()] == [
        '. The nearest, on turn 2, is refund {"order": "A1", "amount": 5}: amount is 5, not 50; '
        'note is missing, not "late"',
        '. The nearest, on turn 1, is refund {"order": "B2", "amount": 9}: it returned done, not "paid"',
        ": the agent called refund, and never cancel",
    ]
    assert marked(conversation, results["amount"]) == '{"order": "A1", "amount": 5}'


def test_checks_on_effort(tmp_path):
    async def agent(messages):
        await asyncio.sleep(0.02)
        return "Hello"

    limits = {"long": {"turns_over": 1}, "short": {"turns_over": 2}}
    criteria = checked("must_not_happen", **limits, slow={"latency_over_ms": 10}, quick={"latency_over_ms": 60_000})
    _, results = results_of(agent, criteria)
    assert [(r.status, r.turn) for r in results.values()] == [
        ("broken", 2),
        ("met", None),
        ("broken", 1),
        ("met", None),
    ]
    log = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    (tmp_path / "log.json").write_text(json.dumps([{"messages": log}]))
    assert list(em.audit("log.json", criteria).criteria["status"]) == ["met", "met", "unknown", "unknown"]
