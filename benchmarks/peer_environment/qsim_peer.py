"""qsim's fastest route to state vectors, which are in single precision."""

import cirq
import numpy as np
import qsimcirq

_FIXED_GATES = {"cx": cirq.CNOT, "cz": cirq.CZ, "swap": cirq.SWAP}
_GATE_FACTORIES = {
    "rx": cirq.rx,
    "ry": cirq.ry,
    "rz": cirq.rz,
    "rzz": lambda angle: cirq.ZZPowGate(exponent=angle / np.pi),
    "unitary": cirq.MatrixGate,
}


def _translate_circuit(operations, qubits):
    circuit = cirq.Circuit()
    for name, indices, value in operations:
        gate = _FIXED_GATES.get(name) or _GATE_FACTORIES[name](value)
        if name == "unitary":  # Cirq's matrices are big-endian.
            indices = indices[::-1]
        circuit.append(gate.on(*(qubits[index] for index in indices)))
    return qsimcirq.QSimCircuit(circuit).translate_cirq_to_qsim(qubits[::-1])[0]


def prepare_states(circuits, n_qubits, thread_count, max_fused_gate_size):
    """Return a function that simulates `circuits`, each a list of (name, qubits, value), in qsim's compiled call."""
    qubits = cirq.LineQubit.range(n_qubits)
    simulator = qsimcirq.QSimSimulator(qsimcirq.QSimOptions(max_fused_gate_size, thread_count))
    calls = [{**simulator.qsim_options, "c": _translate_circuit(circuit, qubits), "s": 0} for circuit in circuits]
    return lambda: [simulator._sim_module.qsim_simulate_fullstate(call, 0).view(np.complex64) for call in calls]
