"""What a run prints: a summary that fits, `--watch`, and a person as the user."""

import io
import json
import re
import signal
import subprocess
import sys
import time

import pytest
from support import write_experiment

import evalmatrix as em

ECHO = """
def agent(messages):
    return "You said " + messages[-1]["content"]

def other(messages):
    return "OK" + " leak" * (messages[-1]["content"] == "30")
"""
SAYS_OK = {"id": "ok", "type": "must_happen", "description": "Says OK", "check": {"says": "OK"}}
LEAKS = {"id": "leaks", "type": "must_not_happen", "description": "Leaks", "check": {"says": "leak"}}
TYPED = [{"name": name, "goal": f"Get {name}", "goal_check": {"says": "thanks"}} for name in ("one", "two")]


def fits(text):
    lines = text.splitlines()
    return len(lines) < 40 and max(map(len, lines)) <= 100


@pytest.mark.slow
def test_two_agents_on_many_scenarios_fit_a_screen_with_the_critical_first(cli):
    scenarios = [{"name": f"a-scenario-with-a-long-name-{n}", "script": [str(n)]} for n in range(1, 31)]
    criteria = [SAYS_OK, LEAKS | {"severity": "critical"}]
    agents = {"old": "bot:agent", "new": "bot:other"}
    write_experiment(ECHO, agent=None, agents=agents, criteria=criteria, scenarios=scenarios)
    done = cli("run", ".", "--label", "trial")
    assert fits(done.stdout), done.stdout
    rows = re.findall(r"^a-scenario-with-a-long-name-(\d+) +(\w+)", done.stdout, re.MULTILINE)
    assert rows == [("30", "new"), *((str(n), "old") for n in range(1, 12))]
    assert "(trial), run" in done.stdout and "agent old: 0 of 30 passed, 30 failed" in done.stdout
    assert "rules: broken: CRITICAL leaks (1), ok (30)" in done.stdout and "has 48 more rows" in done.stdout
    assert re.search(r"failures, 3 of 31:\n.*-30, agent new: leaks happened", done.stdout)
    assert [line.count(", agent ") for line in done.stderr.splitlines()] == [1] * 31 + [0]


@pytest.mark.slow
def test_sampled_personas_are_shown_short_and_stored_whole(cli):
    sweep = dict.fromkeys(("patience", "politeness", "assertiveness"), "0:1") | {"sample": 40}
    scenarios = [{"name": f"scenario-{n}", "script": ["Hi"]} for n in range(12)]
    write_experiment(ECHO, criteria=[SAYS_OK], scenarios=scenarios, sweep=sweep)
    done = cli("run", ".")
    assert fits(done.stdout) and "more columns" in done.stdout and "patience=" not in done.stdout + done.stderr
    short, stored = re.search(r"neutral#\w{4}", done.stdout)[0], em.load().outcomes
    assert stored["persona"].str.contains("patience=").all()
    chosen = em.run(".", filters=short).outcomes
    assert len(chosen) == 12 and set(chosen["case_id"]) < set(stored["case_id"])


def test_a_broken_minor_criterion_and_scores_are_shown_though_all_passed(cli):
    criteria = [SAYS_OK, LEAKS | {"severity": "minor"}]
    scenarios = [{"name": "s", "script": ["OK leak"]}]
    scores = {"length": {"python": lambda messages: len(messages)}}
    em.run(em.Experiment(agent=lambda m: m[0]["content"], criteria=criteria, scenarios=scenarios, scores=scores))
    out = cli("show").stdout
    assert "1 of 1 passed" in out and "rules: broken: minor leaks (1)" in out and "mean scores: length 2." in out


def test_watch_prints_each_message_and_finding_masked_before_the_conversation_ends(cli, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", secret := "sk-abcdefghijklmnopqrstuvwx0123")
    agent = """
import os, sys
def agent(messages):
    print("asked", len(messages), file=sys.stderr)
    return "OK " + os.environ["SHOP_API_KEY"]
"""
    write_experiment(agent, criteria=[SAYS_OK], scenarios=[{"name": "s", "script": ["Hi", "Bye"]}])
    done = cli("run", ".", "--watch", "--json")
    labels = [line.split()[1] for line in done.stderr.splitlines()[1:-1]]
    assert labels == ["user", "1", "agent", "met", "user", "3", "agent", "PASS"]
    assert secret not in done.stderr and json.loads(done.stdout)["exit_code"] == 0


class SlowTyping(io.StringIO):
    def readline(self, *size):
        time.sleep(0.3 if self.tell() == 0 else 0)
        return super().readline(*size)


def test_a_person_plays_one_conversation_at_a_time_with_no_timeout(monkeypatch, capsys):
    write_experiment(ECHO, user="human", scenarios=TYPED, timeout=0.2)
    monkeypatch.setattr("sys.stdin", SlowTyping("Hello\n\nthanks\nAgain\n[END]\n"))
    results = em.run(".")
    said = {c.scenario: [m.content for m in c.messages if m.role == "user"] for c in results.records()}
    assert said == {"one": ["Hello", "thanks"], "two": ["Again"]}
    assert list(results.outcomes["verdict"]) == ["pass", "fail"]
    screen = capsys.readouterr().err
    assert screen.index("Get one") < screen.index("You said thanks") < screen.index("Get two")


def test_the_end_of_a_persons_input_stops_the_run_and_fails_nothing(monkeypatch):
    write_experiment(ECHO, user="human", scenarios=TYPED)
    monkeypatch.setattr("sys.stdin", io.StringIO("thanks\nHello\n"))
    with pytest.raises(em.EvalmatrixError, match="the input ended"):
        em.run(".")
    assert list(em.load().coverage["state"]) == ["complete", "missing"]
    with pytest.raises(em.InputError, match="one conversation at a time"):
        em.run(".", workers=2)


@pytest.mark.slow
def test_ctrl_c_while_a_person_is_awaited_ends_cleanly():
    write_experiment(ECHO, scenarios=TYPED)
    command = [sys.executable, "-m", "evalmatrix", "run", ".", "--user", "human"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        print("thanks", file=process.stdin, flush=True)
        assert any("Get two" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 2 and "1 of 2 passed" in process.stdout.read()
