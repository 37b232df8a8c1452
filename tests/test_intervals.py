import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

from evalmatrix.stats.intervals import exact_interval
from evalmatrix.stats.paired import Pairing, adjusted_p


@pytest.mark.parametrize("trials", [1, 5, 12, 60, 600])
def test_the_interval_covers_every_true_rate_and_lies_inside_clopper_pearsons(trials):
    counts, rates = np.arange(trials + 1), np.linspace(0, 1, 1001)[:, None]
    low, high = exact_interval(counts, trials)
    coverage = (stats.binom.pmf(counts, trials, rates) * ((low <= rates + 1e-9) & (rates - 1e-9 <= high))).sum(axis=1)
    assert coverage.min() >= 0.95 - 1e-6
    outer_low, outer_high = proportion_confint(counts, trials, method="beta")
    assert (low >= outer_low - 1e-9).all()
    assert (high <= outer_high + 1e-9).all()
    assert (high - low).mean() < (outer_high - outer_low).mean()


def sides(both, gains, losses, neither):
    base = np.repeat([1, 0, 1, 0], [both, gains, losses, neither])
    new = np.repeat([1, 1, 0, 0], [both, gains, losses, neither])
    return (base, 1 + 0 * base), (new, 1 + 0 * new)


def test_with_one_attempt_a_cell_the_interval_ends_at_zero_where_mcnemars_test_does():
    p = 2 * stats.norm.sf((16 - 5) / np.sqrt(16 + 5))
    assert Pairing.of(*sides(60, 5, 16, 19)).interval(p).high == pytest.approx(0, abs=1e-8)


def test_all_passes_on_both_sides_still_leave_doubt():
    interval = Pairing.of(*sides(20, 0, 0, 0)).interval()
    assert interval.high == pytest.approx(1 - proportion_confint(20, 20, method="wilson")[0])
    assert interval.low == pytest.approx(-interval.high)


def test_the_difference_is_covered_with_unequal_attempts():
    random, hits = np.random.default_rng(0), 0
    for _ in range(300):
        base, new = np.full(6, 50), np.array([1, 2, 3, 4, 5, 6])
        interval = Pairing.of((random.binomial(base, 0.98), base), (random.binomial(new, 0.68), new)).interval()
        hits += interval.low <= -0.3 <= interval.high
    assert hits >= 0.92 * 300


def test_the_detectable_drop_is_shown_four_times_in_five():
    random, attempts = np.random.default_rng(0), np.full(20, 10)

    def pairing(rate):
        return Pairing.of((random.binomial(attempts, 0.9), attempts), (random.binomial(attempts, rate), attempts))

    drop = np.mean([pairing(0.9).detectable_drop(0.9) for _ in range(50)])
    assert 0.7 < np.mean([pairing(0.9 - drop).interval().high < 0 for _ in range(300)]) < 0.9


@pytest.mark.parametrize("table", [[[5, 0], [0, 5]], [[18, 2], [11, 12]], [[900, 100], [870, 130]]])
def test_one_test_is_fishers_and_tests_that_could_show_nothing_cost_nothing(table):
    counts = np.array(table)
    first, second = ((np.array([row[0] / row.sum(), 1, 1]), np.array([row.sum(), 9, 9])) for row in counts)
    exact = stats.fisher_exact(table, alternative="greater").pvalue
    assert adjusted_p(first, second) == pytest.approx([exact, 1, 1])


def test_like_tests_share_the_error_rate():
    trials = np.full(3, 5)
    assert adjusted_p((np.ones(3), trials), (np.zeros(3), trials)) == pytest.approx([3 / 252] * 3)
