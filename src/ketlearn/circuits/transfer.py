"""The Pauli basis. A state is the vector of Tr(P rho), and a channel is a real matrix on such vectors.

A Pauli string's index has one base-4 digit for each qubit, qubit 0 lowest, with I, X, Y, Z as 0, 1, 2, 3.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ketlearn.arrays import PAULIS, Complexes, Floats, Integers
from ketlearn.circuits.program import ANY_AXIS, Gate
from ketlearn.errors import ResourceError

PAULI_LETTERS = "IXYZ"
# A transfer matrix on k qubits has 16^k entries.
MAX_CHANNEL_QUBITS = 5


def _apply_to_each_qubit(matrix: NDArray[Any], vectors: NDArray[Any], n_qubits: int) -> Complexes:
    """Apply the 4 x 4 `matrix` to each qubit's base-4 index digit of `vectors`, which have 4**n_qubits entries each."""
    for _ in range(n_qubits):  # Each iteration moves the lowest digit to the highest position.
        vectors = matrix @ vectors.reshape(len(vectors), -1, 4).swapaxes(1, 2)
    return vectors


def to_pauli_vectors(matrices: NDArray[Any]) -> Complexes:
    """Return Tr(P matrix) for each of `matrices` and each Pauli string P, with shape (count, 4**n_qubits)."""
    count, n = len(matrices), matrices.shape[1].bit_length() - 1
    order = [0, *(1 + qubit + side * n for qubit in range(n) for side in (0, 1))]
    paired = matrices.reshape(count, *[2] * 2 * n).transpose(order)
    return _apply_to_each_qubit(PAULIS.reshape(4, 4).conj(), paired, n).reshape(count, -1)


def from_pauli_vectors(vectors: NDArray[Any]) -> Complexes:
    """Return the matrices whose Pauli vectors, Tr(P matrix) for each Pauli string P, are `vectors`. This inverts
    `to_pauli_vectors`.
    """
    count, n = len(vectors), vectors.shape[1].bit_length() // 2
    paired = _apply_to_each_qubit(PAULIS.reshape(4, 4).T / 2, vectors, n).reshape(count, *[2] * 2 * n)
    return paired.transpose(0, *range(1, 2 * n, 2), *range(2, 2 * n + 1, 2)).reshape(count, 2**n, 2**n)


@lru_cache(maxsize=MAX_CHANNEL_QUBITS)
def _build_pauli_basis(n_qubits: int) -> Complexes:
    """Return the matrix P / 2**n_qubits of every Pauli string P, in index order."""
    return from_pauli_vectors(np.eye(4**n_qubits))


def check_channel_size(n_qubits: int) -> None:
    """Raise ResourceError if a channel on `n_qubits` qubits exceeds `MAX_CHANNEL_QUBITS`."""
    if n_qubits > MAX_CHANNEL_QUBITS:
        raise ResourceError(
            f"A channel on {n_qubits} qubits is past the limit of {MAX_CHANNEL_QUBITS}. Split it into smaller ones."
        )


def compute_kraus_transfer(operators: ArrayLike) -> Floats:
    """Return the Pauli transfer matrix of the Kraus `operators`. Raise ValueError if they do not preserve the trace."""
    kraus = np.asarray(operators, complex)
    if kraus.ndim != 3 or kraus.shape[1] != kraus.shape[2] or kraus.shape[1] < 2 or kraus.shape[1].bit_count() != 1:
        raise ValueError(f"Kraus operators must be a list of 2^n x 2^n matrices, not of shape {kraus.shape}.")
    n_qubits = kraus.shape[1].bit_length() - 1
    check_channel_size(n_qubits)
    error = np.abs(np.einsum("kji,kjl->il", kraus.conj(), kraus) - np.eye(kraus.shape[1])).max()
    if not error < 1e-8:
        raise ValueError(f"The Kraus operators' sum of K^dagger K differs from the identity by {error:.3g}.")
    basis = _build_pauli_basis(n_qubits)
    superoperator_tensor = np.tensordot(kraus, kraus.conj(), (0, 0))
    transfer = to_pauli_vectors(np.tensordot(basis, superoperator_tensor, ((1, 2), (1, 3)))).real.T.copy()
    transfer[np.abs(transfer) < 1e-15] = 0
    transfer[0] = np.eye(1, len(transfer))  # Set exactly, so that rounding errors cannot change the trace.
    return transfer


def compute_superoperator(transfer: Floats) -> Complexes:
    """Convert the Pauli transfer matrix `transfer` to the matrix that acts on row-major flattened density matrices."""
    n_qubits = len(transfer).bit_length() // 2
    basis = _build_pauli_basis(n_qubits).reshape(len(transfer), -1)
    return 2**n_qubits * basis.T @ transfer @ basis.conj()


def make_channel_gate(qubits: Sequence[int], transfer: Floats) -> Gate:
    """Return a "channel" gate on `qubits` with the Pauli transfer matrix `transfer`."""
    return Gate("channel", tuple(qubits), ANY_AXIS * len(qubits), transfer=np.asarray(transfer, float).tobytes())


@lru_cache(maxsize=256)
def compute_pauli_products(axes: str) -> tuple[Integers, Integers]:
    """Return the index of R and the power k in P Q = i^k R, for the Pauli string P = `axes` and every Pauli
    string Q.
    """
    strings = np.arange(4 ** len(axes))
    products, powers = strings.copy(), np.zeros_like(strings)
    for qubit, axis in enumerate(axes):
        digit, other_digits = PAULI_LETTERS.index(axis), strings >> 2 * qubit & 3
        products ^= digit << 2 * qubit
        powers += np.where(other_digits == 0, 0, np.array([0, 1, 3])[(other_digits - digit) % 3])
    return products, powers % 4


@lru_cache(maxsize=256)
def list_rotation_planes(axes: str) -> Integers:
    """Return the index pairs (i, j) for which a rotation about the Pauli string `axes` rotates Pauli-vector entry i
    towards entry j.

    Entries that are in no pair are unchanged.
    """
    products, powers = compute_pauli_products(axes)
    return np.column_stack([np.flatnonzero(powers == 1), products[powers == 1]])


def build_rotation_transfer(axes: str, cosine: float, sine: float) -> Floats:
    """Return the Pauli transfer matrix of a rotation about the Pauli string `axes`, by the angle that has this `cosine`
    and `sine`.
    """
    first, second = list_rotation_planes(axes).T
    transfer = np.eye(4 ** len(axes))
    transfer[first, first] = transfer[second, second] = cosine
    transfer[second, first], transfer[first, second] = sine, -sine
    return transfer
