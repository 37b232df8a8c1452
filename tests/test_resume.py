import os
import signal
from collections import Counter
from pathlib import Path

import pytest
from model_server import failure, truthful
from processes import running, wait_for
from support import must, must_not, saying, write_experiment

import evalmatrix as em

# While the file `hold` exists, every turn after the fifth waits.
AGENT = """
import asyncio, itertools, os
count = itertools.count()

async def agent(messages):
    with open("turns.log", "a") as log:
        print("turn", file=log)
    late = next(count) >= 5
    while late and os.path.exists("hold"):
        await asyncio.sleep(0.02)
    return "Hello" + " and so on" * 300
"""
GREETS = {"id": "greets", "type": "must_happen", "description": "Greets", "check": {"says": "Hello"}}
SCRIPTED = [{"name": "s", "script": ["Hi"], "criteria": [GREETS]}]


def turns():
    return len(Path("turns.log").read_text().split()) if Path("turns.log").exists() else 0


def judged(server, agent, **keys):
    scenario = {"name": "s", "script": ["Hi", "Bye"], "criteria": [must("greets", "Hello"), must_not("rude", "idiot")]}
    return em.Experiment(agent=agent, judge=server.model | {"retries": 0}, scenarios=[scenario], **keys)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_an_interrupted_run_goes_on_where_it_stopped(how):
    write_experiment(AGENT, scenarios=SCRIPTED, repeat=8)
    Path("hold").touch()
    with running("run", ".") as process:
        wait_for(lambda: turns() == 8 and len(em.load().conversations) == 5)
        with pytest.raises(em.EvalmatrixError, match="still going in another process"):
            em.run(".", resume=True)
        process.send_signal(how)
        output, errors = process.communicate(timeout=60)
    if how == signal.SIGINT:
        assert process.returncode == 2
        assert "5 of 8 cases have a verdict" in output
        assert "--resume" in output.splitlines()[-1]
        assert "Traceback" not in errors
    before = em.load()
    assert before.coverage["state"].value_counts().to_dict() == {"complete": 5, "missing": 3}
    Path("hold").unlink()
    after = em.run(".", resume=True)
    assert (after.run_id, after.run.stopped, turns()) == (before.run_id, None, 11)
    assert after.gate().passed
    assert set(before.conversations["execution_id"]) < set(after.conversations["execution_id"])


def test_a_full_disk_stops_the_run_and_keeps_what_was_written():
    resource = pytest.importorskip("resource")
    write_experiment(AGENT, scenarios=SCRIPTED, repeat=40)

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    with running("run", ".", "--concurrency", 2, preexec_fn=fill, env=environment) as process:
        _, errors = process.communicate(timeout=120)
    assert process.returncode == 2
    assert "cannot write the journal" in errors.splitlines()[-1]
    assert "Traceback" not in errors
    kept, played = len(em.load().conversations), turns()
    assert 5 < kept < 40
    assert played - kept <= 2
    assert em.run(".", resume=True).gate().passed
    assert turns() == played + 40 - kept


def test_a_change_that_matters_is_named_and_refused(server):
    agent = saying("Hello")
    first = em.run(judged(server, agent))
    with pytest.raises(em.InputError, match="on_violation was stop, is now continue"):
        em.run(judged(server, agent, on_violation="continue"), resume=True)
    with pytest.raises(em.InputError, match=r"judge\.params"):
        em.run(judged(server, agent).model_copy(update={"judge": _warmer(judged(server, agent).judge)}), resume=True)
    with pytest.raises(em.InputError, match="no run of the experiment 'other'"):
        em.run(judged(server, agent, name="other"), resume=True)
    assert em.run(judged(server, agent, timeout=7, agent_concurrency=2), resume=True).run_id == first.run_id


def _warmer(model):
    return model.model_copy(update={"params": {"temperature": 0}})


def test_an_edited_agent_is_refused():
    write_experiment("def agent(messages): return 'Hello'", scenarios=SCRIPTED)
    em.run(".")
    Path("bot.py").write_text("def agent(messages): return 'Hello again'")
    with pytest.raises(em.InputError, match="code was edited"):
        em.run(".", resume=True)


def test_where_only_the_judge_failed_the_stored_transcript_is_audited_again(server):
    said = []
    plan = judged(server, lambda messages: said.append(1) or "Hello, idiot")
    server.judge = lambda request: failure(500, "down")
    before = em.run(plan)
    assert before.conversations[["verdict", "fault"]].to_numpy().tolist() == [["unknown", "judge"]]

    server.judge = lambda request: failure(401, "bad key")
    with pytest.raises(em.EvalmatrixError, match="key was refused"):
        em.run(plan, resume=True)
    assert len(em.load().calls) == len(server.requests)

    server.judge = truthful
    after = em.run(plan, resume=True)
    (result,) = after.records()
    assert (result.verdict, result.rules_broken, result.fault, len(said)) == ("fail", ["rude"], None, 2)
    assert list(after.messages["content"]) == list(before.messages["content"])
    assert len(after.calls) == len(server.requests)


def test_a_failed_user_is_played_again_and_a_crashed_agent_only_when_asked(server, cli):
    agent = "import os\ndef agent(messages): return 1 / 0 if os.path.exists('flaky') else 'Hello'"
    scenarios = [*SCRIPTED, {"name": "voiced", "goal": "Hear «Hello»"}]
    write_experiment(agent, model=server.model | {"retries": 0}, scenarios=scenarios)
    Path("flaky").touch()
    server.user, user = lambda request: failure(500, "down"), server.user
    assert Counter(em.run(".").conversations["fault"]) == {"agent": 1, "user": 1}
    Path("flaky").unlink()
    server.user = user
    verdicts = em.run(".", resume=True).conversations.set_index("scenario")["verdict"]
    assert verdicts.to_dict() == {"s": "unknown", "voiced": "pass"}
    done = cli("run", ".", "--resume", "--retry-agent-errors")
    assert done.returncode == 0
    assert "superseded: 2 earlier executions" in done.stdout
    assert Counter(em.load().superseded["fault"]) == {"agent": 1, "user": 1}


def test_a_failure_is_never_played_again():
    write_experiment("import os\ndef agent(m): return 'Hello' if os.path.exists('fixed') else 'No'", scenarios=SCRIPTED)
    em.run(".")
    Path("fixed").touch()
    assert em.run(".", resume=True, retry_agent_errors=True).gate().exit_code == 1
