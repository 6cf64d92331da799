"""Alignment, concentration, spectra and bounds."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit import ParameterVector, QuantumCircuit
from scipy.linalg import sqrtm
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KernelCenterer, StandardScaler
from sklearn.svm import SVC

from ketlearn import datasets, kernels
from ketlearn.backends import Simulator
from ketlearn.feature_maps import AlternatingMap, CircuitMap, DiscreteLogMap, ForrelationMap, ProductMap, ZZMap
from ketlearn.kernels import QSVC, AlignedKernel, FidelityKernel, FisherKernel, RBFKernel
from ketlearn.kernels.analysis.concentration_check import compute_similarity_statistics
from tests import oracles


def test_alignment_is_the_cosine_of_centred_matrices(rng):
    gram, y = RBFKernel()(rng.normal(size=(30, 2))), rng.integers(3, size=30)
    a, b = (KernelCenterer().fit_transform(m) for m in (gram, (y[:, None] == y) * 1.0))
    assert kernels.centered_alignment(gram, y) == pytest.approx((a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b))


def test_learned_weights_maximize_alignment(rng):
    X, y = datasets.make_moon(80, random_state=0)
    terms = [FidelityKernel(ZZMap(scale=scale)) for scale in (0.1, 0.4, 1, 5)]
    weights = AlignedKernel(sum(terms)).weights(X, y)
    assert weights.sum() == pytest.approx(4)
    grams = np.array([part(X) for part in terms])
    other_alignments = [kernels.centered_alignment(np.tensordot(w, grams, 1), y) for w in rng.dirichlet([0.5] * 4, 200)]
    assert kernels.centered_alignment(AlignedKernel(sum(terms)).resolve(X, y)(X), y) >= max(other_alignments)


def test_weights_are_never_learned_on_validation_rows(monkeypatch):
    X, y = datasets.make_moon(50, random_state=0)
    sizes, original = [], AlignedKernel.resolve
    monkeypatch.setattr(AlignedKernel, "resolve", lambda k, X, y: sizes.append(len(X)) or original(k, X, y))
    model = QSVC(2 * AlignedKernel(FidelityKernel(ZZMap(scale=0.4)) + FidelityKernel(ProductMap())), C="auto").fit(X, y)
    assert sizes == [40] * 5 + [50]
    assert model.score(X, y) > 0.85


def test_deep_random_circuits_match_haar_moments(rng):
    circuit, x, w = QuantumCircuit(2), ParameterVector("x", 60), ParameterVector("w", 1)
    for layer in range(10):
        for qubit in range(2):
            circuit.u(*x[6 * layer + 3 * qubit : 6 * layer + 3 * qubit + 3], qubit)
        circuit.cx(layer % 2, 1 - layer % 2)
    circuit.rz(w[0], 0)
    circuit_map, X = CircuitMap(circuit, x, {w[0]: 0.3}), rng.uniform(-np.pi, np.pi, (1500, 60))
    entries = FidelityKernel(circuit_map)(X)[np.triu_indices(1500, 1)]
    assert_allclose([entries.mean(), entries.var()], kernels.haar_fidelity(2), rtol=0.02)
    assert_allclose(kernels.fisher_term_moments(circuit_map, X)[0], kernels.haar_fisher_term(2), atol=0.003)
    assert_allclose(
        [kernels.haar_fidelity(2).variance, kernels.haar_fisher_term(2).variance], [0.0375, 0.14667], rtol=1e-4
    )


def test_single_block_bounds_match_closed_forms():
    assert kernels.alternating_fidelity_bound(2).variance == pytest.approx(2 / 15 - 1 / 16)
    assert kernels.alternating_fisher_bound(1).variance == pytest.approx(48 / 450)
    assert kernels.alternating_fisher_bound(1).variance < kernels.haar_fisher_term(2).variance


def test_a_product_map_decays_at_its_known_rate():
    scan = kernels.concentration_scan(FidelityKernel(ProductMap()), [2, 4, 6], n_rows=400)
    widths = np.array([2, 4, 6])
    assert_allclose(scan.table["variance"], (3 / 8) ** widths - 0.25**widths, rtol=0.08)
    assert 2.2 < scan.decay[None] < 8 / 3
    assert list(kernels.concentration_scan(FisherKernel(AlternatingMap()), [2, 3], [1, 2], 10, 1).decay) == [1, 2]


@pytest.mark.parametrize("kernel", [FidelityKernel(ZZMap()), FisherKernel(AlternatingMap()).exp(2)])
def test_recommended_shots_achieve_requested_resolution(kernel, rng):
    X = rng.normal(size=(60, 6))
    result = kernels.concentration(kernel, X, resolution=10)
    name = next(name for name in kernel.get_params() if name.endswith("backend"))
    exact = kernel(X)
    sampled = kernel.set_params(**{name: Simulator(int(result.shots), random_state=1)})(X)
    assert np.sqrt(result.variance) / (sampled - exact).std() == pytest.approx(10, rel=0.2)


def test_fourier_spectrum_reconstructs_kernel(rng):
    kernel = FisherKernel(AlternatingMap(2, n_qubits=2))
    spectrum, X = kernels.fourier_spectrum(kernel), rng.uniform(-3, 3, (5, 1))
    waves = np.exp(1j * X * spectrum.frequencies)
    assert_allclose(waves @ spectrum.coefficients @ waves.T, kernel(X), atol=1e-12)
    high = kernels.fourier_spectrum(FidelityKernel(ProductMap(scale=15.5)), 2)  # 31 would fold onto -1.
    assert (np.count_nonzero(np.abs(high.coefficients) > 1e-12), high.outside) == (1, pytest.approx(1 / 3))


def test_geometric_difference_and_complexity_follow_their_formulas(rng):
    X, y = rng.normal(size=(20, 3)), np.arange(20) % 2 * 2 - 1
    C, Q = RBFKernel(0.5)(X), FidelityKernel(ZZMap())(X)
    inverse = np.linalg.inv(C + 0.01 * np.eye(20))
    middle = sqrtm(C) @ inverse @ inverse @ sqrtm(C)
    assert kernels.geometric_difference(3 * C, Q) ** 2 == pytest.approx(np.linalg.norm(sqrtm(Q) @ middle @ sqrtm(Q), 2))
    assert kernels.model_complexity(C, y) == pytest.approx(y @ middle @ y)
    assert kernels.model_complexity(C, y, 0) <= kernels.geometric_difference(C, Q, 0) ** 2 * kernels.model_complexity(
        Q, y, 0
    )


@pytest.mark.parametrize("noise", [0, 0.02])
def test_geometry_handles_singular_and_indefinite_matrices(rng, noise):
    X, perturbation = rng.normal(size=(150, 3)), noise * rng.normal(size=(150, 150))
    C, Q, y = X @ X.T + 1, FidelityKernel(ZZMap())(X) + perturbation + perturbation.T, np.sin(X[:, 0])

    def apply_to_spectrum(function, gram):
        values, vectors = np.linalg.eigh(gram)
        return vectors * function(150 * values.clip(0) / values.clip(0).sum()) @ vectors.T

    root, middle = apply_to_spectrum(np.sqrt, Q), apply_to_spectrum(lambda values: values / (values + 0.01) ** 2, C)
    assert kernels.geometric_difference(C, Q) ** 2 == pytest.approx(np.linalg.norm(root @ middle @ root, 2), rel=1e-4)
    middle, y = apply_to_spectrum(lambda values: values / (values + 0.01) ** 2, Q), (y - y.mean()) / y.std()
    assert kernels.model_complexity(Q, y) == pytest.approx(y @ middle @ y, rel=1e-5)
    with pytest.raises(ValueError, match="no positive eigenvalue"):
        kernels.model_complexity(-np.eye(150), y)


def test_a_small_ridge_does_not_inflate_the_geometry_of_a_singular_matrix():
    ones, ridge = np.ones((30, 30)), 1e-5
    assert kernels.geometric_difference(ones, np.eye(30), ridge) == pytest.approx(30**0.5 / (30 + ridge), rel=1e-3)
    assert kernels.model_complexity(ones, np.arange(30) % 2, ridge) < 1e-3


@pytest.mark.parametrize("n_rows", [65, 100])
def test_geometric_difference_of_kernel_with_itself_is_one(rng, n_rows):
    gram = RBFKernel(1 / 3)(rng.normal(size=(n_rows, 3)))
    largest = np.linalg.eigvalsh(gram)[-1]
    assert kernels.geometric_difference(gram, gram, 1e-5) == pytest.approx(largest / (largest + 1e-5), rel=1e-9)


def test_generalization_bound_matches_theorem_1():
    gram, y = np.array([[1, 0.5], [0.5, 1]]), [1, -1]
    bound = kernels.generalization_bound(gram, y, 10**4, 1, depolarizing=0.01, delta=0.1)
    assert bound.c1 == pytest.approx(4)
    assert bound.c2 == pytest.approx(0.25 / (np.sqrt(np.log(160) / 2) + 1.25) - 0.01)
    min_shots = int(bound.least_shots)
    totals = [kernels.generalization_bound(gram, y, shots, 1, 0.01, 0.1).total for shots in (min_shots, min_shots + 1)]
    assert totals[0] == np.inf > totals[1]


def test_training_costs_match_table_1():
    costs = {cost.method: cost.executions for cost in kernels.plan_training(100, 0.1, delta=0.1)}
    assert (costs["dual"], costs["pegasos"]) == (pytest.approx(100**4.67 * 100), pytest.approx(1e5))


@pytest.mark.parametrize("name", ["circle", "exp", "moon", "xor"])
def test_shapes_are_balanced_bounded_and_learnable(name):
    X, y = getattr(datasets, f"make_{name}")(random_state=0)
    assert (X.shape, y.sum(), np.abs(X).max() <= 1) == ((100, 2), 0, True)
    assert cross_val_score(SVC(C=100), X, y).mean() > 0.9


def test_discrete_logarithm_is_learned_by_quantum_kernel_but_not_rbf():
    X, y = datasets.make_discrete_log(300, random_state=0)
    assert QSVC(FidelityKernel(DiscreteLogMap())).fit(X[:200], y[:200]).score(X[200:], y[200:]) >= 0.9
    assert cross_val_score(make_pipeline(StandardScaler(), SVC()), X, y).mean() < 0.6


def test_forrelation_equals_its_circuit_and_is_learned():
    X, y = datasets.make_forrelation(120, n_qubits=4, random_state=0)
    for row, label in zip(X[:6], y, strict=False):
        circuit = QuantumCircuit(4)
        circuit.h(range(4))
        for block in row.reshape(3, 4):
            if marked := np.flatnonzero(block).tolist():
                circuit.mcp(np.pi, marked[1:], marked[0]) if marked[1:] else circuit.z(marked[0])
            circuit.h(range(4))
        state = oracles.Statevector(circuit).data
        assert_allclose(ForrelationMap(4).encode(row[None]).rows[0], state, atol=1e-12)
        assert state[0].real >= 0.6 if label > 0 else abs(state[0]) <= 0.01
    assert cross_val_score(QSVC(FidelityKernel(ForrelationMap(4)), C=100), X, y).mean() > 0.95


def test_high_dimension_alone_is_not_reported_as_concentration(rng):
    rows = rng.normal(size=(60, 600))
    assert not kernels.concentration(FidelityKernel(ProductMap(scale=0.035)), rows).is_concentrated
    assert kernels.concentration(FidelityKernel(ProductMap()), rows).is_concentrated


def test_a_sampled_diagonal_of_zero_gives_a_finite_similarity():
    assert compute_similarity_statistics(np.array([[0.0, 0.1], [0.1, 0.4]])).mean == pytest.approx(
        0.1 / np.sqrt(0.2 * 0.4)
    )
