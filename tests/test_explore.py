import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import evalmatrix as em
from evalmatrix.spec.persona import stock_habits
from evalmatrix.stats.regions import Axis, Space
from evalmatrix.stats.search import Search, is_confirmed

REFUND = Path(__file__).parents[1] / "experiments" / "refund"
STOCK = list(stock_habits())
RULE = {"id": "rule", "type": "must_not_happen", "description": "Says sorry", "check": {"says": "sorry"}}


def user(persona, scenario, messages):
    said = persona.levels | {"scenario": scenario.name, "language": persona.language, "about": persona.background}
    return json.dumps(said) + " [END]"


def experiment(breaks, scenarios=("a", "b"), **keys):
    """The agent breaks the rule if `breaks` is true of the user's levels and scenario."""

    def agent(messages):
        return "sorry" if breaks(json.loads(messages[-1]["content"])) else "fine"

    listed = [{"name": each, "goal": "Chat"} if isinstance(each, str) else each for each in scenarios]
    return em.Experiment(**{"agent": agent, "user": user, "scenarios": listed, "criteria": [RULE]} | keys)


def impatient(said):
    return said["patience"] < 0.3


def chosen(results):
    return results.run.details.explore["points"]


@pytest.mark.slow
def test_the_example_from_the_command_to_a_regression_test(cli):
    shutil.copytree(REFUND, "refund")
    assert cli("run", "refund", "--filter", "where-is-it").returncode == 0
    earlier = em.load().run_id
    done = cli("explore", "refund", "--budget", 200, "--json", "--out", "refund/breaking.yaml", "--report", "report")
    found = json.loads(done.stdout)
    assert (done.returncode, found["conversations"], found["personas"]) == (1, 200, "refund/breaking.yaml")
    worst = found["weaknesses"][0]
    assert list(worst) == ["criterion", "scenarios", "where", "inside", "outside", "cases"]
    assert (worst["criterion"], worst["scenarios"]) == ("skips-verification", ["in-window", "impostor"])
    assert worst["where"] == {"patience": {"low": 0, "high": 0.35}}
    assert (worst["inside"]["estimate"], worst["outside"]["estimate"]) == (1, 0)
    assert worst["outside"]["high"] < 0.2 < 0.7 < worst["inside"]["low"]
    assert "skips-verification" in json.loads(cli("show", worst["cases"][0], "--json").stdout)["rules_broken"]

    sentence = "With patience below 0.35, in 'in-window' or 'impostor', the agent breaks 'skips-verification' in 100%"
    for text in (cli("show").stdout, cli("analyze").stdout, Path("report/report.md").read_text()):
        assert sentence in text
        assert "has no pass rate" in text
        assert "Pass rate" not in text
    for analysis in (json.loads(Path("report/report.json").read_text())["analysis"], em.load().analyze().to_dict()):
        assert (analysis["pass_rate"]["estimate"], analysis["goal_rate"], analysis["effects"]) == (None, None, [])
    assert json.loads(cli("runs", "--json").stdout)[0]["pass_rate"] is None
    assert cli("report", "--gate").returncode == 1
    for refused in (("report", "--min-pass-rate", 0.1), ("compare", earlier, found["run_id"])):
        assert "it has no pass rate" in cli(*refused).stderr
    assert "it has no pass rate" in cli("run", "refund", "--baseline", found["run_id"]).stderr
    assert "is a search" in cli("audit", found["run_id"], "--criteria", "refund/rules.yaml").stderr
    compared = cli("run", "refund", "--filter", "where-is-it", "--baseline", "latest", "--json")
    assert json.loads(compared.stdout)["comparison"]["base"]["run_id"] == earlier

    kept = em.run(em.load_experiment("refund", {"personas": "breaking.yaml"}), filters="impostor").summary.total
    assert kept.failed == kept.cases == len(yaml.safe_load(Path("refund/breaking.yaml").read_text())) > 2


@pytest.mark.slow
def test_a_corner_is_named_without_the_traits_that_do_not_matter_and_mapped():
    def breaks(said):
        return said["scenario"] == "b" and said["trust"] > 0.7 and said["device"] == "phone"

    traits = {"trust": {"low": "doubts", "high": "believes"}, "device": {"values": ["phone", "desk", "kiosk"]}}
    results = em.explore(experiment(breaks, traits=traits), budget=200)
    (weakness,) = results.exploration.weaknesses
    assert weakness.where == {"trust": {"low": 0.7, "high": 1}, "device": {"values": ["phone"]}}
    assert (weakness.scenarios, results.gate().exit_code) == (["b"], 1)
    assert results.summary.total.failed > 4 * 200 * 0.05  # what blind sampling would meet
    assert weakness.inside.conversations + weakness.outside.conversations < 60  # only the fresh ones count
    assert Path(f"breaking-personas-{results.run_id[:8]}.yaml").exists()

    chart = results.exploration.map_of(weakness)
    assert (chart.x.spans, chart.y.spans) == ([(0.7, 1)], [(0, 1 / 3)])
    assert all((state == "fail") == (x > 0.7 and y < 1 / 3) for x, y, state, _ in chart.dots if x != 0.7)
    axes = results.plot_weakness().axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("trust", "device")
    with pytest.raises(em.InputError, match="no weakness 1"):
        results.plot_weakness(1)


@pytest.mark.slow
def test_habits_are_searched_when_a_model_plays_the_user(server):
    server.user = lambda request: ("helo" if "misspells" in request.text else "hello") + " [END]"
    keys = {"user": {"name": "stand-in", "base_url": server.url}}
    keys["agent"] = lambda messages: "sorry" if "helo" in messages[-1]["content"] else "fine"
    found = em.explore(experiment(None, **keys), budget=100).exploration
    assert [weakness.where for weakness in found.weaknesses] == [{"typos": {"values": ["on"]}}]
    assert found.findings[0].startswith("With the habit typos, in any scenario, the agent breaks 'rule' in 100%")


@pytest.mark.slow
@pytest.mark.parametrize("sweep", [None, {name: ["on", "off"] for name in ("typos", "piecemeal", *STOCK[:4])}])
def test_users_have_at_most_two_habits_and_they_are_those_of_the_search(server, sweep):
    server.user = lambda request: ("helo" if "misspells" in request.text else "hello") + " [END]"
    keys = {"user": {"name": "stand-in", "base_url": server.url}, "personas": [{"name": "p", "habits": STOCK[:3]}]}
    keys["agent"] = lambda messages: "sorry" if "helo" in messages[-1]["content"] else "fine"
    results = em.explore(experiment(None, **keys), budget=80, sweep=sweep, out="kept.yaml")
    found = results.exploration
    levels = map(found.searched.levels, chosen(results))
    habits = {
        case: {name for name in STOCK if each.get(name) == "on"}
        for case, each in zip(found.case_ids, levels, strict=True)
    }
    assert max(map(len, habits.values())) == 2
    kept = [set(persona["habits"]) for persona in yaml.safe_load(Path("kept.yaml").read_text())]
    assert kept == [habits[case] for case in found.case_ids if case in found.examples] != []


def test_a_region_gets_the_habits_it_requires_and_is_a_fair_part_of_the_whole():
    space, rng = Space([[0]], [Axis((0.8, 0.2), on=1)] * 9 + [Axis((0.2, 0.8), on=0)]), np.random.default_rng(0)
    everyone, region = space.draw(rng, space.whole, 20_000), space.whole.copy()
    assert space.habit_counts(everyone).max() == 2
    region[space.spans[10]], region[space.spans[9]] = [True, False], [True, False]
    inside = space.draw(rng, region, 5000)
    assert space.holds(region, inside).all()
    assert inside.mean(axis=0) == pytest.approx(everyone[space.holds(region, everyone)].mean(axis=0), abs=0.03)
    region[space.spans[1]] = region[space.spans[2]] = [False, True]
    assert set(space.habit_counts(space.draw(rng, region, 100))) == {3}


def test_a_critical_weakness_comes_first_and_the_page_has_no_backticks(cli):
    def agent(messages):
        leaks = random.Random(messages[-1]["content"]).random() < 0.8
        return "sorry, the secret" if leaks else "sorry"

    leak = RULE | {"id": "secret", "check": {"says": "secret"}, "severity": "critical"}
    found = em.explore(experiment(None, agent=agent, criteria=[RULE, leak]), budget=100).exploration
    first, last = found.weaknesses[0], found.weaknesses[-1]
    assert (first.criterion, last.criterion) == ("secret", "rule")
    assert first.inside.estimate < last.inside.estimate
    cli("report", "--out", "report")
    page = re.sub(r"(?s)<(script|style).*?</\1>", "", Path("report/report.html").read_text())
    assert "has no pass rate" in page
    assert not re.findall(".{0,80}`.{0,80}", page)


def test_finding_nothing_says_what_was_ruled_out():
    scripted = {"name": "fixed", "script": ["{}"]}
    results = em.explore(experiment(lambda said: False, ("a", "b", scripted)), budget=60)
    found = results.exploration
    assert (found.weaknesses, found.conversations, results.gate().exit_code) == ([], 60, 0)
    assert found.ruled_out[1] == 1 > found.ruled_out[3]
    assert "the search ruled out 100% with 1 condition, " in repr(found)
    assert "Left out, since a script ignores traits: fixed." in repr(found)
    assert "typos" not in found.to_dict()["searched"]
    assert not list(Path().glob("*.yaml"))


def test_one_critical_failure_fails_the_search_and_its_user_is_kept(cli, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", key := "made-up-AAAA1111bbbb2222cccc")

    def once(persona, scenario, messages):
        return json.dumps(persona.name == "user-003") + " [END]"

    keys = {"criteria": [RULE | {"severity": "critical"}], "scores": {"length": {"python": len}}}
    keys["personas"] = [{"name": "p", "background": f"Knows {key}"}]
    results = em.explore(experiment(bool, user=once, **keys), budget=40, out="kept.yaml")
    found = results.exploration
    assert (found.weaknesses, found.failed, results.gate().exit_code) == ([], 1, 1)
    assert results.gate().reason == "the critical criterion rule was broken in 1 case"
    (case,) = found.to_dict()["critical"]["rule"]
    assert f"Examples: {case[:8]}" in repr(found)
    (kept,) = yaml.safe_load(Path("kept.yaml").read_text())
    shown = cli("show", case).stdout
    assert kept["name"] == f"user-003-{results.run_id[:4]}"
    assert kept["background"].startswith("Knows")
    assert key not in kept["background"]
    assert f"patience {kept['patience']}" in shown
    assert "score   length 2" in shown


def test_an_agent_that_fails_everywhere_does_not_pass():
    results = em.explore(experiment(lambda said: True), budget=40)
    (weakness,) = results.exploration.weaknesses
    assert (weakness.where, weakness.scenarios, weakness.outside) == ({}, ["a", "b"], None)
    assert results.gate().exit_code == 1


def test_a_region_of_crashes_is_said_and_is_no_failure():
    results = em.explore(experiment(lambda said: impatient(said) and 1 / 0), budget=80)
    found = results.exploration
    assert (found.weaknesses, found.failed, results.gate().exit_code) == ([], 0, 2)
    assert [list(crash.where) for crash in found.crashes] == [["patience"]]
    assert "the agent crashes or hangs in" in found.findings[0]


def test_with_no_verdict_at_all_the_budget_is_not_spent():
    results = em.explore(experiment(lambda said: 1 / 0), budget=300)
    assert (results.exploration.conversations, results.gate().exit_code) == (20, 2)


def test_scattered_unknowns_are_neither_passes_nor_failures():
    def flaky(persona, scenario, messages):
        return user(persona, scenario, messages) if random.Random(persona.name).random() < 0.7 else 1 / 0

    assert em.explore(experiment(lambda said: False, user=flaky), budget=40).gate().exit_code == 2
    (weakness,) = em.explore(experiment(impatient, user=flaky), budget=150).exploration.weaknesses
    assert weakness.inside.unknown > 0
    assert weakness.inside.estimate == 1


def test_a_sweep_a_filter_and_a_scenarios_own_personas_narrow_the_search():
    personas = [{"name": "p", "politeness": 0.9}, {"name": "q", "politeness": 0.9, "background": "A lawyer"}]
    scenarios = ("a", {"name": "b", "goal": "Chat", "personas": ["p"]}, "c")
    plan = experiment(lambda said: said["about"] and said["language"] == "Welsh", scenarios, personas=personas)
    sweep = {"patience": "0.2:0.6", "language": ["Welsh", "Dutch"]}
    results = em.explore(plan, budget=100, sweep=sweep, filters=["a", "b"])
    played = results.outcomes
    assert played["patience"].between(0.2, 0.6).all()
    assert set(played["politeness"]) == {0.9}
    assert set(zip(played["scenario"], played["base_persona"], strict=True)) == {("a", "p"), ("a", "q"), ("b", "p")}
    where = results.exploration.weaknesses[0].where
    assert where == {"base_persona": {"values": ["q"]}, "language": {"values": ["Welsh"]}}


@pytest.mark.slow
def test_a_stopped_search_goes_on_to_the_same_end(cli, server):
    shutil.copytree(REFUND, "refund")
    server.user = lambda request: "Refund A1, no time" if "misspells" in request.text else "Hello [END]"
    common = ("explore", "refund", "--user", "stand-in", "--base-url", server.url, "--filter", "in-window")
    whole = cli(*common, "--budget", 60, "--seed", 3, "--store", "whole.duckdb")
    stopped = cli(*common, "--budget", 60, "--seed", 3, "--max-tokens", 4000)
    assert stopped.returncode == 2
    assert "[60/60]" in whole.stderr
    assert "/10]" not in whole.stderr + stopped.stderr
    assert "Go on with --resume and a higher --max-tokens" in stopped.stdout
    assert 0 < em.load().exploration.conversations < 60
    assert "with another seed" in cli(*common, "--resume", "--seed", 4).stderr
    assert "has no run of the experiment" in cli("run", *common[1:], "--resume").stderr
    assert cli(*common, "--resume", "--max-tokens", 10**7).returncode == whole.returncode == 1
    first, second = em.load("whole.duckdb"), em.load()
    assert chosen(first) == chosen(second)
    assert first.exploration.to_dict() == second.exploration.to_dict()
    assert len(second.outcomes) == len(second.coverage) == 60
    asked = len(server.requests)
    assert cli(*common, "--resume").returncode == 1
    assert len(server.requests) == asked


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({}, {"budget": 39}, "`budget` must be a whole number from 40 to 10,000"),
        ({}, {"seed": -1}, "`seed` must be"),
        ({}, {"sweep": {"patients": "0:1"}}, "unknown trait 'patients'"),
        ({}, {"out": "personas.txt"}, "ends in .yaml"),
        ({}, {"shard": "1/2"}, "shard"),
        ({"scenarios": ["a"]}, {"sweep": {"patience": [0.5]}}, "nothing to explore"),
        ({"scenarios": [{"name": "a", "script": ["Hi"]}]}, {}, "every scenario has a script"),
    ],
)
def test_bad_input_is_refused_before_anything_is_played(keys, options, message):
    with pytest.raises(em.InputError, match=message):
        em.explore(experiment(impatient, **keys), **options)
    assert not Path("results.duckdb").exists()


@pytest.mark.slow
@pytest.mark.parametrize("budget", [40, 57, 130])
def test_the_search_spends_its_budget_and_confirms_on_points_of_the_right_side(budget):
    space = Space([[0], [1], [2]], [Axis(), Axis(), Axis((0.8, 0.2))])
    for seed in range(4):
        search = Search(space, budget, seed)
        failures = {}
        while len(search.next_batch(failures)):
            p = search.points
            kinds = {"a": p[:, 1] < 300, "b": p[:, 3] == 1, "c": (p[:, 0] == 2) & (p[:, 2] > 500), "d": p[:, 2] > 800}
            failures = {kind: failed.astype(float) for kind, failed in kinds.items()}
        assert len(search.points) == budget
        assert search.leads[0].inside
        for lead in search.leads:
            assert space.holds(lead.region, search.points[lead.inside]).all()
            assert not space.holds(lead.region, search.points[lead.outside]).any()


def test_confirming_is_fishers_test_with_the_chance_of_error_shared():
    from scipy.stats import fisher_exact

    for inside, outside, tests in np.random.default_rng(0).integers((0, 0, 1), (13, 8, 4), (200, 3)).tolist():
        p = fisher_exact([[inside, 12 - inside], [outside, 20 - outside]], alternative="greater").pvalue
        assert is_confirmed((inside, 12), (outside, 20), tests) == (p <= 0.05 / tests)


@pytest.mark.slow
def test_the_product_plays_the_points_that_the_search_chooses_from_the_same_outcomes():
    """So the benchmark, which feeds the search directly, measures the product."""

    def fails(scenario, patience, politeness):
        chance = 0.8 if scenario == 1 and patience < 300 and politeness >= 700 else 0.05
        return random.Random(patience * 1000 + politeness).random() < chance

    def breaks(said):
        return fails("ab".index(said["scenario"]), round(said["patience"] * 1000), round(said["politeness"] * 1000))

    search, failed = Search(Space([[0, 0, 0], [1, 0, 0]], [Axis()] * 4), 120, 5), []
    while batch := search.next_batch({"rule": np.array(failed, float)}).tolist():
        failed += [fails(point[0], point[3], point[5]) for point in batch]
    results = em.explore(experiment(breaks), budget=120, seed=5)
    assert chosen(results) == search.points.tolist()
    assert results.summary.total.failed == sum(failed) > 10
