import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.circuit.library import zz_feature_map
from scipy.optimize import approx_fprime
from sklearn import metrics
from sklearn.base import clone
from sklearn.datasets import make_moons
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

from ketlearn.kernels import QSVC, QSVR, FidelityKernel, KernelSearch, PrecomputedKernel, RBFKernel
from ketlearn.kernels.search.column_scales import _compute_negative_log_posterior
from ketlearn.kernels.search.cross_validation import _sample_search_rows
from ketlearn.kernels.search.scoring import HeldOutScorer


@pytest.mark.parametrize("kernel", ["auto", "rbf"])
def test_search_reaches_very_narrow_bandwidth(kernel, rng):
    X = rng.uniform(size=(400, 1))
    y = np.sin(90 * X[:, 0])
    model = QSVR(kernel).fit(X[:300], y[:300])
    assert model.score(X[300:], y[300:]) > 0.9
    assert np.sum(model.kernel_(model.scaler_.transform(X)) > 0.5) < 0.1 * 400**2


def test_search_extends_to_large_c(rng):
    X = rng.uniform(-1, 1, size=(120, 1))
    model = QSVR(RBFKernel(0.05), "auto").fit(X, 10 * X[:, 0] ** 2)
    assert model.C_ >= 300
    assert model.score(X, 10 * X[:, 0] ** 2) > 0.99


def test_column_scales_are_selected_only_if_they_reduce_loss(rng):
    X = rng.normal(size=(400, 8))
    y = np.sin(3 * X[:, 2]) + 0.1 * rng.normal(size=400)
    model, unscaled_model = (
        QSVR(KernelSearch(column_scales=is_enabled)).fit(X[:200], y[:200]) for is_enabled in (True, False)
    )
    assert np.delete(model.scaler_.column_scales, 2).max() < 0.3
    assert model.score(X[200:], y[200:]) > 0.9 > 0.5 > unscaled_model.score(X[200:], y[200:])
    refitted = clone(model).set_params(**model.best_params_).fit(X[:200], y[:200])
    assert_allclose(refitted.predict(X), model.predict(X), atol=1e-9)
    assert QSVR().fit(X[:200], rng.normal(size=200)).scaler_.column_scales is None


def test_column_scale_gradient_matches_finite_differences(rng):
    X, targets, point = rng.normal(size=(30, 3)), rng.normal(size=(30, 2)), rng.normal(size=4) - 1
    numeric = approx_fprime(point, lambda x: _compute_negative_log_posterior(x, X, targets)[0], 1e-7)
    assert_allclose(_compute_negative_log_posterior(point, X, targets)[1], numeric, atol=1e-4)


def test_groups_prevent_overconfidence_on_near_duplicate_rows(rng):
    subjects = np.repeat(np.arange(50), 4)
    X, y = rng.normal(size=(50, 2))[subjects] + 0.01 * rng.normal(size=(200, 2)), rng.integers(2, size=50)[subjects]
    ungrouped, grouped = (
        QSVC("rbf").fit(X, y, groups=groups).predict_proba(X).max(axis=1) for groups in (None, subjects)
    )
    assert ungrouped.mean() > 0.95
    assert grouped.mean() < 0.75


def test_fit_handles_class_missing_from_a_training_fold(rng):
    y = np.repeat([0, 1, 2], 20)
    X = y[:, None] + 0.1 * rng.normal(size=(60, 2))
    for fit_params in ({"time": np.arange(60)}, {"groups": np.r_[np.arange(40) % 5, np.full(20, 5)]}):
        assert QSVC(scoring="roc_auc").fit(X, y, **fit_params).score(X, y) > 0.9
    with pytest.raises(ValueError, match="groups must have one entry for each of the 60"):
        QSVC().fit(X, y, groups=[1, 2])


def test_search_sample_oversamples_rare_class():
    y = (np.arange(10_000) % 100 == 0).astype(int)
    assert_array_equal(np.bincount(y[_sample_search_rows(y, 2, 1000, np.random.RandomState(0))]), [900, 100])


@pytest.mark.parametrize("rare", [0, 1])
def test_losses_match_scikit_learn_metrics(rare, rng):
    is_rare, weights = rng.uniform(size=300) < 0.2, rng.uniform(0.5, 2, 300)
    y, scores = np.where(is_rare, rare, 1 - rare), is_rare + rng.normal(size=300)
    outputs = (scores if rare else -scores)[:, None]
    for name in ("roc_auc", "average_precision"):
        expected = getattr(metrics, f"{name}_score")(is_rare, scores, sample_weight=weights)
        assert 1 - HeldOutScorer(name, y, weights, 2).compute_loss(outputs) == pytest.approx(expected)
    for name in ("f1", "balanced_accuracy"):
        held_out = HeldOutScorer(name, y, weights, 2)
        flagged = (outputs[:, 0] > held_out.tune_threshold(outputs)) == rare
        actual = getattr(metrics, f"{name}_score")(is_rare, flagged, sample_weight=weights)
        assert 0.99 <= actual / (1 - held_out.compute_loss(outputs)) <= 1 + 1e-12


@pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning")
def test_scoring_changes_selected_kernel():
    X, y = np.linspace(0, 1, 40)[:, None], np.where(np.arange(40) % 10 < 2, 10.0, 0.0)
    kernels = [RBFKernel(1e-3), RBFKernel(600)]
    selected_gammas = {name: QSVR(kernels, 10, scoring=name).fit(X, y).kernel_.gamma for name in ("mae", "r2")}
    assert selected_gammas == {"mae": 1e-3, "r2": 600}


def test_rare_class_is_detected_with_calibrated_probabilities(rng):
    y = rng.uniform(size=5000) < 0.04
    X = rng.normal(size=(5000, 2)) + 1.5 * y[:, None]
    model = QSVC().fit(X[:480], y[:480])
    probabilities = model.predict_proba(X[480:])[:, 1]
    true_probabilities = 1 / (1 + 24 * np.exp(2.25 - 1.5 * X[480:].sum(axis=1)))
    assert model.scoring_ == "roc_auc"
    assert metrics.balanced_accuracy_score(y[480:], model.predict(X[480:])) > 0.8
    assert metrics.log_loss(y[480:], probabilities) < 1.35 * metrics.log_loss(y[480:], true_probabilities)
    assert probabilities.mean() == pytest.approx(0.04, abs=0.015)


def test_search_accepts_user_circuit_and_precomputed_kernels():
    X, y = make_moons(80, noise=0.1, random_state=0)
    circuit = zz_feature_map(2)
    model = QSVC([FidelityKernel(circuit), KernelSearch(feature_map=circuit)]).fit(X, y)
    assert model.score(X, y) > 0.9 > cross_val_score(SVC(kernel=FidelityKernel(circuit)), X, y).mean()
    grams, rows = [np.eye(80), RBFKernel(2)(X)], np.arange(80)[:, None]
    model = QSVC([PrecomputedKernel(gram) for gram in grams]).fit(rows[:60], y[:60])
    assert model.kernel_.gram is grams[1]
    assert_array_equal(model.predict(rows[60:]), SVC(gamma=2).fit(X[:60], y[:60]).predict(X[60:]))
