"""Prediction intervals after a launch or a level shift."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import t as student

import ketlearn
from ketlearn.reservoirs import ReservoirForecaster, diverse_ensemble
from ketlearn.reservoirs.forecasting.intervals import compute_break_half_widths
from ketlearn.studies.series.statistical import ARIMAForecaster, ETSForecaster, NaiveForecaster, ThetaForecaster

LAUNCH = np.r_[np.zeros(50), 2, 7, 6, 13]


@pytest.mark.parametrize(
    "model",
    [
        ReservoirForecaster(diverse_ensemble(4), 3),
        *(forecaster(3) for forecaster in (NaiveForecaster, ETSForecaster, ThetaForecaster, ARIMAForecaster)),
    ],
    ids=lambda model: type(model).__name__,
)
def test_interval_after_a_launch_is_as_wide_as_the_latest_changes(model):
    lower, upper = model.fit(LAUNCH).predict_interval(3)
    assert (upper - lower > 7).all()
    assert (upper - lower < 100).all()


@pytest.mark.parametrize("difference", [0, 1, "smoothing"])
def test_saved_model_covers_a_level_shift_that_follows_training(difference, rng, tmp_path):
    series = rng.normal(size=180) + 12 * (np.arange(180) >= 160)
    ketlearn.save(ReservoirForecaster(diverse_ensemble(4), 1, None, difference).fit(series[:150]), tmp_path / "model")
    origins = np.arange(160, 170)
    _, lower, upper = ketlearn.load(tmp_path / "model").rolling_intervals(series, origins)
    assert np.mean((lower[:, 0] <= series[origins + 1]) & (series[origins + 1] <= upper[:, 0])) >= 0.9


@pytest.mark.parametrize("unit", [1e-100, 1, 1e100])
def test_break_half_width_is_a_random_walk_interval_and_uses_no_later_error(unit):
    errors = unit * np.column_stack([np.r_[np.zeros(30), 5, -5, 5], np.resize([1, -2], 33)])
    half_widths = compute_break_half_widths(errors, np.arange(33), 4, 0.8)
    expected = np.zeros((33, 4, 2))
    expected[30:, :, 0] = unit * 5 * student.ppf(0.9, 3) * np.sqrt([1, 2, 3, 4])
    assert_allclose(half_widths, expected)


def test_stationary_errors_rarely_count_as_a_break(rng):
    half_widths = compute_break_half_widths(rng.normal(size=(200, 100)), np.arange(200), 1, 0.9)
    assert np.mean(half_widths > 0) < 0.002
