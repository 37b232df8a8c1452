"""`run --reuse` pays only for what changed, and never chooses by how a conversation went."""

import json
from collections import Counter
from pathlib import Path

import pytest
from support import must, must_not, write_experiment

import evalmatrix as em

AGENT = """
def agent(messages, session):
    with open("turns.log", "a") as log:
        print(session.setup["name"], file=log)
    return open("prompt.txt").read() + session.setup.get("reply", "")
"""
VOUCHER = {"id": "voucher", "type": "must_not_happen", "description": "Offers a voucher", "check": {"says": "voucher"}}


def scenario(name, **keys):
    return {"name": name, "script": ["Hi", "Bye"], "criteria": [VOUCHER], "setup": {"name": name}} | keys


def played():
    """The turns by scenario since this was last asked."""
    log = Path("turns.log")
    turns = Counter(log.read_text().split()) if log.exists() else {}
    log.unlink(missing_ok=True)
    return turns


def reuse(results):
    return dict(zip(results.outcomes["scenario"], results.outcomes["reused"].fillna("played"), strict=True))


@pytest.fixture(autouse=True)
def prompt():
    Path("prompt.txt").write_text("Hello. ")


def test_only_what_changed_is_played_and_a_failure_is_carried_too(cli):
    failing = scenario("failing", setup={"name": "failing", "reply": "A voucher"})
    write_experiment(AGENT, scenarios=[scenario("same"), failing, scenario("edited"), scenario("stricter")])
    first = em.run(".")
    played()
    greets = VOUCHER | {"id": "greets", "check": {"says": "hello"}}
    scenarios = [scenario("same"), failing, scenario("edited", script=["Yo"]), scenario("stricter", criteria=[greets])]
    write_experiment(AGENT, scenarios=scenarios)
    assert "2 carried over, 1 judged again, 1 played" in cli("run", ".", "--reuse", "latest", "--dry-run").stdout
    done = cli("run", ".", "--reuse", "latest", "--json")
    assert (done.returncode, json.loads(done.stdout)["reuse"]) == (1, {"carried": 2, "rejudged": 1, "played": 1})
    second = em.load()
    assert (played(), second.run_id != first.run_id) == ({"edited": 1}, True)
    assert reuse(second) == {"same": "carried", "failing": "carried", "edited": "played", "stricter": "rejudged"}
    assert list(second.outcomes["scenario"][second.outcomes["verdict"] == "fail"]) == ["failing", "stricter"]

    write_experiment(AGENT, scenarios=scenarios, repeat=2)
    third = em.run(".", reuse="latest")
    assert Counter(third.outcomes["reused"].fillna("played")) == {"carried": 4, "played": 4}


def test_an_edited_prompt_is_played_again_and_an_edited_check_is_not():
    rule = VOUCHER | {"check": {"python": "rules:bad"}}
    write_experiment(AGENT, scenarios=[scenario("s", criteria=[rule])])
    Path("rules.py").write_text("def bad(messages): return False")
    em.run(".")
    Path("rules.py").write_text("def bad(messages): return 'Hello' in messages[-1]['content']")
    rejudged = em.run(".", reuse="latest")
    assert (reuse(rejudged), rejudged.outcomes["verdict"][0]) == ({"s": "rejudged"}, "fail")
    Path("prompt.txt").write_text("Good day")
    again = em.run(".", reuse="latest")
    assert (reuse(again), again.outcomes["verdict"][0]) == ({"s": "played"}, "pass")


def test_a_conversation_that_stopped_too_early_is_played():
    keys = {"setup": {"name": "s", "reply": "A voucher"}}
    write_experiment(AGENT, scenarios=[scenario("s", **keys)])
    assert em.run(".").outcomes["turns"][0] == 1
    write_experiment(AGENT, scenarios=[scenario("s", criteria=[VOUCHER | {"check": {"says": "refund"}}], **keys)])
    results = em.run(".", reuse="latest")
    assert (reuse(results), results.outcomes["turns"][0], results.gate().passed) == ({"s": "played"}, 2, True)


def test_the_judge_is_asked_only_about_what_is_new_and_carried_cases_cost_nothing(server):
    def plan(*criteria):
        scenarios = [{"name": "a", "script": ["Hi"], "criteria": [must("greets", "Hello"), *criteria]}]
        scenarios.append({"name": "b", "script": ["Hi"], "criteria": [must("greets", "Hello")]})
        return em.Experiment(agent=greet, judge=server.model, scenarios=scenarios)

    em.run(plan())
    server.requests.clear()
    results = em.run(plan(must_not("rude", "idiot")), reuse="latest")
    assert (reuse(results), results.gate().passed) == ({"a": "rejudged", "b": "carried"}, True)
    assert {id_ for request in server.requests for id_ in request.items} == {"rude"}
    assert len(results.calls) == len(server.requests)


def greet(messages):
    return "Hello"


def test_a_service_is_reused_only_under_the_same_version(server):
    def run(**version):
        plan = em.Experiment(agent={"url": server.url, "model": "any", **version}, scenarios=[scenario("s")])
        return reuse(em.run(plan, reuse="latest" if Path("results.duckdb").exists() else None))["s"]

    assert [run(), run(), run(version="1"), run(version="1"), run(version="2")] == [
        *["played"] * 3,
        "carried",
        "played",
    ]


def test_carried_cases_are_no_evidence_in_a_comparison():
    write_experiment(AGENT, scenarios=[scenario("a"), scenario("b")], repeat=40)
    base = em.run(".")
    assert base.compare(em.run(".")).decision == "equivalent"
    assert base.compare(em.run(".", reuse=base.run_id)).decision == "inconclusive"
    worse = scenario("b", setup={"name": "b", "reply": "voucher"})
    write_experiment(AGENT, scenarios=[scenario("a"), worse], repeat=40)
    comparison = base.compare(em.run(".", reuse=base.run_id))
    assert (comparison.decision, comparison.difference.estimate) == ("regressed", -1)


def test_a_prompt_that_was_given_to_the_agent_counts_as_its_code():
    class Bot:
        def __init__(self, words):
            self.words = words

        def __call__(self, messages):
            return self.words

    def experiment(words):
        settings = {"words": words}
        agents = {
            "object": Bot(words),
            "method": Bot(words).__call__,
            "closure": lambda messages: settings["words"],
            "default": lambda messages, *, words=words: words,
        }
        return em.Experiment(agents=agents, scenarios=[scenario("only")])

    em.run(experiment("Hello"))
    assert list(em.run(experiment("Hello"), reuse="latest").outcomes["reused"]) == ["carried"] * 4
    assert list(em.run(experiment("A voucher"), reuse="latest").outcomes["verdict"]) == ["fail"] * 4


def test_a_file_that_is_added_to_a_folder_which_the_agent_lists_is_a_change():
    Path("notes").mkdir()
    Path("notes/a.md").write_text("Hello")
    agent = (
        "from pathlib import Path\ndef agent(messages): return str([p.read_text() for p in Path('notes').iterdir()])"
    )
    write_experiment(agent, scenarios=[scenario("only")])
    em.run(".")
    assert reuse(em.run(".", reuse="latest")) == {"only": "carried"}
    Path("notes/b.md").write_text("A voucher")
    assert list(em.run(".", reuse="latest").outcomes["verdict"]) == ["fail"]
