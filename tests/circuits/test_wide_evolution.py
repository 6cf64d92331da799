"""Evolutions that are too wide for a matrix, against SciPy's action of the exponential."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate, UnitaryGate
from qiskit.quantum_info import SparsePauliOp, Statevector, random_pauli_list, random_unitary
from scipy.sparse.linalg import expm_multiply

import ketlearn
from ketlearn.backends import Simulator, Twin, to_qiskit
from ketlearn.backends.simulator.dispatch import dispatch_request
from ketlearn.backends.simulator.requests import ExpectationGradient, OverlapGradient, ProbabilityGradient
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.evolution import has_commuting_terms
from ketlearn.circuits.lowering import Lowering, lower_circuit
from ketlearn.circuits.program import Pauli
from ketlearn.kernels import FidelityKernel
from ketlearn.noise import AmplitudeDamping
from ketlearn.variational import QuantumModel
from workloads.mock_ibm_service import make_chip

N = 12
x, w = ParameterVector("x", 2), ParameterVector("w", 2)
ROWS, WEIGHTS = np.array([[0.3, -0.8], [7.1, 0.4], [0.0, 0.0]]), np.array([0.6, -0.2])
H = SparsePauliOp(random_pauli_list(N - 1, 12, seed=1, phase=False), np.random.default_rng(1).normal(size=12) / 2)
PAULIS = (Pauli((0,), "Y"), Pauli((2, 11), "XZ"), Pauli((5,), "Z"))


def build_circuit():
    built = QuantumCircuit(N)
    built.h([0, 4, 11])
    built.cx(0, 7)
    built.cz(4, 11)
    built.ry(x[1] + w[1], range(N))
    built.append(PauliEvolutionGate(H, x[0] * w[0]), range(N - 1, 0, -1))
    built.append(UnitaryGate(random_unitary(4, seed=0)), [9, 0])
    built.rxx(x[0] * w[1], 2, 0)
    built.append(PauliEvolutionGate(H, x[1]), range(N - 1))
    return built


def compute_exact_state(bound):
    state = Statevector.from_label("0" * N)
    for instruction in bound.data:
        operation, qubits = instruction.operation, [bound.find_bit(qubit).index for qubit in instruction.qubits]
        if isinstance(operation, PauliEvolutionGate):
            matrix = operation.operator.apply_layout(qubits, N).to_matrix(sparse=True)
            state = Statevector(expm_multiply(-1j * float(operation.time) * matrix, state.data))
        else:
            state = state.evolve(operation, qubits)
    return state


BATCH = CircuitBatch(lower_circuit(build_circuit(), [p.name for p in x], [p.name for p in w]), ROWS, WEIGHTS)


def test_states_overlaps_and_expectations_are_exact():
    states = [compute_exact_state(build_circuit().assign_parameters({x: row, w: WEIGHTS})) for row in ROWS]
    amplitudes = np.array(states)
    assert_allclose(np.abs((Simulator().states(BATCH).conj() * amplitudes).sum(axis=1)), 1, atol=1e-12)
    assert compute_exact_state(to_qiskit(BATCH)[0]).equiv(states[0])
    fidelities = np.abs(amplitudes.conj() @ amplitudes.T) ** 2
    assert_allclose(Simulator().overlaps(BATCH), fidelities, atol=1e-12)
    assert_allclose(Simulator().overlaps(BATCH, BATCH._replace(rows=ROWS[1:])), fidelities[:, 1:], atol=1e-12)
    expected_values = [
        [state.expectation_value(SparsePauliOp(p.axes[::-1]), p.qubits).real for p in PAULIS] for state in states
    ]
    assert_allclose(Simulator().expectations(BATCH, PAULIS), expected_values, atol=1e-12)


def compute_finite_differences(function):
    shifted_batches = [[BATCH._replace(weights=WEIGHTS + sign * step) for sign in (1, -1)] for step in 1e-6 * np.eye(2)]
    return np.stack([(function(up) - function(down)) / 2e-6 for up, down in shifted_batches], axis=-1)


def test_gradients_match_finite_differences():
    simulator, rng = Simulator(), np.random.default_rng(0)
    jacobian, cotangents = (
        compute_finite_differences(lambda b: simulator.expectations(b, PAULIS)),
        rng.normal(size=(3, 3)),
    )
    observables = [SparsePauliOp.from_sparse_list([(p.axes, p.qubits, 1)], N) for p in PAULIS]
    assert_allclose(
        QuantumModel(build_circuit(), x, w, observables).value_and_jacobian(ROWS, WEIGHTS)[1], jacobian, atol=1e-7
    )
    symmetric, outcomes = cotangents + cotangents.T, rng.normal(size=(3, 2**N))
    with simulator.running() as run:
        actual = dispatch_request(ExpectationGradient(BATCH, PAULIS, cotangents), run)
        assert_allclose(actual, np.einsum("rp,rpw->rw", cotangents, jacobian), atol=1e-7)
        expected = compute_finite_differences(lambda b: (np.abs(simulator.states(b)) ** 2 * outcomes).sum(axis=1))
        assert_allclose(dispatch_request(ProbabilityGradient(BATCH, outcomes), run), expected, atol=1e-7)
        expected = compute_finite_differences(lambda b: (simulator.overlaps(b) * symmetric).sum())
        assert_allclose(dispatch_request(OverlapGradient(BATCH, lambda _: symmetric), run), expected, atol=1e-7)


def test_gate_only_operations_reject_evolution_gate():
    with pytest.raises(ValueError, match=r"needs gates.*decompose"):
        Twin(make_chip()).overlaps(BATCH)
    with pytest.raises(ValueError, match=r"needs gates.*decompose"):
        QuantumModel(build_circuit(), x, w, ["Z" * N], backend=Simulator(shots=10)).value_and_jacobian(ROWS, WEIGHTS)


def test_noise_is_equal_for_decomposed_and_undecomposed_evolution(monkeypatch):
    narrow = QuantumCircuit(4)
    narrow.ry(x[1], range(4))
    narrow.append(PauliEvolutionGate(SparsePauliOp(["XYZI", "ZIIX", "IXXY"]), x[0]), range(4))
    programs = [lower_circuit(narrow, [p.name for p in x])]
    monkeypatch.setattr(Lowering, "max_decomposed_qubits", 3)
    programs.append(lower_circuit(narrow, [p.name for p in x]))
    assert [program.has_evolution for program in programs] == [False, True]
    noisy = Simulator(noise=AmplitudeDamping(0.1))
    assert_allclose(*(noisy.overlaps(CircuitBatch(program, ROWS, np.empty(0))) for program in programs), atol=1e-12)


def test_wide_evolution_survives_save_and_load(tmp_path):
    kernel = FidelityKernel(build_circuit().assign_parameters({w: WEIGHTS}))
    ketlearn.save(kernel, tmp_path / "kernel")
    assert_allclose(ketlearn.load(tmp_path / "kernel")(ROWS), kernel(ROWS), atol=1e-12)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.text("IIXYZ", min_size=3, max_size=3), min_size=1, max_size=4))
def test_has_commuting_terms_matches_qiskit(labels):
    operator = SparsePauliOp(labels)
    assert has_commuting_terms(operator) == all(a.commutes(b) for a in operator.paulis for b in operator.paulis)
