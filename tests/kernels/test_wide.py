"""Matrix product states."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from qiskit.circuit import ParameterVector, QuantumCircuit

from ketlearn import ResourceError, TruncationWarning
from ketlearn.backends import Simulator
from ketlearn.backends.simulator import method_registry
from ketlearn.backends.simulator.methods.tensor_network import method as networks
from ketlearn.feature_maps import AlternatingMap, HardwareEfficientMap, HeisenbergMap, ZZMap
from ketlearn.kernels import FidelityKernel, TruncatedFidelityKernel
from tests import oracles


def compute_mps_fidelity(feature_map, X, Y=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(method_registry, "METHODS", [networks.EXACT])
        return FidelityKernel(feature_map)(X, Y)


@given(st.integers(0, 2**31), st.integers(1, 8), st.integers(0, 25))
def test_random_circuits_equal_qiskit(seed, n_qubits, n_gates):
    circuit_map = oracles.make_random_map(seed, n_qubits, n_gates, n_weights=1)
    X = np.random.default_rng(seed).normal(size=(10, 3))
    assert_allclose(
        compute_mps_fidelity(circuit_map, X[:2], X), oracles.compute_fidelity_kernel(circuit_map, X[:2], X), atol=1e-10
    )


@pytest.mark.parametrize(
    "feature_map",
    [ZZMap(2, "linear", 0.1), ZZMap(2, "circular", 0.1), AlternatingMap(5), HardwareEfficientMap(3), HeisenbergMap()],
)
def test_built_in_maps_equal_their_state_vectors(feature_map, rng):
    X = rng.normal(size=(19, 11)) / 5
    states = Simulator().states(feature_map.encode(X))
    assert_allclose(compute_mps_fidelity(feature_map, X), np.abs(states.conj() @ states.T) ** 2, atol=1e-10)


def test_permuted_chain_of_200_qubits_matches_closed_form(rng):
    order, x = rng.permutation(200).tolist(), ParameterVector("x", 199)
    circuit = QuantumCircuit(200)
    circuit.h(range(200))
    for k, angle in enumerate(x):
        circuit.rzz(angle, order[k], order[k + 1])
    X = rng.normal(size=(5, 199)) / 10
    assert_allclose(FidelityKernel(circuit)(X), (np.cos((X[:, None] - X) / 2) ** 2).prod(axis=2), atol=1e-12)


def test_truncation_happens_only_on_request_and_bounds_its_error(rng):
    X, feature_map = rng.normal(size=(6, 8)) / 4, HeisenbergMap(steps=3)
    exact, bounds = FidelityKernel(feature_map)(X), []
    for max_bond in (2, 6, 16):
        values, bound = TruncatedFidelityKernel(feature_map, max_bond).with_error(X)
        assert np.abs(values - exact).max() <= bound + 1e-10
        bounds.append(bound)
    assert bounds[0] > bounds[1] > 1e-6 > bounds[2]
    with pytest.warns(TruncationWarning, match="max_bond=6"):
        TruncatedFidelityKernel(feature_map, 6)(X)
    with pytest.raises(ResourceError):
        FidelityKernel(HeisenbergMap(steps=12))(np.ones((2, 50)))
