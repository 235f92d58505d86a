import numpy as np
import pytest
from scipy import stats

from fluxnets.evaluation.bootstrap import draw_weights, interval, resampled_medians, resampled_nse

GROUPS = np.array([4, 4, 4, 0, 1, 7, 7, 9])


def test_neighbours_are_drawn_together_and_a_seed_fixes_the_draws():
    weights = draw_weights(GROUPS)
    assert (weights[:, :3] == weights[:, :1]).all() and (weights[:, 5] == weights[:, 6]).all()
    assert (weights[:, [0, 3, 4, 5, 7]].sum(axis=1) == 5).all()
    np.testing.assert_allclose(weights.mean(axis=0), 1, atol=0.08)
    assert (weights == draw_weights(GROUPS)).all() and (weights != draw_weights(GROUPS, seed=1)).any()


def test_weights_stand_for_repeated_sites():
    observed, predicted = np.random.default_rng(0).normal(size=(2, 8))
    weights = draw_weights(GROUPS, resamples=60)
    medians, nse = resampled_medians(observed, weights), resampled_nse(observed, predicted, weights)
    for row, counts in enumerate(weights):
        o, p = np.repeat(observed, counts), np.repeat(predicted, counts)
        assert medians[row] == pytest.approx(np.median(o))
        assert nse[row] == pytest.approx(1 - ((p - o) ** 2).sum() / ((o - o.mean()) ** 2).sum())


def test_the_interval_is_scipys_paired_percentile_interval():
    rng = np.random.default_rng(1)
    a = rng.normal(0.6, 0.2, 80)
    b = a - rng.normal(0.03, 0.03, 80)
    weights = draw_weights(np.arange(80), resamples=20000)
    found = interval(resampled_medians(a, weights) - resampled_medians(b, weights), 80)

    def gap(a, b, axis):
        return np.median(a, axis) - np.median(b, axis)

    expected = stats.bootstrap((a, b), gap, paired=True, method="percentile", n_resamples=20000, random_state=rng)
    assert found == pytest.approx(tuple(expected.confidence_interval), abs=0.002)


def test_too_little_gives_nan():
    assert np.isnan(interval(np.arange(9.0), 4)).all()
    assert np.isnan(resampled_nse(np.array([0.1, 0.7]), np.array([0.2, 0.3]), np.array([[3, 0]]))).all()
