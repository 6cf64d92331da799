"""A batch as Qiskit circuits, for backends that are written outside the package."""

from qiskit.circuit import QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate
from qiskit.quantum_info import Pauli, SparsePauliOp

from ketlearn.backends.device.experiments.kernels import to_circuit_batch
from ketlearn.circuits.batches import Batch
from ketlearn.circuits.directives import list_directives, merge_directives
from ketlearn.circuits.program import decode_square_matrix


def to_qiskit(batch: Batch) -> list[QuantumCircuit]:
    """Return the Qiskit circuits that prepare the states of `batch`.

    Parameters
    ----------
    batch : Batch
        As a backend's methods receive it, or from a feature map's `encode`.

    Returns
    -------
    list of QuantumCircuit
        One for each row, with no free parameters and no measurements. Barriers and delays are kept, and the global
        phase is not.

    Examples
    --------
    >>> import numpy as np
    >>> from ketlearn.feature_maps import ZZMap
    >>> [circuit.num_qubits for circuit in to_qiskit(ZZMap().encode(np.ones((2, 3))))]
    [3, 3]
    """
    program, rows, weights = to_circuit_batch(batch)
    circuits = [QuantumCircuit(program.n_qubits) for _ in rows]
    angles = program.angles.gather_values(program.angles.evaluate(rows, weights))
    gates = merge_directives(list(enumerate(program.gates)), list_directives(program.sources))
    for circuit, row_angles in zip(circuits, angles.T, strict=True):
        for gate in gates:
            if gate.name == "delay":
                circuit.delay(round(float(gate.angles[0])), *gate.qubits)
            elif gate.name == "delay_seconds":
                circuit.delay(float(gate.angles[0]), *gate.qubits, unit="s")
            elif gate.name == "unitary":
                circuit.unitary(decode_square_matrix(gate.unitary, complex), gate.qubits)
            elif gate.generator:
                evolution = PauliEvolutionGate(SparsePauliOp.from_list(gate.generator.fixed), row_angles[gate.slot])
                circuit.append(evolution, gate.qubits)
            elif gate.name != "rotation":
                getattr(circuit, gate.name)(*gate.qubits)
            elif hasattr(circuit, name := f"r{gate.axes.lower()}"):
                getattr(circuit, name)(row_angles[gate.slot], *gate.qubits)
            else:
                rotation = PauliEvolutionGate(Pauli(gate.axes[::-1]), row_angles[gate.slot] / 2)
                circuit.compose(rotation.definition, gate.qubits, inplace=True)
    return circuits
