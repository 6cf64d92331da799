import pickle

import numpy as np
import pytest
from qiskit.circuit import QuantumCircuit
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.utils import estimator_checks

import ketlearn
from ketlearn.backends import Simulator
from ketlearn.datasets.io.sequences import read_sequences
from ketlearn.datasets.synthetic.dynamics import lorenz, mackey_glass, narma
from ketlearn.reservoirs import (
    CircuitReservoir,
    DelayLine,
    EchoStateNetwork,
    IsingReservoir,
    NoiseInducedReservoir,
    ReservoirClassifier,
    ReservoirEnsemble,
    ReservoirForecaster,
    ReservoirRegressor,
    diverse_ensemble,
    nrmse,
)

SMALL_RESERVOIR = NoiseInducedReservoir(20, scale=2.0, offset=1.0, observables=["X", "Y", "Z"])


def list_expected_check_failures(estimator):
    if isinstance(estimator, ReservoirClassifier):
        reason = "A row is a sequence of any length, and n_features_in_ counts the inputs at each step."
        names = ["check_n_features_in", "check_n_features_in_after_fitting", "check_classifiers_train"]
        return dict.fromkeys(names, reason)
    reasons = dict.fromkeys(
        ["check_methods_sample_order_invariance", "check_methods_subset_invariance"], "Rows are steps."
    )
    reasons |= dict.fromkeys(["check_fit1d", "check_fit2d_predict1d"], "One series may be one-dimensional.")
    return reasons


@estimator_checks.parametrize_with_checks(
    [
        NoiseInducedReservoir(),
        ReservoirEnsemble([NoiseInducedReservoir()]),
        EchoStateNetwork(5),
        DelayLine(2),
        ReservoirRegressor(SMALL_RESERVOIR),
        ReservoirClassifier(SMALL_RESERVOIR),
    ],
    expected_failed_checks=list_expected_check_failures,
)
def test_estimators_pass_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", [CircuitReservoir(QuantumCircuit(1)), IsingReservoir(), ReservoirForecaster()])
def test_restricted_estimators_pass_data_free_scikit_learn_checks(estimator):
    """These take a fixed number of inputs, inputs in [0, 1], or a count of steps in `predict`."""
    for check in (
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_estimator_repr,
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_set_params,
    ):
        check(type(estimator).__name__, estimator)


def test_default_regressor_fits_narma2_on_thesis_split():
    u, y = narma(49_998)
    model = ReservoirRegressor(washout=9998).fit(u[:29_998], y[:29_998])
    assert nrmse(y[29_998:], model.predict(u[29_998:], history=u[29_000:29_998])) < 0.03


def test_readout_matches_scikit_learn_ridge(rng):
    u, y = rng.uniform(size=(5000, 2)), rng.normal(size=(5000, 2))
    model = ReservoirRegressor(NoiseInducedReservoir(), washout=500, alpha=4.5, scale_inputs=False).fit(u, y)
    features = NoiseInducedReservoir().fit_transform(u)[500:]
    expected = Ridge(4.5).fit(features, y[500:]).predict(features)
    np.testing.assert_allclose(model.predict(u[500:], history=u[:500]), expected, atol=1e-9)


def test_penalty_grows_with_noise_and_predictions_ignore_input_units(rng):
    u, reservoir = rng.uniform(size=600), diverse_ensemble(20)
    y = np.column_stack([np.roll(u, 1), rng.normal(size=600)])
    model = ReservoirRegressor(reservoir).fit(u, y)
    assert model.alpha_[0] < 1e-4 * model.alpha_[1]
    scaled = ReservoirRegressor(reservoir).fit(1e6 + 1e3 * u, y)
    np.testing.assert_allclose(scaled.predict(1e6 + 1e3 * u), model.predict(u), atol=1e-4)
    assert np.abs(model.predict(np.full(5, 1.2))[2:, 0] - 1.2).max() < 0.1


def test_readout_clips_unseen_states_but_not_rare_training_states(rng):
    u, y = narma(2000)
    model = ReservoirRegressor().fit(u, y)
    unclipped, unseen_inputs = ReservoirRegressor(alpha=model.alpha_).fit(u, y), np.tile([-1.0, 2.0, 2.0], 10)
    assert (
        np.abs(model.predict(unseen_inputs) - y.mean()).max()
        < np.abs(unclipped.predict(unseen_inputs) - y.mean()).max() / 2
    )
    assert np.isclose(model.predict(u), unclipped.predict(u), atol=1e-4 * y.std(), rtol=0).mean() > 0.99
    spikes = (np.arange(3000) % 300 == 150) * 1.0
    assert ReservoirRegressor().fit(spikes, np.roll(spikes, 2)).score(spikes, np.roll(spikes, 2)) > 0.999


def test_regressor_uses_backend_and_clips_ising_inputs(rng):
    u = rng.normal(size=300)
    exact, sampled = (
        ReservoirRegressor(IsingReservoir(3), backend=backend).fit(u[1:], u[:-1])
        for backend in (None, Simulator(shots=20, random_state=0))
    )
    assert exact.score(u[1:], u[:-1]) > sampled.score(u[1:], u[:-1]) + 0.05
    assert np.isfinite(exact.predict(3 * u)).all()


def test_classifier_matches_least_squares_on_steps(rng):
    X, y = [rng.uniform(size=(length, 2)) for length in rng.integers(5, 150, 70)], rng.choice(["a", "b", "c"], 70)
    model = ReservoirClassifier(NoiseInducedReservoir(), "steps", 3, 1e-11, scale_inputs=False).fit(X, y)
    features = [NoiseInducedReservoir().fit_transform(sequence)[3:] for sequence in X]
    targets = np.repeat(y[:, None] == model.classes_, [len(sequence) for sequence in features], axis=0)
    readout = LinearRegression().fit(np.vstack(features), targets)
    np.testing.assert_allclose(
        model.decision_function(X), [readout.predict(f).mean(axis=0) for f in features], atol=1e-8
    )


@pytest.mark.parametrize("name", ["BasicMotions", "JapaneseVowels"])
def test_default_classifier_scores_95_percent_on_public_data(name, data_directory):
    train, test = (
        read_sequences(data_directory / "sequences" / name / f"{name}_{part}.ts") for part in ("TRAIN", "TEST")
    )
    assert ReservoirClassifier().fit(train.X, train.y).score(test.X, test.y) >= 0.95


def test_chaotic_forecasts_stay_accurate_past_horizon():
    series = mackey_glass(1560)
    assert nrmse(series[1500:], ReservoirForecaster().fit(series[:1500]).predict(60)) < 0.1
    multivariate = lorenz(1520)
    model = ReservoirForecaster(horizon=5, difference=1).fit(multivariate[:1500])
    forecast = model.predict(10)
    assert np.abs(forecast - multivariate[1500:1510]).max() < 0.05
    np.testing.assert_allclose(
        forecast[5:], model.predict(5, np.vstack([multivariate[:1500], forecast[:5]])), atol=1e-6
    )


def test_forecast_extrapolates_trend_and_season(rng):
    series = np.tile(rng.normal(size=7), 40) + 0.1 * np.arange(280)
    forecast = ReservoirForecaster(horizon=10, season=7).fit(series[:250]).predict(30)
    np.testing.assert_allclose(forecast, series[250:], atol=1e-3)
    np.testing.assert_allclose(ReservoirForecaster().fit(np.full(40, 3.0)).predict(9), 3)


def test_intervals_reach_coverage_and_forecasts_use_no_future_values(rng):
    walk, origins = rng.normal(size=6000).cumsum(), np.arange(3000, 5990)
    model = ReservoirForecaster(diverse_ensemble(5), horizon=4).fit(walk[:3000])
    forecasts = model.rolling_forecasts(walk, origins)
    np.testing.assert_allclose(forecasts[10], model.predict(4, history=walk[:3011]), atol=1e-9)
    _, lower, upper = model.rolling_intervals(walk, origins)
    assert np.mean((lower[:, 3] < walk[origins + 4]) & (walk[origins + 4] < upper[:, 3])) == pytest.approx(
        0.9, abs=0.04
    )
    lower, upper = model.predict_interval(4)
    np.testing.assert_allclose(upper - lower, 2 * 1.645 * np.sqrt([1, 2, 3, 4]), rtol=0.25)
    with pytest.raises(ValueError, match="horizon=5"):
        model.predict_interval(5)
    with pytest.raises(ValueError, match="at least"):
        model.fit(walk[:12])


@pytest.mark.parametrize("model_class", [ReservoirRegressor, ReservoirClassifier, ReservoirForecaster])
def test_predictions_are_unchanged_by_saving_and_pickling(model_class, rng, tmp_path):
    X, y = rng.normal(size=(60, 3)), np.arange(60) % 2
    model = model_class().fit(X, y)
    query = 30 if model_class is ReservoirForecaster else X
    ketlearn.save(model, tmp_path / "model")
    for copy in (ketlearn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict(query), model.predict(query))


def test_synthetic_series_satisfy_their_equations():
    u, y = narma(50, 5)
    assert y[20] == pytest.approx(0.3 * y[19] + 0.05 * y[19] * y[15:20].sum() + 1.5 * 0.04 * u[16] * u[20] + 0.1)
    u, y = narma(50)
    assert y[20] == pytest.approx(0.4 * y[19] + 0.4 * y[19] * y[18] + 0.6 * (0.3 * u[20]) ** 3 + 0.1)
    x = mackey_glass(200)
    np.testing.assert_allclose(np.gradient(x)[17:-1], (0.2 * x / (1 + x**10))[:-18] - 0.1 * x[17:-1], atol=3e-3)
    x, y, z = lorenz(50, dt=0.001).T
    np.testing.assert_allclose(np.gradient(z, 0.001)[1:-1], (x * y - 8 / 3 * z)[1:-1], atol=0.05)


def test_predict_and_score_continue_the_training_series():
    u, y = narma(2200)
    model = ReservoirRegressor().fit(u[:2000], y[:2000])
    expected = model.predict(u[2000:], history=u[:2000])
    assert nrmse(y[2000:], expected) < 0.01
    np.testing.assert_allclose(model.predict(u[2000:]), expected, atol=0.01 * y.std())
    assert np.sqrt(1 - model.score(u[2000:], y[2000:])) < 0.01
    assert model.score(u[2000:], y[2000:], history=u[:2000]) == r2_score(y[2000:], expected)
    assert nrmse(y[2000:], model.predict(u[2000:], history=[])) > 0.02


def test_score_omits_the_transient_of_a_fold_that_does_not_follow_training():
    u, y = narma(3000)
    model, weights = ReservoirRegressor().fit(u[1000:], y[1000:]), np.linspace(1, 2, 500)
    expected = model.score(u[350:800], y[350:800], weights[50:], history=u[:350])
    assert 1 - model.score(u[300:800], y[300:800], weights) == pytest.approx(1 - expected, rel=0.05)
    assert np.isfinite(model.set_params(washout=100).score(u[:10], y[:10]))


@pytest.mark.parametrize("model_class", [ReservoirRegressor, ReservoirClassifier])
def test_unscaled_inputs_outside_the_reservoir_range_raise(model_class):
    with pytest.raises(ValueError, match=r"inputs in \[0, 1\].*scale_inputs=True"):
        model_class(IsingReservoir(2), scale_inputs=False).fit(np.linspace(-1, 1, 40)[:, None], [0, 1] * 20)
