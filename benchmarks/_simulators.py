"""Random circuits from several families, and each peer simulator's fastest method for them."""

from typing import Any, NamedTuple

import numpy as np
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import random_unitary

from benchmarks._peer_process import lightning, mindquantum, qsim

LAYER_COUNT = 6


class GateSpec(NamedTuple):
    name: str
    qubits: tuple[int, ...]
    value: Any = None
    """An angle, or a matrix. Qubit k's first RY takes input k instead."""


def _draw_rotations(n_qubits, rng, axes):
    return [GateSpec(f"r{axis}", (k,), rng.uniform(-3, 3)) for k in range(n_qubits) for axis in axes]


def _draw_qubit_pairs(n_qubits, rng):
    return map(tuple, rng.permutation(n_qubits)[: n_qubits - n_qubits % 2].reshape(-1, 2).tolist())


def _draw_strongly_entangling_layer(n_qubits, rng):
    distance = int(rng.integers(1, n_qubits))
    return _draw_rotations(n_qubits, rng, "zyz") + [
        GateSpec("cx", (k, (k + distance) % n_qubits)) for k in range(n_qubits)
    ]


def _draw_cz_chain_layer(n_qubits, rng):
    return _draw_rotations(n_qubits, rng, "yz") + [
        GateSpec("cz", (k, k + 1)) for k in [*range(0, n_qubits - 1, 2), *range(1, n_qubits - 1, 2)]
    ]


def _draw_random_pair_layer(n_qubits, rng):
    entanglers = [GateSpec(str(rng.choice(["cx", "cz", "swap"])), pair) for pair in _draw_qubit_pairs(n_qubits, rng)]
    return _draw_rotations(n_qubits, rng, rng.choice(["xz", "yz", "zx"])) + entanglers


def _draw_qaoa_layer(n_qubits, rng):
    edges = [pair for _ in range(3) for pair in _draw_qubit_pairs(n_qubits, rng)]
    return [GateSpec("rzz", edge, rng.uniform(-3, 3)) for edge in edges] + _draw_rotations(n_qubits, rng, "x")


def _draw_quantum_volume_layer(n_qubits, rng):
    return [GateSpec("unitary", pair, random_unitary(4, seed=rng).data) for pair in _draw_qubit_pairs(n_qubits, rng)]


FAMILIES = {
    "strongly entangling": _draw_strongly_entangling_layer,
    "CZ chain": _draw_cz_chain_layer,
    "random pairs": _draw_random_pair_layer,
    "QAOA": _draw_qaoa_layer,
    "quantum volume": _draw_quantum_volume_layer,
}


def draw_gates(family, n_qubits, seed):
    """Draw the gates that follow the RY encoding of the inputs."""
    rng = np.random.default_rng(seed)
    return [gate for _ in range(LAYER_COUNT) for gate in FAMILIES[family](n_qubits, rng)]


def get_angles(gates):
    return np.array([gate.value for gate in gates if isinstance(gate.value, float)])


def to_qiskit_circuit(gates, n_qubits, trainable=False):
    """Return the circuit, its inputs and its weights. Every angle of `gates` is a weight if `trainable`."""
    x, circuit = ParameterVector("x", n_qubits), QuantumCircuit(n_qubits)
    weights = ParameterVector("w", len(get_angles(gates)) * trainable)
    for qubit in range(n_qubits):
        circuit.ry(x[qubit], qubit)
    remaining_weights = iter(weights)
    for name, qubits, value in gates:
        if name == "unitary":
            circuit.unitary(value, qubits)
        else:
            getattr(circuit, name)(*([] if value is None else [next(remaining_weights, value)]), *qubits)
    return circuit, x, weights


def prepend_encoding(gates, row):
    return [GateSpec("ry", (k,), x) for k, x in enumerate(row.tolist())] + gates


def _list_circuits(gates, X):
    return [list(map(tuple, prepend_encoding(gates, row))) for row in X]


def prepare_lightning_states(gates, X):
    return lightning.prepare_states(_list_circuits(gates, X), X.shape[1])


def prepare_lightning_gradients(gates, X):
    return lightning.prepare_gradients(_list_circuits(gates, X), X.shape[1], len(get_angles(gates)))


def prepare_qsim_states(circuits, n_qubits, thread_count, max_fused_gate_size):
    """Return a function that simulates `circuits`, each a list of GateSpec, in single precision."""
    tuples = [list(map(tuple, circuit)) for circuit in circuits]
    return qsim.prepare_states(tuples, n_qubits, thread_count, max_fused_gate_size)


def prepare_mindquantum_states(gates, X):
    return mindquantum.prepare_states(list(map(tuple, gates)), X)


def prepare_mindquantum_gradients(gates, X, thread_count):
    return mindquantum.prepare_gradients(list(map(tuple, gates)), X, get_angles(gates), thread_count)
