"""Convert a reservoir's `observables` parameter to Pauli strings."""

from functools import lru_cache
from typing import Any

import numpy as np
from qiskit.quantum_info import Pauli as QiskitPauli
from qiskit.quantum_info import PauliList, SparsePauliOp
from scipy.sparse import csr_array

from ketlearn.circuits.program import Pauli

PauliSum = list[tuple[Pauli, float]]


def _parse_pauli_label(label: str, first_qubit: int = 0) -> Pauli:
    """Return the Pauli string of a Qiskit `label` whose rightmost letter acts on `first_qubit`."""
    letters = label[::-1]
    return Pauli(tuple(first_qubit + k for k, axis in enumerate(letters) if axis != "I"), letters.replace("I", ""))


@lru_cache(maxsize=256)
def _tile_label(label: str, n_qubits: int) -> list[PauliSum]:
    """Return one observable for each non-overlapping repetition of the Pauli `label` along `n_qubits` qubits.

    Each observable is a list with one (Pauli string, 1.0) term. Raise ValueError unless `label` has only the
    letters I, X, Y and Z, and its length divides `n_qubits`.
    """
    if not label or label.strip("IXYZ") or n_qubits % len(label):
        raise ValueError(
            f"The observable {label!r} must be letters of I, X, Y and Z, as many as the {n_qubits} qubits or a "
            'divisor of that. For several, give a list such as ["X", "Z"].'
        )
    return [[(_parse_pauli_label(label, first_qubit), 1.0)] for first_qubit in range(0, n_qubits, len(label))]


def _parse_observable(observable: Any, n_qubits: int) -> list[PauliSum]:
    """Return the Pauli sums on `n_qubits` qubits that `observable` denotes, as (Pauli string, coefficient) lists.

    A Qiskit operator gives one Pauli sum. A label such as "ZZ" gives one for each repetition along the register.
    Raise ValueError for another type, another qubit count or complex coefficients.
    """
    if isinstance(observable, str):
        return _tile_label(observable, n_qubits)
    if not isinstance(observable, SparsePauliOp | QiskitPauli) or observable.num_qubits != n_qubits:
        raise ValueError(f"An observable must be a label, or a SparsePauliOp on {n_qubits} qubits, not {observable!r}.")
    labels, coefficients = zip(*SparsePauliOp(observable).to_list(), strict=True)
    if not np.isfinite(coefficients).all() or np.abs(np.imag(coefficients)).max() > 1e-12:
        raise ValueError(f"An observable must have real coefficients, unlike {observable!r}.")
    return [[(_parse_pauli_label(label), value.real) for label, value in zip(labels, coefficients, strict=True)]]


def decompose_observables(observables: Any, n_qubits: int) -> tuple[tuple[Pauli, ...], csr_array | None]:
    """Return the distinct Pauli strings of `observables`, and the (strings, observables) matrix that combines them.

    The matrix is None if it would be the identity.
    """
    observable_list = observables if isinstance(observables, list | tuple | PauliList) else [observables]
    sums = [terms for observable in observable_list for terms in _parse_observable(observable, n_qubits)]
    if not sums:
        raise ValueError("observables is empty.")
    paulis: dict[Pauli, int] = {}
    entries = [
        (paulis.setdefault(pauli, len(paulis)), k, value) for k, terms in enumerate(sums) for pauli, value in terms
    ]
    if entries == [(k, k, 1.0) for k in range(len(sums))]:
        return tuple(paulis), None
    rows, columns, values = zip(*entries, strict=True)
    return tuple(paulis), csr_array((values, (rows, columns)))
