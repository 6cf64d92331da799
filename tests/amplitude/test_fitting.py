import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.preprocessing import minmax_scale
from sklearn.utils.estimator_checks import parametrize_with_checks

import ketlearn
from ketlearn.amplitude import QAELinearRegression, QAELogisticRegression, newton_minimize


@parametrize_with_checks([QAELinearRegression(), QAELogisticRegression()])
def test_estimators_pass_scikit_learn_checks(estimator, check):
    check(estimator)


def check_certificate(X, y):
    expected = LinearRegression().fit(X, y)
    errors, calls = [], []
    for epsilon in (1e-1, 1e-2, 1e-3, 1e-4):
        models = [QAELinearRegression(epsilon, seed).fit(X, y) for seed in range(3)]
        for model in models:
            assert model.error_bound_ <= epsilon
            assert (np.abs(model.coef_ - expected.coef_) <= model.coef_error_).all()
            assert abs(model.intercept_ - expected.intercept_) <= model.intercept_error_
        errors.append(np.median([np.linalg.norm((m.coef_ - expected.coef_) * np.ptp(X, axis=0)) for m in models]))
        calls.append(models[0].oracle_calls_)
    assert np.polyfit(np.log(calls), np.log(errors), 1)[0] == pytest.approx(-1, abs=0.25)


def test_diabetes_meets_its_certificate():
    check_certificate(*load_diabetes(return_X_y=True))


def test_red_wine_meets_its_certificate(data_directory):
    table = pd.read_csv(data_directory / "tabular" / "winequality-red.csv", sep=";").to_numpy()
    check_certificate(table[:, :-1], table[:, -1])


def test_calls_do_not_grow_with_rows(rng):
    X, y = rng.random((50, 3)), rng.random(50)
    few = QAELinearRegression(random_state=0).fit(X, y)
    many = QAELinearRegression(random_state=0).fit(np.tile(X, (20, 1)), np.tile(y, 20))
    assert (few.classical_calls_, many.classical_calls_) == (50 * 14, 1000 * 14)
    assert few.oracle_calls_ == many.oracle_calls_ == pytest.approx(14 * few.break_even_rows_, abs=14)


def test_rank_deficient_or_unattainable_fit_raises_descriptive_error(rng):
    table = pd.DataFrame(rng.random((30, 3)), columns=["a", "b", "c"]).assign(total=lambda t: t.a + t.c)
    with pytest.raises(ValueError, match=r"rank deficient.*\['a', 'c', 'total'\]"):
        QAELinearRegression().fit(table, table.b)
    with pytest.raises(ValueError, match="rank deficient: 3 rows"):
        QAELinearRegression().fit(table[:3], table.b[:3])
    with pytest.raises(ValueError, match="not attainable"):
        QAELinearRegression(1e-15).fit(table[["a"]], table.b)


def test_constant_column_gets_zero_and_constant_target_is_predicted():
    X = [[0, 5], [1, 5], [2, 5]]
    np.testing.assert_allclose(QAELinearRegression(random_state=0).fit(X, [1, 3, 5]).coef_, [2, 0], atol=0.02)
    assert QAELinearRegression().fit(X, [4, 4, 4]).predict([[9, 9]]) == [4]


@pytest.mark.parametrize("estimator_class", [QAELinearRegression, QAELogisticRegression])
def test_models_predict_equally_after_save_and_load(estimator_class, tmp_path):
    X, y = load_wine(return_X_y=True, as_frame=True)
    model = estimator_class(random_state=0).fit(X, y)
    ketlearn.save(model, tmp_path / "model.ketlearn")
    np.testing.assert_array_equal(ketlearn.load(tmp_path / "model.ketlearn").predict(X), model.predict(X))
    assert model.score(X, y) > 0.85


def fit_reference_logistic(rows, y, ridge):
    model = LogisticRegression(alpha=ridge * len(rows), fit_intercept=False, solver="newton-cholesky", tol=1e-13)
    return model.fit(rows, y).coef_[0]


def test_logistic_regression_is_within_its_bound():
    X, y = load_breast_cancer(return_X_y=True)
    X = minmax_scale(X, (-1, 1))
    model = QAELogisticRegression(1e-3, 0).fit(X, y)
    expected = fit_reference_logistic(np.column_stack([X, np.ones(len(X))]), y, model.alpha)
    assert np.linalg.norm(np.append(model.coef_, model.intercept_) - expected) <= model.error_bound_ <= 1e-3


@pytest.fixture
def logistic_problem(rng):
    rows = rng.random((300, 3))
    y = rng.random(300) < expit(rows @ [2, -3, 1])
    terms = (
        lambda x: (expit(rows @ x) - y)[:, None] * rows,
        lambda x: np.einsum("k,ki,kj->kij", expit(rows @ x) * expit(-rows @ x), rows, rows),
    )
    return terms, {"gradient_bound": 1, "hessian_bound": 0.25, "ridge": 0.1}, fit_reference_logistic(rows, y, 0.1)


def test_fixed_schedule_meets_published_error_bound(logistic_problem):
    terms, kwargs, expected = logistic_problem
    lipschitz = 0.5  # |third derivative of the loss| <= 1 / (6 sqrt 3), and |row|^3 <= 3 sqrt 3.
    radius = 0.1 / lipschitz
    start = expected + radius / 2 * np.array([0.6, 0, 0.8])
    for seed in range(30):
        result = newton_minimize(
            *terms,
            start,
            epsilon=1e-4 * radius,
            distance=radius / 2,
            lipschitz=lipschitz,
            random_state=seed,
            **kwargs,
        )
        assert result.iterations == 4
        assert np.linalg.norm(result.x - expected) <= result.error_bound == 2e-4 * radius
    assert result.classical_calls == 4 * 9 * 300


def test_damping_converges_from_far_away(logistic_problem):
    terms, kwargs, expected = logistic_problem
    result = newton_minimize(*terms, [40, -30, 50], epsilon=1e-5, random_state=0, **kwargs)
    assert np.linalg.norm(result.x - expected) <= result.error_bound <= 1e-5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"gradient_bound": 0.1}, "gradient_bound"),
        ({"ridge": 0}, "convexity"),
        ({"convexity": 5}, "contradicts convexity"),
        ({"distance": 1, "lipschitz": 1}, "fixed schedule"),
        ({"distance": 1}, "lipschitz"),
    ],
)
def test_violated_assumption_raises_descriptive_error(logistic_problem, overrides, message):
    terms, kwargs, _ = logistic_problem
    with pytest.raises(ValueError, match=message):
        newton_minimize(*terms, np.ones(3), random_state=0, **kwargs | overrides)


def test_an_indefinite_hessian_is_reported():
    with pytest.raises(ValueError, match="indefinite"):
        newton_minimize(lambda x: -x[None], lambda x: [[[-1]]], [1], gradient_bound=2, hessian_bound=2, convexity=1)
