import numpy as np
import pytest

import evalmatrix as em
from evalmatrix import Experiment
from evalmatrix.errors import InputError
from evalmatrix.spec.dimensions import dimensions_of, persona_at
from evalmatrix.spec.matrix import cells_of
from evalmatrix.spec.sweep import parse_sweep_options

SCENARIO = {
    "name": "s",
    "script": ["Hi"],
    "criteria": [{"type": "must_happen", "description": "Greets", "check": {"says": "hi"}}],
}


def experiment(sweep, **settings):
    return Experiment(agent=lambda messages: "hi", scenarios=[SCENARIO], sweep=sweep, **settings)


def personas(sweep, **settings):
    return [cell.persona for cell in cells_of(experiment(sweep, **settings))]


@pytest.mark.parametrize(
    "axis",
    [
        "0:1:0.1",
        " 0 : 1 : .1",
        {"from": 0, "to": 1, "step": 0.1},
        {"step": 0.1},
        np.linspace(0, 1, 11),
        "0,.1,.2,.3,.4,.5,.6,.7,.8,.9,1",
    ],
)
def test_every_way_to_write_levels_gives_the_same_personas(axis):
    assert [persona.name for persona in personas({"patience": axis})] == [
        f"neutral[patience={n / 10}]" for n in range(11)
    ]


def test_a_grid_crosses_traits_and_categories_and_keeps_the_rest_of_the_persona():
    written = [{"name": "wary", "politeness": 0.9, "traits": {"trust": 0.5}}]
    swept = personas({"trust": [0, 1], "communication_style": ["terse", "formal"]}, personas=written)
    assert {(p.traits["trust"], p.communication_style, p.politeness) for p in swept} == {
        (trust, style, 0.9) for trust in (0, 1) for style in ("terse", "formal")
    }
    assert swept == personas({"communication_style": ["terse", "formal"], "trust": [0, 1]}, personas=written)


def test_a_sample_is_seeded_and_fills_the_space():
    sample = personas({"sample": 40, "seed": 3})
    levels = np.array([list(persona.levels.values()) for persona in sample])
    assert np.abs(np.sort(levels, axis=0) - (np.arange(40)[:, None] + 0.5) / 40).max() < 1 / 40
    assert np.abs(np.corrcoef(levels.T) - np.eye(4)).max() < 0.15
    assert sample != personas({"sample": 40, "seed": 4})
    assert sample[0].name == "neutral[assertiveness=0.535,patience=0.055,politeness=0.079,technical_level=0.808]"


def test_a_sample_of_few_levels_has_no_duplicates():
    assert len({p.name for p in personas({"sample": 8, "patience": [0, 0.5, 1], "politeness": [0, 0.5, 1]})}) == 8


def test_options_give_the_sweep_that_a_file_would():
    options = parse_sweep_options(["patience=0.1,0.5", "politeness=0:1"], 5, 2)
    assert options == experiment({"patience": [0.1, 0.5], "politeness": {}, "sample": 5, "seed": 2}).sweep


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"patiense": [0.1]}, "Did you mean 'patience'"),
        ({"patience": [0.1, 1.5]}, "from 0 to 1, not 1.5"),
        ({"patience": [True]}, "not True"),
        ({"patience": ["nan"]}, "not 'nan'"),
        ({"patience": [0.1, 0.10]}, "0.1 twice"),
        ({"patience": []}, "no levels"),
        ({"patience": 60.1}, "in quotes"),
        ({"patience": "1:0:0.1"}, "must rise"),
        ({"patience": "0:1:0"}, "the step"),
        ({"patience": "0:1"}, "needs a `step`"),
        ({"patience": {"form": 0}}, "Did you mean 'from'"),
        ({"communication_style": ["formel"]}, "Did you mean 'formal'"),
        ({"emotional_arc": [0.5]}, "must be text"),
        ({"patience": [0, 1], "sample": 3}, "from 2 combinations"),
        ({"patience": [0, 1], "seed": 3}, "no use without"),
        ({"sample": 0}, "whole number"),
        (["patience"], "expected traits"),
    ],
)
def test_a_bad_sweep_is_refused_with_its_cause(sweep, message):
    with pytest.raises(ValueError, match=message):
        experiment(sweep)


@pytest.mark.parametrize("options", [["patience"], ["patience=high"], ["patience=0", "patience=1"], ["patience="]])
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match="--sweep"):
        parse_sweep_options(options, None, None)


def test_a_sample_on_the_command_line_keeps_the_files_traits(cli):
    cli("init", ".")
    with open("experiment.yaml", "a") as file:
        file.write("sweep: {patience: 0:1:0.1}\n")
    cli("run", ".", "--sample", 3, "--seed", 0, "--filter", "hurried", "--filter", "too-late")
    coverage = em.load().coverage
    assert (coverage["patience"].nunique(), set(coverage["politeness"])) == (3, {0.4})


PLAN = {"plan": {"values": {"free": "pays nothing", "pro": "pays monthly"}}}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sweep": {"plan": ["fre"]}}, "Did you mean 'free'"),
        ({"sweep": {"plan": "0:1:0.5"}}, "no value 0.0"),
        ({"sweep": {"typos": [0.5]}}, "no value 0.5"),
        ({"sweep": {"habits": ["none", "typo"]}}, "Did you mean 'typos'"),
        ({"sweep": {"habits": ["none", "typos"], "typos": ["on"]}}, "not both"),
        ({"personas": [{"name": "p", "habits": ["shouts"]}]}, "unknown habit 'shouts'"),
        ({"personas": [{"name": "p", "habits": ["typos"], "traits": {"typos": 1}}]}, "is a trait here"),
        ({"personas": [{"name": "p", "traits": {"plan": 0.5}}]}, "no value 0.5"),
        ({"personas": [{"name": "p", "traits": {"trust": "high"}}]}, "a number from 0 to 1"),
        ({"personas": [{"name": "p", "traits": {"trust": 2}}]}, "1"),
        ({"habits": {"plan": "plans"}}, "cannot be named"),
        ({"habits": {"verdict": "judges"}}, "result column"),
        ({"traits": {"plan": {"values": ["1", "2"]}}}, "words or phrases"),
        ({"traits": {"plan": {"low": "cheap"}}}, "both `low` and `high`"),
    ],
)
def test_a_mistaken_habit_or_value_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        experiment(**{"sweep": {}, "traits": PLAN} | keys)


def test_a_sample_covers_declared_traits_and_a_trait_may_have_a_habits_name():
    sample = personas({"sample": 10}, traits=PLAN | {"typos": {"low": "exact", "high": "sloppy"}})
    assert sorted(p.traits["plan"] for p in sample) == ["free"] * 5 + ["pro"] * 5
    assert len({p.traits["typos"] for p in sample}) == 10 and not any(p.habits for p in sample)


def test_dimensions_are_listed_narrowed_and_played():
    written = [{"name": "a", "language": "Dutch", "habits": ["typos"]}, {"name": "b", "language": "Thai"}]
    made = experiment({"patience": "0.2:0.6:0.2", "typos": [False, True]}, traits=PLAN, personas=written)
    every = dimensions_of(made)
    assert [every[name].values for name in ("patience", "plan", "language", "piecemeal")] == [
        (),
        ("free", "pro"),
        ("Dutch", "Thai"),
        ("off", "on"),
    ]
    assert [(d.name, d.kind, d.low, d.high) for d in dimensions_of(made, swept=True).values()] == [
        ("patience", "trait", 0.2, 0.6),
        ("typos", "habit", 0, 1),
    ]
    point = persona_at(made.personas[0], {"patience": 0.1, "plan": "pro", "typos": "off", "piecemeal": "on"}, every)
    assert (point.patience, point.traits, point.habits, point.language) == (
        0.1,
        {"plan": "pro"},
        ["piecemeal"],
        "Dutch",
    )


@pytest.mark.parametrize(
    ("sweep", "name", "levels"),
    [({"typos": "off,on"}, "typos", ("off", "on")), ({"habits": [[], ["typos"]]}, "habits", ("none", "typos"))],
)
def test_habits_languages_and_categorical_traits_are_stored_and_analyzed(sweep, name, levels):
    results = em.run(
        em.Experiment(
            agent=lambda messages: messages[0]["content"],
            user=lambda persona, scenario, messages: "hlelo [END]" if persona.habits else "hi [END]",
            scenarios=[SCENARIO | {"script": None, "goal": "Greet"}],
            traits=PLAN,
            sweep=sweep | {"plan": "free,pro", "language": ["Dutch", "Thai"]},
            repeat=4,
        )
    )
    assert results.conversations.groupby(["typos", "habits", "plan", "language"]).size().tolist() == [4] * 8
    analysis = results.analyze(by=["typos", "habits", "plan", "language"])
    assert analysis.groups.groupby("typos")["passed"].sum().to_dict() == {"off": 16, "on": 0}
    assert {effect.trait for effect in analysis.effects} == {name, "plan", "language"}
    assert [(e.trait, e.from_level, e.to_level) for e in analysis.effects if e.significant] == [(name, *levels)]
