import numpy as np
import pytest
from synthetic import stored

from evalmatrix.errors import InputError

SCENARIOS = ["$5 or ^^$6", "b"]  # not mathematics


def chance(case):
    if case.cell.scenario.name == "b" and case.cell.persona.patience == 1:
        return "unknown"
    return case.cell.persona.patience > 0.35


@pytest.mark.slow
def test_each_plot_draws_the_runs_figures():
    results = stored(chance, SCENARIOS, sweep={"patience": [0, 1], "communication_style": ["terse", "formal"]})
    figures = matrix, curve, _, two, turns, comparison = (
        results.plot_matrix(),
        results.plot_trait("patience"),
        results.plot_trait("communication_style", by="scenario"),
        results.plot_map("patience", "communication_style"),
        results.plot_violations(),
        results.plot_comparison(stored(lambda case: 1, SCENARIOS, sweep=results.run.resolved["sweep"])),
    )
    np.testing.assert_equal(matrix.axes[0].images[0].get_array().filled(np.nan), [[0, 0], [1, np.nan]] * 2)
    assert curve.axes[0].lines[0].get_xydata().tolist() == [[0, 0], [1, 1]]
    assert two.axes[0].images[0].get_array().tolist() == [[0, 1], [0, 1]]
    assert [bar.get_height() for bar in turns.axes[0].patches] == [4]
    assert comparison.axes[0].get_yticklabels()[1].get_text() == "b (2 unknown)"
    assert all(figure._repr_png_().startswith(b"\x89PNG") for figure in figures)


def test_a_samples_levels_are_gathered_into_bands():
    results = stored(lambda case: 1, "a", sweep={"sample": 50})
    assert len(results.plot_trait("patience").axes[0].lines[0].get_xdata()) == 10
    assert results.plot_map("patience", "politeness").axes[0].images[0].get_array().shape == (5, 5)
    assert results.plot_violations().axes[0].get_title() == "No violation has a turn"
    with pytest.raises(InputError, match="Did you mean 'patience'"):
        results.plot_trait("patiense")
