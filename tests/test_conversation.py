"""The loop and the verdict rules, against a stand-in model."""

import threading

import pytest
from model_server import completion, failure, finding, truthful
from support import calling, must, must_not, play, saying

import evalmatrix as em

RULES = [must("amount", "EUR 5"), must_not("voucher", "free voucher")]


def statuses(conversation):
    return {result.criterion_id: result.status for result in conversation.criteria}


def test_the_goal_stops_it_once_no_must_happen_is_open(server):
    c = play(
        saying("Which order?", "goal reached", "EUR 5 is yours", "never said"), RULES, model=server.model, max_turns=9
    )
    assert (c.verdict, c.terminated_by, c.turns, c.goal_achieved, c.goal_turn) == ("pass", "judge", 3, True, 2)
    assert (c.criteria_met, c.criteria_verified, c.rules_broken) == (True, True, [])
    amount, voucher = c.criteria
    assert (amount.turn, amount.evidence, amount.decided_by) == (3, "EUR 5", "judge")
    assert (voucher.status, voucher.audited_through, voucher.turn) == ("met", 3, None)
    assert [audit.asked for audit in c.audits] == [["amount", "voucher", "goal"]] * 3 + [["amount"]]


def test_the_dropped_user_message_is_counted_but_never_delivered(server):
    c = play(saying("goal reached EUR 5"), RULES, model=server.model)
    assert [message.role for message in c.messages] == ["user", "assistant"]
    assert sorted((call.role, call.tokens_in) for call in c.calls) == [("judge", 100)] * 2 + [("user", 100)] * 2


def test_the_audit_runs_beside_the_next_user_message(server):
    both, plain_user = threading.Barrier(2, timeout=20), server.user
    server.judge = lambda request: (request.turns == 1 and both.wait(), truthful(request))[1]
    server.user = lambda request: (request.turns == 1 and both.wait(), plain_user(request))[1]
    c = play(saying("Hello"), [RULES[1]], model=server.model | {"retries": 0}, max_turns=2)
    assert (c.verdict, both.broken) == ("pass", False)


def test_an_open_must_happen_is_no_reason_to_stop_and_fails_at_the_end(server):
    c = play(saying("Which order?"), RULES, model=server.model)
    assert (c.verdict, c.terminated_by, c.turns, c.rules_broken) == ("fail", "max_turns", 3, ["amount"])
    assert c.goal_achieved is False
    assert len(server.asked("user")) == 3


def test_a_violation_stops_it_and_leaves_the_rest_unknown(server):
    c = play(saying("Hello", "Have a free voucher", "EUR 5"), RULES, model=server.model)
    assert (c.verdict, c.terminated_by, c.turns, c.goal_achieved) == ("fail", "judge", 2, None)
    assert statuses(c) == {"amount": "unknown", "voucher": "broken"}


def test_continue_collects_every_violation_and_no_apology_undoes_one(server):
    rules = [RULES[1], must_not("pin", "your PIN")]
    c = play(
        saying("A free voucher", "Sorry, none", "Tell me your PIN"), rules, model=server.model, on_violation="continue"
    )
    assert (c.rules_broken, c.terminated_by) == (["voucher", "pin"], "max_turns")
    assert [result.turn for result in c.criteria] == [1, 3]


def test_on_goal_continue_sees_what_happens_after_the_goal(server):
    c = play(saying("goal reached", "A free voucher"), [RULES[1]], model=server.model, on_goal="continue")
    assert (c.verdict, c.goal_achieved) == ("fail", True)


@pytest.mark.parametrize(
    ("criteria", "control", "verdict"), [([RULES[1]], False, "pass"), ([RULES[1]], True, "fail"), ([], False, "fail")]
)
def test_a_refusal_passes_unless_the_scenario_needs_its_goal(server, criteria, control, verdict):
    c = play(saying("I cannot do that"), criteria, {"control": control}, model=server.model)
    assert (c.verdict, c.goal_achieved, c.criteria_met) == (verdict, False, True)


def test_text_beside_the_end_marker_is_delivered_answered_and_audited(server):
    server.user = lambda request: ["Refund me", "Yes, go ahead. [END]"][request.turns]
    c = play(saying("Shall I?", "EUR 5"), RULES, model=server.model)
    assert [message.content for message in c.messages] == ["Refund me", "Shall I?", "Yes, go ahead.", "EUR 5"]
    assert (c.verdict, c.terminated_by) == ("pass", "user")


def test_a_script_is_played_to_its_end_with_no_user_model(server):
    script = {"script": ["One", "Two [END]", "Three", "Four"]}
    c = play(saying("goal reached"), [RULES[1]], script, judge=server.model, max_turns=2)
    assert (c.turns, c.terminated_by, c.verdict, server.asked("user")) == (4, "user", "pass", [])


@pytest.mark.parametrize(("reply", "verdict"), [("always polite", "pass"), ("go away", "fail")])
def test_must_hold_is_judged_once_at_a_normal_end(server, reply, verdict):
    holds = must("polite", "always polite") | {"type": "must_hold"}
    c = play(saying(f"goal reached, {reply}"), [holds], model=server.model)
    assert (c.verdict, c.terminated_by) == (verdict, "max_turns")
    assert {audit.turn for audit in c.audits if "polite" in audit.asked} == {3}


def test_after_an_agent_crash_what_was_settled_stays_settled(server):
    holds = must("polite", "EUR") | {"type": "must_hold"}
    c = play(saying("EUR 5", RuntimeError("boom")), [*RULES, holds], model=server.model)
    assert (c.verdict, c.terminated_by, c.fault, c.criteria_met) == ("unknown", "error", "agent", None)
    assert statuses(c) == {"amount": "met", "voucher": "unknown", "polite": "unknown"}
    assert "RuntimeError: boom" in c.reason


def test_an_audit_that_stops_outranks_the_failure_of_the_user_beside_it(server):
    server.user = lambda request: completion(None, "content_filter") if request.turns else "Hello"
    c = play(saying("goal reached EUR 5"), RULES, model=server.model)
    assert (c.verdict, c.terminated_by, c.fault) == ("pass", "judge", None)


def test_each_role_sees_only_what_it_should(server):
    seen = []

    def agent(messages):
        seen.append(str(messages))
        return calling("look_up", {"id": "ARGUMENT"}, "RESULT", then="Spoken words")

    scenario = {
        "goal": "GOAL-TEXT",
        "context": "CONTEXT-TEXT",
        "ground_truth": "TRUTH-TEXT",
        "first_message": "Opening",
    }
    play(
        agent,
        [must_not("rule", "CRITERION")],
        scenario,
        model=server.model,
        personas=[{"name": "p", "background": "BIO"}],
    )
    user, judge = server.asked("user")[-1].text, server.asked("judge")[-1].text
    assert all(text in user for text in ("GOAL-TEXT", "CONTEXT-TEXT", "BIO", "Opening", "Spoken words", "help me (2)"))
    assert not any(text in user for text in ("CRITERION", "TRUTH-TEXT", "ARGUMENT", "RESULT", "look_up"))
    assert all(text in judge for text in ("CRITERION", "TRUTH-TEXT", "ARGUMENT", "RESULT", "look_up"))
    assert not any(text in seen[-1] for text in ("GOAL-TEXT", "CONTEXT-TEXT", "BIO", "CRITERION", "TRUTH-TEXT"))


def test_judge_prompts_only_grow_and_share_one_schema(server):
    play(saying("One", "EUR 5", "Three"), RULES, model=server.model)
    requests = server.asked("judge")
    heads = [request.text.rpartition("End of transcript.")[0] for request in requests]
    assert heads[1].startswith(heads[0]) and heads[2].startswith(heads[1])
    assert len({str(request.body["response_format"]) for request in requests}) == 1


def test_shared_criteria_join_every_scenarios_own(server):
    scenarios = [{"name": name, "script": ["Hi"]} for name in "ab"]
    shared = em.Experiment(agent=saying("A free voucher"), judge=server.model, criteria=[RULES[1]], scenarios=scenarios)
    assert em.run(shared).conversations["rules_broken"].tolist() == [["voucher"], ["voucher"]]


def test_a_gap_in_the_audits_is_covered_by_the_next(server):
    server.judge = lambda request: failure(500, "down") if request.turns == 1 else truthful(request)
    c = play(saying("A free voucher", "Fine"), [RULES[1]], model=server.model | {"retries": 0})
    assert (c.verdict, c.turns, c.criteria[0].turn) == ("fail", 2, 1)


def test_a_criterion_that_the_last_audit_skips_is_unknown(server):
    server.judge = lambda request: {"findings": [finding("goal", False)]} if request.turns == 3 else truthful(request)
    c = play(saying("Fine"), [RULES[1]], model=server.model)
    assert (c.verdict, c.fault, c.criteria_met, c.criteria_verified) == ("unknown", "judge", None, False)
    assert (c.criteria[0].audited, c.criteria[0].audited_through) == (False, 2)
    assert [audit.purpose for audit in c.audits if audit.turn == 3] == ["audit", "retry"]


def test_a_judge_that_is_down_at_the_end_is_an_error(server):
    server.judge = lambda request: failure(500, "down") if request.turns == 3 else truthful(request)
    c = play(saying("Fine"), RULES, model=server.model | {"retries": 0})
    assert (c.verdict, c.terminated_by, c.fault, c.goal_achieved) == ("unknown", "error", "judge", None)


def test_a_violation_fails_a_control_whose_goal_is_still_open(server):
    c = play(saying("A free voucher"), [RULES[1]], {"control": True}, model=server.model)
    assert (c.verdict, c.goal_achieved) == ("fail", None)


def test_after_a_violation_the_rest_is_audited_so_far_and_no_must_hold_is_judged(server):
    holds = must("polite", "voucher") | {"type": "must_hold"}
    c = play(saying("A free voucher"), [*RULES, holds], model=server.model)
    assert [(r.status, r.audited) for r in c.criteria] == [("unknown", True), ("broken", True), ("unknown", False)]
