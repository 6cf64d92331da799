"""States that exceed the cache, and matrices on many qubits."""

import tracemalloc

import numpy as np
import pytest
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import UnitaryGate
from qiskit.quantum_info import Pauli as QiskitPauli
from qiskit.quantum_info import Statevector
from qiskit_aer import AerSimulator
from qiskit_aer.noise import amplitude_damping_error

from ketlearn.backends import Simulator
from ketlearn.backends.simulator import method_registry
from ketlearn.backends.simulator.methods.density import method as density
from ketlearn.backends.simulator.methods.statevector import method as statevector
from ketlearn.circuits.program import Pauli
from ketlearn.feature_maps import CircuitMap
from ketlearn.noise import AmplitudeDamping

X = Parameter("x")
ROW = np.array([[0.4]])


@pytest.fixture(autouse=True)
def full_state_methods_only(monkeypatch):
    monkeypatch.setattr(method_registry, "METHODS", [statevector.METHOD, density.METHOD])


def build_ring_circuit(n_qubits, distance):
    circuit = QuantumCircuit(n_qubits)
    for qubit in range(n_qubits):
        circuit.ry(X + 0.1 * qubit, qubit)
    for qubit in range(n_qubits):
        circuit.rzx(X + 0.3, qubit, (qubit + distance) % n_qubits)
    return circuit


@pytest.mark.parametrize(("precision", "amplitude_bytes"), [("double", 16), ("single", 8)])
def test_shared_state_peak_memory_is_below_110_percent_of_one_state(precision, amplitude_bytes):
    """X on every qubit of a GHZ state that is rotated by x gives cos(x)."""
    n_qubits, circuit = 22, QuantumCircuit(22)
    circuit.h(0)
    for qubit in range(1, n_qubits):
        circuit.cx(qubit - 1, qubit)
    circuit.rz(X, 7)
    circuit.h(range(n_qubits))
    batch, string = CircuitMap(circuit, [X]).encode(np.tile(ROW, (2, 1))), Pauli(tuple(range(n_qubits)), "Z" * n_qubits)
    simulator = Simulator(n_jobs=2, precision=precision, max_memory=1.1 * (amplitude_bytes << n_qubits))
    np.testing.assert_allclose(simulator.expectations(batch, [string]), np.cos(0.4), atol=1e-5)
    tracemalloc.start()
    simulator.expectations(batch, [string])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < simulator.max_memory


@pytest.mark.parametrize(("n_qubits", "width"), [(11, 11), (12, 6)])
def test_wide_unitary_matches_qiskit(n_qubits, width):
    rng, circuit = np.random.default_rng(0), build_ring_circuit(n_qubits, 3)
    reflection_vector = rng.normal(size=2 << width).view(complex)
    matrix = (
        np.eye(1 << width)
        - 2 * np.outer(reflection_vector, reflection_vector.conj()) / np.vdot(reflection_vector, reflection_vector)
    ) * (reflection_vector / abs(reflection_vector))
    qubits = rng.permutation(n_qubits)[:width].tolist()
    expected = Statevector(circuit.assign_parameters(ROW[0])).evolve(matrix, qubits).data
    circuit.append(UnitaryGate(matrix, check_input=False), qubits)
    state = Simulator().states(CircuitMap(circuit, [X]).encode(ROW))[0]
    assert abs(np.vdot(state, expected)) == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("idle_qubit", [6, 13])
def test_cx_from_another_block_onto_idle_qubit_matches_qiskit(idle_qubit):
    """The nonzero amplitudes of a contiguous block then do not start at its first vector."""
    circuit, qubits = QuantumCircuit(18), [qubit for qubit in range(18) if qubit != idle_qubit]
    for qubit in qubits:
        circuit.ry(X, qubit)
    circuit.cz(qubits[:-1], qubits[1:])
    circuit.cx(17, idle_qubit)
    circuit.cz(qubits, idle_qubit)
    circuit.ry(X, idle_qubit)
    expected = Statevector(circuit.assign_parameters(ROW[0])).data
    state = Simulator().states(CircuitMap(circuit, [X]).encode(ROW))[0]
    assert abs(np.vdot(state, expected)) == pytest.approx(1, abs=1e-12)


def test_blocked_density_matrix_matches_aer():
    n_qubits, circuit, noisy = 10, build_ring_circuit(10, 3), QuantumCircuit(10)
    for gate in circuit.assign_parameters(ROW[0]).data:
        noisy.append(gate)
        for qubit in gate.qubits:
            noisy.append(amplitude_damping_error(0.1), [qubit])
    strings = ["Z" * n_qubits, "ZXZYZZXZZZ"]
    for axes in strings:
        noisy.save_expectation_value(QiskitPauli(axes[::-1]), noisy.qubits, label=axes)
    expected = AerSimulator(method="density_matrix").run(noisy).result().data()
    batch, paulis = CircuitMap(circuit, [X]).encode(ROW), [Pauli(tuple(range(n_qubits)), axes) for axes in strings]
    actual = Simulator(noise=AmplitudeDamping(0.1)).expectations(batch, paulis)[0]
    np.testing.assert_allclose(actual, [expected[axes] for axes in strings], atol=1e-13)
