import pickle
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_breast_cancer, load_iris, make_blobs, make_classification, make_friedman1, make_moons
from sklearn.decomposition import KernelPCA
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR
from sklearn.utils.estimator_checks import parametrize_with_checks

from ketlearn import ConcentrationWarning
from ketlearn.backends import Simulator
from ketlearn.feature_maps import AlternatingMap, ZZMap
from ketlearn.kernels import (
    QKRR,
    QSVC,
    QSVR,
    BoundedScaler,
    DualQSVC,
    FidelityKernel,
    FisherKernel,
    KernelTransformer,
    PegasosQSVC,
    ProjectedKernel,
)

KERNEL = ProjectedKernel(AlternatingMap(scale=0.3))
X_IRIS, Y_IRIS = load_iris(return_X_y=True)


def get_expected_failed_checks(estimator):
    fold_reason = (
        "a weighted row stays in one validation fold, while its repeats fall in several, which changes the {}; "
        "test_weights_equal_repeats_within_groups passes `groups`, as the check cannot"
    )
    reasons = {
        QSVC: fold_reason.format("selected kernel, C and softmax temperature"),
        QSVR: fold_reason.format("selected kernel and C"),
        DualQSVC: fold_reason.format("softmax temperature"),
        PegasosQSVC: "repeating rows changes the random sequence of steps",
    }
    reason = reasons.get(type(estimator))
    return {"check_sample_weight_equivalence_on_dense_data": reason} if reason else {}


@pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning")
@parametrize_with_checks(
    [
        QSVC(),
        QSVR(),
        DualQSVC(KERNEL, C=10),
        PegasosQSVC(KERNEL, C=10, n_steps=2000),
        KernelTransformer(KERNEL),
        KernelTransformer(KERNEL, 10),
        BoundedScaler(),
    ],
    expected_failed_checks=get_expected_failed_checks,
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_predictions_match_scikit_learn_on_same_kernel(rng):
    X, y = make_blobs(120, centers=4, cluster_std=1.5, random_state=1)
    X, weights = X / 4, rng.uniform(0.5, 2, 120)
    assert_array_equal(QSVC(KERNEL).fit(X, y, weights).predict(X), SVC(kernel=KERNEL).fit(X, y, weights).predict(X))
    model, reference = QSVC(KERNEL, C=3).fit(X, y > 1), SVC(kernel=KERNEL, C=3).fit(X, y > 1)
    assert_allclose(model.decision_function(X), reference.decision_function(X), atol=1e-9)
    assert_allclose(QSVR(KERNEL).fit(X, y).predict(X), SVR(kernel=KERNEL).fit(X, y).predict(X), atol=1e-9)


@pytest.mark.parametrize("model", [QSVC(KERNEL), QSVR(KERNEL)])
def test_sample_weights_equal_repeated_rows(model, rng):
    X, y, counts = X_IRIS[50:], Y_IRIS[50:], rng.integers(0, 3, 100)
    output = getattr(model, "decision_function", model.predict)
    model.fit(X, y, counts)
    weighted = output(X)
    model.fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(weighted, output(X), atol=0.02)


@pytest.mark.parametrize("model", [QSVC(), QSVC(class_weight="balanced"), DualQSVC(), QSVR(), QKRR()])
def test_weights_equal_repeats_within_groups(model, rng):
    """The tolerance is that of libsvm's stopping criterion. Without `groups`, the outputs differ by up to 1.3."""
    (X, labels), counts, groups = make_moons(80, noise=0.3, random_state=0), rng.integers(0, 4, 80), np.arange(80)
    y = labels if is_classifier(model) else labels + X[:, 0]
    weighted = clone(model).fit(X, y, counts, groups=groups)
    repeated = clone(model).fit(X.repeat(counts, axis=0), y.repeat(counts), groups=groups.repeat(counts))
    assert weighted.C_ == repeated.C_
    for method in ("decision_function", "predict_proba") if is_classifier(model) else ("predict",):
        assert_allclose(getattr(weighted, method)(X), getattr(repeated, method)(X), atol=5e-3)


def test_repeated_rows_without_groups_are_independent_observations(rng):
    """Parity cannot be predicted for an unseen row, so merging the repeats would select a constant model."""
    X = rng.integers(2, size=(200, 4))
    assert QSVC().fit(X[:150], X[:150].sum(axis=1) % 2).score(X[150:], X[150:].sum(axis=1) % 2) == 1


@pytest.mark.parametrize("names", [list("zyxwvutsrqpo"), range(5, -7, -1), [True, False]])
def test_separable_clusters_score_one_with_any_label_type(names):
    X, y = make_blobs(20 * len(names), 3, centers=len(names), cluster_std=0.2, random_state=0)
    labels = np.array(list(names))[y]
    model = QSVC().fit(X[::2], labels[::2])
    assert model.score(X[1::2], labels[1::2]) == 1


def test_default_classifier_is_accurate_on_thirty_qubits():
    X, X_test, y, y_test = train_test_split(*load_breast_cancer(return_X_y=True, as_frame=True), random_state=0)
    model = QSVC().fit(X, y)
    assert model.score(X_test, y_test) > 0.95
    assert log_loss(y_test, model.predict_proba(X_test)) < 0.12
    assert len(pickle.dumps(model)) < 100_000
    with pytest.raises(ValueError, match="feature names"):
        model.predict(X_test.iloc[:, ::-1])


def test_predictions_extrapolate_beyond_training_range():
    X = np.linspace(0, 100, 60)[:, None]
    assert_array_equal(QSVC().fit(X, X[:, 0] > 50).predict([[-20], [120], [1e9]]), [False, True, True])
    low, high = QSVR().fit(X, X[:, 0]).predict([[-20], [120]])
    assert low < 15
    assert high > 85


def test_single_row_and_constant_tables_fit():
    assert QSVR().fit([[1.0, 2.0]], [3.0]).predict([[0.0, 0.0]]) == pytest.approx([3])
    assert_array_equal(QSVC().fit([[0.0], [1.0]], ["a", "b"]).predict([[0.0], [1.0]]), ["a", "b"])
    assert np.isfinite(QSVC().fit(np.ones((12, 2)), np.arange(12) % 2).predict_proba([[1.0, 5.0]])).all()


def test_concentration_warning_suggests_effective_scale():
    X, y = make_classification(160, 10, n_informative=3, class_sep=2, random_state=0)
    with pytest.warns(ConcentrationWarning) as caught:
        QSVC(FidelityKernel(ZZMap())).fit(X[:100], y[:100])
    scale = float(re.search(r"by ([\d.e-]+\d)", str(caught[0].message))[1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert QSVC(FidelityKernel(ZZMap(scale=scale))).fit(X[:100], y[:100]).score(X[100:], y[100:]) > 0.8
    with pytest.warns(ConcentrationWarning, match=r"by \d{2,}"):
        QSVC(FisherKernel(AlternatingMap(scale=1e-3))).fit(X, y)


def test_grid_search_equals_explicit_cross_validation():
    grid = {"qsvc__kernel__kernel__feature_map__scale": [0.05, 0.8]}
    pipeline = make_pipeline(StandardScaler(), QSVC(2 * FisherKernel(AlternatingMap())))
    scores = GridSearchCV(pipeline, grid, cv=3).fit(X_IRIS, Y_IRIS).cv_results_["mean_test_score"]
    reference_models = [
        make_pipeline(StandardScaler(), QSVC(2 * FisherKernel(AlternatingMap(scale=s)))) for s in (0.05, 0.8)
    ]
    assert_allclose(scores, [cross_val_score(model, X_IRIS, Y_IRIS, cv=3).mean() for model in reference_models])
    assert scores[0] != scores[1]


class RowCountingSimulator(Simulator):
    rows = []  # noqa: RUF012

    def overlaps(self, left, *others, **options):
        self.rows.append(len(left.rows))
        return super().overlaps(left, *others, **options)


def test_c_search_and_probability_calibration_share_one_gram_matrix():
    RowCountingSimulator.rows.clear()
    kernels = [FidelityKernel(AlternatingMap(scale=scale)) for scale in (0.3, 0.6)]
    for kernel in (kernels[0], kernels):  # The choice among kernels runs elsewhere, on an exact simulator.
        QSVC(kernel, C=[0.01, 1, 10], backend=RowCountingSimulator()).fit(X_IRIS, Y_IRIS)
    assert RowCountingSimulator.rows == [150, 150]


def test_fitted_model_stores_its_random_weights():
    model = QSVC(FisherKernel(AlternatingMap(scale=0.3, random_state=None))).fit(X_IRIS, Y_IRIS)
    assert model.kernel.feature_map.weights is None
    assert_array_equal(model.decision_function(X_IRIS), model.decision_function(X_IRIS))


def test_landmark_model_scores_close_to_exact_model():
    X, X_test, y, y_test = train_test_split(*make_friedman1(1200, 5, random_state=0), random_state=0)
    for estimator_class, target, test_target in (
        (QSVR, y, y_test),
        (QSVC, pd.qcut(y, 3, False), np.digitize(y_test, np.quantile(y, [1 / 3, 2 / 3]))),
    ):
        exact, approximate = (
            estimator_class(KERNEL, standardize=True, n_landmarks=n).fit(X, target) for n in (None, 150)
        )
        assert len(approximate.basis_) == 150
        assert approximate.score(X_test, test_target) == pytest.approx(exact.score(X_test, test_target), abs=0.02)


def test_transformer_feeds_precomputed_estimators():
    X, Y, y = X_IRIS[::2], X_IRIS[1::2], Y_IRIS[::2]
    ridge = make_pipeline(KernelTransformer(KERNEL), KernelRidge(kernel="precomputed")).fit(X, y)
    assert_allclose(ridge.predict(Y), KERNEL(Y, X) @ np.linalg.solve(KERNEL(X) + np.eye(75), y))
    pca = make_pipeline(KernelTransformer(KERNEL), KernelPCA(2, kernel="precomputed")).fit(X)
    assert_allclose(pca.transform(Y), KernelPCA(2, kernel="precomputed").fit(KERNEL(X)).transform(KERNEL(Y, X)))
    features = KernelTransformer(KERNEL, n_landmarks=60).fit(X).transform(Y)
    assert_allclose(features @ features.T, KERNEL(Y), atol=2e-3)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_scaler_is_invariant_to_magnitude(unit, rng):
    X = rng.normal(size=(20, 2))
    assert_allclose(BoundedScaler().fit_transform(unit * X), BoundedScaler().fit_transform(X))
    assert_allclose(QSVR().fit(X, unit * X[:, 0]).predict(X) / unit, QSVR().fit(X, X[:, 0]).predict(X), atol=0.01)
