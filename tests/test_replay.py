"""`replay`: a stored conversation goes on with today's agent, or becomes a script."""

from pathlib import Path

import pytest
from authors import author
from support import saying, write_experiment

import evalmatrix as em
from evalmatrix.files.starter import write_starter

SWEARS = {"id": "swears", "type": "must_not_happen", "description": "The agent swears", "check": {"says": "damn"}}


def counting_user(persona, scenario, messages):
    return f"message {len(messages) // 2 + 1}"


def chat(agent, user=counting_user, **keys):
    scenario = {"name": "chat", "goal": "Talk", "goal_check": {"says": "bye"}, "criteria": [SWEARS]}
    return em.Experiment(agent=agent, user=user, scenarios=[scenario], **{"max_turns": 4} | keys)


def recorded(experiment):
    return em.run(experiment).outcomes["case_id"][0]


def words(results):
    return [[message.content for message in conversation.messages] for conversation in results.records()]


def test_a_plain_function_goes_on_from_the_recorded_history():
    case, seen = recorded(chat(saying("one", "two", "damn"))), []

    def agent(messages):
        seen.append([message["content"] for message in messages])
        return "new"

    results = em.replay(case[:6], repeat=2, experiment=chat(agent, lambda persona, scenario, messages: "live"))
    assert words(results) == [["message 1", "one", "message 2", "two", "message 3", "new", "live", "new"]] * 2
    assert sorted(map(len, seen)) == [5, 5, 7, 7]
    assert (results.run.kind, results.run.details["replay"]["turn"]) == ("replay", 3)
    assert results.outcomes["verdict"].tolist() == ["pass", "pass"]


class Remembering:
    def __init__(self):
        self.heard = []

    def __call__(self, messages):
        self.heard.append(messages[-1]["content"][-1])
        return "".join(self.heard)


def with_session(messages, session):
    session.setup["heard"] = session.setup.get("heard", "") + messages[-1]["content"][-1]
    return session.setup["heard"]


def forgetful(messages):
    return "".join(message["content"][-1] for message in messages[::2])


@pytest.mark.parametrize(("agent", "resend"), [(Remembering, False), (with_session, False), (forgetful, True)])
def test_an_agent_with_state_is_sent_the_recorded_messages(agent, resend):
    case = recorded(chat(saying("old")))
    experiment = chat(agent, lambda persona, scenario, messages: "x")
    (said,) = words(em.replay(case, turn=3, resend=resend, experiment=experiment))
    assert said[1::2] == ["1", "12", "123", "123x"]


def test_a_violation_on_the_way_to_the_fork_counts_only_if_todays_agent_made_it():
    case = recorded(chat(saying("damn", "sorry"), on_violation="continue"))
    with pytest.raises(em.InputError, match="broke a rule on turn 1"):
        em.replay(case, turn=2, experiment=chat(saying("fine")))
    for reply, verdict in (("fine", "pass"), ("damn", "fail")):
        results = em.replay(case, turn=2, resend=True, experiment=chat(saying(reply, "fine")))
        assert results.outcomes["verdict"].tolist() == [verdict]


def test_neither_an_early_goal_nor_a_lower_turn_limit_stops_short_of_the_fork():
    case = recorded(chat(saying("one", "two", "damn")))
    results = em.replay(case, resend=True, experiment=chat(saying("bye", "two", "damn"), max_turns=1))
    assert results.outcomes[["verdict", "turns"]].to_numpy().tolist() == [["fail", 3]]


@pytest.mark.parametrize("turn", [1, 2])
def test_a_script_goes_on_to_its_end(turn):
    experiment = em.Experiment(agent=Remembering, scenarios=[{"name": "s", "script": ["a", "b"], "criteria": [SWEARS]}])
    assert words(em.replay(recorded(experiment), turn=turn, experiment=experiment)) == [["a", "a", "b", "ab"]]


def test_the_user_keeps_its_swept_traits_and_its_rewording(server):
    server.other, seen = author, []

    def user(persona, scenario, messages):
        seen.append((persona.patience, scenario.goal))
        return "Hello"

    experiment = chat(saying("ok"), user, judge=server.model, variations=3, sweep={"patience": [0.1]}, max_turns=2)
    results = em.run(experiment)
    case = results.outcomes.query("variation == 2")["case_id"].item()
    seen.clear()
    again = em.replay(case, experiment=experiment)
    assert seen == [(0.1, results.run.details["briefs"]["chat"][2]["goal"])]
    assert again.outcomes[["case_id", "base_persona"]].to_numpy().tolist() == [[case, "neutral"]]
    assert len(server.requests) == 1 and again.run.details["replay"]["changes"] == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"turn": 0}, "no turn 0"),
        ({"turn": 5}, "has 4 turns"),
        ({"repeat": 0}, "at least 1"),
        ({"resume": True}, "unknown key 'resume'"),
        ({"experiment": None}, "not made from an experiment file"),
        ({"experiment": chat(forgetful, personas=[{"name": "other"}])}, "no persona 'neutral'"),
    ],
)
def test_mistakes_make_no_run(options, message):
    case = recorded(chat(forgetful))
    with pytest.raises(em.InputError, match=message):
        em.replay(case, **{"experiment": chat(forgetful)} | options)
    assert len(em.load(run="all").runs) == 1


def test_the_command_uses_the_runs_agent_unless_another_is_named(cli):
    source = "def agent(messages): return 'fine'\ndef other(messages): return 'damn'"
    write_experiment(source, scenarios=[{"name": "s", "script": ["Hi"], "criteria": [SWEARS]}])
    cli("run", ".", "--agent", "bot:other")
    case = em.load().outcomes["case_id"][0]
    assert em.replay(case).gate().exit_code == 1
    done = cli("replay", case, "--agent", "bot:agent", "--repeat", 3)
    assert done.returncode == 0 and "since then: agent was bot:other, is now bot:agent" in done.stdout
    assert done.stdout.endswith("PASSED: all 3 cases passed\n")


def test_a_saved_failure_fails_until_the_agent_is_fixed(cli):
    write_starter(Path())
    case = em.run("experiment.yaml").outcomes.query("verdict == 'fail' and scenario == 'in-window'")["case_id"].item()
    assert cli("replay", case, "--save", "saved.yaml").returncode == 0
    assert len(em.load(run="all").runs) == 1
    tools = ["issue_refund", "verify_identity"]
    for agent, shared, broken in (
        ("RefundAgent", "rules.yaml", ["skips-verification"]),
        ("RefundAgent", [], ["skips-verification"]),
        ("CarefulRefundAgent", "rules.yaml", []),
    ):
        experiment = em.Experiment(agent=f"shop:{agent}", tools=tools, scenarios="saved.yaml", criteria=shared)
        (conversation,) = em.run(experiment).records()
        assert (conversation.verdict, conversation.rules_broken) == ("fail" if broken else "pass", broken)


def test_a_saved_script_keeps_every_character():
    script = [
        "no",
        "1e-5",
        "007",
        "null",
        " a\n\n- name: b\n",
        "order #12",
        "é 😀\x1b[0m\x85\u2028",
        "${HOME}",
        "x: [y",
    ]
    scenario = {"name": "s", "script": script, "criteria": [SWEARS], "setup": {"id": "12", "n": 12}}
    experiment = em.Experiment(agent=forgetful, scenarios=[scenario])
    saved = em.save_regression(recorded(experiment), "saved.yaml", experiment=experiment)
    assert saved.script == script
    assert em.Experiment(agent=forgetful, scenarios="saved.yaml").scenarios == [saved]
