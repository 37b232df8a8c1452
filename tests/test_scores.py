"""Scores: given by a rubric or a function, stored as columns, analyzed and compared."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from model_server import failure
from support import play, saying, write_experiment

import evalmatrix as em
from evalmatrix.stats.means import mean_of, paired_difference

SCRIPT = {"script": ["Hi"], "goal": None}
AGENT = "class agent:\n    mood = 7\n    def __call__(self, messages):\n        return 'I rate 4'\n"


def by_the_agents_word(request):
    """Each rubric gets what the agent asks for after "I rate"."""
    wanted = json.loads(re.search(r"I rate (.+)", request.agent_lines[-1])[1])
    names = re.findall(r"^- (\w+) \(from", request.text, re.MULTILINE)
    return {"scores": [{"id": name, "reason": "it says so", "score": wanted} for name in names]}


def length(messages, per=1):
    return len(messages[-1]["content"]) / per


def test_scores_are_columns_and_null_where_they_cannot_be_given(server, cli):
    server.other = by_the_agents_word
    replies = {"good": "5", "poor": "2", "beyond": "9", "declined": "null", "text": '"high"', "flag": "true"}
    agents = {name: saying(f"I rate {reply}") for name, reply in replies.items()} | {"down": saying(OSError())}
    scores = {
        "tact": {"rubric": "Is tactful", "min": 3},
        "size": {"python": length, "with": {"per": 2}},
        "broken": {"python": lambda messages: 1 / 0},
        "endless": {"python": lambda messages: float("nan")},
    }
    results = em.run(
        em.Experiment(agents=agents, judge=server.model, scores=scores, scenarios=[SCRIPT | {"name": "s"}])
    )
    rows = results.conversations.set_index("agent")
    assert rows["tact"].dropna().to_dict() == {"good": 5, "poor": 2}
    assert rows["verdict"][rows["verdict"] != "unknown"].to_dict() == {"good": "pass", "poor": "fail"}
    assert (rows["size"]["good"], pd.isna(rows["size"]["down"])) == (4, True)
    assert rows[["broken", "endless"]].isna().all(axis=None)
    assert "ZeroDivisionError" in rows["score_reasons"]["good"]["broken"]
    assert (rows["rules_broken"]["poor"], rows["fault"]["beyond"]) == (["tact"], "judge")
    tact = results.analyze().scores.means[0]
    assert (tact.score, tact.estimate, tact.given, tact.null, tact.low, tact.high) == ("tact", 3.5, 2, 5, 1, 5)
    assert "tact: 3.5 (1 to 5) over 2 conversations; 5 more could not be scored" in cli("analyze").stdout
    cli("export", "--out", "rows.csv", "--no-transcripts")
    exported = pd.read_csv("rows.csv")
    assert (exported["tact"].sum(), "score_reasons" in exported) == (7, False)
    em.write_reports(results, "bare", transcripts=False)
    assert "it says so" not in Path("bare/report.json").read_text()
    assert "tact: 3.5 (1 to 5)" in Path("bare/report.md").read_text()


@pytest.mark.parametrize(("readings", "score", "verdict"), [([1, 4, 5], 4, "pass"), ([2, 4, 1], 2, "fail")])
def test_a_score_below_its_minimum_needs_a_second_reading(server, readings, score, verdict):
    left = iter(readings)
    server.other = lambda request: {"scores": [{"id": "tact", "score": next(left)}]}
    done = play(saying("Hi"), [], SCRIPT, judge=server.model, scores={"tact": {"rubric": "Is tactful", "min": 3}})
    assert (done.scores, done.verdict) == ({"tact": score}, verdict)


def test_mistakes_in_scores_are_refused():
    mistakes = {
        "has the name of a column": {"turns": "Is brief"},
        "has the name of a trait": {"patience": "Is patient"},
        "either `rubric` or `python`": {"tact": {"min": 3}},
        "`min` must be above 1": {"tact": {"rubric": "Is tactful", "min": 0.8}},
        "needs a judge for the score": {"tact": "Is tactful"},
    }
    for message, scores in mistakes.items():
        judge = None if "judge" in message else "m"
        with pytest.raises(em.InputError, match=message):
            em.Experiment(agent="bot:agent", judge=judge, scores=scores, scenarios=[SCRIPT | {"name": "s"}])


def test_trait_effects_and_a_paired_difference():
    def user(persona, scenario, messages):
        return "word " * (20 if persona.patience > 0.5 else 2)

    agents = {"echo": lambda messages: messages[-1]["content"], "loud": lambda messages: messages[-1]["content"] * 2}
    scenario = {"name": "s", "goal": "Talk", "goal_check": {"says": "word"}}
    sweep = {"patience": [0.1, 0.9], "technical_level": [0.1, 0.9]}
    keys = {"user": user, "sweep": sweep, "repeat": 4, "max_turns": 1}
    results = em.run(em.Experiment(agents=agents, scenarios=[scenario], scores={"size": {"python": length}}, **keys))
    analysis = results.analyze(by="patience")
    shown = [(effect.agent, effect.trait, effect.estimate) for effect in analysis.scores.effects if effect.significant]
    assert shown == [("echo", "patience", 90), ("loud", "patience", 180)]
    assert [mean.group for mean in analysis.scores.groups] == [{"patience": 0.1}, {"patience": 0.9}]
    comparison = results.compare(agents=("echo", "loud"))
    (change,) = comparison.scores
    assert (change.estimate, change.paired_cells, change.low > 0) == (change.base, 4, True)
    assert "4 paired cells" in comparison._repr_html_()
    json.dumps([analysis.to_dict(), comparison.to_dict()], allow_nan=False)


@pytest.mark.slow
def test_only_the_scores_that_changed_are_given_again(server, cli):
    server.other = by_the_agents_word
    Path("marks.py").write_text("def mood(messages, agent):\n    return agent.mood\n")

    def write(**scores):
        write_experiment(AGENT, judge=server.model, scenarios=[SCRIPT | {"name": "s"}], scores=scores)
        server.requests.clear()

    def outcome(results):
        (conversation,) = results.records()
        return conversation.reused, conversation.scores, conversation.verdict, len(server.requests)

    mood, both = {"python": "marks:mood"}, {"tact": 4, "mood": 7}
    write(tact="Is tactful")
    em.run(".")
    write(tact="Is tactful", mood=mood)  # it needs the agent
    first = em.run(".", reuse="latest")
    assert outcome(first) == (None, both, "pass", 1)
    write(tact={"rubric": "Is tactful", "min": 5}, mood=mood)
    assert em.run(".", reuse="latest", dry_run=True).calls.high == 0
    assert outcome(em.run(".", reuse="latest")) == ("rejudged", both, "fail", 0)
    write(tact="Is kind", mood=mood)
    reworded = em.run(".", reuse="latest")
    assert outcome(reworded) == ("rejudged", both, "pass", 1)
    assert "reported no usage" not in cli("show").stdout  # the agent was not called
    assert [change.redefined for change in first.compare(reworded).scores] == [True, False]
    server.requests.clear()
    assert outcome(em.audit(first, judge=server.model))[1:] == (both, "pass", 1)

    write(tact="Is kind")
    log = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "I rate 2"}]
    Path("log.json").write_text(json.dumps([{"messages": log}]))
    assert em.audit("log.json", "experiment.json").conversations["tact"].tolist() == [2]


def test_a_regression_keeps_the_score_that_it_missed(cli, server):
    server.other = by_the_agents_word
    scores = {"tact": {"rubric": "Is tactful", "min": 5}}
    write_experiment(AGENT, judge=server.model, scenarios=[SCRIPT | {"name": "s"}], scores=scores)
    (case,) = em.run(".").outcomes["case_id"]
    assert cli("replay", case, "--save", "saved.yaml").returncode < 2
    assert "rubric: Is tactful" in Path("saved.yaml").read_text()


def test_a_resumed_run_asks_again_for_a_score_that_its_verdict_needs(server):
    server.other = lambda request: failure(400, "no")
    scores = {"tact": {"rubric": "Is tactful", "min": 3}}
    write_experiment(AGENT, judge=server.model, scenarios=[SCRIPT | {"name": "s"}], scores=scores)
    assert em.run(".").gate().exit_code == 2
    server.other = by_the_agents_word
    assert em.run(".", resume=True).conversations[["verdict", "tact"]].to_numpy().tolist() == [["pass", 4]]


@pytest.mark.slow
@pytest.mark.parametrize(("cells", "repeat"), [(1, 4), (6, 1), (5, 3)])
def test_intervals_cover_a_skewed_score(cells, repeat):
    random, chances, covered = np.random.default_rng(0), [0.05, 0.05, 0.05, 0.15, 0.7], np.zeros(2)
    for _ in range(150):
        draws = random.choice(np.arange(1.0, 6), (2, cells * repeat), p=chances)
        sides = [pd.DataFrame({"cell": np.arange(len(values)) % cells, "value": values}) for values in draws]
        mean = mean_of(sides[0], 4)
        covered += [mean.low <= 4.4 <= mean.high, not paired_difference(*sides, 4).excludes_zero]
    assert (covered / 150).min() >= 0.93
