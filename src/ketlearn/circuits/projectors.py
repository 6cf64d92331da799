"""Strings with projectors. A `Pauli` may hold the letters of Qiskit's SparseObservable as well as X, Y and Z."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from qiskit.quantum_info import SparseObservable

from ketlearn.arrays import Floats
from ketlearn.circuits.program import Pauli

PROJECTORS = {"0": ("Z", 1), "1": ("Z", -1), "+": ("X", 1), "-": ("X", -1), "r": ("Y", 1), "l": ("Y", -1)}
"""For each projector's letter, the axis and the eigenvalue that it selects."""
MAX_EXPANDED_PROJECTORS = 10
"""A term with k projectors is a sum of 2**k Pauli strings. Above this k, it stays one string."""


def count_projectors(axes: str) -> int:
    """Return how many letters of `axes`, an operator's one-qubit factors, denote projectors instead of
    Pauli operators.
    """
    return sum(letter in PROJECTORS for letter in axes)


def has_projectors(paulis: Iterable[Pauli]) -> bool:
    """Return whether any operator in `paulis` has a one-qubit projector as a factor, that is, a letter other than X, Y
    and Z.
    """
    return any(pauli.axes.strip("XYZ") for pauli in paulis)


def get_measurement_axes(pauli: Pauli) -> str:
    """Return the axis along which each qubit of `pauli` is measured."""
    return "".join(PROJECTORS[letter][0] if letter in PROJECTORS else letter for letter in pauli.axes)


def read_sparse_terms(observable: SparseObservable) -> dict[Pauli, complex]:
    """Return the coefficient of each term (a product of Pauli operators and projectors) of the SparseObservable
    `observable`. A term with at most `MAX_EXPANDED_PROJECTORS` projectors is expanded into Pauli strings.
    """
    terms = observable.to_sparse_list()
    wide_terms = [term for term in terms if count_projectors(term[0]) > MAX_EXPANDED_PROJECTORS]
    if wide_terms:
        expanded_terms = [term for term in terms if count_projectors(term[0]) <= MAX_EXPANDED_PROJECTORS]
        observable = SparseObservable.from_sparse_list(expanded_terms, observable.num_qubits)
    coefficients: dict[Pauli, complex] = defaultdict(complex)
    for axes, qubits, coefficient in [*observable.as_paulis().to_sparse_list(), *wide_terms]:
        coefficients[Pauli(tuple(qubits), axes)] += coefficient
    return coefficients


def evaluate_strings(
    paulis: Sequence[Pauli],
    evaluate_paulis: Callable[[tuple[Pauli, ...]], Floats],
    evaluate_projectors: Callable[[tuple[Pauli, ...]], Floats],
) -> Floats:
    """Return the (n_rows, len(paulis)) expectation values of `paulis`, which are products of Pauli operators and
    projectors, in order.

    The strings of only X, Y and Z go to `evaluate_paulis`, and those with a projector to `evaluate_projectors`. Each
    callback is called at most once.
    """
    mask = np.array([has_projectors([pauli]) for pauli in paulis])
    blocks = [
        evaluate(tuple(paulis[index] for index in np.flatnonzero(selected).tolist()))
        for evaluate, selected in ((evaluate_paulis, ~mask), (evaluate_projectors, mask))
        if selected.any()
    ]
    return np.hstack(blocks)[:, np.argsort(np.argsort(mask, kind="stable"))]
