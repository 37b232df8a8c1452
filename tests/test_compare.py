import json
from pathlib import Path

import pytest
from synthetic import CRITERIA, stored

from evalmatrix.errors import InputError


def always(case):
    return 1


@pytest.mark.parametrize(
    ("before", "after", "repeat", "decision", "code"),
    [
        (0.95, 0.6, 50, "regressed", 1),
        (0.6, 0.95, 50, "improved", 0),
        (1, 1, 50, "equivalent", 0),
        (1, 1, 5, "inconclusive", 2),
    ],
)
def test_each_decision_and_its_exit_code(before, after, repeat, decision, code):
    base = stored(lambda case: before, repeat=repeat)
    result = base.compare(stored(lambda case: after, repeat=repeat, seed=1))
    comparison = result.to_dict()
    assert (comparison["decision"], result.exit_code) == (decision, code)
    assert comparison["difference"]["low"] < after - before < comparison["difference"]["high"]


def test_too_little_data_can_be_allowed_and_the_baseline_can_be_another_store(cli):
    stored(always, store=Path("main.duckdb"))
    stored(always)
    done = cli("compare", "main.duckdb", "--allow-inconclusive")
    assert done.returncode == 0
    assert done.stdout.splitlines()[-1].startswith("inconclusive: ")


def test_a_collapse_is_a_regression_though_the_total_is_unchanged():
    names = "abcdefghijk"
    base = stored(lambda case: case.cell.scenario.name == "a" or case.attempt > 0, names, repeat=10)
    new = stored(lambda case: case.cell.scenario.name != "a", names, repeat=10)
    comparison = base.compare(new)
    assert (comparison.decision, comparison.difference.estimate) == ("regressed", pytest.approx(0))
    assert comparison.reason.startswith("scenario a fell from 100% to 0%")
    for moved in (comparison.cells.iloc[0], comparison.criteria.iloc[0]):
        before, after = base.conversation(moved["base_case"]), new.conversation(moved["new_case"])
        assert (before.scenario, before.verdict, after.scenario, after.verdict) == ("a", "pass", "a", "fail")
    assert comparison.criteria["criterion_id"][0] == "unverified"


def test_a_collapse_on_few_attempts_is_not_called_equivalent():
    names = [str(number) for number in range(100)]
    comparison = stored(always, names, repeat=3).compare(stored(lambda c: c.cell.scenario.name != "7", names, repeat=3))
    assert comparison.difference.low > -0.05
    assert comparison.decision == "inconclusive"
    assert "scenario 7 fell" in comparison.reason


@pytest.mark.parametrize("gap", ["unknown", "missing"])
@pytest.mark.slow
def test_incomplete_coverage_gets_no_clean_bill_and_no_false_blame(gap):
    base = stored(lambda case: case.attempt >= 10, repeat=100)
    for chance in (lambda c: gap if c.attempt == 0 else 1, lambda c: 0 if c.attempt < 10 else gap, lambda c: gap):
        comparison = base.compare(stored(chance, repeat=100))
        assert (comparison.decision, comparison.gate(allow_inconclusive=True).exit_code) == ("inconclusive", 2)
        assert "unknown could make the difference" in comparison._repr_html_()
        json.dumps(comparison.to_dict(), allow_nan=False)
    assert base.compare(stored(lambda case: gap if case.attempt == 0 else 0.3, repeat=100)).decision == "regressed"


def test_leaving_out_a_scenario_gets_no_clean_bill():
    comparison = stored(always, repeat=100).compare(stored(always, "a", repeat=100))
    assert comparison.reason == "coverage is incomplete: the new side lacks 1 cell of the base"


def test_a_change_of_judge_user_or_criteria_is_told():
    reworded = {"name": "a", "criteria": [CRITERIA[0] | {"description": "Refunds"}, CRITERIA[1]]}
    base = stored(always, model="openai/one")
    assert base.compare(stored(always, judge="openai/one", user="openai/one")).warnings == []
    assert base.compare(stored(always, [reworded, "b"], model="openai/two")).warnings == [
        "the judge differs between the runs (openai/one, then openai/two)",
        "the user model differs between the runs (openai/one, then openai/two)",
        "the criteria differ between the runs: unverified",
    ]


def test_only_changes_that_could_move_a_paired_rate_are_told():
    base = stored(always, ["a", "b", "c"], personas=[{"name": "p"}])
    scenarios = [{"name": "a", "tags": ["x"], "min_pass_rate": 0.5}, {"name": "b", "script": ["Hello"]}]
    scenarios += [{"name": "c", "criteria": CRITERIA[:1]}, "d"]
    new = stored(always, scenarios, personas=[{"name": "p", "patience": 0.1}], max_turns=3, agent_concurrency=2)
    assert base.compare(new).warnings == [
        "`max_turns` differs between the runs",
        "the criteria differ between the runs: amount",
        "written differently in the two runs: persona p, scenario b",
        "the base lacks 1 cell of the new side, left out here",
    ]


def test_a_comparison_is_made_once_for_the_same_question():
    base, new = stored(always, repeat=5), stored(always, repeat=5)
    comparison = base.compare(new)
    assert new.gate(baseline=base) == comparison.gate()
    assert base.compare(new) is comparison
    assert (comparison.decision, base.compare(new, margin=0.5).decision) == ("inconclusive", "equivalent")


def test_two_agents_of_one_run(cli):
    results = stored(lambda case: case.cell.agent == "v1", agents={"v1": "a:b", "v2": "a:c"}, repeat=5)
    assert results.compare(agents=("v2", "v1")).decision == "improved"
    done = cli("compare", results.run_id[:8], "--agents", "v1", "v2", "--json")
    assert (json.loads(done.stdout)["decision"], done.returncode) == ("regressed", 1)


def test_what_cannot_be_compared_is_refused():
    results = stored(always)
    for arguments, message in (
        ({}, "both sides are run"),
        ({"other": "nowhere.duckdb"}, "no store at nowhere.duckdb"),
        ({"other": stored(always, "xy")}, "no scenario in common"),
        ({"agents": ("agent", "agnet")}, "Did you mean 'agent'"),
        ({"other": "latest", "margin": 5}, "such as 0.05"),
    ):
        with pytest.raises(InputError, match=message):
            results.compare(**arguments)


@pytest.mark.slow
def test_a_baseline_replaces_all_must_pass_but_not_a_minimum():
    def flawed(case):
        return case.attempt >= 10

    base, new = stored(flawed, repeat=100), stored(always, repeat=100)
    same = stored(flawed, repeat=100)
    assert same.gate().exit_code == 1
    assert same.gate(baseline=base, margin=0.1).exit_code == 0
    assert same.gate(0.95, base, margin=0.1).exit_code == 1
    assert same.gate(0.5, new.run_id).exit_code == 1
    own = stored(flawed, [{"name": "a", "min_pass_rate": 0.85}, "b"], repeat=100)
    assert own.gate(baseline=base, margin=0.1).exit_code == 0


def test_a_failing_scenario_that_the_baseline_lacks_does_not_pass():
    gate = stored(lambda c: c.cell.scenario.name != "c", "abc", repeat=50).gate(baseline=stored(always, repeat=50))
    assert (gate.exit_code, gate.reason.partition(":")[0]) == (
        2,
        "50 of 150 cases failed; 50 cases that the baseline lacks did not pass",
    )
