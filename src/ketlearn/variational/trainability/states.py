"""Parse the initial state of a trainability analysis, and compute its expectation values and amplitudes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from qiskit.circuit import QuantumCircuit
from qiskit.quantum_info import DensityMatrix, Statevector

from ketlearn.arrays import Complexes, Floats
from ketlearn.backends import Simulator
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.lowering import lower_circuit
from ketlearn.circuits.program import Pauli, Program
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.distributions import as_array
from ketlearn.variational.trainability.pauli_strings import decode_strings

type State = QuantumCircuit | Statevector | DensityMatrix | str | NDArray[Any] | Program | None
_LABEL_GATES = {"0": "", "1": "x", "+": "h", "-": "xh", "r": "hs", "l": "xhs"}


def parse_state(state: Any, n_qubits: int) -> QuantumCircuit | Statevector | DensityMatrix | Program:
    """Validate `state` as a state of `n_qubits` qubits, converting a label to a circuit and an array to a Qiskit state.

    None is |0...0>, and a label such as "++01" has qubit 0 on the right.
    """
    if isinstance(state, Program):
        return state
    if state is None or isinstance(state, str):
        label = "0" * n_qubits if state is None else state
        if not label or set(label) - set(_LABEL_GATES):
            raise ValueError(f"A state's label is made of {', '.join(_LABEL_GATES)}, unlike {label!r}.")
        state = QuantumCircuit(len(label))
        for qubit, letter in enumerate(reversed(label)):
            for name in _LABEL_GATES[letter]:
                getattr(state, name)(qubit)
    if not isinstance(state, QuantumCircuit | Statevector | DensityMatrix):
        array = as_array("state", state, complex)
        if array.shape not in ((1 << n_qubits,), (1 << n_qubits, 1 << n_qubits)):
            raise ValueError(f"A state of {n_qubits} qubits has {1 << n_qubits:,} amplitudes, not shape {array.shape}.")
        state = Statevector(array) if array.ndim == 1 else DensityMatrix(array)
    if state.num_qubits != n_qubits:
        raise ValueError(f"The state has {state.num_qubits} qubits, but the operators have {n_qubits}.")
    if not isinstance(state, QuantumCircuit) and not state.is_valid():
        raise ValueError("The state must be a unit vector, or a positive matrix of trace 1.")
    return state


def _build_batch(state: QuantumCircuit | Program) -> CircuitBatch:
    """Return the one-row circuit batch that prepares `state`, with any weights at zero."""
    program = state if isinstance(state, Program) else lower_circuit(state, [])
    return CircuitBatch(program, np.empty((1, 0)), np.zeros(program.n_weights))


def compute_string_expectations(initial_state: State, strings: Sequence[int], n_qubits: int) -> Floats:
    """Return the expectation value in `initial_state` of each of `strings`, which are encoded as integers."""
    state, paulis = parse_state(initial_state, n_qubits), decode_strings(strings, n_qubits)
    if isinstance(state, Statevector | DensityMatrix):
        return np.array([state.expectation_value(pauli).real for pauli in paulis])
    letters = np.array(list("IXZY"))[paulis.x + 2 * paulis.z]
    pauli_strings = [Pauli(tuple(np.flatnonzero(row != "I").tolist()), "".join(row[row != "I"])) for row in letters]
    batch = _build_batch(state)
    if any(len(gate.qubits) > 1 for gate in batch.program.gates):
        return Simulator().expectations(batch, pauli_strings)[0]
    # A product state needs no more than its Bloch vectors, however long the strings are.
    bloch = Simulator().expectations(batch, [Pauli((qubit,), axis) for qubit in range(n_qubits) for axis in "XZY"])
    table = np.column_stack([np.ones(n_qubits), bloch.reshape(-1, 3)])
    return table[np.arange(n_qubits), paulis.x + 2 * paulis.z].prod(axis=1)


def factor_density_matrix(initial_state: State, n_qubits: int) -> Complexes:
    """Return the (2**n_qubits, rank) matrix V such that the density matrix of `initial_state` is V V^dagger."""
    state = parse_state(initial_state, n_qubits)
    if isinstance(state, DensityMatrix):
        eigenvalues, vectors = interruptible_linalg.eigh(state.data)
        return vectors[:, eigenvalues > 1e-12] * np.sqrt(eigenvalues[eigenvalues > 1e-12])
    return state.data[:, None] if isinstance(state, Statevector) else Simulator().states(_build_batch(state)).T
