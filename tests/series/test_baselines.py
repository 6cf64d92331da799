"""Rolling forecasts against the forecast that statsmodels itself makes from each origin."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from statsmodels.tsa.exponential_smoothing.ets import ETSModel
from statsmodels.tsa.forecasting.theta import ThetaModel
from statsmodels.tsa.statespace.sarimax import SARIMAX

from ketlearn.studies.series.statistical import ARIMAForecaster, ETSForecaster, SmoothingForecaster, ThetaForecaster

STEPS = np.arange(70)
SERIES = 0.3 * STEPS + np.array([4, -1, 0, -3])[STEPS % 4] + np.random.default_rng(0).normal(0, 0.5, 70) - 9


def standardize_series(model):
    return (SERIES - model.centres_) / model.units_


def test_ets_forecast_matches_statsmodels():
    model = ETSForecaster(6, 4).fit(SERIES[:60])
    options, parameters = model.fitted_[0]
    assert {"trend", "seasonal"} <= options.keys()
    expected = ETSModel(standardize_series(model)[:66], **options).smooth(parameters).forecast(6)
    assert_allclose(model.rolling_forecasts(SERIES, [65])[0], model.centres_ + model.units_ * expected)


def test_theta_forecast_matches_statsmodels():
    expected = ThetaModel(SERIES[:61], period=4, method="additive").fit().forecast(6)
    assert_allclose(ThetaForecaster(6, 4).fit(SERIES[:61]).predict(6), expected, atol=0.02)


def test_arima_forecast_matches_statsmodels():
    model = ARIMAForecaster(6, 4).fit(SERIES[:60])
    orders, parameters, mean, slope = model.fitted_[0]
    trend = mean + slope * np.arange(72)
    expected = (
        SARIMAX(standardize_series(model)[:66] - trend[:66], **orders).filter([*parameters, 1]).forecast(6) + trend[66:]
    )
    assert_allclose(model.rolling_forecasts(SERIES, [65])[0], model.centres_ + model.units_ * expected, atol=1e-6)
    assert_allclose(model.predict(10), SERIES[60:], atol=2)


def test_arima_recovers_ar1_forecast(rng):
    series = lfilter([1], [1, -0.6], rng.normal(size=400))
    series[-1] = 4
    assert_allclose(ARIMAForecaster(3).fit(series).predict(3), 4 * 0.6 ** np.arange(1, 4), atol=0.5)


@pytest.mark.parametrize("forecaster_class", [ETSForecaster, ThetaForecaster, ARIMAForecaster, SmoothingForecaster])
def test_constant_series_has_constant_forecast(forecaster_class):
    assert_allclose(forecaster_class(2, 4).fit(np.full(30, 7.0)).predict(2), 7, atol=1e-6)
