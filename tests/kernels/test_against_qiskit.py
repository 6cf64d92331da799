"""Every kernel equals values built from Qiskit's Statevector."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ketlearn.backends import Simulator
from ketlearn.feature_maps import AlternatingMap, HardwareEfficientMap, HeisenbergMap, ZZMap
from ketlearn.kernels import FidelityKernel, FisherKernel, ProjectedKernel
from tests import oracles

SEEDS = st.integers(0, 2**31)
DIAGONAL_HEAVY = ["cx", "cx", "p", "rz", "rzz", "cz", "h", "cp", "s", "crz"]
FISHER_GATES = [*oracles.PAULI_ROTATIONS, "h", "cx", "cz", "swap", "ccx", "t", "sx"]


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-10)


def make_rows(seed, count, width=3):
    return np.random.default_rng(seed + count).uniform(-2, 2, (count, width))


@given(SEEDS, st.integers(1, 7), st.integers(0, 40), st.sampled_from([None, DIAGONAL_HEAVY, ["cx", "rz", "ry"]]))
def test_fidelity_kernel_matches_qiskit(seed, n_qubits, n_gates, gate_names):
    circuit_map = oracles.make_random_map(seed, n_qubits, n_gates, n_weights=2, names=gate_names)
    X, Y = make_rows(seed, 3), make_rows(seed, 9)
    assert_close(FidelityKernel(circuit_map)(X, Y), oracles.compute_fidelity_kernel(circuit_map, X, Y))
    assert_close(FidelityKernel(circuit_map)(Y), oracles.compute_fidelity_kernel(circuit_map, Y, Y))


@given(SEEDS, st.integers(2, 7), st.integers(0, 30), st.sampled_from([None, DIAGONAL_HEAVY]))
def test_projected_kernel_matches_qiskit(seed, n_qubits, n_gates, gate_names):
    circuit_map = oracles.make_random_map(seed, n_qubits, n_gates, names=gate_names)
    X, Y = make_rows(seed, 3), make_rows(seed, 4)
    assert_close(
        ProjectedKernel(circuit_map, gamma=0.7)(X, Y), oracles.compute_projected_kernel(circuit_map, X, Y, 0.7)
    )
    assert_close(ProjectedKernel(circuit_map, gamma=0.7)(X), oracles.compute_projected_kernel(circuit_map, X, X, 0.7))


@given(SEEDS, st.integers(1, 6), st.integers(0, 20), st.booleans())
def test_fisher_kernel_with_shared_weights_and_expressions_matches_qiskit(seed, n_qubits, n_gates, centered):
    circuit_map = oracles.make_random_map(seed, n_qubits, n_gates, n_weights=3, names=FISHER_GATES)
    X, Y = make_rows(seed, 2), make_rows(seed, 3)
    assert_close(
        FisherKernel(circuit_map, centered=centered)(X, Y),
        oracles.compute_fisher_kernel(circuit_map, X, Y, centered=centered),
    )


@pytest.mark.parametrize("gate_names", [None, DIAGONAL_HEAVY, FISHER_GATES])
@pytest.mark.parametrize("n_qubits", [13, 15])
def test_states_wider_than_a_block_match_qiskit(n_qubits, gate_names):
    circuit_map = oracles.make_random_map(n_qubits, n_qubits, 120, n_inputs=20, names=gate_names)
    X = make_rows(0, 2, 20)
    states = Simulator().states(circuit_map.encode(X))
    for state, expected in zip(states, oracles.compute_statevectors(circuit_map, X), strict=True):
        assert_close(state * np.vdot(state, expected.data), expected.data)


def test_fisher_kernel_with_cones_wider_than_a_block_matches_qiskit():
    circuit_map = oracles.make_random_map(5, 13, 90, n_inputs=10, n_weights=1, names=["rx", "rzz", "cx", "h", "ryy"])
    X = make_rows(0, 2, 10)
    assert_close(FisherKernel(circuit_map)(X), oracles.compute_fisher_kernel(circuit_map, X, X))


@pytest.mark.parametrize(
    "feature_map",
    [AlternatingMap(3, scale=0.5), HardwareEfficientMap(2), AlternatingMap(n_qubits=2), HeisenbergMap()],
)
def test_kernels_on_built_in_maps_match_qiskit(feature_map):
    X = make_rows(1, 3, 5)
    circuit_map = feature_map.circuit(5)
    assert_close(FidelityKernel(feature_map)(X), oracles.compute_fidelity_kernel(circuit_map, X, X))
    assert_close(ProjectedKernel(feature_map)(X), oracles.compute_projected_kernel(circuit_map, X, X, 1.0))
    assert_close(FisherKernel(feature_map)(X), oracles.compute_fisher_kernel(circuit_map, X, X))


def test_full_zz_map_wider_than_a_block_matches_qiskit():
    X = make_rows(2, 2, 14) / 20
    assert_close(FidelityKernel(ZZMap())(X), oracles.compute_fidelity_kernel(ZZMap().circuit(14), X, X))


def test_weighted_fisher_kernel_matches_qiskit(rng):
    circuit_map, X = AlternatingMap().circuit(3), make_rows(0, 4)
    weights = rng.uniform(0, 2, 12)
    assert_close(
        FisherKernel(circuit_map, term_weights=weights)(X),
        oracles.compute_fisher_kernel(circuit_map, X, X, np.diag(weights)),
    )


@pytest.mark.parametrize(
    "circuit_map", [AlternatingMap(3).circuit(3), oracles.make_random_map(3, 5, 15, n_weights=4, names=FISHER_GATES)]
)
def test_fitted_fisher_information_matches_qiskit(circuit_map):
    X, Y = make_rows(0, 11), make_rows(0, 3)
    features = oracles.compute_fisher_features(circuit_map, X, centered=True)
    information = np.einsum("aid,ajd->ij", features.conj(), features).real / len(X)
    kernel = FisherKernel(circuit_map, centered=True, information="fit").resolve(X)
    assert_close(kernel.information, information)
    expected = oracles.compute_fisher_kernel(
        circuit_map, Y, X, np.linalg.pinv(information, 1e-10, hermitian=True), centered=True
    )
    assert_allclose(kernel(Y, X), expected, atol=1e-8)


@pytest.mark.parametrize("seed", range(2))
def test_fisher_kernel_of_deep_circuit_matches_qiskit(seed):
    """Cones this deep share the gates before them."""
    circuit_map = oracles.make_random_map(seed, 4, 200, n_weights=3, names=FISHER_GATES)
    X = make_rows(seed, 2)
    assert_allclose(FisherKernel(circuit_map)(X), oracles.compute_fisher_kernel(circuit_map, X, X), rtol=1e-9)
