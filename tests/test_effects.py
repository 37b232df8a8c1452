import shlex

import pytest
from synthetic import experiment, stored

from evalmatrix.spec.sweep import parse_sweep_options


def impatient(case):
    return case.cell.persona.patience >= 0.35


def effects_of(results):
    return {effect.trait: effect for effect in results.analyze().effects}


def test_a_step_is_found_with_its_level_its_criterion_and_its_scenarios():
    def chance(case):
        return case.cell.scenario.name == "b" or impatient(case)

    analysis = stored(chance, sweep={"patience": "0:1:0.1", "politeness": [0, 1]}, repeat=5).analyze()
    patience, politeness = analysis.effects
    assert 0 < patience.low < patience.estimate == 0.5 < patience.high
    assert (patience.threshold.level, patience.threshold.fails, patience.scenarios) == (0.35, "below", ["a"])
    assert analysis.findings[0].startswith("With patience below 0.35 (0.3 to 0.4) the agent breaks 'unverified'")
    assert politeness.low < politeness.estimate == 0 < politeness.high
    assert not politeness.significant


def test_each_agent_has_its_own_effect():
    agents = {"old": "shop:Old", "new": "shop:New"}
    results = stored(
        lambda c: c.cell.agent == "old" or not impatient(c), agents=agents, sweep={"patience": [0, 1]}, repeat=8
    )
    assert {e.agent: (e.estimate, e.significant) for e in results.analyze().effects} == {
        "old": (0, False),
        "new": (-1, True),
    }


def test_a_dip_in_the_middle_is_an_effect_though_the_ends_agree():
    results = stored(lambda case: case.cell.persona.patience != 0.5, sweep={"patience": [0, 0.5, 1]}, repeat=15)
    effect = effects_of(results)["patience"]
    assert (effect.estimate, effect.significant) == (0, True)


def test_unknown_cases_in_a_hard_scenario_make_no_effect():
    def chance(case):
        return case.cell.scenario.name == "a" or ("unknown" if impatient(case) else 0)

    effect = effects_of(stored(chance, sweep={"patience": "0:1:0.25"}, repeat=20))["patience"]
    assert (effect.estimate, effect.significant, effect.unknown, effect.worst, effect.best) == (0, False, 20, 0, 0.5)


def test_a_sample_finds_the_one_trait_that_matters():
    effects = effects_of(stored(impatient, sweep={"sample": 40}, repeat=10))
    assert [name for name, effect in effects.items() if effect.significant] == ["patience"]
    assert effects["patience"].low > 0
    assert effects["patience"].threshold.level == pytest.approx(0.35, abs=0.025)


def test_a_categorical_field_is_compared_from_its_best_level_to_its_worst():
    sweep = {"communication_style": ["formal", "terse", "verbose"]}
    effect = effects_of(stored(lambda c: c.cell.persona.communication_style != "terse", sweep=sweep, repeat=8))
    style = effect["communication_style"]
    assert (style.to_level, style.estimate, style.significant, style.threshold) == ("terse", -1, True, None)


def test_written_personas_give_the_sweep_to_run_and_no_effect():
    personas = [{"name": "p", "patience": 0.1, "politeness": 0.2}, {"name": "q", "patience": 0.9, "politeness": 0.8}]
    analysis = stored(impatient, personas=personas, repeat=10).analyze()
    assert analysis.effects == []
    assert analysis.confounded.options in analysis.findings[0]
    sweep = parse_sweep_options(shlex.split(analysis.confounded.options)[1::2], None, None)
    assert list(experiment(sweep=sweep).sweep) == ["patience", "politeness"]


@pytest.mark.parametrize(("background", "estimates"), [("", [1]), ("A lawyer", [])])
def test_written_personas_are_a_sweep_only_if_nothing_else_differs(background, estimates):
    personas = [{"name": "p", "patience": 0.1}, {"name": "q", "patience": 0.9, "background": background}]
    assert [effect.estimate for effect in stored(impatient, personas=personas).analyze().effects] == estimates


def crossed(case):
    return (case.cell.persona.patience < 0.5) == (case.cell.persona.politeness < 0.5)


@pytest.mark.parametrize(
    ("sweep", "repeat"),
    [({"patience": [0, 1], "politeness": [0, 1]}, 4), ({"sample": 60}, 1)],
    ids=["grid", "sample"],
)
def test_two_traits_that_matter_only_together_are_found(sweep, repeat):
    analysis = stored(crossed, sweep=sweep, repeat=repeat).analyze()
    assert not any(effect.significant for effect in analysis.effects)
    corners = {tuple((name, *side) for name, side in found.where.items()) for found in analysis.interactions}
    assert corners == {
        (("patience", "below"), ("politeness", "above")),
        (("patience", "above"), ("politeness", "below")),
    }
    assert all((f.both, f.only_first, f.only_second, f.neither) == (0, 1, 1, 0) for f in analysis.interactions)
    assert "together the agent passes 0%, against 100% with only the first" in analysis.findings[0]
    assert any(line.startswith("No effect of patience alone is shown") for line in analysis.findings)


def test_a_corner_in_one_scenario_is_one_finding_with_that_scenario():
    def chance(case):
        persona = case.cell.persona
        return not (case.cell.scenario.name == "b" and persona.patience < 0.3 and persona.language == "German")

    sweep = {"patience": "0:1:0.25", "language": ["English", "German", "Welsh"]}
    (found,) = stored(chance, sweep=sweep, repeat=5).analyze().to_dict()["interactions"]
    assert found["where"] == {"patience": {"below": 0.375}, "language": {"values": ["German"]}}
    assert (found["scenarios"], found["both"], found["neither"]) == (["b"], 0, 1)


def test_one_trait_or_two_that_add_up_do_not_matter_together():
    def chance(case):
        persona = case.cell.persona
        return impatient(case) if case.cell.agent == "one" else 0.1 + 0.4 * (persona.patience + persona.politeness)

    agents, sweep = {"one": "shop:Old", "sum": "shop:New"}, {"patience": [0, 1], "politeness": [0, 1]}
    analysis = stored(chance, agents=agents, sweep=sweep, repeat=100).analyze()
    assert sum(effect.significant for effect in analysis.effects) == 3
    assert analysis.interactions == []


def test_each_group_has_its_own_pass_hat_k(cli):
    def chance(case):
        return {"a": True, "b": case.attempt < 2, "c": "unknown"}[case.cell.scenario.name]

    results = stored(chance, ("a", "b", {"name": "c", "tags": ["x", "y"]}), repeat=4)
    table = results.analyze("scenario").group_reliability.query("k == 2")
    assert dict(zip(table["scenario"], table["pass_hat_k"], strict=True)) == {"a": 1, "b": pytest.approx(1 / 6)}
    assert results.analyze(["tag", "patience"]).group_reliability["k"].max() == 4
    printed = cli("analyze", "--by", "scenario").stdout.partition("pass^k (all k pass) by scenario")[2]
    assert printed.index("0.167") < printed.index("1.000")
