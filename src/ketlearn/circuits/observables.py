"""Hermitian operators as Pauli strings with real coefficients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from qiskit.quantum_info import Pauli as QiskitPauli
from qiskit.quantum_info import SparseObservable, SparsePauliOp

from ketlearn.arrays import Floats
from ketlearn.circuits.program import Pauli
from ketlearn.circuits.projectors import read_sparse_terms

_HERMITIAN_TOLERANCE = 1e-12


class Observables(NamedTuple):
    """Observables as sums of Pauli strings. Observable k is `offsets[k]` plus the sum over p of entry (p, k) of
    `coefficients` times `paulis[p]`.
    """

    paulis: tuple[Pauli, ...]
    coefficients: Floats
    offsets: Floats

    def combine_expectations(self, pauli_expectations: Floats) -> Floats:
        """Return the observables' expectation values, from `pauli_expectations` of shape (..., n_paulis)."""
        return pauli_expectations @ self.coefficients + self.offsets


def compute_error_gain(coefficients: Any) -> float:
    """Return a bound on the root-mean-square error of `values @ coefficients`, divided by that of `values`.

    `coefficients` is a dense or sparse matrix of shape (n_strings, n_sums).
    """
    magnitudes = abs(coefficients)
    string_count, sum_count = coefficients.shape
    return float(np.sqrt(magnitudes.sum(axis=0).max() * magnitudes.sum(axis=1).max() * string_count / sum_count))


def as_operator(operator: Any, name: str) -> SparsePauliOp:
    """Convert a SparsePauliOp, Pauli or label to a SparsePauliOp with finite coefficients. `name` is for error
    messages.
    """
    if isinstance(operator, QiskitPauli) or (isinstance(operator, str) and operator and not operator.strip("IXYZ")):
        operator = SparsePauliOp(operator)
    if not isinstance(operator, SparsePauliOp):
        raise ValueError(f"{name} must be a SparsePauliOp, or a label such as 'IZ', not {operator!r}.")
    if operator.coeffs.dtype == object or not np.isfinite(operator.coeffs).all():
        raise ValueError(f"{name} must have finite numbers for coefficients, not {operator.coeffs}.")
    return operator


def as_observable(observable: Any) -> SparsePauliOp | SparseObservable:
    """Validate `observable` as `as_operator` does, but accept a SparseObservable too."""
    if not isinstance(observable, SparseObservable):
        return as_operator(observable, "An observable")
    if not np.isfinite(coefficients := np.asarray(observable.coeffs)).all():
        raise ValueError(f"An observable must have finite numbers for coefficients, not {coefficients}.")
    return observable


def extract_hermitian_terms(operator: SparsePauliOp | SparseObservable, name: str) -> dict[Pauli, float]:
    """Return the real coefficient of each distinct Pauli string in `operator`. The identity is the string on no qubits.

    Raise ValueError, starting with `name`, if `operator` is not Hermitian.
    """
    terms: dict[Pauli, complex] = {}
    if isinstance(operator, SparseObservable):
        terms = read_sparse_terms(operator)
    else:
        for axes, qubits, coefficient in operator.to_sparse_list():
            pauli = Pauli(tuple(qubits), axes)
            terms[pauli] = terms.get(pauli, 0) + complex(coefficient)
    largest = max(map(abs, terms.values()), default=0.0)
    if any(abs(coefficient.imag) > _HERMITIAN_TOLERANCE * largest for coefficient in terms.values()):
        raise ValueError(f"{name} must be Hermitian, but it has complex coefficients.")
    return {pauli: coefficient.real for pauli, coefficient in terms.items() if coefficient.real}


def read_observables(operators: Sequence[Any], n_qubits: int, allow_projectors: bool = False) -> Observables:
    """Return the Hermitian `operators` on `n_qubits` qubits as `Observables`: sums over one list of Pauli strings.

    With `allow_projectors`, an operator may be a SparseObservable. Raise ValueError if one has another qubit count, or
    if all are multiples of the identity.
    """
    columns = []
    for user_operator in operators:
        operator = as_observable(user_operator) if allow_projectors else as_operator(user_operator, "An observable")
        if operator.num_qubits != n_qubits:
            raise ValueError(f"An observable acts on {operator.num_qubits} qubits, but the circuit has {n_qubits}.")
        columns.append(extract_hermitian_terms(operator, "An observable"))
    offsets = np.array([terms.pop(Pauli((), ""), 0.0) for terms in columns])
    rows = {pauli: row for row, pauli in enumerate(dict.fromkeys(pauli for terms in columns for pauli in terms))}
    if not rows:
        raise ValueError("There is nothing to measure: give at least one observable that is not a multiple of I.")
    coefficients = np.zeros((len(rows), len(columns)))
    for column, terms in enumerate(columns):
        coefficients[[rows[pauli] for pauli in terms], column] = list(terms.values())
    return Observables(tuple(rows), coefficients, offsets)


def group_measurement_settings(paulis: Sequence[Pauli]) -> list[tuple[dict[int, str], list[int]]]:
    """Group `paulis` into qubit-wise commuting sets. Return (axis by qubit, indices into `paulis`) for each."""
    settings: list[tuple[dict[int, str], list[int]]] = []
    for pauli_index, pauli in enumerate(paulis):
        pauli_axes = dict(zip(*pauli, strict=True))
        for setting_axes, indices in settings:
            if all(setting_axes.get(qubit, axis) == axis for qubit, axis in pauli_axes.items()):
                setting_axes.update(pauli_axes)
                indices.append(pauli_index)
                break
        else:
            settings.append((pauli_axes, [pauli_index]))
    return settings
