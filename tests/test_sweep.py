import numpy as np
import pytest

import evalmatrix as em
from evalmatrix import Experiment
from evalmatrix.errors import InputError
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
