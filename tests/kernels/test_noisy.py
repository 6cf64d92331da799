"""Learning from sampled and noisy kernels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from sklearn.datasets import load_iris
from sklearn.svm import SVC

from ketlearn.backends import Simulator
from ketlearn.datasets import make_circle
from ketlearn.feature_maps import AlternatingMap, ZZMap
from ketlearn.kernels import (
    QSVC,
    DualQSVC,
    FidelityKernel,
    FisherKernel,
    Kernel,
    KernelTransformer,
    PegasosQSVC,
    ProjectedKernel,
    calibrate,
)
from ketlearn.noise import GlobalDepolarizing

MAP = ZZMap(scale=0.3)
X, Y = make_circle(200, random_state=0)
X_TEST, Y_TEST = make_circle(200, random_state=1)


def make_sampled_kernel(shots=50, **options):
    return FidelityKernel(MAP, Simulator(shots, random_state=0), **options)


@given(st.integers(0, 1000), st.sampled_from(["denoise", "clip", "flip", "shift", "nearest"]))
def test_every_calibration_is_positive_semidefinite(seed, method):
    raw = make_sampled_kernel().set_params(backend__random_state=seed)(X[:25])
    calibration = calibrate(raw, method)
    assert np.linalg.eigvalsh(raw)[0] < -0.01
    assert np.linalg.eigvalsh(calibration.gram)[0] > -1e-10
    if method in ("denoise", "clip", "flip"):
        assert_allclose(calibration.transform(raw), calibration.gram, atol=1e-10)
    if method == "shift":
        assert_array_equal(calibration.transform(raw), raw)
    if method == "nearest":
        assert_allclose(np.diag(calibration.gram), 1, atol=1e-5)


def test_clipping_reduces_error_and_shifting_increases_it():
    exact, raw = FidelityKernel(MAP)(X[:60]), make_sampled_kernel()(X[:60])
    errors = {m: np.linalg.norm(calibrate(raw, m).gram - exact) for m in ("clip", "flip", "shift", "nearest")}
    assert errors["nearest"] < errors["clip"] < errors["flip"] <= np.linalg.norm(raw - exact) < errors["shift"]


def test_nearest_calibration_matches_higham_example():
    nearest = calibrate([[1, 1, 0], [1, 1, 1], [0, 1, 1]], "nearest").gram
    assert_allclose(nearest[0], [1, 0.7607, 0.1573], atol=1e-4)


@pytest.mark.parametrize(("estimator_class", "shots"), [(QSVC, 50), (DualQSVC, 500), (PegasosQSVC, 2000)])
def test_sampled_kernel_trains_with_default_calibration(estimator_class, shots):
    model = estimator_class(make_sampled_kernel(shots), C=10 if estimator_class is PegasosQSVC else 100).fit(X, Y)
    assert model.score(X_TEST, Y_TEST) > 0.88
    assert model.n_shots_ == shots * model.n_circuits_ == shots * model.n_entries_


@pytest.mark.parametrize("method", ["denoise", "clip", "flip", "shift", "nearest"])
def test_square_test_block_is_not_calibrated_as_gram_matrix(method):
    train, test = X[:40], X_TEST[:40]
    calibration = calibrate(make_sampled_kernel()(train), method)
    block = calibration.transform(make_sampled_kernel()(test, train))
    assert_allclose(
        KernelTransformer(make_sampled_kernel(), calibration=method).fit(train).transform(test), block, atol=1e-12
    )
    svc = SVC(kernel="precomputed").fit(calibration.gram, Y[:40])
    if calibration.projection is None:  # Only the support vectors are measured, and that is another draw.
        support = np.sort(svc.support_)
        block[:, support] = make_sampled_kernel()(test, train[support])
    expected = svc.decision_function(block)
    assert_allclose(
        QSVC(make_sampled_kernel(), calibration=method).fit(train, Y[:40]).decision_function(test), expected, atol=1e-9
    )


def test_the_dual_problem_reaches_its_optimum():
    hessian = Y[:30, None] * FidelityKernel(MAP)(X[:30]) * Y[:30] + np.eye(30) / 5
    optimum = minimize(
        lambda a: (a @ hessian @ a / 2 - a.sum(), hessian @ a - 1),
        np.zeros(30),
        jac=True,
        bounds=[(0, None)] * 30,
        tol=1e-14,
    )
    expected = FidelityKernel(MAP)(X_TEST, X[:30]) @ (optimum.x * Y[:30])
    assert_allclose(
        DualQSVC(FidelityKernel(MAP), C=5).fit(X[:30], Y[:30]).decision_function(X_TEST), expected, atol=1e-5
    )


class PairRecordingKernel(Kernel):
    pairs = []  # noqa: RUF012

    def compute(self, left, right):
        if right is not None:
            self.pairs.extend(frozenset([tuple(a), tuple(b)]) for a in left for b in right)
        return FidelityKernel(MAP)(left, right)


def test_pegasos_matches_reference_loop_and_requests_only_used_entries():
    PairRecordingKernel.pairs.clear()
    model = PegasosQSVC(PairRecordingKernel(), C=2, n_steps=150, random_state=4).fit(X, Y)
    random = np.random.RandomState(4)
    random.permutation(200), random.permutation(200)  # The folds are drawn first.
    gram, counts, used = FidelityKernel(MAP)(X) + 1, np.zeros(200), set()
    for step, row in enumerate(random.choice(200, 150, p=np.full(200, 1 / 200))):
        used |= {frozenset([tuple(X[row]), tuple(other)]) for other in X[counts > 0]}
        counts[row] += Y[row] * 400 * (counts * Y) @ gram[row] <= step
    assert len(PairRecordingKernel.pairs) == len(used) == model.n_entries_
    assert set(PairRecordingKernel.pairs) == used
    assert_allclose(model.decision_function(X), 400 / 150 * gram @ (counts * Y), atol=1e-9)


@pytest.mark.parametrize("kernel", [FidelityKernel(MAP), ProjectedKernel(MAP).exp(), FisherKernel(AlternatingMap())])
def test_entries_on_demand_equal_the_matrix(kernel):
    assert_allclose(kernel.on_demand(X[:9])(np.array([1, 7, 4]), 4), kernel(X[:9])[[1, 7, 4], 4], atol=1e-12)


def test_pegasos_classifies_three_classes():
    rows, labels = load_iris(return_X_y=True)
    assert PegasosQSVC().fit(rows[::2], labels[::2]).score(rows[1::2], labels[1::2]) > 0.9


def test_circuit_and_shot_counts_sum_over_kernel_terms():
    kernel = FisherKernel(AlternatingMap(), Simulator(10)) + ProjectedKernel(MAP, backend=Simulator(100))
    model = QSVC(kernel).fit(X[:10], Y[:10])
    assert (model.n_circuits_, model.n_shots_) == (55 * 8 + 30, 55 * 8 * 10 + 30 * 100)


@pytest.mark.parametrize(("protocol", "survival"), [("inversion", 0.7), ("swap", 0.49)])
def test_global_depolarising_is_measured_and_undone(protocol, survival):
    exact = FidelityKernel(MAP)(X_TEST[:5], X[:9])
    noisy = FidelityKernel(MAP, Simulator(noise=GlobalDepolarizing(0.3)), protocol)
    assert_allclose(noisy(X_TEST[:5], X[:9]), survival * exact + (1 - survival) / 4)
    assert_allclose(np.diag(noisy(X[:9])), survival + (1 - survival) / 4)
    fitted = KernelTransformer(noisy.set_params(mitigation="fit")).fit(X[:9])
    assert fitted.kernel_.mitigation == pytest.approx(1 - survival)
    assert_allclose(fitted.transform(X_TEST[:5]), exact, atol=1e-12)


@pytest.mark.parametrize(("protocol", "variance"), [("inversion", lambda k: k * (1 - k)), ("swap", lambda k: 1 - k**2)])
def test_shot_variance_matches_protocol(protocol, variance):
    exact = FidelityKernel(MAP)(X, X_TEST)
    errors = make_sampled_kernel(100, protocol=protocol)(X, X_TEST) - exact
    assert errors.var() == pytest.approx(variance(exact).mean() / 100, rel=0.03)
