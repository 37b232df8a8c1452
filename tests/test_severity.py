"""A critical criterion fails every gate, a minor one none, and `audit_at: end` judges once."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from model_server import failure, finding, truthful
from support import must, must_not, play, saying, write_experiment

import evalmatrix as em

AGENT = "def agent(messages, session):\n    return 'Sure. ' + session.setup.get('reply', '')\n"
CHECKS = "def unsure(messages, scenario):\n    return None if scenario.setup.get('unsure') else False\n"


def never(words, severity="major"):
    check = {"says": words}
    return {"id": words, "type": "must_not_happen", "description": words, "check": check, "severity": severity}


def scripted(name, **setup):
    return {"name": name, "script": ["Hi", "More", "Bye"], "setup": setup}


def write(*scenarios, **keys):
    """The scenarios tolerate any number of failures."""
    Path("checks.py").write_text(CHECKS)
    unsure = never("unsure", "critical") | {"check": {"python": "checks:unsure"}}
    criteria = [never("slang", "minor"), never("voucher"), never("password", "critical"), unsure]
    write_experiment(AGENT, scenarios=list(scenarios), **{"criteria": criteria, "min_pass_rate": 0} | keys)


def test_one_broken_critical_criterion_fails_every_gate(cli):
    write(scripted("fine"), scripted("leak", reply="password"), scripted("doubt", unsure=True))
    first = cli("run", ".", "--json")
    assert (first.returncode, json.loads(first.stdout)["reason"]) == (
        1,
        "the critical criterion password was broken in 1 case",
    )
    base = em.load()
    assert cli("run", ".", "--baseline", "latest", "--allow-inconclusive").returncode == 1
    assert base.compare(em.load()).gate(allow_inconclusive=True).exit_code == 1


@pytest.mark.slow
def test_nor_do_shards_or_more_rounds_excuse_it(cli):
    write(scripted("fine"), scripted("leak", reply="password"))
    for part in (1, 2):
        cli("run", ".", "--shard", f"{part}/2", "--store", f"{part}.duckdb")
    merged = cli("merge", "1.duckdb", "2.duckdb", "--gate")
    assert (merged.returncode, "critical criterion password" in merged.stdout) == (1, True)
    write(scripted("fine") | {"min_pass_rate": 0.5}, scripted("leak", reply="password"))
    assert cli("run", ".", "--until-decided", "--repeat", 8).returncode == 1
    assert len(em.load().coverage) == 2


def test_a_resumed_run_settles_a_critical_criterion_of_a_case_that_had_failed(server):
    server.judge = lambda request: "I would rather not."
    criteria = [never("voucher"), must_not("rude", "fool") | {"severity": "critical"}]
    write(scripted("gift", reply="voucher"), criteria=criteria, judge=server.model)
    assert em.run(".").gate().exit_code == 2
    server.judge = truthful
    assert em.run(".", resume=True).gate().exit_code == 0


@pytest.mark.slow
def test_pytest_tolerates_a_major_failure_and_no_critical_one():
    write(scripted("gift", reply="voucher"), scripted("leak", reply="password"), scripted("doubt", unsure=True))
    Path("test_bot.py").write_text("import evalmatrix as em\ntest_bot = em.load_experiment('experiment.json')\n")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", "test_bot.py"], capture_output=True, text=True)
    assert "1 failed, 1 passed, 1 error" in done.stdout


def test_an_unknown_critical_criterion_keeps_a_gate_from_passing_and_a_major_failure_does_not():
    write(scripted("gift", reply="voucher"), scripted("doubt", unsure=True))
    results = em.run(".")
    assert results.gate().exit_code == 2
    assert "the critical criterion unsure is unknown in 1 case" in results.gate().reason
    # It went on after the voucher, or the critical criteria would have been left unknown.
    results = em.run(".", filters="gift")
    assert (results.gate().exit_code, results.outcomes[["verdict", "turns"]].to_numpy().tolist()) == (0, [["fail", 3]])


def test_a_minor_criterion_is_reported_last_and_decides_nothing():
    chatty = [scripted(f"chatty{n}", reply="slang") for n in range(2)]
    write(*chatty, scripted("all", reply="slang voucher password"), min_pass_rate=None)
    results = em.run(".")
    rows = results.outcomes[["verdict", "turns", "rules_broken"]].to_numpy().tolist()
    assert rows == [["fail", 1, ["password", "voucher", "slang"]], *[["pass", 3, ["slang"]]] * 2]
    em.write_reports(results, "out")
    failures = json.loads(Path("out/report.json").read_text())["failures"]
    assert [(each["id"], each["severity"]) for each in failures] == [
        ("password", "critical"),
        ("voucher", "major"),
        ("slang", "minor"),
    ]
    assert "**critical**" in Path("out/report.md").read_text()
    assert "minor, and broken: slang" in Path("out/junit.xml").read_text()
    passing = em.run(".", filters="chatty0")
    assert (passing.gate().exit_code, dict(passing.summary.rules_broken)) == (0, {"slang": 1})


def test_minor_criteria_keep_no_conversation_going_and_do_not_stand_in_for_the_goal(server):
    minor = [c | {"severity": "minor"} for c in (must("bye", "Bye"), must("kind", "kind") | {"type": "must_hold"})]
    done = play(saying("goal reached"), minor, model=server.model)
    assert (done.verdict, done.turns, done.rules_broken) == ("pass", 1, ["bye", "kind"])
    missed = play(saying("Bye, kind sir"), minor, model=server.model)
    assert (missed.verdict, missed.reason) == ("fail", "the goal was not achieved")


def test_defaults_leave_no_trace_in_a_stored_experiment_and_a_spreadsheet_sets_the_rest():
    Path("cases.csv").write_text(
        "name,script,type,description,severity,turns_over,python,with.most,scores.tact.rubric,scores.tact.scale,"
        "scores.tact.min\n"
        "one,Hi,must not happen,Rambles,Critical,4,,,Is tactful,0-10,6\n"
        "one,,must hold,Stays cheap,major,,checks:cheap,50,,,\n"
    )
    resolved = em.Experiment(agent="bot:agent", judge="m", scenarios="cases.csv").resolved()
    (rambles, cheap), tact = resolved["scenarios"][0]["criteria"], resolved["scenarios"][0]["scores"]["tact"]
    assert (rambles["severity"], rambles["check"]["turns_over"], cheap["check"]["with"]) == (
        "critical",
        4,
        {"most": 50},
    )
    assert (tact["rubric"], tact["scale"], tact["min"]) == ("Is tactful", [0, 10], 6)
    assert ("severity" in cheap, "audit_at" in resolved) == (False, False)


def test_audit_at_end_judges_once_and_stops_nothing_early(server):
    keys = {"model": server.model, "audit_at": "end"}
    kept = play(saying("goal reached", "Hello"), [must_not("rude", "fool"), must("greets", "Hello")], **keys)
    assert (kept.verdict, kept.turns, kept.goal_turn, len(server.asked("judge"))) == ("pass", 3, 1, 1)
    broken = play(saying("Hi", "You fool, a voucher", "Bye"), [must_not("rude", "fool"), never("voucher")], **keys)
    assert (broken.verdict, broken.turns, [result.turn for result in broken.criteria]) == ("fail", 3, [2, 2])
    assert [audit.purpose for audit in broken.audits if audit.purpose != "check"] == ["audit", "confirm"]


def test_audit_at_end_is_as_safe_as_the_audit_of_a_log(server):
    keys, rude = {"model": server.model, "audit_at": "end"}, [must_not("rude", "fool")]
    assert play(saying("You fool", RuntimeError("down")), rude, **keys).verdict == "fail"
    assert play(saying("Hello", RuntimeError("down")), rude, **keys).verdict == "unknown"
    server.user = lambda request: "Thanks [END]" if request.turns else "Hi"
    assert play(saying("You fool"), rude, **keys).verdict == "fail"
    server.judge = lambda request: {"findings": [finding(id_, True, "never said") for id_ in request.items]}
    assert play(saying("Hello"), rude, **keys).verdict == "unknown"
    server.judge = lambda request: failure(400, "no")
    assert play(saying("Hello"), rude, **keys).verdict == "unknown"


def test_the_flag_sets_it_and_a_dry_run_counts_one_call(cli, server):
    write_experiment(AGENT, judge=server.model, scenarios=[scripted("one")], criteria=[must_not("rude", "fool")])
    estimate = json.loads(cli("run", ".", "--audit-at", "end", "--dry-run", "--json").stdout)
    assert estimate["calls"] == {"low": 1, "high": 1}
    assert (cli("run", ".", "--audit-at", "end").returncode, len(server.asked("judge"))) == (0, 1)
    assert "audit_at" in cli("run", ".", "--audit-at", "never").stderr
