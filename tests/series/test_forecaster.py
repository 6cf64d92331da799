import numpy as np
import pytest
import qiskit_ibm_runtime
from numpy.testing import assert_allclose

import ketlearn
from ketlearn.backends import Device, Simulator
from ketlearn.datasets import lorenz
from ketlearn.reservoirs import NoiseInducedReservoir, ReservoirForecaster, diverse_ensemble
from ketlearn.reservoirs.forecasting.base_forecasts import get_future_values
from ketlearn.reservoirs.forecasting.intervals import fit_interval_scale
from workloads.mock_ibm_service import Cloud, Sampler

SMALL_ENSEMBLE = diverse_ensemble(4)
LYAPUNOV_STEPS = 1 / (0.9056 * 0.02)


def test_closed_loop_forecast_stays_on_lorenz_attractor(tmp_path):
    series = lorenz(4500)
    model = ReservoirForecaster().fit(series[:3000])
    forecast = model.predict(1500)
    errors = np.sqrt((((forecast - series[3000:]) / series.std(axis=0)) ** 2).mean(axis=1))
    assert errors[: int(5 * LYAPUNOV_STEPS)].max() < 0.4
    # Long after it has diverged from the true trajectory, it still satisfies Lorenz's equation for z.
    x, y, z = forecast[1000:].T
    assert_allclose(np.gradient(z, 0.02)[1:-1], (x * y - 8 / 3 * z)[1:-1], atol=10)
    assert_allclose(forecast[750:].std(axis=0), series.std(axis=0), rtol=0.3)
    rolled = model.rolling_forecasts(series, [2999, 3100, 3333])
    assert_allclose(rolled[[0, 2]], [forecast[:24], model.predict(24, series[:3334])], atol=1e-4)
    ketlearn.save(model, tmp_path / "model")
    assert_allclose(ketlearn.load(tmp_path / "model").predict(50), forecast[:50])


def test_differenced_closed_loop_forecast_is_bounded():
    series = lorenz(1500)
    assert np.abs(ReservoirForecaster(SMALL_ENSEMBLE, difference=1).fit(series).predict(1500)).max() < 100


@pytest.mark.parametrize("difference", ["auto", 1])
@pytest.mark.parametrize("slope", [0.5, -0.5])
def test_linear_trend_extrapolates_beyond_horizon(slope, difference, rng):
    line = slope * np.arange(1300)
    model = ReservoirForecaster(SMALL_ENSEMBLE, difference=difference).fit(line[:300] + rng.normal(0, 0.5, 300))
    assert model.predict(1000)[-1] == pytest.approx(line[-1], rel=0.1)


def test_backend_set_after_fit_runs_predictions(tmp_path, monkeypatch):
    monkeypatch.setattr(qiskit_ibm_runtime, "SamplerV2", Sampler)
    model = ReservoirForecaster(NoiseInducedReservoir(2), horizon=2, difference=0).fit(np.sin(np.arange(60.0)))
    exact, device = model.predict(4), Device(Cloud(tmp_path), 10, tmp_path / "journal", window=3)
    assert not np.allclose(model.set_params(backend=Simulator(shots=10)).predict(4), exact)
    model.set_params(backend=device).predict(4)
    assert device.spent.circuits == 2
    model.rolling_forecasts(model.series_, [58, 59])
    assert device.spent.circuits == 4


@pytest.mark.parametrize("name", ReservoirForecaster().get_params())
def test_invalid_parameter_values_raise_value_error(name):
    with pytest.raises(ValueError, match="junk"):
        ReservoirForecaster(SMALL_ENSEMBLE).set_params(**{name: "junk"}).fit(np.arange(60.0))


def measure_coverage(model, series, first_origin):
    """Return the fraction of values after `first_origin` inside the intervals, and the minimum lower bound."""
    origins = np.arange(first_origin, len(series) - model.horizon_)
    _, lower, upper = model.rolling_intervals(series, origins)
    truth = series[origins[:, None] + 1 + np.arange(model.horizon_)]
    return np.mean((lower <= truth) & (truth <= upper)), lower.min()


def test_intervals_scale_with_series_level(rng):
    series = 100 * np.exp(0.006 * np.arange(700) + rng.normal(0, 0.04, 700))
    assert measure_coverage(ReservoirForecaster(SMALL_ENSEMBLE, 6).fit(series[:400]), series, 400)[0] == pytest.approx(
        0.9, abs=0.05
    )


def test_intervals_adapt_to_recent_errors(rng):
    series = rng.normal(size=1000) * np.where(np.arange(1000) < 500, 1, 4)
    assert measure_coverage(ReservoirForecaster(SMALL_ENSEMBLE, 3).fit(series[:500]), series, 600)[0] == pytest.approx(
        0.9, abs=0.07
    )


def test_intervals_widen_more_for_accumulating_errors(rng):
    origins, noise = np.arange(100), rng.normal(size=(112, 1))

    def compute_widening(series, forecasts):
        errors = get_future_values(series, origins, 12) - forecasts
        scale, scaled = fit_interval_scale(series, 0 * series, origins, forecasts + 0 * errors, errors, np.zeros(1))
        sizes = np.sqrt((scaled**2).mean(axis=0))
        return (scale.widening * sizes / np.maximum.accumulate(sizes))[-1, 0]

    walk = noise.cumsum(axis=0)
    assert compute_widening(walk, walk[origins, None]) - compute_widening(noise, 0) == pytest.approx(11 / 100, abs=0.05)


def test_drift_is_modelled_despite_flat_validation_period():
    series = 100 * np.exp(np.random.default_rng(0).spawn(142)[-1].normal(0.012, 0.03, 240).cumsum())
    model = ReservoirForecaster(horizon=12, season=12).fit(series[:180])
    assert model.difference_ != 0
    assert measure_coverage(model, series, 179)[0] > 0.85


def test_counts_are_never_forecast_below_zero(rng):
    series = rng.negative_binomial(1, 0.1, 400).astype(float)
    coverage, min_lower_bound = measure_coverage(ReservoirForecaster(SMALL_ENSEMBLE, 3).fit(series[:300]), series, 300)
    assert (coverage, min_lower_bound) == (pytest.approx(0.9, abs=0.08), 0)


def test_new_history_is_aligned_with_season_and_cycles(rng):
    steps = np.arange(400)
    weekly, slow = np.array([5, 0, 1, -4, 2, 0, -3])[steps % 7], 3 * np.sin(2 * np.pi * steps / 50.5)
    noise = rng.normal(0, 0.1, 400)
    model = ReservoirForecaster(SMALL_ENSEMBLE, 5, 7).fit((weekly + noise)[:300])
    assert_allclose(model.predict(5, (weekly + noise)[353:395]), weekly[395:], atol=0.2)
    series = weekly + slow + noise
    model.set_params(cycles=[50.5]).fit(series[:300])
    assert_allclose(model.predict(5, series[353:395], start=353), (weekly + slow)[395:], atol=0.2)
    with pytest.raises(ValueError, match="Give start"):
        model.predict(5, series[353:395])


def test_adjust_false_disables_classical_components(rng):
    series = np.exp(0.02 * np.arange(200) + np.arange(200) % 4 / 9 + rng.normal(0, 0.02, 200))
    model = ReservoirForecaster(SMALL_ENSEMBLE, 4, 4, adjust=False).fit(series)
    assert_allclose(model.adjusted_[:, 0], series)
    assert model.smoothing_ is None
    assert model.set_params(adjust=True).fit(series).adjustment_.knees[0] > 0
