"""Ridge regression, Gaussian processes, novelty detection, features and relabelling, against independent routes."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp, Statevector, partial_trace
from sklearn import gaussian_process as gp
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVR, OneClassSVM
from sklearn.utils.estimator_checks import parametrize_with_checks

from ketlearn import kernels
from ketlearn.backends import Simulator, to_qiskit
from ketlearn.feature_maps import AlternatingMap, ProductMap, ZZMap
from ketlearn.kernels import QGPC, QGPR, QKRR, FidelityKernel, ProjectedKernel, QOneClassSVM, QuantumFeatures, RBFKernel
from ketlearn.variational import QuantumModel

MAP = AlternatingMap(scale=0.3)
KERNEL = ProjectedKernel(MAP)
X, X_NEW = np.split(np.random.default_rng(0).uniform(-2, 2, (80, 3)), [60])
Y = 5 + 3 * np.sin(X[:, 0]) + X[:, 1] + np.random.default_rng(1).normal(0, 0.3, 60)
CLASSES = np.digitize(Y, [4, 6])

pytestmark = pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning")


def get_expected_failed_checks(estimator):
    reason = "libsvm stops at a tolerance, so weights equal repeats only roughly, as for OneClassSVM"
    return {"check_sample_weight_equivalence_on_dense_data": reason} if isinstance(estimator, QOneClassSVM) else {}


@parametrize_with_checks(
    [QKRR(KERNEL, 0.1), QGPR(KERNEL), QGPC(KERNEL, 10), QOneClassSVM(), QuantumFeatures(MAP)],
    expected_failed_checks=get_expected_failed_checks,
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_ridge_and_one_class_equal_scikit_learn():
    gram, block, weights = KERNEL(X), KERNEL(X_NEW, X), np.linspace(0.5, 2, 60)
    expected = KernelRidge(alpha=0.2, kernel="precomputed").fit(gram, Y, weights).predict(block)
    assert_allclose(QKRR(KERNEL, 0.2).fit(X, Y, weights).predict(X_NEW), expected)
    assert_allclose(QKRR(KERNEL, 0.2, n_landmarks=60).fit(X, Y, weights).predict(X_NEW), expected, rtol=1e-5)
    reference = OneClassSVM(kernel="precomputed", nu=0.2).fit(gram)
    assert_allclose(QOneClassSVM(KERNEL, 0.2).fit(X).score_samples(X_NEW), reference.score_samples(block))


@pytest.mark.parametrize("alpha", [0.05, "auto"])
def test_gaussian_process_regressor_equals_scikit_learn(alpha):
    model, reference = QGPR(RBFKernel(0.125), alpha).fit(X, Y), gp.kernels.RBF(2.0, "fixed")
    if alpha == "auto":
        reference, alpha = gp.kernels.ConstantKernel() * reference + gp.kernels.WhiteKernel(), 0
    reference = gp.GaussianProcessRegressor(reference, alpha=alpha, normalize_y=True).fit(X, Y)
    assert_allclose(model.log_marginal_likelihood_value_, reference.log_marginal_likelihood_value_, rtol=1e-6)
    assert_allclose(model.predict(X_NEW), reference.predict(X_NEW), rtol=1e-4)
    for options in ({"return_std": True}, {"return_cov": True}):
        for actual, expected in zip(model.predict(X_NEW, **options), reference.predict(X_NEW, **options), strict=True):
            assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("y", [CLASSES, CLASSES > 0])
def test_gaussian_process_classifier_equals_scikit_learn(y):
    reference = gp.GaussianProcessClassifier(gp.kernels.ConstantKernel(7, "fixed") * gp.kernels.RBF(2.0, "fixed"))
    model = QGPC(RBFKernel(0.125), 7).fit(X, y)
    assert_allclose(model.predict_proba(X_NEW), reference.fit(X, y).predict_proba(X_NEW), atol=1e-3)


@pytest.mark.parametrize("kernel", ["auto", FidelityKernel(MAP)])
def test_sampled_models_are_accurate_with_calibrated_error_bars(kernel):
    sampled, train, test = Simulator(shots=2000, random_state=0), slice(45), slice(45, None)
    mean, std = QGPR(kernel, backend=sampled).fit(X[train], Y[train]).predict(X[test], return_std=True)
    assert np.abs((mean - Y[test]) / std).max() < 4
    assert std.mean() < Y.std() / 2
    assert QKRR(kernel, "auto", backend=sampled).fit(X[train], Y[train]).score(X[test], Y[test]) > 0.75
    assert QGPC(kernel, backend=sampled).fit(X[train], Y[train] > 5).score(X[test], Y[test] > 5) > 0.75


def test_far_rows_are_outliers_in_every_direction(rng):
    far = rng.normal(size=(200, 3))
    far *= np.geomspace(6, 1000, 200)[:, None] / np.linalg.norm(far, axis=1, keepdims=True)
    assert (QOneClassSVM(nu=0.1).fit(X).predict(far) == -1).all()


@pytest.mark.parametrize(
    ("observables", "groups"),
    [("pairs", list(combinations(range(3), 2))), ("neighbors", [(0, 1), (1, 2)]), ([(2, 0), (1,)], [(0, 2), (1,)])],
)
def test_projected_kernels_on_groups_equal_partial_traces(observables, groups):
    a, b = (Statevector(circuit) for circuit in to_qiskit(ZZMap().encode(X[:2])))
    traced_qubits = [sorted({0, 1, 2} - set(group)) for group in groups]
    distance = sum(
        np.linalg.norm((partial_trace(a, qubits) - partial_trace(b, qubits)).data) ** 2 for qubits in traced_qubits
    )
    assert_allclose(ProjectedKernel(ZZMap(), 0.7, observables=observables)(X[:2])[0, 1], np.exp(-0.7 * distance))


def test_features_equal_qiskit_and_scale_equals_scikit_learn():
    operators = [SparsePauliOp(["III", "ZXI", "IIY"], [2, 0.5, -1]), SparsePauliOp("XIZ")]
    expected = [[Statevector(c).expectation_value(o).real for o in operators] for c in to_qiskit(MAP.encode(X[:3]))]
    assert_allclose(QuantumFeatures(MAP, operators).fit_transform(X[:3]), expected, atol=1e-12)
    reference = make_pipeline(QuantumFeatures(MAP), SVR(gamma="scale")).fit(X, Y)
    assert_allclose(
        kernels.QSVR(ProjectedKernel(MAP, "scale")).fit(X, Y).predict(X_NEW), reference.predict(X_NEW), 1e-3
    )
    with pytest.raises(ValueError, match="needs training rows"):
        ProjectedKernel(MAP, "scale")(X)


def test_projected_kernel_on_pairs_has_no_shot_bias():
    exact = ProjectedKernel(MAP, 0.5, observables="pairs")(X[:1], X[1:2]).item()
    sampled = ProjectedKernel(MAP, 0.5, Simulator(shots=50, random_state=0), "pairs")
    assert_allclose(sampled(X[[0] * 400], X[[1] * 400]).mean(), exact, rtol=0.03)


def test_relabelling_attains_the_geometric_difference():
    classical, quantum = rbf_kernel(X, gamma=1), FidelityKernel(ZZMap(scale=2))(X)
    y = kernels.relabel(classical, quantum, regularization=0, binary=False)
    ratio = y @ np.linalg.solve(classical, y) / (y @ np.linalg.pinv(quantum, hermitian=True) @ y)
    assert_allclose(ratio, kernels.geometric_difference(classical, quantum, 0) ** 2, rtol=1e-5)
    assert_array_equal(kernels.relabel(classical, quantum, 0), y > np.median(y))


def test_fourier_spectra_of_models_match_closed_forms():
    circuit = QuantumCircuit(1)
    circuit.ry(3 * Parameter("x") + Parameter("w"), 0)
    actual = kernels.fourier_spectrum(QuantumModel(circuit, ["x"], ["w"], ["Z"]), 3, weights=[0.4])
    assert_allclose(actual.coefficients[:, 0], [np.exp(-0.4j) / 2, 0, 0, 0, 0, 0, np.exp(0.4j) / 2], atol=1e-12)
    fitted = QKRR(FidelityKernel(ProductMap()), 1e-9).fit(X[:, :1], np.sin(2 * X[:, 0]))
    assert_allclose(kernels.fourier_spectrum(fitted, 2).coefficients, [0.5j, 0, 0, 0, -0.5j], atol=1e-6)
