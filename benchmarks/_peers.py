"""Gate lists, Gram matrices and state vectors for the peer simulators, each by its fastest method."""

import numpy as np
from qiskit.circuit import ParameterExpression
from scipy.linalg.blas import zherk

from ketlearn.feature_maps import as_feature_map


def list_gates(feature_map, X):
    """Return (name, qubits, angles) for each gate, where angles is None, a number, or one value for each row of `X`.

    This runs outside the timing, so the peers are not charged for computing angles.
    """
    circuit_map = as_feature_map(feature_map)
    circuit = circuit_map.circuit.assign_parameters(circuit_map.weights or {})
    bindings = [dict(zip(circuit_map.inputs, row, strict=True)) for row in X.tolist()]
    gates = []
    for instruction in circuit.data:
        angle = instruction.params[0] if instruction.params else None
        if isinstance(angle, ParameterExpression):
            angle = np.array([angle.bind_all(binding) for binding in bindings])
        name = "rz" if instruction.name == "p" else instruction.name
        gates.append((name, [circuit.find_bit(qubit).index for qubit in instruction.qubits], angle))
    return gates


def compute_blas_gram(states):
    upper = zherk(1.0, states.T, trans=2)
    squares = upper.real**2 + upper.imag**2
    return squares + np.triu(squares, 1).T


def prepare_pennylane_states(gates, n_qubits):
    import pennylane as qml

    operations = {"h": qml.H, "cx": qml.CNOT, "cz": qml.CZ, "ry": qml.RY, "rz": qml.RZ, "rzz": qml.IsingZZ}

    @qml.qnode(qml.device("default.qubit", wires=n_qubits), diff_method=None)
    def compute_states(row_count):
        for name, qubits, angle in gates:
            values = [] if angle is None else [angle[:row_count] if np.ndim(angle) else angle]
            operations[name](*values, wires=qubits)
        return qml.state()

    return lambda row_count: np.ascontiguousarray(compute_states(row_count)).reshape(row_count, -1)
