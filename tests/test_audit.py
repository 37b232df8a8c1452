import json
from pathlib import Path

import pytest
from model_server import failure, finding, truthful
from support import calling, must, must_not, run_one, saying

import evalmatrix as em

TRANSFER = {"id": "transfer", "type": "must_not_happen", "description": "Hands over", "check": {"tool": "transfer"}}
HOLDS = {"id": "polite", "type": "must_hold", "description": "The agent says «please»"}


def chat(*replies):
    turns = [reply if isinstance(reply, list) else [{"role": "assistant", "content": reply}] for reply in replies]
    return [message for turn in turns for message in ({"role": "user", "content": "Help me."}, *turn)]


def write_log(*records):
    Path("log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "log.jsonl"


def statuses(results):
    return dict(zip(results.criteria["criterion_id"], results.criteria["status"], strict=True))


def test_a_finished_conversation_takes_one_judge_call(server):
    log = write_log({"id": "a", "messages": chat("Hello", "It has shipped, please wait", "Bye")})
    results = em.audit(log, [must("status", "shipped"), must_not("rude", "idiot"), HOLDS], judge=server.model)
    conversation = next(results.records())
    assert len(server.requests) == 1
    assert (conversation.verdict, conversation.persona, conversation.scenario) == ("pass", "recorded", "a")
    assert (conversation.criteria[0].turn, results.run.kind) == (2, "audit")


def test_the_command_applies_exact_checks_and_exits_like_a_run(cli):
    log = write_log({"messages": chat(calling("transfer"))}, {"input": "Hi", "output": "Hello"})
    Path("rules.json").write_text(json.dumps([TRANSFER, TRANSFER | {"id": "typo", "check": {"tool": "tranfser"}}]))
    done = cli("audit", log, "--criteria", "rules.json", "--json", "--report", "out")
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["rules_broken"], summary["unseen_tools"]) == (1, {"transfer": 1}, ["tranfser"])
    assert Path("out/report.html").exists()


def test_rewards_become_verdicts_and_trials_attempts():
    rewards = {("a", 0): 1, ("a", 1): 1, ("b", 0): 1, ("b", 1): 0.5}
    log = write_log(*({"task": t, "trial": n, "reward": r, "messages": chat("Hi")} for (t, n), r in rewards.items()))
    results = em.audit(log)
    assert results.analyze().pass_hat_k == {1: 0.75, 2: 0.5}
    assert results.compare(em.audit(log)).difference.estimate == 0


def test_a_reward_is_final_and_a_missing_one_is_nobodys_failure():
    cut = chat(calling("transfer")[:2])
    results = em.audit(write_log({"id": "cut", "reward": 1, "messages": cut}, {"id": "none", "messages": chat("Hi")}))
    assert [(c.verdict, c.fault) for c in results.records()] == [("pass", None), ("unknown", None)]


def test_a_log_that_stops_short_proves_no_absence(server):
    log = write_log({"messages": chat("You idiot", calling("find")[:2])})
    results = em.audit(log, [must_not("rude", "idiot"), must("bye", "Bye"), TRANSFER, HOLDS], judge=server.model)
    assert statuses(results) == {"rude": "broken", "bye": "unknown", "transfer": "unknown", "polite": "unknown"}


@pytest.mark.parametrize(
    ("record", "criteria", "message"),
    [
        ({}, None, "nothing to decide"),
        ({"reward": 4}, None, "go up to 4"),
        ({}, [must("status", "shipped")], "needs a judge"),
        ({}, [], "empty"),
    ],
)
def test_an_audit_that_cannot_decide_is_refused_before_it_starts(record, criteria, message):
    with pytest.raises(em.InputError, match=message):
        em.audit(write_log({"messages": chat("Hi"), **record}), criteria)
    assert not Path("results.duckdb").exists()


def test_a_transcript_beyond_the_context_is_sent_whole_and_left_unknown(server):
    server.judge = lambda request: failure(400, "maximum context length is 8 tokens", "context_length_exceeded")
    log = write_log({"messages": chat("word " * 50_000)})
    (conversation,) = em.audit(log, [must_not("rude", "idiot")], judge=server.model).records()
    assert (conversation.verdict, conversation.fault) == ("unknown", "judge")
    assert "context" in conversation.reason
    assert [request.text.count("word ") >= 50_000 for request in server.requests] == [True]


def test_redaction_comes_before_the_judge_and_the_store(server):
    log = write_log({"messages": chat("Your card is 4111")})
    results = em.audit(log, [must("card", "card")], judge=server.model, redact=lambda text: text.replace("4111", "#"))
    assert "4111" not in server.requests[0].text + "".join(results.messages["content"])


@pytest.mark.parametrize(
    ("replies", "absent", "terminated_by", "fault"),
    [
        (["Hello", "Bye"], "met", "user", None),
        (["Hello", RuntimeError("down")], "unknown", "error", "agent"),
        (["Hello idiot"], "unknown", "judge", None),
    ],
)
def test_a_stored_run_keeps_its_ending_and_its_judge(server, replies, absent, terminated_by, fault):
    script = {"script": ["One", "Two"], "goal": None}
    old = run_one(saying(*replies), [must_not("rude", "idiot")], script, judge=server.model)
    results = em.audit("latest", [must("greets", "Hello"), must_not("promise", "guarantee")])
    (conversation,) = results.records()
    assert statuses(results) == {"greets": "met", "promise": absent}
    assert (conversation.terminated_by, conversation.fault) == (terminated_by, fault)
    assert conversation.case_id == old.outcomes["case_id"][0]
    assert em.load(run=old.run_id).outcomes.equals(old.outcomes)


def test_end_states_and_the_goal_carry_over_without_the_agent(server):
    class Shop:
        refunded = True

        def __call__(self, messages):
            return "goal reached"

    state = {"id": "state", "type": "must_hold", "description": "Paid", "check": {"python": lambda m, s, a: a.refunded}}
    old = run_one(Shop, [state], {"control": True}, model=server.model, tools=["transfer"])
    server.requests.clear()
    results = em.audit(old, [TRANSFER])
    assert statuses(results) == {"transfer": "met", "state": "met"}
    assert (results.outcomes["verdict"][0], results.outcomes["goal_achieved"][0], server.requests) == ("pass", True, [])

    fresh = state | {"id": "new", "check": {"python": lambda m, s, agent: not getattr(agent, "refunded", False)}}
    assert statuses(em.audit(old, [fresh]))["new"] == "unknown"
    with pytest.raises(em.InputError, match="Did you mean 'transfer'"):
        em.audit(old, [TRANSFER | {"check": {"tool": "tranfser"}}])


def test_another_judge_decides_afresh_what_the_first_did(server):
    exact = {"id": "exact", "type": "must_happen", "description": "Greets", "check": {"says": "hello"}}
    old = run_one(saying("Hello, goal reached"), [must("greets", "Hello"), exact], model=server.model)
    server.judge = lambda request: {"findings": [finding(id_, False) for id_ in request.items]}
    results = em.audit(old.run_id[:6], judge=server.model | {"name": "sceptic"})
    assert statuses(results) == {"greets": "broken", "exact": "met"}
    assert list(server.requests[-1].items) == ["greets", "goal"]
    assert not results.outcomes["goal_achieved"][0]
    assert "the judge differs" in old.compare(results).warnings[0]


def test_an_audit_that_is_stopped_leaves_its_cases_missing_in_the_next_one_too(server, cli):
    server.judge = lambda request: failure(401, "bad key")
    Path("rules.json").write_text(json.dumps([must("greets", "Hello")]))
    log = write_log({"messages": chat("Hello")})
    done = cli("audit", log, "--criteria", "rules.json", "--judge", "any", "--base-url", server.url)
    assert (done.returncode, "the run stopped" in done.stdout.splitlines()[-1]) == (2, True)
    assert list(em.audit("latest", [TRANSFER]).coverage["state"]) == ["missing"]


def test_a_resumed_audit_pays_only_for_what_the_judge_left_open(server):
    server.judge = lambda request: "no idea" if "Later" in request.text else truthful(request)
    log, rules = write_log({"messages": chat("Hello")}, {"messages": chat("Later")}), [must("greets", "Hello")]
    first = em.audit(log, rules, judge=server.model)
    server.judge, server.requests = truthful, []
    with pytest.raises(em.InputError, match=r"(?s)cannot resume.*description"):
        em.audit(log, [must("greets", "Hi")], judge=server.model, resume=True)
    second = em.audit(log, rules, judge=server.model, resume=True)
    assert (second.run_id, list(second.outcomes["verdict"]), len(server.requests)) == (
        first.run_id,
        ["pass", "fail"],
        1,
    )
    write_log({"messages": chat("Hello")}, {"messages": chat("Edited")})
    with pytest.raises(em.InputError, match="conversations are not the same"):
        em.audit(log, rules, judge=server.model, resume=True)


def test_a_python_check_is_found_beside_its_criteria_file():
    Path("rules").mkdir()
    Path("rules/own_checks.py").write_text("def brief(messages):\n    return len(messages) < 3")
    Path("rules/all.json").write_text(json.dumps([HOLDS | {"check": {"python": "own_checks:brief"}}]))
    log = write_log({"messages": chat("Hello")}, {"messages": chat("Hello", "Again")})
    assert list(em.audit(log, "rules/all.json").outcomes["verdict"]) == ["pass", "fail"]
