"""The probabilities of measured outcomes, written as observables."""

from functools import lru_cache

import numpy as np
from scipy.linalg import hadamard

from ketlearn.circuits.observables import Observables
from ketlearn.circuits.program import Pauli

MAX_OUTCOME_QUBITS = 10
"""The matrix from Pauli strings to outcomes has 4**n_qubits entries, and is too large for more qubits."""


@lru_cache(maxsize=16)
def build_outcome_observables(qubits: tuple[int, ...]) -> Observables:
    """Return the projector onto each measurement outcome of `qubits`, as a sum of Pauli strings of Z operators.
    `qubits[0]` is the lowest bit.
    """
    size = 2 ** len(qubits)
    supports = (sorted(qubit for bit, qubit in enumerate(qubits) if mask >> bit & 1) for mask in range(1, size))
    paulis = tuple(Pauli(tuple(support), "Z" * len(support)) for support in supports)
    return Observables(paulis, hadamard(size)[1:] / size, np.full(size, 1 / size))
