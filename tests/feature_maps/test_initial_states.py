"""Circuits applied to an initial state, compared with Qiskit and with state preparation by gates."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from qiskit.circuit import QuantumCircuit
from qiskit.circuit.library import efficient_su2, real_amplitudes
from qiskit.circuit.random import random_circuit
from qiskit.quantum_info import Pauli, Statevector

from ketlearn import ResourceError
from ketlearn.backends import Simulator
from ketlearn.backends.gradients import open_gradient_method
from ketlearn.feature_maps import StateMap
from ketlearn.kernels import QSVC, FidelityKernel, KernelSearch, ProjectedKernel, QuantumFeatures
from ketlearn.kernels.input_validation import encode_rows
from ketlearn.noise import Depolarizing
from ketlearn.variational import KernelAligner, QNNRegressor, QuantumModel


class GateOnlySimulator(Simulator):
    """A subclass receives state-preparation gates, as a user's backend does."""


def make_random_states(n_rows, n_qubits, seed=0):
    states = np.random.default_rng(seed).normal(size=(n_rows, 2 << n_qubits)).view(complex)
    return states / np.linalg.norm(states, axis=1, keepdims=True)


def make_pauli_labels(n_qubits):
    return ["I" * (n_qubits - 1) + "Y", ("XZY" * n_qubits)[:n_qubits], "Z" + "I" * (n_qubits - 1)]


def compute_qiskit_expectations(states, circuit):
    evolved = [Statevector(state).evolve(circuit) for state in states]
    return [
        [evolved_state.expectation_value(Pauli(label)).real for label in make_pauli_labels(circuit.num_qubits)]
        for evolved_state in evolved
    ]


@settings(max_examples=15)
@given(st.sampled_from([1, 2, 5, 10, 11]), st.integers(0, 1000), st.sampled_from(["double", "single"]))
def test_random_circuit_features_match_qiskit(n_qubits, seed, precision):
    circuit, states = random_circuit(n_qubits, 4, min(n_qubits, 3), seed=seed), make_random_states(9, n_qubits, seed)
    features = QuantumFeatures(StateMap(circuit), make_pauli_labels(n_qubits), backend=Simulator(precision=precision))
    tolerance = 1e-12 if precision == "double" else 1e-5
    assert_allclose(features.fit_transform(states), compute_qiskit_expectations(states, circuit), atol=tolerance)


@pytest.mark.parametrize("n_qubits", [3, 10, 18])
def test_values_match_qiskit_and_gradients_match_finite_differences(n_qubits):
    circuit, states = efficient_su2(n_qubits, entanglement="circular", reps=1), make_random_states(2, n_qubits)
    circuit.cz(0, 2), circuit.h(1), circuit.cx(1, 0)
    weights, direction = np.random.default_rng(0).normal(size=(2, circuit.num_parameters))
    batch = encode_rows(StateMap(circuit, weights), states, True)
    observables = QuantumModel(circuit, [], circuit.parameters, make_pauli_labels(n_qubits)).lowered().observables
    with open_gradient_method(Simulator(n_jobs=2), batch.program, observables) as gradients:
        values, jacobian = gradients.jacobian(batch.rows, weights)
        plus, minus = (gradients.values(batch.rows, weights + step * direction) for step in (1e-6, -1e-6))
        summed = gradients.vjp(batch.rows, weights, np.ones_like)
    assert_allclose(values[:1], compute_qiskit_expectations(states[:1], circuit.assign_parameters(weights)), atol=1e-12)
    assert_allclose(jacobian @ direction, (plus - minus) / 2e-6, atol=1e-8)
    assert_allclose(summed, jacobian.sum(axis=(0, 1)), atol=1e-12)


def test_training_matches_state_preparation_by_gates():
    states, feature_map, y = make_random_states(6, 2), StateMap(real_amplitudes(2, reps=1)), np.arange(6.0)
    for make in (
        lambda backend: QNNRegressor(feature_map, max_epochs=3, backend=backend).fit(states, y).predict(states),
        lambda backend: KernelAligner(ProjectedKernel(feature_map, backend=backend), n_steps=3).fit_transform(
            states, y
        ),
        lambda backend: FidelityKernel(feature_map, backend)(states, states[:2]),
    ):
        assert_allclose(make(None), make(GateOnlySimulator()), atol=1e-6)


def test_qubit_limit_applies_only_to_state_preparation_by_gates():
    feature_map, states = StateMap(real_amplitudes(13, reps=1)), make_random_states(2, 13)
    assert_allclose(FidelityKernel(feature_map)(states), np.abs(states @ states.conj().T) ** 2)
    exact = QuantumFeatures(feature_map).fit_transform(states)
    sampled = QuantumFeatures(feature_map, backend=Simulator(shots=10**6, random_state=0)).fit_transform(states)
    assert 0 < np.abs(sampled - exact).max() < 0.005
    with pytest.raises(ResourceError, match="by gates"):
        QuantumFeatures(feature_map, backend=Simulator(noise=Depolarizing(0.1))).fit(states)


@pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning")
@pytest.mark.parametrize(("n_qubits", "is_mixed"), [(2, True), (13, False)])
def test_kernel_search_skips_unsupported_kernels(n_qubits, is_mixed):
    y = np.arange(8) % 2
    states = make_random_states(2, n_qubits)[y]
    X = np.einsum("ri,rj->rij", states, states.conj()) if is_mixed else states
    assert QSVC(KernelSearch(feature_map=StateMap(real_amplitudes(n_qubits, reps=1)))).fit(X, y).score(X, y) == 1


@pytest.mark.parametrize("prepare", [lambda circuit: circuit.reset(0), lambda circuit: circuit.initialize("1", 0)])
def test_reset_of_initial_state_raises(prepare):
    prepare(circuit := QuantumCircuit(2))
    with pytest.raises(ValueError, match=r"reset|initialize"):
        QuantumFeatures(StateMap(circuit)).fit_transform(make_random_states(2, 2))
