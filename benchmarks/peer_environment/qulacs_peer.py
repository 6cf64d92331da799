"""Qulacs's fastest route for each benchmark. Its rotations have the opposite sign to Qiskit's.

A `prepare_` function builds circuits outside the timing, and returns the function to time. `gates` holds
(name, qubits, angle) for each gate, where angle is None, a number, or one value for each row.
"""

import itertools
import math

import networkx as nx
import numpy as np
from qulacs import (
    DensityMatrix,
    Observable,
    ParametricQuantumCircuit,
    PauliOperator,
    QuantumCircuit,
    QuantumState,
    gate,
)

from benchmarks.peer_environment.ising_tables import build_ising_tables

_ZZ = [3, 3]


def _build_circuit(gates, n_qubits):
    """Return a parametric circuit, and its angles with shape (parameters, rows)."""
    circuit, angles = ParametricQuantumCircuit(n_qubits), []
    for name, qubits, angle in gates:
        if angle is None:
            gate_name = "CNOT" if name == "cx" else name.upper()
            getattr(circuit, f"add_{gate_name}_gate")(*qubits)
        elif np.ndim(angle) == 0 and name == "rzz":
            circuit.add_multi_Pauli_rotation_gate(qubits, _ZZ, -angle)
        elif np.ndim(angle) == 0:
            getattr(circuit, f"add_{name.upper()}_gate")(*qubits, -angle)
        elif name == "rzz":
            circuit.add_parametric_multi_Pauli_rotation_gate(qubits, _ZZ, 0)
            angles.append(-angle)
        else:
            getattr(circuit, f"add_parametric_{name.upper()}_gate")(*qubits, 0)
            angles.append(-angle)
    return circuit, np.array(angles)


def prepare_states(gates, n_qubits, default_row_count=None):
    """Return a function that simulates the first `row_count` rows."""
    circuit, angles = _build_circuit(gates, n_qubits)
    state = QuantumState(n_qubits)

    def simulate_rows(row_count=default_row_count):
        states = np.empty((row_count, 2**n_qubits), complex)
        for row, row_angles in enumerate(angles.T[:row_count].tolist()):
            for index, angle in enumerate(row_angles):
                circuit.set_parameter(index, angle)
            state.set_zero_state()
            circuit.update_quantum_state(state)
            states[row] = state.get_vector()
        return states

    return simulate_rows


def prepare_evolved_states(gates, n_qubits, initial_states):
    """Return a function that applies fixed gates to each of `initial_states`."""
    circuit, _ = _build_circuit(gates, n_qubits)
    state = QuantumState(n_qubits)

    def evolve_states():
        states = np.empty_like(initial_states)
        for row, amplitudes in enumerate(initial_states):
            state.load(amplitudes)
            circuit.update_quantum_state(state)
            states[row] = state.get_vector()
        return states

    return evolve_states


def prepare_expectations(compute_states, pauli_strings):
    """Return a function that gives each (axes, qubits) string's expectation value in each of `compute_states()`."""
    operators = [PauliOperator(list(qubits), axes, 1) for axes, qubits in pauli_strings]

    def compute_expectations():
        vectors = compute_states()
        state = QuantumState(vectors.shape[1].bit_length() - 1)
        values = []
        for vector in vectors:
            state.load(vector)
            values.append([operator.get_expectation_value(state).real for operator in operators])
        return np.array(values)

    return compute_expectations


def compute_fisher_features(gates, n_qubits, row_count):
    """Return dense Fisher features of the first `row_count` rows: one pass forward, and back from each weight."""
    features = []
    for row in range(row_count):
        state, inverses, terms = QuantumState(n_qubits), [], []
        for name, qubits, angle in gates:
            if angle is None:
                forward = backward = gate.CZ(*qubits)
            else:
                value = angle[row] if np.ndim(angle) else angle
                make_rotation = getattr(gate, name.upper())
                forward, backward = make_rotation(*qubits, -value), make_rotation(*qubits, value)
            if angle is not None and np.ndim(angle) == 0:
                term = state.copy()
                generator = getattr(gate, name[1].upper())(*qubits)
                for step in [generator, *reversed(inverses)]:
                    step.update_quantum_state(term)
                terms.append(term.get_vector())
            forward.update_quantum_state(state)
            inverses.append(backward)
        features.append(np.concatenate(terms).view(float) / np.sqrt(len(terms)))
    return np.array(features)


def prepare_minimum_accuracy(gates, X, y):
    """Return a function that finds the best accuracy of a threshold on any one Pauli string."""
    n_qubits = X.shape[1]
    operators = [
        PauliOperator(" ".join(f"{axis} {qubit}" for qubit, axis in enumerate(axes) if axis != "I"), 1.0)
        for axes in itertools.product("IXYZ", repeat=n_qubits)
    ]
    simulate_rows, state = prepare_states(gates, n_qubits), QuantumState(n_qubits)

    def compute_minimum_accuracy():
        values = np.empty((len(operators), len(X)))
        for row, amplitudes in enumerate(simulate_rows(len(X))):
            state.load(amplitudes)
            values[:, row] = np.real([operator.get_expectation_value_single_thread(state) for operator in operators])
        order = np.argsort(values, axis=1)
        has_gap = np.diff(np.take_along_axis(values, order, axis=1), axis=1) > 1e-9
        margins = np.abs(y.sum() - 2 * np.cumsum(y[order], axis=1)[:, :-1])
        return (1 + (margins * has_gap).max() / len(y)) / 2

    return compute_minimum_accuracy


def prepare_gradients(gates, n_qubits, X):
    """Return a function that gives each row's sum of Z, and the gradient of their total.

    The first `n_qubits` gates take the inputs, and every later rotation is a weight.
    """
    circuit, observable, state = ParametricQuantumCircuit(n_qubits), Observable(n_qubits), QuantumState(n_qubits)
    for name, qubits, angle in gates:
        if name == "cx":
            circuit.add_CNOT_gate(*qubits)
        else:
            getattr(circuit, f"add_parametric_{name.upper()}_gate")(*qubits, -angle)
    for qubit in range(n_qubits):
        observable.add_operator(1.0, f"Z {qubit}")

    def compute_gradient():
        values, gradient = [], 0
        for row in X.tolist():
            for qubit, angle in enumerate(row):
                circuit.set_parameter(qubit, -angle)
            state.set_zero_state()
            circuit.update_quantum_state(state)
            values.append(observable.get_expectation_value(state).real)
            gradient -= np.array(circuit.backprop(observable)[n_qubits:])
        return np.array(values), gradient

    return compute_gradient


def run_reservoir(rotations, damping_rates, inputs, feedback_gains=()):
    """Return each qubit's Z after each step of RX and RZZ `rotations`, given as (qubits, slope), and damping."""
    n_qubits = len(damping_rates)
    circuit, state, observables = ParametricQuantumCircuit(n_qubits), DensityMatrix(n_qubits), []
    for qubits, _ in rotations:
        if len(qubits) == 1:
            circuit.add_parametric_RX_gate(*qubits, 0)
        else:
            circuit.add_parametric_multi_Pauli_rotation_gate(qubits, _ZZ, 0)
    for qubit, rate in enumerate(damping_rates):
        circuit.add_gate(gate.AmplitudeDampingNoise(qubit, rate))
        observables.append(Observable(n_qubits))
        observables[-1].add_operator(1, f"Z {qubit}")
    outputs = []
    for value in inputs.tolist():
        if outputs and feedback_gains:
            value += math.fsum(gain * output for gain, output in zip(feedback_gains, outputs[-1], strict=True))
        for index, (_, slope) in enumerate(rotations):
            circuit.set_parameter(index, -slope * value)
        circuit.update_quantum_state(state)
        outputs.append([observable.get_expectation_value(state).real for observable in observables])
    return np.array(outputs)


def _compute_energy_histogram(graph, pulses, times, is_tabulated):
    state = QuantumState(len(graph))
    energy, field = build_ising_tables(graph)
    total = (energy + field).astype(np.intp) if is_tabulated else None
    for time, angle in zip((0, *times), pulses, strict=True):
        circuit = QuantumCircuit(len(graph))
        if time and is_tabulated:
            state.load(state.get_vector() * np.exp(-1j * time * np.arange(total.max() + 1))[total])
        elif time:
            for edge in graph.edges:
                circuit.add_multi_Pauli_rotation_gate(list(edge), _ZZ, -time / 2)
            for node, label in graph.nodes(data="label"):
                circuit.add_RZ_gate(node, time * (label + graph.degree[node] / 2))
        for node in graph:
            circuit.add_RotY_gate(node, 2 * angle)
        circuit.update_quantum_state(state)
    amplitudes = state.get_vector()
    return np.bincount(energy, amplitudes.real**2 + amplitudes.imag**2)


def prepare_energy_histograms(node_link_graphs, pulses, times, is_tabulated):
    """Return a function that gives each graph's Ising energy histogram, by gates or by tabulated phases."""
    graphs = [nx.node_link_graph(data) for data in node_link_graphs]
    return lambda: [_compute_energy_histogram(graph, pulses, times, is_tabulated) for graph in graphs]
