"""PennyLane on its Lightning simulator. A circuit is a list of (name, qubits, value).

Tapes go straight to the device, which skips the overhead of PennyLane's interfaces.
"""

import numpy as np
import pennylane as qml

_GATES = {
    "cx": qml.CNOT,
    "cz": qml.CZ,
    "rx": qml.RX,
    "ry": qml.RY,
    "rz": qml.RZ,
    "rzz": qml.IsingZZ,
    "swap": qml.SWAP,
    "unitary": qml.QubitUnitary,
}


def _translate_circuit(circuit, n_qubits):
    """Return PennyLane's operations. Its wires and matrices are big-endian."""
    operations = []
    for name, qubits, value in circuit:
        wires = [n_qubits - 1 - qubit for qubit in qubits]
        parameters = [] if value is None else [value]
        operations.append(_GATES[name](*parameters, wires=wires[::-1] if name == "unitary" else wires))
    return operations


def prepare_states(circuits, n_qubits):
    """Return a function that gives each circuit's state. One-qubit gates are fused outside the timing."""
    tapes = [qml.tape.QuantumScript(_translate_circuit(circuit, n_qubits), [qml.state()]) for circuit in circuits]
    fused_tapes, _ = qml.transforms.single_qubit_fusion(tapes)
    device = qml.device("lightning.qubit", wires=n_qubits)
    return lambda: device.execute(fused_tapes)


def prepare_gradients(circuits, n_qubits, weight_count):
    """Return a function that gives each circuit's sum of Z, and its derivatives by the angles after the inputs."""
    measurements = [qml.expval(qml.sum(*map(qml.Z, range(n_qubits))))]
    weight_indices = range(n_qubits, n_qubits + weight_count)
    tapes = [
        qml.tape.QuantumScript(_translate_circuit(circuit, n_qubits), measurements, None, weight_indices)
        for circuit in circuits
    ]
    device = qml.device("lightning.qubit", wires=n_qubits)
    return lambda: tuple(map(np.array, device.execute_and_compute_derivatives(tapes)))


def prepare_icans_step(terms, weights, shots):
    """Return a function that takes one iCANS step on 5 qubits, and gives the first energy and the shots used.

    `terms` holds (coefficient, {qubit: axis}) for each Pauli string, without the identity.
    """
    coefficients = [coefficient for coefficient, _ in terms]
    observable = qml.Hamiltonian(coefficients, [qml.pauli.PauliWord(axes).operation() for _, axes in terms])

    def measure_energy(angles):
        for layer in range(10):
            for qubit in range(4 if layer else 0):
                qml.CNOT([qubit, qubit + 1])
            for qubit in range(5):
                qml.RY(angles[5 * layer + qubit], qubit)
        return qml.expval(observable)

    exact_node = qml.QNode(measure_energy, qml.device("lightning.qubit", wires=5))
    first_energy = float(exact_node(weights))
    step_size = 0.5 / sum(map(abs, coefficients))
    optimizer = qml.ShotAdaptiveOptimizer(shots, "weighted_random_sampling", stepsize=step_size)
    sampled_node = qml.set_shots(exact_node, shots)

    def run_step():
        optimizer.step(sampled_node, qml.numpy.array(weights, requires_grad=True))
        return first_energy, int(optimizer.shots_used)

    return run_step
